"""What a model has read, as a value."""

import dataclasses
import functools
import os
import reprlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
import xxhash
from jaxtyping import Array, Float, Int

from rwkv_jax.display import plots
from rwkv_jax.model.placing import copy_to_host
from rwkv_jax.model.stacked import StackedState, unstacked
from rwkv_jax.model.state import State
from rwkv_jax.snapshots.viewing import head_sizes, snapshot_card
from rwkv_jax.text import Tokenizer


class SamplerState(NamedTuple):
    """Where a random stream and its penalties had got to."""

    key: tuple[int, int]  # Two 32-bit words.
    step: int
    seen: Int[np.ndarray, " K"]  # The ids generated so far, and their counts after decay.
    counts: Float[np.ndarray, " K"]


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Snapshot:
    """A state with a batch of one, and the logits of the next token. Using it never changes it."""

    state: State
    logits: Float[Array, " V"] | None
    n_tokens: int
    fingerprint: str  # The model's.
    model_name: str | None
    tokenizer: Tokenizer | None
    parent: str | None = None
    metadata: dict[str, Any] = dataclasses.field(default_factory=dict)
    # The last bytes of text that were read, for a character, a stop string or a chat turn that was cut.
    _tail: bytes = b""
    _sampler: SamplerState | None = None

    def __post_init__(self) -> None:
        if isinstance(vars(self)["state"], StackedState):
            vars(self)["_stacked"] = vars(self).pop("state")

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> State:
            """A state that the engine made is split into its arrays when it is first used."""
            if name == "state" and (stacked := vars(self).get("_stacked")) is not None:
                vars(self).setdefault("state", unstacked(stacked))
                vars(self).pop("_stacked", None)
            return object.__getattribute__(self, name)

    def __getstate__(self) -> dict[str, Any]:
        return {"state": self.state} | vars(self)

    @functools.cached_property
    def id(self) -> str:
        """A digest of the numbers and the model. It stays the same in a store that drops layers."""
        return self._digest(jax.tree.leaves(self._on_host()))

    def _on_host(self) -> tuple[State, Any]:
        """Its state and logits in NumPy arrays, which nothing else refers to."""
        state, logits = copy_to_host((vars(self).get("_stacked") or self.state, self.logits))
        return state.split() if isinstance(state, StackedState) else state, logits

    def _digest(self, leaves: Iterable[Any]) -> str:
        """Users' files hold it, so the recipe must not change."""
        digest = xxhash.xxh3_128(f"{self.fingerprint} {self.n_tokens}".encode())
        for leaf in leaves:
            digest.update(np.ascontiguousarray(leaf, "<f4").data)
        return digest.hexdigest()

    def __repr__(self) -> str:
        model = " ".join(filter(None, (self.model_name, self.fingerprint[:8])))
        metadata = f", metadata {reprlib.repr(self.metadata)}" if self.metadata else ""
        return f"Snapshot({self.n_tokens:,} tokens, model {model!r}{metadata})"

    def _repr_html_(self) -> str:
        return snapshot_card(self)

    def plot(self, *, ax: Any = None) -> Any:
        """The size of the state by layer and head, in the Frobenius norm. Returns the matplotlib axes."""
        return plots.by_head(*head_sizes(self.state), "Size of the state", "Frobenius norm", ax)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a folder, or replace in one step the snapshot that is there. The metadata must be JSON."""
        from rwkv_jax.snapshots.folder import save_snapshot

        save_snapshot(self, path)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Snapshot":
        """Read what `save` wrote onto the default device. It needs no model; `lm.restore` checks one."""
        from rwkv_jax.snapshots.folder import load_snapshot

        return load_snapshot(path)

    def save_tuned(self, path: str | os.PathLike[str]) -> None:
        """Write a tuned-state `.pth`. That has the matrices only, so it continues a text less exactly."""
        from rwkv_jax.snapshots.tuned import write_tuned

        write_tuned(self.state, path)
