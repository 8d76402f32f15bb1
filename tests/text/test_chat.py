import pytest
from hypothesis import given
from hypothesis import strategies as st

from rwkv_jax.errors import UsageError
from rwkv_jax.text.chat import choose_template, likely_template


def template(name):
    return choose_template(name)


def messages(*turns):
    return [{"role": role, "content": content} for role, content in turns]


HELLO = messages(("user", "Hi"))


@pytest.mark.parametrize(
    ("name", "prompt"),
    [
        ("world", "System: S\n\nUser: a\n\nAssistant: b\n\nUser: c\n\nAssistant:"),
        ("G1", "System: S\n\nUser: a\n\nAssistant: b\n\nUser: c\n\nAssistant: <think>\n</think"),
        ("g1-Think", "System: S\n\nUser: a\n\nAssistant: b\n\nUser: c\n\nAssistant: <think"),
        ("RAVEN", "S\n\nBob: a\n\nAlice: b\n\nBob: c\n\nAlice:"),
    ],
)
def test_prompts_are_those_of_training(name, prompt):
    turns = messages(("system", "S"), ("user", " a\n"), ("assistant", "b"), ("user", "c"))
    assert template(name).render(turns) == prompt


@pytest.mark.parametrize(
    ("vocab_size", "model_name", "name"),
    [
        (65536, None, "world"),
        (65536, "RWKV-x070-World-0.1B-v2.8-20241210-ctx4096.pth", "world"),
        (65536, "rwkv7-g1d-0.1b-20260129-ctx8192.pth", "g1"),
        (65536, "RWKV7_G0a2-7.2B", "g1"),
        (65536, "config1-g12.pth", "world"),
        (50277, "RWKV-4-Raven-7B.pth", "raven"),
        (50304, None, "raven"),
    ],
)
def test_the_default_follows_the_model(vocab_size, model_name, name):
    assert likely_template(vocab_size, [model_name or ""]) == name


def test_a_last_assistant_message_is_continued():
    assert template("g1").render(HELLO + messages(("assistant", "Well "))) == "User: Hi\n\nAssistant: Well"
    assert template("g1").render(HELLO + messages(("assistant", ""))) == template("g1").render(HELLO)


@given(st.lists(st.sampled_from(["\n", "\r\n", "\r", " ", "User:", "Assistant:", "x"])).map("".join))
def test_content_cannot_fake_a_turn(content):
    turns = template("world").render(messages(("user", content))).split("\n\n")
    assert len(turns) == 2 and turns[1] == "Assistant:"


@pytest.mark.parametrize("read", ["", "\n", "\n\n", "\n\nUs", "\n\nUser:"])
def test_the_gap_between_turns_is_read_exactly_once(read):
    assert read + template("world").render(HELLO, f"é.{read}".encode()[1:]) == "\n\nUser: Hi\n\nAssistant:"


@pytest.mark.parametrize(
    ("name", "text", "reply"),
    [
        ("world", " Hello.\n", "Hello."),
        ("world", "> quoted", "> quoted"),
        ("g1", ">\nHello.", "Hello."),
        ("g1-think", ">Hm.</think>\nHello. ", "<think>Hm.</think>\nHello."),
        ("g1-think", " continued", "continued"),
    ],
)
def test_replies_are_clean_and_only_ever_grow(name, text, reply):
    assert template(name).reply(text) == reply
    assert all(reply.startswith(template(name).reply(text[:size])) for size in range(len(text)))


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ("Hi", "list of messages"),
        (HELLO[0], "list of messages"),
        (None, "list of messages"),
        ([], "no messages"),
        (["Hi"], "Message 0 is 'Hi'"),
        ([*HELLO, {"role": "user"}], "Message 1"),
        (messages(("robot", "x")), "role 'robot'"),
        (messages(("user", None)), "must be a string"),
    ],
)
def test_bad_messages_are_explained(bad, message):
    with pytest.raises(UsageError, match=message):
        template("world").render(bad)


def test_an_unknown_template_lists_the_known():
    with pytest.raises(UsageError, match="world, g1, g1-think, raven"):
        template("chatml")


def test_a_last_assistant_message_keeps_its_line_break():
    assert template("world").render(HELLO + messages(("assistant", "```py\r\n"))).endswith(": ```py\n")


def test_tools_are_spelled_as_g1_reads_them():
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"x":"é"}'}}
    turns = [*HELLO, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "7"}]
    tool = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
    assert template("world").render(turns, tools=[tool]).split("\n\n") == [
        'System: Tools:\n[{"name": "f", "parameters": {"type": "object"}}]\n'
        "Return only a JSON function call.",
        "User: Hi",
        'Assistant: ```json\n{"name": "f", "arguments": {"x": "é"}}\n```',
        "User: Function output:\n7",
        "Assistant:",
    ]
