"""From the names in an adapter's file, whichever program wrote it, to a model's official names."""

import math
import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

import jax.numpy as jnp

from rwkv_jax.checkpoints.containers import Container, Tensor
from rwkv_jax.checkpoints.layouts import fla, hybrid, transformers, transformers_rwkv, web_rwkv
from rwkv_jax.checkpoints.layouts.shapes import is_factor, transposed, unwrapped
from rwkv_jax.errors import CheckpointError

_FACTOR = re.compile(r"(.+)\.(init_)?lora(_A|_B|\.0|\.1)(?:\.default)?(?:\.weight)?")
_NOT_LORA = re.compile(r"\.(disha|bone|gbmm|miss|lora_magnitude_vector)")
_WEB_NAMES = {"time_faaaa": "time_first", "time_maa": "time_mix"}
# RWKV-7's trainers hold these, and no program reads them, in a model or in an adapter.
_NEVER_READ = re.compile(r"blocks\.0\.att\.v[012]")
_ADVICE = "Use the model that it was trained on."
# An adapter has the names of the folder that it was trained on.
_RENAMERS = fla.renamed, transformers.renamed, transformers_rwkv.renamed, hybrid.renamed


class Pair(NamedTuple):
    name: str  # The first factor's, in the file.
    down: Tensor
    up: Tensor


class Whole(NamedTuple):
    name: str
    tensor: Tensor


def sort_tensors(
    container: Container,
    shapes: Mapping[str, tuple[int, ...]],
    matrices: Collection[str],
    *,
    start: bool = False,
) -> tuple[dict[str, Pair], dict[str, Whole]]:
    """The file's pairs of factors and its whole tensors, by the weight that each changes. None is left out.

    `shapes` has all the model's weights, and `matrices` names those that take factors. `start` is whether
    the file should hold PiSSA's starting factors.
    """
    names = container.tensors.keys()
    is_web = any(name.endswith(".lora.0") for name in names) or (
        web_rwkv.is_converted(container) and not any(".lora_A" in name for name in names)
    )
    places = {name: name for name in shapes} | ({_web_name(name): name for name in shapes} if is_web else {})

    def place(name: str) -> tuple[str | None, bool]:
        """The weight that a name stands for, and whether the file has it transposed."""
        spellings = [name, *(rename(name) for rename in _RENAMERS)]
        target = next((places[x] for x in spellings if x in places), None)
        return target, bool(target and (is_web or fla.renamed(name) != name) and _is_turned(target))

    factors: dict[str, dict[bool, Whole]] = {}
    wholes: dict[str, Whole] = {}
    for name, tensor in sorted(container.tensors.items()):
        # fla's own low-rank matrices have names like those of web-rwkv's factors.
        factor = None if place(plain := unwrapped(name))[0] else _FACTOR.fullmatch(plain)
        _check_kind(name, tensor, is_start=bool(factor and factor[2]), start=start)
        target, is_turned = place(f"{factor[1]}.weight" if factor else plain)
        if (
            target is None
            and _NEVER_READ.fullmatch(transformers.renamed(plain))
            and "blocks.0.att.w0" in shapes
        ):
            continue
        if target is None:
            raise CheckpointError(
                f"this model has no place for {name}, under the official names or those of fla, transformers "
                "or Qwen2. Check that the model has that layer and that part."
            )
        if factor and target not in matrices and not is_turned:
            raise CheckpointError(
                f"this model has no place for {name}: only the matrices in its blocks take factors. "
                "Merge the adapter with the program that trained it."
            )
        if factor:
            # The transpose of B A is the product of their transposes, in the other order.
            found = Whole(name, transposed(tensor) if (factor[3] == ".0") != is_turned else tensor)
            first = factors.setdefault(target, {}).setdefault((factor[3] in ("_B", ".1")) != is_turned, found)
        else:
            found = Whole(name, transposed(tensor) if is_turned else tensor)
            _check_whole(found, shapes[target])
            first = wholes.setdefault(target, found)
        if first is not found:
            raise CheckpointError(f"it has both {first.name} and {name}, which are the same tensor.")
    return {name: _pair(name, two, shapes[name]) for name, two in factors.items()}, wholes


def _check_kind(name: str, tensor: Tensor, *, is_start: bool, start: bool) -> None:
    if _NOT_LORA.search(name):
        raise CheckpointError(
            f"it has {name}, so it is not plain LoRA but DiSHA, Bone, MiSS or DoRA. "
            "Merge it with the program that trained it."
        )
    if is_start and not start:
        raise CheckpointError(
            f"it has {name}, one of PiSSA's starting factors. Name the trained file, and this one as pissa."
        )
    if start and not is_start:
        raise CheckpointError(f"it has {name}, and PiSSA's starting factors are init_lora_A and init_lora_B.")
    if not jnp.issubdtype(tensor.dtype, jnp.floating):
        raise CheckpointError(f"{name} holds {tensor.dtype}; expected floating-point numbers.")


def _check_whole(whole: Whole, shape: tuple[int, ...]) -> None:
    # Files differ in their axes of one, and in whether a vector is cut into heads.
    found, wanted = ([n for n in axes if n != 1] for axes in (whole.tensor.shape, shape))
    if math.prod(found) != math.prod(wanted) or (found != wanted and min(len(found), len(wanted)) > 1):
        raise CheckpointError(
            f"{whole.name} has shape {whole.tensor.shape}, not this model's {shape}. {_ADVICE}"
        )


def _pair(target: str, two: Mapping[bool, Whole], shape: tuple[int, ...]) -> Pair:
    down, up = (two[is_up].tensor.shape if is_up in two else None for is_up in (False, True))
    rank = down[0] if down else 0
    if not rank or len(shape) != 2 or (down, up) != ((rank, shape[1]), (shape[0], rank)):
        raise CheckpointError(
            f"its two factors for {target} ({' and '.join(x.name for x in two.values())}) have the shapes "
            f"{down} and {up}, which do not make this model's {shape}. {_ADVICE}"
        )
    return Pair(two[False].name, two[False].tensor, two[True].tensor)


def _is_turned(name: str) -> bool:
    return is_factor(name) or name.endswith(".time_state")


def _web_name(name: str) -> str:
    for official, theirs in _WEB_NAMES.items():
        name = name.replace(official, theirs)
    return name
