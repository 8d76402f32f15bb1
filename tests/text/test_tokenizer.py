"""Laws that hold for every kind of tokenizer."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from rwkv_jax.errors import TokenizerError
from rwkv_jax.text import deserialize_tokenizer, open_tokenizer

TEXT = "the cat é 猫 🙂 <|endoftext|> <s> </s> <unk> end"


@pytest.fixture(params=["world", "bytes", "custom", "sentencepiece", "tokenizer.json"])
def tokenizer(request, write_vocabulary, train_sentencepiece, bpe_file):
    files = {
        "custom": lambda: write_vocabulary("300 'the' 3", "301 'é' 2"),
        "sentencepiece": train_sentencepiece,
        "tokenizer.json": lambda: bpe_file,
    }
    if request.param not in files:
        return open_tokenizer(request.param)
    path = files[request.param]()
    tokenizer = open_tokenizer(path)
    path.unlink()
    return tokenizer


def test_text_round_trips_with_no_special_token(tokenizer):
    ids = tokenizer.encode(TEXT)
    assert type(ids) is list and {type(id_) for id_ in ids} == {int}
    assert max(ids) < tokenizer.vocab_size
    assert not {tokenizer.start_id, *tokenizer.end_ids} & set(ids)
    assert tokenizer.decode(ids) == tokenizer.decode(np.array(ids, np.uint16)) == TEXT
    assert (tokenizer.encode(""), tokenizer.decode([])) == ([], "")


def test_a_partial_character_is_replaced(tokenizer):
    text = tokenizer.decode(tokenizer.encode("a\U0010fffd")[:-1])
    assert text[0] == "a" and set(text[1:]) == {"\ufffd"}


def test_ids_without_text_give_nothing(tokenizer):
    silent = [tokenizer.vocab_size, 2**40]
    if tokenizer.name != "bytes":
        silent += [tokenizer.start_id, *tokenizer.end_ids]
    assert tokenizer.decode(tokenizer.encode("the") + silent) == "the"


def test_bad_arguments_are_refused(tokenizer):
    for text, message in [("ab\ud800", "surrogate.*character 2"), (b"a", "got bytes"), (None, "NoneType")]:
        with pytest.raises(TokenizerError, match=message):
            tokenizer.encode(text)
    for ids, message in [
        ([1, -1], "negative"),
        ([1.5], "integers"),
        ([True], "integers"),
        ([[1]], "flat"),
        ([[1], [2, 3]], "flat"),
        ("text", "flat"),
    ]:
        with pytest.raises(TokenizerError, match=message):
            tokenizer.decode(ids)


def test_copies_need_no_file_and_work_from_threads(tokenizer):
    ids = tokenizer.encode(TEXT)
    for copy in [pickle.loads(pickle.dumps(tokenizer)), deserialize_tokenizer(tokenizer.serialize())]:
        for field in ["name", "vocab_size", "start_id", "end_ids", "fingerprint"]:
            assert getattr(copy, field) == getattr(tokenizer, field)
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(copy.encode, [TEXT] * 8)) == [ids] * 8


def test_bytes_are_their_own_ids():
    tokenizer = open_tokenizer("bytes")
    assert (tokenizer.encode("\0aé"), tokenizer.vocab_size) == ([0, 97, 0xC3, 0xA9], 256)
    assert tokenizer.decode(np.array([97, 0], np.uint8)) == "a\0"


@pytest.mark.parametrize(
    ("name", "fingerprint"),
    [("world", "14e48cb19ff6fefc2224f02bcd2e0204"), ("bytes", "388c5568fafc5325058396619a74cd28")],
)
def test_what_users_files_store_does_not_change(name, fingerprint):
    tokenizer = open_tokenizer(name)
    assert tokenizer.fingerprint == fingerprint
    assert tokenizer.serialize() == f'{{"name":"{name}"}}'


def test_the_bytes_of_the_tokens_join_to_the_text(tokenizer):
    text = TEXT + " \ufffd\n\t\x7f\xad\xa0 <0x41>"
    joined = b"".join(map(tokenizer.token_bytes, np.array(tokenizer.encode(text))))
    # sentencepiece normalises the text, and begins it with a space.
    assert joined.removeprefix(b" ").decode() == tokenizer.decode(tokenizer.encode(text))


def test_ids_without_text_have_no_bytes(tokenizer):
    special = [] if tokenizer.name == "bytes" else [tokenizer.start_id, *tokenizer.end_ids]
    assert {tokenizer.token_bytes(id_) for id_ in [*special, tokenizer.vocab_size, 2**40]} == {b""}
    with pytest.raises(TokenizerError, match="negative"):
        tokenizer.token_bytes(-1)
