"""rwkv.cpp's layout: the official names, with some work on the decays done in advance."""

from collections.abc import Iterator

import numpy as np

from rwkv_jax.checkpoints.containers import Container, Tensor
from rwkv_jax.checkpoints.layouts.settings import require_layers
from rwkv_jax.checkpoints.layouts.shapes import Tensors, collected, official_shape, unstacked
from rwkv_jax.errors import CheckpointError

# Float32 rounds an extreme decay to 0 or 1, whose logarithms are infinite. These round to the same.
_NEARLY_ZERO, _NEARLY_ONE = 1e-46, 1 - 2**-26


def matches(container: Container) -> bool:
    return container.kind == "rwkv.cpp"


def to_official(container: Container) -> Tensors:
    header, embedding = container.header, container.tensors.get("emb.weight")
    if embedding and embedding.shape != (stated := (header["vocab_size"], header["width"])):
        raise CheckpointError(
            f"its header states an embedding of {stated}, but emb.weight has shape {embedding.shape}. "
            "Convert the model again."
        )
    tensors = collected(_official(container.tensors, header["width"]))
    require_layers(header["layers"], "header", tensors)
    return tensors


def _official(tensors: Tensors, width: int) -> Iterator[tuple[str, Tensor]]:
    sixth = "blocks.0.att.time_maa_x" in tensors
    fifth = "blocks.0.att.ln_x.weight" in tensors and not sixth
    for name, tensor in tensors.items():
        match name.rpartition(".att.")[2]:
            case "x_rwkvag":
                yield from unstacked(name, tensor, name.removesuffix("rwkvag"), "rwkvag")
            case "time_decay" if sixth:
                yield name, tensor.reshape(1, 1, tensor.size)
            case "time_decay" if fifth:
                yield (
                    name,
                    _by_head(tensor, width).map(lambda x: _log(-_log(x, _NEARLY_ONE)), dtype="float32"),
                )
            case "time_decay":
                yield name, tensor.map(lambda x: _log(-x), dtype="float32")
            case "time_first" if fifth:
                yield name, _by_head(tensor, width).map(_log, dtype="float32")
            case "time_faaaa":
                yield name, _by_head(tensor, width)
            case _:
                yield name, official_shape(name, tensor)


def _by_head(tensor: Tensor, width: int) -> Tensor:
    """[H] where there is one value a head, else [H, N]. The converter squeezes a single head away."""
    if tensor.size != width:
        return tensor.reshape(tensor.size)
    heads = tensor.shape[0] if len(tensor.shape) == 3 else 1
    return tensor.reshape(heads, width // heads)


def _log(values: np.ndarray, most: float = np.inf) -> np.ndarray:
    return np.log(np.clip(values.astype(np.float64), _NEARLY_ZERO, most))
