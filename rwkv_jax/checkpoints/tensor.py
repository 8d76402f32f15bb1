"""A tensor that is still on disk."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike


@dataclass(frozen=True)
class Tensor:
    """`read()` gives a C-contiguous array that owns its memory, and leaves nothing of the file mapped."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def map(
        self,
        change: Callable[[np.ndarray], np.ndarray],
        *,
        shape: tuple[int, ...] | None = None,
        dtype: DTypeLike | None = None,
    ) -> "Tensor":
        """Apply `change` at each read. Its result has this shape, and is cast to this dtype."""
        cast = self.dtype if dtype is None else np.dtype(dtype)
        return Tensor(
            self.shape if shape is None else shape,
            cast,
            lambda: np.require(change(self.read()), cast, ["C_CONTIGUOUS", "OWNDATA"]),
        )

    def reshape(self, *shape: int) -> "Tensor":
        return self.map(lambda values: values.reshape(shape), shape=shape)
