"""Chat templates: messages to the prompt that a model was trained on, and its output to a message."""

import functools
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass
from typing import Any

from rwkv_jax.errors import UsageError
from rwkv_jax.text.calls import FENCED, CallFormat, in_plain_turns
from rwkv_jax.text.loading import GPT_NEOX_SIZES
from rwkv_jax.text.messages import Tool, begun_reply, checked_messages, checked_tools
from rwkv_jax.text.tokenizer import Tokenizer

_GAP = "\n\n"
_THINKING_MODEL = re.compile(r"(?<![a-z0-9])g[01](?!\d)", re.IGNORECASE)
_WORLD_MODEL = re.compile(r"rwkv.*world", re.IGNORECASE)
# Official folders give only a size and a date, as in RWKV7-1.5B-20260805. GGUF has spaces for the dashes.
_DATED_MODEL = re.compile(r"rwkv-?7[-_ ][\d.]+b[-_ ](20\d{6})", re.IGNORECASE)
_LAST_WORLD_DATE = "20250211"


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

    @functools.cached_property
    def lead(self) -> str:
        """What comes between the prompt and the first word of a reply that has no thought."""
        return lead_after(self.render([{"role": "user", "content": "?"}]))

    @property
    def saved(self) -> str:
        """What a model's file holds, and `choose_template` takes."""
        if type(self) is not Template:
            raise UsageError(
                f"A file cannot hold a template of the class {type(self).__name__}. Use another."
            )
        return self.name if self == _TEMPLATES.get(self.name) else json.dumps([*astuple(self)])

    @property
    def calls(self) -> CallFormat:
        """How the model writes a call to a tool."""
        return FENCED

    @property
    def next_turn(self) -> str:
        """The text with which the user's next turn begins, if no token marks it."""
        return _GAP + self.user

    @property
    def end_ids(self) -> tuple[int, ...]:
        """The tokens that end a turn, beyond the model's own end tokens."""
        return ()

    def bound(self, tokenizer: Tokenizer | None) -> "Template":
        """The same for a model with this tokenizer."""
        return self

    def thinking(self, think: bool | None) -> "Template":
        """Its twin that thinks, or does not, if it has one."""
        if think is None or self not in (_TEMPLATES["g1"], _TEMPLATES["g1-think"]):
            return self
        return _TEMPLATES["g1-think" if think else "g1"]

    def render(self, messages: Any, tail: bytes = b"", tools: Any = None) -> str:
        """The prompt for the next reply, or for more of the last message if that is the assistant's.

        `tail` is the last bytes that the state has read, if it has read any.
        """
        return self.compose(checked_messages(messages), tail, checked_tools(tools))

    def compose(self, messages: list[dict[str, Any]], tail: bytes, tools: Sequence[Tool]) -> str:
        """`render` for what is already checked. Its result is for `encode`."""
        begun = begun_reply(messages)
        turns = self._turns(messages if begun is None else messages[:-1], tools)
        begun = _one_turn(begun or "").lstrip().rstrip(" \t")
        # No space follows a last colon or word: it belongs to the first token of the reply.
        turns.append((self.assistant, f"{self.assistant} {begun or self.opening}".rstrip(" ")))
        return _joined(turns, tail)

    def history(self, messages: list[dict[str, Any]], tail: bytes, tools: Sequence[Tool]) -> tuple[str, str]:
        """The text of finished turns, and the likely next text, with which its end may share a token."""
        return _joined(self._turns(messages, tools), tail), self.next_turn

    def encode(self, text: str) -> str | list[int]:
        """A prompt as a model is to read it: ids if it has special tokens, and otherwise itself."""
        return text

    def _turns(self, messages: list[dict[str, Any]], tools: Sequence[Tool]) -> list[tuple[str, str]]:
        """The label and the whole text of each."""
        turns = [(getattr(self, m["role"]), m["content"]) for m in in_plain_turns(messages, tools)]
        return [(label, f"{label} {_one_turn(content).strip()}".strip()) for label, content in turns]

    def reply(self, text: str) -> str:
        """Generated text as a message. More text only ever adds to the result, so it can be streamed."""
        if text.startswith(">") and self.lead.startswith(">"):  # The model has closed the prompt's tag.
            text = "<think>" * ("</think>" in self.lead) + text[1:]
        return text.strip()


# G1 models write paragraphs, so a blank line alone does not end their turn.
_TEMPLATES = {
    template.name: template
    for template in (
        Template("world", (_GAP,)),
        Template("g1", ("\n\nUser:",), opening="<think>\n</think"),
        Template("g1-think", ("\n\nUser:",), opening="<think"),
        Template("raven", (_GAP,), system="", user="Bob:", assistant="Alice:"),
    )
}


def likely_template(vocab_size: int, names: Iterable[str] = (), own: str = "") -> str:
    """The template that a model was most likely trained on. The first of its names that tells decides.

    `own` is the text of any Jinja template that came with it.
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
    """A built-in one by its name, or a model's own from what was `saved` of it."""
    if isinstance(name, str) and name.startswith("{"):
        from rwkv_jax.text.jinja import JinjaTemplate

        return JinjaTemplate.from_saved(name)
    if isinstance(name, str) and name.startswith("["):
        return _from_saved(name)
    return name if isinstance(name, Template) else built_in_template(name)


def _from_saved(saved: str) -> Template:
    try:
        name, stops, *labels = json.loads(saved)
        return Template(str(name), tuple(map(str, stops)), *map(str, labels))
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"The saved chat template is damaged ({error!r}). Name another.") from None


def built_in_template(name: str) -> Template:
    if not isinstance(name, str) or name.lower() not in _TEMPLATES:
        raise UsageError(f"There is no chat template {name!r:.60}. Choose from {', '.join(_TEMPLATES)}.")
    return _TEMPLATES[name.lower()]


def lead_after(prompt: str) -> str:
    """What must follow a prompt before an answer can begin."""
    if prompt.endswith(("<think", "</think")):
        return ">\n" + "</think>\n" * prompt.endswith("<think")
    return "" if prompt[-1:].isspace() else " "


def without_overlap(text: str, label: str, tail: bytes) -> str:
    """A reply that ran into a stop string has already read some of the `label` that `text` begins with."""
    sizes = range(len(label) + 1)
    return text[max(n for n in sizes if text.startswith(label[:n]) and tail.endswith(label[:n].encode())) :]


def _joined(turns: list[tuple[str, str]], tail: bytes) -> str:
    text = _GAP.join(turn for _, turn in turns)
    return without_overlap(_GAP + text, _GAP + turns[0][0], tail) if tail else text


def _one_turn(content: str) -> str:
    """With no blank line inside it, a message cannot pass for several turns."""
    return re.sub(r"\n+", "\n", content.replace("\r\n", "\n"))
