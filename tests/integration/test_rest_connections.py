"""Idle, slow and oversized REST connections do not keep the server from serving others."""

import contextlib
import gzip
import http.client
import select
import socket
import ssl
import sys
import zlib

import numpy as np
import pytest
import trustme
from onnx.helper import make_node

from tests.compat.repository import write_colours_model
from tests.support.harness import Server, wait_until
from tests.support.inference_calls import create_solid_png, send_http_request
from tests.support.model_directories import make_model, write_tensor_model

MIB = 1 << 20
GREEN = create_solid_png((10, 200, 30))
COLOURS, EXPAND = "/v2/models/colours/infer", "/v2/models/expand/infer"
EXPANDED_BYTES = 36 * MIB  # More than the socket buffers hold, and over half of --max-queued-mib.
MAX_DESCRIPTORS = 400

# Runs the server's command line, which follows, after `{setup}`.
LAUNCHER = f"""
import resource, runpy, sys
from framelane_server.api.http import connections as module
resource.setrlimit(resource.RLIMIT_NOFILE, ({MAX_DESCRIPTORS}, {MAX_DESCRIPTORS}))
{{setup}}
sys.argv = sys.argv[3:]
runpy.run_module("framelane", run_name="__main__")
"""


def create_server(directory, setup, *flags):
    write_colours_model(directory / "models/colours")
    shape = [EXPANDED_BYTES // 4]
    node = make_node("Expand", ["x", "shape"], ["y"])
    graph = make_model([node], {"x": ("f4", [1])}, {"y": ("f4", shape)}, {"shape": np.array(shape)})
    write_tensor_model(directory / "models/expand", graph)
    flags += "--http-port", 0, "--frontends", 0, "--max-queued-mib", 64, "--max-request-mib", 64
    launcher = sys.executable, "-c", LAUNCHER.format(setup=setup)
    return Server(directory / "models", "--max-calls", 40, *flags, wrapper=launcher)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Only the timeout that applies under contention is short."""
    setup = "module.CONTENDED_STALL_TIMEOUT_SECONDS = 1"
    with create_server(tmp_path_factory.mktemp("server"), setup) as server:
        yield server


@pytest.fixture(scope="module")
def secure_server(tmp_path_factory):
    """Has TLS and a token, and short timeouts."""
    directory, authority = tmp_path_factory.mktemp("secure_server"), trustme.CA()
    pem = directory / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    (directory / "tokens").write_text("secret\n")
    flags = "--tls-cert", pem, "--tls-key", pem, "--token-file", directory / "tokens"
    setup = "module.IDLE_TIMEOUT_SECONDS = module.STALL_TIMEOUT_SECONDS = 1"
    setup += "; module.CONTENDED_STALL_TIMEOUT_SECONDS = 1"
    with create_server(directory, setup, *flags) as server:
        server.tls = ssl.create_default_context()
        authority.configure_trust(server.tls)
        yield server


@pytest.fixture
def connect():
    with contextlib.ExitStack() as stack:

        def open_connection(server, data=b""):
            host, port = server.rest_address.rsplit(":", 1)
            connection = stack.enter_context(socket.create_connection((host, int(port)), 30))
            if hasattr(server, "tls"):
                tls_socket = server.tls.wrap_socket(connection, server_hostname=host)
                connection = stack.enter_context(tls_socket)
            connection.sendall(data)
            return connection

        yield open_connection


def encode_head(path, body_bytes, *headers, token="secret"):
    lines = f"POST {path} HTTP/1.1", "Host: test", f"Content-Length: {body_bytes}", *headers
    return "\r\n".join([*lines, f"Authorization: Bearer {token}", "", ""]).encode()


EXPAND_REQUEST = encode_head(EXPAND, 4, "Inference-Header-Content-Length: 0") + bytes(4)


def read_response(connection):
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        return response.status, response.read()


def count_bytes_until_closed(connection):
    byte_count = 0
    with contextlib.suppress(ConnectionError):
        while data := connection.recv(MIB):
            byte_count += len(data)
    return byte_count


def is_readable(connection):
    return bool(select.select([connection], [], [], 0)[0])


def test_idle_connections_and_slow_headers_time_out(secure_server, connect):
    unused = connect(secure_server)
    used = connect(secure_server, encode_head(COLOURS, len(GREEN)) + GREEN)
    assert read_response(used)[0] == 200
    slow = connect(secure_server, b"GET /v2 HTTP/1.1\r\nHost: ")
    with pytest.raises((ConnectionError, ssl.SSLEOFError)):
        wait_until(lambda: slow.sendall(b"a"), 30)
    assert count_bytes_until_closed(unused) == count_bytes_until_closed(used) == 0


def test_stalled_and_slow_uploads_time_out(secure_server, connect):
    stalled, slow_upload = (connect(secure_server, encode_head(COLOURS, MIB)) for _ in range(2))
    with pytest.raises((ConnectionError, ssl.SSLEOFError)):  # The idle timeout follows the 504.
        wait_until(lambda: slow_upload.sendall(b"a"), 30)
    status, body = read_response(stalled)
    assert (status, b"less than 64 KiB arrived" in body) == (504, True)
    secure_server.wait_for_log("REST transfers that stalled")


def test_an_unread_response_times_out_over_tls(secure_server, connect):
    ended_count = secure_server.log.count("that stalled")
    connection = connect(secure_server, EXPAND_REQUEST)
    wait_until(lambda: secure_server.log.count("that stalled") > ended_count)
    assert 0 < count_bytes_until_closed(connection) < EXPANDED_BYTES


def test_transfers_that_progress_outlast_the_timeouts(secure_server, connect):
    body = GREEN.ljust(75 * 16384, b"\0")
    offsets, downloaded = iter(range(0, len(body), 16384)), bytearray()
    with http.client.HTTPResponse(connect(secure_server, EXPAND_REQUEST)) as download:
        download.begin()  # This can take longer than the upload may stall.
        upload = connect(secure_server, encode_head(COLOURS, len(body)))

        def transfer_step():  # There are 75, and `wait_until` sleeps 20 ms after each.
            offset = next(offsets)
            upload.sendall(body[offset : offset + 16384])
            downloaded.extend(download.read(MIB // 4))
            return offset + 16384 == len(body)

        wait_until(transfer_step)
        assert read_response(upload)[0] == 200
        assert (downloaded + download.read()).endswith(bytes(EXPANDED_BYTES))


@pytest.mark.parametrize("encoding", ["gzip", "deflate"])
def test_the_body_of_a_rejected_request_is_not_decompressed(secure_server, connect, encoding):
    # Decompressing this body would fail, which ends the connection.
    body = b"\x78\x9c" + b"\xff" * MIB
    head = encode_head(COLOURS, len(body), f"Content-Encoding: {encoding}", token="other")
    connection = connect(secure_server, head + body)
    assert read_response(connection)[0] == 401
    connection.sendall(encode_head(COLOURS, len(GREEN)) + GREEN)
    assert read_response(connection)[0] == 200


def test_the_largest_upload_leaves_capacity_for_small_requests(server, connect):
    body = GREEN.ljust(64 * MIB - 4096, b"\0")
    upload = connect(server, encode_head(COLOURS, len(body)) + body[:-10])
    assert send_http_request(server.rest_address, COLOURS, GREEN.ljust(MIB, b"\0")).status == 200
    upload.sendall(body[-10:])
    assert read_response(upload)[0] == 200


@pytest.mark.parametrize(
    ("encoding", "compress"),
    [("identity", bytes), ("gzip", gzip.compress), ("deflate", zlib.compress)],
)
def test_a_small_body_evicts_a_large_one_at_its_decompressed_size(
    server, connect, encoding, compress
):
    body = compress(bytes(63 * MIB))
    head = encode_head(COLOURS, len(body), f"Content-Encoding: {encoding}")
    upload = connect(server, head + body[:-1])

    def is_evicted():
        assert (
            send_http_request(server.rest_address, COLOURS, GREEN.ljust(10 * MIB, b"\0")).status
            == 200
        )
        return is_readable(upload)

    wait_until(is_evicted)
    assert read_response(upload)[0] == 429


def count_stalled_calls(server, reason):
    return server.get_metric("framelane_stalled_calls_total", method="ModelInfer", reason=reason)


def test_stalled_uploads_release_their_call_slots(server, connect):
    initial_count = count_stalled_calls(server, "idle")
    uploads = [connect(server, encode_head(COLOURS, 100)) for _ in range(40)]
    assert read_response(uploads[0])[0] == 504
    assert count_stalled_calls(server, "idle") > initial_count
    assert send_http_request(server.rest_address, COLOURS, GREEN).status == 200


def test_an_unread_response_is_ended_when_the_queue_is_half_full(server, connect):
    ended_count = server.log.count("that stalled")
    initial_count = count_stalled_calls(server, "unread")
    connection = connect(server, EXPAND_REQUEST)
    wait_until(lambda: server.log.count("that stalled") > ended_count, 30)
    assert count_stalled_calls(server, "unread") == initial_count + 1
    assert count_bytes_until_closed(connection) < EXPANDED_BYTES
    assert read_response(connect(server, EXPAND_REQUEST))[0] == 200


def test_the_longest_idle_connection_yields_to_a_new_one(server, connect):
    connections = [connect(server) for _ in range(MAX_DESCRIPTORS + 50)]
    assert send_http_request(server.rest_address, COLOURS, GREEN).status == 200
    assert count_bytes_until_closed(connections[0]) == 0
    connections[-1].sendall(encode_head(COLOURS, len(GREEN)) + GREEN)
    assert read_response(connections[-1])[0] == 200


def test_incomplete_headers_share_a_memory_limit(server, connect):
    small = connect(server, b"GET /v2 HTTP/1.1\r\nHost: test\r\n")
    headers = b"".join(b"X-%d: %s\r\n" % (index, b"a" * 8000) for index in range(120))
    large = []
    for _ in range(80):
        with contextlib.suppress(ConnectionError):
            large.append(connect(server, b"GET /v2 HTTP/1.1\r\n" + headers))
    wait_until(lambda: sum(not is_readable(each) for each in large) * len(headers) <= 64 * MIB)
    small.sendall(b"\r\n")
    assert read_response(small)[0] == 200


def test_completed_requests_leave_no_backlog(server, connect):
    connection = connect(server)
    head = encode_head("/v2/other", MIB, *(f"X-{index}: {'a' * 8000}" for index in range(120)))
    for _ in range(80):  # Their heads exceed the limit on backlogs, and so do their bodies.
        connection.sendall(head + bytes(MIB))
        assert read_response(connection)[0] == 404


def test_pipelined_and_chunked_requests_are_served(server, connect):
    request = encode_head(COLOURS, len(GREEN)) + GREEN
    head = f"POST {COLOURS} HTTP/1.1\r\nHost: test\r\nTransfer-Encoding: chunked\r\n\r\n".encode()
    chunks = b"".join(b"1\r\n%c\r\n" % byte for byte in GREEN.ljust(2000, b"\0"))
    connection = connect(server, request * 50 + head + chunks + b"0\r\n\r\n")
    with connection.makefile("rb") as file:  # That much chunk framing ends the connection.
        assert file.read().count(b"HTTP/1.1 200 ") == 51
