"""`rwkv-jax convert`."""

import sys
from typing import Annotated

from typer import Argument, Option

from rwkv_jax.cli.options import SOURCES, Lora, Quantize, TokenizerName


def convert(
    source: Annotated[str, Argument(help=SOURCES)],
    out: Annotated[str, Argument(help="A .safetensors, .pth or .st file, or a folder.")],
    layout: Annotated[
        str | None, Option(help="official, fla or st. [default: st for a .st file, else official]")
    ] = None,
    dtype: Annotated[str | None, Option(help="Store float32 or bfloat16. [default: as it is]")] = None,
    tokenizer: TokenizerName = None,
    quantize: Quantize = None,
    lora: Lora = None,
    after: Annotated[str | None, Option(metavar="STATE", help="A tuned state to merge in.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a file that is there.")] = False,
) -> None:
    """Check a checkpoint and write it in the official, fla or .st layout, merging any adapter or state."""
    from rwkv_jax.checkpoints import convert

    written = convert.convert(
        source,
        out,
        layout=layout,
        dtype=dtype,
        tokenizer=tokenizer,
        quantize=quantize,
        lora=lora,
        after=after,
        overwrite=overwrite,
    )
    print(f"Wrote {written}", file=sys.stderr)
