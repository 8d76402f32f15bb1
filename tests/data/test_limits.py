"""Files that are damaged, or too large to hold."""

import gzip
import re
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rwkv_jax.data import formats
from rwkv_jax.data.rows import Fields, read_rows
from rwkv_jax.errors import DataError
from tests.data.samples import COMPRESS, encode, every_table, numbered, pairs, parquet, read


@pytest.mark.parametrize("suffix", COMPRESS)
def test_compressed_files_are_read_whole_or_refused(save, suffix):
    records = numbered(500)
    first, second = (COMPRESS[suffix](encode(part, "jsonl")) for part in (records[:200], records[200:]))
    whole = first + second
    for name in (f"a.jsonl.{suffix}", "unmarked.jsonl"):
        assert pairs(save(name, whole)) == [tuple(record.values()) for record in records]
    cuts = [0, 1, 5, 100, len(first) - 1, len(first) + 1, len(first) + 9, len(first) + 99, -4, -1]
    for content in [*(whole[:cut] for cut in cuts), whole + b"junk" * 9000, b"not compressed"]:
        with pytest.raises(DataError, match=rf"a\.jsonl\.{suffix} is "):
            read(save(f"a.jsonl.{suffix}", content))


def test_zstd_with_a_long_window_is_read(save):
    # A frame as `zstd --long=31` begins one on a pipe: a window of 2 GiB, and then one raw block.
    line = b'{"text": "far"}\n'
    frame = b"\x28\xb5\x2f\xfd\x00" + bytes([21 << 3]) + (len(line) << 3 | 1).to_bytes(3, "little") + line
    assert pairs(save("a.jsonl.zst", frame)) == [(None, "far")]


@pytest.mark.parametrize(
    ("name", "start", "filler", "message"),
    [
        ("a.jsonl.gz", b'\n"', b"a", "line 2: more than 1 MiB"),
        ("a.json.gz", b'[\n"', "é".encode(), "line 2 of .* more than 1 MiB"),
        ("a.csv.gz", b"id,text\n1,", b"a", "line 2: more than 1 MiB"),
        (
            "a.csv.gz",
            b'id,text\n1,"',
            b"abcdefghijklmnopqrstuvwxyz" * 40 + b"\n",
            "line 2: a quote is not closed",
        ),
        ("a.txt.gz", b"", b"a\n", "more than 1 MiB"),
    ],
    ids=["jsonl", "json", "csv", "csv-quote", "txt"],
)
def test_an_endless_row_is_named_without_being_held(save, monkeypatch, name, start, filler, message):
    monkeypatch.setattr(formats, "ROW_LIMIT", 1 << 20)
    source = save(name, gzip.compress(start) + gzip.compress(filler * ((1 << 20) // len(filler))) * 30)
    tracemalloc.start()
    try:
        try:
            error = next(read_rows(source, Fields())).error
        except DataError as refusal:
            error = str(refusal)
        assert re.search(message, error)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


@every_table
def test_a_row_past_the_limit_spoils_only_itself(save, monkeypatch, format):
    monkeypatch.setattr(formats, "ROW_LIMIT", 1 << 20)
    texts = ["a" * 1_000_000, "é" * 600_000, "c" * 1_000_000]
    first, large, last = read(
        save(
            f"a.{format}",
            encode([{"text": text} for text in texts], format).replace(b"\\u00e9", "é".encode()),
        )
    )
    assert (first.text, large.text, last.text, "more than 1 MiB" in large.error) == (
        texts[0],
        None,
        texts[2],
        True,
    )


def test_a_damaged_parquet_file_is_refused(save):
    whole = parquet(pa.Table.from_pylist(numbered(500)), write_page_checksum=True)
    for content in (b"", whole[:-9], whole[:500] + bytes(8) + whole[508:]):
        with pytest.raises(DataError, match=r"a\.parquet is truncated, corrupt"):
            read(save("a.parquet", content))


def test_a_parquet_row_group_is_not_held_whole(save):
    table = pa.table({"text": [f"{i:03}" * 100_000 for i in range(200)]})
    source = save("a.parquet", parquet(table, compression="none", use_dictionary=False, write_batch_size=1))
    before = pa.total_allocated_bytes()
    peak = max(pa.total_allocated_bytes() - before for _ in read_rows(source, Fields()))
    assert peak < table.nbytes / 2


@pytest.mark.parametrize("size", [900_000, 1_100_000])
def test_a_long_value_that_parquet_stores_once_is_decoded_a_few_rows_at_a_time(save, monkeypatch, size):
    monkeypatch.setattr(formats, "ROW_LIMIT", 1 << 20)
    monkeypatch.setattr("rwkv_jax.data.formats.columnar._BATCH_BYTES", 1 << 20)
    texts = pa.DictionaryArray.from_arrays([0] * 100, ["a" * size])
    source = save("a.parquet", parquet(pa.table({"text": texts}), store_schema=False))
    decoded, batches = [], pq.ParquetFile.iter_batches

    def watched(*arguments, **options):
        for batch in batches(*arguments, **options):
            decoded.append(batch.nbytes)
            yield batch

    monkeypatch.setattr(pq.ParquetFile, "iter_batches", watched)
    if size < formats.ROW_LIMIT:
        assert [len(row.text) for row in read_rows(source, Fields())] == [size] * 100
    else:
        assert all("more than 1 MiB" in row.error for row in read(source))
    assert max(decoded) <= 4 * formats.ROW_LIMIT


@pytest.mark.parametrize(("others", "message"), [(0, "more than 1 MiB"), (100, "smaller row groups")])
def test_a_huge_list_in_a_few_bytes_of_parquet_is_not_decoded(save, monkeypatch, others, message):
    monkeypatch.setattr(formats, "ROW_LIMIT", 1 << 20)
    source = save("a.parquet", parquet(pa.table({"text": [[7] * 10**6, *[[7]] * others]})))
    monkeypatch.delattr(pq.ParquetFile, "iter_batches")
    with pytest.raises(DataError, match=message):
        read(source)


def test_a_page_that_cannot_be_held_is_blamed_on_the_file(save, monkeypatch):
    source = save("a.parquet", encode(numbered(2), "parquet"))
    monkeypatch.setattr(pq.ParquetFile, "iter_batches", lambda *_, **__: pa.allocate_buffer(2**60))
    with pytest.raises(DataError, match=r"a\.parquet has a page that is too large"):
        read(source)
