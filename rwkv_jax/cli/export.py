"""`rwkv-jax export`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rwkv_jax.cli.options import Lora, ModelName, Quantize
from rwkv_jax.errors import UsageError


def export(
    out: Annotated[Path, Argument(help="A .onnx or .stablehlo file.")],
    model: ModelName = "demo",
    dtype: Annotated[str, Option(help="float32, or for StableHLO also bfloat16.")] = "float32",
    quantize: Quantize = None,
    lora: Lora = None,
    mode: Annotated[str, Option(help="auto or rnn, which is the one that takes any length.")] = "auto",
    step: Annotated[bool, Option("--step", help="Take one token a row, with no loop in the graph.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a file that is there.")] = False,
) -> None:
    """Write the model as a graph for other runtimes: tokens and state in, logits and state out."""
    from rwkv_jax.checkpoints.convert import keep_existing
    from rwkv_jax.checkpoints.files import open_checkpoint, read_model
    from rwkv_jax.checkpoints.official import read_config
    from rwkv_jax.integrations.export import export_model, is_onnx, writer_for
    from rwkv_jax.integrations.export.function import check_exportable
    from rwkv_jax.model.dtypes import resolve_dtypes

    # What can be refused is refused before the weights are read.
    if mode not in ("auto", "rnn"):
        raise UsageError(f"Cannot export mode {mode!r}: only rnn takes any length. Leave out --mode.")
    dtypes = resolve_dtypes(dtype, None)
    if is_onnx(out) and dtypes[0] != "float32":
        raise UsageError("An ONNX graph is float32. Leave out --dtype, or name a .stablehlo file.")
    writer_for(out.expanduser())
    if not overwrite:
        keep_existing(out.expanduser())
    container = open_checkpoint(model)
    check_exportable(read_config(container))
    loaded = read_model(container, *dtypes, lora, quantize)
    for path in export_model(loaded, out, step=step):
        print(f"Wrote {path}", file=sys.stderr)
