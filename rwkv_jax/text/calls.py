"""How a model is told of tools, how it writes a call, and the grammar that keeps a call valid."""

import json
import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple

from rwkv_jax.text.grammar import JSON_LAYOUT, JsonLark
from rwkv_jax.text.messages import Message, Tool, as_json

_NAME, _ARGUMENTS = '{"name": ', ', "arguments": '


class CallFormat(NamedTuple):
    """A call is `opener`, `gap`, a JSON object with `name` and `arguments`, and `closer`.

    More objects may follow the first, each after `between`. `ending` is any text that ends a turn.
    """

    opener: str
    gap: str
    closer: str
    between: str = ""
    ending: str = ""


# G1's. A fence has other uses, so it is a call only where it begins the answer. It may hold several.
FENCED = CallFormat("```json", "\n", "\n```")


def described(tool: Tool) -> dict[str, Any]:
    return {key: value for key, value in tool.items() if key != "strict"}


def in_plain_turns(messages: Sequence[Message], tools: Sequence[Tool]) -> list[dict[str, Any]]:
    """The conversation with its tools, calls and results spelled out as G1 models read them."""
    turns = []
    for message in messages:
        turn = dict(message)
        if calls := [call["function"] for call in turn.pop("tool_calls", [])]:
            body = as_json(calls if len(calls) > 1 else calls[0])
            turn["content"] = f"{turn['content']}\n{FENCED.opener}{FENCED.gap}{body}{FENCED.closer}".lstrip()
        elif turn["role"] == "tool":
            turn = {"role": "user", "content": f"Function output:\n{turn['content']}"}
        turns.append(turn)
    if tools:
        catalogue = f"Tools:\n{as_json(list(map(described, tools)))}\nReturn only a JSON function call."
        place = next((i for i, turn in enumerate(turns) if turn["role"] != "system"), len(turns))
        turns.insert(place, {"role": "system", "content": catalogue})
    return turns


def call_grammar(tools: Sequence[Tool], form: CallFormat, several: bool) -> JsonLark:
    """What may follow the opener."""
    rules = []
    for index, tool in enumerate(tools):
        schema = dict(tool["parameters"])
        if "properties" in schema and not schema.keys() & {"allOf", "anyOf", "oneOf", "$ref"}:
            schema.setdefault("additionalProperties", False)  # A function takes only what it names.
        # One keyword that cannot be enforced should not fail every chat of a client that attaches tools.
        lenient = dict.fromkeys(("lenient", "coerce_one_of"), not tool.get("strict"))
        head = as_json(_NAME + as_json(tool["name"]) + _ARGUMENTS)
        rules += [
            f'call{index}: {head} arguments{index} "}}"',
            f"arguments{index}: %json {json.dumps(schema | {'x-guidance': JSON_LAYOUT | lenient})}",
        ]
    body = '(call | "[" call (", " call)* "]")' if several and form == FENCED else "call"
    gap, closer = (as_json(text) if text else "" for text in (form.gap, form.closer))
    if several and form.between:
        # Each way to end is one literal, because the lexer never goes back from the start of `between`.
        ends = dict.fromkeys(
            as_json(form.closer + more) for more in ("", "\n", form.ending) if form.closer + more
        )
        body, closer = f"call ({as_json(form.between)} call)*", f"({' | '.join(ends)}){'' if closer else '?'}"
    choice = " | ".join(f"call{index}" for index in range(len(tools)))
    return JsonLark("\n".join(["%llguidance {}", f"start: {gap} {body} {closer}", f"call: {choice}", *rules]))


def read_calls(text: str, form: CallFormat) -> list[dict[str, Any]]:
    """The calls in a text that `call_grammar` allows, in OpenAI's shape. There are none if it was cut."""
    decode, calls = json.JSONDecoder().raw_decode, []
    try:
        _, end = decode(text := text.lstrip())
        while form.between and text.startswith(form.between + "{", end):
            _, end = decode(text, end + len(form.between))
        at = 0
        while (at := text.find(_NAME, at, end)) >= 0:
            name, at = decode(text, at + len(_NAME))
            _, at = decode(text, first := at + len(_ARGUMENTS))
            function = {"name": name, "arguments": text[first:at]}
            calls.append({"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function})
    except (ValueError, RecursionError):
        return []
    return calls
