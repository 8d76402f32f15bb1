"""How far a job has come, as a value that can be saved: the rows written and the documents under way."""

import dataclasses
import itertools
import json
from pathlib import Path

import jax
import numpy as np

from rwkv_jax.checkpoints.containers import open_container, write_safetensors
from rwkv_jax.jobs.scoring.summary import Totals
from rwkv_jax.model.model import Model
from rwkv_jax.model.state import state_from_leaves
from rwkv_jax.tasks.score.documents import Tally

# An input file's position in the job, and a row's in the file.
RowKey = tuple[int, int]


@dataclasses.dataclass(frozen=True)
class Progress:
    """The rows up to `last` are written, in `size` bytes. `tallies` are of rows after it."""

    totals: Totals = dataclasses.field(default_factory=Totals)
    last: RowKey = (0, -1)
    size: int = 0
    share: float = 0.0  # Of the input, for the progress bar.
    tallies: dict[RowKey, Tally] = dataclasses.field(default_factory=dict)


def save_progress(progress: Progress, path: Path) -> None:
    tallies = list(progress.tallies.values())
    tensors = {
        "rows": np.array(list(progress.tallies), np.int64).reshape(-1, 2),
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
    scalars = {
        "totals": dataclasses.asdict(progress.totals),
        "last": progress.last,
        "size": progress.size,
        "share": progress.share,
    }
    write_safetensors(path, tensors, {"progress": json.dumps(scalars)})


def load_progress(path: Path, model: Model) -> Progress:
    container = open_container(path)
    tensors = {name: tensor.read() for name, tensor in container.tensors.items()}
    pieces = np.split(tensors["token_logprobs"], np.cumsum(tensors["counts"]))
    tallies = {}
    for index, (file, row) in enumerate(tensors["rows"].tolist()):
        names = itertools.takewhile(tensors.__contains__, (f"state.{index}.{n}" for n in itertools.count()))
        leaves = [tensors[name] for name in names]
        tallies[file, row] = Tally(
            **{name: tensors[name][index].item() for name in ("read", "logprob", "greedy")},
            token_logprobs=[pieces[index]],
            state=state_from_leaves(model, leaves) if leaves else None,
        )
    scalars = json.loads(container.metadata["progress"])
    return Progress(
        Totals(**scalars["totals"]), tuple(scalars["last"]), scalars["size"], scalars["share"], tallies
    )
