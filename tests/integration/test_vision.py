"""The native API's tasks, tensors and versions, with health checks and reflection."""

import queue
import signal

import grpc
import numpy as np
import pytest
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from framelane_proto.v1 import vision_pb2 as pb
from tests.support import model_directories
from tests.support.harness import Server
from tests.support.reference import create_test_image, encode_image

A, B = np.arange(8, dtype="f4").reshape(2, 4), np.arange(8, dtype="i4").reshape(2, 4)
SERVING, NOT_SERVING = (health_pb2.HealthCheckResponse(status=n) for n in (1, 2))


@pytest.fixture(scope="module")
def vision_server(tmp_path_factory):
    root = tmp_path_factory.mktemp("vision")
    model_directories.write_tensor_model(
        root / "sums", model_directories.create_arithmetic_graph(), "max_batch_size = 4"
    )
    model_directories.write_echo_model(
        root / "masked", width=3, height=3, dtype="uint8", mask="int64"
    )
    model_directories.write_tensor_model(
        root / "doubler", model_directories.create_dynamic_shape_graph()
    )
    model_directories.write_embedding_model(root / "embedder")
    model_directories.write_detection_model(root / "detector", "detr")
    with Server(root) as server:
        server.root = root
        yield server


@pytest.fixture(scope="module")
def stub(vision_server):
    return vision_server.create_vision_stub()


def create_tensor(name, array, **overrides):
    fields = {"dtype": array.dtype.name, "shape": array.shape, "data": array.tobytes()}
    return pb.Tensor(name=name, **fields | overrides)


def infer_tensors(stub, model, *inputs, **fields):
    response = stub.InferTensors(pb.TensorRequest(model=model, inputs=inputs, **fields))
    return {t.name: np.frombuffer(t.data, t.dtype).reshape(t.shape) for t in response.outputs}


def capture_rpc_error(function, *arguments, **fields):
    with pytest.raises(grpc.RpcError) as raised:
        function(*arguments, **fields)
    return raised.value.code(), raised.value.details()


def test_inputs_may_be_in_any_order_and_outputs_are_selectable(stub):
    outputs = infer_tensors(stub, "sums", create_tensor("b", B), create_tensor("a", A))
    assert {name: array.tolist() for name, array in outputs.items()} == {
        "sum": (A + B).tolist(),
        "largest": [3, 7],
    }
    outputs = infer_tensors(
        stub, "sums", create_tensor("a", A), create_tensor("b", B), outputs=["largest"]
    )
    assert list(outputs) == ["largest"]


@pytest.mark.parametrize(
    ("first", "fields", "message"),
    [
        (create_tensor("b", B), {}, "the input b is given twice"),
        (create_tensor("c", A), {}, "no input 'c'; it has: a, b"),
        (None, {}, "the input a is missing"),
        (create_tensor("a", A, dtype="float64"), {}, "is float32, not 'float64'"),
        (create_tensor("a", A, shape=[4, 2]), {}, "the shape [-1, 4], not [4, 2]"),
        (create_tensor("a", A, shape=[-2, 4]), {}, "not [-2, 4]"),
        (create_tensor("a", A, data=bytes(31)), {}, "takes 32 bytes, not 31"),
        (create_tensor("a", A[:1]), {}, "one batch size, of at least 1; got [1, 2]"),
        (
            create_tensor("a", A),
            {"outputs": ["product"]},
            "no output 'product'; it has: sum, largest",
        ),
        (create_tensor("a", A), {"outputs": ["sum", "sum"]}, "the output sum is given twice"),
    ],
)
def test_an_invalid_tensor_is_rejected_with_expected_and_actual_values(
    stub, first, fields, message
):
    code, details = capture_rpc_error(
        infer_tensors, stub, "sums", *filter(None, [first, create_tensor("b", B)]), **fields
    )
    assert code == StatusCode.INVALID_ARGUMENT
    assert message in details


def test_a_large_tensor_is_copied_intact_by_a_thread(stub):
    large = np.random.default_rng(0).random((1, 3, 1000, 1000), "f4")
    assert (infer_tensors(stub, "doubler", create_tensor("x", large))["doubled"] == 2 * large).all()


def test_zero_copy_files_can_share_a_request_with_other_images(stub):
    arrays = [create_test_image(4, 4, seed) for seed in range(3)]
    files = [encode_image(rgb, "PNG") + bytes(50_000) for rgb in arrays]
    images = [pb.Image(encoded=file) for file in (*files, b"")]
    images[1].regions.add(width=4, height=4)
    response = stub.Infer(pb.InferRequest(model="embedder", images=images, version=1))
    *valid, empty = response.results
    assert [r.predictions[0].embedding for r in valid] == [p.astype("f4").tobytes() for p in arrays]
    assert (empty.error.message, response.version) == ("the file is empty", 1)


def test_a_tensor_model_rejects_oversized_batches_images_and_unknown_versions(stub):
    a, b = create_tensor("a", A.repeat(3, axis=0)), create_tensor("b", B.repeat(3, axis=0))
    assert (
        "the batch size is 6; the limit of sums is 4"
        in capture_rpc_error(infer_tensors, stub, "sums", a, b)[1]
    )
    assert "takes no images" in capture_rpc_error(stub.Infer, pb.InferRequest(model="sums"))[1]
    assert capture_rpc_error(infer_tensors, stub, "sums", version=7) == (
        StatusCode.NOT_FOUND,
        "sums has no version 7, only 1",
    )


def test_an_image_model_accepts_network_inputs_with_or_without_a_mask(stub):
    random = np.random.default_rng(0)
    images, masks = (
        random.integers(0, 256, (150, 3, 3, 3), "u1"),
        random.integers(0, 2, (150, 3, 3)),
    )
    for mask_inputs, mask in (([create_tensor("mask", masks)], masks), ([], np.ones_like(masks))):
        logits = infer_tensors(stub, "masked", create_tensor("image", images), *mask_inputs)[
            "logits"
        ]
        assert (logits == np.hstack([images.reshape(150, -1), mask.reshape(150, -1)])).all()


def test_an_image_model_returns_its_network_outputs(vision_server, stub):
    images = np.random.default_rng(0).random((3, 3, 32, 32), "f4")
    outputs = infer_tensors(stub, "detector", create_tensor("image", images))
    expected = model_directories.compute_network_outputs(vision_server.root / "detector", images)
    for array, expected_array in zip(outputs.values(), expected, strict=True):
        np.testing.assert_allclose(array, expected_array, atol=1e-4)
    assert (
        infer_tensors(stub, "detector", create_tensor("image", images), outputs=["BOXES"])[
            "BOXES"
        ].ndim
        == 3
    )


def test_each_region_gets_its_own_embedding(stub):
    rgb = create_test_image(8, 4)
    regions = [pb.Region(x=x, width=4, height=4) for x in (4, 0)]
    images = [pb.Image(encoded=encode_image(rgb, "PNG"), regions=regions)]
    (result,) = stub.Infer(pb.InferRequest(model="embedder", images=images)).results
    assert [np.frombuffer(p.embedding, "f4").tolist() for p in result.predictions] == [
        half.ravel().tolist() for half in (rgb[:, 4:], rgb[:, :4])
    ]


def test_min_score_must_be_from_zero_to_one(stub):
    def get_scores(**outputs):
        images = [pb.Image(encoded=encode_image(create_test_image(64, 48)))]
        response = stub.Infer(pb.InferRequest(model="detector", images=images, outputs=outputs))
        return [detection.score for detection in response.results[0].predictions[0].detections]

    all_scores = get_scores(min_score=0)
    assert get_scores() == [score for score in all_scores if score > 0.25] != all_scores
    assert get_scores(min_score=0, top_k=3) == all_scores[:3]
    for value in (1.5, -1, float("nan")):
        assert "from 0 to 1" in capture_rpc_error(get_scores, min_score=value)[1]


def test_min_score_is_rejected_by_a_model_that_would_ignore_it(stub):
    request = pb.InferRequest(model="embedder", outputs={"min_score": 0.5})
    assert "min_score is for detectors" in capture_rpc_error(stub.Infer, request)[1]


def test_a_malformed_message_is_an_invalid_argument(vision_server):
    infer = vision_server.open_channel().unary_unary("/framelane.v1.Vision/Infer")
    for message in (b"\x12\x05ab", b"\x12\xff\xff\xff\x7f" + bytes(5 << 20)):
        assert capture_rpc_error(infer, message) == (
            StatusCode.INVALID_ARGUMENT,
            "the message is not a valid framelane.v1.InferRequest",
        )


def test_reflection_describes_every_service(vision_server):
    database = ProtoReflectionDescriptorDatabase(vision_server.open_channel())
    services = database.get_services()
    assert {"framelane.v1.Vision", "inference.GRPCInferenceService"} < set(services)
    for name in services:
        assert database.FindFileContainingSymbol(name).service


def test_a_stream_switches_to_a_new_version_and_health_reports_shutdown(tmp_path):
    def add_version(number):
        model_directories.write_embedding_model(tmp_path / "new", normalise=number > 1)
        (tmp_path / "model").mkdir(exist_ok=True)
        (tmp_path / "new").rename(tmp_path / "model" / str(number))

    def send_frame():
        requests.put(
            pb.StreamRequest(image=pb.Image(encoded=encode_image(create_test_image(4, 4), "PNG")))
        )
        response = next(responses)
        length = np.linalg.norm(np.frombuffer(response.result.predictions[0].embedding, "f4"))
        assert (length == pytest.approx(1, abs=1e-4)) == (response.version == 2)
        return response.version

    add_version(1)
    requests = queue.Queue()
    with Server(tmp_path / "model") as server:
        health = health_pb2_grpc.HealthStub(server.open_channel())
        assert health.Check(health_pb2.HealthCheckRequest(service="framelane.v1.Vision")) == SERVING
        assert (
            health.List(health_pb2.HealthListRequest()).statuses["framelane.v1.Vision"] == SERVING
        )
        unknown = health_pb2.HealthCheckRequest(service="other")
        assert capture_rpc_error(health.Check, unknown)[0] == StatusCode.NOT_FOUND
        states = health.Watch(health_pb2.HealthCheckRequest())
        responses = server.create_vision_stub().InferStream(iter(requests.get, None), timeout=100)
        assert (next(states), send_frame()) == (SERVING, 1)

        add_version(2)
        server.process.send_signal(signal.SIGHUP)
        while send_frame() == 1:
            pass

        server.process.send_signal(signal.SIGTERM)
        assert next(states) == NOT_SERVING
        for call in (states, responses):
            code, details = capture_rpc_error(next, call)
            assert (code, "the server is stopping" in details) == (StatusCode.UNAVAILABLE, True)
        assert server.process.wait(15) == 0
        requests.put(None)
