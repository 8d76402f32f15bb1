"""Conversations as token ids, with a mask of what the assistant says."""

import os
import secrets
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool

from rwkv_jax.errors import UsageError
from rwkv_jax.model.config import Config, special_ids
from rwkv_jax.model.texts import Ids, as_ids, is_iterable
from rwkv_jax.text import Tokenizer
from rwkv_jax.text.chat import Template

# A text that no message holds. It stands in for a reply, to show where the template puts that.
_MARK = f"\ufdd0{secrets.token_hex(8)}\ufdd1"
_THOUGHT = "<think"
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
        self._template, self._tokenizer, self._config = template, tokenizer, config
        self._end = template.stops[0]

    def encode(self, messages: Any, *, start_token: bool = True, first: int = 0) -> Transcript:
        """The prompt that `chat` sends for the last reply, and then that reply if there is one.

        Replies before the message `first` are left out of the mask.
        """
        if is_iterable(messages) and not isinstance(messages, str | Mapping):
            messages = list(messages)
        prompt, reply = self._template.render(messages), ""
        if messages[-1]["role"] == "assistant":
            said = self._parts([*messages, _QUESTION], len(messages) - 1)[1]
            messages = [*messages[:-1], _INVITATION]
            prompt, reply = self._template.render(messages), self._template.lead + said + self._end
            if self._template.opening and said.startswith(_THOUGHT):  # It has a thought of its own.
                prompt = prompt.removesuffix(self._template.opening) + _THOUGHT
                reply = said.removeprefix(_THOUGHT) + self._end
        asked, answered = self._ids(prompt), self._ids(reply)
        ids = np.concatenate([asked, answered])
        mask = np.concatenate([self._replies_in(asked, messages, first), np.ones(len(answered), bool)])
        if start_token:
            start_id, _ = special_ids(self._config, self._tokenizer)
            ids, mask = np.insert(ids, 0, start_id), np.insert(mask, 0, False)
        return Transcript(ids, mask)

    def _replies_in(self, ids: Ids, messages: list[Any], first: int) -> Bool[np.ndarray, " T"]:
        """A token that is partly in a reply counts as the reply's."""
        parts, mask = self._parts(messages, first), np.zeros(len(ids), bool)
        edges, at = np.cumsum([0, *self._widths(ids)]), 0
        for before, said, after in zip(parts[:-1:2], parts[1::2], parts[2::2], strict=True):
            begin = at + self._width(before.rstrip(" "))  # The model writes the space itself.
            at += self._width(before) + self._width(said)
            end = at + self._width(os.path.commonprefix([after, self._end]))  # noqa: RUF071
            mask[edges.searchsorted(begin, "right") - 1 : edges.searchsorted(end)] = True
        return mask

    def _parts(self, messages: list[Any], first: int) -> list[str]:
        """The rendered text in pieces, of which every second is a finished reply from `first` on."""
        marked = [
            _INVITATION | {"content": _MARK}
            if m["role"] == "assistant" and first <= n < len(messages) - 1
            else m
            for n, m in enumerate(messages)
        ]
        text, (head, *rest) = self._template.render(messages), self._template.render(marked).split(_MARK)
        # An empty reply has no space before it.
        parts, at = [head], len(head.rstrip(" "))
        for piece in rest:
            if not text.startswith(head.rstrip(" ")) or (end := text.find(piece.rstrip(" "), at)) < 0:
                raise UsageError("The chat template's text depends on the replies, so they cannot be found.")
            parts[-1] = parts[-1].rstrip(" ") + " " * (len(text[at:end]) - len(text[at:end].lstrip(" ")))
            parts, at = [*parts, text[at:end].lstrip(" "), piece], end + len(piece.rstrip(" "))
        return parts

    def _ids(self, text: str) -> Ids:
        return as_ids(text, self._tokenizer, self._config.vocab_size)

    def _widths(self, ids: Ids) -> list[int]:
        return [len(self._tokenizer.token_bytes(token)) or 1 for token in ids.tolist()]

    def _width(self, text: str) -> int:
        """In the bytes of its tokens, since a tokenizer may normalise text."""
        return sum(self._widths(self._ids(text)))
