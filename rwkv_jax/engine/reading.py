"""Reading texts into states: in batches, through a few shapes, in order and in bounded memory."""

import dataclasses
import functools
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from rwkv_jax import devices
from rwkv_jax.display.progress import TokenBar
from rwkv_jax.engine.prefix_cache import Entry, PrefixCache, Prefixes
from rwkv_jax.engine.rows import first_rows, stack_rows, state_bytes, take_logits
from rwkv_jax.engine.shapes import RowShapes, data_ways
from rwkv_jax.engine.step import read_step
from rwkv_jax.errors import UsageError
from rwkv_jax.model.capacity import check_room
from rwkv_jax.model.config import special_ids
from rwkv_jax.model.forward import resolve_mode
from rwkv_jax.model.model import Model
from rwkv_jax.model.patching import patched_points
from rwkv_jax.model.placing import shard_model
from rwkv_jax.model.state import State, init_state
from rwkv_jax.model.texts import Ids, as_ids, is_iterable, naming, one_or_many
from rwkv_jax.snapshots.factory import SnapshotFactory, check_origin_count, is_one_origin
from rwkv_jax.snapshots.snapshot import Snapshot

# Texts are begun ahead of the oldest so as to fill batches, up to this much state and this many tokens.
_BYTES_AHEAD, _TOKENS_AHEAD = 2**29, 2**22
_TAIL_BYTES = 256
_MISSING: Any = object()
_structures: dict[Any, int] = {}


class Prompt(NamedTuple):
    """`ids` are to be read after `after`. The first `opening` of them, 0 or 1, is the start token."""

    ids: Ids
    opening: int
    after: Snapshot | None
    begun: Entry | None = None  # Where an earlier reading of it got to.


class Reached(NamedTuple):
    """The state after `read` of a prompt's ids. It is `due` at the end and after every N tokens."""

    row: int
    prompt: Prompt
    read: int
    state: State
    logits: Float[Array, " V"] | None
    due: bool

    @property
    def finished(self) -> bool:
        return self.read == len(self.prompt.ids)


@dataclasses.dataclass(eq=False)
class _Reading:
    at: Reached
    prefixes: Prefixes | None
    waiting: deque[Reached] = dataclasses.field(default_factory=deque)


class Reader:
    def __init__(self, snapshots: SnapshotFactory, mode: str, model: Model | None = None) -> None:
        """`model` is the maker's, on a mesh."""
        self.snapshots, self.model, self.tokenizer, self.mode = (
            snapshots,
            model or snapshots.model,
            snapshots.tokenizer,
            mode,
        )
        self._spread: Reader | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """What it has cached belongs to this process and its devices."""
        return Reader, (self.snapshots, self.mode, self.model)

    @property
    def for_batches(self) -> "Reader":
        """This reader; or, if there are several devices and nobody has placed the model, one on them all."""
        if self.model.mesh is not None or (mesh := devices.default_mesh()) is None:
            return self
        # A patch would cost the kernel on a mesh, and may count on the size of the batch.
        if patched_points(self.model) or any(
            getattr(x, "committed", False) for x in jax.tree.leaves(self.model)
        ):
            return self
        if self._spread is None or self._spread.model.mesh != mesh:
            self._spread = Reader(self.snapshots, self.mode, shard_model(self.model, mesh))
        return self._spread

    @functools.cached_property
    def state_bytes(self) -> int:
        return state_bytes(self.model)

    @functools.cached_property
    def _empty(self) -> State:
        return init_state(self.model, 1)

    @functools.cached_property
    def _structure(self) -> int:
        """It covers what changes results but not the fingerprint: dtype, quantisation, cache and patches."""
        # A structure's hash leaves out its static fields, which only equality compares.
        return _structures.setdefault(jax.tree.structure(self.snapshots.model), len(_structures))

    def prompt(self, text: Any, after: Snapshot | None = None, start_token: bool = True) -> Prompt:
        """`after` must have passed `snapshots.restore`."""
        ids = as_ids(text, self.tokenizer, self.model.config.vocab_size)
        opening = int(bool(start_token) and (after is None or after.logits is None))
        check_room(self.model.config, None if after is None else after.state, opening + len(ids))
        start_id, _ = special_ids(self.model.config, self.tokenizer)
        return Prompt(np.insert(ids, 0, start_id) if opening else ids, opening, after)

    def prompts(self, texts: Sequence[Any], after: Any, start_token: bool) -> list[Prompt]:
        """`after` is one for all, or one a text."""
        return list(self._prompts(texts, self.snapshots.origins(after, len(texts)), start_token))

    def lazy_prompts(self, texts: Any, after: Any, start_token: bool) -> Iterator[Prompt]:
        """The same for texts that may have no end. What can be checked at once, is."""
        if isinstance(texts, Iterator) and (first := list(itertools.islice(texts, 1))):
            texts = itertools.chain(first, texts)
            if not is_iterable(first[0]):
                texts = one_or_many("texts", texts)[0]
        elif not isinstance(texts, Iterable) or isinstance(texts, Sized):
            texts = one_or_many("texts", texts)[0]
        if is_one_origin(after):
            return self._prompts(texts, itertools.repeat(self.snapshots.origin(after)), start_token)
        if isinstance(texts, Sized) and isinstance(after, Sized):
            check_origin_count(len(after), len(texts))
        return self._prompts(texts, map(self.snapshots.origin, after), start_token, exact=True)

    def _prompts(
        self, texts: Iterable[Any], origins: Iterable[Snapshot | None], start_token: bool, exact: bool = False
    ) -> Iterator[Prompt]:
        origins = iter(origins)
        for index, text in enumerate(texts):
            with naming("Text", index):
                if (origin := next(origins, _MISSING)) is _MISSING:
                    raise UsageError("`after` has run out of snapshots; give one, or one a text.")
                prompt = self.prompt(text, origin, start_token)
            yield prompt
        if exact and next(origins, _MISSING) is not _MISSING:
            raise UsageError("`after` has more snapshots than there are texts; give one, or one a text.")

    def snapshot(self, at: Reached, generated: Sequence[int] = (), **fields: Any) -> Snapshot:
        """The snapshot at `at`, or, if its state has also read `generated`, after those."""
        after, own = at.prompt.after, at.prompt.ids[at.prompt.opening : at.read]
        tail = b""
        if self.tokenizer is not None:
            recent = [*own[-_TAIL_BYTES:].tolist(), *generated[-_TAIL_BYTES:]]
            tail = (after._tail if after else b"") + b"".join(map(self.tokenizer.token_bytes, recent))
        if after is not None and not at.read:
            fields.setdefault("_sampler", after._sampler)
        return self.snapshots.sign(
            state=at.state,
            logits=at.logits,
            n_tokens=(after.n_tokens if after else 0) + len(own) + len(generated),
            parent=after.id if after else None,
            _tail=tail[-_TAIL_BYTES:],
            **fields,
        )

    def remember(self, cache: PrefixCache, at: Reached, generated: Sequence[int]) -> None:
        """Put in `cache` a state that has read its prompt and then `generated`."""
        if generated and at.logits is not None:
            ids = np.concatenate([at.prompt.ids, generated])
            cache._keep(self._prefixes(at.prompt.after, ids), Entry(len(ids), at.state, at.logits))

    def ends(self, prompts: Sequence[Prompt], cache: PrefixCache | None = None) -> Iterator[Reached]:
        """The end of each prompt, with a progress bar."""
        total, before = max(sum(len(prompt.ids) for prompt in prompts), 1), 0
        with TokenBar("Reading") as bar:
            for at in self.stream(prompts, cache=cache):
                bar.show((before + at.read) / total, before + at.read)
                if at.due:
                    before += at.read
                    yield at

    def stream(
        self, prompts: Iterable[Prompt], every: int | None = None, cache: PrefixCache | None = None
    ) -> Iterator[Reached]:
        """Every state that is due, in order; and between them, the oldest prompt's after each step."""
        shapes, mode = RowShapes(self.model), resolve_mode(self.model, self.mode)
        window = min(max(_BYTES_AHEAD // self.state_bytes, 2), 64 if devices.on_cpu() else 256)
        window *= data_ways(self.model)
        source, tokens = enumerate(prompts), 0
        queue: deque[_Reading] = deque()
        while True:
            while len(queue) < window and tokens < _TOKENS_AHEAD and (item := next(source, None)):
                queue.append(self._begin(*item, cache))
                tokens += len(item[1].ids)
            if not queue:
                return
            if not (queue[0].waiting or queue[0].at.finished):
                # The states of later prompts wait for the oldest. When too many do, it goes on alone.
                is_full = sum(len(reading.waiting) for reading in queue) >= window
                open_ = [queue[0]] if is_full else [reading for reading in queue if not reading.at.finished]
                self._step(open_, shapes, mode, every, cache)
                if not queue[0].at.due:
                    yield queue[0].at
            while queue[0].waiting:
                yield queue[0].waiting.popleft()
            if queue[0].at.finished:
                tokens -= queue.popleft().at.read

    def _begin(self, row: int, prompt: Prompt, cache: PrefixCache | None) -> _Reading:
        begun, after, prefixes = prompt.begun, prompt.after, None
        if cache is not None and len(prompt.ids):
            prefixes = self._prefixes(after, prompt.ids)
            begun = cache._find(prefixes)
        read, state, logits = begun or ((0, after.state, after.logits) if after else (0, self._empty, None))
        at = Reached(row, prompt, read, state, logits, due=read == len(prompt.ids))
        return _Reading(at, prefixes, deque([at] if at.due else []))

    def _prefixes(self, after: Snapshot | None, ids: Ids) -> Prefixes:
        return Prefixes(f"{self.snapshots.fingerprint} {self._structure} {after.id if after else ''}", ids)

    def _step(
        self,
        readings: list[_Reading],
        shapes: RowShapes,
        mode: str,
        every: int | None,
        cache: PrefixCache | None,
    ) -> None:
        kept_every = None if cache is None else cache.every
        stops = [(_next_stop(r.at, every), _next_stop(r.at, kept_every)) for r in readings]
        shape, chosen = shapes.plan(min(stop) - r.at.read for r, stop in zip(readings, stops, strict=True))
        tokens, lengths = np.zeros(shape, np.int32), np.zeros(shape.lanes, np.int32)
        for lane, index in enumerate(chosen):
            at = readings[index].at
            piece = at.prompt.ids[at.read : min(*stops[index], at.read + shape.length)]
            tokens[lane, : len(piece)], lengths[lane] = piece, len(piece)
        states = [readings[index].at.state for index in chosen]
        alone = shape.lanes == 1
        logits, state = read_step(
            self.model,
            states[0] if alone else stack_rows(states, shape.lanes, self.model.mesh),
            tokens,
            lengths,
            mode,
        )
        ends = [(state, take_logits(logits, 0))] if alone else first_rows(state, logits, len(chosen))
        for lane, index in enumerate(chosen):
            reading, (due, kept) = readings[index], stops[index]
            read = reading.at.read + int(lengths[lane])
            entry = Entry(read, *ends[lane])
            reading.at = reading.at._replace(
                read=read, state=entry.state, logits=entry.logits, due=read == due
            )
            if read == due:
                reading.waiting.append(reading.at)
            if read == kept and cache is not None and reading.prefixes is not None:
                cache._keep(reading.prefixes, entry)


def _next_stop(at: Reached, every: int | None) -> int:
    end, opening = len(at.prompt.ids), at.prompt.opening
    return end if every is None else min(opening + (max(at.read - opening, 0) // every + 1) * every, end)
