"""The few shapes that text of any length flows through."""

from collections.abc import Iterable
from typing import NamedTuple

from rwkv_jax import devices
from rwkv_jax.model.model import Model, count_weights

_ACCELERATOR_TOKENS = 32768
# The kernel runs a program for each head of each lane, and an H100 holds 264 at once.
_PROGRAMS = 264
# Weights times tokens in a step on a CPU: a few seconds, so that a job can be saved often.
_CPU_WORK = 2**39
# Tokens times width. A larger step's scratch memory is mapped afresh by each call, which costs a third more.
_CPU_STREAM = 2**19
_SMALL_LENGTHS = (64, 512, 4096)


class Shape(NamedTuple):
    lanes: int
    length: int

    @property
    def tokens(self) -> int:
        return self.lanes * self.length


def step_shape(model: Model, lanes: int | None = None, length: int | None = None) -> Shape:
    """The shape of a long job's steps, with defaults for whichever of the two is not given."""
    ways = data_ways(model)
    each = _device_shape(model, lanes and -(-lanes // ways), length)
    return Shape(each.lanes * ways, each.length)


def data_ways(model: Model) -> int:
    """The number of parts that the model's mesh splits rows into."""
    return devices.axis_size(model.mesh, devices.DATA)


def _device_shape(model: Model, lanes: int | None, length: int | None) -> Shape:
    if devices.on_cpu():
        most = min(_CPU_WORK // count_weights(model), _CPU_STREAM // model.config.width)
        tokens = min(max(_power_of_two(most), 64), 4096)
        lanes = lanes or min(4, tokens // 64)
    else:
        tokens = _ACCELERATOR_TOKENS
        lanes = lanes or min(
            max(_PROGRAMS * devices.axis_size(model.mesh, devices.MODEL) // model.config.heads, 8), 64
        )
    return Shape(lanes, length or max(tokens // lanes // 64, 1) * 64)


def small_shape(tokens: int, usual: Shape, ways: int = 1) -> Shape:
    """One short lane a device, if a few steps of one hold the job, which the usual shape would mostly pad."""
    fitting = (
        Shape(ways, length)
        for length in _SMALL_LENGTHS
        if tokens <= 4 * length and ways * length < usual.tokens
    )
    return next(fitting, usual)


class RowShapes:
    """Shapes for texts that each need a row of their own, because each begins or ends in its own state."""

    def __init__(self, model: Model) -> None:
        # A step costs `_overhead` tokens more than it holds. A CPU pays for all padding, so there a text
        # takes up to `_steps` short steps before it takes a longer one.
        if devices.on_cpu():
            self._overhead, self._steps, shapes = 16, 3, (Shape(16, 16), Shape(4, 128), Shape(1, 512))
        else:
            self._overhead, self._steps, shapes = 1024, 1, (Shape(32, 64), Shape(16, 512), Shape(1, 4096))
        most, self._ways = _device_shape(model, None, None).tokens, data_ways(model)
        self._shapes = [Shape(min(b, most // t), t) for b, t in shapes if t <= most]

    def plan(self, lengths: Iterable[int]) -> tuple[Shape, list[int]]:
        """A shape for the first of `lengths`, and the indices of those that share the step with it."""
        fitting = [self._fitting(length) for length in lengths]
        shape = fitting[0]
        chosen = [index for index, other in enumerate(fitting) if other == shape][: shape.lanes * self._ways]
        if len(chosen) * (shape.length + self._overhead) <= shape.tokens + self._overhead:
            return Shape(1, shape.length), [0]
        return Shape(shape.lanes * self._ways, shape.length), chosen

    def _fitting(self, length: int) -> Shape:
        return next(
            (shape for shape in self._shapes if length <= self._steps * shape.length), self._shapes[-1]
        )


def _power_of_two(at_most: int) -> int:
    return 1 << max(at_most.bit_length() - 1, 0)
