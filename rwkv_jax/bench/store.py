"""The snapshot store: writing many states, and reading them back."""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from rwkv_jax.bench.timing import machine
from rwkv_jax.model.config import Config
from rwkv_jax.model.init import init_model
from rwkv_jax.model.state import init_state
from rwkv_jax.snapshots.snapshot import Snapshot
from rwkv_jax.snapshots.store import SnapshotStore

TINY = Config(layers=12, width=64, vocab_size=256)
_SINGLES = 200


def bench_store(config_path: Path | None, count: int, folder: Path | None) -> dict[str, Any]:
    """Reads find the files in the system's cache, as they do after writing."""
    config = Config.from_toml(config_path) if config_path else TINY
    outline = jax.eval_shape(lambda: init_state(init_model(config, jax.random.key(0)), 1))
    random = np.random.default_rng(0)
    state = jax.tree.map(lambda leaf: random.standard_normal(leaf.shape, np.float32), outline)
    logits = random.standard_normal(config.vocab_size, np.float32)

    def items(count: int) -> Iterator[tuple[str, Snapshot]]:
        for n in range(count):
            own = jax.tree.map(np.float32(n).__add__, (state, logits))
            about: dict[str, Any] = {"fingerprint": "bench", "model_name": None, "tokenizer": None}
            yield str(n), Snapshot(state=own[0], logits=own[1], n_tokens=n, metadata={"n": n}, **about)

    with tempfile.TemporaryDirectory(dir=folder) as place:
        store, singles = SnapshotStore(Path(place, "batched")), SnapshotStore(Path(place, "singly"))
        write = _seconds(store.update, items(count))
        keys = map(str, random.integers(count, size=_SINGLES))
        reads = [_seconds(lambda key: jax.block_until_ready(store[key].state), key) for key in keys]
        puts = [_seconds(singles.__setitem__, *item) for item in items(min(count, _SINGLES))]
        return machine() | {
            "states": count,
            "bytes_a_state": sum(leaf.nbytes for leaf in jax.tree.leaves((state, logits))),
            "bytes_on_disk": sum(file.stat().st_size for file in store.path.rglob("*") if file.is_file()),
            "write_seconds": round(write, 2),
            "single_write_mean_ms": round(1e3 * statistics.mean(puts), 1),
            "read_median_ms": round(1e3 * statistics.median(reads), 1),
            "read_slowest_ms": round(1e3 * max(reads), 1),
            "one_layer_of_all_seconds": round(_seconds(store.read_layers, -1), 2),
            "listing_seconds": round(_seconds(list, store.listing()), 2),
        }


def _seconds(call: Callable[..., Any], *arguments: Any) -> float:
    began = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - began
