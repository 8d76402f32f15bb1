"""From the name of a model to a local file."""

import dataclasses
import os
from collections.abc import Iterable
from pathlib import Path

from rwkv_jax.checkpoints.containers import Container
from rwkv_jax.checkpoints.folders import companions, open_weights
from rwkv_jax.checkpoints.layouts import fla, to_official
from rwkv_jax.checkpoints.layouts.shapes import count_layers
from rwkv_jax.checkpoints.variants import epsilon_metadata
from rwkv_jax.errors import CheckpointError
from rwkv_jax.hub import Wanted, find_file, find_released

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
    "rwkv7-g1l-2.9b": "BlinkDL/rwkv7-g1:rwkv7-g1l-2.9b-20261031-ctx34304.pth",
    "rwkv7-g1l-7.2b": "BlinkDL/rwkv7-g1:rwkv7-g1l-7.2b-20261031-ctx34304.pth",
    "rwkv7-g1l-13.3b": "BlinkDL/rwkv7-g1:rwkv7-g1l-13.3b-20261031-ctx34304.pth",
    "rwkv7-g1j-2.9b": "BlinkDL/rwkv7-g1:rwkv7-g1j-2.9b-20260831-ctx16384.pth",
    "rwkv7-g1j-13.3b": "BlinkDL/rwkv7-g1:rwkv7-g1j-13.3b-20260831-ctx16384.pth",
    "rwkv6-world-1.6b": "BlinkDL/rwkv-6-world:RWKV-x060-World-1B6-v2.1-20240328-ctx4096.pth",
    "rwkv5-world-0.1b": "BlinkDL/rwkv-5-world:RWKV-5-World-0.1B-v1-20230803-ctx4096.pth",
    "rwkv5-world-0.4b": "BlinkDL/rwkv-5-world:RWKV-5-World-0.4B-v2-20231113-ctx4096.pth",
    "rwkv4-world-0.1b": "BlinkDL/rwkv-4-world:RWKV-4-World-0.1B-v1-20230520-ctx4096.pth",
    "rwkv4-pile-169m": "BlinkDL/rwkv-4-pile-169m:RWKV-4-Pile-169M-20220807-8023.pth",
}
# Old files are deleted from `main` as new ones come. Public model cards and code give these commits.
_COMMITS = {
    "BlinkDL/rwkv-7-world": ("2c0ebae3b3a784e690e3d46bf545ecf44deceb10",),  # It has the 0.1B.
    "BlinkDL/rwkv7-g1": (
        "11e3c50128e479898eee79c48831a95cf3e21d91",  # It has every G1l.
        "99deb1d2c7338c1abdc9b03c32d49dc2c17fb490",  # It has G1j's 2.9B.
    ),
}
DEMO = Path(__file__).parents[1] / "demo" / "model.safetensors"


class _Checkpoint(Wanted):
    def choose(self, files: Iterable[str], place: str, advice: str) -> str:
        files = set(files)
        # In a Hugging Face folder this comes before any index or .pth, as it does for transformers.
        if "model.safetensors" in files and files & {"config.json", "model.safetensors.index.json"}:
            return "model.safetensors"
        return super().choose(files, place, advice)


_CHECKPOINT = _Checkpoint(
    noun="checkpoint",
    error=CheckpointError,
    patterns=(
        ("*.safetensors.index.json",),
        ("*.pth", "*.safetensors", "*.st"),
        ("*.bin.index.json",),
        ("*.pt", "pytorch_model*.bin"),
        ("*.gguf",),
        ("*.bin",),
    ),
    names=("demo", *_ALIASES),
    companions=companions,
)


def list_models() -> dict[str, str]:
    """The aliases of released models, each with its `repo:filename` on the Hugging Face hub."""
    return dict(_ALIASES)


def open_source(source: str | os.PathLike[str]) -> Container:
    """The tensors of a checkpoint, under their official names."""
    container = to_official(open_weights(locate(source)))
    if container.layout != "fla":
        return container
    own = epsilon_metadata(fla.group_epsilon(container.tensors), count_layers(container.tensors))
    return dataclasses.replace(container, metadata=container.metadata | own)


def locate(source: str | os.PathLike[str]) -> Path:
    """Find or fetch the checkpoint named by a file, a folder, an alias, a hub repo or "demo"."""
    if isinstance(source, str) and source in _CHECKPOINT.names and not Path(source).exists():
        return DEMO if source == "demo" else find_released(_ALIASES[source], _COMMITS, _CHECKPOINT)
    return find_file(source, _CHECKPOINT)
