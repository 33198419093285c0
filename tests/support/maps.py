"""Tiny models that return maps, and references for them that share no code with the server."""

import cv2
import numpy as np
from onnx import helper

from tests.support.model_directories import make_model, write_image_model

INPUT_WIDTH, INPUT_HEIGHT = 48, 32


def create_weights(channel_count):
    weights = np.random.default_rng(channel_count).normal(size=(channel_count, 3))
    # With equal norms, every class is the best for some colour.
    return (weights / np.linalg.norm(weights, axis=1, keepdims=True)).astype(np.float32)


def write_map_model(
    directory, task, channel_count, *, stride=1, last_node=None, top_level="", table="", **settings
):
    """Write a model that maps each pixel's RGB, less 128, through `create_weights`.

    It averages `stride` × `stride` cells, and then runs `last_node`: an operator and attributes.
    """
    operator, attributes = last_node or ("Identity", {})
    window = {"kernel_shape": [stride] * 2, "strides": [stride] * 2}
    nodes = [
        helper.make_node("AveragePool", ["image"], ["pooled"], **window),
        helper.make_node("Conv", ["pooled", "weights"], ["channels"]),
        helper.make_node(operator, ["channels"], ["map"], **attributes),
    ]
    dtype = "int64" if operator == "ArgMax" else "float32"
    graph = make_model(
        nodes,
        {"image": ("float32", ["N", 3, INPUT_HEIGHT, INPUT_WIDTH])},
        {"map": (dtype, ["N", None, None, None])},
        {"weights": create_weights(channel_count)[..., None, None]},
    )
    extra_toml = f'precision = "fp32"\nlanes = 1\nbatch_sizes = [4]\n{top_level}\n[{task}]\n{table}'
    return write_image_model(
        directory, graph, task=task, extra_toml=extra_toml, mean=128, **settings
    )


def resize_channels(channels, width, height, interpolation=cv2.INTER_LINEAR):
    """OpenCV's filters equal PyTorch's with `align_corners=False`."""
    return np.stack([cv2.resize(c, (width, height), None, 0, 0, interpolation) for c in channels])


def resize_aligned(plane, width, height):
    """Resize bilinearly, as PyTorch does with `align_corners=True`."""
    for size in (width, height):
        old = np.arange(plane.shape[1])
        plane = np.stack([np.interp(np.linspace(0, old[-1], size), old, row) for row in plane], 1)
    return plane
