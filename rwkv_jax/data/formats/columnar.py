"""Parquet and Arrow files, a few rows at a time."""

import shutil
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from rwkv_jax.data import formats
from rwkv_jax.data.fields import TOOLS, Fields, matches
from rwkv_jax.data.formats import NOT_UTF8, Records, too_large
from rwkv_jax.data.sources import Source, open_stored
from rwkv_jax.data.urls import explained
from rwkv_jax.errors import DataError

FORMATS = "parquet", "arrow"
_TEXT_TYPES = pa.string(), pa.large_string(), pa.binary(), pa.large_binary()
_BATCH_BYTES = 8 << 20
# Few, because the metadata understates long values that repeat or that lie together.
_BATCH_ROWS = 64
_VALUE_BYTES, _ROWS_AT_THE_LIMIT, _MOST_EXPANSION = 8, 4, 64

# Rows, and the share of the source that is read after them.
Batches = Generator[tuple[pa.RecordBatch, float], None, None]


def read(source: Source, fields: Fields, first: int = 0) -> Records:
    with closing(read_batches(source, fields, first, _BATCH_ROWS)) as batches:
        before = None
        for batch, done in batches:
            errors: list[str | None] = [None] * len(batch)
            if batch.nbytes > formats.ROW_LIMIT:
                fits = [batch.slice(i, 1).nbytes <= formats.ROW_LIMIT for i in range(len(batch))]
                errors = [None if fit else too_large() for fit in fits]
                batch = batch.take(pa.array([i if fit else None for i, fit in enumerate(fits)], pa.int64()))
            names = batch.schema.names
            texts = fields.text_columns(names)
            columns = [to_python(batch[name], errors, is_text=name in texts) for name in names]
            before = (done if first else 0.0) if before is None else before
            for index, (error, *values) in enumerate(zip(errors, *columns, strict=True), 1):
                share = before + (done - before) * index / len(batch)
                yield dict(zip(names, values, strict=True)), error, None, min(share, done)
            before = done


def read_batches(source: Source, fields: Fields, first: int = 0, most: int = 2**16) -> Batches:
    """The columns that `fields` needs, from row `first` on, in batches of up to about `most` rows."""
    with _opened(source) as file:
        if source.format == "parquet":
            # By default each column of a row group is fetched whole.
            table = pq.ParquetFile(
                file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
            )
            columns = _columns(table.schema_arrow, source, fields)
            for batch, share in _parquet(table, columns, source, first, most):
                yield _without_views(batch), share
            return
        schema, batches = _arrow(file)
        columns = _columns(schema, source, fields)
        for batch, done in batches:
            batch = batch.select(columns)
            batch.validate()
            for start in range(first, len(batch), most):
                yield _without_views(batch.slice(start, most)), done / source.size if source.size else 0.0
            first = max(first - len(batch), 0)


def count(source: Source) -> int:
    with _opened(source) as file:
        if source.format == "parquet":
            return pq.read_metadata(file).num_rows
        return sum(len(batch) for batch, _ in _arrow(file)[1])


def read_schema(source: Source) -> pa.Schema:
    with _opened(source) as file:
        return _plain_schema(pq.read_schema(file) if source.format == "parquet" else _arrow(file)[0])


def field_types(fields: Iterable[pa.Field]) -> Iterator[tuple[str, pa.DataType]]:
    """Each field's name and type, and those of the fields nested in it, with dotted names."""
    for field in fields:
        # Categories are not carried over, and so neither is their order.
        yield field.name, field.type.value_type if pa.types.is_dictionary(field.type) else field.type
        if pa.types.is_struct(field.type):
            yield from ((f"{field.name}.{name}", kind) for name, kind in field_types(field.type))


@contextmanager
def _opened(source: Source) -> Iterator[BinaryIO]:
    with open_stored(source) as file, ExitStack() as stack:
        if source.size is None:  # The index is at the end, so a stream must be stored first.
            stream, file = file, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, file)
            file.seek(0)
        try:
            yield file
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
                f"{source.name} is truncated, corrupt or not {source.format.title()} "
                f"({explained(error, source.location)}). {advice}"
            ) from None


def _columns(schema: pa.Schema, source: Source, fields: Fields) -> list[str]:
    nested = (name for name, _ in field_types(schema) if name not in schema.names)
    fields.require([*schema.names, *dict.fromkeys(nested)], source.name, source.partitions)
    columns = fields.columns(schema.names)
    texts = fields.text_columns(schema.names)
    if any(pa.types.is_nested(field.type) for field in schema if field.name in texts):  # Perhaps messages.
        columns += (schema.names[place] for place in matches(TOOLS, schema.names))
    return list(dict.fromkeys(columns))


def _without_views(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Polars keeps text as views, which Arrow can neither pick rows of nor always write to Parquet."""
    return batch.cast(_plain_schema(batch.schema)) if "_view" in str(batch.schema.types) else batch


def without_unused_categories(table: pa.Table) -> pa.Table:
    """A column of categories keeps the text of rows that were dropped. Ordered ones are a scale, and stay."""
    decoded = _with_types(table.schema, _decoded)
    return table if decoded == table.schema else table.cast(decoded).cast(table.schema)


def _decoded(kind: pa.DataType) -> pa.DataType:
    is_text = pa.types.is_dictionary(kind) and kind.value_type in _TEXT_TYPES
    return kind.value_type if is_text and not kind.ordered else kind


def _plain_schema(schema: pa.Schema) -> pa.Schema:
    return _with_types(schema, _plain)


def _plain(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, _plain(kind.value_type), kind.ordered)
    return (
        pa.large_string()
        if kind == pa.string_view()
        else pa.large_binary()
        if kind == pa.binary_view()
        else kind
    )


def _with_types(schema: pa.Schema, change: Callable[[pa.DataType], pa.DataType]) -> pa.Schema:
    """With `change` applied to every type that holds no fields, however deep it lies."""

    def changed(field: pa.Field) -> pa.Field:
        kind = field.type
        if pa.types.is_struct(kind):
            kind = pa.struct(map(changed, kind))
        elif pa.types.is_map(kind):
            kind = pa.map_(changed(kind.key_field), changed(kind.item_field), kind.keys_sorted)
        elif pa.types.is_large_list(kind):
            kind = pa.large_list(changed(kind.value_field))
        elif pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
            kind = pa.list_(changed(kind.value_field), getattr(kind, "list_size", -1))
        else:
            kind = change(kind)
        return field.with_type(kind)

    return pa.schema(map(changed, schema), schema.metadata)


def _arrow(file: BinaryIO) -> tuple[pa.Schema, Iterator[tuple[pa.RecordBatch, int]]]:
    """The schema, and each batch with the position after it. Arrow has a form with an index, and a stream."""
    is_indexed = file.read(6) == b"ARROW1"
    file.seek(0)
    reader = pa.ipc.open_file(file) if is_indexed else pa.ipc.open_stream(file)
    batches = map(reader.get_batch, range(reader.num_record_batches)) if is_indexed else reader
    return reader.schema, ((batch, file.tell()) for batch in batches)


def _parquet(table: pq.ParquetFile, columns: list[str], source: Source, first: int, most: int) -> Batches:
    paths = [table.schema.column(i).path for i in range(table.metadata.num_columns)]
    leaves = [i for i, path in enumerate(paths) if path in columns or path.split(".")[0] in columns]
    total, count = table.metadata.num_rows, 0
    for index in range(table.num_row_groups):
        group = table.metadata.row_group(index)
        if count + group.num_rows <= first:
            count += group.num_rows
            continue
        place = f"{source.name}, from row {count},"
        size = _batch_rows([group.column(i) for i in leaves], group.num_rows, place, most <= _BATCH_ROWS)
        for batch in _joined(table.iter_batches(min(size, most), [index], columns, use_threads=False), most):
            passed, count = max(first - count, 0), count + len(batch)
            if passed < len(batch):
                yield batch.slice(passed), min(count / total, 1.0) if source.size else 0.0
    if count != total:
        raise DataError(
            f"{source.name} is corrupt: it declares {total} rows but holds {count}. Copy it again."
        )


def _joined(batches: Iterable[pa.RecordBatch], most: int) -> Iterator[pa.RecordBatch]:
    """Batches that were decoded a few rows at a time, and turned out small, as fewer and larger ones."""
    held, rows, size = [], 0, 0
    for batch in batches:
        held.append(batch)
        rows, size = rows + len(batch), size + batch.get_total_buffer_size()
        if rows >= most or 2 * size >= _BATCH_BYTES:
            yield from pa.Table.from_batches(held).combine_chunks().to_batches()
            held, rows, size = [], 0, 0
    if held:
        yield from pa.Table.from_batches(held).combine_chunks().to_batches()


def _batch_rows(chunks: list[pq.ColumnChunkMetaData], rows: int, place: str, is_wary: bool) -> int:
    """How many of a row group's rows are safe to decode at once."""
    stored, rows = sum(chunk.total_uncompressed_size for chunk in chunks), max(rows, 1)
    # A long run of one value in a list is stored in a few bytes.
    decoded = max(stored, _VALUE_BYTES * sum(chunk.num_values - rows for chunk in chunks))
    room = _ROWS_AT_THE_LIMIT * formats.ROW_LIMIT
    if decoded // rows > room:
        raise DataError(f"{place} has a row that is too large to decode: {too_large()}.")
    if decoded > max(room, _MOST_EXPANSION * stored):
        raise DataError(
            f"{place} has a row group whose lists expand from {stored:,} bytes to {decoded:,}, which may all "
            "be in one row. Write it with smaller row groups."
        )
    size = _BATCH_BYTES // (decoded // rows + 1)
    # A dictionary may repeat its longest value in every row, and at worst that is most of the group.
    # Otherwise the dictionary, which comes first, is taken to have shrunk as much as its column did.
    repeated = sum(
        (chunk.data_page_offset - chunk.dictionary_page_offset)
        * chunk.total_uncompressed_size
        // max(chunk.total_compressed_size, 1)
        for chunk in chunks
        if chunk.has_dictionary_page
    )
    return max(1, min(size, room // ((decoded if is_wary else repeated) + 1)))


def to_python(column: pa.Array, errors: list[str | None], *, is_text: bool = False) -> list[Any]:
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
