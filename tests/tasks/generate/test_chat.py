"""`lm.chat`."""

import json

import pytest

import rwkv_jax as rj
from tests.checks import assert_equal, numbers
from tests.tasks.generate.steering import ASKED, TOOLS, UNITS, writing

# Few letters, so that a reply soon meets a blank line.
OPTIONS = {"banned_tokens": [i for i in range(256) if i not in b"ab \n"], "temperature": 9.0, "seed": 2}


def user(text):
    return [{"role": "user", "content": text}]


def test_a_reply_is_the_generation_after_the_template(lm):
    wanted = lm.generate("User: Hi\n\nAssistant:", stop="\n\n", **OPTIONS)
    out = lm.chat(user("Hi"), **OPTIONS)
    assert (out.tokens, out.text, out.finish_reason) == (wanted.tokens, wanted.text.strip(), "stop")
    stream = lm.chat(user("Hi"), stream=True, **OPTIONS)
    assert "".join(stream) == stream.result.text == out.text


@pytest.mark.parametrize("max_tokens", [1, 128])
def test_a_later_turn_follows_one_blank_line(lm, max_tokens):
    first = lm.chat(user("Hi"), max_tokens=max_tokens, **OPTIONS)
    second = lm.chat(user("More"), after=first.snapshot, max_tokens=0)
    reply = bytes(first.tokens).decode().rstrip("\n")
    assert_equal(
        numbers(second.snapshot),
        numbers(lm.read(f"User: Hi\n\nAssistant:{reply}\n\nUser: More\n\nAssistant:")),
    )


def test_many_conversations_give_a_list(lm):
    results = lm.chat([user("One"), user("Two")], template="raven", **OPTIONS | {"seed": [1, 2]})
    assert results[1].tokens == lm.generate("Bob: Two\n\nAlice:", stop="\n\n", **OPTIONS).tokens


def test_a_model_that_begins_a_call_is_kept_to_a_tool_and_reads_its_result(lm):
    reply = lm.chat(ASKED, tools=TOOLS, parallel_tool_calls=False, **writing("```json"))
    ((name, arguments),) = (call["function"].values() for call in reply.tool_calls)
    assert name in ("indoors", "outdoors") and json.loads(arguments) in ({"unit": "C"}, {"unit": "F"})
    assert (reply.text, reply.finish_reason) == ("", "stop")

    forced = lm.chat(ASKED, tools=TOOLS, tool_choice={"name": "outdoors"}, seed=0)
    assert forced.tool_calls[0]["function"]["name"] == "outdoors"
    result, options = [{"role": "tool", "content": "20"}], {"tools": TOOLS, "max_tokens": 0}
    whole = lm.chat([*ASKED, forced.message, *result], **options)
    assert_equal(numbers(lm.chat(result, after=forced.snapshot, **options).snapshot), numbers(whole.snapshot))


def test_tools_may_be_switched_off_or_stand_beside_a_grammar(lm):
    options = writing("```json") | {"max_tokens": 7, "tools": TOOLS}
    assert lm.chat(ASKED, tool_choice="none", **options).text == "```json"
    options |= {"max_tokens": 200, "grammar": 'start: "Warm"', "parallel_tool_calls": False}
    assert len(lm.chat(ASKED, **options).tool_calls) == 1
    assert lm.chat(ASKED, **options | writing("W")).text == "Warm"


@pytest.mark.parametrize(("written", "budget", "thought"), [(">ab</think", None, "ab"), (">abcd", 4, "abc")])
def test_a_grammar_and_stops_apply_after_the_thought(lm, written, budget, thought):
    options = writing(written) | {"template": "g1", "think": True, "thinking_budget": budget, "stop": "b"}
    reply = lm.chat(ASKED, grammar=UNITS | {"additionalProperties": False}, **options)
    assert (reply.reasoning_content, list(json.loads(reply.text))) == (thought, ["unit"])
    assert bytes(reply.tokens).decode() == f">{thought}</think>\n{reply.text}"
    stream = lm.chat(ASKED, grammar='start: "xbz"', stream=True, **options)
    assert ("".join(stream.thoughts()), "".join(stream)) == (thought, "x")
    called = lm.chat(ASKED, tools=TOOLS, tool_choice="required", parallel_tool_calls=False, **options)
    assert (called.reasoning_content, len(called.tool_calls)) == (thought, 1)


def test_beams_give_a_clean_reply(lm):
    reply = lm.chat(ASKED, template="g1-think", beams=2, max_tokens=3, logit_bias={97: 100})
    assert (reply.reasoning_content, reply.text) == ("aaa", "")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": [{"type": "web_search"}]}, "only functions"),
        ({"tools": TOOLS * 2}, "Two tools"),
        ({"tools": TOOLS, "tool_choice": {"name": "other"}}, "not among"),
        ({"tools": TOOLS, "tool_choice": "sometimes"}, "tool_choice"),
        ({"tool_choice": "required"}, "no `tools`"),
        ({"thinking_budget": -1}, "thinking_budget"),
    ],
)
def test_bad_wishes_are_explained(lm, options, message):
    with pytest.raises(rj.RWKVError, match=message):
        lm.chat(ASKED, **options)
