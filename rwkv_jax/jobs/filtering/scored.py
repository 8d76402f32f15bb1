"""A finished scoring job, read back: its columns, and the inputs that it was made from."""

import contextlib
import itertools
import json
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import pyarrow as pa
from jaxtyping import Float

from rwkv_jax.data.fields import Fields, pick
from rwkv_jax.data.finding import find_sources
from rwkv_jax.data.formats import columnar
from rwkv_jax.data.rows import read_records
from rwkv_jax.data.sources import Source
from rwkv_jax.data.tables import as_table
from rwkv_jax.errors import DataError, UsageError
from rwkv_jax.jobs.inputs import Inputs, path_list
from rwkv_jax.jobs.outputs import choose_output
from rwkv_jax.jobs.ranges_v1 import finished_scores
from rwkv_jax.jobs.record import describe, input_change, is_listed_whole, named_as

_BATCH_ROWS = 2**14
_NAME_THEM = "If they are elsewhere now, or need a password, name them with --inputs (inputs=)."


class Scored:
    def __init__(self, scores: Any) -> None:
        self.output = output = choose_output(scores)
        if not (record := finished_scores(output)):
            is_begun = output.root.exists(output.home)
            raise DataError(
                f"{output} is not finished. Run its `score` command again."
                if is_begun
                else f"{output} is not the whole, unaltered output of `score`. Check the path."
            )
        self.record, self.fields = record, Fields(record["text_field"], record["id_field"])
        root = output.root.local or os.fspath(scores).rstrip("/")
        self._files = find_sources([f"{root}/{name}" for name in output.data_files()])

    def __str__(self) -> str:
        return str(self.output)

    def tables(self, *names: str) -> Iterator[pa.Table]:
        """These columns, a batch of rows at a time. A dotted name may lead into a kept field."""
        unseen = {name for name in names if "." in name and self.record["totals"]["rows"]}
        for table in self._tables(tuple(dict.fromkeys(names))):
            unseen = {name for name in unseen if table[name].null_count == len(table)}
            yield table
        if unseen:
            raise DataError(f"No row of {self} has a value for {min(unseen)!r}. Check that name.")

    def _tables(self, names: tuple[str, ...]) -> Iterator[pa.Table]:
        for file in self._files:
            fields = Fields("file", "row", keep=tuple(_stored_in(file, name) for name in names))
            if file.format == "parquet":
                for batch, _ in columnar.read_batches(file, fields):
                    is_plain = set(names) <= set(batch.schema.names)
                    yield pa.table(batch) if is_plain else _picked(batch.to_pylist(), names)
                continue
            with closing(read_records(file, fields)) as records:
                while rows := [record[0] or {} for record in itertools.islice(records, _BATCH_ROWS)]:
                    if file.format == "csv":
                        rows = [{name: cell or None for name, cell in row.items()} for row in rows]
                    yield _picked(rows, names)

    def numbers(self, table: pa.Table, name: str) -> Float[np.ndarray, " N"]:
        """A column of a table that also has `error`. NaN stands for a row that failed, or has no value."""
        try:
            values = table[name].cast(pa.float64(), safe=False).to_numpy()
        except pa.ArrowException as error:
            raise UsageError(f"The column {name!r} of {self} does not hold numbers: {error}") from None
        return np.where(table["error"].is_null().to_numpy(), values, np.nan)

    def inputs(self, given: Any = None) -> Inputs:
        """The files that were scored, or the `given` ones in their place. `check` compares their content."""
        record, how = self.record, self.record.get("found_by", {})
        try:
            if given is None and is_listed_whole(record):
                found = [self._find([entry["name"]], entry["format"])[0] for entry in record["inputs"]]
            else:
                formats = {entry["format"] for entry in record["inputs"]}
                format = how.get("format") or (formats.pop() if len(formats) == 1 else None)
                if given is not None:
                    found = find_sources(path_list(given), format=format, lines="lines" in formats)
                else:
                    found = self._find(how.get("arguments", [""]), format, how.get("lines", False))
        except DataError as error:
            raise DataError(f"Cannot find the inputs of {self}. {error} {_NAME_THEM}") from None
        if streams := [source.name for source in found if source.size is None]:
            raise DataError(
                f"The input {streams[0]} of {self} is a stream. Save it, and name it with --inputs."
            )
        inputs = Inputs(named_as(found, record))
        now = describe(inputs.sources, None if is_listed_whole(record) else inputs.digests())
        if changed := input_change(record, now):
            raise self._changed(changed)
        return inputs

    def check(self, inputs: Inputs, file: int) -> None:
        listed = self.record["inputs"]
        if file < len(listed) and inputs.version(file)[0] != listed[file]["digest"]:
            raise self._changed(f"the content of the input {inputs.sources[file].name}")

    def _find(self, names: Sequence[str], format: str | None, lines: bool = False) -> list[Source]:
        """Relative names are tried from the folder that the job ran in, and then from the working one."""
        folder, root = self.record.get("found_by", {}).get("from"), self.output.root.local
        with warnings.catch_warnings(action="ignore"):  # What it skipped was said then.
            if folder and root and "-" not in names:
                moved = [name if "://" in name else os.path.join(root, folder, name) for name in names]  # noqa: PTH118
                with contextlib.suppress(DataError):
                    return find_sources(moved, format=format, lines=lines)
            return find_sources(names, format=format, lines=lines)

    def _changed(self, what: str) -> DataError:
        return DataError(
            f"{self} was made from other inputs. Changed: {what}. Score them again. {_NAME_THEM}"
        )


def _stored_in(file: Source, name: str) -> str:
    """The column of JSON text that a dotted name leads into, or else the name.

    An object is kept as such text in CSV, and in Parquet if its keys differ from row to row.
    """
    if "." not in name or file.format not in ("csv", "parquet"):
        return name
    if file.format == "parquet":
        is_text = {field.name: field.type == pa.string() for field in columnar.read_schema(file)}
    else:
        with closing(read_records(file, Fields("file", "row"))) as records:
            is_text = dict.fromkeys(next(records, [None])[0] or (), True)
    return next(filter(is_text.get, Fields(name, name).columns(list(is_text))), name)


def _picked(rows: list[dict[str, Any]], names: Sequence[str]) -> pa.Table:
    return as_table([{name: _value(row, name) for name in names} for row in rows], dict.fromkeys(names))


def _value(row: dict[str, Any], name: str) -> Any:
    if (value := pick(row, name)) is None and "." in name:
        for column in Fields(name, name).columns(list(row)):
            with contextlib.suppress(TypeError, ValueError, RecursionError):
                return pick({column: json.loads(row[column])}, name)
    return value
