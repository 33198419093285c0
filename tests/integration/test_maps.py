"""Segmentation, depth and image-to-tensors models, through each API."""

import io
from concurrent.futures import ThreadPoolExecutor

import cv2
import grpc
import numpy as np
import pytest
from PIL import Image

from framelane import Client, Pixels, Region
from framelane_proto.inference import inference_pb2
from framelane_proto.v1 import vision_pb2 as pb
from tests.support import inference_calls as calls
from tests.support.harness import Server
from tests.support.maps import (
    INPUT_HEIGHT,
    INPUT_WIDTH,
    resize_aligned,
    resize_channels,
    write_map_model,
)
from tests.support.model_directories import create_reshape_graph, write_image_model
from tests.support.reference import create_test_image

RGB = create_test_image(203, 131)
LABELS = ["sky", "road", "tree", "car", "person"]
TENSOR_SHAPES = {"heatmap": (2, 3, 5), "vector": (7,)}


@pytest.fixture(scope="module")
def server(device, tmp_path_factory):
    models = tmp_path_factory.mktemp("maps")

    def write_segmenter(name, channel_count, table="", **settings):
        write_map_model(models / name, "segmentation", channel_count, table=table, **settings)
        (models / name / "labels.txt").write_text("\n".join(LABELS))

    labels = 'labels = "labels.txt"'
    write_segmenter("classes", 5, stride=4, top_level=labels)
    write_segmenter("letterboxed", 5, stride=2, fit="letterbox", pad_value=255)
    last_node = "Transpose", {"perm": [0, 2, 3, 1]}
    write_segmenter("wide", 300, 'layout = "interleaved"', stride=2, last_node=last_node)
    write_segmenter("foreground", 1, 'values = "foreground_logit"', stride=2)
    table, last_node = 'values = "class_indices"', ("ArgMax", {"axis": 1})
    write_segmenter("indices", 5, table, last_node=last_node, top_level=labels)
    write_map_model(models / "depth", "depth", 1, fit="letterbox", pad_value=255)
    table = 'interpolation = "bilinear"\nalign_corners = true'
    write_map_model(models / "aligned", "depth", 1, stride=2, table=table)
    graph = create_reshape_graph(4, 4, TENSOR_SHAPES)
    write_image_model(models / "tensors", graph, task="tensors", extra_toml="batch_sizes = [4]")
    flags = "--frontends", 1, "--http-port", 0, "--ring-mib", 16, "--max-queued-mib", 128
    with Server(models, *flags, "--lanes", 1, device=device) as running_server:
        yield running_server


@pytest.fixture(scope="module")
def client(server):
    with Client(server.address) as client:
        yield client


def encode_file(rgb, file_format="PNG", **options):
    file = io.BytesIO()
    Image.fromarray(rgb).save(file, file_format, **options)
    return file.getvalue()


def get_channels(prediction, stride):
    return prediction.logits.reshape(-1, INPUT_HEIGHT // stride, INPUT_WIDTH // stride)


def assert_classes_match(actual, expected):
    assert actual.shape == expected.shape
    assert len(np.unique(expected)) > 1
    assert np.mean(actual == expected) > 0.999


@pytest.mark.parametrize("size", [(203, 131), (60, 40), (9, 7), (1, 300), (1500, 1100)])
def test_class_map_is_the_best_class_of_the_resized_scores(client, size):
    (result,) = client.infer([create_test_image(*size)], model="classes", logits=True)
    assert_classes_match(
        result.segmentation, resize_channels(get_channels(result, 4), *size).argmax(axis=0)
    )
    fractions = np.bincount(result.segmentation.ravel()) / result.segmentation.size
    actual = {each.label: each.score for each in result.classes}
    assert actual == pytest.approx({LABELS[i]: f for i, f in enumerate(fractions) if f})
    assert list(actual.values()) == sorted(actual.values(), reverse=True)


def test_each_form_of_segmentation_output_is_read(client):
    (result,) = client.infer([RGB], model="wide", logits=True)
    channels = result.logits.reshape(16, 24, 300).transpose(2, 0, 1)
    assert_classes_match(result.segmentation, resize_channels(channels, 203, 131).argmax(axis=0))
    assert result.segmentation.max() > 255
    for width, height in ((60, 40), (300, 200)):
        (result,) = client.infer([create_test_image(width, height)], "foreground", logits=True)
        expected = resize_channels(get_channels(result, 2), width, height)[0] > 0
        assert_classes_match(result.segmentation, expected)
    (result,) = client.infer([RGB[:128, :192]], model="indices", logits=True)
    expected = get_channels(result, 1)[0].repeat(4, 0).repeat(4, 1)
    assert_classes_match(result.segmentation, expected)


@pytest.mark.parametrize(
    ("size", "window"), [((192, 64), np.s_[:, 8:24]), ((50, 100), np.s_[:, :, 16:32])]
)
def test_letterbox_padding_contributes_nothing(client, size, window):
    (result,) = client.infer([create_test_image(*size)], model="depth", logits=True)
    expected = resize_channels(get_channels(result, 1)[window], *size, cv2.INTER_CUBIC)[0]
    np.testing.assert_allclose(result.depth, expected, atol=0.01)
    (result,) = client.infer([create_test_image(*size)], model="letterboxed", logits=True)
    channels = get_channels(result, 2).repeat(2, 1).repeat(2, 2)[window][:, ::2, ::2]
    assert_classes_match(result.segmentation, resize_channels(channels, *size).argmax(axis=0))


def test_aligned_corners_map_to_the_corners(client):
    (result,) = client.infer([RGB], model="aligned", logits=True)
    expected = resize_aligned(get_channels(result, 2)[0], 203, 131)
    np.testing.assert_allclose(result.depth, expected, atol=0.01)


@pytest.mark.parametrize("progressive", [False, True])
def test_map_has_the_size_of_the_upright_image(client, progressive):
    exif = Image.Exif()
    exif[0x0112] = 6
    file = encode_file(RGB, "JPEG", exif=exif, progressive=progressive)
    upright = np.rot90(np.asarray(Image.open(io.BytesIO(file))), -1)
    rotated, expected = client.infer([file, upright], model="depth")
    assert rotated.depth.shape == (203, 131)
    np.testing.assert_allclose(rotated.depth, expected.depth, atol=2)


@pytest.mark.parametrize(("model", "field"), [("depth", "depth"), ("classes", "segmentation")])
def test_each_region_gets_the_map_of_its_crop(client, model, field):
    """There are more regions than the batch size."""
    boxes = [(3 * index, index, 40 + 7 * index, 90 - 5 * index) for index in range(9)]
    (result,) = client.infer([Pixels(RGB, regions=[Region(*box) for box in boxes])], model=model)
    crops = client.infer([RGB[y : y + h, x : x + w] for x, y, w, h in boxes], model=model)
    for prediction, crop in zip(result.predictions, crops, strict=True):
        np.testing.assert_allclose(getattr(prediction, field), getattr(crop, field), atol=1e-3)


def test_concurrent_calls_get_their_own_maps(client):
    """Together the maps exceed the ring, and the last alone exceeds its partition."""
    sizes = [*((900 + index, 700 - index) for index in range(8)), (2300, 1900)]
    files = [calls.create_solid_png((20 * i, 0, 255), size) for i, size in enumerate(sizes)]
    with ThreadPoolExecutor(len(files)) as threads:
        results = threads.map(lambda file: client.infer([file], "aligned", logits=True)[0], files)
    for (width, height), result in zip(sizes, results, strict=True):
        assert result.depth.shape == (height, width)
        assert abs(result.depth - result.logits[0]).max() < 1e-3


@pytest.mark.parametrize("model", ["classes", "depth"])
def test_image_with_a_nan_map_fails_alone(client, model):
    pixels = RGB.astype(np.float32)
    pixels[60:70, 90:110] = np.nan
    invalid, valid = client.infer([Pixels(pixels, white_level=255), RGB], model=model)
    assert "NaN or infinite" in invalid.error
    assert valid.error is None


def test_maps_count_against_the_queue_limit(server, client):
    file = encode_file(np.zeros((6000, 6000), bool))
    request = pb.InferRequest(model="depth", images=[pb.Image(encoded=file)])
    code, details = calls.get_rpc_error(server.create_vision_stub().Infer, request)
    assert (code, "--max-queued-mib" in details) == (grpc.StatusCode.INVALID_ARGUMENT, True)
    # Nothing remains reserved.
    assert client.infer([RGB], model="depth")[0].depth.shape == (131, 203)


def test_stream_returns_each_map(client):
    frames = [RGB[:, : 100 + index] for index in range(6)]
    streamed = client.stream(frames, model="classes")
    for actual, expected in zip(streamed, client.infer(frames, model="classes"), strict=True):
        np.testing.assert_array_equal(actual.segmentation, expected.segmentation)


def test_tensors_model_returns_each_output_in_its_shape(client):
    images = [create_test_image(4, 4)[::step] for step in (1, -1)]
    for image, result in zip(images, client.infer(images, model="tensors"), strict=True):
        assert list(result.tensors) == list(TENSOR_SHAPES)
        np.testing.assert_array_equal(result.tensors["heatmap"].ravel(), image.ravel()[:30])
        np.testing.assert_array_equal(result.tensors["vector"], image.ravel()[30:37])
        assert result.tensors["heatmap"].shape == TENSOR_SHAPES["heatmap"]
    outputs = client.infer_tensors({"image": np.float32(images)}, model="tensors")
    np.testing.assert_array_equal(outputs["vector"], np.reshape(images, (2, -1))[:, 30:37])


@pytest.mark.parametrize(
    ("model", "name", "datatype"),
    [
        ("classes", "SEGMENTATION", "UINT8"),
        ("wide", "SEGMENTATION", "UINT16"),
        ("depth", "DEPTH", "FP32"),
    ],
)
def test_open_inference_pads_maps_to_the_largest(server, client, model, name, datatype):
    files = [encode_file(RGB[:20, :50]), encode_file(RGB[:40, :30])]
    stub, case = calls.create_inference_stub(server), calls.build_image_case(model, files)
    outputs = calls.parse_output_arrays(stub.ModelInfer(calls.build_grpc_request(case)))
    expected = np.zeros((2, 40, 50))
    first, second = (getattr(result, name.lower()) for result in client.infer(files, model=model))
    expected[0, :20], expected[1, :, :30] = first, second
    np.testing.assert_array_equal(outputs[name], expected)
    assert outputs["SIZES"].tolist() == [[20, 50], [40, 30]]
    metadata = stub.ModelMetadata(inference_pb2.ModelMetadataRequest(name=model))
    specs = [(each.name, each.datatype, each.shape) for each in metadata.outputs]
    assert specs == [(name, datatype, [-1, -1, -1]), ("SIZES", "INT32", [-1, 2])]
    response = calls.send_http_request(server.rest_address, *calls.build_rest_request(case))
    np.testing.assert_allclose(response.json["outputs"][0]["data"], expected.ravel(), rtol=1e-6)


def test_open_inference_rejects_padding_beyond_the_limit(server):
    files = [calls.create_solid_png((0, 0, 0), size) for size in ((1, 9000), (9000, 1))]
    request = calls.build_grpc_request(calls.build_image_case("depth", files))
    code, details = calls.get_rpc_error(calls.create_inference_stub(server).ModelInfer, request)
    assert (code, "padded" in details) == (grpc.StatusCode.INVALID_ARGUMENT, True)


def test_open_inference_returns_the_tensors_of_image_files(server):
    image = create_test_image(4, 4)
    case = calls.build_image_case("tensors", [encode_file(image)] * 2)
    response = calls.create_inference_stub(server).ModelInfer(calls.build_grpc_request(case))
    outputs = calls.parse_output_arrays(response)
    assert {name: array.shape[1:] for name, array in outputs.items()} == TENSOR_SHAPES
    assert outputs["vector"].tolist() == [image.ravel()[30:37].tolist()] * 2


def test_models_list_their_tasks(client):
    tasks = {model.name: model.task for model in client.models()}
    assert [tasks[name] for name in ("wide", "depth", "tensors")] == [
        "segmentation",
        "depth",
        "tensors",
    ]
