import io
import os
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import fsspec
import pytest
import xxhash

from rwkv_jax.data.finding import find_sources
from rwkv_jax.data.rows import Fields, check_fields, read_rows
from rwkv_jax.data.sources import digest, spool
from rwkv_jax.data.urls import explained, without_secrets
from rwkv_jax.errors import DataError

pytestmark = pytest.mark.filterwarnings("ignore:Skipped")
LINE = b'{"text": "a"}\n'
TREE = ["b.jsonl", "a é.CSV", "sub/c.ndjson.gz", "notes.md", ".x.jsonl", "_y.jsonl", "_tmp/z.jsonl"]


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in TREE:
        path = Path("corpus", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(LINE)
    return tmp_path / "corpus"


@pytest.fixture
def bucket():
    memory = fsspec.filesystem("memory")
    memory.pipe({f"/bucket/{name}": LINE for name in TREE})
    yield "memory://bucket"
    memory.rm("/bucket", recursive=True)


def names(*inputs, **options):
    return [source.name for source in find_sources(inputs, **options)]


def texts(source):
    return [row.text for row in read_rows(source, Fields())]


def test_a_folder_gives_its_known_files_sorted_and_as_spelled(corpus):
    assert [(s.name, s.format, s.compression, s.size, s.local_path) for s in find_sources(["./corpus/"])] == [
        ("./corpus/a é.CSV", "csv", None, 14, corpus / "a é.CSV"),
        ("./corpus/b.jsonl", "jsonl", None, 14, corpus / "b.jsonl"),
        ("./corpus/sub/c.ndjson.gz", "jsonl", "gz", 14, corpus / "sub/c.ndjson.gz"),
    ]


def test_arguments_keep_their_order_and_a_literal_path_beats_a_glob(corpus):
    Path("a1.jsonl").touch()
    assert names("a[1].jsonl") == ["a1.jsonl"]
    Path("a[1].jsonl").touch()
    found = names("corpus/**/*.gz", "a[1].jsonl", Path("corpus/_y.jsonl"))
    assert found == ["corpus/sub/c.ndjson.gz", "a[1].jsonl", "corpus/_y.jsonl"]


def test_the_home_folder_is_expanded_unless_the_name_exists(corpus, monkeypatch):
    monkeypatch.setenv("HOME", str(corpus))
    assert names("~/b.jsonl", "~/b*") == [str(corpus / "b.jsonl")] * 2
    Path("~").mkdir()
    Path("~/b.jsonl").touch()
    assert names("~/b.jsonl") == ["~/b.jsonl"]


def test_skip_applies_to_members_only(corpus):
    def skip(source):
        return source.local_path == corpus / "b.jsonl"

    assert names("corpus", skip=skip) == ["corpus/a é.CSV", "corpus/sub/c.ndjson.gz"]
    assert names("corpus/[ab]*", skip=skip) == ["corpus/a é.CSV"]
    assert names("corpus/b.jsonl", skip=skip) == ["corpus/b.jsonl"]


def test_linked_folders_are_followed_but_not_round_a_loop(corpus):
    Path("links").mkdir()
    Path("links/more").symlink_to(corpus / "sub")
    Path("links/loop").symlink_to(".")
    assert names("links") == ["links/more/c.ndjson.gz"]


@pytest.mark.parametrize("spelling", ["corpus", "corpus/**/*.jsonl"])
def test_each_shard_is_read_once_and_what_is_skipped_is_named(corpus, spelling):
    Path("corpus/LICENSE.txt").write_text("Free")
    Path("corpus/a-latest.jsonl").symlink_to("b.jsonl")
    Path("corpus/latest").symlink_to("sub")
    Path("corpus/sub/d.jsonl").touch()
    with pytest.warns(UserWarning) as caught:
        found = names(spelling)
    assert [name for name in found if name.endswith(("b.jsonl", "t.jsonl", "d.jsonl"))] == [
        "corpus/b.jsonl",
        "corpus/sub/d.jsonl",
    ]
    assert "corpus/a-latest.jsonl (the same file as corpus/b.jsonl)" in (said := str(caught[0].message))
    if spelling == "corpus":
        assert len(found) == 4
        assert all(f"corpus/{name} (" in said for name in ("LICENSE.txt", "notes.md", "_y.jsonl", "_tmp"))
    assert names("corpus/LICENSE.txt") == ["corpus/LICENSE.txt"]


def test_a_folder_that_datasets_saved_gives_its_rows_once(tmp_path):
    datasets = pytest.importorskip("datasets")
    datasets.Dataset.from_dict({"text": list("abc")}).save_to_disk(tmp_path / "saved", num_shards=2)
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: row | {"n": 1})  # It caches in that folder.
    assert list((tmp_path / "saved").glob("cache-*.arrow"))
    assert [text for source in find_sources([tmp_path / "saved"]) for text in texts(source)] == list("abc")


def test_format_and_lines_override_the_suffix(corpus):
    Path("a.txt").touch()
    assert [s.format for s in find_sources(["a.txt", "corpus/b.jsonl"], lines=True)] == ["lines", "jsonl"]
    assert [s.format for s in find_sources(["corpus/notes.md", "-"], format="txt")] == ["txt", "txt"]


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (["gone.jsonl"], {}, "no file or folder gone.jsonl"),
        (["memory://gone.jsonl"], {}, "no file or folder memory://gone.jsonl"),
        (["*.parquet"], {}, r"No input files match \*.parquet"),
        (["corpus/*"], {}, "format of corpus/notes.md"),
        (["nosuch://a.jsonl"], {}, "Protocol not known: nosuch"),
        (["-", "-"], {}, "only once"),
        ([""], {}, "name is empty"),
        (["corpus"], {"format": "xml"}, "no input format 'xml'"),
    ],
)
def test_unusable_inputs_are_named(corpus, inputs, options, message):
    with pytest.raises(DataError, match=message):
        find_sources(inputs, **options)


@pytest.mark.parametrize("scheme", ["memory", "file"])
def test_urls_expand_like_paths(corpus, bucket, scheme):
    url = bucket if scheme == "memory" else f"file://{corpus}"
    assert names(url + "/") == [f"{url}/a é.CSV", f"{url}/b.jsonl", f"{url}/sub/c.ndjson.gz"]
    assert names(f"{url}/s*/*.gz") == [f"{url}/sub/c.ndjson.gz"]
    [source] = find_sources([f"{url}/b.jsonl"])
    assert (source.name, source.size, texts(source)) == (f"{url}/b.jsonl", 14, ["a"])
    assert source.local_path == (None if scheme == "memory" else corpus / "b.jsonl")
    assert digest(source) == xxhash.xxh3_128_hexdigest(LINE)


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://me:p@ss@host:80/a b.jsonl?sig=x&y=/z#f", "https://host:80/a b.jsonl"),
        ("https://token@host/a@b.jsonl", "https://host/a@b.jsonl"),
        ("zip://a.jsonl::sftp://me:pass@host/a.zip", "zip://a.jsonl::sftp://host/a.zip"),
        ("abfs://box@account/a.jsonl?sig=x", "abfs://box@account/a.jsonl"),
        ("s3://KEY:se/cr+et@bucket/a.jsonl", "s3://bucket/a.jsonl"),
        ("http://host:80/@scope/a.jsonl", "http://host:80/@scope/a.jsonl"),
        ("file://C:/a@b.jsonl", "file://C:/a@b.jsonl"),
        ("s3://bucket/?/lang=en/a?.jsonl", "s3://bucket/?/lang=en/a?.jsonl"),
    ],
)
def test_only_the_secrets_of_a_url_are_removed(url, shown):
    assert without_secrets(url) == shown


def test_a_password_with_a_slash_is_not_quoted_from_a_driver():
    error = ValueError("Port could not be cast to integer value as 'hunter'")
    assert "hunter" not in explained(error, "ftp://me:hunter/two@host/a.jsonl")


def test_opening_depends_on_neither_the_name_nor_the_working_folder(corpus, monkeypatch):
    [source] = find_sources(["corpus/b.jsonl"])
    monkeypatch.chdir(corpus)
    assert texts(replace(source, name="-")) == ["a"]


def test_standard_input_is_spooled(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(LINE)))
    [stream] = find_sources(["-"])
    assert (stream.size, stream.local_path, stream.format) == (None, None, "jsonl")
    check_fields(stream, Fields())
    with pytest.raises(FileNotFoundError):
        spool(stream, tmp_path / "absent" / "copy")
    copy = spool(stream, tmp_path / "copy")
    assert (copy.name, copy.size, copy.local_path, texts(copy)) == ("-", 14, tmp_path / "copy", ["a"])
    assert digest(copy) == xxhash.xxh3_128_hexdigest(LINE)


def test_pipes_and_descriptors_are_streams(corpus):
    os.mkfifo("pipe")
    threading.Thread(target=Path("pipe").write_bytes, args=[LINE], daemon=True).start()
    with (corpus / "b.jsonl").open("rb") as file:
        for source in find_sources(["pipe", f"/dev/fd/{file.fileno()}"]):
            assert source.size is None
            assert [(row.text, row.done) for row in read_rows(source, Fields())] == [("a", 0.0)]


def test_reading_does_not_import_jax():
    code = "import sys, rwkv_jax.data.rows; print('jax' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[2]) == b"False\n"
