"""Concurrency primitives, and the policy for exceptions that have no caller to receive them.

Work that is safe to repeat runs under `log_exceptions`. Any other exception in a background task
or a thread stops the process, so that the supervisor or the service manager replaces it.
"""

from __future__ import annotations

import asyncio
import contextlib
import heapq
import itertools
import logging
import os
import threading
import time
from collections.abc import Coroutine, Iterator
from typing import Any

log = logging.getLogger(__name__)

# A waiter yields to later arrivals for this long, per level by which their priority is higher.
_DELAY_SECONDS_PER_PRIORITY_LEVEL = 0.5
_MAX_PRIORITY = 8

_exits_on_failure = False


class PrioritySemaphore:
    """Weighted semaphore, ordered by priority and arrival time. Amounts are capped at capacity."""

    def __init__(self, capacity: int) -> None:
        self.capacity = self.available = capacity
        self._waiters: list[tuple[float, int, int, asyncio.Future[None]]] = []
        self._arrivals = itertools.count()

    @property
    def has_waiters(self) -> bool:
        return bool(self._waiters)

    def try_acquire(self, amount: int) -> bool:
        """Returns False where `acquire` would wait."""
        weight = amount if amount < self.capacity else self.capacity
        if weight > self.available or self._waiters:
            return False
        self.available -= weight
        return True

    async def acquire(self, amount: int, priority: int) -> None:
        if self.try_acquire(amount):
            return
        weight = min(amount, self.capacity)
        future: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        delay = min(priority, _MAX_PRIORITY) * _DELAY_SECONDS_PER_PRIORITY_LEVEL
        heapq.heappush(
            self._waiters, (time.monotonic() + delay, next(self._arrivals), weight, future)
        )
        self.release(0)
        try:
            await future
        except asyncio.CancelledError:
            self.release(0 if future.cancelled() else weight)
            raise

    def release(self, amount: int) -> None:
        self.available += amount if amount < self.capacity else self.capacity
        while self._waiters:
            _, _, weight, future = self._waiters[0]
            if not future.cancelled():
                if weight > self.available:
                    return
                self.available -= weight
                future.set_result(None)
            heapq.heappop(self._waiters)


def enable_exit_on_failure() -> None:
    """Called by the server's entry points. A program that only imports the package never exits."""
    global _exits_on_failure
    _exits_on_failure = True
    threading.excepthook = lambda failure: report_failure(
        f"The thread {threading.current_thread().name}", failure.exc_value
    )


def report_failure(description: str, error: BaseException | None) -> None:
    """Logs an exception that leaves the process inconsistent, and exits with status 1."""
    log.critical("%s failed, so its process stops", description, exc_info=error)
    if _exits_on_failure:
        os._exit(1)


@contextlib.contextmanager
def log_exceptions(description: str) -> Iterator[None]:
    """Logs and suppresses an exception in one iteration of repeated work."""
    try:
        yield
    except Exception:
        log.exception("%s failed", description)


class BackgroundTasks:
    """Keeps each task referenced until it ends, and passes its exception to `report_failure`."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def start[Result](self, coroutine: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._on_done)
        return task

    async def join(self) -> None:
        """Waits for the tasks that are running now."""
        await asyncio.gather(*self._tasks)

    def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _on_done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.remove(task)
        if not task.cancelled() and (error := task.exception()):
            report_failure("A background task", error)


async def run_until_first_completes(*coroutines: Coroutine[Any, Any, object]) -> None:
    """Runs `coroutines` until one completes, cancels the rest, and raises any exception."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
    if errors := [error for task in tasks if task in done and (error := task.exception())]:
        raise errors[0]
