"""Decodes TIFF: with Pillow where it reads every bit of the samples, and else with tifffile."""

from __future__ import annotations

import contextlib
import io
import itertools
import struct
from typing import Any

import numpy as np
import tifffile
from PIL import Image
from PIL.TiffImagePlugin import TiffImageFile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from framelane_server.common.errors import InvalidInputError
from framelane_server.frames.decoders import depth
from framelane_server.frames.decoders.context import (
    DecodeContext,
    DecoderOutput,
    create_raw_file_error,
    load_image,
    read_orientation,
)
from framelane_server.frames.layout import check_image_size

_MAX_DIRECTORIES = 8  # How many sub-IFDs, and how many pages, are searched for the main image.
_RAW_PHOTOMETRICS = (PHOTOMETRIC.CFA, PHOTOMETRIC.LINEAR_RAW)
_RAW_COMPRESSIONS = (32767, 32769, 32770, 32772, 34713, 65000, 65535)  # Of camera makers.
# Other codecs allocate by headers of their own, which no limit has checked.
_STREAM_COMPRESSIONS = (
    COMPRESSION.NONE,
    COMPRESSION.LZW,
    COMPRESSION.ADOBE_DEFLATE,
    COMPRESSION.DEFLATE,
    COMPRESSION.PACKBITS,
    COMPRESSION.LZMA,
    COMPRESSION.ZSTD,
)
_PILLOW_COMPRESSIONS = (*_STREAM_COMPRESSIONS, 2, 3, 4, 6, 7, 32771, 32809)  # Fax and JPEG.
_MODES: dict[int, str] = {
    PHOTOMETRIC.MINISWHITE: "L",
    PHOTOMETRIC.MINISBLACK: "L",
    PHOTOMETRIC.PALETTE: "P",
    PHOTOMETRIC.RGB: "RGB",
    PHOTOMETRIC.SEPARATED: "CMYK",
}
_ALPHA_BANDS: dict[int, str] = {EXTRASAMPLE.ASSOCALPHA: "a", EXTRASAMPLE.UNASSALPHA: "A"}


def decode_tiff(data: memoryview, context: DecodeContext) -> DecoderOutput:
    content = bytes(data)
    # These variants make tifffile read every page when it opens the file.
    with tifffile.TiffFile(
        io.BytesIO(content), is_lsm=False, is_ndpi=False, is_scanimage=False
    ) as file:
        page = _find_main_page(file)
        if page.dtype is None or not isinstance(page.bitspersample, int):
            raise InvalidInputError(
                f"the TIFF file has unsupported samples: BitsPerSample is {page.bitspersample}"
            )
        depth.check_sample_type(page.dtype)
        width, height = page.imagewidth, page.imagelength
        # A strip or tile is decoded completely, even if little of it is inside the image.
        segment_pixels = width * min(height, page.rowsperstrip)
        if page.is_tiled:
            check_image_size(page.tilewidth, page.tilelength, context.max_pixels, "a tile")
            segment_pixels = page.tilewidth * page.tilelength * page.tiledepth
        pixel_bytes = page.samplesperpixel * page.dtype.itemsize
        if page.bitspersample <= 8 and page.compression in _PILLOW_COMPRESSIONS:
            image_bytes = 4 if page.tags.valueof("Orientation", 1) == 1 else 8  # Pillow rotates it.
            context.reserve_memory(width, height, image_bytes, segment_pixels * max(4, pixel_bytes))
            with contextlib.suppress(SyntaxError, ValueError):  # Pillow lacks this band layout.
                return _decode_with_pillow(content, page)
        _check_supported(page)
        segment_bytes = 0 if page.is_final else 3 * segment_pixels * pixel_bytes
        conversion_bytes = depth.get_conversion_bytes(page.samplesperpixel, page.dtype.itemsize)
        context.reserve_memory(width, height, conversion_bytes, segment_bytes)
        return _decode_with_tifffile(page, context.white_level)


def _find_main_page(file: tifffile.TiffFile) -> tifffile.TiffPage:
    """Returns the first page, unless that is a thumbnail. Rejects a camera's raw file."""
    first = file.pages.first
    pages = [first]
    with contextlib.suppress(ValueError, LookupError, struct.error):
        for offset in (first.subifds or ())[:_MAX_DIRECTORIES]:
            file.filehandle.seek(offset)
            pages.append(tifffile.TiffPage(file, index=(0, len(pages))))
        if first.is_reduced:
            pages += (page.aspage() for page in itertools.islice(file.pages, 1, _MAX_DIRECTORIES))
    is_raw = any(
        page.photometric in _RAW_PHOTOMETRICS or page.compression in _RAW_COMPRESSIONS
        for page in pages
    )
    if is_raw or (first.is_dng and first.is_reduced):
        raise create_raw_file_error("DNG" if first.is_dng else "such as NEF, ARW or PEF")
    return next((page for page in pages if not page.is_reduced), first)


def _decode_with_pillow(content: bytes, page: tifffile.TiffPage) -> DecoderOutput:
    file = io.BytesIO(content)
    if page is not page.parent.pages.first:  # Makes it the first page.
        layout = page.parent.tiff
        file.seek(layout.offsetsize)
        file.write(struct.pack(layout.offsetformat, page.offset))
        file.seek(0)
    image = TiffImageFile(file)
    if sorted(image.size) != sorted((page.imagewidth, page.imagelength)):
        raise ValueError("the size tags are ambiguous")
    return load_image(image)


def _check_supported(page: tifffile.TiffPage) -> None:
    for tag, value, is_supported in (
        ("Compression", page.compression, page.compression in _STREAM_COMPRESSIONS),
        ("PhotometricInterpretation", page.photometric, page.photometric in _MODES),
        ("ImageDepth", page.imagedepth, page.imagedepth == 1),
    ):
        if not is_supported:
            raise InvalidInputError(
                f"the TIFF file has {page.bitspersample}-bit samples with {tag} "
                f"{getattr(value, 'name', value)}, which is unsupported"
            )


def _decode_with_tifffile(page: tifffile.TiffPage, white_level: int | None) -> DecoderOutput:
    segment_ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))
    # tifffile fills missing segments with zeros.
    if len(page.dataoffsets) < np.prod(page.chunked) or (
        page.compression != COMPRESSION.NONE and max(segment_ends) > page.parent.filehandle.size
    ):
        raise ValueError("a strip or tile is missing")
    # The axes are (separate bands, depth, height, width, interleaved bands).
    array: Any = page.asarray(squeeze=False, maxworkers=1, buffersize=1 << 20)
    samples = array[0, 0] if len(array) == 1 else np.moveaxis(array[:, 0, ..., 0], 0, 2)
    if samples.dtype == bool:
        samples = samples.view(np.uint8)

    mode = _MODES[page.photometric]
    if mode == "P":
        palette = (np.asarray(page.colormap).T >> 8).astype(np.uint8)
        image = Image.fromarray(palette[samples[..., 0]])
    else:
        if mode != "CMYK" and page.extrasamples:
            mode += _ALPHA_BANDS.get(page.extrasamples[0], "")
        max_value = 2**page.bitspersample - 1
        white_level = white_level or _read_white_level(page)
        image = depth.convert_samples(samples, max_value, white_level, mode)
    del array, samples
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        image = image.point([*range(255, -1, -1), *range(256)][: 256 * len(mode)])
    orientation = page.tags.valueof("Orientation")
    if orientation not in range(1, 9):
        orientation = read_orientation({"xmp": page.tags.valueof("XMP")})
    return DecoderOutput(image, int(orientation))


def _read_white_level(page: tifffile.TiffPage) -> int | None:
    """Returns MaxSampleValue if it declares a bit depth. It can also be the brightest sample."""
    value = int(np.max(page.tags.valueof("MaxSampleValue", 0)))
    return value if value in (2**bits - 1 for bits in range(8, page.bitspersample)) else None
