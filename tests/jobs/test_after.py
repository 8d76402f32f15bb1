"""Scoring after a snapshot, and `lm.score_choices`."""

import numpy as np
import pytest

import rwkv_jax as rj
from tests import oracle
from tests.checks import assert_equal, random_ids, tokens_in
from tests.jobs.test_files import LANES, jsonl, read
from tests.jobs.test_resume import TEXTS, stop_after


def wanted(tensors, before, text):
    return oracle.logprobs(tensors, [0, *before, *text])[len(before) :]


@pytest.mark.parametrize("shape", [{}, LANES])
def test_the_order_is_snapshot_context_text(lm, tensors, shape):
    texts = random_ids([1, 0, 2, 40, 150, 7, 1, 30])
    earlier = [[], [1, 2, 3], [1, 2, 3], [4], [], [5, 6], [4], [4]]
    contexts = [[], [9], [], [], [9, 9], [8], [7], []]
    after = [lm.read(ids) if ids else None for ids in earlier]
    scores = lm.score(texts, contexts=contexts, after=after, **shape)
    expected = [wanted(tensors, a + c, t) for a, c, t in zip(earlier, contexts, texts, strict=True)]
    assert_equal(scores.token_logprobs, expected)
    assert_equal(scores.logprob, np.array([each.sum() for each in expected]))
    assert scores.n_tokens.tolist() == list(map(len, texts))


def test_greedy_counts_the_token_that_the_snapshot_predicts(lm):
    snapshot = lm.read("context")
    best = lm.generate("", after=snapshot, temperature=0, max_tokens=3, end_ids=()).tokens
    other = [(best[0] + 1) % 256]
    other += lm.generate(other, after=snapshot, temperature=0, max_tokens=2, end_ids=()).tokens
    scores = lm.score([best, best[:1], other, other[:1]], after=snapshot)
    assert scores.greedy.tolist() == [True, True, False, False]


def test_a_state_without_logits_reads_the_start_token(lm, tensors):
    state = lm.read("x").state
    assert_equal(lm.score("ab", after=lm.snapshot(state)).token_logprobs, [wanted(tensors, [120, 0], b"ab")])
    scores = lm.score("ab", after=lm.snapshot(state), start_token=False)
    assert_equal(scores.token_logprobs, [wanted(tensors, b"xa", b"b")])


def test_choices_are_scored_with_one_reading_of_each_context(lm, tensors, steps):
    contexts, choices = ["The sky is", "", "Grass"], [[" blue", " green", ""], ["a"], [" grows", "!"]]
    results = lm.score_choices(contexts, choices)
    assert tokens_in(steps) == len("".join(contexts)) + sum(len("".join(own)) for own in choices)
    for context, own, scores in zip(contexts, choices, results, strict=True):
        assert_equal(scores.token_logprobs, [wanted(tensors, context.encode(), c.encode()) for c in own])
    shared = lm.score_choices(" is", [" blue", " green", ""], after=lm.read("The sky"))
    assert_equal(shared.logprob, results[0].logprob)
    with pytest.raises(rj.RWKVError, match="3 lists of choices for 2 contexts"):
        lm.score_choices(contexts[:2], choices)


@pytest.mark.parametrize("steps", [1, 9])
def test_a_job_resumes_only_after_the_same_snapshot(lm, tmp_path, steps):
    source, out = jsonl(tmp_path / "in.jsonl", [{"text": ids} for ids in TEXTS]), tmp_path / "s.parquet"
    lm.read("context").save(tmp_path / "snapshot")
    stop_after(steps + 2, lm, source, out, after=tmp_path / "snapshot", token_logprobs=True)
    for after in (None, lm.read("another")):
        with pytest.raises(rj.RWKVError, match="the snapshot that the texts follow"):
            lm.score_files(source, out, after=after, token_logprobs=True)
    lm.score_files(source, out, after=lm.restore(tmp_path / "snapshot"), token_logprobs=True)
    scores = lm.score(TEXTS, contexts="context")
    assert_equal([np.array(row["token_logprobs"]) for row in read(out)], scores.token_logprobs)
    assert_equal(np.array([row["logprob"] for row in read(out)]), scores.logprob)
