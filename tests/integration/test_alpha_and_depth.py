"""A model's `background` and `white_level`, on each kind of input through a real server."""

import io
import subprocess
import sys

import imagecodecs
import numpy as np
import pytest
from PIL import Image

from framelane import Client, Pixels
from framelane_server.common.tensors import TensorSpec
from framelane_server.frames.preprocess import Preprocess
from tests.support.harness import Server
from tests.support.image_files import encode_tiff
from tests.support.model_directories import write_echo_model
from tests.support.reference import (
    assert_echoes,
    assert_images_close,
    create_test_image,
    encode_image,
)

RGB = create_test_image(120, 90)
ALPHA = create_test_image(120, 90, seed=1)[..., 0]
RGBA, RING = np.dstack([RGB, ALPHA]), np.dstack([np.zeros_like(RGB), ALPHA])
TWELVE_BITS = RGB[..., 0].astype("u2") << 4
BACKGROUND = (250, 120, 10)


def composite_over(rgba, background):
    canvas = Image.new("RGBA", rgba.shape[1::-1], background)
    return np.asarray(Image.alpha_composite(canvas, Image.fromarray(rgba)))[..., :3]


@pytest.fixture(scope="module")
def configured_server(tmp_path_factory, device):
    directory = tmp_path_factory.mktemp("models") / "echo"
    settings = {"background": BACKGROUND, "white_level": 4095, "extra_toml": "batch_sizes = [4]"}
    model = write_echo_model(directory, width=48, height=32, layout="interleaved", **settings)
    with Server(model, device=device) as server:
        yield server


@pytest.fixture(scope="module")
def client(configured_server):
    with Client(configured_server.address) as client:
        yield client


@pytest.mark.parametrize("rgba", [RGBA, RING], ids=["photo", "ring"])
def test_background_gives_the_same_pixels_on_every_path(client, rgba):
    expected = composite_over(rgba, BACKGROUND)
    images = [
        encode_image(rgba, "PNG"),
        Pixels(rgba, "rgba"),
        Pixels(rgba[..., [2, 1, 0, 3]], "bgra"),
    ]
    images.append(Image.fromarray(rgba))
    opaque, *results = client.infer([expected, *images], logits=True)
    assert_echoes(opaque, expected)
    for result in results:
        np.testing.assert_array_equal(result.logits, opaque.logits)


def test_white_level_scales_files_and_pillow_images(client):
    images = encode_image(TWELVE_BITS, "PNG"), Image.fromarray(TWELVE_BITS)
    for result in client.infer(images, logits=True):
        assert_echoes(result, RGB[..., [0, 0, 0]])


@pytest.mark.parametrize(
    "file",
    [
        encode_image(RING, "PNG", orientation=6),
        encode_image(RING[..., 2:], "PNG"),
        encode_image(TWELVE_BITS, "PNG"),
        encode_tiff(TWELVE_BITS, bitspersample=12),
        encode_tiff(TWELVE_BITS, extratags=[(281, "H", 1, 4095)]),
        encode_tiff(TWELVE_BITS << 4, photometric="miniswhite"),
        encode_tiff(RGB[..., 0].view("i1")),
    ],
    ids=["ring", "grey ring", "low range", "12-bit", "MaxSampleValue", "white is zero", "signed"],
)
def test_a_pillow_image_gives_the_same_result_as_its_file(echo_client, file):
    with Image.open(io.BytesIO(file)) as image:
        actual, expected = echo_client.infer([image, file], logits=True)
    if expected.error:
        assert "white_level" in actual.error
    else:
        np.testing.assert_array_equal(actual.logits, expected.logits)


def test_default_background_and_white_level(echo_client):
    images = encode_image(RING, "PNG"), Pixels(RGBA, "rgba"), encode_image(TWELVE_BITS, "PNG")
    ring, raw, dark = echo_client.infer(images, logits=True)
    assert_echoes(ring, composite_over(RING, "white"))
    assert_echoes(raw, RGB)
    assert "white_level" in dark.error


def test_infer_draws_every_format_and_counts_skipped_files(configured_server, tmp_path):
    grey = RGB[..., 0].copy()
    files = {
        "a.jxl": imagecodecs.jpegxl_encode(grey),
        "b.JP2": encode_image(grey, "JPEG2000"),
        "c.pgm": encode_image(grey, "PPM"),
        "d.tif": encode_tiff(RGB, photometric="minisblack", extrasamples=[0, 0]),
        "e.png": encode_image((grey * (4095 / grey.max())).astype("u2"), "PNG"),
        "f.avif": encode_image(grey, "AVIF", quality=100),
    }
    (tmp_path / "in").mkdir()
    for name, data in (files | {"g.dng": b"", "h.txt": b"", ".hidden": b""}).items():
        (tmp_path / "in" / name).write_bytes(data)
    command = sys.executable, "-m", "framelane", "infer", "in", "--draw", "out", "--server"
    process = subprocess.run(
        [*command, configured_server.address], cwd=tmp_path, capture_output=True, text=True
    )
    message = "framelane infer: skipped 2 files without an image extension, such as in/g.dng\n"
    assert (process.returncode, process.stderr) == (0, message)
    for name in files:
        expected = grey * (255 / grey.max()) if name == "e.png" else grey
        with Image.open(tmp_path / "out" / f"{name[0]}.jpg") as drawn:
            assert_images_close(np.asarray(drawn)[48:, :, 0], expected[48:], mean=2, max_error=8)


def test_the_compositing_kernel_compiles():
    nvrtc = pytest.importorskip("cupy").cuda.nvrtc
    from framelane_server.cuda.kernels import generate_resize_source

    settings = Preprocess(width=8, height=8, background=BACKGROUND)
    code = generate_resize_source(settings, TensorSpec("image", "float32", (-1, 3, 8, 8)), None)
    code += "static_assert(COMPOSITE && BACKGROUND_R == 250 && BACKGROUND_B == 10);"
    program = nvrtc.createProgram(code, "kernel.cu", (), ())
    nvrtc.compileProgram(program, ("--std=c++17", "-arch=compute_75"))
    assert b"make_inputs" in nvrtc.getPTX(program)
