"""Authenticates, limits and records the calls of every API."""

from __future__ import annotations

import contextlib
import functools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from framelane_server.api.credentials import Credentials
from framelane_server.common.config import Config
from framelane_server.common.errors import (
    OverloadedError,
    UnauthenticatedError,
    get_status_name,
    sanitise_error,
)
from framelane_server.frontend.admission import AdmissionController
from framelane_server.frontend.call import CallContext
from framelane_server.frontend.quotas import MAX_HELD_TO_FREE_RATIO, ConnectionUsage
from framelane_server.frontend.stalls import StallTracker
from framelane_server.telemetry import calls, logs

PROBE_METHODS = frozenset({"ServerLive", "ServerReady", "Check", "Watch"})
INFERENCE_METHODS = frozenset({"Infer", "InferTensors", "EmbedTexts", "ModelInfer"})

# Only a connection that holds at most this fraction of a pool can reclaim a stalled call's slot.
_MAX_FRACTION_TO_RECLAIM = 1 / 16
# gRPC does not report closed connections. One that is evicted starts with a new quota.
_MAX_TRACKED_CONNECTIONS = 8192


class RequestInterceptor:
    def __init__(
        self, config: Config, admission: AdmissionController, stalls: StallTracker
    ) -> None:
        self.credentials = Credentials(config)
        self.stalls, self._admission = stalls, admission
        self._max_calls = config.max_calls
        self._open_counts: defaultdict[str, int] = defaultdict(int)  # By slot pool.
        self.get_usage = functools.lru_cache(_MAX_TRACKED_CONNECTIONS)(
            lambda _peer: ConnectionUsage()
        )

    @property
    def open_call_count(self) -> int:
        """The number of unary calls, other than probes."""
        return self._open_counts["calls"]

    @contextlib.contextmanager
    def intercept_call(self, context: CallContext, headers: Mapping[str, Any]) -> Iterator[None]:
        """Encloses a call, before its request is read. Raises only `FramelaneError`."""
        start_time, status = time.perf_counter(), "CANCELLED"
        try:
            self.start_call(context, headers)
            yield
            status = "OK"
        except Exception as raised:
            error = sanitise_error(raised)
            status = get_status_name(error)
            raise error from None
        finally:
            self.finish_call(context, headers, status, start_time)

    def start_call(self, context: CallContext, headers: Mapping[str, Any]) -> None:
        """Admits a call before its request is read. Call `finish_call` even if this raises."""
        method = context.method
        if "x-request-id" in headers or logs.request_id.get():
            logs.request_id.set(headers.get("x-request-id", ""))
        # Probes need no token and streams can stay open, so each has a pool of --max-calls slots.
        is_probe = method in PROBE_METHODS
        pool = method if is_probe else "streams" if context.is_streaming else "calls"
        context.is_authenticated = self.credentials.is_authorised(headers.get("authorization", ""))
        if not (context.is_authenticated or is_probe):
            raise UnauthenticatedError("the call needs a valid `authorization: Bearer` token")
        held_counts, free_count = (
            context.usage.open_counts,
            self._max_calls - self._open_counts[pool],
        )
        if held_counts[pool] >= MAX_HELD_TO_FREE_RATIO * free_count:
            self._reclaim_slot_or_reject(context, pool, free_count)
        self._open_counts[pool] += 1
        held_counts[pool] += 1
        context.slot_pool = pool
        if method in INFERENCE_METHODS:
            self._admission.check_connection(context)

    def finish_call(
        self, context: CallContext, headers: Mapping[str, Any], status: str, start_time: float
    ) -> None:
        """`status` is the name of a gRPC code, and `start_time` a `time.perf_counter` value."""
        if pool := context.slot_pool:
            self._open_counts[pool] -= 1
            context.usage.open_counts[pool] -= 1
        self._admission.clear_unread_call(context)
        calls.record_call(context.method, status, context.model_name, start_time, headers.items)

    def track_unsent_response(
        self, context: CallContext, byte_count: int
    ) -> Callable[[object], None]:
        """Retains a finished call's slot and response bytes until the returned callback runs."""
        pool = context.slot_pool or "calls"  # A rejected REST call has no slot.

        def on_sent(_: object) -> None:
            self._open_counts[pool] -= 1
            context.usage.open_counts[pool] -= 1
            self._admission.add_unsent_bytes(context, -byte_count)
            self.stalls.writes.pop(context, None)

        self._open_counts[pool] += 1
        context.usage.open_counts[pool] += 1
        self._admission.add_unsent_bytes(context, byte_count)
        return on_sent

    def _reclaim_slot_or_reject(self, context: CallContext, pool: str, free_count: int) -> None:
        held_count = context.usage.open_counts[pool]
        may_reclaim = held_count <= _MAX_FRACTION_TO_RECLAIM * self._max_calls
        if may_reclaim and self.stalls.reclaim_slot(pool):
            return
        noun = "streams" if context.is_streaming else "calls"
        if free_count > 0:
            reason = f"this connection has {held_count} {noun} open, its quota of {self._max_calls}"
        else:
            reason = f"{self._max_calls} {noun} are open, the limit"
        raise OverloadedError(f"{reason} (--max-calls); retry later")
