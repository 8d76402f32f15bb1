"""What every tokenizer offers, and the checks on what it is given."""

import hashlib
import json
from abc import ABC, abstractmethod
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike

from rwkv_jax.errors import TokenizerError


class Tokenizer(ABC):
    """Text to ids and back. It can be pickled, and shared between threads."""

    name: str
    vocab_size: int
    start_id: int = 0
    end_ids: tuple[int, ...] = (0,)
    # A digest of what decides the encoding. Users' files store it, so its recipe must never change.
    fingerprint: str

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if (plain := vars(self).get("_plain")) is None:
            return super().__reduce_ex__(protocol)
        return with_special_ids, (plain, self.start_id, self.end_ids)

    def encode(self, text: str) -> list[int]:
        """The ids of the whole text and nothing more. The spelling of a special token is ordinary text."""
        if not isinstance(text, str):
            raise TokenizerError(f"Expected a string to encode, but got {type(text).__name__}.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise TokenizerError(
                f"The text has a lone surrogate, {text[error.start]!r}, at character {error.start}, "
                "so it is not valid Unicode. Remove or replace it."
            ) from error
        return self._encode(text)

    def decode(self, ids: ArrayLike) -> str:
        """The text of `ids`. Part of a character gives U+FFFD, and an id with no text gives nothing."""
        try:
            array = np.asarray(ids)
        except ValueError as error:
            raise TokenizerError("Expected a flat sequence of ids, but got a nested one.") from error
        if array.ndim != 1:
            raise TokenizerError(f"Expected a flat sequence of ids, but got the shape {array.shape}.")
        if array.size and array.dtype.kind not in "iu":
            raise TokenizerError(f"Ids must be integers, but these are {array.dtype}.")
        if array.size and array.min() < 0:
            raise TokenizerError(f"Ids cannot be negative, but one is {array.min()}.")
        # A model's vocabulary is often padded beyond its tokenizer's.
        return self._decode(array[array < self.vocab_size].tolist())

    def token_bytes(self, id_: int) -> bytes:
        """What a token adds in the middle of a text. Special ids, and those with no token, add nothing."""
        if id_ < 0:
            raise TokenizerError(f"Ids cannot be negative, but one is {id_}.")
        return self._token_bytes(int(id_)) if id_ < self.vocab_size else b""

    def count_bytes(self, ids: np.ndarray) -> int:
        """The length in UTF-8 of the text of `ids`."""
        return len(self.decode(ids).encode())

    def serialize(self) -> str:
        """A JSON string from which `deserialize_tokenizer` rebuilds this tokenizer, with no other file."""
        return json.dumps({"name": self.name, **self._definition()}, separators=(",", ":"))

    def __repr__(self) -> str:
        return f"Tokenizer({self.name!r}, vocab_size={self.vocab_size})"

    def _special_tokens(self) -> dict[str, int]:
        """The ids that have no text, by the names that chat templates write for them."""
        return {}

    @abstractmethod
    def _encode(self, text: str) -> list[int]: ...

    @abstractmethod
    def _decode(self, ids: list[int]) -> str: ...

    @abstractmethod
    def _token_bytes(self, id_: int) -> bytes: ...

    @abstractmethod
    def _definition(self) -> dict[str, Any]:
        """What `serialize` needs beyond the name."""


def with_special_ids(tokenizer: Tokenizer, start_id: int, end_ids: tuple[int, ...]) -> Tokenizer:
    """A twin that shares its tables, for a model whose files name these ids."""
    twin = object.__new__(type(tokenizer))
    vars(twin).update(vars(tokenizer), start_id=start_id, end_ids=end_ids, _plain=tokenizer)
    return twin


def digest(kind: str, content: bytes) -> str:
    return hashlib.sha256(kind.encode() + b"\0" + content).hexdigest()[:32]


class ByteTokenizer(Tokenizer):
    """Each byte of UTF-8 is its own id."""

    name = "bytes"
    vocab_size = 256
    fingerprint = digest("bytes", b"")

    def count_bytes(self, ids: np.ndarray) -> int:
        return int((ids < self.vocab_size).sum())

    def _encode(self, text: str) -> list[int]:
        return list(text.encode())

    def _decode(self, ids: list[int]) -> str:
        return bytes(ids).decode(errors="replace")

    def _token_bytes(self, id_: int) -> bytes:
        return bytes([id_])

    def _definition(self) -> dict[str, Any]:
        return {}
