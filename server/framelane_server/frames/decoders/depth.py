"""Scales arrays of integer samples, of up to 16 bits, to 8-bit images."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from framelane_server.common.errors import InvalidInputError

# A 16-bit file with no larger sample probably holds a sensor's 8, 10 or 12 bits, unscaled.
_MAX_AMBIGUOUS_SAMPLE = 4095
_MODES_BY_BAND_COUNT = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}


class UnknownWhiteLevelError(InvalidInputError):
    """Neither the file nor the model gives the sample value of white."""

    def __init__(self, max_sample: int) -> None:
        super().__init__(
            f"the file has 16-bit samples of at most {max_sample}, which would scale to black; "
            "set white_level under [preprocess] in model.toml, such as 4095 for 12-bit data"
        )
        self.max_sample = max_sample


def check_sample_type(dtype: np.dtype[Any]) -> None:
    if dtype.kind in "ub" and dtype.itemsize <= 2:
        return
    kind = {"u": "", "i": " signed", "f": " float"}.get(dtype.kind, " complex")
    raise InvalidInputError(
        f"the file has {8 * dtype.itemsize}-bit{kind} samples, whose value for white is unknown; "
        "send it as a float32 frame with white_level"
    )


def get_conversion_bytes(band_count: int, sample_bytes: int) -> int:
    """Returns the peak bytes per pixel of `convert_samples`: input, 8-bit array and image."""
    return band_count * sample_bytes + (4 if band_count == 1 else 10)


def convert_samples(
    samples: NDArray[Any], max_value: int, white_level: int | None, mode: str | None = None
) -> Image.Image:
    """Converts (height, width) or (height, width, bands) samples to an 8-bit image.

    `max_value` is the largest value that the file's bit depth allows, which is opaque in alpha.
    `white_level` replaces it for the colour bands of a file of more than 8 bits. `mode` is the
    result's, and by default grey or RGB, with alpha if there is one more band.
    """
    samples = np.atleast_3d(samples)
    height, width, band_count = samples.shape
    mode = mode or _MODES_BY_BAND_COUNT[band_count]
    colour_count = len(mode.rstrip("Aa"))
    if max_value <= 255 or white_level is None:
        white_level = max_value
        if max_value == 65535:
            max_sample = int(samples[..., :colour_count].max())
            if 0 < max_sample <= _MAX_AMBIGUOUS_SAMPLE:
                raise UnknownWhiteLevelError(max_sample)
    scaled = np.empty((height, width, len(mode)), np.uint8)
    for band in range(len(mode)):
        table = _build_table(white_level if band < colour_count else max_value, samples.itemsize)
        scaled[..., band] = table[samples[..., band]]
    return Image.frombytes(mode, (width, height), scaled.data)


def _build_table(white_level: int, sample_bytes: int) -> NDArray[np.uint8]:
    """Maps each sample to 8 bits. For a bit depth of 8 or more, that keeps the high 8 bits."""
    values = np.arange(256**sample_bytes).clip(max=white_level)
    if white_level < 255:
        return np.asarray(np.rint(values * (255 / white_level)), np.uint8)
    return np.asarray(values * 256 // (white_level + 1), np.uint8)
