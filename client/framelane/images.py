"""Conversion of Pillow images, shared by the client and the server's decoder."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from framelane.frames import Pixels

_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_STRAIGHT_ALPHA_MODES = {"La": "LA", "RGBa": "RGBA"}
_SIGNED_SAMPLE_FORMAT = 2


def convert_image(image: Image.Image) -> Pixels | bytes:
    """Return the upright image as raw pixels or a TIFF file. Raises ValueError.

    Transparency and 16-bit samples are sent as an uncompressed TIFF, since they depend on the
    model's `background` and `white_level`, which the server applies.
    """
    try:
        image.load()
    except Exception as error:  # Decoders raise many types.
        raise ValueError(f"Pillow cannot load the image: {error}") from None
    source_tags = getattr(image, "tag_v2", {})
    sample_formats = source_tags.get(ExifTags.Base.SampleFormat, ())
    if image.mode in ("I", "F") or _SIGNED_SAMPLE_FORMAT in sample_formats:
        raise ValueError(
            "the image has signed, 32-bit or float samples, whose value for white is unknown; "
            "send it as a float32 frame with white_level"
        )
    image = apply_orientation(image, get_orientation(image))
    if image.mode.startswith("I;16"):
        return _encode_tiff(np.asarray(image, np.uint16), _get_depth_tags(source_tags))
    mode = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    if image.has_transparency_data:
        image = convert_to_rgba(image)
        if image.getchannel("A").getextrema() != (255, 255):
            return _encode_tiff(np.asarray(image), {})
    pixels = np.asarray(image if image.mode == mode else image.convert(mode))
    return Pixels(pixels, "grey" if mode == "L" else "rgb")


def _get_depth_tags(source_tags: Mapping[int, Any]) -> dict[int, Any]:
    """Return the TIFF tags that preserve the source's interpretation of 16-bit samples."""
    tag_ids = ExifTags.Base
    preserved_tags = tag_ids.PhotometricInterpretation, tag_ids.MaxSampleValue
    tags: dict[int, Any] = {tag: source_tags[tag] for tag in preserved_tags if tag in source_tags}
    if (bit_depth := source_tags.get(tag_ids.BitsPerSample, (16,))[0]) < 16:
        tags[tag_ids.MaxSampleValue] = 2**bit_depth - 1
    return tags


def _encode_tiff(samples: NDArray[Any], tags: dict[int, Any]) -> bytes:
    file = io.BytesIO()
    Image.fromarray(samples).save(file, "TIFF", tiffinfo=tags)
    return file.getvalue()


def convert_to_rgba(image: Image.Image) -> Image.Image:
    if image.mode in _STRAIGHT_ALPHA_MODES:
        image = image.convert(_STRAIGHT_ALPHA_MODES[image.mode])
    return image if image.mode == "RGBA" else image.convert("RGBA")


def apply_orientation(image: Image.Image, exif_orientation: int) -> Image.Image:
    # `ImageOps.exif_transpose` fails on corrupt metadata, which it writes out again.
    transpose = _TRANSPOSE_BY_ORIENTATION.get(exif_orientation)
    return image if transpose is None else image.transpose(transpose)


def get_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation that Pillow has not already applied to a loaded image."""
    with contextlib.suppress(Exception):  # Corrupt metadata does not invalidate the pixels.
        value = image.getexif().get(ExifTags.Base.Orientation, 1)
        if value in range(1, 9):
            return int(value)
    return 1
