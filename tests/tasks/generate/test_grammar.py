import json
import re
import sys

import pytest

import rwkv_jax as rj

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 4}, "age": {"enum": [7, 40]}},
    "required": ["name", "age"],
    "additionalProperties": False,
}


def test_every_sample_follows_its_own_grammar(lm):
    grammars = [SCHEMA, re.compile(r"[a-c]{3}-é", re.IGNORECASE), 'start: "yes" | "no"', None]
    person, code, answer, free = lm.generate(["a", "b", "c", "d"], grammar=grammars, seed=[1, 2, 3, 4])
    found = json.loads(person.text)
    assert list(found) == ["name", "age"] and len(found["name"]) <= 4 and found["age"] in (7, 40)
    assert grammars[1].fullmatch(code.text)
    assert answer.text in ("yes", "no")
    assert [r.finish_reason for r in (person, code, answer)] == ["stop"] * 3
    assert free.tokens == lm.generate("d", seed=4).tokens


def test_the_end_token_comes_only_where_the_text_is_complete(lm):
    result = lm.generate("a", grammar='root ::= "ab" "c"*', logit_bias={0: 100})
    assert (result.text, result.finish_reason) == ("ab", "end")
    assert lm.generate("a", grammar=re.compile("abc*"), end_ids=[], max_tokens=5).text == "abccc"
    assert lm.generate("a", grammar=re.compile(""), end_ids=[]).tokens == []


@pytest.mark.parametrize("template", ["world", "g1"])
def test_a_reply_is_exactly_what_the_grammar_allows(lm, template):
    messages = [{"role": "user", "content": "Hi"}]
    assert lm.chat(messages, template=template, grammar=re.compile(">a\n\nb ")).text == ">a\n\nb "


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grammar": 3}, "JSON schema"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": "root ::= missing"}, "missing"),
        ({"grammar": "a" * (2**21 + 1)}, "limit is 2,097,152"),
        ({"grammar": {"type": "colour"}}, "colour"),
        ({"grammar": re.compile("a"), "beams": 2}, "Beam"),
        ({"grammar": re.compile("a"), "banned_tokens": [97]}, "banned"),
    ],
)
def test_what_cannot_be_followed_is_refused(lm, options, message):
    with pytest.raises(rj.RWKVError, match=message):
        lm.generate("a", **options)


def test_a_missing_library_names_its_extra(lm, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(rj.RWKVError, match=r"pip install '\.\[grammar\]'"):
        lm.generate("a", grammar=SCHEMA)


@pytest.mark.parametrize(("first", "sign"), [("start", ":"), ("root", " ::=")])
def test_a_chain_of_rules_too_long_for_the_usual_stack(lm, first, sign):
    chain = "".join(f"r{n}{sign} r{n + 1}\n" for n in range(5000))
    assert lm.generate("a", grammar=f'{first}{sign} r0\n{chain}r5000{sign} "end"').text == "end"


def test_gbnf_may_recur_and_use_rules_before_they_are_given(lm):
    grammar = (
        '# A list.\nroot ::= "[" more-items "]"\nmore-items ::= item | item "," more-items\nitem ::= [a-b]'
    )
    assert re.fullmatch(r"\[[ab](,[ab])*\]", lm.generate("a", grammar=grammar, seed=1).text)


def test_a_schema_with_many_optional_properties(lm):
    schema = {"properties": {f"k{n}": {"type": "null"} for n in range(600)}, "additionalProperties": False}
    assert lm.generate("a", grammar=schema | {"type": "object"}, max_tokens=3, seed=1).text.startswith("{")
