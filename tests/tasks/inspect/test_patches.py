"""A patch must equal the change of weights, or of state, that it amounts to."""

import jax
import numpy as np
import pytest

import rwkv_jax as rj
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
