"""JAX's primitives in ONNX's operators. The mathematics stays in the model, which is traced."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import Literal
from onnx import helper

from rwkv_jax.errors import UsageError
from rwkv_jax.integrations.export.onnx_graph import Constant, Graph, Value, described, element_type, integers

OPSET = 17

_ELEMENTWISE = {
    "abs": "Abs", "add": "Add", "div": "Div", "eq": "Equal", "exp": "Exp", "ge": "GreaterOrEqual",
    "gt": "Greater", "le": "LessOrEqual", "log": "Log", "logistic": "Sigmoid", "lt": "Less", "max": "Max",
    "min": "Min", "mul": "Mul", "neg": "Neg", "sqrt": "Sqrt", "sub": "Sub", "tanh": "Tanh",
}  # fmt: skip
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}


def translate(graph: Graph, closed: Any, arguments: Sequence[Value]) -> list[Value]:
    """Add a closed jaxpr's work to `graph`, and return its results."""
    jaxpr = getattr(closed, "jaxpr", closed)
    constants = [Constant(np.asarray(constant)) for constant in closed.consts]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def read(atom: Any) -> Value:
        dtype = getattr(atom.aval, "dtype", None)
        return Constant(np.asarray(atom.val, dtype)) if isinstance(atom, Literal) else values[atom]

    for eqn in jaxpr.eqns:
        results = _equation(graph, eqn, *map(read, eqn.invars))
        values.update(zip(eqn.outvars, results if eqn.primitive.multiple_results else [results], strict=True))
    return list(map(read, jaxpr.outvars))


def _equation(g: Graph, eqn: Any, *xs: Value) -> Any:
    name, p, out = eqn.primitive.name, eqn.params, eqn.outvars[0].aval if eqn.outvars else None
    if out is None:
        return []  # Only an effect, such as a patch's debug print.
    if name in _ELEMENTWISE:
        return g(_ELEMENTWISE[name], *xs)
    if name in _CALLS:
        return translate(g, p[_CALLS[name]], xs)
    match name:
        case "optimization_barrier":
            return xs
        case "square":
            return g("Mul", xs[0], xs[0])
        case "rsqrt":
            return g("Reciprocal", g("Sqrt", *xs))
        case "select_n" if eqn.invars[0].aval.dtype == bool:
            return g("Where", xs[0], xs[2], xs[1])
        case "convert_element_type":
            same = out.dtype == eqn.invars[0].aval.dtype
            return xs[0] if same else g("Cast", *xs, to=element_type(out.dtype))
        case "reduce_sum":
            return g("ReduceSum", *xs, integers(p["axes"]), keepdims=0, noop_with_empty_axes=1)
        case "reshape" if p["dimensions"] is None:
            return g("Reshape", *xs, g.shape(out.shape))
        case "squeeze":
            return g("Squeeze", *xs, integers(p["dimensions"]))
        case "transpose":
            return _transposed(g, xs[0], p["permutation"])
        case "broadcast_in_dim":
            return _broadcast(g, xs[0], eqn.invars[0].aval.shape, p["broadcast_dimensions"], out.shape)
        case "slice" if set(p["strides"] or ()) <= {1}:
            return g("Slice", *xs, g.shape(p["start_indices"]), g.shape(p["limit_indices"]))
        case "split":
            return g.add("Split", [*xs, g.shape(p["sizes"])], _names(g, eqn.outvars), axis=p["axis"])
        case "unstack":
            return [g("Gather", *xs, integers(index), axis=p["axis"]) for index in range(len(eqn.outvars))]
        case "pad" if not any(between for *_, between in p["padding_config"]):
            return _pad(g, xs[0], xs[1], p["padding_config"])
        case "dim_as_value":
            return g("Cast", g("Squeeze", g.shape([p["dim"]])), to=element_type(out.dtype))
        case "iota" if out.ndim == 1:
            counted = g("Range", integers(0), g("Squeeze", g.shape(out.shape)), integers(1))
            return g("Cast", counted, to=element_type(out.dtype))
        case "gather":
            return _gather(g, eqn, *xs)
        case "dot_general":
            return _product(g, eqn, *xs)
        case "scan" if not p["reverse"]:
            return _scan(g, eqn, xs)
    raise _unsupported(eqn)


def _unsupported(eqn: Any) -> UsageError:
    return UsageError(
        f"Cannot write this use of JAX's `{eqn.primitive.name}` in ONNX. If a patch has it, use plain "
        "arithmetic there. A .stablehlo file can hold any operation."
    )


def _names(g: Graph, variables: Sequence[Any]) -> list[str]:
    return [g.fresh("value") for _ in variables]


def _transposed(g: Graph, x: Value, order: Sequence[int]) -> Value:
    if list(order) == sorted(order):
        return x
    if isinstance(x, Constant):  # A runtime would otherwise hold each matrix twice.
        return Constant(x.array.transpose(order), x.name and f"{x.name}.T")
    return g("Transpose", x, perm=list(order))


def _broadcast(g: Graph, x: Value, before: Sequence[Any], places: Sequence[int], after: Any) -> Value:
    if new := [axis for axis in range(len(after)) if axis not in places]:
        x = g("Unsqueeze", x, integers(new))
    sizes = dict(zip(places, before, strict=True))
    grows = any(sizes.get(axis, 1) != size for axis, size in enumerate(after))
    return g("Expand", x, g.shape(after)) if grows else x


def _pad(g: Graph, x: Value, fill: Value, widths: Sequence[tuple[int, int, int]]) -> Value:
    """Negative widths crop. That comes second, since the array may have no more than is cropped."""
    low, high, _ = np.array(widths).T
    padded = g("Pad", x, integers(np.maximum([*low, *high], 0)), fill)
    ends = np.where(high < 0, high, np.iinfo(np.int64).max)
    return g("Slice", padded, integers(np.maximum(-low, 0)), integers(ends))


def _gather(g: Graph, eqn: Any, x: Value, indices: Value) -> Value:
    """Only whole slices along one axis, as `take` has."""
    p, numbers = eqn.params, eqn.params["dimension_numbers"]
    source, rank, out = eqn.invars[0].aval, eqn.invars[1].aval.ndim - 1, eqn.outvars[0].aval
    axis = numbers.start_index_map[0]
    kept = (*range(axis), *range(axis + rank, out.ndim))
    whole = (*source.shape[:axis], 1, *source.shape[axis + 1 :])
    if numbers != lax.GatherDimensionNumbers(kept, (axis,), (axis,)) or tuple(p["slice_sizes"]) != whole:
        raise _unsupported(eqn)
    wanted = g("Cast", g("Squeeze", indices, integers([rank])), to=element_type(np.int64))
    if p["mode"] == lax.GatherScatterMode.PROMISE_IN_BOUNDS:
        return g("Gather", x, wanted, axis=axis)
    inside = g("Clip", wanted, integers(0), g("Squeeze", g.shape([source.shape[axis] - 1])))
    found = g("Gather", x, inside, axis=axis)
    if p["mode"] == lax.GatherScatterMode.CLIP:
        return found
    is_inside = g("Unsqueeze", g("Equal", wanted, inside), integers(kept))
    return g("Where", is_inside, found, Constant(np.array(p["fill_value"], out.dtype)))


def _product(g: Graph, eqn: Any, x: Value, y: Value) -> Value:
    """MatMul, which every runtime has and is good at, where Einsum would be shorter."""
    (x_sum, y_sum), (x_batch, y_batch) = eqn.params["dimension_numbers"]
    x_free = [axis for axis in range(eqn.invars[0].aval.ndim) if axis not in (*x_sum, *x_batch)]
    y_free = [axis for axis in range(eqn.invars[1].aval.ndim) if axis not in (*y_sum, *y_batch)]
    if len(x_sum) != 1 or len(y_free) > 1 or (x_batch and not len(x_free) == len(y_free) == 1):
        raise _unsupported(eqn)
    x = _transposed(g, x, [*x_batch, *x_free, *x_sum])
    return g("MatMul", x, _transposed(g, y, [*y_batch, *y_sum, *y_free]))


def _scan(g: Graph, eqn: Any, xs: Sequence[Value]) -> list[Value]:
    step = eqn.params["jaxpr"]
    # JAX's versions record these counts differently, but what is scanned over always has one more axis.
    carried = sum(
        outer.aval.ndim == inner.ndim for outer, inner in zip(eqn.outvars, step.out_avals, strict=True)
    )
    scanned = sum(
        outer.aval.ndim > inner.ndim for outer, inner in zip(eqn.invars, step.in_avals, strict=True)
    )
    if not scanned:
        raise _unsupported(eqn)
    if eqn.params["length"] == 1:
        results = translate(
            g, step, [*xs[:-scanned], *(g("Squeeze", x, integers([0])) for x in xs[-scanned:])]
        )
        return [*results[:carried], *(g("Unsqueeze", y, integers([0])) for y in results[carried:])]

    fixed, body = len(xs) - carried - scanned, g.body()
    names = _names(g, xs[fixed:])
    results = [body("Identity", y) for y in translate(body, step, [*xs[:fixed], *names])]
    ins, outs = (
        [described(str(name), aval.dtype, aval.shape) for name, aval in zip(*pair, strict=True)]
        for pair in ((names, step.in_avals[fixed:]), (results, step.out_avals))
    )
    graph = helper.make_graph(body.nodes, g.fresh("token"), ins, outs)
    return [*g.add("Scan", xs[fixed:], _names(g, eqn.outvars), body=graph, num_scan_inputs=scanned)]
