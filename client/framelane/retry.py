"""Retries with exponential backoff while the server is stopping, restarting or overloaded."""

from __future__ import annotations

import math
import random
import time
from collections.abc import Callable
from concurrent.futures import Future

import grpc

from framelane.connections import ConnectionPool, Rpc
from framelane.errors import FramelaneError
from framelane.waiting import Waiter

_INITIAL_BACKOFF_SECONDS = 0.01
_MAX_BACKOFF_SECONDS = 1.0


class RetryPolicy:
    """The deadline and backoff state that the requests of one `infer`, `map` or `stream` share."""

    def __init__(self, retry_seconds: float, timeout: float | None = None) -> None:
        self._retry_seconds = retry_seconds
        self.deadline = math.inf if timeout is None else time.monotonic() + timeout
        self.reset_backoff()

    def reset_backoff(self) -> None:
        """Restart the backoff and the `retry_seconds` period. Call this on any progress."""
        self._retry_deadline = math.inf
        self._backoff_seconds = _INITIAL_BACKOFF_SECONDS

    def get_remaining_timeout(self) -> float | None:
        return None if self.deadline == math.inf else max(self.deadline - time.monotonic(), 0)

    def get_next_delay(self) -> float | None:
        """Return the seconds to wait before the next attempt, or None to stop retrying."""
        now = time.monotonic()
        self._retry_deadline = min(self._retry_deadline, now + self._retry_seconds)
        if now >= self._retry_deadline:
            return None
        # Jitter prevents clients that failed together from retrying together.
        delay = random.uniform(0, self._backoff_seconds)
        self._backoff_seconds = min(2 * self._backoff_seconds, _MAX_BACKOFF_SECONDS)
        return max(min(delay, self.deadline - now), 0)

    async def wait_for_retry(self, waiter: Waiter) -> bool:
        """Sleep for the backoff delay. Return False if the retries are exhausted."""
        delay = self.get_next_delay()
        if delay is not None:
            await waiter.sleep(delay)
        return delay is not None


class RetryingCall:
    """A unary call. `serialize_request` runs for each attempt, possibly in another thread."""

    def __init__(
        self,
        connections: ConnectionPool,
        method: str,
        serialize_request: Callable[[], bytes],
        retry_policy: RetryPolicy,
    ) -> None:
        self._connections = connections
        self._method = method
        self._serialize_request = serialize_request
        self._retry_policy = retry_policy
        self._rpc_future: Future[Rpc] | None = None

    def start_attempt(self) -> None:
        """Start the first attempt in the background, ahead of `wait_for_response`."""
        self._rpc_future = self._connections.run_in_background(
            lambda: self._connections.start_call(
                self._method, self._serialize_request(), self._retry_policy.get_remaining_timeout()
            )
        )

    def is_done(self) -> bool:
        future = self._rpc_future
        return not future or (
            future.done() and (bool(future.exception()) or future.result().done())
        )

    def cancel(self) -> None:
        if self._rpc_future and not self._rpc_future.cancel():
            self._rpc_future.add_done_callback(
                lambda future: future.exception() or future.result().cancel()
            )

    async def wait_for_response(self, waiter: Waiter) -> bytes:
        previous_error: FramelaneError | None = None
        while True:
            try:
                response = await self._complete_attempt(waiter)
            except grpc.RpcError as error:
                converted_error = self._connections.convert_error(error)
                should_retry = self._connections.should_retry(error)
                # The RpcError is also the call object: a reference cycle would retain the request.
                error.__traceback__ = None
            else:
                self._connections.mark_connected()
                return response
            self._rpc_future = None
            if previous_error and converted_error.code is grpc.StatusCode.DEADLINE_EXCEEDED:
                raise FramelaneError(
                    f"{converted_error}; previous error: {previous_error}", converted_error.code
                )
            if not (should_retry and await self.wait_for_retry(waiter)):
                raise converted_error
            previous_error = converted_error

    async def wait_for_retry(self, waiter: Waiter) -> bool:
        self._rpc_future = None
        return await self._retry_policy.wait_for_retry(waiter)

    async def _complete_attempt(self, waiter: Waiter) -> bytes:
        if self._rpc_future:
            return await waiter.wait_for_result(await waiter.wait_for_result(self._rpc_future))
        timeout = self._retry_policy.get_remaining_timeout()
        return await waiter.call_method(
            self._connections, self._method, self._serialize_request(), timeout
        )
