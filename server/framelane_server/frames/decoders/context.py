"""A decoder's input and output types, and the limits that it checks before it allocates."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from framelane.images import get_orientation
from framelane_server.common.errors import InvalidInputError
from framelane_server.frames.layout import check_image_size

# The memory budget for each pixel of --max-pixels: 4 bytes in Pillow, and two packed copies.
BYTES_PER_PIXEL = 10


class PixelQuotaExceededError(Exception):
    """The file is within --max-pixels, but needs more than `DecodeContext.allowed_pixels`."""

    def __init__(self, required_pixels: int) -> None:
        self.required_pixels = required_pixels


class DecoderOutput(NamedTuple):
    # Loaded, with at most 8 bits per sample. An array is opaque: contiguous grey or RGB.
    image: Image.Image | NDArray[np.uint8]
    orientation: int  # The EXIF orientation that remains to be applied.


@dataclass(slots=True)
class DecodeContext:
    """The limits and settings for one file."""

    max_pixels: int
    allowed_pixels: float
    white_level: int | None
    is_header_parsed: bool = False

    def reserve_memory(
        self, width: int, height: int, bytes_per_pixel: float = 0, extra_bytes: float = 0
    ) -> None:
        """Checks the size, and charges the decoder's peak memory in pixels of --max-pixels."""
        check_image_size(width, height, self.max_pixels)
        peak_bytes = width * height * bytes_per_pixel + extra_bytes
        charged_pixels = max(width * height, math.ceil(peak_bytes / BYTES_PER_PIXEL))
        if charged_pixels > self.max_pixels:
            raise InvalidInputError(
                f"the image is {width}x{height}, but decoding this file needs the memory of "
                f"{charged_pixels} pixels; the limit is {self.max_pixels} (--max-pixels)"
            )
        if charged_pixels > self.allowed_pixels:
            raise PixelQuotaExceededError(charged_pixels)
        self.is_header_parsed = True


def load_image(image: Image.Image) -> DecoderOutput:
    """Decodes the pixels of an image that Pillow has opened."""
    image.load()
    return DecoderOutput(image, get_orientation(image))


def read_orientation(metadata: dict[str, Any]) -> int:
    """Returns the orientation in EXIF or XMP data, under the keys of Pillow's `Image.info`."""
    image = Image.Image()
    image.info.update(metadata.items())
    return get_orientation(image)


def create_raw_file_error(format_name: str) -> InvalidInputError:
    return InvalidInputError(
        f"camera raw files ({format_name}) are unsupported; export the image as JPEG, PNG or TIFF"
    )
