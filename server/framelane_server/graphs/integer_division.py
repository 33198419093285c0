"""Prevents signed division overflow, which kills an x86 process with SIGFPE."""

from __future__ import annotations

import copy

import onnx
from onnx import TensorProto, helper

from framelane_server.graphs.inspection import (
    NameGenerator,
    find_constants,
    get_element_types,
    get_opset_version,
    iterate_graphs,
    iterate_nodes,
)
from framelane_server.graphs.reader import strip_weights

_MIN_OPSET = 11  # The first in which ONNX Runtime has `Equal` and `Where` for both types.


def guard_integer_division(model: onnx.ModelProto) -> onnx.ModelProto:
    """Returns a copy in which no integer `Div` divides by -1, or `model` if none can.

    The quotient of the minimum integer and -1 then wraps around, as it does on a GPU.
    """
    constants = find_constants(model.graph)
    divisors = {
        node.input[1]
        for node in iterate_nodes(model.graph)
        if node.op_type == "Div" and node.input[1] not in constants
    }
    if not divisors or get_opset_version(model) < _MIN_OPSET:
        return model
    types = {
        name: elem_type
        for graph in iterate_graphs(onnx.shape_inference.infer_shapes(strip_weights(model)).graph)
        for name, elem_type in get_element_types(graph).items()
        if name in divisors and elem_type in (TensorProto.INT32, TensorProto.INT64)
    }
    if not types:
        return model
    guarded = copy.deepcopy(model)
    names = NameGenerator(guarded.graph)
    for graph in iterate_graphs(guarded.graph):
        for index in reversed(range(len(graph.node))):
            node = graph.node[index]
            if node.op_type == "Div" and node.input[1] in types:
                replacement = _make_guarded_division(node, types[node.input[1]], names)
                del graph.node[index]
                for new_node in reversed(replacement):
                    graph.node.insert(index, new_node)
    return guarded


def _make_guarded_division(
    node: onnx.NodeProto, elem_type: int, names: NameGenerator
) -> list[onnx.NodeProto]:
    """Rewrites `a / b` as `a / (b × sign) × sign`, where `sign` is -1 if `b` is -1, else 1."""
    (dividend, divisor), (result,) = node.input, node.output
    parts = "one", "minus_one", "negates", "sign", "divisor", "quotient"
    one, minus_one, negates, sign, safe_divisor, quotient = (
        names.generate_name(f"{result}/{part}") for part in parts
    )
    return [
        *(
            helper.make_node("Constant", [], [name], value=helper.make_tensor("", elem_type, [], n))
            for name, n in ((one, [1]), (minus_one, [-1]))
        ),
        helper.make_node("Equal", [divisor, minus_one], [negates]),
        helper.make_node("Where", [negates, minus_one, one], [sign]),
        helper.make_node("Mul", [divisor, sign], [safe_divisor]),
        helper.make_node("Div", [dividend, safe_divisor], [quotient], node.name),
        helper.make_node("Mul", [quotient, sign], [result]),
    ]
