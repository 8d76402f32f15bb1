"""Whole runs, from a config to a result."""

import gzip
import json
import shutil
import subprocess
import time
from pathlib import Path

import jax
import numpy as np
import pandas
import pytest

import rwkv_jax as rj
from rwkv_jax.training import settings
from rwkv_jax.training.step import Stepper
from tests.checks import assert_equal, assert_identical
from tests.jobs.stopping import stalling_after
from tests.jobs.test_files import jsonl
from tests.snapshots.samples import FROZEN, ROOT, files_in
from tests.training.test_batches import write_binidx

TEXTS = [f"The {a} sat on the {b}.\n" for a in ("cat", "dog", "hen") for b in ("mat", "log", "pen")]
NEW = {"layers": 1, "width": 16, "head_size": 8, "vocab_size": 300, "tokenizer": "learn", "dtype": "float32"}


def config(output="run", model=NEW, **changes):
    tables = {
        "model": model,
        "data": {"train": "in.jsonl", "valid": "in.jsonl", "context": 8, "carry_state": True},
        "train": {"steps": 30, "batch_size": 4, "validate_every": 10},
        "optimizer": {"learning_rate": 0.02},
    }
    return {"output": output} | {
        name: tables.get(name, {}) | changes.get(name, {}) for name in tables.keys() | changes.keys()
    }


def write_toml(tables):
    lines = [f"output = {json.dumps(tables['output'])}"]
    for name in tables.keys() - {"output"}:
        lines += [f"[{name}]", *(f"{key} = {json.dumps(value)}" for key, value in tables[name].items())]
    Path("run.toml").write_text("\n".join(lines), encoding="utf-8-sig", newline="\r\n")
    return "run.toml"


def losses(folder):
    return pandas.read_csv(Path(folder, "metrics.csv")).drop(columns="tokens_per_second")


@pytest.fixture(autouse=True)
def corpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    jsonl(Path("in.jsonl"), [{"text": text, "ask": text[:7], "answer": text[7:]} for text in TEXTS])


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        jsonl(Path("in.jsonl"), [{"text": text, "ask": text[:7], "answer": text[7:]} for text in TEXTS])
        return rj.train(config())


def test_a_new_model_learns_and_loads_with_its_tokenizer(unbroken):
    figures, lm = losses(unbroken.path.parent), rj.load(unbroken.path.parent, dtype="float32")
    assert list(figures.step) == list(range(1, 31)) and list(figures.dropna().step) == [10, 20, 30]
    assert (
        unbroken.valid_loss == pytest.approx(figures.valid_loss.iloc[-1])
        and unbroken.loss < figures.loss[0] / 2
    )
    assert lm.tokenizer.decode(ids := lm.tokenizer.encode(TEXTS[0])) == TEXTS[0] and len(ids) < 16
    assert lm.score(TEXTS).perplexity.max() < 20
    assert (unbroken.path.parent / "loss.png").read_bytes().startswith(b"\x89PNG")


def test_killed_and_started_again_it_gives_the_unbroken_runs_losses_and_weights(unbroken):
    file = write_toml(config(train={"save_seconds": 0}))
    program = stalling_after(25, "rwkv_jax.training.step.Stepper.step")
    with subprocess.Popen([*program, "train", file]) as process:
        try:
            while not Path("run/metrics.csv").exists() or Path("run/metrics.csv").read_text().count("\n") < 6:
                assert process.poll() is None
                time.sleep(0.01)
            with pytest.raises(rj.RWKVError, match="Another job"):
                rj.train(file, overwrite=True)
        finally:
            process.kill()
    assert not Path("run/model.safetensors").exists()
    resumed = rj.train(config())
    if jax.default_backend() == "cpu":  # A GPU sums the embedding's gradient in no fixed order.
        assert losses("run").equals(losses(unbroken.path.parent))
        assert_identical(rj.load_model(resumed.path), rj.load_model(unbroken.path))
    assert_equal(losses("run").loss.to_numpy(), losses(unbroken.path.parent).loss.to_numpy())


def test_a_finished_run_is_left_alone_and_a_changed_one_is_refused_by_name(unbroken):
    before = files_in(Path(shutil.copytree(unbroken.path.parent, "run")))
    assert rj.train(config(train={"remat": False})).loss == unbroken.loss
    for changes, message in (
        ({"train": {"batch_size": 2}}, r"train.batch_size \(was 4, now 2\)"),
        ({"optimizer": {"learning_rate": 0.1}}, "optimizer.learning_rate"),
        ({"model": NEW | {"tokenizer": "bytes"}}, "the tokenizer"),
    ):
        with pytest.raises(rj.RWKVError, match=message):
            rj.train(config(**changes))
    jsonl(Path("in.jsonl"), [{"text": "other"}])
    with pytest.raises(rj.RWKVError, match="the training data"):
        rj.train(config())
    assert files_in(Path("run")) == before


def test_a_damaged_checkpoint_and_a_folder_of_ones_own_are_refused(unbroken):
    shutil.copytree(unbroken.path.parent, "run")
    Path("run/model.safetensors").unlink()
    (file,) = Path("run/training").glob("arrays-*/weights.embedding/c.*")
    file.write_bytes(b"\xff" + file.read_bytes()[1:])
    with pytest.raises(rj.RWKVError, match="truncated or damaged"):
        rj.train(config())
    with pytest.raises(rj.RWKVError, match="not a training run"):
        rj.train(config("."), overwrite=True)


def test_a_run_never_deletes_what_it_begins_from(unbroken):
    before = files_in(Path(shutil.copytree(unbroken.path.parent, "run")))
    for tables in (
        config(model={"source": "run"}),
        config(model={"source": "run/model.safetensors"}, train={"method": "lora"}),
        config(model=NEW | {"tokenizer": "run/tokenizer.model"}),
        config(model=NEW | {"tokenizer": "run"}),
    ):
        for overwrite in (False, True):
            with pytest.raises(rj.RWKVError, match="would delete it"):
                rj.train(tables, overwrite=overwrite)
    assert files_in(Path("run")) == before


@pytest.mark.filterwarnings("ignore:The earlier run stays")
def test_the_earlier_run_stays_until_the_new_one_is_whole_and_then_only_its_files_go(unbroken):
    shutil.copytree(unbroken.path.parent, "run")
    Path("run/state.pth").write_text("mine")
    Path("cut.jsonl.gz").write_bytes(gzip.compress(b'{"text": "abc"}\n' * 40_000)[:-9])
    before = files_in(Path("run"))
    with pytest.raises(rj.RWKVError, match="truncated"):
        rj.train(config(data={"train": "cut.jsonl.gz"}), overwrite=True)
    assert rj.train(config()).loss == unbroken.loss
    assert files_in(Path("run")) == before
    with pytest.raises(rj.RWKVError, match=r"No run here wrote .*state.pth"):
        rj.train(
            config(model={"source": "demo"}, train={"method": "state"}, data={"carry_state": False}),
            overwrite=True,
        )
    tables = config(model=NEW | {"tokenizer": "bytes"}, train={"steps": 3})
    result = rj.train(tables, overwrite=True)
    assert {file.name for file in Path("run").iterdir()} == {
        "state.pth",
        "training",
        "model.safetensors",
        "metrics.csv",
        "loss.png",
    }
    assert (list(losses("run").step), rj.load(result.path).tokenizer.name) == ([1, 2, 3], "bytes")
    assert (rj.train(tables), len(list(Path("run").rglob("arrays-*")))) == (result, 1)


def test_damaged_ids_are_found_and_made_again(unbroken, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Stepper, "step", lambda *_: 1 / 0)
        rj.train(config())
    ids = Path("run/training/data/train.ids")
    ids.write_bytes(bytes(ids.stat().st_size))
    with pytest.warns(UserWarning, match="damaged"):
        assert_equal(rj.train(config()).loss, unbroken.loss)


def test_accumulating_changes_no_loss(unbroken):
    rj.train(config(train={"accumulate": 2}))
    parts, whole = losses("run"), losses(unbroken.path.parent)
    assert_equal(parts.loss.to_numpy(), whole.loss.to_numpy())
    assert_equal(parts.valid_loss.dropna().to_numpy(), whole.valid_loss.dropna().to_numpy())


def test_too_little_data_or_too_few_steps_is_reported(monkeypatch):
    monkeypatch.setattr(Stepper, "step", lambda _, learning, batch: (learning, 1.0, 1.0))
    with pytest.warns(UserWarning) as caught:
        rj.train(config(data={"context": 64, "valid": []}, train={"steps": None, "batch_size": 16}))
    said = " ".join(str(warning.message) for warning in caught)
    assert "of a batch's 16 rows" in said and "ends at step 1, within its warm-up" in said


def test_a_tokenizer_is_not_learnt_for_ids_of_another():
    write_binidx(Path("ids"), [[5, 0]])
    with pytest.raises(rj.RWKVError, match="binidx holds the ids"):
        rj.train(config(data={"valid": "ids"}))


def test_a_loss_that_is_not_finite_stops_it_and_a_lower_rate_goes_on_from_good_weights(monkeypatch):
    step, count = Stepper.step, iter(range(1, 99))

    def spoiling(*arguments):
        learning, *figures = step(*arguments)
        spoil = np.nan if next(count) == 4 else 1
        return learning._replace(weights=jax.tree.map(lambda x: x * spoil, learning.weights)), *figures

    monkeypatch.setattr(Stepper, "step", spoiling)
    with pytest.raises(rj.RWKVError, match=r"step 5.*nan.*checkpoint of step 3 is kept"):
        rj.train(config(train={"save_seconds": 0}))
    with pytest.warns(UserWarning, match="from step 3 with another optimizer.learning_rate"):
        assert np.isfinite(rj.train(config(optimizer={"learning_rate": 0.01})).loss)
    assert list(losses("run").step) == list(range(1, 31))


@pytest.mark.parametrize("method", ["full", "lora", "state"])
def test_fine_tuning_learns_responses_and_its_result_scores_as_it_validated(checkpoint, lm, method):
    tables = config(
        model={"source": checkpoint, "dtype": "float32"},
        data={"text_field": "answer", "prompt_field": "ask", "context": 64, "carry_state": False},
        train={"method": method, "steps": None, "epochs": 8.0},
        optimizer={"learning_rate": 0.1 if method == "state" else 0.003, "warmup_steps": 9},
    )
    result = rj.train(tables)
    tuned = rj.load(
        result.path if method == "full" else checkpoint,
        dtype="float32",
        lora="run" if method == "lora" else None,
    )

    def loss(lm, after=None):
        answers = [[*text[7:].encode(), 0] for text in TEXTS]
        scores = lm.score(answers, contexts=[text[:7] for text in TEXTS], after=after)
        return -scores.logprob.sum() / scores.n_tokens.sum()

    assert_equal(loss(tuned, result.path if method == "state" else None), result.valid_loss)
    assert (result.valid_loss < loss(lm) - 0.1, result.steps) == (True, 18 if method == "state" else 10)


def test_a_run_in_format_1_resumes(monkeypatch, tmp_path):
    shutil.copy(FROZEN / "model-v1.safetensors", tmp_path)
    monkeypatch.chdir(shutil.copytree(FROZEN / "run-v1", tmp_path / "frozen"))
    steps, step = [], Stepper.step
    monkeypatch.setattr(Stepper, "step", lambda *arguments: steps.append(1) or step(*arguments))
    rj.train("run.toml")
    assert len(steps) == 3
    assert_equal(list(losses("run").loss), json.loads(Path("unbroken-losses.json").read_text()))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"optimizer": {"learning_rat": 1}},
            "unknown key optimizer.learning_rat. Did you mean optimizer.learning_rate",
        ),
        ({"train": {"context": 8}}, "Did you mean data.context"),
        ({"Optimiser": {"clip": 1}}, r"Did you mean optimizer\?"),
        ({"optimizer": {"lr": 1}}, "Did you mean optimizer.learning_rate"),
        ({"model": NEW | {"quantize": "nf4"}}, "keys there are model.source, model.tokenizer"),
        ({"train": {"steps": "30"}}, "train.steps is '30'"),
        ({"train": {"method": "LoRA"}}, "'full', 'lora', 'state' or 'attention'"),
        ({"train": {"method": "lora"}}, "Give model.source"),
        ({"train": {"epochs": 1}}, "not both"),
        ({"train": {"accumulate": 3}}, "must divide"),
        ({"lora": {"rank": 4}}, "no effect"),
        ({"model": NEW | {"source": "x.pth"}}, "not both"),
        ({"model": NEW | {"width": 20}}, "multiple of head_size"),
        ({"model": NEW | {"mode": "fast"}}, "no mode"),
        ({"model": {"source": "absent.pth"}}, "does not exist"),
        ({"data": {"text_field": "body"}}, "fields found"),
        ({"data": {"train": "-"}}, "is a stream"),
        ({"data": {"train": []}}, "data.train"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_config_is_named_and_writes_nothing(changes, message):
    with pytest.raises(rj.RWKVError, match=message):
        rj.train(config(**changes))
    assert not Path("run").exists()


@pytest.mark.parametrize("file", sorted(ROOT.glob("configs/train/*.toml")), ids=lambda file: file.name)
def test_the_example_configs_are_valid(file):
    assert settings.read_settings(file).output.startswith("runs/")
