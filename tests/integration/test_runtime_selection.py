"""A model's outputs match ONNX Runtime's, even where another runtime computes it incorrectly."""

import numpy as np
import onnxruntime
import pytest
from onnx import helper

from framelane import Client, FramelaneError
from framelane_server.backends import onnx_runtime
from framelane_server.backends.cpu.backend import load_verified_network
from framelane_server.common.config import Config
from framelane_server.common.errors import InvalidInputError, ModelError
from tests.support.harness import Server
from tests.support.model_directories import make_model, write_image_model, write_tensor_model
from tests.support.model_loading import load_model_from_path
from tests.support.tensor_models import create_tensor_model

RNG = np.random.default_rng(0)


def create_antialias_graph():
    """Returns a graph for which OpenVINO computes zeros."""
    settings = {"antialias": 1, "axes": [2, 3], "mode": "linear"}
    nodes = [
        helper.make_node("Resize", ["image", "", "", "sizes"], ["resized"], **settings),
        helper.make_node("Flatten", ["resized"], ["values"]),
    ]
    tensors = {"image": ("f4", [1, 3, 8, 8])}, {"values": ("f4", [1, 12])}
    graph = make_model(nodes, *tensors, {"sizes": np.array([2, 2])})
    graph.opset_import[0].version = 18
    return graph


def create_division_graph(operator="Div", dtype="int64"):
    inputs = {"first": (dtype, [1]), "second": (dtype, [1])}
    node = helper.make_node(operator, ["first", "second"], ["result"])
    return make_model([node], inputs, {"result": (dtype, [1])})


def create_quantised_graph():
    """Returns a graph with a com.microsoft operator, as ONNX Runtime's quantiser writes."""
    scales = ["scale", "zero"]
    nodes = [
        helper.make_node("QuantizeLinear", ["image", *scales], ["bytes"]),
        helper.make_node(
            "QLinearGlobalAveragePool",
            ["bytes", *scales, *scales],
            ["pooled"],
            domain="com.microsoft",
        ),
        helper.make_node("Flatten", ["pooled"], ["flat"]),
        helper.make_node("DequantizeLinear", ["flat", *scales], ["values"]),
    ]
    tensors = {"image": ("f4", [1, 3, 8, 8])}, {"values": ("f4", [1, 3])}
    graph = make_model(nodes, *tensors, {"scale": np.float32(1), "zero": np.uint8(0)})
    graph.opset_import.add(domain="com.microsoft", version=1)
    return graph


GRAPHS = {"antialias": create_antialias_graph(), "quantised": create_quantised_graph()}


def run_onnx_runtime(graph, image):
    return onnxruntime.InferenceSession(graph.SerializeToString()).run(None, {"image": image})[0]


@pytest.fixture(scope="module")
def models_server(device, tmp_path_factory):
    models = tmp_path_factory.mktemp("runtimes")
    for name, graph in GRAPHS.items():
        write_tensor_model(models / name, graph)
        write_image_model(models / f"{name}-image", graph, task="embedding")
    for operator in ("Div", "Mod"):
        write_tensor_model(models / operator, create_division_graph(operator))
    options = "--frontends", 0, "--lanes", 1, "--cache-dir", tmp_path_factory.mktemp("cache")
    with Server(models, *options, device=device) as server:
        yield server


@pytest.fixture(scope="module")
def client(models_server):
    with Client(models_server.address) as client:
        yield client


@pytest.mark.parametrize("name", GRAPHS)
def test_a_tensor_model_gives_the_output_of_onnx_runtime(client, name):
    image = RNG.random((1, 3, 8, 8), np.float32) * 255
    expected = run_onnx_runtime(GRAPHS[name], image)
    assert expected.all()
    np.testing.assert_allclose(
        client.infer_tensors({"image": image}, name)["values"], expected, 1e-4
    )


@pytest.mark.parametrize("name", GRAPHS)
def test_an_image_model_falls_back_to_onnx_runtime_on_the_cpu(client, models_server, device, name):
    pixels = RNG.integers(0, 256, (8, 8, 3), np.uint8)
    if device == "cuda":
        with pytest.raises(FramelaneError):
            client.infer([pixels], f"{name}-image")
        assert f"TensorRT cannot read {name}-image" in models_server.log
        return
    (result,) = client.infer([pixels], f"{name}-image")
    expected = run_onnx_runtime(GRAPHS[name], pixels.transpose(2, 0, 1)[None].astype("f4"))
    np.testing.assert_allclose(result.embedding, expected[0], 1e-4)


def infer_division(client, first, second, model="Div"):
    inputs = {"first": np.array([first]), "second": np.array([second])}
    return client.infer_tensors(inputs, model)["result"].item()


def test_integer_division_is_exact(client):
    assert infer_division(client, 2**24 + 1, 1) == 2**24 + 1
    assert infer_division(client, 2**62 + 1, -1) == -(2**62) - 1
    assert infer_division(client, -7, 2) == -3


def test_no_division_crashes_the_process(client, device):
    assert infer_division(client, -(2**63), -1) == -(2**63)
    assert infer_division(client, -(2**63), -1, "Mod") == 0
    if device == "cpu":
        with pytest.raises(FramelaneError, match="division by zero") as raised:
            infer_division(client, 1, 0)
        assert raised.value.code.name == "INVALID_ARGUMENT"


def test_openvino_serves_an_image_model_that_passes_verification(tiny, tmp_path, caplog):
    caplog.set_level("INFO")
    network, _ = load_verified_network(load_model_from_path(tiny), Config(cache_dir=tmp_path))
    assert type(network).__name__ == "OpenVinoNetwork"
    assert "on 8 images: the lowest cosine with ONNX Runtime is 1.0" in caplog.text


def test_a_cache_hit_skips_the_reference_and_an_unwritable_cache_is_tolerated(
    tiny, tmp_path, monkeypatch, caplog
):
    caplog.set_level("INFO")
    (tmp_path / "file").touch()
    load_verified_network(load_model_from_path(tiny), Config(cache_dir=tmp_path / "file"))
    load_verified_network(load_model_from_path(tiny), Config(cache_dir=tmp_path))
    monkeypatch.delattr(onnx_runtime.OnnxRuntimeNetwork, "run")
    load_verified_network(load_model_from_path(tiny), Config(cache_dir=tmp_path))
    assert caplog.text.count("Verified net on 8 images") == 3


def test_without_onnx_runtime_the_reference_is_that_of_onnx(tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO")
    monkeypatch.setattr(onnx_runtime, "is_installed", lambda: False)
    config = Config(cache_dir=tmp_path)
    with pytest.raises(ModelError, match=r"its output values has .* with onnx\.reference"):
        load_verified_network(create_tensor_model(create_antialias_graph()), config)
    network, _ = load_verified_network(create_tensor_model(create_division_graph()), config)
    assert network.create_infer_request().run([np.array([2**24]), np.array([2])])[0] == 2**23
    with pytest.raises(InvalidInputError, match="which OpenVINO would round"):
        network.create_infer_request().run([np.array([2**24 + 1]), np.array([1])])
