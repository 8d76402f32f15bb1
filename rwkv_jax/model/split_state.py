"""The form in which a large batch holds RWKV-7's states while the fused kernels decode it."""

from typing import Any

from flax import struct

from rwkv_jax.model.state import State
from rwkv_jax.ops.fused import halves


class SplitState(struct.PyTreeNode):
    """Each head's state is in `halves`. Rows can be moved as they are, but only `whole` may be read."""

    layers: tuple[Any, ...]

    @staticmethod
    def of(state: State) -> "SplitState":
        return SplitState(tuple(each.replace(wkv=halves.split(each.wkv)) for each in state.layers))

    def whole(self) -> State:
        return State(tuple(each.replace(wkv=halves.joined(each.wkv)) for each in self.layers))


def in_form(state: State | SplitState, is_split: bool) -> Any:
    if isinstance(state, SplitState):
        return state if is_split else state.whole()
    return SplitState.of(state) if is_split else state
