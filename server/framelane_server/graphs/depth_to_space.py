"""Rewrites an upsampling transposed convolution as a 1×1 convolution and a DepthToSpace node."""

from __future__ import annotations

import copy

import numpy as np
import onnx
from onnx import helper, numpy_helper

from framelane_server.graphs.inspection import (
    STANDARD_DOMAINS,
    NameGenerator,
    find_constants,
    remove_unused_nodes,
)


def replace_transposed_convolutions(model: onnx.ModelProto) -> onnx.ModelProto:
    """Replaces each ConvTranspose whose square kernel equals its stride, so no outputs overlap.

    Returns a copy, or `model` itself if it has none.
    """
    constants = find_constants(model.graph)
    indices = [i for i, node in enumerate(model.graph.node) if _can_replace(node, constants)]
    if not indices:
        return model
    model = copy.deepcopy(model)
    graph, names = model.graph, NameGenerator(model.graph)
    for index in reversed(indices):
        node = graph.node[index]
        parameters = [name for name in node.input[1:] if name]
        weight, *biases = (numpy_helper.to_array(constants[name]) for name in parameters)
        input_count, _, size, _ = weight.shape
        # DepthToSpace reads the channels as (row, column, output channel).
        arrays = [weight.transpose(2, 3, 1, 0).reshape(-1, input_count, 1, 1)]
        arrays += (np.tile(bias, size * size) for bias in biases)
        blocks, *parameters = (
            names.generate_name(f"{name}/blocks") for name in (node.output[0], *parameters)
        )
        graph.initializer.extend(map(numpy_helper.from_array, arrays, parameters))
        shuffle = helper.make_node("DepthToSpace", [blocks], node.output, blocksize=size)
        node.CopyFrom(helper.make_node("Conv", [node.input[0], *parameters], [blocks], node.name))
        graph.node.insert(index + 1, shuffle)
    remove_unused_nodes(graph)
    return model


def _can_replace(node: onnx.NodeProto, constants: dict[str, onnx.TensorProto]) -> bool:
    if node.op_type != "ConvTranspose" or node.domain not in STANDARD_DOMAINS:
        return False
    if not all(name in constants for name in node.input[1:] if name):
        return False
    kernel = list(constants[node.input[1]].dims[2:])
    attributes = {field.name: helper.get_attribute_value(field) for field in node.attribute}
    return (
        attributes.get("strides") == kernel == [kernel[0]] * 2
        and attributes.get("group", 1) == 1
        and set(attributes.get("dilations", [1])) == {1}
        and not any([*attributes.get("pads", ()), *attributes.get("output_padding", ())])
        and "output_shape" not in attributes
    )
