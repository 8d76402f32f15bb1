"""Scores and embeddings."""

import base64
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rwkv_jax.serving.engine.analysis import Embedding, Scoring
from rwkv_jax.serving.engine.jobs import Job
from rwkv_jax.serving.engine.sampling import Token
from rwkv_jax.serving.names import keys
from rwkv_jax.serving.openai.schemas import MOST_TEXTS, Embeddings, Score
from rwkv_jax.serving.openai.texts import listed, piece_reader, prompts_of
from rwkv_jax.serving.refusals import Refusal
from rwkv_jax.serving.service import Service, off_loop
from rwkv_jax.tasks.embed import check_embedding
from rwkv_jax.tasks.score.documents import Encoder, Text
from rwkv_jax.tasks.score.scores import bits_per_byte, perplexity
from rwkv_jax.text import Tokenizer

# These texts are read one at a time, so more slots would only keep other users waiting.
_AT_ONCE = 4


async def embeddings(service: Service, body: Embeddings) -> dict[str, Any]:
    service.engine.check_room()
    model = service.lm.model
    depth = check_embedding(model, body.layer, body.pool)
    if body.dimensions not in (None, model.config.width):
        raise Refusal(
            f"`dimensions` is {body.dimensions}, and this model's vectors have {model.config.width}."
        )
    prompts = await off_loop(prompts_of, service, listed("input", body.input, MOST_TEXTS), None, True)
    jobs = [Embedding(service.reader, p, service.analysis_length, depth, body.pool) for p in prompts]
    data = []
    for index, vector in enumerate(await _in_turn(service, jobs)):
        if body.normalize:
            vector = vector / (np.linalg.norm(vector) or 1)
        packed = base64.b64encode(vector.astype("<f4").tobytes()).decode()
        shown = packed if body.encoding_format == "base64" else vector.tolist()
        data.append({"object": "embedding", "index": index, "embedding": shown})
    return _listing(service, data, jobs)


async def score(service: Service, body: Score) -> dict[str, Any]:
    service.engine.check_room()
    async with service.locks.hold(keys("state", body.state)):
        after = await service.find(body.state)

    def prepare() -> tuple[list[Text], list[Scoring]]:
        encoder = Encoder(service.tokenizer, service.lm.model.config)
        given = listed("input", body.input, MOST_TEXTS)
        service.check_size([body.context, *given])
        context, texts = encoder.ids(body.context), list(map(encoder.text, given))
        service.check_length([ids for text in texts for ids in (context, text.ids)])
        joined = [np.concatenate([context, text.ids]) for text in texts]
        prompts = prompts_of(service, joined, after, body.start_token)
        return texts, [Scoring(service.reader, prompt, service.analysis_length, 1) for prompt in prompts]

    texts, jobs = await off_loop(prepare)
    rows = enumerate(zip(texts, await _in_turn(service, jobs), strict=True))
    data = await off_loop(lambda: [{"index": i} | _scores(service.tokenizer, *row) for i, row in rows])
    return _listing(service, data, jobs)


def _scores(tokenizer: Tokenizer, text: Text, scored: list[Token]) -> dict[str, Any]:
    scored = scored[max(len(scored) - len(text.ids), 0) :]
    logprobs = [token.logprob for token in scored if token.logprob is not None]
    total, count, piece = math.fsum(logprobs), len(scored), piece_reader(tokenizer)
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
        "greedy": all(t.id == t.top[0][0] or t.logprob == t.top[0][1] for t in scored),
        "tokens": [{"id": id_, "text": piece(id_), "logprob": logprob} for id_, logprob in each],
    }


async def _in_turn(service: Service, jobs: Sequence[Job]) -> list[Any]:
    results, size = [], min(_AT_ONCE, service.engine.slots)
    for first in range(0, len(jobs), size):
        results += await service.results(jobs[first : first + size])
    return results


def _listing(service: Service, data: list[Any], jobs: Sequence[Job]) -> dict[str, Any]:
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(job.prompt_tokens for job in jobs))
    return {"object": "list", "model": service.name, "data": data, "usage": usage}
