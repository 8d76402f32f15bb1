"""The files in a corpus's folder that have a corpus's suffix, and are not part of it."""

import contextlib
import json
import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rwkv_jax.data.sources import Source, open_stored

# Where an output keeps its record: in Parquet's metadata, beside a text file, and in a folder of parts.
METADATA_KEY, BESIDE, MANIFEST = "rwkv_jax", ".meta.json", "_job.json"
COMPLETE = "_SUCCESS"
MARKS = MANIFEST, COMPLETE
_FETCHES_AT_ONCE = 32

_NOTES = re.compile(
    r"(licen[cs]e|copying|notice|readme|changelog|citation|authors|checksums?|(md5|sha\d*)sums?)\.txt"
    r"|dataset_(infos?|dict)\.json",
    re.IGNORECASE,
)
# The group is the folder of an unfinished output, a snapshot, a store or a training run.
_OUR_FOLDERS = re.compile(
    r"(.*\.partial)/(?:job\.json|lock)|(.*)/(?:snapshot\.json|snapshot-store\.sqlite|training/run\.json)"
)


def find_strays(sources: Sequence[Source], everything: Sequence[Source], is_glob: bool) -> dict[Source, str]:
    """Which of `sources` to leave out, each with the reason. `everything` is all that was found with them."""
    by_path = {_path(source): source for source in everything}
    ours = tuple(f"{found[1] or found[2]}/" for found in map(_OUR_FOLDERS.fullmatch, by_path) if found)
    strays: dict[Source, str] = {}
    first: dict[str, Source] = {}
    # A link comes after what it leads to.
    for source, real in sorted(
        ((s, _real(s)) for s in sources), key=lambda pair: pair[1] != pair[0].location
    ):
        folder, _, name = (path := _path(source)).rpartition("/")
        is_dataset = f"{folder}/state.json" in by_path and f"{folder}/dataset_info.json" in by_path
        if _NOTES.fullmatch(name) or (is_dataset and not name.startswith("data-")):
            strays[source] = "not data"
        elif path.startswith(ours) or (name.endswith(BESIDE) and _record_in(source)):
            strays[source] = "a job's own file"
        elif first.setdefault(real, source) is not source:
            strays[source] = f"the same file as {first[real].name}"
    rest = [source for source in sources if source not in strays]
    outputs = _outputs(rest, by_path, is_glob) if len(rest) > 1 else []
    return strays | dict.fromkeys(outputs if len(outputs) < len(rest) else (), "an earlier output")


def _outputs(sources: list[Source], by_path: dict[str, Source], is_glob: bool) -> list[Source]:
    """Scores, and rows that were chosen from these very files. Those chosen from others are a corpus."""
    present = {(PurePosixPath(_path(source)).name, source.size) for source in sources}

    def repeats(source: Source) -> bool:
        holder = source if source.format == "parquet" else by_path.get(_path(source) + BESIDE)
        if holder is None and is_glob:  # It may have matched an output, and not its record.
            holder = _beside(source)
        record = _record_in(holder) if holder and holder.size is not None else {}
        inputs = (
            (PurePosixPath(entry["name"]).name, entry.get("size")) for entry in record.get("inputs", ())
        )
        return "model" in record or not present.isdisjoint(inputs)

    with ThreadPoolExecutor(_FETCHES_AT_ONCE if sources[0].filesystem else 1) as pool:
        return [
            source for source, is_ours in zip(sources, pool.map(repeats, sources), strict=True) if is_ours
        ]


def _beside(source: Source) -> Source | None:
    location = source.location + BESIDE
    exists = source.filesystem.isfile(location) if source.filesystem else Path(location).is_file()
    return replace(source, name=source.name + BESIDE, location=location) if exists else None


def _record_in(source: Source) -> dict[str, Any]:
    """Empty if the file has no record of ours."""
    with open_stored(source) as file, contextlib.suppress(ValueError, OSError, pa.ArrowException):
        is_parquet = source.format == "parquet"
        text = (
            (pq.read_metadata(file).metadata or {}).get(METADATA_KEY.encode()) if is_parquet else file.read()
        )
        record = json.loads(text or "null")
        if isinstance(record, dict) and str(record.get("format")).startswith("rwkv-jax "):
            return record
    return {}


def _path(source: Source) -> str:
    return source.location.replace(os.sep, "/")


def _real(source: Source) -> str:
    return str(Path(source.location).resolve()) if source.filesystem is None else source.location
