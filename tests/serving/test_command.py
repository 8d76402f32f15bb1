import contextlib
import importlib.util
import json
import logging
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from safetensors.numpy import save_file
from typer.testing import CliRunner
from websockets.exceptions import ConnectionClosed

import rwkv_jax as rj
from rwkv_jax import cli
from rwkv_jax.bench.latency import bench_turns
from rwkv_jax.bench.serve import bench_serve, soak
from rwkv_jax.serving.config import read_config
from rwkv_jax.serving.loading import load_served
from rwkv_jax.serving.server import bind
from tests.checkpoints.test_adapters import for_web_rwkv, trained
from tests.checks import assert_identical
from tests.snapshots.samples import FROZEN
from tests.test_docs import blocks

ROOT = Path(__file__).parents[2]
AXUM = """
[axum]
state_dump = "states"

[model]
path = '{model}'
max_batch_count = 2
max_state_size = 2
max_concurrency = 1
max_chunk_count = 16
max_infer_tokens = 256
preference = "HighPerformance"
adapter = 0
colour = "blue"

[tokenizer]
path = "vocab.json"
"""


def test_it_runs_on_axums_config_and_sigterm_leaves_every_dump_whole(checkpoint, lm, tmp_path, open_socket):
    (tmp_path / "config.toml").write_text(AXUM.format(model=checkpoint))
    (tmp_path / "vocab.json").write_text(json.dumps({byte + 1: [byte] for byte in range(255)}))
    patient = "import rwkv_jax.cli as cli, rwkv_jax.serving.server as s; s._GRACE_SECONDS = 300; cli.main()"
    command = [sys.executable, "-c", patient, "serve", "config.toml", "--port", "0"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        try:
            unknown, idle, serving = (process.stderr.readline() for _ in range(3))
            assert "unknown, and are ignored: model.colour." in unknown
            assert "no effect here: model.max_state_size, model.preference, model.adapter." in idle
            with open_socket(re.search(r"http://127\.0\.0\.1:\d+", serving)[0]) as ws:
                # So long a chain of rules overflows a stack of the usual size.
                chain = "".join(f"<{i}>::=<{i + 1}>" for i in range(10_000)) + "<10000>::='a'"
                grammar = {"type_id": "bnf_grammar", "params": {"grammar": chain, "start_nonterminal": "0"}}
                sampler = {"type_id": "nucleus", "params": {"top_p": 1, "temp": 1}}
                terminal = {"type_id": "lengthed", "params": {"length": 1}}
                parts = {"transformers": [[grammar]], "sampler": sampler, "terminal": terminal}
                ws("create_pipeline", {"id": "p", **parts})
                ws("create_state", {"id": "s"})
                for name in map(str, range(100)):
                    ws.send("dump_state", {"state_id": "s", "dump_id": name}, echo_id=name)
                replies = [ws.receive()]
                process.send_signal(signal.SIGTERM)
                with contextlib.suppress(ConnectionClosed):
                    while True:
                        replies.append(ws.receive())
            assert process.wait(300) == 0
            assert "Traceback" not in process.stderr.read()
        finally:
            process.kill()
    store = rj.SnapshotStore(tmp_path / "states" / "store")
    assert {reply["echo_id"] for reply in replies} <= store.keys()
    assert {(s.fingerprint, s.tokenizer.name) for s in store.values()} == {(lm.fingerprint, "vocab.json")}


def test_named_states_outlive_a_kill(checkpoint, lm, other_lm, launch, tmp_path):
    command = [sys.executable, "-m", "rwkv_jax", "serve", "-m", checkpoint, "--dtype=float32", "--port=0"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+", process.stderr.readline())[0]
            with httpx.Client(base_url=url, timeout=60, trust_env=False) as http:
                kept = [http.post("/v1/states", json={"id": name, "text": "A tale"}).json() for name in "ab"]
                http.delete("/v1/states/b")
        finally:
            process.kill()
    with launch(dumps=tmp_path / "states", is_warmed=False) as server:
        assert server.http.get("/v1/states").json()["data"] == kept[:1]
        reply = server.http.post("/v1/completions", json={"prompt": " of", "state": "a", "seed": 1}).json()
        assert reply["choices"][0]["text"] == lm.generate("A tale of", seed=1, max_tokens=16).text
    for options in ({"model": other_lm}, {"keep_states": False}):
        with launch(dumps=tmp_path / "states", is_warmed=False, **options) as server:
            assert server.http.get("/v1/states").json()["data"] == []


def test_two_servers_never_share_a_store(launch, tmp_path):
    def make(server, text):
        return server.http.post("/v1/states", json={"id": "a", "text": text})

    settings = {"dumps": tmp_path, "is_warmed": False}
    with launch(**settings) as second:
        with launch(**settings) as first:
            kept, refused = make(first, "First's").json(), make(second, "Second's")
            assert refused.status_code == 507 and "Another server" in refused.text
            with pytest.raises(rj.RWKVError, match="its own --states"), launch(**settings):
                pass
        assert "already exists" in make(second, "Second's").text
        assert second.http.get("/v1/states").json()["data"] == [kept]


def test_the_frozen_states_and_responses_go_on(launch, tmp_path):
    lm = rj.load(FROZEN / "model-v1.safetensors", dtype="float32")
    folder = shutil.copytree(FROZEN / "served-v1", tmp_path / "states")
    (id_,) = rj.SnapshotStore(folder / "responses" / lm.fingerprint)
    with launch(lm, dumps=folder, is_warmed=False) as server:
        (state,) = server.http.get("/v1/states").json()["data"]
        assert (state["id"], state["n_tokens"], state["ends_with"]) == ("tale", 6, "A tale")
        assert server.service.states.get("tale").n_tokens == 6
        assert server.http.get(f"/v1/responses/{id_}").json()["output"][0]["content"][0]["text"] == "aaa"
        # The instructions and tools that it has read are not read again.
        body = {
            "input": "Two",
            "instructions": "Be brief.",
            "tools": [{"name": "now"}],
            "max_output_tokens": 0,
        }
        usage = server.http.post("/v1/responses", json=body | {"previous_response_id": id_}).json()["usage"]
        new = usage["input_tokens"] - usage["input_tokens_details"]["cached_tokens"]
        assert new == len("\n\nUser: Two\n\nAssistant:")


def test_a_state_that_cannot_be_written_is_not_made(launch, tmp_path):
    with launch(dumps=tmp_path / "states", is_warmed=False) as server:
        (tmp_path / "states").write_text("A file is in the way.")
        response = server.http.post("/v1/states", json={"id": "a"})
        assert (response.status_code, len(server.service.states)) == (507, 0)
        assert "--states" in response.text


@pytest.mark.parametrize("key", ["lora_config", "lora_configs"])
def test_axums_quantization_and_adapters_reach_the_model(checkpoint, tensors, lm, tmp_path, key):
    save_file(for_web_rwkv(trained(tensors, 0)), adapter := tmp_path / "lora.st")
    (tmp_path / "config.toml").write_text(
        f"""[model]
        path = '{checkpoint}'
        quantization = "x2222"
        {key} = [{{ path = '{adapter}', blends = [{{ pattern = 'att.key', alpha = 6 }}] }}]"""
    )
    served = load_served(read_config(tmp_path / "config.toml"))
    lora = {"path": adapter, "blends": [{"pattern": "", "alpha": 0}, {"pattern": "att.key", "alpha": 6}]}
    assert_identical(served.model, rj.load_model(checkpoint, quantize="02", lora=[lora]))
    assert served.fingerprint != lm.fingerprint


@pytest.mark.filterwarnings("error")
def test_the_example_config_has_only_known_keys_and_options_override_it():
    config = read_config(ROOT / "configs/serve.toml", server={"port": 1, "host": None})
    assert (config.server.host, config.server.port, config.model.path) == ("127.0.0.1", 1, "demo")
    assert read_config(None).server.host == "127.0.0.1"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[model", "Cannot read"),
        ("model = 3", "`model`"),
        ("[server]\nkey = 'k'", r"server\.key\. The keys of \[server\] are .*api_key"),
        ("[model]\napi_key = 'k'", r"unknown key model\.api_key"),
        ("[sever]\nAPI-key = 'k'", r"unknown key sever\.API-key"),
        ("[model]\nmax_concurrency = 0", "model.max_concurrency"),
        ("[model]\nlora_config = []\nlora_configs = []", "keep one"),
        ("[model]\nlora_configs = [{ blends = [] }]", "lora_configs.0.path"),
        ("[server]\napi_key = ''", "api_key"),
        ("[server]\nallowed_origins = ['example.org']", "not an origin"),
    ],
)
def test_a_bad_config_is_explained(tmp_path, text, message):
    (tmp_path / "config.toml").write_text(text)
    with pytest.raises(rj.RWKVError, match=message):
        read_config(tmp_path / "config.toml")


def test_starting_leaves_the_programs_log_handlers_open(launch, tmp_path):
    with contextlib.closing(logging.FileHandler(tmp_path / "log", "w")) as handler, launch():
        assert handler.stream is not None


def test_a_port_in_use_is_explained():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(rj.RWKVError, match="--port"):
        bind(read_config(None, server={"port": taken.getsockname()[1]}).server)


def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert "pip install '.[serve]'" in str(CliRunner().invoke(cli.app, ["serve"]).exception)


@pytest.mark.filterwarnings("ignore:deprecated")
def test_the_manuals_clients_run(launch, tmp_path, monkeypatch, capsys):
    """They need a server, so they are fenced as `py`, which the test of the other examples passes over."""
    monkeypatch.chdir(tmp_path)
    with launch(dumps=tmp_path / "states") as server:
        for page in ("guides/serve.md", "serving.md", "websocket.md"):
            code = "".join(blocks(ROOT / "docs" / page, "py"))
            exec(code.replace("127.0.0.1:5678", server.url.removeprefix("http://")), {})
    assert capsys.readouterr().out.endswith(f"model 'random.pth {server.service.lm.fingerprint[:8]}')\n")


@pytest.mark.parametrize("engine_only", [True, False])
def test_bench_serve(lm, engine_only):
    figures = bench_serve(lm, clients=4, tokens=3, rounds=1, engine_only=engine_only)
    assert figures["share"] > 0
    assert figures["compilations"] == 0


def test_bench_turns(lm):
    few, many = bench_turns(lm, tokens=500, rounds=1)["turns"]
    assert few["after_tokens"] < 50 < 500 <= many["after_tokens"]


def test_bench_soak(lm):
    figures = soak(lm, clients=8, count=40)
    requests, jobs = figures["requests"], figures["jobs"]
    assert requests["finished"] + requests["left"] == 40
    assert jobs["accepted"] == jobs["finished"] + jobs["cancelled"]
    assert figures["compilations"] == figures["slots_still_held"] == 0
