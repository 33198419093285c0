"""Rewrites a graph that was exported at a fixed batch size to accept any.

Tracing folds the batch size into constants. This follows the batch axis from the inputs, and
replaces the constants that it meets there. At a size of 1 that axis can be ambiguous, so the result
must be verified.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import math
import operator
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.checker import ValidationError
from onnx.shape_inference import InferenceError

from framelane_server.common.tensors import Shape
from framelane_server.graphs.inspection import (
    BATCH_DIMENSION,
    NameGenerator,
    find_constants,
    get_dimensions,
    get_opset_version,
    remove_unused_nodes,
)
from framelane_server.graphs.reader import infer_static_types

_PROBE_FACTOR = 7


class _BatchAxis(NamedTuple):
    position: int
    outer_size: int = 1  # Where a reshape has merged the batch with the axes before it.


def make_batch_dynamic(model: onnx.ModelProto) -> onnx.ModelProto:
    """Returns a copy of `model`, whose inputs must be static, with a dynamic first dimension."""
    rewritten = copy.deepcopy(model)
    _BatchRewriter(rewritten).rewrite_graph()
    return rewritten


class _BatchRewriter:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._model, self._graph = model, model.graph
        self._opset, self._names = get_opset_version(model), NameGenerator(model.graph)
        self._constants = find_constants(model.graph)
        self._types, self._shapes = infer_static_types(model)
        self._batch_size = get_dimensions(model.graph.input[0])[0] or 1
        self._axes = {value.name: _BatchAxis(0) for value in model.graph.input}
        self._nodes: list[onnx.NodeProto] = []

    def rewrite_graph(self) -> None:
        graph = self._graph
        for node in map(copy.deepcopy, graph.node):
            batched = [name for name in node.input if name in self._axes]
            if batched and node.op_type not in ("Shape", "Size"):
                self._rewrite_node(node, batched[0])
            self._nodes.append(node)
        del graph.node[:], graph.value_info[:]
        graph.node.extend(self._nodes)
        for value in (*graph.input, *graph.output):
            value.type.tensor_type.shape.dim[0].dim_param = BATCH_DIMENSION
        remove_unused_nodes(graph)

    def _rewrite_node(self, node: onnx.NodeProto, source: str) -> None:
        """`source` is the first input of `node` that has a batch axis."""
        axis, shape = self._axes[source], self._shapes.get(node.output[0])
        if shape is None or source not in self._shapes:
            self._axes |= dict.fromkeys(node.output, axis)
            return
        if node.op_type == "Reshape":
            axis = _follow_reshape(self._shapes[source], shape, axis, self._batch_size)
            node.input[1] = self._add_constant(_replace_size(shape, axis.position, -1))
            self._axes[node.output[0]] = axis
            return
        if node.op_type == "Expand":  # A size of 1 keeps that of the input.
            position = axis.position + len(shape) - len(self._shapes[source])
            node.input[1] = self._add_constant(_replace_size(shape, position, 1))
        elif node.op_type == "Resize" and len(node.input) == 4 and node.input[3]:
            node.input[3] = self._add_batched_shape(source, shape)
        elif node.op_type == "Gather" and all(self._axes.get(n) == (0, 1) for n in node.input):
            self._offset_indices(node)
            self._axes[node.output[0]] = axis
            return
        elif node.op_type == "Concat":  # As with a class token.
            for index, name in enumerate(node.input):
                if name not in self._axes:
                    target = self._add_batched_shape(source, (1,) * len(shape))
                    node.input[index] = self._add_node("Expand", name, target)
        self._infer_axes(node, source)
        if node.op_type == "Gather" and self._axes[node.output[0]] == (1, 1) and shape[0] == 1:
            self._restore_leading_batch(node, shape)

    def _offset_indices(self, node: onnx.NodeProto) -> None:
        """Makes each image's indices select from its own rows of a flattened batch."""
        data, indices = node.input
        if self._batch_size > 1 or not self._shapes.keys() >= {data, indices}:
            return
        shape, zero = self._shapes[indices], self._add_constant(0)
        end = self._add_node("Gather", self._add_node("Shape", data), zero)
        starts = self._add_node("Range", zero, end, self._add_constant(self._shapes[data][0]))
        starts = self._add_node("Reshape", starts, self._add_constant((-1, 1)))
        rows = self._add_node("Reshape", indices, self._add_constant((-1, math.prod(shape))))
        target = self._add_constant(_replace_size(shape, 0, -1))
        node.input[1] = self._add_node("Reshape", self._add_node("Add", rows, starts), target)

    def _restore_leading_batch(self, node: onnx.NodeProto, shape: Shape) -> None:
        """Restores the reshape of `table[:, flat_indices]`, which a simplifier drops at size 1."""
        gather, name = copy.deepcopy(node), node.output[0]
        gather.output[0] = self._names.generate_name(f"{name}/flat")
        self._nodes.append(gather)
        target = self._add_constant(_replace_size(shape, 0, -1))
        node.CopyFrom(helper.make_node("Reshape", [gather.output[0], target], [name]))
        self._axes[name] = _BatchAxis(0)

    def _infer_axes(self, node: onnx.NodeProto, source: str) -> None:
        """Finds the axis of each output that grows with the batch, or else that of `source`."""
        axis, probed = self._axes[source], {}
        with contextlib.suppress(InferenceError, KeyError, ValidationError, onnx.defs.SchemaError):
            types = {name: self._create_probe_type(name) for name in node.input if name}
            data = {name: self._constants[name] for name in types if name in self._constants}
            data = {name: tensor for name, tensor in data.items() if len(tensor.dims) < 2}
            schema = onnx.defs.get_schema(node.op_type, self._opset, node.domain)
            probed = onnx.shape_inference.infer_node_outputs(schema, node, types, data)
        for name in node.output:
            dims = probed[name].tensor_type.shape.dim if name in probed else ()
            sizes = enumerate(zip(dims, self._shapes.get(name, ()), strict=False))
            grown = (index for index, (dim, size) in sizes if dim.dim_value == size * _PROBE_FACTOR)
            self._axes[name] = axis._replace(position=next(grown, axis.position))

    def _create_probe_type(self, name: str) -> onnx.TypeProto:
        shape = list(self._shapes[name])
        if name in self._axes and self._axes[name].position < len(shape):
            shape[self._axes[name].position] *= _PROBE_FACTOR
        return helper.make_tensor_type_proto(self._types[name], shape)

    def _add_batched_shape(self, source: str, shape: Shape) -> str:
        """Returns a tensor that holds `shape`, with the size of the batch axis of `source`."""
        is_batch = np.arange(len(shape)) == self._axes[source].position
        factors, others = map(self._add_constant, (tuple(is_batch), tuple(shape * ~is_batch)))
        batch = self._add_node("Mul", self._add_node("Shape", source), factors)
        return self._add_node("Add", batch, others)

    def _add_node(self, op_type: str, *inputs: str) -> str:
        name = self._names.generate_name(f"batch/{op_type}{len(self._nodes)}")
        self._nodes.append(helper.make_node(op_type, inputs, [name]))
        return name

    def _add_constant(self, values: Shape | int) -> str:
        name = self._names.generate_name(f"batch/sizes{len(self._graph.initializer)}")
        self._constants[name] = numpy_helper.from_array(np.array(values, np.int64), name)
        self._types[name], self._shapes[name] = onnx.TensorProto.INT64, np.shape(values)
        self._graph.initializer.append(self._constants[name])
        return name


def _replace_size(shape: Shape, position: int, size: int) -> Shape:
    return tuple(size if index == position else each for index, each in enumerate(shape))


def _follow_reshape(source: Shape, target: Shape, axis: _BatchAxis, batch_size: int) -> _BatchAxis:
    """A reshape keeps the number of elements that are outside the batch in row-major order."""
    outer_size = math.prod(source[: axis.position]) * axis.outer_size
    starts = list(itertools.accumulate(target, operator.mul, initial=1))
    positions = [
        position
        for position, (start, end) in enumerate(itertools.pairwise(starts))
        if outer_size % start == 0 and end % (outer_size * batch_size) == 0
    ]

    def rank_position(position: int) -> tuple[bool, bool]:
        """Prefers an axis of its own, then one that it leads, unless that holds the features."""
        is_leading = starts[position] == outer_size
        is_last = position == len(target) - 1
        return is_leading and target[position] == batch_size, is_leading and not is_last

    position = max(positions, key=rank_position, default=0)
    return _BatchAxis(position, outer_size // starts[position])
