"""Tools, thoughts and responses, through OpenAI's client."""

import json

import openai
import pydantic
import pytest

from rwkv_jax.serving.config import MB
from tests.tasks.generate.steering import ASKED, TOOLS, writing

FLAT = [{"type": "function", **tool["function"]} for tool in TOOLS]
ONE_CALL = {"model": "", "parallel_tool_calls": False}


class Answer(pydantic.BaseModel):
    sure: bool


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_and_its_result(client, lm, stream):
    def chat(messages, **options):
        options |= {"messages": messages, "tools": TOOLS, **ONE_CALL}
        if not stream:
            return client.chat.completions.create(**options).choices[0]
        # The client's own accumulator, without its demand for strict tools.
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in client.chat.completions.create(stream=True, **options):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot.choices[0]

    first = chat(ASKED, **writing("```json"))
    wanted = lm.chat(ASKED, tools=TOOLS, parallel_tool_calls=False, **writing("```json"))
    (call,) = first.message.tool_calls
    assert (first.finish_reason, first.message.content or None) == ("tool_calls", None)
    assert [call.function.name, call.function.arguments] == [*wanted.tool_calls[0]["function"].values()]
    result = {"role": "tool", "tool_call_id": call.id, "content": "20"}
    second = chat([*ASKED, first.message.model_dump(), result], seed=1, max_tokens=9)
    wanted = lm.chat([*ASKED, wanted.message, result], tools=TOOLS, seed=1, max_tokens=9)
    assert (second.message.content, second.message.tool_calls) == (wanted.text, None)
    named = chat(ASKED, tool_choice={"type": "function", "function": {"name": "indoors"}})
    assert named.message.tool_calls[0].function.name == "indoors"


def test_a_reply_that_is_cut_after_a_call_says_so(client):
    options = {"model": "", "messages": ASKED, "tools": TOOLS, "tool_choice": "required", "seed": 1}
    whole = client.chat.completions.create(parallel_tool_calls=False, **options)
    most = whole.usage.completion_tokens - 1
    (cut,) = client.chat.completions.create(parallel_tool_calls=False, max_tokens=most, **options).choices
    assert (whole.choices[0].finish_reason, cut.finish_reason) == ("tool_calls", "length")
    assert cut.message.tool_calls[0].function == whole.choices[0].message.tool_calls[0].function


def test_a_thought_comes_apart_and_a_schema_shapes_the_answer(client):
    options = {"model": "", "messages": ASKED, "response_format": Answer, "logit_bias": {"97": 100}}
    options |= {"reasoning_effort": "minimal", "extra_body": {"template": "g1"}}
    with client.chat.completions.stream(**options) as stream:
        streamed = stream.get_final_completion()
    for reply in (client.chat.completions.parse(**options), streamed):
        message = reply.choices[0].message
        assert message.reasoning_content == "a" * 64 and isinstance(message.parsed, Answer)


def test_a_response_is_a_state(client, server, lm):
    options = {"model": "", "instructions": "Be brief.", "max_output_tokens": 9, "extra_body": {"seed": 1}}
    first = client.responses.create(input="One", **options)
    read = server.dispatcher.totals["prompt_tokens"]
    second = client.responses.create(input="Two", previous_response_id=first.id, **options)
    assert server.dispatcher.totals["prompt_tokens"] - read == len("\n\nUser: Two\n\nAssistant:")
    opening = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "One"}]
    one = lm.chat(opening, seed=1, max_tokens=9)
    two = lm.chat([{"role": "user", "content": "Two"}], after=one.snapshot, seed=1, max_tokens=9)
    assert [first.output_text, second.output_text] == [one.text, two.text]
    assert second.usage.total_tokens == two.snapshot.n_tokens
    assert (second.status, second.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert client.responses.retrieve(second.id).output == second.output
    client.responses.delete(first.id)
    for gone in (first, client.responses.create(input="One", store=False, **options)):
        with pytest.raises(openai.NotFoundError, match="whole conversation"):
            client.responses.create(input="Two", previous_response_id=gone.id, **options)


def test_responses_stream_thoughts_calls_and_text(client):
    thinking = {"template": "g1", "thinking_budget": 3, "logit_bias": {"97": 100}}
    options = {"tools": FLAT, **ONE_CALL}
    with client.responses.stream(
        input=ASKED, tool_choice="required", extra_body=thinking, **options
    ) as stream:
        events, first = list(stream), stream.get_final_response()
    thought, call = first.output
    assert (thought.content[0].text, first.usage.output_tokens_details.reasoning_tokens >= 3) == ("aaa", True)
    assert list(json.loads(call.arguments)) == ["unit"]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [e.delta for e in events if e.type == "response.function_call_arguments.delta"] == [call.arguments]

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "20"}
    options |= {"text_format": Answer, "extra_body": {"logit_bias": {"96": -100}}}
    with client.responses.stream(input=[result], previous_response_id=first.id, **options) as stream:
        text = "".join(event.delta for event in stream if event.type == "response.output_text.delta")
        second = stream.get_final_response()
    assert second.output_parsed == Answer.model_validate_json(text)
    usage = second.usage
    new = "\n\nUser: Function output:\n20\n\nAssistant:"
    assert usage.input_tokens - usage.input_tokens_details.cached_tokens == len(new)
    again = client.responses.parse(input=[*ASKED, *first.output, result], **options)
    assert again.usage.input_tokens == usage.input_tokens - len(" <thinkaaa</think>")


def test_responses_keep_to_their_budget_and_outlive_the_server(launch, lm, tmp_path):
    def status(server, after=None):
        body = {"input": "a", "max_output_tokens": 1, "previous_response_id": after}
        response = server.http.post("/v1/responses", json=body)
        ids.append(response.json().get("id"))
        return response.status_code

    ids, settings = (
        [],
        {"dumps": tmp_path, "is_warmed": False, "responses_mb": 2.5 * lm._reader.replicas.state_bytes / MB},
    )
    with launch(**settings) as server:
        assert [status(server), status(server), status(server, ids[0]), status(server, ids[1])] == [
            200
        ] * 3 + [404]
    with launch(**settings) as server:
        assert [len(server.service.responses), status(server, ids[2])] == [2, 200]
    assert (tmp_path / "responses").stat().st_mode & 0o077 == 0
