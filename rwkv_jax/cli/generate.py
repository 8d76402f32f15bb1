"""`rwkv-jax generate`."""

import sys
from typing import Annotated

from typer import Argument, Exit, Option

from rwkv_jax.cli.options import (
    CacheOverflow,
    CacheSize,
    Dtype,
    Lora,
    Mesh,
    Mode,
    ModelName,
    Quantize,
    TokenizerName,
    keep_compilations,
)
from rwkv_jax.cli.replies import show, show_stream, tolerate_any_text
from rwkv_jax.cli.sampling import (
    After,
    FrequencyPenalty,
    MaxTokens,
    PenaltyDecay,
    PresencePenalty,
    Seed,
    Temperature,
    TopK,
    TopP,
)


def generate(
    prompt: Annotated[str, Argument(help="The text to continue, or - for standard input.")] = "",
    model: ModelName = "demo",
    tokenizer: TokenizerName = None,
    dtype: Dtype = None,
    quantize: Quantize = None,
    lora: Lora = None,
    mode: Mode = "auto",
    mesh: Mesh = None,
    cache_size: CacheSize = None,
    cache_overflow: CacheOverflow = None,
    after: After = None,
    save: Annotated[
        str | None, Option(metavar="SNAPSHOT", help="Save the state at the end, to go on from with --after.")
    ] = None,
    max_tokens: MaxTokens = 128,
    temperature: Temperature = 1.0,
    top_p: TopP = 1.0,
    top_k: TopK = 0,
    presence_penalty: PresencePenalty = 0.0,
    frequency_penalty: FrequencyPenalty = 0.0,
    penalty_decay: PenaltyDecay = 1.0,
    stop: Annotated[list[str] | None, Option(help="Text to stop at. May be repeated.")] = None,
    seed: Seed = None,
    start_token: Annotated[bool, Option(help="Read the start token first.")] = True,
) -> None:
    """Continue a prompt, and print the new text as it comes."""
    from rwkv_jax.archiving.document import only_document
    from rwkv_jax.generation.settings import check_numbers
    from rwkv_jax.lm import load
    from rwkv_jax.snapshots.folder import check_target

    sampling = {
        "max_tokens": max_tokens,
        "temperature": temperature,
        "top_p": top_p,
        "top_k": top_k,
        "presence_penalty": presence_penalty,
        "frequency_penalty": frequency_penalty,
        "penalty_decay": penalty_decay,
    }
    check_numbers(sampling)
    if save is not None:
        check_target(save)
    if prompt == "-":
        _, prompt = only_document(["-"], "text", "txt", lines=False)
    keep_compilations()
    stream = load(
        model,
        tokenizer=tokenizer,
        quantize=quantize,
        lora=lora,
        cache_size=cache_size,
        cache_overflow=cache_overflow,
        mode=mode,
        mesh=mesh,
        dtype=dtype,
    ).stream(
        prompt,
        after=after,
        stop=stop,
        seed=seed,
        start_token=start_token,
        keep_state=save is not None,
        **sampling,
    )
    tolerate_any_text()
    result, interrupted = show_stream(stream)
    # Only for a terminal, so that the outputs of a generation and of its continuation join exactly.
    if sys.stdout.isatty():
        show("\n")
    if save is not None and result.snapshot is not None:
        result.snapshot.save(save)
    if interrupted:
        raise Exit(130)
