"""The rearrangements that layouts share. What has the wrong shape is left for the official check to name."""

import operator
import re
from collections.abc import Iterable, Sequence

from rwkv_jax.checkpoints.tensor import Tensor
from rwkv_jax.errors import CheckpointError

Tensors = dict[str, Tensor]

# The low-rank factors of RWKV-7 and RWKV-6, which the official layout alone stores as [in, out].
_FACTOR = re.compile(r"blocks\.\d+\.att\.([wavg][12]|time_(maa|decay)_w[12])")
# The vectors that it stores as [1, 1, D].
_BROADCAST = re.compile(r"blocks\.\d+\.(att|ffn)\.(x_[rwkvag]|[wav]0|k_[ka]|time_(mix|maa)_[xwkvrg])")
_WRAPPERS = re.compile(
    r"(?<![^.])(_orig_mod|_forward_module|_(fsdp|checkpoint)_wrapped_module|module|base_model\.model|base_layer)\."
)


def is_factor(name: str) -> bool:
    return bool(_FACTOR.fullmatch(name))


def transposed(tensor: Tensor) -> Tensor:
    if len(tensor.shape) < 2:
        return tensor
    return tensor.map(lambda values: values.mT, shape=(*tensor.shape[:-2], *tensor.shape[:-3:-1]))


def official_shape(name: str, tensor: Tensor) -> Tensor:
    """For a tensor with its official name, from a layout with [out, in] factors and perhaps flat vectors."""
    return transposed(tensor) if is_factor(name) else broadcast(name, tensor)


def broadcast(name: str, tensor: Tensor) -> Tensor:
    """A flat vector as [1, 1, D], where the official layout has it so."""
    is_flat = _BROADCAST.fullmatch(name) and tensor.shape == (tensor.size,)
    return tensor.reshape(1, 1, tensor.size) if is_flat else tensor


def unwrapped(name: str) -> str:
    """A tensor's name without what `torch.compile`, DDP, DeepSpeed, Lightning, FSDP and `peft` add to it."""
    return _WRAPPERS.sub("", name)


def unstacked(name: str, tensor: Tensor, prefix: str, letters: Sequence[str]) -> list[tuple[str, Tensor]]:
    """A stack of vectors as [1, 1, D] tensors, each named by the prefix and its letter."""
    if not tensor.shape or tensor.shape[0] != len(letters):
        raise CheckpointError(f"{name} has shape {tensor.shape}; expected {len(letters)} vectors.")
    shape = 1, 1, tensor.size // len(letters)
    rows = tensor.reshape(len(letters), *shape)
    return [(prefix + q, rows.map(operator.itemgetter(i), shape=shape)) for i, q in enumerate(letters)]


def collected(named: Iterable[tuple[str, Tensor]]) -> Tensors:
    tensors: Tensors = {}
    for name, tensor in named:
        if tensors.setdefault(name, tensor) is not tensor:
            raise CheckpointError(f"two of its tensors both stand for {name}. Convert the model again.")
    return tensors


def count_layers(names: Iterable[str]) -> int:
    return len({match[1] for name in names if (match := re.match(r"blocks\.(\d+)\.", name))})
