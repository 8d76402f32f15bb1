"""Other tools' layouts, translated to the official one without reading the weights.

A layout is a module with `matches(container)` and `to_official(container)`. A tensor that it does not know is
passed on, so that the check of the official layout refuses it by name.
"""

import dataclasses
import re

from rwkv_jax.checkpoints.containers import Container
from rwkv_jax.checkpoints.layouts import (
    fla,
    hybrid,
    llama_cpp,
    rwkv_cpp,
    transformers,
    transformers_rwkv,
    web_rwkv,
)
from rwkv_jax.checkpoints.layouts.shapes import collected, unwrapped
from rwkv_jax.errors import CheckpointError

# The first that matches is taken.
_LAYOUTS = {
    "GGUF": llama_cpp,
    "rwkv.cpp": rwkv_cpp,
    "fla": fla,
    "transformers": transformers,
    "transformers-rwkv": transformers_rwkv,
    "web-rwkv": web_rwkv,
}


def to_official(container: Container) -> Container:
    """The same model or tuned state, with the official names, shapes, orientation and values."""
    if "rwkv_jax.version" in container.metadata:
        return container
    try:
        plain = collected((unwrapped(name), tensor) for name, tensor in container.tensors.items())
        container = dataclasses.replace(container, tensors=plain)
        if hybrid.matches(container) and not transformers_rwkv.matches(container):
            return dataclasses.replace(hybrid.to_official(container), layout="Qwen2")
        for name, layout in _LAYOUTS.items():
            if layout.matches(container):
                return dataclasses.replace(container, tensors=layout.to_official(container), layout=name)
    except CheckpointError as error:
        raise CheckpointError(f"Cannot load {container.path}: {error}") from None
    if container.tensors and not any(re.search(r"^(emb|blocks)\.|\.lora_[AB]", n) for n in container.tensors):
        raise CheckpointError(
            f"Cannot load {container.path}: its layout is unknown, with tensors such as "
            f"{', '.join(sorted(container.tensors)[:3])}. Use an RWKV model in the official layout, "
            f"or in that of {', '.join(_LAYOUTS)}."
        )
    return container
