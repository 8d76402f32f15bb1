"""The objects that scripts find at `PIPELINE.tokenizer`."""

import os
from collections.abc import Iterable
from typing import Any

from rwkv_jax.errors import TokenizerError
from rwkv_jax.text import open_tokenizer

_WORLD = "rwkv_vocab_v20230424"


class World:
    """The World tokenizer, with the package's way of decoding."""

    def __init__(self) -> None:
        world = open_tokenizer("world")
        self.encode = world.encode
        self.idx2token = {id_: world.token_bytes(id_) for id_ in range(1, world.vocab_size)}

    def decodeBytes(self, tokens: Iterable[int]) -> bytes:
        return b"".join(self.idx2token[int(token)] for token in tokens)

    def decode(self, tokens: Iterable[int]) -> str:
        """The text, or a single U+FFFD unless it is all valid: scripts take that as a sign to wait."""
        try:
            return self.decodeBytes(tokens).decode()
        except (KeyError, UnicodeDecodeError):
            return "\ufffd"


def text_so_far(tokenizer: Any, tokens: list[int]) -> str:
    """It ends with U+FFFD while a character may be unfinished, and from the World vocabulary's end token on.

    The package would also wait for ever after one invalid byte, and so lose the rest of the text.
    """
    if isinstance(tokenizer, World) and 0 not in tokens:
        return b"".join(tokenizer.idx2token.get(token, b"") for token in tokens).decode(errors="replace")
    return tokenizer.decode(tokens)


def named_tokenizer(name: str | os.PathLike[str]) -> Any:
    if name == _WORLD:
        return World()
    import tokenizers

    # The library's own object, and not ours, since scripts spell out special tokens such as <|endoftext|>.
    try:
        engine: Any = tokenizers.Tokenizer.from_file(os.fspath(name))
        return engine.compile() if hasattr(engine, "compile") else engine  # From version 1.0.
    except Exception as error:  # The library raises the base class.
        raise TokenizerError(
            f"Cannot open the tokenizer {name!r} ({error}). Give {_WORLD!r} or the path of a tokenizer.json."
        ) from error
