"""The stream against the plain way: decode everything, then search it."""

import codecs

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rwkv_jax.text import open_tokenizer
from rwkv_jax.text.streaming import TextStream
from rwkv_jax.text.world import WorldTokenizer

BYTES = open_tokenizer("bytes")
# Few letters, so that stops overlap and repeat. Tokens hold whole, partial and invalid characters.
TABLE = (
    b"",
    b"a",
    b"b",
    b"ab",
    b"bab",
    b"aab",
    "é".encode(),
    b"\xe7",
    b"\x8c",
    b"\xab",
    b"\xaba\xe7",
    b"\xff",
)
TOKENIZER = WorldTokenizer("small", TABLE)
ids = st.lists(st.integers(0, len(TABLE)), max_size=20)
stops = st.lists(st.text("abé猫", min_size=1, max_size=4), max_size=3).map(tuple)


def raw(tokens):
    return b"".join(TABLE[token] for token in tokens if token < len(TABLE))


def finished(tokens):
    return codecs.getincrementaldecoder("utf-8")("replace").decode(raw(tokens))


def run(stream, tokens):
    return "".join(map(stream.push, tokens)) + stream.flush(), stream.stopped


def expected(tokens, stops):
    for count in range(len(tokens) + 1):
        text = finished(tokens[:count])
        if found := [text.index(stop) for stop in stops if stop in text]:
            return text[: min(found)], True
    return text, False


@given(ids, stops)
def test_pieces_join_to_the_text_before_the_first_stop(tokens, stops):
    assert run(TextStream(TOKENIZER, stops), tokens) == expected(tokens, stops)


@given(ids)
def test_invalid_bytes_are_replaced_as_in_decode(tokens):
    assert run(TextStream(TOKENIZER), [*tokens, 1])[0] == TOKENIZER.decode([*tokens, 1])


@given(ids, stops, st.integers(16, 24))
def test_cut_anywhere_the_two_texts_join_to_the_whole(tokens, stops, kept):
    whole, stopped = expected(tokens, stops)
    for cut in range(len(tokens) + 1):
        first, stopped_early = run(TextStream(TOKENIZER, stops), tokens[:cut])
        if stopped_early:
            break
        second, stopped_late = run(TextStream(TOKENIZER, stops, raw(tokens[:cut])[-kept:]), tokens[cut:])
        assert stopped_late == stopped
        # A cut inside a stop string has given out its start, which cannot be taken back.
        assert first + second == max(whole, first, key=len)


@given(ids, ids, ids, stops)
def test_a_copy_goes_its_own_way(start, left, right, stops):
    stream = TextStream(TOKENIZER, stops)
    head = "".join(map(stream.push, start))
    for fork, more in ((stream.copy(), left), (stream, right)):
        text, stopped = run(fork, more)
        assert (head + text, stopped) == expected(start + more, stops)


@pytest.mark.parametrize(
    ("text", "stops", "pieces"),
    [
        ("a猫b", (), ["a", "", "", "猫", "b"]),
        ("a\nb\n\nc", ("\n\n",), ["a", "", "\nb", "", "", ""]),
        ("aaab", ("aab",), ["", "", "a", ""]),
    ],
)
def test_text_is_held_no_longer_than_it_must_be(text, stops, pieces):
    assert list(map(TextStream(BYTES, stops).push, text.encode())) == pieces


def test_a_stop_that_ended_the_earlier_text_does_not_end_this_one():
    assert run(TextStream(BYTES, ("END",), b"the END"), b" again END.") == (" again ", True)


def test_what_is_held_does_not_grow_with_the_text():
    stream = TextStream(BYTES, ("aaab",))
    assert sum(len(stream.push(ord("a"))) for _ in range(20_000)) == 20_000 - 3
    assert (stream.flush(), stream.flush()) == ("aaa", "")
