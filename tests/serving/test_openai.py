import json
import re

import numpy as np
import openai
import pytest

import rwkv_jax as rj
from rwkv_jax.serving.config import read_config
from rwkv_jax.serving.openai import named
from rwkv_jax.serving.openai.schemas import NewState
from rwkv_jax.serving.service import Service
from rwkv_jax.text.world import WorldTokenizer
from tests.checks import assert_equal

# The client marks /v1/completions so.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

HELLO = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
SAMPLING = {"max_tokens": 12, "seed": 3, "temperature": 0.8, "top_p": 0.9, "presence_penalty": 0.5}


def test_completions_are_what_generate_gives(client, lm):
    prompts = ["One", "A longer prompt. " * 10]
    wanted = [r for group in lm.generate(prompts, n=2, top_k=50, **SAMPLING) for r in group]
    options = {"model": "any", "prompt": prompts, "n": 2, "extra_body": {"top_k": 50}, **SAMPLING}
    reply = client.completions.create(logprobs=0, **options)
    assert [choice.text for choice in reply.choices] == [r.text for r in wanted]
    assert_equal([np.array(c.logprobs.token_logprobs) for c in reply.choices], [r.logprobs for r in wanted])
    assert reply.usage.prompt_tokens == 173
    assert reply.usage.completion_tokens == sum(len(r.tokens) for r in wanted)

    *chunks, last = client.completions.create(stream=True, stream_options={"include_usage": True}, **options)
    parts = [[c.choices[0] for c in chunks if c.choices[0].index == index] for index in range(4)]
    assert ["".join(part.text for part in own) for own in parts] == [r.text for r in wanted]
    assert [own[-1].finish_reason for own in parts] == [choice.finish_reason for choice in reply.choices]
    assert (last.usage, last.choices) == (reply.usage, [])


def test_stops_and_end_tokens(client):
    def complete(**options):
        (choice,) = client.completions.create(model="", prompt=[1, 2], max_tokens=5, **options).choices
        return choice.text, choice.finish_reason

    assert complete(logit_bias={"97": 100}) == ("aaaaa", "length")
    assert complete(logit_bias={"0": 100}) == ("", "stop")
    assert complete(stop="cd", extra_body={"grammar": 'start: "abcde"'}) == ("ab", "stop")


def test_echo_scores_the_prompt(client, lm):
    text = "Née in a town, " * 6
    reply = client.completions.create(model="", prompt=text, echo=True, logprobs=3, max_tokens=0)
    (choice,) = reply.choices
    assert (choice.text, choice.finish_reason) == (text, "length")
    assert_equal(np.array(choice.logprobs.token_logprobs), lm.score(text).token_logprobs[0])
    assert choice.logprobs.tokens[:4] == ["N", r"bytes:\xc3", r"bytes:\xa9", "e"]
    assert choice.logprobs.text_offset[:5] == [0, 1, 1, 2, 3]
    logits = np.asarray(lm.read(text[:12]).logits, float)
    best = np.sort(logits - np.log(np.exp(logits).sum()))[::-1][:3]
    assert_equal(np.array(list(choice.logprobs.top_logprobs[13].values())[:3]), best)

    options = {"echo": True, "logprobs": 1, "temperature": 0, "extra_body": {"start_token": False}}
    found = client.completions.create(model="", prompt="ab", max_tokens=2, **options).choices[0].logprobs
    assert (len(found.tokens), found.token_logprobs[0], found.top_logprobs[0]) == (4, None, None)
    assert_equal(np.array(list(found.top_logprobs[3].values())), np.array(found.token_logprobs[3:]))


def test_chats_are_what_chat_gives(client, lm):
    wanted = lm.chat(HELLO, **SAMPLING)
    parts = [{"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}, HELLO[1]]
    reply = client.chat.completions.create(
        model="", messages=parts, logprobs=True, top_logprobs=2, **SAMPLING
    )
    (choice,) = reply.choices
    assert (choice.message.role, choice.message.content) == ("assistant", wanted.text)
    assert [entry.bytes for entry in choice.logprobs.content] == [[token] for token in wanted.tokens]
    assert {len(entry.top_logprobs) for entry in choice.logprobs.content} == {2}
    with client.chat.completions.stream(model="", messages=HELLO, **SAMPLING) as stream:
        deltas = [event.delta for event in stream if event.type == "content.delta"]
    assert "".join(deltas) == wanted.text


def test_response_formats(client):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    formats = [
        {
            "type": "json_schema",
            "json_schema": {"name": "x", "schema": schema | {"additionalProperties": False}},
        },
        {"type": "json_object"},
    ]
    bias = {str(ord(character)): 50 for character in '"}'}
    replies = [
        client.chat.completions.create(model="", messages=HELLO, response_format=f, logit_bias=bias, seed=0)
        for f in formats
    ]
    exact, free = (json.loads(reply.choices[0].message.content) for reply in replies)
    assert exact in ({"ok": True}, {"ok": False})
    assert isinstance(free, dict)


def test_embeddings_are_what_embed_gives(client, lm):
    texts = ["One", "", "Long. " * 20, "4", "5"]
    wanted = lm.embed(texts)
    reply = client.embeddings.create(model="", input=texts)
    assert_equal(
        np.array([d.embedding for d in reply.data]), wanted / np.linalg.norm(wanted, axis=1)[:, None]
    )
    assert reply.usage.total_tokens == 125
    options = {"layer": 0, "pool": "mean"}
    reply = client.embeddings.create(
        model="", input=texts[2], encoding_format="float", extra_body=options | {"normalize": False}
    )
    assert_equal(np.array([reply.data[0].embedding]), lm.embed(texts[2], **options))


@pytest.mark.parametrize("options", [{}, {"context": "Before"}, {"state": "s"}, {"start_token": False}])
def test_scores_are_what_score_gives(server, lm, options):
    texts = ["Café " * 20, "", "a"]
    server.http.post("/v1/states", json={"id": "s", "text": "A state"})
    after, start_token = options.get("state") and lm.read("A state"), options.get("start_token", True)
    wanted = lm.score(texts, contexts=options.get("context"), after=after, start_token=start_token)
    found = server.http.post("/v1/score", json={"input": texts, **options}).json()["data"]
    for name in ("logprob", "n_tokens", "n_bytes", "greedy"):
        assert_equal(np.array([row[name] for row in found]), getattr(wanted, name))
    assert_equal(found[0]["bits_per_byte"], wanted.bits_per_byte[0])
    assert found[1]["perplexity"] is None
    assert ["".join(token["text"] for token in row["tokens"]) for row in found] == texts


def test_an_id_may_hold_a_line_break(server):
    for name in ("a", "a\n"):
        server.http.post("/v1/states", json={"id": name})
    assert server.http.post("/v1/states/a%0A/fork", json={"id": "b"}).status_code == 200
    assert server.http.delete("/v1/states/a%0A").json()["id"] == "a\n"
    assert list(server.service.states.listing()) == ["a", "b"]


def test_a_grammar_has_a_limit(server):
    schema = {"type": "json_schema", "json_schema": {"schema": {"const": "a" * 2**18}}}
    for body in ({"grammar": "a" * (2**18 + 1)}, {"response_format": schema}):
        assert server.http.post("/v1/completions", json=body).status_code == 413


def test_states_are_made_forked_followed_and_deleted(server, client, lm):
    def complete(prompt, state, seed=None, max_tokens=8, **more):
        options = {"max_tokens": max_tokens, "seed": seed, "extra_body": {"state": state, **more}}
        return (
            client.completions.create(model="", prompt=prompt, frequency_penalty=1, **options).choices[0].text
        )

    http, story = server.http, lm.read("A story")
    made = http.post("/v1/states", json={"id": "../a/b", "text": "A story"}).json()
    assert made == {"id": "../a/b", "object": "state", "n_tokens": 7, "ends_with": "A story"}
    assert http.post("/v1/states", json={"id": "../a/b"}).status_code == 409
    fork = http.post("/v1/states/..%2Fa%2Fb/fork").json()["id"]
    assert http.delete("/v1/states/..%2Fa%2Fb").json()["deleted"]
    assert [state["id"] for state in http.get("/v1/states").json()["data"]] == [fork]
    halves = complete(" of", fork, seed=1, save_state="half") + complete("", "half")
    assert halves == lm.generate(" of", after=story, seed=1, max_tokens=16, frequency_penalty=1).text
    with pytest.raises(openai.NotFoundError, match="no state"):
        complete("", "../a/b")


@pytest.mark.parametrize("cut", [1, 3])
def test_a_conversation_goes_on_from_its_saved_beginning(server, client, lm, cut):
    messages = [*HELLO, {"role": "assistant", "content": "Hi"}, {"role": "user", "content": "Well?"}]
    server.http.post("/v1/states", json={"id": "s", "messages": messages[:cut]})
    reply = client.chat.completions.create(
        model="", messages=messages[cut:], extra_body={"state": "s"}, **SAMPLING
    )
    assert reply.choices[0].message.content == lm.chat(messages, **SAMPLING).text


def test_the_server_describes_itself(server, client):
    (model,) = client.models.list()
    assert client.models.retrieve("random.pth") == model
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")
    assert server.http.get("/health").json() == {"status": "ok", "warm": True}
    description = server.http.get("/openapi.json").json()
    assert description["info"]["version"] == rj.__version__
    assert {"/v1/score", "/v1/chat/completions", "/v1/states/{id}/fork"} <= description["paths"].keys()

    def generated():
        return float(
            re.search(r"^rwkv_generated_tokens_total (.*)", server.http.get("/metrics").text, re.M)[1]
        )

    before = generated()
    client.completions.create(model="", prompt="", max_tokens=7, extra_body={"end_ids": []})
    assert generated() - before == 7
    assert 'rwkv_http_requests_total{route="complete",status="200"}' in server.http.get("/metrics").text


BAD = [
    ("completions", '{"prompt": ', "not JSON"),
    ("completions", "[" * 100_000, "parsing|not JSON"),
    ("completions", "[]", "JSON object"),
    ("completions", '{"temperature": NaN}', "temperature"),
    ("completions", '{"prompt": "\\ud800"}', "surrogate"),
    ("completions", '{"state": "\\ud800"}', "state"),
    ("completions", {"temperature": -1}, "temperature"),
    ("completions", {"top_p": "high"}, "top_p"),
    ("completions", {"prompt": [256]}, "256"),
    ("completions", {"prompt": [10**30]}, "token id"),
    ("completions", {"prompt": []}, "empty"),
    ("completions", {"prompt": ["a", 1]}, "prompt"),
    ("completions", {"start_token": False}, "nothing to go on"),
    ("completions", {"logit_bias": {"x": 1}}, "logit_bias"),
    ("completions", {"logprobs": 21}, "logprobs"),
    ("completions", {"top_k": -2}, "top_k"),
    ("completions", {"stop": ["a"] * 65}, "at most 64"),
    ("completions", {"n": 0}, "`n`"),
    ("completions", {"n": 2, "save_state": "s"}, "save_state"),
    ("completions", {"best_of": 3}, "best_of"),
    ("completions", {"grammar": "start: ("}, "grammar"),
    ("completions", {"grammar": 'start: "a"', "end_ids": [97], "stream": True}, "grammar allows"),
    ("chat/completions", {"messages": []}, "no messages"),
    ("chat/completions", {"messages": [{"role": "robot", "content": ""}]}, "role"),
    ("chat/completions", {"messages": HELLO, "tools": [{}]}, "Tool 0"),
    ("chat/completions", {"messages": HELLO, "template": "x"}, "template"),
    ("chat/completions", {"messages": HELLO, "response_format": {"type": "json_schema"}}, "json_schema"),
    ("embeddings", {"input": "a", "layer": 9}, "layer"),
    ("embeddings", {"input": "a", "dimensions": 5}, "dimensions"),
    ("score", {}, "input"),
    ("states", {"id": ""}, "id"),
    ("states", {"text": "", "messages": HELLO}, "not both"),
]


@pytest.mark.parametrize(("route", "body", "message"), BAD, ids=range(len(BAD)))
def test_a_bad_request_is_told_what_is_wrong(server, route, body, message):
    content = body if isinstance(body, str) else json.dumps(body)
    response = server.http.post(f"/v1/{route}", content=content, headers={"content-type": "application/json"})
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert re.search(message, error["message"]), error


NONES = [{"stop": [""]}, {"top_k": -1}, {"logprobs": False}, {"grammar": " "}, {"max_tokens": -1}]
NONES += [
    dict.fromkeys(("stop", "grammar", "logit_bias", "response_format", "state"), x) for x in ("", [], {})
]


def test_a_seed_of_minus_one_is_random(server):
    body = {"seed": -1, "end_ids": [], "temperature": 5}
    assert (
        len({server.http.post("/v1/completions", json=body).json()["choices"][0]["text"] for _ in "ab"}) == 2
    )


@pytest.mark.parametrize("field", NONES, ids=str)
def test_how_clients_say_none(server, field):
    plain, other = (
        server.http.post("/v1/completions", json={"prompt": "a", "seed": 1} | more) for more in ({}, field)
    )
    assert other.json()["choices"] == plain.json()["choices"]


def test_health_answers_head(server):
    assert server.http.head("/health").status_code == 200


def test_a_saved_chat_has_the_unbroken_ones_tokens_where_one_spans_two_turns(lm):
    words = (b"", *(bytes([byte]) for byte in range(1, 255)), b".\n")
    service = Service(rj.LanguageModel(lm.model, WorldTokenizer("spanning", words)), read_config(None))
    first, more = [HELLO[1], {"role": "assistant", "content": "Hi."}], [HELLO[1]]
    ((prompt,), _), template = named._prompts(service, NewState(messages=first), None), service.lm.template
    rest = template.render(more, service.tokenizer.decode(prompt.ids[1:]).encode())
    encode = service.tokenizer.encode
    assert prompt.ids[1:].tolist() + encode(rest) == encode(template.render(first + more))
