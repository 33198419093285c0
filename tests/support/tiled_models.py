"""Small seeded models for tiles and oriented crops, and a plain reference for merging."""

import numpy as np
from onnx import helper

from tests.support.model_directories import make_model, write_detection_model, write_image_model

BATCHES = "batch_sizes = [8]\nlanes = 2"
_EXTRA_RANGES_BY_KEY = {
    "": [],
    "masks = true": [(-1, 1)] * 3,
    "keypoint_shape = [2, 3]": [(0, 32), (0, 32), (0, 1)] * 2,
    "oriented = true": [(-0.7, 2.3)],
}


def write_small_box_detector(directory, detection="", extra_toml=""):
    """Write a YOLOv8 head of two classes, with 12 boxes that depend on the 32 × 32 input.

    `detection` is empty, or enables masks, keypoints or oriented boxes.
    """
    rng = np.random.default_rng(0)
    ranges = [(0, 32)] * 2 + [(4, 16)] * 2 + [(0, 1)] * 2 + _EXTRA_RANGES_BY_KEY[detection]
    lows, highs = np.float32(ranges).T[:, :, None]
    weights = {
        "weight": rng.normal(0, 0.1, (3 * 32 * 32, 12 * len(ranges))).astype(np.float32),
        "shape": np.array([-1, len(ranges), 12]),
        "spans": highs - lows,
        "lows": lows,
    }
    nodes = [
        helper.make_node("Flatten", ["image"], ["flat"]),
        helper.make_node("MatMul", ["flat", "weight"], ["values"]),
        helper.make_node("Reshape", ["values", "shape"], ["rows"]),
        helper.make_node("Sigmoid", ["rows"], ["fractions"]),
        helper.make_node("Mul", ["fractions", "spans"], ["scaled"]),
        helper.make_node("Add", ["scaled", "lows"], ["output0"]),
    ]
    outputs = {"output0": ("float32", ["N", len(ranges), 12])}
    if "masks" in detection:
        pooling = {"kernel_shape": [4, 4], "strides": [4, 4]}
        nodes.append(helper.make_node("AveragePool", ["image"], ["output1"], **pooling))
        outputs["output1"] = ("float32", ["N", 3, 8, 8])
    graph = make_model(nodes, {"image": ("float32", ["N", 3, 32, 32])}, outputs, weights)
    return write_detection_model(
        directory,
        "yolov8",
        graph,
        classes=2,
        extra_toml=f"{BATCHES}\n{extra_toml}",
        detection=f"min_score = 0.6\n{detection}",
        mean=128,
    )


def write_colour_segmenter(directory):
    """Write a segmentation model whose classes are the channels of its 32 × 32 input."""
    tensor = ("float32", ["N", 3, 32, 32])
    node = helper.make_node("Relu", ["image"], ["scores"])
    graph = make_model([node], {"image": tensor}, {"scores": tensor})
    extra_toml = f'precision = "fp32"\n{BATCHES}'
    return write_image_model(directory, graph, task="segmentation", extra_toml=extra_toml)


def list_tiles(width, height, size, overlap=0.2):
    def list_starts(length):
        return [*range(0, length - size, size - int(overlap * size)), max(0, length - size)]

    tile_width, tile_height = min(size, width), min(size, height)
    return [
        (x, y, tile_width, tile_height) for y in list_starts(height) for x in list_starts(width)
    ]


def compute_overlap(first, second):
    """Return the intersection of two boxes over the area of the smaller."""
    width = min(first[2], second[2]) - max(first[0], second[0])
    height = min(first[3], second[3]) - max(first[1], second[1])
    if width <= 0 or height <= 0:
        return 0
    return width * height / min((b[2] - b[0]) * (b[3] - b[1]) for b in (first, second))


def group_greedily(items, is_match):
    """Return groups of `items`, which are sorted. Each starts with the first item that remains."""
    groups = []
    for item in items:
        group = next((group for group in groups if is_match(group[0], item)), None)
        if group is None:
            groups.append(group := [])
        group.append(item)
    return groups
