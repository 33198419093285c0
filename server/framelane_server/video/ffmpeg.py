"""Decodes video on the CPU, with FFmpeg."""

from __future__ import annotations

import errno
import itertools
from typing import cast

import av
from av.video.reformatter import ColorRange

from framelane_server.common.errors import InvalidInputError
from framelane_server.frames.device_frame import DeviceFrame
from framelane_server.frames.layout import FrameLayout, PixelFormat
from framelane_server.video.base import DecoderContext, apply_colour, supports_matrix

# The most pictures that each codec's decoder can hold.
_MAX_PICTURE_COUNTS = {"h264": 18, "hevc": 18, "vp9": 10, "av1": 10, "mjpeg": 1}
# What a decoder returns above `max_pixels`, if it does not keep the size.
_SIZE_ERROR_CODES = {"vp9": errno.EINVAL, "mjpeg": errno.EINVAL, "av1": errno.ERANGE}
_ROW_ALIGNMENT = 64  # FFmpeg applies `max_pixels` to padded rows.


class FfmpegDecoder:
    name = "ffmpeg"

    def __init__(self, context: DecoderContext) -> None:
        self._context, settings = context, context.settings
        name = "libdav1d" if settings.codec == "av1" else settings.codec
        self._codec = codec = cast(av.VideoCodecContext, av.CodecContext.create(name, "r"))
        # Streams already decode in parallel. Frame threads would add latency, and delay errors.
        codec.thread_count = 1
        padding = 2 * _ROW_ALIGNMENT * (int(context.max_pixels**0.5) + _ROW_ALIGNMENT)
        codec.options = {"err_detect": "+explode", "max_pixels": str(context.max_pixels + padding)}
        if settings.matrix_coefficients:
            codec.colorspace = settings.matrix_coefficients
        if settings.full_range:
            codec.color_range = ColorRange.JPEG
        self._reformatter = av.video.reformatter.VideoReformatter()
        self._needed_positions: set[int] = set()
        self._picture_format: tuple[int, int, str] | None = None

    def decode_packet(self, data: bytes, position: int, needs_frame: bool) -> None:
        packet = av.Packet(len(data))  # This allocates the padding that decoders read.
        packet.update(data)
        packet.pts = position
        if needs_frame:
            self._needed_positions.add(position)
        try:
            pictures = self._codec.decode(packet)
        except av.FFmpegError as error:
            self._check_size_error(error)
            self._needed_positions.discard(position)
            self._context.on_picture(position, False, None)
        else:
            self._output_pictures(pictures)

    def wait_for_pictures(self) -> None:
        """`decode_packet` has output them."""

    def reset_references(self) -> None:
        try:
            pictures = self._codec.decode(None)
        except av.FFmpegError:
            pictures = []
        self._output_pictures(pictures)
        self._codec.flush_buffers()
        self._needed_positions.clear()

    def close(self) -> None:
        del self._codec, self._reformatter

    def _check_size_error(self, error: av.FFmpegError) -> None:
        self._context.check_size(self._codec.width, self._codec.height)
        is_size_error = error.errno == _SIZE_ERROR_CODES.get(self._context.settings.codec)
        if is_size_error and (error.errno == errno.ERANGE or not self._codec.width):
            raise InvalidInputError(
                f"the video has more than {self._context.max_pixels} pixels (--max-video-pixels)"
            )

    def _output_pictures(self, pictures: list[av.VideoFrame]) -> None:
        for picture in pictures:
            self._reserve_memory(picture)
            if (position := picture.pts) is None:
                continue
            is_valid = not (picture.is_corrupt or picture.decode_error_flags)
            needs_frame = is_valid and position in self._needed_positions
            self._needed_positions.discard(position)
            frame = self._copy_frame(picture) if needs_frame else None
            self._context.on_picture(position, is_valid, frame)

    def _reserve_memory(self, picture: av.VideoFrame) -> None:
        picture_format = picture.width, picture.height, picture.format.name
        if picture_format != self._picture_format:
            self._context.check_size(picture.width, picture.height)
            byte_count = sum([plane.buffer_size for plane in picture.planes])
            picture_count = _MAX_PICTURE_COUNTS[self._context.settings.codec]
            self._context.buffers.reserve_memory(byte_count, picture_count * byte_count)
            self._picture_format = picture_format

    def _copy_frame(self, picture: av.VideoFrame) -> DeviceFrame:
        name, matrix = picture.format.name, picture.colorspace
        is_yuv = name in ("yuv420p", "yuvj420p") and supports_matrix(matrix)
        if not is_yuv:
            picture = self._reformatter.reformat(picture, format="rgb24", threads=1)
        planes = picture.planes
        sources = [(plane.buffer_ptr, plane.buffer_size) for plane in planes]
        layout = FrameLayout(
            PixelFormat.I420 if is_yuv else PixelFormat.RGB,
            picture.width,
            picture.height,
            tuple(itertools.accumulate([size for _, size in sources[:-1]], initial=0)),
            tuple(plane.line_size for plane in planes),
            self._context.settings.orientation,
        )
        if is_yuv:
            layout = apply_colour(layout, matrix, picture.color_range == ColorRange.JPEG)
        block = self._context.buffers.copy_frame(sources, sum([size for _, size in sources]))
        return DeviceFrame(layout, block.address, block)
