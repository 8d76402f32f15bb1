"""The scorer that data frameworks pickle and call."""

import json
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas
import pyarrow as pa
import pytest

import rwkv_jax as rj
from rwkv_jax.integrations import batch_scorer
from tests.data.samples import CALLING, CALLING_TEXTS

TEXTS = ["One.", "", "Three, é", "Four " * 5, "5", "Six"]

MAP = """
import json, os, sys
import datasets, rwkv_jax as rj
from rwkv_jax.integrations import batch_scorer

def noted(*arguments, load=batch_scorer.load, **options):
    os.write(1, f"{os.getpid()}\\n".encode())
    return load(*arguments, **options)

batch_scorer.load = noted
scorer, texts = rj.BatchScorer(sys.argv[1], dtype="float32"), json.loads(sys.argv[2])
table = datasets.Dataset.from_dict({"text": texts})
print(json.dumps(table.map(scorer, batched=True, batch_size=2, num_proc=2).to_dict()), flush=True)

# Once the parent has used JAX, a forked worker must refuse rather than hang.
import jax
jax.devices()
try:
    table.map(scorer, batched=True, num_proc=2)
except rj.RWKVError as error:
    print(error)
"""


def test_datasets_maps_it_over_two_processes_that_each_load_once(checkpoint, lm, tmp_path):
    pytest.importorskip("datasets")
    result = subprocess.run(
        [sys.executable, "-c", MAP, checkpoint, json.dumps([*TEXTS, None])],
        env=os.environ | {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1", "JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    *loads, table, refusal = result.stdout.splitlines()
    columns = json.loads(table)
    assert (len(loads), len(set(loads)), "spawn" in refusal) == (2, 2, True)
    np.testing.assert_allclose(columns["logprob"], [*lm.score(TEXTS).logprob, np.nan], rtol=1e-5)
    assert (columns["text"], list(map(bool, columns["error"]))) == ([*TEXTS, None], [False] * 6 + [True])


def run_recipe(word, checkpoint, **names):
    """The manual's example that has this word, and what it calls `scored`."""
    page = (Path(__file__).parents[2] / "docs" / "clusters.md").read_text(encoding="utf-8")
    (code,) = [code for code in re.findall(r"```py\n(.*?)```", page, re.DOTALL) if word in code]
    exec(code, names := names | {"scorer": rj.BatchScorer(checkpoint, dtype="float32")})
    return names["scored"]


def test_the_manuals_lines_for_spark(checkpoint, lm, tmp_path, monkeypatch):
    sql = pytest.importorskip("pyspark.sql", reason="needs pyspark and Java, which no extra installs")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYSPARK_PYTHON", sys.executable)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(Path(__file__).parents[2]), *sys.path]))
    for name in ("SPARK_LOCAL_IP", "SPARK_LOCAL_HOSTNAME"):
        monkeypatch.setenv(name, "127.0.0.1")
    settings = {
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.ui.enabled": False,
    }
    with sql.SparkSession.builder.master("local[1]").config(map=settings).getOrCreate() as spark:
        frame = spark.createDataFrame(list(enumerate([*TEXTS, None])), "id long, text string")
        *rows, bad = run_recipe("mapInPandas", checkpoint, frame=frame).collect()
    assert ([row.text for row in rows], bad.id, "missing" in bad.error) == (TEXTS, 6, True)
    np.testing.assert_allclose([row.logprob for row in rows], lm.score(TEXTS).logprob, rtol=1e-5)


def test_each_kind_of_batch_scores_as_the_model_does(checkpoint, lm, monkeypatch):
    monkeypatch.setattr(batch_scorer, "_models", {})
    scorer = rj.BatchScorer(checkpoint, dtype="float32", text_field="body", context_field="before")
    wanted, columns = lm.score(TEXTS, contexts="So: "), {"body": TEXTS, "before": ["So: "] * 6}
    for batch in (columns, {name: np.array(x) for name, x in columns.items()}, pandas.DataFrame(columns)):
        got = pickle.loads(pickle.dumps(scorer))(batch)
        for name, column in wanted.to_pandas().items():
            np.testing.assert_allclose(got[name], column, rtol=1e-4)
    got = rj.BatchScorer(checkpoint, dtype="float32", max_tokens=2)(["One.", [1, 999], 5, [7]])
    assert (got["n_tokens"].tolist(), "999" in got["error"][1]) == ([2, 0, 0, 1], True)
    assert (len(batch_scorer._models), len(pickle.dumps(scorer)) < 1000) == (1, True)


def test_conversations_from_arrow_score_as_their_texts_do(checkpoint, lm):
    scorer, table = rj.BatchScorer(checkpoint, dtype="float32"), pa.Table.from_pylist(CALLING)
    for batch in (table.to_pydict(), table.to_pandas(), pandas.DataFrame(CALLING)):
        np.testing.assert_allclose(scorer(batch)["logprob"], lm.score(CALLING_TEXTS).logprob, rtol=1e-4)


def test_texts_follow_a_merged_tuned_state(lm, tmp_path, monkeypatch):
    monkeypatch.setattr(batch_scorer, "_models", {})
    tuned = rj.merge_state(lm.model, lm.read("A state to tune.").state)
    rj.save_model(tuned, path := tmp_path / "tuned.safetensors", tokenizer=lm.tokenizer)
    wanted = rj.LanguageModel(tuned, lm.tokenizer).score(TEXTS).logprob
    np.testing.assert_allclose(rj.BatchScorer(path, dtype="float32")(TEXTS)["logprob"], wanted, rtol=1e-5)


def test_new_weights_give_new_scores_and_no_column_is_lost(lm, other_lm, tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(batch_scorer, "_models", {})
    own = {"text": TEXTS, "perplexity": list(range(6)), "error": list("abcdef")}
    datasets.Dataset.from_dict(own).save_to_disk(tmp_path / "saved")
    scorer, fingerprints = rj.BatchScorer(path := tmp_path / "m.safetensors", dtype="float32"), []
    for each in (lm, other_lm):
        rj.save_model(each.model, path)
        for _ in range(2):
            scored = datasets.load_from_disk(tmp_path / "saved").map(scorer, batched=True)
            fingerprints.append(scored._fingerprint)
        found = scored.to_dict()
        np.testing.assert_allclose(found["logprob"], each.score(TEXTS).logprob, rtol=1e-5)
        assert (found["input_perplexity"], found["input_error"]) == (own["perplexity"], own["error"])
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]


def test_mistakes_are_named_before_a_model_is_loaded():
    with pytest.raises(rj.RWKVError, match="dtpye"):
        rj.BatchScorer("absent", dtpye="float32")
    with pytest.raises(rj.RWKVError, match="batched=True"):
        rj.BatchScorer("absent")({"text": "One row."})
    with pytest.raises(rj.RWKVError, match="no field 'text'"):
        rj.BatchScorer("absent")({"body": ["One row."]})
