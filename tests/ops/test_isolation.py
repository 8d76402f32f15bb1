"""What is not finite stays in its own document, in every recurrence and in attention."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rwkv_jax as rj
from rwkv_jax.ops import attention, wkv6
from rwkv_jax.ops.span import Span
from rwkv_jax.ops.wkv4 import Sums, wkv4
from tests.checks import assert_equal, assert_identical, relative_error
from tests.ops.cases import BF16_ERROR, make, way_fixture  # noqa: F401

STARTS = np.isin(np.arange(300), [20, 40, 100, 220]).reshape(2, 150)
SPAN = Span(None, STARTS)


def check(run, x, state, faults, bound):
    """Spoil the first row's incoming state, and then its token 30 in each (input, value) of `faults`."""
    clean = run(x, state)
    cases = [(x, jax.tree.map(lambda t: t.at[0].set(np.nan) if t.dtype == "f" else t, state), range(20))]
    for index, value in faults:
        spoilt = [t.at[0, 30].set(value) if i == index else t for i, t in enumerate(x)]
        cases.append((spoilt, state, range(20, 40)))
    for x, state, document in cases:
        got, others = run(x, state), np.delete(np.arange(150), document)
        assert not np.isfinite(np.float32(got[0][0, document.start : document.stop])).all()
        assert relative_error(got[0][0, others], clean[0][0, others]) < bound
        for after, wanted in zip(*map(jax.tree.leaves, (got[1], clean[1])), strict=True):
            assert np.array_equal(after, wanted) or relative_error(after, wanted) < bound
        assert_identical(got[0][1], clean[0][1])


def test_rwkv7(way):
    *x, state = make(2, 150, 1, way[1])
    run = jax.jit(lambda x, state: rj.ops.wkv7(*x, state, starts=STARTS, mode=way[0]))
    # The last is finite, but overflows.
    faults = [(0, np.nan), (1, np.nan), (2, np.inf), (3, np.nan), (4, -np.inf), (5, np.nan), (2, 3e38)]
    check(run, x, state, faults, 1e-5 if way[1] == "float32" else BF16_ERROR)


@pytest.mark.parametrize("mode", ["rnn", "parallel", "pallas"])
def test_rwkv6(request, mode):
    if mode == "pallas":
        request.getfixturevalue("kernel")
    *x, u, _, state = make(2, 150, 1, "bfloat16" if mode == "pallas" else "float32")
    x[1] = jnp.float32(x[1])
    run = jax.jit(lambda x, state: wkv6.wkv6(wkv6.Inputs(*x, u[0, 0]), state, SPAN, mode))
    faults = [(0, np.nan), (1, np.nan), (2, np.inf), (3, np.nan)]
    check(run, x, state, faults, BF16_ERROR if mode == "pallas" else 1e-5)


@pytest.mark.parametrize("mode", ["rnn", "parallel"])
def test_rwkv4(mode):
    r, log_w, k, v = (t[:, :, 0] for t in make(2, 150, 1)[:4])
    run = jax.jit(lambda x, sums: wkv4(*x, r[0, 0], sums, SPAN, mode))
    faults = [(0, np.nan), (0, np.inf), (1, np.nan), (1, -np.inf), (2, np.nan)]
    check(run, [k, v, log_w], Sums(r[:, 1], jnp.exp(r[:, 2]), r[:, 3]), faults, 1e-5)


@pytest.mark.parametrize("at_once", [32, 256])
def test_attention(monkeypatch, at_once):
    monkeypatch.setattr(attention, "_QUERIES_AT_ONCE", at_once)
    q, _, k, v, *_ = make(2, 150, 2, size=8)
    run = jax.jit(lambda x, cache: attention.attend(*x, cache, SPAN, 1e4, True))
    _, cache = run([q, k, v], attention.empty_cache(2, 128, 2, 8))
    check(run, [q, k, v], cache, [(0, np.nan), (1, np.nan), (1, np.inf), (2, np.nan), (2, np.inf)], 1e-5)


def test_under_vmap_and_a_gradient_the_results_are_the_same():
    *x, state = make(2, 150, 1, size=8)
    x[3] = x[3].at[0, 30].set(np.nan)

    def one(starts, *x):
        return jax.vjp(lambda *x: rj.ops.wkv7(*x, starts=starts, mode="parallel")[0], *x)[0]

    y = jax.jit(jax.vmap(one))(*(t[:, None] for t in (STARTS, *x, state)))
    assert np.flatnonzero(np.isnan(y).any((1, 3, 4))).tolist() == list(range(30, 40))


def test_a_function_with_starts_can_be_exported():
    *x, state = make(2, 150, 1, size=8)
    run = jax.jit(lambda *x: rj.ops.wkv7(*x, starts=STARTS, mode="parallel"))
    assert_equal(jax.export.export(run)(*x, state).call(*x, state), run(*x, state))
