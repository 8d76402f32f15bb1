"""The few shapes that text of any length flows through."""

from typing import NamedTuple

from rwkv_jax import devices
from rwkv_jax.model.model import Model, count_weights

_ACCELERATOR_TOKENS = 32768
# The kernel runs a program for each head of each lane, and an H100 holds 264 at once.
_PROGRAMS = 264
# Weights times tokens in a step on a CPU: a few seconds, so that a job can be saved often.
_CPU_WORK = 2**39
_SMALL_LENGTHS = (64, 512, 4096)


class Shape(NamedTuple):
    lanes: int
    length: int

    @property
    def tokens(self) -> int:
        return self.lanes * self.length


def step_shape(model: Model, lanes: int | None = None, length: int | None = None) -> Shape:
    """The shape of a long job's steps, with defaults for whichever of the two is not given."""
    if devices.on_cpu():
        tokens = min(max(_power_of_two(_CPU_WORK // count_weights(model)), 64), 4096)
        lanes = lanes or min(4, tokens // 64)
    else:
        tokens = _ACCELERATOR_TOKENS
        lanes = lanes or min(max(_PROGRAMS // model.config.heads, 8), 64)
    return Shape(lanes, length or max(tokens // lanes // 64, 1) * 64)


def small_shape(tokens: int, usual: Shape) -> Shape:
    """One short lane if a few steps of it hold the whole job, which the usual shape would mostly pad."""
    fitting = (
        Shape(1, length) for length in _SMALL_LENGTHS if tokens <= 4 * length and length < usual.tokens
    )
    return next(fitting, usual)


def _power_of_two(at_most: int) -> int:
    return 1 << max(at_most.bit_length() - 1, 0)
