"""Files as people save them, in a folder as people name it, give what the clean files give."""

import csv
import json
import os
import shutil
import sys
from pathlib import Path

import httpx
import numpy as np
import pytest

import rwkv_jax as rj
from rwkv_jax.serving.config import read_config
from rwkv_jax.serving.loading import load_served
from rwkv_jax.serving.server import in_background
from rwkv_jax.serving.service import Service
from rwkv_jax.training import run

IDS = ["007", "007", "=1+1", "8"]
TEXTS = [" Café; déjà vu ", 'She said "no",\r\nand left.', "e\u0301\u00a0\t", "12"]
SAVED = {
    "Excel é.CSV": '\ufeffReviews 2024;\r\n;\r\nID;Text\r\n007;" Café; déjà vu "\r\n;\r\n'
    '007;"She said ""no"",\r\nand left."\r\n=1+1;e\u0301\u00a0\t\r\n8;12\r\n;\r\n\r\n',
    "lignes (1).jsonl": "\ufeff"
    + "".join(json.dumps({"id": i, "text": t}) + "\r\n\r\n" for i, t in zip(IDS, TEXTS, strict=True)),
}


@pytest.fixture
def folder(tmp_path, checkpoint):
    (folder := tmp_path / "Mes données [50%] #1").mkdir()
    for name, content in SAVED.items():
        (folder / name).write_bytes(content.encode())
    shutil.copy(checkpoint, folder / "modèle 1.pth")
    # The ids of the tokenizer "bytes".
    lines = [f"{byte or 255} {bytes([byte])!r} 1" for byte in range(255)]
    (folder / "vocab é.txt").write_text("\n".join(lines) + "\n", encoding="utf-8-sig", newline="\r\n")
    return folder


def from_notepad(path, text):
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    return path


@pytest.mark.parametrize("name", SAVED)
def test_scoring(command, lm, folder, name):
    options = "--tokenizer", folder / "vocab é.txt", "-o", (out := folder / "résultats 1.csv")
    command("score", folder / name, *options, model=folder / "modèle 1.pth")
    with out.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [(row["id"], Path(row["file"]).name) for row in rows] == [
        (id_, name) for id_ in ("007", "007", "'=1+1", "8")
    ]
    np.testing.assert_allclose([float(row["logprob"]) for row in rows], lm.score(TEXTS).logprob, rtol=1e-5)


@pytest.mark.parametrize("name", SAVED)
def test_training_gets_the_same_tokens(folder, monkeypatch, name):
    found = []
    monkeypatch.setattr(run, "_run", lambda *arguments: found.append(arguments))
    text = f"""output = '{folder / "essai é"}'
        [model]
        source = '{folder / "modèle 1.pth"}'
        tokenizer = '{folder / "vocab é.txt"}'
        [data]
        train = '{folder / name}'"""
    rj.train(from_notepad(folder / "réglages.toml", text))
    ids = np.fromfile(next(folder.rglob("train.ids")), "<u2")
    assert len(found) == 1 and bytes(ids.tolist()) == "".join(TEXTS).encode()


def test_snapshots_and_stores(lm, folder):
    snapshot = lm.read(TEXTS[0])
    snapshot.save(folder / "état 1")
    rj.SnapshotStore(folder / "états ?").update(dict.fromkeys(map(str, range(70)), snapshot))
    assert lm.restore(folder / "état 1").id == rj.SnapshotStore(folder / "états ?")["69"].id == snapshot.id


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems have no such names.")
def test_a_folder_whose_name_is_not_utf8(lm, folder):
    folder = folder.rename(folder.with_name(os.fsdecode("données".encode("latin-1"))))
    for _ in range(2):  # The second time, it finds the output finished.
        assert lm.score_files(folder / "Excel é.CSV", folder / "out.parquet").rows == len(TEXTS)
    with pytest.raises(rj.RWKVError, match="is not UTF-8"):
        lm.read(TEXTS[0]).save(folder / "state")


def test_serving(lm, folder, monkeypatch):
    async def skip_warming(service):
        service.warm = True

    monkeypatch.setattr("rwkv_jax.serving.server.warm_up", skip_warming)
    text = f"""[model]
        path = '{folder / "modèle 1.pth"}'
        dtype = "float32"
        max_concurrency = 4
        max_chunk_count = 64
        [tokenizer]
        path = '{folder / "vocab é.txt"}'
        [server]
        port = 0"""
    config = read_config(from_notepad(folder / "réglages.toml", text))
    with in_background(Service(load_served(config), config)) as url:
        reply = httpx.post(f"{url}/v1/score", json={"input": TEXTS}, timeout=60, trust_env=False).json()
    assert reply["model"] == "modèle 1.pth"
    np.testing.assert_allclose([row["logprob"] for row in reply["data"]], lm.score(TEXTS).logprob, rtol=1e-5)
