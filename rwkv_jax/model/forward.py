"""Tokens in, hidden states and logits out."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from rwkv_jax.devices import MODEL, axis_size, check_mesh_context
from rwkv_jax.errors import UsageError
from rwkv_jax.model import parallel
from rwkv_jax.model.block import is_of_our_parts, is_plain
from rwkv_jax.model.config import kernel_heads
from rwkv_jax.model.hooks import EMBEDDING
from rwkv_jax.model.ids import device_ids, lookup
from rwkv_jax.model.layers import stored
from rwkv_jax.model.model import Model, check_model
from rwkv_jax.model.state import State, check_is_state, check_state, init_state
from rwkv_jax.ops.segments import Segments
from rwkv_jax.ops.span import Span, as_array, check_span
from rwkv_jax.ops.wkv7.modes import choose_mode


def forward(
    model: Model,
    tokens: ArrayLike,
    state: State | None = None,
    *,
    lengths: ArrayLike | None = None,
    starts: ArrayLike | None = None,
    mode: str = "auto",
) -> tuple[Float[Array, "B T V"], State]:
    """Read `tokens` [B, T], adding none, and return float32 logits and the state after them.

    Positions from `lengths` [B] on are padding: they leave the state alone, and their logits mean nothing.
    Where `starts` [B, T] is true, the state becomes `init_state`'s just before that token.
    """
    hidden, state = hidden_states(model, tokens, state, lengths=lengths, starts=starts, mode=mode)
    return head(model, hidden), state


def hidden_states(
    model: Model,
    tokens: ArrayLike,
    state: State | None = None,
    *,
    lengths: ArrayLike | None = None,
    starts: ArrayLike | None = None,
    mode: str = "auto",
    remat: bool = False,
) -> tuple[Float[Array, "B T D"], State]:
    """`forward` without the head. With `remat`, gradients recompute each layer and so need less memory."""
    ids, span = check_inputs(model, tokens, state, lengths, starts, mode)
    return _hidden_states(model, ids, state, span, mode, remat)


def check_inputs(
    model: Model, tokens: Any, state: State | None, lengths: Any, starts: Any, mode: str
) -> tuple[Int[Array, "B T"], Span]:
    check_model(model)
    check_mesh_context(model.mesh)
    ids = as_array("tokens", tokens)
    if ids.ndim != 2:
        raise UsageError(f"`tokens` must have shape [B, T]; found {ids.shape}. For one text, pass [ids].")
    span = check_span(ids.shape[0], ids.shape[1], lengths, starts)
    if state is not None:
        check_is_state(state)
    resolve_mode(model, mode)
    return device_ids(ids, model.config.vocab_size, span.valid), span


def head(model: Model, hidden: Float[Array, "... D"]) -> Float[Array, "... V"]:
    """The float32 logits of hidden states."""
    return _head(model.head, check_hidden(model, hidden), model.config.vocab_size, head_mesh(model))


def head_mesh(model: Model) -> Mesh | None:
    """The mesh over which to split the head by hand, if any. A user's head must see all the logits."""
    return model.mesh if axis_size(model.mesh, MODEL) == 1 or is_of_our_parts(model.head) else None


def resolve_mode(model: Model, mode: str = "auto", *, length: int = 4096) -> str:
    """The mode that reads `length` tokens a row here: "rnn", "parallel" or "pallas"."""
    check_model(model)
    if model.mesh is None and (rows := model.embedding.shape[0]) > model.config.vocab_size:
        raise UsageError(
            f"The embedding has {rows} rows for {model.config.vocab_size} tokens, so a mesh has padded it. "
            "Move a model between meshes with `save_model`."
        )
    beside = None if model.mesh and all(map(_is_split_by_hand, model.layers)) else model.embedding
    return choose_mode(mode, model.dtype, kernel_heads(model.config), length, beside=beside)


def check_hidden(model: Model, hidden: Any) -> Float[Array, "... D"]:
    check_model(model)
    check_mesh_context(model.mesh)
    if getattr(hidden, "shape", ())[-1:] != (model.config.width,):
        found = getattr(hidden, "shape", f"a {type(hidden).__name__}")
        raise UsageError(
            f"Expected hidden states of shape [..., {model.config.width}], "
            f"the first result of `hidden_states`; found {found}."
        )
    return jnp.asarray(hidden, model.dtype)


@functools.partial(jax.jit, static_argnames=("mode", "remat"))
def _hidden_states(
    model: Model, tokens: Int[Array, "B T"], state: State | None, span: Span, mode: str, remat: bool
) -> tuple[Float[Array, "B T D"], State]:
    if state is None:
        state = init_state(model, len(tokens))
    check_state(model, state, len(tokens))  # Outside `jit`, this would take longer than a token does.
    if not tokens.size:
        return embed(model, tokens), state
    x, state = run_layers(model, tokens, state, span, mode, remat=remat)
    return model.last_norm(x), state


def run_layers(
    model: Model, tokens: Array, state: State, span: Span, mode: str, *, remat: bool = False
) -> tuple[Array, State]:
    run = jax.checkpoint(run_block, static_argnums=5) if remat else run_block
    x, shared, after = embed(model, tokens), model.layers[0].begin(tokens), []
    for layer, before, own in zip(model.layers, state.layers, layer_spans(model, span), strict=True):
        x, shared, new = run(layer, x, shared, before, own, mode)
        after.append(new)
    return x, State(tuple(after))


def layer_spans(model: Model, span: Span) -> list[Span]:
    """`span` for each layer, with the part of any merged state that its documents begin from."""
    if model.start is None or span.starts is None:
        return [span] * len(model.layers)
    return [span._replace(restart=layer.wkv) for layer in init_state(model, len(span.starts)).layers]


def embed(model: Model, tokens: Int[Array, "B T"]) -> Float[Array, "B T D"]:
    if model.mesh is None:
        x = lookup(model.embedding, tokens).astype(model.dtype)
    else:
        x = parallel.embed(model.embedding, tokens, model.config.vocab_size, model.mesh).astype(model.dtype)
    x = model.hooks(EMBEDDING, x)
    return x if model.first_norm is None else model.first_norm(x)


# Its own jit lets like layers share one trace and one lowering, which is most of the compile time.
@functools.partial(jax.jit, static_argnums=5)
def run_block(
    layer: Any, x: Array, shared: Any, state: Any, span: Span | Segments, mode: str
) -> tuple[Array, Any, Any]:
    """Pass `x` through one layer. `shared` is what the first hands to the rest: in RWKV-7, its values."""
    if not _is_split_by_hand(layer):
        x, shared, state = layer(x, shared, state, span, mode)
    else:
        x, shared, state = parallel.run_block(layer, x, shared, state, span, mode, layer.mesh)
    # XLA would otherwise take the new states last of all, and keep every layer's input until then.
    x, state = stored((x, state))
    return x, shared, state


def _is_split_by_hand(layer: Any) -> bool:
    """Patches and users' parts must see whole values, so their blocks are left for the compiler to split."""
    if layer.mesh is None or layer.hooks.functions:
        return False
    return layer.mesh.shape[MODEL] == 1 or is_plain(layer)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _head(
    projection: Any, hidden: Float[Array, "... D"], size: int, mesh: Mesh | None
) -> Float[Array, "... V"]:
    return (
        projection(hidden, jnp.float32) if mesh is None else parallel.logits(projection, hidden, size, mesh)
    )
