"""Regions, boxes and detections as a frame's `regions`, in both clients and in process."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

from framelane import Box, Detection, File, Pixels, Region
from tests.support.clients import CLIENT_CLASSES, SAMPLE_IMAGES, encode_png
from tests.support.harness import Server
from tests.support.model_directories import write_detection_model
from tests.support.reference import apply_exif_orientation, assert_echoes, encode_image

IMAGE = np.random.default_rng(0).integers(0, 256, (60, 90, 3), np.uint8)
# Each region, with the pixels that it selects.
CASES = [
    (Region(10, 20, 30, 40), IMAGE[20:60, 10:40]),
    ((10, 20, 30, 40), IMAGE[20:60, 10:40]),
    (np.array([10, 20, 30, 40]), IMAGE[20:60, 10:40]),
    (Box(10, 20, 30, 40), IMAGE[20:40, 10:30]),
    (Box(*np.float32([10.9, 20.9, 30.1, 40.1])), IMAGE[20:41, 10:31]),
    (Detection(0, "object", 0.5, Box(0.5, 0, 89.5, 60)), IMAGE),
    (Box(-7.5, -1, 12, 9), IMAGE[:9, :12]),
    (Box(0, 5, 0, 9), IMAGE[5:9, :1]),
    (Box(70.5, 50, 95.5, 1e12), IMAGE[50:, 70:]),
    (Box(90, 5, 90, 9), IMAGE[5:9, 89:]),
]


@pytest.fixture(scope="module")
def address(echo, tmp_path_factory):
    directory = tmp_path_factory.mktemp("models") / "detector"
    with Server(
        echo, write_detection_model(directory, "yolov8", detection="min_score = 0.5")
    ) as server:
        yield server.address


@pytest.fixture(params=CLIENT_CLASSES)
def client(request, address):
    with request.param(address) as client:
        yield client


@pytest.fixture(params=["infer", "map", "stream"])
def run_inference(request, client):
    method = getattr(client, request.param)
    return lambda images, model, **options: list(method(images, model, **options))


def assert_selects_pixels(predictions, cases):
    for prediction, (_, expected) in zip(predictions, cases, strict=True):
        assert_echoes(prediction, expected)


def test_a_box_is_rounded_outwards_and_clipped(run_inference):
    regions = [region for region, _ in CASES]
    rotated_file = encode_image(apply_exif_orientation(IMAGE, 8), "PNG", orientation=6)
    images = [Pixels(IMAGE, regions=regions), File(rotated_file, regions)]
    raw, file = run_inference(images, "echo", logits=True)
    assert_selects_pixels(raw.predictions, CASES)
    assert_selects_pixels(file.predictions, CASES)


def test_empty_regions_get_no_predictions(run_inference):
    empty = [
        File(encode_png(IMAGE), []),
        Pixels(IMAGE, regions=()),
        Pixels(IMAGE, regions=np.zeros((0, 4))),
    ]
    results = run_inference(
        [*empty, File(encode_png(IMAGE)), *empty, Pixels(IMAGE), *empty], "echo"
    )
    assert [len(result.predictions) for result in results] == [0, 0, 0, 1, 0, 0, 0, 1, 0, 0, 0]
    assert {result.error for result in results} == {None}
    (result,) = run_inference(empty[:1], "echo")
    assert (result.error, result.classes, result.detections) == (None, [], [])


def test_detections_come_from_all_regions_and_can_be_regions(run_inference):
    strip = np.hstack(SAMPLE_IMAGES[:3])
    regions = [Region(x, 0, 64, 64) for x in (0, 64, 128)]
    images = [Pixels(strip, regions=regions), *(Pixels(strip, regions=[r]) for r in regions)]
    combined, *separate = run_inference(images, "detector")
    assert all(result.detections for result in separate)
    expected = [(d.score, d.index, *d.box) for result in separate for d in result.detections]
    actual = [(d.score, d.index, *d.box) for d in combined.detections]
    np.testing.assert_allclose(actual, sorted(expected, key=lambda row: -row[0]), atol=1e-3)

    (result,) = run_inference([Pixels(strip, regions=combined.detections)], "echo")
    assert (result.error, len(result.predictions)) == (None, len(actual))


@pytest.mark.parametrize(
    ("regions", "message"),
    [
        ([Box(30, 0, 10, 9)], "left <= right"),
        ([Box(0, 0, math.nan, 9)], "must be finite"),
        ([Box(0, 0, math.inf, 9)], "must be finite"),
        ([Box(95, 0, 99, 9)], "not inside the 90x60 image"),
        ([Box(0, -9, 9, -2)], "intersect the image"),
        ([(0.5, 0, 9, 9)], "four non-negative 32-bit integers"),
        ([Region(-1, 0, 9, 9)], "non-negative"),
        ([Region(85, 0, 9, 9)], "not inside the 90x60 image"),
        (Box(0, 0, 9, 9), "must be a list"),
    ],
)
def test_an_invalid_region_fails_only_its_image(client, regions, message):
    invalid, valid = client.infer([Pixels(IMAGE, regions=regions), IMAGE], "echo")
    assert message in invalid.error
    assert valid.error is None


@pytest.mark.gpu
def test_the_in_process_api_reads_regions_as_the_client_does(echo):
    import cupy as cp

    from framelane_server.pipeline import Pipeline

    image, cases = cp.asarray(IMAGE), CASES
    empty = Pixels(image, regions=[])
    frames = [empty, Pixels(image, regions=[region for region, _ in cases]), empty]
    with Pipeline(echo) as pipeline:
        rows = pipeline.submit(frames, logits=True).on_host().logits
        assert_selects_pixels([SimpleNamespace(logits=row) for row in rows], cases)
        assert len(pipeline.submit([empty]).on_host().classes) == 0
        with pytest.raises(ValueError, match=r"frame 1: .*not inside"):
            pipeline.submit([image, Pixels(image, regions=[Box(95, 0, 99, 9)])])
