"""Both back ends' preprocessing against Pillow and OpenCV, on seeded random cases."""

import itertools
from typing import get_args

import cv2
import numpy as np
import pytest

from framelane_server.backends.preprocess import preprocess_sample, read_oriented_pixels
from framelane_server.frames.layout import FLOAT_FORMATS, FrameLayout, PixelFormat
from framelane_server.frames.preprocess import (
    SAMPLE_DTYPE,
    Fit,
    Interpolation,
    Preprocess,
    Resizer,
    pack_samples,
)
from tests.support import reference


def preprocess_on_cpu(settings, frames):
    inputs, masks = [], []
    for layout, data, regions in frames:
        for sample in np.frombuffer(pack_samples(settings, layout, regions), SAMPLE_DTYPE):
            inputs.append(np.empty(settings.shape, settings.dtype))
            masks.append(np.zeros((settings.height, settings.width)))
            pixels = read_oriented_pixels(memoryview(data), sample)
            masks[-1][preprocess_sample(settings, pixels, sample, inputs[-1])] = 1
    return np.array(inputs), np.array(masks)


def preprocess_on_gpu(settings, frames, shape=None):
    import cupy as cp

    from framelane_server.common.tensors import TensorSpec
    from framelane_server.cuda.kernels import ResizeKernel

    # Each frame has an allocation of exactly its size, so compute-sanitizer sees any invalid read.
    with cp.cuda.using_allocator(None):
        device_arrays = [cp.asarray(np.frombuffer(data, np.uint8)) for _, data, _ in frames]
        parts = [
            np.frombuffer(pack_samples(settings, f[0], f[2]), SAMPLE_DTYPE).copy() for f in frames
        ]
        for part, array in zip(parts, device_arrays, strict=True):
            part["base"] = array.data.ptr
        samples = np.concatenate(parts)
        image = TensorSpec("image", settings.dtype, (len(samples), *(shape or settings.shape)))
        mask = TensorSpec("mask", "int64", (len(samples), settings.height, settings.width))
        inputs, masks = (cp.zeros(t.shape, t.dtype) for t in (image, mask))
        records, stream = cp.asarray(samples.view(np.uint8)), cp.cuda.get_current_stream()
        ResizeKernel(settings, image, mask).launch(
            stream, records.data.ptr, len(samples), inputs.data.ptr, masks.data.ptr
        )
        return inputs.get(), masks.get()


@pytest.fixture
def preprocess(device):
    return preprocess_on_gpu if device == "cuda" else preprocess_on_cpu


def choose_option(rng, *choices):
    return choices[rng.integers(len(choices))]


def generate_settings(rng, fit, interpolation, resizer):
    width, height = (int(side) for side in rng.integers(5, 100, 2))
    channels, dtype = (
        choose_option(rng, "rgb", "bgr", "grey"),
        choose_option(rng, "float32", "float16", "uint8"),
    )
    channel_count = 1 if channels == "grey" else 3
    normalisation = {
        "scale": choose_option(rng, 1.0, 1 / 255),
        "mean": tuple(rng.uniform(0, 255, channel_count)),
        "std": tuple(rng.uniform(0.2, 60, channel_count)),
        "mean_image": choose_option(
            rng, None, rng.uniform(0, 255, (height, width, channel_count)).astype("f4")
        ),
    }
    return Preprocess(
        width=width,
        height=height,
        fit=fit,
        shortest_side=max(width, height) + choose_option(rng, 0, 9)
        if fit == "crop"
        else min(width, height),
        longest_side=max(width, height),
        crop_rounding=choose_option(rng, "down", "nearest"),
        anchor=choose_option(rng, "centre", "top_left"),
        pad_value=choose_option(rng, 0.0, 114.0),
        interpolation=interpolation,
        resizer=resizer,
        channels=channels,
        layout=choose_option(rng, "planar", "interleaved"),
        dtype=dtype,
        **({} if dtype == "uint8" else normalisation),
    )


def generate_frame(rng, pixel_format, width, height):
    """Returns the layout and data of a noise frame with random padding, and its RGB pixels."""

    def generate_noise(*shape):
        return rng.integers(0, 256, shape, np.uint8)

    colour = {}
    if pixel_format in (PixelFormat.NV12, PixelFormat.I420):
        y, (u, v) = (
            generate_noise(height, width),
            generate_noise(2, (height + 1) // 2, (width + 1) // 2),
        )
        planes = [y, np.dstack([u, v])] if pixel_format == PixelFormat.NV12 else [y, u, v]
        matrix, full_range = choose_option(rng, "bt601", "bt709"), choose_option(rng, False, True)
        colour = {"bt709": matrix == "bt709", "full_range": full_range}
        rgb = reference.convert_yuv_to_rgb(y, u, v, matrix, full_range)
    else:
        order = {"GREY": [0], "RGB": [0, 1, 2], "BGR": [2, 1, 0], "RGBA": [0, 1, 2, 3]}
        order = (order | {"BGRA": [2, 1, 0, 3]})[pixel_format.name.removesuffix("_FLOAT32")]
        rgba = generate_noise(height, width, 4)
        planes, rgb = [rgba[..., order]], rgba[..., [0, 0, 0] if order == [0] else [0, 1, 2]]
        if pixel_format in FLOAT_FORMATS:
            colour = {"white_level": choose_option(rng, 1.0, 255.0)}
            planes = [(planes[0] * (colour["white_level"] / 255)).astype("f4")]
            rgb = rgb.astype("f4")

    data, offsets, pitches = b"", [], []
    for plane in planes:
        rows = np.ascontiguousarray(plane).reshape(len(plane), -1).view(np.uint8)
        padding = plane.itemsize * choose_option(rng, 0, 1, 37)
        offsets.append(len(data))
        pitches.append(rows.shape[1] + padding)
        data += np.hstack([rows, generate_noise(len(rows), padding)]).tobytes()[: -padding or None]
    orientation = int(rng.integers(1, 9))
    layout = FrameLayout(
        pixel_format, width, height, (*offsets,), (*pitches,), orientation, **colour
    )
    return layout, data, reference.apply_exif_orientation(rgb, orientation)


def generate_region(rng, width, height):
    x, y = int(rng.integers(width)), int(rng.integers(height))
    return x, y, int(rng.integers(1, width - x + 1)), int(rng.integers(1, height - y + 1))


def assert_matches_reference(settings, actual, rgb):
    expected, _ = reference.compute_network_input(settings, np.ascontiguousarray(rgb))
    if settings.dtype == "uint8":
        expected = np.rint(expected).clip(0, 255)
    if settings.layout == "planar":
        actual = actual.transpose(1, 2, 0)
    gains = settings.compute_gains()
    # FP16 itself rounds by up to an eighth of a level.
    max_error = 2.125 if settings.dtype == "float16" else 2.001
    reference.assert_images_close(actual / gains, expected / gains, max_error=max_error)


@pytest.mark.parametrize(
    ("interpolation", "resizer"),
    [
        pair
        for pair in itertools.product(get_args(Interpolation), get_args(Resizer))
        if pair != ("lanczos", "opencv")
    ],
)
@pytest.mark.parametrize("fit", get_args(Fit))
def test_a_mixed_batch_matches_pillow_and_opencv(preprocess, fit, interpolation, resizer):
    rng = np.random.default_rng(list(f"{fit} {interpolation} {resizer}".encode()))
    settings = generate_settings(rng, fit, interpolation, resizer)
    frames, images = [], []
    for pixel_format in [*PixelFormat] * 4:
        width, height = (
            int(rng.integers(1, choose_option(rng, 8, 120, 120, 500))) for _ in range(2)
        )
        layout, data, rgb = generate_frame(rng, pixel_format, width, height)
        regions = [
            generate_region(rng, *layout.oriented_size) for _ in range(choose_option(rng, 0, 0, 3))
        ]
        frames.append((layout, data, tuple(regions)))
        images += [rgb[y : y + h, x : x + w] for x, y, w, h in regions] or [rgb]

    inputs, masks = preprocess(settings, frames)

    for actual, mask, rgb in zip(inputs, masks, images, strict=True):
        assert_matches_reference(settings, actual, rgb)
        assert (
            mask == reference.compute_network_input(settings, np.ascontiguousarray(rgb))[1]
        ).all()


@pytest.mark.parametrize("size", [(4000, 3000), (60000, 2), (3, 9000)])
def test_large_ratios_are_antialiased(preprocess, size):
    settings = Preprocess(width=40, height=40, interpolation="bicubic")
    layout, data, rgb = generate_frame(np.random.default_rng(1), PixelFormat.RGB, *size)
    (actual,), _ = preprocess(settings, [(layout, data, ())])
    assert_matches_reference(settings, actual, rgb)


def test_a_thin_image_is_resized_only_where_it_is_cropped(preprocess):
    settings = Preprocess(width=224, height=224, fit="crop", shortest_side=256)
    row = np.zeros((1, 60000), np.uint8)
    row[:, 29990:30010] = 200
    (actual,), _ = preprocess(
        settings, [(FrameLayout.create_packed(PixelFormat.GREY, 60000, 1, 1), row, ())]
    )
    assert (actual == 200).all()


@pytest.mark.parametrize("size", [(640, 427), (31, 45), (194, 122), (2001, 9)])
def test_the_bilinear_resize_of_bytes_equals_opencvs(preprocess, size):
    rgb = np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), np.uint8)
    settings = Preprocess(width=97, height=61, resizer="opencv", layout="interleaved")
    layout = FrameLayout.create_packed(PixelFormat.RGB, *size, 1)
    (actual,), _ = preprocess(settings, [(layout, rgb.tobytes(), ())])
    np.testing.assert_array_equal(actual, cv2.resize(rgb, (97, 61)))


def test_the_default_yuv_is_that_of_opencv(preprocess):
    nv12 = np.random.default_rng(2).integers(16, 236, (48, 64), np.uint8)
    layout = FrameLayout(PixelFormat.NV12, 64, 32, (0, 64 * 32), (64, 64))
    settings = Preprocess(width=64, height=32, layout="interleaved")
    (actual,), _ = preprocess(settings, [(layout, nv12.tobytes(), ())])
    reference.assert_images_close(actual, cv2.cvtColor(nv12, cv2.COLOR_YUV2RGB_NV12), max_error=1)


@pytest.mark.gpu
@pytest.mark.parametrize(("block", "depth"), [(2, 16), (4, 48), (16, 768)])
def test_the_kernel_writes_space_to_depth(block, depth):
    settings = Preprocess(width=80, height=48, layout="planar", dtype="float16")
    layout, data, _ = generate_frame(np.random.default_rng(3), PixelFormat.RGB, 100, 70)
    (planar,), _ = preprocess_on_gpu(settings, [(layout, data, ())])
    shape = 48 // block, 80 // block, depth

    (blocked,), _ = preprocess_on_gpu(settings, [(layout, data, ())], shape)

    expected = planar.reshape(3, shape[0], block, shape[1], block).transpose(1, 3, 2, 4, 0)
    assert (blocked[..., : 3 * block * block] == expected.reshape(*shape[:2], -1)).all()
    assert not blocked[..., 3 * block * block :].any()
