"""From the name of a model to a local file."""

import os
from pathlib import Path

from rwkv_jax.checkpoints.containers import Container, open_container
from rwkv_jax.errors import CheckpointError
from rwkv_jax.hub import Wanted, find_file

# An alias never changes weights, so a new release gets a new line.
_ALIASES = {
    "rwkv7-world-0.1b": "BlinkDL/rwkv-7-world:RWKV-x070-World-0.1B-v2.8-20241210-ctx4096.pth",
    "rwkv7-world-0.4b": "BlinkDL/rwkv-7-world:RWKV-x070-World-0.4B-v2.9-20250107-ctx4096.pth",
    "rwkv7-world-1.5b": "BlinkDL/rwkv-7-world:RWKV-x070-World-1.5B-v3-20250127-ctx4096.pth",
    "rwkv7-world-2.9b": "BlinkDL/rwkv-7-world:RWKV-x070-World-2.9B-v3-20250211-ctx4096.pth",
    "rwkv7-pile-168m": "BlinkDL/rwkv-7-pile:RWKV-x070-Pile-168M-20241120-ctx4096.pth",
    "rwkv7-pile-421m": "BlinkDL/rwkv-7-pile:RWKV-x070-Pile-421M-20241127-ctx4096.pth",
    "rwkv7-pile-1.47b": "BlinkDL/rwkv-7-pile:RWKV-x070-Pile-1.47B-20241210-ctx4096.pth",
    "rwkv7-g1d-0.1b": "BlinkDL/rwkv7-g1:rwkv7-g1d-0.1b-20260129-ctx8192.pth",
    "rwkv7-g1d-0.4b": "BlinkDL/rwkv7-g1:rwkv7-g1d-0.4b-20260210-ctx8192.pth",
    "rwkv7-g1l-1.5b": "BlinkDL/rwkv7-g1:rwkv7-g1l-1.5b-20261031-ctx34304.pth",
    "rwkv7-g1j-2.9b": "BlinkDL/rwkv7-g1:rwkv7-g1j-2.9b-20260831-ctx16384.pth",
    "rwkv7-g1l-7.2b": "BlinkDL/rwkv7-g1:rwkv7-g1l-7.2b-20261031-ctx34304.pth",
    "rwkv7-g1j-13.3b": "BlinkDL/rwkv7-g1:rwkv7-g1j-13.3b-20260831-ctx16384.pth",
}
_CHECKPOINT = Wanted(
    noun="checkpoint",
    error=CheckpointError,
    patterns=(("*.pth", "*.safetensors", "*.st"), ("*.pt", "pytorch_model*.bin")),
    names=tuple(_ALIASES),
)


def list_models() -> dict[str, str]:
    """The aliases of released models, each with its `repo:filename` on the Hugging Face hub."""
    return dict(_ALIASES)


def open_source(source: str | os.PathLike[str]) -> Container:
    """The tensors of a checkpoint, under their official names."""
    return open_container(locate(source))


def locate(source: str | os.PathLike[str]) -> Path:
    """Find or fetch the checkpoint named by a file, a folder, an alias or `repo[:filename][@revision]`."""
    if source in ("demo", *_ALIASES) and not Path(source).exists():
        if source == "demo":
            raise CheckpointError(
                "This version ships no demo model, so one must be named: a file, a hub repo, "
                "or an alias such as rwkv7-world-0.1b."
            )
        source = _ALIASES[str(source)]
    return find_file(source, _CHECKPOINT)
