"""What the common suite leaves of the TPU kernel: its grid, its lowering, and whole programs around it."""

import dataclasses
import math
import os
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rwkv_jax as rj
from rwkv_jax import devices
from rwkv_jax.engine import programs
from rwkv_jax.ops.segments import arrange
from rwkv_jax.training.batches import Batch
from rwkv_jax.training.optimizer import make_optimizer, schedule
from rwkv_jax.training.settings import OptimizerTable
from rwkv_jax.training.step import Stepper
from tests import oracle
from tests.checks import assert_equal, relative_error
from tests.ops.cases import make, tpu_kernel

CONFIGS = Path(__file__).parents[2] / "configs"


@pytest.fixture
def tpu(monkeypatch):
    monkeypatch.delenv("RWKV_JAX_KERNELS", raising=False)
    monkeypatch.setattr(devices, "is_tpu", lambda device: True)
    monkeypatch.setattr(devices, "cuda_capability", lambda device: (0, 0))
    monkeypatch.setattr(devices, "on_cpu", lambda: False)


def lowered(traced, platform="tpu"):
    return traced.lower(lowering_platforms=(platform,)).as_text()


def kernels(text):
    return set(re.findall(r'kernel_name = "(\w+)"', text))


def test_float32_is_exact_on_two_cores_with_several_tiles_and_groups():
    """Nineteen heads are five groups of two tiles, the last of which is half empty."""
    x, span = make(1, 70, 19), {"starts": np.arange(70)[None] == 30}

    def run(*x):
        return rj.ops.wkv7(*x, mode="pallas", **span)

    with tpu_kernel(num_cores_or_threads=2, random_seed=1):
        (y, state), pull = jax.vjp(run, *x)
        got = pull((x[2], x[6]))
    assert_equal((y, state), oracle.wkv7(*x, **span))
    exact = jax.vjp(lambda *x: rj.ops.wkv7(*x, mode="rnn", **span), *x)[1]((x[2], x[6]))
    for name, error in zip(
        ["r", "log_w", "k", "v", "a", "b", "state"], map(relative_error, got, exact), strict=True
    ):
        assert error < 1e-5, name


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.tree.leaves(equation.params):
            if hasattr(inner, "eqns"):
                yield from equations(inner)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_kernels_keep_to_what_every_tpu_can_do(tpu, dtype):
    gradient = jax.jit(jax.grad(lambda x: rj.ops.wkv7(*[x] * 6, mode="pallas")[0].sum().astype(float)))
    traced = gradient.trace(jax.ShapeDtypeStruct((8, 4096, 64, 64), dtype))
    assert kernels(lowered(traced)) == {"wkv7", "wkv7_backward"}
    calls = [e for e in equations(traced.jaxpr.jaxpr) if e.primitive.name == "pallas_call"]
    assert len(calls) == 2
    for call in calls:
        blocks = [ref.aval for ref in call.params["jaxpr"].invars]
        assert all(block.shape[0] % 16 == block.shape[1] % 128 == 0 for block in blocks)
        # Each block is held twice. That leaves two thirds of the smallest VMEM for spilled registers.
        assert 2 * sum(math.prod(block.shape) * block.dtype.itemsize for block in blocks) <= 16 * 2**20 / 3
        for equation in equations(call.params["jaxpr"]):
            operands = {str(getattr(x.aval, "dtype", "")) for x in equation.invars}
            if equation.primitive.name == "dot_general":
                wanted = "HIGHEST" if operands == {"float32"} else "DEFAULT"
                assert [precision.name for precision in equation.params["precision"]] == [wanted] * 2
            elif "bfloat16" in operands:
                assert equation.primitive.name in ("get", "swap", "convert_element_type")


def test_auto_lowers_to_the_kernel_for_a_tpu_alone_and_inside_shard_map(tpu):
    mesh, rows = jax.sharding.AbstractMesh((2, 2), ("data", "model")), jax.P("data", None, "model")
    gradient = jax.grad(lambda x: rj.ops.wkv7(*[x] * 6)[0].sum().astype(float))
    x = jax.ShapeDtypeStruct((2, 130, 2, 64), jnp.bfloat16, sharding=jax.NamedSharding(mesh, rows))
    traced = jax.jit(
        jax.shard_map(gradient, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)
    ).trace(x)
    assert (kernels(lowered(traced)), kernels(lowered(traced, "cpu"))) == ({"wkv7", "wkv7_backward"}, set())


def abstract(size, layers, **dtypes):
    """Later layers repeat the second's program, so only RWKV_JAX_FULL_DEPTH=1 spends a minute on them."""
    config = rj.Config.from_toml(CONFIGS / f"rwkv7-{size}.toml")
    if not os.environ.get("RWKV_JAX_FULL_DEPTH"):
        config = dataclasses.replace(config, layers=layers)
    model = jax.eval_shape(lambda: rj.init_model(config, jax.random.key(0), dtype="bfloat16", **dtypes))
    shape = 8, 4096
    return model, jax.ShapeDtypeStruct(shape, jnp.int32), jax.ShapeDtypeStruct(shape, bool)


@pytest.mark.parametrize("size", ["0.1b", "1.5b", "7.2b"])
def test_the_scorer_lowers_at_the_released_shapes(tpu, size):
    model, tokens = abstract(size, 2)[0], jax.ShapeDtypeStruct((1, 16384), jnp.int32)
    segments, _ = arrange([16384], [0], [1], 16384, 1, (8, 1024))
    ends, states = (
        model.replace(layers=()),
        jax.eval_shape(lambda model: rj.init_state(model, 16), model).layers,
    )
    first = programs.begin.trace(ends, tokens, model.layers[:1], states[:1], segments, mode="auto")
    x, shared, *_ = first.out_info
    later = programs.go_on.trace(x, shared, model.layers[1:], states[1:], segments, mode="auto")
    scores = programs.score.trace(
        ends, x, jax.ShapeDtypeStruct((2, 16384), jnp.int32), top=False, mode="auto"
    )
    assert [kernels(lowered(traced)) for traced in (first, later, scores)] == [{"wkv7"}, {"wkv7"}, set()]


@pytest.mark.parametrize("size", ["0.1b", "1.5b", "7.2b"])
def test_the_training_step_lowers_at_the_released_shapes(tpu, size):
    (model, ids, flags), table = abstract(size, 2, param_dtype="float32"), OptimizerTable()
    stepper = Stepper(model, make_optimizer(table, schedule(table, 1e-5, 1000)))
    learning = jax.eval_shape(stepper.begin, model)
    programs = {}

    def trace(program, *arguments, **static):
        traced = program.trace(*arguments, **static)
        programs[traced.jaxpr] = traced
        return traced.out_info

    stepper._step(trace, learning, Batch(ids, ids, flags, flags))
    assert kernels("".join(map(lowered, programs.values()))) == {"wkv7", "wkv7_backward"}
