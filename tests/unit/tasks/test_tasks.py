"""The task, outputs and shapes that are derived from a model's graph and model.toml."""

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

from framelane_server.graphs.inspection import get_dimensions, get_signature
from framelane_server.tasks.detection import DetectionConfig
from framelane_server.tasks.embedding import EmbeddingConfig
from tests.support.model_directories import (
    compute_graph_outputs,
    create_detector_graph,
    create_reshape_graph,
    make_model,
    write_detection_model,
    write_echo_model,
    write_embedding_model,
    write_image_model,
)
from tests.support.model_loading import get_load_error, load_model_from_path


def write_task_model(directory, task, outputs, extra_toml="", label_count=None):
    if label_count:
        (directory / "labels.txt").write_text("label\n" * label_count)
        extra_toml = f'labels = "labels.txt"\n{extra_toml}'
    return write_image_model(
        directory, create_reshape_graph(16, 16, outputs), task=task, extra_toml=extra_toml
    )


def test_classifier_settings_are_loaded(tmp_path):
    extra_toml = """queue_delay_ms = 1.5
        classification.activation = "sigmoid"
        tensor_names = { IMAGE = "INPUT", LOGITS = "OUTPUT" }"""
    model = load_model_from_path(
        write_echo_model(tmp_path, width=2, height=2, extra_toml=extra_toml)
    )
    assert model.info.task.activation == "sigmoid"
    assert model.info.tensor_names == {"IMAGE": "INPUT", "LOGITS": "OUTPUT"}
    assert model.queue_delay_seconds == 0.0015


def append_operators(graph, *operators):
    """Insert unary `operators` between the graph's first output and its producer."""
    name = graph.graph.output[0].name
    tensor_names = [f"step {index}" for index in range(len(operators))] + [name]
    (producer,) = (node for node in graph.graph.node if name in node.output)
    producer.output[0] = tensor_names[0]
    for operator, source, target in zip(operators, tensor_names, tensor_names[1:], strict=False):
        graph.graph.node.append(make_node(operator, [source], [target]))
    return graph


def write_classifier(directory, classes, *operators, extra_toml=""):
    graph = append_operators(create_reshape_graph(4, 4, {"y": (classes,)}), *operators)
    return write_image_model(directory, graph, extra_toml=extra_toml)


@pytest.mark.parametrize(
    ("classes", "operators", "activation"),
    [
        (3, [], "softmax"),
        (3, ["LogSoftmax"], "softmax"),
        (3, ["Sigmoid", "Log"], "softmax"),
        (3, ["Softmax"], "none"),
        (3, ["Softmax", "Flatten", "Identity"], "none"),
        (3, ["Sigmoid"], "none"),
        (1, [], "sigmoid"),
        (1, ["Sigmoid"], "none"),
    ],
)
def test_the_default_activation_is_derived_from_the_graph(tmp_path, classes, operators, activation):
    assert (
        load_model_from_path(write_classifier(tmp_path, classes, *operators)).info.task.activation
        == activation
    )


@pytest.mark.parametrize(
    ("classes", "operators", "activation", "message"),
    [
        (1, [], "softmax", "the softmax of one value is 1"),
        (3, ["Softmax"], "softmax", 'must be "none": the graph ends in'),
        (3, ["Sigmoid"], "sigmoid", 'must be "none": the graph ends in'),
    ],
)
def test_an_activation_that_would_corrupt_the_scores_is_rejected(
    tmp_path, classes, operators, activation, message
):
    extra_toml = f'classification.activation = "{activation}"'
    assert message in get_load_error(
        write_classifier(tmp_path, classes, *operators, extra_toml=extra_toml)
    )


def test_a_detector_graph_with_post_processing_is_rejected(tmp_path):
    graph = append_operators(create_detector_graph("detr"), "Softmax")
    assert "goes on to process logits" in get_load_error(
        write_detection_model(tmp_path, "detr", graph)
    )
    graph = create_reshape_graph(16, 16, {"all": (20, 6)})
    assert load_model_from_path(
        write_detection_model(tmp_path, "yolov5", graph, classes=1)
    ).info.labels == ("class 0",)
    graph.graph.node.append(make_node("TopK", ["all", "k"], ["best", "indices"], axis=1))
    graph.graph.initializer.append(onnx.numpy_helper.from_array(np.array([20]), "k"))
    graph.graph.output[0].name = "best"
    assert "goes on to process best" in get_load_error(
        write_detection_model(tmp_path, "yolov5", graph, classes=1)
    )


@pytest.mark.parametrize(("pooling", "size"), [("none", 48), ("first", 8), ("spatial_mean", 8)])
def test_the_embedding_size_is_derived_from_the_pooling(tmp_path, pooling, size):
    info = load_model_from_path(write_embedding_model(tmp_path, pooling, normalise=True)).info
    assert (info.task.size, info.task.config, info.labels) == (
        size,
        EmbeddingConfig(pooling=pooling, normalise=True),
        (),
    )


@pytest.mark.parametrize("layout", ["detr", "detr_sigmoid", "yolov5", "yolov8"])
def test_detector_settings_are_loaded(tmp_path, layout):
    info = load_model_from_path(
        write_detection_model(tmp_path, layout, detection="min_score = 0\nmax_detections = 7")
    ).info
    assert info.task.config == DetectionConfig(layout=layout, min_score=0, max_detections=7)
    assert len(info.labels) == 3


def test_detr_outputs_are_identified_by_shape(tmp_path):
    outputs = {"boxes": (6, 4), "logits": (6, 3)}
    model = load_model_from_path(
        write_task_model(tmp_path, "detection", outputs, 'detection.layout = "detr"', label_count=2)
    )
    assert [spec.name for spec in model.info.outputs] == ["logits", "boxes"]
    assert get_signature(model.network.graph) == (model.info.inputs, model.info.outputs)


def test_unselected_outputs_are_not_computed(tmp_path):
    outputs = {"tokens": (6, 4), "pooled": (3,)}
    model = load_model_from_path(
        write_task_model(tmp_path, "embedding", outputs, 'outputs = ["pooled"]')
    )
    assert "tokens" not in {name for node in model.network.graph.node for name in node.output}
    (pooled,) = compute_graph_outputs(
        model.network, np.arange(768, dtype="f4").reshape(1, 16, 16, 3)
    )
    assert pooled.tolist() == [[24, 25, 26]]


@pytest.mark.parametrize(
    ("task", "outputs", "extra_toml", "label_count", "message"),
    [
        ("classification", {"a": (3,), "b": (3,)}, "", 0, 'as in outputs = ["a"]'),
        ("classification", {"a": (3,)}, 'outputs = ["b"]', 0, "has no output b, only a"),
        ("classification", {"a": (3,)}, "classification.activaton = 1", 0, "nearest is activation"),
        ("classification", {"a": (3,)}, "[embedding]", 0, "applies when task is embedding"),
        ("classification", {"a": (3,)}, "max_batch_size = 2", 0, "applies when task is tensors"),
        ("classification", {"a": (3,)}, 'tensor_names.image = "x"', 0, "the nearest is IMAGE"),
        ("classification", {"a": (3,)}, 'tensor_names.LOGITS = "SCORES"', 0, "no other output"),
        ("classification", {"a": (3,)}, "build.profiles = [{}]", 0, "when task is tensors"),
        ("classification", {"a": (3,)}, "queue_delay_ms = -1", 0, "must be from 0 to 60000"),
        ("classification", {"a": (3,)}, 'versions = "latest"', 0, 'versions must be "all"'),
        ("embedding", {"a": (3,)}, "", 3, "labels applies when task is classification or"),
        ("embedding", {"a": (3, 4)}, "", 0, 'pooling must be "first" or "mean" for a'),
        ("embedding", {"a": (3,)}, 'embedding.pooling = "mean"', 0, 'must be "none" for'),
        ("embedding", {"a": (3,)}, "embedding.normalize = true", 0, "nearest is normalise"),
        ("detection", {"a": (20, 8)}, "", 3, "layout is missing: choose from detr,"),
        ("detection", {"a": (20, 8)}, 'detection.layout = "yolov5"', 0, "labels is missing"),
        ("detection", {"a": (20, 8)}, 'detection.layout = "yolov8"', 3, "has 16 classes if its"),
        ("detection", {"a": (20, 5)}, 'detection.layout = "yolov5"', 1, "5 + classes), not a"),
        ("detection", {"a": (20, 8)}, 'detection.layout = "detr"', 7, "is detr, which reads"),
        ("detection", {"a": (9, 4), "b": (9, 4)}, 'detection.layout = "detr"', 3, "either of"),
        ("detection", {"a": (9, 3), "b": (8, 4)}, 'detection.layout = "detr"', 2, "which reads"),
        ("detection", {"a": (9, 3), "b": (9, 4)}, 'detection.layout = "detr"', 3, "has 2 classes"),
    ],
)
def test_an_ambiguous_or_inconsistent_task_is_rejected(
    tmp_path, task, outputs, extra_toml, label_count, message
):
    assert message in get_load_error(
        write_task_model(tmp_path, task, outputs, extra_toml, label_count)
    )


def test_outputs_are_reordered_if_their_shapes_identify_them(tmp_path):
    extra_toml = 'outputs = ["boxes", "logits"]\ndetection.layout = "detr"'
    directory = write_task_model(
        tmp_path, "detection", {"logits": (6, 3), "boxes": (6, 4)}, extra_toml, label_count=2
    )
    assert [spec.name for spec in load_model_from_path(directory).info.outputs] == [
        "logits",
        "boxes",
    ]


@pytest.mark.parametrize("batch_dimension", [1, "N"])
def test_a_batch_size_of_one_is_detected_inside_the_graph(tmp_path, batch_dimension):
    graph = make_model(
        [make_node("Reshape", ["image", "shape"], ["y"])],
        {"image": ("float32", [batch_dimension, 3, 2, 4])},
        {"y": ("float32", [batch_dimension, 24])},
        {"shape": np.array([1, -1])},
    )
    model = load_model_from_path(write_image_model(tmp_path, graph))
    assert model.info.outputs[0].shape == (-1, 24)
    assert get_dimensions(model.network.graph.input[0]) == [1, 3, 2, 4]


def test_dimensions_that_the_graph_computes_are_inferred(tmp_path):
    # As in a YOLO exported with a dynamic height and width: the split is computed from a shape.
    nodes = [
        make_node("Shape", ["image"], ["width"], start=3),
        make_node("Div", ["width", "two"], ["half"]),
        make_node("Slice", ["image", "zero", "half", "three"], ["left"]),
        make_node("Shape", ["left"], ["sizes"], start=1),
        make_node("ReduceProd", ["sizes"], ["size"]),
        make_node("Concat", ["zero", "size"], ["shape"], axis=0),
        make_node("Reshape", ["left", "shape"], ["y"]),
    ]
    constants = {"zero": np.array([0]), "two": np.array([2]), "three": np.array([3])}
    image, y = ("float32", ["n", 3, "h", "w"]), ("float32", ["n", "k"])
    graph = make_model(nodes, {"image": image}, {"y": y}, constants)
    model = load_model_from_path(write_image_model(tmp_path, graph, width=10, height=4))
    assert (model.info.outputs[0].shape, model.batch_sizes) == ((-1, 60), None)
    assert compute_graph_outputs(model.network, np.ones((2, 3, 4, 10), "f4"))[0].shape == (2, 60)
