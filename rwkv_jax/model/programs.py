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

from rwkv_jax.model.forward import forward
from rwkv_jax.model.model import Model

# Code may treat one token apart, and a slice of positions shows only in a text that has them.
_LENGTHS = (1, 4096)
# What these compute is not in the program.
_OPAQUE = ("pure_callback", "io_callback")


@dataclasses.dataclass(frozen=True)
class Program:
    """A jaxpr as a key to what was compiled for it. Two with one digest are equal."""

    digest: str
    jaxpr: Any = dataclasses.field(compare=False)


def program_digest(empty: Model) -> str:
    """`empty` needs no values. Code that cannot be seen into gets a new digest each time."""

    def run(model: Model, tokens: Any, lengths: Any) -> Any:
        return forward(model, tokens, lengths=lengths, mode="rnn")

    try:
        rows = jax.ShapeDtypeStruct((1,), jnp.int32)
        programs = [
            jax.make_jaxpr(run)(empty, jax.ShapeDtypeStruct((1, n), jnp.int32), rows) for n in _LENGTHS
        ]
        return _digest(_describe(programs, {}))
    except Exception:  # A user's code may need other shapes, and raise anything.
        return secrets.token_hex(16)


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
