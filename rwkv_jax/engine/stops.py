"""Halting a row on the device where its text may have reached a stop string, so that others run ahead.

It compares the last few bytes of each stop. The host has the last word, and lets a row go on that was
halted in error.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, UInt8, UInt32

from rwkv_jax.text import Tokenizer

DEPTH = 8  # The bytes of a stop that are compared.
_LONGEST = 32  # A token of more bytes always halts a row that has stops.


class Spellings(NamedTuple):
    data: UInt8[Array, "V longest"]  # Each token's last bytes.
    lengths: Int[Array, " V"]


@functools.lru_cache(maxsize=4)
def spellings(tokenizer: Tokenizer | None, vocab_size: int) -> Spellings:
    words = list(map(tokenizer.token_bytes, range(vocab_size))) if tokenizer else [b""] * vocab_size
    data = np.frombuffer(b"".join(word[-_LONGEST:].ljust(_LONGEST) for word in words), np.uint8)
    return Spellings(data.reshape(-1, _LONGEST), np.array(list(map(len, words)), np.int32))  # type: ignore[arg-type]


def stop_table(stops: Sequence[str]) -> UInt32[np.ndarray, "DEPTH 256"]:
    """Bit k of [i, byte] says that stop k may have that byte i places before its end. Stops share bits."""
    table = np.zeros((DEPTH, 256), np.uint32)
    for index, stop in enumerate(stops):
        # Any invalid bytes read as this character, so nothing is known of such a stop.
        backwards = b"" if "\ufffd" in stop else stop.encode(errors="replace")[::-1]
        for place in range(DEPTH):
            table[place, backwards[place] if place < len(backwards) else slice(None)] |= 1 << index % 32
    return table


def last_bytes(text: bytes) -> UInt8[np.ndarray, " DEPTH"]:
    return np.frombuffer(text[-DEPTH:].rjust(DEPTH), np.uint8)


def may_stop(
    tables: UInt32[Array, "B DEPTH 256"], recent: UInt8[Array, "B DEPTH"], words: Spellings, tokens: Array
) -> tuple[Bool[Array, " B"], UInt8[Array, "B DEPTH"]]:
    """Whether a stop may end within each row's token, and the rows' last bytes after it."""
    text, lengths = jnp.concatenate([recent, words.data[tokens]], 1), words.lengths[tokens]
    rows, ends = jnp.arange(len(tokens))[:, None], jnp.arange(_LONGEST)
    fits = (tables[rows, i, text[:, DEPTH - i :][:, :_LONGEST].astype(jnp.int32)] for i in range(DEPTH))
    found = ((functools.reduce(jnp.bitwise_and, fits) > 0) & (ends < lengths[:, None])).any(1)
    is_long = (lengths > _LONGEST) & tables[:, 0].any(1)
    return found | is_long, text[rows, jnp.minimum(lengths, _LONGEST)[:, None] + jnp.arange(DEPTH)]
