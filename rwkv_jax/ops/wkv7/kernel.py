"""A device's forward and backward kernels as one differentiable function."""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from rwkv_jax.ops.wkv7.inputs import Inputs, Kept, Matrix, Starts, Vectors
from rwkv_jax.ops.wkv7.modes import KERNELS, interpreting
from rwkv_jax.ops.wkv7.scan import wkv7_scan

Results = tuple[Vectors, Matrix]
Saved = tuple[Inputs, Matrix, Starts, Kept]


def wkv7_kernel(x: Inputs, state: Matrix, starts: Starts, name: str, or_scan: bool) -> Results:
    """If `or_scan`, arrays that were put on the CPU of a machine with an accelerator go to the scan."""
    function = jax.custom_vjp(_primal, nondiff_argnums=(3, 4))
    # An interpreted kernel has side effects, with which older JAX refuses this optimisation.
    function.defvjp(
        _forward, _backward, optimize_remat=not interpreting() or jax.__version_info__ >= (0, 12, 1)
    )
    return function(x, state, starts, name, or_scan)


def _primal(x: Inputs, state: Matrix, starts: Starts, name: str, or_scan: bool) -> Results:
    forward, _, _ = _kernels(name)
    return _by_platform(
        name, or_scan, lambda: forward(x, state, starts)[:2], lambda: wkv7_scan(x, state, starts)
    )


def _forward(x: Inputs, state: Matrix, starts: Starts, name: str, or_scan: bool) -> tuple[Results, Saved]:
    keeping = functools.partial(_kernels(name)[1], x, state, starts)

    def scanned() -> tuple[Vectors, Matrix, Kept]:
        return *wkv7_scan(x, state, starts), jax.tree.map(jnp.zeros_like, jax.eval_shape(keeping)[2])

    y, after, kept = _by_platform(name, or_scan, keeping, scanned)
    return (y, after), (x, state, starts, kept)


def _backward(name: str, or_scan: bool, saved: Saved, cotangents: Results) -> tuple[Inputs, Matrix, None]:
    _, _, backward = _kernels(name)
    x, state, starts, kept = saved
    dx, d_state = _by_platform(
        name,
        or_scan,
        lambda: backward(x, kept, starts, *cotangents),
        lambda: jax.vjp(functools.partial(wkv7_scan, starts=starts), x, state)[1](cotangents),
    )
    return dx, d_state, None


def _kernels(name: str) -> list[Callable[..., Any]]:
    # Imported late: Pallas is slow to import, and the GPU kernels need a newer JAX.
    return [pkgutil.resolve_name(f"{__package__}.{function}") for function in KERNELS[name].functions]


# Choosing inside the rules keeps the scan's far larger residuals out of the kernel's gradient.
def _by_platform(name: str, or_scan: bool, kernel: Callable[[], Any], scan: Callable[[], Any]) -> Any:
    return lax.platform_dependent(**{KERNELS[name].backend: kernel}, default=scan) if or_scan else kernel()
