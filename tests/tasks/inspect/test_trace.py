"""RWKV-7's traces, against the float64 oracle."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rwkv_jax as rj
from tests import oracle
from tests.checks import assert_equal, numbers, random_ids

IDS, BEFORE = random_ids([20, 9])


@pytest.fixture(scope="module")
def before(lm):
    return lm.trace(BEFORE, "*", at=[0, 1, 2]).snapshot


@pytest.fixture(scope="module")
def trace(lm, before):
    return lm.trace(IDS, ["*", "*.attention", "*.carried"], at=[-1, 4, 4], after=before)


def test_scores_snapshot_and_states_equal_the_oracles(lm, tensors, trace):
    ids = [0, *BEFORE, *IDS]
    assert_equal(trace.scores.token_logprobs, [oracle.logprobs(tensors, ids)[-20:]])
    assert (trace.scores.n_tokens, trace.snapshot.n_tokens, trace.at.tolist()) == (20, 29, [19, 4, 4])
    logits, end = oracle.forward(tensors, ids)
    assert_equal((trace.snapshot.logits, rj.export_state(lm.model, trace.snapshot.state)), (logits[-1], end))
    early = oracle.forward(tensors, ids[:15])[1]
    assert_equal(trace["layers.1.state"], np.stack([end[4], early[4], early[4]]))
    assert_equal(numbers(trace.snapshot), numbers(lm.read(BEFORE + IDS)))


def test_the_values_and_the_attention_are_those_of_the_paper(tensors, before, trace):
    r, k, v, log_w, rate, y, carried = (
        trace[f"layers.1.{point}"].astype(float).reshape(20, 2, 16)
        for point in ("r", "k", "v", "log_decay", "rate", "y", "carried")
    )
    erase, write = (tensors[f"blocks.1.att.{name}"].astype(float).reshape(2, 16) for name in ("k_k", "k_a"))
    unit = k * erase / np.linalg.norm(k * erase, axis=-1, keepdims=True)
    k, start = k * (1 + (rate - 1) * write), np.asarray(before.state.layers[1].wkv[0])
    weights, old = np.zeros((2, 20, 20)), np.zeros_like(y)
    for t, head in np.ndindex(20, 2):
        query = r[t, head]
        for s in range(t, -1, -1):
            at = s, head
            weights[head, t, s] = k[at] @ query
            query = (np.diag(np.exp(log_w[at])) - np.outer(unit[at], unit[at] * rate[at])) @ query
        old[t, head] = start[head] @ query
    assert_equal((trace["layers.1.attention"], carried), (weights, old))
    assert_equal(np.einsum("hts,shn->thn", weights, v) + old, y)
    assert np.abs(old).max() > 1
    assert_equal(trace.half_lives()[1], np.log(0.5) / log_w.mean(0))


def test_the_lens_of_a_layer_is_the_model_that_ends_there(lm, tensors):
    lens = lm.logit_lens(IDS)
    first = {name: x for name, x in tensors.items() if not name.startswith("blocks.1.")}
    for layer, weights in enumerate((first, tensors)):
        logits, _ = oracle.forward(weights, [0, *IDS])
        assert lens.top_ids[layer].tolist() == logits.argmax(1).tolist()
        assert_equal(lens.top_logprobs[layer], logits.max(1) - np.logaddexp.reduce(logits, 1))
        assert_equal(lens.next_logprobs[layer], oracle.logprobs(weights, [0, *IDS]))


def test_the_pure_trace_runs_under_jit_and_grad(model, tensors):
    model, tokens = model.replace(layers=model.layers[:1]), np.array([IDS[:4]])

    def size(scale, model, at):
        patched = rj.patch(model, {"layers.0.v": lambda v: scale * v})
        states = rj.trace(patched, tokens, "layers.0.state", at=at)[0]["layers.0.state"]
        return jnp.square(states[0, 0]).sum(), states

    slope, states = jax.jit(jax.grad(size, has_aux=True))(1.0, model, np.array([-2, 4, -5]))
    wanted = oracle.forward(tensors, IDS[:3])[1][1]
    assert_equal((np.asarray(states)[0, 0], slope), (wanted, 2 * np.square(wanted).sum()))
    assert np.isnan(np.asarray(states)[0, 1:]).all()


def test_text_without_a_start_token_and_with_nothing_else(lm, tensors):
    assert_equal(lm.trace(IDS, start_token=False).scores.token_logprobs, [oracle.logprobs(tensors, IDS)])
    assert (lm.trace("").tokens, lm.trace("").scores.n_tokens) == (["<start>"], 0)
    assert lm.trace("a é").tokens == ["<start>", "a", " ", "\\xc3", "\\xa9"]


def test_a_trace_too_large_is_refused_with_its_size_before_it_runs(lm):
    # Two layers of two heads of 512,000 squared, at four bytes each.
    with pytest.raises(rj.RWKVError, match=r"keep 4\.2 TB \(the largest is 'layers\.0\.attention'\)"):
        lm.trace(np.ones(511_999, int), "*.attention")
    with pytest.raises(rj.RWKVError, match=r"keep 16\.4 kB.*`max_bytes` is 1\.0 kB"):
        rj.trace(lm.model, np.ones((1, 64), int), "*.output", max_bytes=1000)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda lm: lm.trace("a", "layers.1.decay"), "nearest is 'layers.1.log_decay'"),
        (lambda lm: lm.trace("a", "layers.2.attention"), "No value is named"),
        (lambda lm: lm.trace("a", [3]), "Expected names"),
        (lambda lm: lm.trace(["a", "b"]), "Expected one text"),
        (lambda lm: lm.trace("", start_token=False), "no tokens"),
        (lambda lm: lm.trace("a", at=2), "positions are 0 to 1"),
        (lambda lm: lm.trace("a", at=0.5), "must be a position"),
        (lambda lm: lm.trace("a", max_bytes="1GB"), "positive number"),
        (lambda lm: lm.trace("a")["layers.0.k"], "did not keep 'layers.0.k'"),
        (lambda lm: lm.trace("a").plot_memory(), "log_decay"),
        (lambda lm: lm.trace("a", "*.attention", patches={"*.state": abs}), "implies no attention"),
        (lambda lm: rj.trace(lm.model, [[]], "*"), "nothing to trace"),
        (lambda lm: rj.trace(lm, [[1]], "*"), "Expected a model"),
        (lambda lm: rj.logit_lens(lm.model, np.ones(3)), "shape"),
    ],
)
def test_mistakes_are_explained(lm, call, message):
    with pytest.raises(rj.RWKVError, match=message):
        call(lm)


def test_an_embedding_is_a_layers_traced_output(lm):
    stream = lm.trace(IDS, "layers.*.output")["layers.0.output"]
    assert_equal(lm.embed(IDS, layer=0, pool="mean")[0], stream[1:].mean(0))
