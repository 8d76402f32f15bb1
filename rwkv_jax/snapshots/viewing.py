"""A state or a snapshot, summed up for people."""

import reprlib
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from rwkv_jax.display import markup
from rwkv_jax.display.words import byte_size, counted
from rwkv_jax.model.rwkv4 import Rwkv4State
from rwkv_jax.model.state import State
from rwkv_jax.text.labels import token_labels

_TAIL, _LIKELIEST = 80, 5


def head_memories(layers: Iterable[Any]) -> list[Float[np.ndarray, "H size"]]:
    """What each head of each layer holds. If layers differ in their number of heads, each counts as one."""
    memories = list(map(_head_memory, layers))
    are_alike = len({len(memory) for memory in memories}) == 1
    return [np.reshape(memory, (len(memory) if are_alike else 1, -1)) for memory in memories]


def _head_memory(layer: Any) -> np.ndarray:
    """RWKV-4 counts as one head, which holds its weighted mean of values. So does a user's own state."""
    if isinstance(layer, Rwkv4State):
        return np.divide(layer.numerator, np.where(layer.denominator == 0, 1, layer.denominator))
    if hasattr(layer, "wkv"):
        return layer.wkv[0]
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(layer)])[None]


def head_sizes(state: State) -> tuple[Float[np.ndarray, "L H"], list[int]]:
    """The norm of each head's memory, and the layers that have any."""
    layers = [index for index, layer in enumerate(state.layers) if layer and index not in state.caches]
    memories = head_memories(jax.device_get(state.layers[index]) for index in layers)
    return np.array([np.linalg.norm(x, axis=1) for x in memories]), layers


def snapshot_card(snapshot: Any) -> markup.Html:
    rows = [("model", " ".join(filter(None, (snapshot.model_name, snapshot.fingerprint[:8]))))]
    if tail := snapshot._tail.decode(errors="ignore"):
        rows.append(("ends with", repr("…" * (len(tail) > _TAIL) + tail[-_TAIL:])))
    if snapshot.logits is not None:
        logits = np.asarray(snapshot.logits, np.float64)
        ids = np.argsort(-logits, kind="stable")[:_LIKELIEST]
        shares = np.exp(logits[ids] - np.logaddexp.reduce(logits))
        guesses = zip(token_labels(snapshot.tokenizer, ids), shares, strict=True)
        rows.append(("likeliest next", ", ".join(f"{text!r} {100 * share:.2g}%" for text, share in guesses)))
    if snapshot.metadata:
        rows.append(("metadata", reprlib.repr(snapshot.metadata)))
    size = byte_size(sum(leaf.nbytes for leaf in jax.tree.leaves(snapshot.state)))
    return markup.card("Snapshot", f"{counted(snapshot.n_tokens, 'token')} in {size}", markup.facts(rows))
