import dataclasses
import re
from pathlib import Path

import numpy as np
import pytest

import rwkv_jax as rj
from tests import oracle

TEXT = "It was the best of times, it was the worst of times, it was the age of wisdom."


@pytest.fixture
def report(command):
    def run(*options, status=0):
        Path("page.txt").write_text(TEXT)
        lines = command("check", "--text=page.txt", *options, status=status).stdout.splitlines()
        return {line[:14].strip(): line[15:] for line in lines}

    return run


def test_a_sound_model_passes(report, tensors, lm):
    rows = report()
    bits = -np.sum(oracle.logprobs(tensors, [0, *TEXT.encode()])) / np.log(2) / len(TEXT)
    assert float(rows["float32 scan"].split()[0]) == pytest.approx(bits, abs=1e-4)
    for name in ("mode rnn", "mode parallel", "mode auto", "split", "decoding", "restored"):
        assert rows[name].startswith("ok"), rows
    assert re.match("skipped .*cannot run", rows["mode pallas"])
    assert (rows["result"], rows["fingerprint"]) == ("all held", lm.fingerprint)
    assert rows["model"].startswith("random.pth: ")


def test_a_wrong_result_and_a_crash_are_reported(report, monkeypatch):
    def forgetful(self, path, restore=rj.LanguageModel.restore):
        snapshot = restore(self, path)
        return dataclasses.replace(snapshot, state=rj.State.mix([snapshot.state], [0.5]))

    monkeypatch.setattr(rj.LanguageModel, "restore", forgetful)
    monkeypatch.setattr(rj.LanguageModel, "generate", lambda *_, **__: 1 / 0)
    assert report("--mode=rnn", status=1)["result"] == "FAILED: decoding, restored"
    monkeypatch.setattr(rj, "token_logprobs", lambda *x, real=rj.token_logprobs: real(*x) + 3e-4)
    assert report("--mode=rnn", status=1)["result"] == "FAILED: mode rnn, split, decoding, restored"


def test_a_text_that_is_too_short_is_refused(command):
    Path("short.txt").write_text("Hello")
    with pytest.raises(rj.RWKVError, match="has 5 tokens"):
        command("check", "--text=short.txt")
