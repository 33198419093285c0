"""A client's channels to one server, or to every replica behind one DNS name."""

from __future__ import annotations

import itertools
import random
import re
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import grpc

from framelane import DEFAULT_PORT
from framelane.errors import FramelaneError, convert_rpc_error, is_connection_error, is_retryable
from framelane.security import TLS, create_bearer_metadata, is_local
from framelane_proto.v1 import vision_pb2 as pb

type Rpc = grpc.Future[bytes]

_SERVICE = pb.DESCRIPTOR.services_by_name["Vision"]
_CHANNEL_OPTIONS = {
    # Without this, channels to one address share one TCP connection.
    "grpc.use_local_subchannel_pool": 1,
    "grpc.max_receive_message_length": -1,
    "grpc.lb_policy_name": "round_robin",
    # The name is resolved again whenever a connection ends, but by default at most every 30 s.
    "grpc.dns_min_time_between_resolutions_ms": 1000,
    # The default backoff can delay reconnecting to a restarted server by two minutes.
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    # Detects a host that failed without closing its connections.
    "grpc.keepalive_time_ms": 20_000,
}


class ConnectionPool:
    """Makes calls with serialised requests and responses, without retries. Thread-safe.

    A connection reaches one of the server's front ends, so several are used round-robin.
    """

    def __init__(
        self,
        address: str,
        connection_count: int,
        tls: TLS | bool,
        token: str | None,
        plain_text_token: bool,
    ) -> None:
        if connection_count < 1:
            raise ValueError(f"connections must be at least 1, got {connection_count}")
        if not address or address.startswith(("http://", "https://", "grpc://")):
            raise ValueError("the server's address must be HOST:PORT, not a URL")
        if (port := re.search(r":(\d+)\Z", address)) and int(port[1]) > 65535:
            raise ValueError(f"{address} has a port above 65535")  # gRPC would truncate it.
        self.address = address
        self._tls = TLS() if tls is True else tls
        self._metadata = () if token is None else (create_bearer_metadata(token),)
        if self._metadata and not (tls or plain_text_token or is_local(address)):
            raise ValueError(
                f"the token would be sent to {address} in plain text; use TLS, or allow that with "
                "plain_text_token=True (--plain-text-token)"
            )
        self._channels = self._open_channels(connection_count)
        self._stubs_by_method: dict[str, list[Any]] = {
            method.name: [
                (channel.stream_stream if method.client_streaming else channel.unary_unary)(
                    f"/{_SERVICE.full_name}/{method.name}"
                )
                for channel in self._channels
            ]
            for method in _SERVICE.methods
        }
        self._round_robin_counter = itertools.count(random.randrange(connection_count))
        self._executor = ThreadPoolExecutor(connection_count, "framelane-sender")
        self._is_closed = False
        self._has_connected = False

    def __len__(self) -> int:
        return len(self._channels)

    def close(self) -> None:
        self._is_closed = True
        self._executor.shutdown(wait=False)
        for channel in self._channels:
            channel.close()

    def call_method(self, method: str, request: Any, timeout: float | None = None) -> Any:
        """Block until the response arrives. A streaming method accepts and returns an iterator."""
        return self._invoke_stub(self._get_next_stub(method), request, timeout)

    def start_call(self, method: str, request: bytes, timeout: float | None = None) -> Rpc:
        rpc: Rpc = self._invoke_stub(self._get_next_stub(method).future, request, timeout)
        return rpc

    def run_in_background[T](self, send: Callable[[], T]) -> Future[T] | None:
        """Run `send` in a thread: starting a call makes three copies, mostly without the GIL.

        Return None after Python shuts its executors down, which it does when the main thread ends.
        """
        try:
            return self._executor.submit(send)
        except RuntimeError:
            return None

    def mark_connected(self) -> None:
        self._has_connected = True

    def should_retry(self, error: grpc.RpcError) -> bool:
        """Never retry before the first connection: that server is probably not running at all."""
        if is_retryable(error) and not is_connection_error(error):
            self.mark_connected()
        return self._has_connected and is_retryable(error) and not self._is_closed

    def convert_error(self, error: grpc.RpcError) -> FramelaneError:
        if self._is_closed:
            return _create_closed_error()
        return convert_rpc_error(error, self.address, bool(self._tls))

    def _open_channels(self, connection_count: int) -> list[grpc.Channel]:
        options = dict(_CHANNEL_OPTIONS)
        if is_local(self.address):  # gRPC would send even local calls through $https_proxy.
            options["grpc.enable_http_proxy"] = 0
        if not self._tls:
            target = self.address if ":" in self.address else f"{self.address}:{DEFAULT_PORT}"
            return [
                grpc.insecure_channel(target, [*options.items()]) for _ in range(connection_count)
            ]
        if self._tls.server_name:
            options["grpc.ssl_target_name_override"] = self._tls.server_name
        credentials = self._tls.create_credentials()
        return [
            grpc.secure_channel(self.address, credentials, [*options.items()])
            for _ in range(connection_count)
        ]

    def _get_next_stub(self, method: str) -> Any:
        return self._stubs_by_method[method][next(self._round_robin_counter) % len(self._channels)]

    def _invoke_stub(self, stub: Any, request: Any, timeout: float | None) -> Any:
        try:
            return stub(request, timeout, self._metadata)
        except ValueError:
            if self._is_closed:
                raise _create_closed_error() from None
            raise


def _create_closed_error() -> FramelaneError:
    return FramelaneError("the client is closed", grpc.StatusCode.CANCELLED)
