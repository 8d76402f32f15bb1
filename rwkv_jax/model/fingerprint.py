"""A model's identity, which jobs and outputs record."""

from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np
import xxhash
from jaxtyping import Array

from rwkv_jax.model.model import Model, named_weights


def fingerprint(model: Model) -> str:
    """A digest of the weights rounded to bfloat16, so the same for any file, device and dtype.

    Users' files hold it, so it covers the weights' names and these must not change.
    """
    weights = dict(sorted(named_weights(model).items()))
    with ThreadPoolExecutor(4) as pool:
        digests = pool.map(_digest, weights.values())
    lines = [f"{name} {weights[name].shape} {digest}" for name, digest in zip(weights, digests, strict=True)]
    return xxhash.xxh3_128_hexdigest("\n".join([model.config.architecture, *lines]).encode())


def _digest(weight: Array) -> str:
    # JAX keeps the host copy of an array that it has fetched, so fetch a copy that is then dropped.
    rounded = np.asarray(jnp.array(weight, jnp.bfloat16, copy=True))
    return xxhash.xxh3_128_hexdigest(np.ascontiguousarray(rounded).view(np.uint8).data)
