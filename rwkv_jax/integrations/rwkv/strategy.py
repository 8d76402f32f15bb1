"""Reads a strategy string, such as "cuda fp16i8 *10 -> cpu fp32"."""

import re
import warnings

import jax

from rwkv_jax import devices
from rwkv_jax.errors import UsageError

_SEGMENT = re.compile(r"(cpu|cuda|mps|dml)(?::(\d+))? +(fp32|fp16|bf16)(i8)?(?: +\*\d+(\+)?)?")


def read_strategy(strategy: str) -> tuple[jax.Device, str, str | None]:
    """The first segment's device and dtype, and any quantisation, with one warning for the rest."""
    parts = strategy.split("->") if isinstance(strategy, str) else [""]
    segments = [match for part in parts if (match := _SEGMENT.fullmatch(part.strip()))]
    if len(segments) < len(parts):
        raise UsageError(
            f"Cannot read the strategy {strategy!r}. Expected a device (cpu, cuda, cuda:N, mps or dml) "
            'and a dtype (fp32, bf16 or fp16), as in "cpu fp32".'
        )
    kind, index, precision = segments[0].group(1, 2, 3)
    named = _find_device(kind, int(index or 0))
    device, dtype = named or devices.default_device(), "float32" if precision == "fp32" else "bfloat16"
    quantize = "int8" if all(segment[4] for segment in segments) else None
    differences = {
        "JAX has no such device": named is None,
        "the chunked recurrence overflows fp16": precision == "fp16",
        "i8 has no effect unless every part has it": not quantize and any(segment[4] for segment in segments),
        "layers are not split or streamed": len(segments) > 1 or segments[0][5],
    }
    if reasons := [reason for reason, holds in differences.items() if holds]:
        warnings.warn(f"Running {strategy!r} in {dtype} on {device}: {'; '.join(reasons)}.", stacklevel=3)
    return device, dtype, quantize


def _find_device(kind: str, index: int) -> jax.Device | None:
    try:
        # torch calls AMD's GPUs "cuda" too.
        return jax.local_devices(backend="gpu" if kind == "cuda" else kind)[index]
    except (RuntimeError, IndexError):
        return None
