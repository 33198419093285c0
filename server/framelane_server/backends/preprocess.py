"""Converts frames to an image model's input tensors on the CPU: the counterpart of resize.cu."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from framelane_server.backends.verification_inputs import DecodedImage
from framelane_server.frames.flatten import composite_alpha
from framelane_server.frames.layout import (
    ELEMENT_BYTES,
    FLOAT_FORMATS,
    PixelFormat,
    compute_plane_shapes,
)
from framelane_server.frames.preprocess import (
    FILTER_SUPPORT,
    ROTATION_STEP,
    SAMPLE_DTYPE,
    TENSOR_FORMAT,
    Preprocess,
    Size,
    pack_samples,
)
from framelane_server.model import ImageModelInfo

Arrays = list[NDArray[Any]]
PixelArray = NDArray[Any]  # (height, width, 1 or 3), uint8 or float32, from 0 to 255.

_EXACT_NEAREST_LENGTH = 8192  # The same as in resize.cu.
_MAX_CHUNK_PIXELS = 1 << 18  # Limits the temporary arrays of a rotation.


class InputBuffers:
    """The buffers for a batch of images, and for their masks if the network has a mask input."""

    def __init__(self, info: ImageModelInfo, row_count: int) -> None:
        self._settings = info.preprocess
        self._buffers = [np.zeros((row_count, *spec.shape[1:]), spec.dtype) for spec in info.inputs]

    def get_first_rows(self, count: int) -> Arrays:
        return self._get_arrays(count, self._settings.input_sizes[0])

    def iterate_batches(
        self, frames: Iterable[tuple[memoryview, bytes]]
    ) -> Iterator[tuple[Arrays, NDArray[np.void]]]:
        """Preprocesses (pixels, `SAMPLE_DTYPE` records) pairs. Each batch overwrites the last."""
        rows = (
            (frame, sample, index == 0)
            for frame, records in frames
            for index, sample in enumerate(np.frombuffer(records, SAMPLE_DTYPE))
        )
        for batch in itertools.batched(rows, len(self._buffers[0])):
            records = b"".join(sample.tobytes() for _, sample, _ in batch)
            arrays = self._get_arrays(len(batch), self._settings.find_input_size(records))
            for (frame, sample, starts_frame), image, *masks in zip(batch, *arrays, strict=True):
                if sample["format"] == TENSOR_FORMAT:
                    _copy_tensors(frame, sample, image, masks)
                    continue
                if starts_frame:
                    pixels = read_oriented_pixels(frame, sample)
                unpadded = preprocess_sample(self._settings, pixels, sample, image)
                for mask in masks:
                    mask[...] = 0
                    mask[unpadded] = 1
            yield arrays, np.frombuffer(records, SAMPLE_DTYPE)

    def _get_arrays(self, row_count: int, size: Size) -> Arrays:
        """Returns contiguous views of the buffers, for inputs of `size`."""
        pairs = zip(self._buffers, self._settings.get_input_shapes(size), strict=False)
        return [np.ndarray((row_count, *shape), buffer.dtype, buffer) for buffer, shape in pairs]


def preprocess_image(info: ImageModelInfo, image: DecodedImage) -> Arrays:
    """Returns the network's inputs for `image`, as a batch of 1."""
    return preprocess_images(info, [image])


def preprocess_images(info: ImageModelInfo, images: Sequence[DecodedImage]) -> Arrays:
    """Returns the network's inputs for `images`, as one batch."""
    frames = [
        (memoryview(data), pack_samples(info.preprocess, layout, ())) for layout, data in images
    ]
    return next(InputBuffers(info, len(frames)).iterate_batches(frames))[0]


def _copy_tensors(frame: memoryview, sample: np.void, image: NDArray[Any], masks: Arrays) -> None:
    image_offset, mask_offset, _ = sample["offsets"].tolist()
    image[...] = np.ndarray(image.shape, image.dtype, frame, image_offset)
    for mask in masks:
        has_mask = sample["pitches"][1]
        mask[...] = np.ndarray(mask.shape, mask.dtype, frame, mask_offset) if has_mask else 1


def read_oriented_pixels(frame: memoryview, sample: np.void) -> PixelArray:
    """Returns RGB or grey pixels with the orientation applied: a view of `frame` if possible."""
    pixel_format = PixelFormat(sample["format"])
    dtype = np.dtype("<f4" if pixel_format in FLOAT_FORMATS else "u1")
    shapes = compute_plane_shapes(pixel_format, *sample["size"].tolist())
    planes: list[PixelArray] = []
    for index, (row_count, row_bytes) in enumerate(shapes):
        element_bytes = ELEMENT_BYTES[pixel_format][index]
        shape = row_count, row_bytes // element_bytes, element_bytes // dtype.itemsize
        strides = int(sample["pitches"][index]), element_bytes, dtype.itemsize
        planes.append(np.ndarray(shape, dtype, frame, int(sample["offsets"][index]), strides))
    pixels = planes[0][..., :3]
    if pixel_format in (PixelFormat.RGBA, PixelFormat.BGRA) and sample["background"][3]:
        red, green, blue, _ = sample["background"].tolist()
        background = (red, green, blue) if pixel_format == PixelFormat.RGBA else (blue, green, red)
        pixels = np.asarray(composite_alpha(Image.fromarray(planes[0]), background))
    if len(planes) > 1:
        pixels = _convert_yuv(planes, sample["yuv"].tolist())
    elif pixel_format in (PixelFormat.BGR, PixelFormat.BGRA):
        pixels = pixels[..., ::-1]
    elif pixel_format in FLOAT_FORMATS:
        pixels = pixels * sample["gain"]

    orientation = sample["orientation"]
    if orientation in (2, 3, 7, 8):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 6, 7):
        pixels = pixels[::-1]
    return pixels.swapaxes(0, 1) if orientation >= 5 else pixels


def _convert_yuv(planes: list[PixelArray], coefficients: list[float]) -> PixelArray:
    height, width, _ = planes[0].shape
    luma, *chroma = (Image.fromarray(band) for plane in planes for band in plane.transpose(2, 0, 1))
    # Each chroma sample is replicated to 2×2 pixels, as in OpenCV.
    box = (0, 0, width / 2, height / 2)
    chroma = [band.resize((width, height), Image.Resampling.NEAREST, box) for band in chroma]
    black, gain, v_red, u_green, v_green, u_blue = coefficients
    matrix = tuple(
        value
        for u, v in ((0, v_red), (u_green, v_green), (u_blue, 0))
        for value in (gain, u, v, -gain * black - 128 * (u + v))
    )
    return np.asarray(Image.merge("RGB", [luma, *chroma]).convert("RGB", matrix))


def _read_rotated_region(oriented: PixelArray, sample: np.void) -> PixelArray:
    x, y, width, height = sample["region"].tolist()
    rotation = np.exp(1j * ROTATION_STEP * int(sample["rotation"]))  # Points are complex numbers.
    image_height, image_width, channel_count = oriented.shape
    region = np.zeros((height, width, channel_count), oriented.dtype)
    row_count = 1 + _MAX_CHUNK_PIXELS // width
    for start in range(0, height, row_count):
        rows = y + 0.5 + np.arange(start, min(height, start + row_count))[:, None]
        points = (x + 0.5 + np.arange(width) + 1j * rows) * rotation - (0.5 + 0.5j)
        is_inside = abs(points.real - (image_width - 1) / 2) <= image_width / 2
        is_inside &= abs(points.imag - (image_height - 1) / 2) <= image_height / 2
        xs = points.real[is_inside].clip(0, image_width - 1)
        ys = points.imag[is_inside].clip(0, image_height - 1)
        values = np.zeros((len(xs), channel_count))
        for tap_ys, tap_xs in itertools.product(
            *((np.floor(a), np.floor(a) + 1) for a in (ys, xs))
        ):
            weights = (1 - abs(tap_xs - xs)) * (1 - abs(tap_ys - ys))
            indices = tap_ys.clip(0, image_height - 1), tap_xs.clip(0, image_width - 1)
            values += oriented[indices[0].astype(int), indices[1].astype(int)] * weights[:, None]
        is_integer = oriented.dtype == np.uint8
        region[start : start + row_count][is_inside] = values + 0.5 if is_integer else values
    return region


def _convert_to_grey(rgb: PixelArray) -> PixelArray:
    if rgb.dtype == np.uint8:
        return np.asarray(Image.fromarray(rgb).convert("L"))[..., None]
    return rgb @ np.array([[0.299], [0.587], [0.114]], np.float32)


class _Axis:
    """One axis of a resize. Only the resized indices from `start` to `stop` are computed."""

    def __init__(self, source_size: int, resized_size: int, offset: int, input_size: int) -> None:
        self.source_size, self.resized_size = source_size, resized_size
        self.scale = source_size / resized_size
        self.start, self.stop = max(0, -offset), min(resized_size, input_size - offset)
        self.input_slice = slice(self.start + offset, self.stop + offset)

    def compute_nearest_indices(self, is_opencv: bool) -> NDArray[np.intp]:
        indices = np.arange(self.start, self.stop)
        if is_opencv:
            positions = indices * (1 / (self.resized_size / self.source_size))
        elif self.resized_size > _EXACT_NEAREST_LENGTH:
            positions = (indices + 0.5) * self.scale
        else:  # Pillow accumulates its steps, and the rounding of that sum decides ties.
            positions = np.cumsum([self.scale / 2] + [self.scale] * (self.stop - 1))[self.start :]
        return np.asarray(np.minimum(positions, self.source_size - 1), np.intp)

    def compute_window(self, radius: int) -> tuple[slice, float, float]:
        """Returns the source range that Pillow's filter reads, and the output's bounds in it."""
        start, stop = self.start * self.scale, min(self.stop * self.scale, self.source_size)
        support = radius * max(1, self.scale) + 1
        origin = max(0, math.floor(start - support))
        return slice(origin, math.ceil(stop + support)), start - origin, stop - origin

    def compute_fixed_point_taps(self) -> tuple[NDArray[np.intp], NDArray[np.int32]]:
        """Returns OpenCV's bilinear taps for 8-bit pixels, whose weights have 11 bits."""
        positions = ((np.arange(self.start, self.stop) + 0.5) * self.scale - 0.5).astype(np.float32)
        first = np.floor(positions)
        weights = np.rint((positions - first) * 2048).astype(np.int32)
        taps = np.stack([first, first + 1]).clip(0, self.source_size - 1)
        return taps.astype(np.intp), np.stack([2048 - weights, weights])

    def compute_taps(self, is_bicubic: bool) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
        """Returns OpenCV's source indices and weights, each of shape (taps, output pixels)."""
        support = 2 if is_bicubic else 1
        centres = (np.arange(self.start, self.stop) + 0.5) * self.scale - 0.5
        taps = np.floor(centres) + np.arange(1 - support, support + 1)[:, None]
        x, a = np.abs(taps - centres), -0.75
        weights = 1 - x
        if is_bicubic:
            inner, outer = ((a + 2) * x - a - 3) * x * x + 1, (((x - 5) * x + 8) * x - 4) * a
            weights = np.where(x < 1, inner, outer)
        return taps.clip(0, self.source_size - 1).astype(np.intp), weights.astype(np.float32)


def preprocess_sample(
    settings: Preprocess, oriented: PixelArray, sample: np.void, out: NDArray[Any]
) -> tuple[slice, slice]:
    """Writes one network input to `out`, and returns its rows and columns that are not padding."""
    x, y, width, height = sample["region"].tolist()
    resized_width, resized_height, left, top = sample["placement"].tolist()
    input_height, input_width = out.shape[1:] if settings.layout == "planar" else out.shape[:2]
    rows = _Axis(height, resized_height, top, input_height)
    columns = _Axis(width, resized_width, left, input_width)
    if sample["rotation"]:
        pixels = _read_rotated_region(oriented, sample)
    else:
        pixels = oriented[y : y + height, x : x + width]
    if settings.channels == "grey" and pixels.shape[2] == 3:
        pixels = _convert_to_grey(pixels)

    if settings.interpolation == "nearest":
        is_opencv = settings.resizer == "opencv"
        pixels = pixels[np.ix_(*(a.compute_nearest_indices(is_opencv) for a in (rows, columns)))]
    elif settings.resizer == "pillow":
        pixels = _resize_pillow(settings, pixels, rows, columns, bool(sample["vertical_first"]))
    else:
        pixels = _resize_opencv(pixels, rows, columns, settings.interpolation == "bicubic")

    shape = settings.channel_count, input_height, input_width
    planar = np.full(shape, np.reshape(settings.pad_value, (-1, 1, 1)), np.float32)
    canvas, unpadded = planar.transpose(1, 2, 0), (rows.input_slice, columns.input_slice)
    canvas[unpadded] = pixels[..., ::-1] if settings.channels == "bgr" else pixels
    canvas -= settings.get_means()
    canvas *= settings.compute_gains()
    if settings.fit == "pad":
        canvas[rows.input_slice.stop :] = canvas[:, columns.input_slice.stop :] = 0
    if settings.dtype == "uint8":
        canvas = np.rint(np.nan_to_num(canvas)).clip(0, 255)
    out[...] = canvas.transpose(2, 0, 1) if settings.layout == "planar" else canvas
    return unpadded


def _resize_pillow(
    settings: Preprocess, pixels: PixelArray, rows: _Axis, columns: _Axis, vertical_first: bool
) -> PixelArray:
    """Resizes with antialiasing, in one pass for each axis."""
    radius = FILTER_SUPPORT[settings.interpolation]
    source_rows, top, bottom = rows.compute_window(radius)
    source_columns, left, right = columns.compute_window(radius)
    pixels = pixels[source_rows, source_columns]
    width, height = columns.stop - columns.start, rows.stop - rows.start
    resample = Image.Resampling[settings.interpolation.upper()]

    def resize_bands(bands: PixelArray) -> PixelArray:
        image = Image.fromarray(np.ascontiguousarray(bands))
        if vertical_first:
            image = image.resize((image.width, height), resample, (0, top, image.width, bottom))
        image = image.resize((width, image.height), resample, (left, 0, right, image.height))
        if not vertical_first:
            image = image.resize((width, height), resample, (0, top, width, bottom))
        return np.asarray(image)

    if pixels.dtype == np.uint8 and pixels.shape[2] == 3:
        return resize_bands(pixels)
    return np.dstack([resize_bands(band) for band in pixels.transpose(2, 0, 1)])


def _resize_opencv(pixels: PixelArray, rows: _Axis, columns: _Axis, is_bicubic: bool) -> PixelArray:
    """Resizes without antialiasing, as OpenCV does."""
    if pixels.dtype == np.uint8 and not is_bicubic:
        return _resize_fixed_point(pixels, rows, columns)
    row_taps, row_weights = rows.compute_taps(is_bicubic)
    column_taps, column_weights = columns.compute_taps(is_bicubic)
    total = np.zeros((row_taps.shape[1], column_taps.shape[1], pixels.shape[2]), np.float32)
    for row, row_weight in zip(row_taps, row_weights, strict=True):
        selected = pixels[row]
        for column, column_weight in zip(column_taps, column_weights, strict=True):
            total += selected.take(column, axis=1) * np.outer(row_weight, column_weight)[..., None]
    return np.floor(total + 0.5).clip(0, 255) if pixels.dtype == np.uint8 else total


def _resize_fixed_point(pixels: PixelArray, rows: _Axis, columns: _Axis) -> PixelArray:
    """OpenCV truncates the first pass to 7 fractional bits, and each term of the second to 2."""
    (left, right), column_weights = columns.compute_fixed_point_taps()
    left_weight, right_weight = column_weights[..., None]
    total: Any = 2
    for row, row_weight in zip(*rows.compute_fixed_point_taps(), strict=True):
        selected = pixels[row]
        line = (
            selected.take(left, axis=1) * left_weight + selected.take(right, axis=1) * right_weight
        )
        total = total + ((line >> 4) * row_weight[:, None, None] >> 16)
    return np.asarray(total >> 2, np.uint8)
