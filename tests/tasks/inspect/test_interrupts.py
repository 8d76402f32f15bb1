"""Long work shows its progress, and Ctrl-C leaves the model and its snapshots as they were."""

import io
import sys

import pytest
from tqdm import tqdm

from rwkv_jax.display import progress
from tests.checks import assert_identical, numbers

WORK = {
    "Scoring": lambda lm, doc: lm.score("a" * 40, after=doc).logprob,
    "Reading": lambda lm, doc: numbers(lm.read("a" * 40, after=doc)),
    "Generating": lambda lm, doc: lm.generate("", after=doc, max_tokens=4, seed=0, end_ids=[]).logprobs,
    "Searching": lambda lm, doc: lm.generate("", after=doc, max_tokens=4, beams=2, end_ids=[]).logprobs,
    "Tracing": lambda lm, doc: numbers(lm.trace("a" * 40, after=doc).snapshot),
}


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("label", WORK)
def test_work_shows_a_bar_and_can_be_interrupted(lm, label, monkeypatch):
    doc = lm.read("Once")
    wanted, show = WORK[label](lm, doc), progress.TokenBar.show

    def interrupted(bar, *arguments):
        show(bar, *arguments)
        if bar._bar.desc == label:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(sys, "stderr", terminal := Terminal())
        patch.setattr(progress, "tqdm", lambda **settings: tqdm(**settings | {"delay": 0}))
        patch.setattr(progress.TokenBar, "show", interrupted)
        WORK[label](lm, doc)
    assert f"{label}: " in terminal.getvalue()
    assert "\x1b[A" not in terminal.getvalue()  # A notebook would print it.
    assert_identical(WORK[label](lm, doc), wanted)
