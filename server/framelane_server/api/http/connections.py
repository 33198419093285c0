"""Timeouts and memory limits for REST connections: see docs/reference/limits.md."""

from __future__ import annotations

import asyncio
import contextlib
import enum
import logging
import resource
import time
from collections.abc import AsyncIterator, Iterator
from typing import cast

from aiohttp import EMPTY_PAYLOAD, StreamReader, web

from framelane_server.common.config import MIB, Config
from framelane_server.common.errors import DeadlineExceededError, FramelaneError, OverloadedError
from framelane_server.frontend.admission import AdmissionController
from framelane_server.telemetry import metrics

log = logging.getLogger(__name__)

# Until the headers of the next request are complete. Load balancers commonly use 60 s, and must
# close first.
IDLE_TIMEOUT_SECONDS = 120.0
# A request body or a response has stalled if `_PROGRESS_BYTES` take longer than this to transfer.
STALL_TIMEOUT_SECONDS = 60.0
CONTENDED_STALL_TIMEOUT_SECONDS = 5.0
_PROGRESS_BYTES = 64 * 1024
_CHECK_INTERVAL_SECONDS = 0.1
# A body that exceeds the budget evicts one that is at least this many times its size.
_EVICTION_RATIO = 4
_MAX_BACKLOG_BYTES = 64 * MIB  # The sum of `Connection.backlog_bytes`.
_MAX_CHUNK_FRAMING_BYTES = 8 * 1024
_SPARE_CONNECTION_COUNT = 1024  # Beyond --max-calls, for probes and idle connections.
_HEAD_SYNTAX_BYTES = len("  HTTP/1.1\r\n\r\n")

# aiohttp logs a traceback for each malformed request, and the interceptor logs other errors.
_NULL_LOGGER = logging.Logger(__name__, logging.CRITICAL)


class _State(enum.Enum):
    IDLE = enum.auto()
    RECEIVING = enum.auto()
    PROCESSING = enum.auto()
    SENDING = enum.auto()


class Connection(web.RequestHandler):
    """aiohttp's protocol for one connection, extended to track its state and its buffered bytes."""

    def __init__(self, server: web.Server, limiter: ConnectionLimiter) -> None:
        loop = asyncio.get_running_loop()
        # aiohttp would also decompress the bodies that it discards, such as those that get 401.
        super().__init__(
            server, loop=loop, access_log=_NULL_LOGGER, logger=_NULL_LOGGER, auto_decompress=False
        )
        self.set_state(_State.IDLE)
        self.open_time = time.monotonic()
        self.method = ""  # The gRPC name of the current request's method, if it has a route.
        self.body_bytes = 0  # Reserved for the body that is being received.
        self.limiter = limiter
        self._unattributed_bytes = 0  # Received, excluding started heads and previous bodies.
        self._content: StreamReader = EMPTY_PAYLOAD

    @property
    def backlog_bytes(self) -> int:
        """Bytes of incomplete headers, pipelined requests and chunk framing."""
        return max(0, self._unattributed_bytes - self._content.total_bytes)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        # aiohttp clears `transport` on closing it, although it stays open until it is flushed.
        self._open_transport = cast(asyncio.Transport, transport)
        super().connection_made(transport)
        self.limiter.add_connection(self)

    def connection_lost(self, exc: BaseException | None) -> None:
        self.limiter.remove_connection(self)
        self._content = EMPTY_PAYLOAD  # It refers to this object, and may hold unread data.
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._unattributed_bytes += len(data)
        super().data_received(data)

    def start_request(self, request: web.BaseRequest) -> None:
        head_bytes = len(request.method) + len(request.raw_path) + _HEAD_SYNTAX_BYTES
        head_bytes += sum([len(name) + len(value) + 4 for name, value in request.raw_headers])
        self._unattributed_bytes = max(0, self.backlog_bytes - head_bytes)
        self._content, self.method = request.content, ""
        self.state = _State.PROCESSING

    async def finish_response(
        self, request: web.BaseRequest, resp: web.StreamResponse, start_time: float | None
    ) -> tuple[web.StreamResponse, bool]:
        if backlog_bytes := self.backlog_bytes:
            # Framing is indistinguishable from a backlog, so it must not accumulate without bound.
            if backlog_bytes > _MAX_CHUNK_FRAMING_BYTES and "Transfer-Encoding" in request.headers:
                resp.force_close()
            await asyncio.sleep(0)  # aiohttp runs pipelined requests without yielding.
        self.set_state(_State.SENDING)
        try:
            return await super().finish_response(request, resp, start_time)
        finally:
            self.set_state(_State.IDLE)

    def set_state(self, state: _State) -> None:
        self.state = state
        self.progress_time = time.monotonic()
        self._bytes_since_progress = 0

    def record_progress(self, byte_count: int) -> None:
        self._bytes_since_progress += byte_count
        if self._bytes_since_progress >= _PROGRESS_BYTES:
            self.set_state(self.state)

    @contextlib.asynccontextmanager
    async def receive_body(self) -> AsyncIterator[None]:
        """Encloses the reading of a body, and releases its bytes. `cancel_body` interrupts it."""
        self.set_state(_State.RECEIVING)
        try:
            async with asyncio.timeout(None) as self._body_timeout:
                yield
        except TimeoutError:
            raise self._body_error from None
        finally:
            del self._body_timeout  # Its task would keep a cancelled body in a reference cycle.
            self.state = _State.PROCESSING
            self.limiter.release_body_bytes(self)

    def cancel_body(self, error: FramelaneError) -> None:
        """Fails the request with `error`. The state must be `RECEIVING`."""
        self.state = _State.PROCESSING
        self.limiter.release_body_bytes(self)
        self._body_error: FramelaneError = error
        self._body_timeout.reschedule(0)

    def abort(self) -> None:
        self.limiter.remove_connection(self)
        self._open_transport.abort()


class ConnectionLimiter:
    """Enforces the limits that the REST connections of one front end share."""

    def __init__(self, config: Config, admission: AdmissionController) -> None:
        self._admission = admission
        self._max_calls = config.max_calls
        # The other half of the file descriptors is for gRPC and for files.
        max_descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._max_connections = min(
            config.max_calls + _SPARE_CONNECTION_COUNT, max_descriptors // 2
        )
        # The largest valid body must leave capacity for others.
        self._max_body_bytes = max(
            config.max_queued_mib * MIB, config.max_request_mib * MIB * 9 // 8
        )
        self._body_bytes = 0
        self._connections: set[Connection] = set()
        self._contended_until = 0.0
        self._is_check_scheduled = False

    def add_connection(self, connection: Connection) -> None:
        self._connections.add(connection)
        if len(self._connections) > self._max_connections:
            waiting = (each for each in self._connections if each.state is not _State.PROCESSING)
            min(waiting, key=lambda each: each.progress_time, default=connection).abort()
        if not self._is_check_scheduled:
            self._schedule_check()

    def remove_connection(self, connection: Connection) -> None:
        self._connections.discard(connection)

    def reserve_body_bytes(self, connection: Connection, byte_count: int) -> None:
        """Raises `OverloadedError` if the budget is exhausted and no larger body can be evicted."""
        connection.body_bytes += byte_count
        self._body_bytes += byte_count
        while self._body_bytes > self._max_body_bytes:
            self._contended_until = time.monotonic() + CONTENDED_STALL_TIMEOUT_SECONDS
            error = OverloadedError("too many large requests are in transit; retry later")
            receiving = (each for each in self._connections if each.state is _State.RECEIVING)
            largest = max(receiving, key=lambda each: each.body_bytes, default=connection)
            if largest.body_bytes <= _EVICTION_RATIO * connection.body_bytes:
                raise error
            largest.cancel_body(error)

    def release_body_bytes(self, connection: Connection) -> None:
        self._body_bytes -= connection.body_bytes
        connection.body_bytes = 0

    @contextlib.contextmanager
    def retain_bytes(self, byte_count: int) -> Iterator[None]:
        """Counts data that is already in memory, and cannot be evicted, against the budget."""
        self._body_bytes += byte_count
        try:
            yield
        finally:
            self._body_bytes -= byte_count

    def _schedule_check(self) -> None:
        self._is_check_scheduled = bool(self._connections)
        if self._connections:
            asyncio.get_running_loop().call_later(_CHECK_INTERVAL_SECONDS, self._check_connections)

    def _check_connections(self) -> None:
        self._schedule_check()  # First, so that an exception does not end the checks.
        self._enforce_timeouts()
        self._enforce_backlog_limit()

    def _enforce_timeouts(self) -> None:
        now = time.monotonic()
        transfers = []
        for connection in list(self._connections):
            if connection.state is _State.IDLE:
                if now - connection.progress_time > IDLE_TIMEOUT_SECONDS:
                    connection.abort()
            elif connection.state is not _State.PROCESSING:
                transfers.append(connection)
        is_contended = (
            now < self._contended_until
            or 2 * len(transfers) >= self._max_calls
            or self._admission.is_half_full
        )
        timeout = CONTENDED_STALL_TIMEOUT_SECONDS if is_contended else STALL_TIMEOUT_SECONDS
        stalled = [each for each in transfers if now - each.progress_time > timeout]
        for connection in stalled:
            is_upload = connection.state is _State.RECEIVING
            metrics.STALLED_CALLS.labels(connection.method, "idle" if is_upload else "unread").inc()
            if is_upload:
                details = f"less than {_PROGRESS_BYTES // 1024} KiB arrived in {timeout:g} s"
                connection.cancel_body(DeadlineExceededError(f"the body stalled: {details}"))
            else:
                connection.abort()
        if stalled:
            log.warning("Ended %d REST transfers that stalled for %g s", len(stalled), timeout)

    def _enforce_backlog_limit(self) -> None:
        excess_bytes = sum(each.backlog_bytes for each in self._connections) - _MAX_BACKLOG_BYTES
        if excess_bytes <= 0:
            return
        log.warning(
            "Closing REST connections: incomplete headers and pipelined requests exceed %d MiB",
            _MAX_BACKLOG_BYTES // MIB,
        )
        by_backlog = sorted(self._connections, key=lambda each: each.backlog_bytes)
        while excess_bytes > 0:
            connection = by_backlog.pop()
            excess_bytes -= connection.backlog_bytes
            connection.abort()
