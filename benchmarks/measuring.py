"""What the comparisons share."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from rwkv_jax.bench.timing import seconds_per_call


def to_torch(x: Any, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.from_numpy(np.array(x, np.float32)).to("cuda", dtype)


def torch_seconds(call: Callable[[], Any]) -> float:
    return seconds_per_call(call, lambda _: torch.cuda.synchronize())


def report(name: str, figures: dict[str, Any]) -> None:
    print(name, json.dumps(figures), flush=True)
