"""One set of laws for every architecture. The tests share their shapes, since compiling is their cost."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rwkv_jax as rj
from rwkv_jax.model.init import random_model
from tests import hybrid_oracle
from tests.checks import assert_equal, assert_identical, numbers, random_ids

FAMILIES = "rwkv4", "rwkv5.2", "rwkv6", "rwkv7", "hybrid"
LENGTH = 70
TOKENS = np.array(random_ids([LENGTH, LENGTH]))
NO_STARTS = np.zeros(TOKENS.shape, bool)


def make(architecture, folder):
    if architecture == "hybrid":
        hybrid_oracle.write_folder(folder, hybrid_oracle.random_tensors("ra"))
        return rj.load(folder, dtype="float32", cache_size=160)
    config = rj.Config(architecture=architecture, layers=2, width=32, head_size=16, vocab_size=256)
    return rj.LanguageModel(random_model(config, jax.random.key(0), dtype="float32"))


@pytest.fixture(scope="module", params=FAMILIES)
def lm(request, tmp_path_factory, checkpoint):
    if request.param == "rwkv7":  # Other tests have compiled the engine's programs for its shape.
        return rj.load(checkpoint, dtype="float32")
    return make(request.param, tmp_path_factory.mktemp("model"))


def read(lm, state, mode="rnn", tokens=TOKENS, lengths=(LENGTH, LENGTH), starts=NO_STARTS):
    return rj.forward(lm.model, tokens, state, lengths=np.array(lengths), starts=starts, mode=mode)


def used(lm):
    return read(lm, rj.init_state(lm.model, 2), tokens=TOKENS[::-1], lengths=(9, 30))[1]


@pytest.mark.parametrize("mode", ["rnn", "parallel"])
def test_split_padded_and_packed_rows_equal_whole_ones(lm, mode):
    start, empty = used(lm), rj.init_state(lm.model, 2)
    logits, end = whole = read(lm, start)
    assert_equal(read(lm, start, mode), whole)

    first, middle = read(lm, start, mode, lengths=(5, 0))
    assert_identical(middle[1], start[1])
    rest = np.stack([np.roll(TOKENS[0], -5), TOKENS[1]])
    second, state = read(lm, middle, mode, rest, (LENGTH - 5, LENGTH))
    assert_equal(
        (first[0, :5], second[0, :-5], second[1], state), (logits[0, :5], logits[0, 5:], logits[1], end)
    )

    starts = NO_STARTS.copy()
    starts[0, [3, 4, 66]] = starts[1, [0, 69]] = True  # The last is in the padding.
    packed, state = read(lm, start, mode, lengths=(LENGTH, 65), starts=starts)
    alone, wanted = read(lm, empty, tokens=np.stack([np.roll(TOKENS[0], -66), TOKENS[1]]), lengths=(4, 65))
    inner, _ = read(lm, empty, tokens=np.roll(TOKENS, -4, 1))
    assert_equal((packed[0, :3], packed[0, 4:66]), (logits[0, :3], inner[0, :62]))
    assert_equal((packed[0, 66:], packed[1, :65], state), (alone[0, :4], alone[1, :65], wanted))


@pytest.mark.parametrize("mode", ["rnn", "parallel"])
def test_a_nan_stays_in_its_own_document(lm, mode):
    start, starts, tokens = used(lm), NO_STARTS.copy(), TOKENS.copy()
    starts[0, [10, 30]] = starts[1, 20] = True
    tokens[tokens == 7], tokens[0, 15] = 8, 7
    logits, end = read(lm, start, mode, tokens, starts=starts)

    spoilt = types.SimpleNamespace(model=lm.model.replace(embedding=lm.model.embedding.at[7].set(np.nan)))
    start = jax.tree.map(lambda x: x.at[1].set(np.nan) if x.dtype == jnp.float32 else x, start)
    got, state = read(spoilt, start, mode, tokens, starts=starts)
    is_nan = NO_STARTS.copy()
    is_nan[0, 15:30] = is_nan[1, :20] = True
    assert np.isnan(got[is_nan]).all()
    assert_equal((got[~is_nan], state), (logits[~is_nan], end))


def test_gradients_agree_across_modes_and_with_differences(lm):
    start, starts = used(lm), NO_STARTS.copy()
    starts[0, 40] = True

    def loss(model, start, mode):
        hidden, _ = rj.hidden_states(
            model, TOKENS, start, lengths=np.array([70, 66]), starts=starts, mode=mode
        )
        return rj.token_logprobs(model, hidden, TOKENS[::-1])[:, :66].mean()

    def floats(tree):
        return [x for x in jax.tree.leaves(tree) if x.dtype == jnp.float32]

    gradient = jax.jit(jax.grad(loss, (0, 1), allow_int=True), static_argnums=2)
    wanted = gradient(lm.model, start, "parallel")
    if lm.model.config.architecture not in ("rwkv7", "hybrid"):  # That recurrence has tests of its own.
        for got, exact in zip(floats(gradient(lm.model, start, "rnn")), floats(wanted), strict=True):
            np.testing.assert_allclose(got, exact, 0, 1e-4 * np.abs(exact).max())
    assert all(np.abs(x).max() > 0 for x in floats(wanted[0]))

    def moved(step):
        model, state = jax.tree.map(
            lambda x, g: (
                jax.device_put(np.asarray(x) + step * np.asarray(g)) if x.dtype == jnp.float32 else x
            ),
            (lm.model, start),
            wanted,
        )
        logits, _ = read(rj.LanguageModel(model), state, lengths=(70, 66), starts=starts)
        return np.take_along_axis(jax.nn.log_softmax(logits), TOKENS[::-1, :, None], 2)[:, :66].mean(
            dtype=float
        )

    slope = sum(float(np.square(x).sum()) for x in floats(wanted))
    assert (moved(2e-3) - moved(-2e-3)) / 4e-3 == pytest.approx(slope, rel=2e-3)


def test_scoring_generation_and_snapshots_follow_forward(lm, tmp_path):
    ids = np.concatenate([[lm.tokenizer.start_id], TOKENS[0, :-1]])
    logits = read(lm, rj.init_state(lm.model, 2), tokens=np.stack([ids, ids]))[0][0]
    wanted = np.asarray(jax.nn.log_softmax(logits))[np.arange(LENGTH), TOKENS[0]]
    scores = lm.score([TOKENS[1, :9], TOKENS[0], TOKENS[0, :20]], batch_size=1, step_tokens=16)
    assert_equal(scores.token_logprobs[1:], [wanted, wanted[:20]])

    doc = lm.read(TOKENS[0, :20])
    doc.save(tmp_path / "doc")
    assert_identical(numbers(lm.restore(tmp_path / "doc")), numbers(doc))
    after = lm.score(TOKENS[0, 20:], after=tmp_path / "doc", batch_size=1, step_tokens=16)
    assert_equal((doc.logits, after.token_logprobs[0]), (logits[20], wanted[20:]))

    out = lm.generate("", after=doc, max_tokens=6, seed=0, end_ids=[])
    assert_equal(
        out.logprobs, lm.score(out.tokens, after=doc, batch_size=1, step_tokens=16).token_logprobs[0]
    )
    store = rj.SnapshotStore(tmp_path / "store")
    store["doc"] = out.snapshot
    assert_identical(numbers(store["doc"]), numbers(out.snapshot))
    assert rj.compare(doc, doc).distance.max() == 0 < rj.compare(doc, out.snapshot).distance.min()


@pytest.mark.parametrize("architecture", [*FAMILIES, "rwkv5.0", "rwkv5.1"])
def test_a_saved_model_is_the_same_model(architecture, tmp_path):
    lm = make(architecture, tmp_path)
    rj.save_model(lm.model, tmp_path / "saved.safetensors")
    again = rj.load(tmp_path / "saved.safetensors", dtype="float32", cache_size=160)
    assert (again.model.config, again.fingerprint) == (lm.model.config, lm.fingerprint)
    assert_identical(again.model, lm.model)


def test_a_patch_sees_every_point_and_the_identity_changes_nothing(lm):
    seen = []
    model = rj.patch(
        lm.model, {name: lambda x, name=name: seen.append(name) or x for name in rj.hook_points(lm.model)}
    )
    patched = rj.LanguageModel(model)
    seen.clear()
    assert_equal(read(patched, used(lm)), read(lm, used(lm)))
    assert seen == rj.hook_points(lm.model)


def test_mixing_and_exchanging_states(lm):
    a, b = used(lm)
    if a.caches:
        for refused in (
            lambda: rj.State.mix([a, b]),
            lambda: rj.export_state(lm.model, a),
            lambda: rj.import_state(lm.model, []),
        ):
            with pytest.raises(rj.RWKVError, match="key/value cache cannot be"):
                refused()
        return
    assert_identical(rj.import_state(lm.model, rj.export_state(lm.model, a)), a)
    assert_equal(rj.State.mix([a, b], [1, 0]), a)
    if lm.model.config.architecture == "rwkv4":
        sums = [s.layers[1].numerator * np.exp(s.layers[1].exponent) for s in (a, b, rj.State.mix([a, b]))]
        assert_equal(sums[2], (sums[0] + sums[1]) / 2)


def test_another_architectures_state_is_refused(tmp_path):
    six, seven = (make(name, tmp_path).model for name in ("rwkv6", "rwkv7"))
    with pytest.raises(rj.RWKVError, match="another architecture"):
        rj.forward(six, TOKENS, rj.init_state(seven, 2))
