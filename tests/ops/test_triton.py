"""The Triton kernels: their results under the interpreter, where they are chosen, and their lowering."""

import functools
import re
import types
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

import rwkv_jax as rj
from rwkv_jax import devices
from rwkv_jax.ops.wkv7 import check, modes
from rwkv_jax.ops.wkv7.inputs import Inputs
from rwkv_jax.training.step import training_mode
from tests import oracle
from tests.checks import relative_error
from tests.ops.cases import BF16_ERROR, make, triton_kernel

STARTS = np.isin(np.arange(300), [0, 5, 6, 40, 127, 128, 149, 214]).reshape(2, 150)


@functools.partial(jax.jit, static_argnums=0)
def differentiate(mode, x, cotangents):
    results, pull = jax.vjp(lambda *x: rj.ops.wkv7(*x, starts=STARTS, mode=mode), *x)
    return results, pull(cotangents)


@pytest.mark.parametrize("case", ["mixed", "strong", "repeat"])
def test_results_and_gradients_with_documents_that_start_anywhere(case):
    x, random = list(make(2, 150, 2, "bfloat16", case)), np.random.default_rng(1)
    x[1] = jnp.float32(x[1])
    cotangents = tuple(random.standard_normal(t.shape).astype(t.dtype) for t in (x[0], x[6]))
    with triton_kernel():
        results, gradients = differentiate("triton", x, cotangents)
    assert max(map(relative_error, results, oracle.wkv7(*x, starts=STARTS))) < BF16_ERROR
    _, wanted = differentiate("rnn", *jax.tree.map(np.float32, (x, cotangents)))
    for name, got, exact, given in zip([*Inputs._fields, "state"], gradients, wanted, x, strict=True):
        assert got.dtype == given.dtype
        assert relative_error(got, exact) < BF16_ERROR, name


def test_auto_has_forward_mode_and_second_derivatives():
    *x, state = make(1, 70, 1, "bfloat16")

    def derivatives(mode, x):
        def loss(state):
            return (rj.ops.wkv7(*x, state, mode=mode)[1] ** 2).sum()

        return [jax.jvp(function, (state,), (state,))[1] for function in (loss, jax.grad(loss))]

    with pltpu.force_tpu_interpret_mode(True):  # On Hopper, "auto" would take another kernel.
        assert modes.choose_mode("auto", "bfloat16", 64, 70) == "triton"
        got = jax.jit(functools.partial(derivatives, "auto"))(x)
    wanted = jax.jit(functools.partial(derivatives, "rnn"))(jax.tree.map(np.float32, x))
    assert max(map(relative_error, got, wanted)) < BF16_ERROR


def test_training_takes_the_backward_kernel(machine):
    config = rj.Config(layers=1, width=64, vocab_size=256)
    model = jax.eval_shape(lambda: rj.init_model(config, jax.random.key(0), dtype="bfloat16"))
    machine("8.0")
    assert training_mode(model, "auto") == "triton"
    assert training_mode(model, "parallel") == "parallel"
    machine("9.0")
    assert training_mode(model, "auto") == "auto"


class Gpu(types.SimpleNamespace):
    platform, device_kind, __hash__ = "gpu", "a GPU", object.__hash__


@pytest.fixture
def machine(monkeypatch):
    def pretend(capability, version=(0, 11, 2)):
        device = Gpu(compute_capability=capability)
        monkeypatch.setattr(devices, "default_device", lambda: device)
        monkeypatch.setattr(jax, "__version_info__", version)
        monkeypatch.setattr(modes, "has_triton", lambda: version < (0, 12))

    return pretend


@pytest.mark.parametrize(
    ("capability", "version", "mode", "platform"),
    [
        ("8.0", (0, 10, 2), "triton", "triton"),
        ("8.9", (0, 11, 2), "triton", "triton"),
        ("12.0", (0, 11, 2), "triton", "triton"),
        ("9.0", (0, 10, 2), "triton", "triton"),
        ("8.6", (0, 12, 2), "parallel", "triton"),
        ("7.5", (0, 11, 2), "parallel", None),
        ("gfx942", (0, 11, 2), "parallel", None),
        (None, (0, 11, 2), "parallel", None),
    ],
)
def test_auto_follows_the_device_and_the_jax(machine, capability, version, mode, platform):
    machine(capability, version)
    assert (modes.choose_mode("auto", "bfloat16", 64, 4096), modes.kernel_platform()) == (mode, platform)


def test_hopper_has_both_kernels_by_name(machine):
    machine("9.0")
    assert [modes.kernel_platform(mode) for mode in ("auto", "pallas", "triton")] == [
        "cuda",
        "cuda",
        "triton",
    ]
    assert modes.choose_mode("triton", "bfloat16", 64, 1) == "triton"


@pytest.mark.parametrize(
    ("capability", "version", "dtype", "heads", "reason"),
    [
        ("9.0", (0, 12, 2), "bfloat16", 64, r"Triton back end.*jax\[cuda13\]==0.11.2"),
        ("7.5", (0, 11, 2), "bfloat16", 64, "from Ampere on"),
        ("8.0", (0, 11, 2), "float32", 64, "needs bfloat16"),
        ("8.0", (0, 11, 2), "bfloat16", 32, "heads of 64"),
        ("9.0", (0, 11, 2), "bfloat16", modes.Wkv6Heads(64), "is for RWKV-7"),
    ],
)
def test_by_name_it_says_why_it_cannot_run(machine, capability, version, dtype, heads, reason):
    machine(capability, version)
    with pytest.raises(rj.RWKVError, match=f'"triton" cannot run.*{reason}'):
        modes.choose_mode("triton", dtype, heads, 4096)


def test_a_failed_check_rules_out_this_kernel_alone(machine, monkeypatch):
    machine("9.0")
    monkeypatch.setattr(modes, "faults", {})
    monkeypatch.setattr(check, "_fault", lambda run, mode, *_: f"{mode} is wrong")
    with pytest.raises(rj.RWKVError, match=r"failed its check.*triton is wrong"):
        check.check_kernel("triton", "bfloat16", 64)
    assert (
        list(modes.faults) == [modes.kernel_use("bfloat16", mode="triton")] != [modes.kernel_use("bfloat16")]
    )


@pytest.mark.skipif(not modes.has_triton(), reason="this JAX has no Triton back end")
def test_auto_lowers_to_triton_for_cuda_alone_and_without_a_warning(monkeypatch):
    monkeypatch.setattr(devices, "cuda_capability", lambda device: (8, 0))
    monkeypatch.setattr(devices, "on_cpu", lambda: False)

    def both(x):
        gradient = jax.grad(lambda x: rj.ops.wkv7(*[x] * 6, mode="triton")[0].sum().astype(float))
        return rj.ops.wkv7(*[x] * 6), gradient(x)

    a100 = jax.sharding.AbstractDevice("NVIDIA A100", None, "gpu")
    mesh = jax.sharding.AbstractMesh((1,), ("data",), abstract_device=a100)
    with warnings.catch_warnings(action="error"), jax.sharding.use_abstract_mesh(mesh):
        shape = jax.ShapeDtypeStruct((2, 130, 3, 64), jnp.bfloat16)
        auto, gradient = (jax.jit(lambda x, i=i: both(x)[i]).trace(shape) for i in range(2))
        texts = [
            traced.lower(lowering_platforms=(name,)).as_text()
            for traced, name in [(auto, "cuda"), (gradient, "cuda"), (auto, "cpu")]
        ]
    assert [len(re.findall(r"custom_call @\S*triton", text)) for text in texts] == [1, 4, 0]
    assert ["stablehlo.while" in text for text in texts] == [False, False, True]
