"""How work is cut to suit a device. None of it changes a result beyond rounding."""

import dataclasses

from rwkv_jax import devices
from rwkv_jax.model.model import Model, count_weights

_POOL_ON_CPU, _POOL_ON_ACCELERATOR, _FEWEST_SLOTS, MOST_SLOTS = 2**25, 2**30, 4, 128
# Tokens times width in a step. On a CPU, a larger one's scratch memory is mapped afresh by each call.
_STREAM_ON_CPU, _STREAM_ON_ACCELERATOR = 2**19, 2**25
# Weights times tokens in a step on a CPU: a few seconds, so that a job can be saved often.
_CPU_WORK = 2**39
# What a step on a CPU counts for. It is set high, so that a small model compiles few sizes.
_CPU_STEP_WORK = 2**30
# The kernel runs a program for each head of each segment, and an H100 holds 264 at once.
_PROGRAMS = 264
_BURST = 7  # The most tokens for which a lagging state is written only once.
_MOST_THAT_LAG_FAR = 512  # Rows. With more, a longer burst is cut in two, which halves what states keep.
# Spare rows of a decoding batch may take this much memory.
_SPARE_BYTES = 3 * 2**29


@dataclasses.dataclass(frozen=True)
class Tuning:
    sizes: tuple[int, ...]  # The tokens in a step, rising. Each size compiles once.
    overhead: int  # What a step costs beyond its tokens, in tokens.
    lanes: int  # The segments that a step needs to fill the device.
    slots: int  # The states in the pool.
    batch_sizes: tuple[int, ...]  # The rows of a decoding batch, rising. Each compiles once.
    burst: int  # The tokens that a row draws in one call.
    is_parallel: bool  # Whether spare rows cost little, and calls cost much.

    def with_steps(self, lanes: int | None, length: int | None) -> "Tuning":
        """With steps of one size: `lanes` segments of `length` tokens."""
        if lanes is None and length is None:
            return self
        usual = self.lanes if self.is_parallel else 4
        most = self.sizes[-1]
        size = (lanes or usual) * length if length else min((lanes or usual) * (most // usual), most)
        return dataclasses.replace(self, sizes=(size,), lanes=lanes or self.lanes)

    def up_to(self, size: int) -> "Tuning":
        return dataclasses.replace(self, sizes=(*(each for each in self.sizes if 2 * each <= size), size))

    def burst_for(self, rows: int) -> int:
        """A small batch's steps are short, so it takes more of them to hide the host's work."""
        if not self.is_parallel:
            return self.burst
        return 2 * self.burst if rows <= 16 else self.burst + (rows > _MOST_THAT_LAG_FAR)

    def batch_for(self, rows: int, row_bytes: int, most: int) -> int:
        """The size of batch for that many rows. Those that do not fit join as others leave."""
        sizes = [*(size for size in self.batch_sizes if size < most), most]
        fitting = [size for size in sizes if (size - rows) * row_bytes <= _SPARE_BYTES]
        return next((size for size in fitting if size >= rows), fitting[-1])


def tune(model: Model, state_bytes: int) -> Tuning:
    width = model.config.width
    if devices.on_cpu():
        most = _power_of_two(min(_CPU_WORK // count_weights(model), _STREAM_ON_CPU // width), 64, 4096)
        slots = _slots(_POOL_ON_CPU, state_bytes)
        overhead = min(max(_CPU_STEP_WORK // count_weights(model), 32), 256)
        return Tuning((16, 128, 512), overhead, 1, slots, (1, 2, 4, 8, 16), 1, False).up_to(most)
    most = _power_of_two(_STREAM_ON_ACCELERATOR // width, 8192, 32768)
    lanes = min(max(_PROGRAMS * devices.axis_size(model.mesh, devices.MODEL) // model.config.heads, 8), 64)
    memory = devices.memory_limit(devices.default_device())
    slots = _slots(min(_POOL_ON_ACCELERATOR, memory // 16), state_bytes)
    batch_sizes = 1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024
    # The middle sizes are a little over a power of two, to leave room for start tokens.
    return Tuning((128, 1152, 4608), 512, lanes, slots, batch_sizes, _BURST, True).up_to(most)


def _slots(budget: int, state_bytes: int) -> int:
    return min(max(budget // state_bytes, _FEWEST_SLOTS), MOST_SLOTS)


def _power_of_two(at_most: int, low: int, high: int) -> int:
    return min(max(1 << max(at_most.bit_length() - 1, 0), low), high)
