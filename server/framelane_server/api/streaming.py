"""Processes a stream's requests concurrently, and yields their responses in order."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from dataclasses import dataclass

from google.protobuf.message import Message

from framelane_server.common.config import MIB
from framelane_server.common.errors import sanitise_error
from framelane_server.frontend.admission import AdmissionController
from framelane_server.frontend.call import CallContext
from framelane_server.frontend.service import InferenceService

# A stream stops reading at any of these limits, and HTTP/2 flow control then blocks its sender.
MAX_IN_FLIGHT_REQUESTS = 128
MAX_IN_FLIGHT_BYTES = 256 * MIB
MAX_UNSENT_RESPONSES = 256
MAX_UNSENT_BYTES = 16 * MIB
# With `drop_request`: one frame is decoded while another runs, and any more would become stale.
MAX_IN_FLIGHT_LIVE_REQUESTS = 2
MAX_GROUP_BYTES = MIB  # Of responses that share a message. Clients accept 4 MiB by default.
_MAX_REQUESTS_PER_ITERATION = 16

type _ResponseFuture[Response] = asyncio.Future[tuple[Response, int]]  # With its size in bytes.


def process_stream[Request, Response: Message](
    service: InferenceService,
    context: CallContext,
    requests: AsyncIterator[Request],
    handle_request: Callable[[Request], Awaitable[Response]],
    get_byte_count: Callable[[Request], int],
    drop_request: Callable[[Request], Response] | None = None,
    merge_responses: Callable[[list[Response]], Response] | None = None,
) -> AsyncGenerator[Response]:
    stream = _OrderedStream(
        service.admission, context, handle_request, get_byte_count, drop_request, merge_responses
    )
    return stream.process_requests(requests)


@dataclass(eq=False)
class _OrderedStream[Request, Response: Message]:
    admission: AdmissionController
    context: CallContext
    handle_request: Callable[[Request], Awaitable[Response]]  # An exception ends the stream.
    get_byte_count: Callable[[Request], int]
    # Returns the response to a pending request that a newer one replaces.
    drop_request: Callable[[Request], Response] | None
    # Returns one message for several responses that are ready together.
    merge_responses: Callable[[list[Response]], Response] | None

    def __post_init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._responses: deque[_ResponseFuture[Response]] = deque()
        self._bytes_by_task: dict[asyncio.Task[None], int] = {}
        self._in_flight_bytes = 0
        self._pending: tuple[Request, _ResponseFuture[Response]] | None = None
        self._reader_event, self._writer_event = asyncio.Event(), asyncio.Event()
        self._is_closed = False

    async def process_requests(self, requests: AsyncIterator[Request]) -> AsyncGenerator[Response]:
        reader = asyncio.create_task(self._read_requests(requests))
        reader.add_done_callback(lambda _: self._writer_event.set())
        try:
            while self._responses or not reader.done():
                if not self._responses:
                    self._writer_event.clear()
                    await self._writer_event.wait()
                    continue
                await self._responses[0]
                response, byte_count = self._pop_ready_responses()
                yield response
                self.admission.add_unsent_bytes(self.context, -byte_count)
                self._start_pending_request()
            await reader
        finally:
            self._pending, self._is_closed = None, True
            self.admission.add_unsent_bytes(self.context, -self.context.unsent_bytes)
            for task in (reader, *self._bytes_by_task):
                task.cancel()

    def _pop_ready_responses(self) -> tuple[Response, int]:
        """Returns the next message, and the total size of the responses in it."""
        futures = self._responses
        response, byte_count = futures.popleft().result()
        group = [response]
        while self.merge_responses and futures and futures[0].done() and not futures[0].exception():
            if byte_count + futures[0].result()[1] > MAX_GROUP_BYTES:
                break
            response, response_bytes = futures.popleft().result()
            group.append(response)
            byte_count += response_bytes
        self._reader_event.set()
        if self.merge_responses and len(group) > 1:
            response = self.merge_responses(group)
        return response, byte_count

    async def _read_requests(self, requests: AsyncIterator[Request]) -> None:
        request_count = 0
        async for request in requests:
            self._responses.append(future := self._loop.create_future())
            self._writer_event.set()
            if self._pending and self.drop_request:
                self._set_response(self._pending[1], self.drop_request(self._pending[0]))
            self._pending = request, future
            del request  # An idle stream would otherwise retain its last message.
            self._start_pending_request()
            while len(self._responses) > MAX_UNSENT_RESPONSES or (
                self._pending and not self.drop_request
            ):
                self._reader_event.clear()
                await self._reader_event.wait()
            # Requests that have already arrived are read without suspending.
            if not (request_count := (request_count + 1) % _MAX_REQUESTS_PER_ITERATION):
                await asyncio.sleep(0)

    def _start_pending_request(self) -> None:
        if self._pending is None or not self._has_capacity():
            return
        (request, future), self._pending = self._pending, None
        self._reader_event.set()
        # An eager task is admitted before the next capacity check, of this stream or another.
        task = asyncio.Task(self._run_request(request, future), loop=self._loop, eager_start=True)
        task.add_done_callback(self._on_task_done)
        self._bytes_by_task[task] = self.get_byte_count(request)
        self._in_flight_bytes += self._bytes_by_task[task]

    def _has_capacity(self) -> bool:
        unsent_bytes, task_count = self.context.unsent_bytes, len(self._bytes_by_task)
        if unsent_bytes >= MAX_UNSENT_BYTES:
            return False
        # Each stream then holds one request or response, so slow readers cannot fill the queue.
        if (unsent_bytes or task_count) and self.admission.is_low_on_bytes:
            self.admission.reclaim_bytes()
            return False
        max_tasks = MAX_IN_FLIGHT_LIVE_REQUESTS if self.drop_request else MAX_IN_FLIGHT_REQUESTS
        # Streams would otherwise fill the queue together, and be rejected rather than throttled.
        return not task_count or (
            task_count < max_tasks
            and self._in_flight_bytes < MAX_IN_FLIGHT_BYTES
            and not self.admission.is_half_full
        )

    async def _run_request(self, request: Request, future: _ResponseFuture[Response]) -> None:
        try:
            self._set_response(future, await self.handle_request(request))
        except Exception as raised:
            error = sanitise_error(raised)
            if not (future.done() or self._is_closed):
                future.set_exception(error)

    def _set_response(self, future: _ResponseFuture[Response], response: Response) -> None:
        if not (future.cancelled() or self._is_closed):
            byte_count = response.ByteSize()
            self.admission.add_unsent_bytes(self.context, byte_count)
            future.set_result((response, byte_count))

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self._in_flight_bytes -= self._bytes_by_task.pop(task)
        self._start_pending_request()
