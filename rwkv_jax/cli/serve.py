"""`rwkv-jax serve`."""

import importlib.util
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rwkv_jax.cli.options import (
    CacheOverflow,
    CacheSize,
    Dtype,
    Lora,
    ModelOrDemo,
    Quantize,
    TokenizerName,
)
from rwkv_jax.errors import UsageError, how_to_install

_EXTRA = ("fastapi", "prometheus_client", "uvicorn", "websockets")


def serve(
    config: Annotated[
        Path | None, Argument(help="Settings, as in configs/serve.toml. web-rwkv-axum's config.toml works.")
    ] = None,
    host: Annotated[str | None, Option(help="The address to listen on. [default: 127.0.0.1]")] = None,
    port: Annotated[int | None, Option(help="0 takes any free one. [default: 5678]")] = None,
    api_key: Annotated[
        str | None, Option(envvar="RWKV_JAX_API_KEY", help="A key that every client must send.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, Option(help="Another site whose pages may use the server. May be repeated.")
    ] = None,
    states: Annotated[
        str | None, Option(metavar="FOLDER", help="Where states, responses and dumps go. [default: states]")
    ] = None,
    model: ModelOrDemo = None,
    tokenizer: TokenizerName = None,
    dtype: Dtype = None,
    quantize: Quantize = None,
    lora: Lora = None,
    mode: Annotated[str | None, Option(help="auto, rnn, parallel or pallas. [default: auto]")] = None,
    mesh: Annotated[
        str | None, Option(metavar="data=N,model=M", help="The devices to split it over. [default: one]")
    ] = None,
    cache_size: CacheSize = None,
    cache_overflow: CacheOverflow = None,
) -> None:
    """Serve a web page, an OpenAI-style API and web-rwkv-axum's protocol. Options override the config."""
    require_extra()
    from rwkv_jax.serving.config import read_config

    settings = read_config(
        config,
        axum={"state_dump": states},
        server={"host": host, "port": port, "api_key": api_key, "allowed_origins": allow_origin or None},
        model={
            "path": model,
            "dtype": dtype,
            "mode": mode,
            "mesh": mesh,
            "cache_size": cache_size,
            "cache_overflow": cache_overflow,
            "quantization": quantize,
            "lora_config": [dict(one) for one in lora] if lora else None,
        },
        tokenizer={"path": tokenizer},
    )
    from rwkv_jax.model.quantizing import check_spelling
    from rwkv_jax.serving import server

    check_spelling(quantize or "")  # The config's key follows axum, where "fp16" would mean "0010".
    server.serve(settings)


def require_extra() -> None:
    if missing := [name for name in _EXTRA if importlib.util.find_spec(name) is None]:
        raise UsageError(f"The server needs {missing[0]}, of {how_to_install('serve')}")
