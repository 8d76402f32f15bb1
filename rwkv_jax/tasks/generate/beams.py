"""Beam search. A sequence's score is the sum of its log-probabilities, with any bias and penalties."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int

from rwkv_jax.display.progress import TokenBar
from rwkv_jax.engine.reading import Reader
from rwkv_jax.engine.rows import copy_rows
from rwkv_jax.model.capacity import check_overflow
from rwkv_jax.tasks.generate.batch import Batch, Keeping
from rwkv_jax.tasks.generate.results import Draft, Generation
from rwkv_jax.tasks.generate.sampling import Draw, PerRow, Rules, Scores, count, steer


def search(reader: Reader, root: Draft, width: int, n: int, keeping: Keeping) -> list[Generation]:
    """The `n` best sequences found, best first."""
    with TokenBar("Searching") as bar:
        return _search(reader, root, width, n, keeping, bar)


def _search(
    reader: Reader, root: Draft, width: int, n: int, keeping: Keeping, bar: TokenBar
) -> list[Generation]:
    batch = Batch(reader, [root] * width, keeping)
    if root.reason:
        return [batch.result(root, 0)]
    settings = root.settings
    # Otherwise scores only fall, and a beam that is behind the finished sequences stays behind.
    may_rise = max(0, *settings.bias.values(), -settings.presence_penalty, -settings.frequency_penalty) > 0
    live, totals = {0: root}, np.where(np.arange(batch.size), -np.inf, 0).astype(np.float32)
    best: list[tuple[float, Generation]] = []
    while live and (may_rise or len(best) < n or totals.max() > best[-1][0]):
        candidates, parents, draw, batch.counts = _expand(batch.logits, batch.rules, batch.counts, totals)
        state = copy_rows(batch.state, parents, batch.state)
        batch.state, batch.logits = batch.feed(state, batch.logits[parents], draw.tokens, draw.fed)
        check_overflow(reader.model.config, batch.state)
        length = 1 + len(next(iter(live.values())).tokens)
        bar.show(length / settings.max_tokens, length)
        earlier, live, totals = live, {}, np.full(batch.size, -np.inf, np.float32)
        rows = zip(*(part.tolist()[:width] for part in (candidates, parents, *draw)), strict=True)
        for row, (total, parent, token, logprob, fed) in enumerate(rows):
            if total == -np.inf:
                break
            draft = earlier[parent].copy()
            draft.add(token, logprob, fed)
            if not draft.reason:
                live[row], totals[row] = draft, total
            elif len(best) < n or total > best[-1][0]:
                best = sorted([*best, (total, batch.result(draft, row))], key=lambda pair: -pair[0])[:n]
    if not best:  # Every beam's logits were not finite.
        root.add(0, np.nan, fed=False)
        return Batch(reader, [root], keeping).results()
    return [result for _, result in best]


@jax.jit
def _expand(
    logits: Scores, rules: Rules, counts: Scores, totals: PerRow
) -> tuple[PerRow, Int[Array, " B"], Draw, Scores]:
    """The best ways to add a token to any beam: their totals, their beams, their tokens and their counts."""
    logprobs = jax.nn.log_softmax(logits)
    scores = totals[:, None] + steer(logprobs, rules, counts)
    totals, places = lax.top_k(jnp.where(jnp.isnan(scores), -jnp.inf, scores).ravel(), len(logits))
    parents, tokens = jnp.divmod(places, logits.shape[1])
    fed: Bool[Array, " B"] = ~rules.ends[parents, tokens]
    return (
        totals,
        parents,
        Draw(tokens, logprobs[parents, tokens], fed),
        count(counts[parents], rules, tokens, fed),
    )
