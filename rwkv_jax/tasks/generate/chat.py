"""From conversations to prompts."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from rwkv_jax.errors import UsageError
from rwkv_jax.model.texts import is_iterable
from rwkv_jax.tasks.generate.call import Call
from rwkv_jax.tasks.generate.results import Generation
from rwkv_jax.tasks.generate.settings import with_stops
from rwkv_jax.tasks.generate.streams import cleaned
from rwkv_jax.tasks.prompts import Reader
from rwkv_jax.text.chat import Template


class Turn(NamedTuple):
    """The prompt for a reply, the strings that end it, and what makes a message of its text."""

    prompt: str
    stops: tuple[str, ...]
    clean: Callable[[str], str]


def next_turn(template: Template, messages: Any, tail: bytes, has_grammar: bool) -> Turn:
    prompt, begun = template.render(messages, tail), _is_begun(messages)
    if has_grammar:
        # The grammar alone shapes the reply, so the model cannot close the template's open tag itself.
        return Turn(prompt + (">" if template.opening and not begun else ""), (), str)
    # More of a message that was begun must keep the space that joins it on.
    return Turn(prompt, template.stops, str.rstrip if begun else template.reply)


def chat(reader: Reader, messages: Any, template: Template, options: Mapping[str, Any], stream: bool) -> Any:
    """`messages` is one conversation or a list of them."""
    if reader.tokenizer is None:
        raise UsageError("A chat is text, so it needs a tokenizer. Name one.")
    if is_iterable(messages) and not isinstance(messages, str | Mapping):
        messages = list(messages)
    is_many = isinstance(messages, list) and bool(messages) and isinstance(messages[0], list | tuple)
    conversations = messages if is_many else [messages]
    origins = reader.snapshots.origins(options["after"], len(conversations))
    has_grammar = options["grammar"] is not None
    if isinstance(options["grammar"], list | tuple) and None in options["grammar"]:
        raise UsageError("In a chat, give a grammar for every conversation or for none.")
    turns = [
        next_turn(template, conversation, origin._tail if origin else b"", has_grammar)
        for conversation, origin in zip(conversations, origins, strict=True)
    ]
    prompts, cleaners = [turn.prompt for turn in turns], [turn.clean for turn in turns]
    stop = with_stops(options["stop"], turns[0].stops)
    call = Call(reader, prompts, {**options, "after": origins, "stop": stop})
    if stream:
        return call.stream(cleaners[0])
    results = list(map(_clean_all, call.run(), cleaners))
    return results if is_many else results[0]


def _is_begun(messages: Any) -> bool:
    return messages[-1]["role"] == "assistant" and bool(messages[-1]["content"].strip())


def _clean_all(result: Generation | list[Generation], clean: Callable[[str], str]) -> Any:
    return [cleaned(each, clean) for each in result] if isinstance(result, list) else cleaned(result, clean)
