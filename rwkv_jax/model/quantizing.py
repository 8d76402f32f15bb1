"""Which matrices `quantize` means, and their rounding, which happens on the host."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from rwkv_jax.errors import UsageError
from rwkv_jax.model.model import Model, named_weights, path_name, split_name
from rwkv_jax.model.projections import Dense
from rwkv_jax.model.quantized import (
    FP8,
    FP8_MAX,
    NF4_BLOCK,
    NF4_LEVELS,
    Fp8Rows,
    Int8Rows,
    NF4Blocks,
    Quantized,
    is_quantized,
)

KINDS = ("int8", "int8-activations", "fp8", "nf4")
_DIGITS = {"1": "int8", "2": "nf4"}
_SLAB = 2**17  # Weights rounded at once: few enough to stay in the cache, and to cost no memory.


def choose_kinds(quantize: str | None, empty: Model) -> dict[str, str]:
    """The kind of each weight to quantise, by name."""
    nodes = jax.tree.leaves_with_path(empty, is_leaf=_is_dense)
    layers = {
        f"{path_name(path)}.weight": split_name(path_name(path))[0] for path, x in nodes if _is_dense(x)
    }
    if quantize is None:
        return {}
    check_spelling(quantize)
    if (kind := quantize.lower()) in KINDS:
        # Float8's errors would go straight from the head into the scores, and it is a small part of the work.
        return {name: kind for name, layer in layers.items() if layer is not None or kind != "fp8"}
    if len(quantize) > len(empty.layers):
        raise UsageError(
            f"quantize has a digit for each of {len(quantize)} layers, but the model has "
            f"{len(empty.layers)}. Shorten it."
        )
    chosen: dict[int | None, str] = {at: _DIGITS[digit] for at, digit in enumerate(quantize) if digit != "0"}
    return {name: chosen[layer] for name, layer in layers.items() if layer in chosen}


def check_spelling(quantize: Any) -> None:
    if not isinstance(quantize, str) or not (quantize.lower() in KINDS or re.fullmatch("[012]*", quantize)):
        raise UsageError(
            f"quantize is {quantize!r:.80}; choose {', '.join(KINDS)}, or a string with a digit for each "
            'layer, such as "2210": 0 leaves it as it is, 1 is int8 and 2 is NF4.'
        )


def spell_kinds(kinds: Mapping[str, str], layers: int) -> str | None:
    """The `quantize` that means `kinds`, or None if nothing is quantised."""
    by_layer = {split_name(name)[0]: kind for name, kind in kinds.items()}
    if not by_layer:
        return None
    if None in by_layer or not set(by_layer.values()) <= set(_DIGITS.values()):
        return " and ".join(sorted(set(by_layer.values())))
    digits = {kind: digit for digit, kind in _DIGITS.items()}
    return "".join(digits[by_layer[at]] if at in by_layer else "0" for at in range(layers))


def weight_bytes(empty: Model, kinds: Mapping[str, str]) -> int:
    """The memory that such a model's weights will take."""

    def size(kind: str | None, weight: Any) -> int:
        if kind is None:
            return weight.size * empty.dtype.itemsize
        groups = -(-weight.size // NF4_BLOCK) if kind == "nf4" else weight.shape[0]
        return 4 * groups + (groups * NF4_BLOCK // 2 if kind == "nf4" else weight.size)

    return sum(size(kinds.get(name), weight) for name, weight in named_weights(empty).items())


def quantization(model: Model) -> str | None:
    return spell_kinds({name: x.kind for name, x in quantized_weights(model).items()}, len(model.layers))


def quantized_weights(model: Model) -> dict[str, Quantized]:
    """Each quantised matrix, under the name that it would have as a plain weight."""
    nodes = jax.tree.leaves_with_path(model, is_leaf=is_quantized)
    return {f"{path_name(path)}.weight": node for path, node in nodes if is_quantized(node)}


def unwrap_quantized(model: Model) -> Model:
    """Where `map_weights` put a quantised matrix in a `Dense`, let it be the projection itself."""
    return jax.tree.map(
        lambda x: x.weight if _is_dense(x) and is_quantized(x.weight) else x, model, is_leaf=_is_dense
    )


def quantize_matrix(kind: str, values: np.ndarray, digest: str) -> Quantized:
    if kind != "nf4":
        return assemble(kind, *_by_slabs(_fp8 if kind == "fp8" else _int8, values), digest, values.shape)
    flat = values.ravel()
    if extra := -flat.size % NF4_BLOCK:
        flat = np.concatenate([flat, np.zeros(extra, flat.dtype)])
    return assemble(kind, *_by_slabs(_nf4, flat.reshape(-1, NF4_BLOCK)), digest, values.shape)


def assemble(
    kind: str, codes: np.ndarray, scale: np.ndarray, digest: str, shape: tuple[int, ...]
) -> Quantized:
    fields: tuple[Any, ...] = codes, scale, np.frombuffer(bytes.fromhex(digest), np.uint8), tuple(shape)
    if kind in ("fp8", "nf4"):
        return (Fp8Rows if kind == "fp8" else NF4Blocks)(*fields)
    return Int8Rows(*fields).replace(activations=kind != "int8")


def source_digest(matrix: Quantized) -> str:
    return np.asarray(matrix.source).tobytes().hex()


def _by_slabs(
    rounding: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]], groups: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    step = max(1, _SLAB // groups.shape[1])
    with np.errstate(invalid="ignore"):  # A weight that is not finite lives on in its scale.
        parts = [rounding(groups[at : at + step].astype(np.float32)) for at in range(0, len(groups), step)]
    return np.concatenate([codes for codes, _ in parts]), np.concatenate([scale for _, scale in parts])


def _int8(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    scale = np.abs(rows).max(1) / np.float32(127)
    steps = rows / np.where(scale > 0, scale, 1)[:, None]
    # The cast drops the fraction, so halves go away from zero.
    return (steps + np.copysign(np.float32(0.5), steps)).clip(-127, 127).astype(np.int8), scale


def _fp8(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    scale = np.abs(rows).max(1) / np.float32(FP8_MAX)
    return (rows / np.where(scale > 0, scale, 1)[:, None]).astype(FP8).view(np.int8), scale


def _nf4(blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    scale = np.abs(blocks).max(1)
    unit = blocks / np.where(scale > 0, scale, 1)[:, None]
    codes = np.zeros(blocks.shape, np.uint8)
    for boundary in (NF4_LEVELS[1:] + NF4_LEVELS[:-1]) / 2:  # Several times faster than `searchsorted`.
        codes += (unit > boundary).view(np.uint8)
    return codes[:, ::2] | codes[:, 1::2] << 4, scale


def _is_dense(node: Any) -> bool:
    return type(node) is Dense  # A user's subclass stays plain, since rounding would drop its code.
