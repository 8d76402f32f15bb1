"""A hit equals a cold run, and nothing else is a hit."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rwkv_jax as rj
from rwkv_jax.engine.prefix_cache import Entry
from tests import hybrid_oracle
from tests.checks import assert_equal, numbers


@settings(max_examples=15)
@given(st.lists(st.text("ab", max_size=12), min_size=2, max_size=6), st.sampled_from([None, 3]))
def test_a_hit_equals_a_cold_run(lm, texts, every):
    cache = rj.PrefixCache(10**6, every=every)
    for text in texts:
        warm, cold = lm.read(text, cache=cache), lm.read(text)
        assert_equal(numbers(warm), numbers(cold))
        assert (warm.n_tokens, warm.parent, warm._tail) == (cold.n_tokens, cold.parent, cold._tail)


def test_the_longest_prefix_is_reused(lm):
    cache = rj.PrefixCache(10**6, every=4)
    lm.read("0123456789", cache=cache)
    for text, reused in (("0123456789ab", 11), ("01234567x", 9), ("0123x", 5), ("012", 0), ("x123456789", 0)):
        before = cache.tokens_reused
        lm.read(text, cache=cache)
        assert cache.tokens_reused - before == reused


def test_the_key_covers_the_model_the_dtype_and_the_start(lm, other_lm, checkpoint):
    cache, first, second = rj.PrefixCache(10**6), lm.read("one"), lm.read("two")
    for model, options in (
        (lm, {}),
        (lm, {"start_token": False}),
        (lm, {"after": first}),
        (lm, {"after": second}),
        (other_lm, {}),
        (rj.load(checkpoint, dtype="bfloat16"), {}),
    ):
        model.read("text", cache=cache, **options)
    assert cache.hits == 0
    lm.read("text", after=lm.read("two"), cache=cache)
    assert cache.hits == 1


@pytest.mark.parametrize("ending", ["max_tokens", "stop", "end_ids"])
def test_a_generation_is_kept_under_exactly_the_tokens_that_it_read(lm, ending):
    cache, options = rj.PrefixCache(10**6), {"temperature": 0, "max_tokens": 6, "end_ids": ()}
    free = lm.generate([7, 8], **options).tokens
    out = lm.generate([7, 8], **options | {ending: 4 if ending == "max_tokens" else free[3]}, cache=cache)
    ids = [7, 8, *free]
    assert_equal(numbers(lm.read(ids, cache=cache)), numbers(lm.read(ids)))
    assert cache.tokens_reused == 3 + len(out.tokens)
    assert lm.generate([7, 8], **options, cache=cache).tokens == free


def test_the_budget_drops_the_least_recently_used(lm):
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(numbers(lm.read("a"))))
    cache = rj.PrefixCache(2 * size + 1)
    for text in "abac":
        lm.read(text, cache=cache)
    assert (len(cache), cache.nbytes, cache.hits) == (2, 2 * size, 1)
    for text, hits in (("a", 2), ("b", 2)):
        lm.read(text, cache=cache)
        assert cache.hits == hits
    lm.read("a", cache=(tiny := rj.PrefixCache(size - 1)))
    assert len(tiny) == 0


def test_models_with_one_fingerprint_and_other_results_share_no_entry(lm, tmp_path):
    hybrid = hybrid_oracle.write_folder(tmp_path, hybrid_oracle.random_tensors("a"))
    models = [
        lm.model,
        lm.model.replace(dtype=np.dtype("bfloat16")),
        *(rj.patch(lm.model, {"*.output": change}) for change in (abs, lambda x: -x)),
        *(rj.load_model(hybrid, cache_size=size) for size in (8, 16)),
    ]
    cache, ids = rj.PrefixCache(10**8), np.array([1, 2, 3], np.int32)
    first, *others = (rj.LanguageModel(model)._reader for model in (*models, models[0]))
    for reader in (first, *others[:-1]):
        assert cache._find(reader.prefixes(None, ids)) is None
        cache._keep(reader.prefixes(None, ids), Entry(3, reader.empty().state, np.zeros(256, np.float32)))
    assert cache._find(others[-1].prefixes(None, ids)).length == 3
