"""What every task begins with: users' texts as checked prompts, and the states after them as snapshots."""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

from rwkv_jax.engine.engine import Replicas
from rwkv_jax.engine.prefix_cache import Entry, Prefixes
from rwkv_jax.engine.request import Start
from rwkv_jax.engine.runner import Kind, kind_of
from rwkv_jax.errors import UsageError
from rwkv_jax.model.capacity import check_room
from rwkv_jax.model.config import special_ids
from rwkv_jax.model.state import init_state
from rwkv_jax.model.texts import Ids, as_ids, is_iterable, naming, one_or_many
from rwkv_jax.snapshots.factory import SnapshotFactory, check_origin_count, is_one_origin
from rwkv_jax.snapshots.snapshot import Snapshot
from rwkv_jax.tasks.borrowed import Borrowed

T = TypeVar("T")

_TAIL_BYTES = 256
_MISSING: Any = object()


class Prompt(NamedTuple):
    """`ids` are to be read after `after`. The first `opening` of them, 0 or 1, is the start token."""

    ids: Ids
    opening: int
    after: Snapshot | None
    room: float = np.inf  # The tokens that a hybrid's cache can hold after it.
    begun: Entry | None = None  # Where an earlier reading of it got to.
    stops: tuple[int, ...] = ()  # Numbers of its ids after which a state is due, besides the last.
    owner: int = 0  # Its row in the arrays of patches that differ by text.


class Reader:
    """A model as tasks use it: its tokenizer, the maker of its snapshots, and its copies on the devices."""

    def __init__(self, snapshots: SnapshotFactory, mode: str) -> None:
        self.snapshots, self.model, self.tokenizer = snapshots, snapshots.model, snapshots.tokenizer
        self.mode, self.replicas = mode, Replicas(self.model, mode, self.tokenizer)
        self._starts = weakref.WeakValueDictionary[Snapshot, Start]()

    def __reduce__(self) -> tuple[Any, ...]:
        """What it has cached belongs to this process and its devices."""
        return Reader, (self.snapshots, self.mode)

    def prompt(self, text: Any, after: Snapshot | None = None, start_token: bool = True) -> Prompt:
        """`after` must have passed `snapshots.restore`."""
        ids = as_ids(text, self.tokenizer, self.model.config.vocab_size)
        opening = int(bool(start_token) and (after is None or after.logits is None))
        state = after.state if after and self.model.config.hybrid else None
        room = check_room(self.model.config, state, opening + len(ids))
        start_id, _ = special_ids(self.model.config, self.tokenizer)
        return Prompt(
            np.concatenate([[start_id], ids], dtype=np.int32) if opening else ids, opening, after, room
        )

    def prompts(self, texts: Sequence[Any], after: Any, start_token: bool) -> list[Prompt]:
        """`after` is one for all, or one a text."""
        pairs = zip(texts, self.snapshots.origins(after, len(texts)), strict=True)
        return list(self._prompts(pairs, start_token))

    def lazy_prompts(self, texts: Any, after: Any, start_token: bool) -> Iterator[Prompt]:
        """The same for texts that may have no end. What can be checked at once, is."""
        if isinstance(texts, Iterator) and (first := list(itertools.islice(texts, 1))):
            texts = itertools.chain(first, texts)
            if not is_iterable(first[0]):
                texts = one_or_many("texts", texts)[0]
        elif not isinstance(texts, Iterable) or isinstance(texts, Sized):
            texts = one_or_many("texts", texts)[0]
        if is_one_origin(after):
            return self._prompts(zip(texts, itertools.repeat(self.snapshots.origin(after))), start_token)
        if isinstance(texts, Sized) and isinstance(after, Sized):
            check_origin_count(len(after), len(texts))
        origins = each_named("Text", self.snapshots.origin, after)
        return self._prompts(paired(texts, origins, "after"), start_token)

    def _prompts(self, pairs: Iterable[tuple[Any, Snapshot | None]], start_token: bool) -> Iterator[Prompt]:
        return each_named("Text", lambda pair: self.prompt(pair[0], pair[1], start_token), pairs)

    def start(self, after: Snapshot | None) -> Start | None:
        """The same for the same snapshot, so that a step loads it once for all its texts."""
        return self._starts.setdefault(after, Start(after._held, after.logits)) if after else None

    def empty(self) -> Start:
        return Start(init_state(self.model, 1))

    def snapshot(
        self, prompt: Prompt, read: int, start: Start, generated: Sequence[int] = (), **fields: Any
    ) -> Snapshot:
        """That of a state which has read `read` of a prompt's ids, and then `generated`."""
        after, own = prompt.after, prompt.ids[prompt.opening : read]
        tail = b""
        if self.tokenizer is not None:
            for token in reversed([*own[-_TAIL_BYTES:].tolist(), *generated[-_TAIL_BYTES:]]):
                if len(tail := self.tokenizer.token_bytes(token) + tail) >= _TAIL_BYTES:
                    break
            tail = (after._tail if after else b"") + tail
        if after is not None and not read:
            fields.setdefault("_sampler", after._sampler)
        return self.snapshots.sign(
            state=start.state,
            logits=start.logits,
            n_tokens=(after.n_tokens if after else 0) + len(own) + len(generated),
            parent=after.id if after else None,
            _tail=tail[-_TAIL_BYTES:],
            **fields,
        )

    def prefixes(self, after: Snapshot | None, ids: Ids) -> Prefixes:
        return Prefixes(f"{self.snapshots.fingerprint} {self._kind} {after.id if after else ''}", ids)

    @functools.cached_property
    def borrowed_model(self) -> Borrowed:
        return Borrowed(self.model)

    @functools.cached_property
    def _kind(self) -> Kind:
        """It covers what changes results but not the fingerprint: dtype, quantisation, cache and patches."""
        return kind_of(self.model)


@contextlib.contextmanager
def finding_parent_ids(prompts: Iterable[Prompt]) -> Iterator[None]:
    """Meanwhile, work out the ids of the snapshots that these follow. Each is a digest of a whole state."""
    parents = dict.fromkeys(each.after for each in prompts if each.after and "id" not in vars(each.after))
    threads = ThreadPoolExecutor(4, "rwkv-jax id")
    try:
        for parent in parents:
            threads.submit(getattr, parent, "id")  # If it fails, so does the caller's own use of it.
        yield
        threads.shutdown()  # Only after an error are those that are left given up.
    finally:
        threads.shutdown(cancel_futures=True)


def check_untraced(name: str, arguments: Any) -> None:
    """The engine keeps arrays between calls and acts on their values, so it cannot be traced."""
    trace = get_opaque_trace_state()
    with jax.core.eval_context():
        if trace == get_opaque_trace_state():  # The usual case, told without running anything on the device.
            return
    if any(isinstance(x, jax.core.Tracer) for x in (jnp.add(0, 0), *jax.tree.leaves(arguments))):
        raise UsageError(
            f"`{name}` runs a loop on the host, so JAX cannot trace it. Call it outside `jit`, "
            "`grad` and `vmap`; inside them, use the pure functions `rj.forward`, `rj.hidden_states`, "
            "`rj.token_logprobs` and `rj.trace`."
        )


def each_named(noun: str, function: Callable[[Any], T], items: Iterable[Any]) -> Iterator[T]:
    """Like `map`, with errors that say which item they are about."""
    for index, item in enumerate(items):
        with naming(noun, index):
            result = function(item)
        yield result


def paired(texts: Iterable[T], values: Iterable[Any], name: str) -> Iterator[tuple[T, Any]]:
    """Each text with its own value of the option `name`. Neither need know its length."""
    for text, value in itertools.zip_longest(texts, values, fillvalue=_MISSING):
        if text is _MISSING or value is _MISSING:
            amount = "more" if text is _MISSING else "fewer"
            raise UsageError(f"`{name}` has {amount} entries than there are texts; give one, or one a text.")
        yield text, value
