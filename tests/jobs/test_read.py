"""`rwkv-jax read`."""

import errno
import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import jax
import numpy as np
import pytest

import rwkv_jax as rj
from rwkv_jax.jobs.reading import corpus
from tests.checks import assert_equal, numbers, random_ids
from tests.jobs.stopping import stalling_after, stopping_after
from tests.jobs.test_files import jsonl
from tests.snapshots.samples import FROZEN, files_in

TEXTS = random_ids([5, 3000, 30, 0, 12, 250, 9])
JOB = "read", "in.jsonl", "--store", "store"


@pytest.fixture(autouse=True)
def source(tmp_path):
    return jsonl(tmp_path / "in.jsonl", [{"id": f"d{i}", "text": ids} for i, ids in enumerate(TEXTS)])


def stop_after(steps, command, *arguments, **options):
    with stopping_after(steps, corpus) as patch:
        patch.setattr("rwkv_jax.engine.tuning._STREAM_ON_CPU", 512 * 32)  # Steps of 512 tokens.
        command(*arguments, **options)


def assert_whole(lm, every=None, texts=TEXTS, after=None):
    wanted = {}
    for row, ids in enumerate(texts):
        wanted |= {f"in.jsonl:{row}@{n}": ids[:n] for n in (range(every, len(ids), every) if every else ())}
        wanted[f"in.jsonl:{row}"] = ids
    store = rj.SnapshotStore("store")
    assert list(store) == list(wanted)
    for key, snapshot in zip(wanted, lm.read(list(wanted.values()), after=after), strict=True):
        assert_equal(numbers(stored := lm.restore(store[key])), numbers(snapshot))
        assert stored.n_tokens == snapshot.n_tokens


@pytest.mark.parametrize("name", ["notes.txt", "notes.md", "-"])
def test_one_file_becomes_a_snapshot(command, lm, name):
    Path(name).write_bytes(text := "Café\r\n\r\nau lait\n".encode())
    command("read", name, "-o", "first", input=text)
    command("read", name, "-o", "second", "--after", "first", input=text)
    second = lm.restore("second")
    assert_equal(numbers(second), numbers(lm.read(2 * text.decode())))
    assert (second.parent, second.metadata) == (lm.restore("first").id, {"file": name})


def test_a_corpus_becomes_a_store_after_a_true_forecast(command, lm):
    lm.read("context").save("before")
    notes = command(*JOB, "--every=1000", "--after=before").stderr
    assert_whole(lm, 1000, after="before")
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(numbers(lm.read(""))))
    assert f"Expecting 9 states of {size / 1000:.2f}kB: about {9 * size / 1000:.1f}kB" in notes
    assert "7 rows (0 failed), 3,306 tokens, 9 states" in notes
    assert rj.SnapshotStore("store")["in.jsonl:2"].metadata == {"file": "in.jsonl", "row": 2, "id": "d2"}


def test_chosen_layers_ids_as_keys_and_kept_fields(command, lm):
    Path("in.csv").write_text("Text;id;label\none;007;a\ntwo;../x;b\n")
    command("read", "in.csv", "--store=store", "--layers", "-1", "--id-keys", "--keep-field=label")
    store = rj.SnapshotStore("store")
    assert [(item.key, item.metadata["label"]) for item in store.listing()] == [("007", "a"), ("../x", "b")]
    assert_equal(store["../x"].state.layers[1], lm.read("two").state.layers[1])
    assert (store.layers, store["007"].state.layers[0]) == ((1,), None)


@pytest.mark.parametrize("interval", [0, 10])
def test_bad_rows_are_listed_and_take_no_ones_place(command, lm, monkeypatch, interval):
    monkeypatch.setattr(corpus, "SAVE_EVERY_SECONDS", interval)
    rows = [{"id": "a", "text": "x"}, "{oops", {"id": "a", "text": "longer"}, {"text": "no id"}]
    jsonl(Path("in.jsonl"), [*rows, {"id": "b", "text": [999]}, {"id": "c", "text": "y"}])
    for _ in range(2):
        assert "6 rows (4 failed)" in command(*JOB, "--id-keys", "--every=2", status=3).stderr
    errors = list(map(json.loads, Path("store/read-job/errors.jsonl").read_text().splitlines()))
    assert [error["row"] for error in errors] == [1, 2, 3, 4]
    assert all(w in e["error"] for w, e in zip(["line 2", "row 0", "no id", "999"], errors, strict=True))
    store = rj.SnapshotStore("store")
    assert list(store) == ["a", "c"]
    assert_equal(numbers(store["a"]), numbers(lm.read("x")))


def test_a_state_that_is_not_finite_is_a_failed_row(command, lm):
    state = jax.tree.map(lambda leaf: leaf * np.nan, lm.read("").state)
    lm.snapshot(state).save("bad")
    assert "7 failed" in command(*JOB, "--after=bad", status=3).stderr
    assert not rj.SnapshotStore("store")


@pytest.mark.parametrize("every", [None, 700])
def test_a_job_resumes_inside_a_document(command, lm, steps, every):
    if every is None and lm._reader.replicas.tuning.is_parallel:
        pytest.skip("an accelerator reads the whole document in one step")
    job = *JOB, *([f"--every={every}"] if every else [])

    def of_the_long_one(steps):
        own = (s for step in steps for s in step.segments if len(s.request.prompt.ids) > len(TEXTS[1]))
        return sum(segment.end - segment.begin for segment in own)

    lost = 0
    for count in (4, 2):
        stop_after(count, command, *job)
        lost += of_the_long_one(steps[-1:])  # The step that was on the device.
    assert 1000 < of_the_long_one(steps) - lost < len(TEXTS[1])
    assert "3,306 tokens" in command(*job, "--mode=rnn").stderr
    assert of_the_long_one(steps) - lost == len(TEXTS[1]) + 1  # Each token once, and the start token.
    assert_whole(lm, every)
    before = files_in(Path("store"))
    assert "nothing was done" in command(*job).stderr
    assert files_in(Path("store")) == before


def test_a_changed_job_is_refused_by_name_until_it_is_overwritten(command, lm, other_lm):
    stop_after(2, command, *JOB)
    rj.save_model(other_lm.model, "other.safetensors")
    lm.read("x").save("before")
    for more, message in (
        (["--every=5"], r"every \(was None, now 5\)"),
        (["--layers=0"], "layers"),
        (["--id-keys"], "id-keys"),
        (["--after=before"], "the snapshot"),
        (["-m", "other.safetensors"], "weights"),
    ):
        with pytest.raises(rj.RWKVError, match=message):
            command(*JOB, *more)
    jsonl(Path("in.jsonl"), [{"text": "new"}])
    with pytest.raises(rj.RWKVError, match="content of the input"):
        command(*JOB)
    command(*JOB, "--overwrite", "--layers=0")
    command(*JOB, "--overwrite")
    assert_whole(lm, texts=["new"])


def test_a_store_of_ones_own_is_left_alone_and_an_emptied_one_is_noticed(command, lm):
    (store := rj.SnapshotStore("store"))["mine"] = lm.read("x")
    with pytest.raises(rj.RWKVError, match="no reading job wrote"):
        command(*JOB)
    with pytest.raises(rj.RWKVError, match="no layer 2"):
        command(*JOB, "--overwrite", "--layers=2")
    assert list(store) == ["mine"]
    command(*JOB, "--overwrite")
    store.clear()
    with pytest.raises(rj.RWKVError, match="was emptied"):
        command(*JOB)


def test_a_lost_batch_or_key_is_named(command):
    command(*JOB, "--every=100")
    (batch,) = Path("store").glob("batch-*")
    batch.rename("aside")
    with pytest.raises(rj.RWKVError, match=f"{batch.name} is missing or damaged"):
        command(*JOB, "--every=100")
    Path("aside").rename(batch)
    del rj.SnapshotStore("store")["in.jsonl:0"]
    with pytest.raises(rj.RWKVError, match="has lost 1 of its"):
        command(*JOB, "--every=100")


def test_the_old_states_stay_until_the_new_ones_are_whole(command, lm):
    command(*JOB, "--every=300")
    stop_after(0, command, *JOB, "--overwrite")
    with pytest.raises(rj.RWKVError, match="belongs to another job"):
        command(*JOB, "--every=7")
    stop_after(2, command, *JOB)
    assert_whole(lm, 300)
    assert "after resuming" in command(*JOB).stderr
    assert_whole(lm)
    assert [path.name for path in Path("store").rglob("*") if path.name.startswith(("batch-", "next"))] == []


def test_damaged_progress_is_found_and_the_rows_are_read_again(command, lm):
    stop_after(2, command, *JOB)
    progress = Path("store/read-job/progress")
    progress.write_bytes(progress.read_bytes()[:-2000] + bytes(2000))
    with pytest.warns(UserWarning, match="damaged"):
        command(*JOB)
    assert_whole(lm)


def test_a_job_that_cannot_fit_is_refused_before_it_begins(command, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(rj.RWKVError, match="will not fit"):
        command(*JOB)
    assert not rj.SnapshotStore("store")


def test_an_input_that_changes_while_it_is_read_is_refused(command, source, monkeypatch):
    size = corpus.Corpus.size
    monkeypatch.setattr(corpus.Corpus, "size", lambda self: (size(self), jsonl(source, [{"text": "a"}]))[0])
    with pytest.raises(rj.RWKVError, match="changed while the job was running"):
        command(*JOB)


def test_standard_input_and_a_store_inside_the_input_folder(command, source):
    command("read", "-", "--store=a/piped", input=source.read_text())
    assert list(rj.SnapshotStore("a/piped"))[-1] == "-:6"
    shutil.rmtree("a")
    command("read", ".", "--store=store", "--every=100")
    assert "nothing was done" in command("read", ".", "--store=store", "--every=100").stderr


@pytest.mark.parametrize("calls", [0, 3, 6, 11])
def test_a_full_disk_is_an_error_and_loses_nothing(command, lm, monkeypatch, calls):
    left, sync = iter(range(calls)), os.fsync

    def failing(descriptor):
        if next(left, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        sync(descriptor)

    with monkeypatch.context() as patch, pytest.raises(rj.RWKVError, match="No space"):
        patch.setattr(corpus, "SAVE_EVERY_SECONDS", 0)
        patch.setattr(os, "fsync", failing)
        command(*JOB)
    command(*JOB)
    assert_whole(lm)


def test_kill_9_loses_nothing_and_a_second_job_is_refused(command, lm, checkpoint):
    texts = random_ids(range(150))
    jsonl(Path("in.jsonl"), [{"text": ids} for ids in texts])
    program = stalling_after(100, "rwkv_jax.jobs.reading.journal.ReadJournal.save_progress")
    with subprocess.Popen([*program, *JOB, "-m", checkpoint, "--dtype=float32"]) as process:
        try:
            while len(rj.SnapshotStore("store")) < 3:
                assert process.poll() is None
                time.sleep(0.01)
            with pytest.raises(rj.RWKVError, match="Another job"):
                command(*JOB, "--overwrite")
        finally:
            process.kill()
    assert "after resuming" in command(*JOB).stderr
    assert_whole(lm, texts=texts)


@pytest.mark.parametrize("version", [1, 2])
def test_a_job_of_each_format_resumes(command, monkeypatch, tmp_path, version):
    monkeypatch.chdir(shutil.copytree(FROZEN / f"read-job-v{version}", tmp_path / "job"))
    model = FROZEN / "model-v1.safetensors"
    assert "Expecting 3 more states" in command(*JOB, "--every=20", model=model).stderr
    texts = [json.loads(line)["text"] for line in Path("in.jsonl").read_text().splitlines()]
    assert_whole(rj.load(model, dtype="float32"), 20, texts)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["in.jsonl"], "either -o"),
        (["in.jsonl", "-o", "s"], "several rows"),
        (["in.jsonl", "in.jsonl", "-o", "s"], "2 input files"),
        (["in.jsonl", "-o", "s", "--every=2"], "go with --store"),
        (["in.jsonl", "-o", "."], "left alone"),
        (["in.jsonl", "--store=."], "not a store"),
        (["in.jsonl", "--store=s", "--layers=a"], "commas"),
        (["in.jsonl", "--store=s", "--text-field=body"], "fields found"),
    ],
)
def test_mistakes_are_named_before_the_model_is_looked_for(command, arguments, message):
    with pytest.raises(rj.RWKVError, match=message):
        command("read", *arguments, model="absent.pth")
    assert [path.name for path in Path().iterdir()] == ["in.jsonl"]


def test_a_store_in_bfloat16_stays_so_when_it_is_overwritten(command, lm):
    rj.SnapshotStore("store", dtype="bfloat16")["old"] = lm.read("a")
    command(*JOB, "--overwrite")
    assert (len(store := rj.SnapshotStore("store")), store.dtype) == (len(TEXTS), "bfloat16")
