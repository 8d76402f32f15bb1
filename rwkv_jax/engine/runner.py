"""One copy of a model on its device: the placed weights, the choice of kernels, and calls of the programs."""

import functools
import itertools
import math
import operator
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from rwkv_jax import devices
from rwkv_jax.engine import programs
from rwkv_jax.engine.compiling import begin_compiling
from rwkv_jax.engine.layout import Layout
from rwkv_jax.engine.pool import Pool, copy_rows, put_rows, repeat, take_rows
from rwkv_jax.engine.request import BurstInputs, Start
from rwkv_jax.engine.stops import spellings
from rwkv_jax.engine.trials import Kernels, begin_with_trials
from rwkv_jax.engine.tuning import MOST_SLOTS, Tuning
from rwkv_jax.model.cpu_kernel import with_cpu_kernel
from rwkv_jax.model.forward import resolve_mode
from rwkv_jax.model.fusing import FUSED, fused_blocks, fusing_obstacle
from rwkv_jax.model.model import Model
from rwkv_jax.model.patching import all_hooks, with_owners
from rwkv_jax.model.placing import place_rows, replica, uncommitted
from rwkv_jax.model.stacked import StackedState, stacked, unstacked
from rwkv_jax.model.state import State, init_state, state_outline
from rwkv_jax.ops.segments import BAND, NO_SLOT
from rwkv_jax.ops.wkv7.inputs import CHUNK
from rwkv_jax.text import Tokenizer

GROUP = 16  # The slots that one call copies or predicts for.
_FUSED_LANES = 32
_SHORTEST_IN_PARTS, _MOST_IN_FEW_CALLS = 4096, 1152  # Tokens in a fused step.
_FEW_CALLS = 3
_MOST_BESIDE_A_POOL = 256  # Rows. More need an idle pool's memory, and take far longer than making it again.
_ONE_ROW = "decoding one row"
_SKIPPING_SHARE = 1 / 8  # Of the memory beside the weights, for the copy that speeds up one row.

_serials = itertools.count()
faults: dict[Hashable, str] = {}  # Why the fused kernels failed, by the kind of model and of work.


class _Spare(list[Pool]):
    """The idle pools, which models of one shape share for as long as any of them lives."""


_spares: weakref.WeakValueDictionary[Hashable, _Spare] = weakref.WeakValueDictionary()


class Results(NamedTuple):
    scores: tuple[Array, ...] | None
    vectors: dict[int, Array]  # By number of layers.
    hidden: Array | None
    tapped: list[Array] | None  # For each of the layout's taps.
    stream: Array | None  # The last layer's output, to wait for where there are no scores.


class Kind:
    """What models share that differ only in the values of their weights."""

    def __init__(self) -> None:
        self._serial = next(_serials)
        # The executables that each sort of step calls, in order.
        self.compiled: dict[Hashable, list[Any]] = {}

    def __repr__(self) -> str:
        return f"Kind({self._serial})"


def kind_of(model: Model | State) -> Kind:
    leaves, structure = jax.tree.flatten(model)
    return _kind(structure, *((leaf.shape, leaf.dtype) for leaf in leaves))


# It is bounded because a structure holds its patches, and whatever those hold.
@functools.lru_cache(maxsize=16)
def _kind(*outline: Hashable) -> Kind:
    return Kind()


class Runner:
    """`place` is the row of a mesh to copy the model to. With None, it runs where it is."""

    def __init__(
        self, model: Model, mode: str, tokenizer: Tokenizer | None, tuning: Tuning, place: np.ndarray | None
    ) -> None:
        self.tuning, self._tokenizer = tuning, tokenizer
        self._plain = with_cpu_kernel(jax.device_put(model) if place is None else replica(model, place))
        self._ends, self._mode = self._plain.replace(layers=(), start=None), resolve_mode(self._plain, mode)
        self._is_fused = mode in ("auto", "pallas") and fusing_obstacle(self._plain) is None
        self.align, self.depth = BAND if self._is_fused else 1, len(model.layers)
        self.vocab_size, self._mesh, table = model.config.vocab_size, self._plain.mesh, self._plain.embedding
        self._sharding = table.sharding if table.committed and len(table.devices()) == 1 else None
        # What it makes is tied to devices that the user did not choose, so it must leave them.
        self._is_remote = place is not None or len(table.devices()) > 1
        self.has_owners = any(hooks.is_by_text for hooks in all_hooks(model))
        where = self._mesh, self._sharding, devices.default_device()
        self._kind = (kind := kind_of(self._plain)), *where
        self._compiled, self._expected = kind.compiled, set[int]()
        self._begun: dict[Hashable, Callable[[], list[Any]]] = {}  # Each waits for what is being compiled.
        self.last_tables: tuple[Hashable, Any] = None, None  # Most requests bring the same to a batch.
        states = kind_of(state_outline(self._plain, 1))  # Changed parts may hold other states.
        self._spare = _spares.setdefault((model.config, states, tuning.slots, *where), _Spare())

    def place(self, tree: Any) -> Any:
        """Put on its devices arrays from anywhere."""
        if self._mesh is not None:
            return place_rows(tree, self._mesh)
        return uncommitted(tree) if self._sharding is None else jax.device_put(tree, self._sharding)

    @functools.cached_property
    def empty(self) -> Pool:
        """One row that has read nothing."""
        state = jax.jit(init_state, static_argnums=1)(self._plain.replace(start=None), 1)
        return self.place(Pool(state, np.zeros((1, self.vocab_size), np.float32)))  # type: ignore[arg-type]

    def lags(self, rows: int) -> bool:
        """Whether a decoding batch of this size lets its states lag."""
        is_fused = self._is_fused and (self._kind, "decoding") not in faults
        return is_fused and fused_blocks().gains_by_lagging(rows, self._plain.config.heads)

    def borrow_pool(self) -> Pool:
        try:
            return self._spare.pop()
        except IndexError:
            return repeat(self.empty, self.tuning.slots)

    def return_pool(self, pool: Pool) -> None:
        # On a CPU, making one takes as long as a step does, and the server has two engines.
        self._spare[:] = [pool] if self.tuning.is_parallel else [*self._spare[-1:], pool]

    def put(self, target: Any, starts: Iterable[tuple[Start, int]], *, singly: bool = False) -> Any:
        """`target`, which is donated, with each start in its row."""
        size, placed = 1 if singly else self._group_for(target), functools.lru_cache(1)(self._placed)
        each = ((placed(start), row) for start, row in starts)
        for _, alike in itertools.groupby(each, lambda pair: jax.tree.structure(pair[0])):
            while group := list(itertools.islice(alike, size)):
                states, rows = zip(*group, *[(group[0][0], NO_SLOT)] * (size - len(group)), strict=True)
                target = put_rows(target, np.array(rows, np.int32), list(states))
        return target

    def _placed(self, start: Start) -> tuple[State | StackedState, Array]:
        logits = self._no_logits if start.logits is None else self.place(start.logits)
        if isinstance(start.state, StackedState) and self.tuning.is_parallel and self._mesh is None:
            return self.place(start.state.replace(is_remote=False)), logits
        state = self.place(unstacked(start.state, in_place=True))
        return stacked(state) if self.tuning.is_parallel else state, logits

    @functools.cached_property
    def _no_logits(self) -> Array:
        return self.place(np.zeros(self.vocab_size, np.float32))

    def _group_for(self, pool: Any) -> int:
        return min(GROUP, len(pool.logits)) if self.tuning.is_parallel else 1

    def copy(self, target: Any, rows: Sequence[int], source: Any, slots: Sequence[int]) -> Any:
        """`target`, which is donated, with the `slots` of `source` in its `rows`."""
        for group in _groups(np.array([rows, slots], np.int32), self._group_for(target)):
            target = copy_rows(target, group[0], source, group[1])
        return target

    def take(self, pool: Pool, rows: Sequence[int]) -> list[Start]:
        """Copies of these rows."""
        starts, is_stacked = list[Start](), self.tuning.is_parallel or self._is_remote
        while left := rows[len(starts) :]:
            size = self._group_for(pool) if len(left) > 2 else 1
            group = np.resize(np.array(left[:size], np.int32), size)
            starts += (Start(*taken) for taken in take_rows(pool, group, is_stacked)[: len(left)])
        return starts

    def export(self, start: Start) -> Start:
        """What `take` gave, for use outside. A stacked state moves only when it is used."""
        return (
            Start(start.state.replace(is_remote=True), uncommitted(start.logits))
            if self._is_remote
            else start
        )

    def tile(self, size: int, lengths: Sequence[int]) -> tuple[int, int]:
        """The shape in which the recurrence takes segments of these lengths. Each compiles once."""
        if self._is_fused:
            is_lone = len(lengths) == 1 and size >= _SHORTEST_IN_PARTS and 2 * lengths[0] > size
            return 1 if is_lone else min(max(_FUSED_LANES, self.tuning.lanes), max(size // BAND, 2)), CHUNK
        ranked, slots = sorted(lengths, reverse=True), self.tuning.slots
        if not self.tuning.is_parallel:
            if self._mode != "rnn" or self._plain.config.hybrid:
                return 1, min(4 * CHUNK, size)
            # With a small state, a tile costs more than its tokens do.
            is_small = slots == MOST_SLOTS
            return (
                (GROUP, 8)
                if is_small and len(lengths) * GROUP > size >= 512
                else (1, min(64 if is_small else 16, size))
            )
        most = min(max(size // CHUNK, 1), max(slots, self.tuning.lanes))
        tiles = [(rows, -(-size // rows)) for rows in (min(self.tuning.lanes, most), 1)] + [
            (most, min(CHUNK, size))
        ]
        return min(
            tiles,
            key=lambda tile: math.prod(tile) * sum(-(-length // tile[1]) for length in ranked[:: tile[0]]),
        )

    def read(self, pool: Pool, layout: Layout) -> tuple[Pool, Results]:
        """The pool is donated. Ids are trusted."""
        size = layout.tokens.shape[1]

        def run(call: Callable[..., Any], model: Model, mode: str) -> tuple[Pool, Results]:
            ends, states, vectors, cuts = self._ends, list(pool.state.layers), {}, self._cuts(layout, mode)
            tokens, segments, x, shared = layout.tokens, layout.segments, None, None
            tapped = []
            if layout.owners is not None:
                ends, model = with_owners(ends, layout.owners), with_owners(model, layout.owners)
            for low, count in itertools.pairwise(cuts):
                part = model.layers[low:count], tuple(states[low:count]), segments
                if x is None:
                    x, shared, states[low:count], segments = call(
                        programs.begin, ends, tokens, *part, mode=mode
                    )
                else:
                    x, made, states[low:count] = call(programs.go_on, x, shared, *part, mode=mode)
                    if made is not None and (mode != FUSED or shared is None or not low):
                        shared = made
                if (bounds := layout.pooled.get(count)) is not None:
                    program = programs.vectors_at if bounds.ndim == 1 else programs.sums_within
                    vectors[count] = call(program, ends.last_norm, x, bounds, count == self.depth)
                if layout.taps and (count - 1, "output") in layout.taps:
                    tapped.append(call(programs.values_at, x, layout.tapped))
            scores = hidden = None
            if layout.wanted is not None:
                scores = call(programs.score, ends, x, layout.wanted, top=layout.top, mode=mode)
            if layout.places is not None:
                hidden = call(programs.vectors_at, ends.last_norm, x, layout.places, True)
            results = Results(scores, vectors, hidden, tapped or None, None if scores else x)
            return Pool(State(tuple(states)), pool.logits), results

        shape = (
            size,
            layout.segments.tile,
            layout.top,
            layout.depth,
            *((n, at.ndim) for n, at in layout.pooled.items()),
        )
        shape += layout.wanted is None, layout.places is None
        if layout.tapped is not None:
            shape += layout.taps, len(layout.tapped)
            if any(point != "output" for _, point in layout.taps):
                run = functools.partial(self._tap_inside, pool, layout)
        return self._run("reading", f"a step of {size:,} tokens", shape, (1, size), run)

    def _tap_inside(
        self, pool: Pool, layout: Layout, call: Callable[..., Any], *_: Any, **__: Any
    ) -> tuple[Pool, Results]:
        """A step that keeps values from within blocks. Only the plain blocks show those."""
        model = self._plain if layout.owners is None else with_owners(self._plain, layout.owners)
        states, segments, tapped = list(pool.state.layers), self.place(layout.segments), []
        mode = self._mode if self._mesh is None else "auto"  # No kernel can be left to the compiler to split.
        ends = model.replace(layers=(), start=None)
        x, shared, found = call(programs.tap_embedding, ends, layout.tokens, model.layers[:1])
        for index in (None, *range(layout.depth)):
            points = tuple(point for layer, point in layout.taps if layer == index)
            if index is not None:
                part = model.layers[index], states[index], segments
                x, shared, states[index], found = call(
                    programs.tap, x, shared, *part, points=points, mode=mode
                )
            tapped += [call(programs.values_at, found[point], layout.tapped) for point in points]
        return Pool(State(tuple(states)), pool.logits), Results(None, {}, None, tapped, x)

    def _cuts(self, layout: Layout, mode: str) -> list[int]:
        """The layers at which a step passes from one program to the next."""
        if mode != FUSED:
            return list(range(layout.depth + 1))
        if (
            layout.tokens.shape[1] <= _MOST_IN_FEW_CALLS
            and set(layout.pooled) <= {self.depth}
            and not layout.taps
        ):
            # A call for each layer would take longer than the layer does. Like calls share a program.
            return [0, *reversed(range(self.depth, 0, -math.ceil(self.depth / _FEW_CALLS)))]
        # The fused first layer is like the rest, and shares their program.
        return [0, *range(layout.depth + 1)]

    def predict(self, pool: Pool, hidden: Array, slots: Sequence[int]) -> tuple[Pool, list[Array]]:
        """The pool with the logits of `slots`, and for each group of them, which are finite."""
        logits, flags = pool.logits, []
        for (group,) in _groups(
            np.array([slots], np.int32), GROUP if self.tuning.is_parallel or len(slots) > 2 else 1
        ):
            logits, is_finite = programs.predict(self._ends, logits, hidden, group, self._mode)
            flags.append(is_finite)
        return Pool(pool.state, logits), flags

    def expect_batch(self, size: int) -> None:
        """Begin to compile or load its fused program, so that this goes on while the prompts are read."""
        if self._is_fused and size not in self._expected:
            self._expected.add(size)
            rows, allowed = programs.empty_rows.eval_shape(self.empty, size, self.lags(size))
            self.decode(rows, BurstInputs.resting(size, self.tuning.burst_for(size)), allowed, is_early=True)

    def decode(
        self,
        rows: programs.Rows,
        orders: BurstInputs,
        allowed: Any,
        owners: Any = None,
        is_early: bool = False,
    ) -> Any:
        """The rows are donated."""

        def run(call: Callable[..., Any], model: Model, mode: str) -> Any:
            mode = mode if mode == FUSED else "rnn"
            model = model if owners is None else with_owners(model, owners)
            return call(programs.decode, model, rows, orders, allowed, self._spellings, mode=mode)

        size = len(rows.logits)
        if size > _MOST_BESIDE_A_POOL and self.tuning.is_parallel and not is_early:
            self._spare.clear()
        return self._run("decoding", f"decoding for a batch of {size:,}", size, (size, 1), run, is_early)

    @functools.cached_property
    def _spellings(self) -> Any:
        return self.place(spellings(self._tokenizer, self.vocab_size))

    @functools.cached_property
    def _fused(self) -> Model:
        return self._plain.replace(
            layers=jax.device_put(fused_blocks().prepare(self._plain.layers), self._sharding)
        )

    @functools.cached_property
    def _skipping(self) -> Model:
        return self._fused.replace(layers=fused_blocks().skipping(self._fused.layers))

    @functools.cached_property
    def _can_skip(self) -> bool:
        """It depends only on the model and the card, since the two ways round differently."""
        size, (device,) = fused_blocks().skipping_bytes(self._plain.layers), self._plain.embedding.devices()
        spare = devices.memory_limit(device) - sum(leaf.nbytes for leaf in jax.tree.leaves(self._plain))
        return size is not None and size <= spare * _SKIPPING_SHARE

    def _run(
        self,
        work: str,
        what: str,
        shape: Hashable,
        stream: tuple[int, int],
        run: Callable[..., Any],
        is_early: bool = False,
    ) -> Any:
        """Call `run`, having compiled its programs. If the fused ones fail, the plain ones run.

        If it `is_early`, the compiling is only begun.
        """
        is_fused = self._is_fused and (self._kind, work) not in faults
        skips = is_fused and stream == (1, 1) and (self._kind, _ONE_ROW) not in faults and self._can_skip
        model = self._skipping if skips else self._fused if is_fused else self._plain
        mode = FUSED if is_fused else self._mode
        key = self._kind[1:], self.tuning, work, (shape, skips), mode
        wait = self._begun.pop(key, None) if self._begun else None  # Even if a twin has compiled it since.
        if is_early and (key in self._compiled or not is_fused):
            return None
        if key not in self._compiled and self._mesh is None:
            try:
                calls = functools.partial(run, model=model, mode=mode)
                if wait is None and is_fused:
                    kernels = Kernels(*stream, self.tuning.burst_for(stream[0]), skips)
                    wait = begin_with_trials(what, calls, self._sharding, self._plain, self.place, kernels)
                wait = wait or begin_compiling(what, calls, self._sharding, False)
                if is_early:
                    self._begun[key] = wait
                    return None
                self._compiled[key] = wait()
            except Exception as error:  # A compiler may raise anything.
                if not is_fused:
                    raise
                slower = _ONE_ROW if skips else work
                fault = faults[self._kind, slower] = f"{type(error).__name__}: {str(error).strip():.300}"
                warnings.warn(
                    f"The fused kernels failed their check, so {slower} is slower: {fault}", stacklevel=2
                )
                return self._run(work, what, shape, stream, run, is_early)
        if not is_fused:
            return run(operator.call, model, mode)
        executables = iter(self._compiled[key])
        return run(lambda _, *arguments, **static: next(executables)(*arguments), model, mode)


def _groups(columns: np.ndarray, size: int) -> list[np.ndarray]:
    """`size` columns at a time, with the last filled up."""
    padded = np.full((len(columns), columns.shape[1] + -columns.shape[1] % size), NO_SLOT, np.int32)
    padded[:, : columns.shape[1]] = columns
    return [padded[:, first : first + size] for first in range(0, padded.shape[1], size)]
