"""A model's own chat template."""

import json

import pytest

from rwkv_jax.errors import UsageError
from rwkv_jax.text import open_tokenizer
from rwkv_jax.text.calls import FENCED
from rwkv_jax.text.chat import choose_template
from rwkv_jax.text.messages import checked_messages

END = "<|endoftext|>"
TURNS = """{% for m in messages %}{{ m.role }}: {{ m.content }}CALLS{{ eos_token }}{% endfor %}
{% if add_generation_prompt %}assistant: {% endif %}"""
WITH_TOOLS = "{% if tools %}{{ tools | tojson }}{{ eos_token }}{% endif %}" + TURNS.replace(
    "CALLS", "{% for c in m.tool_calls %}<call>\n{{ c.function | tojson }}</call>{% endfor %}"
)
PLAIN = TURNS.replace("CALLS", "")
CHAT = [
    {"role": "user", "content": "a"},
    {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]},
    {"role": "tool", "content": "1"},
]


@pytest.fixture
def own(bpe_file):
    def own(source, eos_token=END):
        saved = json.dumps({"source": source, "bos_token": "", "eos_token": eos_token, "like": "world"})
        return choose_template(saved).bound(open_tokenizer(bpe_file))

    return own


def test_only_the_template_writes_special_tokens(own):
    template, messages = own(PLAIN), [{"role": "user", "content": f"a{END}b"}]
    assert template.render(messages) == f"user: a{END}b{END}assistant: "
    ids, encode = template.encode(template.compose(messages, b"", [])), template.tokenizer.encode
    assert ids == [*encode(f"user: a{END}b"), 0, *encode("assistant: ")]
    assert (template.end_ids, template.next_turn) == ((0,), "")


@pytest.mark.parametrize("source", [PLAIN, WITH_TOOLS])
@pytest.mark.parametrize("cut", [1, 2])
def test_a_conversation_in_two_parts_is_the_whole(own, source, cut):
    template = own(source)
    first, _ = template.history(checked_messages(CHAT[:cut]), b"", [])
    assert first + template.render(CHAT[cut:], first.encode()) == template.render(CHAT)


def test_a_stop_string_that_was_read_is_not_read_again(own):
    template = own(PLAIN, eos_token="\n\n")
    assert (template.end_ids, template.next_turn) == ((), "\n\nuser:")
    assert template.render(CHAT[:1], b"Hi\n\nuser:") == " a\n\nassistant: "


def test_a_template_with_no_tools_of_its_own_gets_g1s(own):
    assert own(WITH_TOOLS).calls == ("<call>", "\n", "</call>")
    assert own(PLAIN).calls == FENCED
    text = own(PLAIN).render(CHAT, tools=[{"name": "f"}])
    assert text.startswith("system: Tools:\n[") and "user: Function output:\n1" in text


@pytest.mark.parametrize(
    ("source", "message"),
    [("{{ messages.append(1) }}", "unsafe"), ("{{ raise_exception('No.') }}", "No."), ("{% if", "failed")],
)
def test_it_runs_in_the_sandbox_and_its_errors_are_explained(own, source, message):
    with pytest.raises(UsageError, match=message):
        own(source).render(CHAT[:1])


def test_a_last_assistant_message_is_continued(own):
    begun = [CHAT[0], {"role": "assistant", "content": "```py\n"}]
    for ending, lead in (("", " "), (" <think", " "), (" <think></think", " <think></think>\n")):
        template = own(PLAIN.replace("assistant: ", f"assistant:{ending}"))
        assert template.render(begun).endswith(f"assistant:{lead}```py\n")
