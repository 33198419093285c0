"""A detector of red, green and blue squares, and pictures in which they move."""

import numpy as np
from onnx.helper import make_node

from tests.support.model_directories import make_model, write_detection_model
from tests.support.video_clips import HEIGHT, WIDTH

_SIDE = 32


def write_square_detector(directory):
    """Its candidate for each channel is the box of that channel's bright pixels."""
    rows, columns = np.divmod(np.arange(_SIDE**2), _SIDE)
    constants = {"threshold": 0.5, "gain": 10, "zero": 0, "one": 1, "tiny": 1e-3, "score": 0.9}
    constants |= {"xs": columns + 0.5, "ys": rows + 0.5, "ones": np.ones(_SIDE**2)}
    weights = {name: np.array(value, np.float32) for name, value in constants.items()}
    weights |= {name: weights[name][:, None] for name in ("xs", "ys", "ones")}
    weights |= {"shape": np.array([-1, 3, _SIDE**2]), "classes": 0.9 * np.eye(3, dtype="f4")}
    del weights["score"]
    steps = [
        ("Reshape", "image shape", "flat"),
        ("Sub", "flat threshold", "excess"),
        ("Mul", "excess gain", "scaled"),
        ("Clip", "scaled zero one", "mask"),
        ("MatMul", "mask ones", "count"),
        ("Add", "count tiny", "area"),
        ("MatMul", "mask xs", "x_sum"),
        ("MatMul", "mask ys", "y_sum"),
        ("Div", "x_sum area", "x"),
        ("Div", "y_sum area", "y"),
        ("Sqrt", "area", "side"),
        ("Clip", "count zero one", "is_present"),
        ("Mul", "is_present classes", "scores"),
    ]
    nodes = [make_node(op_type, inputs.split(), [output]) for op_type, inputs, output in steps]
    nodes.append(make_node("Concat", ["x", "y", "side", "side", "scores"], ["rows"], axis=2))
    nodes.append(make_node("Transpose", ["rows"], ["output0"], perm=[0, 2, 1]))
    inputs, outputs = {"image": ("f4", ["N", 3, _SIDE, _SIDE])}, {"output0": ("f4", ["N", 7, 3])}
    graph = make_model(nodes, inputs, outputs, weights)
    settings = {"detection": "min_score = 0.5", "extra_toml": "batch_sizes = [8]"}
    return write_detection_model(directory, "yolov8", graph, **settings)


def draw_squares(*squares):
    """Return a black picture with each square, which is a channel, left, top and side."""
    picture = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    for channel, left, top, side in squares:
        picture[top : top + side, left : left + side, channel] = 255
    return picture


def create_moving_squares(count):
    """Red moves right and green moves left. Blue stays still, and appears in frame 10."""
    return [
        draw_squares((0, 3 * n, 4, 48), (1, 200 - 3 * n, 72, 48), *[(2, 100, 138, 48)] * (n >= 10))
        for n in range(count)
    ]


def get_track_ids(result):
    return {detection.index: detection.track_id for detection in result.detections}
