"""Descriptor exhaustion, TLS session resumption, and slow connections to the metrics port."""

import contextlib
import resource
import select
import socket
import ssl

import psutil
import pytest
import trustme
from grpc import StatusCode

from framelane_proto.v1 import vision_pb2 as pb
from framelane_server.api import metrics_server
from framelane_server.common.config import Config
from framelane_server.telemetry.aggregator import MetricAggregator
from tests.integration.test_security import ServerCredentials, fetch_http_status
from tests.support import inference_calls
from tests.support.fake_device import create_tagged_frame
from tests.support.harness import Server, wait_until

HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])


def open_socket(address):
    host, port = address.split(":")
    return socket.create_connection((host, port), timeout=30)


def test_a_valid_token_gets_unavailable_until_descriptors_are_free(tiny, tmp_path):
    secrets = ServerCredentials(tmp_path)
    metadata = [("authorization", f"Bearer {secrets.token}")]
    with Server(tiny, *secrets.get_flags("token_file"), "--http-port", 0) as server:
        stub, statuses = server.create_vision_stub(), set()

        def send_inference(stub):
            request = pb.InferRequest(images=[create_tagged_frame(1)])
            statuses.add(status := stub.Infer.future(request, 30, metadata).code())
            return status

        assert send_inference(stub) == StatusCode.OK
        process = psutil.Process(server.process.pid)
        limit = process.num_fds() + 20
        process.rlimit(resource.RLIMIT_NOFILE, (limit, limit))
        with contextlib.ExitStack() as idle_connections:
            for _ in range(50):
                idle_connections.enter_context(open_socket(server.address))
            wait_until(lambda: send_inference(stub) != StatusCode.OK)
            idle_connections.enter_context(open_socket(server.rest_address))
            without_token = stub.ListModels.future(pb.ListModelsRequest())
            assert without_token.code() == StatusCode.UNAUTHENTICATED
            assert fetch_http_status(server, "/livez") == 200
            wait_until(lambda: fetch_http_status(server, "/metrics", token=secrets.token) == 503)

        wait_until(lambda: send_inference(stub) == StatusCode.OK)
        assert send_inference(server.create_vision_stub()) == StatusCode.OK
        assert statuses == {StatusCode.OK, StatusCode.UNAVAILABLE}
        wait_until(lambda: fetch_http_status(server, "/metrics", token=secrets.token) == 200)
        assert inference_calls.send_http_request(server.rest_address, "/v2/health/ready")[0] == 200


def test_no_port_resumes_a_session_of_a_removed_client_authority(tiny, tmp_path):
    secrets = ServerCredentials(tmp_path)
    flags = secrets.get_flags("tls_cert", "tls_key", "tls_client_ca")

    def send_request(context, address, request, session=None):
        """Returns the session, or None if rejected. The connection stays open, and so cached."""
        with contextlib.suppress(OSError):
            connection = connections.enter_context(
                context.wrap_socket(
                    open_socket(address), server_hostname="127.0.0.1", session=session
                )
            )
            connection.sendall(request)
            return connection.session if connection.recv(1) else None

    def create_context(authority, version, options):
        context = secrets.create_ssl_context(authority)
        context.maximum_version = version
        context.options |= options
        context.set_alpn_protocols(["h2", "http/1.1"])
        return context

    with Server(tiny, *flags, "--http-port", 0) as server, contextlib.ExitStack() as connections:
        ports = [
            (server.address, HTTP2_PREFACE),
            (server.rest_address, b"GET /v2 HTTP/1.1\r\nHost: localhost\r\n\r\n"),
            (server.http_address, b"GET /metrics HTTP/1.1\r\n\r\n"),
        ]
        contexts = [
            create_context(secrets.authority, ssl.TLSVersion.TLSv1_3, 0),
            create_context(secrets.authority, ssl.TLSVersion.TLSv1_2, 0),
            create_context(secrets.authority, ssl.TLSVersion.TLSv1_2, ssl.OP_NO_TICKET),
        ]
        sessions = {(each, *port): send_request(each, *port) for each in contexts for port in ports}
        assert None not in list(sessions.values())

        new_authority = trustme.CA()
        new_authority.cert_pem.write_to_path(secrets.paths["tls_client_ca"])
        new_context = create_context(new_authority, ssl.TLSVersion.TLSv1_3, 0)
        wait_until(lambda: all(send_request(new_context, *port) for port in ports))
        assert [call for call, session in sessions.items() if send_request(*call, session)] == []


@pytest.mark.parametrize("data", [b"", b"x"], ids=["idle", "slow"])
def test_the_metrics_port_closes_a_connection_at_its_deadline(monkeypatch, data):
    monkeypatch.setattr(metrics_server, "MAX_CONNECTION_SECONDS", 0.1)
    listener = socket.create_server(("127.0.0.1", 0))
    server = metrics_server.start_metrics_server(
        listener, lambda: True, Config(), MetricAggregator()
    )
    with server, socket.create_connection(listener.getsockname()) as connection:

        def is_closed():
            try:
                connection.sendall(data)
                return select.select([connection], [], [], 0)[0] and connection.recv(1) == b""
            except ConnectionError:
                return True

        assert wait_until(is_closed, 9)
        server.shutdown()
