"""Nobody stalls anybody. These test the order of events; `rwkv-jax bench serve --beside` has the times."""

import json
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

from rwkv_jax import devices
from rwkv_jax.engine import runner
from rwkv_jax.engine.request import Read
from rwkv_jax.serving import dispatcher, pacing, service
from rwkv_jax.serving.config import read_config
from rwkv_jax.serving.jobs import Reads
from rwkv_jax.serving.server import in_background
from rwkv_jax.serving.service import Service
from rwkv_jax.text import grammar, grammar_trial
from rwkv_jax.text.grammar import Grammar
from tests.checks import as_on_a_gpu
from tests.tasks.generate.steering import ASKED, TOOLS, writing

ENDLESS = {"max_tokens": 30000, "end_ids": [], "stream": True}
on_a_cpu = pytest.mark.skipif(not devices.on_cpu(), reason="only a CPU keeps wide requests apart")


def short(server, **more):
    body = {"prompt": "a", "max_tokens": 5, "end_ids": []} | more
    return server.http.post("/v1/completions", json=body).json()["usage"]["completion_tokens"]


@on_a_cpu
def test_wide_requests_leave_a_slot_and_have_a_batch_apart(server, until):
    with server.http.stream("POST", "/v1/completions", json=ENDLESS | {"n": 128}):
        drawn = server.dispatcher._engines[False].tokens_drawn
        assert short(server) == 5 == server.dispatcher._engines[False].tokens_drawn - drawn
    until(lambda: server.dispatcher.slots_used == 0)


@on_a_cpu
def test_beside_many_prompts_a_newcomer_waits_for_a_small_chunk_and_for_no_new_pool(launch, lm, monkeypatch):
    replicas = lm._reader.replicas
    replicas.runner()._spare.clear()
    with launch():
        monkeypatch.setattr(runner, "repeat", made := mock.Mock(wraps=runner.repeat))
    turns = dispatcher.Dispatcher(replicas, slots=8, chunk=256, max_queue=8, cache=None)
    many, few = [Read(np.ones(200, np.int32)) for _ in range(4)], [Read(np.ones(3, np.int32))]
    for reads in many, few:
        turns.submit([Reads([read], len(read.ids)) for read in reads])
        turns._turn(turns._admit())
        assert reads is few or sum(read.sent for read in many) == 128
    while turns.slots_used:
        turns._turn(turns._admit())
    assert turns.totals["finished"] == 5 and not made.called


def test_a_long_prompt_waits_while_others_have_their_time(server, until, monkeypatch):
    monkeypatch.setattr(server.dispatcher, "_heavy_after", float("inf"))
    monkeypatch.setattr(service, "_MOST_UNREAD", float("inf"))  # A paused text would give up its time.
    generated = server.dispatcher.totals["generated_tokens"]
    with server.http.stream("POST", "/v1/completions", json=ENDLESS):
        until(lambda: server.dispatcher.totals["generated_tokens"] > generated)
        read = server.dispatcher._engines[False].tokens_read
        long = threading.Thread(target=short, args=[server], kwargs={"prompt": "long " * 100})
        long.start()
        until(lambda: server.dispatcher.slots_used == 2)
        assert short(server, prompt="?") == 5
        assert server.dispatcher._engines[False].tokens_read - read <= 2
    long.join()
    assert server.dispatcher._engines[False].tokens_read - read > 500


def test_others_go_on_while_a_mask_is_made(server, monkeypatch):
    begun, free, allowed, made = threading.Event(), threading.Event(), Grammar.allowed, []
    monkeypatch.setattr(Grammar, "allowed", lambda *given: begun.set() or (free.wait(60) and allowed(*given)))
    slow = threading.Thread(target=lambda: made.append(short(server, grammar='start: "abc"')))
    slow.start()
    assert begun.wait(60) and short(server) == 5 and not made
    free.set()
    slow.join()
    assert made == [3]


@pytest.mark.parametrize(
    ("budget", "amount", "said"), [("MOST_SECONDS", 0.2, "0.2 s"), ("MOST_MB", 1, "1 MB")]
)
def test_a_grammar_has_a_budget_to_compile(server, monkeypatch, budget, amount, said):
    monkeypatch.setattr(grammar_trial, budget, amount)
    response = server.http.post("/v1/completions", json={"grammar": f"start: /{'a?' * 16000}{budget}/"})
    assert response.status_code == 400 and f"budget of {said}" in response.text


def test_a_grammar_has_a_budget_for_each_token(server, monkeypatch):
    monkeypatch.setattr(pacing, "MOST_SECONDS", 0.005)
    body = {"grammar": 'start: e "~"\ne: e e | /[a-z ]/', "max_tokens": 3000, "logit_bias": {"126": -100}}
    assert "budget of 0.005 s for one token" in server.http.post("/v1/completions", json=body).text


def test_a_slow_grammar_gives_the_same_text(server, monkeypatch):
    def text():
        body = {"grammar": 'start: "[" /[a-z]{9}/ "]"', "seed": 1}
        (choice,) = server.http.post("/v1/completions", json=body).json()["choices"]
        return choice["text"], choice["finish_reason"]

    quick = text()
    for module in (grammar, pacing):
        monkeypatch.setattr(module, "QUICK_SECONDS", -1)
    assert text() == quick


@pytest.mark.parametrize("quick_seconds", [1, -1])
def test_in_bursts_rows_that_rest_change_nobodys_text(launch, lm, monkeypatch, quick_seconds):
    monkeypatch.setattr(pacing, "QUICK_SECONDS", quick_seconds)
    calling = {"tools": TOOLS, "parallel_tool_calls": False}
    cases = [
        {"max_tokens": 150, "end_ids": []},
        {"grammar": "start: /[a-z]{20}/", "template": "g1", "thinking_budget": 11, "end_ids": []},
        writing("```json") | calling,
    ]

    def served(options):
        reply = server.http.post("/v1/chat/completions", json={"messages": ASKED, "seed": 1} | options).json()
        return reply["choices"][0]["message"], reply["usage"]["completion_tokens"]

    with launch(as_on_a_gpu(lm), is_warmed=False) as server, ThreadPoolExecutor(3) as threads:
        for options, (message, count) in zip(cases, threads.map(served, cases), strict=True):
            wanted = lm.chat(ASKED, seed=1, **options)
            assert (message["content"] or "", count) == (wanted.text, len(wanted.tokens))
            assert message.get("reasoning_content") == wanted.reasoning_content
        assert server.dispatcher.tuning.burst > 1


def test_a_client_that_stops_reading_pauses_its_text_and_may_lose_its_slot(server, until, monkeypatch):
    monkeypatch.setattr(service, "_MOST_UNREAD", 4)
    # Long names fill the connection's buffers soon.
    monkeypatch.setattr(server.service, "name", "n" * 2**16)
    body = json.dumps(ENDLESS)
    head = "POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json"
    with socket.create_connection(("127.0.0.1", server.http.base_url.port), 60) as connection:
        connection.sendall(f"{head}\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode())
        until(lambda: server.dispatcher._running)
        (job,) = list(server.dispatcher._running)

        def is_paused():
            before = job.generated
            return job.paused_at and short(server) == 5 and job.paused_at and job.generated == before

        until(is_paused)
        generated = job.generated
        until(lambda: connection.recv(2**22) and job.generated > generated)
        until(is_paused)
        monkeypatch.setattr(dispatcher, "PATIENCE_SECONDS", 0)
        monkeypatch.setattr(server.dispatcher, "slots", 1)
        assert short(server) == 5
        assert server.dispatcher.slots_used == 0


def test_a_server_that_owns_its_process_shortens_the_interpreters_waits(lm, tmp_path, monkeypatch):
    async def warm_up(service):
        service.warm = True

    monkeypatch.setattr("rwkv_jax.serving.server.warm_up", warm_up)
    monkeypatch.setattr("rwkv_jax.serving.server.gc", collector := mock.Mock())
    usual, config = (
        sys.getswitchinterval(),
        read_config(None, axum={"state_dump": str(tmp_path)}, server={"port": 0}),
    )
    for owns_process in False, True:
        with in_background(Service(lm, config), owns_process=owns_process):
            assert (sys.getswitchinterval() < usual) is collector.freeze.called is owns_process
        assert sys.getswitchinterval() == usual
