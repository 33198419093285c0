"""Validates the description of a stream in `VideoOptions`."""

from __future__ import annotations

from collections.abc import Sequence

from framelane_proto.v1 import vision_pb2 as pb
from framelane_server.common.errors import InvalidInputError
from framelane_server.video.packets import Codec, VideoSettings

_CODECS: dict[int, Codec] = {
    pb.VIDEO_CODEC_H264: "h264",
    pb.VIDEO_CODEC_HEVC: "hevc",
    pb.VIDEO_CODEC_VP9: "vp9",
    pb.VIDEO_CODEC_AV1: "av1",
    pb.VIDEO_CODEC_MJPEG: "mjpeg",
}
# The EXIF orientation for the signs of a display matrix's a, b, c and d.
_ORIENTATIONS = {
    (1, 0, 0, 1): 1,
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
    (0, 0, 0, 0): 1,  # Some muxers write an empty matrix.
}
_MAX_MATRIX_COEFFICIENTS = 17
_MAX_FIRST_FRAME_INDEX = 2**63


def parse_video_settings(options: pb.VideoOptions) -> VideoSettings:
    if options.codec not in _CODECS:
        raise InvalidInputError(f"the video's codec, {options.codec}, is unset or unknown")
    if options.matrix_coefficients > _MAX_MATRIX_COEFFICIENTS:
        raise InvalidInputError(f"matrix_coefficients, {options.matrix_coefficients}, is unknown")
    if options.first_frame_index >= _MAX_FIRST_FRAME_INDEX:
        raise InvalidInputError(
            f"first_frame_index must be below 2^63, got {options.first_frame_index}"
        )
    return VideoSettings(
        _CODECS[options.codec],
        _parse_orientation(options.display_matrix),
        options.matrix_coefficients,
        options.full_range,
        options.keyframes_only,
        options.drop_stale,
    )


def _parse_orientation(matrix: Sequence[int]) -> int:
    if not matrix:
        return 1
    if len(matrix) != 9:
        raise InvalidInputError(f"display_matrix has 9 values, not {len(matrix)}")
    values = *matrix[:2], *matrix[3:5]
    threshold = max(map(abs, values)) / 64  # FFmpeg too ignores a rotation of under one degree.
    a, b, c, d = ((value > threshold) - (value < -threshold) for value in values)
    if (a, b, c, d) not in _ORIENTATIONS:
        raise InvalidInputError(
            f"display_matrix must be a quarter turn or a reflection, got {list(matrix)}"
        )
    return _ORIENTATIONS[a, b, c, d]
