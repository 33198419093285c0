"""Runs the GPU's JPEG decoders on files, and compares their pixels with Pillow's."""

import io

import numpy as np
from PIL import Image

from framelane_server.common.memory import align_size
from framelane_server.frames.jpeg import parse_jpeg_header
from tests.support.reference import create_test_image

GUARD_BYTES = 256


def create_decode_function(is_progressive):
    import cupy as cp

    from framelane_server.cuda.device import bind_device
    from framelane_server.cuda.jpeg_decoder import JpegDecoder
    from framelane_server.cuda.jpeg_progressive_decoder import ProgressiveJpegDecoder

    bind_device(0)
    decoder_class = ProgressiveJpegDecoder if is_progressive else JpegDecoder
    decoder = decoder_class(2000, cp.cuda.get_current_stream())
    noise = np.random.default_rng(0).integers(0, 256, 1 << 20, np.uint8)

    def decode_files(files, headers=None, stale_bytes=noise):
        """Return each file's pixels, or None for a file that must fall back to Pillow.

        `stale_bytes` fills the workspaces beforehand, as an earlier request would.
        """
        headers = headers or [parse_jpeg_header(memoryview(file)) for file in files]
        assert all(header.is_progressive == is_progressive for header in headers)
        sources = [cp.asarray(np.resize(np.frombuffer(f, "u1"), align_size(len(f)))) for f in files]
        stale_bytes = cp.asarray(stale_bytes)
        workspaces = [cp.resize(stale_bytes, h.workspace_bytes + GUARD_BYTES) for h in headers]
        guards = [workspace[-GUARD_BYTES:].get() for workspace in workspaces]
        addresses = ([array.data.ptr for array in arrays] for arrays in (sources, workspaces))
        decoder.launch([header.scan for header in headers], *addresses)
        images = []
        for header, workspace, guard in zip(
            headers, map(cp.asnumpy, workspaces), guards, strict=True
        ):
            assert (workspace[-GUARD_BYTES:] == guard).all()
            rows = workspace[: header.height * header.pitch].reshape(header.height, -1, 3)
            images.append(rows[:, : header.width])
        for index in decoder.get_failed_indices():
            images[index] = None
        return images

    return decode_files


def decode_with_pillow(file):
    return np.asarray(Image.open(io.BytesIO(file)).convert("RGB"))


def assert_decodes_as_pillow(decode, files):
    for index, (actual, file) in enumerate(zip(decode(files), files, strict=True)):
        assert actual is not None, index
        assert np.array_equal(actual, decode_with_pillow(file)), index


def count_decoded(decode, files):
    """Asserts that every file that does not fail has Pillow's pixels."""
    pairs = [pair for pair in zip(decode(files), files, strict=True) if pair[0] is not None]
    assert all(np.array_equal(actual, decode_with_pillow(file)) for actual, file in pairs)
    return len(pairs)


def filter_supported_files(files, is_progressive=False):
    headers = ((file, parse_jpeg_header(memoryview(file))) for file in files)
    return [file for file, header in headers if header and header.is_progressive == is_progressive]


def create_noisy_image(width, height):
    noise = np.random.default_rng(0).integers(0, 60, (height, width, 3), np.uint8)
    return create_test_image(width, height) // 2 + noise
