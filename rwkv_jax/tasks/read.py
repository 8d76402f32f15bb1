"""Reading prompts into states, from the longest prefix that is known, and with shared openings read once."""

import dataclasses
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rwkv_jax import devices
from rwkv_jax.engine.engine import Engine
from rwkv_jax.engine.prefix_cache import Entry, PrefixCache, check_cache
from rwkv_jax.engine.request import Read, Start
from rwkv_jax.snapshots.factory import own_metadata
from rwkv_jax.snapshots.snapshot import Snapshot
from rwkv_jax.tasks.positions import with_metadata, with_positions
from rwkv_jax.tasks.prompts import Prompt, Reader, finding_parent_ids
from rwkv_jax.tasks.running import InOrder, finish, warn_of_failures

# Texts are begun ahead of the oldest so as to fill steps, up to this much state and this many tokens.
_BYTES_AHEAD, _TOKENS_AHEAD = 2**30, 2**22
_SHORTEST_OPENING = 16  # Fewer shared tokens cost less to read again than their state does to keep.


class Reached(NamedTuple):
    """The state after `read` of a prompt's ids. It is `due` at the end and after every N tokens."""

    row: int
    prompt: Prompt
    read: int
    start: Start
    due: bool
    is_finite: bool = True

    @property
    def finished(self) -> bool:
        return self.read == len(self.prompt.ids)


@dataclasses.dataclass(eq=False)
class Opening:
    """The first ids of several prompts. Once they have been read, the cache has their state."""

    length: int
    outer: "Opening | None"
    reading: "Reading | None" = None
    is_read: bool = False


class Reading(Read):
    """With `keep`, its last state goes to `reached`, and so does that after every `every` tokens."""

    def __init__(
        self,
        reader: Reader,
        prompt: Prompt,
        row: int = 0,
        *,
        keep: bool = False,
        every: int | None = None,
        cache: PrefixCache | None = None,
        opening: Opening | None = None,
        opens: Opening | None = None,
    ) -> None:
        """It may begin with `opening`, or be the reading of `opens`."""
        self.prompt, self.row, self.owner = prompt, row, prompt.owner
        self.reached: deque[Reached] = deque()
        ids, begun, self._keep, self._opens = prompt.ids, prompt.begun, keep, opens
        self._cache = cache = cache if len(ids) else None
        self._due = {*_stops(prompt, every), *prompt.stops} if keep else set()
        self._cached = set() if cache is None else {*_stops(prompt, cache.every)}
        if cache is not None:
            self._prefixes = reader.prefixes(prompt.after, ids)
            begun = cache._find(self._prefixes)
        self._skipped = reused = begun.length if begun else 0
        after: Any = Start(*begun[1:]) if begun else reader.start(prompt.after)
        if cache is not None and opening and not opening.is_read and opening.length > self._skipped:
            reused = opening.length - _begin_openings(reader, prompt, cache, opening, self._skipped)
            self._skipped, after = opening.length, opening.reading
        if cache is not None and opens is None:
            cache._count(reused)
        keep_at = sorted(stop - self._skipped for stop in self._due | self._cached)
        super().__init__(ids[self._skipped :], after, keep_at=keep_at)
        if keep and self.finished:
            self.reached.append(Reached(row, prompt, len(ids), after or reader.empty(), due=True))

    def on_state(self, start: Start) -> None:
        read = self._skipped + self.read
        if self._cache is not None and self.is_finite and read in self._cached:
            self._cache._keep(self._prefixes, Entry(read, start.state, start.logits))
        if (due := read in self._due) or (self._keep and self.keep_each_step):
            self.reached.append(Reached(self.row, self.prompt, read, start, due, self.is_finite))
        if self._opens and self.finished:
            self._opens.reading, self._opens.is_read = None, True


def _stops(prompt: Prompt, every: int | None) -> list[int]:
    """The numbers of its ids at its end, and after every `every` of its text's tokens."""
    return [len(prompt.ids), *(range(prompt.opening + every, len(prompt.ids), every) if every else ())]


def _begin_openings(reader: Reader, prompt: Prompt, cache: PrefixCache, opening: Opening, known: int) -> int:
    """Begin those of a prompt's openings that nobody has, beyond its `known` ids. Returns their tokens."""
    needed, outer = list[Opening](), opening
    while outer and not (outer.reading or outer.is_read) and outer.length > known:
        needed.append(outer)
        outer = outer.outer  # type: ignore[assignment]
    for each in reversed(needed):
        own = prompt._replace(ids=prompt.ids[: each.length])
        each.reading = Reading(reader, own, cache=cache, opening=each.outer, opens=each)
    return sum(len(each.reading.ids) for each in needed if each.reading)


def shared_openings(prompts: Sequence[Prompt], cache: PrefixCache | None) -> list[Opening | None]:
    """For each prompt, the longest opening that it shares with others. Without a cache there are none."""
    found: list[Opening | None] = [None] * len(prompts)
    if cache is None or len(prompts) < 2:
        return found
    order = sorted(range(len(prompts)), key=lambda row: (id(prompts[row].after), prompts[row].ids.tobytes()))
    common = np.array([_common(prompts[a], prompts[b]) for a, b in itertools.pairwise(order)])
    groups: list[tuple[int, int, Opening | None]] = [(0, len(order), None)]
    while groups:
        low, high, opening = groups.pop()
        if high - low == 1:
            found[order[low]] = opening
            continue
        length = int(common[low : high - 1].min())
        if length >= (opening.length if opening else 0) + _SHORTEST_OPENING:
            opening = Opening(length, opening)
        cuts = [low, *(low + 1 + np.flatnonzero(common[low : high - 1] == length)).tolist(), high]
        groups += [(a, b, opening) for a, b in itertools.pairwise(cuts)]
    return found


def _common(one: Prompt, other: Prompt) -> int:
    """The ids that both begin with, which leave each at least one of its own."""
    count = min(len(one.ids), len(other.ids)) - 1
    if one.after is not other.after or count < 1:
        return 0
    differs = one.ids[:count] != other.ids[:count]
    return int(differs.argmax()) if differs.any() else count


def read_all(reader: Reader, prompts: Sequence[Prompt], cache: PrefixCache | None = None) -> list[Reached]:
    """The end of each prompt."""
    readings: list[Reading] = []

    def begin() -> Iterator[Reading]:
        for row, (prompt, opening) in enumerate(zip(prompts, shared_openings(prompts, cache), strict=True)):
            readings.append(Reading(reader, prompt, row, keep=True, cache=cache, opening=opening))
            yield readings[-1]

    finish(Engine(reader.replicas, begin()), "Reading", sum(len(prompt.ids) for prompt in prompts))
    return [reading.reached[-1] for reading in readings]


def read_texts(
    reader: Reader, texts: list[Any], after: Any, start_token: bool, metadata: Any, cache: PrefixCache | None
) -> list[Snapshot]:
    """What `LanguageModel.read` returns."""
    check_cache(cache)
    metadata = own_metadata(metadata)
    with finding_parent_ids(prompts := reader.prompts(texts, after, start_token)):
        ends = read_all(reader, prompts, cache)
    warn_of_failures([end.is_finite for end in ends])
    return [reader.snapshot(end.prompt, end.read, end.start, metadata=own_metadata(metadata)) for end in ends]


def read_snapshots(
    reader: Reader, prompts: Iterable[Prompt], every: int | None, at: Any, metadata: Any
) -> Iterator[tuple[int, Snapshot]]:
    """What `LanguageModel.read_iter` yields."""
    notes: dict[int, dict[str, Any]] = {}

    def noted(prompts: Iterable[Prompt]) -> Iterator[Prompt]:
        for row, (prompt, own) in enumerate(with_metadata(prompts, metadata)):
            notes[row] = own_metadata(own)
            yield prompt

    if at is not None:  # What follows the last position is not read.
        prompts = (
            prompt._replace(ids=prompt.ids[: own.max(initial=-1) + 1], stops=tuple((own + 1).tolist()))
            for prompt, own in with_positions(prompts, at, in_tokens=True)
        )
    for found in read_lazily(reader, noted(prompts), every):
        warn_of_failures([found.is_finite or not found.finished], found.row)
        own = notes.pop(found.row) if found.finished else own_metadata(notes[found.row])
        if at is None or found.prompt.stops:
            yield found.row, reader.snapshot(found.prompt, found.read, found.start, metadata=own)


def read_lazily(
    reader: Reader, prompts: Iterable[Prompt], every: int | None = None, *, each_step: bool = False
) -> Iterator[Reached]:
    """Every state that is due, in order; and with `each_step`, the oldest prompt's wherever a step ends."""
    window = min(max(_BYTES_AHEAD // reader.replicas.state_bytes, 2), 64 if devices.on_cpu() else 256)
    window *= len(reader.replicas.places())

    def begin(row: int, prompt: Prompt) -> Reading:
        reading = Reading(reader, prompt, row, keep=True, every=every)
        reading.keep_each_step = each_step and not run.pending
        return reading

    readings = itertools.starmap(begin, enumerate(prompts))
    run = InOrder(reader.replicas, readings, lambda r: max(1 / window, len(r.ids) / _TOKENS_AHEAD))
    for ended in run:
        for reading in (*ended, *itertools.islice(run.pending, 1)):
            while reading.reached:
                yield reading.reached.popleft()
        # The states of later prompts wait for the oldest. When too many do, it goes on alone.
        run.is_full = sum(len(reading.reached) for reading in run.pending) >= window
        for index, reading in enumerate(run.pending):
            reading.paused, reading.keep_each_step = run.is_full and index > 0, each_step and index == 0
