"""What a front end tells a device about a video stream, and about each of its packets."""

from __future__ import annotations

from typing import Literal

import msgspec

type Codec = Literal["h264", "hevc", "vp9", "av1", "mjpeg"]

NO_FRAME = -1


class VideoSettings(msgspec.Struct, frozen=True, array_like=True):
    codec: Codec
    orientation: int = 1  # As in EXIF.
    # The container's colour description, for a bitstream that has none.
    matrix_coefficients: int = 0
    full_range: bool = False
    keyframes_only: bool = False
    drop_stale: bool = False


class Packet(msgspec.Struct, array_like=True, gc=False):
    """One frame. H.264 and HEVC have start codes, and parameter sets in every keyframe."""

    data: bytes
    is_keyframe: bool = False
    is_reference: bool = True  # Other frames may be predicted from it.
    is_leading: bool = False  # It is presented before its keyframe, and needs the previous one.
    is_corrupt: bool = False
    frame_id: int = NO_FRAME  # Numbers the frames that get a result, in presentation order.
