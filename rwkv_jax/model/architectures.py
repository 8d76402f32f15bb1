"""The table of architectures, the library's own and those that users register."""

import dataclasses
import importlib
import re
from collections.abc import Callable
from typing import Any

from rwkv_jax.errors import UsageError

_BASES = ("rwkv7", "rwkv6", "rwkv5.2", "rwkv5.1", "rwkv5.0", "rwkv4")


@dataclasses.dataclass(frozen=True)
class Architecture:
    name: str
    block: Callable[[Any, int], Any]
    base: str
    init: Callable[[int | None, str, tuple[int, ...], Any], Any] | None
    sign: str | None

    @property
    def is_stock(self) -> bool:
        return is_ours(self.block)


_table: dict[str, Architecture] = {}


def register_architecture(
    name: str,
    block: Callable[[Any, int], Any],
    *,
    base: str = "rwkv7",
    init: Callable[[int | None, str, tuple[int, ...], Any], Any] | None = None,
    sign: str | None = None,
) -> None:
    """Make `name` an architecture of `Config`, so that its models are made, trained and loaded like any.

    `block(config, index)` gives a layer whose weights are `weight_of` their shapes. `base` is the stock
    architecture whose default sizes, starting values and modes it takes. `init(layer, name, shape, key)`
    gives a weight's starting value, or None for the default. Another program's file is read as this
    architecture if its first block has the tensor `sign`, such as "ffn.s_emb.weight".
    """
    if not (isinstance(name, str) and re.fullmatch(r"[\w.-]+", name) and callable(block)):
        raise UsageError(f"Expected a name and a function that makes a block; found {name!r} and {block!r}.")
    if name in (_table if is_ours(block) else architectures()) and _table[name].is_stock:
        raise UsageError(f"{name} is one of the library's own architectures. Choose another name.")
    if base not in _BASES and not is_ours(block):
        raise UsageError(f"There is no base {base!r}; choose from {', '.join(_BASES)}.")
    _table[name] = Architecture(name, block, base, init, sign)


def architectures() -> dict[str, Architecture]:
    importlib.import_module("rwkv_jax.model.model")  # It imports the modules that register ours.
    return _table


def find_architecture(name: Any) -> Architecture:
    if not isinstance(name, str) or name not in architectures():
        raise UsageError(
            f"There is no architecture {name!r}; choose from {', '.join(_table)}, or register your own."
        )
    return _table[name]


def is_ours(code: Any) -> bool:
    return str(getattr(code, "__module__", "")).startswith("rwkv_jax.")
