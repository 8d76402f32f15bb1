"""What a model has read, as a value."""

import dataclasses
import functools
import os
import reprlib
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
import xxhash
from jaxtyping import Array, Float, Int

from rwkv_jax.display import plots
from rwkv_jax.errors import UsageError
from rwkv_jax.model.placing import copy_to_host
from rwkv_jax.model.stacked import StackedState, unstacked
from rwkv_jax.model.state import State
from rwkv_jax.snapshots.folder import check_target, load_packed, save_packed
from rwkv_jax.snapshots.packing import (
    LOGITS,
    Header,
    Packed,
    build_state,
    describe,
    named_arrays,
    plain_metadata,
    widened,
)
from rwkv_jax.snapshots.tuned import write_tuned
from rwkv_jax.snapshots.viewing import head_sizes, snapshot_card
from rwkv_jax.text import Tokenizer, deserialize_tokenizer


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

    @property
    def _held(self) -> State | StackedState:
        """Its state, still stacked unless it is remote. Splitting takes longer than reading a short text."""
        stacked = vars(self).get("_stacked")
        return stacked if stacked and not stacked.is_remote else self.state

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
        folder = check_target(path)
        save_packed(pack(self), folder)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Snapshot":
        """Read what `save` wrote onto the default device. It needs no model; `lm.restore` checks one."""
        return unpack(load_packed(path))

    def save_tuned(self, path: str | os.PathLike[str]) -> None:
        """Write a tuned-state `.pth`. That has the matrices only, so it continues a text less exactly."""
        write_tuned(self.state, path)


def pack(snapshot: Snapshot, layers: Collection[int] | None = None, dtype: str = "float32") -> Packed:
    if not isinstance(snapshot, Snapshot):
        raise UsageError(
            f"Expected a snapshot, and found a {type(snapshot).__name__}. `lm.snapshot(state)` wraps a state."
        )
    state, logits = on_host = snapshot._on_host()
    if (batch := state.batch) != 1:
        raise UsageError(f"The snapshot's state has a batch of {batch}; choose one row with `state[row]`.")
    kinds, arrays = named_arrays(state, logits, layers)
    sampler = snapshot._sampler
    header: Header = {
        "id": vars(snapshot).get("id") or snapshot._digest(jax.tree.leaves(on_host)),
        "n_tokens": int(snapshot.n_tokens),
        "fingerprint": snapshot.fingerprint,
        "model_name": snapshot.model_name,
        "parent": snapshot.parent,
        "metadata": plain_metadata(snapshot.metadata),
        "tail": snapshot._tail.hex(),
        "sampler": None if sampler is None else _pack_sampler(sampler),
        "layers": kinds,
    }
    # Vectors are a small part of a state, and RWKV-4's exponents would not bear rounding.
    if dtype != "float32" and (
        rounded := [n for n, x in arrays.items() if x.ndim > 1 and x.dtype == "float32"]
    ):
        arrays |= {name: arrays[name].astype(dtype) for name in rounded}
        # Caches and jobs go by the id, and other numbers give other results.
        header |= {"rounded": rounded, "id": xxhash.xxh3_128_hexdigest(f"{header['id']} {dtype}".encode())}
    header["arrays"] = {name: describe(array) for name, array in arrays.items()}
    return Packed(header, None if snapshot.tokenizer is None else _serialized(snapshot.tokenizer), arrays)


def unpack(packed: Packed) -> Snapshot:
    header, tokenizer, arrays = packed
    rows = {name: array if name == LOGITS else array[None] for name, array in widened(header, arrays).items()}
    leaves = jax.device_put(rows)
    snapshot = Snapshot(
        state=build_state(header["layers"], leaves),
        logits=leaves.get(LOGITS),
        n_tokens=header["n_tokens"],
        fingerprint=header["fingerprint"],
        model_name=header["model_name"],
        tokenizer=None if tokenizer is None else _deserialized(tokenizer),
        parent=header["parent"],
        metadata=header["metadata"],
        _tail=bytes.fromhex(header["tail"]),
        _sampler=None if header["sampler"] is None else _unpack_sampler(**header["sampler"]),
    )
    vars(snapshot)["id"] = header["id"]  # Where `cached_property` keeps it.
    return snapshot


def _pack_sampler(sampler: SamplerState) -> Header:
    tables = {"seen": np.asarray(sampler.seen), "counts": np.asarray(sampler.counts)}
    return {"key": [int(word) for word in sampler.key], "step": int(sampler.step)} | {
        name: [table.dtype.name, table.tolist()] for name, table in tables.items()
    }


def _unpack_sampler(key: list[int], step: int, seen: list[Any], counts: list[Any]) -> SamplerState:
    return SamplerState((key[0], key[1]), step, np.array(seen[1], seen[0]), np.array(counts[1], counts[0]))


# A tokenizer can be megabytes of JSON, and many snapshots share one.
@functools.lru_cache(maxsize=4)
def _serialized(tokenizer: Tokenizer) -> str:
    return tokenizer.serialize()


_deserialized = functools.lru_cache(maxsize=4)(deserialize_tokenizer)
