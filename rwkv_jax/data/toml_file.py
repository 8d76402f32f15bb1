"""Config files."""

import os
import tomllib
from pathlib import Path
from typing import Any

from rwkv_jax.errors import UsageError


def read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        return tomllib.loads(Path(path).expanduser().read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"Cannot read the config {path}: {error}.") from error
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f"Cannot read the config {path}: {error}. It must be TOML, saved as UTF-8, "
            "with any Windows path in 'single quotes'."
        ) from error
