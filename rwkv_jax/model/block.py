"""What the blocks of all architectures have in common."""

from typing import Any

from flax import struct
from jax.sharding import Mesh
from jaxtyping import Array, Float

from rwkv_jax.model.hooks import Hooks
from rwkv_jax.model.layers import gradient_apart
from rwkv_jax.ops.span import Span

Stream = Float[Array, "B T D"]
Vector = Float[Array, " D"]


class Block(struct.PyTreeNode):
    """A mixer over time and then a feed-forward network, each behind its norm and added to the stream.

    A mixer is called with the normed stream, what earlier layers hand on (in RWKV-7, the first one's values),
    and the layer's state. It has `empty_state(batch)`, and `points`, the names of its hooks.
    """

    att_norm: Any
    att: Any
    ffn_norm: Any
    ffn: Any
    hooks: Hooks = struct.field(pytree_node=False, default=Hooks())
    mesh: Mesh | None = struct.field(pytree_node=False, default=None)  # The model's.

    def __call__(self, x: Stream, shared: Any, state: Any, span: Span, mode: str) -> tuple[Stream, Any, Any]:
        x = self.hooks("input", x)
        # The gradient here is a sum of up to twelve terms, too large to share a kernel.
        change, shared, state = self.att(
            gradient_apart(self.att_norm(x)), shared, state, span, mode, self.hooks
        )
        x += self.hooks("att", change)
        change, state = self.ffn(self.ffn_norm(x), state, span)
        return self.hooks("output", x + self.hooks("ffn", change)), shared, state

    @property
    def points(self) -> tuple[str, ...]:
        return "input", *self.att.points, "att", "ffn", "output"

    def __repr__(self) -> str:
        return f"Block(points {', '.join(self.points)})"
