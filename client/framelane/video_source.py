"""Demuxes a video file or a camera into the messages of `InferVideo`."""

from __future__ import annotations

import contextlib
import itertools
import logging
import math
import os
import random
import struct
import threading
import time
from collections import deque
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import grpc

from framelane.errors import FramelaneError
from framelane.video_urls import Source, is_url, redact_url
from framelane_proto.v1 import vision_pb2 as pb

try:
    import av
except ImportError as error:
    raise ImportError("video needs PyAV: install framelane's `video` extra") from error

log = logging.getLogger(__name__)

CODECS = {
    "h264": pb.VIDEO_CODEC_H264,
    "hevc": pb.VIDEO_CODEC_HEVC,
    "vp9": pb.VIDEO_CODEC_VP9,
    "av1": pb.VIDEO_CODEC_AV1,
    "mjpeg": pb.VIDEO_CODEC_MJPEG,
}
_NETWORK_TIMEOUT_SECONDS = 10
_INITIAL_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.25, 5.0
_DEFAULT_FRAME_RATE = 25
_MAX_DECODER_DELAY = 64  # In packets. A frame that takes longer is corrupt.
_FULL_RANGE = 2  # AVCOL_RANGE_JPEG.


class VideoSource:
    """The timestamps that it yields increase from one keyframe to the next, across connections."""

    def __init__(self, source: Source, reconnect_seconds: float | None = None) -> None:
        if isinstance(source, str | os.PathLike):
            self.name = redact_url(os.fspath(source))
        elif hasattr(source, "read"):
            self.name = "the video"
        else:
            raise TypeError(
                f"source must be a path, a URL or a binary file, got {type(source).__name__}"
            )
        self.is_live = False  # This and `frame_count` are set with the first item.
        self.frame_count = 0  # 0 if the container does not give it.
        self._source = source
        self._reconnect_seconds = math.inf if reconnect_seconds is None else reconnect_seconds
        self._stop_event = threading.Event()
        self._end_seconds = -math.inf  # The highest timestamp so far.
        self._last_packet_time = 0.0

    def stop(self) -> None:
        self._stop_event.set()

    def iterate_items(self) -> Generator[pb.VideoOptions | pb.VideoPacket | None]:
        """Yield a stream's description, its packets and None, and again after each reconnection."""
        backoff_seconds = _INITIAL_BACKOFF_SECONDS
        while True:
            previous_time, reason = self._last_packet_time, None
            try:
                with self._open_container() as container:
                    yield from self._demux_container(container)
            except (av.FFmpegError, OSError) as error:
                # The exception's own text has the URL, with any password.
                reason = error.strerror or type(error).__name__
            yield None
            has_connected = self.is_live and self._last_packet_time
            if not has_connected or (
                time.monotonic() - self._last_packet_time >= self._reconnect_seconds
            ):
                break
            if self._last_packet_time != previous_time:
                backoff_seconds = _INITIAL_BACKOFF_SECONDS
                log.warning("Lost %s (%s); reconnecting", self.name, reason or "the stream ended")
            if self._stop_event.wait(backoff_seconds * random.uniform(0.5, 1)):
                return
            backoff_seconds = min(2 * backoff_seconds, _MAX_BACKOFF_SECONDS)
        if reason:
            status = grpc.StatusCode
            code = status.UNAVAILABLE if is_url(self._source) else status.INVALID_ARGUMENT
            raise FramelaneError(f"cannot read {self.name}: {reason}", code)

    def _open_container(self) -> av.container.InputContainer:
        source = self._source
        if isinstance(source, str) and is_url(source):
            # Over UDP, lost packets would corrupt frames.
            options = {"rtsp_transport": "tcp"} if source.startswith("rtsp") else {}
            return av.open(source, "r", container_options=options, timeout=_NETWORK_TIMEOUT_SECONDS)
        if isinstance(source, str | os.PathLike):
            source = str(Path(source).absolute())  # FFmpeg would read "a:b.mp4" as a protocol.
        # A playlist that is named like a video must not open a connection.
        return av.open(source, "r", container_options={"protocol_whitelist": "file"})

    def _demux_container(
        self, container: av.container.InputContainer
    ) -> Iterator[pb.VideoOptions | pb.VideoPacket | None]:
        if not container.streams.video:
            raise FramelaneError(f"{self.name} has no video", grpc.StatusCode.INVALID_ARGUMENT)
        stream = container.streams.best("video")
        assert isinstance(stream, av.VideoStream)
        options = self._describe_stream(stream)
        self.is_live |= is_url(self._source) and container.duration is None
        self.frame_count = stream.frames
        yield options
        tick_seconds = options.time_base_numerator / options.time_base_denominator
        has_b_frames, offset, pts, is_first = stream.codec_context.has_b_frames, 0, -1, True
        for packet in _iterate_timed_packets(container, stream):
            if packet.has_sidedata("new_extradata") and packet.is_keyframe and not is_first:
                options = pb.VideoOptions.FromString(options.SerializeToString())
                options.codec_data = bytes(packet.get_sidedata("new_extradata"))
                yield from (None, options)
            pts = pts + 1 if packet.pts is None else packet.pts
            restarts = is_first or packet.is_keyframe
            if restarts and (pts + offset) * tick_seconds <= self._end_seconds:
                gap = (packet.duration or 1) * tick_seconds
                gap += time.monotonic() - self._last_packet_time if is_first else 0
                offset = round((self._end_seconds + gap) / tick_seconds) - pts
            dts = packet.dts if has_b_frames or packet.dts is not None else pts
            self._end_seconds = max(self._end_seconds, (pts + offset) * tick_seconds)
            self._last_packet_time, is_first = time.monotonic(), False
            yield pb.VideoPacket(
                data=bytes(packet),
                pts=pts + offset,
                dts=None if dts is None else dts + offset,
                keyframe=packet.is_keyframe,
                discard=packet.is_discard,
                # In a file, the flag also marks the harmless joint of two transport streams.
                corrupt=packet.is_corrupt and self.is_live,
            )

    def _describe_stream(self, stream: av.VideoStream) -> pb.VideoOptions:
        context = stream.codec_context
        if (name := context.codec.canonical_name if context else "unknown") not in CODECS:
            raise FramelaneError(
                f"the codec of {self.name} is {name}; the server decodes {', '.join(CODECS)}",
                grpc.StatusCode.INVALID_ARGUMENT,
            )
        matrix = context.coded_side_data.get("display_matrix")
        return pb.VideoOptions(
            codec=CODECS[name],
            codec_data=context.extradata or b"",
            time_base_numerator=stream.time_base.numerator,
            time_base_denominator=stream.time_base.denominator,
            display_matrix=struct.unpack("9i", matrix) if matrix else (),
            matrix_coefficients=context.colorspace,
            full_range=context.color_range == _FULL_RANGE,
        )


def _iterate_timed_packets(
    container: av.container.InputContainer, stream: av.VideoStream
) -> Iterator[av.Packet[Any]]:
    """AVI and raw streams have no presentation timestamps, so the frame rate gives them."""
    packets = (packet for packet in container.demux(stream) if packet.size)
    if container.format.name not in ("avi", "h264", "hevc"):
        yield from packets
        return
    context, rate, time_base = stream.codec_context, stream.guessed_rate, stream.time_base
    ticks = time_base.denominator / time_base.numerator / float(rate or _DEFAULT_FRAME_RATE)
    order = _find_presentation_order(packets, context) if context.has_b_frames else None
    for index, packet in order or enumerate(packets):
        if order or packet.pts is None:
            packet.pts, packet.dts = round(index * ticks), None
        yield packet


def _find_presentation_order(
    packets: Iterator[av.Packet[Any]], context: av.VideoCodecContext
) -> Iterator[tuple[int, av.Packet[Any]]]:
    """Only a decoder knows where B-frames belong. The packets stay in decoding order."""
    pending: deque[av.Packet[Any]] = deque()
    indices: dict[int | None, int] = {}  # By position in decoding order.
    counter = itertools.count()
    for position, packet in enumerate(itertools.chain(packets, [None])):
        if packet is not None:
            packet.pts = position
            pending.append(packet)
        with contextlib.suppress(av.FFmpegError):
            indices.update((frame.pts, next(counter)) for frame in context.decode(packet))
        while pending and (
            pending[0].pts in indices or packet is None or len(pending) > _MAX_DECODER_DELAY
        ):
            index = indices.pop(pending[0].pts, None)
            yield next(counter) if index is None else index, pending.popleft()
