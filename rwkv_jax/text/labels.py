"""Tokens as people read them."""

from collections.abc import Iterable, Iterator

from rwkv_jax.text.tokenizer import Tokenizer

_LONGEST_CHARACTER = 4


def token_labels(tokenizer: Tokenizer | None, ids: Iterable[int]) -> list[str]:
    """Each token's text. Part of a character shows as its bytes, and a token with no text as its id."""
    return [_bytes(tokenizer, id_).decode(errors="backslashreplace") for id_ in ids]


def whole_characters(tokenizer: Tokenizer | None, ids: Iterable[int]) -> Iterator[tuple[str, range]]:
    """The text in pieces, each with the positions of its tokens: one, unless they split a character."""
    held, first, end = b"", 0, 0
    for end, id_ in enumerate(ids, 1):
        held += _bytes(tokenizer, id_)
        try:
            held.decode()
        except UnicodeDecodeError as error:
            if error.reason == "unexpected end of data" and end - first < _LONGEST_CHARACTER:
                continue
        yield held.decode(errors="backslashreplace"), range(first, end)
        held, first = b"", end
    if held:
        yield held.decode(errors="backslashreplace"), range(first, end)


def _bytes(tokenizer: Tokenizer | None, id_: int) -> bytes:
    return (b"" if tokenizer is None else tokenizer.token_bytes(id_)) or f"<{id_}>".encode()
