"""The documents that a worker is in the middle of, as arrays that can be saved."""

import itertools

import jax
import numpy as np

from rwkv_jax.data.ranges import Position
from rwkv_jax.engine.request import Alternatives
from rwkv_jax.jobs.journal import Arrays
from rwkv_jax.model.model import Model
from rwkv_jax.model.state import state_from_leaves
from rwkv_jax.tasks.score.documents import Tally

Tallies = dict[Position, Tally]


def tally_arrays(by_row: Tallies) -> Arrays:
    tallies = list(by_row.values())
    tensors = {
        "rows": np.array(list(by_row), np.int64).reshape(-1, 2),
        "read": np.array([tally.read for tally in tallies], np.int64),
        "logprob": np.array([tally.logprob for tally in tallies], np.float64),
        "greedy": np.array([tally.greedy for tally in tallies], bool),
        "counts": np.array([sum(map(len, tally.token_logprobs)) for tally in tallies], np.int64),
        "token_logprobs": np.concatenate(
            [np.zeros(0, np.float32), *(p for t in tallies for p in t.token_logprobs)]
        ),
    }
    for index, tally in enumerate(tallies):
        for number, leaf in enumerate(jax.device_get(jax.tree.leaves(tally.state))):
            tensors[f"state.{index}.{number}"] = leaf
        for name, *parts in zip(Alternatives._fields, *tally.alternatives, strict=True):
            if parts:
                tensors[f"top.{index}.{name}"] = np.concatenate(parts)
    return tensors


def load_tallies(tensors: Arrays, model: Model) -> Tallies:
    pieces = np.split(tensors["token_logprobs"], np.cumsum(tensors["counts"]))
    tallies = {}
    for index, (file, row) in enumerate(tensors["rows"].tolist()):
        names = itertools.takewhile(tensors.__contains__, (f"state.{index}.{n}" for n in itertools.count()))
        leaves = [tensors[name] for name in names]
        top = [tensors[key] for name in Alternatives._fields if (key := f"top.{index}.{name}") in tensors]
        tallies[file, row] = Tally(
            **{name: tensors[name][index].item() for name in ("read", "logprob", "greedy")},
            token_logprobs=[pieces[index]],
            alternatives=[Alternatives(*top)] if top else [],
            state=state_from_leaves(model, leaves) if leaves else None,
        )
    return tallies
