import numpy as np
import pyarrow.parquet as pq
import pytest

import rwkv_jax as rj
from rwkv_jax.checkpoints.sources import DEMO


@pytest.fixture(scope="module")
def demo():
    return rj.load(dtype="float32")


def test_it_is_small_and_never_changes(demo):
    assert DEMO.stat().st_size < 12e6
    assert demo.fingerprint == "d8b0afae9635b91ada400dd0a4eea47d"  # Users' snapshots hold it.
    text = "Two  lines,\r\n\t猫 and ▁ 🙂 "
    assert demo.tokenizer.decode(demo.tokenizer.encode(text)) == text


def test_it_predicts_a_novel_that_it_has_not_read(optimised, demo, data):
    text = pq.read_table(data / "text/novels_valid.parquet")["text"][1].as_py()[:40_000]
    scores = demo.score(text)
    early, late = (part.mean() for part in np.array_split(scores.token_logprobs[0], 2))
    assert scores.bits_per_byte[0] < 1.5 and late > early - 0.1


def test_the_chat_says_that_it_is_no_assistant(command):
    with pytest.warns(UserWarning, match="Victorian prose, and is no assistant"):
        command("chat", model=None, input="")
