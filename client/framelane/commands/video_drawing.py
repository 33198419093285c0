"""Saves a copy of a video, annotated with its results."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections import deque
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any, cast

import av
from PIL import Image

from framelane.commands.annotation import draw_result, is_drawable
from framelane.commands.common import UsageError
from framelane.video import VideoResult
from framelane.video_source import CODECS
from framelane.video_urls import is_url
from framelane_proto.v1 import vision_pb2 as pb

_TIME_BASE = Fraction(1, 90_000)
_MAX_NAME_LENGTH = 100
_CODEC_NAMES = {number: name for name, number in CODECS.items()} | {pb.VIDEO_CODEC_AV1: "libdav1d"}
_BT601 = 6  # AVCOL_SPC_SMPTE170M.


class AnnotatedVideoWriter:
    """Decodes the packets that the server was sent, and writes each frame that has a result."""

    def __init__(self, output_directory: str, source_name: str) -> None:
        self._output_directory, self._source_name = Path(output_directory), source_name
        self._items: deque[pb.VideoOptions | pb.VideoPacket] = deque()
        self._description = pb.VideoOptions()
        self._results: deque[VideoResult] = deque()
        self._decoder: av.VideoCodecContext | None = None
        self._frames: deque[tuple[float, av.VideoFrame, Sequence[int]]] = deque()
        self._output: av.container.OutputContainer | None = None
        self._first_timestamp, self._last_pts = 0.0, -1

    def add_item(self, item: pb.VideoOptions | pb.VideoPacket) -> None:
        """Another thread may call this."""
        self._items.append(item)

    def add_result(self, result: VideoResult) -> None:
        if result.error is None and not is_drawable(result):
            raise UsageError(
                "--draw cannot show this model's results: they are embeddings or tensors"
            )
        self._results.append(result)
        self._write_decoded_frames()

    def close(self) -> None:
        self._write_decoded_frames(is_final=True)
        if self._output:
            self._output.mux(self._stream.encode())
            self._output.close()

    def _write_decoded_frames(self, is_final: bool = False) -> None:
        """A result can arrive before this decoder has the packets that release its frame."""
        while self._results:
            if self._frames:
                timestamp, frame, matrix = self._frames[0]
                if timestamp > (result := self._results[0]).timestamp:
                    self._results.popleft()
                    continue
                self._frames.popleft()
                if timestamp == result.timestamp and self._results.popleft().error is None:
                    self._write_frame(_apply_display_matrix(frame.to_image(), matrix), result)
            elif self._items:
                self._decode_item(self._items.popleft())
            elif is_final and self._decoder:
                self._decode_packet(None)
                self._decoder = None
            else:
                return

    def _decode_item(self, item: pb.VideoOptions | pb.VideoPacket) -> None:
        if isinstance(item, pb.VideoPacket):
            packet = av.Packet(len(item.data))  # This allocates the padding that decoders read.
            packet.update(item.data)
            packet.pts = item.pts
            self._decode_packet(packet)
            return
        self._decode_packet(None)
        decoder = cast(av.VideoCodecContext, av.CodecContext.create(_CODEC_NAMES[item.codec], "r"))
        decoder.extradata = item.codec_data or None
        self._description, self._decoder = item, decoder

    def _decode_packet(self, packet: av.Packet[Any] | None) -> None:
        description = self._description
        with contextlib.suppress(av.FFmpegError):  # The server reports corrupt frames.
            for frame in self._decoder.decode(packet) if self._decoder else ():
                ticks = (frame.pts or 0) * description.time_base_numerator
                timestamp = ticks / description.time_base_denominator
                self._frames.append((timestamp, frame, description.display_matrix))

    def _write_frame(self, image: Image.Image, result: VideoResult) -> None:
        draw_result(image, result)
        if self._output is None:
            self._first_timestamp = result.timestamp
            self._output = self._open_output(*image.size)
        context = self._stream.codec_context
        frame = av.VideoFrame.from_image(image).reformat(
            context.width, context.height, "yuv420p", dst_color_range="MPEG"
        )
        pts = round((result.timestamp - self._first_timestamp) / _TIME_BASE)
        frame.pts = self._last_pts = max(pts, self._last_pts + 1)
        frame.time_base = _TIME_BASE
        self._output.mux(self._stream.encode(frame))

    def _open_output(self, width: int, height: int) -> av.container.OutputContainer:
        output = av.open(str(self._create_new_file().absolute()), "w", "mp4")
        self._stream = output.add_stream("libx264", options={"preset": "veryfast", "crf": "20"})
        context = self._stream.codec_context
        context.width, context.height = width + width % 2, height + height % 2
        context.pix_fmt, context.colorspace, context.time_base = "yuv420p", _BT601, _TIME_BASE
        return output

    def _create_new_file(self) -> Path:
        """An existing file is never overwritten: the name gets a numeric suffix."""
        name = self._source_name
        stem = re.sub(r"[^\w.]+", "-", name).strip("-.") if is_url(name) else Path(name).stem
        for number in itertools.count(1):
            suffix = f"-{number}.mp4" if number > 1 else ".mp4"
            with contextlib.suppress(FileExistsError):
                (path := self._output_directory / (stem[:_MAX_NAME_LENGTH] + suffix)).touch(
                    exist_ok=False
                )
                break
        return path


def _apply_display_matrix(image: Image.Image, matrix: Sequence[int]) -> Image.Image:
    """The matrix maps the stored pixel (x, y) to (a x + c y, b x + d y)."""
    a, b, _, c, d, *_ = matrix or (1, 0, 0, 0, 1)
    if abs(b) > abs(a):
        image, a, d = image.transpose(Image.Transpose.TRANSPOSE), c, b
    if a < 0:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return image.transpose(Image.Transpose.FLIP_TOP_BOTTOM) if d < 0 else image
