"""The gradients of every implementation, by every input and the start state, against the scan's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import rwkv_jax as rj
from tests.checks import relative_error
from tests.ops.cases import BF16_ERROR, make, way_fixture  # noqa: F401

NAMES = "r", "log_w", "k", "v", "a", "b", "state"


def gradients(run, x):
    """Of a random linear function of y and the last state."""
    results, pull = jax.vjp(run, *x)
    random = np.random.default_rng(1)
    return pull(
        tuple(jnp.asarray(random.standard_normal(t.shape), "bfloat16").astype(t.dtype) for t in results)
    )


def check(way, run, x, **span):
    wanted = gradients(lambda *x: rj.ops.wkv7(*x, mode="rnn", **span), [t.astype("float32") for t in x])
    for name, got, exact, given in zip(NAMES, gradients(run, x), wanted, x, strict=True):
        assert got.dtype == given.dtype
        bound = 1e-5 if way[1] == "float32" else BF16_ERROR
        assert relative_error(got, exact) < bound, name


def test_the_scans_own_match_finite_differences():
    starts = np.arange(6)[None] == 4
    check_grads(lambda *x: rj.ops.wkv7(*x, starts=starts, mode="rnn"), make(1, 6, 1, size=4), 1, eps=1e-2)


@pytest.mark.parametrize("mode", ["rnn", "parallel"])
def test_a_gradient_does_not_keep_a_state_for_every_token(mode):
    x = jax.ShapeDtypeStruct((1, 16384, 1, 64), "float32")
    gradient = jax.jit(jax.grad(lambda x: rj.ops.wkv7(*[x] * 6, mode=mode)[0].sum()))
    assert gradient.lower(x).compile().memory_analysis().temp_size_in_bytes < 16384 * 64 * 64 * 4


@pytest.mark.parametrize("case", ["mixed", "strong", "repeat"])
def test_with_documents_that_start_anywhere(way, case):
    starts = np.isin(np.arange(300), [0, 5, 6, 40, 127, 128, 149, 214]).reshape(2, 150)
    x = make(2, 150, 1, way[1], case)
    check(way, lambda *x: rj.ops.wkv7(*x, starts=starts, mode=way[0]), x, starts=starts)


def test_on_a_run_of_one_token_with_one_target_after_a_long_run(way):
    """S a and dS b are then small differences of large terms."""
    *x, _ = make(2, 4096, 1, way[1], "repeat")
    x, state = [t[:, :150] for t in x], rj.ops.wkv7(*x, mode="rnn")[1]

    def slopes(mode, *x):
        _, pull = jax.vjp(lambda *x: rj.ops.wkv7(*x, mode=mode), *x, state)
        return pull((x[3], jnp.zeros_like(state)))

    wanted = slopes("rnn", *(t.astype("float32") for t in x))
    for name, got, exact in zip(NAMES, slopes(way[0], *x), wanted, strict=True):
        assert relative_error(got, exact) < (2e-3 if way[1] == "float32" else 0.015), name


def test_with_padding(way):
    span = {"lengths": [150, 100], "starts": np.arange(300).reshape(2, 150) % 97 == 96}
    check(way, lambda *x: rj.ops.wkv7(*x, mode=way[0], **span), make(2, 150, 1, way[1]), **span)


def test_two_chained_halves_give_the_gradient_of_the_whole(way):
    def halves(*x):
        first, state = rj.ops.wkv7(*(t[:, :40] for t in x[:6]), x[6], mode=way[0])
        second, state = rj.ops.wkv7(*(t[:, 40:] for t in x[:6]), state, mode=way[0])
        return jnp.concatenate([first, second], axis=1), state

    check(way, halves, make(1, 80, 2, way[1]))


def test_under_vmap(way):
    def mapped(*x):
        results = jax.vmap(lambda *x: rj.ops.wkv7(*x, mode=way[0]))(*(t[:, None] for t in x))
        return tuple(t[:, 0] for t in results)

    check(way, mapped, make(2, 70, 1, way[1]))
