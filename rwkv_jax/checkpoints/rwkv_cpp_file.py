"""Reads rwkv.cpp's `.bin` files: a header, then each tensor's description followed by its data."""

import struct
from pathlib import Path
from typing import BinaryIO

from rwkv_jax.checkpoints.ggml import ggml_tensor
from rwkv_jax.checkpoints.tensor import Tensor
from rwkv_jax.errors import CheckpointError

# rwkv.cpp's own numbering, which is not ggml's.
_KINDS = {
    **dict(enumerate(("F32", "F16", "Q4_0", "Q4_1", "Q4_1_O", "Q4_2", "Q4_3", "Q5_0", "Q5_1", "Q8_0"))),
    **dict(enumerate(("Q8_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q8_K"), start=10)),
}
_LONGEST_NAME = 1024


def open_rwkv_cpp(path: Path) -> tuple[dict[str, Tensor], dict[str, int]]:
    """The tensors, and the sizes that the header states."""
    tensors: dict[str, Tensor] = {}
    try:
        with path.open("rb") as file:
            _, version, vocab_size, width, layers, _ = _integers(file, 6)
            if version not in (100, 101):
                raise CheckpointError(
                    f"{path} is a ggml file of version {version}, and rwkv.cpp writes 100 or 101. "
                    "Use the model's .pth or GGUF file."
                )
            while file.peek(1):
                name, kind, shape = _description(file)
                if name in tensors:
                    raise ValueError(f"it has {name} twice")
                if version == 100 and kind.startswith("Q"):
                    raise CheckpointError(
                        f"{path} was quantised by an early rwkv.cpp, whose blocks are obsolete. "
                        "Quantise the model again, or use its .pth file."
                    )
                tensors[name], end = ggml_tensor(path, name, kind, shape, file.tell())
                file.seek(end)
    except (OSError, ValueError) as error:
        raise CheckpointError(f"{path} is truncated or damaged ({error}). Download it again.") from error
    return tensors, {"vocab_size": vocab_size, "width": width, "layers": layers}


def _description(file: BinaryIO) -> tuple[str, str, tuple[int, ...]]:
    axes, length, code = _integers(file, 3)
    if not (1 <= axes <= 4 and 1 <= length <= _LONGEST_NAME and code in _KINDS):
        raise ValueError(f"a tensor has {axes} axes, a name of {length} bytes and type {code}")
    shape = _integers(file, axes)[::-1]
    return file.read(length).decode(), _KINDS[code], shape


def _integers(file: BinaryIO, count: int) -> tuple[int, ...]:
    if len(data := file.read(4 * count)) < 4 * count:
        raise ValueError("it ends inside a header")
    return struct.unpack(f"<{count}i", data)
