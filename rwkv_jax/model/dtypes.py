"""The dtypes of a model's arithmetic and weights."""

import warnings

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from rwkv_jax import devices
from rwkv_jax.errors import UsageError

_SPELLINGS = {"fp32": "float32", "f32": "float32", "bf16": "bfloat16", "fp16": "float16", "f16": "float16"}


def resolve_dtypes(dtype: DTypeLike | None, param_dtype: DTypeLike | None) -> tuple[np.dtype, np.dtype]:
    """The dtypes of the arithmetic (by default the device's) and the weights (by default the same)."""
    compute = devices.default_dtype() if dtype is None else _resolve("dtype", dtype)
    return compute, compute if param_dtype is None else _resolve("param_dtype", param_dtype)


def _resolve(option: str, dtype: DTypeLike) -> np.dtype:
    try:
        name = (
            _SPELLINGS.get(dtype.lower(), dtype.lower()) if isinstance(dtype, str) else np.dtype(dtype).name
        )
    except TypeError:
        name = repr(dtype)
    if name == "float16":
        warnings.warn(f"Using bfloat16 for {option}: the chunked recurrence overflows float16.", stacklevel=4)
        name = "bfloat16"
    if name not in ("float32", "bfloat16"):
        raise UsageError(f"{option} is {name}; choose float32 or bfloat16.")
    return jnp.dtype(name)
