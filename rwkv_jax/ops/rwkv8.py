"""burn_dragon's "rwkv8": normalised linear attention with a fixed decay. It is not BlinkDL's RWKV-8."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from rwkv_jax import devices
from rwkv_jax.errors import UsageError
from rwkv_jax.ops.matmul import einsum
from rwkv_jax.ops.span import as_array

Query = Float[Array, "B H T K"]
Value = Float[Array, "B T E"]
Decay = Float[Array, "H K"]
Context = Float[Array, "B H T E"]
State = tuple[Float[Array, "B H K E"], Float[Array, "B H K"]]

_MODES = ("auto", "rnn", "parallel")
_EPSILON = 1e-6
_CHUNK = 64
_SHORTEST_PARALLEL = 8


def rwkv8(
    query: ArrayLike,
    value: ArrayLike,
    decay: ArrayLike,
    state: tuple[ArrayLike, ArrayLike] | None = None,
    *,
    mode: str = "auto",
) -> tuple[Context, State]:
    """Each step reads c = (q / sum(q) / n) R, and then writes R <- d R + q v^T and n <- d n + q.

    `query` is [B, H, T, K] and not negative, `value` is [B, 1, T, E], and `decay` is [1, H, K], from 0 to 1.
    Returns the context [B, H, T, E] in the inputs' dtype, and the state: R [B, H, K, E] and n [B, H, K].
    """
    if mode not in _MODES:
        raise UsageError(f"rwkv8 has no mode {mode!r}; choose from {', '.join(_MODES)}.")
    q, v, d = _floats("query", query), _floats("value", value), _floats("decay", decay)
    fits = q.ndim == v.ndim == 4 and v.shape[:3] == (len(q), 1, q.shape[2])
    if not fits or d.shape != (1, q.shape[1], q.shape[3]):
        raise UsageError(
            "rwkv8 needs query [B, H, T, K], value [B, 1, T, E] and decay [1, H, K]; "
            f"found {q.shape}, {v.shape} and {d.shape}."
        )
    _check_range("query", q, jnp.inf, "must not be negative")
    _check_range("decay", d, 1, "must lie from 0 to 1")
    batch, heads, length, latent = q.shape
    start = _start(state, ((batch, heads, latent, v.shape[3]), (batch, heads, latent)))
    if mode == "auto":
        mode = "rnn" if devices.on_cpu() or length < _SHORTEST_PARALLEL else "parallel"
    return _run(q, v, d, start, parallel=mode == "parallel" and length > 0)


@functools.partial(jax.jit, static_argnames="parallel")
def _run(q: Array, v: Array, d: Array, state: State, parallel: bool) -> tuple[Context, State]:
    wide = (t.astype(jnp.float32) for t in (q, v[:, 0], d[0]))
    context, state = (_by_chunks if parallel else _by_steps)(state, *wide)
    return context.astype(jnp.result_type(q, v)), state


def _by_steps(state: State, query: Query, value: Value, decay: Decay) -> tuple[Context, State]:
    """The definition."""

    def step(state: State, token: tuple[Array, Array]) -> tuple[State, Array]:
        (rho, norm), (q, v) = state, token
        context = einsum("bhk,bhke->bhe", _read_weights(q, norm), rho)
        return (decay[..., None] * rho + q[..., None] * v[:, None, None], decay * norm + q), context

    state, context = lax.scan(step, state, (jnp.moveaxis(query, 2, 0), jnp.moveaxis(value, 1, 0)))
    return jnp.moveaxis(context, 0, 2), state


def _by_chunks(state: State, query: Query, value: Value, decay: Decay) -> tuple[Context, State]:
    """All the steps of a chunk at once. Gradients keep one state a chunk, and recompute the rest."""
    batch, heads, length, latent = query.shape
    count = (length - 1) // _CHUNK
    if not count:
        return _chunk(state, query, value, decay)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def step(state: State, chunk: tuple[Query, Value]) -> tuple[State, Context]:
        return _chunk(state, *chunk, decay)[::-1]

    # Padding would decay the state, so the last chunk has a length of its own.
    cut, embd = count * _CHUNK, value.shape[2]
    queries = jnp.moveaxis(query[:, :, :cut].reshape(batch, heads, count, _CHUNK, latent), 2, 0)
    values = jnp.moveaxis(value[:, :cut].reshape(batch, count, _CHUNK, embd), 1, 0)
    state, early = lax.scan(step, state, (queries, values))
    late, state = _chunk(state, query[:, :, cut:], value[:, cut:], decay)
    return jnp.concatenate([jnp.moveaxis(early, 0, 2).reshape(batch, heads, cut, embd), late], 2), state


def _chunk(state: State, q: Query, v: Value, decay: Decay) -> tuple[Context, State]:
    (rho, norm), size = state, q.shape[2]
    # Only powers from 0 up: the usual d^t / d^s overflows for a small decay, and log d has no gradient at 0.
    powers = lax.pow(*jnp.broadcast_arrays(decay[:, None], jnp.arange(size + 1)[:, None]))
    rising, whole = powers[:, :size], powers[:, size]
    left = _lagged(rising) * q[:, :, :, None]  # What is left of step s's key when step t reads.
    weights = _read_weights(q, rising * norm[:, :, None] + left.sum(2))
    attention = (weights[:, :, None] * left).sum(-1)
    context = einsum("bhst,bse->bhte", attention, v) + einsum("bhtk,bhke->bhte", weights * rising, rho)
    written = rising[:, ::-1] * q
    rho = whole[..., None] * rho + einsum("bhsk,bse->bhke", written, v)
    return context, (rho, whole * norm + written.sum(2))


def _lagged(powers: Float[Array, "H T K"]) -> Float[Array, "H S T K"]:
    """powers[t - 1 - s] where s < t, else 0. Rows read one short slide along, with no gather to undo."""
    heads, size, latent = powers.shape
    row = jnp.pad(powers[:, :-1], [(0, 0), (1, size), (0, 0)])
    rows = jnp.tile(row, (1, size, 1))[:, :-size]
    return rows.reshape(heads, size, 2 * size - 1, latent)[:, :, :size]


def _read_weights(q: Float[Array, "... K"], norm: Float[Array, "... K"]) -> Float[Array, "... K"]:
    return q / (q.sum(-1, keepdims=True) + _EPSILON) / (norm + _EPSILON)


def _floats(name: str, x: ArrayLike) -> Array:
    if not jnp.issubdtype((array := as_array(name, x)).dtype, jnp.floating):
        raise UsageError(f"rwkv8 needs a floating-point {name}; found {array.dtype}.")
    return jnp.asarray(array)


def _check_range(name: str, x: Array, most: float, rule: str) -> None:
    if isinstance(x, jax.core.Tracer) or not x.size:
        return
    with jax.ensure_compile_time_eval():
        low, high = float(x.min()), float(x.max())
    if low < 0 or high > most:
        raise UsageError(f"The {name} runs from {low:.3g} to {high:.3g}, but {rule}.")


def _start(state: tuple[ArrayLike, ArrayLike] | None, shapes: tuple[tuple[int, ...], ...]) -> State:
    if state is None:
        return jnp.zeros(shapes[0], jnp.float32), jnp.zeros(shapes[1], jnp.float32)
    parts = [_floats("state", part) for part in state] if isinstance(state, tuple | list) else []
    if (found := tuple(part.shape for part in parts)) != shapes:
        raise UsageError(
            f"These inputs need the state as a pair (rho, rho_norm) of shapes {shapes}; "
            f"found {found or f'a {type(state).__name__}'}."
        )
    return parts[0].astype(jnp.float32), parts[1].astype(jnp.float32)
