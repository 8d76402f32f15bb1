"""What the blocks of all architectures have in common."""

from collections.abc import Iterator
from typing import Any

import jax
from flax import struct
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from rwkv_jax.model.architectures import is_ours
from rwkv_jax.model.hooks import NEURONS, Hooks, serialised_without_hooks
from rwkv_jax.model.layers import gradient_apart
from rwkv_jax.ops.span import Span

Stream = Float[Array, "B T D"]
Vector = Float[Array, " D"]


@serialised_without_hooks
class Block(struct.PyTreeNode):
    """A mixer over time and then a feed-forward network, each behind its norm and added to the stream.

    The mixer is called as `att(x, shared, state, span, mode, hook)` and returns `(y, shared, state)`, where
    `shared` is what earlier layers hand on: in RWKV-7, the first one's values. It has `empty_state(batch)`,
    and `points`, the names that it passes to `hook`. `ffn(x, state, span)` returns `(y, state)`.
    """

    att_norm: Any
    att: Any
    ffn_norm: Any
    ffn: Any
    hooks: Hooks = Hooks()
    mesh: Mesh | None = struct.field(pytree_node=False, default=None)  # The model's.

    def __call__(self, x: Stream, shared: Any, state: Any, span: Span, mode: str) -> tuple[Stream, Any, Any]:
        x = self.hooks("input", x)
        # The gradient here is a sum of up to twelve terms, too large to share a kernel.
        change, shared, state = self.att(
            gradient_apart(self.att_norm(x)), shared, state, span, mode, self.hooks
        )
        x += self.hooks("att", change)
        change, state = self.hooked_ffn()(self.ffn_norm(x), state, span)
        return self.hooks("output", x + self.hooks("ffn", change)), shared, state

    def hooked_ffn(self) -> Any:
        """The feed-forward network. Its "neurons" are the input of its projection `value`."""
        if not (self.hooks.reaches(NEURONS) and self._has_neurons):
            return self.ffn
        return self.ffn.replace(value=lambda x, *more: self.ffn.value(self.hooks(NEURONS, x), *more))

    @property
    def _has_neurons(self) -> bool:
        return hasattr(self.ffn, "replace") and callable(getattr(self.ffn, "value", None))

    def begin(self, tokens: Int[Array, "B T"]) -> Any:
        """The `shared` that the first layer is called with. Override it to give layers the tokens."""
        return None

    @property
    def points(self) -> tuple[str, ...]:
        return "input", *self.att.points, "att", *[NEURONS] * self._has_neurons, "ffn", "output"

    def __repr__(self) -> str:
        return f"Block(points {', '.join(self.points)})"


def is_plain(block: Block) -> bool:
    """Whether it is a `Block` of the library's own parts, of which the engine and meshes may assume more."""
    return type(block) is Block and is_of_our_parts(block)


def is_of_our_parts(tree: Any) -> bool:
    return all(is_ours(kind) or kind in (tuple, type(None)) for kind in _node_types(jax.tree.structure(tree)))


def _node_types(structure: Any) -> Iterator[type]:
    if (node := structure.node_data()) is not None:
        yield node[0]
    for child in structure.children():
        yield from _node_types(child)
