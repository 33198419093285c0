"""Verification of a detector: what may differ from the reference, and what may not."""

import numpy as np
import pytest

from framelane_server.backends.verification import compute_min_cosine, verify_outputs
from framelane_server.common.tensors import Signature, TensorSpec
from framelane_server.frames.preprocess import Preprocess
from framelane_server.model import ImageModelInfo
from framelane_server.tasks.detection import DetectionConfig, DetectionTask

IMAGE_COUNT, QUERY_COUNT, OBJECT_COUNT = 8, 100, 12


def verify_detector(actual, expected, **settings):
    """Each output has a row for every image."""
    specs = (TensorSpec(str(i), "float32", (-1, *o.shape[1:])) for i, o in enumerate(expected))
    signature, preprocess = Signature((), tuple(specs)), Preprocess(width=640, height=640)
    task = DetectionTask(DetectionConfig(**settings), signature, preprocess, "abcde")
    engines, reference = (
        {"batches of 8": [*zip(*actual, strict=True)]},
        [*zip(*expected, strict=True)],
    )
    return verify_outputs(ImageModelInfo.from_task("m", task), "fp16", engines, reference, "it")


def generate_detr_outputs(has_objects=True):
    random = np.random.default_rng(0)
    logits = random.normal(0, 1, (IMAGE_COUNT, QUERY_COUNT, 6))
    logits[..., -1] = 12
    logits[:, :OBJECT_COUNT, -1] = -1 if has_objects else 6
    logits[:, range(OBJECT_COUNT), random.integers(0, 5, OBJECT_COUNT)] += 3
    return logits, random.uniform(0.1, 0.6, (IMAGE_COUNT, QUERY_COUNT, 4))


@pytest.mark.parametrize("has_objects", [True, False])
def test_queries_that_detect_nothing_may_differ_and_so_may_the_order(has_objects):
    logits, boxes = expected = generate_detr_outputs(has_objects)
    random = np.random.default_rng(1)
    logits, boxes = logits + random.normal(0, 0.02, logits.shape), boxes + 0.001
    boxes[:, OBJECT_COUNT:] = random.random(boxes[:, OBJECT_COUNT:].shape)
    assert compute_min_cosine(*(b.reshape(IMAGE_COUNT, -1) for b in (boxes, expected[1]))) < 0.9
    result = verify_detector((logits[:, ::-1], boxes[:, ::-1]), expected, layout="detr")
    assert result.passed
    assert result.summary.endswith("of the detections agree with it")


BROKEN_ENGINES = {
    "zeros": lambda logits, boxes: (logits * 0, boxes * 0),
    "no objects": lambda logits, boxes: (logits + np.eye(6)[-1] * 30, boxes),
    "other scores": lambda logits, boxes: (logits * 0.7, boxes),
    "other classes": lambda logits, boxes: (logits[..., [1, 2, 3, 4, 0, 5]], boxes),
    "shifted boxes": lambda logits, boxes: (logits, boxes + np.array([0.1, 0, 0, 0])),
    "boxes of other queries": lambda logits, boxes: (logits, np.roll(boxes, 1, axis=1)),
    "one wrong row": lambda *outputs: [a[[0, 1, 2, 3, 4, 5, 6, 6]] for a in outputs],
    "further objects": lambda logits, boxes: (logits - (logits == 12) * 20, boxes),
}


@pytest.mark.parametrize("has_objects", [True, False])
@pytest.mark.parametrize("fault", BROKEN_ENGINES)
def test_a_broken_engine_fails_even_on_images_without_objects(fault, has_objects):
    expected = generate_detr_outputs(has_objects)
    result = verify_detector(BROKEN_ENGINES[fault](*expected), expected, layout="detr")
    assert not result.passed
    assert result.message.startswith("in batches of 8, ")
    assert "agree with it, below" in result.message


def test_an_overflow_fails_even_in_a_query_that_detects_nothing():
    expected, actual = generate_detr_outputs(), generate_detr_outputs()
    actual[1][3, -1, 0] = np.inf
    assert "its output 1 is not finite" in verify_detector(actual, expected, layout="detr").message


@pytest.mark.parametrize(
    ("settings", "extra_count", "scale"),
    [({"keypoint_shape": (3, 2)}, 6, 300), ({"oriented": True}, 1, 3), ({"masks": True}, 4, 1)],
)
def test_keypoints_angles_and_masks_must_agree_too(settings, extra_count, scale):
    random, shape = np.random.default_rng(0), (IMAGE_COUNT, QUERY_COUNT)
    boxes = random.uniform((0, 0, 100, 30), (640, 640, 200, 60), (*shape, 4))
    scores, extras = random.random((*shape, 5)), random.uniform(-1, 1, (*shape, extra_count))
    prototypes = [random.normal(size=(IMAGE_COUNT, 4, 40, 40))] * ("masks" in settings)

    def create_outputs(error):
        noisy = extras + random.normal(0, error, extras.shape)
        return np.dstack([boxes, scores, noisy * scale]).swapaxes(1, 2), *prototypes

    settings = settings | {"layout": "yolov8", "max_detections": 10}
    assert verify_detector(create_outputs(0.002), create_outputs(0), **settings).passed
    assert not verify_detector(create_outputs(0.3), create_outputs(0), **settings).passed


def test_a_tie_between_classes_may_be_broken_differently():
    """An untrained head gives every class the same score, apart from rounding errors."""
    random, shape = np.random.default_rng(0), (IMAGE_COUNT, QUERY_COUNT)
    boxes = random.uniform(20, 300, (*shape, 4))
    first, second = (
        [np.dstack([boxes, random.normal(1e-3, 1e-9, (*shape, 5))]).swapaxes(1, 2)]
        for _ in range(2)
    )
    assert verify_detector(first, second, layout="yolov8").passed
