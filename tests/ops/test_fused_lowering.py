"""The fused kernels lower for CUDA at every released width. That needs no GPU."""

import dataclasses
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rwkv_jax as rj
from rwkv_jax import devices
from rwkv_jax.model import fusing
from rwkv_jax.model.model import map_weights, outline
from rwkv_jax.model.projections import Dense
from rwkv_jax.model.quantized import Fp8Rows
from rwkv_jax.model.quantizing import quantize_matrix
from rwkv_jax.ops.fused import halves
from rwkv_jax.ops.segments import arrange

pytestmark = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the kernels need JAX 0.11.2")

CONFIGS = sorted((Path(__file__).parents[2] / "configs").glob("rwkv7-*.toml"))
BY_WIDTH = {config.width: config for config in map(rj.Config.from_toml, CONFIGS)}


def like(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def abstract(width):
    model = outline(dataclasses.replace(BY_WIDTH[width], layers=2), jnp.dtype("bfloat16"))
    return map_weights(lambda _, weight: like(*weight.shape), model)


def lowered(function, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def kernels(function, *arguments):
    return len(re.findall(r"custom_call @mosaic_gpu", lowered(function, *arguments)))


def state_of(model, rows):
    return jax.eval_shape(lambda model: rj.init_state(model, rows), model).layers[1]


def reading(model, size, lanes, layer=1):
    blocks, x = fusing.fused_blocks(), like(1, size, model.config.width)
    segments, _ = arrange([size], [0], [1], size, 8, (lanes, 64))

    def run(layers, *rest):
        return blocks.run_block(blocks.prepare(layers)[layer], *rest)

    return kernels(run, model.layers, x, x if layer else None, state_of(model, 8), segments)


def decoding(model, rows, skips=True, burst=7):
    blocks = fusing.fused_blocks()

    def run(layers, x, state, fed):
        layers = blocks.prepare(layers)[1:]
        layers = blocks.skipping(layers) if rows == 1 and skips else layers
        lags = blocks.no_lags([state], burst) if blocks.gains_by_lagging(*state.wkv.shape[:2]) else None
        state = state.replace(wkv=halves.split(state.wkv)) if lags else state
        return blocks.run_step(layers, x, [state], fed, lags, fed)[:2]

    return kernels(
        run, model.layers, like(rows, model.config.width), state_of(model, rows), like(rows, dtype=bool)
    )


@pytest.fixture
def hopper(monkeypatch):
    monkeypatch.setattr(devices, "cuda_capability", lambda device: (9, 0))


@pytest.mark.parametrize("width", BY_WIDTH)
def test_reading_and_decoding(hopper, width):
    model = abstract(width)
    assert reading(model, 4096, 32) >= 4
    assert [decoding(model, rows) for rows in (1, 64, 256)] == [1, 3, 6]


def test_the_largest_batch(hopper):
    assert decoding(abstract(768), 1024, burst=8) >= 3


def test_one_row_with_whole_matrices(hopper):
    assert decoding(abstract(768), 1, skips=False) == 1


def test_a_lone_segment_and_an_adapter(hopper):
    model = abstract(2048)
    assert reading(model, 4096, 1, layer=0) == 6
    adapted = jax.eval_shape(lambda model: rj.add_lora(model, jax.random.key(0), rank=16, alpha=32), model)
    assert (reading(adapted, 4096, 32), decoding(adapted, 16)) == (4, 1)


@pytest.mark.parametrize("width", BY_WIDTH)
@pytest.mark.parametrize("card", ["hopper", "ampere"])
def test_the_head_quantised_products_and_rounding(request, card, width):
    from rwkv_jax.ops.fused.float8 import to_float8

    request.getfixturevalue(card)
    blocks, head = fusing.fused_blocks(), abstract(width).head
    assert kernels(blocks.logits, head, like(1, width)) == 1
    summaries = kernels(blocks.summarise, head, like(1, 4096, width), like(4096, dtype=jnp.int32))
    assert summaries == (card == "hopper")
    for kind, rows in ("int8", 1), ("int8", 2), ("nf4", 2):
        matrix = quantize_matrix(kind, np.ones((64, width)), "0" * 32)
        assert kernels(blocks.logits, matrix, like(rows, width)) == 1

    def skipping(key, value, x):
        job = blocks.Product(key, x)
        return blocks.products.skip_zeros(blocks.Chain(), job, blocks.products.by_columns(value))

    pair = (quantize_matrix("int8", np.ones(shape), "0" * 32) for shape in ((256, width), (width, 256)))
    assert kernels(skipping, *pair, like(1, width)) == 1
    assert kernels(to_float8, like(128, 4 * width)) == 1


@pytest.mark.parametrize(("capability", "is_native"), [((8, 6), False), ((8, 9), True)])
def test_only_cards_that_have_float8_multiply_in_it(monkeypatch, capability, is_native):
    monkeypatch.setattr(devices, "cuda_capability", lambda device: capability)
    layer = abstract(768).layers[1]
    layer = layer.replace(ffn=layer.ffn.replace(key=quantize_matrix("fp8", np.ones((64, 768)), "0" * 32)))
    text = lowered(
        lambda layer, x: fusing.fused_blocks().prepare((layer,))[0].ffn.key(x), layer, like(16, 768)
    )
    assert bool(re.search(r"dot_general.*f8E4M3FN", text)) == is_native


@pytest.mark.parametrize("width", BY_WIDTH)
def test_reading_in_float8(hopper, width):
    def in_fp8(matrix):
        codes, scale = like(*matrix.shape, dtype=jnp.int8), like(matrix.shape[0], dtype=jnp.float32)
        return Fp8Rows(codes, scale, like(16, dtype=jnp.uint8), matrix.shape)

    model, is_dense = abstract(width), lambda node: isinstance(node, Dense)
    layers = jax.tree.map(lambda x: in_fp8(x) if is_dense(x) else x, model.layers, is_leaf=is_dense)
    assert reading(model.replace(layers=layers), 4096, 32) == 5


def test_portable_int8_products_do_not_subtract_in_bfloat16(ampere):
    """Only the assembler would refuse that instruction."""
    matrix = quantize_matrix("int8", np.ones((64, 256)), "0" * 32)
    text = lowered(fusing.fused_blocks().logits, matrix, like(8, 256))
    assert "mma.sync" in text and "sub.bf16" not in text


@pytest.mark.parametrize("width", BY_WIDTH)
def test_portable_reading_and_decoding_fit_the_smallest_card(ampere, width):
    model = abstract(width)
    assert reading(model, 4096, 32) == 3
    assert [decoding(model, rows) for rows in (1, 16, 256)] == [6, 8, 6]


def test_one_portable_row_with_whole_matrices(ampere):
    assert decoding(abstract(2048), 1, skips=False) == 6


def test_portable_stages_share_a_launch_on_a_b200(portable, monkeypatch):
    monkeypatch.setattr(devices, "cuda_capability", lambda device: (10, 0))
    assert decoding(abstract(2048), 1) == 1
