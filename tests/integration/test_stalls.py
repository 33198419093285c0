"""No connection, stalled reader or idle stream blocks other clients."""

import contextlib
import queue
from collections import Counter
from unittest import mock

import grpc
import pytest
from grpc import StatusCode

from framelane_proto.inference import inference_pb2, inference_pb2_grpc
from framelane_proto.v1 import vision_pb2 as pb
from framelane_proto.v1 import vision_pb2_grpc
from framelane_server.api import dispatch, grpc_server, receiver, vision
from framelane_server.common.config import MIB
from framelane_server.frontend import stalls
from framelane_server.telemetry import metrics
from tests.integration.test_overload import INFER_METHOD, open_channel
from tests.support.fake_device import FakeDeviceServer, create_tagged_frame, get_result_tag
from tests.support.harness import wait_until
from tests.support.reference import create_test_image, encode_image

LOGITS = pb.Outputs(logits=True)  # 18 kB for each image, with the echo model.


@pytest.fixture
def set_stall_timeout(monkeypatch):
    """No call counts as stalled until the test lowers the timeout."""

    def set_timeout(seconds):
        monkeypatch.setattr(stalls, "STALL_TIMEOUT_SECONDS", seconds)

    set_timeout(1000)
    monkeypatch.setattr(stalls, "_SCAN_INTERVAL_SECONDS", 0)
    return set_timeout


@pytest.fixture
def open_stream():
    """Opens a stream that sends the given requests and then stays idle."""
    request_queues = []

    def open_with_requests(method, *requests):
        request_queues.append(request_queue := queue.Queue())
        for request in requests:
            request_queue.put(request)
        return method(iter(request_queue.get, None))

    yield open_with_requests
    for request_queue in request_queues:
        request_queue.put(None)


def count_open_calls(server, slot_pool):
    return server.control_client.lifecycle._interceptor._open_counts[slot_pool]


def send_on_new_connection(server, request):
    with open_channel(server) as channel:
        return vision_pb2_grpc.VisionStub(channel).Infer.future(request, timeout=60).code()


def start_unread_call(method, channel, open_stream):
    """Requests about 1.8 MB of responses, and reads none."""
    if method == "Infer":
        request = pb.InferRequest(images=[create_tagged_frame(1)] * 100, outputs=LOGITS)
        return channel.unary_stream(INFER_METHOD)(request.SerializeToString())
    if method == "InferStream":
        requests = [pb.StreamRequest(image=create_tagged_frame(1), outputs=LOGITS)] * 100
        return open_stream(vision_pb2_grpc.VisionStub(channel).InferStream, *requests)
    contents = {"bytes_contents": [encode_image(create_test_image(8, 8))]}
    request = inference_pb2.ModelInferRequest(
        model_name="echo",
        inputs=[{"name": "IMAGE", "datatype": "BYTES", "shape": [1, 1], "contents": contents}],
        outputs=[{"name": "LOGITS"}],
    )
    stub = inference_pb2_grpc.GRPCInferenceServiceStub(channel)
    return open_stream(stub.ModelStreamInfer, *[request] * 100)


@pytest.mark.parametrize("method", ["Infer", "InferStream", "ModelStreamInfer"])
def test_a_stalled_reader_is_ended_only_when_another_call_lacks_bytes(
    echo, caplog, set_stall_timeout, open_stream, method
):
    ended_calls = metrics.STALLED_CALLS.labels(method, "unread")
    initial_count = ended_calls.value
    large_request = pb.InferRequest(images=[create_tagged_frame(2, 2500)])
    with FakeDeviceServer(echo, max_queued_mib=3) as server, open_channel(server) as channel:
        server.unblock_lanes()
        unread_call = start_unread_call(method, channel, open_stream)
        wait_until(
            lambda: server.service.admission.byte_count > MIB and not server.admitted_frame_count
        )
        assert send_on_new_connection(server, large_request) == StatusCode.RESOURCE_EXHAUSTED
        set_stall_timeout(0)
        assert server.infer(3).code() == StatusCode.OK
        assert ended_calls.value == initial_count

        wait_until(lambda: send_on_new_connection(server, large_request) == StatusCode.OK)
        with pytest.raises(grpc.RpcError) as raised:
            list(unread_call)
    assert raised.value.code() == StatusCode.RESOURCE_EXHAUSTED
    assert ended_calls.value == initial_count + 1
    (record,) = caplog.records
    assert f"Ended {method} from ipv" in record.message
    assert "read no response" in record.message


def test_stalled_streams_leave_bytes_for_other_calls(echo, set_stall_timeout, open_stream):
    with FakeDeviceServer(echo, max_queued_mib=4) as server, open_channel(server) as channel:
        server.unblock_lanes()
        streams = [start_unread_call("InferStream", channel, open_stream) for _ in range(8)]
        wait_until(
            lambda: server.service.admission.is_low_on_bytes and not server.admitted_frame_count
        )
        assert [server.infer(2, kib=1024).code() for _ in range(20)] == [StatusCode.OK] * 20
        assert [get_result_tag(next(streams[0]).result) for _ in range(100)] == [1] * 100
        for stream in streams:
            stream.cancel()


def test_one_connection_holds_seven_eighths_of_the_calls(tiny):
    with FakeDeviceServer(tiny, max_calls=16) as server, open_channel(server) as channel:
        calls = [server.infer(1) for _ in range(14)]
        server.wait_for_frames(admitted=14)
        assert "this connection has 14 calls open, its quota of 16" in server.infer(1).details()
        stub = vision_pb2_grpc.VisionStub(channel)
        calls.append(stub.Infer.future(pb.InferRequest(images=[create_tagged_frame(2)])))
        server.wait_for_frames(admitted=15)
        server.unblock_lanes()
        assert {call.code() for call in calls} == {StatusCode.OK}


def test_one_connection_holds_seven_eighths_of_the_bytes(tiny):
    with FakeDeviceServer(tiny, max_queued_mib=16) as server, open_channel(server) as channel:
        calls = [server.infer(1, kib=1024) for _ in range(14)]
        server.wait_for_frames(admitted=14)
        assert (
            "this connection holds its quota, 14 of 16 MiB" in server.infer(1, kib=1024).details()
        )
        stub = vision_pb2_grpc.VisionStub(channel)
        calls.append(stub.Infer.future(pb.InferRequest(images=[create_tagged_frame(2, 1024)])))
        calls.append(server.infer(3, priority=1))  # Its queue is small.
        server.wait_for_frames(admitted=16)
        server.unblock_lanes()
        assert {call.code() for call in calls} == {StatusCode.OK}


def test_a_burst_on_one_connection_never_exceeds_the_pending_calls(tiny):
    with FakeDeviceServer(tiny, max_pending_calls=50) as server:
        server.unblock_lanes()
        assert server.infer(1).code() == StatusCode.OK
        with server.pause_event_loop():
            calls = [server.infer(1) for _ in range(800)]
        assert Counter(call.code() for call in calls) == {StatusCode.OK: 800}


def test_idle_streams_block_no_unary_call_and_yield_to_a_new_stream(
    tiny, caplog, set_stall_timeout, open_stream
):
    ended_calls = metrics.STALLED_CALLS.labels("InferStream", "idle")
    initial_count = ended_calls.value
    request = pb.StreamRequest(image=create_tagged_frame(1))
    with FakeDeviceServer(tiny, max_calls=4) as server, contextlib.ExitStack() as stack:
        server.unblock_lanes()
        idle_streams = []
        for _ in range(4):
            stub = vision_pb2_grpc.VisionStub(stack.enter_context(open_channel(server)))
            idle_streams.append(open_stream(stub.InferStream, request))
            assert get_result_tag(next(idle_streams[-1]).result) == 1
        assert server.infer(2).code() == StatusCode.OK
        assert "4 streams are open" in server.vision.InferStream(iter([request])).details()

        set_stall_timeout(0)
        assert [
            get_result_tag(each.result) for each in server.vision.InferStream(iter([request]))
        ] == [1]
        assert idle_streams[0].code() == StatusCode.UNAVAILABLE
        assert "sent no message" in idle_streams[0].details()
        assert not any(stream.done() for stream in idle_streams[1:])
    assert ended_calls.value == initial_count + 1
    assert "Ended InferStream" in caplog.text


def test_a_call_that_sends_no_request_yields_its_slot(tiny, set_stall_timeout, open_stream):
    with FakeDeviceServer(tiny, max_calls=1) as server, open_channel(server) as channel:
        server.unblock_lanes()
        idle_call = open_stream(channel.stream_unary(INFER_METHOD).future)
        wait_until(lambda: count_open_calls(server, "calls"))
        assert server.infer(1).code() == StatusCode.RESOURCE_EXHAUSTED
        set_stall_timeout(0)
        wait_until(lambda: server.infer(1).code() == StatusCode.OK)
        assert idle_call.code() == StatusCode.RESOURCE_EXHAUSTED


def test_the_memory_monitor_continues_after_an_error(tiny, caplog, monkeypatch, open_stream):
    monkeypatch.setattr(receiver, "_MEMORY_CHECK_RETRY_SECONDS", 0.01)
    with FakeDeviceServer(tiny) as server:
        idle_call = open_stream(server._channel.stream_unary(INFER_METHOD).future)
        with mock.patch.object(
            receiver, "_get_private_bytes", side_effect=OSError("injected")
        ) as get_bytes:
            wait_until(lambda: "Cannot check the front end's memory use" in caplog.text)
            get_bytes.return_value, get_bytes.side_effect = 1 << 50, None
            assert "in transit" in idle_call.details()


def test_calls_are_accepted_after_an_error(tiny, caplog, monkeypatch):
    monkeypatch.setattr(grpc_server, "_ACCEPT_RETRY_SECONDS", 0.01)
    monkeypatch.setattr(dispatch, "_INFERENCE_ACCEPTS_PER_ITERATION", 1)
    errors_by_path = {INFER_METHOD: OSError("injected")}

    class FailingServer(grpc_server.cygrpc.Server):
        def request_registered_call(self, call_queue, server_queue, path, tag):
            if path in errors_by_path:
                raise errors_by_path.pop(path)
            return super().request_registered_call(call_queue, server_queue, path, tag)

    monkeypatch.setattr(grpc_server.cygrpc, "Server", FailingServer)
    with FakeDeviceServer(tiny) as server:
        server.unblock_lanes()
        assert server.infer(1).code() == StatusCode.OK
    assert f"Cannot accept a call to {INFER_METHOD}" in caplog.text


def test_an_error_in_a_stream_task_ends_the_stream(tiny, caplog, monkeypatch):
    for name in ("write_results", "write_error"):
        monkeypatch.setattr(vision, name, mock.Mock(side_effect=OSError("injected")))
    with FakeDeviceServer(tiny) as server:
        server.unblock_lanes()
        responses = server.vision.InferStream(
            iter([pb.StreamRequest(image=create_tagged_frame(1))]), timeout=60
        )
        assert responses.code() == StatusCode.INTERNAL
    assert "injected" in caplog.text
