"""From logits to tokens, on the device. Each setting is an array with an entry a row, so none recompiles."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from rwkv_jax.generation.settings import Settings
from rwkv_jax.snapshots.snapshot import SamplerState

Scores = Float[Array, "B V"]
PerRow = Float[Array, " B"]

# A count never decays to 0, so that a token which was seen keeps its presence penalty.
_TINY = 1e-30
_GREEDY_BELOW = 1e-20


class Rules(NamedTuple):
    """What stays the same while a batch is generated."""

    top_k: Int[Array, " B"]
    top_p: PerRow
    typical_p: PerRow
    presence_penalty: PerRow
    frequency_penalty: PerRow
    penalty_decay: PerRow
    bias: Scores
    ends: Bool[Array, "B V"]
    keys: UInt32[Array, "B 2"]


class Draw(NamedTuple):
    tokens: Int[Array, " B"]
    logprobs: PerRow  # The model's own.
    # Not in a finished row, nor for an end token, nor from logits that are not finite.
    fed: Bool[Array, " B"]


def make_rules(
    settings: Sequence[Settings], samplers: Sequence[SamplerState], vocab_size: int
) -> tuple[Rules, Scores]:
    """The rules, and how often each token has been generated."""
    return jax.device_put(host_rules(settings, samplers, vocab_size))


def host_rules(settings: Sequence[Settings], samplers: Sequence[SamplerState], vocab_size: int) -> Any:
    """The same in NumPy arrays."""
    shape = len(settings), vocab_size
    bias, counts, ends = np.zeros(shape, np.float32), np.zeros(shape, np.float32), np.zeros(shape, bool)
    for row, (setting, sampler) in enumerate(zip(settings, samplers, strict=True)):
        bias[row, list(setting.bias)] = list(setting.bias.values())
        counts[row, sampler.seen] = sampler.counts
        ends[row, list(setting.end_ids)] = True
    top_k = np.array([min(setting.top_k, vocab_size) for setting in settings], np.int32)
    floats = [np.array([getattr(s, name) for s in settings], np.float32) for name in Rules._fields[1:6]]
    keys = np.array([sampler.key for sampler in samplers], np.uint32)
    return Rules._make([top_k, *floats, bias, ends, keys]), counts


@jax.jit
def sample(
    logits: Scores,
    rules: Rules,
    counts: Scores,
    temperature: PerRow,
    steps: UInt32[Array, " B"],
    active: Bool[Array, " B"],
    allowed: Bool[Array, "B V"] | None = None,
) -> tuple[Draw, Scores]:
    """A token for each row, among those `allowed`, and the new counts. It depends on that row alone."""
    scores = steer(logits, rules, counts)
    if allowed is not None:
        scores = jnp.where(allowed, scores, -jnp.inf)
    greedy = temperature < _GREEDY_BELOW

    def drawn() -> Array:
        shifted = (scores - scores.max(-1, keepdims=True)) / jnp.where(greedy, 1, temperature)[:, None]
        tokens = jax.vmap(_categorical)(rules.keys, steps, truncate(shifted, rules))
        return jnp.where(greedy, best, tokens)

    best = scores.argmax(-1).astype(jnp.int32)
    tokens = lax.cond((greedy | ~active).all(), lambda: best, drawn)
    logprobs = _at(logits, tokens) - jax.nn.logsumexp(logits, -1)
    fed = active & ~_at(rules.ends, tokens) & jnp.isfinite(logprobs)
    return Draw(tokens, logprobs, fed), count(counts, rules, tokens, fed)


def steer(scores: Scores, rules: Rules, counts: Scores) -> Scores:
    """Add the bias, and take off the penalties."""
    penalty = rules.presence_penalty[:, None] + rules.frequency_penalty[:, None] * counts
    return scores + rules.bias - jnp.where(counts > 0, penalty, 0)


def count(counts: Scores, rules: Rules, tokens: Int[Array, " B"], fed: Bool[Array, " B"]) -> Scores:
    decayed = jnp.where(counts > 0, jnp.maximum(counts * rules.penalty_decay[:, None], _TINY), 0)
    return jnp.where(fed[:, None], decayed + (jnp.arange(counts.shape[1]) == tokens[:, None]), counts)


def truncate(scores: Scores, rules: Rules) -> Scores:
    """Top-k, then top-p, then typical sampling, each over what the one before has left."""

    def by_typicality(scores: Scores) -> tuple[Scores, Scores]:
        logprobs = jax.nn.log_softmax(scores)
        shares = jnp.exp(logprobs)
        entropy = -jnp.where(shares > 0, shares * logprobs, 0).sum(-1, keepdims=True)
        return -jnp.abs(logprobs + entropy), shares

    scores = _keep(scores, rules.top_k > 0, rules.top_k, lambda s: (s, jnp.ones(s.shape, jnp.int32)))
    scores = _keep(scores, rules.top_p < 1, jnp.maximum(rules.top_p, _TINY), lambda s: (s, jax.nn.softmax(s)))
    return _keep(scores, rules.typical_p < 1, jnp.maximum(rules.typical_p, _TINY), by_typicality)


def _keep(
    scores: Scores, wanted: Bool[Array, " B"], need: Array, rank: Callable[[Scores], tuple[Scores, Array]]
) -> Scores:
    """Keep the best-ranked tokens whose weights add up to `need`, and any that tie with the last of them."""

    def cut() -> Scores:
        ranks, weights = rank(scores)
        # Floats' bits, turned so that they sort as integers. The cut is then found a bit at a time, unsorted.
        bits = lax.bitcast_convert_type(ranks, jnp.uint32)
        keys = jnp.where(ranks < 0, ~bits, bits | np.uint32(2**31))

        def try_bit(floor: Array, bit: Array) -> tuple[Array, None]:
            enough = jnp.where(keys >= (floor | bit)[:, None], weights, 0).sum(-1) >= need
            return jnp.where(enough, floor | bit, floor), None

        high_to_low = jnp.asarray(1 << np.arange(32, dtype=np.uint32))[::-1]
        floor, _ = lax.scan(try_bit, jnp.zeros(len(scores), jnp.uint32), high_to_low)
        return jnp.where(~wanted[:, None] | (keys >= floor[:, None]), scores, -jnp.inf)

    return lax.cond(wanted.any(), cut, lambda: scores)


def _categorical(words: UInt32[Array, " 2"], step: Array, scores: Float[Array, " V"]) -> Array:
    key = jax.random.fold_in(jax.random.wrap_key_data(words, impl="threefry2x32"), step)
    return jax.random.categorical(key, scores).astype(jnp.int32)


def _at(table: Array, tokens: Int[Array, " B"]) -> Array:
    return jnp.take_along_axis(table, tokens[:, None], axis=1)[:, 0]
