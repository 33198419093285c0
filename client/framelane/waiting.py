"""Blocking and asyncio waiting strategies, the only difference between the two clients.

Their logic is written once, as coroutines that wait through a `Waiter`. The base class blocks, so
its coroutines never suspend, and `run_blocking` runs them without an event loop.
"""
# ruff: noqa: ASYNC109 - a timeout is sent to the server, which `asyncio.timeout` cannot do

from __future__ import annotations

import asyncio
import contextlib
import threading
import time
from collections import deque
from collections.abc import AsyncIterable, Callable, Coroutine, Iterator
from concurrent import futures
from typing import Any

import grpc

from framelane.connections import ConnectionPool

# Enough to keep the reader thread busy while the event loop wakes up.
PREFETCH_COUNT = 3


class Event:
    """A one-time event for threads and tasks. Setting it wakes each event loop only once."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._is_set = False
        self._thread_locks: list[threading.Lock] = []
        self._futures_by_loop: dict[asyncio.AbstractEventLoop, list[asyncio.Future[bool]]] = {}

    def set(self) -> None:
        with self._lock:
            self._is_set = True
        for lock in self._thread_locks:
            lock.release()
        for loop, loop_futures in self._futures_by_loop.items():
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(_resolve_futures, loop_futures, True)

    def wait(self, timeout: float | None) -> bool:
        """Block the thread. Return False after `timeout` seconds."""
        lock = threading.Lock()
        lock.acquire()
        with self._lock:
            if self._is_set:
                return True
            self._thread_locks.append(lock)
        return lock.acquire(timeout=-1 if timeout is None else min(timeout, threading.TIMEOUT_MAX))

    async def wait_async(self, timeout: float | None) -> bool:
        loop = asyncio.get_running_loop()
        future = loop.create_future()
        with self._lock:
            if self._is_set:
                return True
            self._futures_by_loop.setdefault(loop, []).append(future)
        if timeout is None:
            return bool(await future)
        timer = loop.call_later(timeout, _resolve_futures, [future], False)
        try:
            return bool(await future)
        finally:
            timer.cancel()


def _resolve_futures(loop_futures: list[asyncio.Future[bool]], value: bool) -> None:
    for future in loop_futures:
        if not future.done():
            future.set_result(value)


class Waiter:
    """Blocks the calling thread."""

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)  # noqa: ASYNC251

    async def wait_for_result[T](self, future: futures.Future[T] | grpc.Future[T]) -> T:
        return future.result()

    async def run_function[T](self, function: Callable[[], T]) -> T:
        """Call `function`, which may block on a file or on the caller's iterable."""
        return function()

    async def read_next_item[T](self, items: Iterator[T]) -> T | None:
        return await self.run_function(lambda: next(items, None))

    async def wait_for_event(self, event: Event, timeout: float | None) -> bool:
        return event.wait(timeout)

    async def call_method(
        self, connections: ConnectionPool, method: str, request: bytes, timeout: float | None
    ) -> bytes:
        # Faster than a future, for which gRPC starts a thread.
        response: bytes = connections.call_method(method, request, timeout)
        return response


def run_blocking[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that never suspends."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        value: T = stop.value
        return value
    raise AssertionError("a blocking call was suspended")


class LoopWaiter(Waiter):
    """Does not block the event loop, except in `run_function`."""

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def wait_for_event(self, event: Event, timeout: float | None) -> bool:
        return await event.wait_async(timeout)

    async def wait_for_result[T](self, future: futures.Future[T] | grpc.Future[T]) -> T:
        if not future.done():
            done = Event()
            future.add_done_callback(lambda _: done.set())
            await done.wait_async(None)
        return future.result()

    async def call_method(
        self, connections: ConnectionPool, method: str, request: bytes, timeout: float | None
    ) -> bytes:
        rpc = connections.start_call(method, request, timeout)
        try:
            return await self.wait_for_result(rpc)
        finally:
            rpc.cancel()


class ThreadWaiter(LoopWaiter):
    """Runs `run_function` in the event loop's default executor."""

    async def run_function[T](self, function: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(None, function)


class PrefetchingWaiter(LoopWaiter):
    """Reads one iterator ahead, in a dedicated thread, since the iterator may block."""

    def __init__(self, read_count: int = PREFETCH_COUNT) -> None:
        """With a `read_count` of 1, an item is read only when it is awaited."""
        self._read_count = read_count
        self._executor = futures.ThreadPoolExecutor(1, "framelane-reader")
        self._reads: deque[futures.Future[Any]] = deque()

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)
        self._reads.clear()

    async def read_next_item[T](self, items: Iterator[T]) -> T | None:
        while len(self._reads) < self._read_count:
            self._reads.append(self._executor.submit(next, items, None))
        item: T | None = await self.wait_for_result(self._reads.popleft())
        return item


class AsyncIteratorAdapter[T](Iterator[T]):
    """Iterates an async iterable from another thread. Create and close it on the event loop."""

    def __init__(self, items: AsyncIterable[T]) -> None:
        self._items = aiter(items)
        self._loop = asyncio.get_running_loop()
        self._read_task: asyncio.Task[Any] | None = None
        self._is_closed = False

    def __next__(self) -> T:
        if not self._is_closed:
            for item in asyncio.run_coroutine_threadsafe(self._read_item(), self._loop).result():
                return item
        raise StopIteration

    def close(self) -> None:
        self._is_closed = True
        if self._read_task:
            self._read_task.cancel()

    async def _read_item(self) -> list[T]:
        """Return a list of the next item, which is empty at the end."""
        if not self._is_closed:
            self._read_task = asyncio.current_task()
            async for item in self._items:
                return [item]
        return []
