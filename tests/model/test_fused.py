"""The fused blocks against the plain model in float32, which other tests hold to the oracle."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

import rwkv_jax as rj
from rwkv_jax.engine import runner
from rwkv_jax.model import fusing, fusing_check
from rwkv_jax.model.forward import run_block
from rwkv_jax.model.init import random_model
from rwkv_jax.model.projections import Dense
from rwkv_jax.model.quantizing import quantize_matrix
from rwkv_jax.model.rwkv7 import ChannelMix
from rwkv_jax.ops.segments import arrange
from rwkv_jax.ops.span import Span
from rwkv_jax.ops.wkv7 import parts
from tests.checks import assert_identical, numbers, random_ids, relative_error

pytestmark = pytest.mark.usefixtures("kernel")

RANKS = {"decay_rank": 32, "rate_rank": 32, "value_rank": 32, "gate_rank": 64}
CONFIG = rj.Config(layers=2, width=256, ffn_width=256, vocab_size=256, **RANKS)
ROUNDING = 0.02  # As for the recurrence alone.


@pytest.fixture(scope="module")
def wide():
    return random_model(CONFIG, jax.random.key(0), dtype="bfloat16")


def normal(seed, *shape, dtype=jnp.bfloat16):
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape), dtype)


def quantized(kind, dense):
    return quantize_matrix(kind, np.asarray(dense.weight, np.float32), "0" * 32)


def adapted(model, **choice):
    model = rj.add_lora(model, jax.random.key(1), rank=8, alpha=16, **choice)
    weights = rj.get_lora(model).items()
    return rj.set_lora(
        model, {name: normal(len(name), *x.shape, dtype=jnp.float32) / 16 for name, x in weights}
    )


def random_state(model, rows):
    empty = rj.init_state(model, rows).layers[1]
    return jax.tree.map(lambda leaf: normal(leaf.size, *leaf.shape).astype(jnp.float32), empty)


def run_fused(layer, *arguments):
    blocks = fusing.fused_blocks()
    return jax.jit(blocks.run_block)(blocks.prepare((layer, layer))[1], *arguments)


def assert_rounded(got, wanted):
    for leaf, exact in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        assert relative_error(leaf, exact) < ROUNDING


def compare_steps(model, layers, fed):
    """`fed` has a row for each token."""
    blocks, rows = fusing.fused_blocks(), fed.shape[1]
    start = states = exact = [random_state(model, rows)] * len(layers)
    prepared, first_v = blocks.prepare((layers[0], *layers))[1:], normal(99, rows, 256)
    for seed, is_fed in enumerate(fed):
        x = normal(seed, rows, 256)
        y, states, _ = jax.jit(blocks.run_step)(prepared, x, list(states), is_fed, None, is_fed, first_v)
        x, span, exact = x[:, None].astype(jnp.float32), Span(is_fed[:, None], None), list(exact)
        for index, layer in enumerate(layers):
            x, _, exact[index] = run_block(layer, x, first_v[:, None], exact[index], span, "rnn")
        assert_rounded(y[is_fed], x[is_fed, 0])
    assert_rounded(states, exact)
    assert_identical(*(jax.tree.map(lambda leaf: leaf[~fed.any(0)], list(each)) for each in (start, states)))
    return states


def compare_segments(model, layer, size, lanes, columns, *, around=np.nan, spoilt=()):
    """Each segment against the plain block on it alone. Other tokens are `around`, and `spoilt` ones NaN."""
    x, first_v = np.full((1, size, 256), around, jnp.bfloat16), normal(1, 1, size, 256)
    pool, (segments, offsets) = random_state(model, 5), arrange(*np.transpose(columns), size, 8, (lanes, 64))
    for offset, (length, *_) in zip(offsets, columns, strict=True):
        x[0, offset : offset + length] = normal(offset, length, 256)
    x[0, list(spoilt)] = np.nan
    y, _, after = run_fused(layer, x, first_v, pool, segments)

    def slot(state, index):
        return jax.tree.map(lambda leaf: leaf[index][None], state)

    for offset, (length, source, target) in zip(offsets, columns, strict=True):
        own = np.s_[:, offset : offset + length]
        given = x[own].astype(np.float32), first_v[own], slot(pool, source), Span(None, None)
        wanted, _, exact = run_block(layer, *given, "rnn")
        if np.isnan(wanted).any():
            assert np.isnan(y[own][0, -1]).all()
            continue
        assert_rounded(y[own], wanted)
        if target >= 0:
            assert_rounded(slot(after, target), exact)
    for index in set(range(5)) - {target for *_, target in columns}:
        assert_identical(slot(after, index), slot(pool, index))
    return segments.bundles[1][segments.bundles[1] > 0].tolist()


def test_a_step_is_the_plain_one_and_leaves_resting_rows_alone(wide):
    layer = wide.layers[1]
    att = layer.att.replace(key=quantized("int8", layer.att.key), value=quantized("nf4", layer.att.value))
    compare_steps(wide, [layer.replace(att=att)], np.array([[True, False, True]]))


def test_a_batchs_layers_hand_on_their_parts_with_int8_and_an_adapter(wide):
    layer, other = wide.layers[1], adapted(wide, matrices=["att.value", "att.output", "ffn.key"]).layers[1]
    layer = layer.replace(ffn=layer.ffn.replace(value=quantized("int8", layer.ffn.value)))
    compare_steps(wide, [layer, other], np.array([[False, True]]))


def test_a_large_batchs_step_is_the_plain_one(wide, monkeypatch):
    monkeypatch.setattr(fusing.fused_blocks(), "SMALL_BATCH", 2)
    compare_steps(wide, [wide.layers[1]], np.array([[True, False, True]]))


def test_int8_is_cut_finer_unless_its_sums_would_fill_the_registers():
    def count(width, kind="int8"):
        matrix = Dense(np.ones((64, width)))
        return fusing.fused_blocks().products.count_parts(
            [quantized(kind, matrix) if kind else matrix], 16, width
        )

    assert [count(width) for width in (192, 768, 2048, 4096)] == [None, 4, 8, 4] and count(2048, None) == 4


def test_a_step_with_states_that_lag_is_the_plain_one(wide, monkeypatch):
    monkeypatch.setattr(fusing.fused_blocks(), "FEWEST_THAT_LAG", 2)
    monkeypatch.setattr(fusing.fused_blocks().lagging, "MOST_KEPT", 1)
    trial = fusing_check.make_trial(wide.layers[1], 3, 1)
    assert trial.counted.sum(1).tolist() == [4, 0, 3]
    assert_rounded(fusing_check.fused_trial(trial), fusing_check.plain_trial(trial))


def test_segments_with_an_adapter_are_the_plain_block_on_each_alone(wide):
    columns = [(11, 2, 3), (75, 1, 1), (9, 2, -1), (1, 0, 4)]
    some = adapted(wide, matrices=["att.receptance", "att.value", "att.output", "ffn.*"])
    compare_segments(wide, some.layers[1], 128, 3, columns)


def test_segments_in_one_chunk_each_start_from_their_state_and_keep_their_nan(wide):
    columns = [(3, 2, -1), (17, 1, -1), (8, 2, -1), (24, 1, -1), (1, 2, -1), (7, 3, -1), (6, 3, -1)]
    # The NaN is in the middle of the last but one.
    assert compare_segments(wide, wide.layers[1], 128, 2, columns, around=1, spoilt=[74]) == [2, 3, 2]


def test_a_huge_key_does_not_overflow_against_a_neighbours_query():
    from rwkv_jax.ops.fused.head_sequence import Channels, Projected, head_sequence

    x = Projected(*(normal(seed, 64, 64) for seed in range(8)))
    x = x._replace(r=x.r.at[:, 3].set(100), decay=jnp.full_like(x.decay, 9))
    weights = Channels(*(0.5 + normal(seed, 64) / 5 for seed in range(8, 16)))
    pool, (segments, _) = (
        normal(16, 1, 1, 64, 64, dtype=jnp.float32),
        arrange([25, 32], [0, 0], [-1, -1], 64, 8, (2, 64)),
    )
    read = jax.jit(lambda k: head_sequence(x._replace(k=k), weights, 64e-5, pool, segments)[0][32:])
    assert_rounded(read(x.k.at[24, 3].set(3e31)), read(x.k))


def test_a_lone_segment_in_parts_is_the_plain_one(wide, monkeypatch):
    monkeypatch.setattr(parts, "_FEWEST", 2)
    monkeypatch.setattr(parts, "_SHORTEST", 128)
    compare_segments(wide, wide.layers[1], 256, 1, [(230, 1, 2)])


def test_reading_in_float8_is_as_near_to_the_plain_block_as_its_own_rounding(wide):
    def in_fp8(part):
        return part.replace(**{n: quantized("fp8", x) for n, x in vars(part).items() if type(x) is Dense})

    layer = wide.layers[1]
    trial = fusing_check.make_trial(layer.replace(att=in_fp8(layer.att), ffn=in_fp8(layer.ffn)), 1, 128)
    fused, exact = fusing_check.fused_trial(trial), fusing_check.plain_trial(trial)
    plain = run_block(trial.layer, trial.x, trial.first_v, trial.state, trial.span, "rnn")
    for name, own in fusing_check._by_name(trial, *plain).items():
        assert relative_error(fused[name], exact[name]) < 1.2 * relative_error(own, exact[name])


def test_reading_and_generating_take_the_fused_kernels(wide, monkeypatch):
    lm, prompt = rj.LanguageModel(wide), np.random.default_rng(0).integers(256, size=70).tolist()
    compiled = runner.kind_of(wide).compiled
    compiled.clear()
    begun, begin = [], runner.begin_with_trials
    monkeypatch.setattr(
        runner, "begin_with_trials", lambda what, *rest: begun.append(what) or begin(what, *rest)
    )
    out = lm.generate(prompt, max_tokens=2, seed=0, end_ids=[])
    # Decoding is compiled once, and while the prompt is read.
    assert [what.split(" of ")[0] for what in begun] == ["decoding for a batch", "a step"]
    assert {(work, skips, mode) for _, _, work, (_, skips), mode in compiled} == {
        ("reading", False, "fused"),
        ("decoding", True, "fused"),
    }
    logits, state = rj.forward(wide.replace(dtype=np.dtype("float32")), [[0, *prompt, *out.tokens]])
    assert relative_error(out.snapshot.logits, logits[0, -1]) < ROUNDING
    assert relative_error(out.snapshot.state.layers[1].wkv, state.layers[1].wkv) < ROUNDING


def test_short_texts_after_a_snapshot_pass_through_three_calls():
    model = random_model(dataclasses.replace(CONFIG, layers=5, width=64), jax.random.key(0), dtype="bfloat16")
    lm, plain = (
        rj.LanguageModel(model),
        rj.LanguageModel(model.replace(dtype=np.dtype("float32")), mode="rnn"),
    )
    context, *texts = random_ids([30, 3, 9, 4, 12, 2, 20])
    got = lm.score(texts, after=lm.read(context))
    assert_rounded(got.token_logprobs, plain.score(texts, contexts=context).token_logprobs)


def test_a_long_trial_fails_for_a_fault_in_its_bundle_alone(wide):
    trial = fusing_check.make_trial(wide.layers[1], 1, 2048)
    forgetful = trial.span.table.copy()
    forgetful[2, 2:4] = 2
    wrong = fusing_check.plain_trial(trial._replace(span=trial.span.replace(table=forgetful)))
    with pytest.raises(ArithmeticError, match="last output differs"):
        fusing_check.compare(trial.layer, wrong, fusing_check.plain_trial(trial))


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="too much for the interpreter")
@pytest.mark.parametrize("has_adapter", [False, True])
def test_whole_batches_and_long_texts_are_the_plain_models(wide, has_adapter):
    model = adapted(wide) if has_adapter else wide
    lm, plain = (
        rj.LanguageModel(model),
        rj.LanguageModel(model.replace(dtype=np.dtype("float32")), mode="rnn"),
    )
    prompts = random_ids(range(1, 200, 3))[:64]
    outs = lm.generate(prompts, max_tokens=20, seed=0, end_ids=[], stop="ab")
    texts = [[*prompt, *out.tokens] for prompt, out in zip(prompts, outs, strict=True)]
    for out, wanted in zip(outs, plain.read(texts), strict=True):
        assert_rounded(numbers(out.snapshot), numbers(wanted))
    for batch in (texts, random_ids([4500])):
        got, wanted = (np.concatenate(each.score(batch).token_logprobs) for each in (lm, plain))
        assert relative_error(got, wanted) < ROUNDING
    short = random_ids([*range(1, 36)] * 6)
    got = lm.score(short, after=lm.read(texts[9])).token_logprobs
    for own, wanted in zip(got, plain.score(short, contexts=texts[9]).token_logprobs, strict=True):
        assert relative_error(own, wanted) < ROUNDING


def test_kernels_that_fail_to_compile_warn_once_and_leave_the_plain_blocks(monkeypatch):
    monkeypatch.setattr(runner, "faults", {})
    monkeypatch.setattr(fusing.fused_blocks(), "run_block", lambda *_: 1 / 0)
    config = dataclasses.replace(CONFIG, layers=1, width=64)
    lm = rj.LanguageModel(random_model(config, jax.random.key(0), dtype="bfloat16"))
    with pytest.warns(
        UserWarning, match="failed their check, so reading is slower: ZeroDivisionError"
    ) as said:
        first, again = (lm.score([1, 2, 3]).logprob for _ in range(2))
    assert len(said) == 1 and first == again
    assert relative_error(first, rj.LanguageModel(lm.model, mode="rnn").score([1, 2, 3]).logprob) < ROUNDING


def test_layers_that_skip_zeros_hand_on_their_parts(wide):
    trial = fusing_check.make_trial(wide.layers[1], 1, 1)
    assert_rounded(fusing_check.fused_trial(trial, skips=True), fusing_check.plain_trial(trial, skips=True))


def test_zeros_are_skipped_only_in_bfloat16_or_int8_and_with_memory_to_spare(wide, monkeypatch):
    def can_skip(model):
        return rj.LanguageModel(model)._reader.replicas.runner()._can_skip

    layer, weights = wide.layers[1], sum(leaf.nbytes for leaf in jax.tree.leaves(wide))
    for kind in ("int8", "fp8", "nf4"):
        other = layer.replace(ffn=layer.ffn.replace(value=quantized(kind, layer.ffn.value)))
        assert bool(fusing.fused_blocks().skipping_bytes([other])) == (kind == "int8")
    assert not can_skip(adapted(wide))
    enough = weights + 8 * 2 * wide.layers[1].ffn.value.weight.nbytes
    for limit in (enough - 1, enough):
        monkeypatch.setattr(runner.devices, "memory_limit", lambda _, limit=limit: limit)
        assert can_skip(wide) == (limit == enough)


def test_widths_and_ranks_of_any_size_are_fused():
    ranks = {"decay_rank": 8, "rate_rank": 32, "value_rank": 16, "gate_rank": 48}
    model = random_model(
        rj.Config(layers=2, width=64, ffn_width=72, vocab_size=256, **ranks),
        jax.random.key(0),
        dtype="bfloat16",
    )
    assert fusing.fusing_obstacle(model) is None
    trial = fusing_check.make_trial(model.layers[1], 3, 1)
    assert_rounded(fusing_check.fused_trial(trial), fusing_check.plain_trial(trial))


def test_only_what_the_kernels_implement_is_fused(wide):
    class Gelu(ChannelMix):
        pass

    layer = wide.layers[1]
    assert fusing.fusing_obstacle(wide) is fusing.fusing_obstacle(adapted(wide)) is None
    assert "bfloat16" in fusing.fusing_obstacle(wide.replace(dtype=np.dtype("float32")))
    for part in ({"ffn": Gelu(**vars(layer.ffn))}, {"att": layer.att.replace(residual=None)}):
        changed = wide.replace(layers=(wide.layers[0], layer.replace(**part)))
        assert "parts of its own" in fusing.fusing_obstacle(changed)

    class Own(struct.PyTreeNode):
        weight: jax.Array

    for name in ("first_norm", "last_norm", "head"):
        changed = wide.replace(**{name: Own(getattr(wide, name).weight)})
        assert "parts of its own" in fusing.fusing_obstacle(changed)
