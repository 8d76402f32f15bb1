"""`rwkv-jax bench`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from rwkv_jax.cli.options import BatchSize, Dtype, Lora, Mesh, Mode, Quantize, StepTokens, TokenizerName
from rwkv_jax.cli.serve import require_extra

Shape = Annotated[
    Path | None,
    Option(help="A shape from configs/, to fill with random weights. [default: 1.5B, or 0.1B on a CPU]"),
]
OwnModel = Annotated[str | None, Option("-m", "--model", "-w", "--weights", help="A model to use instead.")]

app = typer.Typer(no_args_is_help=True, help="Measure speed on this machine. Each prints a JSON object.")


@app.command()
def wkv7(
    batch_size: Annotated[int | None, Option(min=1, help="[default: 8, or 2 on a CPU]")] = None,
    length: Annotated[int | None, Option(min=1, help="[default: 4096, or 512 on a CPU]")] = None,
    heads: Annotated[int | None, Option(min=1, help="[default: 32, or 4 on a CPU]")] = None,
    dtype: Dtype = None,
    mode: Mode = "auto",
    backward: Annotated[bool, Option("--backward", help="Time and check its gradients with it.")] = False,
) -> None:
    """Time the recurrence alone, with document starts, and check it against the scan."""
    from rwkv_jax.bench.wkv7 import bench_wkv7

    _report(bench_wkv7(batch_size, length, heads, dtype=dtype, mode=mode, backward=backward))


@app.command()
def rwkv8(
    profile: Annotated[str, Option(help="compact, whose times include compiling, or full.")] = "compact",
) -> None:
    """Time both forms of burn_dragon's "rwkv8" recurrence, and report as its own benchmark does."""
    from rwkv_jax.bench.rwkv8 import bench_rwkv8

    _report(bench_rwkv8(profile))


@app.command()
def score(
    config: Shape = None,
    model: OwnModel = None,
    inputs: Annotated[
        list[str] | None, Option("--input", help="A corpus to time from file to file too. May be repeated.")
    ] = None,
    document: Annotated[
        int | None, Option(min=1, help="Also time `lm.score` on one document of this many tokens.")
    ] = None,
    tokenizer: TokenizerName = None,
    dtype: Dtype = None,
    quantize: Quantize = None,
    lora: Lora = None,
    mode: Mode = "auto",
    mesh: Mesh = None,
    batch_size: BatchSize = None,
    step_tokens: StepTokens = None,
) -> None:
    """Time the scorer: compiling it, its rate, its memory, and whole jobs."""
    from rwkv_jax.bench.score import bench_score

    lm = _language_model(
        config, model, quantize, lora, tokenizer=tokenizer, dtype=dtype, mode=mode, mesh=mesh
    )
    _report(bench_score(lm, batch_size, step_tokens, inputs or [], document))


@app.command()
def decode(
    config: Shape = None,
    model: OwnModel = None,
    batch_size: Annotated[int, Option(min=1, help="Rows at once.")] = 1,
    tokens: Annotated[int | None, Option(min=1, help="New in each. [default: 1024, or 64 on a CPU]")] = None,
    top_p: Annotated[float, Option("-p", "--top-p", min=0, max=1, help="1 keeps every token.")] = 0.9,
    tokenizer: TokenizerName = None,
    dtype: Dtype = None,
    quantize: Quantize = None,
    lora: Lora = None,
    mode: Mode = "auto",
) -> None:
    """Time `lm.generate`, with its prompts and sampling, against what the device's memory allows."""
    from rwkv_jax.bench.decode import bench_decode

    lm = _language_model(config, model, quantize, lora, tokenizer=tokenizer, dtype=dtype, mode=mode)
    _report(bench_decode(lm, batch_size, tokens, top_p))


@app.command()
def journeys(
    names: Annotated[list[str] | None, typer.Argument(help="The journeys to time. [default: all]")] = None,
    config: Shape = None,
    model: OwnModel = None,
    dtype: Dtype = None,
    quantize: Quantize = None,
    mode: Mode = "auto",
    mesh: Mesh = None,
) -> None:
    """Time whole calls as users make them: scoring, choices, reading, storing, embedding and generating."""
    from rwkv_jax.bench.journeys import bench_journeys

    lm = _language_model(config, model, quantize, None, dtype=dtype, mode=mode, mesh=mesh)
    _report(bench_journeys(lm, names or []))


@app.command()
def train(
    config: Annotated[
        Path | None,
        Option(help="A shape from configs/, to fill with random weights. [default: 0.4B, or 0.1B on a CPU]"),
    ] = None,
    method: Annotated[str, Option(help="full, lora or state.")] = "full",
    batch_size: Annotated[int | None, Option(min=1, help="[default: 8, or 1 on a CPU]")] = None,
    length: Annotated[int | None, Option(min=1, help="[default: 4096, or 128 on a CPU]")] = None,
    remat: Annotated[bool, Option(help="Recompute each layer in the backward pass.")] = True,
    dtype: Dtype = None,
    mode: Mode = "auto",
) -> None:
    """Time a whole training step with AdamW, and measure its device memory."""
    from rwkv_jax.bench.train import bench_train

    _report(bench_train(config, batch_size, length, method=method, remat=remat, dtype=dtype, mode=mode))


@app.command()
def store(
    config: Annotated[
        Path | None, Option(help="A shape from configs/. [default: 12 layers of width 64]")
    ] = None,
    count: Annotated[int, Option(min=1, help="The number of states.")] = 10_000,
    folder: Annotated[
        Path | None, Option(help="A folder on the disk to measure. [default: the temporary folder]")
    ] = None,
) -> None:
    """Time a snapshot store: batched and single writes, single reads, one layer of all, and the listing."""
    from rwkv_jax.bench.store import bench_store

    _report(bench_store(config, count, folder))


@app.command()
def serve(
    config: Shape = None,
    clients: Annotated[int, Option(min=1, max=1024, help="Streams at once.")] = 64,
    tokens: Annotated[int, Option(min=1, max=32768, help="New tokens in each.")] = 128,
    rounds: Annotated[int | None, Option(min=1, help="[default: 4, or 2 on a CPU]")] = None,
    engine_only: Annotated[
        bool, Option("--engine-only", help="Leave out HTTP, so that it needs no extra.")
    ] = False,
    soak: Annotated[
        int | None,
        Option(
            min=1, help="Instead, send this many mixed requests, by default to a tiny model, and drop some."
        ),
    ] = None,
    beside: Annotated[
        bool,
        Option("--beside", help="Instead, time a short request beside heavy ones, by default on the demo."),
    ] = False,
    turn_after: Annotated[
        int | None,
        Option(min=1, help="Instead, time a turn of /v1/responses after a few tokens, and after this many."),
    ] = None,
    dtype: Dtype = None,
    mode: Mode = "auto",
) -> None:
    """Time the server on loopback beside `lm.generate`, or look for lost requests, compiling and leaks."""
    if sum(map(bool, (soak, engine_only, beside, turn_after))) > 1:
        raise typer.BadParameter("give only one of --soak, --engine-only, --beside and --turn-after")
    if not engine_only:
        require_extra()
    from rwkv_jax.bench import serve as bench
    from rwkv_jax.bench.models import random_lm
    from rwkv_jax.lm import load

    if config is None and (soak or turn_after):
        lm = bench.tiny_lm()
    elif config is None and beside:
        lm = load(dtype=dtype, mode=mode)
    else:
        lm = random_lm(config, dtype=dtype, mode=mode)
    if beside or turn_after:
        from rwkv_jax.bench.latency import bench_beside, bench_turns

        rounds = rounds or 4
        return _report(bench_turns(lm, turn_after, rounds) if turn_after else bench_beside(lm, rounds))
    if soak:
        return _report(bench.soak(lm, clients, soak))
    _report(bench.bench_serve(lm, clients, tokens, rounds or bench.usual_rounds(), engine_only))


def _language_model(
    config: Path | None, model: str | None, quantize: str | None, lora: Lora, **settings: Any
) -> Any:
    from rwkv_jax.bench.models import random_lm
    from rwkv_jax.lm import load

    if model is not None and config is not None:
        raise typer.BadParameter("give --model or --config, not both")
    if model is None and lora:
        raise typer.BadParameter("--lora goes with --model")
    if model is None:
        return random_lm(config, quantize=quantize, **settings)
    return load(model, quantize=quantize, lora=lora, **settings)


def _report(figures: dict[str, Any]) -> None:
    print(json.dumps(figures, indent=2))
