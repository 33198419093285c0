"""Large valid inputs work with the default settings, and inputs over a limit are rejected."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

from framelane import Client
from framelane.results import Result
from framelane_proto.v1 import vision_pb2 as pb
from tests.support.harness import Server
from tests.support.reference import assert_echoes, create_test_image, encode_image

# Images with one seed are resized from one source, so they differ only by JPEG loss and rounding.
TOLERANCES = {"mean": 2, "max_error": 8}


@pytest.fixture(scope="module")
def default_server(echo, device):
    with Server(echo, device=device) as server:
        yield server


def create_request(files):
    images = [pb.Image(encoded=file) for file in files]
    return pb.InferRequest(images=images, outputs=pb.Outputs(logits=True))


@pytest.mark.parametrize("fixture", ["default_server", "echo_server"])
def test_a_50_megapixel_photo(fixture, device, request):
    rgb = create_test_image(8160, 6144)
    with Client(request.getfixturevalue(fixture).address) as client:
        for result in client.infer(
            [encode_image(rgb), encode_image(rgb, progressive=True), rgb], logits=True
        ):
            assert_echoes(result, create_test_image(480, 320), **TOLERANCES)


def test_two_requests_of_64_phone_photos_concurrently(default_server):
    noise = np.random.default_rng(0).integers(-12, 13, (3024, 4032, 1), np.int16)
    photos = [
        (create_test_image(4032, 3024, seed) // 2 + 64 + noise).astype(np.uint8)
        for seed in range(2)
    ]
    files = [encode_image(photo, quality=90) for photo in photos]
    assert 64 * len(files[0]) > 200e6
    stub = default_server.create_vision_stub()

    with ThreadPoolExecutor() as pool:
        responses = list(
            pool.map(stub.Infer, [create_request(files * 32), create_request(files[::-1] * 32)])
        )

    for first, response in enumerate(responses):
        assert len(response.results) == 64
        for index, result in enumerate(response.results):
            expected = create_test_image(480, 320, (first + index) % 2) // 2 + 64
            assert_echoes(Result(result), expected, **TOLERANCES)


@pytest.mark.gpu
def test_a_jpeg_larger_than_the_pixel_limit_of_a_lane(echo):
    file = encode_image(create_test_image(12000, 9000))
    with Server(echo, device="cuda") as server, Client(server.address) as client:
        for result in client.infer(
            [file, encode_image(create_test_image(480, 320)), file], logits=True
        ):
            assert_echoes(result, create_test_image(480, 320), **TOLERANCES)


def test_a_request_over_a_limit_gets_the_value_and_the_limit(tiny):
    with Server(tiny, "--max-request-mib", 1, "--max-queued-frames", 10) as server:
        for files, code, message in (
            ([bytes(2**20)], grpc.StatusCode.RESOURCE_EXHAUSTED, "vs. 1048576"),
            ([b""] * 11, grpc.StatusCode.INVALID_ARGUMENT, "11 images or regions; the limit is 10"),
        ):
            with pytest.raises(grpc.RpcError) as raised:
                server.create_vision_stub().Infer(create_request(files))
            assert raised.value.code() == code
            assert message in raised.value.details()
