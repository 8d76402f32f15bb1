"""The official trainer's optimiser: AdamW with its parameter groups, clipping and schedule."""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import optax

from rwkv_jax.training.settings import OptimizerTable

Weights = dict[str, Any]


def schedule(table: OptimizerTable, peak: float, steps: int) -> optax.Schedule:
    """A linear warm-up from a hundredth of `peak`, and then a cosine down to the final rate."""
    final = peak / 10 if table.final_learning_rate is None else table.final_learning_rate
    warm_up = optax.linear_schedule(0.01, 1, table.warmup_steps) if table.warmup_steps else lambda _: 1

    def rate(step: Any) -> Any:
        done = jnp.clip((step - table.warmup_steps) / max(steps - table.warmup_steps, 1), 0, 1)
        return warm_up(step) * (final + (peak - final) * (1 + jnp.cos(jnp.pi * done)) / 2)

    return rate


def make_optimizer(table: OptimizerTable, rate: optax.Schedule) -> optax.GradientTransformation:
    """It works on a dict of some of the weights by name. Its `update` takes the whole gradient's `norm`."""

    def where(test: Callable[[str, Any], bool]) -> Callable[[Mapping[str, Any]], dict[str, bool]]:
        return lambda weights: {name: test(name, weight) for name, weight in weights.items()}

    def clip(gradients: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        return optax.tree.scale(table.clip / jnp.maximum(extra["norm"], table.clip), gradients), state

    # Only the large matrices decay, and the decay's bias learns twice as fast.
    is_large = where(lambda name, weight: weight.ndim == 2 and name.endswith(("embedding", ".weight")))
    return optax.chain(
        optax.GradientTransformationExtraArgs(lambda _: optax.EmptyState(), clip),
        optax.scale_by_adam(table.beta1, table.beta2, table.epsilon),
        optax.add_decayed_weights(table.weight_decay, is_large),
        optax.masked(optax.scale(2), where(lambda name, _: name.endswith("att.decay.bias"))),
        optax.scale_by_learning_rate(rate),
    )
