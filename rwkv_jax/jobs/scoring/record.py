"""The model and the options that a job's scores depend on."""

import dataclasses

from rwkv_jax.data.rows import Fields
from rwkv_jax.engine.request import MOST_ALTERNATIVES
from rwkv_jax.errors import UsageError
from rwkv_jax.jobs.journal import Record
from rwkv_jax.model.config import special_ids
from rwkv_jax.model.patching import patched_points
from rwkv_jax.model.quantizing import quantization
from rwkv_jax.model.texts import check_count
from rwkv_jax.snapshots.factory import SnapshotFactory
from rwkv_jax.snapshots.snapshot import Snapshot


@dataclasses.dataclass(frozen=True)
class Options:
    """The options that change what is written."""

    fields: Fields
    start_token: bool = True
    token_logprobs: bool = False
    max_tokens: int | None = None
    top_logprobs: int | None = None

    def __post_init__(self) -> None:
        check_count("max_tokens", self.max_tokens)
        check_count("top_logprobs", self.top_logprobs)
        if (self.top_logprobs or 0) > MOST_ALTERNATIVES:
            raise UsageError(f"top_logprobs is {self.top_logprobs}, and the limit is {MOST_ALTERNATIVES}.")
        if not all(isinstance(name, str) for name in (self.fields.text, *self.fields.required)):
            raise UsageError(f"Field names must be strings; found {self.fields}.")

    def settings(self) -> Record:
        """Their part of a job's record."""
        fields = self.fields
        return {
            "start_token": bool(self.start_token),
            "text_field": fields.text,
            "id_field": fields.id,
            "context_field": fields.context,
            "keep_fields": list(fields.keep),
            **({"keep_all": True} if fields.keep_all else {}),
            "token_logprobs": bool(self.token_logprobs),
            "max_tokens": self.max_tokens and int(self.max_tokens),
            **({"top_logprobs": int(self.top_logprobs)} if self.top_logprobs else {}),
        }


def identity(snapshots: SnapshotFactory, after: Snapshot | None) -> Record:
    tokenizer, config = snapshots.tokenizer, snapshots.model.config
    hybrid = config.hybrid
    cache = f"{hybrid.cache_size} {hybrid.overflow}" if hybrid and hybrid.attention else None
    unusual = {
        "quantize": quantization(snapshots.model),
        "cache": cache,
        "patches": patched_points(snapshots.model),
    }
    return {
        "model": {"name": snapshots.name, "fingerprint": snapshots.fingerprint},
        "tokenizer": {key: getattr(tokenizer, key, None) for key in ("name", "fingerprint")},
        "dtype": snapshots.model.dtype.name,
        **{key: value for key, value in unusual.items() if value},
        "start_id": special_ids(config, tokenizer)[0],
        "after": after.id if after else None,
    }
