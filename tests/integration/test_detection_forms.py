"""Masks, keypoints and oriented boxes through both APIs, for outputs whose results are known.

Each network returns fixed candidates in a 64 x 64 input, whatever the image.
"""

import math

import numpy as np
import pytest
from onnx import helper

from framelane import Client, File, Region
from tests.support.harness import Server
from tests.support.inference_calls import (
    build_grpc_request,
    build_image_case,
    create_inference_stub,
    create_solid_png,
    parse_output_arrays,
)
from tests.support.model_directories import make_model, write_detection_model

SIZE = 64
# Letterboxed, it is scaled by 1/4, and starts at row 16 of the input.
IMAGE = create_solid_png((9, 9, 9), (256, 128))
CELL_CENTRES = np.arange(16) * 4 + 2
# The first is positive left of x = 20, and the second above y = 30.
PROTOTYPES = np.stack(np.broadcast_arrays(20 - CELL_CENTRES, 30 - CELL_CENTRES[:, None]))
# A centre, a size, two class scores and the form's own values.
MASK_ROWS = [
    [20, 30, 20.1, 10.1, 0.9, 0, 1, 0],
    [50, 30, 10, 10, 0.8, 0, 1, 0],  # Its mask is empty.
    [50, 30, 12, 20, 0, 0.7, 0, 1],
]
KEYPOINT_ROWS = [[20, 30, 20, 10, 0.9, 0, 12, 26, 0.75, 70, 10, 0.5]]
ORIENTED_ROWS = [
    [32, 32, 24, 4, 0.9, 0, math.pi / 4],
    [32, 32, 24, 4, 0.8, 0, -math.pi / 4],  # It crosses the first, within the same enclosing box.
    [32, 32, 25, 4, 0.7, 0, math.pi / 4 + 0.03],
    [32, 32, 25, 4, 0, 0.6, math.pi / 4],
]
GENERIC_OUTPUTS = {
    "corners": np.float32([[0, 0.25, 0.5, 0.5], [0, 0.25, 0.5, 0.51], [0, 0, 1, 1]]),
    "confidence": np.float32([0.8, 0.9, 0.99]),
    "ids": np.int64([0, 1, -1]),
}
GENERIC_TABLE = """boxes = "corners"
scores = "confidence"
classes = "ids"
box_format = "corners"
box_units = "fractions"
"""


def create_constant_graph(outputs):
    nodes = [
        helper.make_node("ReduceMean", ["image"], ["mean"], keepdims=0),
        helper.make_node("Mul", ["mean", "zero"], ["zeros"]),
    ]
    for name, array in outputs.items():
        element_type = helper.np_dtype_to_tensor_dtype(array.dtype)
        nodes.append(helper.make_node("Add", ["zeros", f"{name}/values"], [f"{name}/sum"]))
        nodes.append(helper.make_node("Cast", [f"{name}/sum"], [name], to=element_type))
    return make_model(
        nodes,
        {"image": ("f4", [1, 3, SIZE, SIZE])},
        {name: (array.dtype, [1, *array.shape]) for name, array in outputs.items()},
        {"zero": np.float32(0)}
        | {f"{name}/values": np.float32([a]) for name, a in outputs.items()},
    )


@pytest.fixture(scope="module")
def server(device, tmp_path_factory):
    models = tmp_path_factory.mktemp("forms")

    def write_model(name, layout, table, outputs):
        graph, extra_toml = create_constant_graph(outputs), "batch_sizes = [1]\nlanes = 1"
        settings = {"classes": 2, "extra_toml": extra_toml, "detection": table, "fit": "letterbox"}
        write_detection_model(models / name, layout, graph, **settings)

    for name, table, rows, others in (
        ("masks", "masks = true", MASK_ROWS, {"prototypes": np.float32(PROTOTYPES)}),
        ("keypoints", "keypoint_shape = [2, 3]", KEYPOINT_ROWS, {}),
        ("oriented", "oriented = true", ORIENTED_ROWS, {}),
    ):
        write_model(name, "yolov8", table, others | {"head": np.float32(rows).T})
    write_model("generic", "generic", GENERIC_TABLE, GENERIC_OUTPUTS)
    table = GENERIC_TABLE + "max_overlap = 0.5\nclass_agnostic = true"
    write_model("suppressing", "generic", table, GENERIC_OUTPUTS)
    with Server(models, "--frontends", 0, device=device) as running_server:
        yield running_server


@pytest.fixture(scope="module")
def client(server):
    with Client(server.address) as client:
        yield client


def fetch_tensors(server, model):
    request = build_grpc_request(build_image_case(model, [IMAGE, IMAGE]))
    return parse_output_arrays(create_inference_stub(server).ModelInfer(request))


def test_a_mask_covers_its_box_and_an_empty_one_drops_its_detection(client):
    first, second = client.infer([IMAGE], "masks")[0].detections
    assert first.box == pytest.approx((39.8, 35.8, 120.2, 76.2), abs=1e-3)
    assert first.mask_origin == (39, 35)
    expected = np.zeros((42, 82), bool)
    expected[1:-1, 1:41] = True  # The centres of the outer pixels are outside the box.
    np.testing.assert_array_equal(first.mask, expected)
    assert (second.label, second.mask_origin, second.mask.shape) == ("class 1", (176, 16), (80, 48))
    np.testing.assert_array_equal(second.mask.all(axis=1), np.arange(80) < 40)
    assert not second.mask[40:].any()


def test_stricter_options_keep_the_first_masks(client):
    (everything,) = client.infer([IMAGE], "masks", top_k=2)
    assert len(everything.detections) == 2
    (only,) = client.infer([IMAGE], "masks", min_score=0.75)[0].detections
    np.testing.assert_array_equal(only.mask, everything.detections[0].mask)
    assert client.infer([IMAGE], "masks", min_score=0.95)[0].detections == []


def test_a_regions_mask_is_in_the_images_coordinates(client):
    regions = [Region(100, 50, 64, 64), Region(0, 0, 256, 128)]
    small, whole = client.infer([File(IMAGE, regions)], "masks")[0].predictions
    assert small.detections[0].mask_origin == (109, 74)
    assert (small.detections[0].mask.sum(), whole.detections[0].mask.sum()) == (100, 1600)


def test_keypoints_are_in_the_images_pixels_and_clipped_to_it(client):
    (detection,) = client.infer([IMAGE], "keypoints")[0].detections
    assert detection.keypoints.tolist() == [[48, 40, 0.75], [256, 0, 0.5]]
    assert (detection.mask, detection.oriented_box) == (None, None)


def test_oriented_boxes_are_suppressed_by_their_rotated_overlap(client):
    detections = client.infer([IMAGE], "oriented")[0].detections
    assert [each.score for each in detections] == pytest.approx([0.9, 0.8, 0.6])
    assert detections[1].oriented_box == pytest.approx((128, 64, 96, 16, -math.pi / 4), abs=1e-4)
    corners = np.array(detections[1].oriented_box.get_corners())
    assert detections[1].box == pytest.approx(
        (*corners.min(axis=0), *corners.max(axis=0)), abs=1e-3
    )


def test_the_generic_layout_reads_named_outputs_and_suppresses_only_if_configured(client):
    (result,) = client.infer([IMAGE], "generic")
    assert [each.index for each in result.detections] == [1, 0]
    assert result.detections[1].box == pytest.approx((0, 0, 128, 64))
    assert client.infer([IMAGE], "suppressing")[0].detections == result.detections[:1]


def test_the_open_inference_protocol_pads_each_form(server, client):
    tensors = fetch_tensors(server, "masks")
    masks = [each.mask for each in client.infer([IMAGE], "masks")[0].detections]
    bits = np.concatenate([np.packbits(mask, axis=1) for mask in masks], axis=None)
    np.testing.assert_array_equal(tensors["MASKS"], [bits, bits])
    assert tensors["CLASSES"].tolist() == [[0, 1] + [-1] * 298] * 2

    keypoints = fetch_tensors(server, "keypoints")["KEYPOINTS"]
    assert (keypoints.shape, keypoints[1, 0, 0].tolist()) == ((2, 300, 2, 3), [48, 40, 0.75])
    assert not keypoints[:, 1:].any()
    boxes = fetch_tensors(server, "oriented")["ORIENTED_BOXES"]
    assert (boxes.shape, boxes.any(axis=2).sum(axis=1).tolist()) == ((2, 300, 5), [3, 3])


@pytest.mark.gpu
def test_the_in_process_api_returns_masks(tmp_path):
    import cupy as cp

    from framelane_server.pipeline import Pipeline

    outputs = {"head": np.float32(MASK_ROWS).T, "prototypes": np.float32(PROTOTYPES)}
    settings = {"classes": 2, "detection": "masks = true", "extra_toml": "batch_sizes = [1]"}
    write_detection_model(tmp_path / "net", "yolov8", create_constant_graph(outputs), **settings)
    with Pipeline(tmp_path / "net", lanes=1, cache_dir=tmp_path) as pipeline:
        result = pipeline.submit([cp.zeros((SIZE, SIZE, 3), np.uint8)] * 2, top_k=3).on_host()
    assert result.classes.tolist() == [[0, 1, -1]] * 2
    assert [np.unpackbits(row).sum() for row in result.masks] == [10 * 10 + 12 * 10] * 2
