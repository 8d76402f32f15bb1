"""An ONNX graph under construction."""

import copy
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import onnx
from onnx import helper

from rwkv_jax.errors import UsageError


@dataclasses.dataclass(frozen=True, eq=False)
class Constant:
    """It is stored only once a node reads it, so that a weight can be transposed beforehand."""

    array: np.ndarray
    name: str | None = None


Value = str | Constant


def integers(values: Any) -> Constant:
    return Constant(np.array(values, np.int64))


def element_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def described(name: str, dtype: Any, shape: Sequence[Any]) -> onnx.ValueInfoProto:
    sizes = [size if isinstance(size, int) else str(size) for size in shape]
    return helper.make_tensor_value_info(name, element_type(dtype), sizes)


class Graph:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, np.ndarray] = {}
        self._numbers = itertools.count()
        self._stored: dict[Any, str] = {}
        self._sizes: dict[str, Value] = {}
        self._shapes: dict[tuple[str, ...], Value] = {}

    def body(self) -> Self:
        """The graph of a loop, which sees all that this one has so far."""
        inner = copy.copy(self)
        inner.nodes, inner._sizes, inner._shapes = [], dict(self._sizes), dict(self._shapes)
        return inner

    def fresh(self, stem: str) -> str:
        return f"{stem}_{next(self._numbers)}"

    def __call__(self, op: str, *inputs: Value, **attributes: Any) -> str:
        return self.add(op, inputs, [self.fresh(op)], **attributes)[0]

    def add(self, op: str, inputs: Sequence[Value], outputs: list[str], **attributes: Any) -> list[str]:
        self.nodes.append(helper.make_node(op, list(map(self._name, inputs)), outputs, **attributes))
        return outputs

    def measure(self, value: str, shape: Sequence[Any]) -> None:
        """Learn the symbolic sizes in `shape` from the array that has them."""
        for axis, size in enumerate(shape):
            if not isinstance(size, int):
                self._sizes[str(size)] = self("Shape", value, start=axis, end=axis + 1)

    def shape(self, sizes: Sequence[Any]) -> Value:
        """`sizes` as a vector, some of which may be known only at run time."""
        if all(isinstance(size, int | np.integer) for size in sizes):
            return integers(sizes)
        if (key := tuple(map(str, sizes))) not in self._shapes:
            self._shapes[key] = self("Concat", *map(self._size, sizes), axis=0)
        return self._shapes[key]

    def _size(self, size: Any) -> Value:
        if isinstance(size, int | np.integer):
            return integers([size])
        # The last token is at length - 1.
        for offset in (0, 1):
            if (known := self._sizes.get(str(size + offset))) is not None:
                return self("Sub", known, integers([offset])) if offset else known
        raise UsageError(f"Cannot write an array of size {size} in ONNX. Export to .stablehlo instead.")

    def _name(self, value: Value) -> str:
        if isinstance(value, str):
            return value
        array = value.array
        key = value if value.name or array.size > 8 else (array.dtype, array.shape, array.tobytes())
        if key not in self._stored:
            name = value.name if value.name and value.name not in self.constants else self.fresh("constant")
            self._stored[key], self.constants[name] = name, array
        return self._stored[key]
