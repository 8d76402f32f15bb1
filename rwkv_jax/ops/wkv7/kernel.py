"""A device's forward and backward kernels as one differentiable function."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from rwkv_jax.ops.wkv7.inputs import Inputs, Kept, Matrix, Starts, Vectors
from rwkv_jax.ops.wkv7.modes import interpreting
from rwkv_jax.ops.wkv7.scan import wkv7_scan

Results = tuple[Vectors, Matrix]
Saved = tuple[Inputs, Matrix, Starts, Kept]


def wkv7_kernel(x: Inputs, state: Matrix, starts: Starts, platform: str, portable: bool) -> Results:
    """If `portable`, arrays that were put on the CPU of a machine with an accelerator go to the scan."""
    function = jax.custom_vjp(_primal, nondiff_argnums=(3, 4))
    # An interpreted kernel has side effects, with which older JAX refuses this optimisation.
    function.defvjp(
        _forward, _backward, optimize_remat=not interpreting() or jax.__version_info__ >= (0, 12, 1)
    )
    return function(x, state, starts, platform, portable)


def _primal(x: Inputs, state: Matrix, starts: Starts, platform: str, portable: bool) -> Results:
    forward, _, _ = _kernels(platform)
    return _by_platform(
        platform, portable, lambda: forward(x, state, starts)[:2], lambda: wkv7_scan(x, state, starts)
    )


def _forward(
    x: Inputs, state: Matrix, starts: Starts, platform: str, portable: bool
) -> tuple[Results, Saved]:
    keeping = functools.partial(_kernels(platform)[1], x, state, starts)

    def scanned() -> tuple[Vectors, Matrix, Kept]:
        return *wkv7_scan(x, state, starts), jax.tree.map(jnp.zeros_like, jax.eval_shape(keeping)[2])

    y, after, kept = _by_platform(platform, portable, keeping, scanned)
    return (y, after), (x, state, starts, kept)


def _backward(
    platform: str, portable: bool, saved: Saved, cotangents: Results
) -> tuple[Inputs, Matrix, None]:
    _, _, backward = _kernels(platform)
    x, state, starts, kept = saved
    dx, d_state = _by_platform(
        platform,
        portable,
        lambda: backward(x, kept, starts, *cotangents),
        lambda: jax.vjp(functools.partial(wkv7_scan, starts=starts), x, state)[1](cotangents),
    )
    return dx, d_state, None


def _kernels(platform: str) -> tuple[Callable[..., Any], ...]:
    """The forward kernel, the one that keeps what a gradient needs, and the backward kernel."""
    # Imported late: Pallas is slow to import, and the Hopper kernels need a newer JAX.
    if platform == "tpu":
        from rwkv_jax.ops.wkv7.tpu import wkv7_tpu, wkv7_tpu_backward

        return wkv7_tpu, functools.partial(wkv7_tpu, keep=True), wkv7_tpu_backward
    if platform == "triton":
        from rwkv_jax.ops.wkv7.triton import wkv7_triton, wkv7_triton_backward

        return wkv7_triton, functools.partial(wkv7_triton, keep=True), wkv7_triton_backward
    from rwkv_jax.ops.wkv7.gpu import wkv7_gpu
    from rwkv_jax.ops.wkv7.gpu_backward import wkv7_gpu_backward
    from rwkv_jax.ops.wkv7.gpu_keeping import wkv7_gpu_keeping

    return wkv7_gpu, wkv7_gpu_keeping, wkv7_gpu_backward


# Choosing inside the rules keeps the scan's far larger residuals out of the kernel's gradient.
def _by_platform(platform: str, portable: bool, kernel: Callable[[], Any], scan: Callable[[], Any]) -> Any:
    backend = "tpu" if platform == "tpu" else "cuda"
    return lax.platform_dependent(**{backend: kernel}, default=scan) if portable else kernel()
