"""Converts a decoded image of any mode to packed RGB or grey, without its alpha."""

from __future__ import annotations

import io
from collections.abc import Iterator

import numpy as np
from PIL import Image

from framelane.images import convert_to_rgba
from framelane_server.frames.layout import Colour, PixelFormat

_STRIP_PIXELS = 1 << 18
_MAX_CONSTANT_RANGE = 4  # Lossy compression leaves this much variation in a constant colour.


def composite_alpha(image: Image.Image, background: Colour) -> Image.Image:
    """Composites an RGBA image over `background`. resize.cu has the same arithmetic."""
    result = Image.new("RGB", image.size, background)
    result.paste(image, mask=image)
    return result


def flatten_image(image: Image.Image, background: Colour | None) -> tuple[PixelFormat, bytes]:
    """Composites alpha over `background`. Without one, drops alpha unless it is all the content."""
    if not image.has_transparency_data:
        background = None
    elif background is None:
        background = _choose_background(image)
    is_grey = background is None and image.mode in ("1", "L", "LA", "La")
    pixel_format, mode = (PixelFormat.GREY, "L") if is_grey else (PixelFormat.RGB, "RGB")
    if image.mode == mode and background is None:
        return pixel_format, image.tobytes()
    pixels = io.BytesIO()
    for strip in iterate_strips(image):
        if background is not None:
            strip = composite_alpha(convert_to_rgba(strip), background)
        elif strip.has_transparency_data:
            strip = convert_to_rgba(strip)
        pixels.write(strip.convert(mode).tobytes())
    return pixel_format, pixels.getvalue()


def iterate_strips(image: Image.Image) -> Iterator[Image.Image]:
    """Yields copies of a few rows at a time, so that converting them needs little memory."""
    row_count = _STRIP_PIXELS // image.width
    for top in range(0, image.height, row_count):
        yield image.crop((0, top, image.width, min(top + row_count, image.height)))


def _choose_background(image: Image.Image) -> Colour | None:
    """Returns black or white, whichever contrasts, if only the alpha of `image` varies."""
    minima, maxima = np.full(4, 255), np.zeros(4, int)
    for strip in iterate_strips(image):
        lows, highs = np.transpose(convert_to_rgba(strip).getextrema())
        minima, maxima = np.minimum(minima, lows), np.maximum(maxima, highs)
        if (maxima - minima)[:3].max() > _MAX_CONSTANT_RANGE:
            return None
    if minima[3] == maxima[3]:
        return None
    return (0, 0, 0) if minima[:3] @ (0.299, 0.587, 0.114) >= 128 else (255, 255, 255)
