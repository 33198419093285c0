"""Parses JPEG headers, to select the files that the GPU decodes and describe them to its kernels.

All other files go to Pillow, which also reports the error for an invalid one. The kernels detect
corruption after the header.
"""

# mypy: disable-error-code="comparison-overlap"
# (mypy assumes that a memoryview never equals bytes.)

from __future__ import annotations

import functools
import itertools
import re
import struct
from typing import NamedTuple

import numpy as np

from framelane_server.common.memory import align_size
from framelane_server.frames.layout import FrameLayout, PixelFormat

_SOF0, _SOF2, _DHT, _SOS, _DQT, _DRI = 0xFFC0, 0xFFC2, 0xFFC4, 0xFFDA, 0xFFDB, 0xFFDD
_APP0, _APP1, _APP14, _APP15, _COMMENT = 0xFFE0, 0xFFE1, 0xFFEE, 0xFFEF, 0xFFFE
_SUPPORTED_MARKERS = {_SOF0, _SOF2, _DHT, _SOS, _DQT, _DRI, _COMMENT, *range(_APP0, _APP15 + 1)}
_MAX_SEGMENTS = 256
_MAX_SIDE, _MAX_BYTES = 16_384, 1 << 28  # So that the kernels' bit offsets fit in 32 bits.
# One warp decodes each scan of a progressive file, so these limits bound its time on the GPU.
_MAX_PROGRESSIVE_BYTES, _MAX_PROGRESSIVE_BLOCKS = 4 << 20, 1 << 19
# Covers the alignment of each scan's data, and a reader of corrupt data that overruns the last.
_PROGRESSIVE_PADDING_BYTES = 1024
_COEFFICIENT_BYTES = 2 * 64  # Of one block.
# The sampling factors of grey, 4:4:4, 4:2:2, 4:2:0 and 4:4:0.
_SAMPLINGS = (b"\x11", b"\x11\x11\x11", b"\x21\x11\x11", b"\x22\x11\x11", b"\x12\x11\x11")
_QUANT_TABLE_BYTES = 65
_HUFFMAN_TABLE_IDS = (0x00, 0x01, 0x10, 0x11)  # Baseline JPEG has two DC and two AC tables.
_ORIENTATION_TAG, _TIFF_SHORT = 0x0112, 3
_TIFF_TYPE_BYTES = (0, 1, 1, 2, 4, 8, 1, 1, 2, 4, 8, 4, 8, 4)

# `struct Scan` in jpeg.cuh. `JpegDecoder` sets the first three fields, and the kernels the fourth.
SCAN_DTYPE = np.dtype(
    [
        ("file", "u8"),
        ("workspace", "u8"),
        ("first_tile", "u4"),
        ("is_valid", "u4"),
        ("file_offsets", "u4", 9),
        ("dimensions", "u4", 3),
        ("block_count", "u4"),
        ("restart_blocks", "u4"),
        ("luma_blocks", "u4", 2),
        ("mcu_blocks", "u4"),
        ("table_selectors", "u4", 2),
        ("section_offsets", "u4", 4),
        ("crop", "u2", 4),
    ],
    align=True,
)
DECODER_STATE_BYTES = 20_544  # The size of `struct DecoderState` in jpeg.cuh.
_FILE_OFFSETS, _GEOMETRY = struct.Struct("<24x9I"), struct.Struct("<14I4H4x")
_FRAME_HEADER = struct.Struct(">BHH")
_unpack_segment_header = struct.Struct(">HH").unpack_from
_unpack_code_counts = struct.Struct("x16B").unpack_from


class JpegHeader(NamedTuple):
    width: int
    height: int
    orientation: int
    pitch: int
    workspace_bytes: int  # GPU memory for the pixels, followed by the decoder's scratch memory.
    scan: bytes  # One `SCAN_DTYPE` record.
    is_progressive: bool = False

    @property
    def layout(self) -> FrameLayout:
        return FrameLayout(
            PixelFormat.RGB, self.width, self.height, (0,), (self.pitch,), self.orientation
        )


class _McuLayout(NamedTuple):
    """The fields of the same names in `struct Scan`."""

    luma_columns: int
    luma_rows: int
    mcu_blocks: int
    table_selectors: int
    selector_period: int


def parse_jpeg_header(data: memoryview) -> JpegHeader | None:
    """Parse a YCbCr or grey JPEG that is progressive or has one baseline scan, or return None."""
    try:
        return _parse_header(data) if data[:2] == b"\xff\xd8" else None
    except (ValueError, LookupError, struct.error):
        return None


def _parse_header(data: memoryview) -> JpegHeader:
    segments, huffman_offsets, quant_offsets, scan_start = _parse_segments(data)
    is_progressive = _SOF2 in segments
    (frame,), (scan,) = segments[_SOF2 if is_progressive else _SOF0], segments[_SOS]
    bit_depth, height, width = _FRAME_HEADER.unpack_from(frame)
    _require(bit_depth == 8 and 0 < width <= _MAX_SIDE and 0 < height <= _MAX_SIDE)
    if _APP14 in segments and frame[5] == 3:
        _require(all(s[:5] != b"Adobe" or s[11] == 1 for s in segments[_APP14]))
    _require(len(frame) <= 15 and len(scan) <= 10)
    mcu = _parse_mcu_layout(frame[5:].tobytes(), None if is_progressive else scan.tobytes())
    intervals = [struct.unpack(">H", segment)[0] for segment in segments.get(_DRI, ())]
    geometry, block_count, pitch, workspace_bytes = _plan_decode(
        width, height, mcu, is_progressive, *intervals[-1:]
    )
    # A tiny file must not reserve the GPU memory of a huge image. A block takes a bit or more.
    _require(scan_start + block_count // (8 if is_progressive else 4) < len(data) <= _MAX_BYTES)
    if is_progressive:
        _require(_SOF0 not in segments)
        _require(len(data) <= _MAX_PROGRESSIVE_BYTES and block_count <= _MAX_PROGRESSIVE_BLOCKS)
        # The last section has the scans' data, and four bytes for each restart interval. An
        # interval takes three bytes of the file or more.
        workspace_bytes += align_size(len(data) * 7 // 3 + _PROGRESSIVE_PADDING_BYTES)

    table_offsets = (
        *map(huffman_offsets.get, _HUFFMAN_TABLE_IDS, (0, 0, 0, 0)),
        *([quant_offsets[table_id] for table_id in frame[8::3]] * 3)[:3],
    )
    record = _FILE_OFFSETS.pack(scan_start, len(data), *table_offsets) + geometry
    orientation = _parse_orientation(segments[_APP1]) if _APP1 in segments else 1
    return JpegHeader(width, height, orientation, pitch, workspace_bytes, record, is_progressive)


@functools.lru_cache(maxsize=64)  # Few layouts are in use.
def _parse_mcu_layout(components: bytes, scan: bytes | None) -> _McuLayout:
    """Validate the frame's `components` and a baseline file's `scan` header."""
    count, ids = components[0], components[1::3]
    _require(len(components) == 1 + 3 * count and components[2::3] in _SAMPLINGS)
    _require(len(set(ids)) == count and ids != b"RGB")
    columns, rows = divmod(components[2], 16)
    if scan is None:  # jpeg_script.cu validates the scan headers of a progressive file.
        return _McuLayout(columns, rows, columns * rows + count - 1, 0, 0)
    table_pairs = scan[2:-3:2]
    _require(len(scan) == 4 + 2 * count and scan[0] == count and scan[-3:] == b"\0\x3f\0")
    _require(scan[1:-3:2] == ids and all(pair & 0xEE == 0 for pair in table_pairs))
    blocks = table_pairs[:1] * columns * rows + table_pairs[1:]
    selectors = sum((pair >> 4 | (2 + pair % 2) << 2) << 4 * n for n, pair in enumerate(blocks))
    period = len(blocks) if len(set(blocks)) > 1 else 1
    return _McuLayout(columns, rows, len(blocks), selectors, period)


@functools.lru_cache(maxsize=4096)
def _plan_decode(
    width: int, height: int, mcu: _McuLayout, is_progressive: bool, restart_mcus: int = 0
) -> tuple[bytes, int, int, int]:
    """Return the tail of a `SCAN_DTYPE` record, the block count, the pitch and workspace size."""
    mcu_columns = -(-width // (8 * mcu.luma_columns))
    mcu_rows = -(-height // (8 * mcu.luma_rows))
    mcu_count = mcu_columns * mcu_rows
    restart_mcus = restart_mcus or mcu_count
    block_count, pitch = mcu_count * mcu.mcu_blocks, 3 * 8 * mcu.luma_columns * mcu_columns
    planes, index, limits = 64 * block_count, 8 * block_count, 4 * (mcu_count // restart_mcus + 2)
    # A progressive file's pixels overwrite its coefficients.
    pixels = max(pitch * height, is_progressive * _COEFFICIENT_BYTES * block_count)
    section_sizes = pixels, planes, DECODER_STATE_BYTES, index, limits
    *offsets, workspace_bytes = itertools.accumulate(map(align_size, section_sizes))
    restart_blocks = restart_mcus * mcu.mcu_blocks
    dimensions, crop = (width, height, mcu_columns), (0, 0, mcu_columns, mcu_rows)
    record = _GEOMETRY.pack(*dimensions, block_count, restart_blocks, *mcu, *offsets, *crop)
    return record, block_count, pitch, workspace_bytes


def _parse_segments(
    data: memoryview,
) -> tuple[dict[int, list[memoryview]], dict[int, int], dict[int, int], int]:
    """Return segments by marker, Huffman and quantisation table offsets by ID, and header size."""
    segments: dict[int, list[memoryview]] = {}
    huffman_offsets: dict[int, int] = {}
    quant_offsets: dict[int, int] = {}
    end = 2
    # This runs for every image, so it avoids function calls, even to `_require`.
    for _ in range(_MAX_SEGMENTS):
        marker, length = _unpack_segment_header(data, end)
        offset, end = end + 4, end + 2 + length
        if marker == _DHT:
            while offset < end:
                table_id, symbol_count = data[offset], sum(_unpack_code_counts(data, offset))
                if table_id & ~0x13 or table_id in huffman_offsets or symbol_count > 256:
                    break
                huffman_offsets[table_id] = offset
                offset += 17 + symbol_count
            if offset != end:
                break
        elif marker == _DQT:
            while offset < end and (table_id := data[offset]) < 4 and table_id not in quant_offsets:
                quant_offsets[table_id] = offset + 1
                offset += _QUANT_TABLE_BYTES
            if offset != end:
                break
        elif marker not in _SUPPORTED_MARKERS or length < 2:
            break
        elif marker in segments:
            segments[marker].append(data[offset:end])
        else:
            segments[marker] = [data[offset:end]]
            if marker == _SOS:
                return segments, huffman_offsets, quant_offsets, end
    raise ValueError("the header has an unsupported marker or table, or too many segments")


def _parse_orientation(segments: list[memoryview]) -> int:
    tiff = b"".join(s[6:] for s in segments if s[:6] == b"Exif\0\0")
    if tiff:
        _require(tiff[:4] in (b"II*\0", b"MM\0*"))
        byte_order = "<" if tiff[:2] == b"II" else ">"
        (ifd_offset,) = struct.unpack_from(byte_order + "I", tiff, 4)
        (entry_count,) = struct.unpack_from(byte_order + "H", tiff, ifd_offset)
        entries = tiff[ifd_offset + 2 : ifd_offset + 2 + 12 * entry_count]
        for tag, type_id, value_count, field in struct.iter_unpack(byte_order + "HHII", entries):
            if tag == _ORIENTATION_TAG:
                _require(type_id == _TIFF_SHORT and value_count == 1)
                value = field & 0xFFFF if byte_order == "<" else field >> 16
                return int(value) if 1 <= value <= 8 else 1
            # Pillow stops reading at an entry whose data is missing.
            size = _TIFF_TYPE_BYTES[type_id] * value_count
            _require(size <= 4 or field + size <= len(tiff))
    # Without the EXIF tag, Pillow looks for one in XMP.
    _require(not any(re.search(rb'tiff:Orientation(="|>)[2-8]', s) for s in segments))
    return 1


def _require(is_supported: bool) -> None:
    if not is_supported:
        raise ValueError("the GPU decoder does not support this file")
