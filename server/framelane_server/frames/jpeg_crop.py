"""Restricts the GPU's decoding of a JPEG to the MCUs that a model's resize reads."""

from __future__ import annotations

import functools
import math
import struct

from framelane_server.frames.jpeg import SCAN_DTYPE, JpegHeader
from framelane_server.frames.preprocess import FILTER_SUPPORT, SAMPLE_DTYPE, Preprocess

_MAX_SAMPLE_BYTES = 4 * SAMPLE_DTYPE.itemsize  # More regions than this leave little to skip.
_CHROMA_MARGIN = 1  # The pixels on a crop's edge lack a neighbour for chroma upsampling.
# The size, orientation, region and placement of a `SAMPLE_DTYPE` record.
_SAMPLE_GEOMETRY = struct.Struct("<48x11i36x")
_LUMA_BLOCKS, _CROP = struct.Struct("<2I"), struct.Struct("<4H4x")
_LUMA_OFFSET, _CROP_OFFSET = (SCAN_DTYPE.fields[name][1] for name in ("luma_blocks", "crop"))  # type: ignore[index]


def crop_jpeg_header(header: JpegHeader, samples: bytes, preprocess: Preprocess) -> JpegHeader:
    """Returns a header that decodes only what `samples`, the `SAMPLE_DTYPE` records, need.

    The frame's other pixels are not written, so nothing else may use it.
    """
    if not 0 < len(samples) <= _MAX_SAMPLE_BYTES:
        return header
    width, height, orientation, pitch, workspace_bytes, scan, is_progressive = header
    crop = _compute_crop(samples, preprocess, *_LUMA_BLOCKS.unpack_from(scan, _LUMA_OFFSET))
    scan = scan[:_CROP_OFFSET] + crop
    return JpegHeader(width, height, orientation, pitch, workspace_bytes, scan, is_progressive)


@functools.lru_cache(maxsize=4096)
def _compute_crop(
    samples: bytes, preprocess: Preprocess, luma_columns: int, luma_rows: int
) -> bytes:
    """Returns the `crop` field of a `SCAN_DTYPE` record."""
    support = FILTER_SUPPORT[preprocess.interpolation]
    x_bounds: list[int] = []
    y_bounds: list[int] = []
    for width, height, orientation, x, y, *sizes in _SAMPLE_GEOMETRY.iter_unpack(samples):
        columns = _compute_source_range(x, sizes[::2], preprocess.width, support)
        rows = _compute_source_range(y, sizes[1::2], preprocess.height, support)
        if orientation >= 5:
            columns, rows = rows, columns
        x_bounds += [width - bound for bound in columns] if orientation in (2, 3, 7, 8) else columns
        y_bounds += [height - bound for bound in rows] if orientation in (3, 4, 6, 7) else rows
    first_column, column_count = _convert_to_mcus(x_bounds, width, 8 * luma_columns)
    first_row, row_count = _convert_to_mcus(y_bounds, height, 8 * luma_rows)
    return _CROP.pack(first_column, first_row, column_count, row_count)


def _compute_source_range(
    start: int, sizes: list[int], input_length: int, support: int
) -> tuple[int, int]:
    """Returns bounds on the pixels that `get_window` in resize.cu selects along one axis."""
    length, resized_length, shift = sizes
    scale = length / resized_length
    radius = support * max(scale, 1) + 1
    first, end = -shift * scale - radius, (input_length - shift) * scale + radius
    return start + max(math.floor(first), 0), start + min(math.ceil(end), length)


def _convert_to_mcus(bounds: list[int], length: int, mcu_length: int) -> tuple[int, int]:
    """Returns the first of the MCUs that cover `bounds` along one axis, and their count."""
    first = max(min(bounds) - _CHROMA_MARGIN, 0) // mcu_length
    return first, -(-min(max(bounds) + _CHROMA_MARGIN, length) // mcu_length) - first
