"""Config files."""

import os
import re
import tomllib
from pathlib import Path
from typing import Any

from rwkv_jax.errors import UsageError

_PATH_KEYS = ("path", "source", "tokenizer", "output", "train", "valid", "state_dump", "pissa")
_BACKSLASHES = "In double quotes a backslash begins an escape. Write a Windows path in 'single quotes'."


def read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        text = Path(path).expanduser().read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UsageError(f"Cannot read the config {path}: it is not UTF-8. Save it as UTF-8.") from error
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read the config {path}: {error}.") from error
    try:
        tables = tomllib.loads(text)
        _check_paths(tables)
    except (ValueError, RecursionError) as error:
        is_escape = re.search(r"escape|hex value", str(error), re.IGNORECASE)
        advice = f" {_BACKSLASHES}" if is_escape else ""
        raise UsageError(f"Cannot read the config {path}: {error}.{advice}") from error
    return tables


def _check_paths(value: Any, key: str = "") -> None:
    r"""A path such as "runs\new" is valid TOML, and holds a line break."""
    if isinstance(value, dict):
        for name, item in value.items():
            _check_paths(item, name)
    elif isinstance(value, list):
        for item in value:
            _check_paths(item, key)
    elif isinstance(value, str) and key in _PATH_KEYS and (found := re.search(r"[\0-\x1f]", value)):
        raise ValueError(f"the path in `{key}` holds the escape {found[0]!r}")
