"""Snapshots of random numbers, which need no model, and the meaning of "the same"."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np

import rwkv_jax as rj
from rwkv_jax.model.rwkv7 import BlockState
from rwkv_jax.snapshots.snapshot import SamplerState
from rwkv_jax.text import open_tokenizer

ROOT = Path(__file__).parents[2]
FROZEN = ROOT / "tests" / "frozen"


def sample(seed=0, *, layers=3, heads=2, size=4, **changes):
    """Frozen files hold these numbers, so they come from the generator that NumPy never changes."""
    random = np.random.RandomState(seed)

    def noise(*shape):
        return random.standard_normal(shape).astype(np.float32)

    blocks = [
        BlockState(noise(1, heads * size), noise(1, heads, size, size), noise(1, heads * size))
        for _ in range(layers)
    ]
    snapshot = rj.Snapshot(
        state=rj.State(tuple(blocks)),
        logits=noise(256),
        n_tokens=seed,
        fingerprint="0123456789abcdef",
        model_name="random",
        tokenizer=open_tokenizer("bytes"),
        parent="fedcba",
        metadata={"seed": seed, "note": ["é", None, True, {"x": 0.1}]},
        _tail=b"caf\xc3",
        _sampler=SamplerState((2**32 - 1, seed), 20, np.array([3, 9], np.int32), noise(2)),
    )
    return dataclasses.replace(snapshot, **changes)


def essence(snapshot):
    """Everything about a snapshot, in a form that is equal only bit for bit."""
    tree = snapshot.state, snapshot.logits, snapshot._sampler
    arrays = map(np.asarray, jax.tree.leaves(tree))
    return {
        **{field.name: getattr(snapshot, field.name) for field in dataclasses.fields(snapshot)},
        "state": [(array.dtype, array.shape, array.tobytes()) for array in arrays],
        "logits": None,
        "_sampler": jax.tree.structure(tree),
        "tokenizer": snapshot.tokenizer and snapshot.tokenizer.serialize(),
    }


def assert_same(got, wanted):
    assert essence(got) == essence(wanted)


def only_layers(snapshot, kept):
    layers = tuple(layer if i in kept else None for i, layer in enumerate(snapshot.state.layers))
    return dataclasses.replace(snapshot, state=rj.State(layers))


def files_in(folder):
    return {path: path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}


def start(code, *arguments, **environment):
    """Run `code` in a new process that has `sample`, with `arguments` as `args`."""
    prelude = "import os, sys, rwkv_jax as rj\nfrom tests.snapshots.samples import *\nargs = sys.argv[1:]\n"
    return subprocess.Popen(
        [sys.executable, "-c", prelude + code, *map(str, arguments)],
        env=os.environ | {"JAX_PLATFORMS": "cpu"} | environment,
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    try:
        out, err = process.communicate(timeout=120)
    finally:
        process.kill()
    assert (process.returncode, err) == (0, ""), err
    return out
