"""`rwkv-jax state`."""

import itertools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from rwkv_jax.display.words import printable
from rwkv_jax.errors import SnapshotError, UsageError

if TYPE_CHECKING:
    from rwkv_jax.snapshots.snapshot import Snapshot
    from rwkv_jax.snapshots.store import SnapshotStore

app = typer.Typer(no_args_is_help=True, help="Look at saved snapshots and stores. These need no model.")

Place = Annotated[str, Argument(help="A snapshot, or a store.")]
Key = Annotated[str | None, Option(help="The snapshot to take, where the path is a store.")]


@app.command()
def show(
    path: Place,
    key: Key = None,
    limit: Annotated[int, Option(min=0, help="How many of a store's keys to list; 0 lists all.")] = 20,
) -> None:
    """Check and describe a snapshot, or list a store."""
    if key is None and (store := _store(path)) is not None:
        _show_store(store, limit)
    else:
        _show_snapshot(_snapshot(path, key, "--key"))


@app.command()
def diff(
    a: Place,
    b: Place,
    key_a: Annotated[str | None, Option(help="The snapshot to take, where A is a store.")] = None,
    key_b: Annotated[str | None, Option(help="The snapshot to take, where B is a store.")] = None,
    top: Annotated[int, Option(min=0, help="How many tokens to name, of those that rose and that fell.")] = 5,
    force: Annotated[bool, Option("--force", help="Compare snapshots of different models.")] = False,
) -> None:
    """Compare two snapshots: their distance in each layer, and their predictions of the next token."""
    from rwkv_jax.snapshots.comparison import compare

    print(compare(_snapshot(a, key_a, "--key-a"), _snapshot(b, key_b, "--key-b"), top=top, force=force))


@app.command()
def export(
    path: Place,
    out: Annotated[str, Option("-o", "--out", help="A .pth file, or a snapshot's folder.")],
    key: Key = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a state that is there.")] = False,
) -> None:
    """Take a snapshot out of a store, or write its matrices as a tuned state for other RWKV programs."""
    snapshot, place = _snapshot(path, key, "--key"), Path(out).expanduser()
    if not overwrite and (
        any(place.iterdir()) if place.is_dir() else place.exists() and place.stat().st_size
    ):
        raise UsageError(f"{out} exists. Pass --overwrite to replace it, or name another place.")
    (snapshot.save_tuned if out.lower().endswith(".pth") else snapshot.save)(out)


def _store(path: str) -> "SnapshotStore | None":
    from rwkv_jax.snapshots.store import SnapshotStore, is_store

    return SnapshotStore(path) if is_store(path) else None


def _snapshot(path: str, key: str | None, option: str) -> "Snapshot":
    from rwkv_jax.snapshots.snapshot import Snapshot

    if (store := _store(path)) is None:
        if key is not None:
            raise SnapshotError(f"{path} is not a store, so it has no keys. Leave out {option}.")
        return Snapshot.load(path)
    if key is None:
        raise UsageError(f"{path} is a store. Name one of its snapshots with {option}.")
    return store[key]


def _show_snapshot(snapshot: "Snapshot") -> None:
    import jax

    state, logits = snapshot.state, snapshot.logits
    kept = [index for index, layer in enumerate(state.layers) if layer is not None]
    shapes = [layer.wkv.shape[1:3] for layer in state.layers if hasattr(layer, "wkv")]
    parts = [f"{heads} heads of {size}, " for heads, size in shapes[:1]]
    parts += [f"{c.length[0]:,} of {c.capacity:,} tokens cached, " for c in list(state.caches.values())[:1]]
    some = "" if len(kept) == len(state.layers) else f" (kept: {', '.join(map(str, kept))})"
    size_in_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(state))
    _print_facts(
        {
            "id": snapshot.id,
            "parent": snapshot.parent,
            "tokens": snapshot.n_tokens,
            "model": snapshot.model_name,
            "fingerprint": snapshot.fingerprint,
            "tokenizer": None if snapshot.tokenizer is None else snapshot.tokenizer.name,
            "state": f"{len(state.layers)} layers{some}, {''.join(parts)}{size_in_bytes:,} bytes",
            "logits": None if logits is None else len(logits),
            "metadata": json.dumps(snapshot.metadata, ensure_ascii=False),
        }
    )


def _show_store(store: "SnapshotStore", limit: int) -> None:
    count = len(store)
    _print_facts({"snapshots": count, "layers": ", ".join(map(str, store.layers or ["all"]))})
    print("\nkey\ttokens\tmodel\tmetadata")
    for item in itertools.islice(store.listing(), limit or None):
        model = " ".join(filter(None, (item.model_name, item.fingerprint[:8])))
        cells = item.key, item.n_tokens, model, json.dumps(item.metadata, ensure_ascii=False)
        print("\t".join(map(_printable, cells)))
    if 0 < limit < count:
        print(f"and {count - limit:,} more; --limit 0 lists all")


def _print_facts(facts: Mapping[str, Any]) -> None:
    for name, value in facts.items():
        print(f"{name:12} {'none' if value is None else _printable(value)}")


def _printable(value: object) -> str:
    """Keys, names and metadata come from files, and could otherwise send commands to the terminal."""
    return printable(str(value))
