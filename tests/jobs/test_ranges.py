"""Jobs in ranges: shards, hosts on loopback, and an object store."""

import contextlib
import gzip
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rwkv_jax as rj
from rwkv_jax.data.shared_folder import SharedFolder
from rwkv_jax.jobs import outputs
from rwkv_jax.jobs.fragments import Fragments
from rwkv_jax.jobs.journal import Journal
from rwkv_jax.jobs.outputs import PartsFolder
from rwkv_jax.jobs.scoring import worker
from rwkv_jax.jobs.table_job import TableJob
from rwkv_jax.tasks.score.documents import Encoder
from tests.jobs.test_files import LANES, jsonl, read

FROZEN = Path(__file__).parents[1] / "frozen"
TEXTS = [f"Row {i}. " * (i % 7) for i in range(60)]


@pytest.fixture
def inputs(tmp_path):
    rows = [{"id": i, "text": text} for i, text in enumerate(TEXTS)]
    (tmp_path / "in").mkdir()
    jsonl(tmp_path / "in" / "a.jsonl", rows[:40])
    pq.write_table(pa.Table.from_pylist(rows[40:]), tmp_path / "in" / "b.parquet", row_group_size=8)
    return tmp_path / "in"


@pytest.fixture(scope="module")
def wanted(lm):
    return lm.score(TEXTS, **LANES).logprob


def assert_each_row_once(rows, wanted):
    assert [(row["id"], row["row"]) for row in rows] == [(i, i % 40) for i in range(60)]
    np.testing.assert_allclose([row["logprob"] for row in rows], wanted, rtol=1e-5)


def stamps(folder):
    return {path.name: path.stat().st_mtime_ns for path in folder.rglob("*.*")}


def test_shards_tokenise_their_own_rows_and_make_the_output_of_a_plain_run(
    tmp_path, lm, inputs, wanted, monkeypatch
):
    seen, text = [], Encoder.text
    monkeypatch.setattr(Encoder, "text", lambda self, own: seen.append(own) or text(self, own))
    layouts = []
    for count in (1, 3):
        out, seen[:] = tmp_path / f"of{count}", []
        summaries = []
        for index in range(count):
            assert not (out / "_SUCCESS").exists()
            summaries.append(lm.score_files(inputs, out, shard=(index, count), **LANES))
        assert seen == TEXTS
        assert_each_row_once(read(out), wanted)
        assert min(summary.rows for summary in summaries) > 0
        assert sum(summary.logprob for summary in summaries) == pytest.approx(wanted.sum(), rel=1e-5)
        layouts.append({path.name: path.suffix == ".parquet" and len(read(path)) for path in out.iterdir()})
    assert layouts[0] == layouts[1]
    assert layouts[0] == {"_job.json": False, "_SUCCESS": False, "part-00000.parquet": 60}


def test_a_shard_may_have_a_file_of_its_own(tmp_path, lm, inputs, wanted, command):
    for index in range(2):
        command(
            "score",
            inputs,
            "-o",
            f"{index}.jsonl",
            "--shard",
            f"{index}/2",
            "--batch-size=3",
            "--step-tokens=16",
        )
    assert_each_row_once(read(tmp_path / "0.jsonl") + read(tmp_path / "1.jsonl"), wanted)
    with pytest.raises(rj.RWKVError, match=r"shard \(was 0/2, now 1/2\)"):
        lm.score_files(inputs, "0.jsonl", shard="1/2")


def test_a_plain_run_scores_only_what_is_missing_or_cut_short(tmp_path, lm, inputs, wanted):
    out = tmp_path / "out"
    kept = [lm.score_files(inputs, out, shard=(index, 4), **LANES).rows for index in (0, 2)][1]
    (torn,) = out.glob("_partial/*/rows-0.0-*")
    torn.write_bytes(torn.read_bytes()[:-20])
    with pytest.warns(UserWarning, match="damaged"):
        summary = lm.score_files(inputs, out, **LANES)
    assert (summary.rows, summary.resumed_rows) == (60, kept)
    assert_each_row_once(read(out), wanted)
    before = stamps(out)
    again = lm.score_files(inputs, out)
    assert (again.tokens_read, again.n_tokens, stamps(out)) == (0, summary.n_tokens, before)


def test_a_changed_job_is_refused_until_it_is_overwritten(tmp_path, lm, other_lm, inputs):
    out, first = tmp_path / "out", inputs / "a.jsonl"
    lm.score_files(inputs, out, shard="0/4", **LANES)
    before, original = stamps(out), first.read_text()
    for scoring, text, options, message in [
        (other_lm, original, {}, "the model's weights"),
        (lm, original, {"max_tokens": 5}, "max-tokens"),
        (lm, original + '"more"\n', {}, "content of the input.*a.jsonl"),
        (lm, original.replace("Row 1", "Row 2"), {}, "content of the input.*a.jsonl"),
    ]:
        first.write_text(text)
        for shard in ("0/4", "1/4", None):
            with pytest.raises(rj.RWKVError, match=message):
                scoring.score_files(inputs, out, shard=shard, **options)
    assert stamps(out) == before
    for shard in ("1/2", "0/2"):
        lm.score_files(inputs, out, shard=shard, overwrite=True, max_tokens=3, **LANES)
    assert [row["n_tokens"] for row in read(out)] == [min(len(text), 3) for text in TEXTS]


@pytest.mark.parametrize("name", ["", "a.jsonl"])
def test_it_is_not_published_while_another_shards_rows_are_from_older_inputs(tmp_path, lm, inputs, name):
    out, first, inputs = tmp_path / "out", inputs / "a.jsonl", inputs / name
    lm.score_files(inputs, out, shard="0/2", **LANES)
    first.write_text(first.read_text().replace("Row 1", "Row 2"))
    with pytest.warns(UserWarning, match="waits for shards"):
        lm.score_files(inputs, out, shard="1/2", overwrite=True, **LANES)
    assert not (out / "_SUCCESS").exists()
    lm.score_files(inputs, out, shard="0/2", overwrite=True, **LANES)
    assert sorted(path.name for path in out.glob("_*")) == ["_SUCCESS", "_job.json"]


@pytest.mark.parametrize(
    "moment", ["before it adds rows", "as it adds rows", "before it commits", "as it moves the first file"]
)
def test_a_late_worker_changes_nothing(tmp_path, lm, other_lm, inputs, monkeypatch, moment):
    out, after = tmp_path / "out", {}
    owner, name = {
        "before it adds rows": (TableJob, "add"),
        "as it adds rows": (Fragments, "add"),
        "before it commits": (Journal, "commit"),
        "as it moves the first file": (SharedFolder, "move"),
    }[moment]
    original = getattr(owner, name)

    def paused(*arguments, **options):
        monkeypatch.undo()
        for shard in ("0/2", "1/2"):
            other_lm.score_files(inputs, out, shard=shard, overwrite=True, **LANES)
        after.update({path.name: path.read_bytes() for path in out.iterdir()})
        return original(*arguments, **options)

    lm.score_files(inputs, out, shard="0/2", **LANES)
    monkeypatch.setattr(owner, name, paused)
    # A commit that had begun is completed by the new job, before that replaces it.
    with pytest.raises(rj.RWKVError, match="has taken over") if name != "move" else contextlib.nullcontext():
        lm.score_files(inputs, out, shard="1/2", **LANES)
    assert {path.name: path.read_bytes() for path in out.iterdir() if path.is_file()} == after
    assert_each_row_once(read(out), other_lm.score(TEXTS, **LANES).logprob)


@pytest.mark.parametrize(
    ("owner", "name"), [(PartsFolder, "draft"), (Journal, "commit"), (Journal, "recover")]
)
def test_two_shards_may_publish_at_once(tmp_path, lm, inputs, wanted, monkeypatch, owner, name):
    out, original = tmp_path / "out", getattr(owner, name)

    def overtaken(*arguments):
        if name != "recover" or list(out.glob("_partial/*/result/commit.json")):
            monkeypatch.undo()
            lm.score_files(inputs, out, shard="0/2", **LANES)
        return original(*arguments)

    lm.score_files(inputs, out, shard="0/2", **LANES)
    monkeypatch.setattr(owner, name, overtaken)
    lm.score_files(inputs, out, shard="1/2", **LANES)
    assert_each_row_once(read(out), wanted)
    assert sorted(path.name for path in out.glob("_*")) == ["_SUCCESS", "_job.json"]


def test_the_old_result_stays_whole_until_the_new_one_is(tmp_path, lm, other_lm, inputs, wanted, monkeypatch):
    monkeypatch.setattr(outputs, "_ROWS_PER_PART", 25)
    lm.score_files(inputs, out := tmp_path / "out", **LANES)
    (bad := inputs / "c.jsonl.gz").write_bytes(gzip.compress(b'"text"\n' * 99)[:-9])
    with pytest.raises(rj.RWKVError, match="truncated"):
        other_lm.score_files(inputs, out, shard="0/1", overwrite=True, **LANES)
    bad.unlink()
    for shard in ("0/3", "2/3", "1/3"):
        assert_each_row_once(read(out), wanted)
        assert (out / "_SUCCESS").exists()
        other_lm.score_files(inputs, out, shard=shard, overwrite=True, **LANES)
    assert_each_row_once(read(out), other_lm.score(TEXTS, **LANES).logprob)
    (out / "part-00001.parquet").unlink()
    with pytest.raises(rj.RWKVError, match="not all of it"):
        other_lm.score_files(inputs, out)


def test_rows_that_two_workers_did_are_written_once(tmp_path, lm, inputs, wanted, monkeypatch):
    out, add = tmp_path / "out", TableJob.add

    def raced(*arguments, **options):
        monkeypatch.undo()
        lm.score_files(inputs, out, shard="1/3", **LANES)
        add(*arguments, **options)

    monkeypatch.setattr(TableJob, "add", raced)
    for shard in ("0/2", "1/2"):
        lm.score_files(inputs, out, shard=shard, **LANES)
    assert_each_row_once(read(out), wanted)


def test_what_is_not_the_jobs_own_is_left_alone(tmp_path, lm, inputs):
    (tmp_path / "theirs").mkdir()
    shutil.copy(inputs / "b.parquet", tmp_path / "theirs" / "part-00000.parquet")
    with pytest.raises(rj.RWKVError, match=r"part-00000\.parquet exists"):
        lm.score_files(inputs, tmp_path / "theirs", shard="0/2")
    with pytest.raises(rj.RWKVError, match="would replace the input"):
        lm.score_files(tmp_path / "theirs", tmp_path / "theirs", shard="0/2", overwrite=True)


def test_parts_have_one_schema_though_a_field_first_appears_late(tmp_path, lm, monkeypatch):
    monkeypatch.setattr(outputs, "_ROWS_PER_PART", 8)
    metas = [None, *({"url": "u"} for _ in range(20)), {"url": "v", "license": "MIT"}]
    rows = [
        {"text": "a" * 40, "id": i or None, "meta": meta, "n": [i] * (i > 15)} for i, meta in enumerate(metas)
    ]
    for shard in ("0/3", "1/3", "2/3"):
        source = tmp_path / "in.jsonl" if shard != "0/3" else jsonl(tmp_path / "in.jsonl", rows)
        lm.score_files(source, tmp_path / "out", shard=shard, keep_fields=["meta", "n"], **LANES)
    assert len({pq.read_schema(part) for part in (tmp_path / "out").glob("part-*")}) == 1
    found = read(tmp_path / "out")
    assert [(r["id"], json.loads(r["meta"] or "null"), r["n"]) for r in found] == [
        (r["id"], r["meta"], r["n"]) for r in rows
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *((["--shard", shard], "expected I/N") for shard in ("2/2", "0/0", "-1/2", "1", "a/b")),
        (["--shard=0/2", "--num-processes=2"], "no coordinator"),
        (["-o", "memory://scores/s.jsonl"], "End a URL in /"),
        (["-o", "nowhere://scores/"], "Cannot use the output"),
        (["-", "--shard=0/2"], "only once"),
    ],
)
def test_bad_arguments_are_named(command, inputs, arguments, message):
    with pytest.raises(rj.RWKVError, match=message):
        command("score", inputs, *arguments)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture
def bucket(monkeypatch):
    """The URL of a bucket on an S3 server of our own, with no other address or credentials to be found."""
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    s3fs = pytest.importorskip("s3fs")
    server.start()
    for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, os.devnull)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint, "key": "test", "secret": "test"})
    monkeypatch.setattr(s3fs.S3FileSystem, "mv", lambda *_, **__: pytest.fail("It renamed."))
    fsspec.filesystem("s3").mkdir("corpus")
    yield "s3://corpus"
    server.stop()


def test_a_job_in_an_object_store_stops_and_resumes_with_other_shards(
    lm, inputs, wanted, bucket, monkeypatch
):
    store, out = fsspec.filesystem("s3", use_listings_cache=False), f"{bucket}/scores"
    store.put(str(inputs), "corpus/in", recursive=True)
    write, left = SharedFolder.write, iter(range(5))
    with monkeypatch.context() as patch, pytest.raises(rj.RWKVError, match="Earlier work is intact"):
        patch.setattr(worker, "SAVE_EVERY_SECONDS", 0)
        missing = SharedFolder("s3://no-such-bucket/scores")
        patch.setattr(
            SharedFolder, "write", lambda to, *rest: write(missing if next(left, None) is None else to, *rest)
        )
        lm.score_files(f"{bucket}/in", out, **LANES)
    assert len(store.glob("corpus/scores/_partial/*/rows-*")) == 3
    summaries = [lm.score_files(f"{bucket}/in", out, shard=(i, 2), **LANES) for i in range(2)]
    assert summaries[0].resumed_rows > summaries[1].resumed_rows == 0
    assert_each_row_once(pq.read_table("corpus/scores", filesystem=store).to_pylist(), wanted)
    assert (store.exists("corpus/scores/_SUCCESS"), store.exists("no-such-bucket")) == (True, False)
    with pytest.raises(rj.RWKVError, match="start-token"):
        lm.score_files(f"{bucket}/in", out, start_token=False)
    assert rj.filter_files(out, f"{bucket}/best/", best=1).kept == sum(map(bool, TEXTS))
    assert [path.rpartition("/")[2] for path in store.find("corpus/best")] == [
        "_SUCCESS",
        "_job.json",
        "part-00000.parquet",
    ]


# With no library for collectives, any program that needed one would fail.
HOST = """
import os, signal, sys, jax
from rwkv_jax import cli
from rwkv_jax.data.shared_folder import SharedFolder
jax.config.update("jax_cpu_collectives_implementation", None)
write = SharedFolder.write
def mortal(folder, name, *data):
    if os.environ["DIES_AT"] and os.environ["DIES_AT"] in name:
        write(folder, name, data[0])
        os.kill(os.getpid(), signal.SIGKILL)
    write(folder, name, *data)
SharedFolder.write = mortal
if os.environ["DIES_AT"]:  # Processes are dear, so these first try folders that they do not share.
    try:
        cli.app([*sys.argv[1:], "-o", f"{sys.argv[-2]}-of-{os.getpid()}"])
    except cli.RWKVError as error:
        print(error, file=sys.stderr, flush=True)
cli.main()
"""


@pytest.fixture
def hosts(checkpoint, inputs):
    started = []

    def start(outs, dies_at=""):
        options = [
            f"--coordinator=127.0.0.1:{free_port()}",
            f"--num-processes={len(outs)}",
            "--dtype=float32",
        ]
        command = [
            sys.executable,
            "-c",
            HOST,
            "score",
            inputs,
            "-m",
            checkpoint,
            "--batch-size=3",
            "--step-tokens=16",
        ]
        environment = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
        environment |= {"DIES_AT": dies_at, "JAX_PLATFORMS": "cpu"}
        started.extend(
            subprocess.Popen(
                [*command, *options, "-o", out, f"--process-id={i}"],
                env=environment,
                stderr=subprocess.PIPE,
                text=True,
            )
            for i, out in enumerate(outs)
        )
        return started[-len(outs) :]

    yield start
    for process in started:
        process.kill()
        process.wait()


def test_a_host_is_killed_and_another_number_of_them_resume(tmp_path, hosts, wanted):
    out = tmp_path / "out"
    survivor, victim = hosts([out] * 2, dies_at="-1.20-")
    assert victim.wait(300) == -signal.SIGKILL, victim.stderr.read()
    while not list(out.glob("_partial/*/rows-0.0-*")):
        assert survivor.poll() is None
        time.sleep(0.01)
    survivor.kill()  # As its heartbeat would, later.
    for process in (survivor, victim):
        assert "that every host shares" in process.communicate()[1]
    assert not (out / "_SUCCESS").exists()
    for process in hosts([out] * 3):
        report = process.communicate(timeout=300)[1]
        assert (process.returncode, "60 rows" in report, "after resuming" in report) == (0, True, True), (
            report
        )
    assert_each_row_once(read(out), wanted)
    assert (out / "_SUCCESS").exists()


def test_a_job_in_format_1_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FROZEN / "ranges-v1", tmp_path / "job"))
    lm = rj.load(FROZEN / "model-v1.safetensors", dtype="float32")
    summary = lm.score_files("input.jsonl", "scores", **LANES)
    wanted = lm.score(
        [json.loads(line)["text"] for line in Path("input.jsonl").read_text().splitlines()], **LANES
    )
    np.testing.assert_allclose([row["logprob"] for row in read(Path("scores"))], wanted.logprob, rtol=1e-5)
    assert (summary.rows, summary.resumed_rows) == (8, 3)
    assert sorted(path.name for path in Path("scores").iterdir()) == [
        "_SUCCESS",
        "_job.json",
        "part-00000.parquet",
    ]


def test_a_finished_job_in_format_1_is_left_as_it_is_and_can_be_filtered(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FROZEN / "ranges-v1-finished", tmp_path / "job"))
    before = stamps(Path("scores"))
    summary = rj.load(FROZEN / "model-v1.safetensors", dtype="float32").score_files("input.jsonl", "scores")
    assert (summary.resumed_rows, summary.tokens_read, stamps(Path("scores"))) == (8, 0, before)
    rj.filter_files("scores", "all.jsonl", by="n_tokens", min=0)
    assert read(Path("all.jsonl")) == read(Path("input.jsonl"))
