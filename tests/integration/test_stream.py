"""`InferStream`, through the generated stubs. `FakeDeviceServer` checks for leaks on exit."""

import itertools
import queue

import grpc
import pytest
from grpc import StatusCode

from framelane_proto.v1 import vision_pb2 as pb
from framelane_server.api.streaming import (
    MAX_GROUP_BYTES,
    MAX_IN_FLIGHT_LIVE_REQUESTS,
    MAX_IN_FLIGHT_REQUESTS,
    MAX_UNSENT_RESPONSES,
)
from framelane_server.telemetry import metrics
from tests.support.fake_device import (
    FAILING_TAG,
    FakeDeviceServer,
    assert_freed_without_gc,
    create_tagged_frame,
    get_result_tag,
)
from tests.support.harness import wait_until


def create_requests(tags, kib=1, **fields):
    return (
        pb.StreamRequest(id=tag, image=create_tagged_frame(tag % 200, kib), **fields)
        for tag in tags
    )


def group_requests(requests, **fields):
    frames = [pb.StreamFrame(id=each.id, image=each.image) for each in requests]
    return pb.StreamRequest(id=99, image=create_tagged_frame(99), frames=frames, **fields)


def count_streams(status):
    return sum(
        metrics.REQUESTS.labels("InferStream", status, model).value for model in ("tiny", "echo")
    )


@pytest.fixture
def request_queue():
    """The requests that a stream sends. None ends the stream."""
    requests = queue.Queue()
    yield requests
    requests.put(None)


def test_results_are_in_order_with_the_clients_ids(tiny):
    ids = [7, 7, 0, 2**64 - 1, *range(600, 0, -1)]
    # Large frames are copied by threads, so the small ones behind them finish first.
    requests = itertools.chain(create_requests(ids[:2], kib=9000), create_requests(ids[2:]))
    with FakeDeviceServer(tiny, lanes=3) as server:
        server.unblock_lanes()
        responses = list(server.vision.InferStream(requests))
    assert [(each.id, get_result_tag(each.result), each.dropped) for each in responses] == [
        (request_id, request_id % 200, False) for request_id in ids
    ]


def test_each_result_is_sent_without_waiting_for_the_next_frame(tiny, request_queue):
    with FakeDeviceServer(tiny) as server:
        server.unblock_lanes()
        responses = server.vision.InferStream(iter(request_queue.get, None))
        # Only the first message's settings apply.
        for tag, top_k in enumerate([2, 0, 9]):
            request_queue.put(
                pb.StreamRequest(image=create_tagged_frame(tag), outputs=pb.Outputs(top_k=top_k))
            )
            result = next(responses).result
            assert (get_result_tag(result), len(result.predictions[0].classes)) == (tag, 2)
        request_queue.put(None)
        assert list(responses) == []


def test_an_invalid_frame_does_not_end_the_stream(tiny, request_queue):
    invalid_images = [
        (pb.Image(), StatusCode.INVALID_ARGUMENT),
        (pb.Image(encoded=b"not an image"), StatusCode.INVALID_ARGUMENT),
        (pb.Image(raw=pb.RawFrame(width=1, height=1)), StatusCode.INVALID_ARGUMENT),
        (pb.Image(encoded_in_memory=pb.MemoryRange(name="m")), StatusCode.PERMISSION_DENIED),
        (create_tagged_frame(FAILING_TAG), StatusCode.INTERNAL),
    ]
    with FakeDeviceServer(tiny) as server:
        server.unblock_lanes()
        responses = server.vision.InferStream(iter(request_queue.get, None))
        for image, status in invalid_images:
            request_queue.put(pb.StreamRequest(id=1, image=image))
            response = next(responses)
            assert (response.result.error.code, response.dropped) == (status.value[0], False)
            request_queue.put(pb.StreamRequest(id=2, image=create_tagged_frame(2)))
            assert get_result_tag(next(responses).result) == 2
        request_queue.put(None)


@pytest.mark.parametrize("group_responses", [False, True])
def test_frames_that_share_a_message_each_get_a_response(tiny, group_responses):
    count = 2 * MAX_UNSENT_RESPONSES
    first = group_requests(create_requests(range(count), kib=8), group_responses=group_responses)
    first.frames[3].image.encoded = b"not an image"
    requests = [first, *create_requests([count]), group_requests(create_requests([count + 1]))]
    with FakeDeviceServer(tiny) as server, assert_freed_without_gc():
        call = server.vision.InferStream(iter(requests))
        server.wait_for_frames(admitted=MAX_IN_FLIGHT_REQUESTS)
        server.unblock_lanes()
        messages = list(call)
    assert any(message.responses for message in messages) == group_responses
    responses = [each for message in messages for each in message.responses or [message]]
    assert [each.id for each in responses] == list(range(count + 2))
    assert responses.pop(3).result.error.code == StatusCode.INVALID_ARGUMENT.value[0]
    assert all(get_result_tag(each.result) == each.id % 200 for each in responses)


def test_grouped_responses_fit_in_the_clients_message_limit(echo):
    # The first frame is copied by a thread, so the responses behind it become ready together.
    frames = [*create_requests([0], kib=9000), *create_requests(range(1, 300))]
    request = group_requests(frames, group_responses=True, outputs=pb.Outputs(logits=True))
    with FakeDeviceServer(echo) as server:
        server.unblock_lanes()
        messages = list(server.vision.InferStream(iter([request])))
    assert sum(len(message.responses) or 1 for message in messages) == 300
    assert max(message.ByteSize() for message in messages) < 1.01 * MAX_GROUP_BYTES


def test_an_empty_stream_succeeds(server):
    responses = server.create_vision_stub().InferStream(iter([]))
    assert list(responses) == []
    assert responses.code() == StatusCode.OK


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ({"model": "other"}, StatusCode.NOT_FOUND),
        ({"outputs": pb.Outputs(top_k=101)}, StatusCode.INVALID_ARGUMENT),
    ],
)
def test_invalid_settings_end_the_stream(server, fields, status):
    with pytest.raises(grpc.RpcError) as raised:
        list(server.create_vision_stub().InferStream(create_requests(range(3), **fields)))
    assert raised.value.code() == status


def test_a_message_over_the_limit_ends_the_stream(tiny, caplog):
    with FakeDeviceServer(tiny, max_request_mib=1) as server:
        server.unblock_lanes()
        with pytest.raises(grpc.RpcError) as raised:
            list(
                server.vision.InferStream(
                    itertools.chain(create_requests([1]), create_requests([2], kib=1025))
                )
            )
    assert raised.value.code() == StatusCode.RESOURCE_EXHAUSTED
    assert not caplog.records


def test_a_busy_device_throttles_a_stream(tiny):
    count = 3 * MAX_IN_FLIGHT_REQUESTS
    with FakeDeviceServer(tiny) as server:
        responses = server.vision.InferStream(create_requests(range(count)))
        server.wait_for_frames(admitted=MAX_IN_FLIGHT_REQUESTS)
        unary_call = server.infer(1)
        server.wait_for_frames(admitted=MAX_IN_FLIGHT_REQUESTS + 1)
        server.unblock_lanes()
        assert [response.id for response in responses] == list(range(count))
        assert unary_call.code() == StatusCode.OK


@pytest.mark.parametrize(
    ("limit", "kib"), [({"max_queued_frames": 16}, 1), ({"max_queued_mib": 2}, 128)]
)
def test_streams_are_throttled_before_they_fill_the_queue(tiny, limit, kib):
    with FakeDeviceServer(tiny, **limit) as server:
        streams = [server.vision.InferStream(create_requests(range(60), kib)) for _ in range(3)]
        wait_until(lambda: server.admitted_frame_count >= 8)
        for _ in range(60):  # Event loop iterations, in which the server could read more.
            server.vision.ListModels(pb.ListModelsRequest())
        server.unblock_lanes()
        for responses in streams:
            assert [get_result_tag(response.result) for response in responses] == list(range(60))


def test_a_client_that_does_not_read_is_throttled(echo, caplog):
    # A response has 18 kB of logits, so few fit in the transport's buffers.
    ids, cancelled_count = itertools.count(), count_streams("CANCELLED")
    with FakeDeviceServer(echo) as server, assert_freed_without_gc():
        server.unblock_lanes()
        responses = server.vision.InferStream(create_requests(ids, outputs=pb.Outputs(logits=True)))

        def count_run_frames():
            return sum(map(len, server.batches))

        def is_stalled():
            initial_count = count_run_frames()
            assert initial_count < 4 * MAX_UNSENT_RESPONSES
            for _ in range(50):
                server.vision.ListModels(pb.ListModelsRequest())
            return count_run_frames() == initial_count >= MAX_UNSENT_RESPONSES

        wait_until(is_stalled)
        frame_count = count_run_frames() + 100
        assert [next(responses).id for _ in range(frame_count)] == list(range(frame_count))
        wait_until(lambda: count_run_frames() >= frame_count + MAX_UNSENT_RESPONSES)
        responses.cancel()
        wait_until(lambda: count_streams("CANCELLED") == cancelled_count + 1, 10)
    assert not caplog.records


def test_drop_stale_reports_each_drop_and_runs_the_newest_frame(tiny):
    dropped_frames = metrics.FRAMES.labels("tiny", "ABORTED")
    initial_count = dropped_frames.value
    with FakeDeviceServer(tiny) as server:
        responses = server.vision.InferStream(create_requests(range(10), drop_stale=True))
        wait_until(lambda: dropped_frames.value == initial_count + 7)
        server.unblock_lanes()
        responses = list(responses)
    assert [response.id for response in responses] == list(range(10))
    assert [get_result_tag(each.result) for each in responses if not each.dropped] == [0, 1, 9]
    assert {each.result.error.code for each in responses if each.dropped} == {
        StatusCode.ABORTED.value[0]
    }
    assert list(itertools.chain(*server.batches)) == [0, 1, 9]


def test_drop_stale_drops_nothing_while_the_server_is_idle(tiny, request_queue):
    with FakeDeviceServer(tiny) as server:
        server.unblock_lanes()
        responses = server.vision.InferStream(iter(request_queue.get, None))
        for request in create_requests(range(20), drop_stale=True):
            request_queue.put(request)
            assert get_result_tag(next(responses).result) == request.id
        request_queue.put(None)


@pytest.mark.parametrize(
    ("drop_stale", "queued_count"), [(False, 20), (True, MAX_IN_FLIGHT_LIVE_REQUESTS)]
)
def test_a_cancelled_streams_queued_frames_never_run(
    tiny, request_queue, caplog, drop_stale, queued_count
):
    cancelled_count = count_streams("CANCELLED")
    with FakeDeviceServer(tiny) as server, assert_freed_without_gc():
        unary_call = server.occupy_lane()
        responses = server.vision.InferStream(iter(request_queue.get, None))
        for request in create_requests(range(1, 21), drop_stale=drop_stale):
            request_queue.put(request)
        server.wait_for_frames(queued=queued_count)
        responses.cancel()
        server.wait_for_frames(queued=0, admitted=1)
        server.unblock_lanes()
        assert unary_call.code() == StatusCode.OK
    assert server.batches == [[0]]
    assert count_streams("CANCELLED") == cancelled_count + 1
    assert not caplog.records
