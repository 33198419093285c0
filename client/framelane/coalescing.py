"""Merges concurrent single-image calls that have equal options into shared requests.

No call waits for another to arrive, or for a response. A request accepts images until the sender
thread is free to send it, so requests grow only while the client is the bottleneck.
"""

from __future__ import annotations

import functools
import math
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import grpc

from framelane.batching import BYTES_PER_REQUEST, IMAGES_PER_REQUEST, Batch, get_checked_results
from framelane.connections import ConnectionPool, Rpc
from framelane.encoding import Parts, count_bytes
from framelane.errors import create_timeout_error, has_retryable_error
from framelane.pipelining import RequestPipeline
from framelane.results import Result
from framelane.retry import RetryPolicy
from framelane.waiting import Event, Waiter
from framelane_proto.v1 import vision_pb2 as pb

# A larger image gains nothing from sharing a request, and would delay the others.
MAX_SHARED_IMAGE_BYTES = 2**20


class _SharedRequest:
    """The coalescer's lock guards the attributes until `completed` is set."""

    def __init__(self, header: bytes) -> None:
        self.header = header
        self.images: dict[object, Parts] = {}  # By call, while that call is waiting.
        self.byte_count = 0
        self.deadline = -math.inf  # The latest of the calls' deadlines.
        self.rpc: Rpc | None = None
        self.completed = Event()
        self.results: dict[object, pb.Result] = {}
        self.version = 0
        self.error: Exception | None = None


class RequestCoalescer:
    """Thread-safe. Only a call's first attempt is shared, so retries stay independent."""

    def __init__(self, connections: ConnectionPool) -> None:
        self._connections = connections
        self._executor = ThreadPoolExecutor(1, "framelane-coalescer")
        self._lock = threading.Lock()
        self._open_requests: dict[bytes, _SharedRequest] = {}  # By header.
        self._active_calls: set[object] = set()

    def close(self) -> None:
        self._executor.shutdown(wait=False)

    async def infer_image(
        self, waiter: Waiter, header: bytes, parts: Parts, retry_policy: RetryPolicy
    ) -> Result:
        """`header` is a serialised InferRequest without images, and `parts` is one image field."""
        byte_count = count_bytes(parts)
        self._active_calls.add(call := object())
        try:
            # While there is a connection for each call, the caller's own thread is faster.
            if (
                len(self._active_calls) > len(self._connections)
                and byte_count <= MAX_SHARED_IMAGE_BYTES
            ):
                parts = list(map(bytes, parts))  # The request may outlive this call.
                request = self._join_request(call, header, parts, byte_count, retry_policy.deadline)
                if request and (
                    result := await self._wait_for_result(waiter, request, call, retry_policy)
                ):
                    return result
            batches = _iterate_single_batch(header, parts, byte_count)
            pipeline = RequestPipeline(self._connections, batches, retry_policy)
            try:
                return (await pipeline.get_next_results(waiter))[0]
            finally:
                pipeline.close()
        finally:
            self._active_calls.remove(call)

    def _join_request(
        self, call: object, header: bytes, parts: Parts, byte_count: int, deadline: float
    ) -> _SharedRequest | None:
        """Return None if the sender has shut down, with the client or with the main thread."""
        with self._lock:
            request = self._open_requests.get(header)
            if (
                request is None
                or len(request.images) >= IMAGES_PER_REQUEST
                or request.byte_count >= BYTES_PER_REQUEST
            ):
                request = _SharedRequest(header)
                try:
                    self._executor.submit(self._send_request, request)
                except RuntimeError:
                    return None
                self._open_requests[header] = request
            request.images[call] = parts
            request.byte_count += byte_count
            request.deadline = max(request.deadline, deadline)
        return request

    async def _wait_for_result(
        self, waiter: Waiter, request: _SharedRequest, call: object, retry_policy: RetryPolicy
    ) -> Result | None:
        """Return None if the image must be sent again, alone."""
        try:
            if not await waiter.wait_for_event(
                request.completed, retry_policy.get_remaining_timeout()
            ):
                raise create_timeout_error(self._connections.address)
        except BaseException:
            self._leave_request(request, call)
            raise
        if request.error is None:
            message = request.results[call]
            if has_retryable_error(message) and await retry_policy.wait_for_retry(waiter):
                return None
            return Result(message, request.version)
        if (
            isinstance(request.error, grpc.RpcError)
            and self._connections.should_retry(request.error)
            and not await retry_policy.wait_for_retry(waiter)
        ):
            raise self._connections.convert_error(request.error)
        return None  # Another call's image may have caused the error.

    def _leave_request(self, request: _SharedRequest, call: object) -> None:
        with self._lock:
            del request.images[call]
            abandoned_rpc = None if request.images else request.rpc
        if abandoned_rpc:
            abandoned_rpc.cancel()

    def _send_request(self, request: _SharedRequest) -> None:
        with self._lock:
            if self._open_requests.get(request.header) is request:
                del self._open_requests[request.header]
            images = request.images.copy()
        if not images:
            return
        try:
            data = b"".join([request.header, *chain.from_iterable(images.values())])
            timeout = None if request.deadline == math.inf else request.deadline - time.monotonic()
            rpc = self._connections.start_call("Infer", data, timeout)
        except Exception as error:
            request.error = error
            request.completed.set()
            return
        with self._lock:
            request.rpc = rpc
            is_abandoned = not request.images
        if is_abandoned:
            rpc.cancel()
        else:
            rpc.add_done_callback(functools.partial(self._complete_request, request, [*images]))

    def _complete_request(self, request: _SharedRequest, calls: list[object], rpc: Rpc) -> None:
        try:
            response = pb.InferResponse.FromString(rpc.result())
            self._connections.mark_connected()
            results = get_checked_results(response, len(calls))
            request.results = dict(zip(calls, results, strict=True))
            request.version = response.version
        except Exception as error:
            request.error = error.with_traceback(None)
        finally:
            request.completed.set()


def _iterate_single_batch(header: bytes, parts: Parts, byte_count: int) -> Iterator[Batch]:
    batch = Batch(header)
    batch.add_image(parts, byte_count)
    batch.is_last = True
    return iter([batch])
