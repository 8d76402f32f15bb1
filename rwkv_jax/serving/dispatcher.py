"""The thread that owns the engine. It gives jobs their slots in order of arrival, and posts their events."""

import collections
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from rwkv_jax import devices
from rwkv_jax.engine.engine import Engine, Replicas
from rwkv_jax.engine.prefix_cache import PrefixCache
from rwkv_jax.serving.jobs import Done, Job
from rwkv_jax.serving.refusals import Busy, Refusal, Stopping, TooLarge, as_refusal

Mail = list[tuple[Job, Any]]

_USUAL_SLOTS, _USUAL_BYTES = 64, 2**32
# Below this, a smaller batch saves an accelerator too little to be worth compiling.
_SMALLEST_ON_ACCELERATOR = 64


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
        self._engine, self._is_busy = self.new_engine(), False
        self._waiting: collections.deque[Job] = collections.deque()
        self._running: dict[Job, None] = {}
        self._mail: Mail = []
        self._changed, self._closed = threading.Condition(), False
        self._thread = threading.Thread(target=self._run, name="rwkv-jax engine", daemon=True)

    @property
    def waiting(self) -> int:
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
            while (admitted := self._admit()) is not None:
                try:
                    self._turn(admitted)
                except Exception as error:
                    # States may have been donated to the step that failed, so all who ran are lost.
                    self._end_all(list(self._running), as_refusal(error))
                    self._engine, self._is_busy = self.new_engine(), False
                self._send()
        finally:
            with self._changed:
                self._closed = True
            self._end_all([*self._running, *self._waiting], Stopping())
            self._waiting.clear()
            self._send()

    def _turn(self, admitted: list[Job]) -> None:
        engine, bursts = self._engine, self._engine.bursts
        for job in admitted:
            self._guarded(job, job.begin, engine, None if job.rehearsal else self.cache)
        self._is_busy = engine.step()
        for job in list(self._running)[:1]:
            self._count(job, "steps", engine.bursts - bursts)
        for job in list(self._running):
            generated = job.generated
            self._guarded(job, job.advance, engine)
            self._count(job, "generated_tokens", job.generated - generated)

    def _admit(self) -> list[Job] | None:
        """Wait for work, and give out free slots in order of arrival. None means that it is closed."""
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._waiting or self._running or self._is_busy)
            for job in [job for job in self._running if job.cancelled]:
                self._end(job, "cancelled")
            now, queue, self._waiting, admitted = time.monotonic(), self._waiting, collections.deque(), []
            for job in queue:
                if job.cancelled:
                    self._end(job, "cancelled")
                elif not self._waiting and self.slots_used + job.slots <= self.slots:
                    self.slots_used += job.slots
                    self._count(job, "prompt_tokens", job.prompt_tokens)
                    self._running[job] = None
                    admitted.append(job)
                elif job.deadline is not None and now > job.deadline:
                    self._end(job, "failed", Busy("The timeout passed before there were free state slots."))
                else:
                    self._waiting.append(job)
            return None if self._closed else admitted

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
