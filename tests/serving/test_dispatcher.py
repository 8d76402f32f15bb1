import contextlib
import queue
import random
import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import rwkv_jax as rj
from rwkv_jax.bench.clients import mixed_request
from rwkv_jax.bench.timing import compilations
from rwkv_jax.engine.batch import Batch
from rwkv_jax.lm import _complete
from rwkv_jax.model.config import Hybrid
from rwkv_jax.model.init import random_model
from rwkv_jax.serving import dispatcher
from rwkv_jax.serving.dispatcher import Dispatcher
from rwkv_jax.serving.jobs import Done, Sampling, SharedPrompt
from rwkv_jax.serving.refusals import Broken, NotFinite, Overflowed, Stopping
from rwkv_jax.tasks.generate.seeds import row_seeds
from rwkv_jax.tasks.generate.settings import row_settings
from tests.checks import assert_equal, random_ids


class Bench:
    """An engine with no server, whose events are kept in the order in which they came."""

    def __init__(self, lm, slots=4):
        self.lm, self.engine = (
            lm,
            Dispatcher(lm._reader.replicas, slots=slots, chunk=64, max_queue=100, cache=None),
        )
        self.events, self._ends = [], queue.Queue()

    def job(self, prompt, after=None, seed=0, **options):
        (settings,) = row_settings(_complete(options), 1, 256, self.lm.tokenizer)
        shared = SharedPrompt(self.lm._reader.prompt(prompt, after))
        job = Sampling(self.lm._reader, shared, settings, row_seeds(seed, 1)[0])

        def listen(event):
            self.events.append((job, event))
            if isinstance(event, Done):
                self._ends.put((job, event))

        job.listen = listen
        return job

    def run(self, jobs):
        self.engine.submit(jobs)
        ends = dict(self._ends.get(timeout=60) for _ in jobs)
        return [ends[job] for job in jobs]


@pytest.fixture
def bench(lm):
    bench = Bench(lm)
    bench.engine.start()
    with contextlib.closing(bench.engine):
        yield bench


def test_a_result_depends_on_neither_its_neighbours_nor_its_slots_last_user(bench, lm):
    good = lm.read("a")
    poisoned = lm.snapshot(jax.tree.map(lambda leaf: leaf * np.nan, good.state), logits=good.logits)
    prompts = random_ids([3, 700, 20, 1, 40, 9, 70, 5])
    cases = [
        {"seed": row, "max_tokens": 3 + 5 * row, "top_k": 9 * (row % 3), "frequency_penalty": row % 2}
        for row in range(len(prompts))
    ]
    jobs = []
    for row, (prompt, options) in enumerate(zip(prompts, cases, strict=True)):
        quitter = bench.job("b", max_tokens=10**6, end_ids=[], logit_bias={5: 99}, top_p=0.1, temperature=0.1)
        quitter.listen = lambda event, job=quitter, on=quitter.listen: (
            setattr(job, "cancelled", True),
            on(event),
        )
        jobs += [bench.job(prompt, **options), bench.job("c" * (row % 2), poisoned, end_ids=[]), quitter]
    ends = bench.run(jobs)
    for end, prompt, options in zip(ends[::3], prompts, cases, strict=True):
        alone = lm.generate(prompt, keep_state=False, **options)
        assert end.result.tokens == alone.tokens
        assert_equal(end.result.logprobs, alone.logprobs)
    assert all(isinstance(end.error, NotFinite) for end in ends[1::3])
    assert [bench.engine.totals[how] for how in ("finished", "failed", "cancelled")] == [8, 8, 8]
    assert bench.engine.slots_used == 0


def test_a_text_that_overflows_a_hybrids_cache_is_refused_and_its_slot_is_clean_again():
    sizes = {"query_heads": 1, "key_heads": 1, "head_size": 16, "cache_size": 8, "rope_theta": 1e4}
    flags = {"bias": False, "gate": False, "group_norm": False, "epsilon": 1e-6, "group_epsilon": 1e-6}
    hybrid = Hybrid(attention=(0,), start_id=0, end_ids=(0,), **sizes, **flags)
    config = rj.Config(layers=1, width=16, head_size=16, vocab_size=256, architecture="hybrid", hybrid=hybrid)
    bench = Bench(rj.LanguageModel(random_model(config, jax.random.key(0))), slots=1)
    bench.engine.start()
    with contextlib.closing(bench.engine):
        cases = ("abc", 5), ("abc", 6), ("abc", 5)
        fits, grows, again = bench.run([bench.job(p, max_tokens=n, end_ids=[]) for p, n in cases])
    assert isinstance(grows.error, Overflowed)
    assert len(fits.result.tokens) == 5 and again.result.tokens == fits.result.tokens


def test_a_long_prompt_and_a_short_request_share_the_time(bench, monkeypatch):
    def clock():
        """A token takes 1 to read, and 8 to draw."""
        return sum(each.tokens_read + 8 * each.tokens_drawn for each in bench.engine._engines.values())

    monkeypatch.setattr(dispatcher, "time", SimpleNamespace(monotonic=clock))
    long, short = bench.job([1] * 64 * 30, max_tokens=1), bench.job("a", max_tokens=100, end_ids=[])
    ends, listen = [], short.listen
    short.listen = lambda event: (ends.append(clock()), listen(event))
    bench.run([long, short])
    assert 1.1 * 800 < ends[-1] < 2 * 800  # Alone it would take 800.


def test_the_loop_outlives_a_failed_step_and_answers_everyone_when_closed(bench, monkeypatch, until):
    with monkeypatch.context() as patch:
        patch.setattr(Batch, "send", lambda *_: 1 / 0)
        assert isinstance(bench.run([bench.job("a")])[0].error, Broken)
    assert len(bench.run([bench.job("a", max_tokens=3, end_ids=[])])[0].result.tokens) == 3
    with ThreadPoolExecutor() as thread:
        ends = thread.submit(bench.run, [bench.job("a", max_tokens=10**6, end_ids=[]) for _ in range(6)])
        until(lambda: bench.engine.slots_used == 3)
        bench.engine.close()
    assert all(isinstance(end.error, Stopping) for end in ends.result())


@pytest.mark.parametrize("stream", ["true", "false"])
def test_a_client_that_leaves_frees_its_slots(server, until, stream):
    body = f'{{"max_tokens": 30000, "end_ids": [], "n": 6, "stream": {stream}}}'
    head = "POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json"
    before = server.dispatcher.totals["cancelled"]
    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as connection:
        connection.sendall(f"{head}\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode())
        until(lambda: server.dispatcher.slots_used == 3)
    until(lambda: server.dispatcher.totals["cancelled"] == before + 6)
    assert server.dispatcher.slots_used == 0


def test_a_prompt_that_was_seen_is_not_read_again(server):
    def complete(prompt):
        body = {"prompt": prompt, "seed": 0}
        return server.http.post("/v1/completions", json=body).json()["choices"][0]["text"]

    cold, reused = complete("Seen " * 30), server.dispatcher.cache.tokens_reused
    assert complete("Seen " * 30) == cold
    assert server.dispatcher.cache.tokens_reused - reused == 151


def test_states_beyond_the_pool_move_to_the_host_and_back(server, lm):
    for name in "abcde":
        server.http.post("/v1/states", json={"id": name, "text": name})

    def on_device():
        states = server.service.states
        return [name for name in states.listing() if isinstance(states.get(name).logits, jax.Array)]

    assert on_device() == ["d", "e"]
    body = {"prompt": "!", "state": "a", "save_state": "a", "seed": 0}
    reply = server.http.post("/v1/completions", json=body).json()
    assert reply["choices"][0]["text"] == lm.generate("a!", seed=0, max_tokens=16).text
    assert on_device() == ["a", "e"]


def test_nothing_compiles_after_the_warm_up(launch, open_socket):
    chance = random.Random(0)
    with launch() as server, compilations() as compiled, ThreadPoolExecutor(8) as threads:
        requests = [("completions", mixed_request(chance, 256)[0]) for _ in range(24)]
        requests += [("completions", {"grammar": 'start: "ab"'}), ("embeddings", {"input": "a", "layer": 0})]
        for name in "abc":
            server.http.post("/v1/states", json={"id": name, "text": name * 600})
            requests += [("score", {"input": "ab", "state": name})]
            requests += [("completions", {"state": name, "save_state": name})]
        responses = threads.map(lambda r: server.http.post(f"/v1/{r[0]}", json=r[1]), requests)
        assert {response.status_code for response in responses} == {200}
        with open_socket(server.url) as ws:
            ws("dump_state", {"state_id": "a", "dump_id": "a"})
            ws("create_state", {"id": "d", "dump_id": "a"})
            ws("update_state", {"states": ["d", "b"], "tokens": ["x", "y"], "probs_dist": [1]})
        assert compiled == []
        jax.jit(lambda x: -x)(np.zeros(1))
        assert len(compiled) == 1  # So the count can be trusted.
