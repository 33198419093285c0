"""Model directories that release 0.1.0 wrote still load, and return the same results.

`stored/` has that release's `model.toml` files and results. Never regenerate them.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

from framelane import Client
from tests.support.harness import Server
from tests.support.model_directories import (
    create_arithmetic_graph,
    create_detector_graph,
    create_reshape_graph,
    write_echo_model,
    write_tiny_resnet,
)
from tests.support.model_loading import load_model_from_path

STORED_DIRECTORY = Path(__file__).parents[1] / "support" / "stored"


def write_stored_models(root):
    resnet = write_tiny_resnet(root / ".checkpoint")
    graphs = {
        "classifier": (load_model_from_path(resnet).network, 10),
        "embedder": (create_reshape_graph(4, 4, {"features": (6, 8)}), 0),
        "detr": (create_detector_graph("detr", mask=True), 3),
        "yolov5": (create_detector_graph("yolov5"), 3),
        "tensors": (create_arithmetic_graph(), 0),
    }
    echo = write_echo_model(root / "mean_image", width=4, height=3)
    np.save(echo / "mean.npy", np.arange(36, dtype="f4").reshape(3, 4, 3))
    graphs["mean_image"] = onnx.load(echo / "model.onnx"), 36
    for name, (graph, label_count) in graphs.items():
        (directory := root / name).mkdir(exist_ok=True)
        onnx.save(graph, directory / "model.onnx")
        (directory / "labels.txt").write_text("".join(f"{n}\n" for n in range(label_count)))
        shutil.copy(STORED_DIRECTORY / f"{name}.toml", directory / "model.toml")
    return list(graphs)


def collect_results(root):
    pixels = np.random.default_rng(0).integers(0, 256, (50, 70, 3), np.uint8)
    names, results = write_stored_models(root), {}
    with Server(root) as server, Client(server.address) as client:
        for name in names:
            if name == "tensors":
                inputs = {"a": np.full((1, 4), 0.5, "f4"), "b": np.int32([[1, 2, 3, 4]])}
                results[name] = client.infer_tensors(inputs, name)["sum"].ravel().tolist()
                continue
            (result,) = client.infer([pixels], name, top_k=3)
            rows = [(item.index, item.score) for item in result.classes]
            rows += [(item.index, item.score, *item.box) for item in result.detections]
            results[name] = np.ravel(rows or result.embedding).tolist()
    return results


def test_stored_models_return_the_same_results(tmp_path):
    expected = json.loads((STORED_DIRECTORY / "results.json").read_text())
    # That release approximated OpenCV's resize, which is now exact. Pixels differ by up to 1.
    relative_tolerances = {"yolov5": 5e-3}
    assert collect_results(tmp_path) == {
        name: pytest.approx(values, rel=relative_tolerances.get(name, 0), abs=1e-4)
        for name, values in expected.items()
    }
