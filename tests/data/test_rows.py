import io
import json
import sys

import pyarrow as pa
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from rwkv_jax.data import formats
from rwkv_jax.data.finding import find_sources
from rwkv_jax.data.formats import json_values
from rwkv_jax.data.rows import Fields, check_fields, read_rows, spool_checked
from rwkv_jax.errors import DataError
from tests.data.samples import (
    CALLING,
    CALLING_TEXTS,
    COMPRESS,
    encode,
    every_table,
    numbered,
    pairs,
    parquet,
    read,
)

AWKWARD = [
    " lead ",
    'say "hi", ok; yes\t!',
    "a\r\nb\nc\rd",
    "é\u2028\x0c\x85\0😀",
    "",
    '"',
    "x" * 300_000,
    "end",
]


@every_table
def test_every_field_is_read_as_stored(save, format):
    records = [{"N": f"00{i}", " Text": t, "before": t[:3], "tag": "t"} for i, t in enumerate(AWKWARD)]
    rows = read(save(f"a.{format}", encode(records, format)), id="n", context="BEFORE", keep=("tag", "n"))
    assert [row[:-1] for row in rows] == [
        (i, f"00{i}", text, text[:3], {"tag": "t", "n": f"00{i}"}, None) for i, text in enumerate(AWKWARD)
    ]


@pytest.mark.parametrize("format", ["jsonl", "json", "csv", "tsv"])
@given(texts=st.lists(st.text('ab ",;\t\r\n\\é'), min_size=1, max_size=5))
def test_what_a_library_writes_is_read_back(save, format, texts):
    for text in texts if format == "tsv" else ():  # Lines that look like rows have a test of their own.
        lines = [line for line in f'1\t"{text}"'.splitlines() if line.strip()]
        assume(len(lines) == 1 or any(line.count("\t") != 1 for line in lines))
    records = [{"id": str(i), "text": text} for i, text in enumerate(texts)]
    assert pairs(save(f"a.{format}", encode(records, format))) == [tuple(r.values()) for r in records]


@every_table
@pytest.mark.parametrize("wrong", [{"text": "x"}, {"id": "x"}, {"context": "x"}, {"keep": ("x",)}])
def test_a_wrong_field_name_lists_the_fields(save, format, wrong):
    source = save(f"a.{format}", encode([{"id": "1", "text": "x"}] * 3, format))
    with pytest.raises(DataError, match=r"no field 'x'.*: 'id', 'text'\."):
        check_fields(source, Fields(**wrong))
    with pytest.raises(DataError, match="no field 'x'"):
        next(read_rows(source, Fields(**wrong)))


@every_table
def test_an_exact_name_wins_and_a_tie_is_refused(save, format):
    source = save(f"a.{format}", encode([{"Text": "a", "TEXT": "b"}], format))
    assert [(row.id, row.text) for row in read(source, text="TEXT")] == [(None, "b")]
    with pytest.raises(DataError, match="could be 'Text' or 'TEXT'"):
        read(source)


def test_a_json_field_must_appear_in_the_first_thousand_rows(save):
    rows = read(save("a.jsonl", '{"a": 1}\n' * 999 + '{"text": "late"}'))
    assert (rows[998].error, rows[999].text) == ("line 999: field 'text' is missing or null", "late")
    with pytest.raises(DataError, match="no field 'text'"):
        read(save("a.jsonl", '{"a": 1}\n' * 1000 + '{"text": "late"}'))


@pytest.mark.parametrize(
    ("line", "id", "cause"),
    [
        (b'{"id": 2, "text": "cut', None, "bad JSON at column 19"),
        (b'{"id": 2, "text": "\xff"}', 2, "not valid UTF-8"),
        (b"[1, 2]", None, "found list"),
        (b'{"a":' * 10**6, None, "nested too deep"),
        (b"9" * 5000, None, "too many digits"),
        (b'{"id": 2}', 2, "missing or null"),
        (b'{"id": 2, "text": null}', 2, "missing or null"),
        (b'{"id": 2, "text": 5}', 2, "of type int"),
        (rb'{"id": 2, "text": "a\ud800b"}', 2, "lone surrogate"),
        (rb'{"id": ["\ud800"], "text": "a"}', None, "not valid Unicode"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_json_line_spoils_only_its_row(save, line, id, cause):
    first, bad, last = read(save("a.jsonl", b'{"text": "a"}\n\n' + line + b'\n{"text": [1, 2]}'))
    assert (first.text, last.text, last.row, last.error) == ("a", [1, 2], 2, None)
    assert (bad.id, bad.text) == (id, None)
    assert bad.error.startswith("line 3: ")
    assert cause in bad.error


def test_a_missing_context_is_an_error_but_a_missing_kept_field_is_not(save):
    source = save("a.jsonl", '{"text": "a", "c": ""}\n{"text": "b", "k": 0.5}')
    assert [row[2:-1] for row in read(source, context="c", keep=("k",))] == [
        ("a", "", {"k": None}, None),
        (None, None, {"k": 0.5}, "line 2: field 'c' is missing or null"),
    ]


@pytest.mark.parametrize("suffix", ["json", "jsonl"])
@pytest.mark.parametrize(
    "content",
    [
        '\ufeff{"id": 1.5, "text": "a"}\r\n \r\n\ufeff"b"\r\n',
        '\ufeff\n[{"id": 1.5, "text": "a"}, "b"]\n',
        '[\r\n{"id": 1.5, "text": "a"},\r\n"b"\r\n]',
        '{\n  "id": 1.5,\n  "text": "a"\n}\n{\n  "text": "b"\n}\n',
    ],
)
def test_the_content_says_how_json_is_laid_out(save, suffix, content):
    assert pairs(save(f"a.{suffix}", content)) == [(1.5, "a"), (None, "b")]


@pytest.mark.parametrize("count", [2, 100_000])
@pytest.mark.parametrize(
    "line",
    ["[1]", "[INFO] started", "[2024-01-02] go", "[1] done", "[", '["a",', '[{"text": "cut', "[" * 50_000],
    ids=lambda line: line[:16],
)
def test_a_first_line_that_begins_like_an_array_is_one_bad_row(save, line, count):
    first, *rest = read(save("a.jsonl", line + "\n" + '"a"\n' * count))
    assert first.error.startswith("line 1: ")
    assert [row.text for row in rest] == ["a"] * count


def test_a_log_line_alone_is_one_bad_row(save):
    assert pairs(save("a.jsonl", "[INFO] started")) == [
        (None, "line 1: bad JSON at column 2 (Expecting value)")
    ]


@pytest.mark.parametrize(
    "layout", [{}, {"indent": 2}, {"separators": ("\n,", ":")}, {"separators": (",\r\n", ":")}]
)
@pytest.mark.parametrize("text", ["a", "é" * 100_000], ids=["short", "long"])
def test_an_array_saved_as_json_lines_is_read(save, layout, text):
    content = json.dumps([{"text": text}] * 4, **layout)
    assert pairs(save("a.jsonl", content)) == [(None, text)] * 4
    with pytest.raises(DataError, match="truncated"):
        read(save("a.jsonl", content[:-1]))


@pytest.mark.parametrize("piece", [1, 3, 7, 1 << 16])
def test_a_bad_array_item_spoils_only_its_row(save, monkeypatch, piece):
    monkeypatch.setattr(json_values, "_PIECE", piece)
    content = (
        b'["a\\ud800b",\n"\xff",\n-1234.5e-3,\n{"id": 12345678901234567890123, "text": "\\ud83d\\ude00"}]'
    )
    assert pairs(save("a.json", content)) == [
        (None, "line 1: field 'text' holds a lone surrogate, which is not text"),
        (None, "line 2: not valid UTF-8; save the file as UTF-8"),
        (None, "line 3: expected a JSON object or string, found float"),
        (12345678901234567890123, "😀"),
    ]


def test_an_array_cut_anywhere_is_refused(save):
    whole = '[{"text": "a", "id": 10}, "b", null]'
    for content in [*(whole[:cut] for cut in range(1, len(whole))), whole + "x", '["a" "b"]', "[" * 50_000]:
        with pytest.raises(DataError, match=r"a\.json is truncated or is not valid JSON"):
            read(save("a.json", content))


@pytest.mark.parametrize(
    "content",
    [
        '\ufeffID;Text\r\n007;a, b\r\n;\r\n;;;\r\n\r\n8;"c\nd"\r\n',
        'sep=;\r\nid;text\r\n007;a, b\r\n8;"c\nd"',
        'Corpus, 2024;\n;\nid;text\n007;a, b\n8;"c\nd"\n',
        'Text\nid,text\n007,"a, b"\n8,"c\nd"\n',
        'Saved,today\n\n"id","text"\n"007","a, b"\n"",""\n"8","c\nd"\n',
        'id\ttext\r007\ta, b\r8\t"c\nd"\r',
    ],
)
def test_csv_as_people_save_it(save, content):
    assert pairs(save("a.csv", content)) == [("007", "a, b"), ("8", "c\nd")]


def test_a_data_row_is_not_taken_for_the_header(save):
    with pytest.raises(DataError, match="'kind', 'body'"):
        read(save("a.csv", "kind,body\ntext,hello\ntext,again\n"))


@pytest.mark.parametrize("title", ["Reviews of 2024\r\n", "# Saved: today\n# By: me\n", "Reviews\n\n"])
def test_one_column_may_have_a_title(save, title):
    assert pairs(save("a.csv", f"{title}Text\nfirst one\nsecond\n")) == [
        (None, "first one"),
        (None, "second"),
    ]


@pytest.mark.parametrize("content", ["word\ntext\nnext\n", "Saved,today\nid,text\n1,a\n"])
def test_a_title_that_could_be_the_header_is_named(save, content):
    with pytest.raises(DataError, match="If line 2 is the header, put an empty row above it"):
        read(save("a.csv", content))


@pytest.mark.parametrize("delimiter", ",;|\t")
def test_a_file_laid_out_with_spaces_reads_as_the_clean_one(save, delimiter):
    clean = 'id~text\n1~a b\n2~"c, ""d""\ne"\n3~" f"\n'
    wanted = [("1", "a b"), ("2", 'c, "d"\ne'), ("3", " f")]
    assert pairs(save("a.csv", clean.replace("~", delimiter))) == wanted
    assert pairs(save("b.csv", clean.replace("~", f"{delimiter} "))) == wanted
    assert pairs(save("c.csv", f"id{delimiter}text\n1{delimiter} a\n")) == [("1", " a")]


def test_one_column_has_no_delimiter(save):
    rows = read(save("a.csv", 'text\na, b; c\n\n"d, ""e"""\n""\n'))
    assert [row.text for row in rows] == ["a, b; c", 'd, "e"', ""]


@pytest.mark.parametrize("last", [b"3,c", b'3,"c"'])
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"2,b,c", "found 3 cells, expected 2"),
        (b"2", "found 1 cells"),
        (b"2,caf\xe9", "not valid UTF-8"),
        (b'2,"open', "a quote is not closed"),
        (b'2,"a" b', "a quote is not closed"),
    ],
)
def test_a_bad_csv_line_spoils_only_its_row(save, line, cause, last):
    first, (id, error), *rest = pairs(save("a.csv", b'id,text\n1,"a\n"\n' + line + b"\n9,z\n" + last))
    assert (first, id, rest) == (("1", "a\n"), "2", [("9", "z"), ("3", "c")])
    assert error.startswith(f"line 4: {cause}")


@pytest.mark.parametrize(
    "texts",
    [
        ['"Hi," she said', '"Whole"'],
        ['"Open', "plain"],
        ['"Open', 'a 5" disk', '"Go', 'on"'],
        ['a "b"', '"c"'],
    ],
)
def test_bare_quotes_in_a_tsv_are_text(save, texts):
    content = "id\ttext\n" + "".join(f"1\t{text}\n" for text in texts)
    assert pairs(save("a.tsv", content)) == [("1", text) for text in texts]


@pytest.mark.parametrize("before", ["", '0\t"say ""hi"""\n' * 30_000], ids=["alone", "quoted"])
@pytest.mark.parametrize("gap", ["", "\n"])
def test_two_stray_quotes_in_a_tsv_do_not_swallow_rows(save, before, gap):
    content = f'id\ttext\n{before}1\t"Hello\n{gap}2\tplain\n3\tsize 5"\n4\tx\n'
    (id, error), *rest = pairs(save("a.tsv", content))[-4:]
    assert (id, rest) == ("1", [("2", "plain"), ("3", 'size 5"'), ("4", "x")])
    assert "each looks like a whole row" in error


def test_a_quoted_tsv_cell_may_outrun_the_sample(save):
    text = 'say "hi"\n' * 40_000
    assert pairs(save("a.tsv", encode([{"id": "1", "text": text}], "tsv"))) == [("1", text)]


def test_text_files(save):
    content = "\ufeff a\u2028b\x0cc\rd \r\n\r\ne\n"
    assert pairs(save("a.txt", content)) == [(None, content[1:])]
    assert [(r.row, r.text) for r in read(save("a.txt", content, lines=True))] == [
        (0, " a\u2028b\x0cc\rd "),
        (1, "e"),
    ]
    assert [row.text for row in read(save("a.txt", b"a\n\xff\nb", lines=True))] == ["a", None, "b"]
    assert pairs(save("a.txt", b"\xff")) == [(None, formats.NOT_UTF8)]
    with pytest.raises(DataError, match="no field 'c'"):
        read(save("a.txt", "a"), context="c")


def test_empty_files(save):
    assert pairs(save("a.txt", "")) == [(None, "")]
    for name, content in [("a.jsonl", ""), ("a.json", "[ ]"), ("a.csv", "\n"), ("a.csv", "id,text")]:
        assert read(save(name, content)) == []


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_wide_encodings_are_named(save, encoding):
    with pytest.raises(DataError, match="UTF-16 or UTF-32"):
        read(save("a.csv", "id,text\n1,a\n".encode(encoding)))


@pytest.mark.parametrize("count", [100, 20_000])
@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv.gz", "a.jsonl.zst", "a.parquet"])
def test_done_follows_the_rows(save, name, count):
    _, format, *suffix = name.split(".")
    content = encode(numbered(count), format)
    done = [row.done for row in read(save(name, COMPRESS[suffix[0]](content) if suffix else content))]
    assert done == sorted(done)
    assert max(abs(share - (i + 1) / count) for i, share in enumerate(done)) < 0.2
    assert 0.98 < done[-1] <= 1


def test_parquet_values(save):
    raw = pa.array([b"a", b"\xff", None])
    source = save("a.parquet", parquet(pa.table({"id": [1, 2, 3], "text": raw, "a.b": [[1], [], [2, 3]]})))
    assert pairs(source) == [(1, "a"), (2, formats.NOT_UTF8), (3, "field 'text' is missing or null")]
    assert [row.text for row in read(source, text="a.b")] == [[1], [], [2, 3]]


@pytest.mark.parametrize("format", ["parquet", "csv"])
def test_tables_on_standard_input(monkeypatch, format):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(encode(numbered(2), format))))
    assert pairs(find_sources(["-"], format=format)[0]) == [("0", "text 0"), ("1", "text 7919")]


@every_table
def test_a_stream_is_checked_as_it_is_copied(monkeypatch, tmp_path, format):
    content = encode(numbered(50_000), format)
    [stream] = find_sources(["-"], format=format)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    with pytest.raises(DataError, match="no field 'x'"):
        spool_checked(stream, tmp_path / "copy", Fields(text="x"))
    assert format in ("parquet", "arrow") or sys.stdin.buffer.tell() < len(content) / 2
    sys.stdin.buffer.seek(0)
    assert spool_checked(stream, tmp_path / "copy", Fields()).local_path.read_bytes() == content


@pytest.mark.parametrize("format", ["jsonl", "json", "parquet", "arrow"])
def test_dotted_names_lead_into_nested_fields(save, format):
    records = [{"Doc": {"text": "a", "meta": {"n": 1}}, "doc.id": "flat"}, {"Doc": None, "doc.id": "x"}]
    source = save(f"a.{format}", encode(records, format))
    first, second = read(source, text="doc.text", id="doc.id", keep=("doc.meta.n",))
    assert (first.text, first.id, first.kept) == ("a", "flat", {"doc.meta.n": 1})
    assert "field 'doc.text' is missing or null" in second.error
    with pytest.raises(DataError, match=r"no field 'doc\.body'.*'Doc\.text'"):
        read(source, text="doc.body")


@pytest.mark.parametrize("format", ["jsonl", "parquet"])
def test_a_conversation_is_read_as_its_text(save, format):
    ask, answer = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}
    chats = [[ask, answer], [ask], [{"role": "robot", "content": "x"}]]
    source = save(f"a.{format}", encode([{"messages": chat, "reply": " No"} for chat in chats], format))
    whole, asked, bad = read(source)
    assert (whole.text, asked.text, "role 'robot'" in bad.error) == (
        "User: Hi\n\nAssistant: Yes?",
        "User: Hi",
        True,
    )
    assert read(source, text="reply", context="messages")[1].context == "User: Hi\n\nAssistant:"


@pytest.mark.parametrize("format", ["jsonl", "parquet"])
def test_a_context_and_a_text_of_messages_are_one_conversation(save, format):
    ask, answer = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}
    halves = [([ask], [answer]), ([ask, answer], [ask, answer]), ([ask], [ask])]
    source = save(f"a.{format}", encode([{"prompt": a, "completion": b} for a, b in halves], format))
    assert [(row.context, row.text) for row in read(source, text="completion", context="prompt")] == [
        ("User: Hi\n\nAssistant:", " Yes?"),
        ("User: Hi\n\nAssistant: Yes?", "\n\nUser: Hi\n\nAssistant: Yes?"),
        ("User: Hi\n\n", "User: Hi"),
    ]


@pytest.mark.parametrize("format", ["jsonl", "parquet"])
def test_a_conversation_has_its_own_tools_and_arguments(save, format):
    assert [row.text for row in read(save(f"a.{format}", encode(CALLING, format)))] == CALLING_TEXTS


@every_table
def test_folders_named_key_equals_value_are_columns(save, tmp_path, format):
    (tmp_path / (folder := "lang=pt%2FBR/year=__HIVE_DEFAULT_PARTITION__")).mkdir(parents=True)
    source = save(f"{folder}/a.{format}", encode([{"id": "1", "text": "a"}], format))
    assert read(source, keep=("lang", "year"))[0].kept == {"lang": "pt/BR", "year": None}
    assert read(source, keep_all=True)[0].kept == {"text": "a", "lang": "pt/BR", "year": None}


@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])
def test_both_forms_of_arrow_are_read_from_any_row_or_refused_if_cut(save, new):
    table, sink = pa.Table.from_pylist(numbered(9)), io.BytesIO()
    with new(sink, table.schema) as writer:
        writer.write_table(table, 4)
    source = save("a.arrow", sink.getvalue())
    assert [(row.row, row.id) for row in read_rows(source, Fields(), 5)] == [(i, str(i)) for i in range(5, 9)]
    with pytest.raises(DataError, match=r"a\.arrow is truncated"):
        read(save("a.arrow", sink.getvalue()[:-30]))


def test_lambada(data):
    path = data / "text" / "lambada_test.jsonl"
    expected = [json.loads(line)["text"] for line in path.read_bytes().splitlines()]
    assert [row.text for row in read(find_sources([path])[0])] == expected


@pytest.mark.parametrize("text", ["BZh", "BZh9 is how bzip2 begins"])
def test_text_that_begins_as_bzip2_does_is_text(save, text):
    assert [row.text for row in read(save("a.txt", text))] == [text]
    for each in (text, ""):
        assert [row.text for row in read(save("b.txt", COMPRESS["bz2"](each.encode())))] == [each]
