"""`lm.chat`."""

import pytest

from tests.checks import assert_equal, numbers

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
