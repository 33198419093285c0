"""Admission control for one front end. docs/reference/limits.md describes the rules."""

from __future__ import annotations

import time
from collections import OrderedDict, defaultdict

from framelane_server.common.config import MIB, Config
from framelane_server.common.errors import InvalidInputError, OverloadedError
from framelane_server.common.request import DEFAULT_PRIORITY
from framelane_server.frontend.call import CallContext
from framelane_server.frontend.quotas import MAX_HELD_TO_FREE_RATIO, ConnectionUsage
from framelane_server.frontend.stalls import StallTracker

# Also the most frames of one call that can be ahead of a later call.
MAX_IN_FLIGHT_FRAMES_PER_CALL = 128
# A queue of fewer frames is never overloaded, however slow its model is.
MIN_OVERLOAD_QUEUE_FRAMES = 1024
# An overloaded queue is limited to that length until it has rejected nothing for this long.
_COOLDOWN_SECONDS = 1.0
# Of the calls that a connection makes to overloaded queues, one in this many is still read.
_READ_SAMPLING_INTERVAL = 32
_MAX_TRACKED_CONNECTIONS = 4096
# A queue that holds less than this fraction of the limits may exceed them by the same fraction.
_SMALL_QUEUE_FRACTION = 1 / 16


class _AdmissionQueue:
    """The admitted calls of one model and priority."""

    def __init__(self) -> None:
        self.admission_times: OrderedDict[Reservation, float] = OrderedDict()
        # These count at most `MAX_IN_FLIGHT_FRAMES_PER_CALL` frames of each call.
        self.frame_count = self.byte_count = 0
        self.unread_frame_count = 0  # An estimate, for the calls that are being read.
        self._unread_expiry_time = self._cooldown_end_time = 0.0

    def add_unread_frames(self, frame_count: int) -> None:
        now = time.monotonic()
        if not self.unread_frame_count or now > self._unread_expiry_time:  # Some never arrive.
            self.unread_frame_count, self._unread_expiry_time = 0, now + _COOLDOWN_SECONDS
        self.unread_frame_count += frame_count

    def detect_overload(self, max_wait_seconds: float, extra_frames: int = 0) -> bool:
        """Returns whether the queue is overloaded, and if so restarts its cooldown."""
        if self.frame_count + extra_frames < MIN_OVERLOAD_QUEUE_FRAMES or not self.admission_times:
            return False
        now, oldest_time = time.monotonic(), next(iter(self.admission_times.values()))
        if now > self._cooldown_end_time and now - oldest_time < max_wait_seconds:
            return False
        self._cooldown_end_time = now + _COOLDOWN_SECONDS
        return True


class _ConnectionHistory:
    def __init__(self) -> None:
        self.last_frame_counts: dict[_AdmissionQueue, int] = {}  # Of the last call to each queue.
        self.rejection_count = 0


class Reservation:
    __slots__ = ("admission_time", "byte_count", "frame_count", "queue", "queue_bytes", "usage")

    def __init__(
        self, queue: _AdmissionQueue, frame_count: int, byte_count: int, usage: ConnectionUsage
    ) -> None:
        self.queue, self.usage, self.admission_time = queue, usage, time.monotonic()
        self.frame_count = frame_count
        self.byte_count = self.queue_bytes = byte_count  # The queue counts only frames in flight.
        if frame_count > MAX_IN_FLIGHT_FRAMES_PER_CALL or not frame_count:
            in_flight_count = min(frame_count, MAX_IN_FLIGHT_FRAMES_PER_CALL)
            self.queue_bytes = byte_count * in_flight_count // (frame_count or 1)


class AdmissionController:
    def __init__(self, config: Config, stalls: StallTracker) -> None:
        self._stalls = stalls
        self.request_count = self.frame_count = self._in_flight_frame_count = 0
        self.byte_count = 0  # Of admitted requests with their responses, and of unsent responses.
        self._max_frames = config.max_queued_frames
        self._max_bytes = config.max_queued_mib * MIB
        self._max_wait_seconds = config.max_queue_seconds
        self._queues: defaultdict[tuple[str, int], _AdmissionQueue] = defaultdict(_AdmissionQueue)
        self._connections: OrderedDict[str, _ConnectionHistory] = OrderedDict()
        self._unread_calls: dict[CallContext, tuple[_AdmissionQueue, int]] = {}
        self._overload_details = (
            f"the queue is full: requests have waited more than {config.max_queue_seconds:g} s "
            "(--max-queue-seconds); retry later"
        )

    @property
    def is_half_full(self) -> bool:
        return (
            2 * self._in_flight_frame_count >= MIN_OVERLOAD_QUEUE_FRAMES
            or 2 * self.frame_count >= self._max_frames
            or self.is_low_on_bytes
        )

    @property
    def is_low_on_bytes(self) -> bool:
        return 2 * self.byte_count >= self._max_bytes

    def add_unsent_bytes(self, context: CallContext, byte_count: int) -> None:
        """`byte_count` is positive when a response is ready, and negative once it is sent."""
        self.byte_count += byte_count
        context.unsent_bytes += byte_count
        context.usage.byte_count += byte_count
        context.usage.unsent_bytes += byte_count

    def reclaim_bytes(self) -> None:
        """Ends stalled calls. Call this when a request is rejected or delayed for lack of bytes."""
        self._stalls.reclaim_memory(tolerated_bytes=int(_SMALL_QUEUE_FRACTION * self._max_bytes))

    def check_frame_count(self, frame_count: int) -> None:
        """Rejects a request that could never be admitted."""
        if frame_count > self._max_frames:
            raise InvalidInputError(
                f"the request has {frame_count} images or regions; "
                f"the limit is {self._max_frames} (--max-queued-frames)"
            )

    def check_connection(self, context: CallContext) -> None:
        """Rejects an unread call if every queue that its connection has used is overloaded."""
        connection = self._connections.get(context.peer)
        if connection is None:
            return
        frame_counts, wait_seconds = connection.last_frame_counts, self._max_wait_seconds
        for queue in frame_counts:
            if not queue.detect_overload(wait_seconds, queue.unread_frame_count):
                break
        else:
            connection.rejection_count += 1
            if connection.rejection_count % _READ_SAMPLING_INTERVAL:
                raise OverloadedError(self._overload_details)
        if len(frame_counts) == 1:
            queue.add_unread_frames(frame_count := frame_counts[queue])
            self._unread_calls[context] = queue, frame_count

    def clear_unread_call(self, context: CallContext) -> None:
        if estimate := self._unread_calls.pop(context, None):
            queue, frame_count = estimate
            queue.unread_frame_count = max(0, queue.unread_frame_count - frame_count)

    def admit_request(
        self,
        context: CallContext,
        model_name: str,
        priority: int,
        frame_count: int,
        byte_count: int,
    ) -> Reservation:
        """Reserves capacity until `release`. `byte_count` includes the response."""
        if frame_count > self._max_frames or byte_count > self._max_bytes:
            self.check_frame_count(frame_count)
            self._check_byte_count(byte_count)
        queue = self._queues[model_name, min(priority, DEFAULT_PRIORITY + 1)]
        if not context.is_streaming:  # A stream is throttled instead.
            self.clear_unread_call(context)
            self._record_queue(context.peer, queue, frame_count)
            if queue.detect_overload(self._max_wait_seconds):
                raise OverloadedError(self._overload_details)
        usage, free_bytes = context.usage, self._max_bytes - self.byte_count
        is_full = self.frame_count + frame_count > self._max_frames or byte_count > free_bytes
        if is_full and not self._may_exceed_limits(priority, queue, frame_count, byte_count):
            if byte_count > free_bytes:
                self.reclaim_bytes()
            raise OverloadedError(
                f"the queue is full, with {self.frame_count} of {self._max_frames} frames "
                f"and {self.byte_count // MIB} of {self._max_bytes // MIB} MiB; retry later"
            )
        # A connection that holds nothing is within its quota, whatever it requests. A proxy's
        # connection carries many clients, so a small queue is exempt too.
        is_over_quota = usage.byte_count and usage.byte_count >= MAX_HELD_TO_FREE_RATIO * free_bytes
        if is_over_quota and not self._is_small(
            queue, frame_count, byte_count + usage.unsent_bytes
        ):
            self.reclaim_bytes()
            raise OverloadedError(
                f"the queue is full: this connection holds its quota, {usage.byte_count // MIB} "
                f"of {self._max_bytes // MIB} MiB (--max-queued-mib); retry later"
            )
        reservation = Reservation(queue, frame_count, byte_count, usage)
        queue.admission_times[reservation] = reservation.admission_time
        self._add_counts(reservation, 1, frame_count, byte_count, reservation.queue_bytes)
        return reservation

    def extend_reservation(self, reservation: Reservation, byte_count: int) -> None:
        """Adds the bytes of a frame's rasters, which are known only once its header is parsed."""
        self._check_byte_count(reservation.byte_count + byte_count)
        if self.byte_count + byte_count > self._max_bytes:
            self.reclaim_bytes()
            raise OverloadedError(
                f"the queue is full, with {self.byte_count // MIB} of "
                f"{self._max_bytes // MIB} MiB (--max-queued-mib); retry later"
            )
        reservation.byte_count += byte_count
        reservation.queue_bytes += byte_count
        self._add_counts(reservation, 0, 0, byte_count, byte_count)

    def _check_byte_count(self, byte_count: int) -> None:
        if byte_count > self._max_bytes:
            raise InvalidInputError(
                f"the request and its response take {byte_count} bytes; "
                f"the limit is {self._max_bytes // MIB} MiB (--max-queued-mib)"
            )

    def release(self, reservation: Reservation) -> None:
        del reservation.queue.admission_times[reservation]
        frame_count, byte_count = reservation.frame_count, reservation.byte_count
        self._add_counts(reservation, -1, -frame_count, -byte_count, -reservation.queue_bytes)

    def _get_utilisation(self, frame_count: int, byte_count: int) -> float:
        return max(frame_count / self._max_frames, byte_count / self._max_bytes)

    def _is_small(self, queue: _AdmissionQueue, extra_frames: int, extra_bytes: int) -> bool:
        counts = queue.frame_count + extra_frames, queue.byte_count + extra_bytes
        return self._get_utilisation(*counts) <= _SMALL_QUEUE_FRACTION

    def _may_exceed_limits(
        self, priority: int, queue: _AdmissionQueue, frame_count: int, byte_count: int
    ) -> bool:
        """Prevents one busy model, or one huge request, from starving all others."""
        counts = self.frame_count + frame_count, self.byte_count + byte_count
        excess = self._get_utilisation(*counts) - 1
        if priority < DEFAULT_PRIORITY:
            return excess <= 2 * _SMALL_QUEUE_FRACTION
        return excess <= _SMALL_QUEUE_FRACTION and self._is_small(queue, frame_count, byte_count)

    def _add_counts(
        self,
        reservation: Reservation,
        request_count: int,
        frame_count: int,
        byte_count: int,
        queue_bytes: int,
    ) -> None:
        """Each argument is negative on release."""
        queue, in_flight_count = reservation.queue, frame_count
        if reservation.frame_count > MAX_IN_FLIGHT_FRAMES_PER_CALL:
            in_flight_count = request_count * MAX_IN_FLIGHT_FRAMES_PER_CALL
        queue.frame_count += in_flight_count
        queue.byte_count += queue_bytes
        self._in_flight_frame_count += in_flight_count
        self.request_count += request_count
        self.frame_count += frame_count
        self.byte_count += byte_count
        reservation.usage.byte_count += byte_count

    def _record_queue(self, peer: str, queue: _AdmissionQueue, frame_count: int) -> None:
        if (connection := self._connections.get(peer)) is None:
            if not peer:
                return
            connection = self._connections[peer] = _ConnectionHistory()
            if len(self._connections) > _MAX_TRACKED_CONNECTIONS:
                self._connections.popitem(last=False)
        connection.last_frame_counts[queue] = min(frame_count, MAX_IN_FLIGHT_FRAMES_PER_CALL)
