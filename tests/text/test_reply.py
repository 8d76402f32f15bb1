"""A reply's parts, with tokens chosen by the test. Every one must be allowed when it comes."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rwkv_jax.errors import UsageError
from rwkv_jax.text import open_tokenizer
from rwkv_jax.text.calls import FENCED, CallFormat, call_grammar
from rwkv_jax.text.grammar import compile_grammar
from rwkv_jax.text.messages import checked_tools
from rwkv_jax.text.reply import ReplyRules, ReplyStream

WORLD = open_tokenizer("world")
PLACE = {"$defs": {"P": {"type": "string"}}, "properties": {"at": {"$ref": "#/$defs/P"}}, "required": ["at"]}
TOOLS = checked_tools([{"name": "now"}, {"name": "weather", "parameters": PLACE}])
TAGGED = CallFormat("<tool_call>", "\n", "\n</tool_call>")
NOW, WEATHER = '{"name": "now", "arguments": {}}', '{"name": "weather", "arguments": {"at": "é\\"}"}}'
PLAIN = {"stops": ("!",), "next_turn": "\n\nUser:", "is_open": False, "is_thinking": False, "is_begun": False}
THINKING = {"is_open": True, "is_thinking": True}


def grammar(source):
    return compile_grammar(source, WORLD, 65536)


def calling(form=FENCED):
    return {"form": form, "call": grammar(call_grammar(TOOLS, form, several=True))}


def read(text, **rules):
    reply, answer = ReplyStream(ReplyRules(**PLAIN | rules), WORLD), ""
    for token in WORLD.encode(text):
        before = reply.grammar
        answer += reply.push(token)
        if before:
            before.push(token)
        if reply.stopped:
            break
    answer += reply.flush()
    return (
        "".join(reply.thoughts),
        answer,
        [(c["function"]["name"], c["function"]["arguments"]) for c in reply.calls],
    )


@pytest.mark.parametrize(
    ("text", "rules", "thought", "answer"),
    [
        (">\nHm! So.\n</think>\n\nYes! No", THINKING, "Hm! So.", "Yes"),
        (">Hm.\n\nUser: next", THINKING, "Hm.", ""),
        (">Cut </thi", THINKING, "Cut </thi", ""),
        (" <think>By itself</think> Yes ", {}, "By itself", "Yes"),
        (">\nOne\ntwo", {"is_open": True, "stops": ("\n",)}, "", "One"),
        ("\n\nLate.\n\nMore", {"stops": ("\n\n",)}, "", "Late."),
        ("\n\nUser: next", {"stops": ("\n\n",)}, "", ""),
        (" <thin", {}, "", "<thin"),
        ("> and on ", {"is_begun": True}, "", "> and on"),
    ],
)
def test_stops_apply_to_the_answer_alone(text, rules, thought, answer):
    assert read(text, **rules) == (thought, answer, [])


@given(st.lists(st.sampled_from(["<think>", "</think", ">", "\n", " ", "a", "!", "User:"])), st.booleans())
def test_the_parts_do_not_depend_on_where_tokens_end(pieces, is_thinking):
    def parts(pieces):
        reply = ReplyStream(ReplyRules(**PLAIN | (THINKING if is_thinking else {})), WORLD)
        answer = "".join(reply.push_text(piece) for piece in pieces if not reply.stopped) + reply.flush()
        return "".join(reply.thoughts), answer

    assert parts(pieces) == parts("".join(pieces)) == parts(["".join(pieces)])


def test_calls_are_read_in_either_format():
    both = [("now", "{}"), ("weather", '{"at": "é\\"}"}')]
    assert read(f" ```json\n[{NOW}, {WEATHER}]\n```", **calling()) == ("", "", both)
    assert read(f"Wait.\n<tool_call>\n{NOW}\n</tool_call>", **calling(TAGGED)) == ("", "Wait.", both[:1])
    assert read(" As in\n```json\n[1]", **calling()) == ("", "As in\n```json\n[1]", [])
    assert read(' ```json\n{"name": "no', **calling()) == ("", '```json\n{"name": "no', [])


@pytest.mark.parametrize("end", ["", "\n", "\n\n"])
@pytest.mark.parametrize(
    "form",
    [
        TAGGED._replace(between="\n</tool_call>\n<tool_call>\n", ending="\n\n"),
        CallFormat("Calls:", " ", "", "\n", "\n\n"),
    ],
)
def test_a_templates_own_format_holds_several_calls(form, end):
    first = form.gap + NOW
    text = first + form.between + WEATHER + form.closer + end
    assert [name for name, _ in read(form.opener + text, **calling(form))[2]] == ["now", "weather"]
    assert all(calling(form)["call"].after(each).complete for each in (text, first + form.closer + end))
    (stop,), (newline,) = WORLD.end_ids, WORLD.encode("\n")
    assert calling(form)["call"].after(first + form.closer).allowed([stop])[[stop, newline]].all()
    assert grammar(call_grammar(TOOLS, form, several=False)).after(text) is None
    cut = form.opener + first + form.between + WEATHER[:20]
    assert read(cut, **calling(form)) == ("", cut, [])


@pytest.mark.parametrize(
    "call",
    [NOW.replace("now", "other"), NOW.replace("now", "weather"), NOW.replace("{}", '{"more": 1}')],
)
def test_a_call_that_has_begun_must_fit_a_tool(call):
    with pytest.raises(UsageError, match="does not take"):
        read(f" ```json\n{call}", **calling())


def test_a_grammar_begins_where_the_thought_ends():
    rules = THINKING | {"bridge": ">\n", "closing": grammar('start: "</think>\\n"')}
    rules["answer"] = grammar({"type": "array"})
    assert read(">Free text.</think>\n[1]", **rules) == ("Free text.", "[1]", [])
    with pytest.raises(UsageError, match="does not take"):
        read(">Free text.</think>\nMore", **rules)


@pytest.mark.parametrize(
    ("schema", "start"),
    [({"type": "integer"}, ""), ({"type": "number"}, "0."), ({"type": "number"}, "1e"), ({}, '{"\\"": ')],
)
def test_a_number_ends_but_digits_in_a_string_go_on(schema, start):
    (digit,), (end,) = WORLD.encode("7"), WORLD.end_ids
    assert grammar(schema).after(start + "7" * 19).allowed([end])[digit]
    assert not grammar(schema).after(start + "7" * 20).allowed([end])[digit]
    assert grammar({}).after(json.dumps('"' + "7" * 30)[:-1]).allowed([end])[digit]


def test_a_rule_may_have_an_alternative_for_each_character():
    letters = " | ".join(json.dumps(chr(code)) for code in range(32, 127))
    allowed = grammar(f'start: l+ "é"\nl: {letters}').allowed()
    assert allowed[WORLD.encode(" hello")].all() and not allowed[WORLD.encode("\n")].any()
