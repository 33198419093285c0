"""The sample records of crops and tiles, and the pixels of rotated crops on each device."""

import math

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from framelane import Box
from framelane.regions import resolve_regions
from framelane_server.backends.preprocess import preprocess_sample, read_oriented_pixels
from framelane_server.common.tensors import TensorSpec
from framelane_server.frames.crops import compute_box_regions, rotate_samples, set_regions
from framelane_server.frames.layout import FrameLayout, PixelFormat
from framelane_server.frames.preprocess import (
    SAMPLE_DTYPE,
    Preprocess,
    create_regions,
    pack_samples,
)
from framelane_server.frames.tiles import TileGrid


def create_samples(preprocess, layout, count):
    return np.frombuffer(pack_samples(preprocess, layout, ()), SAMPLE_DTYPE).repeat(count)


@pytest.mark.parametrize(
    "settings",
    [
        {"fit": "stretch"},
        {"fit": "letterbox"},
        {"fit": "crop", "shortest_side": 37},
        {"fit": "crop", "shortest_side": 27, "crop_rounding": "nearest"},
        {"fit": "crop", "resize_width": 36, "resize_height": 40},
        {"fit": "pad", "shortest_side": 20, "longest_side": 32},
    ],
    ids=lambda settings: settings["fit"],
)
def test_crop_records_equal_those_of_a_clients_boxes(settings):
    preprocess = Preprocess(width=32, height=32, **settings)
    layout = FrameLayout.create_packed(PixelFormat.RGB, 90, 300, orientation=6)
    corners = np.random.default_rng(0).uniform(-20, 320, (500, 2, 2)).clip(0, (300, 90))
    boxes = np.sort(corners, axis=1).reshape(-1, 4).astype(np.float32)
    samples = create_samples(preprocess, layout, len(boxes))
    set_regions(samples, compute_box_regions(samples, boxes, 0), preprocess)
    regions = create_regions(resolve_regions(Box(*box) for box in boxes.tolist()))
    assert samples.tobytes() == pack_samples(preprocess, layout, regions)


def test_tiles_cover_the_region_and_their_centres_partition_it():
    rng = np.random.default_rng(0)
    for width, height, size in rng.integers(4, 90, (200, 3)).tolist():
        grid = TileGrid.from_region([5, 7, width, height], size, rng.uniform(0, 0.9))
        positions = np.arange((height + 7) * (width + 5)).reshape(height + 7, width + 5)
        stitched = np.zeros((height, width), int)
        tiles = zip(grid.compute_regions().tolist(), grid.iterate_centres(), strict=True)
        for (x, y, w, h), (source, target) in tiles:
            assert (w, h) == (min(size, width), min(size, height))
            stitched[target] += positions[y : y + h, x : x + w][source]
        np.testing.assert_array_equal(stitched, positions[7:, 5:])


def test_the_last_tile_of_each_axis_ends_at_the_edge():
    regions = TileGrid.from_region([0, 0, 1500, 640], 640, 0.2).compute_regions()
    assert regions.tolist() == [[0, 0, 640, 640], [512, 0, 640, 640], [860, 0, 640, 640]]


def compute_inputs(device, preprocess, data, samples):
    inputs = np.zeros((len(samples), *preprocess.shape), np.float32)
    if device == "cpu":
        for sample, row in zip(samples, inputs, strict=True):
            preprocess_sample(preprocess, read_oriented_pixels(data.data, sample), sample, row)
        return inputs
    import cupy as cp

    from framelane_server.cuda.kernels import ResizeKernel

    frame, outputs, stream = cp.asarray(data), cp.asarray(inputs), cp.cuda.Stream()
    samples["base"] = frame.data.ptr
    records = cp.asarray(samples.view(np.uint8))
    kernel = ResizeKernel(preprocess, TensorSpec("image", "float32", (-1, *preprocess.shape)))
    kernel.launch(stream, records.data.ptr, len(samples), outputs.data.ptr, 0)
    stream.synchronize()
    return outputs.get()


def create_frame(pixel_format, orientation):
    """Return a smooth frame's layout, its bytes and its upright RGB pixels."""
    small = np.random.default_rng(orientation).integers(40, 216, (6, 8, 3), np.uint8)
    rgb = cv2.resize(small, (96, 72), interpolation=cv2.INTER_LINEAR)
    layout, data = FrameLayout.create_packed(pixel_format, 96, 72, orientation), rgb
    if pixel_format == PixelFormat.I420:
        data = cv2.cvtColor(rgb, cv2.COLOR_RGB2YUV_I420)
        rgb = cv2.cvtColor(data, cv2.COLOR_YUV2RGB_I420)
        layout = layout._replace(offsets=(0, 96 * 72, 96 * 90), pitches=(96, 48, 48))
    elif pixel_format == PixelFormat.RGB_FLOAT32:
        data = rgb.astype(np.float32)
    image = Image.fromarray(rgb)
    image.getexif()[0x0112] = orientation
    return layout, data.reshape(-1).view(np.uint8), np.asarray(ImageOps.exif_transpose(image))


@pytest.mark.parametrize(
    ("pixel_format", "orientation"),
    [
        *((PixelFormat.RGB, orientation) for orientation in range(1, 9)),
        (PixelFormat.I420, 1),
        (PixelFormat.RGB_FLOAT32, 6),
    ],
)
def test_a_rotated_crop_equals_opencvs_warp(device, pixel_format, orientation):
    preprocess = Preprocess(width=40, height=24, layout="interleaved")
    layout, data, upright = create_frame(pixel_format, orientation)
    angles = [0, 0.3, -0.7, math.pi / 2, 2.5]
    boxes = np.float32([[35.3, 36.8, 30 + 5 * index, 17, a] for index, a in enumerate(angles)])
    samples = create_samples(preprocess, layout, len(boxes))
    set_regions(samples, regions := rotate_samples(samples, boxes, 0.1), preprocess)
    inputs = compute_inputs(device, preprocess, data, samples)
    for box, (x, y, width, height), actual in zip(boxes, regions.tolist(), inputs, strict=True):
        rotation = np.exp(1j * box[4])
        assert (width, height) == (round(1.2 * box[2]), 20)
        assert abs(complex(x + width / 2, y + height / 2) * rotation - complex(*box[:2])) < 0.71
        origin = complex(x + 0.5, y + 0.5) * rotation - (0.5 + 0.5j)
        cos, sin = rotation.real, rotation.imag
        matrix = np.array([[cos, -sin, origin.real], [sin, cos, origin.imag]])
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        crop = Image.fromarray(cv2.warpAffine(upright, matrix, (width, height), flags=flags))
        errors = abs(actual - np.asarray(crop.resize((40, 24), Image.Resampling.BILINEAR)))
        assert errors.mean() < 0.6
        assert errors.max() <= 3


def test_a_rotated_crop_is_black_beyond_the_image(device):
    preprocess = Preprocess(width=40, height=24, layout="interleaved")
    layout, data, upright = create_frame(PixelFormat.RGB, 1)
    boxes = np.float32([[0, 0, 40, 24, 0], [96, 72, 40, 24, math.pi], [1e9, 0, 1e9, 0, 1e9]])
    samples = create_samples(preprocess, layout, len(boxes))
    set_regions(samples, rotate_samples(samples, boxes, 0), preprocess)
    expected = np.zeros((3, 24, 40, 3))
    expected[0, 12:, 20:], expected[1, 12:, 20:] = upright[:12, :20], upright[:-13:-1, :-21:-1]
    np.testing.assert_array_equal(compute_inputs(device, preprocess, data, samples), expected)
