import collections
import json
import re
import uuid

import numpy as np
import pytest

import rwkv_jax as rj
from rwkv_jax.bench.timing import compilations
from rwkv_jax.serving.axum import components
from rwkv_jax.serving.axum.components import DynamicGamma, Guidance, Nucleus, Typical
from rwkv_jax.serving.pacing import Pacer
from tests.checks import assert_equal, numbers
from tests.serving.conftest import load_of


def part(type_id, **params):
    return {"type_id": type_id, "params": params}


GREEDY = part("nucleus", top_p=0, temp=1)
NO_END = part("disable_token", tokens=[0])


def grammar(text):
    unused = {
        "stack_arena_capacity": 1,
        "grammar_stack_arena_capacity": 1,
        "stack_to_bytes_cache_enabled": True,
    }
    return part("bnf_grammar", grammar=text, start_nonterminal="start", **unused)


def pipeline(ws, *chains, length=8, **more):
    name = uuid.uuid4().hex
    parts = {"transformers": chains or [[]], "sampler": GREEDY, "terminal": part("lengthed", length=length)}
    ws("create_pipeline", {"id": name, **parts, **more})
    return name


def infer(ws, pipeline, *prompts, **more):
    """On new states."""
    states = [uuid.uuid4().hex for _ in prompts]
    for state in states:
        ws("create_state", {"id": state})
    return ws("infer", {"states": states, "tokens": prompts, "pipeline": pipeline, **more})


def logprobs(lm, ids):
    logits = np.asarray(lm.read(ids, start_token=False).logits, float)
    return logits - np.log(np.exp(logits).sum())


def spelled(ids):
    return bytes(ids).decode(errors="replace")


def test_infer_is_generate_and_leaves_its_last_token_unread(ws, lm):
    wanted = lm.generate("Hi!x", temperature=0, max_tokens=16, start_token=False, banned_tokens=[0]).tokens
    request = {"states": ["s"], "pipeline": pipeline(ws, [NO_END])}
    # Requests for one state keep their order, so a client need not wait for replies.
    ws.send("create_state", {"id": "s"})
    ws.send("update_state", {"states": ["s"], "tokens": "Hi"})
    ws.send("infer", request | {"tokens": [[33, "x"]]})
    created, updated, first = (ws.receive()["result"] for _ in range(3))
    assert (created, updated) == (None, [])
    assert first == {
        "result": spelled(wanted[:8]),
        "last_token": wanted[7],
        "prompt_tokens": 2,
        "inferred_tokens": 8,
        "end_reason": "by_terminal",
    }
    assert ws("infer", request | {"tokens": [[first["last_token"]]]})["result"] == spelled(wanted[8:])


def test_states_are_copied_updated_and_deleted(ws, lm):
    ws("create_state", {"id": "a"})
    ws("update_state", {"states": ["a"], "tokens": ["One"]})
    names = list("abcde")  # More than there are slots.
    for name in names[1:]:
        ws("copy_state", {"source": "a", "destination": name, "shallow": True})
    found = ws("update_state", {"states": names, "tokens": names, "probs_dist": [7, 3]})
    assert_equal(np.log(found), np.array([logprobs(lm, f"One{name}")[[7, 3]] for name in names]))
    assert "already exists" in ws.error("copy_state", {"source": "a", "destination": "b"})
    ws("delete_state", "b")
    assert "no state 'b'" in ws.error("delete_state", "b")


def test_dumps_are_snapshots_that_outlive_the_server(launch, open_socket, lm, tmp_path):
    dumps, name = tmp_path / "states", "../../escape"
    dumps.mkdir()
    (dumps / "old").write_bytes(b"One of axum's own.")
    with launch(dumps=dumps) as server, open_socket(server.url) as ws:
        ws("create_state", {"id": "s"})
        for text in ("A", "B"):
            ws("update_state", {"states": ["s"], "tokens": text})
            ws("dump_state", {"state_id": "s", "dump_id": name})
    saved = rj.SnapshotStore(dumps / "store")[name]
    assert_equal(numbers(lm.restore(saved)), numbers(lm.read("AB", start_token=False)))
    assert list(tmp_path.iterdir()) == [dumps]
    with launch(dumps=dumps, max_dumps=1) as server, open_socket(server.url) as ws:
        ws("delete_state", "s")
        ws("create_state", {"id": "s", "dump_id": name})
        found = ws("update_state", {"states": ["s"], "tokens": "C", "probs_dist": [1]})
        assert_equal(np.log(found[0]), logprobs(lm, "ABC")[1:2])
        assert "limit" in ws.error("dump_state", {"state_id": "s", "dump_id": "another"})
        ws("delete_dump", name)
        assert "no dump" in ws.error("create_state", {"id": "t", "dump_id": name})


@pytest.mark.parametrize("mode", ["Subtract", "Divide"])
@pytest.mark.parametrize("window", [None, 3])
def test_penalties_follow_their_formulas(ws, lm, mode, window):
    alphas = {"alpha_occurrence": 1.1, "alpha_presence": 1.2, "mode": mode}
    penalty = part("sliding_penalty", window_size=3, **alphas) if window else part("global_penalty", **alphas)
    banned = [token for token in range(256) if token not in b"abcd"]
    chain = [part("logits_compressor", factor=0.5), penalty, part("disable_token", tokens=banned)]
    text = list(b"ab")
    for _ in range(12):
        scores = np.asarray(lm.read(text, start_token=False).logits, float) / 0.5
        for token, n in collections.Counter([*b"cc", *text][-(window or 99) :]).items():
            factor = 1.1**n * 1.2
            divided = scores[token] / factor if scores[token] >= 0 else scores[token] * factor
            scores[token] = divided if mode == "Divide" else scores[token] - n * 1.1 - 1.2
        text.append(97 + int(scores[97:101].argmax()))
    found = infer(ws, pipeline(ws, chain, length=12, initial_prompt=["cc"]), "ab")
    assert found["result"] == spelled(text[2:])


def test_pipelines_keep_copy_reset_and_modify_their_counters(ws):
    never_again = part("global_penalty", alpha_occurrence=0, alpha_presence=1000)
    name = pipeline(ws, [NO_END, never_again], length=2)

    def next_two(name):
        return infer(ws, name, "a", update_prompt={"transformers": [[True, False]]})

    first = next_two(name)
    ws("copy_pipeline", {"source": name, "destination": name + "2"})
    assert next_two(name) == next_two(name + "2") != first
    ws("reset_pipeline", name)
    assert next_two(name) == first
    at = {"state_index": 0, "transformer_index": 9}
    changes = [
        {"modification": "delete_transformer", **at},
        {"modification": "replace_transformer", **at, **grammar("<start>::='abcdef'")},
        {"modification": "replace_sampler", **part("typical", tau=0.5, temp=2)},
        {"modification": "replace_terminal", **part("until", until="cd")},
    ]
    wrong = {"modification": "delete_transformer", "state_index": 1, "transformer_index": 0}
    assert "state_index" in ws.error("modify_pipeline", {"id": name, "modifications": [*changes, wrong]})
    ws("reset_pipeline", name)
    assert next_two(name) == first
    ws("modify_pipeline", {"id": name, "modifications": changes})
    assert next_two(name)["result"] == "abcd"
    ws("delete_pipeline", name)
    assert "no pipeline" in ws.error("reset_pipeline", name)


def test_each_end_reason(ws):
    def end(chain, **more):
        found = infer(ws, pipeline(ws, chain, length=99, **more), "a", update_prompt=False)
        return found["end_reason"], found["inferred_tokens"]

    assert end([part("disable_token", tokens=list(range(1, 256)))]) == ("by_eos", 1)
    assert end([NO_END]) == ("by_max_tokens", 40)
    assert end([NO_END], terminal=part("until", until="never", cap=5)) == ("by_terminal", 5)
    assert end([grammar("<start>::='abc'")]) == ("by_exhaustion", 3)


def test_a_finished_grammar_is_reset_unless_that_is_turned_off(ws):
    name = pipeline(ws, [grammar("<start>::='abc'")])
    assert infer(ws, name, "a")["result"] == "bc"
    assert infer(ws, name, "ab", reset_on_exhaustion=False)["result"] == "c"
    ws("create_state", {"id": "s"})
    request = {"states": ["s"], "tokens": "x", "pipeline": name}
    assert "finished" in ws.error("infer", request)
    ws("reset_pipeline", name)
    assert "update_prompt" in ws.error("infer", request)


def test_guidance_mixes_the_states(ws, lm):
    texts = [list(b"Main"), list(b"Away"), list(b"Toward")]
    normalizer = part("classifier_free_guidance", static_gammas=[-1.5, 0.5])
    found = infer(ws, pipeline(ws, [NO_END], [NO_END], [], normalizer=normalizer), *texts)
    made = []
    for _ in range(8):
        scores = np.array([2, -1.5, 0.5]) @ [logprobs(lm, text + made) for text in texts]
        made.append(1 + int(scores[1:].argmax()))
    assert (found["result"], found["prompt_tokens"]) == (spelled(made), 14)


def test_a_dynamic_gamma_follows_the_entropies():
    flat, sharp, third = np.log([[0.25] * 4, [0.7, 0.1, 0.1, 0.1], [0.1, 0.2, 0.3, 0.4]])
    gamma = 0.2 + 0.6 * (1 + (np.exp(sharp) * sharp).sum() / np.log(4))
    guidance = Guidance(static_gammas=[0.1], dynamic_gamma=DynamicGamma(min=0.2, max=0.8, threshold=0.1))
    assert_equal(guidance.combine([flat, sharp, third]), (0.9 - gamma) * flat + gamma * sharp + 0.1 * third)
    assert_equal(guidance.combine([sharp, flat, third]), 0.9 * sharp + 0.1 * third)


@pytest.mark.parametrize(
    ("sampler", "kept"),
    [(Nucleus(top_p=0.6, temp=0.5), [1, 1, 0, 0]), (Typical(tau=0.35, temp=0.5), [0, 1, 1, 0])],
)
def test_samplers_cut_first_and_then_apply_the_temperature(sampler, kept):
    shares = np.array([0.55, 0.2, 0.17, 0.08]) if kept[0] else np.array([0.5, 0.25, 0.2, 0.05])
    scores = np.pad(np.log(shares), (0, 252), constant_values=-np.inf)
    found = np.bincount([sampler.draw(scores, seed) for seed in range(1000)], minlength=4) / 1000
    wanted = shares**2 * kept
    assert list(found > 0) == kept
    np.testing.assert_allclose(found, wanted / wanted.sum(), atol=0.05)  # Over three standard errors.


def test_a_timeout_or_a_lost_client_changes_nothing(server, ws, open_socket, until):
    ws("create_state", {"id": "s"})
    request = {"states": ["s"], "tokens": "a", "pipeline": pipeline(ws)}
    hog = {"max_tokens": 30000, "end_ids": [], "n": 4, "stream": True}
    with (
        server.http.stream("POST", "/v1/completions", json=hog),
        server.http.stream("POST", "/v1/completions", json=hog),
    ):
        until(lambda: load_of(server) == (4, 4))
        assert "timeout" in ws.error("infer", request | {"timeout": 1})
        with open_socket(server.url) as other:
            other.send("infer", request)
            until(lambda: load_of(server) == (4, 5))
            assert ws("echo", {"not": ["blocked"]}) == {"not": ["blocked"]}
        until(lambda: load_of(server) == (4, 4))
    assert server.service.states.get("s").n_tokens == 0
    assert ws("infer", request)["prompt_tokens"] == 1


def test_bad_requests_get_error_frames_and_the_connection_stays(ws):
    for frame in (
        "{",
        "[]",
        "[" * 100_000,
        b"binary",
        '{"command": "echo"}',
        '{"echo_id": "e", "data": NaN}',
    ):
        ws.connection.send(frame)
        reply = ws.receive()
        assert (reply["echo_id"], reply["status"]) == (None, "error")
    ws("create_state", {"id": "s"})
    new = {"id": "p", "transformers": [[]], "sampler": GREEDY, "terminal": part("lengthed", length=1)}
    ask = {"states": ["s"], "tokens": "a", "pipeline": pipeline(ws)}
    nothing_left = pipeline(ws, [part("disable_token", tokens=list(range(256)))])
    cases = [
        ("dance", None, "no command"),
        ("create_state", None, "valid dict"),
        ("create_state", {"id": "s"}, "already exists"),
        ("delete_dump", {"id": "x"}, "string"),
        ("update_state", {"states": ["s", "s"], "tokens": ["a", "b"]}, "twice"),
        ("update_state", {"states": ["s"], "tokens": ["a", "b"]}, "2 prompts for 1"),
        ("update_state", {"states": ["s"], "tokens": [[999]]}, "999"),
        ("update_state", {"states": ["s"], "tokens": "a", "probs_dist": [-1]}, "-1"),
        ("create_pipeline", new | {"sampler": part("nucleus", top_p=1, temp=0)}, "nucleus.*temp"),
        ("create_pipeline", new | {"sampler": part("until")}, "nucleus, typical"),
        ("create_pipeline", new | {"transformers": [[part("disable_token", tokens=[256])]]}, "256"),
        (
            "create_pipeline",
            new | {"normalizer": part("classifier_free_guidance", static_gammas=[1])},
            "gammas",
        ),
        ("infer", ask | {"tokens": ""}, "cannot be empty"),
        ("infer", ask | {"states": ["s", "t"]}, "for 1 states"),
        ("infer", ask | {"update_prompt": {"transformers": [[True]]}}, "a flag for each"),
        ("infer", ask | {"pipeline": nothing_left}, "no token"),
    ]
    for command, data, message in cases:
        assert re.search(message, ws.error(command, data)), json.dumps(data)
    assert ws("echo", "\ud800") == "\ud800"


def test_compiling_the_sampler_is_not_counted_as_a_tokens_work(launch, monkeypatch):
    timed, counts = Pacer._timed, []

    def counting(self, work):
        with compilations() as compiled:
            result = timed(self, work)
        counts.append(len(compiled))
        return result

    monkeypatch.setattr(Pacer, "_timed", counting)
    components._draw.clear_cache()
    with launch():
        assert set(counts) == {0}
