"""`rwkv.model`: one text at a time, with the state as a flat list."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np

from rwkv_jax.checkpoints.files import load_model
from rwkv_jax.errors import UsageError
from rwkv_jax.integrations.rwkv.strategy import read_strategy
from rwkv_jax.integrations.rwkv.tensor import Tensor, as_numpy, as_tensor
from rwkv_jax.model.exchange import export_state, import_state
from rwkv_jax.model.forward import head, hidden_states
from rwkv_jax.model.ids import check_ids
from rwkv_jax.model.state import State, init_state

# Tokens are read in pieces of these lengths alone, so that a new length of prompt compiles nothing.
_PIECES = (1, 32, 256)


class RWKV:
    """The `rwkv` package's model. `model` is a path, with or without ".pth", or any name `load` takes."""

    def __init__(self, model: str | os.PathLike[str], strategy: str, verbose: bool = True) -> None:
        self._device, dtype, quantize = read_strategy(strategy)
        with_suffix = Path(f"{model}.pth")
        with jax.default_device(self._device):
            self._model = load_model(
                with_suffix if with_suffix.is_file() else model, dtype=dtype, quantize=quantize
            )
        config = self._model.config
        self.n_layer, self.n_embd = config.layers, config.width
        self.n_head, self.head_size = config.heads, config.head_size
        self.args = SimpleNamespace(
            MODEL_NAME=model,
            n_layer=self.n_layer,
            n_embd=self.n_embd,
            n_head=self.n_head,
            head_size=self.head_size,
            vocab_size=config.vocab_size,
        )

    @property
    def strategy(self) -> list[SimpleNamespace]:
        """For each layer and the head, where scripts are to make its state: on the host, in float32."""
        dtype = sys.modules["torch"].float32 if "torch" in sys.modules else np.float32
        return [SimpleNamespace(device="cpu", atype=dtype, wtype=dtype, stream=False)] * (self.n_layer + 1)

    def eval(self) -> "RWKV":
        """Does nothing; scripts call it because the original is a torch module."""
        return self

    def generate_zero_state(self) -> list[Tensor]:
        """The state before any token, as a list in the package's order."""
        with jax.default_device(self._device):
            return self._as_list(init_state(self._model, 1))

    def forward(
        self, tokens: int | Sequence[int], state: Sequence[Any] | None, full_output: bool = False
    ) -> tuple[Tensor, list[Tensor]]:
        """The logits after the last token, or with `full_output` after each of several, and the new state."""
        ids = check_ids(np.atleast_1d(tokens), self.args.vocab_size)
        if ids.ndim != 1 or not ids.size:
            raise UsageError(f"Expected a flat list of at least one token, but found the shape {ids.shape}.")
        with jax.default_device(self._device):
            start = init_state(self._model, 1) if state is None else self._from_list(state)
            logits, end = self._read(ids, start, full_output and len(ids) > 1)
        # The package's RWKV-7 returns a new list, and scripts reuse the one that they passed. Its older
        # models write into that list, and scripts may ignore the result.
        if isinstance(state, list) and self._model.config.base != "rwkv7":
            state[:] = self._as_list(end)
            return as_tensor(logits), state
        return as_tensor(logits), self._as_list(end)

    __call__ = forward

    def _read(self, ids: np.ndarray, state: State, every_token: bool) -> tuple[Any, State]:
        logits = []
        for begin in range(0, len(ids), _PIECES[-1]):
            piece = ids[begin : begin + _PIECES[-1]]
            padded = np.resize(piece, (1, next(size for size in _PIECES if size >= len(piece))))
            hidden, state = hidden_states(self._model, padded, state, lengths=np.array([len(piece)]))
            if every_token:
                logits.append(np.asarray(head(self._model, hidden))[0, : len(piece)])
        if every_token:
            return np.concatenate(logits), state
        return head(self._model, np.asarray(hidden)[0, len(piece) - 1]), state

    def _from_list(self, state: Sequence[Any]) -> State:
        return import_state(self._model, [as_numpy(entry) for entry in state])

    def _as_list(self, state: State) -> list[Tensor]:
        return [array.view(Tensor) for array in export_state(self._model, state)]
