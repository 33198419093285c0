"""Ends calls that are blocked on their client, when other calls need their slots or memory."""

from __future__ import annotations

import logging
import time
from collections import defaultdict, deque
from collections.abc import Callable

from framelane_server.common.config import MIB
from framelane_server.frontend.call import CallContext
from framelane_server.telemetry import metrics

log = logging.getLogger(__name__)

STALL_TIMEOUT_SECONDS = 5.0
# gRPC reports no progress within a message, so a large response extends the timeout.
_MIN_BYTES_PER_SECOND = 16 * MIB
_SCAN_INTERVAL_SECONDS = 0.1

# The start time, the message's bytes, and a function that ends the call with the given details.
# Every call creates two of these, and a plain tuple is several times cheaper than a named one.
_WaitEntry = tuple[float, int, Callable[[str], None]]


class ClientWaits(dict[CallContext, _WaitEntry]):
    """The calls that are waiting for their client in one direction, oldest first."""

    def __init__(self, reason: str, description: str) -> None:
        self._reason, self._description = reason, description
        self._stalled_by_pool = defaultdict[str, deque[tuple[CallContext, float]]](deque)
        self._next_scan_time = 0.0

    def find_stalled_calls(self) -> list[CallContext]:
        latest_start_time, stalled = time.monotonic() - STALL_TIMEOUT_SECONDS, []
        for context, (start_time, byte_count, _) in self.items():
            if start_time > latest_start_time:
                break
            if start_time + byte_count / _MIN_BYTES_PER_SECOND <= latest_start_time:
                stalled.append(context)
        return stalled

    def end_oldest_stalled(self, slot_pool: str) -> bool:
        """Returns whether the pool had a stalled call. A burst of calls shares one scan."""
        if (now := time.monotonic()) >= self._next_scan_time:
            self._next_scan_time = now + _SCAN_INTERVAL_SECONDS
            self._stalled_by_pool.clear()
            for context in self.find_stalled_calls():
                self._stalled_by_pool[context.slot_pool].append((context, self[context][0]))
        stalled = self._stalled_by_pool[slot_pool]
        while stalled:
            context, start_time = stalled.popleft()
            if context in self and self[context][0] == start_time:
                self.end_call(context)
                return True
        return False

    def end_call(self, context: CallContext) -> None:
        start_time, _, end_with_details = self.pop(context)
        details = (
            f"the client {self._description} for {time.monotonic() - start_time:.0f} s "
            "while other calls were waiting"
        )
        metrics.STALLED_CALLS.labels(context.method, self._reason).inc()
        log.warning(
            "Ended %s from %s, with %d unsent bytes: %s",
            context.method,
            context.peer,
            context.unsent_bytes,
            details,
        )
        end_with_details(details)


class StallTracker:
    """Has no timer: the calls that lack capacity trigger its scans."""

    def __init__(self) -> None:
        self.reads = ClientWaits("idle", "sent no message")
        self.writes = ClientWaits("unread", "read no response")
        self._next_scan_time = 0.0

    def reclaim_slot(self, slot_pool: str) -> bool:
        """Ends one of the pool's stalled calls, and returns whether there was one."""
        return self.writes.end_oldest_stalled(slot_pool) or self.reads.end_oldest_stalled(slot_pool)

    def reclaim_memory(self, tolerated_bytes: int = 0) -> None:
        """Ends stalled readers, largest first, until the rest hold under `tolerated_bytes`."""
        if (now := time.monotonic()) < self._next_scan_time:
            return
        self._next_scan_time, stalled_bytes = now + _SCAN_INTERVAL_SECONDS, 0
        for context in sorted(self.writes.find_stalled_calls(), key=lambda each: each.unsent_bytes):
            stalled_bytes += context.unsent_bytes
            if stalled_bytes >= tolerated_bytes:
                self.writes.end_call(context)
