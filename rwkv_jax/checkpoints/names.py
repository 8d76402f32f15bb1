"""The official names and shapes of a model's weights."""

import jax.numpy as jnp
import numpy as np

from rwkv_jax.model.exchange import TUNED_SUFFIX
from rwkv_jax.model.model import Model, named_weights, split_name

_NORMS = {
    "first_norm": "blocks.0.ln0",
    "last_norm": "ln_out",
    "att_norm": "ln1",
    "ffn_norm": "ln2",
    "att.norm": "att.ln_x",
}
_LOW_RANKS = {"decay": "w", "rate": "a", "residual": "v", "gate": "g"}
# Names that are not listed, such as "att.key.weight", are the same in both.
_NAMES = {
    "embedding": "emb.weight",
    **{
        f"{ours}.{part}": f"{theirs}.{part}" for ours, theirs in _NORMS.items() for part in ("weight", "bias")
    },
    # RWKV-7
    "att.erase_scale": "att.k_k",
    "att.write_rate": "att.k_a",
    "att.bonus": "att.r_k",
    "ffn.mix": "ffn.x_k",
    **{f"att.mix_{q}": f"att.x_{q}" for q in "rwkvag"},
    **{
        f"att.{ours}.{part}": f"att.{letter}{digit}"
        for ours, letter in _LOW_RANKS.items()
        for digit, part in enumerate(("bias", "down", "up"))
    },
    # RWKV-4 and RWKV-5
    "att.fade": "att.time_decay",
    "att.boost": "att.time_faaaa",
    "att.log_boost": "att.time_first",
    **{f"{part}.keep_{q}": f"{part}.time_mix_{q}" for part in ("att", "ffn") for q in "rkvg"},
    # RWKV-6
    "att.fade.bias": "att.time_decay",
    "att.fade.down": "att.time_decay_w1",
    "att.fade.up": "att.time_decay_w2",
    "att.shift_down": "att.time_maa_w1",
    "att.shift_up": "att.time_maa_w2",
    **{f"{part}.shift_{q}": f"{part}.time_maa_{q}" for part in ("att", "ffn") for q in "xwkvrg"},
}
# Every other vector is stored as [1, 1, D].
_FLAT = ("norm.weight", "norm.bias", "att.fade", "boost", "_bias")


def official_name(name: str) -> str:
    if name.startswith("start."):
        return f"blocks.{name.removeprefix('start.')}{TUNED_SUFFIX}"
    layer, rest = split_name(name)
    return ("" if layer is None else f"blocks.{layer}.") + _NAMES.get(rest, rest)


def official_tensors(model: Model) -> dict[str, np.ndarray]:
    # A variant's own weights may be plain numbers, which JAX takes as 32 bits.
    arrays = {name: np.asarray(x, jnp.result_type(x)) for name, x in named_weights(model).items()}
    return {
        official_name(name): x[None, None] if x.ndim == 1 and not name.endswith(_FLAT) else x
        for name, x in arrays.items()
    }
