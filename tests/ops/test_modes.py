"""Which implementation runs where, checked by lowering for devices that need not be present."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

import rwkv_jax as rj
from rwkv_jax import devices
from rwkv_jax.ops.wkv7 import check
from rwkv_jax.ops.wkv7.modes import choose_mode, kernels_here
from tests.ops.cases import BF16_ERROR

NEW_JAX = jax.__version_info__ >= (0, 11, 2)
needs_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="describes a machine without a GPU")


@pytest.fixture
def hopper(monkeypatch):
    monkeypatch.setattr(devices, "is_hopper", lambda device: True)
    monkeypatch.setattr(devices, "on_cpu", lambda: False)


def lowered(platform, dtype, mode="auto"):
    x = jax.ShapeDtypeStruct((2, 130, 3, 64), dtype)
    run = jax.jit(lambda x: rj.ops.wkv7(*[x] * 6, mode=mode))
    return run.trace(x).lower(lowering_platforms=(platform,)).as_text()


@needs_cpu
def test_a_cpu_scans_and_says_why_the_kernel_cannot_run(model):
    assert rj.resolve_mode(model) == "rnn"
    with pytest.raises(rj.RWKVError, match=r"needs an NVIDIA GPU.*the device is cpu"):
        rj.forward(model, [[1]], mode="pallas")


@pytest.mark.parametrize(
    ("dtype", "size", "length", "mode"),
    [
        ("bfloat16", 64, 4096, "pallas" if NEW_JAX else "parallel"),
        ("bfloat16", 64, 1, "rnn"),
        ("bfloat16", 32, 4096, "parallel"),
        ("float32", 64, 4096, "parallel"),
    ],
)
def test_auto_falls_to_the_next_best_on_hopper(hopper, dtype, size, length, mode):
    assert choose_mode("auto", dtype, size, length) == mode


@pytest.mark.parametrize(
    ("dtype", "size", "reason"), [("float32", 64, "bfloat16"), ("bfloat16", 16, "heads of 64")]
)
def test_the_kernel_by_name_never_falls_back(hopper, dtype, size, reason):
    with pytest.raises(rj.RWKVError, match=reason if NEW_JAX else "needs JAX 0.11.2"):
        choose_mode("pallas", dtype, size, 4096)


@pytest.mark.parametrize(
    ("capability", "asked", "name"),
    [
        *(((major, minor), "", "portable") for major, minor in [(8, 0), (8, 6), (8, 9), (10, 0), (12, 0)]),
        ((9, 0), "", "hopper"),
        ((9, 0), "portable", "portable"),
        ((8, 0), "hopper", None),
        ((7, 5), "", None),
    ],
)
def test_each_card_gets_its_row_of_the_table(monkeypatch, capability, asked, name):
    monkeypatch.setattr(devices, "cuda_capability", lambda device: capability)
    monkeypatch.setattr(devices, "on_cpu", lambda: False)
    monkeypatch.setenv("RWKV_JAX_KERNELS", asked)
    assert getattr(kernels_here(), "name", None) == name
    assert choose_mode("auto", "bfloat16", 64, 4096) == ("pallas" if name and NEW_JAX else "parallel")


@pytest.mark.parametrize(
    ("asked", "message"),
    [("ampere", "choose from hopper, portable"), ("tpu", "a TPU, as RWKV_JAX_KERNELS is tpu")],
)
def test_a_choice_of_kernels_that_cannot_run_is_named(monkeypatch, asked, message):
    monkeypatch.setenv("RWKV_JAX_KERNELS", asked)
    with pytest.raises(rj.RWKVError, match=message):
        choose_mode("pallas", "bfloat16", 64, 4096)


def test_the_portable_kernels_equal_the_scan_with_every_gradient(kernel, portable):
    """On a GPU with JAX 0.11.2, this shape hangs if the copies have a branch that parts a warp."""
    x, state, _ = check.typical_inputs(1, 100, 1, jnp.bfloat16)
    starts = jnp.arange(100)[None] == 80
    exact = check.outcomes(jax.tree.map(jnp.float32, x), state, starts, "rnn", True)
    for backward in (False, True):
        for name, got in check.outcomes(x, state, starts, "pallas", backward).items():
            assert check.relative_error(got, exact[name]) < BF16_ERROR, name


def test_auto_lowers_to_the_kernel_for_cuda_alone(hopper):
    assert ("mosaic_gpu" in lowered("cuda", jnp.bfloat16)) == NEW_JAX
    assert "mosaic_gpu" not in lowered("cpu", jnp.bfloat16)


@pytest.mark.skipif(not NEW_JAX, reason="needs a JAX that has the kernel")
def test_a_gradient_runs_kernels_alone_and_keeps_nothing_until_it_recomputes(hopper):
    loss = jax.checkpoint(lambda x: jnp.square(rj.ops.wkv7(*[x] * 6)[0]).sum())
    traced = jax.jit(jax.value_and_grad(loss)).trace(jax.ShapeDtypeStruct((2, 130, 3, 64), jnp.bfloat16))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    results = [line.split("->")[-1].count("tensor") for line in text.splitlines() if "@mosaic_gpu" in line]
    assert (sorted(results), "stablehlo.while" in text) == ([2, 4, 7], False)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("mode", ["rnn", "parallel"])
def test_float32_products_are_exact_on_accelerators(platform, mode):
    products = [line for line in lowered(platform, jnp.float32, mode).splitlines() if "dot_general" in line]
    assert products
    assert all("HIGHEST" in line or "lhs_precision_type = f32" in line for line in products)


def test_the_kernel_has_no_races(kernel):
    if jax.default_backend() != "cpu":
        pytest.skip("needs the interpreter")
    from jax._src.pallas.mosaic_gpu.interpret import interpret_pallas_call
    from jax.experimental.pallas import mosaic_gpu as plgpu

    x, starts = jnp.full((1, 192, 1, 64), -0.1, jnp.bfloat16), jnp.arange(192)[None] == 70
    with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)):

        def run(x):
            return rj.ops.wkv7(*[x] * 5, -x, starts=starts, mode="pallas")[0]

        def no_races(result):
            jax.block_until_ready(result)
            assert not interpret_pallas_call.get_races().races_found
            return result

        no_races(run(x))
        y, pull = no_races(jax.vjp(run, x))
        no_races(pull(y))


def test_sharded_arrays_count_as_partitioned_except_in_shard_map():
    script = """
import jax
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
from rwkv_jax.devices import is_partitioned
def show(x):
    print(is_partitioned(x))
    return x
mesh, rows = jax.sharding.Mesh(jax.devices(), ("data",)), jax.P("data")
jax.jit(show)(jax.numpy.ones(2))
x = jax.device_put(jax.numpy.ones(2), jax.NamedSharding(mesh, rows))
jax.jit(show)(x)
jax.jit(jax.shard_map(show, mesh=mesh, in_specs=rows, out_specs=rows))(x)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stdout.split() == ["False", "True", "False"]
