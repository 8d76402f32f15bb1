"""A conversation's messages and tools, checked, in the shapes that OpenAI's API and Jinja templates use."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from rwkv_jax.errors import UsageError

Message = Mapping[str, Any]
Tool = Mapping[str, Any]  # `name`, `parameters`, and perhaps `description` and `strict`.

_ROLES = ("system", "user", "assistant", "tool")
_EXAMPLE = '{"role": "user", "content": "Hello"}'
_TOOL_EXAMPLE = '{"type": "function", "function": {"name": "now", "parameters": {"type": "object"}}}'


def checked_messages(messages: Any) -> list[dict[str, Any]]:
    """Copies in which `content` is always text, and a call's `arguments` are parsed."""
    if not _is_list(messages):
        raise UsageError(
            f"Expected a list of messages such as {_EXAMPLE}, but got {type(messages).__name__}."
        )
    checked = [_message(index, message) for index, message in enumerate(messages)]
    if not checked:
        raise UsageError(f"There are no messages. Give at least one, such as {_EXAMPLE}.")
    return checked


def begun_reply(messages: list[dict[str, Any]]) -> str | None:
    """The text that a reply is to continue, if the last message is the assistant's."""
    last = messages[-1]
    return last["content"] if last["role"] == "assistant" and "tool_calls" not in last else None


def checked_tools(tools: Any) -> list[Tool]:
    """Each may be OpenAI's wrapper, or the function that is inside it."""
    if not _is_list(tools := tools or []):
        raise UsageError(f"`tools` must be a list of tools such as {_TOOL_EXAMPLE}.")
    checked: dict[str, Tool] = {}
    for index, tool in enumerate(tools):
        if isinstance(tool, Mapping) and (kind := tool.get("type", "function")) != "function":
            raise UsageError(f"Tool {index} has the type {kind!r:.40}, and only functions can be called.")
        function = _function(tool, f"Tool {index}", _TOOL_EXAMPLE)
        if not isinstance(schema := function.get("parameters") or {"properties": {}}, Mapping):
            raise UsageError(f"The parameters of tool {index} must be a JSON schema.")
        if function["name"] in checked:
            raise UsageError(f"Two tools are named {function['name']!r:.80}. Rename one.")
        kept = {key: function[key] for key in ("name", "description", "strict") if function.get(key)}
        checked[function["name"]] = kept | {"parameters": {"type": "object", **schema}}
    as_json(list(checked.values()))
    return list(checked.values())


def callable_tools(tools: list[Tool], choice: Any) -> tuple[list[Tool], bool]:
    """The tools that `tool_choice` allows, and whether one must be called."""
    if choice in (None, "auto", "none"):
        return [] if choice == "none" else tools, False
    if not tools:
        raise UsageError("`tool_choice` asks for a call, and there are no `tools`.")
    if choice in ("required", "any"):
        return tools, True
    name = _function(choice, "`tool_choice`", '"auto", "none", "required" or {"name": "now"}')["name"]
    if not (named := [tool for tool in tools if tool["name"] == name]):
        raise UsageError(f"`tool_choice` names {name!r:.80}, which is not among the `tools`.")
    return named, True


def as_json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"Tools and their arguments must be JSON: {error}") from None


def _message(index: int, message: Any) -> dict[str, Any]:
    if not (
        isinstance(message, Mapping) and "role" in message and message.keys() & {"content", "tool_calls"}
    ):
        raise UsageError(f"Message {index} is {message!r:.60}, but expected a dict such as {_EXAMPLE}.")
    checked = {key: value for key, value in message.items() if key != "tool_calls"}
    if (role := message["role"]) not in _ROLES:
        raise UsageError(f"Message {index} has the role {role!r}. Choose from {', '.join(_ROLES)}.")
    if calls := message.get("tool_calls"):
        if role != "assistant" or not _is_list(calls):
            raise UsageError(f"Message {index} has `tool_calls`, which must be a list, and the assistant's.")
        checked |= {"content": message.get("content") or "", "tool_calls": [_call(index, c) for c in calls]}
    if not isinstance(content := checked.get("content"), str):
        raise UsageError(f"The content of message {index} must be a string, not {type(content).__name__}.")
    return checked


def _call(index: int, call: Any) -> dict[str, Any]:
    function = _function(call, f"A call in message {index}", '{"name": "now", "arguments": "{}"}')
    if isinstance(arguments := function.get("arguments") or {}, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError) as error:
            raise UsageError(f"The arguments of a call in message {index} are not JSON: {error}") from None
    made = {"name": function["name"], "arguments": arguments}
    return {"id": call.get("id", ""), "type": "function", "function": made}


def _function(given: Any, what: str, example: str) -> Mapping[str, Any]:
    function = given.get("function", given) if isinstance(given, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str) and function["name"]):
        raise UsageError(f"{what} is {given!r:.60}, but expected one such as {example}.")
    return function


def _is_list(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
