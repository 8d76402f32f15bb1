"""NumPy arrays that stand in for torch's tensors."""

import sys
from collections.abc import Callable
from typing import Any, Self, SupportsIndex

import jax
import numpy as np


class Tensor(np.ndarray):
    """A writable float32 array on the host, with the methods by which scripts copy and convert a tensor."""

    def clone(self) -> Self:
        return self.copy()

    def numpy(self) -> np.ndarray:
        return self.view(np.ndarray)

    def float(self) -> np.ndarray:
        return self.astype(np.float32, copy=False)

    def cpu(self) -> Self:
        return self

    detach = contiguous = cpu

    def argmax(self, *args: Any, dim: int | None = None, **options: Any) -> Any:
        return super().argmax(*args, **options) if dim is None else super().argmax(dim, **options)

    def __getattr__(self, name: str) -> Any:
        """Methods that only torch has, such as `softmax`, are torch's own."""
        if name.startswith("_") or "torch" not in sys.modules:
            raise AttributeError(f"A NumPy array has no {name!r}. For a tensor's methods, import torch.")
        return getattr(sys.modules["torch"].from_numpy(self.numpy()), name)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Beside torch it is pickled as a tensor, since `torch.load` refuses NumPy's arrays."""
        if "torch" not in sys.modules:
            return super().__reduce_ex__(protocol)
        return sys.modules["torch"].from_numpy(np.array(self)).__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Lets a script pass these to functions such as `torch.softmax`. Only torch calls it."""
        share = sys.modules["torch"].from_numpy
        args, kwargs = jax.tree.map(lambda x: share(x) if isinstance(x, cls) else x, (args, kwargs or {}))
        return function(*args, **kwargs)


def as_tensor(array: Any) -> Tensor:
    return np.array(array, np.float32).view(Tensor)


def as_numpy(array: Any) -> np.ndarray:
    """Float32 on the host, also from a real tensor of any dtype and device."""
    return np.asarray(array.detach().float().cpu() if hasattr(array, "detach") else array, np.float32)
