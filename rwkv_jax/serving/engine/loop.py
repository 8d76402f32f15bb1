"""The device loop. Each turn reads about one chunk of prompts, then adds a token to every running text."""

import collections
import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from rwkv_jax import devices
from rwkv_jax.engine.prefix_cache import PrefixCache
from rwkv_jax.engine.reading import Reader
from rwkv_jax.serving.engine.chunks import Chunks
from rwkv_jax.serving.engine.jobs import Decoding, Done, Job
from rwkv_jax.serving.engine.lanes import Orders, Rows
from rwkv_jax.serving.engine.pool import Pool
from rwkv_jax.serving.refusals import Busy, Refusal, Stopping, TooLarge, as_refusal
from rwkv_jax.tasks.generate.sampling import make_rules
from rwkv_jax.tasks.generate.seeds import sampler_state
from rwkv_jax.tasks.generate.settings import Settings

Mail = list[tuple[Job, Any]]

_USUAL_SLOTS, _USUAL_BYTES = 64, 2**32
PLAIN = Settings(1, lambda step: 0, 0, 1, 1, 0, 0, 1, {}, (), frozenset(), ())


def usual_slots(reader: Reader) -> int:
    return min(_USUAL_SLOTS, max(_USUAL_BYTES // reader.state_bytes, 1))


def hand_out(mail: Mail) -> None:
    for job, event in mail:
        job.listen(event)


class Engine:
    """Every job that is accepted ends with one `Done`. A turn's events go to `post` together."""

    def __init__(
        self, reader: Reader, *, slots: int, chunk: int | None, max_queue: int, cache: PrefixCache | None
    ) -> None:
        self.reader, self.slots, self.max_queue, self.cache = reader, slots, max_queue, cache
        self.post: Callable[[Mail], Any] = hand_out
        self.chunks = Chunks(reader, chunk or (256 if devices.on_cpu() else 2048), cache)
        self.totals = dict.fromkeys(
            ("accepted", "finished", "cancelled", "failed", "prompt_tokens", "generated_tokens", "steps"), 0
        )
        self.slots_used = 0
        vocab_size = reader.model.config.vocab_size
        rules, counts = make_rules([PLAIN], [sampler_state((0,), 0, None)], vocab_size)
        self._blank = Rows(reader._empty, counts, rules, counts)
        self.pool = Pool(reader.model, reader.mode, slots, self._blank)
        self._waiting: collections.deque[Job] = collections.deque()
        self._preparing: collections.deque[Job] = collections.deque()
        self._running: set[Job] = set()
        self._mail: Mail = []
        self._changed, self._closed = threading.Condition(), False
        self._thread = threading.Thread(target=self._run, name="rwkv-jax engine", daemon=True)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def alive(self) -> bool:
        return self._thread.is_alive() and not self._closed

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        """End every job with an error, and wait for the loop to end."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        if self._thread.is_alive():
            self._thread.join()

    def check_room(self, count: int = 1) -> None:
        if self._closed:
            raise Stopping
        if count > self.max_queue + self.slots:
            raise TooLarge(
                f"This asks for {count} texts at once, and the limit is {self.max_queue + self.slots}."
            )
        if self.waiting + count > self.max_queue + self.slots - self.slots_used:
            raise Busy(f"The queue is full, at {self.max_queue} texts. Try again soon.")

    def submit(self, jobs: Sequence[Job]) -> None:
        """Accept all of them, or none."""
        if (most := max((job.slots for job in jobs), default=0)) > self.slots:
            raise TooLarge(f"This needs {most} states at once, and `max_concurrency` is {self.slots}.")
        with self._changed:
            self.check_room(len(jobs))
            self._waiting.extend(jobs)
            for job in jobs:
                self._count(job, "accepted")
            self._changed.notify()

    def _run(self) -> None:
        try:
            while self._admit():
                try:
                    self._turn()
                except Exception as error:
                    # The batch may have been donated to the step that failed, so all who were in it are lost.
                    self._end_all(list(self._running), as_refusal(error))
                    self.pool.reset()
                self._send()
        finally:
            with self._changed:
                self._closed = True
            self._end_all([*self._running, *self._waiting], Stopping())
            self._waiting.clear()
            self._send()

    def _turn(self) -> None:
        for job in [job for job in self._running if job.cancelled]:
            self._end(job, "cancelled")
        self._prepare()
        self.pool.shrink(self.slots_used + self.waiting)
        if self.pool.seats:
            self._decode()

    def _admit(self) -> bool:
        """Wait for work, and give out free slots in order of arrival. False means that it is closed."""
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._waiting or self._running)
            now, queue, self._waiting = time.monotonic(), self._waiting, collections.deque()
            for job in queue:
                if job.cancelled:
                    self._end(job, "cancelled")
                elif not self._waiting and self.slots_used + job.slots <= self.slots:
                    self.slots_used += job.slots
                    self._count(job, "prompt_tokens", job.prompt_tokens)
                    self._running.add(job)
                    self._preparing.append(job)
                elif job.deadline is not None and now > job.deadline:
                    self._end(job, "failed", Busy("The timeout passed before there were free state slots."))
                else:
                    self._waiting.append(job)
            return not self._closed

    def _prepare(self) -> None:
        """Jobs take turns within one chunk, so a long prompt stalls neither short ones nor decoding."""
        for job in self._preparing:
            for passage in job.passages:
                self.chunks.begin(passage, cached=not job.rehearsal)
        budget = self.chunks.limit
        while self._seat_ready() and budget > 0:
            job = self._preparing[0]
            self._preparing.rotate(-1)
            if any(not passage.at.finished for passage in job.passages):
                passages = dict.fromkeys(p for other in (job, *self._preparing) for p in other.passages)
                budget -= self.chunks.advance([p for p in passages if not p.at.finished])
            else:
                budget -= self._guarded(job, job.work) or 0

    def _seat_ready(self) -> bool:
        """Seat the jobs whose prompts are read. Returns whether any others are left."""
        for job in list(self._preparing):
            if isinstance(job, Decoding) and all(passage.at.finished for passage in job.passages):
                rows = self._guarded(job, job.start, self._blank)
                if job in self._running:
                    self._preparing.remove(job)
                    self.pool.seat(job, rows)
        return bool(self._preparing)

    def _decode(self) -> None:
        pool = self.pool
        orders = Orders(pool.lanes.size)
        for job, rows in list(pool.seats.items()):
            self._guarded(job, job.plan, pool.lanes, rows, orders)
        if pool.seats:
            outcome = pool.lanes.step(orders)
            self._count(next(iter(pool.seats)), "steps")
            for job, rows in list(pool.seats.items()):
                self._count(job, "generated_tokens", outcome.fed[rows[0]])
                self._guarded(job, job.follow, pool.lanes, rows, outcome)

    def _guarded(self, job: Job, method: Callable[..., Any], *arguments: Any) -> Any:
        """Call one of a job's methods, whose failure is that job's alone."""
        try:
            returned = method(*arguments)
        except Exception as error:
            return self._end(job, "failed", as_refusal(error))
        self._mail += [(job, event) for event in job.events]
        job.events.clear()
        if job.result is not None:
            self._end(job, "finished")
        return returned

    def _end(self, job: Job, how: str, error: Refusal | None = None) -> None:
        if job in self._running:
            self._running.remove(job)
            self.slots_used -= job.slots
            with contextlib.suppress(ValueError):
                self._preparing.remove(job)
            if isinstance(job, Decoding):
                self.pool.unseat(job)
        self._count(job, how)
        # An error's frames would keep a whole batch alive for as long as the client keeps the error.
        self._mail.append((job, Done(job.result, error and error.with_traceback(None))))
        job.release()

    def _count(self, job: Job, name: str, amount: int = 1) -> None:
        if not job.rehearsal:
            self.totals[name] += amount

    def _end_all(self, jobs: list[Job], error: Refusal) -> None:
        for job in jobs:
            self._end(job, "failed", error)

    def _send(self) -> None:
        mail, self._mail = self._mail, []
        if mail:
            self.post(mail)
