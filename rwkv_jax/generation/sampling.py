"""From logits to tokens, on the device. Each setting is an array with an entry a row, so none recompiles."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from rwkv_jax import devices
from rwkv_jax.generation.settings import Settings
from rwkv_jax.snapshots.snapshot import SamplerState

Scores = Float[Array, "B V"]
PerRow = Float[Array, " B"]
Ranking = Callable[[Scores], tuple[Scores, Array]]  # Each token's rank and weight.

# A count never decays to 0, so that a token which was seen keeps its presence penalty.
_TINY = 1e-30
_GREEDY_BELOW = 1e-20
DIGIT_BITS = 4  # An accelerator tries a digit's 15 values in about the time that it takes to read the scores.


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


class Needs(NamedTuple):
    """Which parts of sampling any row wants. None leaves it to the device, whose answer a GPU must wait for."""

    chance: bool | None = None
    top_k: bool | None = None
    top_p: bool | None = None
    typical_p: bool | None = None


ASK = Needs()


def needs_of(settings: Sequence[Settings], temperature: np.ndarray) -> Needs:
    if devices.on_cpu():  # Asking costs nothing there, and one program serves all settings.
        return ASK
    if (temperature < _GREEDY_BELOW).all():
        return Needs(False, False, False, False)
    cuts = zip(*((s.top_k > 0, s.top_p < 1, s.typical_p < 1) for s in settings), strict=True)
    return Needs(True, *map(any, cuts))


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


@functools.partial(jax.jit, static_argnames="needs")
def sample(
    logits: Scores,
    rules: Rules,
    counts: Scores,
    temperature: PerRow,
    steps: UInt32[Array, " B"],
    active: Bool[Array, " B"],
    allowed: Bool[Array, "B V"] | None = None,
    needs: Needs = ASK,
) -> tuple[Draw, Scores]:
    """A token for each row, among those `allowed`, and the new counts. It depends on that row alone."""
    scores = steer(logits, rules, counts)
    if allowed is not None:
        scores = jnp.where(allowed, scores, -jnp.inf)
    greedy = temperature < _GREEDY_BELOW

    def drawn() -> Array:
        shifted = (scores - scores.max(-1, keepdims=True)) / jnp.where(greedy, 1, temperature)[:, None]
        tokens = jax.vmap(_categorical)(rules.keys, steps, truncate(shifted, rules, needs))
        return jnp.where(greedy, best, tokens)

    best = scores.argmax(-1).astype(jnp.int32)
    tokens = _if(needs.chance, active & ~greedy, drawn, best)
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


def truncate(scores: Scores, rules: Rules, needs: Needs = ASK) -> Scores:
    """Top-k, then top-p, then typical sampling, each over what the one before has left."""

    def by_typicality(scores: Scores) -> tuple[Scores, Scores]:
        logprobs = jax.nn.log_softmax(scores)
        shares = jnp.exp(logprobs)
        entropy = -jnp.where(shares > 0, shares * logprobs, 0).sum(-1, keepdims=True)
        return -jnp.abs(logprobs + entropy), shares

    cuts: list[tuple[bool | None, Array, Array, Ranking]] = [
        (needs.top_k, rules.top_k > 0, rules.top_k, lambda s: (s, jnp.ones(s.shape, jnp.int32))),
        (needs.top_p, rules.top_p < 1, jnp.maximum(rules.top_p, _TINY), lambda s: (s, jax.nn.softmax(s))),
        (needs.typical_p, rules.typical_p < 1, jnp.maximum(rules.typical_p, _TINY), by_typicality),
    ]
    for known, wanted, need, rank in cuts:
        scores = _if(known, wanted, functools.partial(_keep, scores, wanted, need, rank), scores)
    return scores


def _if(known: bool | None, wanted: Bool[Array, " B"], then: Callable[[], Array], otherwise: Array) -> Array:
    if known is None:
        return lax.cond(wanted.any(), then, lambda: otherwise)
    return then() if known else otherwise


def _keep(scores: Scores, wanted: Bool[Array, " B"], need: Array, rank: Ranking) -> Scores:
    """Keep the best-ranked tokens whose weights add up to `need`, and any that tie with the last of them."""
    ranks, weights = rank(scores)
    # Floats' bits, turned so that they sort as integers. The cut is then found a digit at a time, unsorted.
    bits = lax.bitcast_convert_type(ranks, jnp.uint32)
    keys = jnp.where(ranks < 0, ~bits, bits | np.uint32(2**31))
    width = 1 if devices.on_cpu() else DIGIT_BITS

    def find_digit(floor: Array, unit: Array) -> tuple[Array, None]:
        tried = (floor + unit * np.uint32(digit) for digit in range(1, 2**width))
        totals = _sums([jnp.where(keys >= higher[:, None], weights, 0) for higher in tried])
        return floor + unit * sum((total >= need).astype(jnp.uint32) for total in totals), None

    units = jnp.asarray(1 << np.arange(0, 32, width, dtype=np.uint32)[::-1])
    floor, _ = lax.scan(find_digit, jnp.zeros(len(scores), jnp.uint32), units, unroll=width > 1)
    return jnp.where(~wanted[:, None] | (keys >= floor[:, None]), scores, -jnp.inf)


def _sums(terms: list[Array]) -> list[Array]:
    """Each one's sums over the vocabulary, in one pass."""
    if len(terms) == 1:
        return [terms[0].sum(-1)]
    zeros = [np.zeros((), term.dtype) for term in terms]
    return lax.reduce(terms, zeros, lambda left, right: list(map(lax.add, left, right)), (1,))


def _categorical(words: UInt32[Array, " 2"], step: Array, scores: Float[Array, " V"]) -> Array:
    key = jax.random.fold_in(jax.random.wrap_key_data(words, impl="threefry2x32"), step)
    return jax.random.categorical(key, scores).astype(jnp.int32)


def _at(table: Array, tokens: Int[Array, " B"]) -> Array:
    return jnp.take_along_axis(table, tokens[:, None], axis=1)[:, 0]
