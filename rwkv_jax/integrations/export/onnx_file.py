"""A model as an ONNX file."""

from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import jax
import numpy as np
import onnx
from onnx import helper, numpy_helper

from rwkv_jax.integrations.export.function import flat_forward, inputs
from rwkv_jax.integrations.export.onnx_graph import Constant, Graph, described, element_type, integers
from rwkv_jax.integrations.export.onnx_rules import OPSET, translate
from rwkv_jax.model.model import Model, named_weights

_IR_VERSION = 8  # The one that came with the operator set, so that older runtimes open the file.
_PAGE = 4096  # Runtimes map a weight that starts on a page, and read shapes only from the graph's own file.


def write_onnx(model: Model, path: Path, *, step: bool, apart: bool) -> None:
    """`model` is float32. Weights that are `apart` go to a file of external data."""
    (_, tokens), *state = (arrays := inputs(model, step)).items()
    traced = jax.make_jaxpr(flat_forward)(model, *arrays.values())

    graph = Graph()
    graph.measure("tokens", tokens.shape)
    # Ids are int64 by ONNX's custom. Narrowing must not turn a bad one into a good one.
    clipped = graph("Clip", "tokens", integers(-1), integers(model.config.vocab_size))
    ids = graph("Cast", clipped, to=element_type(tokens.dtype))
    weights = [Constant(np.asarray(weight), name) for name, weight in named_weights(model).items()]
    results = translate(graph, traced, [*weights, ids, *(name for name, _ in state)])

    names = ["logits", *(f"new_{name}" for name, _ in state)]
    for name, result in zip(names, results, strict=True):
        graph.add("Identity", [result], [name])
    ins = [described("tokens", np.int64, tokens.shape), *(described(n, x.dtype, x.shape) for n, x in state)]
    outs = [described(name, x.dtype, x.shape) for name, x in zip(names, traced.out_avals, strict=True)]
    proto = helper.make_model(
        helper.make_graph(graph.nodes, model.config.architecture, ins, outs),
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="rwkv-jax",
    )
    if apart:
        with Path(f"{path}.data").open("wb") as file:
            _store(proto.graph, graph.constants, file)
    else:
        _store(proto.graph, graph.constants, None)
    path.write_bytes(proto.SerializeToString())


def _store(graph: onnx.GraphProto, arrays: Mapping[str, np.ndarray], file: BinaryIO | None) -> None:
    """One array at a time. onnx's own writer would first copy them all into the graph."""
    for name, array in arrays.items():
        if file is None or array.nbytes < _PAGE:
            graph.initializer.append(numpy_helper.from_array(array, name))
            continue
        file.write(bytes(-file.tell() % _PAGE))
        tensor = graph.initializer.add(name=name, dims=array.shape, data_type=element_type(array.dtype))
        tensor.data_location = onnx.TensorProto.EXTERNAL
        place = {"location": Path(file.name).name, "offset": file.tell(), "length": array.nbytes}
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        file.write(np.ascontiguousarray(array).data)
