import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rwkv_jax.errors import TokenizerError
from rwkv_jax.text import open_tokenizer
from rwkv_jax.text.matching import automaton

AWKWARD = ["\0", "\r\n", "\r", "\n", "\t", " ", "  ", "\x0b", "\x1c", "\x85", "\xa0", "\u2028", "\u3000"]
AWKWARD += ["\ufeff", "\u200b", "\\", "'", '"', "the", "ing", "--", "猫", "🙂"]
TEXTS = st.lists(st.sampled_from(AWKWARD) | st.text(max_size=4), max_size=30).map("".join)


@pytest.fixture(scope="module")
def world():
    return open_tokenizer("world")


@pytest.fixture(scope="module")
def ids_by_token(data):
    entries = json.loads((data / "tokenizer/rwkv_vocab_v20230424.json").read_bytes())
    return {v.encode() if isinstance(v, str) else bytes(v): int(key) for key, v in entries.items()}


def longest_match(ids_by_token, text):
    rest, ids = text.encode(), []
    while rest:
        token = next(rest[:size] for size in range(128, 0, -1) if rest[:size] in ids_by_token)
        ids.append(ids_by_token[token])
        rest = rest[len(token) :]
    return ids


def test_the_built_in_vocabulary(world):
    assert (world.vocab_size, world.start_id, world.end_ids) == (65530, 0, (0,))
    assert world.encode("User: hi\n\nAssistant:") == [24281, 59, 4571, 261, 5585, 41693, 59]


def test_ids_match_the_official_tokenizer(world, data):
    cases = [json.loads(line) for line in (data / "tokenizer/cases.jsonl").read_bytes().splitlines()]
    assert len(cases) == 64
    for case in cases:
        assert world.encode(case["text"]) == case["ids"], case["name"]
        assert world.decode(case["ids"]) == case["text"], case["name"]


@given(text=TEXTS)
def test_encoding_is_the_longest_match(world, ids_by_token, text):
    assert world.encode(text) == longest_match(ids_by_token, text)
    assert world.decode(world.encode(text)) == text


def test_the_matcher_of_newer_pythons_gives_the_same_ids(world, write_vocabulary):
    pytest.importorskip("daachorse")
    sample = "".join(first + second for first in AWKWARD for second in AWKWARD)
    sample += b"".join(world._table).decode(errors="ignore")
    assert automaton(world._table)(sample) == world.encode(sample)
    # A longer token that fails late, and one token under two ids.
    custom = open_tokenizer(write_vocabulary("257 'abcd' 4", "258 'bc' 2", "259 'bc' 2"))
    assert automaton(custom._table)("abcabcd") == custom.encode("abcabcd") == [98, 259, 257]


def test_every_whole_token_encodes_to_its_id(world, ids_by_token):
    whole = {
        token: id_ for token, id_ in ids_by_token.items() if token.decode(errors="ignore").encode() == token
    }
    assert len(whole) == 65529 - 486
    assert [token for token, id_ in whole.items() if world.encode(token.decode()) != [id_]] == []


def test_every_form_of_the_vocabulary_is_the_same_tokenizer(world, data, tmp_path):
    text = data / "tokenizer/rwkv_vocab_v20230424.txt"
    crlf = tmp_path / "crlf.txt"
    crlf.write_bytes(text.read_bytes().replace(b"\n", b"\r\n"))
    tokenizers = [open_tokenizer(path) for path in [text, crlf, text.with_suffix(".json")]]
    assert {tokenizer.fingerprint for tokenizer in tokenizers} == {world.fingerprint}
    sample = "".join(first + second for first in AWKWARD for second in AWKWARD)
    assert tokenizers[-1].encode(sample) == world.encode(sample)


def test_a_custom_vocabulary_may_be_untidy(vocabulary_lines, tmp_path):
    tokens = {
        65535: "'a b' 3",
        300: "b'ab' 2",
        301: "'\u2028\x85' 5",
        302: r"'\U0001f642\0' 5",
        303: "\"''\" 2",
    }
    lines = [*(f"{id_} {rest}" for id_, rest in tokens.items()), "", *vocabulary_lines, " ", ""]
    path = tmp_path / "custom.txt"
    path.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    tokenizer = open_tokenizer(path)
    text = "a bab\u2028\x85🙂\0''a"
    assert (tokenizer.name, tokenizer.vocab_size) == ("custom.txt", 65536)
    assert tokenizer.encode(text) == [*tokens, 98]
    assert tokenizer.decode([*tokens, 299, 98]) == text


def test_the_fingerprint_follows_ids_and_tokens(write_vocabulary):
    lines = ["257 'ab' 2", "258 'ab' 2", "257 'ac' 2", "257 b'a\\x62' 2"]
    first, *others, respelled = (open_tokenizer(write_vocabulary(line)).fingerprint for line in lines)
    assert first == respelled and len({first, *others}) == 3


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("257 'ab' 3", "has 2 bytes, but the line says 3"),
        ("257 'ab'", "expected an id"),
        ("257 'a' + 'b' 2", "expected an id"),
        ("257 print('ab') 2", "expected an id"),
        (r"257 '\xz' 1", "escape"),
        (r"257 '\ud800' 3", "surrogates"),
        ("257 '' 0", "must have 1 to"),
        (f"257 '{'a' * 2000}' 2000", "must have 1 to"),
        (f"258 '{'a' * 20_000}' 20000", "at most 1024 bytes"),
        ("0 'ab' 2", "ids run from 1 to 65535"),
        ("65536 'ab' 2", "ids run from 1 to 65535"),
        ("7 'ab' 2", "already taken"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_line_is_named(write_vocabulary, line, cause):
    with pytest.raises(TokenizerError, match=f"vocab.txt .*line 258: .*{cause}"):
        open_tokenizer(write_vocabulary("", line))


@pytest.mark.parametrize("entry", [{"1": 5}, {"1": [256]}, {"1": ["a"]}, {"hello": "a"}])
def test_a_bad_json_entry_is_named(tmp_path, entry):
    (tmp_path / "vocab.json").write_text(json.dumps(entry))
    with pytest.raises(TokenizerError, match=f"entry '{next(iter(entry))}'"):
        open_tokenizer(tmp_path / "vocab.json")


def test_only_bytes_that_utf8_never_uses_may_be_missing(vocabulary_lines, write_vocabulary):
    del vocabulary_lines[0xFF]
    assert open_tokenizer(write_vocabulary()).encode("a") == [98]
    del vocabulary_lines[0x61]
    with pytest.raises(TokenizerError, match="no token for the byte 0x61"):
        open_tokenizer(write_vocabulary())
