"""Loads and serves the models of an unmodified Triton repository."""

import subprocess
import sys
from functools import partial

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

from framelane import Client
from framelane_server.common.tensors import Signature, TensorSpec
from framelane_server.graphs.inspection import get_signature
from framelane_server.loaders.loader import load_model
from framelane_server.loaders.sources import ModelSource
from framelane_server.loaders.triton_config import select_served_versions
from tests.support import model_loading
from tests.support.harness import Server
from tests.support.model_directories import (
    compute_graph_outputs,
    create_arithmetic_graph,
    create_dynamic_shape_graph,
    make_model,
)

TENSORS = """
input [ { name: "b" data_type: TYPE_INT32 dims: [ 4 ] }, { name: "a" dims: 4 } ]
output [ { name: "sum" data_type: TYPE_FP32 dims: [ 4 ] } ]
"""
FULL_CONFIG = """
# Every supported setting, and many ignored ones.
name: "net"
platform: "onnxruntime_onnx"
max_batch_size : 16
input [
  { name: "b", data_type: TYPE_INT32, dims: [ 4 ] },
  { name: "a", data_type: TYPE_FP32, format: FORMAT_NONE, dims: [ 2, 2 ], reshape { shape: 4 } }
]
output { name: "largest" data_type: TYPE_INT32 dims: 1 reshape: { shape: [ ] } }
output { name: "sum" data_type: TYPE_FP32 dims: [ -1 ] label_filename: "labels.txt" }
instance_group [ { count: 2 kind: KIND_GPU gpus: [ 0 ] }, { kind: KIND_CPU } ]
dynamic_batching { preferred_batch_size: [ 4, 8 ] max_queue_delay_microseconds: 2500 }
version_policy: { all { }}
model_transaction_policy { decoupled: False }
optimization { graph { level: 1 } cuda { graphs: true } }
parameters [ { key: "intra_op_thread_count" value: { string_value: "1" } } ]
model_warmup [ { name: "w" batch_size: 1 inputs { key: "a" value { zero_data: true } } } ]
response_cache { enable: true }
"""
PLAN_SIGNATURE = Signature(
    (TensorSpec("a", "float32", (-1, 4)), TensorSpec("b", "int32", (-1, 4))),
    (TensorSpec("largest", "int32", (-1,)), TensorSpec("sum", "float32", (-1, 4))),
)


def write_triton_model(directory, config, graph=None, filename="model.onnx"):
    (directory / "3" / filename).parent.mkdir(parents=True, exist_ok=True)
    (directory / "3" / filename).write_bytes(
        (graph or create_arithmetic_graph()).SerializeToString()
    )
    (directory / "labels.txt").write_text("north\nsouth\n")
    if config is not None:
        (directory / "config.pbtxt").write_text(config)
    return directory


def load_version(directory):
    source = ModelSource("net", str(directory), version=3, has_version_directory=True, generation=7)
    return load_model(source, read_plan_signature=lambda plan: PLAN_SIGNATURE)


get_load_error = partial(model_loading.get_load_error, load=load_version)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_full_configuration(tmp_path, encoding, newline):
    (write_triton_model(tmp_path, None) / "config.pbtxt").write_text(
        FULL_CONFIG, encoding, newline=newline
    )
    model = load_version(tmp_path)
    info = model.info
    assert (info.key, info.max_batch_size) == ("net/3/7", 16)
    assert (model.lanes, model.queue_delay_seconds, model.precision) == (3, 0.0025, "fp32")
    assert info.output_labels == {"sum": ("north", "south")}
    assert info.inputs == (("b", "int32", (-1, 4)), ("a", "float32", (-1, 2, 2)))
    assert info.outputs == (("largest", "int32", (-1, 1)), ("sum", "float32", (-1, 4)))
    assert get_signature(model.network.graph) == (info.inputs, info.outputs)

    onnx.checker.check_model(model.network, full_check=True)
    b = np.arange(12, dtype=np.int32).reshape(3, 4)
    largest, total = compute_graph_outputs(model.network, b, np.float32(b).reshape(3, 2, 2))
    assert (largest.tolist(), total.tolist()) == ([[3], [7], [11]], (2 * b).tolist())


@pytest.mark.parametrize(
    ("config", "batch", "max_batch_size", "outputs"),
    [
        (None, "N", 0, 2),
        ("# No settings.", "N", 4, 2),
        ('backend: "onnxruntime"', 1, 0, 2),
        ("max_batch_size: 9", "N", 9, 2),
        ("max_batch_size: 1", 1, 1, 2),
        ('output { name: "sum" }', "N", 4, 1),
        (TENSORS.replace("[ 4 ]", "[ -1, 4 ]").replace("dims: 4", "dims: [-1, 4]"), "N", 0, 1),
    ],
)
def test_the_graph_completes_a_partial_configuration(
    tmp_path, config, batch, max_batch_size, outputs
):
    info = load_version(write_triton_model(tmp_path, config, create_arithmetic_graph(batch))).info
    assert (info.max_batch_size, len(info.inputs), len(info.outputs)) == (
        max_batch_size,
        2,
        outputs,
    )


def test_dims_fix_the_graph_s_dynamic_dimensions(tmp_path):
    config = 'max_batch_size: 2 input { name: "x" data_type: TYPE_FP32 dims: [ 3, 8, -1 ] }'
    model = load_version(write_triton_model(tmp_path, config, create_dynamic_shape_graph()))
    assert model.info.inputs == get_signature(model.network.graph).inputs
    assert model.info.inputs[0].shape == (-1, 3, 8, -1)


def test_a_reshape_with_no_batch(tmp_path):
    tensor = ("float32", [1, 2, "n"])
    graph = make_model([make_node("Neg", ["x"], ["y"])], {"x": tensor}, {"y": tensor})
    config = """input { name: "x" dims: [ 2, -1 ] reshape { shape: [ 1, 2, -1 ] } }
        output { name: "y" dims: [ -1, 2 ] reshape { shape: [ 1, 2, -1 ] } }"""
    (y,) = compute_graph_outputs(
        load_version(write_triton_model(tmp_path, config, graph)).network, np.ones((2, 3), "f4")
    )
    assert y.tolist() == [[-1, -1]] * 3


def create_scalar_graph():
    nodes = [
        make_node("Greater", ["scores", "limit"], ["mask"]),
        make_node("Neg", ["limit"], ["y"]),
    ]
    inputs = {"scores": ("float32", [4]), "limit": ("float32", [])}
    return make_model(nodes, inputs, {"mask": ("bool", [4]), "y": ("float32", [])})


@pytest.mark.parametrize("dims", [[1], [1, 1]])
def test_a_scalar_is_declared_with_sizes_of_one(tmp_path, dims):
    config = f"""input [ {{ name: "scores" dims: 4 }}, {{ name: "limit" dims: {dims} }} ]
        output [ {{ name: "mask" dims: 4 }}, {{ name: "y" dims: {dims} }} ]"""
    model = load_version(write_triton_model(tmp_path, config, create_scalar_graph()))
    assert model.info.inputs[1].shape == model.info.outputs[1].shape == tuple(dims)
    onnx.checker.check_model(model.network, full_check=True)
    mask, y = compute_graph_outputs(
        model.network, np.arange(4, dtype="f4"), np.full(dims, 1.5, "f4")
    )
    assert mask.tolist() == [False, False, True, True]
    assert y.tolist() == np.full(dims, -1.5).tolist()


def test_a_scalar_for_each_row_is_declared_with_a_size_of_one(tmp_path):
    model = load_version(
        write_triton_model(tmp_path, 'max_batch_size: 4 output { name: "largest" dims: 1 }')
    )
    b = np.arange(8, dtype=np.int32).reshape(2, 4)
    assert compute_graph_outputs(model.network, np.float32(b), b)[0].tolist() == [[3], [7]]


def test_a_scalar_cannot_be_declared_with_another_size(tmp_path):
    directory = write_triton_model(tmp_path, 'output { name: "y" dims: 2 }', create_scalar_graph())
    assert "dims implies [2], but model.onnx has y (float32[])" in get_load_error(directory)


@pytest.mark.parametrize(
    ("config", "filename", "is_plan"),
    [
        ('default_model_filename: "best.onnx"', "best.onnx", False),
        ('backend: "onnxruntime"', "model.onnx/model.onnx", False),
        (None, "model.onnx/model.onnx", False),
        ('platform: "tensorrt_plan"', "model.plan", True),
        ('backend: "tensorrt" default_model_filename: "a100.trt"', "a100.trt", True),
        (f"max_batch_size: 8 {TENSORS}", "model.plan", True),
        (None, "model.plan", True),
    ],
)
def test_the_network_file_is_found(tmp_path, config, filename, is_plan):
    assert (
        isinstance(
            load_version(write_triton_model(tmp_path, config, filename=filename)).network, bytes
        )
        == is_plan
    )


def format_accelerator(mode):
    return f"""optimization {{ execution_accelerators {{ gpu_execution_accelerator: [ {{
        name: "tensorrt" parameters {{ key: "precision_mode" value: "{mode}" }} }} ] }} }}"""


def test_precision_mode_fp16_selects_auto(tmp_path):
    assert (
        load_version(write_triton_model(tmp_path, format_accelerator("FP16"))).precision == "auto"
    )


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (
            "max_batchsize: 4",
            "line 1: max_batchsize is not a setting; the nearest is max_batch_size",
        ),
        ("\ndynamic_batching { max_queue_delay: 4 }", "nearest is max_queue_delay_microseconds"),
        ("", "config.pbtxt is empty"),
        ("\ufeff \r\n", "config.pbtxt is empty"),
        ("input [", "config.pbtxt cannot be read"),
        ("max_batch_size: -1", "max_batch_size must be from 0"),
        ("instance_group { count: 100000 }", "count of instances must be from 0"),
        ("sequence_batching { oldest { max_candidate_sequences: 2 } }", "sequence_batching is not"),
        ('batch_input [ { kind: BATCH_ELEMENT_COUNT target_name: "n" } ]', "batch_input is not"),
        ("model_transaction_policy { decoupled: true }", "policy.decoupled is not supported"),
        ('model_repository_agents { agents [ { name: "x" } ] }', "model_repository_agents is not"),
        ('cc_model_filenames { key: "7.5" value: "t4.plan" }', "cc_model_filenames is not"),
        ('input { name: "a" allow_ragged_batch: true }', "input a: allow_ragged_batch is not"),
        ('input { name: "a" optional: true }', "input a: optional is not"),
        (format_accelerator("INT8"), "precision_mode is INT8"),
        ('input { name: "a" }', "input lists a, but model.onnx has a, b"),
        ('output { name: "total" }', "has no output total, only sum, largest"),
        ('output [ { name: "sum" }, { name: "sum" } ]', "output lists sum, sum"),
        ('output { name: "sum" data_type: TYPE_FP16 }', "output sum: data_type is TYPE_FP16, but"),
        (TENSORS, "input b: dims implies [4], but model.onnx has b (int32[?, 4])"),
        ('output { name: "sum" dims: [ -1, 5 ] }', "dims implies [-1, 5]"),
        ('output { name: "sum" dims: 3 reshape { shape: [ 1, 4 ] } }', "does not match dims [3]"),
        ('output { name: "sum" label_filename: "absent.txt" }', "absent.txt, which is missing"),
        ('output { name: "sum" label_filename: "../x" }', "must be a path inside"),
        ('default_model_filename: "../../model.onnx"', "must be a path inside"),
        ('backend: "tensorrt"', "model.plan is missing"),
    ],
)
def test_an_invalid_or_unsupported_setting_is_reported(tmp_path, config, message):
    assert message in get_load_error(write_triton_model(tmp_path, config))


def test_a_batch_size_that_the_graph_does_not_accept_is_rejected(tmp_path):
    directory = write_triton_model(
        tmp_path, f"max_batch_size: 8 {TENSORS}", create_arithmetic_graph(1)
    )
    assert "max_batch_size is 8, but b (int32[1, 4])" in get_load_error(directory)


ENSEMBLE = """ensemble_scheduling { step [
    { model_name: "dali" model_version: -1 input_map { key: "a" value: "b" } },
    { model_name: "net" model_version: -1 output_map { key: "c" value: "d" } } ] }"""


@pytest.mark.parametrize(
    ("config", "filename", "description"),
    [
        (f'platform: "ensemble" {ENSEMBLE}', ".keep", "an ensemble"),
        (ENSEMBLE, ".keep", "an ensemble"),
        ('backend: "dali"', "model.dali", "a DALI model"),
        ('backend: "python" sequence_batching {}', "model.py", "a Python model"),
        ('platform: "pytorch_libtorch"', "model.pt", "the pytorch_libtorch back end"),
        ("max_batch_size: 4", "model.py", "a Python model"),
        (None, "model.py", "a Python model"),
    ],
)
def test_unsupported_backends_are_reported(tmp_path, config, filename, description):
    assert description in get_load_error(write_triton_model(tmp_path, config, filename=filename))


@pytest.mark.parametrize(
    ("filename", "text", "expected"),
    [
        ("other", "", [10]),
        ("config.pbtxt", ENSEMBLE, [10]),
        ("config.pbtxt", "version_policy { all {} }", [1, 2, 10]),
        ("config.pbtxt", "version_policy: { latest: { num_versions: 2 }}", [2, 10]),
        ("config.pbtxt", "version_policy { specific { versions: [ 1, 3 ] } }", [1]),
        ("model.toml", "format = 1", [10]),
        ("model.toml", 'format = 1\nversions = "all"', [1, 2, 10]),
        ("model.toml", "format = 1\nversions = 2", [2, 10]),
        ("model.toml", "format = 1\nversions = [1, 3]", [1]),
    ],
)
def test_version_policies(tmp_path, filename, text, expected):
    (tmp_path / filename).write_text(text)
    assert select_served_versions(tmp_path, {10, 1, 2}) == expected


def test_reading_the_version_policy_has_no_slow_imports():
    code = "import sys, framelane_server.loaders.triton_config; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"onnx", "numpy"} & set(imported)


def test_a_server_applies_the_configuration(tmp_path):
    b = np.arange(8, dtype=np.int32).reshape(2, 4)
    with (
        Server(write_triton_model(tmp_path / "net", FULL_CONFIG)) as server,
        Client(server.address) as client,
    ):
        outputs = client.infer_tensors({"a": np.ones((2, 2, 2), np.float32), "b": b})
    assert (outputs.version, outputs["largest"].tolist()) == (3, [[3], [7]])
    assert outputs["sum"].tolist() == (b + 1).tolist()
