"""Options and set-up that commands share."""

from typing import Annotated

import platformdirs
from typer import Option

ModelName = Annotated[
    str,
    Option(
        "-m", "--model", "-w", "--weights", help="A file, a folder, a hub repo[:file][@revision] or an alias."
    ),
]
TokenizerName = Annotated[
    str | None, Option("--tokenizer", help="world, bytes, a file or a hub repo. [default: the model's own]")
]
Dtype = Annotated[
    str | None, Option("--dtype", help="float32 or bfloat16. [default: float32 on a CPU, else bfloat16]")
]
Lora = Annotated[str | None, Option("--lora", metavar="ADAPTER", help="An adapter to apply to the model.")]
Mode = Annotated[str, Option("--mode", help="auto, rnn, parallel or pallas.")]
BatchSize = Annotated[int | None, Option("--batch-size", min=1, help="Lanes in a step. [default: by device]")]
StepTokens = Annotated[
    int | None, Option("--step-tokens", min=1, help="Tokens in each lane of a step. [default: by device]")
]


def keep_compilations() -> None:
    """Turn on JAX's compilation cache, unless the user has set it up."""
    import jax

    if jax.config.jax_compilation_cache_dir is None:
        jax.config.update("jax_compilation_cache_dir", str(platformdirs.user_cache_path("rwkv-jax") / "jax"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
