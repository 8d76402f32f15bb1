"""Texts coming in, and tokens going out."""

import codecs
from collections.abc import Callable
from typing import Any

from rwkv_jax.model.texts import naming, one_or_many
from rwkv_jax.serving.pacing import with_rests
from rwkv_jax.serving.refusals import Refusal, TooLarge
from rwkv_jax.serving.service import Service
from rwkv_jax.snapshots.snapshot import Snapshot
from rwkv_jax.tasks.prompts import Prompt
from rwkv_jax.text import Tokenizer


def listed(name: str, given: Any, most: int) -> list[Any]:
    if not (texts := one_or_many(name, given)[0]):
        raise Refusal(f"`{name}` is an empty list. Give at least one text.")
    if len(texts) > most:
        raise TooLarge(f"`{name}` has {len(texts)} texts, and the limit is {most}.")
    return texts


def prompts_of(
    service: Service, texts: list[Any], after: Snapshot | None, start_token: bool | None
) -> list[Prompt]:
    """A `start_token` of None adds one unless the text is ids that begin with it."""
    service.check_size(texts)
    prompts = []
    for index, text in with_rests(enumerate(texts)):
        with naming("Text", index):
            is_wanted = text[:1] != [service.tokenizer.start_id] if start_token is None else start_token
            prompts.append(service.prompt(text, after, start_token=is_wanted))
    service.check_length([prompt.ids[prompt.opening :] for prompt in prompts])
    return prompts


def token_name(tokenizer: Tokenizer, id_: int) -> str:
    """As OpenAI names it. A token that has no text is named by its id, so that no two names are the same."""
    data = tokenizer.token_bytes(id_)
    try:
        return data.decode() or f"<{id_}>"
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def piece_reader(tokenizer: Tokenizer) -> Callable[[int], str]:
    """Gives, for each id in turn, the characters that it completes."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    return lambda id_: decoder.decode(tokenizer.token_bytes(id_))
