"""From a config to a trained model, adapter or state."""

import contextlib
import dataclasses
import math
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from rwkv_jax import devices, hosts
from rwkv_jax.checkpoints.adapter_files import save_lora
from rwkv_jax.checkpoints.containers import Container
from rwkv_jax.checkpoints.files import open_checkpoint, read_model, store_model
from rwkv_jax.checkpoints.official import read_config
from rwkv_jax.checkpoints.pth_writer import write_pth
from rwkv_jax.checkpoints.templates import stated_template
from rwkv_jax.checkpoints.tokenizers import fitting_tokenizer, saved_tokenizer
from rwkv_jax.data.durable import replacing
from rwkv_jax.errors import UsageError
from rwkv_jax.memory import explaining_memory
from rwkv_jax.model.config import Config, kernel_heads, title
from rwkv_jax.model.dtypes import resolve_dtypes
from rwkv_jax.model.fingerprint import describe_changes, fingerprint, with_patches_counted
from rwkv_jax.model.init import init_on_mesh
from rwkv_jax.model.lora import add_lora, lora_projections
from rwkv_jax.model.model import Model
from rwkv_jax.model.placing import shard_model, to_host, unshard_model
from rwkv_jax.model.programs import check_code_is_unchanged, gradient_digest
from rwkv_jax.model.quantizing import quantization
from rwkv_jax.model.sharding import check_mesh
from rwkv_jax.model.variants import cast_weights
from rwkv_jax.ops.wkv7.check import check_kernel
from rwkv_jax.snapshots.packing import as_folder
from rwkv_jax.text import Tokenizer, open_tokenizer
from rwkv_jax.text.chat import choose_template, likely_template
from rwkv_jax.text.learning import learn_sentencepiece
from rwkv_jax.training.batches import Batches, Packing
from rwkv_jax.training.corpus import Corpus, Inputs
from rwkv_jax.training.folder import METRICS, PLOT, RESULTS, TOKENIZER, RunFolder
from rwkv_jax.training.leader import is_leader, together
from rwkv_jax.training.loop import Loop, Progress
from rwkv_jax.training.metrics import Metrics, plot_loss
from rwkv_jax.training.optimizer import Weights, make_optimizer, schedule
from rwkv_jax.training.placing import fetch
from rwkv_jax.training.settings import LEARN, ModelTable, Settings, read_settings
from rwkv_jax.training.step import Stepper

_CARRIED_CACHE = 2048
# A run may resume with these changed. The files themselves are compared by content.
_FREE: dict[str, Any] = {
    "output": True,
    "model": {"source", "tokenizer", "dtype", "mode"},
    "data": {"train", "valid", "truncate"},
    "train": {"accumulate", "remat", "validate_every", "save_seconds", "mesh", "shard_weights"},
}


@dataclasses.dataclass(frozen=True)
class Trained:
    """`path` is the model, adapter or state. The losses are the last step's, in nats a token."""

    path: Path
    steps: int
    tokens: int
    loss: float | None
    valid_loss: float | None

    def __str__(self) -> str:
        valid = "" if self.valid_loss is None else f", validation loss {self.valid_loss:.4f}"
        return f"{self.steps:,} steps, {self.tokens:,} tokens, loss {self.loss:.4f}{valid}: {self.path}"


@explaining_memory("training")
def train(
    config: str | os.PathLike[str] | Mapping[str, Any],
    *,
    model: Any = None,
    overwrite: bool = False,
    mesh: devices.MeshLike | None = None,
) -> Trained:
    """Run a TOML file's config, or a dict of the same tables. Call it again to resume.

    `model`, a `Model` or a `LanguageModel`, takes the place of `model.source`, and is left as it is.
    `mesh` replaces the config's `train.mesh`. Under `jax.distributed`, every process makes the same call.
    """
    hosts.check_joined()
    with contextlib.ExitStack() as stack:
        with together():
            settings = read_settings(config, has_model=model is not None)
            grid = _mesh(settings.train.mesh if mesh is None else mesh)
            folder = RunFolder(as_folder(settings.output))
            splits = _splits(settings, folder)
            named = settings.model.source if model is None else None
            container = None if named is None else open_checkpoint(named)
            model, tokenizer, template, source = _open_model(settings, container or model, grid)
            chat_format = template or likely_template(model.config.vocab_size)
            identity = _identity(settings, splits, tokenizer, chat_format, source)
            identity["model's gradients"] = gradient_digest(model)
        with together():
            if is_leader():
                stack.enter_context(folder.held())
                folder.claim(identity, overwrite, _needed(settings, container))
            result = folder.output / RESULTS[settings.train.method]
            found = [folder.progress(), (folder.path / result.name).exists()] if is_leader() else None
        saved, is_published = hosts.exchange(found)[0]
        with together():
            if not is_leader():
                folder.check_shared(identity, saved)
        progress = Progress(**saved or {})
        if not (progress.finished and is_published):
            # The leader writes the tokenizer and the ids, which the others then find.
            for has_turn in (is_leader(), not is_leader()):
                with together():
                    if has_turn:
                        if settings.model.tokenizer == LEARN:
                            size = model.config.vocab_size
                            tokenizer = _learnt_tokenizer(folder.path / TOKENIZER, splits["train"], size)
                        corpora = {
                            split: inputs.corpus(folder.cache(split), tokenizer, model.config, template)
                            for split, inputs in splits.items()
                        }
                        batches = _batches(settings, corpora, model.config, has_begun=progress.steps > 0)
            _run(settings, folder, model, tokenizer, template, batches, progress)
        with together():
            if is_leader():
                folder.publish()
    return Trained(result, progress.steps, progress.tokens, progress.loss, progress.valid_loss)


def _mesh(layout: devices.MeshLike | None) -> Mesh | None:
    return (
        devices.default_mesh(all_hosts=True) if layout is None else devices.make_mesh(layout, all_hosts=True)
    )


def _splits(settings: Settings, folder: RunFolder) -> dict[str, Inputs]:
    names = {"train": settings.data.train, "valid": settings.data.valid}
    splits = {split: Inputs(files, settings.data, folder.output) for split, files in names.items() if files}
    folder.watched = [inputs.mapped for inputs in splits.values()]
    if settings.model.tokenizer == LEARN and any(inputs.binidx for inputs in splits.values()):
        raise UsageError('binidx holds the ids of the tokenizer that made it. Name that one, not "learn".')
    return splits


def _open_model(
    settings: Settings, origin: Any, mesh: Mesh | None
) -> tuple[Model, Tokenizer | None, str | None, str | None]:
    """The model to begin from, its tokenizer unless that is to be learnt, its template and its identity.

    `origin` is a file's container, the caller's own model, or None for a new one.
    """
    table, key = settings.model, jax.random.key(settings.train.seed)
    dtypes = resolve_dtypes(table.dtype, "float32" if settings.train.method == "full" else None)
    config, own_tokenizer, template = _describe(origin, table)
    template = choose_template(table.template).saved if table.template else template
    check_kernel(
        table.mode, dtypes[0], kernel_heads(config), backward=True, compiler_options=devices.COMPILER_OPTIONS
    )
    _check_method(settings, config)
    check_mesh(config, mesh)
    over_data, named = settings.train.shard_weights, table.tokenizer or own_tokenizer
    tokenizer = None if named == LEARN else fitting_tokenizer(named, config)
    if origin is None:
        model = init_on_mesh(config, key, dtypes, mesh, over_data)
        check_code_is_unchanged(model)
        return model, tokenizer, template, " ".join(describe_changes(model)[-1:]) or None
    if isinstance(origin, Container):
        # A row needs no more than its own tokens, unless it goes on from the last.
        size = max(settings.data.context, _CARRIED_CACHE if settings.data.carry_state else 0)
        model = given = read_model(origin, *dtypes, cache=(size, "halve"), mesh=mesh, over_data=over_data)
    else:
        given = getattr(origin, "model", origin)
        model = shard_model(_own_copy(given, *dtypes), mesh, over_data=over_data)
    if settings.train.method in ("full", "attention") and quantization(model):
        raise UsageError(
            f'{table.source} is quantised, so it cannot all learn. Use the original, or the method "lora".'
        )
    source = " ".join(filter(None, (with_patches_counted(fingerprint(given), given), quantization(model))))
    if settings.train.method == "lora":
        model = add_lora(model, key, **settings.lora.model_dump())
        model = shard_model(model, mesh, over_data=over_data)
    return model, tokenizer, template, source


def _describe(origin: Any, table: ModelTable) -> tuple[Config, Tokenizer | None, str | None]:
    """Its config, and any tokenizer and chat template of its own."""
    if origin is None:
        return Config(**table.sizes), None, None
    if isinstance(origin, Container):
        config = read_config(origin)
        tokenizer = None if table.tokenizer else saved_tokenizer(origin)
        return config, tokenizer, stated_template(origin, config.vocab_size)
    if lora_projections(model := getattr(origin, "model", origin)):
        raise UsageError("The model has an adapter. Fold that in first, with `merge_lora`.")
    return (
        (model.config, None, None)
        if model is origin
        else (model.config, origin.tokenizer, origin.template.saved)
    )


def _own_copy(model: Model, dtype: np.dtype, param_dtype: np.dtype) -> Model:
    """A training step uses up the arrays that it is given."""
    return jax.tree.map(jnp.array, cast_weights(unshard_model(model), param_dtype)).replace(dtype=dtype)


def _check_method(settings: Settings, config: Config) -> None:
    method = settings.train.method
    if method == "attention" and not (config.hybrid and config.hybrid.attention):
        raise UsageError(
            'The method "attention" is for a hybrid\'s attention blocks, and this model has none.'
        )
    if method == "state" and (config.hybrid or config.base == "rwkv4"):
        raise UsageError(
            f'The method "state" tunes the matrices of RWKV-5, 6 or 7, and this is {title(config)}.'
        )
    if config.tuned and settings.data.carry_state:
        raise UsageError("Every row begins from this model's tuned state. Leave out data.carry_state.")


def _needed(settings: Settings, container: Container | None) -> list[Path]:
    files = [container.path, *container.shards] if container else []
    if settings.model.tokenizer:
        named = Path(settings.model.tokenizer).expanduser()
        files += [named, named / TOKENIZER]
    return files


def _identity(
    settings: Settings,
    splits: Mapping[str, Inputs],
    tokenizer: Tokenizer | None,
    template: str,
    source: str | None,
) -> dict[str, Any]:
    tables = settings.model_dump(exclude=_FREE)
    return {f"{table}.{key}": value for table, keys in tables.items() for key, value in keys.items()} | {
        "source's weights": source,
        "tokenizer": tokenizer.fingerprint if tokenizer else settings.model.tokenizer,
        "chat template": template,
        "training data": splits["train"].digests(),
        "validation data": splits["valid"].digests() if "valid" in splits else [],
    }


def _learnt_tokenizer(file: Path, inputs: Inputs, vocab_size: int) -> Tokenizer:
    if not file.exists():
        model = learn_sentencepiece(inputs.texts(), vocab_size)
        with replacing(file) as draft:
            draft.write_bytes(model)
    return open_tokenizer(file)


def _batches(
    settings: Settings, corpora: Mapping[str, Corpus], config: Config, has_begun: bool
) -> dict[str, Batches]:
    data, table = settings.data, settings.train
    truncate = data.truncate or has_begun  # A run goes on with the rows that it began with.
    has_examples = data.prompt_field or any(corpus.masks is not None for corpus in corpora.values())
    packing: Packing = "whole" if has_examples and not data.carry_state else "stream"
    packing = "alone" if table.method == "state" or config.tuned else packing
    return {
        split: Batches(
            corpus, table.batch_size, data.context, packing, data.carry_state, table.seed, truncate
        )
        for split, corpus in corpora.items()
    }


def _count_steps(settings: Settings, rows: int) -> int:
    table, warmup = settings.train, settings.optimizer.warmup_steps
    steps = table.steps or math.ceil((table.epochs or 1) * rows / table.batch_size)
    if rows < table.batch_size:
        warnings.warn(
            f"The data fills {rows} of a batch's {table.batch_size} rows, so every step repeats it. "
            "Lower train.batch_size.",
            stacklevel=1,
        )
    if steps <= warmup:
        warnings.warn(
            f"The run ends at step {steps}, within its warm-up of {warmup}, and will learn little. "
            "Train for longer, or lower optimizer.warmup_steps.",
            stacklevel=1,
        )
    return steps


def _run(
    settings: Settings,
    folder: RunFolder,
    model: Model,
    tokenizer: Tokenizer | None,
    template: str | None,
    batches: Mapping[str, Batches],
    progress: Progress,
) -> None:
    table = settings.train
    steps = _count_steps(settings, batches["train"].rows)
    rate = schedule(settings.optimizer, settings.learning_rate, steps)
    stepper = Stepper(
        model,
        make_optimizer(settings.optimizer, rate),
        method=table.method,
        mode=settings.model.mode,
        remat=table.remat,
        accumulate=table.accumulate,
        logit_penalty=settings.optimizer.logit_penalty,
        over_data=table.shard_weights,
    )
    learning = stepper.begin(model, table.batch_size if settings.data.carry_state else 0)
    if progress.steps:
        for leaf in jax.tree.leaves(learning):  # The device may have no room for both.
            leaf.delete()
        with together():
            learning = folder.restore(learning)
    with contextlib.ExitStack() as stack:
        metrics, size = None, model.config.vocab_size
        with together():
            if is_leader():
                file = stack.enter_context((folder.path / METRICS).open("a", newline="", encoding="utf-8"))
                metrics = Metrics(file, progress.metrics_size)
        loop = Loop(
            stepper, batches["train"], batches.get("valid"), steps, rate, table, folder, metrics, size
        )
        learning = loop.run(learning, progress)
        progress.finished = True
        loop.save(fetch(learning, size), progress)
    write = _writer(table.method, stepper, learning.weights, tokenizer, template)
    with together():
        if is_leader():
            plot_loss(folder.path / METRICS, folder.path / PLOT)
            write(folder.path / RESULTS[table.method])


def _writer(
    method: str, stepper: Stepper, weights: Weights, tokenizer: Tokenizer | None, template: str | None
) -> Callable[[Path], None]:
    """Gather the result, which takes every host, and return the function that writes it."""
    if method in ("state", "lora"):
        learnt = jax.tree.map(to_host, weights)
        if method == "state":
            return lambda file: write_pth(file, learnt)
        return lambda file: save_lora(stepper.model(learnt), file)
    model = unshard_model(stepper.model(weights))
    return lambda file: store_model(
        cast_weights(jax.tree.map(np.asarray, model), model.dtype), file, tokenizer, template
    )
