"""Fitting a user's functions to the ways in which a `LanguageModel` lays text out."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from rwkv_jax.errors import UsageError
from rwkv_jax.model.forward import hidden_states
from rwkv_jax.model.hooks import STATE, Hooks
from rwkv_jax.model.model import Model
from rwkv_jax.model.patching import Checked, Patch, Placed, placed, with_placed
from rwkv_jax.model.programs import traced_digest
from rwkv_jax.snapshots.factory import SnapshotFactory
from rwkv_jax.tasks.inspect.tracing import token_outline
from rwkv_jax.tasks.prompts import Reader

Patches = Mapping[str, Patch]


def patched_reader(reader: Reader, patches: Any, count: int | None = None) -> Reader:
    """`patches` is one dict for all texts or, if there is a `count` of them, a list with one for each."""
    is_each = count is not None and isinstance(patches, list | tuple)
    if is_each and len(patches) != count:
        raise UsageError(f"`patches` has {len(patches)} dicts for {count} texts; give one, or one a text.")
    model = reader.model
    found = (
        _stacked([list(placed(model, each)) for each in patches]) if is_each else list(placed(model, patches))
    )
    shapes = token_outline(model, tuple(dict.fromkeys(each.name for each in found)))

    def adapted(one: Placed) -> Placed:
        arrays = jax.eval_shape(lambda arrays: tuple(x[0] if is_each else x for x in arrays), one.arrays)
        return one._replace(
            function=EachToken.of(one.function, shapes[one.name], arrays, is_each and bool(arrays))
        )

    model = with_placed(model, map(adapted, found))
    jax.eval_shape(lambda model: hidden_states(model, np.zeros((1, 1), np.int32)), model)
    snapshots = SnapshotFactory(model, reader.tokenizer, reader.snapshots.name)
    snapshots.signature = reader.snapshots.signature
    return Reader(snapshots, reader.mode)


@dataclasses.dataclass(frozen=True)
class EachToken:
    """Scoring and generation cut, pack and pad texts, so there a function is shown one token at a time.

    Two that compute the same are equal, and so share their compiled programs.
    """

    digest: str
    axes: int  # Those of the batch and of time, or for a state only the first.
    is_by_text: bool
    one: Callable[..., Array] = dataclasses.field(compare=False)
    origin: tuple[Any, ...] = dataclasses.field(compare=False, repr=False)  # The arguments of `of`.

    def __reduce__(self) -> tuple[Any, ...]:
        """A trace cannot be pickled."""
        return EachToken.of, self.origin

    @classmethod
    def of(cls, checked: Checked, value: Any, arrays: tuple[Any, ...], is_by_text: bool) -> "EachToken":
        # Trace now: errors come early, and the function keeps the values that its variables have now.
        try:
            traced = jax.make_jaxpr(lambda *arguments: checked(*arguments))(value, *arrays)
        except (IndexError, TypeError, ValueError) as error:
            raise UsageError(
                f"{error}\nIn `lm.patch`, the function for {checked.point!r} is traced by JAX and gets "
                f"one token's value, of shape {value.shape}. To patch by position, use `lm.trace`."
            ) from error
        # A trace only refers to NumPy's arrays, which their owner may write to again.
        constants = [x if isinstance(x, jax.Array) else np.array(x) for x in traced.consts]

        @jax.jit
        def one(given: Array, *arrays: Array) -> Array:
            (new,) = jax.core.eval_jaxpr(traced.jaxpr, constants, given.astype(value.dtype), *arrays)
            return jnp.asarray(new, given.dtype)

        axes = 1 if checked.point == STATE else 2
        return cls(traced_digest(traced), axes, is_by_text, one, (checked, value, arrays, is_by_text))

    def __call__(self, value: Array, *arrays: Array) -> Array:
        function = self.one
        for _ in range(self.axes):
            function = jax.vmap(function, (0, *[0 if self.is_by_text else None] * len(arrays)))
        return function(value, *arrays)


def _stacked(texts: list[list[Placed]]) -> list[Placed]:
    """One text's patches, whose arrays have a row for each text."""

    def outline(patches: list[Placed]) -> list[Any]:
        return [(one.name, one.function, [x.shape for x in one.arrays]) for one in patches]

    for index, patches in enumerate(texts):
        if outline(patches) != outline(texts[0]):
            raise UsageError(
                f"The patches of texts 0 and {index} differ in more than the values of their arrays. Give "
                "each the same names, with `jax.tree_util.Partial(function, array)` of one function."
            )
    stacked = []
    for alike in zip(*texts, strict=True):
        if alike[0].arrays and alike[0].function.point == STATE:
            raise UsageError(
                "A patch of a state is the same for all texts. Give one dict, or make several calls."
            )
        columns = zip(*(one.arrays for one in alike), strict=True)
        stacked.append(alike[0]._replace(arrays=tuple(map(_stack, columns))))
    return stacked


def _stack(rows: tuple[Array, ...]) -> Array:
    """On the host, since each number of rows would compile."""
    if jnp.issubdtype(rows[0].dtype, jax.dtypes.prng_key):
        data = np.stack([jax.random.key_data(row) for row in rows])
        return jax.random.wrap_key_data(jnp.asarray(data), impl=jax.random.key_impl(rows[0]))
    return jnp.asarray(np.stack(rows))


def whole_text_hooks(model: Model, patches: Patches, length: int) -> dict[int | None, Hooks]:
    """Hooks by layer for a batch of one, whose functions see `length` tokens and none of the padding."""
    hooks: dict[int | None, Hooks] = {}
    for _, layer, point, checked, arrays in placed(model, patches):
        hooks[layer] = hooks.get(layer, Hooks()).added(
            point, functools.partial(_whole_text, checked, length), arrays
        )
    return hooks


def _whole_text(checked: Checked, length: int, value: Array, *arrays: Array) -> Array:
    if checked.point == STATE:
        return checked(value[0], *arrays)[None]
    return value.at[0, :length].set(checked(value[0, :length], *arrays))
