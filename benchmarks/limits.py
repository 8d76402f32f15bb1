"""Try the limits of docs/limits.md at their real sizes, and measure growth at ten times a usual job.

    python benchmarks/limits.py past|growth [NAME...]

`past` gives each input to a child with a cap on memory and CPU time, and fails unless it is refused with an
RWKVError, or gives a row with an error.
Two costly grammars, deep.lark and quadratic.lark, are within the limits and may be accepted.
`growth` prints CPU seconds and peak memory with a tiny model, beside those of a job of one item.
"""

import argparse
import dataclasses
import gzip
import json
import resource
import struct
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from children import in_child, numbered_snapshot, report, write_corpus, write_model
from websockets.sync.client import connect

import rwkv_jax as rj
from rwkv_jax.data.finding import find_sources
from rwkv_jax.data.rows import Fields, read_rows
from rwkv_jax.serving.config import read_config
from rwkv_jax.serving.server import in_background
from rwkv_jax.serving.service import Service
from rwkv_jax.text import open_tokenizer
from rwkv_jax.text.grammar import compile_grammar
from tests.checkpoints.layout_writers import rwkv_cpp_record
from tests.checkpoints.pth_writer import view, write_archive

MIB, CAP_BYTES, CAP_SECONDS = 2**20, 4 * 2**30, 60


def endless(start: bytes, filler: bytes) -> Callable[[Path], Any]:
    """It expands to 16 GiB."""

    def write(path: Path) -> None:
        pack = gzip.compress if path.suffix == ".gz" else lambda x: pa.compress(x, "zstd", asbytes=True)
        path.write_bytes(pack(start) + pack(filler * (64 * MIB // len(filler))) * 256)

    return write


def one_huge_row(path: Path) -> None:
    """It lies among so many short ones that their average gives nothing away."""
    texts = pa.array(["a" * 300 * MIB, *["b"] * 1000])
    pq.write_table(pa.table({"text": texts}), path, compression="zstd", write_statistics=False)


def repeated_huge_row(path: Path) -> None:
    texts = pa.DictionaryArray.from_arrays(np.zeros(1000, np.int32), ["a" * 300 * MIB])
    options = {"store_schema": False, "write_statistics": False, "dictionary_pagesize_limit": 2**30}
    pq.write_table(pa.table({"text": texts}), path, compression="zstd", **options)


def run_of_ids(path: Path) -> None:
    ids = pa.ListArray.from_arrays([0, 70 * MIB], np.zeros(70 * MIB, np.int32))
    pq.write_table(pa.table({"text": ids}), path)


def runs_of_ids(path: Path) -> None:
    """Each row is within the limit."""
    ids = pa.ListArray.from_arrays(np.arange(9) * 20 * MIB, np.zeros(160 * MIB, np.int8))
    pq.write_table(pa.table({"text": ids}), path)


def endless_pickle(path: Path) -> None:
    with (
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive,
        archive.open("archive/data.pkl", "w") as member,
    ):
        for _ in range(512):
            member.write(bytes(MIB))


def safetensors(path: Path) -> None:
    header = json.dumps({"emb.weight": {"dtype": "U8", "shape": [2**40], "data_offsets": [0, 2**40]}})
    path.write_bytes(struct.pack("<Q", len(header)) + header.encode())


def pth(path: Path) -> None:
    write_archive(path, {"emb.weight": view("0", one := np.ones(1, "f"), 0, (2**40,), (0,))}, {"0": one})


def holding(content: bytes) -> Callable[[Path], Any]:
    return lambda path: path.write_bytes(content)


def rows_of(path: Path) -> None:
    for row in read_rows(find_sources([path])[0], Fields()):
        if row.error:
            raise rj.RWKVError(row.error)


def training_on(path: Path) -> None:
    model = {"layers": 1, "width": 16, "head_size": 8, "vocab_size": 256}
    rj.train({"output": path.with_name("run"), "model": model, "data": {"train": path}})


def following(path: Path) -> None:
    compile_grammar(path.read_text(), open_tokenizer("bytes"), 256).allowed()


def writing_on(path: Path) -> None:
    rj.load(write_model(path.with_name("m.pth"))).generate(
        "a", grammar=path.read_text(), max_tokens=10_000, logit_bias={ord("a"): 100}
    )


def chain_of_rules(path: Path) -> None:
    """As deep as the limit on characters allows."""
    path.write_text("start: r0\n" + "".join(f"r{n}: r{n + 1}\n" for n in range(130_000)) + 'r130000: "a"')


def sending(route: str, **body: Any) -> tuple[Callable[[Path], Any], Callable[[Path], None]]:
    """A request, or a WebSocket command, to a server of the trial's own that has the default limits."""

    def send(path: Path) -> None:
        model = {"max_concurrency": 2, "max_chunk_count": 64}
        config = read_config(None, axum={"state_dump": f"{path}.dumps"}, model=model, server={"port": 0})
        with in_background(Service(rj.load(path), config)) as url:
            if route.startswith("/"):
                reply = httpx.post(url + route, json=body, timeout=None, trust_env=False)
                said = reply.is_client_error and f"{reply.status_code}: {reply.json()['error']['message']}"
            else:
                with connect(f"ws{url.removeprefix('http')}/ws", proxy=None) as socket:
                    socket.send(json.dumps({"echo_id": "1", "command": route, "data": body}))
                    said = json.loads(socket.recv()).get("error")
            httpx.get(f"{url}/health", trust_env=False).raise_for_status()
        if said and "server failed" not in said:
            raise rj.RWKVError(said)

    return write_model, send


def pipeline(*transformers: tuple[str, Any]) -> tuple[Callable[[Path], Any], Callable[[Path], None]]:
    return sending(
        "create_pipeline",
        id="p",
        transformers=[[{"type_id": kind, "params": params} for kind, params in transformers]],
        sampler={"type_id": "nucleus", "params": {"top_p": 1, "temp": 1}},
        terminal={"type_id": "lengthed", "params": {"length": 1}},
    )


def bnf(rule: str) -> tuple[Callable[[Path], Any], Callable[[Path], None]]:
    return pipeline(("bnf_grammar", {"grammar": f"<s>::={rule}", "start_nonterminal": "s"}))


_GGML = struct.pack("<6i", 0x67676D66, 101, 4, 32, 1, 0)
_GGUF = b"GGUF" + struct.pack("<IQQQ", 3, 1, 0, 1) + b"w"
PAST: dict[str, tuple[Callable[[Path], Any], Callable[[Path], Any]]] = {
    "endless.jsonl.gz": (endless(b'"', b"a"), rows_of),
    "endless.json.zst": (endless(b'["', b"a"), rows_of),
    "endless.csv.zst": (endless(b'id,text\n1,"', b"a" * 1023 + b"\n"), rows_of),
    "endless.txt.zst": (endless(b"a", b"a\n"), rows_of),
    "one-huge-row.parquet": (one_huge_row, rows_of),
    "repeated-huge-row.parquet": (repeated_huge_row, rows_of),
    "run-of-ids.parquet": (run_of_ids, rows_of),
    "runs-of-ids.parquet": (runs_of_ids, rows_of),
    "huge-tensor.safetensors": (safetensors, rj.load),
    "huge-tensor.pth": (pth, rj.load),
    "huge-tensor.bin": (holding(_GGML + rwkv_cpp_record("emb.weight", 0, (2**20, 2**20))), rj.load),
    "huge-tensor.gguf": (holding(_GGUF + struct.pack("<IQQIQ", 2, 2**20, 2**20, 0, 0) + bytes(64)), rj.load),
    "endless-pickle.pth": (endless_pickle, rj.load),
    "huge-count.idx": (holding(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, 2**50, 0)), training_on),
    "huge-id.txt": (holding(b"99999999999 'a' 1"), open_tokenizer),
    "long-token.txt": (holding(b"1 '" + b"a" * MIB + b"' 1048576"), open_tokenizer),
    "long.lark": (holding(b'start: "' + b"a" * 4 * MIB + b'"'), following),
    "symbols.lark": (holding(b"start:" + b' "a"' * 70_000), following),
    "deep.lark": (chain_of_rules, following),
    "quadratic.lark": (holding(b"start: /" + b"a?" * 32_000 + b"/"), following),
    "ambiguous.lark": (holding(b'start: s "."\ns: s s s | s s | "a"'), writing_on),
    "deep.json": (holding(b"[" * MIB), rows_of),
    "late-header.csv": (holding(b"\n" * 20 + b"id,text\n1,a\n"), rows_of),
    "late-field.jsonl": (holding(b'{"id": 1}\n' * 1000 + b'{"text": "a"}'), rows_of),
    "distant-field.jsonl": (holding(b'{"id": "%s"}\n' % (b"a" * MIB) * 66 + b'{"text": "a"}'), rows_of),
    "beams.pth": (write_model, lambda path: rj.load(path).generate("a", beams=10**6)),
    "temperature.pth": (write_model, lambda path: rj.load(path).generate("a", temperature=1e21)),
    "cache.pth": (write_model, lambda path: rj.load(path, cache_size=2**30)),
    "trace.pth": (write_model, lambda path: rj.load(path).trace("a" * 10**6, "layers.*.attention")),
    "step.pth": (write_model, lambda path: rj.load(path).score("a", batch_size=2**11, step_tokens=2**14)),
    "body.pth": sending("/v1/completions", prompt="a" * 17 * MIB),
    "prompt.pth": sending("/v1/completions", prompt="a" * 15 * MIB),
    "max-tokens.pth": sending("/v1/completions", max_tokens=2**15 + 1),
    "echo.pth": sending("/v1/completions", prompt="a" * 10**6, echo=True, n=256),
    "logprobs.pth": sending("/v1/completions", max_tokens=2**15, logprobs=20, n=256),
    "alternatives.pth": sending("/v1/completions", logprobs=21),
    "choices.pth": sending("/v1/completions", prompt=["a", "b"], n=129),
    "stops.pth": sending("/v1/completions", stop=["a"] * 65),
    "long-stop.pth": sending("/v1/completions", stop="a" * 257),
    "grammar.pth": sending("/v1/completions", grammar="a" * (2**18 + 1)),
    "texts.pth": sending("/v1/score", input=["a"] * 2049),
    "id.pth": sending("/v1/states", id="a" * 257),
    "frame.pth": sending("echo", text="a" * 17 * MIB),
    "states.pth": sending("update_state", states=[*map(str, range(1025))], tokens=["a"] * 1025),
    "probabilities.pth": sending(
        "update_state", states=[*"abcd"], tokens=[*"abcd"], probs_dist=[1] * 3 * MIB
    ),
    "transformers.pth": pipeline(*[("logits_compressor", {"factor": 2})] * 65),
    "window.pth": pipeline(
        ("sliding_penalty", {"alpha_occurrence": 1, "alpha_presence": 1, "window_size": 2**20 + 1})
    ),
    "long-bnf.pth": bnf(repr("a" * 2**18)),
    "long-excepted.pth": bnf("<except!([w])>\n<w>::=" + repr("a" * 1025)),
    "excepts.pth": bnf("|".join(f"<except!('{n}')>" for n in range(65))),
    "excepted.pth": bnf("<except!([w])>\n<w>::=" + "|".join(f"'{n}'" for n in range(1025))),
}


def refusal(use: Callable[[Path], Any], path: Path) -> str | None:
    room = psutil.Process().memory_info().data + CAP_BYTES
    resource.setrlimit(resource.RLIMIT_DATA, (room, room))
    resource.setrlimit(resource.RLIMIT_CPU, (CAP_SECONDS, CAP_SECONDS))
    try:
        use(path)
    except rj.RWKVError as error:
        return str(error).replace(str(path), path.name)
    assert path.name in ("deep.lark", "quadratic.lark"), f"{path.name} was accepted"
    return None


def past(name: str, folder: Path) -> None:
    write, use = PAST[name]
    in_child(write, path := folder / name)
    said, seconds, peak = in_child(refusal, use, path)
    report(name, bytes=path.stat().st_size, cpu_seconds=round(seconds, 1), peak_mb=round(peak), error=said)


def score_rows(folder: Path, count: int) -> None:
    corpus = write_corpus(folder / "in.jsonl", count, 2)
    rj.load(folder / "m.pth").score_files(corpus, folder / "out.parquet", overwrite=True, **_STEP)


def score_document(folder: Path, count: int) -> None:
    (folder / "in.txt").write_text("The key is under it. " * (count // 20) + "a")
    rj.load(folder / "m.pth").score_files(folder / "in.txt", folder / "out.parquet", overwrite=True)


def store_states(folder: Path, count: int) -> None:
    """Write them all, list them, and read a hundred."""
    like, store = rj.load(folder / "m.pth").read("a"), rj.SnapshotStore(tempfile.mkdtemp(dir=folder))
    like = numbered_snapshot(like, 0)
    store.update((str(number), dataclasses.replace(like, n_tokens=number)) for number in range(count))
    assert sum(1 for _ in store.listing()) == count
    assert all(store[str(n)].n_tokens == n for n in range(0, count, max(count // 100, 1)))


_STEP: Any = {"batch_size": 8, "step_tokens": 512}
GROWTH = {"rows": (score_rows, 10**5), "tokens": (score_document, 10**6), "states": (store_states, 10**4)}


def growth(name: str, folder: Path) -> None:
    work, usual = GROWTH[name]
    write_model(folder / "m.pth")
    for count in (1, usual, 10 * usual):
        _, seconds, peak = in_child(work, folder, count)
        report(name, count=count, cpu_seconds=round(seconds, 1), peak_mb=round(peak))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("trial", choices=["past", "growth"])
    parser.add_argument("names", nargs="*", help=f"Some of: {', '.join([*PAST, *GROWTH])}")
    options = parser.parse_args()
    trial, names = (past, PAST) if options.trial == "past" else (growth, GROWTH)
    for name in options.names or names:
        with tempfile.TemporaryDirectory() as folder:
            trial(name, Path(folder))


if __name__ == "__main__":
    main()
