"""Follows the conversion in docs/guides/move-from-triton.md, using its code blocks."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
from onnx import helper
from PIL import Image

from framelane_proto.inference import inference_pb2 as pb
from tests.compat.tools import get_installed_path, run_program
from tests.support.harness import Server
from tests.support.inference_calls import create_inference_stub
from tests.support.model_directories import make_model, run_graph

PAGE = (Path(__file__).parents[2] / "docs/guides/move-from-triton.md").read_text()
BLOCKS = dict(re.findall(r"```(\w+)\n(.*?)```", PAGE.split("## Converting")[1], re.DOTALL))


def create_network():
    nodes = [
        helper.make_node(
            "AveragePool", ["input"], ["cells"], kernel_shape=[56, 56], strides=[56, 56]
        ),
        helper.make_node("Flatten", ["cells"], ["flat"]),
        helper.make_node("MatMul", ["flat", "weight"], ["output"]),
    ]
    weights = {"weight": np.random.default_rng(0).normal(size=(48, 1000)).astype("f4")}
    inputs, outputs = {"input": ("f4", ["N", 3, 224, 224])}, {"output": ("f4", ["N", 1000])}
    return make_model(nodes, inputs, outputs, weights)


def write_ensemble(root):
    configs = {
        "classifier": BLOCKS["protobuf"],
        "preprocess": 'backend: "dali" max_batch_size: 64',
        "network": 'backend: "onnxruntime" max_batch_size: 64',  # A plan needs a GPU.
    }
    for name, config in configs.items():
        (root / name / "1").mkdir(parents=True)
        (root / name / "config.pbtxt").write_text(config)
    (root / "preprocess/1/model.dali").write_bytes(b"a pipeline")
    onnx.save(create_network(), root / "network/1/model.onnx")
    (root / "classifier/labels.txt").write_text("".join(f"class {n}\n" for n in range(1000)))
    return root


def test_an_ensemble_is_reported_by_name_while_its_network_serves(tmp_path):
    with Server(write_ensemble(tmp_path)) as server:
        index = create_inference_stub(server).RepositoryIndex(pb.RepositoryIndexRequest()).models
    states = {model.name: (model.state, model.reason.lower()) for model in index}
    assert states["network"] == ("READY", "")
    for name, kind in (("classifier", "ensemble"), ("preprocess", "dali")):
        assert states[name][0] == "UNAVAILABLE"
        assert kind in states[name][1]


def test_the_original_client_runs_on_the_converted_ensemble(tmp_path):
    python = get_installed_path("tritonclient/bin/python")
    root = write_ensemble(tmp_path / "repository")
    run_program("sh", "-ec", BLOCKS["sh"], cwd=root)
    (root / "classifier/model.toml").write_text(BLOCKS["toml"])

    rng = np.random.default_rng(1)
    paths = [tmp_path / name for name in ("a.jpg", "b.jpg", "c.png")]
    for path, size in zip(paths, [(640, 480), (100, 300), (500, 500)], strict=True):
        Image.fromarray(rng.integers(0, 256, (4, 4, 3), np.uint8)).resize(size).save(path)
    with Server(root) as server:
        lines = run_program(python, "-c", BLOCKS["python"], server.address, *paths).splitlines()

    mean, std = (
        json.loads(re.search(rf"{key}=(\[.*?\])", BLOCKS["py"])[1]) for key in ("mean", "std")
    )
    for path, line in zip(paths, lines, strict=True):
        with Image.open(path) as image:
            pixels = (np.array(image.resize((224, 224), Image.Resampling.BILINEAR)) - mean) / std
        (logits,) = run_graph(create_network(), pixels.transpose(2, 0, 1)[None].astype("f4"))
        value, index, label = line.split(":")
        assert (int(index), label) == (logits.argmax(), f"class {logits.argmax()}")
        np.testing.assert_allclose(float(value), logits.max(), rtol=1e-3)
