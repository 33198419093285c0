"""Converts a graph to FP16, as strongly typed TensorRT networks require.

FP16 starts at the image and at every convolution and matrix product, and propagates to each node
that reads an FP16 tensor and supports the type. Other nodes are unchanged, so arithmetic on
shapes, resize scales and masks keeps its precision without having to be detected.

After the last such layer, a node that also reads an FP32 tensor stays in FP32. It is where a
detector adds its anchors, and FP16 would round a coordinate above 512 to half a pixel.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from framelane_server.graphs.inspection import (
    STANDARD_DOMAINS,
    NameGenerator,
    find_constants,
    get_element_types,
    get_opset_version,
    get_subgraphs,
    list_subgraph_inputs,
    remove_unused_nodes,
    rename_node_inputs,
)

_FP16_OPS = frozenset({"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"})
# These overflow too easily, or tie their types to quantisation scales. Their consumers stay in
# FP32 until one reads an FP16 tensor, which covers the variance of a decomposed layer norm.
_FP32_OPS = frozenset(
    {"DequantizeLinear", "Exp", "Pow", "QuantizeLinear", "ReduceProd", "ReduceSumSquare"}
)
_FP16_INFO = np.finfo(np.float16)


def convert_to_fp16(model: onnx.ModelProto, fp16_image_input: bool = True) -> onnx.ModelProto:
    """Returns an FP16 copy. Of the inputs and outputs, only an FP32 image can change type."""
    converted = onnx.shape_inference.infer_shapes(model)  # A copy.
    _Fp16Converter(converted).convert_graph(fp16_image_input)
    return converted


class _Fp16Converter:
    """An FP32 tensor keeps its name, and its FP16 version gets a new one.

    The version that a node needs is cast from the other on first use.
    """

    def __init__(self, model: onnx.ModelProto) -> None:
        self._graph = graph = model.graph
        self._opset = get_opset_version(model)
        self._names = NameGenerator(graph)
        self._constants = find_constants(graph)
        self._types = {tensor.name: tensor.data_type for tensor in graph.initializer}
        self._types |= get_element_types(graph)
        self._nodes: list[onnx.NodeProto] = []
        self._fp16_names: dict[str, str] = {}  # By FP32 name.
        self._computed_in_fp16: set[str] = set()
        self._cast_to_fp32: set[str] = set()
        self._layer_ancestors: set[str] = set()

    def convert_graph(self, fp16_image_input: bool) -> None:
        if fp16_image_input and self._is_fp32(self._graph.input[0].name):
            self._convert_image(self._graph.input[0])
        self._layer_ancestors = _find_layer_ancestors(self._graph)
        for node in self._graph.node:
            self._convert_node(copy.deepcopy(node))
        for output in self._graph.output:
            self._ensure_fp32(output.name)
        del self._graph.node[:]
        self._graph.node.extend(self._nodes)
        del self._graph.value_info[:]
        remove_unused_nodes(self._graph)

    def _convert_image(self, image: onnx.ValueInfoProto) -> None:
        # Only here does the FP16 tensor keep the name, because callers bind to it.
        fp32_name = self._names.generate_name(f"{image.name}/fp32")
        rename_node_inputs(self._graph, image.name, fp32_name)
        image.type.tensor_type.elem_type = TensorProto.FLOAT16
        self._types[fp32_name] = TensorProto.FLOAT
        self._fp16_names[fp32_name] = image.name
        self._computed_in_fp16.add(fp32_name)

    def _convert_node(self, node: onnx.NodeProto) -> None:
        fp16_indices = self._select_fp16_inputs(node)
        for index, name in enumerate(node.input):
            if index in fp16_indices:
                node.input[index] = self._ensure_fp16(name)
            else:
                self._ensure_fp32(name)
        for name in list_subgraph_inputs(node):
            self._ensure_fp32(name)
        for index, name in enumerate(node.output):
            if fp16_indices and self._is_fp32(name):
                node.output[index] = self._create_fp16_name(name)
                self._computed_in_fp16.add(name)
        self._nodes.append(node)

    def _select_fp16_inputs(self, node: onnx.NodeProto) -> list[int]:
        """Returns the indices of the inputs to convert, or none if `node` stays in FP32."""
        if (
            node.domain not in STANDARD_DOMAINS
            or not onnx.defs.has(node.op_type, self._opset)
            or node.op_type in _FP32_OPS
            or get_subgraphs(node)
            or not all(self._types.get(name) for name in (*node.input, *node.output) if name)
        ):
            return []
        schema = onnx.defs.get_schema(node.op_type, self._opset)
        indices = [
            index
            for index, name in enumerate(node.input)
            if self._is_fp32(name)
            and "tensor(float16)" in _get_parameter(schema.inputs, index).types
            and not (node.op_type == "Resize" and index > 0)  # Coordinates, not pixels.
        ]
        names = [node.input[index] for index in indices]
        if node.op_type not in _FP16_OPS and self._computed_in_fp16.isdisjoint(names):
            return []
        is_after_layers = self._layer_ancestors and self._layer_ancestors.isdisjoint(node.output)
        if is_after_layers and not self._computed_in_fp16.issuperset(names):
            return []
        # An output is certain to become FP16 only if it shares a type variable with such an input.
        type_variables = {_get_parameter(schema.inputs, index).type_str for index in indices}
        has_fp16_outputs = all(
            _get_parameter(schema.outputs, index).type_str in type_variables
            for index, name in enumerate(node.output)
            if self._is_fp32(name)
        )
        return indices if has_fp16_outputs and all(map(self._fits_fp16, names)) else []

    def _is_fp32(self, name: str) -> bool:
        return self._types.get(name) == TensorProto.FLOAT

    def _fits_fp16(self, name: str) -> bool:
        """Returns False for a constant that would overflow, or underflow as an epsilon does."""
        if name not in self._constants:
            return True
        magnitudes = np.abs(numpy_helper.to_array(self._constants[name]))
        maximum = magnitudes.max(initial=0, where=np.isfinite(magnitudes))
        return bool(maximum == 0 or _FP16_INFO.smallest_subnormal <= maximum <= _FP16_INFO.max)

    def _ensure_fp16(self, name: str) -> str:
        if name not in self._fp16_names:
            fp16_name = self._create_fp16_name(name)
            if name in self._constants:
                values = numpy_helper.to_array(self._constants[name]).astype(np.float16)
                self._graph.initializer.append(numpy_helper.from_array(values, fp16_name))
            else:
                self._append_cast(name, fp16_name, TensorProto.FLOAT16)
        return self._fp16_names[name]

    def _ensure_fp32(self, name: str) -> None:
        if name in self._computed_in_fp16 and name not in self._cast_to_fp32:
            self._append_cast(self._fp16_names[name], name, TensorProto.FLOAT)
            self._cast_to_fp32.add(name)

    def _create_fp16_name(self, name: str) -> str:
        self._fp16_names[name] = self._names.generate_name(f"{name}/fp16")
        return self._fp16_names[name]

    def _append_cast(self, source: str, target: str, to: int) -> None:
        self._nodes.append(helper.make_node("Cast", [source], [target], f"{target}/cast", to=to))


def _find_layer_ancestors(graph: onnx.GraphProto) -> set[str]:
    """Returns the outputs of the nodes in `_FP16_OPS`, and every tensor that they depend on."""
    names: set[str] = set()
    for node in reversed(graph.node):
        if node.op_type in _FP16_OPS or not names.isdisjoint(node.output):
            names.update(filter(None, (*node.input, *node.output)))
    return names


def _get_parameter[Parameter](parameters: Sequence[Parameter], index: int) -> Parameter:
    return parameters[min(index, len(parameters) - 1)]  # The last one may be variadic.
