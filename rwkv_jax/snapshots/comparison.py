"""How two states differ, and what that does to the next token."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from rwkv_jax.display import markup, plots
from rwkv_jax.errors import SnapshotError, UsageError
from rwkv_jax.model.state import State, alike
from rwkv_jax.snapshots.snapshot import Snapshot
from rwkv_jax.snapshots.viewing import head_memories
from rwkv_jax.text import Tokenizer


class TokenChange(NamedTuple):
    """A token's probability of coming next, after the first state and after the second."""

    id: int
    text: str | None
    before: float
    after: float

    def __str__(self) -> str:
        return f"{_name(self)} {self.before:.3g} -> {self.after:.3g}"


def _name(change: TokenChange) -> str:
    # repr escapes control characters. Part of a character has no text that tells it from another.
    return repr(change.text) if change.text and "\ufffd" not in change.text else f"id {change.id}"


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Comparison:
    """What `compare` returns. Row i of each array is the layer `layers[i]`.

    Without logits on both sides, `kl` is None.
    """

    layers: tuple[int, ...]
    distance: Float[np.ndarray, "L H"]  # |a - b| for each head's matrix, in the Frobenius norm.
    relative: Float[np.ndarray, "L H"]  # That over the larger of |a| and |b|, so from 0 to 2.
    cosine: Float[np.ndarray, "L H"]  # 1 if both are zero, and 0 if only one is.
    shift_distance: Float[np.ndarray, "L 2"]  # For `att_shift` and `ffn_shift`.
    shift_relative: Float[np.ndarray, "L 2"]
    kl: float | None  # KL(a || b) between the next-token distributions, in nats.
    rose: tuple[TokenChange, ...]  # Those that gained most probability, the largest gain first.
    fell: tuple[TokenChange, ...]

    def __repr__(self) -> str:
        lines = ["layer   distance  relative  furthest head  att shift  ffn shift"]
        for layer, distance, relative, (att, ffn) in zip(
            self.layers, self.distance, self.relative, self.shift_relative, strict=True
        ):
            head = f"{relative.argmax()} ({relative.max():.3f})"
            lines.append(
                f"{layer:5}  {np.linalg.norm(distance):9.4g}  {relative.mean():8.3f}  {head:>13}  "
                f"{att:9.3f}  {ffn:9.3f}"
            )
        if self.kl is not None:
            lines.append(f"next token: KL {self.kl:.4g} nats")
        for label, changes in (("rose", self.rose), ("fell", self.fell)):
            lines += [f"{label}: {', '.join(map(str, changes))}"] if changes else []
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        def cell(value: float, text: str = "") -> markup.Cell:
            return markup.Cell(f"{value:.3f}{text}", value / 2)

        rows = [
            (
                str(layer),
                [cell(heads.mean()), cell(heads.max(), f" (head {heads.argmax()})"), *map(cell, shifts)],
            )
            for layer, heads, shifts in zip(self.layers, self.relative, self.shift_relative, strict=True)
        ]
        table = markup.grid(["layer", "mean of heads", "furthest", "att shift", "ffn shift"], rows)
        facts = [] if self.kl is None else [("next token", f"KL {self.kl:.4g} nats")]
        for label, changes in (("rose", self.rose), ("fell", self.fell)):
            shown = [f"{_name(change)} {change.before:.1%} → {change.after:.1%}" for change in changes]
            facts += [(label, ", ".join(shown))] if changes else []
        return markup.card("Comparison", "relative distance, from 0 to 2", table, markup.facts(facts))

    def plot(self, *, ax: Any = None) -> Any:
        """The relative distance by layer and head. Returns the matplotlib axes."""
        return plots.by_head(self.relative, self.layers, "Difference of two states", "relative distance", ax)


def compare(a: Snapshot | State, b: Snapshot | State, *, top: int = 5, force: bool = False) -> Comparison:
    """Compare snapshots or one-row states, in the layers that both have, naming `top` tokens each way.

    Snapshots of different models are refused, unless `force` is set and their shapes agree.
    """
    if not isinstance(top, int | np.integer) or top < 0:
        raise UsageError(f"top is {top!r}; it must be a number of tokens.")
    layers, first, second = _shared_layers(_state(a), _state(b))
    kl, rose, fell = None, (), ()
    if isinstance(a, Snapshot) and isinstance(b, Snapshot):
        if a.fingerprint != b.fingerprint and not force:
            raise SnapshotError(
                f"The snapshots are of different models: {a} and {b}. "
                "Pass force=True (--force) to compare them anyway."
            )
        if a.logits is not None and b.logits is not None:
            kl, rose, fell = _predictions(a.logits, b.logits, a.tokenizer or b.tokenizer, top)
    distance, relative, cosine = _measure(head_memories(first), head_memories(second))
    shift_distance, shift_relative, _ = _measure(*(list(map(_shifts, side)) for side in (first, second)))
    return Comparison(
        layers=layers,
        distance=distance,
        relative=relative,
        cosine=cosine,
        shift_distance=shift_distance,
        shift_relative=shift_relative,
        kl=kl,
        rose=rose,
        fell=fell,
    )


def mean_cosines(one: State, many: State) -> Float[np.ndarray, " N"]:
    """For each row of `many`, its `cosine` with `one`, as the mean over all the heads that it has."""
    kept = [index for index, layer in enumerate(many.layers) if layer is not None]
    first = head_memories(one.layers[index] for index in kept)
    rows = (
        head_memories(row.layers[index] for index in kept)
        for row in (jax.tree.map(lambda x, n=n: x[n : n + 1], many) for n in range(many.batch))
    )
    return np.array([_measure(first, row)[2].mean() for row in rows])


def _shifts(layer: Any) -> tuple[np.ndarray, np.ndarray]:
    att = getattr(layer, "att_shift", np.zeros_like(getattr(layer, "ffn_shift", [[0.0]])))
    return att[0], getattr(layer, "ffn_shift", np.zeros_like(att))[0]


def _state(item: Any) -> State:
    state = item.state if isinstance(item, Snapshot) else item
    if not isinstance(state, State):
        raise UsageError(f"Expected snapshots or states to compare, and found a {type(item).__name__}.")
    if state.batch != 1:
        raise UsageError(f"Cannot compare a batch of {state.batch}; choose one row with `state[row]`.")
    return state


def _shared_layers(a: State, b: State) -> tuple[tuple[int, ...], Any, Any]:
    pairs = enumerate(zip(a.layers, b.layers, strict=False))
    layers = tuple(index for index, (x, y) in pairs if x is not None and y is not None)
    if not layers or len(a.layers) != len(b.layers):
        raise UsageError(f"Cannot compare states that differ in their layers: {a} and {b}.")
    # A cache has no heads of memory to measure. Its effect shows in later layers and in the next token.
    layers = tuple(index for index in layers if index not in a.caches or index not in b.caches)
    first, second = alike([State(tuple(state.layers[i] for i in layers)) for state in (a, b)], "compare")
    return layers, jax.device_get(first.layers), jax.device_get(second.layers)


def _measure(first: Any, second: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distance, relative distance and cosine, for each row of each layer."""
    if not first:
        return np.zeros((0, 2)), np.zeros((0, 2)), np.zeros((0, 2))

    def sums(a: np.ndarray, b: np.ndarray) -> list[np.ndarray]:
        return [*(np.linalg.norm(x, axis=-1) for x in (a - b, a, b)), (a * b).sum(-1)]

    layers = (sums(*np.array(pair, np.float64)) for pair in zip(first, second, strict=True))
    distance, size_a, size_b, product = np.stack(list(layers), 1)
    tiny = np.finfo(np.float64).tiny
    cosine = np.where(distance == 0, 1, product / np.maximum(size_a * size_b, tiny))
    return distance, distance / np.maximum(np.maximum(size_a, size_b), tiny), cosine.clip(-1, 1)


def _predictions(a: Any, b: Any, tokenizer: Tokenizer | None, top: int) -> tuple[float, Any, Any]:
    if a.shape != b.shape:
        raise UsageError(f"Cannot compare predictions over vocabularies of {len(a)} and {len(b)} tokens.")
    log_p, log_q = (
        x - np.logaddexp.reduce(x) for x in (np.asarray(a, np.float64), np.asarray(b, np.float64))
    )
    p, q = np.exp(log_p), np.exp(log_q)

    def largest(gain: np.ndarray) -> tuple[TokenChange, ...]:
        ids = [int(i) for i in np.argsort(-gain, kind="stable")[:top] if gain[i] > 0]
        texts = [None if tokenizer is None else tokenizer.decode([i]) for i in ids]
        return tuple(map(TokenChange, ids, texts, p[ids].tolist(), q[ids].tolist()))

    possible = p != 0  # A banned token's logit is -inf, and its term is 0.
    kl = np.maximum(p[possible] @ (log_p[possible] - log_q[possible]), 0)
    return float(kl), largest(q - p), largest(p - q)
