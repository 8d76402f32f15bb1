"""From a name, a file or a saved string to a tokenizer."""

import base64
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rwkv_jax.errors import TokenizerError
from rwkv_jax.hub import Wanted, find_file
from rwkv_jax.text.subword import HuggingFaceTokenizer, SentencePieceTokenizer
from rwkv_jax.text.tokenizer import ByteTokenizer, Tokenizer
from rwkv_jax.text.vocabulary import table_from_json, table_from_text, table_from_tokenizers
from rwkv_jax.text.world import WorldTokenizer, built_in_world

_BUILT_IN: dict[str, Callable[[], Tokenizer]] = {"world": built_in_world, "bytes": ByteTokenizer}
_GPT_NEOX = "EleutherAI/gpt-neox-20b"
GPT_NEOX_SIZES = (50277, 50304)
_TOKENIZER = Wanted(
    noun="tokenizer",
    error=TokenizerError,
    # A repo often holds one tokenizer in several forms, so each pattern is a group of its own.
    patterns=(
        ("rwkv_vocab*.txt",),
        ("rwkv_vocab*.json",),
        ("tokenizer.json",),
        ("*tokenizer.json",),
        ("*.model",),
        ("*vocab*.txt",),
        ("*vocab*.json",),
    ),
    names=tuple(_BUILT_IN),
)


def default_tokenizer_name(vocab_size: int) -> str | None:
    """The tokenizer that released models with this many ids use, if there is one."""
    return _GPT_NEOX if vocab_size in GPT_NEOX_SIZES else {65536: "world", 256: "bytes"}.get(vocab_size)


def open_tokenizer(spec: str | os.PathLike[str]) -> Tokenizer:
    """Open "world", "bytes", a file, a folder or a hub `repo[:filename][@revision]`.

    A `.txt` is a World vocabulary, a `.json` is that or a `tokenizer.json`, and any other is sentencepiece's.
    """
    if isinstance(spec, str) and spec in _BUILT_IN:
        return _BUILT_IN[spec]()
    path = find_file(spec, _TOKENIZER)
    is_local = path.is_relative_to(Path(spec).expanduser())
    try:
        return _read(path.name if is_local else str(spec), path)
    except (OSError, ValueError, RecursionError) as error:
        raise TokenizerError(f"Cannot read {path} ({error}). Expected a whole file, in UTF-8.") from error


def _read(name: str, path: Path) -> Tokenizer:
    suffix = path.suffix.lower()
    if suffix not in (".txt", ".json"):
        return SentencePieceTokenizer(name, path.read_bytes())
    text = path.read_text(encoding="utf-8-sig")
    if suffix == ".txt":
        return WorldTokenizer(name, table_from_text(name, text))
    content = json.loads(text)
    if not isinstance(content, dict):
        raise TokenizerError(f"{path} holds a JSON {type(content).__name__}, but a tokenizer is an object.")
    if isinstance(content.get("model"), dict):
        return _from_tokenizers(name, content)
    return WorldTokenizer(name, table_from_json(name, content))


def _from_tokenizers(name: str, config: dict[str, Any]) -> Tokenizer:
    # The official folders spell the World vocabulary as WordPiece, which the library refuses or is slow at.
    table = table_from_tokenizers(name, config)
    return HuggingFaceTokenizer(name, config) if table is None else WorldTokenizer(name, table)


def deserialize_tokenizer(text: str) -> Tokenizer:
    """Rebuild what `Tokenizer.serialize` describes. It opens no file and no connection that `text` names."""
    try:
        match json.loads(text):
            case {"name": str(name), "world": dict(entries)}:
                return WorldTokenizer(name, table_from_json(name, entries))
            case {"name": str(name), "sentencepiece": str(model)}:
                return SentencePieceTokenizer(name, base64.b64decode(model))
            case {"name": str(name), "tokenizers": {"model": dict()} as config}:
                return _from_tokenizers(name, config)
            case {"name": str(name), **rest} if name in _BUILT_IN and not rest:
                return _BUILT_IN[name]()
    except (ValueError, RecursionError) as error:
        raise TokenizerError(f"The saved tokenizer is damaged ({error}). Name a tokenizer.") from error
    raise TokenizerError(f"The saved tokenizer, {text[:60]!r}, is of no known kind. Name a tokenizer.")
