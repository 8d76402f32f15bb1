"""A run's settings, as they are written in TOML."""

import dataclasses
import difflib
import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt, ValidationError

from rwkv_jax.data.toml_file import read_toml
from rwkv_jax.errors import UsageError
from rwkv_jax.model.config import Config

LEARN = "learn"
_SHAPE_KEYS = tuple(field.name for field in dataclasses.fields(Config))
_LEARNING_RATES = {"scratch": 6e-4, "full": 1e-5, "attention": 1e-5, "lora": 2e-4, "state": 1e-2}
# What other trainers call them, which is too unlike for a comparison of letters.
_OTHER_NAMES = {
    **dict.fromkeys(("lr", "lr_init"), "optimizer.learning_rate"),
    **dict.fromkeys(("ctx_len", "seq_len", "max_length"), "data.context"),
    "lr_final": "optimizer.final_learning_rate",
    "micro_bsz": "train.batch_size",
    "n_embd": "model.width",
    "r": "lora.rank",
    "target_modules": "lora.matrices",
}
_LEAST_LIKENESS = 0.6


def _text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


Name = Annotated[str, BeforeValidator(_text), Field(min_length=1)]
Names = Annotated[list[Name], BeforeValidator(lambda x: list(x) if isinstance(x, list | tuple) else [x])]
Amount = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, lt=1)]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


class ModelTable(_Table):
    """A `source` to go on from, or else the sizes of a new model."""

    source: Name | None = None
    tokenizer: Name | None = None
    template: Name | None = None
    dtype: str | None = None
    mode: str = "auto"
    architecture: str | None = None
    layers: int | None = None
    width: int | None = None
    vocab_size: int | None = None
    head_size: int | None = None
    ffn_width: int | None = None
    decay_rank: int | None = None
    rate_rank: int | None = None
    value_rank: int | None = None
    gate_rank: int | None = None

    @property
    def sizes(self) -> dict[str, Any]:
        return self.model_dump(include=set(_SHAPE_KEYS), exclude_none=True)


class DataTable(_Table):
    train: Annotated[Names, Field(min_length=1)]
    valid: Names = []
    text_field: str = "text"
    prompt_field: str | None = None
    format: str | None = None
    lines: bool = False
    context: PositiveInt = 512
    carry_state: bool = False
    truncate: bool = False


class TrainTable(_Table):
    method: Literal["full", "lora", "state", "attention"] = "full"
    steps: PositiveInt | None = None
    epochs: Positive | None = None
    batch_size: PositiveInt = 16
    accumulate: PositiveInt = 1
    remat: bool = True
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    validate_every: PositiveInt = 500
    save_seconds: Amount = 300
    mesh: str | dict[str, int] | None = None
    shard_weights: bool = False


class OptimizerTable(_Table):
    learning_rate: Positive | None = None
    final_learning_rate: Amount | None = None
    warmup_steps: Annotated[int, Field(ge=0)] = 10
    weight_decay: Amount = 0.001
    beta1: Share = 0.9
    beta2: Share = 0.99
    epsilon: Positive = 1e-18
    clip: Positive = 1.0
    logit_penalty: Amount = 1e-4


class LoraTable(_Table):
    rank: PositiveInt = 16
    alpha: Positive = 32
    matrices: Names | None = None
    layers: list[int] | None = None


class Settings(_Table):
    output: Name
    model: ModelTable
    data: DataTable
    train: TrainTable = TrainTable()
    optimizer: OptimizerTable = OptimizerTable()
    lora: LoraTable = LoraTable()

    @property
    def learning_rate(self) -> float:
        kind = self.train.method if self.model.source else "scratch"
        return self.optimizer.learning_rate or _LEARNING_RATES[kind]


def read_settings(config: str | os.PathLike[str] | Mapping[str, Any], has_model: bool = False) -> Settings:
    """With `has_model`, the caller has the model to go on from, and it stands for `model.source`."""
    if isinstance(config, str | os.PathLike):
        tables = read_toml(config)
    elif isinstance(config, Mapping):
        tables = dict(config)
    else:
        raise UsageError(f"Expected a config's path or a dict, and found a {type(config).__name__}.")
    if has_model and isinstance(table := tables.get("model", {}), Mapping):
        if given := [key for key in ("source", *_SHAPE_KEYS) if table.get(key) is not None]:
            raise UsageError(f"Pass `model`, or give the config's model.{given[0]}, but not both.")
        tables["model"] = {**table, "source": "the model that was passed"}
    try:
        settings = Settings.model_validate(tables)
    except ValidationError as error:
        # A misspelt key is also a missing one, and is the one to name.
        raise UsageError(
            _explain(min(error.errors(), key=lambda e: e["type"] != "extra_forbidden"))
        ) from None
    _check_together(settings)
    return settings


def _explain(error: Mapping[str, Any]) -> str:
    key = ".".join(map(str, error["loc"]))
    if error["type"] == "missing":
        return f"The config lacks {key}."
    if error["type"] != "extra_forbidden":
        return f"The config's {key} is {error['input']!r:.60}. {error['msg']}."
    known = list(Settings.model_fields)
    for table, field in Settings.model_fields.items():
        known += [f"{table}.{name}" for name in getattr(field.annotation, "model_fields", ())]

    def likeness(other: str) -> tuple[float, ...]:
        pairs = (key.rpartition(".")[2], other.rpartition(".")[2]), (key, other)
        return tuple(difflib.SequenceMatcher(None, a.lower(), b).ratio() for a, b in pairs)

    table, _, name = key.rpartition(".")
    nearest = _OTHER_NAMES.get(name.lower()) or max(known, key=likeness)
    if name.lower() in _OTHER_NAMES or likeness(nearest)[0] >= _LEAST_LIKENESS:
        return f"The config has the unknown key {key}. Did you mean {nearest}?"
    beside = [other for other in known if other.rpartition(".")[0] == table]
    return f"The config has the unknown key {key}. The keys there are {', '.join(beside)}."


def _check_together(settings: Settings) -> None:
    model, data, train = settings.model, settings.data, settings.train
    rules = {
        "Give model.source, or the sizes of a new model, but not both.": model.source and model.sizes,
        "Give model.source, or model.layers, model.width and model.vocab_size for a new model.": (
            not model.source and None in (model.layers, model.width, model.vocab_size)
        ),
        f'The method "{train.method}" adapts a trained model. Give model.source.': (
            train.method != "full" and not model.source
        ),
        "A trained model keeps its tokenizer: only a new one can learn another.": (
            model.source and model.tokenizer == LEARN
        ),
        "Give train.steps or train.epochs, but not both.": train.steps and train.epochs,
        f"train.accumulate, {train.accumulate}, must divide train.batch_size, {train.batch_size}.": (
            train.batch_size % train.accumulate
        ),
        'With the method "state" every row begins from the tuned state. Leave out data.carry_state.': (
            data.carry_state and train.method == "state"
        ),
        'The [lora] table has no effect unless train.method is "lora".': (
            "lora" in settings.model_fields_set and train.method != "lora"
        ),
    }
    for message, broken in rules.items():
        if broken:
            raise UsageError(message)
