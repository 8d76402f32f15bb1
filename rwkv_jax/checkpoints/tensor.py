"""A tensor that is still on disk."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Tensor:
    """`read()` gives a C-contiguous array that owns its memory, and leaves nothing of the file mapped."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray]
