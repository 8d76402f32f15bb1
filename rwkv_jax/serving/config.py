"""The server's settings: web-rwkv-axum's config.toml, and a `[server]` table of our own."""

import os
import re
import warnings
from collections.abc import Iterator
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError, field_validator

from rwkv_jax.data.toml_file import read_toml
from rwkv_jax.errors import UsageError
from rwkv_jax.serving.refusals import explain

MB = 2**20
_API_KEY = re.compile(r"api[-_ ]?key", re.IGNORECASE)
Count = Annotated[int, Field(ge=1)]
Size = Annotated[float, Field(ge=0)]


class Table(BaseModel):
    # Unknown keys are named and not refused, since axum ignores them.
    model_config = ConfigDict(extra="allow", strict=True, allow_inf_nan=False, validate_assignment=True)


class Blend(Table):
    pattern: str
    alpha: float


class Lora(Table):
    path: str
    blends: list[Blend] | None = None
    alpha: float | None = None
    merge: bool | None = None
    pissa: str | None = None


class AxumTable(Table):
    state_dump: str = "states"


class ModelTable(Table):
    path: str = "demo"
    max_batch_count: Count | None = None
    max_concurrency: Count | None = None
    max_chunk_count: Count | None = None
    max_state_size: int | None = None
    max_infer_tokens: Count = 256
    preference: Literal["HighPerformance", "LowPower"] | None = None
    adapter: Annotated[int, Field(ge=0)] | None = None
    quantization: str | None = None
    lora_config: list[Lora] = Field(default=[], validation_alias=AliasChoices("lora_config", "lora_configs"))
    dtype: str | None = None
    mode: str = "auto"
    mesh: str | None = None
    cache_size: Count | None = None
    cache_overflow: str | None = None
    template: str | None = None


class TokenizerTable(Table):
    path: str | None = None


class ServerTable(Table):
    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = 5678
    api_key: Annotated[str, Field(min_length=1)] | None = None
    allowed_origins: list[str] = []
    max_body_mb: Annotated[float, Field(gt=0)] = 16
    max_prompt_tokens: Count = 2**20
    max_completion_tokens: Count = 2**15
    max_logprobs: Count = 2**22
    max_queue: Count = 1024
    max_states: Count = 10_000
    max_pipelines: Count = 10_000
    max_dumps: Count = 10_000
    host_states_mb: Size = 8192
    responses_mb: Size = 2048
    keep_states: bool = True
    prefix_cache_mb: Size = 512

    @field_validator("allowed_origins")
    @classmethod
    def _as_browsers_send_them(cls, origins: list[str]) -> list[str]:
        origins = [origin.rstrip("/").lower() for origin in origins]
        for origin in origins:
            if origin != "*" and (not (parts := urlsplit(origin)).netloc or parts.path):
                raise ValueError(f"{origin!r} is not an origin, such as https://example.org:8080, or *")
        return origins


class ServeConfig(Table):
    axum: AxumTable = Field(default_factory=AxumTable)
    model: ModelTable = Field(default_factory=ModelTable)
    tokenizer: TokenizerTable = Field(default_factory=TokenizerTable)
    server: ServerTable = Field(default_factory=ServerTable)


def read_config(path: str | os.PathLike[str] | None, **overrides: dict[str, Any]) -> ServeConfig:
    """`overrides` holds, for a table, the values that replace the file's unless they are None."""
    tables = {} if path is None else read_toml(path)
    if isinstance(model := tables.get("model"), dict) and {"lora_config", "lora_configs"} <= model.keys():
        raise UsageError(f"{path} has both `lora_config` and `lora_configs`. They are one key; keep one.")
    for name, values in overrides.items():
        if isinstance(table := tables.setdefault(name, {}), dict):
            given = {key: value for key, value in values.items() if value is not None}
            if "lora_config" in given:
                table.pop("lora_configs", None)
            table.update(given)
    try:
        config = ServeConfig.model_validate(tables)
    except ValidationError as error:
        raise UsageError(f"{path or 'The options'}: {explain(error.errors())}") from None
    unknown = list(_unknown_keys(config, ""))
    # Ignoring a misspelt or misplaced key could leave the server open.
    if strays := [key for key in unknown if key.startswith("server.") or _API_KEY.search(key)]:
        keys = ", ".join(ServerTable.model_fields)
        raise UsageError(f"{path} has the unknown key {strays[0]}. The keys of [server] are {keys}.")
    if unknown:
        warnings.warn(f"These keys are unknown, and are ignored: {', '.join(unknown)}.", stacklevel=2)
    return config


def _unknown_keys(value: Any, prefix: str) -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            yield from _unknown_keys(item, prefix)
    elif isinstance(value, Table):
        for key, extra in (value.model_extra or {}).items():
            inner = list(filter(_API_KEY.search, extra)) if isinstance(extra, dict) else []
            yield ".".join([prefix + key, *inner[:1]])
        for name in type(value).model_fields:
            yield from _unknown_keys(getattr(value, name), f"{prefix}{name}.")
