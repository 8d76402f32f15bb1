"""Parquet, a few rows at a time."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rwkv_jax.data import formats
from rwkv_jax.data.fields import Fields
from rwkv_jax.data.formats import NOT_UTF8, Records, check_row_size
from rwkv_jax.data.sources import Source, open_stored
from rwkv_jax.errors import DataError

_BATCH_BYTES = 8 << 20
# Few, because the metadata understates long values that repeat or that lie together.
_BATCH_ROWS = 64
_VALUE_BYTES, _ROWS_AT_THE_LIMIT, _MOST_EXPANSION = 8, 4, 64


def read(source: Source, fields: Fields, first: int = 0) -> Records:
    with open_stored(source) as file, ExitStack() as stack:
        if source.size is None:  # The index is at the end, so a stream must be stored first.
            stream, file = file, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, file)
        try:
            # By default each column of a row group is fetched whole.
            table = pq.ParquetFile(
                file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
            )
            yield from _records(table, source, fields, first)
        except MemoryError as error:
            raise DataError(
                f"{source.name} has a page that is too large for the free memory. Split its longest rows, "
                "or write it with `write_batch_size=1`."
            ) from error
        except (pa.ArrowInvalid, OSError) as error:
            advice = (
                "If it is compressed as a whole, decompress it." if source.compression else "Copy it again."
            )
            raise DataError(
                f"{source.name} is truncated, corrupt or not Parquet ({error}). {advice}"
            ) from error


def count(source: Source) -> int:
    with open_stored(source) as file:
        return pq.read_metadata(file).num_rows


def shared_types(sources: Sequence[Source], fields: Fields) -> list[pa.DataType | None]:
    """The type of the id and of each kept field, where all inputs are Parquet and agree on it."""
    found: list[set[pa.DataType]] = [set() for _ in range(1 + len(fields.keep))]
    for source in sources if all(source.format == "parquet" for source in sources) else ():
        with open_stored(source) as file:
            schema = pq.read_schema(file)
        _, id, _, *kept = fields.require(schema.names, source.name)
        for kinds, place in zip(found, (id, *kept), strict=True):
            if place is not None:
                # Categories are not carried over, and so neither is their order.
                kind = schema.types[place]
                kinds.add(kind.value_type if pa.types.is_dictionary(kind) else kind)
    return [kinds.pop() if len(kinds) == 1 else None for kinds in found]


def _records(table: pq.ParquetFile, source: Source, fields: Fields, first: int) -> Records:
    names = table.schema_arrow.names
    wanted = [None if place is None else names[place] for place in fields.require(names, source.name)]
    total, count, group = table.metadata.num_rows, 0, 0
    while group < table.num_row_groups and count + table.metadata.row_group(group).num_rows <= first:
        count, group = count + table.metadata.row_group(group).num_rows, group + 1
    for batch in _batches(table, list({name for name in wanted if name is not None}), source.name, group):
        passed = min(max(first - count, 0), len(batch))
        batch, count = batch.slice(passed), count + passed
        errors: list[str | None] = [None] * len(batch)
        columns = [
            [None] * len(batch) if name is None else _to_python(batch[name], errors, is_text=place in (0, 2))
            for place, name in enumerate(wanted)
        ]
        for values, error in zip(zip(*columns, strict=True), errors, strict=True):
            count += 1
            yield values, error, None, min(count / total, 1.0) if source.size else 0.0
    if count != total:
        raise DataError(
            f"{source.name} is corrupt: it declares {total} rows but holds {count}. Copy it again."
        )


def _batches(table: pq.ParquetFile, columns: list[str], file: str, first: int) -> Iterator[pa.RecordBatch]:
    paths = [table.schema.column(i).path for i in range(table.metadata.num_columns)]
    leaves = [i for i, path in enumerate(paths) if path in columns or path.split(".")[0] in columns]
    for index in range(first, table.num_row_groups):
        group = table.metadata.row_group(index)
        size = _batch_rows([group.column(i) for i in leaves], max(group.num_rows, 1), file)
        for batch in table.iter_batches(size, row_groups=[index], columns=columns, use_threads=False):
            if batch.get_total_buffer_size() > _BATCH_BYTES:
                check_row_size(max(batch.slice(i, 1).nbytes for i in range(len(batch))), file)
            yield batch


def _batch_rows(chunks: list[pq.ColumnChunkMetaData], rows: int, file: str) -> int:
    """How many of a row group's rows are safe to decode at once."""
    stored = sum(chunk.total_uncompressed_size for chunk in chunks)
    # A long run of one value in a list is stored in a few bytes.
    decoded = max(stored, _VALUE_BYTES * sum(chunk.num_values - rows for chunk in chunks))
    check_row_size(decoded // rows, file)
    room = _ROWS_AT_THE_LIMIT * formats.ROW_LIMIT
    if decoded > max(room, _MOST_EXPANSION * stored):
        raise DataError(
            f"{file} has a row group whose lists expand from {stored:,} bytes to {decoded:,}, which may all "
            "be in one row. Write it with smaller row groups."
        )
    # Any one value may be most of the group, and a dictionary may repeat it in every row.
    return max(1, min(_BATCH_BYTES // (decoded // rows + 1), room // (decoded + 1), _BATCH_ROWS))


def _to_python(column: pa.Array, errors: list[str | None], *, is_text: bool) -> list[Any]:
    """The column's values. One that Python cannot hold is None, and its row's entry in `errors` says why."""
    if is_text and (pa.types.is_binary(column.type) or pa.types.is_large_binary(column.type)):
        # Some writers do not mark their strings as such.
        column = column.view(pa.string() if pa.types.is_binary(column.type) else pa.large_string())
    try:
        return list(map(_exact, column)) if "[ns" in str(column.type) else column.to_pylist()
    except (ValueError, OverflowError):
        values = [None] * len(column)
    for index, scalar in enumerate(column):
        try:
            values[index] = _exact(scalar)
        except (ValueError, OverflowError) as error:
            errors[index] = (
                NOT_UTF8 if isinstance(error, UnicodeDecodeError) else f"unreadable value: {error}"
            )
    return values


def _exact(scalar: pa.Scalar) -> Any:
    """Like `as_py`, but nanoseconds stay Arrow scalars, since Python's times end at microseconds."""
    if not scalar.is_valid:
        return None
    if isinstance(scalar, pa.StructScalar):
        return {name: _exact(item) for name, item in scalar.items()}
    if isinstance(scalar, pa.MapScalar):
        return [(_exact(pair[0]), _exact(pair[1])) for pair in scalar.values]
    if isinstance(scalar, pa.ListScalar):
        return list(map(_exact, scalar.values))
    return scalar if getattr(scalar.type, "unit", None) == "ns" else scalar.as_py()
