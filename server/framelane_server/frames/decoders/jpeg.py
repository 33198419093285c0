"""Decodes JPEG with Pillow, also where metadata is damaged or the EOI marker is missing."""

from __future__ import annotations

import contextlib
import io
import itertools
import random
import re
import zlib
from collections.abc import Iterator

from PIL.JpegImagePlugin import JpegImageFile

from framelane_server.common.errors import InvalidInputError
from framelane_server.frames.decoders.context import DecodeContext, DecoderOutput, load_image
from framelane_server.frames.flatten import iterate_strips

_MAX_SCANS = 100  # Each costs far more time than its few bytes suggest.
_MAX_SEGMENTS = 10_000
_SCAN_HEADER = re.compile(b"\xff\xda\x00[\x08\x0a\x0c\x0e]")
# Any marker but a restart marker. No entropy-coded data matches it.
_MARKER = re.compile(b"\xff[\xc0-\xcf\xd9-\xfe]")
_EOI, _SOS, _APP0, _APP1, _APP14 = 0xD9, 0xDA, 0xE0, 0xE1, 0xEE
_FRAME_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_XMP_PREFIX = b"http://ns.adobe.com/xap/1.0/\0"


def decode_jpeg(data: memoryview, context: DecodeContext) -> DecoderOutput:
    image = _open_image(data)
    is_progressive = bool(image.info.get("progressive"))
    # With several scans, libjpeg retains a 2-byte coefficient for each sample of each component.
    sampling = [horizontal * vertical for _, horizontal, vertical, _ in image.layer]
    context.reserve_memory(*image.size, 4 + 2 * sum(sampling) / max(sampling))
    if is_progressive and any(itertools.islice(_SCAN_HEADER.finditer(data), _MAX_SCANS, None)):
        raise InvalidInputError(f"the file has more than {_MAX_SCANS} scans, which is the limit")
    with contextlib.suppress(OSError):
        return load_image(image)
    del image
    return _decode_without_eoi(data, is_progressive)


def _open_image(data: bytes | memoryview) -> JpegImageFile:
    try:
        return JpegImageFile(io.BytesIO(data))
    except (SyntaxError, OSError, ValueError):
        return _open_without_metadata(memoryview(data))


def _open_without_metadata(data: memoryview) -> JpegImageFile:
    """Pillow parses ICC, Photoshop, JFIF and EXIF segments, and rejects a file for damage there."""
    file = io.BytesIO()
    metadata: dict[str, bytes] = {}
    file.write(data[:2])
    for marker, start, end in _iterate_segments(data):
        body = bytes(data[start + 4 : end])
        if marker in _FRAME_MARKERS and body[0] != 8:
            raise InvalidInputError(f"the file is a {body[0]}-bit JPEG; only 8 bits are supported")
        if marker == _APP1 and body.startswith(b"Exif\0\0"):
            metadata.setdefault("exif", body)
        elif marker == _APP1 and body.startswith(_XMP_PREFIX):
            metadata["xmp"] = body
        elif marker == _SOS:
            file.write(data[start:])
            break
        # Complete JFIF and Adobe segments determine the colour space.
        elif marker < _APP0 or (marker in (_APP0, _APP14) and len(body) >= 12):
            file.write(data[start:end])
    file.seek(0)
    image = JpegImageFile(file)
    image.info.update(metadata.items())
    return image


def _decode_without_eoi(data: memoryview, is_progressive: bool) -> DecoderOutput:
    """Decodes a file that lacks only its EOI marker. Raises ValueError for any other damage.

    libjpeg fills in a scan that ends early, and Pillow does not report it. So the file is decoded
    with two different paddings: only a complete scan reads neither, and gives the same pixels.
    """
    if not _has_all_scans(data, is_progressive):
        raise ValueError("a scan is missing")
    scans = data[:-1] if data[-1] == 0xFF else data
    checksums = set()
    # A scan that ends between two restart intervals resumes at a restart marker, unless that is
    # 1 or 2 ahead of the expected one. That cannot hold for both 0 and 4.
    for first_restart in (0, 4):
        padding = random.Random(first_restart).randbytes(256).replace(b"\xff", b"\xfe")
        restarts = b"".join(
            bytes([0xFF, 0xD0 + (first_restart + index) % 8]) + padding for index in range(8)
        )
        image = _open_image(b"".join([scans, padding, restarts, b"\xff\xd9"]))
        checksums.add(tuple(zlib.crc32(strip.tobytes()) for strip in iterate_strips(image)))
    if len(checksums) > 1:
        raise ValueError("the last scan is incomplete")
    return load_image(image)


def _has_all_scans(data: memoryview, is_progressive: bool) -> bool:
    """Whether the scan headers cover every bit of every coefficient, and no EOI follows them."""
    missing: set[tuple[int, int]] = set()
    for marker, start, end in _iterate_segments(data):
        body = data[start + 4 : end]
        if marker == _EOI or end > len(data):
            return False
        if marker in _FRAME_MARKERS:
            missing = set(itertools.product(body[6:18:3], range(64)))
        elif marker == _SOS:
            first, last, approximation = body[-3:] if is_progressive else (0, 63, 0)
            if approximation & 15 == 0:
                missing -= set(itertools.product(body[1:-3:2][:4], range(first, last + 1)))
    return not missing


def _iterate_segments(data: memoryview) -> Iterator[tuple[int, int, int]]:
    """Yields each segment's marker, start and end. The end may lie past a truncated file's."""
    end = 2
    for _ in range(_MAX_SEGMENTS):
        if not (match := _MARKER.search(data, end)):
            return
        start = match.start()
        end = start + 2 + max(2, int.from_bytes(data[start + 2 : start + 4]))
        yield data[start + 1], start, end
    raise ValueError(f"the file has more than {_MAX_SEGMENTS} segments")
