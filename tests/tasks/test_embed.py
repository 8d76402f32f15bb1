import numpy as np
import pytest

import rwkv_jax as rj
from rwkv_jax.model.forward import embed, run_block
from rwkv_jax.ops.span import Span
from tests.checks import assert_equal, random_ids


def test_vectors_are_the_pooled_hidden_states(lm):
    texts = random_ids([3, 40, 0, 17] * 3)
    tokens = np.array([[0, *text] + [0] * (40 - len(text)) for text in texts])
    hidden = np.asarray(rj.hidden_states(lm.model, tokens)[0])
    last = np.stack([h[len(text)] for h, text in zip(hidden, texts, strict=True)])
    mean = np.stack([h[1 : len(t) + 1].mean(0) if t else h[0] for h, t in zip(hidden, texts, strict=True)])
    assert_equal(lm.embed(texts), last)
    assert_equal(lm.embed(texts, layer=1, pool="mean"), mean)
    assert lm.embed([]).shape == (0, 32)


def test_an_earlier_layer_gives_its_own_output(lm):
    (text,), model = random_ids([15]), lm.model
    x, state = embed(model, np.array([[0, *text]])), rj.init_state(model, 1)
    x = run_block(model.layers[0], x, None, state.layers[0], Span(None, None), "rnn")[0]
    assert_equal(lm.embed(text, layer=-2), x[:, -1])


@pytest.mark.parametrize("options", [{"layer": 2}, {"layer": -3}, {"layer": 0.5}, {"pool": "max"}])
def test_bad_options_are_named(lm, options):
    with pytest.raises(rj.RWKVError, match=next(iter(options))):
        lm.embed("a", **options)
