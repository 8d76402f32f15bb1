"""StableHLO, as `jax.export` serialises it."""

import functools
from pathlib import Path

import jax
import numpy as np
from jaxtyping import Array

from rwkv_jax.checkpoints.containers import write_safetensors
from rwkv_jax.integrations.export.function import flat_forward, inputs
from rwkv_jax.model.model import Model, map_weights, named_weights

_PLATFORMS = "cpu", "cuda", "rocm", "tpu"


def write_stablehlo(model: Model, path: Path, *, step: bool, apart: bool) -> None:
    """Weights that are `apart` become the keyword argument `weights`, and a file of their own."""

    def with_weights(*arrays: Array, weights: dict[str, Array]) -> tuple[Array, ...]:
        return flat_forward(map_weights(lambda name, _: weights[name], model), *arrays)

    weights, arrays = named_weights(model), inputs(model, step).values()
    if apart:
        exported = jax.export.export(jax.jit(with_weights), platforms=_PLATFORMS)(*arrays, weights=weights)
        on_host = {name: np.asarray(weight) for name, weight in weights.items()}
        write_safetensors(Path(f"{path}.weights.safetensors"), on_host, {})
    else:
        exported = jax.export.export(jax.jit(functools.partial(flat_forward, model)), platforms=_PLATFORMS)(
            *arrays
        )
    path.write_bytes(exported.serialize())
