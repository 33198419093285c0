"""Ultralytics' client reads a model's labels and input size from `ModelConfig`."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

from tests.compat.tools import get_installed_path, run_program
from tests.support.harness import Server
from tests.support.inference_calls import create_solid_png
from tests.support.model_directories import make_model, run_graph

COLOUR = 10, 200, 30
METADATA = {"task": "classify", "stride": 1, "batch": 1, "imgsz": [32, 32], "channels": 3}
METADATA["names"] = {0: "red", 1: "green", 2: "blue"}


def test_ultralytics_classifies_over_grpc_and_rest(tmp_path):
    python = get_installed_path("ultralytics/bin/python")
    nodes = [
        make_node("ReduceMean", ["images"], ["means"], axes=[2, 3], keepdims=0),
        make_node("Softmax", ["means"], ["output0"]),
    ]
    graph = make_model(nodes, {"images": ("f4", [1, 3, 32, 32])}, {"output0": ("f4", [1, 3])})
    model_directory, image_path = tmp_path / "colours", tmp_path / "green.png"
    (model_directory / "1").mkdir(parents=True)
    onnx.save(graph, model_directory / "1/model.onnx")
    (model_directory / "config.pbtxt").write_text(
        f'parameters {{ key: "metadata" value {{ string_value: "{METADATA}" }} }}'
    )
    image_path.write_bytes(create_solid_png(COLOUR, (48, 40)))
    environment = {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0", "YOLO_VERBOSE": "0"}
    environment["YOLO_CONFIG_DIR"] = str(tmp_path)

    with Server(model_directory, "--http-port", 0) as server:
        urls = f"grpc://{server.address}/colours", f"http://{server.rest_address}/colours"
        program = Path(__file__).with_name("ultralytics_program.py")
        output = run_program(
            python, program, image_path, *urls, extra_environment=environment, cwd=tmp_path
        )

    pixels = np.tile(np.float32(COLOUR).reshape(1, 3, 1, 1) / 255, (32, 32))
    expected = ["green", pytest.approx(run_graph(graph, pixels)[0].tolist(), abs=1e-5)]
    assert json.loads(output.splitlines()[-1]) == [expected, expected]
