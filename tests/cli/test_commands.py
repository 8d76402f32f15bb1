"""The command line, in processes of its own."""

import gzip
import json
import os
import random
import signal
import subprocess
import sys

import pyarrow.parquet as pq
import pytest

import rwkv_jax as rj

# A test run in the background ignores Ctrl-C, and so would its children.
# Python also drops a Ctrl-C that comes during a collector's callback, and JAX has one.
INTERRUPTIBLE = (
    sys.executable,
    "-c",
    "import gc, signal as s, rwkv_jax.cli as cli\n"
    "gc.disable(); s.signal(s.SIGINT, s.default_int_handler); cli.main()",
)


def run(*arguments, status=0, **options):
    command = [sys.executable, "-m", "rwkv_jax", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr
    return result


def test_help_and_import_do_not_load_jax():
    result = run("score", "--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert "--token-logprobs" in result.stdout
    assert " jax\n" not in result.stderr


def test_every_public_name_exists_and_importing_it_touches_no_device():
    # With a platform that does not exist, any use of a device raises.
    code = "from rwkv_jax import *; import rwkv_jax.cli, rwkv_jax.integrations.rwkv, rwkv_jax.serving.server"
    environment = os.environ | {"JAX_PLATFORMS": "absent"}
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
    assert not hasattr(rj, "nothing")


def test_score_writes_resumes_and_keeps_its_compilations(tmp_path, lm, checkpoint, monkeypatch, invoke):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)
    (tmp_path / "in.txt").write_text("one\n\ntwo\n")
    command = "score", tmp_path / "in.txt", "--lines", "-w", checkpoint, "-o", tmp_path / "s.parquet"
    result = run(*command, "--dtype=bfloat16", env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)})
    assert result.stdout == ""
    assert all(part in result.stderr for part in ("2 rows", "6 tokens", "perplexity", "bits a byte", "mode "))
    logprobs = pq.read_table(tmp_path / "s.parquet")["logprob"].to_pylist()
    assert logprobs == pytest.approx(lm.score(["one", "two"]).logprob, rel=0.02)
    assert sys.platform != "linux" or any((tmp_path / "rwkv-jax/programs").iterdir())
    # Without --dtype a job keeps the one that it began with, as it must on another kind of device.
    assert "bfloat16; already finished" in invoke(*command).stderr
    with pytest.raises(rj.RWKVError, match=r"dtype \(was bfloat16, now float32\)"):
        invoke(*command, "--dtype=float32")


def test_standard_input_and_the_status_of_failed_rows(tmp_path, lm, checkpoint):
    command, text = ("score", "-", "-m", checkpoint, "--dtype=float32"), '{"text": "one"}\n{oops\n'
    rows = [json.loads(line) for line in run(*command, input=text, status=3).stdout.splitlines()]
    assert rows[0]["logprob"] == pytest.approx(lm.score("one").logprob[0], abs=1e-4)
    assert "line 2" in rows[1]["error"]
    run(*command, "-o", tmp_path / "s.jsonl", input=text, status=3)
    assert [json.loads(line) for line in (tmp_path / "s.jsonl").read_text().splitlines()] == rows
    assert (
        "content of the input -" in run(*command, "-o", tmp_path / "s.jsonl", input=text * 2, status=2).stderr
    )


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_ctrl_c_while_standard_input_is_idle(checkpoint, compress):
    command = [*INTERRUPTIBLE, "score", "-", "-m", checkpoint]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    # More than a pipe holds, so once it is written the reader has begun. The line has no end, so it waits.
    content = compress(b'"' + random.Random(0).randbytes(200_000).hex().encode())
    with subprocess.Popen(command, **pipes) as process:
        process.stdin.write(content)
        process.stdin.flush()
        process.send_signal(signal.SIGINT)
        assert (process.wait(120), process.stderr.read().strip()) == (130, b"")


def test_a_wrong_field_stops_an_open_stream_and_leaves_nothing(tmp_path, checkpoint):
    command = [sys.executable, "-m", "rwkv_jax", "score", "-", "-m", checkpoint, "-o", tmp_path / "s.csv"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, bufsize=0) as process:
        with pytest.raises(BrokenPipeError):
            for _ in range(100):
                process.stdin.write(b'{"body": "a"}\n' * 10_000)
        assert process.wait(120) == 2
        assert b"fields found: 'body'" in process.stderr.read()
    assert not list(tmp_path.iterdir())


def test_a_wrong_field_stops_before_the_model_is_looked_for(tmp_path):
    (tmp_path / "in.csv").write_text("title,body\na,b\n")
    result = run("score", tmp_path / "in.csv", "-m", tmp_path / "absent.pth", status=2)
    assert result.stderr.startswith("Error: ")
    assert "'title', 'body'" in result.stderr


def test_convert_then_info(tmp_path, checkpoint, invoke):
    invoke("convert", checkpoint, tmp_path / "m.safetensors")
    lines = dict(
        line.split(maxsplit=1) for line in run("info", "-m", tmp_path / "m.safetensors").stdout.splitlines()
    )
    assert lines["shape"] == "2 layers, width 32, 2 heads of 16, feed-forward 96"
    assert lines["tokenizer"] == "bytes"
    assert "the kernel needs" in lines["mode"]
    assert "rwkv7-world-0.1b" in invoke("info").stdout
