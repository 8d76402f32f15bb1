"""The forms that a CPU takes for a few tokens and for many heads, against NumPy in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rwkv_jax.ops.streamed import can_stream, project, streamed_product
from rwkv_jax.ops.wkv7 import scan
from rwkv_jax.ops.wkv7.inputs import Inputs
from tests.checks import assert_equal


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("f")


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("tokens", [(), (1, 1), (2, 3), (65,), (0, 2)])
def test_a_projection_is_the_same_for_any_number_of_tokens(tokens, dtype):
    x, weight = normal(*tokens, 48).astype(dtype), normal(23, 48)
    y = jax.jit(project)(x, weight)
    assert (y.shape, y.dtype) == ((*tokens, 23), jnp.float32)
    np.testing.assert_allclose(y, x.astype(float) @ weight.astype(dtype).astype(float).T, atol=1e-5)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("tokens", [1, 3])
def test_a_projection_has_the_gradients_of_a_product_under_vmap(tokens, dtype):
    # Small integers keep every result exact in bfloat16 too.
    x, weight, change = (normal(*shape).round() for shape in [(2, tokens, 16), (5, 16), (2, tokens, 5)])

    def slopes(x, weight, change):
        return jax.vjp(jax.vmap(project, (0, None)), x.astype(dtype), weight.astype(dtype))[1](change)

    assert_equal(jax.jit(slopes)(x, weight, change), (change @ weight, np.einsum("bto,bti->oi", change, x)))


def test_a_streamed_product_and_its_gradient_round_no_activation():
    codes = np.random.default_rng(0).integers(-127, 128, (19, 48), np.int8)
    x, change = normal(48), normal(19)
    x[0], codes[:, 0] = 1e6, 0  # Any scale shared with this outlier would lose the rest.
    y, pull = jax.vjp(jax.jit(lambda x: streamed_product(x, codes)), x)
    assert_equal(y, codes @ x.astype(float))
    assert_equal(pull(change)[0], change.astype(float) @ codes)


@pytest.mark.parametrize("dtype", [jnp.int8, jnp.bfloat16])
def test_a_streamed_matrix_is_never_expanded_nor_once_a_row_for_gradients(dtype):
    x, matrix = jax.ShapeDtypeStruct((8, 256), jnp.float32), jax.ShapeDtypeStruct((4096, 256), dtype)
    if dtype == jnp.bfloat16 and jax.__version_info__ < (0, 11, 2):
        assert not can_stream(jnp.ones(256), jnp.ones((4, 256), dtype))
        return

    def expanded_matrices(function):
        return jax.jit(function).lower(x, matrix).compile().memory_analysis().temp_size_in_bytes / 2**22

    slope = jax.grad(lambda x, matrix: jnp.sin(streamed_product(x, matrix)).sum())
    assert expanded_matrices(lambda x, matrix: streamed_product(x[0], matrix)) < 0.25
    assert expanded_matrices(jax.vmap(slope, (0, None))) < 3


def test_heads_in_groups_that_straddle_rows_keep_their_own_states_and_starts(monkeypatch):
    monkeypatch.setattr(scan, "_CPU_STATE", 2 * 4 * 4)
    r, log_w, k, v, a, b = normal(6, 2, 5, 3, 4) / 2
    x, state = Inputs(r, -abs(log_w), k, v, a, b), normal(2, 3, 4, 4)
    starts = np.array([[0, 0, 1, 0, 0], [1, 0, 0, 0, 0]], bool)
    state[1] = np.nan

    s, wanted = state.astype(float), []
    for t in range(5):
        s[starts[:, t]] = 0
        s = s * np.exp(x.log_w[:, t, :, None]) + s @ a[:, t, ..., None] * b[:, t, :, None]
        s += v[:, t, ..., None] * k[:, t, :, None]
        wanted.append((s @ r[:, t, ..., None])[..., 0])
    assert_equal(scan.wkv7_scan(x, state, starts), (np.stack(wanted, 1), s))

    def slopes():
        return jax.jit(jax.grad(lambda *inputs: scan.wkv7_scan(*inputs, starts)[0].sum(), (0, 1)))(x, state)

    grouped = slopes()
    assert all(np.isfinite(slope).all() for slope in jax.tree.leaves(grouped))
    monkeypatch.undo()
    assert_equal(grouped, slopes())
