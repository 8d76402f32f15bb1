"""Each fused kernel alone, against NumPy or a law."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rwkv_jax.model import fusing
from rwkv_jax.model.projections import Dense
from rwkv_jax.ops.fused import halves
from rwkv_jax.ops.wkv7.modes import is_portable
from tests.checks import assert_identical, relative_error
from tests.model.test_fused import normal, quantized
from tests.model.test_quantized import as_fp8

pytestmark = pytest.mark.usefixtures("kernel")


def test_halves_lose_no_bit_and_the_first_is_the_state_rounded():
    state = np.random.default_rng(0).integers(2**32, size=(3, 64, 64), dtype=np.uint32).view(np.float32)
    state[0, 0, :4] = state[0, 32, :4] = np.uint32([0x7FFFFFFF, 0xFFFFFFFF, 0xFF800000, 0x80000000]).view(
        "f4"
    )
    is_nan, split = np.isnan(state), np.asarray(halves.split(state))
    back = np.asarray(halves.joined(split))
    np.testing.assert_array_equal(np.isnan(back), is_nan)
    np.testing.assert_array_equal(back.view(np.uint32)[~is_nan], state.view(np.uint32)[~is_nan])
    pairs = np.float32(split[:, :32, :, None].view(jnp.bfloat16))
    first, is_usual = np.concatenate([pairs[..., 1], pairs[..., 0]], 1), abs(np.nan_to_num(state)) < 1e38
    np.testing.assert_allclose(first[is_usual], state[is_usual], rtol=2**-8, atol=1e-38)
    assert np.isnan(first[is_nan]).all()
    narrow = normal(0, 64, 64)
    np.testing.assert_array_equal(halves.joined(halves.split(narrow)), np.float32(narrow))


def test_a_state_that_lags_ends_exactly_as_one_that_is_written_at_each_token():
    blocks = fusing.fused_blocks()
    lagging = blocks.lagging
    # One row passes a write and stops two tokens later. The other turns out to have had its last token.
    fed = np.array([[1, 1], [1, 1], [1, 0], [1, 0], [1, 0], [1, 0]], bool)
    goes_on = np.array([[1, 1], [1, 1], [1, 0], [1, 0], [1, 0], [0, 0]], bool)
    weights = blocks.Channels(*normal(0, 8, 256))

    @jax.jit
    def step(x, state, kept, counts, fed, goes_on):
        held, lag = jax.tree.map(jax.new_ref, (state, kept)), lagging.next_lag(kept, counts, fed, goes_on)
        y = lagging.lagging_step(blocks.Projected(*x), weights, 1e-3, *held, lag)
        return y, *jax.tree.map(jax.freeze, held), lag.after

    state = halves.split(normal(1, 2, 4, 64, 64, dtype=jnp.float32))
    start = state, lagging.room_to_keep(2, 4, 3), jnp.zeros(2, jnp.int32)
    late, written, counts = start, start, []
    for seed, (is_fed, has_more) in enumerate(zip(fed, goes_on, strict=True)):
        y, *late = step(normal(seed, 8, 2, 256), *late, is_fed, has_more)
        wanted, *written = step(normal(seed, 8, 2, 256), *written, is_fed, has_more & False)
        assert relative_error(y[is_fed], wanted[is_fed]) < 2**-8
        counts.append(late[2].tolist())
    assert counts == [[1, 1], [2, 2], [0, 0], [1, 0], [2, 0], [0, 0]]
    assert_identical(late[0], written[0])


@pytest.mark.parametrize(("kind", "width"), [("bfloat16", 2048), ("int8", 2304), ("nf4", 2304)])
def test_few_tokens_products_round_only_their_sums(kind, width):
    blocks, x, dense = fusing.fused_blocks(), normal(0, 2, width), Dense(normal(1, 32, width))
    matrix = dense if kind == "bfloat16" else quantized(kind, dense)
    weights = np.asarray(matrix.matrix() if kind in ("int8", "nf4") else dense.weight, np.float64)
    (got,) = jax.jit(lambda job: blocks.products.multiply_few(blocks.Chain(), [job]))(
        blocks.Product(matrix, x, dtype=jnp.float32)
    )
    assert relative_error(got, np.asarray(x, np.float64) @ weights.T) < 1e-6


def test_int8_products_take_tokens_far_outside_float16s_range():
    blocks, matrix = fusing.fused_blocks(), quantized("int8", Dense(normal(1, 8, 256)))
    x = normal(0, 3, 256) * jnp.array([[2.0**60], [2.0**-60], [0]], jnp.bfloat16)
    (got,) = blocks.products.multiply_few(blocks.Chain(), [blocks.Product(matrix, x, dtype=jnp.float32)])
    exact = np.asarray(x, np.float64) @ np.asarray(matrix.matrix(), np.float64).T
    for row, unit in enumerate((2.0**60, 2.0**-60)):
        assert relative_error(got[row] / unit, exact[row] / unit) < 1e-6
    assert not got[2].any()


@pytest.mark.parametrize(("tokens", "is_portable"), [(8, False), (256, False), (64, True)])
def test_grouped_products_are_numpys(tokens, is_portable, request):
    if is_portable:
        request.getfixturevalue("portable")
    blocks, sizes = fusing.fused_blocks(), [(64, 704), (640, 64)]
    jobs = [blocks.Product(Dense(normal(n, m, n)), normal(m, tokens, n), then=jnp.abs) for m, n in sizes]
    results = jax.jit(lambda jobs: blocks.products.multiply_all(blocks.Chain(), jobs))(jobs)
    for got, job in zip(results, jobs, strict=True):
        exact = np.asarray(job.x, np.float64) @ np.asarray(job.matrix.weight, np.float64).T
        assert relative_error(got, np.abs(exact)) < 2**-8


def test_portable_int8_products_round_only_their_sums(portable):
    x, matrix = normal(0, 24, 192), quantized("int8", Dense(normal(1, 64, 192)))
    got = jax.jit(fusing.fused_blocks().logits)(matrix, x)
    assert relative_error(got, np.asarray(x, np.float64) @ np.asarray(matrix.matrix(), np.float64).T) < 1e-6


@pytest.mark.parametrize("width", [256, 192])
def test_tokens_are_rounded_to_float8_each_by_its_own_scale(width):
    from rwkv_jax.ops.fused.float8 import Sums, to_float8

    x = np.array(normal(0, 5, width)) * np.array([[1], [2**20], [2**-20], [0], [1]], jnp.bfloat16)
    x[4, 7] = np.nan
    scales = np.float32(2 ** np.arange(5)), np.float32(2 ** (np.arange(width) % 3))
    exact = np.float32(x), np.abs(np.float32(x) * scales[0][:, None] * scales[1])
    for got, wanted in zip((to_float8(x), to_float8(Sums(x, scales), jnp.abs)), exact, strict=True):
        values = np.float32(got.steps) * np.float32(got.scale)[:, None]
        np.testing.assert_allclose(values[:4], as_fp8(wanted[:4]), rtol=1e-6)
        assert np.isnan(values[4]).any()


def test_large_products_are_finished_as_in_numpy():
    matmul = fusing.fused_blocks().matmul
    x, weights = normal(0, 512, 192), normal(1, 512, 192) / 8
    if is_portable():
        pytest.skip("only Hopper has these kernels")
    exact = np.asarray(x, np.float64) @ np.asarray(weights, np.float64).T
    terms = [(x[:, :128], weights[:, :128]), (x[:, 128:], weights[:, 128:])]
    got = jax.jit(matmul.product_then, static_argnums=1)(terms, jnp.abs)
    assert relative_error(got, np.abs(exact)) < 2**-8
    targets = np.where(np.arange(512) % 2, exact.argmax(1), np.arange(512)).astype(np.int32)
    logprobs, chosen, best = jax.jit(matmul.summarise_logits)(x, weights, targets)
    wanted = exact[np.arange(512), targets] - np.log(np.exp(exact).sum(1))
    np.testing.assert_allclose(logprobs, wanted, atol=1e-4)
    np.testing.assert_array_equal(chosen == best, targets == exact.argmax(1))


# With the first, the last program repeats neurons. With the second, a program has two shares of them.
@pytest.mark.parametrize(("kind", "width", "neurons"), [("bfloat16", 2048, 20), ("int8", 4096, 32)])
def test_skipping_zeros_reads_only_the_other_columns_and_rounds_only_the_sums(kind, width, neurons):
    blocks, x, stream = fusing.fused_blocks(), normal(0, 1, width), normal(2, 1, width)
    # Each neuron is one input. There are runs with none in use, with all, with one, and with every third.
    is_used = np.ones(192, bool)
    is_used[:32] = is_used[64:95] = is_used[96::3] = is_used[97::3] = False
    key = Dense(jnp.asarray(np.eye(192, width) * is_used[:, None], jnp.bfloat16))
    value = Dense(normal(1, width, 192))
    if kind == "int8":
        key, value = quantized(kind, key), quantized(kind, value)
    weights = np.asarray(value.matrix() if kind == "int8" else value.weight, np.float64)
    value = value if kind == "int8" else Dense(jnp.where(is_used, value.weight, np.nan))

    @jax.jit
    def run(key, value, x, stream):
        job = blocks.Product(key, x)
        parts = blocks.products.skip_zeros(blocks.Chain(), job, blocks.products.by_columns(value))
        return parts, blocks.sparse.add_parts(blocks.Chain(), stream, parts)

    parts, total = run(key, value, x, stream)
    terms, exact = (np.asarray(x[:, :192], np.float64) * is_used * weights).T, np.zeros(parts.shape)
    np.add.at(exact, np.arange(192) // neurons, terms)
    np.testing.assert_allclose(np.float32(parts), exact, rtol=2**-8, atol=1e-6)  # Half of a last bit.
    assert relative_error(total, exact.sum(0) + np.asarray(stream, np.float64)) < 2**-8
    assert np.isnan(np.float32(run(key, value, x.at[0, 70].set(np.nan), stream)[1])).all()


def test_programs_that_start_together_take_turns_to_ask_for_weights(monkeypatch):
    from rwkv_jax.ops.fused import pacing

    def delays(programs, cycles):
        reads = [each * pacing._RATE for each in cycles]
        found = (pacing.delay(programs, reads, at, jnp.arange(n)) for at, n in enumerate(programs))
        return [each if each is None else each.tolist() for each in found]

    card = types.SimpleNamespace(core_count=2, device_kind="NVIDIA H100", compute_capability="9.0")
    monkeypatch.setattr(pacing.devices, "default_device", lambda: card)
    # Six programs start at once, four more when the second stage has left, and the rest one by one.
    assert delays([1, 3, 1, 7], [0, 10, 0, 20]) == [None, [0, 10, 20], None, [30, 0, 20, 40, 60, 0, 0]]
    assert delays([1, 6, 2], [0, 10, 10]) == [None] * 3 and delays([4], [10]) == [None]
    card.compute_capability = "10.0"
    assert delays([1, 3], [0, 10]) == [None] * 2


def test_a_burst_is_cut_into_even_runs_between_writes():
    lagging = fusing.fused_blocks().lagging
    kept = [jax.eval_shape(lambda n=n: lagging.room_to_keep(2, 4, n)).shape[2] for n in (1, 7, 8, 14)]
    assert kept == [1, 6, 3, 6]
