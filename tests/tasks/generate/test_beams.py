"""Beam search, against exhaustive search and a plain beam search in float64."""

import functools
import itertools

import pytest

from tests import oracle
from tests.checks import assert_equal, numbers

ALLOWED = (0, 10, 20, 30)
BANNED = [i for i in range(256) if i not in ALLOWED]


@pytest.fixture(scope="module")
def total(tensors):
    return functools.cache(lambda tokens: oracle.logprobs(tensors, [0, 97, *tokens])[1:].sum())


@pytest.mark.parametrize("ends", [(), (0,)])
def test_enough_beams_find_the_best_of_all_sequences(lm, total, ends):
    everything = itertools.product(ALLOWED, repeat=3)
    cut = {tokens[: tokens.index(0) + 1] if ends and 0 in tokens else tokens for tokens in everything}
    results = lm.generate("a", beams=64, n=10, max_tokens=3, banned_tokens=BANNED, end_ids=ends)
    for out, tokens in zip(results, sorted(cut, key=total, reverse=True)[:10], strict=True):
        assert (*out.tokens, *[0] * (out.finish_reason == "end")) == tokens
        assert out.logprobs.sum() + (out.end_logprob or 0) == pytest.approx(total(tokens), abs=1e-3)
        assert_equal(numbers(out.snapshot), numbers(lm.read([97, *out.tokens])))


@pytest.mark.parametrize("width", [2, 3])
def test_few_beams_keep_the_best_at_each_step(lm, total, width):
    beams = [()]
    for _ in range(6):
        beams = sorted(((*beam, token) for beam in beams for token in ALLOWED), key=total, reverse=True)[
            :width
        ]
    results = lm.generate("a", beams=width, n=width, max_tokens=6, banned_tokens=BANNED, end_ids=())
    assert [tuple(out.tokens) for out in results] == beams


def test_each_prompt_has_its_own_search(lm):
    options = {"beams": 4, "max_tokens": 5, "stop": "\n", "frequency_penalty": 1}
    together = lm.generate(["a", "bcd"], **options)
    assert [out.tokens for out in together] == [lm.generate(p, **options).tokens for p in ("a", "bcd")]
