"""Sends a video's packets through `InferVideo`, and resumes after a failure of the server."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any

import grpc

from framelane.connections import ConnectionPool
from framelane.errors import FramelaneError, has_retryable_error
from framelane.results import Result
from framelane.retry import RetryPolicy
from framelane_proto.v1 import vision_pb2 as pb

if TYPE_CHECKING:
    from framelane.video_source import VideoSource

_MIB = 1 << 20
_MAX_MESSAGE_BYTES = _MIB // 4
_PACKET_OVERHEAD_BYTES = 1024
# A camera cannot pause, so it is read further ahead of the server than a file is.
_MAX_UNSENT_FILE_BYTES, _MAX_UNSENT_LIVE_BYTES = _MIB, 32 * _MIB
_MAX_RETAINED_BYTES = 256 * _MIB  # With keyframes further apart, a stream may be unable to resume.


class VideoResult(Result):
    """The result for one frame of a video. A dropped or corrupt frame has an error."""

    __slots__ = ("dropped", "frame_index", "timestamp")

    def __init__(self, message: pb.VideoResult, timestamp: float) -> None:
        super().__init__(message.result, message.version or None)
        self.frame_index: int = message.frame_index
        self.timestamp = timestamp  # In seconds.
        self.dropped: bool = message.dropped

    def to_dict(self) -> dict[str, Any]:
        position = {"frame_index": self.frame_index, "timestamp": self.timestamp}
        return position | ({"dropped": True} if self.dropped else {}) | super().to_dict()

    def __repr__(self) -> str:
        position = f"frame_index={self.frame_index}, timestamp={self.timestamp:.3f}"
        return f"VideoResult({position}, {self._format_summary()})"


class _Segment:
    """The packets that share one description, such as those of one connection to a camera."""

    def __init__(self, description: pb.VideoOptions) -> None:
        self.description = description
        self.sent: deque[pb.VideoPacket] = deque()  # From the keyframe that a new call starts at.
        self.unsent: deque[pb.VideoPacket] = deque()
        self.keyframe_timestamps: deque[int] = deque()  # Of those in `sent`, except its first.
        self.sent_bytes = 0
        self.can_resume = True
        self.is_complete = False
        self.last_result_pts: int | None = None


class VideoStream:
    """One thread demuxes, gRPC's sends, and the caller's receives."""

    def __init__(
        self,
        connections: ConnectionPool,
        source: VideoSource,
        options: pb.VideoOptions,
        drop_stale: bool | None,
        retry_policy: RetryPolicy,
    ) -> None:
        self.source = source
        # Receives each item of `source`, in the demuxing thread.
        self.on_item: Callable[[pb.VideoOptions | pb.VideoPacket], None] | None = None
        self._connections, self._retry_policy = connections, retry_policy
        self._options, self._drop_stale = options, drop_stale
        self._condition = threading.Condition()
        self._segments: deque[_Segment] = deque()
        self._unsent_bytes = 0
        self._call: Any = None
        self._attempt_index = 0
        self._is_closed = self._has_source_ended = False
        self._source_error: BaseException | None = None

    def close(self) -> None:
        self.source.stop()
        with self._condition:
            self._is_closed = True
            self._end_attempt()

    def iterate_result_groups(self) -> Generator[list[VideoResult]]:
        threading.Thread(target=self._read_source, name="framelane-demuxer", daemon=True).start()
        while True:
            with self._condition:
                self._condition.wait_for(
                    lambda: self._segments or self._has_source_ended or self._is_closed
                )
                if self._is_closed or not self._segments:
                    break
            yield from self._run_segment(self._segments[0])
            self._segments.popleft()
        if self._source_error and not self._is_closed:
            raise self._source_error

    def _read_source(self) -> None:
        try:
            with contextlib.closing(self.source.iterate_items()) as items:
                for item in items:
                    if item is not None and self.on_item:
                        self.on_item(item)
                    with self._condition:
                        self._add_item(item)
                        self._condition.notify_all()
                        self._condition.wait_for(self._can_read)
                        if self._is_closed:
                            return
        except BaseException as error:
            self._source_error = error
        finally:
            with self._condition:
                self._add_item(None)
                self._has_source_ended = True
                self._condition.notify_all()

    def _can_read(self) -> bool:
        max_bytes = _MAX_UNSENT_LIVE_BYTES if self.source.is_live else _MAX_UNSENT_FILE_BYTES
        return self._unsent_bytes < max_bytes or self._is_closed

    def _add_item(self, item: pb.VideoOptions | pb.VideoPacket | None) -> None:
        if isinstance(item, pb.VideoPacket):
            if self._options.keyframes_only and not item.keyframe:  # The server only counts it.
                dts = item.dts if item.HasField("dts") else None
                item = pb.VideoPacket(pts=item.pts, dts=dts, discard=item.discard)
            self._newest_segment.unsent.append(item)
            self._unsent_bytes += _measure_packet(item)
        elif item is not None:
            self._newest_segment: _Segment = _Segment(item)
            self._segments.append(self._newest_segment)
        elif self._segments:
            self._newest_segment.is_complete = True

    def _run_segment(self, segment: _Segment) -> Iterator[list[VideoResult]]:
        while True:
            try:
                error = yield from self._run_attempt(segment)
                if error is None:
                    return
                should_retry = True
            except grpc.RpcError as rpc_error:
                error = self._connections.convert_error(rpc_error)
                should_retry = self._connections.should_retry(rpc_error)
            finally:
                with self._condition:
                    self._end_attempt()
            if self._is_closed:
                return
            can_resume = segment.can_resume or self.source.is_live
            delay = self._retry_policy.get_next_delay() if should_retry and can_resume else None
            if delay is None:
                raise error
            with self._condition:
                self._condition.wait_for(lambda: self._is_closed, delay)
                self._rewind_segment(segment)

    def _run_attempt(
        self, segment: _Segment
    ) -> Generator[list[VideoResult], None, FramelaneError | None]:
        """Return a frame's error if another attempt may succeed."""
        options = pb.VideoOptions()
        options.CopyFrom(segment.description)
        options.MergeFrom(self._options)
        options.drop_stale = self.source.is_live if self._drop_stale is None else self._drop_stale
        with self._condition:
            if self._is_closed:
                return None
            requests = self._iterate_requests(segment, options, self._attempt_index)
            timeout = self._retry_policy.get_remaining_timeout()
            call = self._call = self._connections.call_method("InferVideo", requests, timeout)
        numerator, denominator = options.time_base_numerator, options.time_base_denominator
        for data in call:
            self._connections.mark_connected()
            all_frames = pb.VideoResponse.FromString(data).frames
            frames = list(
                itertools.takewhile(lambda f: not has_retryable_error(f.result), all_frames)
            )
            if frames:
                self._record_progress(segment, frames)
                yield [VideoResult(f, f.pts * numerator / denominator) for f in frames]
            if len(frames) < len(all_frames):
                message = all_frames[len(frames)].result.error.message
                return FramelaneError(message, grpc.StatusCode.UNAVAILABLE)
        return None

    def _end_attempt(self) -> None:
        if self._call:
            self._call.cancel()
        self._call, self._attempt_index = None, self._attempt_index + 1
        self._condition.notify_all()

    def _iterate_requests(
        self, segment: _Segment, options: pb.VideoOptions, attempt_index: int
    ) -> Iterator[bytes]:
        yield pb.VideoRequest(options=options).SerializeToString()
        while True:
            with self._condition:
                self._condition.wait_for(
                    lambda: (
                        segment.unsent
                        or segment.is_complete
                        or attempt_index != self._attempt_index
                    )
                )
                if attempt_index != self._attempt_index or not segment.unsent:
                    return
                packets = self._pop_unsent_packets(segment)
                self._condition.notify_all()
            yield pb.VideoRequest(packets=packets).SerializeToString()

    def _pop_unsent_packets(self, segment: _Segment) -> list[pb.VideoPacket]:
        packets, byte_count = [], 0
        while segment.unsent and byte_count < _MAX_MESSAGE_BYTES:
            packets.append(packet := segment.unsent.popleft())
            byte_count += _measure_packet(packet)
            if packet.keyframe and (segment.sent or not segment.can_resume):
                segment.keyframe_timestamps.append(packet.pts)
            segment.sent.append(packet)
        self._unsent_bytes -= byte_count
        segment.sent_bytes += byte_count
        while segment.sent_bytes > _MAX_RETAINED_BYTES:
            segment.sent_bytes -= _measure_packet(segment.sent.popleft())
            segment.can_resume = False
        return packets

    def _record_progress(self, segment: _Segment, frames: list[pb.VideoResult]) -> None:
        self._retry_policy.reset_backoff()
        options, last_pts = self._options, frames[-1].pts
        options.first_frame_index, segment.last_result_pts = frames[-1].frame_index + 1, last_pts
        if options.track:
            results = (p for frame in frames for p in frame.result.predictions)
            last_id = max((d.track_id for p in results for d in p.detections), default=0)
            options.first_track_id = max(options.first_track_id, last_id + 1)
        with self._condition:
            sent, timestamps = segment.sent, segment.keyframe_timestamps
            while timestamps and timestamps[0] <= last_pts:
                pts = timestamps.popleft()
                starts = (
                    i for i, packet in enumerate(sent) if packet.keyframe and packet.pts == pts
                )
                if (start := next(starts, None)) is not None:
                    segment.sent_bytes -= sum(_measure_packet(sent.popleft()) for _ in range(start))
                    segment.can_resume = True

    def _rewind_segment(self, segment: _Segment) -> None:
        """Frames that have had their result are sent again only as references."""
        for packet in segment.sent:
            if segment.last_result_pts is not None and packet.pts <= segment.last_result_pts:
                packet.discard = True
        segment.unsent.extendleft(reversed(segment.sent))
        segment.sent.clear()
        segment.keyframe_timestamps.clear()
        self._unsent_bytes += segment.sent_bytes
        segment.sent_bytes = 0


def _measure_packet(packet: pb.VideoPacket) -> int:
    return len(packet.data) + _PACKET_OVERHEAD_BYTES
