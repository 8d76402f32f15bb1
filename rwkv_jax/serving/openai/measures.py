"""Scores and embeddings."""

import base64
import math
from typing import Any

import numpy as np

from rwkv_jax.serving.jobs import Job, Reads, own_tokens
from rwkv_jax.serving.names import keys
from rwkv_jax.serving.openai.schemas import MOST_TEXTS, Embeddings, Score
from rwkv_jax.serving.openai.texts import listed, piece_reader, prompts_of
from rwkv_jax.serving.pacing import with_rests
from rwkv_jax.serving.refusals import Refusal
from rwkv_jax.serving.service import Service, off_loop
from rwkv_jax.tasks.embed import check_embedding, embedding
from rwkv_jax.tasks.score.documents import Document, Encoder, Origin, Text
from rwkv_jax.tasks.score.scores import bits_per_byte, perplexity
from rwkv_jax.text import Tokenizer


async def embeddings(service: Service, body: Embeddings) -> dict[str, Any]:
    service.dispatcher.check_room()
    model = service.lm.model
    depth = check_embedding(model, body.layer, body.pool)
    if body.dimensions not in (None, model.config.width):
        raise Refusal(
            f"`dimensions` is {body.dimensions}, and this model's vectors have {model.config.width}."
        )
    texts = listed("input", body.input, MOST_TEXTS)
    if not (body.own_token_ids or isinstance(texts[0], str)):
        raise Refusal(
            "`input` holds token ids, which may be another model's. Send text: for LangChain's "
            "OpenAIEmbeddings, set check_embedding_ctx_length=False. If they are this model's ids, "
            'send "own_token_ids": true.'
        )
    prompts = await off_loop(prompts_of, service, texts, None, True)
    reads = await off_loop(
        lambda: [embedding(service.reader, p, depth, body.pool) for p in with_rests(prompts)]
    )
    job = Reads(reads, own_tokens(prompts))

    def row(index: int, vector: np.ndarray) -> dict[str, Any]:
        if body.normalize:
            vector = vector / (np.linalg.norm(vector) or 1)
        packed = base64.b64encode(vector.astype("<f4").tobytes()).decode()
        shown = packed if body.encoding_format == "base64" else vector.tolist()
        return {"object": "embedding", "index": index, "embedding": shown}

    await service.results([job])
    data = await off_loop(lambda: [row(i, read.vector) for i, read in with_rests(enumerate(reads))])
    return _listing(service, data, job)


async def score(service: Service, body: Score) -> dict[str, Any]:
    service.dispatcher.check_room()
    async with service.locks.hold(keys("state", body.state)):
        after = await service.find(body.state)

    def prepare() -> tuple[list[Text], list[Document], int]:
        encoder = Encoder(service.tokenizer, service.lm.model.config, body.start_token)
        given = listed("input", body.input, MOST_TEXTS)
        service.check_size([body.context, *given])
        context, texts = encoder.ids(body.context), list(map(encoder.text, with_rests(given)))
        service.check_length([ids for text in texts for ids in (context, text.ids)])
        origin = Origin.of(after or service.reader.snapshots.origin(None))
        tokens = sum(len(context) + len(text.ids) for text in texts)
        return texts, encoder.documents(texts, context, origin), tokens

    texts, documents, tokens = await off_loop(prepare)
    await service.results([job := Reads(documents, tokens)])
    rows = with_rests(enumerate(zip(texts, documents, strict=True)))
    data = await off_loop(lambda: [{"index": i} | _scores(service.tokenizer, *row) for i, row in rows])
    return _listing(service, data, job)


def _scores(tokenizer: Tokenizer, text: Text, document: Document) -> dict[str, Any]:
    logprobs = document.token_logprobs.tolist()
    total, count, piece = math.fsum(logprobs), document.n_tokens, piece_reader(tokenizer)
    rates = {
        "perplexity": perplexity(total, count),
        "bits_per_byte": bits_per_byte(total, count, text.n_bytes),
    }
    each = zip(text.ids.tolist(), [None] * (len(text.ids) - count) + logprobs, strict=True)
    return {
        "object": "score",
        "logprob": total,
        "n_tokens": count,
        "n_bytes": text.n_bytes,
        **{name: rate if math.isfinite(rate) else None for name, rate in rates.items()},
        "greedy": document.tally.greedy,
        "tokens": [{"id": id_, "text": piece(id_), "logprob": logprob} for id_, logprob in with_rests(each)],
    }


def _listing(service: Service, data: list[Any], job: Job) -> dict[str, Any]:
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), job.prompt_tokens)
    return {"object": "list", "model": service.name, "data": data, "usage": usage}
