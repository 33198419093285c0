"""A model's preprocessing settings, and the per-sample records that the back ends execute."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from framelane_server.common.errors import InvalidInputError, ModelError
from framelane_server.frames.layout import (
    FrameLayout,
    Region,
    compute_yuv_coefficients,
    expand_background,
)

Fit = Literal["stretch", "crop", "letterbox", "pad"]
Anchor = Literal["centre", "top_left"]
Rounding = Literal["down", "nearest"]
ScaleRule = Literal["inside", "least_change"]
Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos"]
Resizer = Literal["pillow", "opencv"]
Channels = Literal["rgb", "bgr", "grey"]
TensorLayout = Literal["planar", "interleaved"]
InputType = Literal["float32", "float16", "uint8"]
Size = tuple[int, int]  # Width and height.

# The radius of each filter, in pixels.
FILTER_SUPPORT = {"nearest": 0, "bilinear": 1, "bicubic": 2, "lanczos": 3}
MAX_INPUT_SIDE = 16384
TENSOR_FORMAT = 0  # In place of a `PixelFormat`: an input that needs no preprocessing.
MAX_REGIONS = 1024
MAX_AREA_RATIO = 10
ROTATION_STEP_COUNT = 65_532  # In a full turn, as in resize.cu. Right angles are exact.
ROTATION_STEP = 2 * math.pi / ROTATION_STEP_COUNT

# resize.cu reads these records as `struct Sample`.
SAMPLE_DTYPE = np.dtype(
    [
        ("base", "u8"),  # The frame's address, which the lane sets.
        ("offsets", "u8", 3),
        ("pitches", "u4", 3),
        ("format", "i4"),
        ("size", "i4", 2),
        ("orientation", "i4"),
        ("region", "i4", 4),
        ("placement", "i4", 4),
        ("vertical_first", "u2"),
        # If not 0, the region's axes are turned clockwise about the image's top left corner by this
        # many `ROTATION_STEP`s. Its pixels are then bilinear samples, and black beyond the image.
        ("rotation", "u2"),
        ("gain", "f4"),
        ("yuv", "f4", 6),
        # RGB, and 1 if alpha is composited over it. For resize.cu it is a compile-time constant.
        ("background", "u1", 4),
    ]
)
_FRAME_FIELDS = struct.Struct("<8x3Q3I4i")
_REGION_FIELDS = struct.Struct("<9i7f4B")


class Placement(NamedTuple):
    """An image's resized size, and the position of its top left corner in the network's input.

    `left` and `top` are negative where the image is cropped and positive where it is padded.
    """

    width: int
    height: int
    left: int
    top: int


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Preprocess:
    """The conversion of an oriented image to a network's input: `scale × (pixel − mean) / std`.

    Pixels range from 0 to 255. `mean` and `std` are in the order of `channels`.
    """

    width: int
    height: int
    # stretch: to width × height. crop: to `shortest_side`, then a centre crop.
    # letterbox: as large as fits, at `anchor`, on `pad_value`. pad: DETR's rule, to
    # `shortest_side` but at most `longest_side`, at the top left, on zeros after normalisation.
    fit: Fit = "stretch"
    shortest_side: int = 0
    longest_side: int = 0
    # If set, the size that the image is stretched to, covers (crop) or fits inside (letterbox and
    # pad). The result is then cropped or padded to width × height.
    resize_width: int = 0
    resize_height: int = 0
    # For pad with `resize_width`. least_change is DPT's rule: of the two factors that would make
    # one side match, it takes the one nearer to 1.
    scale_rule: ScaleRule = "inside"
    size_multiple: int = 1  # For pad: the resized sides are rounded to a multiple of this.
    # For pad: the sizes that the network runs at instead of width × height, which contains them
    # all. An image takes the smallest that contains it, so its padding must not affect the outputs.
    buckets: tuple[Size, ...] = ()
    crop_rounding: Rounding = "down"  # Transformers rounds down and torchvision to nearest.
    anchor: Anchor = "centre"
    pad_value: float | tuple[float, ...] = 0.0  # One value, or one for each channel.
    interpolation: Interpolation = "bilinear"
    resizer: Resizer = "pillow"  # Pillow antialiases; OpenCV does not.
    channels: Channels = "rgb"
    layout: TensorLayout = "planar"
    dtype: InputType = "float32"
    scale: float = 1.0
    mean: tuple[float, ...] = (0.0,)  # One value, or one for each channel; `std` likewise.
    std: tuple[float, ...] = (1.0,)
    mean_image: NDArray[np.float32] | None = None  # (height, width, channels); replaces `mean`.
    # The sample value of white in files of more than 8 bits. None reads it from each file.
    white_level: int | None = None
    # The RGB colour, or one grey value, that images with alpha are composited over.
    background: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        if (self.interpolation, self.resizer) == ("lanczos", "opencv"):
            raise ModelError('interpolation "lanczos" needs resizer "pillow": OpenCV\'s differs')

    @property
    def channel_count(self) -> int:
        return 1 if self.channels == "grey" else 3

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of one sample of the network's input."""
        return self.get_input_shapes((self.width, self.height))[0]

    @property
    def input_sizes(self) -> tuple[Size, ...]:
        """The sizes that the network runs at, by ascending area."""
        return tuple(sorted(self.buckets, key=math.prod)) or ((self.width, self.height),)

    def get_input_shapes(self, size: Size) -> tuple[tuple[int, int, int], tuple[int, int]]:
        """Returns the shapes of one image and of its mask, for an input of `size`."""
        plane, channel_count = (size[1], size[0]), self.channel_count
        if self.layout == "planar":
            return (channel_count, *plane), plane
        return (*plane, channel_count), plane

    def find_input_size(self, samples: bytes) -> Size:
        """Returns the smallest size that contains the bucket of each `SAMPLE_DTYPE` record."""
        if not self.buckets:
            return self.width, self.height
        return compute_bounding_size(self.find_buckets(samples))

    def find_buckets(self, samples: bytes) -> list[Size]:
        """Returns the smallest bucket for each `SAMPLE_DTYPE` record."""
        placements = np.frombuffer(samples, SAMPLE_DTYPE)["placement"].tolist()
        return [_find_bucket(self, (width, height)) for width, height, _, _ in placements]

    @property
    def needs_pad_value(self) -> bool:
        """Whether the input of some image has pixels of `pad_value`."""
        if self.fit in ("letterbox", "pad"):
            return self.fit == "letterbox"
        if self.resize_width:
            return self.resize_width < self.width or self.resize_height < self.height
        return self.fit == "crop" and self.shortest_side < max(self.width, self.height)

    def compute_gains(self) -> NDArray[np.float32]:
        """Returns `scale / std` for each channel."""
        return np.broadcast_to(self.scale / np.array(self.std), self.channel_count).astype("f4")

    def get_means(self) -> NDArray[np.float32]:
        """Returns the mean image, or the mean of each channel."""
        if self.mean_image is not None:
            return self.mean_image
        return np.broadcast_to(self.mean, self.channel_count).astype("f4")

    def compute_placement(self, width: int, height: int) -> Placement:
        """Returns the placement of a `width` × `height` image in the network's input."""
        width, height = self._compute_resized_size(width, height)
        if self.fit == "pad" or (self.fit == "letterbox" and self.anchor == "top_left"):
            return Placement(width, height, 0, 0)
        rounding = "nearest" if self.fit == "letterbox" else self.crop_rounding
        left = _compute_centre_offset(width - self.width, rounding)
        top = _compute_centre_offset(height - self.height, rounding)
        return Placement(width, height, left, top)

    def _compute_resized_size(self, width: int, height: int) -> tuple[int, int]:
        # Each formula has its library's order of operations, which decides how a tie is rounded.
        if self.fit == "stretch":
            return self.resize_width or self.width, self.resize_height or self.height
        if self.fit == "pad":
            size = self._compute_unpadded_size(width, height)
            if any(contains_size(input_size, size) for input_size in self.input_sizes):
                return size
        elif self.resize_width:  # timm's ResizeKeepRatio.
            ratios = width / self.resize_width, height / self.resize_height
            ratio = min(ratios) if self.fit == "crop" else max(ratios)
            return max(1, round(width / ratio)), max(1, round(height / ratio))
        elif self.fit == "crop":
            short, long = sorted((width, height))
            short, long = self.shortest_side, int(self.shortest_side * long / short)
            return (short, long) if width <= height else (long, short)
        # "letterbox", and "pad" where the library's size exceeds every input size.
        scale = max(min(w / width, h / height) for w, h in self.input_sizes)
        return self._round_size(width * scale, height * scale, round)

    def _compute_unpadded_size(self, width: int, height: int) -> Size:
        if self.resize_width:
            scales = self.resize_height / height, self.resize_width / width
            if self.scale_rule == "least_change":
                scale = min(scales, key=lambda scale: abs(1 - scale))
                return self._round_size(scale * width, scale * height, round)
            return self._round_size(width * min(scales), height * min(scales), int)
        short, long = sorted((width, height))
        exact_short: float = self.shortest_side
        if long / short * self.shortest_side > self.longest_side:
            exact_short = self.longest_side * short / long
        if round(exact_short) != short:
            short, long = round(exact_short), int(exact_short * long / short)
        short, long = self._round_size(short, long, int)
        return (short, long) if width <= height else (long, short)

    def _round_size(self, width: float, height: float, rounding: Callable[[float], int]) -> Size:
        step = self.size_multiple
        return max(1, rounding(width / step)) * step, max(1, rounding(height / step)) * step


def contains_size(outer: Size, inner: Size) -> bool:
    return inner[0] <= outer[0] and inner[1] <= outer[1]


def compute_bounding_size(sizes: Iterable[Size]) -> Size:
    widths, heights = zip(*sizes, strict=True)
    return max(widths), max(heights)


@functools.lru_cache(maxsize=4096)
def _find_bucket(preprocess: Preprocess, size: Size) -> Size:
    return next(bucket for bucket in preprocess.input_sizes if contains_size(bucket, size))


def _compute_centre_offset(excess: int, rounding: Rounding) -> int:
    """`excess` is the number of pixels to crop from one axis or, if negative, to pad it with."""
    if rounding == "down":
        return -(excess // 2)
    return -round(excess / 2) if excess > 0 else -excess // 2


class ClippedRegion(tuple[int, int, int, int]):
    """A region that is clipped at the right and bottom edges, once the image's size is known."""

    __slots__ = ()


def create_regions(fields: Iterable[tuple[int, int, int, int, bool]]) -> tuple[Region, ...]:
    """`fields` has each region's x, y, width, height and clip."""
    return tuple(
        ClippedRegion((x, y, w, h)) if clip else (x, y, w, h) for x, y, w, h, clip in fields
    )


def check_region_count(count: int) -> None:
    if count > MAX_REGIONS:
        raise InvalidInputError(f"the image has {count} regions; the limit is {MAX_REGIONS}")


def check_region_area(regions: tuple[Region, ...], max_pixels: int) -> None:
    """Limits the total area of `regions`, because each is resized separately."""
    area = sum(
        min(r[2] * r[3], max_pixels) if type(r) is ClippedRegion else r[2] * r[3] for r in regions
    )
    if area > MAX_AREA_RATIO * max_pixels:
        raise InvalidInputError(
            f"the regions cover {area} pixels in total; the limit is "
            f"{MAX_AREA_RATIO * max_pixels}, {MAX_AREA_RATIO} times --max-pixels"
        )


def pack_samples(preprocess: Preprocess, layout: FrameLayout, regions: tuple[Region, ...]) -> bytes:
    """Returns a `SAMPLE_DTYPE` record for each of `regions`, or one for the entire frame."""
    width, height = layout.oriented_size
    unused = (0,) * (3 - len(layout.offsets))
    planes = layout.offsets + unused + layout.pitches + unused
    frame_fields = _FRAME_FIELDS.pack(
        *planes, layout.format, layout.width, layout.height, layout.orientation
    )
    records: list[bytes] = []
    for region in regions or ((0, 0, width, height),):
        x, y, w, h = region
        if type(region) is ClippedRegion and x <= width and y <= height:
            w, h = min(w, max(width - x, 1)), min(h, max(height - y, 1))
            x, y = min(x, width - 1), min(y, height - 1)
            region = x, y, w, h
        if not (0 <= x < x + w <= width and 0 <= y < y + h <= height):
            raise InvalidInputError(
                f"the region {w}x{h} at ({x}, {y}) is empty, "
                f"or not inside the {width}x{height} image"
            )
        region_fields = _pack_region_fields(
            preprocess, region, layout.white_level, layout.luma_weights, layout.full_range
        )
        records += frame_fields, region_fields
    return b"".join(records)


def pack_tensor_sample(preprocess: Preprocess, image_offset: int, mask_offset: int | None) -> bytes:
    """Returns the `SAMPLE_DTYPE` record for one row of preprocessed input tensors.

    Each offset must be aligned to its tensor's type. Without `mask_offset`, the mask is all ones.
    """
    size = preprocess.width, preprocess.height
    if size not in preprocess.input_sizes:
        raise InvalidInputError(
            f"the model has no bucket of {size[0]}x{size[1]} for preprocessed tensors: send images"
        )
    offsets, pitches = (image_offset, mask_offset or 0, 0), (0, mask_offset is not None, 0)
    frame_fields = _FRAME_FIELDS.pack(*offsets, *pitches, TENSOR_FORMAT, *size, 1)
    return frame_fields + _REGION_FIELDS.pack(0, 0, *size, *size, 0, 0, *(0,) * 12)


@functools.lru_cache(maxsize=4096)
def _pack_region_fields(
    preprocess: Preprocess,
    region: Region,
    white_level: float,
    weights: tuple[float, float],
    full_range: bool,
) -> bytes:
    width, height = region[2:]
    placement = preprocess.compute_placement(width, height)
    # Pillow rounds between its two passes, so their order matters. It starts with the vertical
    # pass when that removes more than twice as many rows as the other removes columns.
    vertical_first = height - placement.height > max(0, 2 * (width - placement.width))
    colour = preprocess.background
    background = (*expand_background(colour), 1) if colour else (0, 0, 0, 0)
    gain, yuv = 255 / white_level, compute_yuv_coefficients(weights, full_range)
    return _REGION_FIELDS.pack(*region, *placement, vertical_first, gain, *yuv, *background)
