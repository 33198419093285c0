"""The load that all models put on one GPU, which decides when a partial batch may start."""

from __future__ import annotations

import asyncio
import time

SATURATING_BATCH_COUNT = 2  # Full batches keep a device busy for as long as another takes to start.
# A partial batch starts this often even on a saturated device, so that a model with little traffic
# does not wait for a busy or slow one.
_MAX_START_INTERVAL_SECONDS = 0.004


class DeviceLoad:
    """On a saturated device, partial batches start in FIFO order, and grow while they wait.

    Otherwise, models that share the traffic would each run small and inefficient batches.
    A scheduler is identified by the event that wakes it.
    """

    def __init__(self) -> None:
        self.batch_count = 0.0  # Running, as a number of full batches.
        self._waiters: dict[asyncio.Event, None] = {}
        self._next_start_time = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def add_batches(self, batch_count: float) -> None:
        self.batch_count += batch_count
        if batch_count < 0:
            self._wake_first_waiter()

    def try_start_partial_batch(self, waiter: asyncio.Event) -> bool:
        """After False, `waiter` is set when the call is worth repeating, or until it is removed."""
        self._waiters.setdefault(waiter)
        if next(iter(self._waiters)) is not waiter:
            return False
        now = time.monotonic()
        if self.batch_count < SATURATING_BATCH_COUNT or now >= self._next_start_time:
            self._next_start_time = now + _MAX_START_INTERVAL_SECONDS
            self.remove_waiter(waiter)
            return True
        if self._timer is None:
            delay = max(self._next_start_time - now, 0.001)  # uvloop rounds to milliseconds.
            self._timer = asyncio.get_running_loop().call_later(delay, self._on_timer)
        return False

    def remove_waiter(self, waiter: asyncio.Event) -> None:
        if waiter in self._waiters:
            del self._waiters[waiter]
            self._wake_first_waiter()

    def _on_timer(self) -> None:
        self._timer = None
        self._wake_first_waiter()

    def _wake_first_waiter(self) -> None:
        if self._waiters:
            next(iter(self._waiters)).set()
