"""`filter` and `report`, against pandas."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rwkv_jax as rj
from rwkv_jax.jobs.filtering import choice, copying
from rwkv_jax.jobs.table_job import TableJob
from tests.data.samples import COMPRESS, encode
from tests.jobs.test_files import LANES, TYPED, jsonl, read
from tests.snapshots.samples import FROZEN

ROWS = [{"id": f"d{i}", "text": f"Row {i**5:x}, é. " * (i % 4), "lang": "ab"[i % 2]} for i in range(40)]


@pytest.fixture(scope="module")
def scored(tmp_path_factory, lm, other_lm):
    """Files of five formats, with blank and bad lines, an empty file and empty texts, and their scores."""
    folder = tmp_path_factory.mktemp("scored")
    (corpus := folder / "corpus").mkdir()
    lines = b"\n" + encode(ROWS[:5], "jsonl") + b"{oops\r\n \n" + encode(ROWS[5:10], "jsonl").rstrip()
    (corpus / "0.jsonl.xz").write_bytes(COMPRESS["xz"](lines))
    (corpus / "1.jsonl").touch()
    for number, format in enumerate(("parquet", "csv", "json")):
        (corpus / f"2{number}.{format}").write_bytes(encode(ROWS[10 * number + 10 :][:10], format))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for name in ("s.parquet", "s.jsonl.gz", "s.csv", "parts"):
            lm.score_files("corpus", name, keep_fields="lang", **LANES)
        other_lm.score_files("corpus", "other.parquet", **LANES)
    return folder


def frame(path):
    return pandas.read_parquet(path).dropna(subset="id").set_index("id")


def rows_with(ids):
    return [row for row in ROWS if row["id"] in set(ids)]


@pytest.mark.parametrize(
    ("scores", "out"),
    [
        ("s.parquet", "o.jsonl"),
        ("s.jsonl.gz", "o.parquet"),
        ("s.csv", "o.jsonl.zst"),
        ("parts", "o"),
        ("parts", "o.csv"),
    ],
)
def test_the_best_rows_are_written_whole_and_in_order(scored, tmp_path, scores, out):
    done = rj.filter_files(scored / scores, tmp_path / out, best=0.4)
    best = frame(scored / "s.parquet").bits_per_byte.dropna().nsmallest(12)
    assert read(tmp_path / out) == rows_with(best.index)
    assert (done.rows, done.kept, done.unscored, done.cutoff) == (41, 12, 11, pytest.approx(best.max()))
    assert not list(tmp_path.rglob("*partial*"))


def test_bounds_columns_directions_and_two_models(scored, tmp_path):
    own, other = frame(scored / "s.parquet"), frame(scored / "other.parquet")
    gain = (own.bits_per_byte - other.bits_per_byte).dropna()
    within = own[own.n_tokens.between(20, 40)]
    for options, wanted in [
        ({"by": "n_tokens", "min": 20, "max": 40}, within),
        (
            {"by": "n_tokens", "min": 20, "max": 40, "best": 0.5},
            within.n_tokens.nsmallest(round(len(within) / 2)),
        ),
        ({"by": "n_tokens", "max": 0}, own[own.n_tokens == 0]),  # The bad line has no tokens either.
        ({"by": "logprob", "best": 0.5}, own.logprob.nlargest(20)),
        ({"by": "perplexity", "best": 0.1, "highest": True}, own.perplexity.nlargest(3)),
        ({"against": scored / "other.parquet", "best": 0.2}, gain.nsmallest(6)),
        ({"against": scored / "other.parquet", "min": gain.median()}, gain[gain >= gain.median()]),
        ({"max": -1}, own[:0]),
    ]:
        rj.filter_files(scored / "s.parquet", tmp_path / "o.parquet", overwrite=True, **options)
        assert read(tmp_path / "o.parquet") == rows_with(wanted.index), options


@given(st.lists(st.floats() | st.sampled_from([0.0, 1.0]), max_size=30), st.floats(0.01, 1))
def test_the_cutoff_is_that_of_a_sort(values, share):
    costs = np.array(values, float) + 0.0
    limit, ties = choice._limit(lambda: iter(np.array_split(costs, 3)), share)
    ordered = np.sort(costs[~np.isnan(costs)])
    best = ordered[: int(share * len(ordered) + 0.5)]
    assert (limit, ties) == ((best[-1], (best == best[-1]).sum()) if len(best) else (-np.inf, 0))


def test_lines_and_types_are_copied_exactly_and_partitions_are_kept(tmp_path, lm):
    line = b'{"text":"\xc3\xa9",  "n": 1.0000000000000000001, "a": 1, "a": 2}\n'
    (tmp_path / "a.jsonl").write_bytes(line)
    table = pa.table({key: pa.array([value, None], kind) for key, (value, kind) in TYPED.items()})
    table = table.append_column("text", [["a", "b"]])
    (tmp_path / "in/lang=en").mkdir(parents=True)
    pq.write_table(table, tmp_path / "in/lang=en/0.parquet")
    for source, out in (("a.jsonl", "o.jsonl"), ("in", "o.parquet")):
        lm.score_files(tmp_path / source, tmp_path / "s.csv", overwrite=True, **LANES)
        rj.filter_files(tmp_path / "s.csv", tmp_path / out, best=1)
    assert (tmp_path / "o.jsonl").read_bytes() == line
    assert pq.read_table(tmp_path / "o.parquet").equals(table.append_column("lang", [["en", "en"]]))


def test_views_of_text_are_copied_and_times_of_two_units_stay_times(tmp_path, lm):
    view, words = pa.string_view(), ["a", "a b c d e f g h", "a b"]
    table = pa.table(
        {
            "text": pa.array(words, view),
            "tags": pa.array([[{"name": word}] for word in words], pa.large_list(pa.struct({"name": view}))),
            "kind": pa.DictionaryArray.from_arrays([0, 1, 0], pa.array(["x", "y"], view)),
        }
    )
    for unit in ("ns", "us"):
        timed = table.append_column("time", pa.array([0, 1000, 2000], pa.timestamp(unit)))
        with pa.ipc.new_file(tmp_path / f"{unit}.arrow", timed.schema) as writer:
            writer.write(timed)
    lm.score_files(tmp_path / "*.arrow", tmp_path / "s.parquet", keep_all=True, **LANES)
    rj.filter_files(tmp_path / "s.parquet", tmp_path / "o.parquet", by="n_bytes", max=3)
    chosen = pq.read_table(tmp_path / "o.parquet")
    assert chosen.drop_columns("time").to_pylist() == table.to_pylist()[::2] * 2
    assert chosen["time"].to_numpy().astype(int).tolist() == [0, 2000, 0, 2_000_000]


def test_categories_keep_nothing_of_a_dropped_row(tmp_path, lm):
    names = pa.array(["kept", "dropped"]).dictionary_encode()
    grades = pa.DictionaryArray.from_arrays([1, 0], ["low", "high"], ordered=True)
    nested = pa.ListArray.from_arrays([0, 1, 2], pa.StructArray.from_arrays([names], ["name"]))
    table = pa.table({"text": ["a", "a b c d"], "user": names, "tags": nested, "grade": grades})
    pq.write_table(table, tmp_path / "a.parquet")
    lm.score_files(tmp_path / "a.parquet", tmp_path / "s.parquet", **LANES)
    rj.filter_files(tmp_path / "s.parquet", tmp_path / "o.parquet", by="n_bytes", max=3)
    chosen = pq.read_table(tmp_path / "o.parquet")
    assert (chosen.schema.types, chosen.to_pylist()) == (
        pq.read_schema(tmp_path / "a.parquet").types,
        table.to_pylist()[:1],
    )
    assert "dropped" not in str(chosen)
    assert chosen["grade"].chunk(0).dictionary.to_pylist() == ["low", "high"]


@pytest.mark.parametrize("name", ["s.parquet", "s.csv", "s.jsonl"])
def test_a_dotted_name_leads_into_a_kept_object_whose_keys_differ(tmp_path, lm, name):
    metas = [{"stars": 1}, {"stars": 5, "license": "mit"}, {}, None, {"stars": 2.5}]
    rows = [{"text": "a", "meta": meta} for meta in metas]
    lm.score_files(jsonl(tmp_path / "a.jsonl", rows), tmp_path / name, keep_fields="meta", **LANES)
    assert rj.filter_files(tmp_path / name, tmp_path / "o.jsonl", by="meta.stars", min=2).unscored == 2
    assert read(tmp_path / "o.jsonl") == [rows[1], rows[4]]
    with pytest.raises(rj.RWKVError, match=r"meta\.star'"):
        rj.filter_files(tmp_path / name, tmp_path / "new.jsonl", by="meta.star", min=2)


def test_sorted_scores_are_refused(scored, tmp_path):
    pq.write_table(pq.read_table(scored / "s.parquet").sort_by("logprob"), tmp_path / "s.parquet")
    with pytest.raises(rj.RWKVError, match="has been reordered"):
        rj.filter_files(tmp_path / "s.parquet", tmp_path / "o.jsonl", best=1, inputs=scored / "corpus")


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_a_shard_with_no_rows_has_its_columns_and_is_finished(tmp_path, lm, suffix):
    source, out = jsonl(tmp_path / "a.jsonl", ROWS[:1]), tmp_path / f"s.{suffix}"
    for _ in range(2):
        assert lm.score_files(source, out, shard=(1, 2), **LANES).rows == 0
    assert "bits_per_byte" in getattr(pandas, f"read_{suffix}")(out)
    assert rj.filter_files(out, tmp_path / "o.jsonl", best=1).kept == 0


@pytest.mark.parametrize("format", ["jsonl", "json"])
def test_keeping_no_row_keeps_the_columns(tmp_path, lm, format):
    (source := tmp_path / f"a.{format}").write_bytes(encode([{"n": 1, "text": "One."}], format))
    lm.score_files(source, scores := tmp_path / "s.parquet", **LANES)
    for name in ("o.parquet", "o.csv"):
        assert rj.filter_files(scores, tmp_path / name, max=-1).kept == 0
    assert pq.read_schema(tmp_path / "o.parquet") == pa.schema({"n": pa.int64(), "text": pa.string()})
    assert (tmp_path / "o.csv").read_bytes() == b"n,text\r\n"


def test_a_field_that_is_not_text_is_copied_or_named(tmp_path, lm):
    source = jsonl(tmp_path / "a.jsonl", [{"text": "a", "title": "\ud800"}])
    lm.score_files(source, tmp_path / "s.csv", **LANES)
    with pytest.raises(rj.RWKVError, match="Write JSON Lines"):
        rj.filter_files(tmp_path / "s.csv", tmp_path / "o.parquet", best=1)
    rj.filter_files(tmp_path / "s.csv", tmp_path / "o.jsonl", best=1)
    assert (tmp_path / "o.jsonl").read_bytes() == source.read_bytes()


def test_it_resumes_and_refuses_another_rule(scored, tmp_path, monkeypatch):
    def stopping(*arguments, add=TableJob.add, **notes):
        add(*arguments, **notes)
        if arguments[1][1] > (2, 0):
            raise KeyboardInterrupt

    scores, out = scored / "s.parquet", tmp_path / "o.parquet"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(copying, "SAVE_EVERY_SECONDS", 0)
        patch.setattr(copying, "_BATCH_ROWS", 3)
        patch.setattr(TableJob, "add", stopping)
        rj.filter_files(scores, out, best=1)
    with pytest.raises(rj.RWKVError, match=r"best \(was 1.0, now 0.5\)"):
        rj.filter_files(scores, out, best=0.5)
    assert 0 < rj.filter_files(scores, out, best=1).resumed_rows < 30
    assert read(out) == [row for row in ROWS if row["text"]]
    assert rj.filter_files(scores, out, best=1).resumed_rows == 30


def test_inputs_are_found_after_a_move_and_refused_after_a_change(scored, tmp_path):
    moved = Path(shutil.copytree(scored, tmp_path / "moved"))
    (moved / "corpus").rename(tmp_path / "elsewhere")
    with pytest.raises(rj.RWKVError, match=r"Cannot find the inputs.*--inputs"):
        rj.filter_files(moved / "s.parquet", tmp_path / "o.jsonl", best=1)
    assert (
        rj.filter_files(moved / "s.parquet", tmp_path / "o.jsonl", best=1, inputs=tmp_path / "elsewhere").kept
        == 30
    )
    file = (tmp_path / "elsewhere").rename(moved / "corpus") / "21.csv"
    file.write_bytes(file.read_bytes().replace(b"Row", b"Raw"))
    with pytest.raises(rj.RWKVError, match=r"content of the input corpus/21\.csv"):
        rj.filter_files(moved / "s.parquet", tmp_path / "new.jsonl", best=1)
    assert not list(tmp_path.glob("new*"))


def test_more_inputs_than_the_record_lists_and_a_shard_of_them(tmp_path, lm, monkeypatch):
    for module in ("record", "outputs"):
        monkeypatch.setattr(f"rwkv_jax.jobs.{module}.LISTED_INPUTS", 2)
    (tmp_path / "in").mkdir()
    for number in range(3):
        jsonl(tmp_path / "in" / f"{number}.jsonl", [row | {"text": "a"} for row in ROWS[13 * number :][:13]])
    for index in range(2):
        lm.score_files(tmp_path / "in", tmp_path / f"s{index}.parquet", shard=(index, 2), **LANES)
        rj.filter_files(tmp_path / f"s{index}.parquet", tmp_path / f"o{index}.jsonl", best=1)
    assert [row["id"] for i in range(2) for row in read(tmp_path / f"o{i}.jsonl")] == [
        f"d{i}" for i in range(39)
    ]
    with pytest.raises(rj.RWKVError, match=r"shard \(was 0/2, now 1/2\)"):
        rj.filter_files(tmp_path / "s1.parquet", tmp_path / "o0.jsonl", best=1)
    with pytest.raises(rj.RWKVError, match="are of other rows"):
        rj.filter_files(tmp_path / "s0.parquet", tmp_path / "o.csv", best=1, against=tmp_path / "s1.parquet")
    jsonl(tmp_path / "in" / "2.jsonl", ROWS)
    with pytest.raises(rj.RWKVError, match="after the first 2"):
        rj.filter_files(tmp_path / "s0.parquet", tmp_path / "o.csv", best=1)


@pytest.mark.parametrize("name", ["finished.parquet", "finished.jsonl"])
def test_scores_in_format_1_are_filtered(tmp_path, monkeypatch, name):
    monkeypatch.chdir(FROZEN / "jobs-v1")
    rj.filter_files(name, tmp_path / "o.jsonl", by="n_tokens", min=0)
    assert read(tmp_path / "o.jsonl") == list(map(json.loads, Path("input.jsonl").read_text().splitlines()))


@pytest.mark.parametrize("name", ["chosen.jsonl", "choosing.parquet"])
def test_a_stored_filter_job_opens(tmp_path, name):
    folder = Path(shutil.copytree(FROZEN / "jobs-v2", tmp_path / "jobs"))
    assert rj.filter_files(folder / "finished", folder / name, best=0.5).resumed_rows == 2
    best = pandas.read_parquet(folder / "finished").bits_per_byte.nsmallest(2).index
    assert [row["text"] for row in read(folder / name)] == [
        read(folder / "input.jsonl")[i]["text"] for i in sorted(best)
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["s.parquet", "-o", "o.csv"], "Say which rows"),
        (["s.parquet", "-o", "o.csv", "--best=25"], "such as 0.25"),
        (["s.parquet", "-o", "o.csv", "--min=2", "--max=1"], "above `max`"),
        (["s.parquet", "-o", "o.csv", "--best=1", "--by=lang"], "does not hold numbers"),
        (["s.csv", "-o", "o.csv", "--best=1", "--by=bits"], "fields found.*'bits_per_byte'"),
        (["s.parquet", "-o", "s.parquet", "--best=1", "--overwrite"], "would replace the scores"),
        (["s.parquet", "-o", "corpus/21.csv", "--best=1", "--overwrite"], "would replace the input"),
        (["corpus/20.parquet", "-o", "o.csv", "--best=1"], "not the whole, unaltered output"),
    ],
)
def test_mistakes_are_named(scored, invoke, monkeypatch, arguments, message):
    monkeypatch.chdir(scored)
    with pytest.raises(rj.RWKVError, match=message):
        invoke("filter", *arguments)
    assert not list(scored.glob("o.*"))


@pytest.mark.parametrize("name", ["s.parquet", "s.csv"])
def test_the_report_has_the_distribution_the_groups_and_both_ends(scored, invoke, name):
    own = frame(scored / "s.parquet")
    text = invoke("report", scored / name, "--group=lang", "--rows=1", "--plot=p.png").stdout
    lines, values = [line.split() for line in text.splitlines()], own.bits_per_byte
    assert "41 rows, 1 failed, 30 with a value" in text
    assert f"50% {values.median():.4g}," in text
    assert sum(int(line[-2]) for line in lines if line and line[-1].startswith("#")) == 30
    for lang, group in values.groupby(own.lang):
        (line,) = [line for line in lines if line[:1] == [lang]]
        assert list(map(float, line[1:])) == pytest.approx([20, *group.quantile([0.1, 0.5, 0.9])], rel=1e-4)
    for part, id in zip(
        text.split("Best")[1].split("Worst"), (values.idxmin(), values.idxmax()), strict=True
    ):
        assert (f"id {id}\n" in part, rows_with([id])[0]["text"] in part) == (True, True)
    assert Path("p.png").read_bytes().startswith(b"\x89PNG")
    assert "corpus/21.csv " in invoke("report", scored / name).stdout
