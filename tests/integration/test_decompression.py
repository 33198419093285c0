"""Compressed gRPC messages are served, and count at their decompressed size."""

import asyncio
import contextlib
import gzip
import random
import socket
import zlib
from pathlib import Path

import grpc
import pytest
from grpc import StatusCode

from framelane.errors import is_too_large
from framelane_proto.v1 import vision_pb2 as pb
from framelane_server.api.decompression import Decompressor
from framelane_server.common.config import MIB, Config
from framelane_server.common.errors import InvalidInputError
from tests.support.fake_device import FakeDeviceServer, create_tagged_frame, get_result_tag
from tests.support.harness import Server, wait_until


@pytest.mark.parametrize("compression", [grpc.Compression.Gzip, grpc.Compression.Deflate])
def test_compressed_calls_and_streams_are_served_up_to_the_limit(tiny, compression):
    with FakeDeviceServer(tiny, max_request_mib=6, max_queued_mib=12) as server:
        server.unblock_lanes()
        # The total exceeds the budget, so each message must be released after its response.
        images = [create_tagged_frame(tag, kib) for tag, kib in enumerate([1, 600, 5000] * 3)]
        for tag, image in enumerate(images):
            request = pb.InferRequest(images=[image])
            response = server.vision.Infer(request, compression=compression, timeout=60)
            assert get_result_tag(response.results[0]) == tag
        requests = (pb.StreamRequest(image=image) for image in images)
        responses = server.vision.InferStream(requests, compression=compression, timeout=60)
        assert [get_result_tag(response.result) for response in responses] == list(
            range(len(images))
        )

        oversized = pb.InferRequest(images=[create_tagged_frame(1, 6 * 1024)])
        call = server.vision.Infer.future(oversized, compression=compression)
        assert call.code() == StatusCode.RESOURCE_EXHAUSTED
        assert is_too_large(call.details())


def encode_http2_frame(frame_type, flags, stream_id, payload):
    return len(payload).to_bytes(3) + bytes([frame_type, flags]) + stream_id.to_bytes(4) + payload


def encode_gzip_burst(request, call_count):
    """Returns HTTP/2 frames. A gRPC client compresses every call, too slowly for a burst."""
    headers = {
        ":method": "POST",
        ":scheme": "http",
        ":path": "/framelane.v1.Vision/Infer",
        ":authority": "localhost",
        "content-type": "application/grpc",
        "te": "trailers",
        "grpc-encoding": "gzip",
    }
    block = "".join(
        f"\0{chr(len(name))}{name}{chr(len(value))}{value}" for name, value in headers.items()
    ).encode()
    compressed = gzip.compress(request)
    message = b"\1" + len(compressed).to_bytes(4) + compressed
    return b"".join(
        encode_http2_frame(1, 4, stream_id, block) + encode_http2_frame(0, 1, stream_id, message)
        for stream_id in range(1, 2 * call_count, 2)
    )


def test_a_burst_of_gzip_takes_no_more_memory_than_the_limits(tiny):
    request = pb.InferRequest(images=[create_tagged_frame(1)])
    padding = b"\x7a\x80\x80\x80\x04" + bytes(8 * MIB)  # An unknown field.
    burst = encode_gzip_burst(request.SerializeToString() + padding, call_count=7)
    limits = "--max-request-mib", 10, "--max-queued-mib", 10
    with Server(tiny, "--frontends", 1, *limits) as server, contextlib.ExitStack() as stack:
        (frontend,) = server.get_children("frontend")

        def get_peak_mib():
            status = Path(f"/proc/{frontend.pid}/status").read_text()
            return int(status.split("VmHWM:")[1].split()[0]) // 1024

        def count_calls(**labels):
            return server.get_metric("framelane_requests_total", method="Infer", **labels)

        assert server.create_vision_stub().Infer(request).results
        initial_peak_mib = get_peak_mib()
        host, port = server.address.split(":")
        connections = [
            stack.enter_context(socket.create_connection((host, int(port)))) for _ in range(8)
        ]
        for connection in connections:
            connection.sendall(
                b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + encode_http2_frame(4, 0, 0, b"")
            )
            assert connection.recv(4096)
        for connection in connections:
            connection.sendall(encode_http2_frame(4, 1, 0, b"") + burst)
        wait_until(lambda: count_calls() == 1 + 8 * 7)
        assert count_calls(status="OK") > 1
        assert count_calls(status="OK") + count_calls(status="RESOURCE_EXHAUSTED") == 1 + 8 * 7
        assert get_peak_mib() - initial_peak_mib < 120  # The messages decompress to 448 MiB.


def test_a_large_message_waits_until_others_are_freed_and_a_small_one_does_not():
    async def run_test():
        decompressor = Decompressor(Config(max_request_mib=8, max_queued_mib=8))
        payload = random.Random(0).randbytes(3 * MIB).ljust(6 * MIB)
        large, small = (memoryview(zlib.compress(each, 1)) for each in (payload, b"small"))
        retained = [await decompressor.decompress(large) for _ in range(2)]
        waiting = asyncio.create_task(decompressor.decompress(large))
        while not decompressor.is_blocked:
            assert not waiting.done()
            await asyncio.sleep(0.01)
        assert await decompressor.decompress(small) == b"small"
        assert not waiting.done()
        retained.pop()
        assert await waiting == payload

    asyncio.run(asyncio.wait_for(run_test(), 60))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"not compressed", "incorrect header check"),
        (gzip.compress(bytes(100), mtime=0)[:-4], "truncated"),
        (gzip.compress(bytes(100), mtime=0) + b"extra", "follows the end"),
    ],
    ids=["header", "truncated", "trailing"],
)
def test_an_invalid_message_is_rejected_and_releases_its_reservation(data, cause):
    async def run_test():
        decompressor = Decompressor(Config(max_request_mib=1, max_queued_mib=1))
        for _ in range(4):
            with pytest.raises(InvalidInputError, match=cause):
                await decompressor.decompress(memoryview(data))

    asyncio.run(asyncio.wait_for(run_test(), 60))
