import io
import json

import pytest
import sentencepiece

# Byte-level BPE spells each byte as a printable character.
PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
UNPRINTABLE = [byte for byte in range(256) if byte not in PRINTABLE]
SPELLING = [chr(byte if byte in PRINTABLE else 256 + UNPRINTABLE.index(byte)) for byte in range(256)]


@pytest.fixture
def bpe_config():
    """Id 0 is special, each byte's id is one more than it, 257 is "th", 258 "the" and 259 two spaces."""
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    tokens = ["<|endoftext|>", *SPELLING, "th", "the"]
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": 0, "content": "<|endoftext|>", "special": True, **flags},
            {"id": 259, "content": "  ", "special": False, **flags},
        ],
        "normalizer": None,
        "pre_tokenizer": level,
        "post_processor": None,
        "decoder": level,
        "model": {
            "type": "BPE",
            "vocab": {token: id_ for id_, token in enumerate(tokens)},
            "merges": [["t", "h"], ["th", "e"]],
        },
    }


@pytest.fixture
def bpe_file(bpe_config, tmp_path):
    path = tmp_path / "tokenizer.json"
    path.write_text(json.dumps(bpe_config))
    return path


@pytest.fixture
def train_sentencepiece(tmp_path):
    def train(**options):
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["the cat sat on the mat", "a state is a value", "then there were three"]),
            model_writer=model,
            model_type="bpe",
            vocab_size=290,
            byte_fallback=True,
            minloglevel=2,
            **options,
        )
        path = tmp_path / "pieces.model"
        path.write_bytes(model.getvalue())
        return path

    return train


@pytest.fixture
def vocabulary_lines():
    """A World vocabulary of single bytes alone."""
    return [f"{byte + 1} {bytes([byte])!r} 1" for byte in range(256)]


@pytest.fixture
def write_vocabulary(vocabulary_lines, tmp_path):
    def write(*more):
        path = tmp_path / "vocab.txt"
        path.write_text("\n".join([*vocabulary_lines, *more]), encoding="utf-8")
        return path

    return write
