"""Engines are verified against ONNX Runtime before they serve."""

from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
from onnx import helper

from framelane import Client
from framelane_server.backends.reference import ReferenceRuntime
from framelane_server.backends.verification import compute_min_cosine
from framelane_server.common.errors import ModelError
from framelane_server.loaders.loader import load_model
from framelane_server.loaders.sources import parse_source
from tests.support.harness import Server
from tests.support.model_directories import make_model, run_graph, write_image_model
from tests.support.reference import create_test_image, encode_image


@pytest.fixture
def load_on_faulty_device(monkeypatch, tiny, tmp_path, caplog):
    """`load_verified_engines` on a mock device that applies a function to the correct outputs."""
    pytest.importorskip("tensorrt_rtx")
    from framelane_server.backends.tensorrt import engine, loader

    caplog.set_level("INFO")
    model = load_model(parse_source(str(tiny)))
    expected = np.concatenate(ReferenceRuntime(model, tmp_path).compute_image_outputs())
    monkeypatch.setattr(engine, "describe_device", str)
    monkeypatch.setattr(loader, "release_free_memory", Mock())
    monkeypatch.setattr(loader, "_prepare_device", Mock())
    monkeypatch.setattr(loader, "get_verification_shapes", Mock())
    monkeypatch.setattr(loader.EngineLoader, "load_engines", lambda _, specs: specs[0])

    def load_engines(fp16, fp32, **settings):
        def run_cases(spec, _cases):
            rows = (fp16 if spec.precision == "fp16" else fp32)(expected)
            return {f"batches of {n}": rows[np.arange(max(n, 8)) % 8, None] for n in (1, 9, 16)}

        monkeypatch.setattr(loader, "run_verification_cases", run_cases)
        caplog.clear()
        return loader.load_verified_engines(replace(model, **settings), tmp_path).precision

    return load_engines


def test_a_result_is_cached(load_on_faulty_device, caplog):
    for fp16 in (np.copy, None):
        assert load_on_faulty_device(fp16, None) == "fp16"
        assert "Verified tiny on 8 images: the lowest cosine with ONNX Runtime" in caplog.text


def test_only_the_default_precision_falls_back(load_on_faulty_device, caplog):
    assert load_on_faulty_device(lambda rows: rows * np.inf, np.copy) == "fp32"
    assert "its output logits is not finite; using FP32 instead" in caplog.text
    assert "Verified tiny on 8 images" in caplog.text
    with pytest.raises(ModelError, match="fails verification in FP16: in batches of 1"):
        load_on_faulty_device(lambda rows: rows * np.inf, None, precision="fp16")


def test_a_runtime_that_is_wrong_in_every_precision_does_not_serve(load_on_faulty_device):
    with pytest.raises(ModelError, match=r"in FP32: .* output logits .* 0.00000 with ONNX Runtime"):
        load_on_faulty_device(np.zeros_like, np.zeros_like)


def test_a_graph_with_no_reference_runs_in_fp32(load_on_faulty_device, tiny, caplog):
    graph = load_model(parse_source(str(tiny))).network
    graph.graph.node[0].op_type = "Plugin"
    assert load_on_faulty_device(None, None, network=graph) == "fp32"
    assert "tiny is served unverified: there is no reference, because" in caplog.text


def write_overflowing_model(directory, precision):
    """Write a model whose hidden layer overflows FP16. Return its directory and graph."""
    rng = np.random.default_rng(0)
    nodes = [
        helper.make_node("Flatten", ["image"], ["flat"]),
        helper.make_node("MatMul", ["flat", "up"], ["large"]),
        helper.make_node("Relu", ["large"], ["hidden"]),
        helper.make_node("MatMul", ["hidden", "down"], ["logits"]),
    ]
    weights = {
        "up": rng.normal(0, 300, (192, 256)).astype("f4"),
        "down": rng.normal(0, 1e-4, (256, 16)).astype("f4"),
    }
    tensors = {"image": ("f4", ["N", 3, 8, 8])}, {"logits": ("f4", ["N", 16])}
    graph = make_model(nodes, *tensors, weights)
    settings = f'batch_sizes = [2]\nprecision = "{precision}"'
    return write_image_model(directory, graph, extra_toml=settings), graph


@pytest.mark.gpu
def test_a_model_that_fails_in_fp16_is_served_in_fp32_unless_fp16_is_configured(tmp_path):
    options = "--frontends", 0, "--lanes", 1, "--cache-dir", tmp_path
    directory, graph = write_overflowing_model(tmp_path / "wide", "auto")
    rgb = create_test_image(8, 8)
    with Server(directory, *options, device="cuda") as server, Client(server.address) as client:
        (result,) = client.infer([rgb], logits=True)
        assert "its output logits is not finite; using FP32 instead" in server.log
    expected = run_graph(graph, rgb.transpose(2, 0, 1)[None].astype("f4"))
    assert compute_min_cosine(result.logits[None], expected) > 0.9999

    server = Server(write_overflowing_model(directory, "fp16")[0], *options, device="cuda")
    assert server.process.wait(200) == 1
    log = server.close()
    assert "wide fails verification in FP16: in batches of 2" in log
    assert "Building" not in log


@pytest.mark.gpu
def test_the_users_images_are_verified_at_every_start(tiny, tmp_path):
    for seed in range(3):
        (tmp_path / f"{seed}.jpg").write_bytes(
            encode_image(create_test_image(300, 200, seed), orientation=6)
        )
    for _ in range(2):
        with Server(tiny, "--verify-images", tmp_path, "--frontends", 0, device="cuda") as server:
            assert "Verified tiny on 3 images" in server.log
            assert "tiny runs in FP16" in server.log
