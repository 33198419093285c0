"""`/metrics`, `/livez` and `/readyz`, served from threads so that a busy loop delays no probe.

`/metrics` requires the same credentials as the APIs. A kubelet has neither a token nor a
certificate, so the port also accepts plaintext HTTP for the probes.
"""

from __future__ import annotations

import contextlib
import io
import logging
import os
import socket
import ssl
import threading
import time
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from framelane_server.api.credentials import Credentials
from framelane_server.common.config import Config
from framelane_server.common.descriptors import is_descriptor_shortage
from framelane_server.common.errors import UnavailableError
from framelane_server.telemetry.aggregator import MetricAggregator
from framelane_server.telemetry.exposition import PrometheusExporter

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 128
MAX_CONNECTION_SECONDS = 15  # For the handshake, the request and the response together.
_MAX_REQUEST_BYTES = 32 << 10
_ACCEPT_RETRY_SECONDS = 0.05
_TLS_FIRST_BYTE = b"\x16"  # No HTTP request starts with it.


class _MetricsServer(ThreadingHTTPServer):
    """Evicts the oldest connection when full, so that slow clients cannot block probes."""

    def __init__(
        self,
        listener: socket.socket,
        handler: type[BaseHTTPRequestHandler],
        tls: ssl.SSLContext | None,
    ) -> None:
        super().__init__(listener.getsockname()[:2], handler, bind_and_activate=False)
        self.socket.close()
        self.socket = listener
        self._tls = tls
        self._deadlines: dict[socket.socket, float] = {}  # Of open connections, oldest first.
        self._condition = threading.Condition()
        # Released when API connections exhaust the descriptors, so that probes still connect.
        self._spare_descriptor: int | None = None
        self._reserve_descriptor()

    def get_request(self) -> tuple[socket.socket, Any]:
        try:
            return self.socket.accept()
        except OSError as error:
            if is_descriptor_shortage(error) and not self._release_descriptor():
                time.sleep(_ACCEPT_RETRY_SECONDS)
            raise  # `serve_forever` calls again at once, since the listener is still readable.

    def process_request(self, request: Any, client_address: Any) -> None:
        with self._condition:
            if len(self._deadlines) == MAX_CONNECTIONS:
                _shut_down_socket(next(iter(self._deadlines)))
                self._condition.wait()
            self._deadlines[request] = time.monotonic() + MAX_CONNECTION_SECONDS
        super().process_request(request, client_address)

    def service_actions(self) -> None:
        """`serve_forever` calls this at least twice a second."""
        with self._condition:
            for connection, deadline in self._deadlines.items():
                if deadline < time.monotonic():
                    _shut_down_socket(connection)

    def handle_error(self, _request: Any, _client_address: Any) -> None:
        log.exception("A request to the metrics port failed")

    def finish_request(self, request: Any, client_address: Any) -> None:
        with contextlib.suppress(OSError):  # A client's disconnection is not a server error.
            if request.recv(1, socket.MSG_PEEK) != _TLS_FIRST_BYTE:
                super().finish_request(request, client_address)
            elif self._tls:
                # Wrapping detaches a socket, and `request` must stay able to shut it down.
                with self._tls.wrap_socket(request.dup(), server_side=True) as tls_socket:
                    super().finish_request(tls_socket, client_address)

    def shutdown_request(self, request: Any) -> None:
        with self._condition:
            del self._deadlines[request]
            super().shutdown_request(request)
            self._reserve_descriptor()
            self._condition.notify()

    def _reserve_descriptor(self) -> None:
        if self._spare_descriptor is None:
            with contextlib.suppress(OSError):
                self._spare_descriptor = os.open(os.devnull, os.O_RDONLY)

    def _release_descriptor(self) -> bool:
        with self._condition:
            descriptor, self._spare_descriptor = self._spare_descriptor, None
        if descriptor is not None:
            os.close(descriptor)
        return descriptor is not None


def _shut_down_socket(connection: socket.socket) -> None:
    """Wakes the connection's thread, which then closes the socket."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def start_metrics_server(
    listener: socket.socket,
    is_ready: Callable[[], bool],
    config: Config,
    aggregator: MetricAggregator,
) -> ThreadingHTTPServer:
    """Serves on a listening socket, from a daemon thread."""
    exporter = PrometheusExporter(aggregator, config.triton_metrics)
    credentials = Credentials(Config() if config.public_metrics else config)
    tls = credentials.create_ssl_context()

    class Handler(BaseHTTPRequestHandler):
        def handle(self) -> None:
            head = b""
            while line := self.rfile.readline(_MAX_REQUEST_BYTES - len(head)):
                head += line
                if line.isspace():
                    self.rfile.close()
                    self.rfile = io.BytesIO(head)
                    self.handle_one_request()
                    return

        def do_GET(self) -> None:
            try:
                status, body = self._build_response(self.path.partition("?")[0])
            except UnavailableError as error:
                status, body = HTTPStatus.SERVICE_UNAVAILABLE, f"{error}\n".encode()
            self.send_response(status)
            self.send_header("Content-Type", CONTENT_TYPE_PLAIN_0_0_4)
            self.send_header("Content-Length", str(len(body)))
            if status == HTTPStatus.UNAUTHORIZED:
                self.send_header("WWW-Authenticate", "Bearer")
            self.end_headers()
            self.wfile.write(body)

        def _build_response(self, path: str) -> tuple[HTTPStatus, bytes]:
            if path == "/metrics":
                if tls and not isinstance(self.connection, ssl.SSLSocket):
                    return HTTPStatus.FORBIDDEN, b"/metrics needs TLS: use https\n"
                if not credentials.is_authorised(self.headers.get("Authorization", "")):
                    return HTTPStatus.UNAUTHORIZED, b"/metrics needs a valid bearer token\n"
                return HTTPStatus.OK, exporter.render_metrics(is_ready())
            if path == "/readyz" and not is_ready():
                return HTTPStatus.SERVICE_UNAVAILABLE, b"not ready\n"
            if path in ("/livez", "/readyz"):
                return HTTPStatus.OK, b"ok\n"
            return HTTPStatus.NOT_FOUND, b"the paths are /metrics, /livez and /readyz\n"

        def version_string(self) -> str:
            return "framelane"

        def log_message(self, *_args: object) -> None:
            """Probes are too frequent to log."""

    server = _MetricsServer(listener, Handler, tls)
    threading.Thread(target=server.serve_forever, name="http", daemon=True).start()
    return server
