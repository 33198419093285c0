"""Skipping the MCUs that a resize does not read changes no network input."""

import numpy as np
import pytest

from framelane_server.common.tensors import TensorSpec
from framelane_server.frames.jpeg import parse_jpeg_header
from framelane_server.frames.jpeg_crop import crop_jpeg_header
from framelane_server.frames.preprocess import SAMPLE_DTYPE, Preprocess, pack_samples
from tests.support.gpu_jpeg import create_decode_function
from tests.support.reference import encode_image

pytestmark = pytest.mark.gpu


def generate_regions(rng, width, height):
    for _ in range(rng.choice([0, 0, 1, 1, 2])):
        x, y = rng.integers(0, (width, height)).tolist()
        yield x, y, *rng.integers(1, (width - x, height - y), endpoint=True).tolist()


def compute_inputs(preprocess, header, pixels, samples):
    import cupy as cp

    from framelane_server.cuda.kernels import ResizeKernel

    frame = cp.asarray(np.pad(pixels, [(0, 0), (0, header.pitch // 3 - header.width), (0, 0)]))
    records = np.frombuffer(samples, SAMPLE_DTYPE).copy()
    records["base"] = frame.data.ptr
    device_records = cp.asarray(records.view(np.uint8))
    inputs = cp.zeros((len(records), *preprocess.shape), np.float32)
    kernel = ResizeKernel(preprocess, TensorSpec("image", "float32", (-1, *preprocess.shape)))
    stream = cp.cuda.get_current_stream()
    kernel.launch(stream, device_records.data.ptr, len(records), inputs.data.ptr, 0)
    return inputs.get()


@pytest.mark.parametrize(
    "settings",
    [
        {"fit": "crop", "shortest_side": 40, "interpolation": "bicubic"},
        {"fit": "crop", "shortest_side": 24, "interpolation": "nearest"},
        {"fit": "letterbox", "interpolation": "bilinear", "resizer": "opencv"},
    ],
    ids=lambda settings: settings["interpolation"],
)
def test_a_cropped_decode_gives_the_same_inputs(settings):
    decode, rng = create_decode_function(is_progressive=False), np.random.default_rng(0)
    preprocess, files = Preprocess(width=24, height=20, **settings), []
    for index in range(120):
        noise = rng.integers(0, 256, (*rng.integers(1, 160, 2), 3), np.uint8)
        files.append(encode_image(noise, orientation=index % 8 + 1, subsampling=index % 3))
    headers = [parse_jpeg_header(memoryview(file)) for file in files]
    samples = [
        pack_samples(preprocess, h.layout, tuple(generate_regions(rng, *h.layout.oriented_size)))
        for h in headers
    ]
    cropped_headers = [
        crop_jpeg_header(*pair, preprocess) for pair in zip(headers, samples, strict=True)
    ]
    partial_count = 0
    for header, records, whole, cropped in zip(
        headers, samples, decode(files), decode(files, cropped_headers), strict=True
    ):
        partial_count += not np.array_equal(whole, cropped)
        expected = compute_inputs(preprocess, header, whole, records)
        assert np.array_equal(compute_inputs(preprocess, header, cropped, records), expected)
    assert partial_count > 40
