"""Rows as Arrow tables, and one schema for tables that differ, with no value changed."""

import io
import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any
from uuid import UUID

import pyarrow as pa
import pyarrow.parquet as pq

from rwkv_jax.data.formats.columnar import to_python
from rwkv_jax.data.writers import Rows, as_text

# Each column's type, or None where it is to be found from the values.
Columns = Mapping[str, pa.DataType | None]
# What Arrow raises for values that do not fit a type.
_UNFIT = (pa.ArrowException, OverflowError, TypeError, ValueError)


def column_names(rows: Rows, first: Iterable[str] = ()) -> list[str]:
    return list(
        dict.fromkeys([*first, *(name for names in dict.fromkeys(map(tuple, rows)) for name in names)])
    )


def as_table(rows: Rows, known: Columns) -> pa.Table:
    """The `known` columns, and then any others that a row has."""
    names = column_names(rows, known)
    return pa.table({name: _infer([row.get(name) for row in rows], known.get(name)) for name in names})


def to_stream(table: pa.Table) -> bytes:
    """One self-contained Arrow stream. Those of unlike tables may be joined end to end."""
    sink = io.BytesIO()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def from_streams(data: Any) -> Iterator[pa.Table]:
    file = pa.BufferReader(data)
    while file.tell() < file.size():
        yield pa.ipc.open_stream(file).read_all()


def common_schema(schemas: Collection[pa.Schema], tables: Callable[[], Iterable[pa.Table]]) -> pa.Schema:
    """Every column, with a type that holds all its values and that Parquet can store; failing that, text.

    `tables` gives the tables themselves. It is called only if their types differ.
    """
    kinds: dict[str, dict[pa.DataType, None]] = {}
    for field in (field for schema in schemas for field in schema):
        kinds.setdefault(field.name, {}).update({} if field.type == pa.null() else {field.type: None})
    common = {name: _unified(list(found)) for name, found in kinds.items()}
    if doubted := {name for name, kind in common.items() if len(kinds[name]) > 1 and kind != pa.string()}:
        for table in tables():
            for name in doubted.intersection(table.column_names):
                try:
                    _convert(table[name], common[name])
                except _UNFIT:
                    common[name] = pa.string()
    # Other tools keep their own notes on the columns here, which hold only if the columns are as they were.
    return pa.schema(common, next(iter(schemas)).metadata if len(schemas) == 1 else None)


def conform(table: pa.Table, schema: pa.Schema) -> pa.Table:
    present = set(table.column_names)
    columns = (
        _convert(table[field.name], field.type) if field.name in present else pa.nulls(len(table), field.type)
        for field in schema
    )
    return pa.table(list(columns), schema=schema)


def _unified(kinds: list[pa.DataType]) -> pa.DataType:
    with suppress(*_UNFIT):
        schemas = [pa.schema({"": kind}) for kind in kinds or [pa.string()]]
        common = pa.unify_schemas(schemas, promote_options="permissive")
        pq.write_table(common.empty_table(), io.BytesIO())
        return common.types[0]
    return pa.string()


def _convert(column: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray | pa.Array:
    if column.type == kind:
        return column
    if column.null_count == len(column):
        return pa.nulls(len(column), kind)
    if pa.types.is_timestamp(column.type) and pa.types.is_timestamp(kind):
        return column.cast(kind)  # To a finer unit. It raises if a time does not fit.
    values = to_python(column, [None] * len(column))
    return pa.array(map(as_text, values), kind) if kind == pa.string() else _exact_array(values, kind)


def _exact_array(values: list[Any], kind: pa.DataType | None) -> pa.Array:
    """ValueError if a value would change: Arrow makes 1.0 of 1 and of True, and adds keys to objects."""
    array = pa.array(values, kind)
    if (kinds := set(map(type, values)) - {type(None)}) == {str} or (kinds == {int} and kind is None):
        return array
    after = to_python(array, [None] * len(array))
    if json.dumps(values, sort_keys=True, default=repr) != json.dumps(after, sort_keys=True, default=repr):
        raise ValueError(f"{array.type} does not hold these values as they are")
    return array


def _infer(values: list[Any], known: pa.DataType | None) -> pa.Array:
    if known is not None:
        # Older pyarrow gives a UUID as an object, and takes it only as bytes.
        plain = [value.bytes if isinstance(value, UUID) else value for value in values]
        with suppress(*_UNFIT):
            return pa.array(plain, known)
    for kind in (None, pa.uint64()):
        with suppress(*_UNFIT):
            return _exact_array(values, kind)
    return pa.array(map(as_text, values), pa.string())
