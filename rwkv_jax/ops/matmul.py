"""The one matrix product that the library uses."""

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array

from rwkv_jax import devices


def einsum(spec: str, x: Array, y: Array, *, out: DTypeLike = jnp.float32) -> Array:
    """Multiply in `x`'s dtype. Float32 means float32: accelerators default to less."""
    # The two spellings are equally exact, but on a CPU the second makes small products four times slower.
    exact = lax.DotAlgorithmPreset.F32_F32_F32 if devices.on_cpu() else lax.Precision.HIGHEST
    precision = exact if x.dtype == jnp.float32 else lax.Precision.DEFAULT
    return jnp.einsum(spec, x, y.astype(x.dtype), precision=precision, preferred_element_type=out)


def matmul(x: Array, y: Array, *, out: DTypeLike = jnp.float32) -> Array:
    return einsum("...ij,...jk->...ik", x, y, out=out)
