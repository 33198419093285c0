"""Keeps several requests in flight, and returns their results in order."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Iterator

from framelane.batching import Batch
from framelane.connections import ConnectionPool
from framelane.errors import FramelaneError, is_too_large
from framelane.results import Result
from framelane.retry import RetryingCall, RetryPolicy
from framelane.waiting import Waiter
from framelane_proto.v1 import vision_pb2 as pb

# The limits for one call of `infer`, `map` or `stream`.
REQUESTS_PER_CONNECTION = 4
MAX_BYTES_IN_FLIGHT = 128 * 2**20


@functools.cache
def _raise_malloc_thresholds() -> None:
    """Free one large block, which raises glibc's mmap and trim thresholds: see mallopt(3).

    Otherwise each request's pages are faulted in again, which doubles the time to send it.
    """
    bytes(30 * 2**20)


class RequestPipeline:
    """Only the oldest request is retried, so rejections also apply backpressure."""

    def __init__(
        self, connections: ConnectionPool, batches: Iterator[Batch], retry_policy: RetryPolicy
    ) -> None:
        _raise_malloc_thresholds()
        self._connections = connections
        self._batches = batches
        self._retry_policy = retry_policy
        self._in_flight: deque[tuple[Batch, RetryingCall]] = deque()
        self._bytes_in_flight = 0
        self._last_response_bytes = 0  # Predicts the others: a depth map is larger than its file.
        self._is_exhausted = False
        self._iterator_error: Exception | None = None

    async def get_next_results(self, waiter: Waiter) -> list[Result]:
        """Return the oldest batch's results, or an empty list after the last batch."""
        while not self._is_exhausted and self._should_send():
            await self._send_next_batch(waiter)
        if not self._in_flight:
            if self._iterator_error:
                raise self._iterator_error
            return []
        batch, call = self._in_flight[0]
        while batch.pending_images:
            try:
                response = await call.wait_for_response(waiter)
            except FramelaneError as error:
                if len(batch.pending_images) > 1 or not is_too_large(str(error)):
                    raise
                batch.fail_pending_images(f"too large for the server's --max-request-mib ({error})")
                break
            self._last_response_bytes = len(response)
            if batch.apply_response(pb.InferResponse.FromString(response)):
                self._retry_policy.reset_backoff()
            if batch.pending_images and not await call.wait_for_retry(waiter):
                break
        self._in_flight.popleft()
        self._bytes_in_flight -= batch.byte_count
        return batch.get_results()

    def close(self) -> None:
        for batch, call in self._in_flight:
            call.cancel()
            # A remaining memoryview would prevent the caller from resizing or closing its buffer.
            batch.pending_images = {}

    def _should_send(self) -> bool:
        response_bytes = len(self._in_flight) * self._last_response_bytes
        return not self._in_flight or (
            len(self._in_flight) < REQUESTS_PER_CONNECTION * len(self._connections)
            and self._bytes_in_flight + response_bytes < MAX_BYTES_IN_FLIGHT
            and not self._in_flight[0][1].is_done()
        )

    async def _send_next_batch(self, waiter: Waiter) -> None:
        try:
            batch = await waiter.read_next_item(self._batches)
        except Exception as error:
            batch, self._iterator_error = None, error
        self._is_exhausted = batch is None or batch.is_last
        if batch is not None:
            call = RetryingCall(
                self._connections, "Infer", batch.serialize_request, self._retry_policy
            )
            if batch.pending_images and (self._in_flight or not batch.is_last):
                call.start_attempt()
            self._in_flight.append((batch, call))
            self._bytes_in_flight += batch.byte_count
