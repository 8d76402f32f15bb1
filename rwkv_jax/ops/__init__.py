"""Recurrences on plain arrays."""

from rwkv_jax.ops.rwkv8 import rwkv8
from rwkv_jax.ops.wkv7 import wkv7

__all__ = ["rwkv8", "wkv7"]
