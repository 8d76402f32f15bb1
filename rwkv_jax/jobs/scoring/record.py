"""What a job's scores depend on. It is kept with them, and a job resumes only if it is unchanged."""

import dataclasses
import json
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import Any

import xxhash

from rwkv_jax.data.rows import Fields
from rwkv_jax.data.sources import Source, digest
from rwkv_jax.errors import JobError, UsageError
from rwkv_jax.model.config import special_ids
from rwkv_jax.model.patching import patched_points
from rwkv_jax.model.quantizing import quantization
from rwkv_jax.model.texts import check_count
from rwkv_jax.snapshots.factory import SnapshotFactory
from rwkv_jax.snapshots.snapshot import Snapshot

FORMAT, VERSION = "rwkv-jax scores", 1
# A corpus may have millions of files. A finished output lists this many; a digest covers them all.
_LISTED_INPUTS = 1000
_UNUSUAL = "quantize", "cache", "patches", "shard"  # In a record only where they apply.
START_AGAIN = "Pass --overwrite (overwrite=True) to start again, or name another output."

Record = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Options:
    """The options that change what is written."""

    fields: Fields
    start_token: bool = True
    token_logprobs: bool = False
    max_tokens: int | None = None

    def __post_init__(self) -> None:
        check_count("max_tokens", self.max_tokens)
        if not all(isinstance(name, str) for name in (self.fields.text, *self.fields.required)):
            raise UsageError(f"Field names must be strings; found {self.fields}.")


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


def make_record(
    identity: Record, options: Options, sources: list[Source], describe: Callable[[Source], str] = digest
) -> Record:
    inputs = [
        {"name": source.name, "format": source.format, "digest": describe(source)} for source in sources
    ]
    return {
        "format": FORMAT,
        "version": VERSION,
        **identity,
        "start_token": bool(options.start_token),
        "text_field": options.fields.text,
        "id_field": options.fields.id,
        "context_field": options.fields.context,
        "keep_fields": list(options.fields.keep),
        "token_logprobs": bool(options.token_logprobs),
        "max_tokens": options.max_tokens and int(options.max_tokens),
        "inputs": inputs,
        "inputs_digest": xxhash.xxh3_128_hexdigest(
            json.dumps([_essence(entry) for entry in inputs]).encode()
        ),
    }


def finished_record(record: Record, totals: Record, mode: str) -> Record:
    return record | {"inputs": record["inputs"][:_LISTED_INPUTS], "mode": mode, "totals": totals}


def parse_record(
    text: str | bytes, place: object, format: str = FORMAT, version: int = VERSION
) -> Record | None:
    """The record, or None if `text` is not one."""
    try:
        record = json.loads(text)
    except ValueError:
        return None
    if not isinstance(record, dict) or record.get("format") != format:
        return None
    if record.get("version") != version:
        raise JobError(
            f"{place} has format version {record.get('version')}, and this release reads {version}. "
            "Upgrade rwkv-jax."
        )
    return record


def unchanged(old: Record, new: Record, place: object, more_options: str = "") -> Record:
    """`old`, if `new` is the same job."""
    if changed := _changes(old, new, more_options):
        raise JobError(f"{place} belongs to another job. Changed: {'; '.join(changed)}. {START_AGAIN}")
    return old


def named_as(sources: list[Source], record: Record) -> list[Source]:
    """The inputs under the names that they had at first, so that a file has one spelling in the results."""
    return [
        dataclasses.replace(s, name=entry["name"]) for s, entry in zip(sources, record["inputs"], strict=True)
    ]


def _changes(old: Record, new: Record, more_options: str) -> list[str]:
    found = []
    for key, noun in (("model", "the model's weights"), ("tokenizer", "the tokenizer")):
        if old[key]["fingerprint"] != new[key]["fingerprint"]:
            found.append(f"{noun} (was {_named(old[key])}, now {_named(new[key])})")
    if old.get("after") != new.get("after"):
        was, now = ((record.get("after") or "none")[:8] for record in (old, new))
        found.append(f"the snapshot that the texts follow (was {was}, now {now})")
    found += [
        f"{key} (was {old.get(key, 'none')}, now {new.get(key, 'none')})"
        for key in _UNUSUAL
        if old.get(key) != new.get(key)
    ]
    options = "dtype start_token text_field id_field context_field keep_fields token_logprobs max_tokens"
    found += [
        f"{key.replace('_', '-')} (was {old[key]}, now {new[key]})"
        for key in f"{options} {more_options}".split()
        if old[key] != new[key]
    ]
    if old["inputs_digest"] != new["inputs_digest"]:
        found.append(_input_change(old["inputs"], new["inputs"]))
    return found


def _named(part: Record) -> str:
    return " ".join(filter(None, (part["name"], (part["fingerprint"] or "")[:8]))) or "none"


def _essence(entry: Record) -> list[str]:
    # Only the last part of the name, so that the corpus may be moved or reached by another path.
    return [PurePosixPath(entry["name"]).name, entry["format"], entry["digest"]]


def _input_change(old: list[Record], new: list[Record]) -> str:
    for was, now in zip(old, new, strict=False):
        if _essence(was)[0] != _essence(now)[0]:
            return f"the input files ({now['name']} stands where {was['name']} did)"
        if was["format"] != now["format"]:
            return f"the format of the input {now['name']} (was {was['format']}, now {now['format']})"
        if was["digest"] != now["digest"]:
            return f"the content of the input {now['name']}"
    if len(old) > len(new):
        return f"the input files ({old[len(new)]['name']} is gone)"
    if len(old) < _LISTED_INPUTS:
        return f"the input files ({new[len(old)]['name']} is new)"
    return f"the input files or their content, after the first {len(old)}"
