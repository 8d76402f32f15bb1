"""`lm.score_files`: what it writes."""

import csv
import dataclasses
import datetime
import decimal
import io
import json
import os
import re
import sys

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rwkv_jax as rj
from rwkv_jax.jobs import outputs
from rwkv_jax.jobs.scoring import corpus
from rwkv_jax.tasks.score.documents import Encoder
from rwkv_jax.text import open_tokenizer
from tests.checks import assert_equal

COLUMNS = "file row id n_tokens n_bytes logprob perplexity bits_per_byte greedy error".split()  # noqa: SIM905
LANES = {"batch_size": 3, "step_tokens": 16}


def jsonl(path, rows):
    path.write_text("".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows))
    return path


def read(path):
    if ".jsonl" in path.suffixes:
        with pa.input_stream(path) as file:  # It decompresses by the suffix.
            return [json.loads(line) for line in file.read().splitlines()]
    if path.suffix == ".csv":
        return list(csv.DictReader(io.StringIO(path.read_bytes().decode(), newline="")))
    return pq.read_table(path).to_pylist()


@pytest.mark.parametrize("name", ["s.parquet", "s.jsonl", "s.jsonl.gz", "s.jsonl.zst", "s.csv", "parts"])
def test_each_form_holds_one_row_for_each_input_row(tmp_path, lm, name):
    texts = ["long " * 40, "a", "", "é"]
    first = jsonl(tmp_path / "b.jsonl", [{"id": f"d{i}", "text": text} for i, text in enumerate(texts[:3])])
    (tmp_path / "a.txt").write_text(texts[3], encoding="utf-8")
    summary = lm.score_files([first, tmp_path / "a.txt"], tmp_path / name, **LANES)
    rows, wanted = read(tmp_path / name), lm.score(texts)
    assert [list(row) for row in rows] == [COLUMNS] * 4
    assert [(row["file"], int(row["row"]), row["id"] or None) for row in rows] == [
        *((str(first), i, f"d{i}") for i in range(3)),
        (str(tmp_path / "a.txt"), 0, None),
    ]
    assert_equal(np.array([float(row["logprob"]) for row in rows]), wanted.logprob)
    assert float(rows[0]["perplexity"]) == pytest.approx(wanted.perplexity[0], rel=1e-4)
    assert not any((rows[2]["perplexity"], rows[2]["bits_per_byte"], *(row["error"] for row in rows)))
    assert (summary.rows, summary.failed, summary.n_tokens, summary.mode) == (4, 0, 203, lm.mode)
    assert summary.perplexity == pytest.approx(np.exp(-wanted.logprob.sum() / 203), rel=1e-4)
    assert not list(tmp_path.rglob("*partial*"))


@pytest.mark.parametrize("name", ["s.parquet", "s.csv"])
def test_the_output_records_what_made_it(tmp_path, lm, name):
    lm.score_files(
        jsonl(tmp_path / "in.jsonl", [{"text": "ab"}]), tmp_path / name, start_token=False, **LANES
    )
    if name == "s.csv":
        record = json.loads((tmp_path / "s.csv.meta.json").read_text())
    else:
        record = json.loads(pq.read_schema(tmp_path / name).metadata[b"rwkv_jax"])
    assert record["model"] == {"name": "random.pth", "fingerprint": lm.fingerprint}
    assert record["tokenizer"] == {"name": "bytes", "fingerprint": lm.tokenizer.fingerprint}
    assert (record["dtype"], record["start_token"], record["start_id"], record["version"]) == (
        "float32",
        False,
        0,
        1,
    )


def test_bad_rows_get_an_error_and_spare_their_neighbours(tmp_path, lm):
    spoiled = rj.LanguageModel(
        lm.model.replace(embedding=lm.model.embedding.at[33].set(np.nan)), mode="parallel"
    )
    bad = {
        '{"text": "cut': "line 2",
        '{"other": 1}': "missing or null",
        '{"text": null}': "missing or null",
        '{"text": [1, -2]}': "token id -2",
        '{"text": [0.5]}': "token id 0.5",
        '{"text": [1, [2]]}': "must be integers",
        '{"text": [1, {}]}': "must be integers",
        '{"text": "a!b"}': "not finite",
    }
    lines = [line for wrong in bad for line in ('{"text": "good"}', wrong)]
    summary = spoiled.score_files(jsonl(tmp_path / "in.jsonl", lines), tmp_path / "s.parquet", **LANES)
    rows = read(tmp_path / "s.parquet")
    assert_equal(
        np.array([row["logprob"] for row in rows[::2]]), np.repeat(lm.score("good").logprob, len(bad))
    )
    for row, message in zip(rows[1::2], bad.values(), strict=True):
        assert message in row["error"]
        assert (row["n_tokens"], row["logprob"]) == (0, None)
    assert (summary.failed, summary.n_tokens) == (len(bad), 4 * len(bad))


@pytest.mark.parametrize("name", ["s.parquet", "s.jsonl"])
def test_each_position_has_its_likeliest_tokens(tmp_path, lm, name):
    source = jsonl(tmp_path / "in.jsonl", [{"text": "cde", "q": "ab"}, {"text": "", "q": "a"}, "bad"])
    lm.score_files(source, tmp_path / name, context_field="q", top_logprobs=3, **LANES)
    row, empty, bad = read(tmp_path / name)
    logprobs = np.asarray(jax.nn.log_softmax(rj.forward(lm.model, np.array([[0, *b"abcd"]]))[0][0, 2:]))
    assert row["top_ids"] == np.argsort(-logprobs)[:, :3].tolist()
    assert_equal(np.array(row["top_logprobs"]), -np.sort(-logprobs)[:, :3])
    assert (empty["top_ids"], bad["top_ids"]) == ([], None)


def test_max_tokens_tokenises_only_the_start_of_a_long_text(lm, monkeypatch):
    tokenizer, sizes = open_tokenizer("world"), []
    encoder = Encoder(tokenizer, dataclasses.replace(lm.model.config, vocab_size=65536), max_tokens=100)
    texts = [
        piece * (200_000 // len(piece)) for piece in ("Some words, and more. ", " ", "語", "=" * 70 + "\n")
    ]
    wanted, encode = [tokenizer.encode(text)[:100] for text in texts], type(tokenizer).encode
    monkeypatch.setattr(
        type(tokenizer), "encode", lambda self, text: sizes.append(len(text)) or encode(self, text)
    )
    for text, ids in zip(texts, wanted, strict=True):
        found = encoder.text(text)
        assert (found.ids.tolist(), found.n_bytes) == (ids, tokenizer.count_bytes(np.array(ids)))
    assert max(sizes) < 50_000


def test_fields_contexts_and_limits(tmp_path, lm):
    source = jsonl(
        tmp_path / "in.jsonl", [{"Key": 7, "q": "ab", "a": "cé!", "tag": [1]}, {"q": [97], "a": [98]}]
    )
    fields = {"text_field": "a", "context_field": "q", "id_field": "key", "keep_fields": ["tag"]}
    lm.score_files(source, tmp_path / "s.parquet", token_logprobs=True, max_tokens=2, **fields, **LANES)
    rows = read(tmp_path / "s.parquet")
    assert [(r["id"], r["tag"], r["n_tokens"], r["n_bytes"]) for r in rows] == [
        (7, [1], 2, 2),
        (None, None, 1, 1),
    ]
    wanted = lm.score([list("cé".encode()[:2]), "b"], contexts=["ab", "a"]).token_logprobs
    assert_equal([np.array(row["token_logprobs"]) for row in rows], wanted)


@pytest.mark.parametrize(
    ("ids", "wanted"),
    [
        ([None, None, 5, 2**53 + 1], None),
        (["007", None, "", "7"], None),
        ([2**64 - 1, 2**63], None),
        ([[], [1, None], None], None),
        ([{"a": 1, "b": "x"}, {"b": "y", "a": 2}], None),
        ([1, 2, 2.5], ["1", "2", "2.5"]),
        ([[1, True], [1.5]], ["[1, true]", "[1.5]"]),
        ([[1], [2.5]], ["[1]", "[2.5]"]),
        ([{"a": 1}, {"b": 2}], ['{"a": 1}', '{"b": 2}']),
        (["ab", ["a", "b"]], ["ab", '["a", "b"]']),
        ([{"a": 1}, {"a": 2}], None),
        ([1, 2, "x", None], ["1", "2", "x", None]),
        ([True, 1], ["true", "1"]),
        ([2**70, 1], [str(2**70), "1"]),
        ([-1, 2**64 - 1], ["-1", str(2**64 - 1)]),
        ([{}, {}], ["{}", "{}"]),
    ],
)
@pytest.mark.parametrize("batch", [1, 2**21])
def test_ids_keep_their_type_or_become_text(tmp_path, lm, monkeypatch, ids, wanted, batch):
    monkeypatch.setattr(corpus, "_WRITE_BATCH", batch)
    source = jsonl(tmp_path / "in.jsonl", [{"id": id, "text": "x" * 16} for id in ids])
    for name, expected in (("s.parquet", wanted or ids), ("s.jsonl", ids)):
        lm.score_files(source, tmp_path / name, batch_size=1, step_tokens=16)
        found = [row["id"] for row in read(tmp_path / name)]
        assert json.dumps(found, sort_keys=True) == json.dumps(expected, sort_keys=True)  # 1 is not 1.0.


def test_parquet_values_pass_through(tmp_path, lm):
    when = datetime.datetime(2020, 1, 2, 3, 4)
    pq.write_table(pa.table({"text": ["a"], "id": [b"\xff"], "when": [when]}), tmp_path / "in.parquet")
    for name, wanted in (("s.parquet", (b"\xff", when)), ("s.jsonl", ("ff", "2020-01-02 03:04:00"))):
        lm.score_files(tmp_path / "in.parquet", tmp_path / name, keep_fields="when", **LANES)
        assert [(row["id"], row["when"]) for row in read(tmp_path / name)] == [wanted]


NANOSECONDS = 1_577_934_245_000_000_001
TYPED = {
    "id": (7, pa.int32()),
    "single": (0.1, pa.float32()),
    "infinite": (float("inf"), pa.float64()),
    "price": (decimal.Decimal("1.50"), pa.decimal128(10, 2)),
    "when": (NANOSECONDS, pa.timestamp("ns")),
    "zoned": (NANOSECONDS, pa.timestamp("ns", "Asia/Tokyo")),
    "coarse": (1, pa.timestamp("ms")),
    "clock": (1, pa.time64("ns")),
    "span": (1, pa.duration("ns")),
    "counts": ([("a", 1)], pa.map_(pa.string(), pa.int8())),
    "deep": (
        [{"at": [("a", NANOSECONDS)]}, None],
        pa.list_(pa.struct({"at": pa.map_(pa.string(), pa.timestamp("ns"))})),
    ),
    "large": ("a", pa.large_string()),
    "uuid": (bytes(range(16)), pa.uuid()),
    "absent": (None, pa.int16()),
}


@pytest.mark.parametrize("name", ["s.parquet", "parts"])
def test_parquet_columns_keep_their_type_and_values(tmp_path, lm, monkeypatch, name):
    monkeypatch.setattr(corpus, "_WRITE_BATCH", 1)
    table = pa.table({key: pa.array([value, None], kind) for key, (value, kind) in TYPED.items()})
    pq.write_table(table.append_column("text", [["x" * 48] * 2]), tmp_path / "in.parquet")
    lm.score_files([tmp_path / "in.parquet"] * 2, tmp_path / name, keep_fields=list(TYPED)[1:], **LANES)
    assert pq.read_table(tmp_path / name, columns=list(TYPED)).equals(pa.concat_tables([table] * 2))
    assert (
        lm.score_files(
            [tmp_path / "in.parquet"] * 2, tmp_path / name, keep_fields=list(TYPED)[1:]
        ).tokens_read
        == 0
    )


def test_inputs_that_disagree_on_a_type_lose_no_value(tmp_path, lm):
    first = {
        "id": pa.array([1], pa.int8()),
        "when": pa.array([NANOSECONDS], pa.timestamp("ns")),
        "x": [np.nan],
    }
    for name, columns in (("a", first), ("b", {"id": [2**40], "when": ["never"], "x": [1]})):
        pq.write_table(pa.table(columns | {"text": ["a"]}), tmp_path / f"{name}.parquet")
    lm.score_files(tmp_path / "?.parquet", tmp_path / "out", keep_fields=["when", "x"], **LANES)
    assert [(row["id"], row["when"], row["x"]) for row in read(tmp_path / "out")] == [
        (1, "2020-01-02 03:04:05.000000001", "NaN"),
        (2**40, "never", "1"),
    ]


def test_text_stays_text_in_a_spreadsheet(tmp_path, lm):
    ids = ["=1+1", "@x", "-2+3", "+cmd", "-5", 'a,"b"\n']
    lm.score_files(
        jsonl(tmp_path / "in.jsonl", [{"id": id, "text": "a"} for id in ids]), tmp_path / "s.csv", **LANES
    )
    rows = read(tmp_path / "s.csv")
    assert [row["id"] for row in rows] == ["'=1+1", "'@x", "'-2+3", "'+cmd", "-5", 'a,"b"\n']
    assert float(rows[0]["logprob"]) < 0


@pytest.mark.parametrize("delimiter", ",;\t")
def test_no_cell_is_a_formula_however_a_spreadsheet_parts_them(tmp_path, lm, delimiter):
    ids = ["a;=1+1;", "a\t@x", 'a;"=1', "a\n+b", "a; -2+3", {"k": ";=1"}, "a;b", "a;-5;"]
    lm.score_files(
        jsonl(tmp_path / "in.jsonl", [{"id": id, "text": "a"} for id in ids]), tmp_path / "s.csv", **LANES
    )
    text = (tmp_path / "s.csv").read_bytes().decode()
    cells = [
        cell.strip() for row in csv.reader(io.StringIO(text, newline=""), delimiter=delimiter) for cell in row
    ]
    assert [cell for cell in cells if re.match(r"[=@+]|-(?![\d.]+$)", cell)] == []
    assert [row["id"] for row in read(tmp_path / "s.csv")][-2:] == ids[-2:]
    assert ',"a;b",' in text


@pytest.mark.parametrize("name", ["s.parquet", "s.jsonl", "s.csv"])
@pytest.mark.parametrize("format", ["jsonl", "parquet"])
def test_keeping_all_loses_no_column_to_ours(tmp_path, lm, monkeypatch, format, name):
    monkeypatch.setattr(corpus, "_WRITE_BATCH", 1)
    rows = [
        {"id": "a", "text": "x" * 48, "error": "mine", "input_error": "too"},
        {"id": "b", "text": "y", "late": "z"},
    ]
    source = jsonl(tmp_path / "in.jsonl", rows)
    if format == "parquet":
        pq.write_table(
            pa.Table.from_pylist([rows[0] | {"late": None}, rows[1]]), source := tmp_path / "in.parquet"
        )
    lm.score_files(source, tmp_path / name, keep_all=True, **LANES)
    first, second = read(tmp_path / name)
    assert (first["id"], first["text"], first["input_error"], first["input_input_error"]) == (
        "a",
        "x" * 48,
        "mine",
        "too",
    )
    assert (second["late"], first["error"] or None, "input_id" in first) == ("z", None, False)


def test_a_folder_is_cut_into_parts_of_one_schema(tmp_path, lm, monkeypatch):
    monkeypatch.setattr(outputs, "_ROWS_PER_PART", 4)
    source = jsonl(tmp_path / "in.jsonl", [{"text": "a", "id": i if i > 5 else None} for i in range(10)])
    lm.score_files(source, tmp_path / "out", **LANES)
    assert [pq.read_metadata(part).num_rows for part in sorted((tmp_path / "out").glob("part-*"))] == [
        4,
        4,
        2,
    ]
    assert [row["id"] for row in read(tmp_path / "out")] == [None] * 6 + [6, 7, 8, 9]
    (tmp_path / "out/_notes").write_text("mine")
    lm.score_files(jsonl(source, [{"text": "a"}]), tmp_path / "out", overwrite=True, **LANES)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        "_SUCCESS",
        "_job.json",
        "_notes",
        "part-00000.parquet",
    ]


def test_an_input_without_rows_gives_an_empty_table(tmp_path, lm):
    assert lm.score_files(jsonl(tmp_path / "in.jsonl", []), tmp_path / "s.parquet").rows == 0
    assert pq.read_table(tmp_path / "s.parquet").shape == (0, len(COLUMNS))


def test_without_an_output_rows_are_printed(tmp_path, lm, capsys):
    lm.score_files(jsonl(tmp_path / "in.jsonl", [{"text": "abc"}]), None, **LANES)
    assert json.loads(capsys.readouterr().out)["logprob"] == pytest.approx(
        lm.score("abc").logprob[0], abs=1e-4
    )


@pytest.mark.parametrize("width", [60, 80, 200])
def test_the_table_fits_the_terminal(tmp_path, lm, capsys, monkeypatch, width):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", str(width))
    rows = [{"id": "\x1b[2J", "text": "abc", "tag": "t"}, {"id": "語" * 90 + "end", "text": "a"}, {"text": 5}]
    (tmp_path / "b.txt").write_text("a")
    lm.score_files([jsonl(tmp_path / "a.jsonl", rows)], None, keep_fields="tag", **LANES)
    lines, wanted = capsys.readouterr().out.splitlines(), lm.score("abc")
    assert max(len(line) + line.count("語") for line in lines) <= width
    assert lines[0].split()[3:] == ["tokens", "logprob", "perplexity", "bits/byte"]
    label, *numbers = lines[1].split()
    assert (label, lines[2]) == ("\\x1b[2J", "  tag: t")
    assert list(map(float, numbers)) == pytest.approx(
        [3, wanted.logprob[0], wanted.perplexity[0], wanted.bits_per_byte[0]], rel=1e-4
    )
    assert "語end " in lines[3]
    assert " ".join(" ".join(lines[4:]).split()) == (
        "2 0 error: line 3: field 'text' is of type int, not text or a list of ids"
    )
    lm.score_files(tmp_path, None, **LANES)
    assert "b.txt:0 " in capsys.readouterr().out.splitlines()[-1]


@pytest.mark.parametrize("out", [5, b"s.csv", os.devnull, "notes", "notes/", "in.jsonl/"])
def test_an_output_that_cannot_be_one_is_refused_at_once(tmp_path, lm, monkeypatch, out):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(rj.RWKVError, match=r"must be a local file|neither a folder nor a regular file"):
        lm.score_files(jsonl(tmp_path / "in.jsonl", [{"text": "a"}]), out, overwrite=True)


@pytest.mark.parametrize(
    ("out", "options", "message"),
    [
        ("s.parquet", {"text_field": "body"}, "no field 'body'.*'text', 'row'"),
        ("s.parquet", {"max_tokens": 0}, "max_tokens is 0"),
        ("s.parquet", {"top_logprobs": 21}, "the limit is 20"),
        ("s.xlsx", {}, r"Cannot write \.xlsx"),
        ("in.jsonl", {"overwrite": True}, "would replace the input"),
        ("in.jsonl/s.csv", {}, "Cannot write"),
    ],
)
def test_an_unusable_job_leaves_nothing_behind(tmp_path, lm, out, options, message):
    source = jsonl(tmp_path / "in.jsonl", [{"text": "a", "row": 1}])
    with pytest.raises(rj.RWKVError, match=message):
        lm.score_files(source, tmp_path / out, **options)
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("name", ["s.jsonl", "parts"])
def test_an_output_inside_the_input_folder_is_not_read(tmp_path, lm, name):
    jsonl(tmp_path / "in.jsonl", [{"text": "a"}])
    for options in ({}, {}, {"overwrite": True}):
        assert lm.score_files(tmp_path, tmp_path / name, **options, **LANES).rows == 1
    with pytest.raises(rj.RWKVError, match="would replace the input"):
        lm.score_files(tmp_path / "in*", tmp_path / "in.jsonl", overwrite=True)
