"""Our own parsers, on seeded mutations of whole files: each is read, or refused with an RWKVError.

RWKV_JAX_MUTATIONS sets how many of each file are tried.
"""

import json
import os
import random
import re
import struct

import numpy as np
import pytest

import rwkv_jax as rj
from rwkv_jax.checkpoints.files import open_checkpoint
from rwkv_jax.checkpoints.official import read_config
from rwkv_jax.model.config import Config
from rwkv_jax.text import open_tokenizer
from rwkv_jax.training.corpus import Inputs
from rwkv_jax.training.settings import DataTable
from tests import oracle
from tests.checkpoints import layout_writers, pth_writer
from tests.training.test_batches import write_binidx

COUNT = int(os.environ.get("RWKV_JAX_MUTATIONS", 100))
EDGES = [0, 1, 2, -1, 255, 2**15, 2**16, 2**31 - 1, -(2**31)]
PIECES = [
    b"\\",
    b"\\x",
    b"\\777",
    b"\\N{",
    b"'",
    b'"',
    b"\r",
    b"\n",
    b"\0",
    b"-",
    b"9" * 30,
    b"null",
    b"[[",
    b"1e9",
]


def mutated(content, draw, places):
    content = bytearray(content)
    for _ in range(draw.choice([1, 1, 1, 2, 4])):
        at, size, source = draw.choice(places), draw.choice([1, 1, 4, 20]), draw.choice(places)
        content[at : at + size] = draw.choice(
            [
                draw.randbytes(size),
                bytes(byte ^ 1 << draw.randrange(8) for byte in content[at : at + size]),
                struct.pack("<i", draw.choice(EDGES)).ljust(size, b"\0")[:size],
                content[source : source + size],
                content[at : at + size] * 2,
                draw.choice(PIECES),
                b"",
            ]
        )
    return bytes(content[: draw.choice(places)] if draw.random() < 0.05 else content)


def try_mutations(content, write, read, places=None):
    write(content)
    read()
    refused = 0
    for seed in range(COUNT):
        write(mutated(content, random.Random(seed), places or range(len(content))))
        try:
            read()
        except rj.RWKVError:
            refused += 1
        except BaseException as error:
            pytest.fail(f"Seed {seed} raised {error!r}")
    assert refused > COUNT // 10


def read_model(path):
    container = open_checkpoint(path)
    read_config(container)
    for tensor in container.tensors.values():
        assert tensor.read().shape == tensor.shape


@pytest.fixture(scope="module")
def small():
    return oracle.random_tensors(layers=1, heads=1, size=8, vocab=4)


def test_a_pth_file(small, tmp_path):
    pth_writer.write_pth(path := tmp_path / "m.pth", small)
    content = path.read_bytes()
    headers = [found.start() + n for found in re.finditer(b"PK", content) for n in range(60)]
    try_mutations(content, path.write_bytes, lambda: read_model(path), headers)


@pytest.mark.filterwarnings("ignore:invalid.* escape sequence")
def test_the_pickle_in_a_pth_file(small, tmp_path):
    """The zip's checksum would stop nearly all of these, so it is made anew."""
    path, saved = tmp_path / "m.pth", {}
    storage = np.ones(max(x.size for x in small.values()), np.float32)
    for name, x in small.items():
        saved[name] = pth_writer.view("0", storage, 0, x.shape, tuple(n // x.itemsize for n in x.strides))
    try_mutations(
        pth_writer.dump(saved),
        lambda content: pth_writer.write_archive(path, pth_writer.Raw(content), {"0": storage}),
        lambda: read_model(path),
    )


def rwkv4_tensors():
    shapes = {"emb.weight": (4, 8), "head.weight": (4, 8), "ln_out.weight": (8,), "ln_out.bias": (8,)}
    vectors = [f"ln{n}.{part}" for n in range(3) for part in ("weight", "bias")]
    vectors += [f"att.time_{name}" for name in ("decay", "first", "mix_k", "mix_v", "mix_r")]
    vectors += ["ffn.time_mix_k", "ffn.time_mix_r"]
    matrices = [
        "att.output",
        *(f"{m}.{name}" for m in ("att", "ffn") for name in ("key", "value", "receptance")),
    ]
    shapes |= {f"blocks.0.{name}": (8,) for name in vectors}
    shapes |= {f"blocks.0.{name}.weight": (8, 8) for name in matrices}
    return {name: np.full(shape, 0.5, np.float32) for name, shape in shapes.items()}


def test_an_rwkv_cpp_file(tmp_path):
    path = layout_writers.write_rwkv_cpp(tmp_path / "m.bin", layout_writers.rwkv_cpp_tensors(rwkv4_tensors()))
    content = path.read_bytes()
    names = re.finditer(rb"blocks\.|emb\.|head\.|ln_out\.", content)
    headers = [*range(24), *(found.start() + n for found in names for n in range(-20, 24))]
    try_mutations(content, path.write_bytes, lambda: read_model(path), headers)


@pytest.mark.parametrize("suffix", [".idx", ".bin"])
def test_binidx(tmp_path, suffix):
    write_binidx(stem := tmp_path / "x", [[5, 6, 0], [7], [8, 9, 0], [3, 0]], documents=[0, 1, 3, 4])
    config, path = Config(layers=1, width=64, vocab_size=256), stem.with_suffix(suffix)

    def read():
        corpus = Inputs([str(stem)], DataTable(train=["x"]), tmp_path / "run").corpus(stem, None, config)
        for number, length in enumerate(corpus.lengths):
            ids = corpus.ids(number, 0, length + 2)
            assert len(ids) == length + 2 and 0 <= ids.min() <= ids.max() < 256

    try_mutations(path.read_bytes(), path.write_bytes, read)


@pytest.mark.parametrize("suffix", [".txt", ".json"])
def test_a_world_vocabulary(tmp_path, suffix):
    tokens = [*(bytes([byte]) for byte in range(256)), "café", "it's", "\\n\n", '"\u2028', b"\xe4\xb8"]
    entries = list(enumerate(tokens, 1))
    if suffix == ".txt":
        content = "\n".join(f"{n} {t!r} {len(t.encode() if isinstance(t, str) else t)}" for n, t in entries)
    else:
        content = json.dumps({n: t if isinstance(t, str) else list(t) for n, t in entries})
    content, path, text = content.encode(), tmp_path / f"vocab{suffix}", "it's a café \\n\n中"

    def read():
        tokenizer = open_tokenizer(path)
        assert tokenizer.decode(tokenizer.encode(text)) == text

    try_mutations(content, path.write_bytes, read, range(len(content) - 200, len(content)))
