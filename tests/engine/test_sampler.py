"""The sampler's distributions, against one that sorts in float64."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rwkv_jax as rj
from rwkv_jax.engine import sampler as sampling
from rwkv_jax.engine.sampler import Rules, truncate
from tests import oracle

DRAWS = 2048


def distribution(logits, temperature=1.0, top_k=0, top_p=1.0, typical_p=1.0):
    def keep(p, rank, weights, need):
        order = np.argsort(-rank, kind="stable")
        last = order[min(np.searchsorted(np.cumsum(weights[order]), need), len(p) - 1)]
        p = np.where(rank >= rank[last], p, 0)
        return p / p.sum()

    p = np.exp((np.float64(logits) - logits.max()) / temperature)
    p /= p.sum()
    if top_k:
        p = keep(p, p, np.ones(len(p)), top_k)
    if top_p < 1:
        p = keep(p, p, p, top_p)
    if typical_p < 1:
        logs = np.log(np.maximum(p, 1e-300))
        p = keep(p, -np.abs(logs - p @ logs), p, typical_p)
    return p


@settings(max_examples=60)
@given(
    st.integers(0, 10**6),
    st.sampled_from([0, 1, 7, 50]),
    st.sampled_from([0, 0.31, 0.93, 1]),
    st.sampled_from([0.21, 0.83, 1]),
    st.booleans(),
)
def test_truncation_keeps_the_same_tokens_as_sorting(seed, top_k, top_p, typical_p, ties):
    logits = np.random.default_rng(seed).normal(0, 2, 50).astype(np.float32)
    logits = logits.round() if ties else logits
    rules = Rules(np.int32([top_k]), np.float32([top_p]), np.float32([typical_p]), *[None] * 6)
    kept = np.isfinite(jax.jit(truncate)(logits[None], rules)[0])
    assert kept.tolist() == (distribution(logits, 1, top_k, top_p, typical_p) > 0).tolist()


@pytest.mark.parametrize(("parallel", "rows"), [(False, 256), (True, 256), (True, 16), (True, 4)])
def test_guessing_draws_what_cutting_first_would(monkeypatch, parallel, rows):
    monkeypatch.setattr(sampling, "_is_parallel", lambda: parallel)
    random = np.random.default_rng(0)
    logits = random.normal(0, 2, (rows, 50)).astype(np.float32)
    logits[::2] = logits[::2].round()
    keys, steps = random.integers(2**32, size=(rows, 2), dtype=np.uint32), np.arange(rows, dtype=np.uint32)
    noise = np.asarray(jax.vmap(lambda *row: sampling._gumbel(*row, 50))(keys, steps))
    draw = jax.jit(lambda *given: sampling._draw(*given))
    # With the first, guesses settle every row. With the second, some rows need the cut.
    for choices in ([0], [0.97, 1], [1]), ([0, 0, 7], [0, 0.11, 0.62, 1], [0.83, 1, 1]):
        top_k, top_p, typical_p = cuts = [random.choice(values, rows) for values in choices]
        rules = Rules(np.int32(top_k), np.float32(top_p), np.float32(typical_p), *[None] * 5, keys)
        kept = np.array([distribution(row, 1, *cut) > 0 for row, *cut in zip(logits, *cuts, strict=True)])
        got = draw(logits, rules, steps, np.ones(rows, bool))
        np.testing.assert_array_equal(got, np.where(kept, logits + noise, -np.inf).argmax(1))


def test_a_large_batch_draws_what_its_rows_would_in_a_small_one(monkeypatch):
    random, rows = np.random.default_rng(0), 128
    logits, bias, counts = random.normal(0, 2, (3, rows, 48)).astype(np.float32)
    keys, steps = random.integers(2**32, size=(rows, 2), dtype=np.uint32), np.arange(rows, dtype=np.uint32)

    def any_of(*values, dtype=np.float32):
        return random.choice(values, rows).astype(dtype)

    cuts = any_of(0, 0, 7, dtype=np.int32), any_of(0.3, 0.9, 1), any_of(0.83, 1, 1)
    rules = Rules(*cuts, any_of(0), any_of(0), any_of(0.7, 1), 0 * bias, np.packbits(bias > 3, 1), keys)
    every, active = np.full((rows, 6), 255, np.uint8), any_of(0, 1, 1, 1, dtype=bool)
    plain = sampling.SamplerInputs(
        logits, rules, np.maximum(counts, 0), any_of(0, 0.5, 1), steps, active, every
    )
    changes = {}, {"bias": bias}, {"presence_penalty": any_of(0, 2)}, {"frequency_penalty": any_of(0, 2)}
    choices = [plain._replace(rules=rules._replace(**change)) for change in changes]
    choices.append(plain._replace(allowed=random.integers(256, size=every.shape, dtype=np.uint8)))
    results = []
    for parallel in (False, True):
        monkeypatch.setattr(sampling, "_is_parallel", lambda parallel=parallel: parallel)
        sample = jax.jit(
            lambda choice: sampling.sample(choice, sampling.is_steered(choice.rules, choice.allowed))
        )
        results.append(list(map(sample, choices)))
    for choice, (wanted, counted), (got, counts) in zip(choices, *results, strict=True):
        for mine, theirs in zip(got, wanted, strict=True):
            np.testing.assert_allclose(mine[active], theirs[active], rtol=1e-6)
        assert choice is choices[0] or np.array_equal(counts, counted)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.5},
        {"temperature": 3.0, "top_k": 5},
        {"top_p": 0.6},
        {"typical_p": 0.5},
        {"temperature": 1.5, "top_k": 40, "top_p": 0.9, "typical_p": 0.8},
    ],
    ids=str,
)
def test_draws_follow_the_distribution(lm, tensors, options):
    wanted = DRAWS * distribution(oracle.forward(tensors, [0, 97])[0][-1], **options)
    results = lm.generate(
        "a", n=DRAWS, max_tokens=1, seed=0, end_ids=(), keep_state=False, batch_size=256, **options
    )
    counts = np.bincount([out.tokens[0] for out in results], minlength=256)
    assert not counts[wanted == 0].any()
    # Chi-squared, with the rare tokens as one class, within four standard deviations.
    common, rare = wanted >= 5, (wanted > 0) & (wanted < 5)
    got, expected = (np.append(x[common], [x[rare].sum()] * int(rare.any())) for x in (counts, wanted))
    assert ((got - expected) ** 2 / expected).sum() < len(got) + 4 * np.sqrt(2 * len(got))


def test_top_p_of_1_reaches_every_token(lm):
    flat = lm.snapshot(rj.init_state(lm.model, 1), logits=np.zeros(256))
    options = {"max_tokens": 1, "end_ids": (), "keep_state": False, "batch_size": 256}
    results = lm.generate("", after=flat, n=2 * DRAWS, top_p=1, seed=0, **options)
    assert len({out.tokens[0] for out in results}) == 256


@pytest.mark.parametrize("decay", [1.0, 0.7, 0.0])
def test_penalties_bias_and_bans_match_a_plain_loop(lm, tensors, decay):
    bias = {5: 9.0, 6: 8.5, 7: 30.0}
    logits, state = oracle.forward(tensors, [0, 97])
    counts, tokens, logprobs = {}, [], []
    for _ in range(30):
        scores = logits[-1].copy()
        scores[list(bias)] += list(bias.values())
        scores[7] = -np.inf
        for token, count in counts.items():
            scores[token] -= 0.8 + 1.1 * count
        tokens.append(token := int(scores.argmax()))
        logprobs.append(logits[-1][token] - np.logaddexp.reduce(logits[-1]))
        counts = {seen: count * decay for seen, count in counts.items()}
        counts[token] = counts.get(token, 0) + 1
        logits, state = oracle.forward(tensors, [token], state)
    penalties = {"presence_penalty": 0.8, "frequency_penalty": 1.1, "penalty_decay": decay}
    out = lm.generate(
        "a", temperature=0, max_tokens=30, logit_bias=bias, banned_tokens=[7], end_ids=(), **penalties
    )
    assert out.tokens == tokens
    np.testing.assert_allclose(out.logprobs, logprobs, atol=1e-3)


def test_temperature_can_follow_a_schedule(lm):
    options = {"seed": 0, "end_ids": ()}
    cooled = lm.generate("a", max_tokens=12, temperature=lambda step: 5.0 * (step < 6), **options)
    hot = lm.generate("a", max_tokens=6, temperature=5.0, **options)
    cold = lm.generate("", after=hot.snapshot, max_tokens=6, temperature=0, **options)
    assert cooled.tokens == hot.tokens + cold.tokens
