"""The official `rwkv` package, with TorchScript and, on a GPU, its CUDA kernel. It has no batches."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch


def load(tensors: dict[str, torch.Tensor], strategy: str) -> Any:
    on_gpu = str(int(strategy.startswith("cuda")))
    os.environ.update(RWKV_V7_ON="1", RWKV_JIT_ON="1", RWKV_CUDA_ON=on_gpu)  # Read at import.
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        from rwkv.model import RWKV

        torch.save(tensors, Path(folder, "model.pth"))
        return RWKV(str(Path(folder, "model")), strategy)


def scorer(tensors: dict[str, torch.Tensor]) -> Callable[..., torch.Tensor]:
    """`score` on a GPU, as a function of the tokens and targets."""
    model = load(tensors, "cuda bf16")
    return lambda tokens, targets: score(model, tokens, targets)


def score(model: Any, tokens: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """The targets' log-probabilities. All three are [B, T]."""
    rows = []
    for row, ids in zip(tokens.tolist(), targets, strict=True):
        logits, _ = model.forward(row, None, full_output=True)
        rows.append(logits.log_softmax(-1, dtype=torch.float32).gather(1, ids[:, None])[:, 0])
    return torch.stack(rows)


def generate(model: Any, count: int) -> None:
    """Sample from the whole distribution. The package's own sampler would add a sort of the vocabulary."""
    token, state = 0, None
    for _ in range(count):
        logits, state = model.forward([token], state)
        token = int(torch.multinomial(logits.softmax(-1), 1))
