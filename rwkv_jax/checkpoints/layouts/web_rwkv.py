"""The `.st` files of web-rwkv and Ai00: float16, with low-rank factors and tuned states transposed."""

import operator
import re

import jax.numpy as jnp
import numpy as np

from rwkv_jax.checkpoints.containers import Container
from rwkv_jax.checkpoints.layouts.shapes import Tensors, collected, is_factor, transposed
from rwkv_jax.errors import UsageError

_PER_HEAD = re.compile(r"blocks\.\d+\.att\.time_(decay|faaaa)")
_STATE = ".time_state"


def matches(container: Container) -> bool:
    """RWKV-4 is stored as in the official layout, so it matches only by its dtype."""
    tensors = container.tensors
    if container.kind != "safetensors":
        return False
    if "blocks.0.att.time_mix_w1" in tensors:
        return True
    if "blocks.0.att.gate.weight" in tensors:
        return "blocks.0.att.time_first" in tensors and len(tensors["blocks.0.att.time_first"].shape) == 2
    width = tensors["emb.weight"].shape[-1:] if "emb.weight" in tensors else None
    for name, tensor in tensors.items():
        if re.fullmatch(r"blocks\.\d+\.att\.[wavg]1", name) and len(set(tensor.shape)) == 2:
            return tensor.shape[1:] == width
    # Square matrices, such as a tuned state's, look the same either way.
    return is_converted(container)


def is_converted(container: Container) -> bool:
    """Whether it is written as web-rwkv's converter writes: safetensors, all float16, marked as torch's.

    Trainers write torch's own format, in bfloat16 or float32. Only with no mark does the suffix count.
    """
    return (
        container.kind == "safetensors"
        and all(tensor.dtype == np.float16 for tensor in container.tensors.values())
        and (container.metadata.get("format") == "pt" or container.path.suffix.lower() != ".safetensors")
    )


def to_official(container: Container) -> Tensors:
    renames = {}
    if gated := "blocks.0.att.gate.weight" in container.tensors:
        renames["time_first"] = "time_faaaa"
    if sixth := "blocks.0.att.time_mix_w1" in container.tensors:
        renames["time_mix"] = "time_maa"
    named = ((_renamed(name, renames), tensor) for name, tensor in container.tensors.items())
    tensors = _turned(collected(named))
    return _once_a_head(tensors) if gated and not sixth else tensors


def from_official(tensors: Tensors) -> Tensors:
    """The names and shapes. The caller rounds to float16."""
    if "emb.weight" not in tensors or not all(
        jnp.issubdtype(t.dtype, jnp.floating) for t in tensors.values()
    ):
        raise UsageError("A .st file holds only RWKV-4 to RWKV-7, unquantised. Choose the official layout.")
    if {"blocks.0.att.time_first", "blocks.0.att.ln_x.weight"} <= tensors.keys():
        raise UsageError("web-rwkv cannot run RWKV-5.0, which this is. Choose the official layout.")
    written, width = {}, tensors["emb.weight"].shape[1]
    for name, tensor in _turned(tensors).items():
        if _PER_HEAD.fullmatch(name) and tensor.size < width:
            shape = tensor.size, width // tensor.size
            tensor = tensor.map(operator.methodcaller("repeat", shape[1]), shape=(width,)).reshape(*shape)
        written[_renamed(name, {"time_faaaa": "time_first", "time_maa": "time_mix"})] = tensor
    return written


def _renamed(name: str, renames: dict[str, str]) -> str:
    for old, new in renames.items():
        name = name.replace(old, new)
    return name


def _turned(tensors: Tensors) -> Tensors:
    return {n: transposed(t) if is_factor(n) or n.endswith(_STATE) else t for n, t in tensors.items()}


def _once_a_head(tensors: Tensors) -> Tensors:
    """RWKV-5.1 is stored as 5.2, with each head's decay and bonus repeated across the head."""
    vectors = {name: tensor for name, tensor in tensors.items() if _PER_HEAD.fullmatch(name)}
    for tensor in vectors.values():
        if len(tensor.shape) != 2 or not tensor.size or ((values := tensor.read()) != values[:, :1]).any():
            return tensors
    return tensors | {name: t.map(lambda x: x[:, 0], shape=t.shape[:1]) for name, t in vectors.items()}
