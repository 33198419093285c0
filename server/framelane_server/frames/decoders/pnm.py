"""Decodes PBM, PGM, PPM and PAM.

Pillow has no PAM, drops the low bits of colour samples, and decodes text and most bit depths one
sample at a time in Python.
"""

from __future__ import annotations

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from framelane_server.common.errors import InvalidInputError
from framelane_server.frames.decoders import depth
from framelane_server.frames.decoders.context import DecodeContext, DecoderOutput

_MAX_HEADER_BYTES = 1 << 20
_TEXT_BLOCK_BYTES = 1 << 18  # NumPy holds the GIL while it parses one block.
_NUMBER = rb"(?:\s|#[^\r\n]*+)++(\d{1,10})"
_HEADER_END = rb"(?:#[^\r\n]*+)?\s"
_BITMAP_HEADER = re.compile(b"P." + 2 * _NUMBER + _HEADER_END)
_PIXMAP_HEADER = re.compile(b"P." + 3 * _NUMBER + _HEADER_END)
_PAM_FIELD = re.compile(rb"^[ \t]*([A-Z]+)[ \t]+(\w+)", re.MULTILINE)
_PAM_HEADER_END = re.compile(rb"^ENDHDR\r?\n", re.MULTILINE)
_COMMENT = re.compile(rb"#[^\r\n]*")
_WHITESPACE = b" \t\r\n\v\f"


def decode_pnm(data: memoryview, context: DecodeContext) -> DecoderOutput:
    subtype, header = chr(data[1]), bytes(data[:_MAX_HEADER_BYTES])
    if subtype in "fF":
        depth.check_sample_type(np.dtype(np.float32))
    mode = None
    if subtype == "7":
        match = _PAM_HEADER_END.search(header)
        if match is None:
            raise ValueError("the header has no ENDHDR")
        fields = dict(_PAM_FIELD.findall(header, 0, match.start()))
        width, height, band_count, max_value = (
            int(fields[name]) for name in (b"WIDTH", b"HEIGHT", b"DEPTH", b"MAXVAL")
        )
        mode = "CMYK" if fields.get(b"TUPLTYPE", b"").startswith(b"CMYK") else None
        if not 1 <= band_count <= 4 + (mode == "CMYK"):
            raise InvalidInputError(f"the PAM file has DEPTH {band_count}; 1 to 4 are supported")
    else:
        match = (_BITMAP_HEADER if subtype in "14" else _PIXMAP_HEADER).match(header)
        if match is None:
            raise ValueError("the header is incomplete")
        width, height, max_value, *_ = *map(int, match.groups()), 1
        band_count = 3 if subtype in "36" else 1
    if not 0 < max_value <= 65535:
        raise InvalidInputError(f"the PNM file has maxval {max_value}; it must be 1 to 65535")

    raster, sample_count = data[match.end() :], width * height * band_count
    dtype = np.dtype("u1" if max_value <= 255 else ">u2")
    is_text = subtype in "123"
    pixel_bytes = depth.get_conversion_bytes(band_count, dtype.itemsize if is_text else 0)
    context.reserve_memory(width, height, pixel_bytes)
    if subtype == "4":
        return DecoderOutput(Image.frombytes("1", (width, height), raster, "raw", "1;I"), 1)
    if is_text:
        samples = _parse_text(raster, sample_count, dtype, max_value, is_bitmap=subtype == "1")
    else:
        if sample_count * dtype.itemsize < len(raster) and header[match.end() - 1 :][:2] == b"\r\n":
            raster = raster[1:]  # The header was written with Windows line endings.
        samples = np.frombuffer(raster, dtype, sample_count)
    samples = samples.reshape(height, width, band_count)
    return DecoderOutput(depth.convert_samples(samples, max_value, context.white_level, mode), 1)


def _parse_text(
    raster: memoryview, sample_count: int, dtype: np.dtype[Any], max_value: int, is_bitmap: bool
) -> NDArray[Any]:
    samples, parsed_count, remainder = np.empty(sample_count, dtype), 0, b""
    for offset in range(0, len(raster) + _TEXT_BLOCK_BYTES, _TEXT_BLOCK_BYTES):
        block = remainder + (bytes(raster[offset : offset + _TEXT_BLOCK_BYTES]) or b"\n")
        # A comment or a number may continue in the next block.
        ends_in_comment = block.rfind(b"#") > max(block.rfind(b"\n"), block.rfind(b"\r"))
        block = _COMMENT.sub(b" ", block)
        text = block if is_bitmap else block.rstrip(b"0123456789")
        remainder = b"#" if ends_in_comment else block[len(text) :][-20:]
        values: NDArray[Any]
        if is_bitmap:  # Its digits need no separator, and 1 is black.
            values = ord("1") - np.frombuffer(text.translate(None, _WHITESPACE), np.uint8)
        else:
            values = np.array(text.split()[: sample_count - parsed_count], np.uint32)
        values = values[: sample_count - parsed_count]
        if (values > max_value).any():
            raise ValueError("a sample exceeds maxval")
        samples[parsed_count : parsed_count + len(values)] = values
        parsed_count += len(values)
        if parsed_count == sample_count:
            return samples
    raise ValueError("the raster is truncated")
