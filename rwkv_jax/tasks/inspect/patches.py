"""Fitting a user's functions to the ways in which a `LanguageModel` lays text out."""

import functools
from collections.abc import Callable, Mapping

import jax
import numpy as np
from jaxtyping import Array

from rwkv_jax.errors import UsageError
from rwkv_jax.model.forward import hidden_states
from rwkv_jax.model.hooks import STATE, Hooks
from rwkv_jax.model.model import Model
from rwkv_jax.model.patching import Checked, Patch, placed, with_patches


def patch_each_token(model: Model, patches: Mapping[str, Patch]) -> Model:
    """Scoring and generation cut, pack and pad texts, so there a function is shown one token at a time."""
    adapted: dict[tuple[str, int], Callable[[Array], Array]] = {}

    def adapt(checked: Checked) -> Callable[[Array], Array]:
        # One for all the layers that a pattern names, which then share their programs.
        return adapted.setdefault((checked.point, id(checked.function)), _each_token(checked))

    patched = with_patches(model, patches, adapt)
    # Trace now: errors come early, and each function keeps the values that its variables have now.
    jax.eval_shape(lambda model: hidden_states(model, np.zeros((1, 1), np.int32)), patched)
    return patched


def _each_token(checked: Checked) -> Callable[[Array], Array]:
    @jax.jit
    def one(value: Array) -> Array:
        try:
            return checked(value)
        except (IndexError, TypeError, ValueError) as error:
            raise UsageError(
                f"{error}\nIn `lm.patch`, the function for {checked.point!r} is traced by JAX and gets one "
                f"token's value, of shape {value.shape}. To patch by position, use `lm.trace`."
            ) from error

    return jax.vmap(one) if checked.point == STATE else jax.vmap(jax.vmap(one))


def whole_text_hooks(model: Model, patches: Mapping[str, Patch], length: int) -> dict[int, Hooks]:
    """Hooks by layer for a batch of one, whose functions see `length` tokens and none of the padding."""
    hooks: dict[int, Hooks] = {}
    for index, checked in placed(model, patches):
        earlier = hooks.get(index, Hooks()).functions
        hooks[index] = Hooks((*earlier, (checked.point, functools.partial(_whole_text, checked, length))))
    return hooks


def _whole_text(checked: Checked, length: int, value: Array) -> Array:
    if checked.point == STATE:
        return checked(value[0])[None]
    return value.at[0, :length].set(checked(value[0, :length]))
