"""The interface of the decoders that turn a stream's packets into frames."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol

from framelane_server.common.errors import InvalidInputError
from framelane_server.frames.device_frame import DeviceFrame
from framelane_server.frames.layout import FrameLayout
from framelane_server.video.memory import FrameBuffers
from framelane_server.video.packets import VideoSettings

# The `FrameLayout` fields for the H.273 matrices that the resize kernel converts.
_LAYOUT_FIELDS = {1: {"bt709": True}, 2: {}, 5: {}, 6: {}, 9: {"bt2020": True}}
UNSPECIFIED_MATRIX = 2


class UnsupportedFormatError(Exception):
    """The hardware cannot decode this stream, and FFmpeg should."""


class DecoderContext(NamedTuple):
    settings: VideoSettings
    max_pixels: int
    buffers: FrameBuffers
    # Receives a packet's position in decoding order, whether it was valid, and its frame if needed.
    on_picture: Callable[[int, bool, DeviceFrame | None], None]

    def check_size(self, width: int, height: int) -> None:
        if width * height > self.max_pixels:
            raise InvalidInputError(
                f"the video is {width}x{height}, {width * height} pixels; "
                f"the limit is {self.max_pixels} (--max-video-pixels)"
            )


class PictureDecoder(Protocol):
    """Calls `on_picture` at most once for each packet. A `FramelaneError` ends the stream."""

    name: str

    def decode_packet(self, data: bytes, position: int, needs_frame: bool) -> None: ...

    def wait_for_pictures(self) -> None:
        """Outputs the pictures that depend on no further packet."""

    def reset_references(self) -> None:
        """Outputs every remaining picture. The next packet must be a keyframe."""

    def close(self) -> None: ...


def supports_matrix(matrix_coefficients: int) -> bool:
    return matrix_coefficients in _LAYOUT_FIELDS


def apply_colour(layout: FrameLayout, matrix_coefficients: int, full_range: bool) -> FrameLayout:
    return layout._replace(full_range=full_range, **_LAYOUT_FIELDS[matrix_coefficients])  # type: ignore[arg-type]
