"""Time training in rwkv-jax and in fla in one run: the recurrence with its gradients, and a whole 0.4B step.

    python benchmarks/compare_training.py

It needs an NVIDIA GPU with 80 GB, and torch and flash-linear-attention beside this package. From cold, fla
takes about five minutes to tune its kernels.
"""

import gc
import json
import os
import subprocess
import sys
from importlib.metadata import version
from typing import Any

import jax
import numpy as np
import peer_fla
import torch
from measuring import report, to_torch, torch_seconds

from rwkv_jax.bench.train import MEDIUM
from rwkv_jax.bench.wkv7 import typical_inputs
from rwkv_jax.checkpoints.names import official_tensors
from rwkv_jax.model.init import random_model

BATCH, LENGTH, HEADS = 8, 4096, 32


def ours(*arguments: str) -> dict[str, Any]:
    """In a process of its own, so that it has the whole device and its memory peak is its own."""
    command = [sys.executable, "-m", "rwkv_jax", "bench", *arguments]
    environment = os.environ | {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.95"}
    figures = json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)
    report(f"{' '.join(arguments)}: rwkv-jax", figures)
    return figures


def against(name: str, seconds: float, figures: dict[str, Any], **more: Any) -> None:
    ratio = round(1e3 * seconds / figures["milliseconds"], 2)
    report(f"{name}: fla", {"milliseconds": round(1e3 * seconds, 3), "ours_is_faster_by": ratio, **more})


def compare_wkv7(figures: dict[str, Any]) -> None:
    x, state, _ = typical_inputs(BATCH, LENGTH, HEADS, "bfloat16")
    inputs = [to_torch(t).requires_grad_() for t in x]
    start = to_torch(state.mT, torch.float32).contiguous().requires_grad_()
    cotangent = to_torch(x.k)
    seconds = torch_seconds(
        lambda: torch.autograd.grad(peer_fla.wkv7(inputs, start), [*inputs, start], cotangent)
    )
    against("wkv7 --backward", seconds, figures)


def compare_step(figures: dict[str, Any]) -> None:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    weights = official_tensors(random_model(MEDIUM, jax.random.key(0), dtype="bfloat16"))
    step = peer_fla.trainer(MEDIUM, {name: to_torch(t) for name, t in weights.items()}, figures["remat"])
    ids = np.random.default_rng(0).integers(MEDIUM.vocab_size, size=(2, BATCH, LENGTH), dtype=np.int32)
    tokens, targets = torch.tensor(ids, dtype=torch.long, device="cuda")
    loss = round(float(step(tokens, targets)), 3)
    seconds = torch_seconds(lambda: step(tokens, targets))
    memory = round(torch.cuda.max_memory_allocated() / 1e9, 2)
    against(f"train, remat {figures['remat']}", seconds, figures, first_loss=loss, device_gb=memory)


def main() -> None:
    report("versions", {name: version(name) for name in ("jax", "torch", "triton", "fla-core")})
    recurrence, steps = (
        ours("wkv7", "--backward"),
        [ours("train", flag) for flag in ("--remat", "--no-remat")],
    )
    jax.config.update("jax_platforms", "cpu")  # From here on it only draws the inputs.
    compare_wkv7(recurrence)
    for figures in steps:
        compare_step(figures)


if __name__ == "__main__":
    main()
