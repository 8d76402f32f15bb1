"""A model's own chat template."""

import json

import jinja2
import pytest

import rwkv_jax as rj
from rwkv_jax.errors import UsageError
from rwkv_jax.text import open_tokenizer, sandbox
from rwkv_jax.text.calls import FENCED
from rwkv_jax.text.chat import choose_template
from rwkv_jax.text.messages import checked_messages
from tests.snapshots.samples import FROZEN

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
    assert own(WITH_TOOLS).calls == ("<call>", "\n", "</call>", "</call><call>\n", "")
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


GROWING = "{% set n = namespace(s=START) %}{% for _ in range(99) %}{% set n.s = STEP %}{% endfor %}"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}", "0.2 s"),
        (
            "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(40) }}",
            "0.2 s",
        ),
        ("{% for _ in range(9999) %}ab{% endfor %}", "1,000 characters"),
        ("{{ ('a' * 10**12) | length }}", "1,000 characters"),
        ("{{ 9 ** (9 ** 9) }}", "bits"),
        (GROWING.replace("START", "9").replace("STEP", "n.s * n.s"), "bits"),
        *(
            (GROWING.replace("START", "'a'").replace("STEP", step), "1,000 characters")
            for step in ("n.s ~ n.s", "n.s + n.s", "[n.s, n.s] | join", "n.s.replace('a', 'aa')")
        ),
    ],
)
def test_its_time_and_size_are_limited(own, monkeypatch, source, message):
    if message == "0.2 s":  # The others would pass it during a long garbage collection.
        monkeypatch.setattr(sandbox, "MOST_SECONDS", 0.2)
    monkeypatch.setattr(sandbox, "MOST_CHARACTERS", 1000)
    with pytest.raises(UsageError, match=message):
        own(source).render(CHAT[:1])


def test_the_limits_change_no_text():
    source = """{% macro twice(x) %}{{ x ~ x | upper }}{% endmacro %}
    {% set block | trim %} {{ 2 ** 3 * 2 + 1 }} {% endset %}{% filter upper %}a{{ block }}{% endfilter %}
    {% for x in tree if x recursive %}{{ loop(x) if x is not string else twice(x) * loop.length }}{% endfor %}
    {{ missing | default('-') }}{{ tree | select('string') | map('upper') | join(',') }}"""
    tree = ["a", "", ["b", "c"]]
    plain = jinja2.Template(source, trim_blocks=True, lstrip_blocks=True)
    assert sandbox.render(source, tree=tree) == plain.render(tree=tree)


def test_no_call_of_a_message_is_left_out(own):
    twice = [CHAT[0], CHAT[1] | {"tool_calls": CHAT[1]["tool_calls"] * 2}]
    assert own(WITH_TOOLS).render(twice).count("<call>") == 2
    assert own(WITH_TOOLS, eos_token="\n\n").calls.ending == "\n\n"
    first_only = own(WITH_TOOLS.replace("m.tool_calls", "(m.tool_calls or [])[:1]"))
    assert first_only.calls == ("<call>", "\n", "</call>", "", "")
    with pytest.raises(UsageError, match="only one call"):
        first_only.render(twice)


def test_a_model_that_was_saved_with_its_own_template_opens():
    lm = rj.load(FROZEN / "template-v1.safetensors", dtype="float32")
    assert (lm.template.name, lm.template.like, lm.fingerprint) == (
        "own",
        "g1",
        "c3879aa17b944a520342fa51b43c4aa6",
    )
    assert lm.template.render(CHAT[:1]) == "<s>user: a</s>assistant:"
    assert rj.load(FROZEN / "model-v1.safetensors").template.name == "world"


def test_a_last_assistant_message_is_continued(own):
    begun = [CHAT[0], {"role": "assistant", "content": "```py\n"}]
    for ending, lead in (("", " "), (" <think", " "), (" <think></think", " <think></think>\n")):
        template = own(PLAIN.replace("assistant: ", f"assistant:{ending}"))
        assert template.render(begun).endswith(f"assistant:{lead}```py\n")
