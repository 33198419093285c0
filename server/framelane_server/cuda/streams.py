"""Drives CUDA streams from the event loop: event polling, launch threads and graph capture."""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import os
import threading
import time
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

import cupy as cp

from framelane_server.common.errors import DeviceLostError
from framelane_server.common.hardware import count_usable_cores
from framelane_server.cuda.device import CudaError, call_driver, create_thread_pool, runtime

_POLL_INTERVAL_NS = 100_000
_MAX_SPIN_SECONDS = 0.0015
_MIN_SPIN_CORES = 4  # With fewer, spinning would delay the front ends.
_NOT_READY = 600  # cudaErrorNotReady.

_libc = ctypes.CDLL(None, use_errno=True)  # `os` has timerfd only from Python 3.13.


class EventPoller:
    """Awaits CUDA events by polling them from a timerfd, which is armed only while one is awaited.

    uvloop's timers have a resolution of 1 ms, longer than a small batch takes. The first event on
    an idle GPU is also polled in each loop iteration for a short time, which spares the timer's
    delay and a wake-up. Spinning under load would take the GIL from the launch threads.
    """

    def __init__(self) -> None:
        self._timer = _libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_NONBLOCK | os.O_CLOEXEC)
        if self._timer < 0:
            raise OSError(ctypes.get_errno(), "cannot create a timer")
        self._pending_events: dict[asyncio.Future[None], int] = {}
        self._can_spin = count_usable_cores() >= _MIN_SPIN_CORES
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._timer, self._on_timer)

    async def wait_for_event(self, event: Any) -> None:
        if not _is_event_complete(event.ptr):
            future = self._loop.create_future()
            if not self._pending_events:
                self._loop.call_soon(self._spin, future, time.monotonic() + _MAX_SPIN_SECONDS)
            self._pending_events[future] = event.ptr
            await future

    def _spin(self, future: asyncio.Future[None], deadline: float) -> None:
        """Polls until `deadline` while `future` is the only one pending. Then arms the timer."""
        self._poll_events()
        if (
            self._can_spin
            and list(self._pending_events) == [future]
            and time.monotonic() < deadline
        ):
            self._loop.call_soon(self._spin, future, deadline)
        elif self._pending_events:
            self._set_timer(_POLL_INTERVAL_NS)

    def _on_timer(self) -> None:
        try:
            os.read(self._timer, 8)
        except BlockingIOError:  # The timer was rearmed after it woke the loop.
            return
        self._poll_events()
        if not self._pending_events:
            self._set_timer(0)

    def _poll_events(self) -> None:
        for future, event in list(self._pending_events.items()):
            try:
                if not future.cancelled() and _is_event_complete(event):
                    future.set_result(None)
            except DeviceLostError as error:
                future.set_exception(error)
            if future.done():
                del self._pending_events[future]

    def _set_timer(self, interval_ns: int) -> None:
        itimerspec = (ctypes.c_long * 4)(0, interval_ns, 0, interval_ns)
        _libc.timerfd_settime(self._timer, 0, itimerspec, None)


def _is_event_complete(event: int) -> bool:
    status = runtime.eventQuery(event)
    if status not in (0, _NOT_READY):
        raise DeviceLostError(f"the GPU has failed: {runtime.CUDARuntimeError(status)}")
    return not status


class LaunchThread:
    """A lane's thread for slow launches: those with no CUDA graph, or from pageable memory."""

    def __init__(self, poller: EventPoller) -> None:
        self.wait_for_event = poller.wait_for_event
        self._thread = create_thread_pool(1, "lane")
        self._thread.submit(int).result()  # Starts it. It exits when this object is collected.

    def run_in_thread[T](self, function: Callable[..., T], *arguments: object) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)

    @contextlib.contextmanager
    def pause_thread(self) -> Iterator[None]:
        """Block until the thread is between two calls, and suspend it until the context exits."""
        paused, resumed = threading.Event(), threading.Event()

        def wait_for_resume() -> None:
            paused.set()
            resumed.wait()

        self._thread.submit(wait_for_resume)
        try:
            paused.wait()
            yield
        finally:
            resumed.set()

    @contextlib.asynccontextmanager
    async def drain_on_error(self, stream: Any) -> AsyncIterator[None]:
        """Synchronise `stream` after a failed launch, part of which may still read the ring."""
        try:
            yield
        except Exception:
            try:
                await self.run_in_thread(stream.synchronize)
            except CudaError as error:
                raise DeviceLostError(f"the GPU has failed: {error}") from error
            raise


class CudaGraph:
    """An instantiated graph. CuPy's class cannot be edited before instantiation."""

    def __init__(self, graph: int) -> None:
        self._executable = runtime.graphInstantiate(graph)
        weakref.finalize(self, _destroy_graph, graph, self._executable).atexit = False

    def launch(self, stream: Any) -> None:
        runtime.graphLaunch(self._executable, stream.ptr)


def capture_graph(stream: Any, enqueue: Callable[[], bool], serialise: bool) -> CudaGraph | None:
    """Capture `enqueue`. Return None if it fails or synchronises, as loops and conditions do.

    With `serialise`, no kernel starts before its dependencies have completed.
    """
    stream.begin_capture()
    enqueued = enqueue()
    try:
        graph = runtime.streamEndCapture(stream.ptr)
    except runtime.CUDARuntimeError:
        return None
    if enqueued:
        # The driver cannot remove the edges of a graph that has allocation nodes.
        with contextlib.suppress(cp.cuda.driver.CUDADriverError):
            if serialise:
                _reset_edge_types(ctypes.c_void_p(graph))
            return CudaGraph(graph)
    runtime.graphDestroy(graph)
    return None


def _destroy_graph(graph: int, executable: int) -> None:
    with contextlib.suppress(runtime.CUDARuntimeError):  # The GPU may have failed.
        runtime.graphExecDestroy(executable)
        runtime.graphDestroy(graph)


def _reset_edge_types(graph: ctypes.c_void_p) -> None:
    """Replace each edge with a full dependency, whose 8-byte `CUgraphEdgeData` is zero."""
    count = ctypes.c_size_t()
    call_driver("cuGraphGetEdges_v2", graph, None, None, None, ctypes.byref(count))
    if count.value:
        sources, targets, edge_data = ((ctypes.c_uint64 * count.value)() for _ in range(3))
        call_driver("cuGraphGetEdges_v2", graph, sources, targets, edge_data, ctypes.byref(count))
        call_driver("cuGraphRemoveDependencies_v2", graph, sources, targets, edge_data, count)
        call_driver("cuGraphAddDependencies_v2", graph, sources, targets, None, count)
