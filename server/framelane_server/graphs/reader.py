"""Reads and validates a user's ONNX file, and infers its output shapes."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper
from onnx.checker import ValidationError
from onnx.shape_inference import InferenceError

from framelane_server.common.errors import ModelError
from framelane_server.common.tensors import Shape, TensorSpec
from framelane_server.graphs.inspection import (
    get_dimensions,
    get_element_types,
    get_subgraphs,
    get_tensor_spec,
    remove_unused_nodes,
)

_VARINT, _LEN = 0, 2  # Protobuf's wire types, which are the low three bits of a field's tag.
_GRAPH_TAG = onnx.ModelProto.GRAPH_FIELD_NUMBER << 3 | _LEN
_MIN_IR_WITHOUT_WEIGHT_INPUTS = 4  # In earlier versions, every weight must also be an input.
_MAX_WEIGHT_BYTES = 2**31 - 2**24  # Protobuf's limit, minus a reserve for the nodes.
_MAX_SHAPE_ELEMENTS = 1024  # A larger tensor is a weight, whose values determine no shape.
_SUPPORTED_TYPES = {
    *(TensorProto.INT8, TensorProto.INT16, TensorProto.INT32, TensorProto.INT64),
    *(TensorProto.UINT8, TensorProto.UINT16, TensorProto.UINT32, TensorProto.UINT64),
    *(TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.BOOL),
}


def parse_onnx_file(path: Path) -> onnx.ModelProto:
    """Parses a file without its external weights. Raises `DecodeError` if it is truncated.

    Parsing one field at a time keeps only one copy of the weights in memory. So would mmap, but
    the process would crash if the file were overwritten meanwhile.
    """
    model = onnx.ModelProto()
    with path.open("rb") as file:
        _merge_fields(model, file, os.fstat(file.fileno()).st_size)
    return model


def _merge_fields(message: onnx.ModelProto | onnx.GraphProto, file: BinaryIO, end: int) -> None:
    """Merges one field at a time, which protobuf defines as equal to parsing all at once."""
    while (start := file.tell()) < end:
        tag, field_end = _read_varint(file), end  # For other wire types, protobuf parses the rest.
        if tag & 7 in (_VARINT, _LEN):
            value = _read_varint(file)
            field_end = file.tell() + (value if tag & 7 == _LEN else 0)
        if field_end > end:
            raise DecodeError("a field is truncated")
        if tag == _GRAPH_TAG and isinstance(message, onnx.ModelProto):
            message.graph.SetInParent()
            _merge_fields(message.graph, file, field_end)
        else:
            file.seek(start)
            message.MergeFromString(file.read(field_end - start))


def _read_varint(file: BinaryIO) -> int:
    number = 0
    for shift in range(0, 64, 7):
        if not (byte := file.read(1)):
            break
        number |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return number
    raise DecodeError("a varint is unterminated")


def read_graph(path: Path, outputs: Sequence[str] = ()) -> onnx.ModelProto:
    """Loads a model with its external weights. If `outputs` is set, keeps those, in that order."""
    try:
        model = parse_onnx_file(path)
        if sum(map(_count_bytes, model.graph.initializer)) > _MAX_WEIGHT_BYTES:
            raise ModelError(f"{path.name} and its weights must be under 2 GiB")
        _load_external_weights(model, path.parent)
        _drop_weight_inputs(model)
        if outputs:
            select_outputs(model.graph, outputs, path.name)
        _complete_outputs(model)
        onnx.checker.check_model(strip_weights(model))
    except DecodeError as error:
        raise ModelError(
            f"{path.name} cannot be loaded: it is truncated, a Git LFS pointer, or not ONNX"
        ) from error
    except (InferenceError, KeyError, ValidationError, ValueError) as error:
        raise ModelError(f"{path.name} cannot be loaded: {error}") from error
    if not (model.graph.input and model.graph.output):
        raise ModelError(f"{path.name} must have at least one input and one output")
    for value in (*model.graph.input, *model.graph.output):
        _check_type(value, path.name)
        for dim in value.type.tensor_type.shape.dim:
            if dim.HasField("dim_value") and dim.dim_value <= 0:  # Dynamic, in some exporters.
                dim.Clear()
    return model


def select_outputs(graph: onnx.GraphProto, names: Sequence[str], filename: str) -> None:
    available = [value.name for value in graph.output]
    check_output_names(names, available, filename)
    if set(names) != set(available):
        for index in reversed(range(len(available))):
            if available[index] not in names:
                del graph.output[index]
        remove_unused_nodes(graph)
    graph.output.sort(key=lambda value: names.index(value.name))


def check_output_names(names: Sequence[str], available: Sequence[str], filename: str) -> None:
    for name in names:
        if name not in available:
            raise ModelError(
                f"{filename} has no output {name}, only {', '.join(map(str, available))}"
            )


def strip_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """Returns a copy in which the large weights are replaced by inputs.

    ONNX's checker and shape inference copy their argument several times.
    """
    graph = model.graph
    stripped = onnx.ModelProto(
        ir_version=model.ir_version, opset_import=model.opset_import, functions=model.functions
    )
    stripped.graph.name = graph.name or "graph"
    stripped.graph.node.extend(graph.node)
    stripped.graph.input.extend(graph.input)
    stripped.graph.output.extend(graph.output)
    stripped.graph.sparse_initializer.extend(graph.sparse_initializer)
    for tensor in graph.initializer:
        if math.prod(tensor.dims) > _MAX_SHAPE_ELEMENTS:
            value = helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            stripped.graph.input.append(value)
        else:
            stripped.graph.initializer.append(tensor)
    return stripped


def _count_bytes(tensor: TensorProto) -> int:
    item_bytes: int = helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    return item_bytes * math.prod(tensor.dims)


def _load_external_weights(model: onnx.ModelProto, directory: Path) -> None:
    weights = model.graph.initializer
    external = [tensor for tensor in weights if tensor.data_location == TensorProto.EXTERNAL]
    onnx.load_external_data_for_model(model, str(directory))
    for tensor in external:
        if tensor.data_type in _SUPPORTED_TYPES and len(tensor.raw_data) < _count_bytes(tensor):
            raise ValueError(f"the external data of {tensor.name} is truncated")


def _drop_weight_inputs(model: onnx.ModelProto) -> None:
    weights = {tensor.name for tensor in model.graph.initializer}
    for index in reversed(range(len(model.graph.input))):
        if model.graph.input[index].name in weights:
            del model.graph.input[index]
            model.ir_version = max(model.ir_version, _MIN_IR_WITHOUT_WEIGHT_INPUTS)


def _complete_outputs(model: onnx.ModelProto) -> None:
    """Infers the outputs' types and shapes, which graph editors omit and runtimes do not need."""
    outputs = model.graph.output
    if not all(value.type.tensor_type.HasField("shape") for value in outputs):
        inferred = onnx.shape_inference.infer_shapes(strip_weights(model), data_prop=True)
        for value, inferred_value in zip(outputs, inferred.graph.output, strict=True):
            value.CopyFrom(inferred_value)


def _check_type(value: onnx.ValueInfoProto, filename: str) -> None:
    type_name = str(value.type.WhichOneof("value")).removesuffix("_type")
    if type_name == "tensor":
        elem_type = value.type.tensor_type.elem_type
        if elem_type in _SUPPORTED_TYPES:
            return
        is_defined = elem_type in TensorProto.DataType.values()
        type_name = TensorProto.DataType.Name(elem_type).lower() if is_defined else str(elem_type)
    raise ModelError(
        f"{value.name} in {filename} is of type {type_name}, and framelane supports only "
        "tensors of bool, integers of 8 to 64 bits, float16, float32 and float64"
    )


def infer_output_specs(model: onnx.ModelProto) -> tuple[TensorSpec, ...]:
    """Infers the outputs for static input shapes. Raises `InferenceError` if those are invalid.

    ONNX's shape inference cannot follow dimensions that the graph computes, as graphs exported
    with a dynamic height and width do. Constant folding lets it continue.
    """
    while True:
        model = onnx.shape_inference.infer_shapes(model, strict_mode=True, data_prop=True)
        outputs = tuple(map(get_tensor_spec, model.graph.output))
        if not any(-1 in spec.shape[1:] for spec in outputs) or not _fold_constants(model):
            return outputs


def infer_static_types(model: onnx.ModelProto) -> tuple[dict[str, int], dict[str, Shape]]:
    """Returns each tensor's element type and, if its inputs determine it, its shape."""
    model = strip_weights(model)
    while True:
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
        graph = model.graph
        shapes = _get_declared_shapes((*graph.input, *graph.value_info, *graph.output))
        shapes = {name: shape for name, shape in shapes.items() if -1 not in shape}
        is_complete = all(node.output[0] in shapes for node in graph.node)
        if is_complete or not _fold_constants(model):
            types = get_element_types(graph) | {t.name: t.data_type for t in graph.initializer}
            return types, shapes | {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}


def _get_declared_shapes(values: Sequence[onnx.ValueInfoProto]) -> dict[str, Shape]:
    return {
        value.name: tuple(size or -1 for size in get_dimensions(value))
        for value in values
        if value.type.tensor_type.HasField("shape")
    }


def _fold_constants(model: onnx.ModelProto) -> bool:
    """Replaces nodes that have small constant outputs. Returns whether it replaced any."""
    graph = model.graph
    shapes = _get_declared_shapes((*graph.input, *graph.value_info))
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    opsets = {opset.domain: opset.version for opset in model.opset_import}
    folded_indices = []
    for index, node in enumerate(graph.node):
        values = _evaluate_node(node, constants, shapes, opsets)
        if values and all(value.size <= _MAX_SHAPE_ELEMENTS for value in values.values()):
            constants |= values
            graph.initializer.extend(map(numpy_helper.from_array, values.values(), values))
            folded_indices.append(index)
    for index in reversed(folded_indices):
        del graph.node[index]
    return bool(folded_indices)


def _evaluate_node(
    node: onnx.NodeProto,
    constants: Mapping[str, NDArray[Any]],
    shapes: Mapping[str, Shape],
    opsets: dict[str, int],
) -> dict[str, NDArray[Any]]:
    """Returns the node's outputs by name, or none if they depend on the graph's input values."""
    from onnx.reference import ReferenceEvaluator  # Slow to import, and seldom needed.

    names = list(filter(None, node.input))
    if all(name in constants for name in names) and not get_subgraphs(node):
        inputs = {name: constants[name] for name in names}
    elif node.op_type == "Shape" and -1 not in shapes.get(names[0], (-1,)):
        inputs = {names[0]: np.broadcast_to(0, shapes[names[0]])}
    else:
        return {}
    graph = onnx.GraphProto(node=[node])  # A bare node would be evaluated in the newest opset.
    with contextlib.suppress(Exception):  # Unsupported operators raise various exception types.
        values = ReferenceEvaluator(graph, opsets).run(list(node.output), inputs)
        return dict(zip(node.output, map(np.asarray, values), strict=True))
    return {}
