"""Conversations as token ids, with a mask of what the assistant says."""

import os
import re
import secrets
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool

from rwkv_jax.errors import UsageError
from rwkv_jax.model.config import Config, special_ids
from rwkv_jax.model.texts import NO_IDS, Ids, as_ids
from rwkv_jax.text import Tokenizer
from rwkv_jax.text.chat import Template
from rwkv_jax.text.messages import Tool, checked_messages, checked_tools

# A text that no message holds. It stands in for a reply, to show where the template puts that.
_MARK = f"\ufdd0{secrets.token_hex(8)}\ufdd1"
_UNJOINED = "\ufdd0"  # It shares a token with nothing.
_THOUGHT = "<think"
_THOUGHT_AND_REST = re.compile(r"\s*(<think>.*?</think>\n*)?(.*)", re.DOTALL)
# By the last line of a prompt's opening, what a reply with no thought has before its first word.
_LEADS = {"</think": ">\n", "<think": ">\n</think>\n", "<think>": "</think>\n"}
_INVITATION = {"role": "assistant", "content": ""}
_QUESTION = {"role": "user", "content": "?"}


class Transcript(NamedTuple):
    """A conversation's `ids`. `mask` is true for the tokens of each reply, and for those that end it."""

    ids: Ids
    mask: Bool[np.ndarray, " T"]


class ChatEncoder:
    def __init__(self, template: Template, tokenizer: Tokenizer | None, config: Config) -> None:
        if tokenizer is None:
            raise UsageError("A chat is text, so it needs a tokenizer. Name one.")
        self._template, self._tokenizer, self._config = template.bound(tokenizer), tokenizer, config
        # Some tokenizers put a space before a text. A reply is encoded after a character that takes it.
        self._anchor = _UNJOINED if self._width("a") > 1 else ""
        self._end = next(iter(template.stops), self._template.next_turn) or self._up_to_end_token()

    def encode(self, messages: Any, tools: Any, *, start_token: bool = True, first: int = 0) -> Transcript:
        """The prompt that `chat` sends for the last reply, and then that reply if there is one.

        Replies before the message `first`, and those with a `weight` of 0, are left out of the mask.
        """
        messages, tools, answered = checked_messages(messages), checked_tools(tools), NO_IDS
        learnt = {n for n, message in enumerate(messages) if _is_learnt(n, message) and n >= first}
        if messages[-1]["role"] == "assistant":
            prompt, answered = self._last_reply(messages, tools)
            messages[-1] = _INVITATION
        else:
            prompt = self._render(messages, tools)
        asked = self._ids(prompt)
        ids = np.concatenate([asked, answered])
        earlier = self._replies_in(asked, self._parts(messages, tools, learnt - {len(messages) - 1}))
        mask = np.concatenate([earlier, np.full(len(answered), len(messages) - 1 in learnt)])
        start_id, _ = special_ids(self._config, self._tokenizer)
        if isinstance(self._template.encode(""), list) and ids[0] == start_id:  # The template wrote it.
            ids, mask = ids[1:], mask[1:]
        if start_token:
            ids, mask = np.insert(ids, 0, start_id), np.insert(mask, 0, False)
        return Transcript(ids, mask)

    def _last_reply(self, messages: list[Any], tools: Sequence[Tool]) -> tuple[str, Ids]:
        """Its prompt and its ids. Templates drop the thoughts of finished turns, so its own is added."""
        *earlier, last = messages
        thought, content = _THOUGHT_AND_REST.fullmatch(last["content"]).groups("")  # type: ignore[union-attr]
        if reasoning := last.get("reasoning_content"):
            thought = f"{_THOUGHT}>{reasoning}</think>\n"
        answer = {key: x for key, x in last.items() if key != "reasoning_content"} | {"content": content}
        before, said, _ = self._parts([*earlier, answer, _QUESTION], tools, {len(earlier)})
        prompt = self._render([*earlier, _INVITATION], tools)
        # What the template adds to open a thought, or to skip one, comes after the speaker's label.
        label = os.path.commonprefix([before, prompt])  # noqa: RUF071
        opening = prompt[len(label) :].strip()
        if thought and opening:
            begun = opening if thought.startswith(opening) else _THOUGHT
            prompt = prompt if begun == opening else label + begun
            thought, lead = thought.removeprefix(begun), ""
        elif thought:
            thought, lead = " " * before[len(label) :].startswith(" ") + thought, ""
        else:
            lead = _LEADS.get(opening.rpartition("\n")[2], "") if opening else before[len(label) :]
        skipped = len(self._ids(self._anchor))
        own = as_ids(self._anchor + thought, self._tokenizer, self._config.vocab_size)[skipped:]
        return prompt, np.concatenate([own, self._ids(self._anchor + lead + said + self._end)[skipped:]])

    def _up_to_end_token(self) -> str:
        between = self._parts([_QUESTION, _INVITATION | {"content": "!"}, _QUESTION], (), {1})[2]
        starts = (between[:size] for size in range(1, len(between) + 1))
        return next((text for text in starts if self._ids(text)[-1] in self._template.end_ids), "")

    def _render(self, messages: list[Any], tools: Sequence[Tool]) -> str:
        return self._template.compose(messages, b"", tools)

    def _replies_in(self, ids: Ids, parts: list[str]) -> Bool[np.ndarray, " T"]:
        """A token that is partly in a reply counts as the reply's."""
        mask = np.zeros(len(ids), bool)
        edges, at = np.cumsum([0, *self._widths(ids)]), self._width(parts[0])
        for before, said, after in zip(parts[:-1:2], parts[1::2], parts[2::2], strict=True):
            # All are measured from the start of `before`, where a tokenizer may put a space of its own.
            origin = at - self._width(before)
            begin = origin + self._width(before.rstrip(" "))  # The model writes the space itself.
            end = origin + self._width(before + said + os.path.commonprefix([after, self._end]))  # noqa: RUF071
            at = origin + self._width(before + said + after)
            mask[edges.searchsorted(begin, "right") - 1 : edges.searchsorted(end)] = True
        return mask

    def _parts(self, messages: list[Any], tools: Sequence[Tool], replies: Collection[int]) -> list[str]:
        """The rendered text in pieces, of which every second is one of those finished `replies`."""
        marked = [_INVITATION | {"content": _MARK} if n in replies else m for n, m in enumerate(messages)]
        text, (head, *rest) = self._render(messages, tools), self._render(marked, tools).split(_MARK)
        # An empty reply has no space before it.
        parts, at = [head], len(head.rstrip(" "))
        for piece in rest:
            if not text.startswith(head.rstrip(" ")) or (end := text.find(piece.rstrip(" "), at)) < 0:
                raise UsageError("The chat template's text depends on the replies, so they cannot be found.")
            parts[-1] = parts[-1].rstrip(" ") + " " * (len(text[at:end]) - len(text[at:end].lstrip(" ")))
            parts, at = [*parts, text[at:end].lstrip(" "), piece], end + len(piece.rstrip(" "))
        return parts

    def _ids(self, text: str) -> Ids:
        return as_ids(self._template.encode(text), self._tokenizer, self._config.vocab_size)

    def _widths(self, ids: Ids) -> list[int]:
        return [len(self._tokenizer.token_bytes(token)) or 1 for token in ids.tolist()]

    def _width(self, text: str) -> int:
        """In the bytes of its tokens, since a tokenizer may normalise text."""
        return sum(self._widths(self._ids(text)))


def _is_learnt(index: int, message: dict[str, Any]) -> bool:
    if (weight := message.get("weight")) not in (None, 0, 1):
        raise UsageError(f"Message {index} has the weight {weight!r:.40}. Give 1 to learn it, or 0 not to.")
    return message["role"] == "assistant" and weight != 0
