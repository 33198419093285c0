"""Decodes JPEG 2000 with OpenJPEG, as a JP2 file or a bare codestream."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator

import numpy as np

from framelane_server.common.errors import InvalidInputError
from framelane_server.frames.decoders.context import DecodeContext, DecoderOutput
from framelane_server.frames.decoders.depth import check_sample_type, convert_samples

_SOC, _COD, _COC, _SOT, _SOD = 0xFF4F, 0xFF52, 0xFF53, 0xFF90, 0xFF93
_SIZ = struct.Struct(">8x6I8xH")
_MAX_COMPONENTS = 4
_MAX_SEGMENTS = 500_000
# What OpenJPEG allocates for each sample, for each tile's component and for each code block.
_SAMPLE_BYTES, _TILE_BYTES, _CODE_BLOCK_BYTES = 8, 12_000, 1200


def decode_jpeg2000(data: memoryview, context: DecodeContext) -> DecoderOutput:
    import imagecodecs

    # OpenJPEG allocates for every tile while it reads the header, so the limits come first.
    codestream, palette_columns = _find_codestream(data)
    right, bottom, left, top, tile_width, tile_height, component_count = _SIZ.unpack_from(
        codestream
    )
    band_count = max(component_count, palette_columns)
    if band_count > _MAX_COMPONENTS:
        raise InvalidInputError(
            f"the JPEG 2000 file has {band_count} components; the limit is {_MAX_COMPONENTS}"
        )
    width, height = right - left, bottom - top
    tile_count = -(-width // tile_width) * -(-height // tile_height)
    code_blocks_per_sample = max(map(_count_code_blocks, _iterate_coding_styles(codestream)))
    pixel_bytes = band_count * (_SAMPLE_BYTES + _CODE_BLOCK_BYTES * code_blocks_per_sample)
    context.reserve_memory(width, height, pixel_bytes, tile_count * component_count * _TILE_BYTES)
    header = imagecodecs.jpeg2k_info(data)
    check_sample_type(header["dtype"])
    samples = np.atleast_3d(imagecodecs.jpeg2k_decode(data, planar=False))
    check_sample_type(samples.dtype)
    bit_depth = 8 * samples.itemsize if palette_columns else header["bitspersample"]
    mode = "CMYK" if header["colorspace"] == imagecodecs.JPEG2K.CLRSPC.CMYK else None
    return DecoderOutput(convert_samples(samples, 2**bit_depth - 1, context.white_level, mode), 1)


def _find_codestream(data: memoryview) -> tuple[memoryview, int]:
    """Returns the codestream, and the number of columns in the file's palette, or 0."""
    if int.from_bytes(data[:2]) == _SOC:
        return data, 0
    palette_columns = 0
    for _ in range(_MAX_SEGMENTS):
        size, name = struct.unpack_from(">I4s", data)
        start = 8
        if size == 1:
            start, size = 16, int.from_bytes(data[8:16])
        if name == b"jp2c":
            return data[start:], palette_columns
        if name == b"pclr":
            palette_columns = data[start + 2]
        data = data[start if name == b"jp2h" else max(start, size) :]
    raise ValueError(f"the file has more than {_MAX_SEGMENTS} boxes")


def _iterate_coding_styles(codestream: memoryview) -> Iterator[memoryview]:
    """Yields the parameters of each COD and COC segment, in the main and the tile-part headers."""
    offset, tile_part_end = 2, 0
    for _ in range(_MAX_SEGMENTS):
        if offset + 4 > len(codestream):
            return
        marker, length = struct.unpack_from(">HH", codestream, offset)
        body = codestream[offset + 4 : offset + 2 + length]
        if marker == _SOT:
            tile_part_end = offset + (int.from_bytes(body[2:6]) or len(codestream))
        elif marker in (_COD, _COC):
            yield body[5 if marker == _COD else 2 :]
        offset = max(tile_part_end, offset + 2) if marker == _SOD else offset + 2 + length
    raise ValueError(f"the file has more than {_MAX_SEGMENTS} segments")


def _count_code_blocks(style: memoryview) -> float:
    """Returns the code blocks per sample. Small precincts reduce the declared block size."""
    level_count, block_width, block_height = style[0], style[1] + 2, style[2] + 2
    precincts = itertools.chain(style[5:38][::-1], itertools.repeat(0xFF))
    return sum(
        0.75
        / 2.0 ** (2 * level + min(block_width, size % 16 - 1) + min(block_height, size // 16 - 1))
        for level, size in zip(range(level_count + 1), precincts, strict=False)
    )
