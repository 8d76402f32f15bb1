"""Options that several commands take together. A command names a group by its type, as one parameter."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from rwkv_jax.cli.options import (
    CacheOverflow,
    CacheSize,
    Dtype,
    Lora,
    Mesh,
    Mode,
    ModelOrDemo,
    Quantize,
    TokenizerName,
)

if TYPE_CHECKING:
    from rwkv_jax.lm import LanguageModel


@dataclasses.dataclass(frozen=True)
class Loading:
    """The arguments of `load`."""

    model: ModelOrDemo = None
    tokenizer: TokenizerName = None
    dtype: Dtype = None
    quantize: Quantize = None
    lora: Lora = None
    mode: Mode = "auto"
    mesh: Mesh = None
    cache_size: CacheSize = None
    cache_overflow: CacheOverflow = None

    def load(self, **changes: Any) -> "LanguageModel":
        from rwkv_jax.lm import load

        options = vars(self) | changes
        model = options.pop("model")
        return load("demo" if model is None else model, **options)


@dataclasses.dataclass(frozen=True)
class Sampling:
    """Arguments of `generate`."""

    max_tokens: Annotated[int, Option(min=0, help="The most tokens to generate.")] = 128
    temperature: Annotated[float, Option("-t", "--temperature", min=0, help="0 is greedy.")] = 1.0
    top_p: Annotated[
        float,
        Option("-p", "--top-p", "--top_p", min=0, max=1, help="Keep the likeliest, up to this probability."),
    ] = 1.0
    top_k: Annotated[
        int, Option("-k", "--top-k", "--top_k", min=0, help="Keep this many tokens; 0 keeps all.")
    ] = 0
    presence_penalty: Annotated[float, Option(help="Taken from the logit of each generated token.")] = 0.0
    frequency_penalty: Annotated[
        float, Option(help="Taken from it again for each time that it was generated.")
    ] = 0.0
    penalty_decay: Annotated[float, Option(help="Multiplies those counts after each token.")] = 1.0
    seed: Annotated[int | None, Option(help="Makes the text repeatable. [default: a new one]")] = None


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Typer has no groups of options, so it is shown a parameter for each field, with the group's default."""
    flat = []
    groups: dict[str, Any] = {}
    for parameter in inspect.signature(command).parameters.values():
        if not dataclasses.is_dataclass(group := parameter.default):
            flat.append(parameter)
            continue
        groups[parameter.name] = group
        for field in dataclasses.fields(group):
            default = getattr(group, field.name)
            flat.append(parameter.replace(name=field.name, annotation=field.type, default=default))

    @functools.wraps(command)
    def run(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = dataclasses.replace(group, **{field: given.pop(field) for field in vars(group)})
        command(**given)

    run.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return run
