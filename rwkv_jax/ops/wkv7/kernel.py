"""The two Hopper kernels as one differentiable function. They are imported late: they need a newer JAX."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from rwkv_jax.ops.wkv7.inputs import CHUNK, Inputs, Kept, Matrix, Starts, Vectors
from rwkv_jax.ops.wkv7.scan import wkv7_scan

Results = tuple[Vectors, Matrix]
Saved = tuple[Inputs, Matrix, Starts, Kept]


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def wkv7_kernel(x: Inputs, state: Matrix, starts: Starts, portable: bool) -> Results:
    """If `portable`, arrays that were put on the CPU of a machine with a GPU go to the scan."""
    from rwkv_jax.ops.wkv7.hopper import wkv7_hopper

    return _by_platform(
        portable, lambda: wkv7_hopper(x, state, starts)[:2], lambda: wkv7_scan(x, state, starts)
    )


def _forward(x: Inputs, state: Matrix, starts: Starts, portable: bool) -> tuple[Results, Saved]:
    from rwkv_jax.ops.wkv7.hopper import wkv7_hopper

    def scanned() -> tuple[Vectors, Matrix, Kept]:
        batch, length, heads, size = x.r.shape
        unused = jnp.zeros((batch, length + -length % CHUNK, heads * size), jnp.bfloat16)
        return *wkv7_scan(x, state, starts), Kept(unused, unused)

    y, after, kept = _by_platform(portable, lambda: wkv7_hopper(x, state, starts, keep=True), scanned)
    return (y, after), (x, state, starts, kept)


def _backward(portable: bool, saved: Saved, cotangents: Results) -> tuple[Inputs, Matrix, None]:
    from rwkv_jax.ops.wkv7.hopper_backward import wkv7_hopper_backward

    x, state, starts, kept = saved
    dx, d_state = _by_platform(
        portable,
        lambda: wkv7_hopper_backward(x, kept, starts, *cotangents),
        lambda: jax.vjp(functools.partial(wkv7_scan, starts=starts), x, state)[1](cotangents),
    )
    return dx, d_state, None


# Choosing inside the rules keeps the scan's far larger residuals out of the kernel's gradient.
def _by_platform(portable: bool, kernel: Callable[[], Any], scan: Callable[[], Any]) -> Any:
    return lax.platform_dependent(cuda=kernel, default=scan) if portable else kernel()


wkv7_kernel.defvjp(_forward, _backward, optimize_remat=True)
