"""Laws that hold in every architecture. Each has one trace, since compiling is the cost."""

import numpy as np
import pytest

import rwkv_jax as rj
from rwkv_jax.model.hooks import one_array
from tests.checks import assert_equal, random_ids
from tests.model.test_architectures import LENGTH, NO_STARTS, TOKENS, make, read, used

LENGTHS = np.array([LENGTH, 50])


# RWKV-6 has the points and the recurrence of RWKV-5, and RWKV-7 is held to its oracle in the other files.
@pytest.fixture(scope="module", params=["rwkv4", "rwkv6", "hybrid"])
def lm(request, tmp_path_factory):
    return make(request.param, tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def traced(lm):
    names = ["*", "*.attention", "*.carried"]
    values, state = rj.trace(
        lm.model, TOKENS, names, used(lm), at=[6, -1], lengths=LENGTHS, starts=NO_STARTS, mode="rnn"
    )
    return {name: np.asarray(value) for name, value in values.items()}, state


def memory(layer):
    return (
        getattr(layer, "wkv", None)
        if not hasattr(layer, "exponent")
        else one_array((layer.numerator, layer.denominator, layer.exponent))
    )


def test_a_trace_is_the_forward_pass(lm, traced):
    values, state = traced
    assert [name for name in values if not name.endswith(("attention", "carried"))] == rj.hook_points(
        lm.model
    )
    logits, end = read(lm, used(lm), lengths=LENGTHS)
    assert_equal(
        (np.asarray(rj.logit_lens(lm.model, values["layers.1.output"]))[0], state),
        (np.asarray(logits)[0], end),
    )
    assert_equal(
        sum(values[f"layers.1.{point}"] for point in ("input", "att", "ffn")), values["layers.1.output"]
    )


def test_the_engine_collects_what_a_trace_keeps(lm):
    texts = random_ids([9, 5])
    found = dict(lm.trace_iter(texts, "*", start_token=False))[1]
    values, _ = rj.trace(lm.model, texts[1:], list(found))
    assert_equal(found, {name: values[name][0] for name in found})
    assert found["layers.1.neurons"].shape == (5, lm.model.config.ffn_width)


def test_states_are_those_of_the_text_cut_there(lm, traced):
    cuts = read(lm, used(lm), lengths=(7, 7))[1], traced[1]
    recurrent = [index for index in range(2) if index not in traced[1].caches]
    assert recurrent
    for index in recurrent:
        wanted = np.stack([memory(state.layers[index]) for state in cuts], 1)
        assert_equal(traced[0][f"layers.{index}.state"], wanted)


@pytest.mark.parametrize("layer", ["layers.0", "layers.1"])
def test_the_implied_attention_reproduces_the_output(lm, traced, layer):
    weights, carried, v = (traced[0][f"{layer}.{point}"] for point in ("attention", "carried", "v"))
    y = traced[0].get(f"{layer}.y", traced[0].get(f"{layer}.heads"))
    heads = weights.shape[1]
    v = v.reshape(2, LENGTH, -1, y.shape[-1] // heads)
    v = v.repeat(heads // v.shape[2], 2)  # Query heads may share their values.
    own = np.einsum("bhts,bshn->bthn", weights, v).reshape(y.shape)
    for row, length in enumerate(LENGTHS):
        assert_equal((own + carried)[row, :length], y[row, :length])
    assert np.abs(carried).max() > 0.01
    assert not np.triu(weights, 1).any()


def test_a_state_patch_that_empties_it_leaves_each_token_to_itself(lm):
    empty = memory(rj.init_state(lm.model, 2).layers[0])
    model = rj.patch(lm.model, {"layers.0.state": lambda _: empty})
    model = model.replace(layers=model.layers[:1])
    tokens = np.array(random_ids([6, 6]))
    tokens[1, -3:] = tokens[0, -3:]  # The two token shifts still see two tokens back.
    logits, state = rj.forward(model, tokens)
    assert_equal(np.asarray(logits)[0, -1], np.asarray(logits)[1, -1])
    assert_equal(memory(state.layers[0]), empty)
