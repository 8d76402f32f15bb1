"""Kill a job at random moments with SIGKILL, run it again, and check that nothing is lost.

    python benchmarks/kills.py scoring|training|snapshots [--kills 50] [--seed 0]

What is saved must never go back, and each job that finishes must equal one that was never killed.
Jobs save far more often than usual here, so that many kills land in a save.
"""

import argparse
import contextlib
import csv
import functools
import itertools
import json
import random
import signal
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import matplotlib.figure  # noqa: F401  # Here, like orbax, so that no child spends its time on importing it.
import numpy as np
import pyarrow.parquet as pq
from children import FORK, in_child, numbered_snapshot, report, write_corpus, write_model
from safetensors.numpy import load_file

import rwkv_jax as rj
from rwkv_jax.jobs.scoring import worker
from rwkv_jax.snapshots import batches, orbax_writer  # noqa: F401
from rwkv_jax.training.folder import RunFolder


class Scoring:
    suffixes, rows = (".parquet", ".jsonl", ".csv", ""), 150

    def __init__(self, folder: Path) -> None:
        self.model, self.corpus = (
            write_model(folder / "m.pth"),
            write_corpus(folder / "in.jsonl", self.rows, 30),
        )

    def run(self, out: Path) -> None:
        worker.SAVE_EVERY_SECONDS = 0.02
        rj.load(self.model).score_files(self.corpus, out, batch_size=4, step_tokens=64)

    def saved(self, out: Path) -> int | None:
        """None while there is no journal: before the job begins, and as it ends."""
        with contextlib.suppress(FileNotFoundError):
            if plans := list(out.parent.glob("*/**/plan.json")):
                ends = (file.name.split("-")[2].split(".") for file in plans[0].parent.glob("rows-*"))
                return max((int(row) if file == "0" else self.rows for file, row in ends), default=0)
        return None

    def check(self, out: Path, unbroken: Path) -> None:
        if out.suffix in (".jsonl", ".csv"):
            with out.open() as file:
                rows = list(csv.DictReader(file) if out.suffix == ".csv" else map(json.loads, file))
        else:
            rows = pq.read_table(out).to_pylist()
        wanted = pq.read_table(unbroken).to_pydict()
        for name in ("id", "n_tokens"):
            assert [int(row[name]) for row in rows] == wanted[name]
        np.testing.assert_allclose([float(row["logprob"]) for row in rows], wanted["logprob"], rtol=1e-5)


class Training:
    suffixes = ("",)

    def __init__(self, folder: Path) -> None:
        self.corpus = write_corpus(folder / "in.jsonl", 100, 40)

    def run(self, out: Path) -> None:
        model = {"layers": 1, "width": 16, "head_size": 8, "vocab_size": 256}
        data = {"train": self.corpus, "context": 16, "carry_state": True}
        train = {"steps": 16, "batch_size": 4, "save_seconds": 0}
        rj.train({"output": out, "model": model, "data": data, "train": train})

    def saved(self, out: Path) -> int | None:
        return (RunFolder(out).progress() or {"steps": 0})["steps"]

    def check(self, out: Path, unbroken: Path) -> None:
        def result(folder: Path) -> Any:
            with (folder / "metrics.csv").open() as file:
                losses = [(row["step"], row["loss"]) for row in csv.DictReader(file)]
            return losses, load_file(folder / "model.safetensors")

        np.testing.assert_equal(result(out), result(unbroken))


def killed(work: Callable[[], None], is_ready: Callable[[], bool], delay: float) -> bool:
    """Whether it was still at work, that long after it was ready."""
    (child := FORK.Process(target=work)).start()
    while child.is_alive() and not is_ready():
        time.sleep(0.01)
    child.join(delay)
    child.kill()
    child.join()
    assert child.exitcode in (0, -signal.SIGKILL), f"it failed with status {child.exitcode}"
    return child.exitcode != 0


def kill_jobs(trial: Scoring | Training, folder: Path, kills: int, draw: random.Random) -> dict[str, int]:
    def has_passed(out: Path, mark: int) -> bool:
        return (trial.saved(out) or 0) > mark

    in_child(trial.run, unbroken := folder / f"unbroken{trial.suffixes[0]}")
    done = jobs = advanced = 0
    while done < kills:
        (place := folder / str(jobs)).mkdir()
        out, saved = place / f"out{draw.choice(trial.suffixes)}", 0
        while done < kills:
            # Most of a short run is its start, so three kills in four wait until it has saved more work.
            waits = draw.random() < 0.75
            is_ready = functools.partial(has_passed, out, saved if waits else -1)
            if not killed(functools.partial(trial.run, out), is_ready, draw.uniform(0, 0.6 if waits else 3)):
                break
            done += 1
            if (now := trial.saved(out)) is not None:
                assert now >= saved, f"it had saved {saved}, and now has {now}"
                saved, advanced = now, advanced + (now > saved)
        in_child(trial.run, out)
        in_child(trial.check, out, unbroken)
        jobs += 1
    return {"kills": done, "after_new_work_was_saved": advanced, "jobs_equal_to_unbroken": jobs}


def kill_savers(folder: Path, kills: int, draw: random.Random) -> dict[str, int]:
    """Each round saves over one snapshot, and adds three keys to a store: one alone, and two together."""
    model, rounds = write_model(folder / "m.pth"), FORK.RawValue("q", 0)
    like = in_child(lambda: numbered_snapshot(rj.load(model).read("a"), 0)).result

    def save() -> None:
        batches._LOOSE_ROWS = 8
        store = rj.SnapshotStore(folder / "store")
        for number in itertools.count(rounds.value):
            numbered_snapshot(like, number).save(folder / "one")
            store[str(3 * number)] = numbered_snapshot(like, 3 * number)
            store.update((str(n), numbered_snapshot(like, n)) for n in (3 * number + 1, 3 * number + 2))
            rounds.value = number + 1

    def check(first: int) -> None:
        store, one = rj.SnapshotStore(folder / "store"), rj.Snapshot.load(folder / "one")
        assert one.n_tokens in (rounds.value - 1, rounds.value)
        assert set(map(str, range(3 * rounds.value))) <= set(store)
        for number, found in [(one.n_tokens, one), *((int(k), store[k]) for k in store if int(k) >= first)]:
            wanted = numbered_snapshot(like, number)
            np.testing.assert_equal(*(jax.tree.leaves((s.state, s.logits)) for s in (found, wanted)))

    for kill in range(kills):
        before = rounds.value
        assert killed(save, lambda: rounds.value > before, draw.uniform(0, 0.2))  # noqa: B023
        in_child(check, 0 if kill == kills - 1 else 3 * before - 8)
    return {"kills": kills, "saves_confirmed_and_found": 4 * rounds.value}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=["scoring", "training", "snapshots"])
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, draw = Path(name), random.Random(options.seed)
        # As the commands do. Without it, nearly every kill would land in the compiler.
        jax.config.update("jax_compilation_cache_dir", str(folder / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        if options.job == "snapshots":
            report(options.job, **kill_savers(folder, options.kills, draw))
        else:
            trial = Scoring(folder) if options.job == "scoring" else Training(folder)
            report(options.job, **kill_jobs(trial, folder, options.kills, draw))


if __name__ == "__main__":
    main()
