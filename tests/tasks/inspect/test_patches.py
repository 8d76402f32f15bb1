"""A patch must equal the change of weights, or of state, that it amounts to."""

import pickle

import jax
import numpy as np
import pytest
from flax import serialization

import rwkv_jax as rj
from rwkv_jax.bench.timing import compilations
from tests import oracle
from tests.checks import assert_equal, numbers, random_ids

IDS, OTHER = random_ids([20, 20])


def without_a_head(x):
    return x.at[..., 16:].set(0)


@pytest.fixture(scope="module")
def ablated(tensors):
    output = tensors["blocks.1.att.output.weight"].copy()
    output[:, 16:] = 0
    return tensors | {"blocks.1.att.output.weight": output}


def test_an_ablated_head_in_packed_scoring_and_in_generation(lm, ablated):
    twin, texts = lm.patch({"layers.1.heads": without_a_head}), random_ids([70, 3, 20])
    assert_equal(twin.score(texts).token_logprobs, [oracle.logprobs(ablated, [0, *ids]) for ids in texts])
    # The patch is in the last layer, so the snapshot of a patched trace is all that generation needs.
    start = lm.trace(IDS, patches={"layers.1.heads": without_a_head}).snapshot
    out = twin.generate("", after=start, max_tokens=5, seed=0, end_ids=[])
    assert_equal(out.logprobs, oracle.logprobs(ablated, [0, *IDS, *out.tokens])[-5:])
    assert lm.restore(out.snapshot) is out.snapshot
    assert not any(layer.hooks.functions for layer in lm.model.layers)


def test_the_identity_changes_nothing(lm):
    plain, patched = lm.trace(IDS), lm.trace(IDS, patches={"layers.1.*": lambda x: x})
    assert_equal(
        (patched.scores.token_logprobs, numbers(patched.snapshot)),
        (plain.scores.token_logprobs, numbers(plain.snapshot)),
    )


def test_activation_patching_by_position(lm, tensors):
    """One token's input from another text is that token in this text."""
    donor, seen = lm.trace(OTHER, "layers.0.input")["layers.0.input"], []

    def swap(x):
        seen.append(np.asarray(x).shape)
        return x.at[6].set(donor[6])

    trace = lm.trace(IDS, patches={"layers.0.input": swap})
    logits, _ = oracle.forward(tensors, [0, *IDS[:5], OTHER[5], *IDS[6:]])
    assert_equal(trace.snapshot.logits, logits[-1])
    assert seen == [(21, 32)]


def test_one_layers_state_from_another_text(lm, tensors):
    donor = oracle.forward(tensors, OTHER)[1][4]
    trace = lm.trace(IDS, patches={"layers.1.state": lambda _: donor}, at=8)
    state = oracle.forward(tensors, [0, *IDS[:8]])[1]
    state[4] = donor
    assert_equal(trace.snapshot.logits, oracle.forward(tensors, IDS[8:], state)[0][-1])


def test_a_state_patch_follows_every_token_and_skips_padding(lm, tensors):
    state = None
    for token in [0, *IDS[:9]]:
        logits, state = oracle.forward(tensors, [token], state)
        state[4] *= 0.5
    twin = lm.patch({"layers.1.state": lambda s: s / 2})
    for doc in (twin.read(IDS[:9]), twin.trace(IDS[:9]).snapshot):
        assert_equal((doc.logits, rj.export_state(lm.model, doc.state)), (logits[0], state))


def test_a_patched_decay_may_leave_the_range_of_the_chunked_form(lm):
    chunked, patches = rj.LanguageModel(lm.model, mode="parallel"), {"*.log_decay": lambda w: 40 * w}
    assert_equal(*(x.trace(IDS, patches=patches).snapshot.logits for x in (chunked, lm)))


def test_a_twin_keeps_the_values_that_its_function_had(lm):
    twins = [lm.patch({"layers.1.output": lambda x: scale * x}) for scale in (2, 3)]  # noqa: B023
    stream = np.ones((1, 3, 32), np.float32)
    assert [float(twin.model.layers[1].hooks("output", stream).max()) for twin in twins] == [2, 3]


def shifted(vector, strength, x):
    return x + strength * vector


VECTOR = np.random.default_rng(0).normal(size=32).astype(np.float32)


def steering(strength, name="layers.0.output"):
    return {name: jax.tree_util.Partial(shifted, VECTOR, strength)}


def test_new_arrays_compile_nothing_and_share_no_result(lm, tensors):
    cache, fingerprints = rj.PrefixCache(2**24), set()
    for strength in (0.5, 1.0, -2.0):
        with compilations() as compiled:
            twin = lm.patch(steering(strength, "embedding"))
            scores, out = twin.score(IDS), twin.generate(IDS, max_tokens=3, end_ids=[], seed=0, cache=cache)
        assert strength == 0.5 or not compiled
        moved = tensors | {"emb.weight": tensors["emb.weight"] + strength * VECTOR}
        wanted = oracle.logprobs(moved, [0, *IDS, *out.tokens])
        assert_equal(np.concatenate([*scores.token_logprobs, out.logprobs]), wanted)
        fingerprints.add(twin.fingerprint)
    assert len(fingerprints) == 3 and cache.hits == 0
    assert lm.patch(steering(-2.0, "embedding")).fingerprint == twin.fingerprint


def test_a_twin_can_be_pickled(lm):
    twin = lm.patch({"embedding": abs})
    assert_equal(pickle.loads(pickle.dumps(twin)).score(IDS).logprob, twin.score(IDS).logprob)


def test_one_function_that_reads_a_changed_variable_is_another_patch(lm):
    def scaled(x):
        return scale * x + shift

    twins, shift = [], np.zeros(32, np.float32)
    for scale in (2, 3):
        shift[:] = 10 * scale
        twins.append(lm.patch({"layers.1.output": jax.tree_util.Partial(scaled)}))
    stream = np.ones((1, 3, 32), np.float32)
    assert [float(twin.model.layers[1].hooks("output", stream).max()) for twin in twins] == [22, 33]
    assert twins[0].fingerprint != twins[1].fingerprint


def test_each_prompt_may_have_a_key_of_its_own(lm):
    def noisy(key, x):
        return x + jax.random.normal(key, x.shape)

    keys = [jax.random.key(seed) for seed in range(2)]
    found = lm.score([IDS] * 2, patches=[{"embedding": jax.tree_util.Partial(noisy, key)} for key in keys])
    noises = [{"embedding": jax.tree_util.Partial(shifted, noisy(key, 0 * VECTOR), 1.0)} for key in keys]
    assert_equal(found.logprob, lm.score([IDS] * 2, patches=noises).logprob)


def test_each_prompt_may_have_arrays_of_its_own(lm, tensors):
    strengths, texts = (1.0, 0.0, -1.0), [IDS, IDS[:3], OTHER]
    patches = [steering(strength, "embedding") for strength in strengths]
    scores = lm.score(texts, contexts=OTHER[:4], patches=patches)
    outs = lm.generate(
        texts, patches=patches, max_tokens=[4, 2, 3], end_ids=[], batch_size=2, record="embedding"
    )
    for strength, text, scored, out in zip(strengths, texts, scores.token_logprobs, outs, strict=True):
        moved = tensors | {"emb.weight": tensors["emb.weight"] + strength * VECTOR}
        assert_equal(scored, oracle.logprobs(moved, [0, *OTHER[:4], *text])[4:])
        assert_equal(out.logprobs, oracle.logprobs(moved, [0, *text, *out.tokens])[len(text) :])
        assert_equal(out.values["embedding"], moved["emb.weight"][out.tokens])
    inner = lm.score(texts, patches=[steering(strength) for strength in strengths])
    assert_equal(
        inner.logprob,
        np.array([lm.patch(steering(s)).score(t).logprob[0] for s, t in zip(strengths, texts, strict=True)]),
    )
    for wrong, message in (
        ({"patches": patches[:2]}, "2 dicts for 3"),
        ({"patches": [*patches[:2], {"embedding": abs}]}, "texts 0 and 2 differ"),
        ({"patches": patches, "cache": rj.PrefixCache(1)}, "Leave out `cache`"),
    ):
        with pytest.raises(rj.RWKVError, match=message):
            lm.generate(texts, **wrong)


def test_a_state_patch_in_a_trace_compiles_once(lm, tensors):
    for index, text in enumerate((OTHER, OTHER[:7])):
        donor = oracle.forward(tensors, text)[1][4].astype(np.float32)
        with compilations() as compiled:
            trace = lm.trace(IDS, patches={"layers.1.state": lambda _, donor=donor: donor}, at=8 + index)
        state = oracle.forward(tensors, [0, *IDS[: 8 + index]])[1]
        state[4] = donor
        assert_equal(trace.snapshot.logits, oracle.forward(tensors, IDS[8 + index :], state)[0][-1])
    assert not compiled


@pytest.mark.parametrize(
    ("name", "weight", "index", "value"),
    [
        ("layers.1.neurons", "blocks.1.ffn.value.weight", np.s_[:, :16], 0),
        ("layers.1.value_gate", "blocks.1.att.v0", np.s_[..., :16], -1e2),
        ("layers.1.erase", "blocks.1.att.k_k", np.s_[..., :16], 0),
    ],
)
def test_silencing_a_point_equals_a_change_of_weights(lm, tensors, name, weight, index, value):
    changed = tensors[weight].copy()
    changed[index] = value
    trace = lm.trace(IDS, patches={name: lambda x: x.at[:, :16].set(0)})
    assert_equal(trace.scores.token_logprobs[0], oracle.logprobs(tensors | {weight: changed}, [0, *IDS]))


def test_the_gradient_at_the_embedding_is_that_of_its_rows(model):
    ids, one = np.array([[5, 9, 7]]), model.replace(layers=model.layers[:1])

    def loss(model, nudge):
        patched = rj.patch(model, {"embedding": jax.tree_util.Partial(jax.numpy.add, nudge)})
        return rj.forward(patched, ids, mode="rnn")[0][0, -1, 3]

    weights, nudge = jax.jit(jax.grad(loss, (0, 1)))(one, np.zeros((1, 3, 32), np.float32))
    assert_equal(nudge, weights.embedding[ids])
    assert np.abs(nudge).max(-1).all()


def test_flax_saves_weights_and_no_patches(model):
    patched = rj.patch(model, steering(1.0))
    saved = serialization.to_state_dict(patched)
    assert set(saved["layers"]["0"]) == {"att_norm", "att", "ffn_norm", "ffn"} and "hooks" not in saved
    assert_equal(serialization.from_state_dict(patched, saved), patched)


def test_an_unpatched_model_has_no_trace_of_hooks(model):
    """The recurrence is the only loop, so nothing runs a token at a time for the sake of a state patch."""
    one = model.replace(layers=model.layers[:1])
    program = str(jax.make_jaxpr(lambda model: rj.forward(model, [IDS], mode="parallel"))(one))
    assert f"length={len(IDS)}" not in program
    one = rj.patch(one, {"*.state": abs})
    assert f"length={len(IDS)}" in str(jax.make_jaxpr(lambda m: rj.forward(m, [IDS], mode="parallel"))(one))


@pytest.mark.parametrize(
    ("patches", "message"),
    [
        ({"layers.0.input": lambda x: x.at[:, 3].set(0)}, "To patch by position"),
        ({"layers.0.input": lambda x: np.ones((21, 32))}, r"must keep the shape \(32,\)"),
        ({"layers.0.input": lambda x: np.asarray(x)}, "traced by JAX"),
        ({"layers.0.input": 0}, "names to functions"),
        ({"layers.0.attention": abs}, "No value is named"),
    ],
)
def test_mistakes_are_refused_at_once(lm, patches, message):
    with pytest.raises(rj.RWKVError, match=message):
        lm.patch(patches)
