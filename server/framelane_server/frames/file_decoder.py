"""Decodes image files on the CPU. Its output is the reference for every other decoder."""

from __future__ import annotations

import logging
import math
import re
import warnings
from collections.abc import Callable

from PIL import Image

from framelane_server.common.errors import InvalidInputError
from framelane_server.frames.decoders import jpeg, jpeg2000, jpegxl, pillow, png, pnm, webp
from framelane_server.frames.decoders.context import (
    DecodeContext,
    DecoderOutput,
    PixelQuotaExceededError,
    create_raw_file_error,
)
from framelane_server.frames.flatten import flatten_image
from framelane_server.frames.layout import FrameLayout, PixelFormat, expand_background
from framelane_server.frames.preprocess import Preprocess

__all__ = ["FileDecoder", "PixelQuotaExceededError"]


def _decode_tiff(data: memoryview, context: DecodeContext) -> DecoderOutput:
    from framelane_server.frames.decoders.tiff import decode_tiff  # tifffile is slow to import.

    return decode_tiff(data, context)


# Each format's signature and decoder. No other decoder is reachable.
_FORMATS: dict[str, tuple[bytes, Callable[[memoryview, DecodeContext], DecoderOutput]]] = {
    "JPEG": (rb"\xff\xd8\xff", jpeg.decode_jpeg),
    "PNG": (rb"\x89PNG\r\n\x1a\n", png.decode_png),
    "WEBP": (rb"RIFF....WEBP", webp.decode_webp),
    "GIF": (rb"GIF8[79]a", pillow.decode_gif),
    "BMP": (rb"BM", pillow.decode_bmp),
    "TIFF": (rb"II[*+]\0(?!....CR\x02)|MM\0[*+]", _decode_tiff),
    # After a generic major brand, the compatible brands name the codec.
    "AVIF": (rb"....ftyp(?:m[is]f1(?:....)+?)?avi[fs]", pillow.decode_avif),
    "HEIF": (rb"....ftyp(?:he[iv][cxms]|m[is]f1)", pillow.decode_heif),
    "JPEG 2000": (rb"\0\0\0\x0cjP  \r\n\x87\n|\xff\x4f\xff\x51", jpeg2000.decode_jpeg2000),
    "JPEG XL": (rb"\0\0\0\x0cJXL \r\n\x87\n|\xff\x0a", jpegxl.decode_jpegxl),
    "PNM": (rb"P[1-7fF][\s#]", pnm.decode_pnm),
}
_RAW_SIGNATURES = {
    "CR2": rb"II\*\0....CR\x02",
    "CR3": rb"....ftypcrx ",
    "CRW": rb"II....HEAPCCDR",
    "ORF": rb"IIR[OS]|MMOR",
    "RAF": rb"FUJIFILMCCD-RAW",
    "RW2": rb"IIU\0",
}
_SIGNATURE_BYTES = 64


class FileDecoder:
    """The constructor configures Pillow for the entire process. `decode` is thread-safe."""

    def __init__(self, max_pixels: int) -> None:
        self._max_pixels = max_pixels
        # Limits what Pillow allocates while it opens a file. It raises at twice this value.
        Image.MAX_IMAGE_PIXELS = (max_pixels + 1) // 2
        # Pillow zeroes a new image's blocks while it holds the GIL, unless they are so large
        # that they come directly from the kernel.
        Image.core.set_block_size(1 << 30)  # type: ignore[attr-defined]
        # A corrupt file is reported to the client, and must not write to the server's log.
        warnings.filterwarnings("ignore", module=r"PIL\.")
        for name in ("imagecodecs", "tifffile", "PIL.TiffImagePlugin"):
            logging.getLogger(name).disabled = True

    def decode(
        self,
        data: memoryview,
        allowed_pixels: float = math.inf,
        preprocess: Preprocess | None = None,
    ) -> tuple[FrameLayout, bytes | memoryview]:
        """Returns the first frame as 8-bit RGB or grey. The back end applies its orientation.

        Raises `PixelQuotaExceededError` if decoding needs the memory of more than `allowed_pixels`.
        `preprocess` supplies the model's `white_level` and `background`.
        """
        format_name = _identify_format(bytes(data[:_SIGNATURE_BYTES]))
        white_level = preprocess.white_level if preprocess else None
        background = preprocess.background if preprocess else None
        colour = expand_background(background) if background else None
        context = DecodeContext(self._max_pixels, allowed_pixels, white_level)
        pixels: bytes | memoryview
        try:
            image, orientation = _FORMATS[format_name][1](data, context)
            if isinstance(image, Image.Image):
                size = image.size
                pixel_format, pixels = flatten_image(image, colour)
            else:
                size, pixels = (image.shape[1], image.shape[0]), image.data.cast("B")
                pixel_format = PixelFormat.RGB if image.ndim == 3 else PixelFormat.GREY
        except (InvalidInputError, PixelQuotaExceededError, MemoryError, ImportError):
            raise
        except Image.DecompressionBombError as error:
            pixel_count = re.sub(r"\D", "", str(error).partition("exceeds")[0])
            raise InvalidInputError(
                f"the image has {pixel_count} pixels; "
                f"the limit is {self._max_pixels} (--max-pixels)"
            ) from error
        except Exception as error:  # Decoders raise many types, with messages about their code.
            part = "pixel data" if context.is_header_parsed else "header"
            raise InvalidInputError(
                f"the {format_name} file is truncated, damaged or unsupported: "
                f"its {part} is incomplete or invalid"
            ) from error
        return FrameLayout.create_packed(pixel_format, *size, orientation), pixels


def _identify_format(prefix: bytes) -> str:
    if not prefix:
        raise InvalidInputError("the file is empty")
    for name, (signature, _) in _FORMATS.items():
        if re.match(signature, prefix, re.DOTALL):
            return name
    for name, signature in _RAW_SIGNATURES.items():
        if re.match(signature, prefix, re.DOTALL):
            raise create_raw_file_error(name)
    raise InvalidInputError(
        f"not an image: the file starts with {prefix[:8]!r}, and is none of {', '.join(_FORMATS)}"
    )
