"""The chat template that goes with a model, from all that its source says."""

import contextlib
import json
from pathlib import Path
from typing import Any

from rwkv_jax.checkpoints.containers import Container
from rwkv_jax.checkpoints.folders import CHAT_FILES
from rwkv_jax.hub import repo_of
from rwkv_jax.text.chat import likely_template
from rwkv_jax.text.jinja import JinjaTemplate

TEMPLATE_KEY = "rwkv_jax.template"

_GGUF_NAMES = "name", "basename", "finetune", "base_model.0.name", "base_model.0.repo_url"


def stated_template(container: Container, vocab_size: int) -> str:
    """The one saved in the file, or its folder's Jinja template, or else the one that its names point to."""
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
    files = [_text(path.with_name(name)) if container.settings else "" for name in CHAT_FILES]
    like = likely_template(
        vocab_size, [name for name in names if isinstance(name, str)], "".join(own + files)
    )
    return _own_template(files[0], files[1], like) or like


def _own_template(source: str, config: str, like: str) -> str | None:
    try:
        settings: dict[str, Any] = dict(json.loads(config))
    except (ValueError, TypeError, RecursionError):
        settings = {}
    found = source or settings.get("chat_template")
    if isinstance(found, list):  # Several, each with a name.
        named = (each for each in found if isinstance(each, dict) and each.get("name") == "default")
        found = next(named, {}).get("template")
    if not isinstance(found, str) or "messages" not in found:
        return None
    tokens = (settings.get(key) for key in ("bos_token", "eos_token"))
    bos, eos = (str((token.get("content") if isinstance(token, dict) else token) or "") for token in tokens)
    return JinjaTemplate("own", (), source=found, bos_token=bos, eos_token=eos, like=like).saved


def _text(file: Path) -> str:
    with contextlib.suppress(OSError):
        return file.read_text(encoding="utf-8", errors="replace")
    return ""
