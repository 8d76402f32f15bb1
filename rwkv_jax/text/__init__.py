"""Tokenizers, text from a stream of tokens, and chat templates."""

from rwkv_jax.text.loading import default_tokenizer_name, deserialize_tokenizer, open_tokenizer
from rwkv_jax.text.tokenizer import Tokenizer

__all__ = ["Tokenizer", "default_tokenizer_name", "deserialize_tokenizer", "open_tokenizer"]
