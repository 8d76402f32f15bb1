"""The steps of a run, with validation and checkpoints between them."""

import dataclasses
import math
import time

import jax
import numpy as np
import optax

from rwkv_jax.display.progress import TokenBar
from rwkv_jax.errors import TrainingError
from rwkv_jax.training.batches import Batch, Batches
from rwkv_jax.training.folder import RunFolder
from rwkv_jax.training.leader import leaders_choice, together
from rwkv_jax.training.metrics import Metrics
from rwkv_jax.training.placing import Learning, fetch
from rwkv_jax.training.settings import TrainTable
from rwkv_jax.training.step import Stepper


@dataclasses.dataclass
class Progress:
    steps: int = 0
    tokens: int = 0
    loss: float | None = None
    valid_loss: float | None = None
    metrics_size: int = 0
    finished: bool = False


@dataclasses.dataclass
class Loop:
    stepper: Stepper
    batches: Batches
    valid: Batches | None
    steps: int
    rate: optax.Schedule
    table: TrainTable
    folder: RunFolder
    metrics: Metrics | None  # Only the leader writes.
    vocab_size: int

    def run(self, learning: Learning, progress: Progress) -> Learning:
        """Go on from `progress`, which is kept up to date."""
        rates = np.asarray(jax.vmap(self.rate)(np.arange(self.steps)))
        batch, before = self.batches[progress.steps], progress.tokens
        saved = began = time.monotonic()
        with TokenBar("Training", done=progress.steps / self.steps) as bar:
            for step in range(progress.steps + 1, self.steps + 1):
                # Only a finite loss shows that weights are good, so their save waits for this step's.
                is_due = progress.tokens > before and time.monotonic() - saved >= self.table.save_seconds
                held = fetch(learning, self.vocab_size) if leaders_choice(is_due) else None
                learning, *figures = self.stepper.step(learning, batch)
                tokens, batch = int(batch.counted.sum()), self.batches[step]  # While the device works.
                loss, norm = map(float, jax.device_get(figures))
                speed = round(tokens / (time.monotonic() - began))
                self._check(step, loss=loss, gradient=norm)
                if held is not None:
                    self.save(held, progress)
                    saved, held = time.monotonic(), None
                valid_loss = None
                if self.valid and (step == self.steps or not step % self.table.validate_every):
                    progress.valid_loss = valid_loss = self._validate(self.valid, learning)
                    self._check(step, validation=valid_loss)
                progress.steps, progress.tokens, progress.loss = step, progress.tokens + tokens, loss
                if self.metrics:
                    self.metrics.add(
                        step=step,
                        tokens=progress.tokens,
                        loss=loss,
                        valid_loss=valid_loss,
                        learning_rate=float(rates[step - 1]),
                        gradient_norm=norm,
                        tokens_per_second=speed,
                    )
                bar.show(step / self.steps, progress.tokens - before, f"loss {loss:.3f}")
                began = time.monotonic()
        # On a mesh, each shape of weight would otherwise compile a sum across devices.
        norm_of = optax.tree.norm if self.stepper.mesh is None else jax.jit(optax.tree.norm)
        self._check(self.steps, weights=float(norm_of(learning.weights)))
        return learning

    def save(self, learning: Learning, progress: Progress) -> None:
        """`learning` has been fetched."""
        with together():
            if self.metrics:
                progress.metrics_size = self.metrics.synced_size()
                self.folder.save(learning, dataclasses.asdict(progress))

    def _validate(self, valid: Batches, learning: Learning) -> float:
        rows = self.table.batch_size // self.table.accumulate
        parts = [slice(low, low + rows) for low in range(0, self.table.batch_size, rows)]
        # Only for their shape: the first batch empties them.
        states = [learning.carried and learning.carried[part] for part in parts]
        total, count = 0.0, 0
        for batch in valid.once():
            for n, part in enumerate(parts):
                some = Batch(*(column[part] for column in batch))
                loss, states[n] = self.stepper.evaluate(learning.weights, some, states[n])
                total, count = total + float(loss), count + int(some.counted.sum())
        return total / count

    def _check(self, step: int, **figures: float) -> None:
        for name, value in figures.items():
            if not math.isfinite(value):
                saved = self.folder.progress()
                kept = (
                    f"The checkpoint of step {saved['steps']} is kept" if saved else "Nothing had been saved"
                )
                raise TrainingError(
                    f"Stopped at step {step}: the figure for the {name} is {value}. {kept}. "
                    "Lower optimizer.learning_rate, and run the same command again."
                )
