"""Runs a gRPC completion queue on the event loop.

`grpc.aio` passes every event through a thread and a socket, which costs four system calls and two
wake-ups. Here the loop polls the queue itself, and a thread waits for an event only when it idles.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from grpc._cython import cygrpc  # type: ignore[attr-defined]

from framelane_server.common.concurrency import report_failure

# An operation's tag, which receives its event.
type EventHandler = Callable[[Any], None]
# Receives the seconds since the last event, and returns the delay before the next poll. With None,
# polling stops until an event arrives.
type PollPolicy = Callable[[float], float | None]

_CLOSE_CHECK_SECONDS = 1.0


class CompletionQueue:
    """Until `close`, either one poll is scheduled or the thread is waiting for an event."""

    def __init__(self, get_poll_delay: PollPolicy | None = None) -> None:
        self.raw_queue = cygrpc.CompletionQueue()
        self._poll, self._get_poll_delay = self.raw_queue._internal_poll, get_poll_delay
        self._loop, self._context = asyncio.get_running_loop(), contextvars.Context()
        self._events: deque[Any] = deque()  # Removed from the queue, and not yet handled.
        self._last_event_time = 0.0
        self._is_handling_scheduled = self._is_closed = False
        self._wait_permit = threading.Lock()
        self._wait_permit.acquire()

    def start(self) -> None:
        threading.Thread(target=self._wait_for_events, name="grpc-queue", daemon=True).start()
        self._loop.call_soon(self._poll_events, context=self._context)

    def close(self) -> None:
        """Call this once the server has shut down. gRPC aborts if it closes the queue too early."""
        self._is_closed = True

    def poll_event(self, tag: EventHandler | None) -> Any:
        """Returns the event of `tag` if it has completed, in which case `tag` is never called.

        Other completed events are handled before the next callback that the caller schedules.
        """
        while (event := self._poll(0)).tag is not None:
            if event.tag is tag:
                return event
            self._events.append(event)
            if not self._is_handling_scheduled:
                self._is_handling_scheduled = True
                self._loop.call_soon(self._handle_events, context=self._context)
        return None

    def _poll_events(self, first_event: Any = None) -> None:
        events, poll = self._events, self._poll
        if first_event is not None:
            events.append(first_event)
        while (event := poll(0)).tag is not None:
            events.append(event)
        delay: float | None = None
        if had_events := bool(events):
            self._last_event_time = time.monotonic()
            self._handle_events()
        if self._get_poll_delay:
            delay = self._get_poll_delay(time.monotonic() - self._last_event_time)
        if delay is None and had_events:  # More events are likely, and the thread is slower.
            delay = 0
        if delay is None or (self._is_closed and not had_events):
            self._wait_permit.release()
        elif delay:
            self._loop.call_later(delay, self._poll_events, context=self._context)
        else:
            self._loop.call_soon(self._poll_events, context=self._context)

    def _handle_events(self) -> None:
        """Events that arrive meanwhile are handled in the next loop iteration."""
        self._is_handling_scheduled = False
        for _ in range(len(self._events)):
            event = self._events.popleft()
            try:
                event.tag(event)
            except Exception as error:
                report_failure("Handling a gRPC event", error)

    def _wait_for_events(self) -> None:
        while self._wait_permit.acquire() and not self._is_closed:
            while (event := self._poll(time.time() + _CLOSE_CHECK_SECONDS)).tag is None:
                if self._is_closed:
                    return
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._poll_events, event, context=self._context)
            del event
