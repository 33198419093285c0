"""Decodes PNG. The libraries see only the chunks that define pixels, so metadata cannot fail it."""

from __future__ import annotations

import contextlib
import io
import struct
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.PngImagePlugin import PngImageFile

from framelane_server.common.errors import InvalidInputError
from framelane_server.frames.decoders.context import DecodeContext, DecoderOutput, read_orientation
from framelane_server.frames.decoders.depth import convert_samples, get_conversion_bytes

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_CHUNK_HEADER = struct.Struct(">I4s")
_MAX_CHUNKS = 1_000_000
_MAX_TEXT_BYTES = 1 << 20
_LAST_CHUNK_BYTES = 1024
_ORIENTATION_KEYWORDS = (b"exif", b"Raw profile type exif", b"XML:com.adobe.xmp")
_COLOUR_KEY_BYTES = {0: 2, 2: 6}  # The length of tRNS, by colour type.
_GREY, _RGB, _PALETTE, _RGBA = 0, 2, 3, 6

_Texts = dict[bytes, tuple[bytes, memoryview]]  # Each keyword's chunk name and remaining data.


def decode_png(data: memoryview, context: DecodeContext) -> DecoderOutput:
    chunks, texts, image_data = _read_chunks(data)
    width, height, bit_depth, colour_type = struct.unpack_from(">IIBB", chunks[b"IHDR"])
    band_count = 1 if colour_type == _GREY and b"tRNS" not in chunks else 4
    pixel_bytes = get_conversion_bytes(band_count, 2) if bit_depth == 16 else 0
    context.reserve_memory(width, height, pixel_bytes)

    key_bytes = _COLOUR_KEY_BYTES.get(colour_type)
    if colour_type != _PALETTE and len(chunks.get(b"tRNS", b"")) != key_bytes:
        chunks.pop(b"tRNS", None)
    file = io.BytesIO()
    file.write(_SIGNATURE)
    for name in (b"IHDR", b"PLTE", b"tRNS"):
        if name in chunks:
            _write_chunk(file, name, chunks[name])
    # libpng ignores a wrong zlib checksum unless it reads it together with the last row.
    _write_chunk(file, b"IDAT", memoryview(image_data)[:-_LAST_CHUNK_BYTES])
    _write_chunk(file, b"IDAT", image_data[-_LAST_CHUNK_BYTES:])
    _write_chunk(file, b"IEND", b"")
    del image_data
    orientation = _read_orientation(chunks.get(b"eXIf"), texts)

    import imagecodecs

    if bit_depth == 16:  # Pillow drops the low byte of colour samples.
        samples = imagecodecs.png_decode(file.getbuffer())
        white_level = context.white_level or _read_white_level(samples, chunks.get(b"sBIT"))
        return DecoderOutput(convert_samples(samples, 65535, white_level), orientation)
    if bit_depth == 8 and colour_type in (_GREY, _RGB, _RGBA) and b"tRNS" not in chunks:
        # libpng is twice as fast as Pillow, but stricter. Pillow decides if it fails.
        with contextlib.suppress(imagecodecs.PngError):
            samples = imagecodecs.png_decode(file.getbuffer())
            has_alpha = colour_type == _RGBA
            return DecoderOutput(Image.fromarray(samples) if has_alpha else samples, orientation)
    file.seek(0)
    image = PngImageFile(file)
    image.load()
    return DecoderOutput(image, orientation)


def _read_chunks(data: memoryview) -> tuple[dict[bytes, memoryview], _Texts, bytearray]:
    """Returns the relevant chunks by name, the text chunks, and the concatenated IDAT data."""
    chunks: dict[bytes, memoryview] = {}
    texts: _Texts = {}
    image_data, offset = bytearray(), len(_SIGNATURE)
    for _ in range(_MAX_CHUNKS):
        if offset + _CHUNK_HEADER.size > len(data):
            return chunks, texts, image_data
        length, name = _CHUNK_HEADER.unpack_from(data, offset)
        if name == b"IEND" or not name.isalpha():
            return chunks, texts, image_data
        start = offset + _CHUNK_HEADER.size
        body, offset = data[start : start + length], start + length + 4
        if name == b"IDAT":
            image_data += body
        elif name in (b"tEXt", b"zTXt", b"iTXt"):
            keyword = bytes(body[:80]).partition(b"\0")[0]
            if keyword in _ORIENTATION_KEYWORDS:
                texts[keyword] = name, body[len(keyword) + 1 :]
        elif name == b"eXIf":
            chunks[name] = body
        elif name in (b"IHDR", b"PLTE", b"tRNS", b"sBIT") and name not in chunks:
            if zlib.crc32(body, zlib.crc32(name)) == int.from_bytes(data[offset - 4 : offset]):
                chunks[name] = body
            elif name.isupper():
                raise InvalidInputError(
                    f"the PNG file is truncated or damaged: wrong checksum in {name.decode()}"
                )
    raise InvalidInputError(f"the file has more than {_MAX_CHUNKS} chunks, which is the limit")


def _write_chunk(file: io.BytesIO, name: bytes, body: bytes | bytearray | memoryview) -> None:
    from imagecodecs import zlibng_crc32

    # zlib-ng is seven times as fast, but releases the GIL even for a short `body`.
    compute_crc = zlibng_crc32 if len(body) > _LAST_CHUNK_BYTES else zlib.crc32
    file.write(_CHUNK_HEADER.pack(len(body), name))
    file.write(body)
    file.write(compute_crc(body, zlib.crc32(name)).to_bytes(4))


def _read_orientation(exif: memoryview | None, texts: _Texts) -> int:
    metadata: dict[str, Any] = {}
    for keyword, (name, body) in texts.items():
        with contextlib.suppress(LookupError, zlib.error):
            text = _read_text(name, bytes(body))
            metadata[keyword.decode()] = text if keyword == b"exif" else text.decode("latin-1")
    if exif is not None:
        metadata["exif"] = bytes(exif)
    return read_orientation(metadata) if metadata else 1


def _read_text(name: bytes, body: bytes) -> bytes:
    """Returns at most `_MAX_TEXT_BYTES` of a chunk's text. `body` follows the keyword."""
    if name == b"iTXt":
        is_compressed, text = body[0] != 0, body[2:].split(b"\0", 2)[2]
    else:
        is_compressed = name == b"zTXt"
        text = body[is_compressed:]
    if is_compressed:
        return zlib.decompressobj().decompress(text, _MAX_TEXT_BYTES)
    return text[:_MAX_TEXT_BYTES]


def _read_white_level(samples: NDArray[Any], significant_bits: memoryview | None) -> int | None:
    """Returns the white level that an sBIT chunk declares.

    The standard requires samples to be scaled up to 16 bits, but cameras also write them unscaled.
    """
    if not significant_bits or not 0 < significant_bits[0] <= 16:
        return None
    bit_depth = significant_bits[0]
    colour = np.atleast_3d(samples)
    colour = colour[..., : 3 if colour.shape[2] >= 3 else 1]
    used_bits = int(np.bitwise_or.reduce(colour, axis=None))
    # Scaling up a small sample leaves the added low bits clear, except for a rounding bit.
    is_unscaled = used_bits < 1 << bit_depth and used_bits % (1 << 16 - bit_depth) > 1
    return (1 << bit_depth) - 1 if is_unscaled else 65535
