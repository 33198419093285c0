"""Batching, admission and cancellation. `FakeDeviceServer` checks for leaks after each test."""

import grpc
import pytest
from grpc import StatusCode

from framelane_proto.v1 import vision_pb2 as pb
from tests.support.fake_device import (
    FAILING_TAG,
    MAX_BATCH_SIZE,
    FakeDeviceServer,
    assert_freed_without_gc,
    create_tagged_frame,
    get_result_tag,
)
from tests.support.harness import wait_until


def get_tags(call):
    return [get_result_tag(result) for result in call.result().results]


def test_requests_that_arrive_while_the_lane_is_busy_share_a_batch(tiny):
    with FakeDeviceServer(tiny) as server:
        first = server.occupy_lane()
        calls = [server.infer(1), server.infer(2, 3), server.infer(4)]
        server.wait_for_frames(queued=4)
        server.unblock_lanes()
        assert [get_tags(call) for call in (first, *calls)] == [[0], [1], [2, 3], [4]]
        assert [sorted(batch) for batch in server.batches] == [[0], [1, 2, 3, 4]]


def test_a_small_request_overtakes_a_large_one_and_a_higher_priority_overtakes_both(tiny):
    with FakeDeviceServer(tiny) as server:
        first = server.occupy_lane()
        huge = server.infer(*[1] * 40)
        server.wait_for_frames(queued=40)
        small, high_priority = (
            server.infer(*[2] * MAX_BATCH_SIZE),
            server.infer(*[3] * MAX_BATCH_SIZE, priority=1),
        )
        server.wait_for_frames(queued=40 + 2 * MAX_BATCH_SIZE)
        server.unblock_lanes()
        assert [set(get_tags(call)) for call in (first, huge, small, high_priority)] == [
            {0},
            {1},
            {2},
            {3},
        ]
        assert [set(batch) for batch in server.batches[:5]] == [{0}, {3}, {1}, {2}, {1}]


def test_one_of_four_lanes_is_reserved_for_small_frames(tiny):
    with FakeDeviceServer(tiny, lanes=4) as server:
        large = server.infer(*[1] * 5, kib=1500)
        server.wait_for_frames(queued=2, admitted=5)
        small = server.occupy_lane(2)
        assert (server.started_batch_count, server.host.queued_job_count) == (4, 2)
        server.unblock_lanes()
        assert (get_tags(large), get_tags(small)) == ([1] * 5, [2])


def test_a_partial_batch_waits_while_two_full_batches_run(tiny):
    with FakeDeviceServer(tiny, lanes=4) as server:
        calls = [server.infer(*[1] * 2 * MAX_BATCH_SIZE)]
        wait_until(lambda: server.started_batch_count == 2)
        calls.append(server.infer(2))
        server.wait_for_frames(queued=1)
        calls.append(server.infer(*[3] * MAX_BATCH_SIZE))
        server.wait_for_frames(queued=1, admitted=3 * MAX_BATCH_SIZE + 1)
        wait_until(lambda: server.started_batch_count == 3)
        server.unblock_lanes()
        assert [set(get_tags(call)) for call in calls] == [{1}, {2}, {3}]
        assert sorted(map(len, server.batches)) == [
            1,
            MAX_BATCH_SIZE,
            MAX_BATCH_SIZE,
            MAX_BATCH_SIZE,
        ]


def test_each_request_in_a_batch_gets_its_requested_outputs(tiny):
    with FakeDeviceServer(tiny) as server:
        first = server.occupy_lane()
        few = server.infer(1, outputs=pb.Outputs(top_k=2, logits=True))
        many = server.infer(2, outputs=pb.Outputs(top_k=100))
        server.wait_for_frames(queued=2)
        server.unblock_lanes()
        predictions = [call.result().results[0].predictions[0] for call in (first, few, many)]
        assert [(len(p.classes), len(p.logits)) for p in predictions] == [(5, 0), (2, 40), (10, 0)]


@pytest.mark.parametrize(("kib", "size"), [(1, MAX_BATCH_SIZE), (400, 2), (1500, 1)])
def test_a_request_is_split_at_the_batch_frame_and_byte_limits(tiny, kib, size):
    with FakeDeviceServer(tiny) as server:
        first = server.occupy_lane()
        call = server.infer(*range(1, 9), kib=kib)
        server.wait_for_frames(queued=8)
        server.unblock_lanes()
        assert get_tags(first) + get_tags(call) == list(range(9))
        assert {len(batch) for batch in server.batches[1:]} == {size}


@pytest.mark.parametrize("kib", [300, 1024, 1025, 9000])
def test_requests_and_frames_may_be_larger_than_the_ring(tiny, kib):
    with FakeDeviceServer(tiny, lanes=2, ring_mib=1) as server:
        server.unblock_lanes()
        calls = server.infer(1, 2, 3, 4, kib=kib), server.infer(5, 6, 7, 8, kib=kib)
        assert [get_tags(call) for call in calls] == [[1, 2, 3, 4], [5, 6, 7, 8]]


def test_a_cancelled_calls_queued_frames_never_run(tiny):
    with FakeDeviceServer(tiny) as server:
        first = server.occupy_lane()
        cancelled, kept = server.infer(1, 2, 3), server.infer(4)
        server.wait_for_frames(queued=4)
        cancelled.cancel()
        server.wait_for_frames(queued=1, admitted=2)
        server.unblock_lanes()
        assert get_tags(first) + get_tags(kept) == [0, 4]
    assert server.batches == [[0], [4]]


def test_an_expired_calls_queued_frames_never_run(tiny):
    with FakeDeviceServer(tiny) as server:
        first = server.occupy_lane()
        assert server.infer(1, 2, timeout=0.5).code() == StatusCode.DEADLINE_EXCEEDED
        server.wait_for_frames(queued=0, admitted=1)
        server.unblock_lanes()
        assert get_tags(first) + get_tags(server.infer(3)) == [0, 3]
    assert server.batches == [[0], [3]]


def test_an_expired_call_fails_with_a_status_instead_of_per_image_errors(tiny):
    with FakeDeviceServer(tiny) as server:
        server.unblock_lanes()
        for iteration in range(60):
            calls = [server.infer(1, 2, timeout=(2 + iteration % 6) / 1000) for _ in range(20)]
            for call in calls:
                assert call.code() == StatusCode.DEADLINE_EXCEEDED or get_tags(call) == [1, 2]


def test_a_running_frame_keeps_its_ring_space_when_its_call_is_cancelled(tiny):
    with FakeDeviceServer(tiny, ring_mib=1) as server:
        # Of three frames that each fill most of the ring, one runs and the next waits for space.
        cancelled = server.infer(1, 2, 3, kib=700)
        wait_until(lambda: server.started_batch_count and server.ring_waiter_count)
        cancelled.cancel()
        wait_until(lambda: not server.ring_waiter_count)
        later = server.infer(4, kib=700)
        wait_until(lambda: server.ring_waiter_count)
        server.unblock_lanes()
        assert get_tags(later) == [4]
    assert server.batches == [[1], [4]]


def test_cancellation_at_any_stage_does_not_affect_other_calls(tiny):
    with FakeDeviceServer(tiny, lanes=2, ring_mib=1) as server:
        server.unblock_lanes()
        for iteration in range(30):
            cancelled = server.infer(200, 201, 202, kib=(1, 400, 1100, 8200)[iteration % 4])
            kept = server.infer(iteration, iteration + 1, kib=400)
            assert get_tags(server.infer(iteration)) == [iteration]
            cancelled.cancel()
            assert get_tags(kept) == [iteration, iteration + 1]


@pytest.mark.parametrize(
    ("limit", "kib"), [({"max_queued_frames": 3}, 1), ({"max_queued_mib": 3}, 1000)]
)
def test_a_full_queue_rejects_calls_until_it_has_capacity(tiny, limit, kib):
    with FakeDeviceServer(tiny, **limit) as server:
        admitted = server.infer(1, 2, 3, kib=kib)
        server.wait_for_frames(admitted=3)
        rejected = server.infer(4, kib=kib)
        assert rejected.code() == StatusCode.RESOURCE_EXHAUSTED
        assert "the queue is full" in rejected.details()
        server.unblock_lanes()
        assert get_tags(admitted) + get_tags(server.infer(4)) == [1, 2, 3, 4]

        oversized = server.infer(1, 2, 3, 4, kib=kib)
        assert oversized.code() == StatusCode.INVALID_ARGUMENT
        assert "the limit is 3" in oversized.details()


def test_a_burst_within_the_queue_capacity_succeeds(tiny):
    with FakeDeviceServer(tiny, max_queue_seconds=60) as server:
        server.unblock_lanes()
        with server.pause_event_loop():
            calls = [server.infer(n % 200) for n in range(3200)]
        assert [get_tags(call) for call in calls] == [[n % 200] for n in range(3200)]


def test_regions_count_against_the_queue(tiny):
    image = create_tagged_frame(1)
    image.regions.extend([pb.Region(width=1, height=1)] * 4)
    with (
        FakeDeviceServer(tiny, max_queued_frames=3) as server,
        pytest.raises(grpc.RpcError, match="4 images or"),
    ):
        server.vision.Infer(pb.InferRequest(images=[image]))


def test_a_frame_that_fails_its_batch_is_isolated(tiny, caplog):
    with FakeDeviceServer(tiny) as server:
        first = server.occupy_lane()
        call = server.infer(1, FAILING_TAG, 3, 4, 5, 6)
        server.wait_for_frames(queued=6)
        server.unblock_lanes()
        results = call.result().results
        assert results[1].error.code == StatusCode.INTERNAL.value[0]
        other_tags = [get_result_tag(results[n]) for n in (0, 2, 3, 4, 5)]
        assert get_tags(first) + other_tags == [0, 1, 3, 4, 5, 6]
    assert "a private detail" in caplog.text
    assert "a private detail" not in str(results)


def test_failed_and_cancelled_requests_are_freed_without_garbage_collection(tiny):
    invalid_images = [
        pb.Image(encoded=b"text"),
        pb.Image(encoded=b"GIF89a"),
        pb.Image(raw=pb.RawFrame()),
    ]
    with FakeDeviceServer(tiny, max_queued_frames=3) as server, assert_freed_without_gc():
        assert server.infer(1, model="other").code() == StatusCode.NOT_FOUND
        results = server.vision.Infer(pb.InferRequest(images=invalid_images)).results
        assert all(result.HasField("error") for result in results)
        first, cancelled = server.occupy_lane(), server.infer(1, 2)
        server.wait_for_frames(queued=2)
        rejected = server.vision.Infer.future(pb.InferRequest(images=invalid_images))
        assert rejected.code() == StatusCode.RESOURCE_EXHAUSTED
        cancelled.cancel()
        server.wait_for_frames(queued=0)
        server.unblock_lanes()
        assert get_tags(first) == [0]
