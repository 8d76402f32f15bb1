"""The pieces of the forward pass on a mesh. Under `shard_map`, each device runs a narrower plain model."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh, PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from rwkv_jax.devices import MODEL
from rwkv_jax.model.block import Block, Stream
from rwkv_jax.model.ids import lookup
from rwkv_jax.model.model import path_name
from rwkv_jax.model.projections import Dense, LoRA, Padded, Projection, is_projection
from rwkv_jax.model.quantized import Int8Rows, NF4Rows
from rwkv_jax.model.sharding import (
    INPUTS,
    node_specs,
    partition,
    split_axis,
    state_specs,
    weight_specs,
)
from rwkv_jax.ops.segments import Segments
from rwkv_jax.ops.span import Span

Judged = tuple[Array, Array, Array]

# Below any logit, and yet finite, so that a device which holds only padding gives no NaN.
_NEVER = -1e30


def run_block(
    layer: Block, x: Stream, shared: Any, state: Any, span: Span | Segments, mode: str, mesh: Mesh
) -> tuple[Stream, Any, Any]:
    def on_device(layer: Block, *arguments: Any) -> tuple[Stream, Any, Any]:
        if mesh.shape[MODEL] > 1:
            layer = jax.tree.map_with_path(_block_part, layer, is_leaf=is_projection)
        return layer(*arguments, mode)  # type: ignore[call-arg]

    rows = partition(mesh, rows=len(x))
    flowing = rows, partition(mesh, rows=len(x), split=2), state_specs(state, mesh)
    where = Span(rows, rows, partition(mesh, rows=len(x), split=1)) if isinstance(span, Span) else rows  # type: ignore[arg-type]
    specs = weight_specs(layer, mesh), *flowing, where
    return _on_each(on_device, mesh, specs, flowing)(layer, x, shared, state, span)


def embed(table: Float[Array, "V D"], tokens: Int[Array, "B T"], size: int, mesh: Mesh) -> Stream:
    """`lookup` in a table whose first `size` rows are the vocabulary's."""

    def on_device(table: Array, tokens: Array) -> Stream:
        if mesh.shape[MODEL] == 1:
            return lookup(table, tokens)
        ids, is_here = _own_ids(tokens, len(table))
        found = lax.psum(jnp.where(is_here[..., None], lookup(table, ids), 0), MODEL)
        return jnp.where(((tokens >= 0) & (tokens < size))[..., None], found, jnp.nan)

    rows = partition(mesh, rows=len(tokens))
    return _on_each(on_device, mesh, (partition(mesh, split=0), rows), rows)(table, tokens)


def logits(head: Projection, hidden: Float[Array, "... D"], size: int, mesh: Mesh) -> Float[Array, "... V"]:
    def on_device(head: Projection, hidden: Array) -> Array:
        return _part(head)(hidden, jnp.float32)

    count = len(hidden) if hidden.ndim > 1 else None
    specs = node_specs("head", head, mesh), partition(mesh, rows=count)
    result = partition(mesh, rows=count, split=hidden.ndim - 1)
    return _on_each(on_device, mesh, specs, result)(head, hidden)[..., :size]


def judge(
    summarise: Callable[[Any, Array, Array], Judged],
    head: Projection,
    hidden: Float[Array, "... D"],
    targets: Int[Array, "..."],
    size: int,
    mesh: Mesh,
) -> Judged:
    """`summarise` over the whole vocabulary: each target's log-probability, its logit and the largest logit.

    Each device summarises its own ids, so only three numbers a position pass between them.
    """
    count = len(targets) if targets.ndim else None
    rows = partition(mesh, rows=count)
    specs = node_specs("head", head, mesh), rows, rows
    if mesh.shape[MODEL] == 1:
        return _on_each(summarise, mesh, specs, rows)(head, hidden, targets)

    def on_device(head: Any, hidden: Array, targets: Array) -> Judged:
        part = _part(head)
        width = part.shape[0]
        ids, is_here = _own_ids(targets, width)

        def real_logits(x: Array, out: DTypeLike) -> Array:
            is_real = lax.axis_index(MODEL) * width + jnp.arange(width) < size
            return jnp.where(is_real, part(x, out), _NEVER) if size % mesh.shape[MODEL] else part(x, out)

        logprobs, chosen, best = summarise(real_logits, hidden, ids)
        found = (chosen - best) - logprobs, jnp.where(is_here, chosen, 0), best
        return jax.tree.map(lambda x: x[..., None], found)

    by_device = partition(mesh, rows=count, split=targets.ndim)
    totals, chosen, bests = _on_each(on_device, mesh, specs, by_device)(head, hidden, targets)
    chosen, best = jnp.where((targets >= 0) & (targets < size), chosen.sum(-1), jnp.nan), bests.max(-1)
    return chosen - best - jnp.log(jnp.exp(bests - best[..., None] + totals).sum(-1)), chosen, best


def _on_each(function: Callable[..., Any], mesh: Mesh, inputs: Any, outputs: PartitionSpec | tuple) -> Any:
    # The check needs every scan and kernel to declare the axes that it varies over, and they know of none.
    return jax.shard_map(function, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)


def _own_ids(ids: Int[Array, "..."], count: int) -> tuple[Int[Array, "..."], Bool[Array, "..."]]:
    """Where `ids` are among this device's `count`, or 0 for those that are not; and which are."""
    own = ids - lax.axis_index(MODEL) * count
    is_here = (own >= 0) & (own < count)
    return jnp.where(is_here, own, 0), is_here


def _block_part(path: tuple[Any, ...], node: Any) -> Any:
    if not is_projection(node):
        return node
    return _Summed(_part(node, MODEL)) if split_axis(path_name(path), node) == INPUTS else _part(node)


def _part(whole: Any, across: str | None = None) -> Any:
    """The projection that this device's arrays make. `across` is the mesh's axis, if it splits the inputs."""
    if isinstance(whole, LoRA):
        return whole.replace(base=_part(whole.base, across))
    if isinstance(whole, Int8Rows):
        return whole.replace(shape=whole.codes.shape, across=across)
    if isinstance(whole, NF4Rows):
        return whole.replace(shape=(len(whole.codes), 2 * whole.codes.size // len(whole.codes)))
    return Dense(whole.weight) if isinstance(whole, Padded) else whole


@dataclasses.dataclass(frozen=True)
class _Summed:
    """A projection that has some of its inputs on each device."""

    part: Any

    def __call__(self, x: Float[Array, "... In"], out: DTypeLike | None = None) -> Float[Array, "... Out"]:
        width = (self.part.base if isinstance(self.part, LoRA) else self.part).shape[1]
        if x.shape[-1] > width:  # It reads the stream, which every device has whole.
            x = lax.dynamic_slice_in_dim(x, lax.axis_index(MODEL) * width, width, -1)
        return lax.psum(self.part(x, out), MODEL)
