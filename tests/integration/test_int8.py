"""INT8: the quantiser, and the verification of its output."""

import re
import shutil
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from PIL import Image

from framelane import Client
from framelane_server.backends.cpu.network import convert_to_unsigned_activations
from framelane_server.backends.verification_inputs import generate_synthetic_images
from framelane_server.common.cache import FileCache
from framelane_server.common.config import Config
from framelane_server.common.errors import ModelError
from framelane_server.loaders.loader import load_model
from framelane_server.loaders.sources import parse_source
from tests.support.harness import Server
from tests.support.model_directories import make_model, write_echo_model, write_image_model
from tests.support.model_loading import get_load_error
from tests.support.reference import create_test_image

pytestmark = pytest.mark.skipif(not find_spec("onnxruntime"), reason="no onnxruntime")


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("image_directory")
    for index, (layout, pixels) in enumerate(generate_synthetic_images()):
        Image.frombytes("RGB", layout.oriented_size, pixels).rotate(180).save(
            directory / f"{index}.jpg"
        )
    Image.new("RGB", (9, 9)).save(directory / "black.png")
    (directory / "labels.txt").write_text("not an image")
    return directory


@pytest.fixture(scope="module")
def int8_directory(tiny, image_directory, tmp_path_factory):
    temporary_directory = tmp_path_factory.mktemp("int8")
    command = [sys.executable, "-m", "framelane", "build", tiny, "--device", "cpu"]
    command += ["--calibration-images", image_directory, "--output", temporary_directory / "int8"]
    command += ["--cache-dir", temporary_directory / "cache"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "Verified tiny on 8 images: the mean correlation" in process.stderr
    return temporary_directory / "int8"


def quantise_directory(directory, image_directory):
    from framelane_server.quantisation import quantise_model

    return quantise_model(load_model(parse_source(str(directory))), image_directory, 10**8)


def test_int8_is_served_and_is_close_to_fp32_on_other_images(tiny, int8_directory):
    images = [create_test_image(120, 90, seed) for seed in range(6)]
    options = "--cache-dir", int8_directory.with_name("cache")
    with Server(tiny, int8_directory, *options) as server, Client(server.address) as client:
        assert "int8 runs in INT8" in server.log
        fp32_logits, int8_logits = (
            np.stack([result.logits for result in client.infer(images, name, logits=True)])
            for name in ("tiny", "int8")
        )
    assert 1e-4 < np.abs(int8_logits - fp32_logits).max() < 0.15 * fp32_logits.std()


@pytest.mark.parametrize("convert", [lambda graph: graph, convert_to_unsigned_activations])
def test_int8_matches_the_onnx_reference_on_any_cpu(int8_directory, convert):
    import onnxruntime

    from framelane_server.backends.cpu.network import OpenVinoNetwork

    graph = convert(onnx.load(int8_directory / "model.int8.onnx"))
    images = np.random.default_rng(0).normal(0, 1, (4, 3, 64, 64)).astype("f4")
    session_options = onnxruntime.SessionOptions()
    session_options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(graph.SerializeToString(), session_options)
    (expected,) = session.run(None, {graph.graph.input[0].name: images})
    (actual,) = OpenVinoNetwork("int8", graph).create_infer_request().run([images])
    assert np.abs(actual - expected).max() < 0.02 * expected.std()


def test_an_inaccurate_int8_graph_is_rejected_with_its_correlation(int8_directory, tmp_path):
    directory = shutil.copytree(int8_directory, tmp_path / "corrupt")
    graph = onnx.load(directory / "model.int8.onnx")
    for tensor in graph.graph.initializer:
        if tensor.data_type == onnx.TensorProto.INT8:
            tensor.CopyFrom(numpy_helper.from_array(-numpy_helper.to_array(tensor), tensor.name))
    onnx.save(graph, directory / "model.int8.onnx")
    server = Server(directory, "--cache-dir", int8_directory.with_name("cache"))
    assert server.process.wait(200) == 1
    assert re.search(r"fails verification in INT8: .* of -?0\.\d+ .* below 0.95", server.close())


def test_an_int8_graph_is_rejected_after_its_source_is_retrained(int8_directory, tmp_path):
    directory = shutil.copytree(int8_directory, tmp_path / "retrained")
    graph = onnx.load(directory / "model.onnx")
    last = graph.graph.initializer[-1]
    last.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(last) * 1.01, last.name))
    onnx.save(graph, directory / "model.onnx")
    assert "model.int8.onnx was made from other weights" in get_load_error(directory)


def test_the_latest_verification_result_is_cached_for_later_starts(
    int8_directory, image_directory, caplog
):
    from framelane_server.backends.cpu.backend import load_verified_network

    caplog.set_level("INFO")
    model, config = (
        load_model(parse_source(str(int8_directory))),
        Config(cache_dir=int8_directory.with_name("cache")),
    )
    for start_config in (config, replace(config, verify_images=image_directory), config):
        load_verified_network(model, start_config)
    assert re.findall(r"Verified int8 on (\d+) images", caplog.text) == ["8", "9", "9"]


def test_the_graph_has_the_form_that_tensorrt_requires(int8_directory):
    model = onnx.load(int8_directory / "model.int8.onnx")
    onnx.checker.check_model(model, full_check=True)
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    producers = {node.output[0]: node for node in model.graph.node}
    layers = [node for node in model.graph.node if node.op_type in ("Conv", "Gemm")]
    assert len(layers) == 13
    for layer in layers:
        data, weight = (producers[name] for name in layer.input[:2])
        assert data.op_type == weight.op_type == "DequantizeLinear"
        assert all(constants[node.input[2]].dtype == np.int8 for node in (data, weight))
        assert not any(constants[node.input[2]].any() for node in (data, weight))
        assert constants[weight.input[1]].shape == constants[weight.input[0]].shape[:1]
        assert constants[layer.input[2]].dtype == np.float32


def test_each_add_has_a_quantised_residual_input_and_an_unquantised_main_input(int8_directory):
    nodes = onnx.load(int8_directory / "model.int8.onnx").graph.node
    producers = {node.output[0]: node for node in nodes}
    residual_sources = []
    for add in (node for node in nodes if node.op_type == "Add"):
        main, residual = sorted((producers[name] for name in add.input), key=lambda n: n.op_type)
        assert (main.op_type, residual.op_type) == ("Conv", "DequantizeLinear")
        assert "shortcut" not in main.name
        residual_sources.append(producers[producers[residual.input[0]].input[0]].op_type)
    assert residual_sources == ["Conv", "Conv", "Relu"]


def test_tensorrt_for_rtx_parses_the_graph_and_its_build_error_is_explained(
    int8_directory, tmp_path
):
    pytest.importorskip("tensorrt_rtx")
    from framelane_server.backends.tensorrt.allocator import GpuAllocator
    from framelane_server.backends.tensorrt.builder import EngineBuilder
    from framelane_server.backends.tensorrt.engine_spec import create_static_profile

    model = load_model(parse_source(str(int8_directory)))
    builder = EngineBuilder(model, "int8", FileCache(tmp_path), target_current_gpu=False)
    with pytest.raises(ModelError, match=r"(?s)cannot build int8: .* has no INT8 convolutions"):
        builder.build_plan(
            (create_static_profile(model.info.inputs, 1),), GpuAllocator(None), float
        )


def write_two_layer_model(directory, outlier):
    """Writes an opset 11 graph with unnamed nodes and a weight in a Constant node.

    One hidden unit is `outlier` times as large as the others, and is ignored by the next layer.
    """
    rng = np.random.default_rng(0)
    up, down = rng.normal(0, 1, (48, 32)).astype("f4"), rng.normal(0, 1, (32, 9)).astype("f4")
    up[:, 0] *= outlier
    down[0] = 0
    nodes = [
        helper.make_node("Flatten", ["image"], ["flat"]),
        helper.make_node("Constant", [], ["up"], value=numpy_helper.from_array(up)),
        helper.make_node("MatMul", ["flat", "up"], ["hidden"]),
        helper.make_node("MatMul", ["hidden", "down"], ["logits"]),
    ]
    tensors = {"image": ("f4", ["N", 3, 4, 4])}, {"logits": ("f4", ["N", 9])}
    graph = make_model(nodes, *tensors, {"down": down})
    graph.opset_import[0].version = 11
    return write_image_model(directory, graph, mean=128, std=64)


@pytest.mark.parametrize(("outlier", "fp32_layers"), [(1, []), (1000, ["logits"])])
def test_only_sensitive_layers_stay_in_fp32(tmp_path, image_directory, outlier, fp32_layers):
    nodes = quantise_directory(write_two_layer_model(tmp_path, outlier), image_directory).graph.node
    dequantised = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    products = [node for node in nodes if node.op_type == "MatMul"]
    assert [node.name for node in products if dequantised.isdisjoint(node.input)] == fp32_layers


def test_one_image_is_enough_to_quantise(tiny, image_directory, tmp_path):
    shutil.copy(image_directory / "0.jpg", tmp_path)
    assert "DequantizeLinear" in {
        node.op_type for node in quantise_directory(tiny, tmp_path).graph.node
    }


def test_a_model_that_cannot_be_quantised_is_rejected_with_the_reason(
    tmp_path, image_directory, int8_directory
):
    from framelane_server.quantisation import quantise_model

    with pytest.raises(ModelError, match="has no float32 convolution or matrix of weights"):
        quantise_directory(write_echo_model(tmp_path, width=4, height=4), image_directory)
    model = load_model(parse_source(str(int8_directory)))
    with pytest.raises(ModelError, match="already quantised"):
        quantise_model(replace(model, network=model.quantised_network), image_directory, 10**8)


def test_the_quantiser_needs_no_openvino_and_disables_telemetry_before_import():
    script = """
import os, sys
class ImportObserver:
    def find_spec(name, *_):
        assert name != "openvino"
        if name == "onnxruntime":
            print(os.environ.get("ORT_DISABLE_TELEMETRY"))
os.environ.pop("ORT_DISABLE_TELEMETRY", None)
sys.meta_path.insert(0, ImportObserver)
import framelane_server.quantisation
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "1\n"
