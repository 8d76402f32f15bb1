"""Keeping a NaN inside its own document, when several are packed in a row.

Chunks separate documents by multiplying with zeros, and 0 * NaN is NaN. A scan selects instead.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

Results = tuple[Float[Array, "B T H N"], Float[Array, "B H N N"]]
Scan = Callable[..., Results]


@functools.partial(jax.jit, static_argnums=0)
def isolate_documents(scan: Scan, results: Results, x: Any, state: Array, starts: Array) -> Results:
    """`results`, with each row that is not finite taken from `scan(x, state, starts)`.

    The scan runs only if there is such a row. Derivatives are those of `results`.
    """
    return _rescanned(scan, results, lax.stop_gradient((x, state, starts)))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _rescanned(scan: Scan, results: Results, arguments: tuple) -> Results:
    def again(carried: tuple[Results, Bool[Array, "B 1 1 1"]]) -> tuple[Results, Array]:
        x, rows = _pinned((arguments[0], carried[1]))
        y, state = scan(x, *arguments[1:])
        return jax.tree.map(functools.partial(jnp.where, rows), (_pinned(y), state), carried[0]), rows & False

    y_finite, state_finite = (jnp.isfinite(t).all((1, 2, 3), keepdims=True) for t in results)
    # It runs once or never. Under `vmap`, a `cond` would always run.
    return lax.while_loop(lambda carried: carried[1].any(), again, (results, ~(y_finite & state_finite)))[0]


def _pinned(tree: Any) -> Any:
    """Keeps the compiler from moving the scan, or its transposes of B and T, out of the loop."""
    flat = lax.optimization_barrier(jax.tree.map(lambda t: lax.collapse(t, 0, 2) if t.ndim == 4 else t, tree))
    return jax.tree.map(lambda t, like: t.reshape(like.shape), flat, tree)


@_rescanned.defjvp
def _unchanged_derivative(scan: Scan, primals: tuple, tangents: tuple) -> tuple[Results, Results]:
    return _rescanned(scan, *primals), tangents[0]
