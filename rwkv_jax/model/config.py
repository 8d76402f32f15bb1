"""A model's shape."""

import dataclasses
import math
import numbers
import os
import tomllib
from pathlib import Path

from rwkv_jax.errors import UsageError

# The official trainer suggests ranks of these multiples of the root of the width.
_RANK_FACTORS = {"decay_rank": 2.5, "rate_rank": 2.5, "value_rank": 1.7, "gate_rank": 5.0}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """The architecture and its sizes. A feed-forward width or rank left at 0 gets the official default."""

    layers: int
    width: int
    vocab_size: int
    head_size: int = 64
    ffn_width: int = 0
    decay_rank: int = 0
    rate_rank: int = 0
    value_rank: int = 0
    gate_rank: int = 0
    architecture: str = "rwkv7"

    def __post_init__(self) -> None:
        if self.architecture != "rwkv7":
            raise UsageError(f'There is no architecture {self.architecture!r}; use "rwkv7".')
        for field in dataclasses.fields(self):
            value, least = getattr(self, field.name), 0 if field.default == 0 else 1
            if field.type is int and (
                not isinstance(value, numbers.Integral) or isinstance(value, bool) or value < least
            ):
                raise UsageError(f"Config.{field.name} is {value!r}; it must be a positive integer.")
        if self.width % self.head_size:
            raise UsageError(f"The width {self.width} must be a multiple of head_size {self.head_size}.")
        defaults = {"ffn_width": 4 * self.width} | {
            name: 32 * max(1, round(factor * math.sqrt(self.width) / 32))
            for name, factor in _RANK_FACTORS.items()
        }
        for name, default in defaults.items():
            object.__setattr__(self, name, getattr(self, name) or default)

    @property
    def heads(self) -> int:
        return self.width // self.head_size

    @classmethod
    def from_toml(cls, path: str | os.PathLike[str]) -> "Config":
        """Read the `[model]` table of a file such as those in `configs/`."""
        try:
            table = tomllib.loads(Path(path).read_text(encoding="utf-8-sig")).get("model")
        except (OSError, ValueError) as error:
            raise UsageError(f"Cannot read the config {path}: {error}") from error
        if not isinstance(table, dict):
            raise UsageError(f"{path} has no [model] table.")
        try:
            return cls(**table)
        except TypeError as error:
            keys = ", ".join(field.name for field in dataclasses.fields(cls))
            raise UsageError(f"The [model] table of {path} is wrong ({error}). Its keys: {keys}.") from error
