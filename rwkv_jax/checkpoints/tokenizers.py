"""The tokenizer that goes with a model."""

import os

from rwkv_jax.checkpoints.containers import Container
from rwkv_jax.errors import UsageError
from rwkv_jax.model.config import Config
from rwkv_jax.text import Tokenizer, default_tokenizer_name, deserialize_tokenizer, open_tokenizer
from rwkv_jax.text.tokenizer import with_special_ids

TOKENIZER_KEY = "rwkv_jax.tokenizer"

Named = Tokenizer | str | os.PathLike[str]


def saved_tokenizer(container: Container) -> Tokenizer | None:
    """The one inside the file, or else that of its Hugging Face folder."""
    if (text := container.metadata.get(TOKENIZER_KEY)) is not None:
        return deserialize_tokenizer(text)
    beside = container.path.with_name("tokenizer.json")
    return (
        open_tokenizer(beside)
        if container.layout in ("transformers", "fla", "Qwen2") and beside.is_file()
        else None
    )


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
