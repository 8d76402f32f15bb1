"""Lays the site out as the repository is, so that the same links work on both."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from pygments.formatters import HtmlFormatter

ROOT = Path(__file__).parents[1]
PAGES = "*.md", "docs/**/*.md", "docs/*.png", "notebooks/*.ipynb", "rwkv_jax/demo/README.md"
# Other files that a page links to. Each is shown as it is, and is not in the menu.
LISTINGS = "LICENSE", "configs/serve.toml", "rwkv_jax/model/rwkv7a.py"
STYLE = ".wy-nav-content { max-width: 60rem } .rst-content .section table.docutils td { white-space: normal }"


class Converted(File):
    def is_documentation_page(self) -> bool:
        return True


def on_files(files: Files, config: MkDocsConfig) -> Files:
    theme = [file for file in files if file.src_dir != config.docs_dir]
    names = [path.relative_to(ROOT).as_posix() for pattern in PAGES for path in sorted(ROOT.glob(pattern))]
    css = HtmlFormatter().get_style_defs(".codehilite") + STYLE
    theme.append(File.generated(config, "site.css", content=css))
    return Files([*theme, *(_file(name, config) for name in (*names, *LISTINGS))])


def _file(name: str, config: MkDocsConfig) -> File:
    place = name, str(ROOT), config.site_dir, config.use_directory_urls
    if name.endswith((".md", ".png")):
        return File(*place)
    file, text = Converted(*place), (ROOT / name).read_text(encoding="utf-8")
    if name in LISTINGS:
        file.inclusion = InclusionLevel.NOT_IN_NAV
        file.content_string = f"# `{name}`\n\n{_fenced(text, Path(name).suffix[1:])}"
    else:
        file.content_string = "\n\n".join(_notebook(json.loads(text)))
    return file


def _notebook(notebook: dict[str, Any]) -> Iterator[str]:
    for cell in notebook["cells"]:
        source = "".join(cell["source"])
        yield _fenced(source, "python") if cell["cell_type"] == "code" else source
        for output in cell.get("outputs", ()):
            data = {kind: "".join(lines) for kind, lines in output.get("data", {}).items()}
            if "image/png" in data:
                yield f'<p><img alt="A plot" src="data:image/png;base64,{data["image/png"].strip()}"></p>'
            elif "text/html" in data:
                yield f'<div style="overflow-x: auto">{data["text/html"]}</div>'
            else:
                yield _fenced(data.get("text/plain") or "".join(output["text"]))


def _fenced(text: str, language: str = "") -> str:
    fence = "```" + max(re.findall("`+", text), default="")
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"
