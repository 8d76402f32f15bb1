"""`lm.score`, and the steps behind it."""

import json

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rwkv_jax as rj
from rwkv_jax.model.init import random_model
from tests import oracle
from tests.checks import assert_equal, random_ids

TEXTS = ["Hello", "", "naïve café 你好", "x", "the quick brown fox " * 6]
LANES = {"batch_size": 3, "step_tokens": 16}


@pytest.mark.parametrize("mode", ["rnn", "parallel"])
def test_matches_the_oracle(tensors, model, mode):
    scores = rj.LanguageModel(model, "bytes", mode=mode).score(TEXTS)
    wanted = [oracle.logprobs(tensors, [0, *text.encode()]) for text in TEXTS]
    assert_equal(scores.token_logprobs, wanted)
    assert_equal(scores.logprob, np.array([w.sum() for w in wanted]))
    assert scores.n_tokens.tolist() == scores.n_bytes.tolist() == [5, 0, 19, 1, 120]
    assert scores.perplexity[2] == pytest.approx(np.exp(-wanted[2].mean()), rel=1e-4)
    assert scores.bits_per_byte[2] == pytest.approx(-wanted[2].mean() / np.log(2), rel=1e-4)
    assert scores.logprob[1] == 0
    assert np.isnan([scores.perplexity[1], scores.bits_per_byte[1]]).all()
    assert scores.to_pandas()["logprob"].tolist() == scores.logprob.tolist()


def test_lambada_matches_the_official_package(data, optimised):
    wanted = np.load(data / "text/lambada_v7-tiny.npz")
    lines = (data / "text/lambada_test.jsonl").read_text(encoding="utf-8").split("\n")[:200]
    texts, lm = (
        [json.loads(line)["text"] for line in lines],
        rj.load(data / "models/v7-tiny.pth", dtype="float32"),
    )
    scores = lm.score(texts)
    np.testing.assert_array_equal(scores.n_tokens, wanted["n_tokens"])
    np.testing.assert_allclose(scores.logprob, wanted["total_logprob"], rtol=1e-6)
    contexts, words = zip(*((t[: t.rindex(" ")], t[t.rindex(" ") :]) for t in texts), strict=True)
    np.testing.assert_allclose(
        lm.score(words, contexts=contexts).logprob, wanted["last_word_logprob"], atol=1e-4
    )


@settings(max_examples=20)
@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 130)), min_size=1, max_size=7))
def test_any_packing_equals_the_oracle(tensors, lm, sizes):
    both = random_ids([sum(pair) for pair in sizes])
    contexts, texts = zip(*((ids[:n], ids[n:]) for ids, (n, _) in zip(both, sizes, strict=True)), strict=True)
    wanted = [oracle.logprobs(tensors, [0, *ids])[n:] for ids, (n, _) in zip(both, sizes, strict=True)]
    assert_equal(lm.score(texts, contexts=contexts, **LANES).token_logprobs, wanted)


def test_a_deep_model_gives_the_pure_functions_result():
    model = random_model(
        rj.Config(layers=6, width=32, vocab_size=256, head_size=16), jax.random.key(0), dtype="float32"
    )
    (ids,) = random_ids([100])
    wanted = rj.token_logprobs(model, rj.hidden_states(model, [[0, *ids[:-1]]])[0], [ids])[0]
    assert_equal(rj.LanguageModel(model).score([[1, 2], ids], **LANES).token_logprobs[1], wanted)


def test_the_kernel_scores_packed_documents(trusted_kernel, data):
    path, texts = data / "layouts/v7-small.pth", random_ids([30, 100, 7, 150])
    lm = rj.load(path, dtype="bfloat16")
    assert lm.mode == "pallas"
    got = lm.score(texts, batch_size=2, step_tokens=128).token_logprobs
    wanted = rj.load(path, dtype="float32", mode="rnn").score(texts).token_logprobs
    # The official package's own error in bfloat16 on this model is 0.098.
    assert np.abs(np.concatenate(got) - np.concatenate(wanted)).max() < 0.098


def test_one_or_many(lm):
    wanted = lm.score(["hi"]).logprob
    for one in (
        "hi",
        [104, 105],
        (104, 105),
        np.array([104, 105]),
        jax.numpy.array([104, 105]),
        iter([104, 105]),
    ):
        np.testing.assert_array_equal(lm.score(one).logprob, wanted)
    for many in (
        ["hi", [104, 105]],
        np.array([[104, 105]] * 2),
        np.array(["hi"] * 2),
        (t for t in ["hi"] * 2),
    ):
        assert_equal(lm.score(many).logprob, np.repeat(wanted, 2))
    assert len(lm.score([])) == 0


def test_one_context_serves_every_text(lm):
    wanted = [whole[3:] for whole in lm.score(["ab cd", "ab e"]).token_logprobs]
    for context in ("ab ", list(b"ab "), ["ab ", "ab "]):
        scores = lm.score(["cd", "e"], contexts=context)
        assert_equal(scores.token_logprobs, wanted)
        assert scores.n_tokens.tolist() == scores.n_bytes.tolist() == [2, 1]


def test_without_the_start_token(tensors, lm):
    scores = lm.score(["abc", "a", "bc"], contexts=["", "", "a"], start_token=False)
    wanted = oracle.logprobs(tensors, list(b"abc"))
    assert_equal(scores.token_logprobs, [wanted, wanted[:0], wanted])
    assert scores.n_tokens.tolist() == [2, 0, 2]


def test_greedy_is_true_only_if_every_scored_token_was_the_likeliest(tensors, lm):
    ids = [0, 7, 9]
    for _ in range(20):
        ids.append(int(oracle.forward(tensors, ids)[0][-1].argmax()))
    best = ids[3:]
    texts = [best, [*best[:-1], best[-1] ^ 1], [best[0] ^ 1, *best[1:]]]
    assert lm.score(texts, contexts=[7, 9], **LANES).greedy.tolist() == [True, False, False]


def test_without_a_tokenizer_ids_work_and_text_raises():
    model = random_model(rj.Config(layers=1, width=16, vocab_size=12, head_size=16), jax.random.key(0))
    scores = rj.LanguageModel(model).score([1, 2])
    assert (scores.n_tokens[0], scores.n_bytes[0]) == (2, 0)
    with pytest.raises(rj.RWKVError, match="No tokenizer"):
        rj.LanguageModel(model).score("12")
    with pytest.raises(rj.RWKVError, match="bytes has 256 ids, but the model has 12"):
        rj.LanguageModel(model, "bytes")


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        (["ok", [1, -1]], {}, "Text 1: Found the token id -1"),
        ([1, 2.5], {}, "token id 2.5"),
        ([[256]], {}, "token id 256"),
        ([[1, True]], {}, "found True"),
        (["ok", None], {}, "Text 1: A text must be a string"),
        (["ok", float("nan")], {}, "Text 1: A text must be a string"),
        (b"raw", {}, "is a bytes"),
        (5, {}, "is a int"),
        ("\ud800", {}, "surrogate"),
        (["a", "b"], {"contexts": ["c"]}, "1 contexts for 2 texts"),
        ("a", {"contexts": [300]}, "token id 300"),
        ("a", {"batch_size": 0}, "batch_size is 0"),
    ],
)
def test_bad_input_raises_before_reaching_the_device(lm, steps, texts, options, message):
    with pytest.raises(rj.RWKVError, match=message):
        lm.score(texts, **options)
    assert steps == []


def test_lanes_are_full_whatever_the_lengths(lm, steps):
    lengths = np.random.default_rng(1).integers(1, 60, size=200)
    lm.score(random_ids(lengths), **LANES)
    assert lengths.sum() / (48 * len(steps)) > 0.97


@pytest.mark.parametrize("lengths", [[4800], [5] * 40 + [4800], [4800, 3000, 10]])
def test_a_long_document_leaves_no_lanes_idle(lm, steps, lengths):
    lm.score(random_ids(lengths), **LANES)
    assert sum(lengths) / (48 * len(steps)) > 0.93


def test_a_handful_of_shapes_serve_every_length(lm, steps):
    for length in (1, 2, 50, 64, 65, 300, 700, 1500, 2100, 5000, 9000):
        lm.score([[1] * length] * (1 + length % 3))
    assert len({step.size for step in steps}) <= 5


@pytest.mark.parametrize("mode", ["rnn", "parallel"])
def test_a_result_that_is_not_finite_spares_its_neighbours(lm, mode):
    spoiled = lm.model.replace(embedding=lm.model.embedding.at[ord("!")].set(np.nan))
    texts = ["ab", "c!d", "ef", "g" * 70, "h" * 60 + "!h", "!!", *"ijklmnopq", "r" * 40]
    with pytest.warns(UserWarning, match="not finite for 3 texts, first 1"):
        scores = rj.LanguageModel(spoiled, mode=mode).score(texts, **LANES)
    bad = np.array(["!" in text for text in texts])
    assert np.isnan(scores.logprob[bad]).all()
    assert_equal(scores.logprob[~bad], lm.score(texts).logprob[~bad])
