"""The image input types. They do not import gRPC, and accept NumPy or CuPy arrays.

A frame is validated on use, not on construction, so an invalid one fails only its own result.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
import PIL.Image
from numpy.typing import NDArray

if TYPE_CHECKING:
    from framelane.results import Box, Detection

type Format = Literal["rgb", "bgr", "rgba", "bgra", "grey", "nv12", "i420"]
type Matrix = Literal["bt601", "bt709"]
type FileSource = bytes | bytearray | memoryview | str | PathLike[str]
# Each region gets one prediction, so an empty sequence gets none. None means the whole image.
type Regions = Sequence[Region | Box | Detection]

# The numbers of the protocol's PixelFormat and ColourMatrix.
_UINT8_FORMATS = {"rgb": 1, "bgr": 2, "rgba": 3, "bgra": 4, "grey": 5, "nv12": 8, "i420": 9}
_FLOAT32_FORMATS = {"rgb": 6, "grey": 7}
_MATRICES = {"bt601": 0, "bt709": 1}

_CHANNEL_AXES = {"rgb": (3,), "bgr": (3,), "rgba": (4,), "bgra": (4,), "grey": ()}
_UINT8 = np.dtype("uint8")
_FLOAT32 = np.dtype("<f4")


class Region(NamedTuple):
    """A rectangle inside the upright image, in pixels."""

    x: int
    y: int
    width: int
    height: int


@dataclass(frozen=True, slots=True)
class MemoryRange:
    """Bytes in registered memory. They must not change until the frame's result has arrived."""

    name: str
    offset: int
    size: int


@dataclass(frozen=True, slots=True)
class File:
    """An image file: its bytes, its path, or its range in registered system memory."""

    source: FileSource | MemoryRange
    regions: Regions | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class RawFrame:
    """The fields that Pixels and SharedPixels share.

    `matrix` and `full_range` describe NV12 and I420. `white_level` is the value of white in a
    float32 frame, and must be None otherwise.
    """

    matrix: Matrix = "bt601"
    full_range: bool = False
    white_level: float | None = None
    regions: Regions | None = None

    if TYPE_CHECKING:
        # Each subclass declares this field, to control its order among the positional arguments.
        @property
        def format(self) -> Format: ...

    @property
    def wire_format(self) -> int:
        """The protocol's PixelFormat number."""
        if self.format not in _UINT8_FORMATS:
            raise ValueError(
                f"format must be one of {', '.join(_UINT8_FORMATS)}, got {self.format!r}"
            )
        if self.white_level is None:
            return _UINT8_FORMATS[self.format]
        if self.format not in _FLOAT32_FORMATS:
            raise ValueError(f"white_level requires float32 rgb or grey pixels, got {self.format}")
        if not 0 < self.white_level < math.inf:
            raise ValueError(f"white_level must be positive and finite, got {self.white_level}")
        return _FLOAT32_FORMATS[self.format]

    @property
    def wire_matrix(self) -> int:
        """The protocol's ColourMatrix number."""
        if self.matrix not in _MATRICES:
            raise ValueError(f"matrix must be one of {', '.join(_MATRICES)}, got {self.matrix!r}")
        return _MATRICES[self.matrix]


@dataclass(frozen=True, eq=False)
class Pixels(RawFrame):
    """A raw frame in arrays, with any row pitch.

    `data` is (H, W, C), or (H, W) for grey. For NV12 and I420 it is a tuple of planes, or one
    (H * 3 / 2, W) array as OpenCV lays it out.
    """

    data: Any
    format: Format = "rgb"

    def get_planes(self) -> tuple[Any, ...]:
        """Validate the frame, and return views of its planes. Raises ValueError.

        With h and w for half the height and width, rounded up, the shapes are (H, W, C) for packed
        colour, (H, W) for grey, (H, W) and (h, w, 2) for NV12, and (H, W), (h, w) and (h, w) for
        I420. Only one case copies: the chroma of an I420 frame in one array with padded rows.
        """
        expected_dtype = _FLOAT32 if self.wire_format in _FLOAT32_FORMATS.values() else _UINT8
        data = self.data
        is_packed = self.format in _CHANNEL_AXES
        has_separate_planes = not is_packed and isinstance(data, (tuple, list))
        for array in data if has_separate_planes else (data,):
            if getattr(array, "dtype", None) is not expected_dtype:
                self._check_dtype(array, expected_dtype)
        if is_packed:
            _check_packed_shape(data.shape, self.format)
            return (data,)
        return (
            _check_planes(data, self.format)
            if has_separate_planes
            else _split_planes(data, self.format)
        )

    def _check_dtype(self, array: Any, expected_dtype: np.dtype[Any]) -> None:
        dtype = getattr(array, "dtype", None)
        if dtype is None:
            raise ValueError(f"{self.format} pixels must be an array, got {type(array).__name__}")
        if dtype == expected_dtype:
            return
        if self.format not in _FLOAT32_FORMATS:
            raise ValueError(f"{self.format} pixels must be uint8, got {dtype}")
        if dtype == _FLOAT32:
            raise ValueError(
                "float32 pixels require the value of white: pass Pixels(..., white_level=1) or 255"
            )
        if dtype == _UINT8:
            raise ValueError("white_level requires float32 pixels, got uint8")
        raise ValueError(f"{self.format} pixels must be uint8 or float32, got {dtype}")


@dataclass(frozen=True, eq=False)
class SharedPixels(RawFrame):
    """A raw frame in registered memory. It is float32 if it has a `white_level`.

    Each plane is a `(MemoryRange, pitch)` pair, or a MemoryRange alone if its rows have no padding.
    NV12 and I420 may give one range that holds all their planes.
    """

    format: Format
    width: int
    height: int
    planes: Sequence[MemoryRange | tuple[MemoryRange, int]]


type Image = FileSource | PIL.Image.Image | NDArray[Any] | File | Pixels | SharedPixels


def _check_packed_shape(shape: tuple[int, ...], pixel_format: str) -> None:
    channels = _CHANNEL_AXES[pixel_format]
    if len(shape) < 2 or shape[2:] != channels or 0 in shape:
        expected_shape = ", ".join(map(str, ("height", "width", *channels)))
        raise ValueError(
            f"{pixel_format} pixels must have the shape ({expected_shape}), "
            f"all nonzero, got {shape}"
        )


def _check_planes(planes: Sequence[Any], pixel_format: str) -> tuple[Any, ...]:
    plane_count = 2 if pixel_format == "nv12" else 3
    if len(planes) != plane_count:
        raise ValueError(f"{pixel_format} must have {plane_count} planes, got {len(planes)}")
    luma = planes[0]
    shape = luma.shape
    if len(shape) != 2 or 0 in shape:
        raise ValueError(
            f"the Y plane must have the shape (height, width), all nonzero, got {shape}"
        )
    rows, columns = (shape[0] + 1) // 2, (shape[1] + 1) // 2
    if pixel_format == "i420":
        _, u, v = planes
        if not u.shape == v.shape == (rows, columns):
            raise ValueError(
                f"a Y plane of {shape} requires U and V planes of {(rows, columns)}, "
                f"got {u.shape} and {v.shape}"
            )
        return luma, u, v
    chroma = planes[1]
    if chroma.shape == (rows, columns, 2):
        return luma, chroma
    if chroma.shape == (rows, 2 * columns):
        return luma, chroma.reshape(rows, columns, 2)
    raise ValueError(
        f"a Y plane of {shape} requires a UV plane of {(rows, columns, 2)} or "
        f"{(rows, 2 * columns)}, got {chroma.shape}"
    )


def _split_planes(array: Any, pixel_format: str) -> tuple[Any, ...]:
    shape = array.shape
    if len(shape) != 2 or shape[0] % 3 or shape[1] % 2 or 0 in shape:
        raise ValueError(
            f"{pixel_format} in one array must have the shape (height * 3 / 2, width), with an "
            f"even height and width, got {shape}; pass a tuple of planes for odd sizes"
        )
    rows, columns = shape[0] // 3, shape[1] // 2
    luma, chroma = array[: 2 * rows], array[2 * rows :]
    if pixel_format == "nv12":
        return luma, chroma.reshape(rows, columns, 2)
    chroma = chroma.reshape(2 * rows, columns)
    return luma, chroma[:rows], chroma[rows:]
