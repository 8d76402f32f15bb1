from pathlib import Path

import jax
import numpy as np
import pytest

import rwkv_jax as rj
from rwkv_jax.bench.models import LARGE, SMALL
from rwkv_jax.checkpoints.names import official_tensors
from rwkv_jax.model.init import random_model
from rwkv_jax.model.model import count_weights, outline

CONFIGS = Path(__file__).parents[2] / "configs"
CONFIG = rj.Config(layers=3, width=64, vocab_size=256, head_size=16)
# Published counts, which include three tensors of the first layer that nothing reads.
PARAMETERS = {
    "0.1b": 191_084_544,
    "0.4b": 450_834_432,
    "1.5b": 1_527_668_736,
    "2.9b": 2_948_065_280,
    "7.2b": 7_199_932_416,
    "13.3b": 13_270_298_624,
}


@pytest.mark.parametrize("size", PARAMETERS)
def test_the_configs_are_the_released_shapes(size):
    config = rj.Config.from_toml(CONFIGS / f"rwkv7-{size}.toml")
    unread = config.width * (1 + 2 * config.value_rank)
    assert count_weights(outline(config, np.dtype("float32"))) + unread == PARAMETERS[size]


def test_the_benchmarks_use_released_shapes():
    assert [rj.Config.from_toml(CONFIGS / f"rwkv7-{size}.toml") for size in ("0.1b", "1.5b")] == [
        SMALL,
        LARGE,
    ]


def test_default_sizes():
    c = rj.Config(layers=12, width=768, vocab_size=65536)
    assert (c.heads, c.ffn_width, c.decay_rank, c.rate_rank, c.value_rank, c.gate_rank) == (
        12,
        3072,
        64,
        64,
        32,
        128,
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[model]\nlayers = 0\nwidth = 64\nvocab_size = 9", "layers is 0"),
        ("[model]\nlayers = 1\nwidth = 65\nvocab_size = 9", "multiple of head_size"),
        ("[model]\nlayers = 1\nwidth = 64.0\nvocab_size = 9", "width is 64.0"),
        ("[model]\nlayers = 1\nwidht = 64\nvocab_size = 9", "widht"),
        ("layers = 1", r"no \[model\] table"),
        ("layers =", "Cannot read"),
    ],
)
def test_a_bad_config_is_named(tmp_path, text, message):
    (tmp_path / "c.toml").write_text(text)
    with pytest.raises(rj.RWKVError, match=message):
        rj.Config.from_toml(tmp_path / "c.toml")


def test_the_official_initial_values():
    model = rj.init_model(CONFIG, jax.random.key(0), dtype="float32")
    z = {name.removeprefix("blocks.1."): np.squeeze(x) for name, x in official_tensors(model).items()}
    # For layer 1 of 3 and channel 20 of 64, which is channel 4 of its head.
    wanted = {
        "att.x_r": 0.14366, "att.x_w": 0.50236, "att.x_k": 0.41888, "ffn.x_k": 0.20527, "att.w0": -5.29441,
        "att.a0": -0.32835, "att.v0": 0.80302, "att.k_k": 0.72825, "att.k_a": 1.02,
        "att.ln_x.weight": 0.75290, "ln1.weight": 1, "ln1.bias": 0,
    }  # fmt: skip
    assert {name: z[name][20] for name in wanted} == pytest.approx(wanted, abs=2e-4)
    assert not any(z[name].any() for name in ("att.w1", "att.g1", "att.output.weight", "ffn.value.weight"))
    gains = {
        "att.key.weight": 0.1,
        "att.value.weight": 1,
        "ffn.key.weight": 1,
        "att.g2": 0.1,
        "head.weight": 1,
    }
    for name, gain in gains.items():
        np.testing.assert_allclose(np.linalg.svd(z[name], compute_uv=False), gain, rtol=1e-3)
    assert 9e-5 < np.abs(z["emb.weight"]).max() <= 1e-4
    assert not np.array_equal(z["att.value.weight"], z["att.receptance.weight"])


def test_a_random_model_has_no_constant_weight():
    assert all(
        np.std(x) > 0.01 for x in jax.tree.leaves(random_model(CONFIG, jax.random.key(0), dtype="float32"))
    )
