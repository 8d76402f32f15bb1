"""The one matrix product that the library uses."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import DTypeLike
from jaxtyping import Array

from rwkv_jax import devices

FP8, FP8_MAX = jnp.float8_e4m3fn, 448


def einsum(spec: str, x: Array, y: Array, *, out: DTypeLike = jnp.float32) -> Array:
    """Multiply in `x`'s dtype. Float32 means float32: accelerators default to less."""
    y = y.astype(x.dtype)
    if x.dtype == jnp.bfloat16 and jnp.dtype(out) == jnp.float32:
        return _widening(spec, x, y)
    # The two spellings are equally exact, but on a CPU the second makes small products four times slower.
    exact = lax.DotAlgorithmPreset.F32_F32_F32 if devices.on_cpu() else lax.Precision.HIGHEST
    precision = exact if x.dtype == jnp.float32 else lax.Precision.DEFAULT
    return jnp.einsum(spec, x, y, precision=precision, preferred_element_type=out)


def matmul(x: Array, y: Array, *, out: DTypeLike = jnp.float32) -> Array:
    return einsum("...ij,...jk->...ik", x, y, out=out)


def is_plain_cpu(*arrays: Array) -> bool:
    """Whether these are whole on one CPU, with sizes that are known. An exported graph leaves some open."""
    return devices.on_cpu() and not any(
        devices.is_partitioned(x) or any(map(jax.export.is_symbolic_dim, x.shape)) for x in arrays
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _widening(spec: str, x: Array, y: Array) -> Array:
    return jnp.einsum(spec, x, y, precision=lax.Precision.DEFAULT, preferred_element_type=jnp.float32)


@functools.partial(_widening.defjvp, symbolic_zeros=True)
def _narrow_derivative(spec: str, primals: tuple[Array, Array], tangents: Any) -> tuple[Array, Array]:
    # JAX's own rule multiplies the float32 gradient as it is, at well under half the speed.
    (x, y), (dx, dy) = primals, tangents
    pairs = [pair for pair in ((dx, y), (x, dy)) if not any(isinstance(t, SymbolicZero) for t in pair)]
    change = functools.reduce(jnp.add, (einsum(spec, *pair, out=x.dtype) for pair in pairs))
    return _widening(spec, x, y), change.astype(jnp.float32)
