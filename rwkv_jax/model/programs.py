"""A digest of what a model's code computes, for users' classes and patches, whose names prove nothing.

It is taken from the traced program, so it covers closures, globals and helper functions. That program can
differ between devices and between versions of JAX or of this library, and then so does the digest.
"""

import dataclasses
import secrets
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xxhash

from rwkv_jax.errors import UsageError
from rwkv_jax.model.block import is_of_our_parts
from rwkv_jax.model.forward import embed, forward
from rwkv_jax.model.model import Model
from rwkv_jax.model.patching import Checked, all_hooks, patched_points
from rwkv_jax.model.state import init_state
from rwkv_jax.model.variants import outline_of
from rwkv_jax.ops.span import Span

# Code may treat one token apart, and a slice of positions shows only in a text that has them.
_LENGTHS = (1, 4096)
# What these compute is not in the program.
_OPAQUE = ("pure_callback", "io_callback")


@dataclasses.dataclass(frozen=True)
class Program:
    """A jaxpr as a key to what was compiled for it. Two with one digest are equal."""

    digest: str
    jaxpr: Any = dataclasses.field(compare=False)


def program_digest(empty: Model, *, backward: bool = False) -> str:
    """`empty` needs no values. Code that cannot be seen into gets a new digest each time.

    Only with `backward` does it cover rules for derivatives.
    """

    def ahead(model: Model, tokens: Any, lengths: Any) -> Any:
        return forward(model, tokens, lengths=lengths, mode="rnn")

    run = jax.grad(lambda *given: ahead(*given)[0].sum(), allow_int=True) if backward else ahead
    try:
        rows = jax.ShapeDtypeStruct((1,), jnp.int32)
        programs = [
            jax.make_jaxpr(run)(empty, jax.ShapeDtypeStruct((1, n), jnp.int32), rows) for n in _LENGTHS
        ]
        return _digest(_describe(programs, {}))
    except Exception:  # A user's code may need other shapes, and raise anything.
        return secrets.token_hex(16)


def gradient_digest(model: Model) -> str | None:
    """What tells apart code that differs only in how it learns. A stock model needs none."""
    if is_of_our_parts(model) and not patched_points(model):
        return None
    return program_digest(outline_of(model, jnp.float32), backward=True)


def check_code_is_unchanged(model: Model) -> None:
    """JAX keeps a trace by its class or function, and would not notice a new value in a variable."""
    has_functions = any(type(f) is Checked for hooks in all_hooks(model) for _, f in hooks.functions)
    if is_of_our_parts(model) and not has_functions:
        return
    empty = outline_of(model, model.dtype)
    first, now = _first_trace.eval_shape(empty), _trace_afresh(empty)
    # Two fresh traces differ if the code cannot be seen into.
    if first != now and now == _trace_afresh(empty):
        raise UsageError(
            "A part or patch of this model computes something else than when it was first used: a global, a "
            "class attribute or an array that it reads has changed, and JAX would go on with the old value. "
            "Make that value a field of the part, or an argument of a `jax.tree_util.Partial`."
        )


@jax.tree_util.register_static
class _Digest(str):
    pass


def _trace_afresh(empty: Model) -> _Digest:
    """The digest of a trace for which JAX has no cache."""
    block = jax.jit(lambda layer, *arguments: layer(*arguments, Span(None, None), "rnn"))

    def run(model: Model, tokens: Any) -> Any:
        x, shared, states = embed(model, tokens), model.layers[0].begin(tokens), []
        for layer, state in zip(model.layers, init_state(model, 1).layers, strict=True):
            x, shared, state = block(layer, x, shared, state)
            states.append(state)
        return model.head(model.last_norm(x), jnp.float32), states

    try:
        tokens = jax.ShapeDtypeStruct((1, _LENGTHS[-1]), jnp.int32)
        return _Digest(_describe(jax.make_jaxpr(run)(empty, tokens), {}))
    except Exception:
        return _Digest(secrets.token_hex(16))


_first_trace = jax.jit(_trace_afresh)  # JAX keeps it for as long as it does the model's other traces.


def traced_digest(traced: Any, *, constants: bool = True) -> str:
    """The same for a closed jaxpr. One with side effects, or that cannot be seen into, equals no other."""
    try:
        if not traced.effects:
            return _digest(_describe_jaxpr(traced, {}, constants))
    except (NotImplementedError, jax.errors.TracerArrayConversionError):
        pass
    return secrets.token_hex(16)


def exact_digest(values: Any) -> str:
    if jnp.issubdtype(jnp.result_type(values), jax.dtypes.prng_key):
        values = jax.random.key_data(values)
    array = np.asarray(values)
    return f"{array.dtype}{array.shape}{xxhash.xxh3_128_hexdigest(array.tobytes())}"


def _describe(value: Any, seen: dict[int, str]) -> str:
    """Printing a jaxpr would leave out the values of its constants."""
    if hasattr(value, "eqns"):
        if id(value) not in seen:  # Like layers share one.
            seen[id(value)] = _digest(_describe_jaxpr(value, seen))
        return seen[id(value)]
    if isinstance(value, tuple | list):
        return f"({','.join(_describe(item, seen) for item in value)})"
    if hasattr(value, "__array__") and not isinstance(value, type):
        return exact_digest(value)
    # Functions here are rules for derivatives, or print for debugging.
    is_rule = (callable(value) and not isinstance(value, type)) or hasattr(value, "call_wrapped")
    return "" if is_rule else repr(value)


def _describe_jaxpr(closed: Any, seen: dict[int, str], constants: bool = True) -> str:
    jaxpr, numbers = getattr(closed, "jaxpr", closed), dict[Any, int]()

    def named(atoms: Any) -> list[str]:
        return [
            exact_digest(x.val) if hasattr(x, "val") else f"{numbers.setdefault(x, len(numbers))}:{x.aval}"
            for x in atoms
        ]

    values = getattr(closed, "consts", ()) if constants else ()
    lines = [*map(exact_digest, values), *named([*jaxpr.constvars, *jaxpr.invars])]
    for equation in jaxpr.eqns:
        if equation.primitive.name in _OPAQUE:
            raise NotImplementedError
        options = [
            f"{key}={_describe(x, seen)}" for key, x in sorted(equation.params.items()) if key != "name"
        ]
        lines.append(f"{equation.primitive.name}{options}{named(equation.invars)}{named(equation.outvars)}")
    return "\n".join([*lines, *named(jaxpr.outvars)])


def _digest(text: str) -> str:
    return xxhash.xxh3_128_hexdigest(text.encode())
