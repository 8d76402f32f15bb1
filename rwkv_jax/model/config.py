"""A model's shape."""

import dataclasses
import math
import numbers
import os
from typing import Any

from rwkv_jax.data.toml_file import read_toml
from rwkv_jax.errors import UsageError
from rwkv_jax.model.architectures import find_architecture
from rwkv_jax.ops.wkv7.modes import Heads, Wkv6Heads

# The official trainer suggests ranks of these multiples of the root of the width.
_RANK_FACTORS = {"decay_rank": 2.5, "rate_rank": 2.5, "value_rank": 1.7, "gate_rank": 5.0}
OVERFLOWS = ("error", "halve")
_LARGEST_CACHE = 2**24  # Positions are exact in float32 up to here.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Hybrid:
    """What a hybrid of RWKV-7 and Qwen2 has beyond the usual sizes."""

    attention: tuple[int, ...]  # The layers that have it. The rest are RWKV-7's.
    query_heads: int
    key_heads: int
    head_size: int
    bias: bool
    rope_theta: float
    epsilon: float
    gate: bool
    group_norm: bool
    group_epsilon: float
    start_id: int
    end_ids: tuple[int, ...]
    cache_size: int = 2048
    overflow: str = "error"

    def __post_init__(self) -> None:
        if (
            min(self.query_heads, self.key_heads, self.head_size) < 1
            or self.query_heads % self.key_heads
            or self.head_size % 2
        ):
            raise UsageError(
                f"Attention cannot have {self.query_heads} query heads "
                f"and {self.key_heads} key heads of {self.head_size}."
            )


def check_cache_size(size: object) -> None:
    if (
        not isinstance(size, numbers.Integral)
        or isinstance(size, bool)
        or not 0 < int(size) <= _LARGEST_CACHE
    ):
        raise UsageError(
            f"cache_size is {size!r}; it must be a number of tokens from 1 to {_LARGEST_CACHE:,}."
        )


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
    shift_rank: int = 0  # RWKV-6's.
    tuned: bool = False  # Whether a tuned state is part of the model.
    hybrid: Hybrid | None = None

    def __post_init__(self) -> None:
        if (self.base == "hybrid") != isinstance(self.hybrid, Hybrid):
            raise UsageError("A hybrid's settings come from its files. Load one, and take its `config`.")
        if self.tuned and self.base in ("rwkv4", "hybrid"):
            raise UsageError(f"A tuned state is for RWKV-5, 6 or 7, and this is {title(self)}.")
        for field in dataclasses.fields(self):
            value, least = getattr(self, field.name), 0 if field.default == 0 else 1
            if field.type is int and (
                not isinstance(value, numbers.Integral) or isinstance(value, bool) or value < least
            ):
                raise UsageError(f"Config.{field.name} is {value!r}; it must be a positive integer.")
        if self.base == "rwkv4":  # It has no heads.
            object.__setattr__(self, "head_size", self.width)
        if self.width % self.head_size:
            raise UsageError(f"The width {self.width} must be a multiple of head_size {self.head_size}.")
        for name, default in self._defaults().items():
            object.__setattr__(self, name, getattr(self, name) or default)
        ids = (self.hybrid.start_id, *self.hybrid.end_ids) if self.hybrid else (0,)
        if not all(0 <= id_ < self.vocab_size for id_ in ids):
            raise UsageError(
                f"The start and end ids {ids} must be within the vocabulary of {self.vocab_size}."
            )

    def _defaults(self) -> dict[str, int]:
        narrower, scale = max(32, 7 * self.width // 64 * 32), 2 if self.width >= 4096 else 1
        if self.base == "rwkv6":
            return {"ffn_width": narrower, "shift_rank": 32 * scale, "decay_rank": 64 * scale}
        if self.base not in ("rwkv7", "hybrid"):
            return {"ffn_width": narrower if self.base == "rwkv5.2" else 4 * self.width}
        return {"ffn_width": 4 * self.width} | {
            name: 32 * max(1, round(factor * math.sqrt(self.width) / 32))
            for name, factor in _RANK_FACTORS.items()
        }

    @property
    def base(self) -> str:
        """The stock architecture whose sizes and modes this one takes, such as "rwkv7" for "rwkv7a"."""
        return find_architecture(self.architecture).base

    @property
    def heads(self) -> int:
        return self.width // self.head_size

    @classmethod
    def from_toml(cls, path: str | os.PathLike[str]) -> "Config":
        """Read the `[model]` table of a file such as those in `configs/`."""
        table = read_toml(path).get("model")
        if not isinstance(table, dict):
            raise UsageError(f"{path} has no [model] table.")
        try:
            return cls(**table)
        except TypeError as error:
            keys = ", ".join(field.name for field in dataclasses.fields(cls))
            raise UsageError(f"The [model] table of {path} is wrong ({error}). Its keys: {keys}.") from error


def title(config: Config) -> str:
    if not find_architecture(config.architecture).is_stock:
        return config.architecture
    return "a hybrid of RWKV-7 and Qwen2" if config.hybrid else f"RWKV-{config.architecture[4:]}"


def special_ids(config: Config, tokenizer: Any) -> tuple[int, tuple[int, ...]]:
    """The start id and the end ids. A hybrid's files give their own."""
    owner = tokenizer or config.hybrid
    return (owner.start_id, owner.end_ids) if owner else (0, (0,))


def kernel_head_size(config: Config) -> int | None:
    """The size of the heads that the RWKV-7 kernel would run, if the model has any."""
    has_any = len(config.hybrid.attention) < config.layers if config.hybrid else config.base == "rwkv7"
    return config.head_size if has_any else None


def kernel_heads(config: Config) -> Heads:
    """The heads that a kernel would run, in any architecture."""
    is_older = config.base.startswith(("rwkv5", "rwkv6"))
    return Wkv6Heads(config.head_size) if is_older else kernel_head_size(config)


def cache_limit(config: Config) -> int | None:
    """The most tokens that a document may have, if there is a limit."""
    hybrid = config.hybrid
    return hybrid.cache_size if hybrid and hybrid.attention and hybrid.overflow == "error" else None


def with_cache(config: Config, size: int | None, overflow: str | None) -> Config:
    """A model with no cache is left as it is, so that one script can load any."""
    if size is not None:
        check_cache_size(size)
    if overflow not in (None, *OVERFLOWS):
        raise UsageError(f"cache_overflow is {overflow!r}; choose {' or '.join(OVERFLOWS)}.")
    if (old := config.hybrid) is None:
        return config
    new = dataclasses.replace(old, cache_size=int(size or old.cache_size), overflow=overflow or old.overflow)
    return dataclasses.replace(config, hybrid=new)
