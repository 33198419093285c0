"""Loads ONNX graphs, TensorRT plans and their build settings, and writes them back."""

import dataclasses
import re
import tomllib
from functools import partial

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx.helper import make_node

from framelane_server.common.errors import ModelError
from framelane_server.common.tensors import Signature, TensorSpec
from framelane_server.loaders.loader import load_model
from framelane_server.loaders.model_directory import write_model_directory
from framelane_server.loaders.sources import ModelSource
from framelane_server.model import BuildSettings, ShapeRange
from tests.support import model_loading
from tests.support.model_directories import (
    compute_graph_outputs,
    create_arithmetic_graph,
    create_detector_graph,
    create_dynamic_shape_graph,
    write_detection_model,
    write_echo_model,
    write_embedding_model,
    write_image_model,
    write_tensor_model,
    write_tiny_resnet,
)

BUILD_TOML = """
[build]
workspace_mib = 0
optimisation_level = 5
timing_iterations = 2
timing_cache = false
debug_sync = true
aux_streams = 0
persistent_cache_mib = 8
memory_budget_mib = 900
nvtx = true
[[build.profiles]]
x = { least = [1, 3, 8, 8], usual = [2, 3, 16, 16], most = [4, 3, 32, 64] }
"""
PLAN_SIGNATURE = Signature(
    (TensorSpec("mask", "int32", (-1, 2, 4)), TensorSpec("image", "float16", (-1, 3, 2, 4))),
    (TensorSpec("features", "float32", (-1, 8)), TensorSpec("logits", "float16", (-1, 5))),
)


load_network = partial(
    model_loading.load_model_from_path, read_plan_signature=lambda content: PLAN_SIGNATURE
)
get_load_error = partial(model_loading.get_load_error, load=load_network)


def write_plan_model(directory, extra_toml='classification.activation = "softmax"'):
    extra_toml = f'outputs = ["logits"]\n{extra_toml}'
    (
        write_image_model(directory, create_arithmetic_graph(), extra_toml=extra_toml)
        / "model.onnx"
    ).unlink()
    (directory / "model.plan").write_bytes(b"plan")
    return directory


def test_int8_reads_a_second_graph_with_the_same_tensors(tmp_path):
    directory = write_echo_model(
        tmp_path / "net", width=2, height=2, extra_toml='precision = "int8"'
    )
    assert load_network(directory).quantised_network is None
    (directory / "model.int8.onnx").write_bytes((directory / "model.onnx").read_bytes())
    assert load_network(directory).quantised_network == load_network(directory).network
    stale = write_echo_model(tmp_path / "stale", width=2, height=2, mask=True) / "model.onnx"
    stale.replace(directory / "model.int8.onnx")
    assert "quantise again" in get_load_error(directory)


def test_a_plan_replaces_a_graph(tmp_path):
    model = load_network(write_plan_model(tmp_path))
    assert (model.network, model.precision, model.batch_sizes) == (b"plan", "fp32", None)
    assert model.info.inputs == PLAN_SIGNATURE.inputs[::-1]
    assert model.info.outputs == (("logits", "float32", (-1, 5)),)
    assert model.info.preprocess.dtype == "float16"


def test_a_plan_requires_an_activation(tmp_path):
    assert "activation is required for a plan" in get_load_error(write_plan_model(tmp_path, ""))


def test_the_metadata_before_an_ultralytics_plan_is_skipped(tmp_path):
    metadata, path = b'{"task": "detect", "names": {"0": "cat"}}', tmp_path / "yolo.engine"
    path.write_bytes(len(metadata).to_bytes(4, "little") + metadata + b"ftrt{}")
    assert load_network(path).network == b"ftrt{}"
    path.write_bytes(b"ftrt{}")
    assert load_network(path).network == b"ftrt{}"


@pytest.mark.parametrize("setting", ['precision = "fp16"', "build.workspace_mib = 1"])
def test_a_plan_rejects_build_time_settings(tmp_path, setting):
    assert "already built" in get_load_error(
        write_plan_model(tmp_path, f'classification.activation = "none"\n{setting}')
    )


@pytest.mark.parametrize("filename", ["net.plan", "net.engine"])
def test_a_bare_plan(tmp_path, filename):
    (tmp_path / filename).write_bytes(b"plan")
    assert load_network(tmp_path / filename).info.outputs == PLAN_SIGNATURE.outputs
    with pytest.raises(ModelError, match="only on an NVIDIA GPU"):
        load_model(ModelSource("net", str(tmp_path / filename)))


@pytest.mark.parametrize(("batch", "batch_dimension"), [("N", -1), (-1, -1), (1, 1)])
def test_a_bare_graph_keeps_its_precision_and_is_never_batched(tmp_path, batch, batch_dimension):
    path = tmp_path / "net.onnx"
    graph = create_arithmetic_graph(batch, offset=2)
    onnx.save(graph, path, save_as_external_data=True, location="net.data", size_threshold=0)
    model = load_network(path)
    assert (model.precision, model.info.max_batch_size) == ("fp32", 0)
    assert model.info.inputs == (
        ("a", "float32", (batch_dimension, 4)),
        ("b", "int32", (batch_dimension, 4)),
    )
    assert model.info.outputs == (
        ("sum", "float32", (batch_dimension, 4)),
        ("largest", "int32", (batch_dimension,)),
    )
    total, _ = compute_graph_outputs(model.network, np.ones((1, 4), "f4"), np.ones((1, 4), "i4"))
    assert total.tolist() == [[4] * 4]


@pytest.mark.parametrize("has_length", [True, False])
def test_truncated_external_weights_are_rejected(tmp_path, has_length):
    path, data = tmp_path / "net.onnx", tmp_path / "net.data"
    onnx.save(create_detector_graph("yolov5"), path, save_as_external_data=True, location=data.name)
    if not has_length:
        graph = onnx.load(path, load_external_data=False)
        for tensor in graph.graph.initializer:
            del tensor.external_data[2:]
        path.write_bytes(graph.SerializeToString())
    data.write_bytes(data.read_bytes()[:5000])
    assert "net.onnx cannot be loaded" in get_load_error(path)


def test_a_git_lfs_pointer_is_reported(tmp_path):
    (tmp_path / "net.onnx").write_text("version https://git-lfs.github.com/spec/v1\nsize 123\n")
    assert "a Git LFS pointer" in get_load_error(tmp_path / "net.onnx")


def test_an_undeclared_output_shape_is_inferred(tmp_path):
    graph = create_arithmetic_graph()
    graph.graph.output.add(name="a_plus_b")
    onnx.save(graph, tmp_path / "net.onnx")
    assert load_network(tmp_path / "net.onnx").info.outputs[-1] == ("a_plus_b", "float32", (-1, 4))


@pytest.mark.parametrize(
    ("make_value_info", "elem_type", "type_name"),
    [
        (helper.make_tensor_value_info, TensorProto.STRING, "string"),
        (helper.make_tensor_value_info, TensorProto.BFLOAT16, "bfloat16"),
        (helper.make_tensor_sequence_value_info, TensorProto.FLOAT, "sequence"),
    ],
)
def test_unsupported_tensor_types_are_reported(tmp_path, make_value_info, elem_type, type_name):
    x, y = (make_value_info(name, elem_type, [2]) for name in "xy")
    graph = helper.make_graph([make_node("Identity", ["x"], ["y"])], "test", [x], [y])
    onnx.save(helper.make_model(graph), tmp_path / "net.onnx")
    assert f"x in net.onnx is of type {type_name}," in get_load_error(tmp_path / "net.onnx")


def test_every_build_setting(tmp_path):
    model = load_network(
        write_tensor_model(
            tmp_path, create_dynamic_shape_graph(), f"max_batch_size = 4\n{BUILD_TOML}"
        )
    )
    assert (model.info.max_batch_size, model.precision) == (4, "fp32")
    profile = {"x": ShapeRange((1, 3, 8, 8), (2, 3, 16, 16), (4, 3, 32, 64))}
    configured = tomllib.loads(BUILD_TOML)["build"] | {"profiles": (profile,)}
    assert set(configured) == {field.name for field in dataclasses.fields(BuildSettings)}
    assert model.build == BuildSettings(**configured)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("optimisation", "optimization", "nearest is optimisation_level"),
        ("level = 5", "level = 6", "must be an integer from 0 to 5, not 6"),
        ("x = {", "xx = {", "build.profiles[0].xx is not an input; the nearest is x"),
        ("x = {", "# {", "build.profiles[0].x is missing"),
        ("[1, 3, 8, 8]", "[3, 8, 8]", "x.least is [3, 8, 8], which does not fit"),
        ("[1, 3, 8, 8]", "[1, 1, 8, 8]", "x.least is [1, 1, 8, 8], which does not fit"),
        ("[1, 3, 8, 8]", "[1, 3, 8, 17]", "usual must be between least and most"),
        ("[build]", "batch_sizes = [2]\n[build]", "must end at max_batch_size, 0"),
        ("[build]", 'output_labels.mean = "x"\n[build]', "not an output; the nearest is means"),
    ],
)
def test_invalid_tensor_model_settings_are_rejected(tmp_path, old, new, message):
    assert message in get_load_error(
        write_tensor_model(tmp_path, create_dynamic_shape_graph(), BUILD_TOML.replace(old, new))
    )


def write_labelled_tensor_model(directory):
    extra_toml = (
        f'max_batch_size = 4\nbatch_sizes = [1, 4]\noutput_labels.means = "names"\n{BUILD_TOML}'
    )
    (write_tensor_model(directory, create_dynamic_shape_graph(), extra_toml) / "names").write_text(
        "röd\n\nblå\n", "utf-8"
    )
    return directory


def write_quantised_model(directory):
    extra_toml = 'precision = "int8"\nlanes = 3\nqueue_delay_ms = 2\ntensor_names.IMAGE = "in"'
    mean = np.arange(12.0).reshape(2, 2, 3)
    write_echo_model(
        directory,
        width=2,
        height=2,
        dtype="float16",
        extra_toml=extra_toml,
        mean_image=mean,
        batch=1,
    )
    (directory / "model.int8.onnx").write_bytes((directory / "model.onnx").read_bytes())
    return directory


@pytest.mark.parametrize(
    "write_model",
    [
        write_tiny_resnet,
        write_plan_model,
        write_labelled_tensor_model,
        write_quantised_model,
        lambda directory: write_embedding_model(directory, "mean", normalise=True),
        lambda directory: write_detection_model(
            directory, "detr", fit="pad", shortest_side=9, longest_side=32
        ),
        lambda directory: write_detection_model(
            directory, "yolov8", fit="letterbox", detection="max_overlap = 0.7"
        ),
    ],
)
def test_a_written_model_directory_round_trips(tmp_path, write_model):
    model = load_network(write_model(tmp_path / "first"))
    (tmp_path / "second").mkdir()
    write_model_directory(model, tmp_path / "second")
    reloaded = load_network(tmp_path / "second")
    np.testing.assert_equal(dataclasses.asdict(reloaded.info), dataclasses.asdict(model.info))
    assert dataclasses.replace(reloaded, info=model.info) == model


def test_the_template_for_a_bare_graph_has_no_default_values(tmp_path):
    graph = create_dynamic_shape_graph()
    del graph.graph.output[0]
    onnx.save(graph, tmp_path / "net.onnx")
    (directory := tmp_path / "net").mkdir()
    write_model_directory(load_network(tmp_path / "net.onnx"), directory)
    assert load_network(directory).info == load_network(tmp_path / "net.onnx").info

    text = (directory / "model.toml").read_text()
    text = re.sub("(?m)^# ?", "", text[text.index("# format") :])
    (directory / "model.toml").write_text(text)
    assert "not valid TOML" in get_load_error(directory)
    (directory / "labels.txt").write_text("a\nb\nc\n")
    values = {"task": "classification", "labels": "labels.txt", "fit": "stretch", "mean": 0}
    values |= {"interpolation": "bicubic", "resizer": "opencv", "channels": "bgr", "std": 255}
    for key, value in (values | {"width": 6, "height": 4}).items():
        text = text.replace(f"\n{key} =", f"\n{key} = {value!r}")
    (directory / "model.toml").write_text(text)
    assert load_network(directory).info.preprocess.shape == (3, 4, 6)
