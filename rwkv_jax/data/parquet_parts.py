"""Turning appended Arrow streams into Parquet files of one schema."""

import io
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from rwkv_jax.data.writers import UNFIT, Columns, as_text, exact_array, read_arrow_streams

_GROUP_BYTES = 8 << 20


def write_parquet(
    streams: Path, columns: Columns, metadata: dict[str, str], parts: list[Path], rows_per_part: int
) -> None:
    """Write the rows in `streams` to `parts`, in order. The last part takes all that remain."""
    kinds = {name: kind or common_type(streams, name) for name, kind in columns.items()}
    schema = pa.schema(kinds, metadata)
    groups = _row_groups(streams, schema)
    group = next(groups, None)
    for part in parts:
        room = rows_per_part if part != parts[-1] else 2**62
        with part.open("wb") as file, pq.ParquetWriter(file, schema, compression="zstd") as writer:
            while group is not None and room:
                taken = min(room, len(group))
                writer.write_table(group.slice(0, taken))
                room -= taken
                group = group.slice(taken) if taken < len(group) else next(groups, None)


def common_type(streams: Path, name: str) -> pa.DataType:
    """A type that holds all of a column's values, and that Parquet can store; failing that, text."""
    kinds = dict.fromkeys(table[name].type for table in read_arrow_streams(streams))
    try:
        schemas = [pa.schema({name: kind}) for kind in (pa.null(), *kinds)]
        common = pa.unify_schemas(schemas, promote_options="permissive")
        pq.write_table(common.empty_table(), io.BytesIO())
        if len(kinds) > 1:
            for table in read_arrow_streams(streams):
                _convert(table[name], common.types[0])
    except UNFIT:
        return pa.string()
    return pa.string() if common.types[0] == pa.null() else common.types[0]


def _convert(column: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray | pa.Array:
    if column.type == kind:
        return column
    values = column.to_pylist()
    return pa.array(map(as_text, values), kind) if kind == pa.string() else exact_array(values, kind)


def _row_groups(streams: Path, schema: pa.Schema) -> Iterator[pa.Table]:
    held, size = [], 0
    for table in read_arrow_streams(streams):
        held.append(pa.table([_convert(table[field.name], field.type) for field in schema], schema=schema))
        size += table.nbytes
        if size >= _GROUP_BYTES:
            yield pa.concat_tables(held)
            held, size = [], 0
    if held:
        yield pa.concat_tables(held)
