"""Options and set-up that commands share."""

import json
import re
from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Exit, Option

import rwkv_jax

_LORA_SETTING = re.compile(r",(?=merge(?:,|$)|\w+=)")


class AdapterOption(dict[str, Any]):
    """One --lora, as the dict that `lora=` takes."""


def _adapter(text: str) -> AdapterOption:
    try:
        if text.lstrip().startswith("{"):
            return AdapterOption(json.loads(text))
        path, *settings = [text] if Path(text).exists() else _LORA_SETTING.split(text)
        found = AdapterOption(path=path)
        for key, _, value in (setting.partition("=") for setting in settings):
            found[key] = float(value) if key == "alpha" else value or key == "merge"
    except (OSError, ValueError) as error:
        raise BadParameter(f"cannot read {text!r:.80}: {error}") from None
    return found


def model_option(help: str) -> Any:
    return Option("-m", "--model", "-w", "--weights", help=help)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"rwkv-jax {rwkv_jax.__version__}")
        raise Exit


Version = Annotated[
    bool, Option("-V", "--version", callback=_show_version, is_eager=True, help="Show the version.")
]
SOURCES = "A file, a folder, a hub repo[:file][@revision] or an alias."
ModelName = Annotated[str, model_option(SOURCES)]
ModelOrDemo = Annotated[str | None, model_option(f"{SOURCES} [default: demo]")]
TokenizerName = Annotated[
    str | None, Option("--tokenizer", help="world, bytes, a file or a hub repo. [default: the model's own]")
]
Dtype = Annotated[
    str | None, Option("--dtype", help="float32 or bfloat16. [default: float32 on a CPU, else bfloat16]")
]
Quantize = Annotated[
    str | None,
    Option(
        "--quantize", help="int8, int8-activations, fp8, nf4, or a digit a layer: 0 as it is, 1 int8, 2 NF4."
    ),
]
Lora = Annotated[
    list[AdapterOption] | None,
    Option(
        "--lora",
        metavar="ADAPTER",
        parser=_adapter,
        help="PATH[,alpha=32][,merge][,pissa=PATH], or a JSON object with blends. May be repeated.",
    ),
]
CacheSize = Annotated[
    int | None, Option("--cache-size", min=1, help="Tokens in a hybrid's key/value cache. [default: 2048]")
]
CacheOverflow = Annotated[
    str | None, Option("--cache-overflow", help="When that is full: error, or halve. [default: error]")
]
Mesh = Annotated[
    str | None,
    Option(
        "--mesh", metavar="data=N,model=M", help="Split rows N ways, and heads M ways. [default: data on all]"
    ),
]
Mode = Annotated[str, Option("--mode", help="auto, rnn, parallel or pallas.")]
After = Annotated[str | None, Option("--after", metavar="SNAPSHOT", help="A snapshot to go on from.")]
BatchSize = Annotated[int | None, Option("--batch-size", min=1, help="Lanes in a step. [default: by device]")]
StepTokens = Annotated[
    int | None, Option("--step-tokens", min=1, help="Tokens in each lane of a step. [default: by device]")
]
