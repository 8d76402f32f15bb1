"""LangChain, lm-evaluation-harness, and a real model that has a template of its own."""

import importlib
import json
import os

import numpy as np
import openai
import pydantic
import pytest

import rwkv_jax as rj
from tests.checks import assert_equal
from tests.integrations.test_harness import harness, offline, write_task  # noqa: F401
from tests.tasks.generate.steering import TOOLS, writing

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")


@pytest.fixture
def need(monkeypatch):
    for name in ("LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")
    return importlib.import_module if os.environ.get("RWKV_JAX_REQUIRE_CLIENTS") else pytest.importorskip


class Answer(pydantic.BaseModel):
    sure: bool


@pytest.mark.parametrize("responses", [False, True])
def test_langchain_binds_tools(need, server, responses):
    model = need("langchain_openai").ChatOpenAI(
        base_url=f"{server.url}/v1", api_key="none", model="any", max_retries=0, use_responses_api=responses
    )
    steering = writing("```json")
    bound = model.bind_tools(TOOLS, parallel_tool_calls=False).bind(extra_body=steering)
    reply, (streamed, *more) = bound.invoke("How warm?"), bound.stream("How warm?")
    (call,), (same,) = reply.tool_calls, sum(more, streamed).tool_calls
    assert (call["name"], call["args"]) == (same["name"], same["args"])
    assert list(call["args"]) == ["unit"]
    result = {"role": "tool", "content": "20", "tool_call_id": call["id"]}
    answering = model.bind_tools(TOOLS).bind(extra_body=writing("Hot") | {"stop": "t"})
    assert answering.invoke(["How warm?", reply, result]).text == "Ho"
    for method in ("json_schema", "function_calling"):
        assert isinstance(model.with_structured_output(Answer, method=method).invoke("Sure?"), Answer)


def test_langchains_embeddings_are_told_to_send_text(need, server, lm, monkeypatch):
    embeddings = need("langchain_openai").OpenAIEmbeddings
    tiktoken = need("tiktoken")
    ranks = {bytes([byte]): 255 - byte for byte in range(256)}  # Another model's, with nothing to download.
    other = tiktoken.Encoding("other", pat_str=".", mergeable_ranks=ranks, special_tokens={})
    for name in ("encoding_for_model", "get_encoding"):
        monkeypatch.setattr(tiktoken, name, lambda _: other)
    options = {"base_url": f"{server.url}/v1", "api_key": "none"}
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        embeddings(**options).embed_query("Hi")
    (wanted,) = lm.embed("Hi") / np.linalg.norm(lm.embed("Hi"))
    assert_equal(np.array(embeddings(check_embedding_ctx_length=False, **options).embed_query("Hi")), wanted)
    own = server.http.post("/v1/embeddings", json={"input": list(b"Hi"), "own_token_ids": True})
    assert_equal(np.array(own.json()["data"][0]["embedding"]), wanted)


@pytest.mark.usefixtures("offline")
def test_the_harness_scores_through_local_completions(need, server, lm, tmp_path):
    lm_eval, contexts, choices = need("lm_eval"), ["One", "Then two"], ["yes", "no"]
    model = need("lm_eval.models.openai_completions").LocalCompletionsAPI(
        base_url=f"{server.url}/v1/completions"
    )
    settings = {"doc_to_text": "text", "doc_to_choice": choices, "doc_to_target": 0}
    write_task(
        tmp_path, "task", [{"text": text} for text in contexts], output_type="multiple_choice", **settings
    )
    tasks = need("lm_eval.tasks").TaskManager(include_path=tmp_path, include_defaults=False).load(["task"])
    samples = lm_eval.evaluate(model, tasks, bootstrap_iters=0)["samples"]["task"]
    found = [[score for score, _ in sample["filtered_resps"]] for sample in samples]
    assert_equal(np.array(found), np.array([s.logprob for s in lm.score_choices(contexts, [" yes", " no"])]))
    whole = need("lm_eval.api.instance").Instance("loglikelihood_rolling", {}, ("A whole text",), 0)
    assert_equal(np.array(model.loglikelihood_rolling([whole])), lm.score("A whole text").logprob)
    assert model.tokenizer.decode(model.tok_encode("é!")) == "é!"


def test_an_echo_ends_with_the_drawn_token_even_if_that_ends_the_text(client):
    options = {"prompt": [1, 2], "echo": True, "logprobs": 1, "max_tokens": 1, "logit_bias": {"0": 100}}
    assert len(client.completions.create(model="", **options).choices[0].logprobs.token_logprobs) == 3


@pytest.mark.skipif(not os.environ.get("RWKV_JAX_DOWNLOAD"), reason="set RWKV_JAX_DOWNLOAD to fetch 270 MB")
@pytest.mark.usefixtures("optimised")
def test_smollm2_answers_in_its_own_template(launch):
    lm = rj.load("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32", cache_size=256)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    assert lm.template.render(question).endswith("France?<|im_end|>\n<|im_start|>assistant\n")
    assert lm.chat(question, temperature=0).text == "The capital of France is Paris."
    with launch(lm, is_warmed=False) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        options = {"model": "", "temperature": 0}
        first = client.responses.create(input=question, **options)
        second = client.responses.create(input="And of Italy?", previous_response_id=first.id, **options)
        more = [
            {"role": "assistant", "content": first.output_text},
            {"role": "user", "content": "And of Italy?"},
        ]
        whole = client.chat.completions.create(messages=question + more, **options)
        assert "Rome" in second.output_text == whole.choices[0].message.content
        assert second.usage.input_tokens == whole.usage.prompt_tokens
        city = {"properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
        options |= {"tools": [{"type": "function", "name": "weather", "parameters": city}]}
        called = client.responses.create(input="The weather in Rome?", tool_choice="required", **options)
        assert json.loads(called.output[0].arguments) == {"city": "Rome"}
