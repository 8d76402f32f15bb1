"""Tokenizers that other libraries run: sentencepiece models and `tokenizer.json` files."""

import base64
import json
import re
from functools import cached_property, partial
from typing import Any

from rwkv_jax.errors import TokenizerError
from rwkv_jax.text.tokenizer import Tokenizer, digest
from rwkv_jax.text.vocabulary import BYTE_LEVEL

_NO_EFFECT_ON_IDS = ("version", "truncation", "padding", "post_processor", "decoder")
_SPACE = "▁"
_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class SentencePieceTokenizer(Tokenizer):
    def __init__(self, name: str, model: bytes) -> None:
        from sentencepiece import SentencePieceProcessor

        self._processor = SentencePieceProcessor()
        try:
            self._processor.LoadFromSerializedProto(model)
        except (RuntimeError, ValueError, OSError) as error:
            raise TokenizerError(
                f"{name} is not a sentencepiece model ({error}). Other tokenizers end in .txt or .json."
            ) from error
        self.name = name
        self.vocab_size = self._processor.vocab_size()
        # A model without one of these gives -1.
        self.start_id = max(self._processor.bos_id(), 0)
        self.end_ids = (max(self._processor.eos_id(), 0),)
        self.fingerprint = digest("sentencepiece", model)
        self._model = model

    def __reduce__(self) -> tuple[Any, ...]:
        return SentencePieceTokenizer, (self.name, self._model)

    def _encode(self, text: str) -> list[int]:
        if _SPACE not in text or not self._spelled_space:
            return self._processor.encode(text)
        first, *rest = map(self._processor.encode, text.split(_SPACE))
        return first + [id_ for ids in rest for id_ in self._spelled_space + ids]

    @cached_property
    def _spelled_space(self) -> list[int]:
        """The library turns its sign for a space into one. Where it can, the sign is spelled in bytes."""
        ids = [self._processor.piece_to_id(f"<0x{byte:02X}>") for byte in _SPACE.encode()]
        adds_space = self._processor.encode("a", out_type=str)[0].startswith(_SPACE)
        return ids if all(map(self._processor.is_byte, ids)) and not adds_space else []

    def _decode(self, ids: list[int]) -> str:
        return self._processor.decode(ids)

    def _token_bytes(self, id_: int) -> bytes:
        if self._processor.is_control(id_) or self._processor.is_unknown(id_):
            return b""
        piece = self._processor.id_to_piece(id_)
        return (
            bytes.fromhex(piece[3:-1])
            if self._processor.is_byte(id_)
            else piece.replace(_SPACE, " ").encode()
        )

    def _special_tokens(self) -> dict[str, int]:
        processor = self._processor
        return {processor.id_to_piece(i): i for i in range(self.vocab_size) if processor.is_control(i)}

    def _definition(self) -> dict[str, Any]:
        return {"sentencepiece": base64.b64encode(self._model).decode()}


class HuggingFaceTokenizer(Tokenizer):
    def __init__(self, name: str, config: dict[str, Any]) -> None:
        self.name = name
        self._config = config
        try:
            self._engine, self._run = _start_engine(config)
            self.vocab_size = max(self._engine.get_vocab().values()) + 1
        except Exception as error:  # The library raises the base class.
            raise TokenizerError(f"{name} is not a usable tokenizer.json: {error}") from error
        decisive = {key: value for key, value in config.items() if value and key not in _NO_EFFECT_ON_IDS}
        self.fingerprint = digest("tokenizers", json.dumps(decisive, sort_keys=True).encode())

    def __reduce__(self) -> tuple[Any, ...]:
        return HuggingFaceTokenizer, (self.name, self._config)

    def _encode(self, text: str) -> list[int]:
        try:
            return list(self._run(text, add_special_tokens=False).ids)
        except Exception as error:
            raise TokenizerError(f"{self.name} cannot encode the text: {error}") from error

    def _decode(self, ids: list[int]) -> str:
        return self._engine.decode(ids, skip_special_tokens=True)

    def _token_bytes(self, id_: int) -> bytes:
        # Decoders treat a text's ends apart, so the token is decoded between two plain ones.
        anchor = self._anchor
        first, both = self._decode(anchor), self._decode(anchor * 2)
        text = self._decode([*anchor, id_, *anchor]).removeprefix(first).removesuffix(both[len(first) :])
        if "\ufffd" in text:
            # The library returns only text, so part of a character must be read from the token's spelling.
            spelling = self._engine.id_to_token(id_)
            if "\ufffd" not in spelling:
                piece = _BYTE_PIECE.fullmatch(spelling)
                return bytes.fromhex(piece[1]) if piece else spelling.translate(BYTE_LEVEL).encode("latin-1")
        return text.encode()

    @cached_property
    def _anchor(self) -> list[int]:
        """A token that no decoder rewrites, if there is one."""
        for id_ in range(self.vocab_size):
            spelling = self._engine.id_to_token(id_) or ""
            if spelling.isalnum() and self._decode([id_]) == spelling:
                return [id_]
        return []

    def _special_tokens(self) -> dict[str, int]:
        added = self._config.get("added_tokens") or []
        return {token["content"]: token["id"] for token in added if token.get("special")}

    def _definition(self) -> dict[str, Any]:
        return {"tokenizers": self._config}


def _start_engine(config: dict[str, Any]) -> tuple[Any, Any]:
    """The library's tokenizer, and its function that encodes the spellings of special tokens as text."""
    import tokenizers

    config = config | {"truncation": None, "padding": None}
    if config["model"].get("dropout"):  # It would make the ids random.
        config["model"] = config["model"] | {"dropout": None}
    engine: Any = tokenizers.Tokenizer.from_str(json.dumps(config))
    if hasattr(engine, "compile"):  # From version 1.0.
        engine = engine.compile()
        return engine, partial(engine.encode, encode_special_tokens=True)
    engine.encode_special_tokens = True
    return engine, engine.encode
