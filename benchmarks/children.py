"""What the trials share: work in a child process, and a tiny model. Linux only.

Children are forked, which saves each its imports, so the parent must never touch a device.
"""

import dataclasses
import json
import multiprocessing
import random
import resource
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import rwkv_jax as rj

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.checkpoints.pth_writer import write_pth
from tests.oracle import random_tensors

FORK = multiprocessing.get_context("fork")
_WORDS = "the a of and state key mat under reads once every token long short river café".split()  # noqa: SIM905
for _name in rj.__all__:
    getattr(rj, _name)


class Outcome(NamedTuple):
    result: Any
    cpu_seconds: float
    peak_mb: float


def in_child(work: Callable[..., Any], *arguments: Any) -> Outcome:
    receiving, sending = FORK.Pipe(duplex=False)

    def run() -> None:
        result, usage = work(*arguments), resource.getrusage(resource.RUSAGE_SELF)
        sending.send(Outcome(result, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024))

    (child := FORK.Process(target=run)).start()
    sending.close()
    try:
        return receiving.recv()
    except EOFError:
        child.join()
        raise RuntimeError(f"{work.__name__} ended with status {child.exitcode}") from None
    finally:
        child.join()


def write_model(path: Path) -> Path:
    write_pth(path, random_tensors(layers=2, heads=2, size=16))
    return path


def write_corpus(path: Path, rows: int, words: int) -> Path:
    """Each row has from half to all of that many words."""
    draw = random.Random(0)
    with path.open("w") as file:
        for row in range(rows):
            text = " ".join(draw.choices(_WORDS, k=draw.randint(words // 2, words)))
            file.write(json.dumps({"id": row, "text": text}) + "\n")
    return path


def numbered_snapshot(like: rj.Snapshot, number: int) -> rj.Snapshot:
    """Its arrays are noise that depends on `number` alone."""
    draw = np.random.default_rng(number)
    state, logits = jax.tree.map(lambda x: draw.random(x.shape, np.float32), (like.state, like.logits))
    return dataclasses.replace(like, state=state, logits=logits, n_tokens=number)


def report(name: str, **figures: Any) -> None:
    print(name, json.dumps(figures), flush=True)
