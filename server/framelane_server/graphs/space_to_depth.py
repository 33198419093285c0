"""Rewrites a strided first convolution as a stride-1 convolution over blocks of pixels.

Tensor cores need channels in multiples of 8, so a convolution over 3 channels underuses them.
"""

from __future__ import annotations

import copy
import math
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from framelane_server.graphs.inspection import (
    STANDARD_DOMAINS,
    NameGenerator,
    find_constants,
    find_consumers,
    get_dimensions,
    remove_unused_nodes,
)

_CHANNEL_MULTIPLE = 8


class _Axis(NamedTuple):
    """The geometry of the new convolution along one axis."""

    kernel: int  # In blocks, like the padding.
    pad_before: int
    pad_after: int
    offset: int  # Of the original kernel in the new kernel's first block, in pixels.


def apply_space_to_depth(model: onnx.ModelProto) -> tuple[onnx.ModelProto, int] | None:
    """Returns an equivalent model whose input is in s × s blocks, and s. None if inapplicable.

    The first input, `(N, C, H, W)`, becomes `(N, H/s, W/s, D)`, where D is C·s·s rounded up to a
    multiple of 8. Pixel (y, x, c) lies at `[y // s, x // s, ((y % s) * s + x % s) * C + c]`, and
    the remaining channels must be zero.
    """
    graph, image = model.graph, model.graph.input[0]
    readers = [i for i, node in enumerate(graph.node) if node.input[:1] == [image.name]]
    pixel_readers = [i for i in readers if not _is_shape_query(graph.node[i])]
    is_output = any(value.name == image.name for value in graph.output)
    consumer_count = len(find_consumers(graph)[image.name])
    if len(pixel_readers) != 1 or is_output or consumer_count != len(readers):
        return None
    conv = graph.node[index := pixel_readers[0]]
    constants = find_constants(graph)
    shape = get_dimensions(image)
    if (
        conv.op_type != "Conv"
        or conv.domain not in STANDARD_DOMAINS
        or conv.input[1] not in constants
        or image.type.tensor_type.elem_type not in (TensorProto.FLOAT, TensorProto.FLOAT16)
        or len(shape) != 4
    ):
        return None
    attributes = {field.name: helper.get_attribute_value(field) for field in conv.attribute}
    stride, stride_x = attributes.get("strides", (1, 1))
    height, width = shape[2:]
    if (
        not 1 < stride == stride_x
        or attributes.get("group", 1) != 1
        or set(attributes.get("dilations", [1])) != {1}
        or height is None
        or width is None
        or height % stride
        or width % stride
    ):
        return None

    weight = numpy_helper.to_array(constants[conv.input[1]])
    channel_count = weight.shape[1]
    rows, columns = (_convert_axis(attributes, i, weight.shape[2 + i], stride) for i in (0, 1))
    weight = _fold_weight(weight, rows, columns, stride)

    rewritten = copy.deepcopy(model)
    _replace_convolution(rewritten.graph, index, weight, rows, columns)
    _replace_shape_queries(rewritten.graph, [channel_count, height, width])
    dims = rewritten.graph.input[0].type.tensor_type.shape.dim
    dims[1].dim_value, dims[2].dim_value = height // stride, width // stride
    dims[3].dim_value = weight.shape[1]
    return rewritten, stride


def _is_shape_query(node: onnx.NodeProto) -> bool:
    return node.op_type == "Shape" and node.domain in STANDARD_DOMAINS and not node.attribute


def _replace_shape_queries(graph: onnx.GraphProto, sample_shape: list[int]) -> None:
    """Makes each Shape node that reads the image return its shape from before the rewrite."""
    names = NameGenerator(graph)
    for index, node in reversed(list(enumerate(graph.node))):
        if _is_shape_query(node) and node.input[0] == graph.input[0].name:
            output, parts = node.output[0], ("blocks", "axis", "batch", "sample")
            shape, axis, batch, sample = (names.generate_name(f"{output}/{part}") for part in parts)
            for name, values in ((axis, [0]), (sample, sample_shape)):
                graph.initializer.append(numpy_helper.from_array(np.array(values, np.int64), name))
            node.output[0] = shape
            graph.node.insert(index + 1, helper.make_node("Gather", [shape, axis], [batch]))
            concat = helper.make_node("Concat", [batch, sample], [output], axis=0)
            graph.node.insert(index + 2, concat)


def _convert_axis(attributes: dict[str, Any], axis: int, kernel: int, stride: int) -> _Axis:
    before, after = attributes.get("pads", [0] * 4)[axis::2]
    auto_pad = attributes.get("auto_pad")
    if auto_pad in (b"SAME_UPPER", b"SAME_LOWER"):
        total = max(kernel - stride, 0)  # The stride divides the size.
        before = total // 2 if auto_pad == b"SAME_UPPER" else total - total // 2
        after = total - before
    offset = -before % stride
    blocks = math.ceil((offset + kernel) / stride)
    blocks_before = (before + offset) // stride
    # Pad the end so that the output keeps its size.
    blocks_after = (before + after - kernel) // stride + blocks - blocks_before
    return _Axis(blocks, blocks_before, blocks_after, offset)


def _fold_weight(weight: NDArray[Any], rows: _Axis, columns: _Axis, stride: int) -> NDArray[Any]:
    """Zero-pads the kernel to complete blocks, and folds each block into channels."""
    filters, channels, height, width = weight.shape
    row_pads = rows.offset, rows.kernel * stride - rows.offset - height
    column_pads = columns.offset, columns.kernel * stride - columns.offset - width
    padded = np.pad(weight, [(0, 0), (0, 0), row_pads, column_pads])
    blocks = padded.reshape(filters, channels, rows.kernel, stride, columns.kernel, stride)
    folded = blocks.transpose(0, 3, 5, 1, 2, 4).reshape(filters, -1, rows.kernel, columns.kernel)
    return np.pad(folded, [(0, 0), (0, -folded.shape[1] % _CHANNEL_MULTIPLE), (0, 0), (0, 0)])


def _replace_convolution(
    graph: onnx.GraphProto, index: int, weight: NDArray[Any], rows: _Axis, columns: _Axis
) -> None:
    original = graph.node[index]
    names = NameGenerator(graph)
    nchw, weight_name = (names.generate_name(f"{name}/blocks") for name in original.input[:2])
    transpose = helper.make_node("Transpose", original.input[:1], [nchw], nchw, perm=[0, 3, 1, 2])
    conv = helper.make_node(
        "Conv",
        [nchw, weight_name, *original.input[2:]],
        original.output,
        original.name,
        kernel_shape=[rows.kernel, columns.kernel],
        pads=[rows.pad_before, columns.pad_before, rows.pad_after, columns.pad_after],
    )
    original.CopyFrom(conv)
    graph.node.insert(index, transpose)
    graph.initializer.append(numpy_helper.from_array(weight, weight_name))
    del graph.value_info[:]
    remove_unused_nodes(graph)
