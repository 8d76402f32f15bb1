"""Time `filter` against reading and rewriting the same files with pyarrow, and measure its peak memory.

    python benchmarks/filtering.py [--rows 1000000 10000000] [--format parquet|jsonl] [--best 1]

Rows have about 200 bytes of text, in files of 500,000. Their scores are random.
pyarrow cannot write JSON Lines, so from those it writes Parquet. Times are of whole commands, in CPU seconds.
"""

import argparse
import json
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rwkv_jax.data.finding import find_sources
from rwkv_jax.data.sources import digest
from rwkv_jax.jobs.outputs import SCORES
from rwkv_jax.jobs.record import describe

FILE_ROWS, WORDS = 500_000, 30
REWRITE = """
import pathlib, sys, pyarrow.json, pyarrow.parquet as pq
for path in sorted(pathlib.Path(sys.argv[1], "in").iterdir()):
    table = pq.read_table(path) if path.suffix == ".parquet" else pyarrow.json.read_json(path)
    pq.write_table(table, sys.argv[1] + "/rewritten.parquet", compression="zstd")
"""


def write_corpus(folder: Path, rows: int, format: str) -> None:
    draw = np.random.default_rng(0)
    words = pa.array(["".join(map(chr, draw.integers(97, 123, draw.integers(2, 10)))) for _ in range(20_000)])
    chosen = words.take(
        np.minimum(draw.zipf(1.2, FILE_ROWS * WORDS), draw.integers(0, 20_000, FILE_ROWS * WORDS))
    )
    texts = pc.binary_join(pa.ListArray.from_arrays(np.arange(FILE_ROWS + 1) * WORDS, chosen), " ")
    (folder / "in").mkdir()
    for first in range(0, rows, FILE_ROWS):
        path, ids = folder / "in" / f"{first:012}.{format}", first + np.arange(FILE_ROWS)
        if format == "parquet":
            pq.write_table(pa.table({"id": ids, "text": texts}), path, row_group_size=50_000)
        else:
            path.write_text(
                "".join(
                    f'{{"id": {i}, "text": "{t}"}}\n' for i, t in zip(ids, texts.to_pylist(), strict=True)
                )
            )
    sources = find_sources([folder / "in"])
    record = {
        "format": SCORES,
        "version": 1,
        "text_field": "text",
        "id_field": None,
        "totals": {"rows": rows},
    }
    record |= describe(sources, map(digest, sources))
    columns = {"file": pa.string(), "row": pa.int64(), "bits_per_byte": pa.float64(), "error": pa.string()}
    with pq.ParquetWriter(
        folder / "s.parquet", schema := pa.schema(columns, {"rwkv_jax": json.dumps(record)})
    ) as file:
        for source in sources:
            own = pa.repeat(source.name, FILE_ROWS), np.arange(FILE_ROWS), draw.normal(1, 0.2, FILE_ROWS)
            file.write_table(pa.table([*own, pa.nulls(FILE_ROWS, pa.string())], schema=schema))


def measure(*arguments: object) -> tuple[float, float]:
    """The CPU seconds and the peak memory in MB of a new Python."""
    pid = os.posix_spawn(sys.executable, [sys.executable, *map(str, arguments)], os.environ)
    _, status, usage = os.wait4(pid, 0)
    assert status == 0
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[10**6, 10**7])
    parser.add_argument("--format", choices=["parquet", "jsonl"], default="parquet")
    parser.add_argument("--best", type=float, default=1.0)
    options = parser.parse_args()
    for rows in options.rows:
        with tempfile.TemporaryDirectory() as name:
            folder, rows = Path(name), -(-rows // FILE_ROWS) * FILE_ROWS
            # In a process of its own, since Linux counts a parent's peak memory as its child's.
            with ProcessPoolExecutor(1) as pool:
                pool.submit(write_corpus, folder, rows, options.format).result()
            out = folder / f"out.{options.format}"
            ours, peak = measure(
                "-m", "rwkv_jax", "filter", folder / "s.parquet", "-o", out, "--best", options.best
            )
            theirs, _ = measure("-c", REWRITE, folder)
            figures = {"filter_s": ours, "pyarrow_s": theirs, "speed": theirs / ours, "peak_mb": peak}
            print(options.format, json.dumps({"rows": rows} | {k: round(x, 2) for k, x in figures.items()}))


if __name__ == "__main__":
    main()
