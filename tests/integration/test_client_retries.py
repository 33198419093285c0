"""Both clients against a real server, through a proxy that injects faults."""

import itertools
import queue
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc import StatusCode

from framelane import FramelaneError
from framelane.retry import RetryPolicy
from framelane_proto.v1 import vision_pb2 as pb
from framelane_proto.v1 import vision_pb2_grpc
from tests.support.clients import CLIENT_CLASSES, SAMPLE_IMAGES, create_image_identifier

RETRYABLE_STATUSES = [StatusCode.UNAVAILABLE, StatusCode.RESOURCE_EXHAUSTED]
IMAGES = [SAMPLE_IMAGES[i % 7] for i in range(70)]
IMAGE_INDICES = list(range(7)) * 10


class FaultInjectingProxy(vision_pb2_grpc.VisionServicer):
    """`call_faults` and `frame_faults` yield a status to inject, or None. OK ends a stream."""

    def __init__(self, vision):
        self._vision = vision
        self.call_faults = self.frame_faults = iter(())
        self.call_count = self.frame_count = 0

    def Infer(self, request, context):
        self._inject_call_fault(context)
        response = self._vision.Infer(request)
        for result in response.results:
            self._inject_frame_fault(result)
        return response

    def InferStream(self, requests, context):
        return self.handle_stream(requests, context)

    def handle_stream(self, requests, context):
        outputs = None
        for request in requests:
            outputs = outputs or request.outputs
            if self._inject_call_fault(context):
                return
            unary_request = pb.InferRequest(images=[request.image], outputs=outputs)
            (result,) = self._vision.Infer(unary_request).results
            self._inject_frame_fault(result)
            yield pb.StreamResponse(result=result)

    def RegisterMemory(self, request, context):
        self._inject_call_fault(context)

    def _inject_call_fault(self, context):
        self.call_count += 1
        code = next(self.call_faults, None)
        if code not in (None, StatusCode.OK):
            context.abort(code, "injected")
        return code

    def _inject_frame_fault(self, result):
        self.frame_count += 1
        if code := next(self.frame_faults, None):
            result.CopyFrom(pb.Result(error=pb.Error(code=code.value[0], message="injected")))


@pytest.fixture
def proxy(server):
    proxy = FaultInjectingProxy(server.create_vision_stub())
    with ThreadPoolExecutor(1) as executor:
        grpc_server = grpc.server(executor, options=[("grpc.max_receive_message_length", 2**20)])
        vision_pb2_grpc.add_VisionServicer_to_server(proxy, grpc_server)
        proxy.address = f"127.0.0.1:{grpc_server.add_insecure_port('127.0.0.1:0')}"
        grpc_server.start()
        yield proxy
        grpc_server.stop(0).wait()


@pytest.fixture(params=CLIENT_CLASSES)
def client_class(request):
    return request.param


@pytest.fixture
def client(proxy, client_class):
    with client_class(proxy.address) as client:
        yield client


@pytest.fixture(scope="module")
def identify_images(server):
    return create_image_identifier(server.address)


@pytest.mark.parametrize("code", [*RETRYABLE_STATUSES, StatusCode.CANCELLED])
@pytest.mark.parametrize("method", ["map", "stream"])
def test_a_call_with_a_retryable_status_is_retried(proxy, client, identify_images, method, code):
    proxy.call_faults = iter([code, code, None, code, None, None, code])
    assert identify_images(getattr(client, method)(IMAGES, logits=True)) == IMAGE_INDICES
    assert next(proxy.call_faults, "all injected") == "all injected"


@pytest.mark.parametrize("code", RETRYABLE_STATUSES)
def test_only_the_frames_that_failed_are_sent_again(proxy, client, identify_images, code):
    proxy.frame_faults = iter([None, code, code, None] * 20)
    results = client.infer([*IMAGES, None, b"junk"], logits=True)
    assert identify_images(results) == [*IMAGE_INDICES, None, None]
    assert proxy.frame_count == len(IMAGES) + 1 + 40


def test_a_stream_resumes_after_its_call_ends(proxy, client, identify_images):
    proxy.call_faults = iter([None, None, StatusCode.OK] * 3)
    proxy.frame_faults = iter([None] * 20 + RETRYABLE_STATUSES)
    frames = [*IMAGES[:35], None, *IMAGES[35:]]
    results = list(client.stream(frames, logits=True))
    assert [result.id for result in results] == list(range(71))
    assert identify_images(results) == [*IMAGE_INDICES[:35], None, *IMAGE_INDICES[35:]]


def test_a_resumed_stream_continues_its_track_ids(proxy, client):
    def track_one_object(requests, context):
        """Report one frame, with a new track, and end the call."""
        detection = {"track_id": next(requests).first_track_id or 1}
        yield pb.StreamResponse(result={"predictions": [{"detections": [detection]}]})

    proxy.handle_stream = track_one_object
    results = client.stream(IMAGES[:3], track=True)
    assert [result.detections[0].track_id for result in results] == [1, 2, 3]


def test_a_live_stream_resumes_with_its_newest_frame(proxy, client):
    faults = queue.SimpleQueue()

    def generate_frames():
        yield from SAMPLE_IMAGES
        faults.put(StatusCode.UNAVAILABLE)

    proxy.call_faults = (faults.get() for _ in range(1))
    results = list(client.stream(generate_frames(), drop_stale=True))
    assert [(r.dropped, r.error is None) for r in results] == [(True, False)] * 6 + [(False, True)]


def test_permanent_errors_and_registrations_are_not_retried(proxy, client):
    proxy.call_faults = itertools.repeat(StatusCode.INTERNAL)
    with pytest.raises(FramelaneError, match="injected"):
        client.infer(IMAGES[:1])
    proxy.call_faults = itertools.repeat(StatusCode.UNAVAILABLE)
    with pytest.raises(FramelaneError, match="injected"):
        client.register_system_memory("name", "/key", 1)
    assert proxy.call_count == 2


def test_an_oversized_message_is_not_retried(client):
    with pytest.raises(FramelaneError, match="larger than max") as caught:
        client.infer([bytes(2**20)] * 2, timeout=20)
    assert caught.value.code == StatusCode.RESOURCE_EXHAUSTED


def test_an_oversized_image_fails_only_its_own_result(client):
    before, large, after = client.infer([IMAGES[0], bytes(2**22), IMAGES[1]], timeout=20)
    assert (before.error, after.error) == (None, None)
    assert "--max-request-mib" in large.error


@pytest.mark.parametrize("retry_seconds", [0, 0.1])
@pytest.mark.parametrize("method", ["map", "stream"])
def test_retries_stop_after_retry_seconds(proxy, client_class, method, retry_seconds):
    with client_class(proxy.address, retry_seconds=retry_seconds) as client:
        proxy.frame_faults = itertools.repeat(StatusCode.UNAVAILABLE)
        assert [result.error for result in getattr(client, method)(IMAGES)] == ["injected"] * 70
        proxy.call_faults = itertools.repeat(StatusCode.RESOURCE_EXHAUSTED)
        with pytest.raises(FramelaneError, match="injected") as caught:
            list(getattr(client, method)(IMAGES))
    assert caught.value.code == StatusCode.RESOURCE_EXHAUSTED


@pytest.mark.parametrize("attribute", ["call_faults", "frame_faults"])
def test_the_timeout_covers_the_retries(proxy, client_class, attribute):
    setattr(proxy, attribute, itertools.repeat(StatusCode.UNAVAILABLE))
    with client_class(proxy.address, retry_seconds=3600) as client:
        with pytest.raises(FramelaneError, match="timeout") as caught:
            client.infer(IMAGES, timeout=0.3)
        assert caught.value.code == StatusCode.DEADLINE_EXCEEDED


def test_delays_grow_with_jitter_up_to_a_second():
    policies = [RetryPolicy(60) for _ in range(200)]
    runs = [[policy.get_next_delay() for _ in range(12)] for policy in policies]
    first_delays, *_, last_delays = zip(*runs, strict=True)
    assert max(first_delays) <= 0.01
    assert min(last_delays) < 0.25 < 0.75 < max(last_delays) <= 1


def test_progress_resets_the_retry_deadline():
    policy = RetryPolicy(0.01)
    assert policy.get_next_delay() is not None
    time.sleep(0.02)
    assert policy.get_next_delay() is None
    policy.reset_backoff()
    assert policy.get_next_delay() is not None
