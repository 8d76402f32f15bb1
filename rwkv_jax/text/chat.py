"""Chat templates: messages to the prompt that a model was trained on, and its output to a message."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from rwkv_jax.errors import UsageError
from rwkv_jax.text.loading import GPT_NEOX_SIZES

Message = Mapping[str, str]

_ROLES = ("system", "user", "assistant")
_GAP = "\n\n"
_THINKING_MODEL = re.compile(r"(?<![a-z0-9])g[01](?!\d)", re.IGNORECASE)
_WORLD_MODEL = re.compile(r"rwkv.*world", re.IGNORECASE)
# Official folders give only a size and a date, as in RWKV7-1.5B-20260805. GGUF has spaces for the dashes.
_DATED_MODEL = re.compile(r"rwkv-?7[-_ ][\d.]+b[-_ ](20\d{6})", re.IGNORECASE)
_LAST_WORLD_DATE = "20250211"
_EXAMPLE = '{"role": "user", "content": "Hello"}'


@dataclass(frozen=True)
class Template:
    """A chat format. Each turn is a speaker's label and a message, with a blank line between them."""

    name: str
    stops: tuple[str, ...]
    system: str = "System:"
    user: str = "User:"
    assistant: str = "Assistant:"
    # What the reply is made to begin with. A tag is left open because ">" shares a token with what follows.
    opening: str = ""
    # What takes the place of the ">" with which the model closes that tag.
    closed: str = ">"
    # What comes between the prompt and the first word of a reply that has no thought.
    lead: str = " "

    def render(self, messages: Iterable[Message], tail: bytes = b"") -> str:
        """The prompt for the next reply, or for more of the last message if that is the assistant's.

        `tail` is the last bytes that the state has read, if it has read any.
        """
        turns = _checked(messages)
        begun = turns.pop()[1] if turns[-1][0] == "assistant" else ""
        turns.append(("assistant", begun or self.opening))
        # No space follows a last colon: it belongs to the first token of the reply.
        text = _GAP.join(f"{getattr(self, role)} {content}".strip() for role, content in turns)
        if not tail:
            return text
        # A reply that ran into a stop string has already read the start of the next turn.
        text = _GAP + text
        label = text[: len(f"{_GAP}{getattr(self, turns[0][0])}")].encode()
        return text[max(size for size in range(len(label) + 1) if tail.endswith(label[:size])) :]

    def reply(self, text: str) -> str:
        """Generated text as a message. More text only ever adds to the result, so it can be streamed."""
        return (self.closed + text[1:] if text.startswith(">") else text).strip()


# G1 models write paragraphs, so a blank line alone does not end their turn.
_TEMPLATES = {
    template.name: template
    for template in (
        Template("world", (_GAP,)),
        Template("g1", ("\n\nUser:",), opening="<think>\n</think", closed="", lead=">\n"),
        Template("g1-think", ("\n\nUser:",), opening="<think", closed="<think>", lead=">\n</think>\n"),
        Template("raven", (_GAP,), system="", user="Bob:", assistant="Alice:"),
    )
}


def likely_template(vocab_size: int, names: Iterable[str] = (), own: str = "") -> str:
    """The template that a model was most likely trained on. The first of its names that tells decides.

    `own` is the text of any Jinja template that came with it, which is never run.
    """
    if vocab_size in GPT_NEOX_SIZES:
        return "raven"
    for name in names:
        if _THINKING_MODEL.search(name):
            return "g1"
        if dated := _DATED_MODEL.search(name):
            return "g1" if dated[1] > _LAST_WORLD_DATE else "world"
        if _WORLD_MODEL.search(name):
            return "world"
    return "g1" if "<think" in own else "world"


def choose_template(name: Template | str) -> Template:
    if isinstance(name, Template):
        return name
    if not isinstance(name, str) or name.lower() not in _TEMPLATES:
        raise UsageError(f"There is no chat template {name!r}. Choose from {', '.join(_TEMPLATES)}.")
    return _TEMPLATES[name.lower()]


def _checked(messages: Any) -> list[tuple[str, str]]:
    if isinstance(messages, str | bytes | Mapping) or not isinstance(messages, Iterable):
        raise UsageError(
            f"Expected a list of messages such as {_EXAMPLE}, but got {type(messages).__name__}."
        )
    turns = [_turn(index, message) for index, message in enumerate(messages)]
    if not turns:
        raise UsageError(f"There are no messages. Give at least one, such as {_EXAMPLE}.")
    return turns


def _turn(index: int, message: Any) -> tuple[str, str]:
    if not (isinstance(message, Mapping) and "role" in message and "content" in message):
        raise UsageError(f"Message {index} is {message!r:.60}, but expected a dict such as {_EXAMPLE}.")
    role, content = message["role"], message["content"]
    if role not in _ROLES:
        raise UsageError(f"Message {index} has the role {role!r}. Choose from {', '.join(_ROLES)}.")
    if not isinstance(content, str):
        raise UsageError(f"The content of message {index} must be a string, not {type(content).__name__}.")
    # With no blank line inside it, a message cannot pass for several turns.
    return role, re.sub(r"\n+", "\n", content.replace("\r\n", "\n")).strip()
