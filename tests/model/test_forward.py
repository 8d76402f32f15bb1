"""The model against the oracle, and its laws. Every weight is random, and start states are not empty."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rwkv_jax as rj
from tests import oracle
from tests.checks import assert_equal, relative_error

TOKENS = np.random.default_rng(0).integers(256, size=(2, 80))
modes = pytest.mark.parametrize("mode", ["rnn", "parallel"])


@pytest.fixture(scope="module")
def start(model):
    random = np.random.default_rng(1)
    return jax.tree.map(
        lambda x: jnp.asarray(random.standard_normal(x.shape), x.dtype), rj.init_state(model, 2)
    )


def row(state, index):
    return jax.tree.map(lambda x: x[index : index + 1], state)


def by_oracle(tensors, model, tokens, state=None):
    return oracle.forward(tensors, tokens, state and rj.export_state(model, state))


@modes
def test_matches_the_oracle(tensors, model, start, mode):
    logits, state = rj.forward(model, TOKENS, start, mode=mode)
    assert logits.dtype == jnp.float32
    for i in range(2):
        wanted = by_oracle(tensors, model, TOKENS[i], row(start, i))
        assert_equal((logits[i], rj.export_state(model, row(state, i))), wanted)


def test_the_key_is_divided_by_its_norm_and_not_its_square(tensors, model):
    logits = rj.forward(model, TOKENS)[0][0]
    assert np.abs(logits - oracle.forward(tensors, TOKENS[0])[0]).max() < 1e-4
    assert np.abs(logits - oracle.forward(tensors, TOKENS[0], key_norm_power=2)[0]).max() > 0.1


@modes
@pytest.mark.parametrize("cut", [0, 1, 64])
def test_reading_in_two_parts_equals_reading_at_once(tensors, model, start, mode, cut):
    before = TOKENS[::-1, :cut]
    first, state = rj.forward(model, before, start, mode=mode)
    second, state = rj.forward(model, TOKENS, state, mode=mode)  # Every case shares this program.
    logits, tokens = np.concatenate([first, second], 1), np.concatenate([before, TOKENS], 1)
    for i in range(2):
        wanted = by_oracle(tensors, model, tokens[i], row(start, i))
        assert_equal((logits[i], rj.export_state(model, row(state, i))), wanted)


@modes
def test_packed_and_padded_equals_separate(tensors, model, start, mode):
    tokens, starts = TOKENS.copy(), np.zeros((2, 80), bool)
    starts[:, [7, 70, 75]] = True
    tokens[0, 73:] = tokens[1] = -100
    logits, state = rj.forward(model, tokens, start, lengths=[73, 0], starts=starts, mode=mode)
    assert_equal(logits[0, :7], by_oracle(tensors, model, tokens[0, :7], row(start, 0))[0])
    assert_equal(logits[0, 7:70], by_oracle(tensors, model, tokens[0, 7:70])[0])
    last = logits[0, 70:73], rj.export_state(model, row(state, 0))
    assert_equal(last, by_oracle(tensors, model, tokens[0, 70:73]))
    jax.tree.map(np.testing.assert_array_equal, row(state, 1), row(start, 1))


@modes
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_100000_repeats_of_one_token_stay_finite(checkpoint, mode, dtype):
    model = rj.load_model(checkpoint, dtype=dtype)
    result = rj.hidden_states(model, np.full((1, 100_000), 32), mode=mode)
    assert all(np.isfinite(np.asarray(x, np.float32)).all() for x in jax.tree.leaves(result))


def test_works_under_jit_and_vmap_and_new_weights_do_not_recompile(model, start):
    traces = []

    @jax.jit
    def run(model, tokens, state):
        traces.append(1)
        return jax.vmap(lambda t, s: rj.forward(model, t[None], jax.tree.map(lambda x: x[None], s))[0][0])(
            tokens, state
        )

    other = jax.tree.map(lambda x: x * 0.9, model)
    for weights in (model, other):
        assert_equal(run(weights, TOKENS, start), rj.forward(weights, TOKENS, start)[0])
    assert len(traces) == 1


def test_gradients_agree_across_modes_and_with_the_oracle(tensors, model):
    def gradient(**options):
        def loss(model):
            hidden, _ = rj.hidden_states(model, TOKENS[:1, :-1], **options)
            return rj.token_logprobs(model, hidden, TOKENS[:1, 1:]).sum()

        return jax.jit(jax.grad(loss))(model)

    wanted = gradient(mode="rnn")
    assert_equal(gradient(mode="parallel", remat=True), wanted)
    name, step = "blocks.1.att.k_k", np.random.default_rng(2).standard_normal(32)
    up, down = (
        oracle.logprobs(tensors | {name: tensors[name].astype(float) + h * step}, TOKENS[0]).sum()
        for h in (1e-6, -1e-6)
    )
    assert np.asarray(wanted.layers[1].att.erase_scale) @ step == pytest.approx((up - down) / 2e-6, rel=1e-3)


def test_float32_weights_compute_in_bfloat16(checkpoint):
    masters = rj.load_model(checkpoint, dtype="bfloat16", param_dtype="float32")
    assert {x.dtype.name for x in jax.tree.leaves(masters)} == {"float32"}
    hidden, state = rj.hidden_states(masters, TOKENS)
    assert hidden.dtype == jnp.bfloat16
    assert {x.dtype.name for x in jax.tree.leaves(state)} == {"float32"}
    assert (
        relative_error(hidden, rj.hidden_states(rj.load_model(checkpoint, dtype="bfloat16"), TOKENS)[0])
        < 1e-2
    )


def test_token_logprobs_equal_the_softmax_without_holding_every_logit(model):
    random = np.random.default_rng(3)
    hidden, targets = (
        random.standard_normal((3, 20_001, 32), np.float32),
        random.integers(256, size=(3, 20_001)),
    )
    wanted = np.take_along_axis(jax.nn.log_softmax(rj.head(model, hidden)), targets[..., None], -1)[..., 0]
    assert_equal(rj.token_logprobs(model, hidden, targets), wanted)
    gradient = jax.jit(jax.grad(lambda h: rj.token_logprobs(model, h, targets).sum()))
    if jax.default_backend() == "cpu":  # A GPU adds a workspace for its products.
        assert (
            gradient.lower(hidden).compile().memory_analysis().temp_size_in_bytes < targets.size * 256 * 4 / 2
        )


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ([[1, -1]], "token id -1"),
        ([[256]], "token id 256.*0 to 255"),
        ([[2**32 + 1]], "token id 4294967297"),
        ([[2**70]], "0 to 255"),
        ([[1.5]], "token id 1.5"),
        ([[float("nan")]], "token id nan"),
        ([["a"]], "must be integers"),
        ([[True]], "must be integers"),
        ([1, 2], r"shape \[B, T\]"),
        ([[1, 2], [3]], "not rectangular"),
    ],
)
def test_bad_tokens_are_refused(model, tokens, message):
    with pytest.raises(rj.RWKVError, match=message):
        rj.forward(model, tokens)


@pytest.mark.parametrize("bad", [-1, 256])
def test_a_bad_id_under_jit_gives_nan_and_never_another_token(model, bad):
    assert np.isnan(jax.jit(rj.forward)(model, np.array([[bad]]))[0]).all()
    assert np.isnan(jax.jit(rj.token_logprobs)(model, np.ones((1, 32)), np.array([bad]))).all()


def test_other_slips_are_named(lm, model, start):
    with pytest.raises(rj.RWKVError, match="batch of 1"):
        rj.forward(model, [[1]], start)
    with pytest.raises(rj.RWKVError, match="found a LanguageModel"):
        rj.forward(lm, [[1]])
    with pytest.raises(rj.RWKVError, match="found a tuple"):
        rj.head(model, rj.hidden_states(model, TOKENS))
    with pytest.raises(rj.RWKVError, match="`targets` has shape"):
        rj.token_logprobs(model, np.ones((2, 32)), [1])


def test_a_state_survives_export_and_import(model, start):
    arrays = rj.export_state(model, row(start, 1))
    assert [a.shape for a in arrays] == [(32,), (2, 16, 16), (32,)] * 2
    np.testing.assert_array_equal(arrays[4], start.layers[1].wkv[1])
    jax.tree.map(np.testing.assert_array_equal, rj.import_state(model, arrays), row(start, 1))
    for call, message in [
        (lambda: rj.export_state(model, start), "batch of 1"),
        (lambda: rj.import_state(model, arrays[:3]), "has 3 arrays"),
        (lambda: rj.import_state(model, [a[None] for a in arrays]), "array 0 has shape"),
        (lambda: rj.import_state(model, arrays, layout="other"), "no state layout"),
    ]:
        with pytest.raises(rj.RWKVError, match=message):
            call()
