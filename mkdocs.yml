site_name: rwkv-jax
site_dir: build/site
strict: true
hooks: [docs/hooks.py]
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, notebooks]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false  # It would be fetched from another site.
extra_css: [site.css]

markdown_extensions:
  - codehilite: {guess_lang: false}
  - toc: {permalink: "#"}

# Paths are from the root of the repository.
nav:
  - Start: README.md
  - Guides:
      - docs/guides/score.md
      - docs/guides/states.md
      - docs/guides/inspect.md
      - docs/guides/tune.md
      - docs/guides/serve.md
      - Notebooks:
          - A tour: notebooks/1-tour.ipynb
          - Snapshots: notebooks/2-snapshots.ipynb
          - Cleaning a corpus: notebooks/3-batch-scoring.ipynb
          - What it remembers: notebooks/4-inside.ipynb
          - The functional core: notebooks/5-functional-core.ipynb
          - An ablation: notebooks/6-ablation.ipynb
          - GRPO and DPO: notebooks/7-rewards.ipynb
  - Reference:
      - Corpora: [docs/scoring.md, docs/filtering.md, docs/input.md]
      - Text and states: [docs/generation.md, docs/chat.md, docs/snapshots.md]
      - Research: [docs/inspection.md, docs/functions.md, docs/changing.md, docs/training.md, docs/adapters.md]
      - Models and files:
          - docs/models.md
          - rwkv_jax/demo/README.md
          - docs/architectures.md
          - docs/files.md
          - docs/quantisation.md
          - docs/precision.md
      - The server: [docs/serving.md, docs/websocket.md]
      - Scaling up: [docs/devices.md, docs/clusters.md, docs/limits.md]
      - Other programs: [docs/ecosystem.md, docs/moving.md, docs/rwkv-package.md, docs/rwkv8.md]
      - docs/api.md
  - The project:
      - docs/performance.md
      - docs/kernels.md
      - docs/architecture.md
      - CONTRIBUTING.md
      - CHANGELOG.md
