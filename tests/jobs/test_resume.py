"""Jobs that stop, and what happens when they are run again."""

import errno
import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import rwkv_jax as rj
from rwkv_jax.data.shared_folder import SharedFolder
from rwkv_jax.engine.worker import Worker
from rwkv_jax.jobs import outputs
from rwkv_jax.jobs.scoring import worker
from rwkv_jax.jobs.table_job import TableJob
from tests.checks import assert_equal
from tests.jobs.stopping import Stopped, stalling_after, stopping_after
from tests.jobs.test_files import LANES, jsonl, read

FROZEN = Path(__file__).parents[1] / "frozen"
RANDOM = np.random.default_rng(0)
TEXTS = [RANDOM.integers(1, 256, size=n).tolist() for n in (5, 700, 30, 0, 12, 250, 9, 40, 3, 90, 20, 7)]


@pytest.fixture
def inputs(tmp_path):
    rows = [{"id": i, "text": ids} for i, ids in enumerate(TEXTS)]
    return [jsonl(tmp_path / "a.jsonl", rows[:5]), jsonl(tmp_path / "b.jsonl", rows[5:])]


def stop_after(steps, lm, *arguments, **options):
    with stopping_after(steps, worker):
        lm.score_files(*arguments, **LANES | options)


def assert_whole(out, lm):
    rows, wanted = read(out), lm.score(TEXTS)
    assert [int(row["id"]) for row in rows] == list(range(len(TEXTS)))
    np.testing.assert_allclose([float(row["logprob"]) for row in rows], wanted.logprob, rtol=1e-5)
    if "token_logprobs" in rows[0]:
        assert_equal([np.array(row["token_logprobs"]) for row in rows], wanted.token_logprobs)


@pytest.mark.parametrize("name", ["s.parquet", "s.jsonl", "s.csv", "parts"])
@pytest.mark.parametrize("steps", [0, 4, 20])
def test_a_job_resumes_inside_its_documents_with_another_shape_and_mode(tmp_path, lm, inputs, name, steps):
    out, options = tmp_path / name, {"token_logprobs": name != "s.csv"}
    stop_after(steps, lm, inputs, out, **options)
    assert not out.is_file()
    other = rj.LanguageModel(lm.model, mode="parallel")
    summary = other.score_files(inputs, out, batch_size=2, step_tokens=24, **options)
    assert_whole(out, lm)
    total = sum(map(len, TEXTS))
    assert summary.n_tokens == total
    # Lost: the step on the device, and documents that were less than a step along.
    assert summary.tokens_read <= total - 40 * max(steps - 2, 0)


def test_the_likeliest_tokens_of_a_document_outlast_a_stop_inside_it(tmp_path, lm, inputs):
    stop_after(12, lm, inputs, tmp_path / "a.parquet", top_logprobs=2)
    resumed, whole = (
        lm.score_files(inputs, tmp_path / f"{n}.parquet", top_logprobs=2, **LANES) for n in "ab"
    )
    assert resumed.tokens_read < whole.tokens_read - 100
    for found, wanted in zip(read(tmp_path / "a.parquet"), read(tmp_path / "b.parquet"), strict=True):
        assert found["top_ids"] == wanted["top_ids"]
        np.testing.assert_allclose(found["top_logprobs"], wanted["top_logprobs"], atol=1e-4)


def test_a_job_may_stop_again_and_again(tmp_path, lm, inputs):
    for steps, lanes in ((8, 3), (2, 1), (1, 1), (4, 3)):
        stop_after(steps, lm, inputs, tmp_path / "s.parquet", batch_size=lanes, token_logprobs=True)
    lm.score_files(inputs, tmp_path / "s.parquet", token_logprobs=True, **LANES)
    assert_whole(tmp_path / "s.parquet", lm)


@pytest.mark.parametrize("name", ["s.parquet", "s.jsonl", "parts"])
def test_a_finished_job_does_nothing(tmp_path, lm, inputs, name):
    first = lm.score_files(inputs, tmp_path / name, **LANES)
    stamps = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*") if path.is_file()}
    again = lm.score_files(inputs, tmp_path / name)
    assert (again.tokens_read, again.resumed_rows, again.logprob) == (0, len(TEXTS), first.logprob)
    assert stamps == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*") if path.is_file()}


@pytest.mark.parametrize("finished", [False, True])
def test_a_changed_job_is_refused_by_name(tmp_path, lm, checkpoint, inputs, finished):
    out = tmp_path / "s.parquet"
    if finished:
        lm.score_files(inputs, out, **LANES)
    else:
        stop_after(4, lm, inputs, out)
    retokenized = rj.LanguageModel(lm.model)
    retokenized.tokenizer.fingerprint = "other"
    for scoring, files, options, message in [
        (
            rj.LanguageModel(lm.model.replace(embedding=-lm.model.embedding)),
            inputs,
            {},
            "the model's weights",
        ),
        (retokenized, inputs, {}, "the tokenizer"),
        (rj.load(checkpoint, dtype="bfloat16"), inputs, {}, r"dtype \(was float32, now bfloat16\)"),
        (lm, inputs, {"start_token": False}, "start-token"),
        (lm, inputs, {"max_tokens": 5}, "max-tokens"),
        (lm, inputs, {"context_field": "text"}, "context-field"),
        (lm, inputs, {"token_logprobs": True}, "token-logprobs"),
        (lm, inputs[:1], {}, "b.jsonl is gone"),
        (lm, inputs[::-1], {}, "b.jsonl stands where"),
        (lm, inputs + inputs[:1], {}, "a.jsonl is new"),
    ]:
        with pytest.raises(rj.RWKVError, match=f"{message}.*--overwrite"):
            scoring.score_files(files, out, **options)
    original = inputs[1].read_text()
    inputs[1].write_text(original.replace('"id": 11', '"id": 12'))
    with pytest.raises(rj.RWKVError, match=r"content of the input .*b\.jsonl"):
        lm.score_files(inputs, out)
    inputs[1].write_text(original)
    lm.score_files(inputs, out, **LANES)
    assert_whole(out, lm)
    assert lm.score_files(inputs[:1], out, overwrite=True, **LANES).rows == len(read(out)) == 5


def test_a_job_can_be_moved_with_its_inputs(tmp_path, lm, inputs, monkeypatch):
    stop_after(20, lm, inputs, tmp_path / "s.jsonl")
    monkeypatch.chdir(shutil.copytree(tmp_path, tmp_path / "moved"))
    assert lm.score_files(["a.jsonl", "b.jsonl"], "s.jsonl", **LANES).resumed_rows > 0
    assert_whole(Path("s.jsonl"), lm)
    assert {row["file"] for row in read(Path("s.jsonl"))} == set(map(str, inputs))


@pytest.mark.parametrize("name", ["s.parquet", "s.jsonl"])
def test_a_file_that_is_not_our_output_is_kept(tmp_path, lm, inputs, name):
    lm.score_files(inputs, tmp_path / name, **LANES)
    (tmp_path / name).write_text("mine")
    with pytest.raises(rj.RWKVError, match="not the unaltered output"):
        lm.score_files(inputs, tmp_path / name)
    assert (tmp_path / name).read_text() == "mine"


@pytest.mark.parametrize("name", ["s.parquet", "s.jsonl", "s.csv"])
def test_an_edited_output_is_not_taken_as_finished(tmp_path, lm, inputs, name):
    lm.score_files(inputs, out := tmp_path / name, **LANES)
    if name == "s.parquet":
        table = pq.read_table(out).drop_columns("logprob")
        assert b"rwkv_jax" in table.schema.metadata
        pq.write_table(table, out)
    else:
        out.write_bytes(out.read_bytes().replace(b"700", b"701"))
    with pytest.raises(rj.RWKVError, match="not the unaltered output"):
        lm.score_files(inputs, out)


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("s.csv", "s.csv"),
        ("s.csv", "s.csv.meta.json"),
        ("s.parquet", "s.parquet"),
        ("p", "p/part-00001.parquet"),
    ],
)
def test_resuming_keeps_a_file_that_came_since(tmp_path, lm, inputs, name, other, overwrite):
    out, other = tmp_path / name, tmp_path / other
    if overwrite:
        other.parent.mkdir(exist_ok=True)
        other.write_text("old")
    stop_after(4, lm, inputs, out, overwrite=overwrite)
    other.write_text("new")
    with pytest.raises(rj.RWKVError, match=f"{other.name} was written by something else"):
        lm.score_files(inputs, out, **LANES)
    assert other.read_text() == "new"
    other.write_text("old") if overwrite else other.unlink()
    assert lm.score_files(inputs, out, **LANES).resumed_rows > 0
    assert_whole(out, lm)


def test_a_file_that_comes_while_the_job_runs_is_kept(tmp_path, lm, inputs, monkeypatch):
    out, run = tmp_path / "s.csv", Worker._read
    monkeypatch.setattr(Worker, "_read", lambda *arguments: out.write_text("mine") and run(*arguments))
    with pytest.raises(rj.RWKVError, match="written by something else"):
        lm.score_files(inputs, out, **LANES)
    assert out.read_text() == "mine"
    out.unlink()
    assert lm.score_files(inputs, out, **LANES).tokens_read == 0


@pytest.mark.parametrize(("name", "last"), [("s.csv", "s.csv.meta.json"), ("p", "part-00002.parquet")])
@pytest.mark.parametrize("rows", [0, 12])
def test_a_half_published_output_is_completed(tmp_path, lm, inputs, monkeypatch, name, last, rows):
    def replace(folder, draft, target, move=SharedFolder.move):
        move(folder, draft, target)
        if target in ("s.csv", "part-00000.parquet"):
            raise Stopped

    monkeypatch.setattr(outputs, "_ROWS_PER_PART", 5)
    inputs = inputs if rows else jsonl(tmp_path / "none.jsonl", [])
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(SharedFolder, "move", replace)
        lm.score_files(inputs, tmp_path / name, **LANES)
    assert not any((tmp_path / each).exists() for each in (last, f"p/{last}", "p/_SUCCESS"))
    assert lm.score_files(inputs, tmp_path / name, **LANES).tokens_read == 0
    assert len(read(tmp_path / name)) == rows


def test_a_job_with_no_work_to_keep_does_not_block_another(tmp_path, lm, inputs, monkeypatch):
    monkeypatch.setattr(TableJob, "_tidy", lambda self: None)  # As after kill -9.
    stop_after(0, lm, inputs, tmp_path / "s.csv", max_tokens=5)
    lm.score_files(inputs, tmp_path / "s.csv", **LANES)
    assert_whole(tmp_path / "s.csv", lm)


@pytest.mark.parametrize("part", ["job.json", "*/plan.json"])
def test_a_damaged_record_is_refused(tmp_path, lm, inputs, part):
    stop_after(20, lm, inputs, tmp_path / "s.parquet")
    os.truncate(*tmp_path.glob(f"s.parquet.partial/{part}"), 20)
    with pytest.raises(rj.RWKVError, match="damaged"):
        lm.score_files(inputs, tmp_path / "s.parquet")
    lm.score_files(inputs, tmp_path / "s.parquet", overwrite=True, **LANES)
    assert_whole(tmp_path / "s.parquet", lm)


def zero_the_end(path, count=200):
    path.write_bytes(path.read_bytes()[:-count] + bytes(count))


@pytest.mark.filterwarnings("ignore:.* is damaged")
@pytest.mark.parametrize("name", ["s.parquet", "s.jsonl"])
@pytest.mark.parametrize("part", ["rows-0.0-*", "progress"])
def test_damaged_work_is_found_and_done_again(tmp_path, lm, inputs, name, part):
    stop_after(20, lm, inputs, tmp_path / name)
    zero_the_end(*tmp_path.glob(f"{name}.partial/*/{part}"))
    lm.score_files(inputs, tmp_path / name, **LANES)
    assert_whole(tmp_path / name, lm)


@pytest.mark.parametrize("name", ["s.parquet", "s.jsonl"])
def test_a_full_disk_at_any_write_is_an_error_and_loses_nothing(tmp_path, lm, inputs, monkeypatch, name):
    monkeypatch.setattr(worker, "SAVE_EVERY_SECONDS", 0)
    sync, room = os.fsync, [0]

    def until_full(descriptor):
        room[0] -= 1
        if room[0] < 0:
            raise OSError(errno.ENOSPC, "No space left on device")
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", until_full)
    for failures in range(100):
        room[0] = 3 * failures
        try:
            lm.score_files(inputs, tmp_path / name, **LANES)
            break
        except rj.RWKVError as error:
            assert "No space left on device" in str(error)
    assert failures > 5
    assert_whole(tmp_path / name, lm)


def test_kill_9_loses_nothing_and_a_second_job_is_refused(tmp_path, lm, checkpoint):
    texts = [RANDOM.integers(1, 256, size=n).tolist() for n in RANDOM.integers(1, 400, size=300)]
    source, out = jsonl(tmp_path / "in.jsonl", [{"text": ids} for ids in texts]), tmp_path / "s.parquet"
    program, count = stalling_after(250, "rwkv_jax.engine.worker.Worker._read"), 0  # A fifth of the job.

    def fragments():
        return len(list(tmp_path.glob("s.parquet.partial/*/rows-*")))

    for attempt in range(3):
        options = ["-m", checkpoint, "-o", out, "--dtype=float32", "--batch-size=3", "--step-tokens=16"]
        with subprocess.Popen([*program, "score", source, *options]) as process:
            try:
                while fragments() < count + 8:
                    assert process.poll() is None
                    time.sleep(0.003)
                if attempt == 0:
                    with pytest.raises(rj.RWKVError, match="Another job"):
                        lm.score_files(source, out, overwrite=True)
            finally:
                process.kill()
        count = fragments()
    assert lm.score_files(source, out).resumed_rows > 0
    assert [row["row"] for row in read(out)] == list(range(300))
    np.testing.assert_allclose([row["logprob"] for row in read(out)], lm.score(texts).logprob, rtol=1e-5)


@pytest.mark.parametrize(
    "name", ["unfinished.parquet", "unfinished.csv", "finished.parquet", "finished.jsonl"]
)
def test_jobs_in_format_1_open(tmp_path, monkeypatch, name):
    monkeypatch.chdir(shutil.copytree(FROZEN / "jobs-v1", tmp_path / "jobs"))
    lm = rj.load(FROZEN / "model-v1.safetensors", dtype="float32")
    summary = lm.score_files("input.jsonl", name, token_logprobs=True, **LANES)
    wanted = lm.score([json.loads(line)["text"] for line in Path("input.jsonl").read_text().splitlines()])
    np.testing.assert_allclose([float(row["logprob"]) for row in read(Path(name))], wanted.logprob, rtol=1e-5)
    assert (summary.resumed_rows, summary.tokens_read) == ((4, 0) if name.startswith("finished") else (1, 86))


@pytest.mark.parametrize("name", ["unfinished.parquet", "unfinished.csv"])
def test_damaged_rows_of_format_1_are_done_again(tmp_path, monkeypatch, name):
    monkeypatch.chdir(shutil.copytree(FROZEN / "jobs-v1", tmp_path / "jobs"))
    zero_the_end(Path(f"{name}.partial/rows"))
    lm = rj.load(FROZEN / "model-v1.safetensors", dtype="float32")
    with pytest.warns(UserWarning, match="damaged"):
        summary = lm.score_files("input.jsonl", name, token_logprobs=True, **LANES)
    wanted = [row["perplexity"] for row in read(Path("finished.parquet"))]
    np.testing.assert_allclose([float(row["perplexity"]) for row in read(Path(name))], wanted, rtol=1e-4)
    assert summary.resumed_rows == 0


@pytest.mark.parametrize(
    "name", ["unfinished.parquet", "unfinished.jsonl", "unfinished.csv", "half", "finished"]
)
def test_jobs_in_format_2_open(tmp_path, monkeypatch, name):
    monkeypatch.chdir(shutil.copytree(FROZEN / "jobs-v2", tmp_path / "jobs"))
    lm = rj.load(FROZEN / "model-v1.safetensors", dtype="float32")
    summary = lm.score_files("input.jsonl", name, token_logprobs=True, top_logprobs=2, **LANES)
    wanted = lm.score([row["text"] for row in read(Path("input.jsonl"))])
    rows = read(Path(name))
    np.testing.assert_allclose([float(row["logprob"]) for row in rows], wanted.logprob, rtol=1e-5)
    assert [str(row["top_ids"]) for row in rows] == [
        str(row["top_ids"]) for row in read(FROZEN / "jobs-v2/finished")
    ]
    assert summary.resumed_rows == {"half": 2, "finished": 4}.get(name, 1)
    # Where states were saved, they spare the part of a document that was read.
    assert (summary.tokens_read < wanted.n_tokens[summary.resumed_rows :].sum()) == name.startswith("un")
