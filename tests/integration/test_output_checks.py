"""A task's config is checked against the network's outputs for the verification images."""

import numpy as np
import pytest
from onnx import helper

from framelane import Client
from framelane_server.backends.output_checks import check_plan_outputs, resolve_outputs
from framelane_server.common.errors import ModelError
from tests.support.harness import Server
from tests.support.model_directories import make_model, write_detection_model, write_image_model
from tests.support.model_loading import get_load_error, load_model_from_path

INPUT_SIZE = 64
CELLS = np.array(
    [(x, y, s) for s in (8, 16, 32) for y, x in np.ndindex(INPUT_SIZE // s, INPUT_SIZE // s)]
)
RANDOM = np.random.default_rng(0)
FINAL_OPERATORS = {
    "logits": [("Identity", "logits")],
    "softmax": [("Exp", "logits"), ("ReduceSum", "0", "axes"), ("Div", "0", "1")],
    "sigmoid": [("Neg", "logits"), ("Exp", "0"), ("Add", "1", "one"), ("Reciprocal", "2")],
    "hard_sigmoid": [("HardSigmoid", "logits")],
    "log_softmax": [("LogSoftmax", "logits"), ("Exp", "0")],
}


def write_classifier(directory, variant, extra_toml="", std=51):
    """Write a classifier whose logits are channel means, followed by `FINAL_OPERATORS[variant]`."""
    nodes = [helper.make_node("ReduceMean", ["image"], ["logits"], axes=[2, 3], keepdims=0)]
    for index, (operator, *inputs) in enumerate(FINAL_OPERATORS[variant]):
        nodes.append(helper.make_node(operator, inputs, [str(index)]))
    nodes[-1].output[0] = "scores"
    tensors = {"image": ("f4", ["N", 3, 8, 8])}, {"scores": ("f4", ["N", 3])}
    graph = make_model(nodes, *tensors, {"axes": np.array([1]), "one": np.float32(1)})
    return write_image_model(directory, graph, extra_toml=extra_toml, std=std)


def write_detector(directory, layout, *outputs, classes=2):
    """Write a detector that returns the arrays in `outputs` for every image."""
    names = [f"output{index}" for index in range(len(outputs))]
    nodes = [
        helper.make_node("ReduceMean", ["image"], ["mean"], keepdims=0),
        helper.make_node("Mul", ["mean", "zero"], ["zeros"]),
        *(helper.make_node("Add", ["zeros", f"{name}/rows"], [name]) for name in names),
    ]
    arrays = dict(zip(names, (np.float32([output]) for output in outputs), strict=True))
    graph = make_model(
        nodes,
        {"image": ("f4", [1, 3, INPUT_SIZE, INPUT_SIZE])},
        {name: ("f4", array.shape) for name, array in arrays.items()},
        {"zero": np.float32(0)} | {f"{name}/rows": array for name, array in arrays.items()},
    )
    return write_detection_model(directory, layout, graph, classes=classes)


def load_and_resolve(directory):
    return resolve_outputs(load_model_from_path(directory), directory.parent / "cache")


def create_yolox_rows():
    rows = np.zeros((len(CELLS), 7))
    rows[36] = 0.5, 0.5, np.log(4), np.log(4), 0.9, 1, 0
    return rows


def create_yolov8_rows(*extra_columns):
    """Return a box around each cell, with two scores near 0, as for a background."""
    centres, sizes = (CELLS[:, :2] + 0.5) * CELLS[:, 2:], CELLS[:, [2, 2]] * 2
    return np.column_stack([centres, sizes, RANDOM.random((len(CELLS), 2)) / 1000, *extra_columns])


def convert_to_corners(rows):
    centres, half_sizes = rows[:, :2], rows[:, 2:4] / 2
    return np.hstack([centres - half_sizes, centres + half_sizes, rows[:, 4:]])


END_TO_END_ROWS = np.array([[8, 8, 40, 40, 0.9, 1], [0, 0, 0, 0, 0, 0]])
LOGITS, FRACTIONS = RANDOM.normal(0, 3, (60, 3)), RANDOM.random((60, 4))
PROBABILITIES = np.exp(LOGITS) / np.exp(LOGITS).sum(axis=1, keepdims=True)


@pytest.mark.parametrize(
    ("variant", "std", "activation"),
    [
        ("logits", 51, "softmax"),
        ("logits", 255, "softmax"),  # They lie between 0 and 1, but only for these inputs.
        ("softmax", 51, "none"),
        ("log_softmax", 51, "none"),
        ("sigmoid", 51, "none"),
        ("hard_sigmoid", 51, "none"),
    ],
)
def test_the_default_activation_is_derived_from_the_values(tmp_path, variant, std, activation):
    directory = write_classifier(tmp_path / "net", variant, std=std)
    assert [load_and_resolve(directory).info.task.activation for _ in range(2)] == [activation] * 2


def test_a_configured_softmax_is_not_applied_to_probabilities(tmp_path, caplog):
    """`framelane build --output` of release 0.1.0 wrote this setting for such a graph."""
    directory = write_classifier(
        tmp_path / "net", "softmax", 'classification.activation = "softmax"'
    )
    assert load_and_resolve(directory).info.task.activation == "none"
    assert "the output scores holds probabilities that sum to 1" in caplog.text
    with pytest.raises(ModelError, match='need activation = "none"'):
        check_plan_outputs(load_model_from_path(directory).info, [[row] for row in PROBABILITIES])


@pytest.mark.parametrize(
    ("layout", "outputs", "classes", "message"),
    [
        ("yolov5", [create_yolox_rows()], 2, 'not pixels of a 64x64 input: use layout = "yolox"'),
        ("yolox", [create_yolov8_rows(np.zeros(84))], 2, 'use layout = "yolov5"'),
        ("yolox", [create_yolox_rows()[:83]], 2, "one row for each cell"),
        ("yolov8", [create_yolov8_rows().T / INPUT_SIZE], 2, "not pixels"),
        ("yolov8", [convert_to_corners(create_yolov8_rows()).T], 2, "are corners"),
        ("yolov8", [create_yolov8_rows(np.zeros(84)).T], 2, "oriented boxes, masks or keypoints"),
        ("yolov8", [create_yolov8_rows(np.linspace(-0.7, 2.3, 84)).T], 3, "from -0.7 to 2.3"),
        ("yolov8", [create_yolov8_rows(np.full(84, np.pi / 4)).T], 3, "angle of an oriented box"),
        ("end_to_end", [END_TO_END_ROWS], 1, "class index 1, and there are 1 labels"),
        ("end_to_end", [END_TO_END_ROWS[:, [0, 1, 2, 3, 5, 4]]], 2, "and a class index"),
        ("end_to_end", [END_TO_END_ROWS[:, [2, 3, 0, 1, 4, 5]]], 2, "not left, top"),
        ("end_to_end", [END_TO_END_ROWS / ([INPUT_SIZE] * 4 + [1, 1])], 2, "not pixels"),
        ("end_to_end", [create_yolox_rows()], 2, "(batch, boxes, 6)"),
        ("detr", [PROBABILITIES, FRACTIONS], 2, "holds probabilities, not logits"),
        ("detr", [LOGITS, FRACTIONS * INPUT_SIZE], 2, "holds pixels"),
        ("detr", [LOGITS, convert_to_corners(FRACTIONS)], 2, "are corners"),
    ],
)
def test_values_that_contradict_the_layout_are_rejected(
    tmp_path, layout, outputs, classes, message
):
    directory = write_detector(tmp_path / "net", layout, *outputs, classes=classes)
    assert message in get_load_error(directory, load_and_resolve)


def test_each_form_of_output_is_served(tmp_path, device):
    write_classifier(tmp_path / "decomposed", "softmax")
    node = helper.make_node("GlobalAveragePool", ["image"], ["logits"])
    graph = make_model([node], {"image": ("f4", [1, 3, 8, 8])}, {"logits": ("f4", [1, 3, 1, 1])})
    write_image_model(tmp_path / "pooled", graph, std=51)
    write_detector(tmp_path / "yolox", "yolox", create_yolox_rows())
    write_detector(tmp_path / "end_to_end", "end_to_end", END_TO_END_ROWS)
    red = np.full((INPUT_SIZE, INPUT_SIZE, 3), (255, 0, 0), np.uint8)
    options = "--frontends", 0, "--lanes", 1
    with Server(tmp_path, *options, device=device) as server, Client(server.address) as client:
        for name in ("decomposed", "pooled"):
            top_class = client.infer([red], name)[0].classes[0]
            assert (top_class.index, top_class.score) == (0, pytest.approx(0.9867, abs=1e-3))
        for name, box in (("yolox", (20, 20, 52, 52)), ("end_to_end", (8, 8, 40, 40))):
            (detection,) = client.infer([red], name)[0].detections
            assert (*detection.box, detection.score) == pytest.approx((*box, 0.9), abs=0.05)
