"""Hugging Face folders: weights in one file or in shards, with their settings beside them."""

import contextlib
import dataclasses
import json
import re
from pathlib import Path, PureWindowsPath
from typing import Any

from rwkv_jax.checkpoints.containers import Container, Tensor, open_container
from rwkv_jax.checkpoints.layouts.shapes import unwrapped
from rwkv_jax.errors import CheckpointError

_INDEX_SUFFIX = ".index.json"
_PREFIXES = ("model.", "rwkv.", "rwkv7.")
_SHARD = re.compile(r".*-\d{5}-of-(\d{5})\.(safetensors|bin)")
VOCABULARIES = ("rwkv_vocab_v20230424.txt", "rwkv_vocab_v20230424.json")
CHAT_FILES = ("chat_template.jinja", "tokenizer_config.json")
_SMALL_FILES = ("config.json", "generation_config.json", "tokenizer.json", *VOCABULARIES, *CHAT_FILES)


def open_weights(path: Path) -> Container:
    """Open one file or a shard index, with the settings of its folder if it has Hugging Face's names."""
    if (shard := _SHARD.fullmatch(path.name)) and int(shard[1]) > 1:
        raise CheckpointError(
            f"{path} is one of {int(shard[1])} shards. Name its folder or repo, which must hold their index."
        )
    container = _open_shards(path) if path.name.endswith(_INDEX_SUFFIX) else open_container(path)
    # Beside any other file, a config.json is likely to be about something else.
    if _has_hub_names(container):
        return dataclasses.replace(container, settings=_settings(path.parent))
    return container


def companions(path: Path) -> list[str]:
    """The files of its folder that belong with this one."""
    with contextlib.suppress(CheckpointError):  # Opening it then says what is wrong.
        if path.name.endswith(_INDEX_SUFFIX):
            return [*_SMALL_FILES, *sorted(set(_weight_map(path).values()))]
        return [*(_SMALL_FILES if _has_hub_names(open_container(path)) else VOCABULARIES)]
    return []


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"Cannot read {path} ({error}). Mend it or download it again.") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} holds no JSON object. Mend it or download it again.")
    return content


def _has_hub_names(container: Container) -> bool:
    return any(unwrapped(name).startswith(_PREFIXES) for name in container.tensors)


def _settings(folder: Path) -> dict[str, Any]:
    config, generation = folder / "config.json", folder / "generation_config.json"
    settings = _read_json(config) if config.is_file() else {}
    return settings | {"generation_config": _read_json(generation)} if generation.is_file() else settings


def _weight_map(index: Path) -> dict[str, str]:
    places = _read_json(index).get("weight_map")
    if not (isinstance(places, dict) and places and all(isinstance(file, str) for file in places.values())):
        raise CheckpointError(f"{index} has no weight_map from tensors to their shards. Download it again.")
    for file in set(places.values()):
        if not _is_inside(file, index.parent):
            raise CheckpointError(
                f"{index} names the shard {file!r}, which is outside its folder. Shards must be inside it."
            )
    return places


def _is_inside(file: str, folder: Path) -> bool:
    spelt = PureWindowsPath(file)  # Its rules cover both kinds of separator, and drives.
    if spelt.anchor or ".." in spelt.parts or "\0" in file:
        return False
    # The shard itself may be a link, as every file in the hub's cache is.
    return (folder / file).parent.resolve().is_relative_to(folder.resolve())


def _open_shards(index: Path) -> Container:
    places = _weight_map(index)
    paths = {file: index.parent / file for file in sorted(set(places.values()))}
    try:
        missing = [file for file, path in paths.items() if not path.is_file()]
    except OSError as error:
        raise CheckpointError(f"Cannot read the shards of {index}: {error.strerror}.") from error
    if missing:
        raise CheckpointError(
            f"{index} lists the shard {missing[0]}, which is missing ({len(missing)} of {len(paths)} are). "
            "Download the whole folder again."
        )
    shards = {file: open_container(path) for file, path in paths.items()}
    for name, file in places.items():
        if name not in shards[file].tensors:
            raise CheckpointError(f"{index} puts {name} in {file}, which lacks it. Download both again.")
    tensors: dict[str, Tensor] = {}
    metadata: dict[str, str] = {}
    for file, shard in shards.items():
        if twice := tensors.keys() & shard.tensors.keys():
            raise CheckpointError(
                f"{min(twice)} is in {file} and in another shard of {index}. Download the folder again."
            )
        tensors |= shard.tensors
        metadata |= shard.metadata
    return Container(index, tensors, metadata, shards=tuple(paths.values()))
