"""YuNet and FastestDet, with real weights, in the generic layout of examples/decode_boxes.py.

The references decode the original graphs' outputs in NumPy, as their authors describe.
"""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from framelane import Client
from tests.support.harness import Server
from tests.support.reference import resize_image

onnxruntime = pytest.importorskip("onnxruntime")

EXAMPLE = Path(__file__).parents[2] / "examples" / "decode_boxes.py"
FILES = {"yunet": "yunet_n_640_640.onnx", "fastestdet": "fastestdet_352.onnx"}
PHOTO_COUNT, SCORE_TOLERANCE = 16, 0.01


@pytest.fixture(scope="module")
def server(data, device, tmp_path_factory):
    models = tmp_path_factory.mktemp("detectors")
    for name, file in FILES.items():
        command = [sys.executable, EXAMPLE, name, data / "models" / file, models / name]
        command += ["--labels", data / "models/fastestdet_labels.txt"] * (name == "fastestdet")
        subprocess.run(command, check=True)
        settings = models / name / "model.toml"
        settings.write_text('batch_sizes = [2]\nprecision = "fp32"\n' + settings.read_text())
    with Server(models, "--frontends", 0, "--lanes", 1, device=device) as running_server:
        yield running_server


@pytest.fixture(scope="module")
def photos(data):
    return sorted((data / "coco").glob("*.jpg"))[:PHOTO_COUNT]


def compute_iou(first, second):
    sides = np.minimum(first[2:4], second[2:4]) - np.maximum(first[:2], second[:2])
    intersection = sides.clip(0).prod()
    areas = [np.subtract(box[2:4], box[:2]).prod() for box in (first, second)]
    return intersection / (sum(areas) - intersection)


def select_detections(candidates, min_score):
    """Each candidate has a score, a class index, four edges and any keypoints."""
    kept = []
    for row in sorted(candidates[candidates[:, 0] > min_score], key=lambda row: -row[0]):
        if all(compute_iou(row[2:], other[2:]) <= 0.45 for other in kept):
            kept.append(row)
    return np.reshape(kept, (-1, candidates.shape[1]))


def detect_faces(session, rgb):
    size = np.array(rgb.shape[1::-1])
    width, height = resized = (size * 640 / size.max()).round().astype(int)
    canvas = np.zeros((1, 640, 640, 3), np.float32)
    canvas[0, :height, :width] = resize_image(rgb, width, height, resizer="opencv")[..., ::-1]
    levels = []
    for stride in (8, 16, 32):
        names = [f"{kind}_{stride}" for kind in ("cls", "obj", "bbox", "kps")]
        outputs = session.run(names, {"input": canvas.transpose(0, 3, 1, 2)})
        (probabilities,), (objectness,), (boxes,), (points,) = outputs
        cells = np.column_stack(np.divmod(np.arange(len(boxes)), 640 // stride)[::-1])
        centres, radii = cells + boxes[:, :2], np.exp(boxes[:, 2:]) / 2
        points = np.hstack([centres - radii, centres + radii, points + np.tile(cells, 5)])
        points *= np.tile(stride * size / resized, 7)
        levels.append(np.hstack([probabilities * objectness, 0 * objectness, points]))
    return select_detections(np.vstack(levels), 0.5)


def detect_objects(session, rgb):
    size = np.array(rgb.shape[1::-1])
    image = np.float32(resize_image(rgb, 352, 352)[None, ..., ::-1]) / 255
    (grid,) = session.run(None, {"input.1": image.transpose(0, 3, 1, 2)})
    rows = grid.reshape(85, -1).T
    cells = np.column_stack(np.divmod(np.arange(len(rows)), 22)[::-1])
    centres, radii = (cells + np.tanh(rows[:, 1:3])) / 22, 0.5 / (1 + np.exp(-rows[:, 3:5]))
    scores = rows[:, 0] ** 0.6 * rows[:, 5:].max(axis=1) ** 0.4
    corners = (centres - radii) * size, (centres + radii) * size
    return select_detections(np.column_stack([scores, rows[:, 5:].argmax(axis=1), *corners]), 0.65)


@pytest.mark.parametrize(
    ("name", "detect", "min_score"),
    [("yunet", detect_faces, 0.5), ("fastestdet", detect_objects, 0.65)],
)
def test_detections_match_the_authors_decoding(server, data, photos, name, detect, min_score):
    session = onnxruntime.InferenceSession(data / "models" / FILES[name])
    with Client(server.address) as client:
        results = client.infer(photos, name, timeout=60)
    count, threshold = 0, min_score + SCORE_TOLERANCE
    for photo, result in zip(photos, results, strict=True):
        with Image.open(photo) as image:
            expected, size = detect(session, np.asarray(image.convert("RGB"))), image.size
        assert len(result.detections) >= (expected[:, 0] > threshold).sum()
        for detection in (each for each in result.detections if each.score > threshold):
            points = [] if detection.keypoints is None else detection.keypoints[:, :2].ravel()
            coordinates = np.reshape([*detection.box, *points], (-1, 2))
            assert any(
                abs(row[0] - detection.score) <= SCORE_TOLERANCE
                and row[1] == detection.index
                and abs(row[2:].reshape(-1, 2).clip(0, size) - coordinates).max() <= 1
                for row in expected
            )
            count += 1
    assert count >= 10
    assert f"{name} was exported for batches of 1, and accepts any" in server.log


@pytest.mark.parametrize("name", FILES)
def test_faces_and_people_are_in_the_boxes_of_cocos_people(server, data, photos, name):
    annotations = json.loads((data / "coco/annotations.json").read_text())["annotations"]
    with Client(server.address) as client:
        results = client.infer(photos, name, timeout=60)
    is_on_person = []
    for photo, result in zip(photos, results, strict=True):
        key = int(photo.stem), 1
        people = [a["bbox"] for a in annotations if (a["image_id"], a["category_id"]) == key]
        for detection in (each for each in result.detections if each.label in ("face", "person")):
            x, y = np.reshape(detection.box, (2, 2)).mean(axis=0)
            is_on_person.append(any(0 < x - a < w and 0 < y - b < h for a, b, w, h in people))
    assert len(is_on_person) >= 8
    assert np.mean(is_on_person) >= 0.75
