"""The fused kernels against the plain model in float32, which other tests hold to the oracle."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rwkv_jax as rj
from rwkv_jax.engine.step import layers_in_mode
from rwkv_jax.model import fusing
from rwkv_jax.model.forward import run_layers
from rwkv_jax.model.init import random_model
from rwkv_jax.model.projections import Dense, LoRA
from rwkv_jax.model.quantizing import quantize_matrix
from rwkv_jax.ops.span import Span
from rwkv_jax.ops.wkv7 import parts
from tests.checks import assert_identical, relative_error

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


def compare_block(model, layer, span, shape):
    """The second layer, from a random state. Returns the states before and after."""
    x, first_v = normal(0, *shape, 256), normal(1, *shape, 256)
    empty = rj.init_state(model, shape[0]).layers[1:]
    state = jax.tree.map(lambda leaf: normal(leaf.size, *leaf.shape).astype(jnp.float32), empty)
    fused = fusing.fused_blocks().for_steps(layer) if shape[1] == 1 else layer
    y, _, after = jax.jit(layers_in_mode, static_argnums=5)((fused,), x, first_v, state, span, fusing.FUSED)
    wanted, _, exact = run_layers((layer,), x.astype(jnp.float32), first_v, state, span, "rnn")
    valid = np.ones(shape, bool) if span.valid is None else span.valid
    assert relative_error(y[valid], wanted[valid]) < ROUNDING
    for got, leaf in zip(jax.tree.leaves(after), jax.tree.leaves(exact), strict=True):
        assert relative_error(got, leaf) < ROUNDING
    return state, after


def test_a_step_is_the_plain_one_and_leaves_resting_rows_alone(wide):
    layer = wide.layers[1]
    att = layer.att.replace(key=quantized("int8", layer.att.key), value=quantized("nf4", layer.att.value))
    fed = np.array([[True], [False], [True]])
    before, after = compare_block(wide, layer.replace(att=att), Span(fed, None), (3, 1))
    assert_identical(*(jax.tree.map(lambda leaf: leaf[1], state) for state in (before, after)))


def test_a_sequence_in_parts_with_documents_and_padding_is_the_plain_one(wide, monkeypatch):
    monkeypatch.setattr(parts, "_FEWEST", 2)
    monkeypatch.setattr(parts, "_SHORTEST", 128)
    at = np.arange(256)[None]
    compare_block(wide, wide.layers[1], Span(at < 230, np.isin(at, [150, 160])), (1, 256))


@pytest.mark.parametrize("kind", ["bfloat16", "int8", "nf4"])
def test_few_tokens_products_round_only_their_sums(kind):
    blocks, x, dense = fusing.fused_blocks(), normal(0, 2, 2304), Dense(normal(1, 32, 2304))
    matrix = dense if kind == "bfloat16" else quantized(kind, dense)
    weights = np.asarray(matrix.matrix() if kind in ("int8", "nf4") else dense.weight, np.float64)
    (got,) = jax.jit(blocks._multiply_few)([blocks.Product(matrix, x, dtype=jnp.float32)])
    assert relative_error(got, np.asarray(x, np.float64) @ weights.T) < 1e-6


@pytest.mark.parametrize("tokens", [64, 256])
def test_grouped_products_are_numpys(tokens):
    blocks, sizes = fusing.fused_blocks(), [(64, 448), (768, 96)]
    jobs = [blocks.Product(normal(n, m, n), normal(m, tokens, n), then=jnp.abs) for m, n in sizes]
    for got, job in zip(jax.jit(blocks.grouped.grouped)(jobs), jobs, strict=True):
        exact = np.asarray(job.x, np.float64) @ np.asarray(job.matrix, np.float64).T
        assert relative_error(got, np.abs(exact)) < 2**-8


def test_large_products_are_finished_as_in_numpy():
    matmul = fusing.fused_blocks().matmul
    x, weights = normal(0, 512, 192), normal(1, 512, 192) / 8
    exact = np.asarray(x, np.float64) @ np.asarray(weights, np.float64).T
    got = jax.jit(matmul.product_then, static_argnums=2)(x, weights, jnp.abs)
    assert relative_error(got, np.abs(exact)) < 2**-8
    targets = np.where(np.arange(512) % 2, exact.argmax(1), np.arange(512)).astype(np.int32)
    logprobs, chosen, best = jax.jit(matmul.summarise_logits)(x, weights, targets)
    wanted = exact[np.arange(512), targets] - np.log(np.exp(exact).sum(1))
    np.testing.assert_allclose(logprobs, wanted, atol=1e-4)
    np.testing.assert_array_equal(chosen == best, targets == exact.argmax(1))


def test_reading_and_generating_take_the_fused_kernels(wide, monkeypatch):
    blocks, lengths = fusing.fused_blocks(), []
    run = blocks.run_layers
    monkeypatch.setattr(blocks, "run_layers", lambda *a: lengths.append(a[1].shape[1]) or run(*a))
    prompt = np.random.default_rng(0).integers(256, size=70).tolist()
    out = rj.LanguageModel(wide).generate(prompt, max_tokens=2, seed=0, end_ids=[])
    assert {length == 1 for length in lengths} == {False, True}
    logits, state = rj.forward(wide.replace(dtype=np.dtype("float32")), [[0, *prompt, *out.tokens]])
    assert relative_error(out.snapshot.logits, logits[0, -1]) < ROUNDING
    assert relative_error(out.snapshot.state.layers[1].wkv, state.layers[1].wkv) < ROUNDING


def test_kernels_that_fail_to_compile_warn_once_and_leave_the_plain_blocks(wide, monkeypatch):
    monkeypatch.setattr(fusing, "_faults", {})
    with pytest.warns(UserWarning, match="failed to compile: ZeroDivisionError"):
        assert fusing.step_mode(wide, "auto", 1, lambda mode: 1 / 0) is None
    assert fusing.step_mode(wide, "auto", 1, pytest.fail) is None


def test_only_a_plain_bfloat16_model_in_a_kernel_mode_is_fused(wide):
    assert fusing.step_mode(wide, "auto", 64, id) == fusing.FUSED
    adapted = wide.replace(head=LoRA(wide.head, normal(0, 2, 256), normal(1, 256, 2), 1.0))
    for model, mode, length in [(wide, "rnn", 1), (wide, "auto", 3), (adapted, "auto", 1)]:
        assert fusing.step_mode(model, mode, length, pytest.fail) is None
    assert "default device" in fusing.fusing_obstacle(jax.device_get(wide))
    assert "bfloat16" in fusing.fusing_obstacle(wide.replace(dtype=np.dtype("float32")))
