"""Ranges cover a corpus exactly once, whichever of them are read together."""

import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rwkv_jax.data.finding import find_sources
from rwkv_jax.data.ranges import cut, read_span, share_of, span_of
from rwkv_jax.data.rows import Fields, read_rows
from rwkv_jax.data.sources import Source


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    rows = [{"id": i, "text": f"{i**7:x} " * (i % 9)} for i in range(150)]
    lines = "".join(json.dumps(row) + "\n" * (1 + row["id"] % 2) for row in rows) + "broken\n"
    (folder / "a.jsonl").write_text(lines)
    (folder / "b.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    (folder / "c.csv").write_text("text\n" + "".join(f'"{i}\n{row["text"]}"\n' for i, row in enumerate(rows)))
    pq.write_table(pa.Table.from_pylist(rows), folder / "d.parquet", row_group_size=70)
    (folder / "e.jsonl").write_text(json.dumps({"text": "one long row " * 600}))
    for name, text in (("f.jsonl", ""), ("g.txt", "a"), ("h.txt", "b"), ("i.txt", "long " * 2000)):
        (folder / name).write_text(text)
    return find_sources([folder])


def read(sources, ranges):
    return [
        (file, *row[:-1]) for file, row, _ in read_span(sources, Fields(), span_of(ranges, sources, Fields()))
    ]


@pytest.mark.parametrize("workers", [1, 3, 100])
def test_the_shares_make_up_the_corpus(sources, workers):
    ranges = cut(sources)
    assert {piece.file for pieces in ranges for piece in pieces if piece.of > 1} >= {0, 2, 3, 4}
    whole = [(file, *row[:-1]) for file, s in enumerate(sources) for row in read_rows(s, Fields())]
    assert [row for i in range(workers) for row in read(sources, share_of(ranges, i, workers))] == whole


@given(st.lists(st.integers(0, 10**8), min_size=1, max_size=20))
def test_each_piece_of_each_file_is_in_one_range_in_order(sizes):
    pieces = [p for pieces in cut([Source("", size, "jsonl", None, "") for size in sizes]) for p in pieces]
    counts = {piece.file: piece.of for piece in pieces}
    assert pieces == [(file, i, counts[file]) for file in range(len(sizes)) for i in range(counts[file])]
