"""`rwkv-jax score`."""

import gc
import sys
from typing import Annotated

from typer import Exit, Option

from rwkv_jax.cli.corpora import Follows, Format, IdField, Inputs, KeepField, Lines, Overwrite, Ray, TextField
from rwkv_jax.cli.groups import Loading
from rwkv_jax.cli.hosts import Coordinator, NumProcesses, ProcessId
from rwkv_jax.cli.options import BatchSize, StepTokens
from rwkv_jax.errors import UsageError


def score(
    inputs: Inputs,
    out: Annotated[
        str | None,
        Option(
            "-o",
            "--out",
            help="A .parquet, .jsonl[.gz|.zst] or .csv file, or a folder or its URL. [default: print them]",
        ),
    ] = None,
    loading: Loading = Loading(),
    text_field: TextField = "text",
    id_field: IdField = None,
    context_field: Annotated[str | None, Option(help="A field that is read first, and not scored.")] = None,
    keep_field: KeepField = None,
    keep_all: Annotated[bool, Option("--keep-all", help="Copy every field to the output.")] = False,
    after: Follows = None,
    token_logprobs: Annotated[bool, Option("--token-logprobs", help="Write each token's score too.")] = False,
    top_logprobs: Annotated[
        int | None, Option(metavar="K", min=1, help="Write each position's K likeliest tokens too.")
    ] = None,
    max_tokens: Annotated[int | None, Option(min=1, help="Score only this many tokens of each text.")] = None,
    start_token: Annotated[
        bool, Option(help="Read the start token first, so that every token is scored.")
    ] = True,
    format: Format = None,
    lines: Lines = False,
    overwrite: Overwrite = False,
    batch_size: BatchSize = None,
    step_tokens: StepTokens = None,
    shard: Annotated[
        str | None, Option(metavar="I/N", help="Score only share I of N, from 0, with no coordinator.")
    ] = None,
    coordinator: Coordinator = None,
    num_processes: NumProcesses = None,
    process_id: ProcessId = None,
    ray: Ray = None,
) -> None:
    """Score each document of a corpus. Run the same command again to resume."""
    # Imports, tracing and short rows make many objects and few cycles. Looking for those is costly.
    gc.set_threshold(max(gc.get_threshold()[0], 50_000))
    from rwkv_jax import hosts
    from rwkv_jax.data.rows import Fields
    from rwkv_jax.jobs.scoring.corpus import Scorer
    from rwkv_jax.jobs.scoring.job import Job, can_be_shared
    from rwkv_jax.jobs.scoring.record import Options
    from rwkv_jax.jobs.shards import HOSTS

    fields = Fields(text_field, id_field, context_field, tuple(keep_field or ()), keep_all)
    options = Options(fields, start_token, token_logprobs, max_tokens, top_logprobs)
    out, flags = None if out == "-" else out, (coordinator, num_processes, process_id)
    is_told = flags != (None, None, None)
    if shard is not None and is_told:
        raise UsageError("--shard is for jobs with no coordinator. Give it or the coordinator's flags.")
    if ray is not None and (is_told or shard is not None or out is None):
        raise UsageError(
            "--ray needs an output, given with -o, and does not go with --shard or a coordinator."
        )
    if (
        (shard, ray) == (None, None)
        and (is_told or can_be_shared(out))
        and hosts.join(*flags, output=out or "")
    ):
        shard = HOSTS
    job = Job(inputs, out, options, format=format, lines=lines, overwrite=overwrite, shard=shard)
    # The default dtype depends on the device, and a job may move to another.
    dtype = loading.dtype or job.earlier_dtype()

    def scorer() -> Scorer:
        return Scorer(loading.load(dtype=dtype)._reader, options, after, batch_size, step_tokens)

    summary = job.run(scorer()) if ray is None else job.run_on_ray(ray, scorer)
    print(summary, file=sys.stderr)
    if summary.failed:
        raise Exit(3)
