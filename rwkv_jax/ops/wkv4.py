"""The RWKV-4 recurrence: for each channel, a mean of past values weighted by exp(key) and by a decay."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from rwkv_jax.ops.span import Span
from rwkv_jax.ops.wkv7.modes import plain_mode

EMPTY = -1e30  # The exponent of nothing. Infinity would give inf - inf.

Stream = Float[Array, "B T D"]


class Sums(NamedTuple):
    """The sums of weighted values and of weights, each over exp(`exponent`), so that keys may be huge."""

    numerator: Array
    denominator: Array
    exponent: Array


Stretch = tuple[Sums, Array]  # Some tokens' sums, and the log of their decay of whatever came before.


def wkv4(
    k: Stream, v: Stream, log_w: Stream, bonus: Float[Array, " D"], sums: Sums, span: Span, mode: str
) -> tuple[Stream, Sums]:
    """Each token's mean over itself, whose key gains `bonus`, and the tokens before. All is float32."""
    own = Sums(v, jnp.ones_like(v), k)
    if span.valid is not None:
        own, log_w = _emptied(own, ~span.valid[..., None]), jnp.where(span.valid[..., None], log_w, 0)
    if span.starts is not None:
        log_w = jnp.where(span.starts[..., None], EMPTY, log_w)
    run = _by_token if plain_mode(mode, k.shape[1]) == "rnn" else _by_halves
    before, last = run(sums, (own, log_w))
    if span.starts is not None:
        before = _emptied(before, span.starts[..., None])
    total = add(before, Sums(v, jnp.ones_like(v), k + bonus))
    return total.numerator / total.denominator, last


def add(p: Sums, q: Sums) -> Sums:
    top = jnp.maximum(p.exponent, q.exponent)
    a, b = jnp.exp(p.exponent - top), jnp.exp(q.exponent - top)
    return Sums(a * p.numerator + b * q.numerator, a * p.denominator + b * q.denominator, top)


def _follow(sums: Sums, later: Stretch) -> Sums:
    decayed = sums._replace(exponent=sums.exponent + later[1])
    return add(_emptied(decayed, later[1] <= EMPTY), later[0])  # A weight of 0 would keep a NaN.


def _join(earlier: Stretch, later: Stretch) -> Stretch:
    return _follow(earlier[0], later), jnp.where(later[1] <= EMPTY, EMPTY, earlier[1] + later[1])


def _emptied(sums: Sums, where: Array) -> Sums:
    return Sums(*(jnp.where(where, empty, t) for empty, t in zip((0, 0, EMPTY), sums, strict=True)))


def _by_token(sums: Sums, tokens: Stretch) -> tuple[Sums, Sums]:
    def swapped(tree: Any) -> Any:
        return jax.tree.map(lambda t: t.swapaxes(0, 1), tree)

    last, before = lax.scan(lambda sums, token: (_follow(sums, token), sums), sums, swapped(tokens))
    return swapped(before), last


def _by_halves(sums: Sums, tokens: Stretch) -> tuple[Sums, Sums]:
    first = sums, jnp.zeros_like(sums.exponent)
    every = jax.tree.map(lambda one, rest: jnp.concatenate([one[:, None], rest], 1), first, tokens)
    after, _ = lax.associative_scan(_join, every, axis=1)
    return Sums(*(t[:, :-1] for t in after)), Sums(*(t[:, -1] for t in after))
