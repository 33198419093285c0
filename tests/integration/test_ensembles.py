"""An ensemble's results, compared with the same calls made separately with regions."""

import io

import numpy as np
import pytest
from onnx import helper
from PIL import Image

from framelane import Box, Client, FramelaneError
from tests.support.clients import encode_png
from tests.support.ensembles import (
    assert_similar,
    create_block_image,
    infer_regions,
    write_ensemble,
)
from tests.support.harness import Server
from tests.support.inference_calls import (
    build_grpc_request,
    build_image_case,
    build_output,
    create_inference_stub,
    parse_output_arrays,
    send_http_request,
)
from tests.support.model_directories import (
    create_reshape_graph,
    make_model,
    write_detection_model,
    write_embedding_model,
    write_image_model,
)
from tests.support.zero_shot import write_zero_shot_model

IMAGES = [create_block_image(seed) for seed in range(6)]
BATCHES = "batch_sizes = [8]\nlanes = 2"
DETECT = {"name": "objects", "model": "detector"}
EMBED = {"name": "pixels", "model": "embedder", "parent": "objects"}
CLASSIFY = {"name": "kind", "model": "classifier", "parent": "objects"}
ENSEMBLES = {
    "chain": [DETECT, CLASSIFY | {"top_k": 2}, EMBED, {"name": "scene", "model": "classifier"}],
    "filtered": [
        DETECT | {"min_score": 0.3},
        EMBED | {"parent_labels": ["class 0", "class 2"], "min_size": 20, "padding": 0.25},
        CLASSIFY | {"max_crops": 3},
    ],
    "deep": [
        DETECT | {"top_k": 3},
        EMBED | {"parent": "parts", "max_crops": 5},
        {"name": "parts", "model": "detector", "parent": "objects", "top_k": 4},
    ],
    "nested": [DETECT | {"top_k": 2}, {"name": "inner", "model": "filtered", "parent": "objects"}],
    "labelled": [DETECT, CLASSIFY | {"model": "clip", "candidate_labels": ["w1", "w2"]}, EMBED],
    "fragile": [DETECT, EMBED | {"model": "reciprocal"}, CLASSIFY],
}


def write_reciprocal_model(directory):
    """Write an embedder whose output is infinite only for a crop whose mean value is 77."""
    nodes = [
        helper.make_node("ReduceMean", ["image"], ["means"], axes=[2, 3], keepdims=0),
        helper.make_node("Equal", ["means", "target"], ["is_target"]),
        helper.make_node("Where", ["is_target", "zero", "one"], ["divisors"]),
        helper.make_node("Div", ["means", "divisors"], ["features"]),
    ]
    weights = {name: np.float32([v]) for name, v in {"target": 77, "zero": 0, "one": 1}.items()}
    inputs, outputs = {"image": ("float32", ["N", 3, 4, 4])}, {"features": ("float32", ["N", 3])}
    graph, extra_toml = (
        make_model(nodes, inputs, outputs, weights),
        f'precision = "fp32"\n{BATCHES}',
    )
    return write_image_model(directory, graph, task="embedding", extra_toml=extra_toml)


@pytest.fixture(scope="module")
def ensemble_server(tmp_path_factory, device):
    root = tmp_path_factory.mktemp("models")
    write_detection_model(
        root / "detector", "yolov8", extra_toml=BATCHES, detection="min_score = 0.6"
    )
    write_embedding_model(root / "embedder", extra_toml=BATCHES)
    write_reciprocal_model(root / "reciprocal")
    write_zero_shot_model(root / "clip", extra_toml=BATCHES)
    graph = create_reshape_graph(8, 8, {"logits": (7,)})
    settings = {"fit": "crop", "shortest_side": 10, "std": 50}
    write_image_model(
        root / "classifier", graph, extra_toml=f'precision = "fp32"\n{BATCHES}', **settings
    )
    for name, steps in ENSEMBLES.items():
        write_ensemble(root / name, *steps)
    with Server(root, "--frontends", 0, "--http-port", 0, device=device) as server:
        yield server


@pytest.fixture(scope="module")
def client(ensemble_server):
    with Client(ensemble_server.address) as client:
        yield client


def encode_jpeg(pixels, orientation=1, **options):
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = orientation
    Image.fromarray(pixels).save(file, "JPEG", exif=exif, **options)
    return file.getvalue()


def check_crops(client, image, detections, name, model, regions=None, **options):
    expected = infer_regions(client, image, regions or detections, model, **options)
    assert len(expected) == len(detections)
    for detection, prediction in zip(detections, expected, strict=True):
        assert_similar(detection.steps[name], prediction)


def check_chain(client, image, result):
    assert result.error is None
    detections = result.steps["objects"].detections
    assert len(detections) > 3
    assert result.detections == detections
    assert result.detections[-1].steps.keys() == {"kind", "pixels"}
    assert_similar(result, client.infer([image], "detector")[0])
    assert_similar(result.steps["scene"], client.infer([image], "classifier")[0])
    check_crops(client, image, detections, "kind", "classifier", top_k=2)
    check_crops(client, image, detections, "pixels", "embedder")


def test_steps_equal_separate_calls_for_every_kind_of_image(client):
    images = [
        IMAGES[0],
        encode_png(IMAGES[1]),
        encode_jpeg(IMAGES[2]),
        encode_jpeg(IMAGES[3], orientation=6),
        encode_jpeg(IMAGES[4], progressive=True),
    ]
    for image, result in zip(images, client.infer(images, "chain"), strict=True):
        check_chain(client, image, result)
        assert not result.crops_truncated


def test_a_stream_returns_each_frames_steps(client):
    for image, result in zip(IMAGES, client.stream(IMAGES, "chain"), strict=True):
        check_chain(client, image, result)


def test_each_region_is_a_separate_image(client):
    regions = [(0, 0, 80, 120), (50, 20, 110, 90)]
    predictions = infer_regions(client, IMAGES[0], regions, "chain", logits=True)
    expected = infer_regions(client, IMAGES[0], regions, "detector", logits=True)
    for prediction, detector_prediction in zip(predictions, expected, strict=True):
        assert_similar(prediction, detector_prediction)
        check_crops(client, IMAGES[0], prediction.detections, "pixels", "embedder")


def test_request_options_apply_to_the_steps_that_accept_them(client):
    (result,) = client.infer(IMAGES[:1], "chain", top_k=3, min_score=0.1, normalise=True)
    assert_similar(result, client.infer(IMAGES[:1], "detector", top_k=3, min_score=0.1)[0])
    check_crops(client, IMAGES[0], result.detections, "pixels", "embedder", normalise=True)
    assert len(result.steps["scene"].classes) == 5
    (empty,) = client.infer(IMAGES[:1], "chain", min_score=1)
    assert (empty.detections, list(empty.steps)) == ([], ["objects", "scene"])
    with pytest.raises(FramelaneError, match="candidate_labels is for zero-shot models"):
        client.infer(IMAGES[:1], "chain", candidate_labels=["cat"])


def test_a_requests_candidate_labels_replace_a_zero_shot_steps(client):
    for labels in None, ["w3", "w4 w5", "w1"]:
        (result,) = client.infer(IMAGES[:1], "labelled", candidate_labels=labels)
        options = {"candidate_labels": labels or ["w1", "w2"]}
        check_crops(client, IMAGES[0], result.detections, "kind", "clip", **options)


def test_crops_are_filtered_padded_and_bounded(client, ensemble_server):
    labels = {"model": "filtered", "step": "kind"}
    initial_count = ensemble_server.get_metric("framelane_step_rows_total", status="OK", **labels)
    for image, result in zip(IMAGES, client.infer(IMAGES, "filtered"), strict=True):
        assert_similar(result, client.infer([image], "detector", min_score=0.3)[0])
        selected, regions = [], []
        for detection in result.detections:
            left, top, right, bottom = detection.box
            width, height = right - left, bottom - top
            is_selected = detection.label != "class 1" and min(width, height) >= 20
            assert ("pixels" in detection.steps) == is_selected
            if is_selected:
                selected.append(detection)
                x, y = width / 4, height / 4
                regions.append(Box(left - x, top - y, right + x, bottom + y))
        assert 0 < len(selected) < len(result.detections)
        check_crops(client, image, selected, "pixels", "embedder", regions)
        assert [i for i, each in enumerate(result.detections) if "kind" in each.steps] == [0, 1, 2]
        assert result.crops_truncated
    row_count = ensemble_server.get_metric("framelane_step_rows_total", status="OK", **labels)
    assert row_count - initial_count == 3 * len(IMAGES)
    assert ensemble_server.get_metric("framelane_step_truncations_total", **labels) >= len(IMAGES)
    assert not client.infer(IMAGES[:1], "filtered", top_k=3)[0].crops_truncated


def test_a_detector_can_be_a_child_and_the_best_grandchildren_are_cropped(client):
    for image, result in zip(IMAGES, client.infer(IMAGES, "deep"), strict=True):
        check_crops(client, image, result.detections, "parts", "detector", top_k=4)
        parts = [part for each in result.detections for part in each.steps["parts"].detections]
        parts.sort(key=lambda part: -part.score)
        assert len(parts) > 5
        assert [bool(part.steps) for part in parts] == [index < 5 for index in range(len(parts))]
        check_crops(client, image, parts[:5], "pixels", "embedder")


def test_an_ensemble_can_be_a_step(client):
    (result,) = client.infer(IMAGES[:1], "nested")
    expected = infer_regions(client, IMAGES[0], result.detections, "filtered")
    assert len(expected) == 2
    for detection, prediction in zip(result.detections, expected, strict=True):
        inner = detection.steps["inner"]
        assert_similar(inner.steps["objects"], prediction)
        check_crops(client, IMAGES[0], inner.detections[:3], "kind", "classifier")
    assert result.crops_truncated


def test_a_failed_step_or_file_fails_only_its_image(client):
    jpeg = encode_jpeg(IMAGES[1])
    images = [IMAGES[0], np.full_like(IMAGES[0], 77), jpeg[:-600], b"text", jpeg]
    results = client.infer(images, "fragile")
    assert [result.error is None for result in results] == [True, False, False, False, True]
    assert results[1].error == "step pixels: the model's output for this image is NaN or infinite"
    assert "truncated" in results[2].error
    check_crops(client, jpeg, results[4].detections, "kind", "classifier")


def test_an_ensemble_is_listed_and_rejects_tensors(client):
    model = next(model for model in client.models() if model.name == "chain")
    assert (model.task, model.width, model.class_count, model.versions) == ("ensemble", 32, 3, (1,))
    assert model.steps[1:3] == (
        ("scene", "classifier", 1, None),
        ("kind", "classifier", 1, "objects"),
    )
    with pytest.raises(FramelaneError, match="no input 'image'; it has: IMAGE"):
        client.infer_tensors({"image": np.zeros((1, 3, 32, 32), np.float32)}, "chain")


def test_open_inference_returns_flat_tensors_with_parent_indices(client, ensemble_server):
    files, stub = list(map(encode_png, IMAGES[:3])), create_inference_stub(ensemble_server)
    tensors = parse_output_arrays(
        stub.ModelInfer(build_grpc_request(build_image_case("deep", files)))
    )
    metadata = send_http_request(ensemble_server.rest_address, "/v2/models/deep").json
    assert [output["name"] for output in metadata["outputs"]] == list(tensors)
    assert tensors["objects.BOXES"].shape == (3, 3, 4)
    assert tensors["CROPS_TRUNCATED"].tolist() == [[True]] * 3
    assert len(tensors["pixels.PARENT"]) == 15
    results = client.infer(files, "deep")
    for (row, index), embedding in zip(
        tensors["pixels.PARENT"], tensors["pixels.EMBEDDING"], strict=True
    ):
        image_index, object_index = tensors["parts.PARENT"][row]
        part = results[image_index].detections[object_index].steps["parts"].detections[index]
        np.testing.assert_allclose(tensors["parts.BOXES"][row, index], part.box, atol=1e-3)
        np.testing.assert_allclose(embedding, part.steps["pixels"].embedding)

    outputs = [build_output("pixels.EMBEDDING"), build_output("parts.PARENT")]
    case = build_image_case("deep", files, outputs=outputs, parameters={"min_score": 1.0})
    empty = parse_output_arrays(stub.ModelInfer(build_grpc_request(case)))
    assert {name: array.shape for name, array in empty.items()} == {
        "pixels.EMBEDDING": (0, 48),
        "parts.PARENT": (0, 2),
    }
