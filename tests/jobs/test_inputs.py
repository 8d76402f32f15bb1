"""Inputs that change, that lie among other files, or that have secrets in their URLs."""

import base64
import http.server
import threading
import traceback

import fsspec
import pytest

import rwkv_jax as rj
from rwkv_jax.data import ranges
from rwkv_jax.data.finding import find_sources
from rwkv_jax.jobs.inputs import Inputs
from rwkv_jax.jobs.scoring import worker
from rwkv_jax.jobs.table_job import TableJob
from tests.jobs.test_files import LANES, jsonl, read

ROWS = [{"id": i, "text": f"Row {i}. " * 5} for i in range(12)]


@pytest.mark.parametrize("options", [{"out": "s.parquet"}, {"out": "parts", "shard": "0/1"}, {"out": None}])
@pytest.mark.parametrize("how", ["in place", "by renaming"])
def test_an_input_that_is_replaced_while_the_job_runs_is_refused(tmp_path, lm, monkeypatch, options, how):
    monkeypatch.chdir(tmp_path)
    first, second = jsonl(tmp_path / "a.jsonl", ROWS[:6]), jsonl(tmp_path / "b.jsonl", ROWS[6:])
    read_rows = ranges.read_rows

    def replacing(source, *arguments):
        if source.name == str(second):
            jsonl(second, ROWS[6:9]) if how == "in place" else jsonl(tmp_path / "c", ROWS[6:9]).replace(
                second
            )
        return read_rows(source, *arguments)

    with monkeypatch.context() as patch, pytest.raises(rj.RWKVError, match=r"b\.jsonl changed while"):
        patch.setattr(ranges, "read_rows", replacing)
        lm.score_files([first, second], **options, **LANES)
    assert not list(tmp_path.rglob("*.parquet"))
    assert lm.score_files([first, jsonl(second, ROWS[6:])], **options, **LANES).rows == 12


def test_a_file_that_changes_before_its_turn_is_refused(tmp_path):
    inputs = Inputs(find_sources([jsonl(tmp_path / "a.jsonl", ROWS)]))
    jsonl(tmp_path / "a.jsonl", ROWS[:3])
    with pytest.raises(rj.RWKVError, match="changed while"):
        inputs.version(0)


def test_a_renamed_partition_is_refused_if_the_scores_keep_it(tmp_path, lm):
    (tmp_path / "in/lang=en").mkdir(parents=True)
    jsonl(tmp_path / "in/lang=en/0.jsonl", [{"text": "a"}])
    lm.score_files(tmp_path / "in", tmp_path / "kept.csv", keep_fields="lang", **LANES)
    lm.score_files(tmp_path / "in", tmp_path / "plain.csv", **LANES)
    (tmp_path / "in/lang=en").rename(tmp_path / "in/lang=fr")
    assert lm.score_files(tmp_path / "in", tmp_path / "plain.csv", **LANES).resumed_rows == 1
    with pytest.raises(rj.RWKVError, match=r"partition lang .*was en"):
        lm.score_files(tmp_path / "in", tmp_path / "kept.csv", keep_fields="lang", **LANES)


def test_earlier_outputs_beside_the_shards_are_not_read_but_a_curated_corpus_is(tmp_path, lm):
    (corpus := tmp_path / "corpus").mkdir()
    jsonl(corpus / "a.jsonl", ROWS)
    for name in ("s.jsonl", "s.parquet", "parts"):
        assert lm.score_files(corpus / "a.jsonl", corpus / name, keep_all=True, **LANES).rows == 12
    lm.score_files(corpus / "a.jsonl", corpus / "begun", shard="0/2", **LANES)
    for name in ("corpus/best.jsonl.gz", "corpus/best", "mix/best.jsonl"):
        rj.filter_files(corpus / "s.parquet", tmp_path / name, best=0.5)
    with pytest.warns(UserWarning, match=r"best\.jsonl\.gz \(an earlier output\)"):
        assert lm.score_files(corpus, tmp_path / "again.csv", **LANES).rows == 12
    rj.filter_files(corpus / "s.parquet", corpus / "best.parquet", best=0.5)
    rj.filter_files(corpus / "s.parquet", corpus / "best.jsonl", best=0.5)
    url = f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").put(str(corpus), url, recursive=True)
    for spelling in (url, f"{url}/*.jsonl", corpus / "*.jsonl"):  # A glob does not match the records.
        with pytest.warns(UserWarning, match="an earlier output"):
            assert [source.name.rpartition("/")[2] for source in find_sources([spelling])] == ["a.jsonl"]
    jsonl(tmp_path / "mix" / "more.jsonl", ROWS[:1])
    with pytest.warns(UserWarning, match="meta.json"):
        assert lm.score_files([corpus / "best", tmp_path / "mix"], tmp_path / "last.csv", **LANES).rows == 13


@pytest.fixture
def server(tmp_path, monkeypatch):
    """It serves one file to whoever has the password and the token that are in `server.secret`."""
    pytest.importorskip("aiohttp")
    body = jsonl(tmp_path / "served", ROWS).read_bytes()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            password = "Basic " + base64.b64encode(f"me:{server.secret}".encode()).decode()
            is_known = self.headers["Authorization"] == password and self.path.endswith(server.secret)
            self.send_response(200 if is_known else 403)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        server.url = lambda secret: (
            f"http://me:{secret}@127.0.0.1:{server.server_port}/a.jsonl?token={secret}"
        )
        yield server
        server.shutdown()


def test_no_secret_of_a_url_is_stored_or_printed_and_a_renewed_one_resumes(tmp_path, lm, server, monkeypatch):
    def assert_secret():
        assert not any(b"SECRET" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())

    def expiring(*arguments, add=TableJob.add, **notes):
        add(*arguments, **notes)
        server.secret = "SECRET2"

    out, server.secret = tmp_path / "s.jsonl", "SECRET1"
    with monkeypatch.context() as patch, pytest.raises(rj.RWKVError) as caught:
        patch.setattr(worker, "SAVE_EVERY_SECONDS", 0)
        patch.setattr(TableJob, "add", expiring)
        lm.score_files(server.url(first := server.secret), out, **LANES)
    assert first not in "".join(traceback.format_exception(caught.value))
    assert_secret()
    assert lm.score_files(server.url("SECRET2"), out, **LANES).resumed_rows > 0
    assert {row["file"] for row in read(out)} == {f"http://127.0.0.1:{server.server_port}/a.jsonl"}
    with pytest.raises(rj.RWKVError, match="need a password, name them with --inputs"):
        rj.filter_files(out, tmp_path / "best.jsonl", best=1)
    rj.filter_files(out, tmp_path / "best.jsonl", best=1, inputs=server.url("SECRET2"))
    assert read(tmp_path / "best.jsonl") == ROWS
    assert_secret()
