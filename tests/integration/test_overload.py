"""Admission control and priority order in a front end. See docs/reference/limits.md."""

import asyncio
import itertools
import threading
from collections import Counter
from dataclasses import replace
from unittest import mock

import grpc
import pytest
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc
from PIL import Image

from framelane_proto.inference import inference_pb2
from framelane_proto.v1 import vision_pb2 as pb
from framelane_proto.v1 import vision_pb2_grpc
from framelane_server.api import receiver
from framelane_server.api.parsing import parse_message
from framelane_server.common import concurrency
from framelane_server.common.config import MIB, Config
from framelane_server.common.errors import InvalidInputError
from framelane_server.frontend import admission, stalls
from framelane_server.frontend.submitter import MAX_SMALL_IMAGE_PIXELS
from framelane_server.loaders.sources import parse_source
from tests.support.fake_device import FakeDeviceServer, create_tagged_frame, get_result_tag
from tests.support.harness import Server, wait_until
from tests.support.model_directories import write_echo_model
from tests.support.reference import create_test_image, encode_image

INFER_METHOD = "/framelane.v1.Vision/Infer"


def open_channel(server):
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.http2.bdp_probe", 0)]
    return grpc.insecure_channel(server.address, options)


def is_healthy(channel):
    return health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status == 1


def send_files(server, *files, **fields):
    request = pb.InferRequest(images=[pb.Image(encoded=file) for file in files], **fields)
    return server.vision.Infer.future(request, timeout=60)


@pytest.fixture(autouse=True)
def disable_ageing(monkeypatch):
    """On a slow machine, a call could otherwise wait long enough to outrank a higher priority."""
    monkeypatch.setattr(concurrency, "_DELAY_SECONDS_PER_PRIORITY_LEVEL", 1000)
    monkeypatch.setattr(stalls, "STALL_TIMEOUT_SECONDS", 1000)


class BlockingDecoder:
    """Blocks each decode that `should_block` matches, until `unblock_event` is set."""

    def __init__(self, server, should_block=lambda allowed_pixels: True):
        self.unblock_event, self.sizes = threading.Event(), []
        files = server.service._submitter._decoder
        decode = files.decode

        def decode_when_unblocked(data, allowed_pixels, preprocess):
            if should_block(allowed_pixels):
                self.sizes.append(len(data))
                self.unblock_event.wait(60)
            return decode(data, allowed_pixels, preprocess)

        files.decode = decode_when_unblocked


def test_calls_over_the_limit_are_rejected_unread_and_probes_are_not(tiny):
    with FakeDeviceServer(tiny, max_calls=2) as server, open_channel(server) as channel:
        calls = server.infer(1), server.infer(2)
        server.wait_for_frames(admitted=2)
        rejected_call = channel.unary_unary(INFER_METHOD).future(b"not even a request")
        assert rejected_call.code() == StatusCode.RESOURCE_EXHAUSTED
        assert "2 calls are open, the limit (--max-calls)" in rejected_call.details()
        assert is_healthy(channel)
        server.unblock_lanes()
        assert [call.code() for call in calls] == [StatusCode.OK] * 2
        wait_until(lambda: server.infer(3).code() == StatusCode.OK)


@pytest.mark.parametrize("connection_count", [1, 8])
def test_the_excess_of_a_burst_is_rejected_and_none_is_cancelled(tiny, connection_count):
    call_count, max_calls = 20_000, 500
    request = pb.InferRequest(images=[create_tagged_frame(1)]).SerializeToString()

    async def send_burst(server):
        options = [("grpc.use_local_subchannel_pool", 1)]
        channels = [
            grpc.aio.insecure_channel(server.address, options) for _ in range(connection_count)
        ]
        await asyncio.gather(*(channel.channel_ready() for channel in channels))
        methods = itertools.cycle(channel.unary_unary(INFER_METHOD) for channel in channels)
        calls = [next(methods)(request, timeout=200) for _ in range(call_count)]
        codes = Counter()

        async def count_code(call):
            code = await call.code()
            codes[code] += 1

        finished = asyncio.gather(*map(count_code, calls))
        # The device starts once only the admitted calls are left.
        await asyncio.to_thread(
            wait_until,
            lambda: sum([*codes.values(), server.admitted_frame_count]) == call_count,
            200,
        )
        server.unblock_lanes()
        await finished
        await asyncio.gather(*(channel.close() for channel in channels))
        return codes

    with FakeDeviceServer(tiny, max_calls=max_calls) as server:
        codes = asyncio.run(send_burst(server))
    # Each connection stops at seven times the number of free slots.
    admitted = codes[StatusCode.OK]
    assert max_calls * 7 * connection_count / (7 * connection_count + 1) <= admitted <= max_calls
    assert codes == {StatusCode.OK: admitted, StatusCode.RESOURCE_EXHAUSTED: call_count - admitted}


def test_an_overloaded_queue_rejects_only_its_own_priority(tiny):
    count = admission.MIN_OVERLOAD_QUEUE_FRAMES // admission.MAX_IN_FLIGHT_FRAMES_PER_CALL
    with FakeDeviceServer(tiny, max_queue_seconds=0) as server, open_channel(server) as channel:
        calls = [server.infer(*[1] * admission.MAX_IN_FLIGHT_FRAMES_PER_CALL) for _ in range(count)]
        server.wait_for_frames(admitted=admission.MIN_OVERLOAD_QUEUE_FRAMES)
        unread_call = server._channel.unary_unary(INFER_METHOD).future(b"not even a request")
        other_stub = vision_pb2_grpc.VisionStub(channel)
        read_call = other_stub.Infer.future(pb.InferRequest(images=[create_tagged_frame(2)]))
        for rejected_call in unread_call, read_call:
            assert rejected_call.code() == StatusCode.RESOURCE_EXHAUSTED
            assert "--max-queue-seconds" in rejected_call.details()

        with open_channel(server) as priority_channel:
            stub = vision_pb2_grpc.VisionStub(priority_channel)
            calls.append(
                stub.Infer.future(pb.InferRequest(images=[create_tagged_frame(3)], priority=1))
            )
            responses = other_stub.InferStream(
                iter([pb.StreamRequest(image=create_tagged_frame(4))])
            )
            server.wait_for_frames(admitted=admission.MIN_OVERLOAD_QUEUE_FRAMES + 2)
            server.unblock_lanes()
            assert {call.code() for call in calls} == {StatusCode.OK}
            assert get_result_tag(next(responses).result) == 4
        assert server.infer(5).code() == StatusCode.OK


def test_a_huge_request_neither_fills_the_device_nor_starves_others(tiny):
    with FakeDeviceServer(tiny, max_queue_seconds=0) as server:
        huge = server.infer(*[1] * 3000)
        wait_until(
            lambda: server.host.queued_job_count >= admission.MAX_IN_FLIGHT_FRAMES_PER_CALL - 20
        )
        small = server.infer(2)
        server.wait_for_frames(admitted=3001)
        assert server.host.queued_job_count <= admission.MAX_IN_FLIGHT_FRAMES_PER_CALL + 1
        server.unblock_lanes()
        assert (len(huge.result().results), small.code()) == (3000, StatusCode.OK)


def test_a_full_queue_reserves_capacity_for_the_highest_priority(tiny):
    with FakeDeviceServer(tiny, max_queued_frames=8) as server:
        calls = [server.infer(*range(8))]
        server.wait_for_frames(admitted=8)
        assert server.infer(8).code() == StatusCode.RESOURCE_EXHAUSTED
        calls.append(server.infer(9, priority=1))
        server.wait_for_frames(admitted=9)
        server.unblock_lanes()
        assert {call.code() for call in calls} == {StatusCode.OK}


def test_ring_space_goes_to_the_highest_priority(tiny):
    with FakeDeviceServer(tiny, ring_mib=1) as server:
        calls = [server.occupy_lane(kib=700)]
        for priority in (3, 2, 1):
            calls.append(server.infer(priority, kib=700, priority=priority))
            wait_until(lambda: server.ring_waiter_count == len(calls) - 1)
        server.unblock_lanes()
        assert {call.code() for call in calls} == {StatusCode.OK}
    assert server.batches == [[0], [1], [2], [3]]


def test_a_low_priority_is_served_once_it_has_waited():
    async def main():
        semaphore, order = concurrency.PrioritySemaphore(1), []

        async def acquire_and_record(priority):
            await semaphore.acquire(1, priority)
            order.append(priority)
            semaphore.release(1)

        await semaphore.acquire(1, 1)
        tasks = []
        for now, priority in ((0, 3), (1000, 1), (3000, 1)):
            with mock.patch.object(concurrency, "time", mock.Mock(monotonic=lambda now=now: now)):
                tasks.append(asyncio.create_task(acquire_and_record(priority)))
                await asyncio.sleep(0)
        semaphore.release(1)
        await asyncio.gather(*tasks)
        return order

    assert asyncio.run(main()) == [1, 3, 1]


def test_decoders_go_to_the_highest_priority_and_never_to_an_expired_call(tiny):
    first, low, expired, high = (
        encode_image(create_test_image(8 * n, 8), "BMP") for n in range(1, 5)
    )
    with FakeDeviceServer(tiny) as server:
        server.unblock_lanes()
        decoder, workers = (
            BlockingDecoder(server),
            server.service._submitter._quotas["tiny"].decoders,
        )
        workers.capacity = workers.available = 1
        calls = [send_files(server, first)]
        wait_until(lambda: decoder.sizes)
        calls += [send_files(server, low, priority=3), send_files(server, high, priority=1)]
        request = pb.InferRequest(images=[pb.Image(encoded=expired)], priority=1)
        assert (
            server.vision.Infer.future(request, timeout=0.5).code() == StatusCode.DEADLINE_EXCEEDED
        )
        server.wait_for_frames(admitted=3)
        decoder.unblock_event.set()
        assert {call.code() for call in calls} == {StatusCode.OK}
    assert decoder.sizes == [len(first), len(high), len(low)]


def test_a_large_raw_frame_waits_for_no_decoder(tiny):
    with FakeDeviceServer(tiny) as server:
        server.unblock_lanes()
        decoder, workers = (
            BlockingDecoder(server),
            server.service._submitter._quotas["tiny"].decoders,
        )
        workers.capacity = workers.available = 1
        blocked_call = send_files(server, encode_image(create_test_image(8, 8), "BMP"))
        wait_until(lambda: decoder.sizes)
        results = server.infer(*range(1, 13), kib=9000).result().results
        assert list(map(get_result_tag, results)) == list(range(1, 13))
        assert not blocked_call.done()
        decoder.unblock_event.set()
        assert blocked_call.code() == StatusCode.OK


def test_large_files_share_the_pixel_limit_and_small_ones_overtake_them(tiny, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)  # Restores what a decoder sets.
    large = encode_image(create_test_image(2000, 1500))
    with FakeDeviceServer(tiny, max_pixels=5_000_000) as server:
        server.unblock_lanes()
        decoder = BlockingDecoder(
            server, lambda allowed_pixels: allowed_pixels > MAX_SMALL_IMAGE_PIXELS
        )
        call = send_files(server, large, large, large)
        wait_until(
            lambda: (
                len(server.service._submitter._quotas["tiny"].pixels._waiters) == 2
                and decoder.sizes
            )
        )
        assert send_files(server, encode_image(create_test_image(64, 64))).code() == StatusCode.OK
        assert len(decoder.sizes) == 1
        decoder.unblock_event.set()
        assert [len(result.predictions) for result in call.result().results] == [1, 1, 1]


def test_a_response_counts_against_the_limit_until_it_is_read(echo):
    # A row of logits has 18 kB, and a streaming call reads its response only on demand.
    request = pb.InferRequest(
        images=[create_tagged_frame(1)] * 100, outputs=pb.Outputs(logits=True)
    )
    with FakeDeviceServer(echo, max_queued_mib=3) as server, open_channel(server) as channel:
        server.unblock_lanes()
        unread_call = channel.unary_stream(INFER_METHOD)(request.SerializeToString())
        wait_until(
            lambda: (
                len(server.batches) >= 25
                and not server.admitted_frame_count
                and server.service.admission.byte_count
            )
        )
        assert server.infer(2).code() == StatusCode.OK
        assert server.vision.Infer.future(request).code() == StatusCode.RESOURCE_EXHAUSTED
        assert len(pb.InferResponse.FromString(next(unread_call)).results) == 100
        wait_until(lambda: server.vision.Infer.future(request).code() == StatusCode.OK)


def test_padding_counts_against_the_limit(tiny):
    padded = (
        pb.InferRequest(images=[create_tagged_frame(1)]).SerializeToString() + b"\x7a\x80\x80\x40"
    )
    with FakeDeviceServer(tiny, max_queued_mib=1) as server:
        call = server._channel.unary_unary(INFER_METHOD).future(padded + bytes(MIB))
        assert "the limit is 1 MiB (--max-queued-mib)" in call.details()


@pytest.mark.parametrize(("check_count", "stream_survives"), [(2, True), (4, False)])
def test_messages_in_transit_are_interrupted_when_memory_is_low(tiny, check_count, stream_survives):
    end_event = threading.Event()

    def send_then_stall(*requests):
        yield from requests
        end_event.wait(60)

    with FakeDeviceServer(tiny) as server:
        server.unblock_lanes()
        message_receiver = server.control_client.lifecycle._receiver
        unary = server._channel.stream_unary(INFER_METHOD).future(send_then_stall())
        responses = server.vision.InferStream(
            send_then_stall(pb.StreamRequest(image=create_tagged_frame(1)))
        )
        assert get_result_tag(next(responses).result) == 1
        wait_until(lambda: len(message_receiver._pending_reads) == 2)
        readings = itertools.chain([1 << 50] * check_count, itertools.repeat(0))
        with mock.patch.object(receiver, "_get_private_bytes", readings.__next__):
            assert "in transit" in unary.details()
            if not stream_survives:
                assert responses.code() == StatusCode.RESOURCE_EXHAUSTED
            wait_until(lambda: server.infer(2).code() == StatusCode.OK)
        end_event.set()
        assert (responses.code() == StatusCode.OK) == stream_survives


def test_a_model_that_loads_in_the_same_process_does_not_count_as_message_memory(tiny):
    end_event, source = threading.Event(), replace(parse_source(str(tiny)), generation=99)

    def generate_frames():
        yield pb.StreamRequest(image=create_tagged_frame(1))
        end_event.wait(60)
        yield pb.StreamRequest(image=create_tagged_frame(2))

    with (
        FakeDeviceServer(tiny) as server,
        mock.patch.object(receiver, "_get_private_bytes", return_value=0) as get_bytes,
    ):
        server.unblock_lanes()
        responses = server.vision.InferStream(generate_frames())
        assert get_result_tag(next(responses).result) == 1

        def create_lanes(model, create_lanes=server.create_lanes):
            get_bytes.return_value, readings = 1 << 50, get_bytes.call_count
            wait_until(lambda: get_bytes.call_count > readings + 5)
            return create_lanes(model)

        server.create_lanes = create_lanes
        server._run(server.host.load_model(source))
        end_event.set()
        assert get_result_tag(next(responses).result) == 2


def test_a_message_that_would_parse_to_too_much_memory_is_rejected():
    def parse_with_limits(message_type, data):
        config = Config(max_request_mib=16, max_queued_frames=100)
        return parse_message(data, message_type.DESCRIPTOR, message_type.FromString, config)

    with pytest.raises(InvalidInputError, match="more than 2624 fields"):
        parse_with_limits(pb.InferRequest, b"\x12\x00" * (3 * MIB))
    request = inference_pb2.ModelInferRequest(inputs=[{"contents": {"bytes_contents": [b"a"]}}])
    request.inputs[0].contents.fp32_contents.extend([0.5] * (2 * MIB))
    assert parse_with_limits(type(request), request.SerializeToString()) == request
    request.inputs[0].contents.int64_contents.extend([1] * (3 * MIB))
    with pytest.raises(InvalidInputError, match="may take 25165824 bytes; the limit is 16 MiB"):
        parse_with_limits(type(request), request.SerializeToString())


def test_a_connection_is_renewed_without_cancelling_a_call(tiny):
    with FakeDeviceServer(tiny, max_connection_seconds=0.2) as server:
        blocked_call, others = server.occupy_lane(1), []

        def is_renewed_twice():
            others.append(server.infer(2))
            return len(server.service.admission._connections) > 2

        wait_until(is_renewed_twice)
        server.unblock_lanes()
        assert {call.code() for call in (blocked_call, *others)} == {StatusCode.OK}


def test_failed_calls_do_not_count_as_queued(tiny):
    with FakeDeviceServer(tiny, max_queue_seconds=0) as server:
        calls = [server.infer(*[1] * admission.MAX_IN_FLIGHT_FRAMES_PER_CALL)]
        server.wait_for_frames(admitted=admission.MAX_IN_FLIGHT_FRAMES_PER_CALL)
        for _ in range(
            2 * admission.MIN_OVERLOAD_QUEUE_FRAMES // admission.MAX_IN_FLIGHT_FRAMES_PER_CALL
        ):
            assert server.infer(1, model="misspelt").code() == StatusCode.NOT_FOUND
        server.unblock_lanes()
        assert calls[0].code() == StatusCode.OK


def test_a_request_that_fills_the_limit_leaves_capacity_for_small_ones(tiny):
    with FakeDeviceServer(tiny, max_queued_frames=2400) as server:
        calls = [server.infer(*[1] * 2400)]
        server.wait_for_frames(admitted=2400)
        assert server.infer(*[2] * 100).code() == StatusCode.RESOURCE_EXHAUSTED
        calls.append(server.infer(3))
        wait_until(lambda: server.admitted_frame_count == 2401 or calls[1].done())
        server.unblock_lanes()
        assert {call.code() for call in calls} == {StatusCode.OK}


def test_health_watchers_take_no_slot_from_health_checks(tiny):
    with FakeDeviceServer(tiny, max_calls=1) as server, open_channel(server) as channel:
        watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        assert next(watch).status == 1
        assert is_healthy(channel)
        watch.cancel()


@pytest.mark.parametrize("side", [300, 1700])
def test_a_blocked_model_leaves_bytes_and_decoders_for_another(tmp_path, side):
    batching_toml = "batch_sizes = [256]\nqueue_delay_ms = 2000"
    write_echo_model(tmp_path / "blocked", width=2, height=2, extra_toml=batching_toml)
    write_echo_model(tmp_path / "fast", width=2, height=2)
    file = encode_image(Image.new("L", (side, side))).ljust(MIB // 4, b"\0")
    with Server(tmp_path, "--ring-mib", 1 if side == 300 else 6, "--max-queued-mib", 8) as server:

        def send_request(model):
            request = pb.InferRequest(model=model, images=[pb.Image(encoded=file)])
            return server.create_vision_stub().Infer.future(request, timeout=60)

        blocked_calls = [send_request("blocked") for _ in range(40)]
        wait_until(lambda: server.get_metric("framelane_frames_total", status="RESOURCE_EXHAUSTED"))
        assert send_request("fast").result().results[0].predictions
        completed_count = server.get_metric("framelane_frames_total", model="blocked", status="OK")
        for call in blocked_calls:
            call.cancel()
    assert completed_count <= 10  # Of about 30 that were ahead.
