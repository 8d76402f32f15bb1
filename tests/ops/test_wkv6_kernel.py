"""The Hopper kernel of RWKV-5 and RWKV-6."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rwkv_jax as rj
from rwkv_jax import devices
from rwkv_jax.ops import wkv6
from rwkv_jax.ops.span import Span
from rwkv_jax.ops.wkv7 import check, modes
from tests.checks import relative_error
from tests.ops.cases import BF16_ERROR

needs_new_jax = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the kernel needs a newer JAX")


def inputs(length=150, heads=2):
    random = np.random.default_rng(0)
    r, k, v, z = random.standard_normal((4, 1, length, heads, 64))
    r, k, v = (jnp.asarray(t, "bfloat16") for t in (r, k, v))
    # Some channels forget at once, and some hardly at all.
    log_w = -np.exp(2 * z + np.linspace(-12, 4, 64))
    u, state = random.standard_normal((heads, 64)), random.standard_normal((1, heads, 64, 64))
    return wkv6.Inputs(r, jnp.float32(log_w), k, v, jnp.float32(u)), jnp.float32(state)


def test_with_decays_from_zero_to_one_documents_and_padding(kernel):
    (x, state), at = inputs(), np.arange(150)[None]
    span = Span(at < 140, np.isin(at, [70, 71, 100, 128]))
    settings = None
    if jax.default_backend() == "cpu":
        from jax._src.pallas.mosaic_gpu.interpret import interpret_pallas_call
        from jax.experimental.pallas import mosaic_gpu as plgpu

        settings = plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True))
    with settings or contextlib.nullcontext():
        y, end = jax.block_until_ready(jax.jit(wkv6.wkv6, static_argnums=3)(x, state, span, "pallas"))
    assert not (settings and interpret_pallas_call.get_races().races_found)

    (r, log_w, k, v, u), s, wanted = (np.asarray(t, float) for t in x), np.asarray(state[0], float), []
    assert (np.exp(log_w) == 0).any()
    for t in range(140):
        s, new = s * ~span.starts[0, t], np.einsum("hj,hi->hji", k[0, t], v[0, t])
        wanted.append(np.einsum("hj,hji->hi", r[0, t], s + u[..., None] * new))
        s = np.exp(log_w[0, t, ..., None]) * s + new
    assert max(map(relative_error, y[0, :140], wanted)) < BF16_ERROR
    assert relative_error(end[0], s) < BF16_ERROR


@pytest.fixture
def hopper(monkeypatch):
    monkeypatch.setattr(devices, "is_hopper", lambda device: True)
    monkeypatch.setattr(devices, "on_cpu", lambda: False)
    monkeypatch.setattr(modes, "faults", {})


@needs_new_jax
def test_the_gradient_is_the_chunked_forms(hopper):
    x, state = inputs(length=70, heads=1)

    def gradient(mode):
        return jax.grad(lambda *given: wkv6.wkv6(*given, Span(None, None), mode)[0].var(), (0, 1))

    got, exact = jax.jit(gradient("pallas"))(x, state), jax.jit(gradient("rnn"))(x, state)
    assert max(jax.tree.leaves(jax.tree.map(relative_error, got, exact))) < BF16_ERROR


def outline(architecture):
    config = rj.Config(architecture=architecture, layers=1, width=128, vocab_size=256)
    return jax.eval_shape(lambda: rj.init_model(config, jax.random.key(0), dtype="bfloat16"))


@needs_new_jax
@pytest.mark.parametrize("architecture", ["rwkv5.0", "rwkv6"])
def test_auto_lowers_a_model_to_the_kernel_for_cuda_alone(hopper, architecture):
    traced = jax.jit(rj.forward).trace(outline(architecture), np.ones((2, 70), np.int32))
    texts = (traced.lower(lowering_platforms=(name,)).as_text() for name in ("cuda", "cpu"))
    assert ["mosaic_gpu" in text for text in texts] == [True, False]


@needs_new_jax
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs a device on which the kernel fails")
def test_after_a_failed_check_auto_takes_xla_and_rwkv7_keeps_its_kernel(hopper):
    heads = modes.Wkv6Heads(64)
    assert modes.choose_mode("auto", "bfloat16", heads, 4096) == "pallas"
    with pytest.warns(UserWarning, match="Using XLA.*failed its check"):
        check.check_kernel("auto", "bfloat16", heads)
    assert [modes.choose_mode("auto", "bfloat16", h, 4096) for h in (heads, 64)] == ["parallel", "pallas"]
