"""All that a model has read, as one fixed-size value."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import ArrayLike
from jaxtyping import Array, Bool

from rwkv_jax.errors import UsageError
from rwkv_jax.model.config import check_cache_size, title
from rwkv_jax.model.hybrid import Attention
from rwkv_jax.model.model import Model, check_model
from rwkv_jax.model.rwkv4 import Rwkv4State
from rwkv_jax.model.rwkv5 import Rwkv5State
from rwkv_jax.model.sharding import keep_rows_split
from rwkv_jax.ops.attention import Cache
from rwkv_jax.ops.wkv4 import EMPTY


class _NoSuchRow(UsageError, IndexError):
    """As an IndexError, it also ends `for row in state`."""


class State(struct.PyTreeNode):
    """All that a batch has read, as a pytree with one entry a layer.

    Every leaf leads with the batch axis, and all but a cache's counters are float32.
    A state from a store that keeps chosen layers has None for the others.
    """

    layers: tuple[Any, ...]

    @property
    def batch(self) -> int:
        return jax.tree.leaves(self.layers)[0].shape[0]

    @property
    def caches(self) -> dict[int, Cache]:
        """A hybrid's keys and values, by layer."""
        return {index: layer for index, layer in enumerate(self.layers) if isinstance(layer, Cache)}

    @property
    def overflowed(self) -> Bool[Array, " B"]:
        """The rows that have read a document too long for their cache. Only `init_state` clears it."""
        return next((cache.overflowed for cache in self.caches.values()), jnp.zeros(self.batch, bool))

    def __repr__(self) -> str:
        kept = [layer for layer in self.layers if layer is not None]
        shapes = jax.tree.map(lambda leaf: getattr(leaf, "shape", leaf), kept[0] if kept else None)
        some = "" if len(kept) == len(self.layers) else f"{len(kept)} of "
        return f"State({some}{len(self.layers)} layers, the first {shapes})"

    def __getitem__(self, rows: int | slice | Sequence[int] | ArrayLike) -> "State":
        """The chosen rows, always as a batch. A traced index cannot be checked: out of range it gives NaN."""
        if isinstance(rows, slice):
            return jax.tree.map(lambda leaf: leaf[rows], self)
        index = _row_index(rows, self.batch)
        return jax.tree.map(lambda leaf: jnp.take(leaf, index, axis=0), self)

    def fork(self, n: int) -> "State":
        """Each row `n` times over: rows a, b become a, a, b, b."""
        if not isinstance(n, int | np.integer) or isinstance(n, bool) or n < 1:
            raise UsageError(f"Cannot fork {n!r} times; give a positive integer, which is static under jit.")
        return jax.tree.map(lambda leaf: jnp.repeat(leaf, n, axis=0), self)

    @staticmethod
    def stack(states: Iterable["State"]) -> "State":
        """The rows of all of `states`, in order, as one batch."""
        return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *alike(states, "stack", from_axis=1))

    @staticmethod
    def mix(states: Iterable["State"], weights: Sequence[float] | ArrayLike | None = None) -> "State":
        """The sum of `states`, each times its weight; by default their mean. Weights are not normalised."""
        states = alike(states, "mix")
        shares = _shares(weights, len(states))
        refuse_cache(states[0], "mixed")
        return State(
            tuple(_mixed(layers, shares) for layers in zip(*(s.layers for s in states), strict=True))
        )


def _mixed(layers: Sequence[Any], shares: Any) -> Any:
    def total(layers: Sequence[Any]) -> Any:
        return jax.tree.map(lambda *leaves: sum(shares[i] * leaf for i, leaf in enumerate(leaves)), *layers)

    if not isinstance(layers[0], Rwkv4State):
        return total(layers)
    # The sums are stored over exp(exponent), so they add only once they share an exponent.
    exponents = jnp.stack(
        [jnp.where(shares[i] == 0, EMPTY, layer.exponent) for i, layer in enumerate(layers)]
    )
    top = exponents.max(0)
    rescaled = [
        layer.replace(numerator=layer.numerator * scale, denominator=layer.denominator * scale)
        for layer, scale in zip(layers, jnp.exp(exponents - top), strict=True)
    ]
    return total(rescaled).replace(exponent=top)


def refuse_cache(state: State, verb: str) -> None:
    if state.caches:
        raise UsageError(
            f"A state with a key/value cache cannot be {verb}: its entries are tokens, "
            "each at its own position. A snapshot holds it whole."
        )


def alike(states: Iterable[State], verb: str, *, from_axis: int = 0) -> list[State]:
    """Check that there are states, and that they have the same layers and shapes."""
    if not isinstance(states, Iterable):
        raise UsageError(f"Expected a list of states to {verb}, and found a {type(states).__name__}.")
    if not (states := list(states)):
        raise UsageError(f"There are no states to {verb}; give at least one.")
    outlines = []
    for index, state in enumerate(states):
        if not isinstance(state, State):
            raise UsageError(
                f"Expected states to {verb}, and item {index} is a {type(state).__name__}. "
                "A snapshot's state is its `.state`."
            )
        leaves, structure = jax.tree.flatten(state)
        outlines.append((structure, [leaf.shape[from_axis:] for leaf in leaves]))
        if outlines[-1] != outlines[0]:
            raise UsageError(
                f"Cannot {verb} states that differ in their layers or shapes: item 0 is {states[0]}, "
                f"and item {index} is {state}."
            )
    return states


def _row_index(rows: Any, batch: int) -> Any:
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(rows))
    try:
        # A tuple would read as one index an axis, which a state does not have.
        index = None if isinstance(rows, tuple) else (jnp if traced else np).asarray(rows)
    except (TypeError, ValueError):
        index = None
    if index is not None and not traced and index.dtype == bool and index.shape == (batch,):
        return np.flatnonzero(index)
    if index is None or index.ndim > 1 or (index.size and index.dtype.kind not in "iu"):
        raise UsageError(
            f"Cannot choose rows by {rows!r:.80}. Use an integer, a slice, a flat list or array of integers, "
            f"or an untraced mask of {batch} booleans."
        )
    index = index.reshape(-1)
    if not traced and (outside := index[(index < -batch) | (index >= batch)]).size:
        raise _NoSuchRow(f"There is no row {outside[0]} in a state with a batch of {batch}.")
    return index.astype(np.int32)


def _shares(weights: Any, count: int) -> Any:
    if weights is None:
        return np.full(count, 1 / count, np.float32)
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(weights))
    try:
        shares = (jnp if traced else np).asarray(weights, np.float32)
    except (TypeError, ValueError) as error:
        raise UsageError(f"The weights must be numbers: {error}") from error
    if shares.shape != (count,):
        raise UsageError(f"The weights have shape {shares.shape}; give one for each of the {count} states.")
    if not traced and not np.isfinite(shares).all():
        raise UsageError(f"The weights are {shares}; each must be finite.")
    return shares


def init_state(model: Model, batch: int, *, cache_size: int | None = None) -> State:
    """The state of `batch` rows that have read nothing. `cache_size` replaces a hybrid's own."""
    check_model(model)
    if not isinstance(batch, int | np.integer) or batch < 0:
        raise UsageError(f"The batch is {batch!r}; it must be a number of rows.")
    if cache_size is not None:
        check_cache_size(cache_size)
    return (_empty if model.mesh is None else _empty_on_mesh)(model, batch, cache_size)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _empty_on_mesh(model: Model, batch: int, cache_size: int | None) -> State:
    return keep_rows_split(_empty(model, batch, cache_size), model.mesh)


def _empty(model: Model, batch: int, cache_size: int | None) -> State:
    mixers = (layer.att for layer in model.layers)
    state = State(
        tuple(
            m.empty_state(batch, cache_size) if isinstance(m, Attention) else m.empty_state(batch)
            for m in mixers
        )
    )
    return state if model.start is None else with_matrices(state, model.start)


def check_is_state(state: Any) -> None:
    if not isinstance(state, State):
        raise UsageError(
            f"Expected a state, and found a {type(state).__name__}. "
            "Pass one from `forward`, `init_state` or `import_state`."
        )


def check_state(model: Model, state: Any, batch: int) -> None:
    check_is_state(state)
    wanted = state_outline(model, batch, next((cache.capacity for cache in state.caches.values()), None))
    shapes = [leaf.shape for leaf in jax.tree.leaves(wanted)]
    check_shapes(jax.tree.leaves(state), shapes, f"this model with a batch of {batch}")
    if list(map(type, state.layers)) != list(map(type, wanted.layers)):
        raise UsageError(
            f"The state is of another architecture than this model, which is {title(model.config)}."
        )


def by_value(layer: Any, matrix: Array) -> Array:
    """Between the layer's own order of axes and [value, key]."""
    return matrix.mT if isinstance(layer, Rwkv5State) else matrix


def with_matrices(state: State, matrices: Sequence[Array]) -> State:
    pairs = zip(state.layers, matrices, strict=True)
    return State(tuple(x.replace(wkv=jnp.zeros_like(x.wkv) + by_value(x, matrix)) for x, matrix in pairs))


def state_from_leaves(model: Model, leaves: Sequence[Any]) -> State:
    return jax.tree.unflatten(jax.tree.structure(state_outline(model, 1)), leaves)


def state_outline(model: Model, batch: int, cache_size: int | None = None) -> State:
    check_model(model)
    leaves, structure = jax.tree.flatten(model)
    types = tuple((np.shape(x), x.dtype if hasattr(x, "dtype") else jnp.result_type(x)) for x in leaves)
    # Structures that differ only in their classes are equal, but their hashes differ.
    return _state_outline(structure, hash(structure), types, batch, cache_size)


# `jit` would remember the trace too, but takes ten times as long to find it.
@functools.lru_cache(maxsize=16)
def _state_outline(structure: Any, _: int, types: Any, batch: int, cache_size: int | None) -> State:
    model = jax.tree.unflatten(structure, [jax.ShapeDtypeStruct(*each) for each in types])
    state = jax.eval_shape(lambda model: _empty(model, batch, cache_size), model)
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), state)


def check_shapes(leaves: Sequence[Any], shapes: Sequence[tuple[int, ...]], user: str) -> None:
    if len(leaves) != len(shapes):
        raise UsageError(f"The state has {len(leaves)} arrays, but {user} needs {len(shapes)}.")
    for index, (leaf, shape) in enumerate(zip(leaves, shapes, strict=True)):
        if leaf.shape != shape:
            raise UsageError(f"The state's array {index} has shape {leaf.shape}, but {user} needs {shape}.")
