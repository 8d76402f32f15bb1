import json

import pytest
import sentencepiece

from rwkv_jax.errors import TokenizerError
from rwkv_jax.text import open_tokenizer


def test_sentencepiece_matches_its_library(train_sentencepiece):
    path = train_sentencepiece()
    tokenizer = open_tokenizer(path)
    assert (tokenizer.vocab_size, tokenizer.start_id, tokenizer.end_ids) == (290, 1, (2,))
    assert tokenizer.encode("the mat") == sentencepiece.SentencePieceProcessor(str(path)).encode("the mat")


def test_sentencepiece_without_start_and_end_tokens_uses_zero(train_sentencepiece):
    tokenizer = open_tokenizer(train_sentencepiece(bos_id=-1, eos_id=-1))
    assert (tokenizer.start_id, tokenizer.end_ids) == (0, (0,))
    assert tokenizer.fingerprint != open_tokenizer(train_sentencepiece()).fingerprint


def test_tokenizer_json_applies_merges_and_ordinary_added_tokens(bpe_file):
    tokenizer = open_tokenizer(bpe_file)
    assert (tokenizer.vocab_size, tokenizer.start_id, tokenizer.end_ids) == (260, 0, (0,))
    assert tokenizer.encode("the  tha") == [258, 259, 257, 98]


def test_truncation_padding_and_templates_change_nothing(bpe_file, bpe_config):
    plain = open_tokenizer(bpe_file)
    end = "<|endoftext|>"
    template = [{"SpecialToken": {"id": end, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    bpe_config |= {
        "truncation": {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0},
        "padding": {
            "strategy": {"Fixed": 9},
            "direction": "Right",
            "pad_id": 0,
            "pad_type_id": 0,
            "pad_token": end,
        },
        "post_processor": {
            "type": "TemplateProcessing",
            "single": template,
            "pair": [*template, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {end: {"id": end, "ids": [0], "tokens": [end]}},
        },
    }
    bpe_file.write_text(json.dumps(bpe_config, indent=2, sort_keys=True))
    tokenizer = open_tokenizer(bpe_file)
    assert tokenizer.encode("abcd") == [98, 99, 100, 101]
    assert tokenizer.fingerprint == plain.fingerprint


def test_dropout_is_off(bpe_file, bpe_config):
    bpe_config["model"]["dropout"] = 0.99
    bpe_file.write_text(json.dumps(bpe_config))
    assert open_tokenizer(bpe_file).encode("thethe") == [258, 258]


def test_other_merges_give_another_fingerprint(bpe_file, bpe_config):
    before = open_tokenizer(bpe_file).fingerprint
    bpe_config["model"]["merges"].pop()
    bpe_file.write_text(json.dumps(bpe_config))
    assert open_tokenizer(bpe_file).fingerprint != before


def test_text_outside_a_closed_vocabulary_is_an_error(bpe_file, bpe_config):
    model = {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "?"}
    bpe_file.write_text(json.dumps(bpe_config | {"model": model, "added_tokens": []}))
    with pytest.raises(TokenizerError, match=r"tokenizer\.json"):
        open_tokenizer(bpe_file).encode("b")


def test_sentencepiece_tokens_keep_their_leading_space(train_sentencepiece):
    tokenizer = open_tokenizer(train_sentencepiece())
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode("the 猫"))) == " the 猫".encode()
    assert tokenizer.token_bytes(0) == b""  # <unk>


def test_every_byte_level_token_has_its_byte(bpe_file):
    tokenizer = open_tokenizer(bpe_file)
    assert b"".join(map(tokenizer.token_bytes, range(261))) == bytes(range(256)) + b"ththe  "


LLAMA = [
    {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
    {"type": "ByteFallback"},
    {"type": "Fuse"},
    {"type": "Strip", "content": " ", "start": 1, "stop": 0},
]


@pytest.mark.parametrize(
    ("decoder", "tokens"),
    [
        (
            {"type": "Sequence", "decoders": LLAMA},
            {"▁a": b" a", "▁": b" ", "<0xE7>": b"\xe7", "<0x20>": b" ", "é": b"\xc3\xa9", "a": b"a"},
        ),
        (
            {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True},
            {"▁a": b" a", "▁▁": b"  ", "a": b"a", "\ufffd": b"\xef\xbf\xbd"},
        ),
        ({"type": "WordPiece", "prefix": "##", "cleanup": True}, {"a": b" a", "##s": b"s", ".": b"."}),
        ({"type": "BPEDecoder", "suffix": "</w>"}, {"e</w>": b"e ", "th": b"th"}),
        (None, {"a": b" a", "b": b" b"}),
    ],
)
def test_token_bytes_follow_the_decoder(bpe_file, bpe_config, decoder, tokens):
    # Id 0 is special and id 1 has no token.
    vocab = {"<|endoftext|>": 0} | {token: id_ for id_, token in enumerate(tokens, start=2)}
    bpe_config |= {
        "model": {"type": "WordLevel", "vocab": vocab, "unk_token": "<|endoftext|>"},
        "added_tokens": bpe_config["added_tokens"][:1],
        "pre_tokenizer": None,
        "decoder": decoder,
    }
    bpe_file.write_text(json.dumps(bpe_config))
    tokenizer = open_tokenizer(bpe_file)
    assert [tokenizer.token_bytes(id_) for id_ in range(len(vocab) + 1)] == [b"", b"", *tokens.values()]
