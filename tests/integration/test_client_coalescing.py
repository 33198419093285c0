"""Concurrent single-image calls share requests, and a stream's frames share messages.

The proxy records each message. The tests block the sender thread until all calls have queued, so
which calls share a request does not depend on timing.
"""

import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc import StatusCode

from framelane import AsyncClient, Client, FramelaneError
from framelane_proto.v1 import vision_pb2 as pb
from framelane_proto.v1 import vision_pb2_grpc
from tests.support.clients import SAMPLE_IMAGES, create_image_identifier
from tests.support.harness import wait_until

OCCUPYING_MODEL = "occupying"


class RecordingProxy(vision_pb2_grpc.VisionServicer):
    def __init__(self, vision):
        self._vision = vision
        self.image_counts = []
        self.intercept_response = lambda response, context: None
        self.is_occupied = threading.Event()

    def Infer(self, request, context):
        if request.model == OCCUPYING_MODEL:
            self.is_occupied.set()
            wait_for_cancellation(context)
            return pb.InferResponse()
        self.image_counts.append(len(request.images))
        try:
            response = self._vision.Infer(request)
        except grpc.RpcError as error:
            context.abort(error.code(), error.details())
        self.intercept_response(response, context)
        return response

    def InferStream(self, requests, context):
        for request in requests:
            images = [frame.image for frame in request.frames] or [request.image]
            self.image_counts.append(len(images))
            response = self._vision.Infer(pb.InferRequest(images=images, outputs={"logits": True}))
            self.intercept_response(response, context)
            yield pb.StreamResponse(responses=[{"result": r} for r in response.results])


def wait_for_cancellation(context):
    has_ended = threading.Event()
    if context.add_callback(has_ended.set):
        has_ended.wait()


@pytest.fixture
def proxy(server):
    proxy = RecordingProxy(server.create_vision_stub())
    with ThreadPoolExecutor(8) as executor:
        grpc_server = grpc.server(executor, options=[("grpc.max_receive_message_length", 2**20)])
        vision_pb2_grpc.add_VisionServicer_to_server(proxy, grpc_server)
        proxy.address = f"127.0.0.1:{grpc_server.add_insecure_port('127.0.0.1:0')}"
        grpc_server.start()
        yield proxy
        grpc_server.stop(0).wait()


@pytest.fixture(scope="module")
def identify_images(server):
    return create_image_identifier(server.address)


class ConcurrentCaller:
    """Makes each call in its own thread or task, while another call uses the only connection."""

    def __init__(self, client, submit_call):
        self._coalescer, self.submit_call = client._coalescer, submit_call
        self.close_client = client._close

    @contextlib.contextmanager
    def block_sender(self):
        is_released = threading.Event()
        self._coalescer._executor.submit(is_released.wait)
        try:
            yield
        finally:
            is_released.set()

    def queue_call(self, image, **options):
        """Return the call's future once its image has joined a request."""

        def get_queued_calls():
            requests = list(self._coalescer._open_requests.values())
            return {call for request in requests for call in list(request.images)}

        previous_calls = get_queued_calls()
        future = self.submit_call([image], **{"logits": True} | options)
        wait_until(lambda: future.done() or get_queued_calls() - previous_calls)
        return future

    def queue_calls(self, images, **options):
        with self.block_sender():
            return [self.queue_call(image, **options) for image in images]


@contextlib.contextmanager
def open_caller(proxy, mode, **client_options):
    with contextlib.ExitStack() as stack:
        executor = stack.enter_context(ThreadPoolExecutor(32))
        if mode == "threads":
            client = stack.enter_context(Client(proxy.address, connections=1, **client_options))

            def submit_call(*arguments, **options):
                return executor.submit(client.infer, *arguments, **options)
        else:
            client = AsyncClient(proxy.address, connections=1, **client_options)
            loop = stack.enter_context(contextlib.closing(asyncio.new_event_loop()))
            stack.callback(executor.submit(loop.run_forever).result)
            stack.callback(loop.call_soon_threadsafe, loop.stop)

            def submit_call(*arguments, **options):
                return asyncio.run_coroutine_threadsafe(client.infer(*arguments, **options), loop)

        occupying_call = submit_call([b"image"], OCCUPYING_MODEL)
        stack.callback(occupying_call.exception)
        stack.callback(client._close)
        proxy.is_occupied.wait()
        yield ConcurrentCaller(client, submit_call)


@pytest.fixture(params=["threads", "tasks"])
def mode(request):
    return request.param


@pytest.fixture
def caller(proxy, mode):
    with open_caller(proxy, mode) as caller:
        yield caller


def get_results(futures):
    return [future.result()[0] for future in futures]


def test_calls_share_full_requests_and_get_their_own_results(proxy, caller, identify_images):
    images = [*SAMPLE_IMAGES, b"junk", *SAMPLE_IMAGES, *SAMPLE_IMAGES[:3]]
    results = get_results(caller.queue_calls(images))
    assert identify_images(results) == [*range(7), None, *range(7), 0, 1, 2]
    assert [result.error is not None for result in results].count(True) == 1
    assert {result.version for result in results} == {1}
    assert sorted(proxy.image_counts) == [2, 16]


def test_only_calls_with_equal_options_share_a_request(proxy, caller):
    with caller.block_sender():
        futures = [caller.queue_call(SAMPLE_IMAGES[0], top_k=top_k) for top_k in (1, 2, 1, 2, 1)]
    assert [len(result.classes) for result in get_results(futures)] == [1, 2, 1, 2, 1]
    assert sorted(proxy.image_counts) == [2, 3]


def test_a_timeout_fails_only_its_own_call(proxy, caller, identify_images):
    may_respond = threading.Event()
    proxy.intercept_response = lambda *_: may_respond.wait()
    with caller.block_sender():
        unsent_call = caller.queue_call(SAMPLE_IMAGES[0], timeout=0)
        assert unsent_call.exception().code == StatusCode.DEADLINE_EXCEEDED
        long_call = caller.queue_call(SAMPLE_IMAGES[1], timeout=60)
        short_call = caller.queue_call(SAMPLE_IMAGES[2], timeout=0.2)
    assert short_call.exception().code == StatusCode.DEADLINE_EXCEEDED
    may_respond.set()
    assert identify_images(long_call.result()) == [1]
    assert proxy.image_counts in ([2], [1])  # [1] if the short timeout expired in the queue.


def test_a_request_is_cancelled_only_with_its_last_call(proxy, identify_images):
    contexts, may_respond = [], threading.Event()
    proxy.intercept_response = lambda _, context: (contexts.append(context), may_respond.wait())
    with open_caller(proxy, "tasks") as caller:
        cancelled_call, remaining_call = caller.queue_calls(SAMPLE_IMAGES[:2])
        wait_until(lambda: len(contexts) == 1)
        abandoned_calls = caller.queue_calls(SAMPLE_IMAGES[:2])
        wait_until(lambda: len(contexts) == 2)
        for call in cancelled_call, *abandoned_calls:
            call.cancel()
        wait_for_cancellation(contexts[1])
        may_respond.set()
        assert identify_images(remaining_call.result()) == [1]


def test_only_the_rejected_image_is_sent_again(proxy, caller, identify_images):
    def reject_second_image(response, _):
        for result in response.results[1:2]:
            result.CopyFrom(pb.Result(error={"code": StatusCode.UNAVAILABLE.value[0]}))

    proxy.intercept_response = reject_second_image
    assert identify_images(get_results(caller.queue_calls(SAMPLE_IMAGES[:3]))) == [0, 1, 2]
    assert proxy.image_counts == [3, 1]


@pytest.mark.parametrize("retry_seconds", [0, 30])
def test_a_rejected_request_follows_retry_seconds(proxy, mode, identify_images, retry_seconds):
    def reject_shared_request(response, context):
        if len(response.results) > 1:
            context.abort(StatusCode.RESOURCE_EXHAUSTED, "injected")

    proxy.intercept_response = reject_shared_request
    with open_caller(proxy, mode, retry_seconds=retry_seconds) as caller:
        futures = caller.queue_calls(SAMPLE_IMAGES[:3])
        if retry_seconds:
            assert identify_images(get_results(futures)) == [0, 1, 2]
        else:
            assert {future.exception().code for future in futures} == {
                StatusCode.RESOURCE_EXHAUSTED
            }
            assert proxy.image_counts == [3]


def test_a_request_over_the_size_limit_fails_no_call(caller, identify_images):
    images = [SAMPLE_IMAGES[0], bytes(600_000), bytes(600_000), SAMPLE_IMAGES[1]]
    results = get_results(caller.queue_calls(images))
    assert identify_images(results) == [0, None, None, 1]
    assert not any("larger than max" in (result.error or "") for result in results)


def test_each_call_gets_its_own_exception(caller):
    first, second = (f.exception() for f in caller.queue_calls(SAMPLE_IMAGES[:2], model="missing"))
    assert first is not second
    assert first.code == second.code == StatusCode.NOT_FOUND


def test_closing_the_client_fails_sent_and_queued_calls(proxy, caller):
    proxy.intercept_response = lambda _, context: wait_for_cancellation(context)
    futures = caller.queue_calls(SAMPLE_IMAGES[:2])
    wait_until(lambda: proxy.image_counts)
    with caller.block_sender():
        futures.append(caller.queue_call(SAMPLE_IMAGES[0]))
        caller.close_client()
    for future in futures:
        with pytest.raises(FramelaneError, match="closed"):
            future.result()


def test_a_stream_groups_ready_frames_and_resumes_inside_a_group(proxy, identify_images):
    def reject_one_grouped_frame(response, _):
        if len(response.results) > 1:
            proxy.intercept_response = lambda *_: None
            response.results[1].error.code = StatusCode.UNAVAILABLE.value[0]

    proxy.intercept_response = reject_one_grouped_frame
    has_first_result = threading.Event()

    def generate_frames():
        yield SAMPLE_IMAGES[0]
        has_first_result.wait()
        yield from [*SAMPLE_IMAGES, None] * 12

    with Client(proxy.address) as client:
        stream = client.stream(generate_frames(), logits=True)
        results = [next(stream)]
        has_first_result.set()
        results += stream
    assert identify_images(results) == [0] + [*range(7), None] * 12
    assert [result.id for result in results] == list(range(97))
    assert proxy.image_counts[0] == 1 < max(proxy.image_counts)
