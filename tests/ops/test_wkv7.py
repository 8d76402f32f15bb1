"""One suite for every implementation of the recurrence."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rwkv_jax as rj
from tests import oracle
from tests.checks import assert_equal, relative_error
from tests.ops.cases import BF16_ERROR, make, way_fixture  # noqa: F401


def check(way, x, lengths=None, starts=None):
    mode, dtype = way
    y, state = rj.ops.wkv7(*x, lengths=lengths, starts=starts, mode=mode)
    assert (y.dtype, state.dtype) == (dtype, jnp.float32)
    if lengths is not None:
        y = np.where((np.arange(y.shape[1]) < np.array(lengths)[:, None])[..., None, None], y, 0)
    wanted = oracle.wkv7(*x, lengths, starts)
    if dtype == "float32":
        assert_equal((y, state), wanted)
    else:
        assert max(map(relative_error, (y, state), wanted)) < BF16_ERROR


@pytest.mark.parametrize("case", ["mixed", "strong", "repeat"])
def test_matches_the_oracle(way, case):
    check(way, make(2, 150, 1, way[1], case))


@pytest.mark.parametrize("shape", [(1, 1, 3), (1, 64, 2), (3, 65, 1)])
def test_any_batch_length_and_head_count(way, shape):
    check(way, make(*shape, way[1]))


@pytest.mark.parametrize("places", [[0], [1], [63], [64], [5, 6, 40, 127, 128, 149], range(150)])
def test_documents_start_anywhere(way, places):
    starts = np.zeros((2, 150), bool)
    starts[0, list(places)] = starts[1, 70] = True
    check(way, make(2, 150, 1, way[1]), starts=starts)


def test_padding_is_ignored_whatever_it_holds(way):
    *x, state = make(2, 150, 1, way[1])
    starts = np.zeros((2, 150), bool)
    starts[:, [30, 100]] = True
    x = [t.at[0, 90:].set(jnp.nan).at[1].set(jnp.nan) for t in x]
    check(way, (*x, state), [90, 0], starts)
    _, after = rj.ops.wkv7(*x, state, lengths=[90, 0], starts=starts, mode=way[0])
    np.testing.assert_array_equal(after[1], state[1])


@settings(max_examples=15)
@given(st.lists(st.integers(0, 150), min_size=2, max_size=2), st.sets(st.integers(0, 299), max_size=12))
def test_any_padding_and_starts(lengths, places):
    starts = np.isin(np.arange(300), list(places)).reshape(2, 150)
    for mode in ("rnn", "parallel"):
        check((mode, "float32"), make(2, 150, 1), lengths, starts)


def test_groups_of_chunks_and_other_head_sizes():
    starts = np.random.default_rng(1).random((3, 700)) < 0.003
    check(("parallel", "float32"), make(3, 700, 5, size=8), starts=starts)


def test_a_long_run_of_one_token_stays_finite_and_near_the_oracle(way):
    mode, dtype = way
    # The interpreter takes a tenth of a second for each chunk.
    length = 2048 if mode == "pallas" and jax.default_backend() == "cpu" else 100_000
    x = make(1, length, 1, dtype, "repeat")
    y, state = rj.ops.wkv7(*x, mode=mode)
    assert np.isfinite(np.asarray(y, np.float32)).all()
    # With one token the step is one affine map, [S, I] -> [S, I] @ step, so a power gives the answer.
    _, log_w, k, v, a, b = (np.asarray(t[0, 0, 0], np.float64) for t in x[:6])
    step = np.block(
        [[np.diag(np.exp(log_w)) + np.outer(a, b), np.zeros((64, 64))], [np.outer(v, k), np.eye(64)]]
    )
    wanted = np.hstack([x[6][0, 0], np.eye(64)]) @ np.linalg.matrix_power(step, length)
    assert relative_error(state[0, 0], wanted[:, :64]) < 0.05


def test_the_default_state_is_empty_and_no_tokens_change_nothing():
    *x, state = make(2, 150, 1)
    assert_equal(rj.ops.wkv7(*x), oracle.wkv7(*x, 0 * state))
    y, after = rj.ops.wkv7(*(t[:, :0] for t in x), state, mode="parallel")
    assert y.shape == (2, 0, 1, 64)
    np.testing.assert_array_equal(after, state)


def test_vmap_equals_a_batch(way):
    mode, dtype = way
    x = make(2, 70, 1, dtype)
    mapped = jax.vmap(lambda *x: rj.ops.wkv7(*x, mode=mode))(*(t[:, None] for t in x))
    errors = map(relative_error, (t[:, 0] for t in mapped), oracle.wkv7(*x))
    assert max(errors) < (1e-5 if dtype == "float32" else BF16_ERROR)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": np.zeros((2, 150, 1, 32), "f")}, r"one shape.*k \(2, 150, 1, 32\)"),
        ({"v": np.zeros((2, 150, 1, 64), int)}, "floating-point"),
        ({"state": np.zeros((1, 1, 64, 64))}, r"state has shape \(1, 1, 64, 64\)"),
        ({"lengths": [151, 0]}, "holds 151"),
        ({"lengths": [-1, 0]}, "holds -1"),
        ({"lengths": [1.5, 2]}, "integers of shape"),
        ({"starts": np.zeros((2, 150), int)}, "booleans"),
        ({"mode": "fast"}, "no mode 'fast'"),
        ({"mode": "parallel", "log_w": np.full((2, 150, 1, 64), -5, "f")}, "-1 <= log_w <= 0"),
    ],
)
def test_bad_arguments_are_named(change, message):
    arguments = dict(zip(("r", "log_w", "k", "v", "a", "b", "state"), make(2, 150, 1), strict=True))
    with pytest.raises(rj.RWKVError, match=message):
        rj.ops.wkv7(**arguments | change)
