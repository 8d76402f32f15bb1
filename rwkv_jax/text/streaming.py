"""Text from tokens that arrive one at a time."""

import codecs
import copy

from rwkv_jax.text.tokenizer import Tokenizer

_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class TextStream:
    """Gives out text once it is safe: whole characters that cannot be part of a stop string.

    `before` is the last bytes of a generation that this one continues. Its finished text counts as given out,
    though a stop string may begin in it, and its unfinished character begins the new text.
    """

    def __init__(self, tokenizer: Tokenizer, stops: tuple[str, ...] = (), before: bytes = b"") -> None:
        self.stopped = False
        self._tokenizer, self._stops = tokenizer, stops
        self._unfinished = b""
        # The longest end of the text that may begin a stop string, and how much of it is already given out.
        self._held = self._decode(before.lstrip(_CONTINUATION_BYTES))
        self._given = len(self._held)
        self._release(self._safe_length())

    def push(self, id_: int) -> str:
        """Take a token, and return the text that it makes safe."""
        text = self._decode(self._tokenizer.token_bytes(id_))
        return self.push_text(text) if self._stops else text

    def push_text(self, text: str) -> str:
        if self.stopped:
            return ""
        seen = len(self._held)
        self._held += text
        # A stop must end in the new text: one that lies wholly in `before` has had its effect.
        starts = [self._held.find(stop, max(seen - len(stop) + 1, 0)) for stop in self._stops]
        end = min((start for start in starts if start >= 0), default=None)
        self.stopped = end is not None
        return self._release(self._safe_length() if end is None else end)

    @property
    def rest(self) -> str:
        """Once it has stopped, the stop string and whatever came with it."""
        return self._held

    def flush(self) -> str:
        """The text that was held in case it began a stop string. An unfinished character stays held."""
        text = "" if self.stopped else self._held[self._given :]
        self._given = len(self._held)
        return text

    def copy(self) -> "TextStream":
        return copy.copy(self)

    def _decode(self, more: bytes) -> str:
        data = self._unfinished + more
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._unfinished = data[used:]
        return text

    def _safe_length(self) -> int:
        for start in range(len(self._held) if self._stops else 0):
            rest = self._held[start:]
            if any(len(rest) < len(stop) and stop.startswith(rest) for stop in self._stops):
                return start
        return len(self._held)

    def _release(self, length: int) -> str:
        text = self._held[self._given : length]
        self._held, self._given = self._held[length:], max(self._given - length, 0)
        return text
