"""The memory layout of a frame, and the validation that needs no access to its pixels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from framelane_server.common.errors import InvalidInputError

Colour = tuple[int, int, int]

MAX_FRAME_SIDE = 65_535

Region = tuple[int, int, int, int]  # x, y, width and height, after the orientation is applied.
PlaneShape = tuple[int, int]  # The row count, and the bytes in a row without padding.


class PixelFormat(IntEnum):
    """The values match `PixelFormat` in vision.proto, and resize.cu."""

    RGB = 1
    BGR = 2
    RGBA = 3
    BGRA = 4
    GREY = 5
    RGB_FLOAT32 = 6
    GREY_FLOAT32 = 7
    NV12 = 8
    I420 = 9


FLOAT_FORMATS = (PixelFormat.RGB_FLOAT32, PixelFormat.GREY_FLOAT32)
# The bytes of one element in each plane. Planes after the first have half the width and height.
ELEMENT_BYTES = {
    PixelFormat.RGB: (3,),
    PixelFormat.BGR: (3,),
    PixelFormat.RGBA: (4,),
    PixelFormat.BGRA: (4,),
    PixelFormat.GREY: (1,),
    PixelFormat.RGB_FLOAT32: (12,),
    PixelFormat.GREY_FLOAT32: (4,),
    PixelFormat.NV12: (1, 2),
    PixelFormat.I420: (1, 1, 1),
}


class FrameLayout(NamedTuple):
    """A frame as it is stored, before its EXIF orientation is applied."""

    format: PixelFormat
    width: int
    height: int
    offsets: tuple[int, ...]  # Of each plane: from the frame's start, or an address on the GPU.
    pitches: tuple[int, ...]
    orientation: int = 1
    bt709: bool = False
    full_range: bool = False
    white_level: float = 255.0
    bt2020: bool = False  # Only video has this matrix.

    @classmethod
    def create_packed(
        cls, pixel_format: PixelFormat, width: int, height: int, orientation: int
    ) -> FrameLayout:
        pitch = width * ELEMENT_BYTES[pixel_format][0]
        return cls(pixel_format, width, height, (0,), (pitch,), orientation)

    @property
    def luma_weights(self) -> tuple[float, float]:
        """The weights of red and blue in the colour matrix, which is BT.601 by default."""
        if self.bt2020:
            return 0.2627, 0.0593
        return (0.2126, 0.0722) if self.bt709 else (0.299, 0.114)

    @property
    def oriented_size(self) -> tuple[int, int]:
        return (self.height, self.width) if self.orientation >= 5 else (self.width, self.height)


def compute_plane_shapes(pixel_format: PixelFormat, width: int, height: int) -> list[PlaneShape]:
    first, *chroma = ELEMENT_BYTES[pixel_format]
    chroma_shapes = (((height + 1) // 2, (width + 1) // 2 * size) for size in chroma)
    return [(height, width * first), *chroma_shapes]


def check_image_size(width: int, height: int, max_pixels: int, subject: str = "the image") -> None:
    if not (0 < width <= MAX_FRAME_SIDE and 0 < height <= MAX_FRAME_SIDE):
        raise InvalidInputError(
            f"{subject} is {width}x{height}; each side must be from 1 to {MAX_FRAME_SIDE} pixels"
        )
    if width * height > max_pixels:
        raise InvalidInputError(
            f"{subject} is {width}x{height}, {width * height} pixels; "
            f"the limit is {max_pixels} (--max-pixels)"
        )


def check_float_frame(white_level: float, byte_counts: Sequence[int]) -> None:
    """Checks a float frame's white level, and that its addresses and pitches are aligned."""
    if not (math.isfinite(white_level) and white_level > 1e-6):
        raise InvalidInputError(
            f"a float frame needs white_level, usually 1 or 255; got {white_level}"
        )
    if any(count % 4 for count in byte_counts):
        raise InvalidInputError("a float frame's offset and pitch must be multiples of 4 bytes")


def compute_yuv_coefficients(weights: tuple[float, float], full_range: bool) -> tuple[float, ...]:
    """Returns black, luma gain, and the gains of V-128 and U-128: V_R, U_G, V_G and U_B."""
    red, blue = weights
    green = 1 - red - blue
    black, luma, chroma = (0.0, 1.0, 1.0) if full_range else (16.0, 255 / 219, 255 / 224)
    v_red, u_blue = 2 * (1 - red) * chroma, 2 * (1 - blue) * chroma
    return black, luma, v_red, -u_blue * blue / green, -v_red * red / green, u_blue


class MemoryRange(NamedTuple):
    """A byte range in shared memory that a client has registered."""

    name: str
    offset: int
    nbytes: int


Buffer = memoryview | MemoryRange


class FrameSource(NamedTuple):
    """An image file in one buffer or, with a layout, raw pixels.

    Raw pixels have one buffer, which the layout's offsets point into, or one for each plane.
    """

    buffers: tuple[Buffer, ...]
    layout: FrameLayout | None = None
    regions: tuple[Region, ...] = ()


def compute_plane_layout(
    pixel_format: PixelFormat, width: int, height: int, sizes: Sequence[int], pitches: Sequence[int]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns each plane's offset and pitch, from each buffer's size and pitch (0 if packed)."""
    shapes = compute_plane_shapes(pixel_format, width, height)
    subject = f"a {width}x{height} {pixel_format.name} frame"
    if len(sizes) not in (1, len(shapes)):
        expected = "1 plane" if len(shapes) == 1 else f"1 buffer or {len(shapes)} planes"
        raise InvalidInputError(f"{subject} has {expected}, not {len(sizes)}")
    if len(sizes) == 1:
        return _locate_planes(subject, shapes, sizes[0], pitches[0])
    plane_pitches: tuple[int, ...] = ()
    for index, (shape, size, pitch) in enumerate(zip(shapes, sizes, pitches, strict=True)):
        plane_pitches += _locate_planes(f"plane {index} of {subject}", [shape], size, pitch)[1]
    return (0,) * len(shapes), plane_pitches


def _locate_planes(
    subject: str, shapes: Sequence[PlaneShape], size: int, pitch: int
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns the offsets and pitches of consecutive planes in one buffer of `size` bytes."""
    (row_count, row_bytes), *chroma = shapes
    pitch = pitch or row_bytes
    if pitch < row_bytes:
        raise InvalidInputError(f"{subject} has rows of {row_bytes} bytes, but pitch {pitch}")
    offsets, pitches, max_size = [0], [pitch], pitch * row_count
    for row_count, row_bytes in chroma:
        offsets.append(max_size)
        pitches.append(max(row_bytes, -(-pitch // len(chroma))))
        max_size += pitches[-1] * row_count
    min_size = max_size - pitches[-1] + row_bytes  # The last row needs no padding.
    # A longer buffer is also rejected: it implies another format, pitch or gap between planes.
    if not min_size <= size <= max_size:
        expected = f"{min_size}" if min_size == max_size else f"{min_size} to {max_size}"
        raise InvalidInputError(f"{subject} with pitch {pitch} needs {expected} bytes, not {size}")
    return tuple(offsets), tuple(pitches)


def expand_background(background: tuple[float, ...]) -> Colour:
    """Returns `Preprocess.background` as 8-bit RGB."""
    red, green, blue = map(round, background * (3 // len(background)))
    return red, green, blue
