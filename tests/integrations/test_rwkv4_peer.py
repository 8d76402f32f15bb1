"""RWKV-4 against the real package, which takes another process: it picks its classes on import."""

import json
import os
import runpy
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from rwkv_jax.checkpoints.convert import convert
from tests.checks import assert_equal

SCRIPT = """
import copy, json, sys
from PACKAGE.model import RWKV

model, (context, questions) = RWKV(sys.argv[1], "cpu fp32", verbose=False), json.loads(sys.argv[2])
read, answers = model.forward(list(context.encode()), None)[1], []
for question in questions:
    state, answer = copy.deepcopy(read), b""
    logits, _ = model.forward(list(question.encode()), state)
    while len(answer) < 12 and not answer.endswith(b"\\n") and logits.argmax() != 0:
        answer += bytes([int(logits.argmax())])
        logits, _ = model.forward([answer[-1]], state)  # It counts on the list being updated.
    answers.append(answer.rstrip(b"\\n").decode(errors="replace"))
result = answers, logits.tolist(), [entry.tolist() for entry in state]
print(json.dumps(result))
"""


@pytest.mark.skipif(
    not (all(map(find_spec, ("rwkv", "torch"))) or os.environ.get("RWKV_JAX_REQUIRE_PEER")),
    reason="needs rwkv and torch",
)
def test_reading_a_context_once(data, tmp_path, monkeypatch, capsys):
    # The package applies the first norm in the file's dtype.
    file = str(convert(data / "models/v4-random.pth", tmp_path / "v4.pth", dtype="float32"))
    example = runpy.run_path(Path(__file__).parents[2] / "examples/context_once.py")
    monkeypatch.setattr(sys, "argv", ["example", file, "--days=3"])
    example["main"]()
    printed = capsys.readouterr().out

    arguments = [file, json.dumps(example["ledger"](3))]
    command = [sys.executable, "-c", SCRIPT.replace("PACKAGE", "rwkv"), *arguments]
    run = subprocess.run(command, env=os.environ | {"RWKV_V7_ON": "0"}, stdout=subprocess.PIPE, check=True)
    answers, *numbers = json.loads(run.stdout.splitlines()[-1])
    assert all(answers)
    assert printed.splitlines()[:8] == [
        f"{item:8} {text!r}" for item, text in zip(example["ITEMS"], answers, strict=True)
    ]

    monkeypatch.setattr(sys, "argv", ["script", *arguments])
    exec(SCRIPT.replace("PACKAGE", "rwkv_jax.integrations.rwkv"), ours := {})
    assert ours["answers"] == answers
    assert_equal([ours["logits"], *ours["state"]], list(map(np.array, [numbers[0], *numbers[1]])))
