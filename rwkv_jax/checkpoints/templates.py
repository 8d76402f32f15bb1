"""The chat template that goes with a model, from all that its source says."""

import contextlib
from pathlib import Path

from rwkv_jax.checkpoints.containers import Container
from rwkv_jax.checkpoints.folders import CHAT_FILES
from rwkv_jax.hub import repo_of
from rwkv_jax.text.chat import likely_template

TEMPLATE_KEY = "rwkv_jax.template"

_GGUF_NAMES = "name", "basename", "finetune", "base_model.0.name", "base_model.0.repo_url"


def stated_template(container: Container, vocab_size: int) -> str:
    """The one saved in the file, or else the one that its names or its own Jinja template point to."""
    if (saved := container.metadata.get(TEMPLATE_KEY)) is not None:
        return saved
    path = container.path.absolute()
    names = [
        path.name,
        *(container.header.get(f"general.{key}") for key in _GGUF_NAMES),
        *(container.settings.get(key) for key in ("_name_or_path", "name_or_path")),
        path.resolve().name,
        path.parent.resolve().name,
        repo_of(path),
    ]
    own = [str(container.header.get("tokenizer.chat_template", ""))]
    if container.settings:
        own += [_text(path.with_name(name)) for name in CHAT_FILES]
    return likely_template(vocab_size, [name for name in names if isinstance(name, str)], "".join(own))


def _text(file: Path) -> str:
    with contextlib.suppress(OSError):
        return file.read_text(encoding="utf-8", errors="replace")
    return ""
