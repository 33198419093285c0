"""Removes the non-maximum suppression that Ultralytics appends to a graph with `nms=True`.

It loops over a fixed number of images, with operators that TensorRT for RTX lacks. The detection
task applies the same thresholds to the head's output instead.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import onnx
from onnx import helper, numpy_helper

from framelane_server.graphs.inspection import NameGenerator, find_constants, remove_unused_nodes


class NmsSettings(NamedTuple):
    min_score: float
    max_overlap: float
    is_class_agnostic: bool
    has_corners: bool  # Whether the head's boxes are corners, and not a centre and a size.


def remove_embedded_nms(graph: onnx.GraphProto) -> NmsSettings | None:
    """Replaces the first output with the head's. Returns None if the graph has another form."""
    producers = {name: node for node in graph.node for name in node.output}
    constants = find_constants(graph)

    def read_constant(name: str) -> float | None:
        while name in producers and name not in constants and len(producers[name].input) < 3:
            if producers[name].op_type not in ("Cast", "Unsqueeze"):
                return None
            name = producers[name].input[0]
        values = numpy_helper.to_array(constants[name]) if name in constants else None
        return round(values.item(), 6) if values is not None and values.size == 1 else None

    def iterate_sources(name: str) -> Iterator[onnx.NodeProto]:
        """Yields the nodes along the first inputs, from `name` back to the image."""
        while name in producers and producers[name].input:
            yield producers[name]
            name = producers[name].input[0]

    comparisons = [
        node for node in graph.node if node.op_type in ("Greater", "GreaterOrEqual", "Less")
    ]
    thresholds = [(node, read_constant(node.input[1])) for node in comparisons]
    thresholds = [(node, value) for node, value in thresholds if value is not None]
    nms = next((node for node in graph.node if node.op_type == "NonMaxSuppression"), None)
    if not thresholds:
        return None
    (score_test, min_score), *others = thresholds
    # Oriented boxes are suppressed with a matrix of overlaps, and a second comparison.
    overlap_test, max_overlap = (
        (nms, read_constant(nms.input[3])) if nms else [*others, (None, None)][0]
    )
    transpose = next(
        (n for n in iterate_sources(score_test.input[0]) if n.op_type == "Transpose"), None
    )
    if transpose is None or overlap_test is None or max_overlap is None or min_score is None:
        return None
    head = transpose.input[0]
    # Corners are the anchor minus and plus a distance. A centre is their mean.
    decoding = [node.op_type for node in iterate_sources(head) if node.op_type != "Cast"]
    has_corners = decoding[:4] == ["Concat", "Mul", "Concat", "Sub"]
    # Classes are separated by adding a multiple of the class index to each box.
    is_class_agnostic = not _reads_class_indices(graph, overlap_test)

    name = NameGenerator(graph).generate_name("head")
    graph.node.append(helper.make_node("Cast", [head], [name], to=onnx.TensorProto.FLOAT))
    graph.output[0].CopyFrom(
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [None] * 3)
    )
    remove_unused_nodes(graph)
    return NmsSettings(min_score, max_overlap, is_class_agnostic, has_corners)


def _reads_class_indices(graph: onnx.GraphProto, target: onnx.NodeProto) -> bool:
    """Whether the first input of `target` depends on the graph's first ArgMax."""
    first = next((node for node in graph.node if node.op_type == "ArgMax"), None)
    derived = set(first.output) if first else set()
    for node in graph.node:
        if node.op_type != "Shape" and not derived.isdisjoint(node.input):
            derived.update(node.output)
    return target.input[0] in derived
