"""Boxes are in the upright image's pixels, for every fit, region and orientation.

The networks locate a white rectangle, so the tests duplicate none of the server's geometry.
"""

import numpy as np
import pytest
from onnx import helper

from framelane import Client, File, Region
from tests.support.harness import Server
from tests.support.model_directories import make_model, write_detection_model
from tests.support.reference import apply_exif_orientation, encode_image

WIDTH, HEIGHT = 96, 64
MODELS = {
    "letterbox": ("yolov8", False, {"fit": "letterbox", "pad_value": 0}),
    "crop": ("yolov8", False, {"fit": "crop", "shortest_side": 100}),
    "stretch": ("detr_sigmoid", False, {"fit": "stretch"}),
    "fractions-of-the-input": ("detr_sigmoid", False, {"fit": "letterbox", "pad_value": 0}),
    "pad": ("detr_sigmoid", True, {"fit": "pad", "shortest_side": 48, "longest_side": 64}),
}
# For each EXIF orientation, the orientation that inverts it.
INVERSE_ORIENTATIONS = {1: 1, 2: 2, 3: 3, 4: 4, 5: 5, 6: 8, 7: 7, 8: 6}


def create_rectangle_detector(layout, has_mask):
    """Return a detector whose one candidate is the centre and size of the white pixels."""
    nodes, weights = [], {"one": np.array([1]), "half": np.float32(0.5)}

    def add_node(op_type, *inputs, name=None, **attributes):
        nodes.append(helper.make_node(op_type, inputs, [name or f"t{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def reduce_max(planes, axis):
        return add_node("ReduceMax", planes, axes=[axis], keepdims=0)

    grey, centres, sizes = reduce_max("image", 1), [], []
    for axis, length in ((1, WIDTH), (2, HEIGHT)):
        weights[f"coordinates{axis}"] = np.arange(length, dtype=np.float32) + 0.5
        weights[f"length{axis}"] = np.float32(length if layout != "yolov8" else 1)
        white = reduce_max(grey, axis)
        size = add_node("ReduceSum", white, "one")
        moment = add_node("ReduceSum", add_node("Mul", white, f"coordinates{axis}"), "one")
        centre = add_node("Div", moment, add_node("Max", size, "half"))
        unit = (
            add_node("ReduceSum", reduce_max("mask", axis), "one") if has_mask else f"length{axis}"
        )
        centres.append(add_node("Div", centre, add_node("Max", unit, "half")))
        sizes.append(add_node("Div", size, add_node("Max", unit, "half")))
    score = add_node("ReduceMax", reduce_max(grey, 1), axes=[1])
    if layout == "yolov8":
        weights["two"] = np.array([2])
        add_node(
            "Unsqueeze", add_node("Concat", *centres, *sizes, score, axis=1), "two", name="output"
        )
        outputs = {"output": ("float32", ["N", 5, 1])}
    else:
        add_node("Unsqueeze", score, "one", name="logits")
        add_node("Unsqueeze", add_node("Concat", *centres, *sizes, axis=1), "one", name="boxes")
        outputs = {"logits": ("float32", ["N", 1, 1]), "boxes": ("float32", ["N", 1, 4])}
    inputs = {"image": ("float32", ["N", 3, HEIGHT, WIDTH])}
    if has_mask:
        inputs["mask"] = ("float32", ["N", HEIGHT, WIDTH])
    return make_model(nodes, inputs, outputs, weights)


@pytest.fixture(scope="module")
def client(device, tmp_path_factory):
    models = tmp_path_factory.mktemp("detectors")
    for name, (layout, has_mask, fit) in MODELS.items():
        graph = create_rectangle_detector(layout, has_mask)
        write_detection_model(
            models / name,
            layout,
            graph,
            classes=1,
            extra_toml="batch_sizes = [2]\nlanes = 1",
            **fit,
        )
    with (
        Server(models, "--frontends", 0, device=device) as server,
        Client(server.address) as client,
    ):
        yield client


def draw_rectangle(width, height, box):
    pixels = np.zeros((height, width, 3), np.uint8)
    pixels[box[1] : box[3], box[0] : box[2]] = 255
    return pixels


def assert_detects_box(prediction, box):
    (detection,) = prediction.detections
    assert detection.box == pytest.approx(box, abs=0.6)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("size", [(400, 250), (230, 410)])
def test_a_box_is_in_the_upright_images_coordinates(client, model, size):
    x, y = size[0] // 2, size[1] // 2
    box = x - 70, y - 20, x + 30, y + 50
    files = [
        encode_image(
            apply_exif_orientation(draw_rectangle(*size, box), inverse),
            file_format,
            orientation,
            quality=100,
        )
        for orientation, inverse in INVERSE_ORIENTATIONS.items()
        for file_format in ("PNG", "JPEG")
    ]
    for result in client.infer(files, model):
        assert_detects_box(result, box)


@pytest.mark.parametrize("model", MODELS)
def test_a_regions_box_is_in_image_coordinates_and_clipped_to_the_region(client, model):
    box = 300, 200, 360, 250
    file = encode_image(
        apply_exif_orientation(draw_rectangle(640, 480, box), 8), "PNG", orientation=6
    )
    regions = [Region(200, 120, 300, 200), Region(250, 60, 170, 330), Region(310, 205, 40, 40)]
    (result,) = client.infer([File(file, regions)], model)
    wide, tall, inside = result.predictions
    assert_detects_box(wide, box)
    assert_detects_box(tall, box)
    # The crop covers only the centre of its region.
    assert_detects_box(
        inside, (310.8, 212.2, 349.2, 237.8) if model == "crop" else (310, 205, 350, 245)
    )


def test_a_mask_input_is_optional_and_defaults_to_ones(client):
    image = draw_rectangle(WIDTH, HEIGHT, (12, 8, 36, 24)).transpose(2, 0, 1)[None] / np.float32(
        255
    )
    mask = np.zeros((1, HEIGHT, WIDTH), np.float32)
    mask[:, :32, :48] = 1
    for inputs, box in (({"mask": mask}, [0.5] * 4), ({}, [0.25] * 4)):
        outputs = client.infer_tensors({"image": image} | inputs, "pad", outputs=["boxes"])
        np.testing.assert_allclose(outputs["boxes"], [[box]], atol=1e-5)
