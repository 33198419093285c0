"""Ultralytics' exports, served with no configuration, against its predictions from the same files.

The weights are random. ALL_EXPORTS=1 adds more forms and whole architectures, which take minutes.
"""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from framelane import Client
from tests.compat.tools import get_installed_path, run_program
from tests.compat.ultralytics_comparison import (
    PIXEL_TOLERANCE,
    SCORE_TOLERANCE,
    compare_detections,
    read_predictions,
)
from tests.support.harness import Server

pytestmark = pytest.mark.timeout(1200)  # The first test waits for every export.

PHOTO_COUNT = 6
SHALLOW = {"shallow": True, "imgsz": 160}
DETECTORS = {
    "raw": SHALLOW | {"model": "yolov5n", "imgsz": [128, 192], "batch": 2},
    "raw-segment": SHALLOW | {"model": "yolo11n-seg"},
    "raw-pose": SHALLOW | {"model": "yolov8n-pose", "dynamic": True},
    "end-to-end-segment": SHALLOW | {"model": "yolo26n-seg", "nms": False},
    "end-to-end-obb": SHALLOW | {"model": "yolo26n-obb", "nms": False},
    "nms": SHALLOW | {"model": "yolo11n", "nms": True, "conf": 0.3, "iou": 0.2, "max_det": 9},
    "nms-obb": SHALLOW | {"model": "yolo11n-obb", "nms": True, "iou": 0.2},
    "rtdetr": SHALLOW | {"model": "rtdetr-l"},
}
OTHERS = {
    "classify": SHALLOW | {"model": "yolo11n-cls", "imgsz": 64},
    "semantic": SHALLOW | {"model": "yolo26n-sem"},
    "depth": SHALLOW | {"model": "yolo26n-depth"},
}
if os.environ.get("ALL_EXPORTS"):
    DETECTORS |= {
        "raw-obb": SHALLOW | {"model": "yolo11n-obb"},
        "end-to-end": SHALLOW | {"model": "yolov10n", "nms": False},
        "end-to-end-pose": SHALLOW | {"model": "yolo26n-pose", "nms": False},
        "nms-segment": SHALLOW | {"model": "yolo11n-seg", "nms": True, "agnostic_nms": True},
    }
    ARCHITECTURES = "yolov5n", "yolov8n", "yolov9t", "yolov10n", "yolo11n", "yolo12n", "yolo26n"
    DETECTORS |= {name: {"model": name, "imgsz": 160} for name in (*ARCHITECTURES, "rtdetr-l")}


@pytest.fixture(scope="module")
def photos(data):
    return sorted((data / "coco").glob("*.jpg"))[8 : 8 + PHOTO_COUNT]


@pytest.fixture(scope="module")
def exports(photos, tmp_path_factory):
    """A directory with each ONNX file, and the library's predictions."""
    python, directory = (
        get_installed_path("ultralytics/bin/python"),
        tmp_path_factory.mktemp("yolo"),
    )
    environment = {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0", "YOLO_VERBOSE": "0"}
    environment["YOLO_CONFIG_DIR"] = str(tmp_path_factory.mktemp("settings"))
    for program, arguments in (
        ("ultralytics_exports.py", [json.dumps(DETECTORS | OTHERS)]),
        ("ultralytics_predictions.py", []),
    ):
        command = python, Path(__file__).with_name(program), directory, *arguments, *photos
        run_program(*command, extra_environment=environment, timeout=900)
    return directory


@pytest.fixture(scope="module")
def server(exports):
    running_server = Server(exports, "--frontends", 0, "--lanes", 1)
    try:
        running_server.wait_for_log("Ready")
        yield running_server
    finally:
        assert "Traceback" not in running_server.close()


@pytest.fixture
def infer_photos(server, exports, photos):
    """Returns the server's results and the library's."""

    def infer_photos(name):
        with Client(server.address) as client:
            results = client.infer(photos, name, timeout=60)
        assert "fixes its batch size" not in server.log
        return results, read_predictions(exports / f"{name}.npz")

    return infer_photos


@pytest.mark.parametrize("name", DETECTORS)
def test_detections_match(infer_photos, name):
    comparison = compare_detections(*infer_photos(name), DETECTORS[name].get("conf", 0.25))
    assert comparison.matched_count >= 20
    assert len(comparison.labels) >= (1 if "pose" in name else 3)
    assert comparison.unmatched_count == 0
    if "segment" in name:
        assert np.mean(comparison.mask_ious) >= 0.98
        assert np.mean(np.array(comparison.mask_ious) >= 0.98) >= 0.9
    if "pose" in name:
        limits = PIXEL_TOLERANCE, PIXEL_TOLERANCE, SCORE_TOLERANCE
        assert (np.max(comparison.keypoint_errors, axis=0) <= limits).all()


def test_classes_match(infer_photos):
    results, predictions = infer_photos("classify")
    assert len({result.classes[0].index for result in results}) >= 3
    for result, expected in zip(results, predictions, strict=True):
        scores = [entry.score for entry in result.classes]
        assert scores == pytest.approx(
            expected["probs"][[c.index for c in result.classes]], rel=0.02
        )
        assert scores[0] == pytest.approx(expected["probs"].max(), rel=0.02)


def test_class_maps_match(infer_photos):
    for result, expected in zip(*infer_photos("semantic"), strict=True):
        assert len(np.unique(result.segmentation)) >= 3
        # The library's nearest neighbour is offset by half a pixel of the network's map.
        assert np.mean(result.segmentation == expected["semantic_mask"]) >= 0.97


def test_depth_matches(infer_photos):
    for result, expected in zip(*infer_photos("depth"), strict=True):
        assert result.depth.std() > 0.05 * result.depth.mean()
        assert np.mean(abs(result.depth / expected["depth"] - 1) <= 0.01) >= 0.99
