"""Decodes GIF, BMP, AVIF and HEIF, each with its Pillow plug-in."""

from __future__ import annotations

import functools
import io
import re
import struct
from collections.abc import Callable

from PIL import ImageFile

from framelane_server.common.errors import InvalidInputError
from framelane_server.frames.decoders import avif
from framelane_server.frames.decoders.context import (
    DecodeContext,
    DecoderOutput,
    PixelQuotaExceededError,
    load_image,
)
from framelane_server.frames.layout import check_image_size

_MAX_RLE_SIZE = 10_000_000  # Pillow decodes run-length BMP in Python. An A4 page at 300 dpi fits.
_BMP_COMPRESSIONS = {4: "JPEG", 5: "PNG"}
_MAX_UNTILED_STREAMS = 4  # Colour and alpha, of a still and of a sequence.
_HEIF_THREADS = 4
_EXIF_ITEM = re.compile(rb"(infe\x02.{7}|infe\x03.{9})Exif", re.DOTALL)


def decode_gif(data: memoryview, context: DecodeContext) -> DecoderOutput:
    from PIL.GifImagePlugin import GifImageFile

    image = GifImageFile(io.BytesIO(data))
    context.reserve_memory(*image.size)
    return load_image(image)


def decode_bmp(data: memoryview, context: DecodeContext) -> DecoderOutput:
    from PIL.BmpImagePlugin import BmpImageFile

    header_bytes, compression = struct.unpack_from("<14xI12xI", bytes(data[:34]).ljust(34))
    if header_bytes >= 40 and compression in _BMP_COMPRESSIONS:
        raise InvalidInputError(
            f"the BMP file has {_BMP_COMPRESSIONS[compression]} compression, which is unsupported"
        )
    image = BmpImageFile(io.BytesIO(data))
    check_image_size(*image.size, context.max_pixels)
    pixel_count = image.width * image.height
    if image.tile[0][0] == "bmp_rle" and max(pixel_count, len(data)) > _MAX_RLE_SIZE:
        raise InvalidInputError(
            f"the run-length BMP has {pixel_count} pixels in {len(data)} bytes; the limit for each "
            f"is {_MAX_RLE_SIZE}, so save it as PNG"
        )
    context.reserve_memory(*image.size)
    return load_image(image)


def decode_avif(data: memoryview, context: DecodeContext) -> DecoderOutput:
    from PIL.AvifImagePlugin import AvifImageFile

    try:
        image = AvifImageFile(io.BytesIO(data))
    except Exception:  # Damaged EXIF data raises many types. The orientation is not read from it.
        image = AvifImageFile(io.BytesIO(_EXIF_ITEM.sub(rb"\1skip", data)))
    check_image_size(*image.size, context.max_pixels)
    streams = avif.read_streams(data)
    for stream in streams:
        check_image_size(*stream.size, context.max_pixels, "an AV1 stream in the file")
    max_coded_pixels = sum(stream.max_pixels for stream in streams)
    limit = _MAX_UNTILED_STREAMS * context.max_pixels
    if len(streams) > _MAX_UNTILED_STREAMS and max_coded_pixels > limit:
        raise InvalidInputError(
            f"the file's {len(streams)} AV1 streams have up to {max_coded_pixels} pixels; the "
            f"limit is {limit}, {_MAX_UNTILED_STREAMS} times --max-pixels"
        )
    coded_bytes = sum(stream.frame_bytes for stream in streams)
    # libavif's RGB buffer and Pillow's image, and two copies of the decoded planes.
    context.reserve_memory(*image.size, 9, 2 * coded_bytes)
    if max_coded_pixels > context.allowed_pixels:
        raise PixelQuotaExceededError(max_coded_pixels)
    return load_image(image)


def decode_heif(data: memoryview, context: DecodeContext) -> DecoderOutput:
    image = _import_heif_plugin()(io.BytesIO(data))
    if image.info["bit_depth"] > 8:
        pixel_bytes = 28
    else:
        pixel_bytes = 9 if image.info.get("chroma") == 420 and image.mode == "RGB" else 16
    tiling = image.info.get("tiling")  # Each of libheif's threads retains a tile.
    tile_pixels = tiling["tile_width"] * tiling["tile_height"] if tiling else 0
    context.reserve_memory(*image.size, pixel_bytes, _HEIF_THREADS * tile_pixels * pixel_bytes)
    return load_image(image)


@functools.cache
def _import_heif_plugin() -> Callable[[io.BytesIO], ImageFile.ImageFile]:
    import pillow_heif

    pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
    plugin: Callable[[io.BytesIO], ImageFile.ImageFile] = pillow_heif.HeifImageFile
    return plugin
