"""The official `rwkv` package, with its CUDA kernel and TorchScript on. It reads one sequence at a time."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch


def scorer(tensors: dict[str, torch.Tensor]) -> Callable[..., torch.Tensor]:
    """A function from tokens and targets, each [B, T], to the targets' log-probabilities."""
    os.environ.update(RWKV_V7_ON="1", RWKV_JIT_ON="1", RWKV_CUDA_ON="1")  # Read at import.
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        from rwkv.model import RWKV

        torch.save(tensors, Path(folder, "model.pth"))
        model = RWKV(str(Path(folder, "model")), "cuda bf16")

    def score(tokens: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        rows = []
        for row, ids in zip(tokens.tolist(), targets, strict=True):
            logits, _ = model.forward(row, None, full_output=True)
            rows.append(logits.log_softmax(-1, dtype=torch.float32).gather(1, ids[:, None])[:, 0])
        return torch.stack(rows)

    return score
