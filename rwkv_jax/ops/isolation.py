"""Keeping a NaN inside its own document, when several are packed in a row.

Chunks separate documents by multiplying with zeros, and 0 * NaN is NaN. A scan selects instead.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint
from jaxtyping import Array, Bool, Float

Results = tuple[Float[Array, "B T H N"], Float[Array, "B H N N"]]
Scan = Callable[..., Results]


@functools.partial(jax.jit, static_argnums=0)
def isolate_documents(scan: Scan, results: Results, *arguments: Any) -> Results:
    """`results`, with each row that is not finite taken from `scan(*arguments)`, which runs only if one is.

    Derivatives are those of `results`.
    """
    return _rescanned(scan, results, lax.stop_gradient(arguments))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _rescanned(scan: Scan, results: Results, arguments: tuple) -> Results:
    def again(carried: tuple[Results, Bool[Array, "B 1 1 1"]]) -> tuple[Results, Array]:
        # Without these, the compiler moves the scan or its transposes out of the loop, where they always run.
        given, rows = lax.optimization_barrier((arguments, carried[1]))
        exact = _row_major(scan(*_row_major(given)))
        return jax.tree.map(functools.partial(jnp.where, rows), exact, carried[0]), rows & False

    y_finite, state_finite = (jnp.isfinite(t).all((1, 2, 3), keepdims=True) for t in results)
    # It runs once or never. Under `vmap`, a `cond` would always run.
    return lax.while_loop(lambda carried: carried[1].any(), again, (results, ~(y_finite & state_finite)))[0]


def _row_major(tree: Any) -> Any:
    return jax.tree.map(lambda t: with_layout_constraint(t, Layout(tuple(range(t.ndim)))), tree)


@_rescanned.defjvp
def _unchanged_derivative(scan: Scan, primals: tuple, tangents: tuple) -> tuple[Results, Results]:
    return _rescanned(scan, *primals), tangents[0]
