"""What a job's result depends on. It is kept with the result, and a job resumes only if it is unchanged."""

import dataclasses
import json
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath

import xxhash

from rwkv_jax.data.fields import matches
from rwkv_jax.data.sources import Source, partitions_of
from rwkv_jax.data.urls import without_secrets
from rwkv_jax.errors import JobError
from rwkv_jax.jobs.journal import START_AGAIN, Record

# A corpus may have millions of files. A Parquet file lists this many; a digest covers them all.
LISTED_INPUTS = 1000
_NOUNS = {"model": "the model's weights", "tokenizer": "the tokenizer"}
# The parts of a record that say where and how a job ran, or what came of it.
_NOTES = {
    *("format", "version", "inputs", "inputs_digest", "found_by", "start_id", "mode", "totals", "columns"),
    *("size", "digest", "replaces", "ranges", "range", "plan"),
}


def describe(sources: Sequence[Source], digests: Iterable[str] | None = None) -> Record:
    """The inputs' part of a record. A job that is shared out begins with their sizes alone."""
    inputs: list[Record] = [{"name": s.name, "format": s.format, "size": s.size} for s in sources]
    if digests is None:
        return {"inputs": inputs}
    inputs = [entry | {"digest": digest} for entry, digest in zip(inputs, digests, strict=True)]
    return {"inputs": inputs, "inputs_digest": inputs_digest(inputs)}


def inputs_digest(inputs: list[Record]) -> str:
    essence = [[_last_part(entry), entry["format"], entry["digest"]] for entry in inputs]
    return xxhash.xxh3_128_hexdigest(json.dumps(essence).encode())


def identity_of(record: Record) -> str:
    """A digest of all that `unchanged` compares before the inputs are read."""
    settings = {key: _decisive(key, record) for key in sorted(record.keys() - _NOTES)}
    inputs = [[_last_part(entry), entry["format"], entry["size"]] for entry in record["inputs"]]
    return xxhash.xxh3_64_hexdigest(json.dumps([settings, inputs]).encode())


def unchanged(old: Record, new: Record, place: object) -> Record:
    """`old`, if `new` is the same job."""
    found = [
        _change(key, old, new)
        for key in dict.fromkeys([*new, *old])
        if key not in _NOTES and _decisive(key, old) != _decisive(key, new)
    ]
    if found := found + list(filter(None, [input_change(old, new) or _partition_change(old, new)])):
        raise refusal(place, "; ".join(found))
    return old


def refusal(place: object, changed: str) -> JobError:
    return JobError(f"{place} belongs to another job. Changed: {changed}. {START_AGAIN}")


def named_as(sources: Sequence[Source], record: Record) -> list[Source]:
    """The inputs under the names that they had at first, so that a file has one spelling in the results."""
    names = [without_secrets(entry["name"]) for entry in record["inputs"]]
    renamed = [dataclasses.replace(source, name=name) for source, name in zip(sources, names, strict=False)]
    return renamed + list(sources[len(names) :])


def is_listed_whole(record: Record) -> bool:
    inputs = record["inputs"]
    is_cut = len(inputs) == LISTED_INPUTS and "digest" in inputs[0]
    return not is_cut or record["inputs_digest"] == inputs_digest(inputs)


def input_change(old: Record, new: Record) -> str | None:
    """The first difference in what both records know of their inputs."""
    before, after = old["inputs"], new["inputs"]
    for was, now in zip(before, after, strict=False):
        if _last_part(was) != _last_part(now):
            return f"the input files ({now['name']} stands where {without_secrets(was['name'])} did)"
        if was["format"] != now["format"]:
            return f"the format of the input {now['name']} (was {was['format']}, now {now['format']})"
        if any(was[key] != now[key] for key in ("size", "digest") if key in was and key in now):
            return f"the content of the input {now['name']}"
    if not (is_listed_whole(old) and is_listed_whole(new)):
        differs = new.get("inputs_digest") not in (None, old["inputs_digest"])
        return f"the input files or their content, after the first {LISTED_INPUTS}" if differs else None
    if len(before) > len(after):
        return f"the input files ({without_secrets(before[len(after)]['name'])} is gone)"
    return f"the input files ({after[len(before)]['name']} is new)" if len(before) < len(after) else None


def _partition_change(old: Record, new: Record) -> str | None:
    """A corpus may move, but not so that a value which its folders give to the rows changes."""
    used = [new.get("id_field") or "id", *new.get("keep_fields", ())]
    for was, now in zip(old["inputs"], new["inputs"], strict=False):
        before, after = (partitions_of(without_secrets(entry["name"])) for entry in (was, now))
        for key in before.keys() & after.keys():
            if before[key] != after[key] and (new.get("keep_all") or matches(key, used)):
                return f"the partition {key} of the input {now['name']} (was {before[key]})"
    return None


def _decisive(key: str, record: Record) -> object:
    """A model may be renamed. An option that is absent was added later, or does not apply."""
    return record[key]["fingerprint"] if key in _NOUNS and key in record else record.get(key)


def _change(key: str, old: Record, new: Record) -> str:
    def shown(record: Record) -> object:
        value = record.get(key)
        if key in _NOUNS and value:
            return " ".join(filter(None, (value["name"], (value["fingerprint"] or "")[:8]))) or "none"
        return (value or "none")[:8] if key == "after" else record.get(key, "none")

    noun = "the snapshot that the texts follow" if key == "after" else _NOUNS.get(key, key.replace("_", "-"))
    return f"{noun} (was {shown(old)}, now {shown(new)})"


def _last_part(entry: Record) -> str:
    # So that the corpus may be moved, or reached by another path.
    return PurePosixPath(without_secrets(entry["name"])).name
