"""The tokenizer that goes with a model."""

import os

from rwkv_jax.checkpoints.containers import Container
from rwkv_jax.checkpoints.folders import VOCABULARIES
from rwkv_jax.checkpoints.gguf_file import TOKEN_KINDS, TOKENS
from rwkv_jax.errors import TokenizerError, UsageError
from rwkv_jax.model.config import Config
from rwkv_jax.text import Tokenizer, default_tokenizer_name, deserialize_tokenizer, open_tokenizer
from rwkv_jax.text.loading import GPT_NEOX_SIZES
from rwkv_jax.text.tokenizer import with_special_ids
from rwkv_jax.text.vocabulary import table_from_gguf
from rwkv_jax.text.world import WorldTokenizer, usual

TOKENIZER_KEY = "rwkv_jax.tokenizer"
_FOLDER_LAYOUTS = ("transformers", "transformers-rwkv", "fla", "Qwen2")
_MOST_PADDING = 256  # Trainers round a vocabulary up to a multiple of this, or of less.

Named = Tokenizer | str | os.PathLike[str]


def saved_tokenizer(container: Container) -> Tokenizer | None:
    """The one inside the file, or else that of its folder."""
    if (text := container.metadata.get(TOKENIZER_KEY)) is not None:
        return deserialize_tokenizer(text)
    size = container.tensors["emb.weight"].shape[0]
    own = _in_gguf(container, size) if container.header.get(TOKENS) else _beside(container, size)
    return own and usual(own)


def _in_gguf(container: Container, size: int) -> Tokenizer | None:
    header, name = container.header, container.path.name
    if (kind := header.get("tokenizer.ggml.model")) == "rwkv":
        tokens = [token for token in header[TOKENS] if isinstance(token, bytes)]
        return WorldTokenizer(name, table_from_gguf(name, tokens, header.get(TOKEN_KINDS, ())))
    if kind == "gpt2" and size in GPT_NEOX_SIZES:
        return None
    raise TokenizerError(
        f"{container.path} has a vocabulary of the kind {kind!r:.40}, and only 'rwkv' is read from GGUF. "
        "Name the model's tokenizer."
    )


def _beside(container: Container, size: int) -> Tokenizer | None:
    is_own_folder = container.layout in _FOLDER_LAYOUTS
    for name in (*VOCABULARIES, "tokenizer.json") if is_own_folder else VOCABULARIES:
        if (file := container.path.with_name(name)).is_file():
            found = open_tokenizer(file)
            # Other files share their folder with models of any vocabulary.
            return found if is_own_folder or 0 <= size - found.vocab_size < _MOST_PADDING else None
    return None


def as_tokenizer(tokenizer: Named) -> Tokenizer:
    return tokenizer if isinstance(tokenizer, Tokenizer) else open_tokenizer(tokenizer)


def fitting_tokenizer(tokenizer: Named | None, config: Config) -> Tokenizer | None:
    if tokenizer is None and (tokenizer := default_tokenizer_name(config.vocab_size)) is None:
        return None
    opened = as_tokenizer(tokenizer)
    if opened.vocab_size > config.vocab_size:
        raise UsageError(
            f"The tokenizer {opened.name} has {opened.vocab_size} ids, but the model has "
            f"{config.vocab_size}. Name the tokenizer that the model was trained with."
        )
    hybrid = config.hybrid
    return with_special_ids(opened, hybrid.start_id, hybrid.end_ids) if hybrid else opened
