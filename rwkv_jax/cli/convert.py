"""`rwkv-jax convert`."""

import sys
from typing import Annotated

from typer import Argument, Option

from rwkv_jax.cli.options import TokenizerName


def convert(
    source: Annotated[str, Argument(help="A file, a folder, a hub repo[:file][@revision] or an alias.")],
    out: Annotated[str, Argument(help="A .safetensors file, or a folder to hold one.")],
    dtype: Annotated[str | None, Option(help="Store float32 or bfloat16. [default: as it is]")] = None,
    tokenizer: TokenizerName = None,
) -> None:
    """Check a checkpoint and write it as safetensors, with its tokenizer if one is named."""
    from rwkv_jax.checkpoints import files

    print(f"Wrote {files.convert(source, out, dtype=dtype, tokenizer=tokenizer)}", file=sys.stderr)
