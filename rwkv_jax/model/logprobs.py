"""Log-probabilities of chosen tokens, a block of positions at a time."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from rwkv_jax import devices
from rwkv_jax.errors import UsageError
from rwkv_jax.model import parallel
from rwkv_jax.model.forward import check_hidden, head_mesh
from rwkv_jax.model.ids import device_ids
from rwkv_jax.model.model import Model
from rwkv_jax.model.projections import Projection
from rwkv_jax.ops.span import as_array

# Logits held at once: enough to keep the product, and not the reading of the head, as the cost.
_LOGITS_ON_CPU, _LOGITS_ON_ACCELERATOR = 2**24, 2**27
_MOST_POSITIONS = 2048
_SUMMARY = "summary of the logits"


def token_logprobs(model: Model, hidden: Float[Array, "... D"], targets: ArrayLike) -> Float[Array, "..."]:
    """The natural log of each target's probability, given the hidden state at the same position.

    Neither this nor its gradient holds all the logits at once.
    """
    return judge_targets(model, hidden, targets)[0]


def judge_targets(
    model: Model, hidden: Float[Array, "... D"], targets: ArrayLike
) -> tuple[Float[Array, "..."], Bool[Array, "..."], Float[Array, "..."]]:
    """Each target's log-probability, whether no token is more likely, and the largest logit."""
    hidden, ids = check_hidden(model, hidden), as_array("targets", targets)
    if ids.shape != hidden.shape[:-1]:
        raise UsageError(f"`targets` has shape {ids.shape}; these hidden states need {hidden.shape[:-1]}.")
    vocab_size = model.config.vocab_size
    budget = _LOGITS_ON_CPU if devices.on_cpu() else _LOGITS_ON_ACCELERATOR
    block = max(1, min(_MOST_POSITIONS, budget // vocab_size, ids.size))
    if (mesh := head_mesh(model)) is not None:
        return _judge_on_mesh(model.head, hidden, device_ids(ids, vocab_size), block, vocab_size, mesh)
    return _judge(model.head, hidden, device_ids(ids, vocab_size), block)


@functools.partial(jax.jit, static_argnames="block")
def _judge(
    head: Projection, hidden: Array, targets: Int[Array, "..."], block: int
) -> tuple[Array, Array, Array]:
    return _in_blocks(_verdict, head, hidden, targets, block)


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _judge_on_mesh(
    head: Projection, hidden: Array, targets: Int[Array, "..."], block: int, vocab_size: int, mesh: Mesh
) -> tuple[Array, Array, Array]:
    def summarise(head: Projection, hidden: Array, targets: Array) -> tuple[Array, Array, Array]:
        return _in_blocks(lambda *summary: summary, head, hidden, targets, max(min(block, targets.size), 1))

    return _verdict(*parallel.judge(summarise, head, hidden, targets, vocab_size, mesh))


def _verdict(logprobs: Array, chosen: Array, best: Array) -> tuple[Array, Array, Array]:
    return logprobs, chosen == best, best


def _in_blocks(
    finish: Callable[..., tuple], head: Projection, hidden: Array, targets: Int[Array, "..."], block: int
) -> tuple[Array, Array, Array]:
    keep = jax.checkpoint_policies.save_only_these_names(_SUMMARY)

    @functools.partial(jax.checkpoint, prevent_cse=False, policy=keep)
    def one_block(pair: tuple[Array, Array]) -> tuple[Array, Array, Array]:
        return finish(*_summarise(head(pair[0], jnp.float32), pair[1]))

    count, width = targets.size, hidden.shape[-1]
    extra = -count % block
    rows = jnp.pad(hidden.reshape(count, width), [(0, extra), (0, 0)]).reshape(-1, block, width)
    results = lax.map(one_block, (rows, jnp.pad(targets.ravel(), (0, extra)).reshape(-1, block)))
    return jax.tree.map(lambda x: x.ravel()[:count].reshape(targets.shape), results)


@jax.custom_jvp
def _summarise(logits: Float[Array, "P V"], targets: Int[Array, " P"]) -> tuple[Array, Array, Array]:
    """The target's log-probability, its logit, and the largest logit."""
    chosen, best = _pick(logits, targets), logits.max(-1)
    return chosen - best - _log_total(logits, best), chosen, best


@_summarise.defjvp
def _derivative_in_one_pass(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple:
    """With three numbers kept for each position, the backward pass reads the logits only once."""
    (logits, targets), change = primals, tangents[0]
    top = checkpoint_name(logits.argmax(-1), _SUMMARY)
    chosen, best = _pick(logits, targets), checkpoint_name(_pick(logits, top), _SUMMARY)
    total = checkpoint_name(_log_total(logits, best), _SUMMARY)
    ids = jnp.arange(logits.shape[-1])
    is_target, is_top = ids == targets[:, None], ids == top[:, None]
    shares = is_target - jnp.exp(logits - best[:, None] - total[:, None]), is_target, is_top
    return (chosen - best - total, chosen, best), tuple((share * change).sum(-1) for share in shares)


def _pick(logits: Float[Array, "P V"], ids: Int[Array, " P"]) -> Float[Array, " P"]:
    return logits.at[jnp.arange(len(ids)), ids].get(
        mode="fill", fill_value=jnp.nan, wrap_negative_indices=False
    )


def _log_total(logits: Float[Array, "P V"], best: Float[Array, " P"]) -> Float[Array, " P"]:
    return jnp.log(jnp.exp(logits - best[:, None]).sum(-1))
