"""Loading and saving models."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array

from rwkv_jax.checkpoints.adapter_files import is_adapter
from rwkv_jax.checkpoints.adapters import attach_adapter, merged_tensor, open_adapter
from rwkv_jax.checkpoints.blends import Lora
from rwkv_jax.checkpoints.containers import Container, write_safetensors
from rwkv_jax.checkpoints.layouts.hybrid import HYBRID_KEY, hybrid_metadata
from rwkv_jax.checkpoints.names import official_name
from rwkv_jax.checkpoints.official import read_config
from rwkv_jax.checkpoints.pth_writer import write_pth
from rwkv_jax.checkpoints.quantized import (
    FP8_KEY,
    TABLE_KEY,
    Packed,
    gather_packed,
    packed_tensors,
    plan_kinds,
)
from rwkv_jax.checkpoints.sources import open_source
from rwkv_jax.checkpoints.templates import TEMPLATE_KEY
from rwkv_jax.checkpoints.tokenizers import TOKENIZER_KEY, as_tokenizer
from rwkv_jax.checkpoints.variants import CONFIG_KEY, VARIANT_KEY, variant_metadata, with_stored_epsilon
from rwkv_jax.devices import MeshLike, make_mesh
from rwkv_jax.display.progress import bytes_bar
from rwkv_jax.errors import CheckpointError, UsageError
from rwkv_jax.memory import explaining_memory
from rwkv_jax.model.config import with_cache
from rwkv_jax.model.dtypes import resolve_dtypes
from rwkv_jax.model.fingerprint import remember_digests, weight_digest
from rwkv_jax.model.lora import lora_projections
from rwkv_jax.model.model import Model, count_weights, map_weights, outline
from rwkv_jax.model.placing import place_weight, shard_model, unshard_model
from rwkv_jax.model.quantizing import assemble, quantization, quantize_matrix, unwrap_quantized
from rwkv_jax.model.sharding import check_mesh
from rwkv_jax.model.variants import changes_of, in_words, is_floating, outline_of
from rwkv_jax.program_cache import keep_compiled_programs
from rwkv_jax.text import Tokenizer, default_tokenizer_name
from rwkv_jax.text.chat import choose_template, likely_template

Source = str | os.PathLike[str]

_VERSION_KEY = "rwkv_jax.version"
# A file has the lowest version that its metadata allows, so that older releases read all that they can.
_VERSIONS = {TABLE_KEY: "2", HYBRID_KEY: "2", VARIANT_KEY: "3", CONFIG_KEY: "3", FP8_KEY: "4"}
_OTHER_SUFFIXES = (".pt", ".st", ".bin", ".gguf", ".onnx", ".npz")


def load_model(
    source: Source,
    *,
    like: Model | None = None,
    dtype: DTypeLike | None = None,
    param_dtype: DTypeLike | None = None,
    quantize: str | None = None,
    lora: Lora | None = None,
    cache_size: int | None = None,
    cache_overflow: str | None = None,
    mesh: MeshLike | None = None,
) -> Model:
    """Load a file, a folder, a Hugging Face `repo[:filename][@revision]` or an alias from `list_models`.

    `like` is for a saved model whose parts were changed: one with the same parts, whose weights are unused.
    `dtype` is that of the arithmetic: by default bfloat16 on an accelerator and float32 on a CPU.
    `param_dtype` is that of the weights, and by default the same.
    `quantize` is "int8", "int8-activations", "fp8", "nf4", or a digit a layer: 0 as it is, 1 int8, 2 NF4.
    `lora` is an adapter's path, a dict of `path` and any of `alpha`, `blends`, `pissa` and `merge`, or a list
    of those. Adapters stay apart from the weights, unless `merge` is true.
    A hybrid's key/value cache holds `cache_size` tokens, by default 2,048. Past that, `cache_overflow` is
    "error", or "halve" to forget the older half.
    `mesh` is "data=4,model=2", such a dict, or a `jax.sharding.Mesh` with those axes.
    """
    dtypes, grid = resolve_dtypes(dtype, param_dtype), None if mesh is None else make_mesh(mesh)
    # Only the first host fills the cache. Unlike the engine's programs, users' own are tuned by all together.
    if not jax.distributed.is_initialized():
        keep_compiled_programs()
    with explaining_memory("loading"):
        cache = cache_size, cache_overflow
        return read_model(open_checkpoint(source), *dtypes, lora, quantize, cache, grid, like=like)


def save_model(model: Model, path: Source, *, tokenizer: Tokenizer | Source | None = None) -> None:
    """Write a `.safetensors` or `.pth` file in the official layout. Any other path is a folder for it.

    A model with changed parts or patches is recorded as such, and loads only with `like`.
    `LanguageModel.save` also keeps the tokenizer and the chat template.
    """
    if tokenizer is not None and is_pth(target_file(path)):
        raise UsageError(
            f"A .pth file cannot hold a tokenizer. Leave it out, or name a .safetensors file for {path}."
        )
    store_model(model, path, None if tokenizer is None else as_tokenizer(tokenizer))
    if tokenizer is None and default_tokenizer_name(model.config.vocab_size) is None:
        warnings.warn(
            f"{path} has no tokenizer, so it will read ids and no text. Pass `tokenizer`, or use `lm.save`.",
            stacklevel=2,
        )


def store_model(model: Model, path: Source, tokenizer: Tokenizer | None, template: str | None = None) -> None:
    if lora_projections(model):
        raise UsageError(
            "The model has an adapter. Save that with `save_lora`, or fold it in with `merge_lora`."
        )
    changes, target = changes_of(model), target_file(path)
    if is_pth(target) and (changes or quantization(model)):
        kind = f"a model with {in_words(changes)}" if changes else "a quantised model"
        raise UsageError(f"A .pth file cannot hold {kind}. Name a .safetensors file for {path}.")
    if template and (lost := lost_in_pth(target, model.config.vocab_size, tokenizer, template)):
        raise UsageError(f"A .pth file cannot hold {' or '.join(lost)}. Name a .safetensors file for {path}.")
    tensors, table = packed_tensors(unshard_model(model))
    metadata = table | hybrid_metadata(model.config.hybrid) | variant_metadata(changes, model.config)
    write_model(path, tensors, tokenizer, template, metadata)


def lost_in_pth(target: Path, vocab_size: int, tokenizer: Tokenizer | None, template: str) -> list[str]:
    """What would not come back from `target`, if that is a .pth file, which holds only tensors."""
    lost, template = [], getattr(choose_template(template), "like", template)
    if tokenizer and tokenizer.name != default_tokenizer_name(vocab_size):
        lost.append(f"the tokenizer {tokenizer.name}")
    if template != likely_template(vocab_size, [target.name, target.absolute().parent.name]):
        lost.append(f"the chat template {template}")
    return lost if is_pth(target) else []


def open_checkpoint(source: Source) -> Container:
    container = open_source(source)
    if (version := container.metadata.get(_VERSION_KEY, "1")) not in ("1", *_VERSIONS.values()):
        raise CheckpointError(
            f"{container.path} has format version {version}, and this release reads up to "
            f"{max(_VERSIONS.values())}. Upgrade rwkv-jax."
        )
    if version == "3" and VARIANT_KEY not in container.metadata:
        raise CheckpointError(
            f"{container.path} is damaged: it does not say which of its parts were changed."
        )
    is_packed = TABLE_KEY in container.metadata or (version == "2" and HYBRID_KEY not in container.metadata)
    return gather_packed(container) if is_packed and version != "1" else container


def read_model(
    container: Container,
    dtype: np.dtype,
    param_dtype: np.dtype,
    lora: Lora | None = None,
    quantize: str | None = None,
    cache: tuple[int | None, str | None] = (None, None),
    mesh: Mesh | None = None,
    over_data: bool = False,
    like: Model | None = None,
) -> Model:
    digests = {}  # They cost little while each weight is on the host.
    config = with_cache(read_config(container, like), *cache)
    if like is not None and config != like.config:
        raise UsageError("The cache is that of `like`. Leave out cache_size and cache_overflow.")
    empty = (
        with_stored_epsilon(outline(config, dtype), container) if like is None else outline_of(like, dtype)
    )
    check_mesh(empty.config, mesh)
    kinds, adapter = plan_kinds(container, empty, quantize), open_adapter(lora, empty)
    for name, tensor in container.tensors.items():
        if isinstance(tensor, Packed) and adapter.merges_into(name):
            raise UsageError(
                f"Cannot merge into {name}, which {container.path} holds quantised: rounding it again would "
                "undo most of the change. Leave the adapter apart, or load the original model with quantize."
            )
    with bytes_bar("Loading", count_weights(empty) * param_dtype.itemsize) as bar:

        def on_host(name: str, wanted: Array) -> Any:
            tensor = container.tensors[official_name(name)]
            if isinstance(tensor, Packed):
                return assemble(kinds[name], *tensor.parts(), tensor.digest, tensor.shape)
            values = merged_tensor(official_name(name), tensor.read(), adapter, every=False).reshape(
                wanted.shape
            )
            digests[name] = weight_digest(values)
            if name in kinds:
                return quantize_matrix(kinds[name], values, digests[name])
            # A variant may also hold indices, settings and the arrays of patches.
            is_weight = values.ndim and is_floating(wanted) and "hooks" not in name.split(".")
            return values.astype(param_dtype if is_weight else wanted.dtype, copy=False)

        def read(name: str, wanted: Array) -> Any:
            # Waiting keeps one tensor on the host at a time.
            weight = jax.block_until_ready(
                place_weight(name, on_host(name, wanted), mesh, over_data=over_data)
            )
            bar.update(wanted.size * param_dtype.itemsize)
            return weight

        model = unwrap_quantized(map_weights(read, empty))
    model = shard_model(attach_adapter(model, adapter), mesh, over_data=over_data)
    remember_digests(model, digests)
    return model


def target_file(path: Source) -> Path:
    target = Path(path).expanduser()
    if target.suffix.lower() in _OTHER_SUFFIXES:
        raise UsageError(
            f"Cannot write a {target.suffix} file. Name a .safetensors file, a .pth file or a folder. "
            "`convert` also writes .st."
        )
    return target if target.suffix.lower() in (".safetensors", ".pth") else target / "model.safetensors"


def is_pth(target: Path) -> bool:
    return target.suffix.lower() == ".pth"


def write_model(
    path: Source,
    tensors: Mapping[str, np.ndarray],
    tokenizer: Tokenizer | None,
    template: str | None,
    more: Mapping[str, str],
) -> Path:
    if not is_pth(target := target_file(path)) and is_adapter(target):
        raise CheckpointError(f"{target} is an adapter, so it is left alone. Name another file.")
    if is_pth(target) and HYBRID_KEY in more:
        raise UsageError(f"A .pth file cannot hold a hybrid's settings. Name a .safetensors file for {path}.")
    version = max((_VERSIONS[key] for key in more), default="1")
    metadata = {_VERSION_KEY: version, **more, **text_metadata(tokenizer, template)}
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise CheckpointError(f"Cannot make the folder {target.parent}: {error.strerror}.") from error
    if is_pth(target):
        write_pth(target, tensors)
    else:
        write_safetensors(target, tensors, metadata)
    return target


def text_metadata(tokenizer: Tokenizer | None, template: str | None) -> dict[str, str]:
    """What a safetensors file says in any layout."""
    entries = {"format": "pt", TOKENIZER_KEY: tokenizer and tokenizer.serialize(), TEMPLATE_KEY: template}
    return {key: value for key, value in entries.items() if isinstance(value, str)}
