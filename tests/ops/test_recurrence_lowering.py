"""The recurrences' kernels lower for CUDA at every released width. `.ci/lowering` tries other JAXes."""

from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import rwkv_jax as rj
from rwkv_jax import devices
from rwkv_jax.ops import wkv6
from rwkv_jax.ops.span import Span

pytestmark = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the kernels need a newer JAX")

WIDTHS = sorted({rj.Config.from_toml(path).width for path in Path(__file__).parents[2].glob("configs/rwkv*")})


def forward(x, starts):
    return rj.ops.wkv7(*[x] * 6, starts=starts, mode="pallas")[0]


def backward(x, starts):
    return jax.vjp(lambda x: forward(x, starts), x)[1](x)


def older(x, starts):
    state = jnp.zeros((len(x), *x.shape[2:], 64))
    return wkv6.wkv6(wkv6.Inputs(x, jnp.float32(x), x, x, x[0, 0]), state, Span(None, starts), "pallas")


def count_kernels(monkeypatch, function, batch, width):
    monkeypatch.setattr(devices, "is_hopper", lambda device: True)
    monkeypatch.setattr(devices, "on_cpu", lambda: False)
    x = jax.ShapeDtypeStruct((batch, 4096, width // 64, 64), jnp.bfloat16)
    starts = jax.ShapeDtypeStruct(x.shape[:2], bool)
    return (
        jax.jit(function).trace(x, starts).lower(lowering_platforms=("cuda",)).as_text().count("@mosaic_gpu")
    )


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize(("function", "count"), [(forward, 1), (backward, 2), (older, 1)])
def test_at_each_released_width(monkeypatch, function, count, width):
    assert count_kernels(monkeypatch, function, 8, width) == count


def test_one_row_whose_time_is_split_into_parts(monkeypatch):
    assert count_kernels(monkeypatch, forward, 1, WIDTHS[0]) == 3


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize(("function", "count"), [(forward, 1), (backward, 2), (older, 1)])
def test_the_portable_kernels_fit_the_smallest_card(ampere, monkeypatch, function, count, width):
    assert count_kernels(monkeypatch, function, 8, width) == count
