"""From logits to tokens, on the device. Each setting is an array with an entry a row, so none recompiles."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt8, UInt32

from rwkv_jax import devices
from rwkv_jax.snapshots.snapshot import SamplerState
from rwkv_jax.text.grammar import Grammar
from rwkv_jax.text.reply import ReplyRules

Scores = Float[Array, "B V"]
PerRow = Float[Array, " B"]
TokenSets = UInt8[Array, "B bytes"]  # A bit for each token, as `np.packbits` lays them out.

# A count never decays to 0, so that a token which was seen keeps its presence penalty.
_TINY = 1e-30
_GREEDY_BELOW = 1e-20
_GUESSES = 3  # With top_p at 0.9, all three miss for at most one token in 5,000.
_MANY_ROWS = 128  # From here on, a pass over the logits costs an accelerator more than a launch does.


@dataclasses.dataclass(frozen=True)
class Settings:
    """One row's. `temperature` is a function of the step, and a banned token has a bias of -inf."""

    max_tokens: int
    temperature: Callable[[int], float]
    top_k: int
    top_p: float
    typical_p: float
    presence_penalty: float
    frequency_penalty: float
    penalty_decay: float
    bias: Mapping[int, float]
    end_ids: tuple[int, ...]
    stop_ids: frozenset[int]
    stop_strings: tuple[str, ...]
    grammar: Grammar | None = None
    reply: ReplyRules | None = None  # In a chat. Then `stop_strings` only halt the device.

    @functools.cached_property
    def amounts(self) -> tuple[float, ...]:
        """Those of its `Rules` that are floats, in order."""
        return self.top_p, self.typical_p, self.presence_penalty, self.frequency_penalty, self.penalty_decay


PLAIN = Settings(1, lambda step: 0, 0, 1, 1, 0, 0, 1, {}, (), frozenset(), ())


class Rules(NamedTuple):
    """What stays the same while a batch is generated."""

    top_k: Int[Array, " B"]
    top_p: PerRow
    typical_p: PerRow
    presence_penalty: PerRow
    frequency_penalty: PerRow
    penalty_decay: PerRow
    bias: Scores
    ends: TokenSets
    keys: UInt32[Array, "B 2"]


class Draw(NamedTuple):
    tokens: Int[Array, " B"]
    logprobs: PerRow  # The model's own.
    # Not in a finished row, nor for an end token, nor from logits that are not finite.
    fed: Bool[Array, " B"]


class SamplerInputs(NamedTuple):
    """All that decides each row's next token."""

    logits: Scores
    rules: Rules
    counts: Scores
    temperature: PerRow
    steps: UInt32[Array, " B"]
    active: Bool[Array, " B"]
    allowed: TokenSets

    def steered(self) -> Scores:
        mask = jnp.unpackbits(self.allowed, 1, self.logits.shape[1]).astype(bool)
        return jnp.where(mask, steer(self.logits, self.rules, self.counts), -jnp.inf)

    def greedy(self) -> Bool[Array, " B"]:
        return self.temperature < _GREEDY_BELOW

    def tempered(self, scores: Scores) -> Scores:
        return (scores - scores.max(-1, keepdims=True)) / jnp.where(self.greedy(), 1, self.temperature)[
            :, None
        ]


def is_steered(rules: Rules, allowed: TokenSets) -> Bool[Array, ""]:
    """Whether any row has a bias, a penalty or a mask."""
    return (
        rules.bias.any()
        | rules.presence_penalty.any()
        | rules.frequency_penalty.any()
        | (allowed != 255).any()
    )


def sample(inputs: SamplerInputs, steers: Bool[Array, ""]) -> tuple[Draw, Scores]:
    """A token for each row, which depends on that row alone, and the new counts. `steers` is `is_steered`."""
    is_large = _is_parallel() and len(inputs.logits) >= _MANY_ROWS
    tokens, total = (
        _choose_many(inputs, steers) if is_large else (_choose(inputs), jax.nn.logsumexp(inputs.logits, -1))
    )
    logprobs = _at(inputs.logits, tokens) - total
    fed = inputs.active & ~holds(inputs.rules.ends, tokens) & jnp.isfinite(logprobs)
    counted = functools.partial(count, rules=inputs.rules, tokens=tokens, fed=fed)
    counts = (
        lax.cond(steers, counted, lambda same: same, inputs.counts) if is_large else counted(inputs.counts)
    )
    return Draw(tokens, logprobs, fed), counts


def _choose(inputs: SamplerInputs) -> Int[Array, " B"]:
    scores, wanted = inputs.steered(), inputs.active & ~inputs.greedy()
    best = scores.argmax(-1).astype(jnp.int32)

    def drawn() -> Array:
        return jnp.where(
            inputs.greedy(), best, _draw(inputs.tempered(scores), inputs.rules, inputs.steps, wanted)
        )

    # To an accelerator, passing a branch costs about as much as the draw that it might spare.
    return drawn() if _is_parallel() else lax.cond(wanted.any(), drawn, lambda: best)


def _choose_many(inputs: SamplerInputs, steers: Array) -> tuple[Int[Array, " B"], PerRow]:
    """The same tokens in fewer passes over memory, and each row's log-sum-exp.

    One guess settles most rows. The others are gathered, an eighth of the batch at a time.
    """

    def guess_once(scores: Scores) -> tuple[Array, Array, Array]:
        tempered = inputs.tempered(scores)
        noisy = tempered + _noise(inputs.rules, inputs.steps, scores.shape[1])
        guess, is_settled = _guess(tempered, noisy, inputs.rules, inputs.active, 1)
        tokens = jnp.where(inputs.greedy(), scores.argmax(-1).astype(jnp.int32), guess)
        return tokens, is_settled | inputs.greedy(), jax.nn.logsumexp(inputs.logits, -1)

    def settle_some(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        tokens, is_settled = carry
        rows = jnp.argsort(is_settled)[: len(tokens) // 8]
        some = jax.tree.map(lambda leaf: leaf[rows], inputs._replace(active=~is_settled))
        return tokens.at[rows].set(jnp.where(some.active, _choose(some), tokens[rows])), is_settled.at[
            rows
        ].set(True)

    *first, total = lax.cond(steers, lambda: guess_once(inputs.steered()), lambda: guess_once(inputs.logits))
    return lax.while_loop(lambda carry: ~carry[1].all(), settle_some, tuple(first))[0], total


def _draw(
    scores: Scores, rules: Rules, steps: UInt32[Array, " B"], wanted: Bool[Array, " B"]
) -> Int[Array, " B"]:
    """Of the tokens that `truncate` keeps, the one that is highest once Gumbel noise is added."""
    # Without the barrier, each pass might make the noise again.
    scores, noisy = lax.optimization_barrier((scores, scores + _noise(rules, steps, scores.shape[1])))

    def after_guessing(tries: int, *more: int) -> Array:
        guess, is_settled = _guess(scores, noisy, rules, wanted, tries)

        def after_cutting() -> Array:
            kept = jnp.where(truncate(scores, rules) > -jnp.inf, noisy, -jnp.inf)
            return jnp.where(is_settled, guess, kept.argmax(-1).astype(jnp.int32))

        return lax.cond(
            is_settled.all(), lambda: guess, (lambda: after_guessing(*more)) if more else after_cutting
        )

    # In a few rows, the first guesses are usually all right, and each further one is five launches.
    return after_guessing(1, _GUESSES) if _is_parallel() and len(scores) <= 4 else after_guessing(_GUESSES)


def _guess(scores: Scores, noisy: Scores, rules: Rules, wanted: Array, tries: int) -> tuple[Array, Array]:
    """A token for each row, and whether it is the answer. Top-p seldom needs its cut.

    The highest of all is the answer if the likelier tokens hold less than `top_p`. If they hold more, the
    answer is among them.
    """
    need = jnp.maximum(rules.top_p, _TINY) * jnp.exp(scores).sum(-1)

    def try_once(carry: Any) -> Any:
        tried, floor, *_ = carry
        guess = jnp.where(scores > floor[:, None], noisy, -jnp.inf).argmax(-1).astype(jnp.int32)
        level = _at(scores, guess)
        likelier = jnp.where(scores > level[:, None], jnp.exp(scores), 0).sum(-1)
        is_kept = (likelier < need) | (rules.top_p >= 1)
        return tried + 1, jnp.where(is_kept, floor, level), guess, is_kept

    carry = 0, jnp.full(len(scores), -jnp.inf), jnp.zeros(len(scores), jnp.int32), ~wanted
    if _is_parallel():
        for _ in range(tries):
            carry = try_once(carry)
    else:
        carry = lax.while_loop(lambda carry: (carry[0] < tries) & ~carry[3].all(), try_once, carry)
    return carry[2], ~wanted | (carry[3] & (rules.top_k == 0) & (rules.typical_p >= 1))


def steer(scores: Scores, rules: Rules, counts: Scores) -> Scores:
    """Add the bias, and take off the penalties."""
    penalty = rules.presence_penalty[:, None] + rules.frequency_penalty[:, None] * counts
    return scores + rules.bias - jnp.where(counts > 0, penalty, 0)


def count(counts: Scores, rules: Rules, tokens: Int[Array, " B"], fed: Bool[Array, " B"]) -> Scores:
    decayed = jnp.where(counts > 0, jnp.maximum(counts * rules.penalty_decay[:, None], _TINY), 0)
    return jnp.where(fed[:, None], decayed + (jnp.arange(counts.shape[1]) == tokens[:, None]), counts)


def sampler_after(sampler: SamplerState, tokens: Sequence[int], draws: int, decay: float) -> SamplerState:
    """A stream after more draws, of which `tokens` were read. This is `count` for each, on the host."""
    both = np.concatenate([sampler.seen, np.array(tokens, np.int32)], dtype=np.int32)
    seen, inverse = np.unique(both, return_inverse=True)
    earlier, places = np.split(inverse, [len(sampler.seen)])
    counts = np.zeros(len(seen), np.float32)
    counts[earlier] = sampler.counts
    if decay == 1:
        np.add.at(counts, places, np.float32(1))
    for place in () if decay == 1 else places:
        counts = np.where(counts > 0, np.maximum(counts * np.float32(decay), np.float32(_TINY)), 0)
        counts[place] += 1
    return sampler._replace(step=sampler.step + draws, seen=seen, counts=counts)


def truncate(scores: Scores, rules: Rules) -> Scores:
    """Top-k, then top-p, then typical sampling, each over what the one before has left."""

    def top_k(scores: Scores) -> Scores:
        return _keep(scores, rules.top_k > 0, rules.top_k, scores, jnp.ones(scores.shape, jnp.int32))

    def top_p(scores: Scores) -> Scores:
        return _keep(scores, rules.top_p < 1, jnp.maximum(rules.top_p, _TINY), scores, jax.nn.softmax(scores))

    def typical(scores: Scores) -> Scores:
        logprobs = jax.nn.log_softmax(scores)
        shares = jnp.exp(logprobs)
        entropy = -jnp.where(shares > 0, shares * logprobs, 0).sum(-1, keepdims=True)
        ranks = -jnp.abs(logprobs + entropy)
        return _keep(scores, rules.typical_p < 1, jnp.maximum(rules.typical_p, _TINY), ranks, shares)

    for wanted, cut in (rules.top_k > 0, top_k), (rules.top_p < 1, top_p), (rules.typical_p < 1, typical):
        scores = lax.cond(wanted.any(), cut, lambda scores: scores, scores)
    return scores


def _is_parallel() -> bool:
    return not devices.on_cpu()


def _keep(scores: Scores, wanted: Bool[Array, " B"], need: Array, ranks: Scores, weights: Array) -> Scores:
    """Keep the highest ranking tokens whose weights add up to `need`, and any that tie with the last.

    The cut is found a digit at a time, with no sorting. An accelerator tries all a digit's values at once.
    """
    bits = lax.bitcast_convert_type(ranks, jnp.uint32)
    keys = jnp.where(ranks < 0, ~bits, bits | np.uint32(2**31))  # These sort as the floats do.
    width = 1 if not _is_parallel() else 4 if len(scores) <= 16 else 2
    digits = np.arange(1, 2**width, dtype=np.uint32)

    def find_digit(floor: Array, unit: Array) -> tuple[Array, None]:
        tried = floor[:, None] + unit * digits
        totals = jnp.where(keys[:, None] >= tried[..., None], weights[:, None], 0).sum(-1)
        return floor + unit * (totals >= need[:, None]).sum(-1, dtype=jnp.uint32), None

    units = jnp.asarray(1 << np.arange(0, 32, width, dtype=np.uint32)[::-1])
    # A loop would keep the whole step out of a GPU's command buffer.
    floor, _ = lax.scan(find_digit, jnp.zeros(len(scores), jnp.uint32), units, unroll=width > 1)
    return jnp.where(~wanted[:, None] | (keys >= floor[:, None]), scores, -jnp.inf)


def _noise(rules: Rules, steps: UInt32[Array, " B"], count: int) -> Scores:
    return jax.vmap(lambda words, step: _gumbel(words, step, count))(rules.keys, steps)


def _gumbel(words: UInt32[Array, " 2"], step: Array, count: int) -> Float[Array, " count"]:
    key = jax.random.fold_in(jax.random.wrap_key_data(words, impl="threefry2x32"), step)
    return jax.random.gumbel(key, (count,), jnp.float32)


def holds(sets: TokenSets, tokens: Int[Array, " B"]) -> Bool[Array, " B"]:
    return (_at(sets, tokens >> 3) << (tokens & 7)) & 128 > 0


def _at(table: Array, tokens: Int[Array, " B"]) -> Array:
    return jnp.take_along_axis(table, tokens[:, None], axis=1)[:, 0]
