"""Loads model directories, and validates their `model.toml` against the graph."""

import dataclasses
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

from framelane_server.frames.preprocess import Preprocess
from tests.support.model_directories import (
    create_detector_graph,
    create_dynamic_shape_graph,
    create_reshape_graph,
    make_model,
    run_graph,
    write_detection_model,
    write_echo_model,
    write_image_model,
    write_tensor_model,
)
from tests.support.model_loading import get_load_error, load_model_from_path

DOCS_PATH = Path(__file__).parents[3] / "docs" / "guides" / "serve-your-model.md"


def create_flatten_graph(*shape, dtype="float32", **other_inputs):
    inputs = other_inputs | {"image": (dtype, list(shape))}
    return make_model([make_node("Flatten", ["image"], ["y"])], inputs, {"y": (dtype, ["n", "k"])})


def get_shapes(values):
    return [[d.dim_param or d.dim_value for d in v.type.tensor_type.shape.dim] for v in values]


def test_defaults(tmp_path):
    model = load_model_from_path(write_image_model(tmp_path, create_flatten_graph("n", 3, 2, 4)))
    assert (model.precision, model.batch_sizes, model.lanes) == ("auto", None, None)
    assert model.info.labels == tuple(map(str, range(24)))
    assert dataclasses.asdict(model.info.preprocess) == dataclasses.asdict(
        Preprocess(width=4, height=2)
    )


@pytest.mark.parametrize("precision", ["auto", "fp16", "fp32"])
def test_top_level_settings(tmp_path, precision):
    extra_toml = f'precision = "{precision}"\nbatch_sizes = [8, 1, 4]\nlanes = 2'
    model = load_model_from_path(
        write_echo_model(tmp_path, width=2, height=2, extra_toml=extra_toml)
    )
    assert (model.precision, model.batch_sizes, model.lanes) == (precision, (1, 4, 8), 2)


@pytest.mark.parametrize(
    "settings",
    [
        {"fit": "crop", "shortest_side": 4, "crop_rounding": "nearest"},
        {"fit": "letterbox", "anchor": "top_left", "pad_value": 114},
        {"fit": "pad", "shortest_side": 2, "longest_side": 4, "mask": True},
        {"interpolation": "bicubic", "resizer": "opencv", "channels": "bgr"},
        {"layout": "interleaved", "dtype": "uint8", "channels": "grey"},
        {"dtype": "float16", "scale": 0.5, "mean": (-1, 2, 3), "std": (4, 5, 6)},
    ],
    ids=str,
)
def test_preprocess_settings(tmp_path, settings):
    preprocess = load_model_from_path(
        write_echo_model(tmp_path, width=4, height=2, **settings)
    ).info.preprocess
    expected = {key: value for key, value in settings.items() if key != "mask"}
    assert {key: getattr(preprocess, key) for key in expected} == expected


def test_the_documented_example_loads(tmp_path):
    write_image_model(tmp_path, create_flatten_graph("n", 3, 224, 224))
    (tmp_path / "model.toml").write_text(
        re.search(r"```toml\n(.*?)```", DOCS_PATH.read_text(), re.S)[1]
    )
    (tmp_path / "labels.txt").write_text("label\n" * 3 * 224 * 224)
    assert load_model_from_path(tmp_path).info.preprocess.compute_placement(500, 375) == (
        341,
        256,
        -58,
        -16,
    )


def test_the_other_documented_examples_load(tmp_path):
    _, yolo, tensors = re.findall(r"```toml\n(.*?)```", DOCS_PATH.read_text(), re.S)
    graph = create_detector_graph("yolov8", width=640, height=640, candidates=1)
    (write_detection_model(tmp_path, "yolov8", graph) / "model.toml").write_text(yolo)
    assert load_model_from_path(tmp_path).info.task.config.layout == "yolov8"
    (write_tensor_model(tmp_path, create_dynamic_shape_graph()) / "model.toml").write_text(tensors)
    assert load_model_from_path(tmp_path).info.output_labels["means"][0] == "class 0"


@pytest.mark.parametrize(
    ("shape", "configured", "expected"),
    [
        ((3, 2, 4), {}, ("planar", "rgb", 4, 2)),
        ((2, 4, 1), {}, ("interleaved", "grey", 4, 2)),
        (("h", "w", 3), {"width": 4, "height": 2}, ("interleaved", "rgb", 4, 2)),
        ((3, -1, -1), {"width": 4, "height": 2}, ("planar", "rgb", 4, 2)),
        (("c", 2, 4), {}, ("planar", "rgb", 4, 2)),
        ((3, 2, 3), {"layout": "interleaved"}, ("interleaved", "rgb", 2, 3)),
    ],
)
def test_preprocess_is_inferred_from_the_graph(tmp_path, shape, configured, expected):
    model = load_model_from_path(
        write_image_model(tmp_path, create_flatten_graph(-1, *shape), **configured)
    )
    actual = model.info.preprocess
    assert (actual.layout, actual.channels, actual.width, actual.height) == expected
    assert get_shapes(model.network.graph.input) == [["N", *actual.shape]]
    assert get_shapes(model.network.graph.output) == [["N", np.prod(actual.shape)]]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"interpolaton": "bicubic"},
            "interpolaton is not a setting; the nearest is interpolation",
        ),
        ({"fit": None}, "fit is missing"),
        ({"mean": None}, "mean is missing"),
        ({"std": None}, "std is missing"),
        ({"fit": "fill"}, 'fit must be "crop" or "letterbox" or "pad" or "stretch", not "fill"'),
        ({"width": 5}, "width contradicts"),
        ({"height": True}, "height must be an integer from 1 to 16384, not true"),
        ({"layout": "interleaved"}, "layout contradicts"),
        ({"channels": "grey"}, "channels contradicts"),
        ({"dtype": "uint8"}, "dtype contradicts"),
        ({"fit": "crop"}, "shortest_side is missing"),
        ({"fit": "crop", "shortest_side": 3}, "shortest_side must be at least 4"),
        (
            {"fit": "crop", "shortest_side": 10**6},
            "shortest_side must be an integer from 1 to 16384",
        ),
        ({"fit": "pad", "shortest_side": 2}, "longest_side is missing"),
        ({"fit": "pad", "shortest_side": 2, "longest_side": 1}, "longest_side must be at least"),
        ({"anchor": "centre"}, "anchor applies when fit is letterbox, and fit is stretch"),
        ({"fit": "letterbox", "pad_value": 256}, "pad_value must be from 0 to 255"),
        ({"mean": [1, 2]}, "mean must be a finite number or a list of 3"),
        ({"mean": -65536}, "mean must be from -65535 to 65535"),
        ({"mean": 65536}, "mean must be from -65535 to 65535"),
        ({"std": [1, 0, 1]}, "std must be above 0"),
        ({"scale": 0}, "scale must not be 0"),
        ({"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}, "mean and std look meant"),
        ({"mean": 0.5, "std": 0.5, "scale": 1 / 255}, "mean and std look meant"),
        ({"mean_image": np.zeros((2, 4, 3)), "mean": 0}, "mean_image replaces mean"),
        ({"mean_image": np.zeros((3, 2, 4))}, "mean_image must be numbers of shape"),
        ({"mean_image": np.full((2, 4, 3), np.nan)}, "mean_image must be from 0 to 255"),
        ({"mean_image": np.zeros((2, 4, 3), object)}, "mean_image is not a .npy file of numbers"),
    ],
)
def test_invalid_preprocess_settings_are_rejected(tmp_path, settings, message):
    write_image_model(tmp_path, create_flatten_graph("n", 3, 2, 4), **settings)
    assert f"model.toml: preprocess.{message}" in get_load_error(tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "format is missing"),
        ("format = 2\nnew_key = 1", "format is 2, and this version reads up to 1"),
        ('format = "1"', "format must be a positive integer"),
        ("format = 1", "preprocess is missing"),
        ("format = 1\n[preproces]", "the nearest is preprocess"),
        ("format = 1\nbatch_size = 4", "the nearest is batch_sizes"),
        ("format = 1\nbatch_sizes = []", "batch_sizes must be a list"),
        ("format = 1\nlanes = 0", "lanes must be an integer from 1 to 256, not 0"),
        ('format = 1\ntask = "detect"', 'task must be "classification" or'),
        ('format = 1\nprecision = "int4"', 'precision must be "auto" or "fp16" or "fp32"'),
        ('format = 1\noutputs = ["a", "a"]', "outputs must be free of duplicates"),
        ("format = 1\nbatch_sizes = [65537]", "batch_sizes must be at most 65536"),
        ("format = ", "model.toml is not valid TOML"),
    ],
)
def test_invalid_top_level_settings_are_rejected(tmp_path, text, message):
    (write_echo_model(tmp_path, width=2, height=2) / "model.toml").write_text(text)
    assert message in get_load_error(tmp_path)


def test_a_uint8_input_cannot_be_normalised(tmp_path):
    assert "uint8 input" in get_load_error(
        write_echo_model(tmp_path, width=2, height=2, dtype="uint8", std=255)
    )


def test_a_mean_image_becomes_contiguous_float32(tmp_path):
    mean = np.asfortranarray(np.arange(24.0).reshape(2, 4, 3))
    actual = load_model_from_path(
        write_echo_model(tmp_path, width=4, height=2, mean_image=mean)
    ).info.preprocess.get_means()
    np.testing.assert_array_equal(actual, mean.astype(np.float32), strict=True)
    assert actual.flags.c_contiguous


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("ending", ["", "\n", "\n\n \n"])
def test_text_files_accept_a_bom_and_any_line_ending(tmp_path, encoding, newline, ending):
    settings = (
        write_echo_model(tmp_path, width=1, height=1, extra_toml='labels = "labels.txt"')
        / "model.toml"
    )
    settings.write_text(settings.read_text(), encoding, newline=newline)
    (tmp_path / "labels.txt").write_text(f"café\nsea lion\n猫{ending}", encoding, newline=newline)
    assert load_model_from_path(tmp_path).info.labels == ("café", "sea lion", "猫")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("labels.txt", b"a\nb\n", "labels.txt has 2 labels, but model.onnx has 3 classes"),
        ("labels.txt", b"a\nb\ncaf\xe9\n", "labels.txt is not UTF-8"),
        ("labels.txt", "a\nb\nc\n".encode("utf-16"), "labels.txt is not UTF-8: it is UTF-16"),
        ("labels.txt", "a\nb\nc".encode("utf-16-le"), "labels.txt is not UTF-8 text"),
        ("other.txt", b"", "labels names other.txt, which is missing"),
        ("../labels.txt", b"", "labels must be a path inside the model directory"),
    ],
)
def test_invalid_label_files_are_rejected(tmp_path, name, content, message):
    write_echo_model(tmp_path, width=1, height=1, extra_toml=f'labels = "{name}"')
    (tmp_path / "labels.txt").write_bytes(content)
    assert message in get_load_error(tmp_path)


def test_the_image_becomes_the_first_input_and_the_output_float32(tmp_path):
    graph = create_flatten_graph("n", 3, 2, 4, dtype="float16", mask=("int64", ["n", "h", "w"]))
    loaded = load_model_from_path(write_image_model(tmp_path, graph)).network
    onnx.checker.check_model(loaded, full_check=True)
    assert get_shapes(loaded.graph.input) == [["N", 3, 2, 4], ["N", 2, 4]]
    image = np.arange(24, dtype=np.float16).reshape(1, 3, 2, 4)
    logits = run_graph(loaded, image, np.ones((1, 2, 4), np.int64))
    np.testing.assert_array_equal(logits, np.arange(24, dtype=np.float32)[None], strict=True)


def create_linear_graph():
    nodes = [make_node("Flatten", ["image"], ["flat"]), make_node("MatMul", ["flat", "w"], ["y"])]
    inputs = {"w": ("float32", [24, 5]), "image": ("float32", ["n", 3, "h", "w"])}
    weights = {"w": np.ones((24, 5), np.float32)}
    return make_model(nodes, inputs, {"y": ("float32", ["n", 5])}, weights)


def test_external_weights_that_are_also_listed_as_inputs(tmp_path):
    write_image_model(tmp_path, create_linear_graph(), width=4, height=2)
    path = tmp_path / "model.onnx"
    onnx.save(
        create_linear_graph(), path, save_as_external_data=True, location="data", size_threshold=0
    )
    graph = load_model_from_path(tmp_path).network
    (tmp_path / "data").unlink()
    assert run_graph(graph, np.ones((1, 3, 2, 4), np.float32)).tolist() == [[24] * 5]
    assert "model.onnx cannot be loaded" in get_load_error(tmp_path)


def test_an_input_size_that_fails_shape_inference_is_rejected(tmp_path):
    write_image_model(tmp_path, create_linear_graph(), width=4, height=4)
    assert "fails shape inference for image (float32[?, 3, 4, 4])" in get_load_error(tmp_path)


def create_single_node_graph(op_type, outputs, **attributes):
    node = make_node(op_type, ["image"], list(outputs), **attributes)
    return make_model([node], {"image": ("float32", ["n", 3, 2, 4])}, outputs)


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (create_flatten_graph("n", 2, 4), "must accept an image of 4 dimensions"),
        (create_flatten_graph("n", 3, 2, 4, sizes=("int64", ["n", 2])), "sizes (int64[?, 2])"),
        (
            create_flatten_graph("n", 3, 2, 4, mask=("bool", ["n", 4, 4])),
            "makes each sample (2, 4)",
        ),
        (create_flatten_graph("n", 3, 2, 4, dtype="int32"), "float32, float16 or uint8 image"),
        (create_flatten_graph("n", 4, 8, 8), "no axis of 1 or 3 channels"),
        (create_flatten_graph("n", 3, 8, 3), "layout must be set"),
        (create_flatten_graph("n", 3, "h", "w"), "width must be set"),
        (
            create_single_node_graph("Relu", {"y": ("float32", [None] * 4)}),
            "must return (batch, classes)",
        ),
        (
            create_single_node_graph("Split", dict.fromkeys("ab", ("float32", [None] * 4)), axis=2),
            "one output",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsupported_graphs_are_rejected(tmp_path, graph, message):
    assert message in get_load_error(write_image_model(tmp_path, graph))


@pytest.mark.parametrize("content", [b"", b"version 1 of a large-file pointer\n"])
def test_a_corrupt_or_missing_graph_is_rejected(tmp_path, content):
    path = write_echo_model(tmp_path, width=2, height=2) / "model.onnx"
    path.write_bytes(content)
    assert "model.onnx cannot be loaded" in get_load_error(tmp_path)
    path.unlink()
    assert "model.onnx is missing" in get_load_error(tmp_path)


GENERIC_KEYS = 'boxes = "a"\nscores = "b"\nbox_format = "centre"\nbox_units = "pixels"\n'


@pytest.mark.parametrize(
    ("layout", "table", "message"),
    [
        ("generic", "", "detection.boxes is missing, and the generic layout guesses nothing"),
        ("generic", GENERIC_KEYS + 'keypoints = "c"', "detection.keypoint_shape is missing"),
        ("generic", GENERIC_KEYS + 'classes = "b"', "must name an output of its own"),
        ("generic", GENERIC_KEYS + 'classes = "c"', "which reads boxes of (batch, boxes, 4)"),
        ("generic", GENERIC_KEYS + "oriented = true", "or 5 if oriented"),
        ("generic", GENERIC_KEYS + "class_agnostic = true", "applies only with max_overlap"),
        ("generic", GENERIC_KEYS + "masks = true", "masks applies to yolov5, yolov8, end_to_end"),
        ("yolov8", "masks = true\noriented = true", "masks cannot be combined with oriented"),
        ("yolov8", 'oriented = true\nbox_format = "corners"', "needs boxes that are a centre"),
        ("yolov8", "keypoint_shape = [17, 4]", "must be [count, 2] or [count, 3]"),
    ],
)
def test_inconsistent_detection_settings_are_rejected(tmp_path, layout, table, message):
    graph = create_reshape_graph(16, 16, {"a": (9, 4), "b": (9, 3), "c": (9, 6)})
    assert message in get_load_error(
        write_detection_model(tmp_path, layout, graph, detection=table)
    )


def test_an_input_other_than_the_image_can_be_bound_to_a_constant(tmp_path):
    """The graph scales its boxes by the image's size, as the RT-DETR authors' export does."""
    graph = create_reshape_graph(4, 4, {"fractions": (3, 4), "scores": (3,)})
    graph.graph.input.append(
        onnx.helper.make_tensor_value_info("sizes", onnx.TensorProto.INT64, ["N", 2])
    )
    graph.graph.output[0].name = "boxes"
    graph.graph.initializer.append(onnx.numpy_helper.from_array(np.array([1]), "axis"))
    graph.graph.node.extend(
        [
            onnx.helper.make_node("Concat", ["sizes", "sizes"], ["edges"], axis=1),
            onnx.helper.make_node("Unsqueeze", ["edges", "axis"], ["integer_gains"]),
            onnx.helper.make_node("Cast", ["integer_gains"], ["gains"], to=onnx.TensorProto.FLOAT),
            onnx.helper.make_node("Mul", ["fractions", "gains"], ["boxes"]),
        ]
    )

    def write_model(constants):
        table = GENERIC_KEYS.replace('"a"', '"boxes"').replace('"b"', '"scores"')
        extra_toml = f"constant_inputs = {{ {constants} }}"
        return write_detection_model(
            tmp_path, "generic", graph, classes=1, detection=table, extra_toml=extra_toml
        )

    network = load_model_from_path(write_model("sizes = [[2, 3]]")).network
    assert run_graph(network, np.ones((2, 4, 4, 3), "f4")).tolist() == [[[2, 3, 2, 3]] * 3] * 2
    assert "any other input in [constant_inputs]" in get_load_error(write_model(""))
    assert "the nearest is sizes" in get_load_error(write_model("size = 1"))
    for value in ("[1, 1]", "[[0.5, 1]]", '[["1", "1"]]', "[[1], [1, 2]]", "{}"):
        assert "must be a value for sizes" in get_load_error(write_model(f"sizes = {value}"))
