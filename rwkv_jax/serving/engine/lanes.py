"""The batch that is decoded. Its rows are slots, which requests take and leave while it runs."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from rwkv_jax.model.model import Model
from rwkv_jax.model.state import State
from rwkv_jax.tasks.generate.sampling import Draw, Rules, sample
from rwkv_jax.tasks.generate.step import Feeder

TOP = 20  # The most alternatives that can be reported for a token.


class Rows(NamedTuple):
    """All that belongs to a slot. Taking a slot replaces all of it, so nothing of its last user is left."""

    state: State
    logits: Float[Array, "B V"]
    rules: Rules
    counts: Float[Array, "B V"]


class Orders:
    """What each row is to do in one step. A row is sampled, or is given a token, or rests."""

    def __init__(self, size: int) -> None:
        self.sampled, self.given = np.zeros(size, bool), np.full(size, -1, np.int32)
        self.temperature, self.steps = np.zeros(size, np.float32), np.zeros(size, np.uint32)
        self.allowed: dict[int, Bool[np.ndarray, " V"]] = {}
        self.wants_top = False


class Outcome(NamedTuple):
    """An entry a row. `overflowed` is of the state before the step."""

    tokens: list[int]
    logprobs: list[float]
    fed: list[bool]
    overflowed: list[bool]
    top: tuple[Float[np.ndarray, "B K"], Int[np.ndarray, "B K"]] | None


class Lanes:
    def __init__(self, model: Model, mode: str, size: int, blank: Rows) -> None:
        self.size, self._feed, self._rows = size, Feeder(model, mode), _repeat(blank, size)
        self._everything = jax.device_put(np.ones(self._rows.logits.shape, bool))

    def put(self, row: int, one: Rows) -> None:
        self._rows = _put(self._rows, row, one)

    def take(self, row: int) -> Rows:
        return _take(self._rows, row)

    def logits(self, row: int) -> tuple[Float[np.ndarray, " V"], bool]:
        """A row's logits on the host, and whether its state has overflowed."""
        logits, overflowed = jax.device_get(_peek(self._rows.state, self._rows.logits, row))
        return logits, bool(overflowed)

    def step(self, orders: Orders) -> Outcome:
        """Add a token to each row that is not resting. The device is left reading them."""
        state, logits, rules, counts = self._rows
        allowed = self._everything
        if orders.allowed:
            mask = np.ones(logits.shape, bool)
            mask[list(orders.allowed)] = list(orders.allowed.values())
            allowed = jax.device_put(mask)
        settings = orders.temperature, orders.steps, orders.sampled, orders.given
        draw, overflowed, counts = _choose(state, logits, rules, counts, allowed, *settings)
        top = likeliest(logits) if orders.wants_top else None
        for part in (*draw, overflowed, *(top or ())):
            part.copy_to_host_async()
        state, logits = self._feed(state, logits, draw.tokens, draw.fed)
        self._rows = Rows(state, logits, rules, counts)
        tokens, logprobs, fed, overflowed = (part.tolist() for part in (*draw, overflowed))
        return Outcome(tokens, logprobs, fed, overflowed, jax.device_get(top))


@jax.jit
def likeliest(logits: Float[Array, "B V"]) -> tuple[Float[Array, "B K"], Int[Array, "B K"]]:
    best, tokens = lax.top_k(logits, min(TOP, logits.shape[-1]))
    return best - jax.nn.logsumexp(logits, -1, keepdims=True), tokens


@functools.partial(jax.jit, donate_argnames="counts")
def _choose(
    state: State,
    logits: Array,
    rules: Rules,
    counts: Array,
    allowed: Array,
    temperature: Array,
    steps: Array,
    sampled: Array,
    given: Array,
) -> tuple[Draw, Array, Array]:
    # A cut is searched for if any row wants it, so those that were left in empty slots are turned off.
    rules = rules._replace(
        top_k=jnp.where(sampled, rules.top_k, 0),
        top_p=jnp.where(sampled, rules.top_p, 1),
        typical_p=jnp.where(sampled, rules.typical_p, 1),
    )
    draw, counts = sample(logits, rules, counts, temperature, steps, sampled, allowed)
    draw = Draw(jnp.where(given < 0, draw.tokens, given), draw.logprobs, draw.fed | (given >= 0))
    return draw, state.overflowed, counts


@functools.partial(jax.jit, static_argnames="size")
def _repeat(one: Rows, size: int) -> Rows:
    # Copied even when there is only one, so that the result can be donated.
    return jax.tree.map(lambda leaf: jnp.copy(jnp.repeat(leaf, size, axis=0)), one)


@functools.partial(jax.jit, donate_argnames="rows")
def _put(rows: Rows, row: int, one: Rows) -> Rows:
    return jax.tree.map(lambda old, new: lax.dynamic_update_slice_in_dim(old, new, row, 0), rows, one)


@jax.jit
def _take(rows: Rows, row: int) -> Rows:
    return jax.tree.map(lambda leaf: jnp.copy(lax.dynamic_slice_in_dim(leaf, row, 1)), rows)


@jax.jit
def _peek(state: State, logits: Array, row: int) -> Any:
    return logits[row], state.overflowed[row]
