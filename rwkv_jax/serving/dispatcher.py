"""The thread that owns the engine. It shares slots and time between jobs, and posts their events."""

import collections
import dataclasses
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from rwkv_jax import devices
from rwkv_jax.engine.engine import Engine, Replicas
from rwkv_jax.engine.prefix_cache import PrefixCache
from rwkv_jax.serving.jobs import Done, Group, Job
from rwkv_jax.serving.refusals import Busy, Refusal, Stopping, TooLarge, as_refusal

Mail = list[tuple[Job, Any]]

_USUAL_SLOTS, _USUAL_BYTES = 64, 2**32
# Below this, a smaller batch saves an accelerator too little to be worth compiling.
_SMALLEST_ON_ACCELERATOR = 64
# On a CPU each row slows the whole batch. So a request of more texts than the first has a batch apart from
# the others, and it is never larger than the second.
_NARROW_ON_CPU, _WIDEST_ON_CPU = 3, 16
_WIDE_CHUNK = 128  # That batch draws in the turn in which it reads, and a newcomer waits for both.
_LONG_CHUNKS = 2
PATIENCE_SECONDS = 10  # How long a client that does not read may keep a slot for which another waits.


def usual_slots(replicas: Replicas) -> int:
    return min(_USUAL_SLOTS, max(_USUAL_BYTES // replicas.state_bytes, 1))


def hand_out(mail: Mail) -> None:
    for job, event in mail:
        job.listen(event)


class Dispatcher:
    """Every job that is accepted ends with one `Done`. A step's events go to `post` together."""

    def __init__(
        self, replicas: Replicas, *, slots: int, chunk: int | None, max_queue: int, cache: PrefixCache | None
    ) -> None:
        self.replicas, self.slots, self.max_queue, self.cache = replicas, slots, max_queue, cache
        self.post: Callable[[Mail], Any] = hand_out
        self.places = replicas.places(spread=False)
        self.tuning = replicas.tuning.up_to(chunk or (256 if devices.on_cpu() else 2048))
        self.batch_sizes = [slots]
        while self.batch_sizes[0] > (1 if devices.on_cpu() else _SMALLEST_ON_ACCELERATOR):
            self.batch_sizes.insert(0, max(self.batch_sizes[0] // 4, 1))
        self.totals = dict.fromkeys(
            ("accepted", "finished", "cancelled", "failed", "prompt_tokens", "generated_tokens", "steps"), 0
        )
        self.slots_used = 0
        self._spare = -(-slots // 4) if slots > 1 else 0  # Only a request's first text may take these slots.
        self._widest = slots if self.tuning.is_parallel else _WIDEST_ON_CPU
        self._start_afresh()
        self._heavy_after, self._is_woken, self._is_stuck = 0.0, False, False
        self._waiting: collections.deque[Job] = collections.deque()
        self._running: dict[Job, None] = {}
        self._mail: Mail = []
        self._changed, self._closed = threading.Condition(), False
        self._thread = threading.Thread(target=self._run, name="rwkv-jax engine", daemon=True)

    @property
    def waiting(self) -> int:
        with self._changed:
            return len(self._waiting)

    @property
    def alive(self) -> bool:
        return self._thread.is_alive() and not self._closed

    def new_engine(self, **changes: Any) -> Engine:
        options: Any = {"places": self.places, "tuning": self.tuning, "batch_sizes": self.batch_sizes}
        return Engine(self.replicas, **options | changes, is_interactive=True)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        """End every job with an error, and wait for the thread to end."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        if self._thread.is_alive():
            self._thread.join()

    def wake(self) -> None:
        """Say that a job that rested may have something to do."""
        with self._changed:
            self._is_woken = True
            self._changed.notify()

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
        group = Group(
            is_long=sum(job.prompt_tokens for job in jobs) > _LONG_CHUNKS * self.tuning.sizes[-1],
            is_wide=len(jobs) > _NARROW_ON_CPU and not self.tuning.is_parallel,
        )
        with self._changed:
            self.check_room(len(jobs))
            self._waiting.extend(jobs)
            for job in jobs:
                job.group, job.wake = group, self.wake
                self._count(job, "accepted")
            self.wake()

    def _start_afresh(self) -> None:
        """There is an engine for wide requests, and one for the rest."""
        wide = self.tuning
        if _WIDE_CHUNK in wide.sizes[:-1]:  # It draws after every second chunk, to let its batch fill.
            wide = dataclasses.replace(wide.up_to(_WIDE_CHUNK), burst=2)
        self._engines = {False: self.new_engine(), True: self.new_engine(tuning=wide)}
        self._is_busy = dict.fromkeys(self._engines, False)

    def _run(self) -> None:
        try:
            while (admitted := self._admit()) is not None:
                try:
                    self._turn(admitted)
                except Exception as error:
                    # States may have been donated to the step that failed, so all who ran are lost.
                    self._end_all(list(self._running), as_refusal(error))
                    self._start_afresh()
                self._send()
        finally:
            with self._changed:
                self._closed = True
            self._end_all([*self._running, *self._waiting], Stopping())
            self._waiting.clear()
            self._send()

    def _turn(self, admitted: list[Job]) -> None:
        for job in admitted:
            cache = None if job.rehearsal else self.cache
            self._guarded(job, job.begin, self._engines[job.group.is_wide], cache)
        before = self._progress()
        self._step()
        after = self._progress()
        for job in list(self._running)[:1]:
            self._count(job, "steps", after[0] - before[0])
        running = list(self._running)
        for job in running:
            generated = job.generated
            self._guarded(job, job.advance, self._engines[job.group.is_wide])
            self._count(job, "generated_tokens", job.generated - generated)
        self._is_stuck = after == before and all(job.is_resting for job in running)

    def _step(self) -> None:
        """After a step of long prompts or wide requests, other jobs get at least as long to themselves."""
        reads, has_wide, has_light = [], False, False
        for job in self._running:
            unread = job.unread() if job.group.is_long else []
            reads += unread
            has_wide |= job.group.is_wide
            has_light |= not (unread or job.group.is_wide or job.is_resting)
        began = time.monotonic()
        is_heavy = bool(reads or has_wide) and (not has_light or began >= self._heavy_after)
        for read in reads:
            read.paused = not is_heavy
        for is_wide, engine in self._engines.items():
            if not is_wide or (is_heavy if has_wide else self._is_busy[True]):
                self._is_busy[is_wide] = engine.step()
                if is_heavy and reads and (has_light or not self.tuning.is_parallel):
                    # So that its time is known, and a newcomer waits for no second step.
                    engine.checkpoint([])
        if is_heavy:
            # A CPU's steps are long, and a newcomer has already waited for one.
            now, share = time.monotonic(), 1 if self.tuning.is_parallel else 3
            self._heavy_after = now + share * (now - began)

    def _progress(self) -> tuple[int, int]:
        engines = self._engines.values()
        return sum(each.bursts for each in engines), sum(e.tokens_read + e.tokens_drawn for e in engines)

    def _admit(self) -> list[Job] | None:
        """Wait for work, and give out free slots in order of arrival. None means that it is closed."""
        with self._changed:
            if self._is_stuck:
                self._changed.wait_for(lambda: self._closed or self._is_woken, 0.1)
            self._changed.wait_for(
                lambda: self._closed or self._waiting or self._running or any(self._is_busy.values())
            )
            self._is_woken = False
            for job in [job for job in self._running if job.cancelled]:
                self._end(job, "cancelled")
            now, queue, self._waiting, admitted = time.monotonic(), self._waiting, collections.deque(), []
            is_blocked = False  # Nobody overtakes a request that has no slot yet.
            for job in queue:
                if job.cancelled:
                    self._end(job, "cancelled")
                elif not is_blocked and self._fits(job):
                    self.slots_used += job.slots
                    job.group.slots += job.slots
                    self._count(job, "prompt_tokens", job.prompt_tokens)
                    self._running[job] = None
                    admitted.append(job)
                elif job.deadline is not None and now > job.deadline:
                    self._end(job, "failed", Busy("The timeout passed before there were free state slots."))
                else:
                    self._waiting.append(job)
                    is_blocked |= not job.group.slots and job.paused_at is None
            if is_blocked:
                self._drop_one_who_does_not_read(now)
            return None if self._closed else admitted

    def _fits(self, job: Job) -> bool:
        held, free = job.group.slots, self.slots - self.slots_used - job.slots
        return job.paused_at is None and (free >= self._spare and held < self._widest if held else free >= 0)

    def _drop_one_who_does_not_read(self, now: float) -> None:
        for job in self._running:
            if (paused_at := job.paused_at) is not None and now - paused_at > PATIENCE_SECONDS:
                why = f"This stream was not read for {PATIENCE_SECONDS} s, and others needed its slot."
                return self._end(job, "failed", Busy(why))

    def _guarded(self, job: Job, method: Callable[..., None], *arguments: Any) -> None:
        """Call one of a job's methods, whose failure is that job's alone."""
        try:
            method(*arguments)
        except Exception as error:
            return self._end(job, "failed", as_refusal(error))
        self._mail += [(job, event) for event in job.events]
        job.events.clear()
        if job.result is not None:
            self._end(job, "finished")

    def _end(self, job: Job, how: str, error: Refusal | None = None) -> None:
        if job in self._running:
            del self._running[job]
            self.slots_used -= job.slots
            job.group.slots -= job.slots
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
