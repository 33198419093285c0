"""A stream of frames: one thread reads the caller's frames, and a gRPC thread sends them.

Frames that are read during one send share the next message. Each frame is retained until its
result arrives, so a new call can resume after one that fails.
"""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import grpc

from framelane.batching import IMAGES_PER_REQUEST
from framelane.connections import ConnectionPool
from framelane.encoding import (
    Parts,
    count_bytes,
    create_error_result,
    encode_field,
    encode_image_field,
)
from framelane.errors import FramelaneError, has_retryable_error
from framelane.frames import Image
from framelane.pipelining import MAX_BYTES_IN_FLIGHT
from framelane.results import StreamResult
from framelane.retry import RetryPolicy
from framelane_proto.v1 import vision_pb2 as pb

type Frame = Image | tuple[Any, Image]

# Flow control counts bytes, so by itself it would allow thousands of small frames in flight.
MAX_FRAMES_IN_FLIGHT = 256
# Frames share a message only below the smallest possible --max-request-mib.
_MAX_GROUP_BYTES = 2**20 - 2**16


@dataclass(slots=True)
class _PendingFrame:
    id: Any  # Never sent, since results arrive in order, so it may be any object.
    parts: Parts  # The field `image`, whose number StreamRequest and StreamFrame share.
    byte_count: int
    result: StreamResult | None  # Set for a frame that must not be sent.


class _Attempt:
    """One call, and the frames that it has yet to send."""

    def __init__(self, frames: Iterable[_PendingFrame]) -> None:
        self.call: Any = None
        self.has_ended = False
        self.responses: deque[pb.StreamResponse] = deque()
        # A server that ignores `frames` would misalign the results, so this is 1 until the server
        # has grouped its own responses.
        self.max_frames_per_message = 1
        self.unsent_frames: deque[_PendingFrame] = deque()
        self.unsent_bytes = 0
        for frame in frames:
            self.add_frame(frame)

    def add_frame(self, frame: _PendingFrame) -> None:
        if frame.result is None:
            self.unsent_frames.append(frame)
            self.unsent_bytes += frame.byte_count

    def has_full_message(self) -> bool:
        return (
            len(self.unsent_frames) >= self.max_frames_per_message
            or self.unsent_bytes >= _MAX_GROUP_BYTES
        )

    def pop_message_frames(self) -> list[_PendingFrame]:
        frames = [self.unsent_frames.popleft()]
        byte_count = frames[0].byte_count
        while (
            self.unsent_frames
            and len(frames) < self.max_frames_per_message
            and byte_count + self.unsent_frames[0].byte_count <= _MAX_GROUP_BYTES
        ):
            frames.append(self.unsent_frames.popleft())
            byte_count += frames[-1].byte_count
        self.unsent_bytes -= byte_count
        return frames


class Stream:
    def __init__(
        self,
        connections: ConnectionPool,
        frames: Iterable[Frame],
        header: pb.StreamRequest,
        retry_policy: RetryPolicy,
    ) -> None:
        self._connections = connections
        self._frames: Iterator[tuple[int, Frame]] = enumerate(frames)
        self._header = header
        self._drop_stale = header.drop_stale
        self._retry_policy = retry_policy
        # The lock guards everything below. Each thread waits on its own condition.
        self._lock = threading.RLock()
        self._can_read = threading.Condition(self._lock)
        self._can_send = threading.Condition(self._lock)
        self._can_receive = threading.Condition(self._lock)
        self._attempt = _Attempt(())
        self._pending_frames: deque[_PendingFrame] = deque()
        self._pending_bytes = 0
        self._yielded_count = 0  # Results that the caller's loop may not have reached yet.
        self._is_exhausted = False
        self._is_closed = False
        self._iterator_error: BaseException | None = None

    def iterate_result_groups(self) -> Generator[list[StreamResult]]:
        """Yield the results in order, in non-empty lists of those that are ready together."""
        try:
            threading.Thread(target=self._read_frames, name="framelane-reader", daemon=True).start()
            while self._start_attempt():
                delay = yield from self._read_results(self._attempt)
                if delay is None:
                    break
                self._end_attempt(self._attempt)
                with self._lock:
                    self._can_receive.wait_for(lambda: self._is_closed, delay)
            if self._iterator_error is not None:
                raise self._iterator_error
        finally:
            self.close()

    def close(self) -> None:
        """Cancel the call. Thread-safe."""
        with self._lock:
            self._is_closed = True
            # Release the caller's iterator, even if gRPC still references this object.
            self._frames = enumerate(())
        self._end_attempt(self._attempt)

    def _start_attempt(self) -> bool:
        """Start a call from the oldest pending frame. Return False if the stream is closed."""
        with self._lock:
            if self._is_closed:
                return False
            should_drop = self._drop_stale and self._attempt.has_ended
            for frame in list(self._pending_frames)[:-1] if should_drop else ():
                dropped_result = create_error_result(
                    "dropped: a newer frame arrived before the stream reconnected", "ABORTED"
                )
                frame.result = frame.result or StreamResult(dropped_result, frame.id, dropped=True)
            attempt = self._attempt = _Attempt(self._pending_frames)
            attempt.call = self._connections.call_method(
                "InferStream", self._iterate_requests(attempt, self._header.SerializeToString())
            )
            self._can_read.notify()
        # Notify the receiver if the call ends while the caller's iterator is blocked.
        if not attempt.call.add_callback(lambda: self._end_attempt(attempt, cancel=False)):
            self._end_attempt(attempt, cancel=False)
        return True

    def _end_attempt(self, attempt: _Attempt, *, cancel: bool = True) -> None:
        with self._lock:
            attempt.has_ended = True
            for condition in self._can_read, self._can_send, self._can_receive:
                condition.notify_all()
            call = attempt.call
        if cancel and call is not None:
            call.cancel()

    def _read_results(self, attempt: _Attempt) -> Generator[list[StreamResult], None, float | None]:
        """Yield results. Return the delay before the next attempt, or None at the stream's end."""
        while True:
            with self._lock:
                self._can_receive.wait_for(
                    lambda: self._pending_frames or self._is_exhausted or attempt.has_ended
                )
                frame = self._pending_frames[0] if self._pending_frames else None
                is_complete = frame is None and self._is_exhausted
            if is_complete:
                with contextlib.suppress(grpc.RpcError):
                    next(attempt.call, None)  # Let the server record the call as OK, not CANCELLED.
                return None
            if frame is None:
                self._retry_policy.reset_backoff()  # No frame is pending, so none was delayed.
            needs_response = not (attempt.responses or (frame and frame.result))
            if needs_response and (delay := self._receive_responses(attempt)) is not None:
                return delay
            results, delay = self._pop_results(attempt)
            if results:
                yield results
                with self._lock:
                    self._yielded_count = 0
                    self._notify_reader()
            if delay is not None:
                return delay

    def _pop_results(self, attempt: _Attempt) -> tuple[list[StreamResult], float | None]:
        """Return the results that are ready, and a delay if the next frame must be retried."""
        results, delay = [], None
        with self._lock:
            while self._pending_frames:
                frame = self._pending_frames[0]
                if (result := frame.result) is None:
                    if not attempt.responses:
                        break
                    response = attempt.responses.popleft()
                    if not has_retryable_error(message := response.result):
                        self._retry_policy.reset_backoff()
                    elif (delay := self._retry_policy.get_next_delay()) is not None:
                        break
                    result = StreamResult(
                        message, frame.id, response.version, dropped=response.dropped
                    )
                    if self._header.track:
                        self._record_track_ids(message)
                results.append(result)
                self._pending_bytes -= self._pending_frames.popleft().byte_count
            self._yielded_count = len(results)
        return results, delay

    def _record_track_ids(self, result: pb.Result) -> None:
        """A later call must not reuse the ids for other objects."""
        ids = (d.track_id for prediction in result.predictions for d in prediction.detections)
        self._header.first_track_id = max(self._header.first_track_id, max(ids, default=0) + 1)

    def _receive_responses(self, attempt: _Attempt) -> float | None:
        """Receive one message or, if the call has ended, return the delay before the next call."""
        try:
            response = pb.StreamResponse.FromString(next(attempt.call))
        except StopIteration:
            message = f"{self._connections.address} ended the stream early"
            converted_error = FramelaneError(message, grpc.StatusCode.UNAVAILABLE)
            should_retry = True
        except grpc.RpcError as error:
            converted_error = self._connections.convert_error(error)
            should_retry = self._connections.should_retry(error)
        else:
            self._connections.mark_connected()
            grouped_responses = response.responses[:]
            attempt.responses += grouped_responses or [response]
            if grouped_responses and not self._drop_stale:  # Queued live frames would be stale.
                attempt.max_frames_per_message = IMAGES_PER_REQUEST
            return None
        if not should_retry or (delay := self._retry_policy.get_next_delay()) is None:
            raise converted_error
        return delay

    def _iterate_requests(self, attempt: _Attempt, header: bytes) -> Iterator[bytes]:
        """Runs in a gRPC thread."""
        parts: Parts = [header]
        while True:
            with self._lock:
                self._can_send.wait_for(
                    lambda: attempt.has_ended or attempt.unsent_frames or self._is_exhausted
                )
                if attempt.has_ended or not attempt.unsent_frames:
                    return
                frames = attempt.pop_message_frames()
                self._notify_reader()
            if len(frames) == 1:
                parts += frames[0].parts
            else:
                for frame in frames:
                    parts += encode_field(pb.StreamRequest.FRAMES_FIELD_NUMBER, frame.parts)
            yield b"".join(parts)
            parts = []

    def _read_frames(self) -> None:
        """Runs in the reader thread."""
        try:
            while self._wait_for_capacity() and (item := next(self._frames, None)):
                frame = _encode_frame(*item)
                with self._lock:
                    self._pending_frames.append(frame)
                    self._pending_bytes += frame.byte_count
                    self._attempt.add_frame(frame)
                    self._can_send.notify_all()
                    self._can_receive.notify()
        except BaseException as error:  # The receiver raises it after the preceding results.
            self._iterator_error = error
        with self._lock:
            self._is_exhausted = True
            self._can_send.notify_all()
            self._can_receive.notify()

    def _count_free_slots(self) -> int:
        return MAX_FRAMES_IN_FLIGHT - len(self._pending_frames) - self._yielded_count

    def _notify_reader(self) -> None:
        """With one free slot at a time, a busy server would get one frame in each message."""
        if self._count_free_slots() >= self._attempt.max_frames_per_message:
            self._can_read.notify()

    def _wait_for_capacity(self) -> bool:
        """Return False if the stream is closed."""
        with self._lock:
            while not self._is_closed and (
                self._count_free_slots() <= 0
                or self._pending_bytes >= MAX_BYTES_IN_FLIGHT
                or self._attempt.has_full_message()
            ):
                self._can_read.wait()
            return not self._is_closed


def _encode_frame(index: int, frame: Frame) -> _PendingFrame:
    frame_id, image = frame if isinstance(frame, tuple) and len(frame) == 2 else (index, frame)
    parts = encode_image_field(image, pb.StreamRequest.IMAGE_FIELD_NUMBER)
    if isinstance(parts, pb.Result):
        return _PendingFrame(frame_id, [], 0, StreamResult(parts, frame_id))
    if not isinstance(image, (bytes, str)):
        parts = [b"".join(parts)]  # This copy lets the caller reuse its buffer.
    return _PendingFrame(frame_id, parts, count_bytes(parts), None)
