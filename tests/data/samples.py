"""Small corpora in every format, and reading them back."""

import bz2
import csv
import gzip
import io
import json
import lzma

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rwkv_jax.data.rows import Fields, read_rows
from rwkv_jax.data.tables import to_stream

COMPRESS = {
    "gz": gzip.compress,
    "xz": lzma.compress,
    "bz2": bz2.compress,
    "zst": lambda content: pa.compress(content, "zstd", asbytes=True),
}


def read(source, **fields):
    return list(read_rows(source, Fields(**fields)))


def pairs(source):
    return [(row.id, row.error or row.text) for row in read(source)]


def parquet(table, **options):
    buffer = io.BytesIO()
    pq.write_table(table, buffer, **options)
    return buffer.getvalue()


def encode(records, format):
    if format == "parquet":
        return parquet(pa.Table.from_pylist(records))
    if format == "arrow":
        return to_stream(pa.Table.from_pylist(records))
    if format == "json":
        return json.dumps(records, indent=1).encode()
    if format == "jsonl":
        return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode()
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, records[0], delimiter="," if format == "csv" else "\t")
    writer.writeheader()
    writer.writerows(records)
    return buffer.getvalue().encode()


def numbered(count):
    return [{"id": str(i), "text": f"text {i * 7919 % 10007}"} for i in range(count)]


every_table = pytest.mark.parametrize("format", ["jsonl", "json", "csv", "tsv", "parquet", "arrow"])


def _calling(arguments):
    call = {"function": {"name": "f", "arguments": arguments}}
    return [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "", "tool_calls": [call]}]


# In Arrow, each of these rows gains the other's keys.
CALLING = [{"messages": _calling({"a": "x"}), "tools": [{"name": "f"}]}, {"messages": _calling({"b": "y"})}]
CALLING_TEXTS = [
    'System: Tools:\n[{"name": "f", "parameters": {"type": "object", "properties": {}}}]\n'
    "Return only a JSON function call.\n\n"
    'User: Hi\n\nAssistant: ```json\n{"name": "f", "arguments": {"a": "x"}}\n```',
    'User: Hi\n\nAssistant: ```json\n{"name": "f", "arguments": {"b": "y"}}\n```',
]
