"""Appends box decoding to a detector's graph, and writes a model directory in the generic layout.

    python examples/decode_boxes.py yunet yunet_n_640_640.onnx models/faces
    python examples/decode_boxes.py fastestdet FastestDet.onnx models/objects --labels coco.names

YuNet is from github.com/ShiqiYu/libfacedetection.train, and FastestDet is from
github.com/dog-qiuqiu/FastestDet. For another detector, write its decoding in ONNX's text syntax.
"""

import argparse
from pathlib import Path

import numpy as np
import onnx

YUNET_STRIDES = 8, 16, 32
YUNET_DECODING = """
(float[N, ?, 1] cls_8, float[N, ?, 1] cls_16, float[N, ?, 1] cls_32,
 float[N, ?, 1] obj_8, float[N, ?, 1] obj_16, float[N, ?, 1] obj_32,
 float[N, ?, 4] bbox_8, float[N, ?, 4] bbox_16, float[N, ?, 4] bbox_32,
 float[N, ?, 10] kps_8, float[N, ?, 10] kps_16, float[N, ?, 10] kps_32)
=> (float[N, ?, 4] boxes, float[N, ?, 1] scores, float[N, ?, 10] keypoints) {
    probabilities = Concat <axis = 1> (cls_8, cls_16, cls_32)
    objectness = Concat <axis = 1> (obj_8, obj_16, obj_32)
    scores = Mul(probabilities, objectness)

    box_values = Concat <axis = 1> (bbox_8, bbox_16, bbox_32)
    offsets, log_sizes = Split <axis = 2> (box_values)
    centres = Add(offsets, cells)
    sizes = Exp(log_sizes)
    cell_boxes = Concat <axis = 2> (centres, sizes)
    boxes = Mul(cell_boxes, strides)

    point_offsets = Concat <axis = 1> (kps_8, kps_16, kps_32)
    cell_points = Add(point_offsets, point_cells)
    keypoints = Mul(cell_points, strides)
}"""
YUNET_SETTINGS = """
[preprocess]
fit = "letterbox"
anchor = "top_left"
resizer = "opencv"
channels = "bgr"
mean = 0
std = 1

[detection]
layout = "generic"
boxes = "boxes"
box_format = "centre"
box_units = "pixels"
scores = "scores"
keypoints = "keypoints"
keypoint_shape = [5, 2]
min_score = 0.5
max_overlap = 0.45
"""

FASTESTDET_GRID_SIZE = 22
FASTESTDET_DECODING = """
(float[N, 85, 22, 22] grid) => (float[N, 484, 4] boxes, float[N, 484, 80] scores)
<int64[3] flat_shape = {0, 85, 484}, float objectness_power = {0.6}, float class_power = {0.4}> {
    columns = Reshape(grid, flat_shape)
    rows = Transpose <perm = [0, 2, 1]> (columns)
    objectness, offset_logits, size_logits, classes = Split <axis = 2, split = [1, 2, 2, 80]> (rows)

    objectness_factor = Pow(objectness, objectness_power)
    class_factors = Pow(classes, class_power)
    scores = Mul(objectness_factor, class_factors)

    offsets = Tanh(offset_logits)
    cell_centres = Add(offsets, cells)
    centres = Div(cell_centres, grid_size)
    sizes = Sigmoid(size_logits)
    boxes = Concat <axis = 2> (centres, sizes)
}"""
FASTESTDET_SETTINGS = """
[preprocess]
fit = "stretch"  # With Pillow's antialiasing, the nearest to the author's area interpolation.
channels = "bgr"
mean = 0
std = 255

[detection]
layout = "generic"
boxes = "boxes"
box_format = "centre"
box_units = "fractions"
scores = "scores"
min_score = 0.65
max_overlap = 0.45
class_agnostic = true
"""


def list_cells(size):
    """Returns the column and row of each cell of a square grid, in row-major order."""
    return np.indices((size, size))[::-1].reshape(2, -1).T


def append_decoding(model, text, constants):
    """The inputs of the graph in `text` are outputs of `model`, and its outputs replace them."""
    decoding, graph = onnx.parser.parse_graph(f"decoding {text}"), model.graph
    if len(graph.output) == 1:
        graph.node.append(
            onnx.helper.make_node("Identity", [graph.output[0].name], [decoding.input[0].name])
        )
    graph.node.extend(decoding.node)
    graph.initializer.extend(decoding.initializer)
    for name, values in constants.items():
        graph.initializer.append(onnx.numpy_helper.from_array(np.float32(values), name))
    del graph.output[:]
    graph.output.extend(decoding.output)
    model.ir_version = max(model.ir_version, 4)  # Earlier, each weight must also be an input.


def write_detector(kind, source, directory, labels="face\n"):
    model = onnx.load(source)
    if kind == "yunet":
        grids = [list_cells(640 // stride) for stride in YUNET_STRIDES]
        cells, strides = np.vstack(grids), np.repeat(YUNET_STRIDES, [len(grid) for grid in grids])
        constants = {"cells": cells, "point_cells": np.tile(cells, 5), "strides": strides[:, None]}
        append_decoding(model, YUNET_DECODING, constants)
    else:
        constants = {"cells": list_cells(FASTESTDET_GRID_SIZE), "grid_size": FASTESTDET_GRID_SIZE}
        append_decoding(model, FASTESTDET_DECODING, constants)
    directory.mkdir(parents=True)
    onnx.save(model, directory / "model.onnx")
    (directory / "labels.txt").write_text(labels)
    settings = YUNET_SETTINGS if kind == "yunet" else FASTESTDET_SETTINGS
    header = 'format = 1\ntask = "detection"\nlabels = "labels.txt"\n'
    (directory / "model.toml").write_text(header + settings)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("kind", choices=["yunet", "fastestdet"])
    parser.add_argument("source", type=Path, help="the ONNX file")
    parser.add_argument("directory", type=Path, help="the model directory to create")
    parser.add_argument("--labels", type=Path, help="FastestDet's class names, one on each line")
    options = parser.parse_args()
    if options.kind == "fastestdet" and not options.labels:
        parser.error("fastestdet needs --labels")
    label_text = options.labels.read_text() if options.labels else "face\n"
    write_detector(options.kind, options.source, options.directory, label_text)
