"""The APIs through which a load generator calls a server, and the verification of each response.

An image is any input that the client accepts. Its expected result is a summary of each prediction
that the idle server returned for it, or None for a corrupt file.
"""

import asyncio
import contextlib
import io
import json
from collections import deque
from dataclasses import dataclass

import grpc
import numpy as np
import urllib3

from framelane.encoding import encode_image_field
from framelane_proto.inference import inference_pb2
from framelane_proto.v1 import vision_pb2 as pb
from tests.support import inference_calls

_CHANNEL_OPTIONS = [
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.max_receive_message_length", -1),
]
_SCORE_TOLERANCE = 0.03  # Engines for different batch sizes round differently.
_MIN_COSINE_SIMILARITY = 0.99


@dataclass(frozen=True)
class Unary:
    """The native API's unary method."""

    ca_certificate: bytes | None = None  # Enables TLS.

    path = "/framelane.v1.Vision/Infer"

    def build_request(self, images, model):
        field_number = pb.InferRequest.IMAGES_FIELD_NUMBER
        chunks = [chunk for image in images for chunk in encode_image_field(image, field_number)]
        return b"".join([pb.InferRequest(model=model).SerializeToString(), *chunks])

    def check_response(self, response, expected):
        """Return the outcome of each image: OK, WRONG, BAD FILE or a gRPC status name."""
        results = pb.InferResponse.FromString(response).results
        return [_check_result(*pair) for pair in zip(results, expected, strict=True)]

    def open_channel(self, address, grpc_module=grpc.aio):
        if not self.ca_certificate:
            return grpc_module.insecure_channel(address, _CHANNEL_OPTIONS)
        credentials = grpc.ssl_channel_credentials(self.ca_certificate)
        return grpc_module.secure_channel(address, credentials, _CHANNEL_OPTIONS)

    @contextlib.asynccontextmanager
    async def open_connection(self, address):
        """Yield a function that sends a request over a dedicated connection."""
        async with self.open_channel(address) as channel:
            await channel.channel_ready()
            yield channel.unary_unary(self.path)

    def fetch_expected_results(self, address, images, model):
        """Query the idle server through the native API, which is the reference for every API."""
        expected = []
        with self.open_channel(address, grpc) as channel:
            infer = channel.unary_unary(Unary.path, None, pb.InferResponse.FromString)
            for start in range(0, len(images), 4):
                request = Unary.build_request(self, images[start : start + 4], model)
                for result in infer(request, timeout=60).results:
                    assert not result.HasField("error"), result.error.message
                    expected.append(list(map(_summarise_prediction, result.predictions)))
        return expected


class Stream(Unary):
    """The native API's streaming method: one stream per connection, one frame per request."""

    path = "/framelane.v1.Vision/InferStream"

    def build_request(self, images, model):
        (image,) = images
        chunks = encode_image_field(image, pb.StreamRequest.IMAGE_FIELD_NUMBER)
        return b"".join([pb.StreamRequest(model=model).SerializeToString(), *chunks])

    def check_response(self, response, expected):
        return [_check_result(pb.StreamResponse.FromString(response).result, *expected)]

    def iterate_responses(self, call):
        """Return an asynchronous iterable with one response for each request."""
        return call

    @contextlib.asynccontextmanager
    async def open_connection(self, address):
        request_queue, pending_futures = asyncio.Queue(), deque()

        def send_request(request, timeout):
            request_queue.put_nowait(request)
            pending_futures.append(asyncio.get_running_loop().create_future())
            return pending_futures[-1]

        async def iterate_requests():
            while request := await request_queue.get():
                yield request

        async def receive_responses(call):
            async for response in self.iterate_responses(call):
                pending_futures.popleft().set_result(response)

        async with self.open_channel(address) as channel, asyncio.TaskGroup() as tasks:
            await channel.channel_ready()
            call = channel.stream_stream(self.path)(iterate_requests())
            tasks.create_task(receive_responses(call))
            yield send_request
            request_queue.put_nowait(None)


class GroupedStream(Stream):
    """A stream whose messages have several frames, as the client sends those that are ready."""

    frame_count = 16

    def build_request(self, images, model):
        assert len(images) == self.frame_count
        request = pb.StreamRequest(model=model, group_responses=True)
        for image in images:
            chunks = encode_image_field(image, pb.StreamFrame.IMAGE_FIELD_NUMBER)
            request.frames.add().MergeFromString(b"".join(chunks))
        return request.SerializeToString()

    def check_response(self, response, expected):
        return [_check_result(*pair) for pair in zip(response, expected, strict=True)]

    async def iterate_responses(self, call):
        results = []
        async for data in call:
            message = pb.StreamResponse.FromString(data)
            results += [response.result for response in message.responses or [message]]
            while len(results) >= self.frame_count:
                yield results[: self.frame_count]
                del results[: self.frame_count]


class OpenInference(Unary):
    """The Open Inference Protocol over gRPC. Supports only image files and classifiers."""

    path = "/inference.GRPCInferenceService/ModelInfer"

    def build_request(self, images, model):
        case = inference_calls.build_image_case(model, images)
        return inference_calls.build_grpc_request(case).SerializeToString()

    def parse_top_classes(self, response):
        """Return the class indices and the scores, each with one row per image."""
        arrays = inference_calls.parse_output_arrays(
            inference_pb2.ModelInferResponse.FromString(response)
        )
        return arrays["CLASSES"].tolist(), arrays["SCORES"].tolist()

    def check_response(self, response, expected):
        rows = zip(*self.parse_top_classes(response), expected, strict=True)
        return [
            "OK" if contains_prediction(zip(classes, scores, strict=True), top_class) else "WRONG"
            for classes, scores, (top_class,) in rows
        ]


class Rest(OpenInference):
    """The Open Inference Protocol over HTTP, with binary inputs and JSON outputs."""

    def build_request(self, images, model):
        return inference_calls.build_rest_request(inference_calls.build_image_case(model, images))

    def parse_top_classes(self, response):
        outputs = {output["name"]: output for output in json.loads(response)["outputs"]}
        selected = outputs["CLASSES"], outputs["SCORES"]
        return [np.reshape(output["data"], output["shape"]).tolist() for output in selected]

    @contextlib.asynccontextmanager
    async def open_connection(self, address):
        import aiohttp

        async def send_request(request, **_):
            path, body, headers = request
            headers = {name: str(value) for name, value in headers.items()}
            data = aiohttp.BytesIOPayload(io.BytesIO(body))
            async with session.post(path, data=data, headers=headers) as response:
                return await response.read()

        async with aiohttp.ClientSession(f"http://{address}", raise_for_status=True) as session:
            yield send_request


class PlainHttp(Rest):
    """The plain HTTP API, with a form upload."""

    def build_request(self, images, model):
        fields = [("image", (f"{index}.jpg", image)) for index, image in enumerate(images)]
        body, content_type = urllib3.encode_multipart_formdata(fields)
        return f"/v1/models/{model}/infer", body, {"Content-Type": content_type}

    def parse_top_classes(self, response):
        rows = [result["classes"] for result in json.loads(response)["results"]]
        return [[[entry[key] for entry in row] for row in rows] for key in ("index", "score")]


def contains_prediction(predictions, expected):
    """Return whether `expected` matches one of `predictions`. Each is an (index, score) pair."""
    expected_index, expected_score = expected
    return any(
        index == expected_index and abs(score - expected_score) < _SCORE_TOLERANCE
        for index, score in predictions
    )


def _summarise_prediction(prediction):
    """Return the unit embedding, the (index, score) of the top class or detection, or None."""
    if prediction.embedding:
        return _normalise_embedding(prediction.embedding)
    return next(((c.index, c.score) for c in prediction.classes or prediction.detections), None)


def _normalise_embedding(embedding):
    values = np.frombuffer(embedding, "<f4")
    return values / np.linalg.norm(values)


def _matches_summary(prediction, summary):
    if prediction.embedding:
        return _normalise_embedding(prediction.embedding) @ summary > _MIN_COSINE_SIMILARITY
    candidates = prediction.classes or prediction.detections
    if not summary:
        return not candidates
    return contains_prediction(((c.index, c.score) for c in candidates), summary)


def _check_result(result, expected):
    if result.HasField("error"):
        status = next(code for code in grpc.StatusCode if code.value[0] == result.error.code).name
        return "BAD FILE" if expected is None and status == "INVALID_ARGUMENT" else status
    if expected is None or len(result.predictions) != len(expected):
        return "WRONG"
    return "OK" if all(map(_matches_summary, result.predictions, expected)) else "WRONG"
