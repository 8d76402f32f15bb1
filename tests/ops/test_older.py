"""The recurrences of RWKV-4 to 6 against float64, where a careless parallel form overflows."""

import jax
import numpy as np
import pytest

from rwkv_jax.ops.span import Span
from rwkv_jax.ops.wkv4 import Sums, wkv4
from rwkv_jax.ops.wkv6 import Inputs, wkv6
from tests.checks import assert_equal

WHOLE = Span(None, None)


def with_gradients(function, *inputs):
    def run(*inputs):
        results, pull = jax.vjp(function, *inputs)
        return results, pull(jax.tree.map(jax.numpy.ones_like, results))

    results, gradients = jax.jit(run)(*jax.tree.map(np.float32, inputs))
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(gradients))
    return results


@pytest.mark.parametrize("mode", ["rnn", "parallel"])
def test_rwkv4_with_huge_keys(mode):
    random = np.random.default_rng(0)
    k, v = np.float32(random.standard_normal((2, 1, 100, 16)) * [[[[100]]], [[[1]]]]).astype(float)
    log_w, bonus = -np.exp(np.linspace(-8, 5, 16)), random.standard_normal(16)
    start = Sums(*random.uniform(0.5, 2, (3, 1, 16)))
    (top, bottom), wanted = np.array(start[:2]) * np.exp(start.exponent), []
    for key, value in zip(np.exp(k[0]), v[0], strict=True):
        wanted.append((top + np.exp(bonus) * key * value) / (bottom + np.exp(bonus) * key))
        top, bottom = np.exp(log_w) * top + key * value, np.exp(log_w) * bottom + key
    y, end = with_gradients(lambda *x: wkv4(*x, WHOLE, mode), k, v, log_w + 0 * k, bonus, start)
    assert_equal((y[0], end.numerator / end.denominator), (np.concatenate(wanted), top / bottom))


def test_rwkv6_gives_a_gradient_for_each_example_under_vmap():
    """This shape can crash JAX 0.10.2 on a CPU."""
    x = np.float32(np.random.default_rng(0).standard_normal((2, 1, 200, 4, 32)))

    def loss(x, mode):
        return wkv6(Inputs(x, -x * x, x, x, x[0, 0]), np.ones((1, 4, 32, 32), "f"), WHOLE, mode)[0].var()

    slopes = jax.jit(jax.vmap(jax.grad(loss), (0, None)), static_argnums=1)
    assert_equal(slopes(x, "parallel"), slopes(x, "rnn"))


@pytest.mark.parametrize("mode", ["rnn", "parallel"])
def test_rwkv6_with_decays_from_zero_to_one(mode):
    random = np.random.default_rng(0)
    r, k, v, z = random.standard_normal((4, 1, 150, 2, 8))
    log_w, u, start = (
        -np.exp(4 * z - 3),
        random.standard_normal((2, 8)),
        random.standard_normal((1, 2, 8, 8)),
    )
    w = np.exp(log_w)
    assert (w == 0).any()
    s, wanted = start[0], []
    for t in range(150):
        new = np.einsum("hj,hi->hji", k[0, t], v[0, t])
        wanted.append(np.einsum("hj,hji->hi", r[0, t], s + u[..., None] * new))
        s = w[0, t, ..., None] * s + new
    y, end = with_gradients(lambda *x: wkv6(*x, WHOLE, mode), Inputs(r, log_w, k, v, u), start)
    assert_equal((y[0], end[0]), (np.array(wanted), s))
