"""Zero-shot classification, text embeddings and per-request `normalise`, through each API."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode

import grpc
import numpy as np
import pytest
from onnx import helper

from framelane import AsyncClient, Client, Pixels, Region
from framelane_proto.v1 import vision_pb2 as pb
from tests.support import inference_calls as calls
from tests.support.harness import Server
from tests.support.model_directories import make_model, write_embedding_model, write_image_model
from tests.support.zero_shot import compute_scores, compute_text_embedding, write_zero_shot_model

IMAGES = np.random.default_rng(1).integers(0, 256, (4, 4, 4, 3), np.uint8)
EMBEDDINGS = IMAGES.reshape(4, -1) - 128.0
OWN_LABELS = ["w7", "w8 w9", "w10"]
MANY_LABELS = [f"w{index}" for index in range(150)]
# A batch waits until it is full, so a test's requests always share one.
FULL_BATCH_TOML = "batch_sizes = [4]\nqueue_delay_ms = 60000"


@pytest.fixture(scope="module")
def server(device, tmp_path_factory):
    models = tmp_path_factory.mktemp("zero-shot")
    write_zero_shot_model(models / "clip", extra_toml="batch_sizes = [4]")
    write_zero_shot_model(models / "siglip", "sigmoid", OWN_LABELS, "batch_sizes = [4]")
    write_zero_shot_model(models / "batched", extra_toml=FULL_BATCH_TOML)
    write_embedding_model(models / "embedder", normalise=True, extra_toml=FULL_BATCH_TOML)
    graph = make_model(
        [helper.make_node("GlobalAveragePool", ["image"], ["logits"])],
        {"image": ("float32", ["N", 3, 4, 4])},
        {"logits": ("float32", ["N", 3, 1, 1])},
    )
    extra_toml = 'precision = "fp32"\nbatch_sizes = [1]'
    write_image_model(models / "classifier", graph, extra_toml=extra_toml, std=64)
    flags = "--frontends", 1, "--http-port", 0, "--lanes", 1
    with Server(models, *flags, device=device) as running_server:
        yield running_server


@pytest.fixture(scope="module")
def client(server):
    with Client(server.address) as client:
        yield client


def normalise(vector):
    return vector / np.linalg.norm(vector)


def assert_scores_match(prediction, embedding, labels, top_k=5, activation="softmax"):
    scores = compute_scores(embedding, labels, activation)
    best = np.argsort(-scores)[:top_k]
    assert [(c.index, c.label) for c in prediction.classes] == [(i, labels[i]) for i in best]
    np.testing.assert_allclose([c.score for c in prediction.classes], scores[best], atol=1e-5)


@pytest.mark.parametrize(("model", "activation"), [("clip", "softmax"), ("siglip", "sigmoid")])
@pytest.mark.parametrize("labels", [["w1"], ["w3", "w1 w2"], MANY_LABELS], ids=len)
def test_request_labels_are_scored(client, model, activation, labels):
    results = client.infer(list(IMAGES), model, candidate_labels=labels, top_k=20)
    for result, embedding in zip(results, EMBEDDINGS, strict=True):
        assert_scores_match(result, embedding, labels, 20, activation)
        assert result.embedding is None


def test_model_labels_are_the_default(client):
    (result,) = client.infer([IMAGES[0]], "siglip", normalise=False)
    assert_scores_match(result, EMBEDDINGS[0], OWN_LABELS, activation="sigmoid")
    np.testing.assert_allclose(result.embedding, EMBEDDINGS[0])
    (model,) = (model for model in client.models() if model.name == "siglip")
    assert (model.task, model.class_count, model.embedding_size) == ("zero_shot", 3, 48)


def test_requests_in_one_batch_keep_their_own_labels_and_options(client):
    options = [
        {"candidate_labels": MANY_LABELS, "top_k": 9},
        {"candidate_labels": ["w5", "w6"]},
        {},
        {"normalise": False},
    ]
    with ThreadPoolExecutor(4) as threads:
        many, two, unit, raw = threads.map(
            lambda image, keywords: client.infer([image], "batched", **keywords)[0], IMAGES, options
        )
    assert_scores_match(many, EMBEDDINGS[0], MANY_LABELS, 9)
    assert_scores_match(two, EMBEDDINGS[1], ["w5", "w6"])
    assert unit.classes == raw.classes == []
    np.testing.assert_allclose(unit.embedding, normalise(EMBEDDINGS[2]), atol=1e-6)
    np.testing.assert_allclose(raw.embedding, EMBEDDINGS[3])


def test_each_request_chooses_whether_an_embedding_is_normalised(client):
    choices = [None, False, True, False]
    with ThreadPoolExecutor(4) as threads:
        results = threads.map(
            lambda image, choice: client.infer([image], "embedder", normalise=choice)[0],
            IMAGES,
            choices,
        )
    for result, image, choice in zip(results, IMAGES, choices, strict=True):
        expected = image.ravel() if choice is False else normalise(image.ravel())
        np.testing.assert_allclose(result.embedding, expected, atol=1e-6)


def test_regions_and_stream_frames_are_scored(client):
    labels, images = ["w20", "w21", "w22"], [*IMAGES, *IMAGES[:2]]
    frame = Pixels(np.hstack(images), regions=[Region(4 * i, 0, 4, 4) for i in range(6)])
    (result,) = client.infer([frame], "clip", candidate_labels=labels)
    streamed = client.stream(images, "clip", candidate_labels=labels[::-1])
    for image, region, streamed_frame in zip(images, result.predictions, streamed, strict=True):
        assert_scores_match(region, image.ravel() - 128.0, labels)
        assert_scores_match(streamed_frame, image.ravel() - 128.0, labels[::-1])


def test_texts_are_embedded_without_the_template(server, client):
    texts = ["a w1", "photo of w2", "a w1", *MANY_LABELS[:20]]
    expected = np.array([compute_text_embedding(text) for text in texts])
    actual = client.embed_texts(texts, "clip")
    np.testing.assert_allclose(actual, list(map(normalise, expected)), atol=1e-6)

    async def embed_raw_texts():
        async with AsyncClient(server.address) as async_client:
            return await async_client.embed_texts(texts, "clip", normalise=False)

    np.testing.assert_allclose(asyncio.run(embed_raw_texts()), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("model", "outputs", "message"),
    [
        ("clip", {"candidate_labels": ["w1"] * 1025}, "1025 entries; the limit is 1024"),
        ("clip", {"candidate_labels": ["w" * 1025]}, "1025 characters; the limit is 1024"),
        ("clip", {"candidate_labels": ["w1", " "]}, "is blank"),
        ("embedder", {"candidate_labels": ["w1"]}, "is for zero-shot models"),
        ("classifier", {"normalise": True}, "is for embeddings"),
    ],
)
def test_invalid_options_fail_the_call(server, model, outputs, message):
    images = [pb.Image(encoded=calls.create_solid_png((1, 2, 3)))]
    request = pb.InferRequest(model=model, images=images, outputs=outputs)
    code, details = calls.get_rpc_error(server.create_vision_stub().Infer, request)
    assert (code, message in details) == (grpc.StatusCode.INVALID_ARGUMENT, True)


def test_text_beyond_the_token_limit_is_rejected_rather_than_truncated(server, client):
    (result,) = client.infer([IMAGES[0]], "clip", candidate_labels=["w1", "w1 w2 w3 w4 w5"])
    assert "has 9 tokens; the model's limit is 8" in result.error
    for model, message in (("clip", "has 10 tokens"), ("embedder", "not a zero-shot model")):
        request = pb.EmbedTextsRequest(model=model, texts=["a " * 9])
        code, details = calls.get_rpc_error(server.create_vision_stub().EmbedTexts, request)
        assert (code, message in details) == (grpc.StatusCode.INVALID_ARGUMENT, True)


def test_open_inference_takes_labels_as_a_json_parameter(server):
    stub, labels = calls.create_inference_stub(server), ["w30", "w31"]
    case = calls.build_image_case("clip", [file := calls.create_solid_png((200, 10, 90))])
    embedding = np.tile([72.0, -118, -38], 16)
    outputs = calls.parse_output_arrays(stub.ModelInfer(calls.build_grpc_request(case)))
    assert outputs["CLASSES"].shape == (1, 0)
    np.testing.assert_allclose(outputs["EMBEDDING"][0], normalise(embedding), atol=1e-6)

    case["parameters"] = {"candidate_labels": json.dumps(labels)}
    scores = compute_scores(embedding, labels)
    response = calls.send_http_request(server.rest_address, *calls.build_rest_request(case))
    data = {output["name"]: output["data"] for output in response.json["outputs"]}
    assert data["CLASSES"] == np.argsort(-scores).tolist()
    np.testing.assert_allclose(data["SCORES"], sorted(scores, reverse=True), atol=1e-5)
    path = "/v2/models/clip/infer?" + urlencode(case["parameters"])
    response = calls.send_http_request(server.rest_address, path, file)
    assert response.json["outputs"][0]["data"] == data["CLASSES"]

    case["outputs"] = [calls.build_output("SCORES", classification=1)]
    outputs = calls.parse_output_arrays(stub.ModelInfer(calls.build_grpc_request(case)))
    assert outputs["SCORES"][0, 0].endswith(f":{scores.argmax()}:{labels[scores.argmax()]}")
    case["parameters"] = {"candidate_labels": "w30,w31"}
    _, details = calls.get_rpc_error(stub.ModelInfer, calls.build_grpc_request(case))
    assert "JSON array of strings" in details


def test_classifier_output_may_have_two_trailing_dimensions_of_one(client):
    (result,) = client.infer([calls.create_solid_png((64, 192, 128))], "classifier")
    assert [each.index for each in result.classes] == [1, 2, 0]
    expected = np.exp([3, 2, 1]) / np.exp([3, 2, 1]).sum()
    np.testing.assert_allclose([each.score for each in result.classes], expected, atol=1e-5)
