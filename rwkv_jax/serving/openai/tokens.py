"""The tokenizer's routes, in vLLM's form, which lm-evaluation-harness uses."""

from typing import Any

import numpy as np

from rwkv_jax.model.ids import check_ids
from rwkv_jax.serving.openai.schemas import Detokenize, Tokenize
from rwkv_jax.serving.service import Service


def names(service: Service) -> dict[str, str]:
    """The start and end tokens have no text, and clients find their ids by tokenising these names."""
    tokenizer = service.tokenizer
    own = {id_: name for name, id_ in tokenizer._special_tokens().items()}
    end = own.get(tokenizer.end_ids[0], "<|endoftext|>")
    start = end if tokenizer.start_id == tokenizer.end_ids[0] else "<|startoftext|>"
    return {"bos_token": own.get(tokenizer.start_id, start), "eos_token": end}


def info(service: Service) -> dict[str, Any]:
    return names(service) | {"name": service.tokenizer.name, "vocab_size": service.vocab_size}


def tokenize(service: Service, body: Tokenize) -> dict[str, Any]:
    tokenizer = service.tokenizer
    service.check_size([body.prompt])
    special = dict(zip(names(service).values(), (tokenizer.start_id, tokenizer.end_ids[0]), strict=True))
    ids = [special[body.prompt]] if body.prompt in special else tokenizer.encode(body.prompt)
    ids = [tokenizer.start_id] * body.add_special_tokens + ids
    return {"tokens": ids, "count": len(ids)}


def detokenize(service: Service, body: Detokenize) -> dict[str, Any]:
    service.check_size([body.tokens])
    return {"prompt": service.tokenizer.decode(check_ids(np.array(body.tokens), service.vocab_size))}
