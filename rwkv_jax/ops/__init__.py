"""Recurrences on plain arrays."""

from rwkv_jax.ops.wkv7 import wkv7

__all__ = ["wkv7"]
