"""burn_dragon's "rwkv8" recurrence, against its closed form in float64."""

import functools
import json

import jax
import numpy as np
import pytest
from typer.testing import CliRunner

import rwkv_jax as rj
from rwkv_jax import cli

MODES = ["rnn", "parallel"]


def inputs(length, seed=0):
    """Decays at and near both ends, a step and a channel with no query, and a state that is not empty."""
    random = np.random.default_rng(seed)
    q, v = random.random((2, 2, length, 5)), random.normal(size=(2, 1, length, 3))
    q[:, :, 3:4], q[0, 0, :, 2] = 0, 0
    decay = np.array([[[0, 1e-20, 0.5, 0.999, 1], random.uniform(0.75, 0.99, 5)]])
    norm = random.uniform(0.5, 2, (2, 2, 5))
    state = norm[..., None] * random.normal(size=(2, 2, 5, 3)), norm
    return jax.tree.map(np.float32, (q, v, decay, state))


def closed_form(q, v, decay, state):
    q, v, decay, (rho, norm) = jax.tree.map(np.float64, (q, v, decay, state))

    def before(t):
        keys = decay[:, :, None] ** np.arange(t)[::-1, None] * q[:, :, :t]
        return (decay**t)[..., None] * rho + keys.swapaxes(2, 3) @ v[:, :, :t], decay**t * norm + keys.sum(2)

    def read(t):
        (r, n), share = before(t), q[:, :, t] / (q[:, :, t].sum(-1, keepdims=True) + 1e-6)
        return (share[..., None] * r / (n[..., None] + 1e-6)).sum(2)

    return np.stack([read(t) for t in range(q.shape[2])], 2), before(q.shape[2])


def assert_close(got, wanted):
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        assert x.shape == y.shape
        np.testing.assert_allclose(x, y, rtol=0, atol=1e-5 * np.abs(y).max(initial=1), equal_nan=False)


def total(results):
    return sum((x * np.cos(np.arange(x.size)).reshape(x.shape)).sum() for x in jax.tree.leaves(results))


@functools.partial(jax.jit, static_argnums=1)
def gradients(x, mode):
    return jax.grad(lambda x: total(rj.ops.rwkv8(*x, mode=mode)))(x)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("length", [1, 140])
def test_it_equals_the_closed_form(mode, length):
    assert_close(rj.ops.rwkv8(*inputs(length), mode=mode), closed_form(*inputs(length)))


def test_no_state_is_the_empty_state_and_no_steps_leave_it_alone():
    q, v, decay, state = inputs(140)
    context, last = rj.ops.rwkv8(q, v, decay)
    assert not context[:, :, 0].any()
    assert_close((context, last), closed_form(q, v, decay, jax.tree.map(np.zeros_like, state)))
    assert_close(rj.ops.rwkv8(*inputs(0), mode="parallel"), (np.zeros((2, 2, 0, 3)), inputs(0)[3]))


def test_gradients_agree_and_match_finite_differences():
    x = inputs(140)
    # Where a query or its sum is 0, the slope is near 1e6 and would hide the other entries.
    x = (x[0] + np.float32(0.1), *x[1:])
    by_steps, whole = (gradients(x, mode) for mode in MODES)
    assert_close(whole, by_steps)
    leaves, tree = jax.tree.flatten(jax.tree.map(np.float64, x))
    for index, slope in enumerate(jax.tree.leaves(whole)):
        step = 1e-7 * np.random.default_rng(index).normal(size=slope.shape)
        high, low = (
            total(closed_form(*tree.unflatten([*leaves[:index], leaves[index] + s, *leaves[index + 1 :]])))
            for s in (step, -step)
        )
        assert (slope * step).sum() == pytest.approx((high - low) / 2, rel=1e-3)


def test_gradients_are_finite_with_zero_queries_and_an_empty_state():
    q, v, decay, state = inputs(140)
    for x in ((q, v, decay, state), (0 * q, v, decay, jax.tree.map(np.zeros_like, state))):
        by_steps, whole = (gradients(x, mode) for mode in MODES)
        assert all(np.isfinite(g).all() for g in jax.tree.leaves(by_steps))
        assert_close(whole, by_steps)


def test_ten_thousand_steps_are_finite_in_linear_memory():
    x = inputs(10_000)
    assert_close(*(rj.ops.rwkv8(*x, mode=mode) for mode in MODES))
    compiled = gradients.lower(x, "parallel").compile()
    assert all(np.isfinite(g).all() for g in jax.tree.leaves(compiled(x)))
    assert compiled.memory_analysis().temp_size_in_bytes < 10 * x[0].nbytes


def test_mistakes_are_named():
    q, v, decay, (rho, norm) = inputs(1)
    for arguments, message in (
        ((q, v, decay, (rho[:1], norm)), r"\(2, 2, 5, 3\).*found \(\(1, 2, 5, 3\)"),
        ((q, v, decay, rho), "a pair"),
        ((q, v[:, 0], decay), r"value \[B, 1, T, E\]"),
        ((q, v, decay[0]), r"decay \[1, H, K\]"),
        ((q.astype(int), v, decay), "floating-point query"),
        ((-q, v, decay), "must not be negative"),
        ((q, v, 2 * decay), "from 0 to 1"),
    ):
        with pytest.raises(rj.RWKVError, match=message):
            rj.ops.rwkv8(*arguments)
    with pytest.raises(rj.RWKVError, match="no mode 'pallas'"):
        rj.ops.rwkv8(q, v, decay, mode="pallas")


def test_the_benchmark_reports_burn_dragons_fields():
    report = json.loads(CliRunner().invoke(cli.app, ["bench", "rwkv8"], catch_exceptions=False).stdout)
    (result,) = report["results"]
    assert (list(report), report["profile"]) == (["benchmark", "profile", "results"], "compact")
    assert " ".join(result) == (
        "case warmup repetitions host_loop_forward_ms tensorized_forward_ms forward_speedup_x "
        "host_loop_backward_ms tensorized_backward_ms backward_speedup_x "
        "context_max_abs rho_max_abs rho_norm_max_abs"
    )
    sizes = {"batch": 1, "heads": 1, "time": 8, "latent": 16, "embd": 16}
    assert result["case"] == {"name": "b1_h1_t8_l16_e16", **sizes}
    assert result["forward_speedup_x"] == result["host_loop_forward_ms"] / result["tensorized_forward_ms"]
    assert 0 < max(result[f"{name}_max_abs"] for name in ("context", "rho", "rho_norm")) < 1e-5
