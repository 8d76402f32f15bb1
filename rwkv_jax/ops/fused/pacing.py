"""When each program of a chain may ask for its weights.

If all ask at once, the small reads and writes of the stages that are at work queue behind tens of megabytes.
So programs that start together take turns, at about the rate of the card's memory. No result depends on it.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import llvm
from jaxtyping import Array

from rwkv_jax import devices
from rwkv_jax.ops.wkv7.modes import interpreting

_RATE, _H200_RATE = 1450, 1850  # Bytes in a cycle of a multiprocessor's clock. JAX does not tell a card's.
_PROGRAMS_PER_CORE, _USUAL_CORES = 3, 132
# `nanosleep` alone may take anything up to twice the time that it is given.
_SLEEP = """{
    .reg .u32 start, passed;
    .reg .pred is_over;
    mov.u32 start, %clock;
AGAIN${:uid}:
    mov.u32 passed, %clock;
    sub.u32 passed, passed, start;
    setp.hs.u32 is_over, passed, $0;
    @is_over bra OVER${:uid};
    nanosleep.u32 32;
    bra AGAIN${:uid};
OVER${:uid}:
}"""


def delay(programs: Sequence[int], reads: Sequence[int], stage: int, program: Array) -> Array | None:
    """In cycles. Each stage has so many `programs`, each of which `reads` so many bytes before its wait.

    Two rounds start together: all that the card holds, and then those that take the places of all up to the
    first stage that reads. If that stage needs several rounds, programs start one by one, and need no delay.
    """
    device = devices.default_device()
    held = _PROGRAMS_PER_CORE * getattr(device, "core_count", _USUAL_CORES)
    ends = list(itertools.accumulate(programs))
    leaving = next((end for end, size in zip(ends, reads, strict=True) if size), 0)
    if not (reads[stage] and any(reads[1:]) and leaving <= held and devices.is_hopper(device)):
        return None
    rate = _H200_RATE if "H200" in device.device_kind else _RATE
    cycles = [size // rate for count, size in zip(programs, reads, strict=True) for _ in range(count)]
    first = ends[stage] - programs[stage]
    turn = sum(cycles[:first]) + program * cycles[first]
    turn -= jnp.where(first + program < held, 0, sum(cycles[:held]))
    return jnp.where(first + program < held + leaving, turn, 0)


def sleep(cycles: Array | None) -> None:
    def run(_: Any, cycles: Any) -> None:
        void = ir.Type.parse("!llvm.void")
        llvm.inline_asm(void, [cycles.registers.item()], _SLEEP, "r", has_side_effects=True)

    if cycles is not None and not interpreting():
        plgpu.inline_mgpu(arg_types=(plgpu.Layout.WG_SPLAT(()),))(run)(cycles)
