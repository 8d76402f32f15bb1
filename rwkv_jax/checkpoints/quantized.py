"""Quantised matrices in a model's file: the codes and scales as tensors, and a table of them as metadata."""

import dataclasses
import json
import math
import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from rwkv_jax.checkpoints.containers import Container, Tensor
from rwkv_jax.checkpoints.names import official_name, official_tensors
from rwkv_jax.errors import CheckpointError, UsageError
from rwkv_jax.model.model import Model, named_weights
from rwkv_jax.model.projections import Dense
from rwkv_jax.model.quantized import NF4_BLOCK, is_quantized
from rwkv_jax.model.quantizing import KINDS, assemble, choose_kinds, quantized_weights, source_digest

TABLE_KEY = "rwkv_jax.quantized"
FP8_KEY = "rwkv_jax.fp8"  # It names the kind of float8.


@dataclasses.dataclass(frozen=True)
class Packed(Tensor):
    """A matrix that is stored quantised. `read` expands it, and `parts` gives its codes and scales."""

    kind: str
    digest: str
    parts: Callable[[], tuple[np.ndarray, np.ndarray]]


def packed_tensors(model: Model) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """A model's tensors under their official names, and the metadata for any that are quantised."""
    plain = jax.tree.map(lambda x: Dense(x.codes) if is_quantized(x) else x, model, is_leaf=is_quantized)
    tensors, table = official_tensors(plain), {}
    for ours, matrix in quantized_weights(model).items():
        # Under the matrix's own name, another program might take the codes for weights.
        name = official_name(ours)
        tensors |= {f"{name}.codes": tensors.pop(name), f"{name}.scale": np.asarray(matrix.scale, np.float32)}
        table[name] = {"kind": matrix.kind, "shape": matrix.shape, "source": source_digest(matrix)}
    fp8 = {FP8_KEY: "e4m3fn"} if any(entry["kind"] == "fp8" for entry in table.values()) else {}
    return tensors, {TABLE_KEY: json.dumps(table), **fp8} if table else {}


def gather_packed(container: Container) -> Container:
    """The container with each quantised matrix as one tensor again, so that the usual checks apply."""
    tensors = dict(container.tensors)
    name = "matrices"
    try:
        for name, entry in json.loads(container.metadata[TABLE_KEY]).items():
            if name in tensors:
                raise ValueError(name)
            tensors[name] = _packed(tensors.pop(f"{name}.codes"), tensors.pop(f"{name}.scale"), **entry)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise CheckpointError(
            f"{container.path} is damaged: its metadata does not describe its quantised {name}. "
            "Quantise the original model again."
        ) from None
    return dataclasses.replace(container, tensors=tensors)


def plan_kinds(container: Container, empty: Model, quantize: str | None) -> dict[str, str]:
    """The kind that each quantised weight will have, by name: the one asked for, or else the one stored."""
    tensors = {name: container.tensors.get(official_name(name)) for name in named_weights(empty)}
    stored = {name: tensor.kind for name, tensor in tensors.items() if isinstance(tensor, Packed)}
    if odd := stored.keys() - choose_kinds("int8", empty).keys():
        raise CheckpointError(f"{container.path} is damaged: {official_name(min(odd))} cannot be quantised.")
    kinds = stored | choose_kinds(quantize, empty)
    for name, kind in stored.items():
        if kind.removesuffix("-activations") != kinds[name].removesuffix("-activations"):
            raise UsageError(
                f"{container.path} already holds {official_name(name)} as {kind}, and rounding it again to "
                f"{kinds[name]} would add the losses. Leave out quantize, or load the original model."
            )
    return kinds


def _packed(codes: Tensor, scale: Tensor, kind: str, shape: Any, source: str) -> Packed:
    outputs, inputs = shape = tuple(shape)
    blocks = -(-math.prod(shape) // NF4_BLOCK)
    wanted = ((blocks, NF4_BLOCK // 2), "uint8") if kind == "nf4" else (shape, "int8")
    fits = (codes.shape, codes.dtype) == wanted and (scale.shape, scale.dtype) == (wanted[0][:1], "float32")
    is_known = kind in KINDS and type(outputs) is type(inputs) is int and re.fullmatch("[0-9a-f]{32}", source)
    if not (fits and is_known):
        raise ValueError(kind)

    def parts() -> tuple[np.ndarray, np.ndarray]:
        return codes.read(), scale.read()

    def read() -> np.ndarray:
        return np.array(assemble(kind, *parts(), source, shape).matrix())

    return Packed(shape, np.dtype("float32"), read, kind, source, parts)
