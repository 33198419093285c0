"""Image files through a real server, on each device."""

import struct

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from framelane import File, Region
from tests.support.image_files import encode_png_chunk
from tests.support.reference import assert_echoes, create_test_image, decode_image, encode_image

pillow_heif.register_heif_opener()

RGB = create_test_image(400, 300)


def infer_logits(client, *images):
    return client.infer(images, logits=True)


def encode_16_bit_image(format_name, dtype="<u2"):
    return encode_image(
        Image.fromarray((RGB[..., 0].astype("u2") * 257).astype(dtype)), format_name
    )


def create_run_length_bmp(side):
    header = struct.pack("<IHHIIiiHHIIiiII", 0, 0, 0, 62, 40, side, side, 1, 8, 1, 0, 0, 0, 2, 0)
    return b"BM" + header + b"\0\0\xff\0\xff\0\0\0" + b"\x08\x01\0\0" * 8


FILES = {
    "jpeg 4:4:4": encode_image(RGB, subsampling=0),
    "jpeg 4:2:2": encode_image(RGB, subsampling=1),
    "jpeg 4:2:0": encode_image(RGB, subsampling=2),
    "jpeg grey": encode_image(RGB[..., 1]),
    "jpeg progressive": encode_image(RGB, progressive=True),
    "jpeg rgb-coded": encode_image(RGB, keep_rgb=True),
    "jpeg cmyk": encode_image(Image.fromarray(RGB).convert("CMYK")),
    "jpeg restarts": encode_image(RGB, restart_marker_blocks=3),
    "jpeg trailing data": encode_image(RGB) + bytes(range(256)),
    "jpeg one pixel": encode_image(RGB[:1, :1]),
    "jpeg xmp orientation": encode_image(RGB, xmp=b'<x tiff:Orientation="6"/>'),
    "mpo": encode_image(RGB, "MPO", save_all=True, append_images=[Image.fromarray(255 - RGB)]),
    "bmp run-length": create_run_length_bmp(8),
    "avif alpha": encode_image(np.dstack([RGB, RGB[..., 0]]), "AVIF"),
    "avif sequence": encode_image(
        RGB, "AVIF", save_all=True, append_images=[Image.fromarray(255 - RGB)]
    ),
    "png palette": encode_image(
        Image.fromarray(RGB).quantize(), "PNG", transparency=bytes(range(256))
    ),
    "png alpha": encode_image(np.dstack([RGB, RGB[..., 0]]), "PNG"),
    "png 16-bit": encode_16_bit_image("PNG"),
    "tiff 16-bit": encode_16_bit_image("TIFF", ">u2"),
    "gif": encode_image(RGB, "GIF", save_all=True, append_images=[Image.fromarray(255 - RGB)]),
    **{
        format_name.lower(): encode_image(RGB, format_name)
        for format_name in ("WEBP", "BMP", "TIFF", "AVIF", "HEIF")
    },
    **{format_name.lower(): encode_image(RGB, format_name) for format_name in ("PPM", "JPEG2000")},
}


def test_every_format_in_one_request(echo_client):
    for file, result in zip(
        FILES.values(), infer_logits(echo_client, *FILES.values()), strict=True
    ):
        assert_echoes(result, decode_image(file))


def test_sixteen_bits_are_scaled_and_not_clipped(echo_client):
    (result,) = infer_logits(echo_client, FILES["png 16-bit"])
    assert_echoes(result, RGB[..., [0, 0, 0]])


def test_sixteen_bits_in_which_white_is_zero(echo_client):
    black_is_zero = struct.pack("<HHIH", 262, 3, 1, 1)
    file = encode_16_bit_image("TIFF").replace(black_is_zero, struct.pack("<HHIH", 262, 3, 1, 0))
    assert_echoes(infer_logits(echo_client, file)[0], 255 - RGB[..., [0, 0, 0]])


@pytest.mark.parametrize("format_name", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_all_eight_orientations(echo_client, format_name):
    files = [encode_image(RGB, format_name, orientation) for orientation in range(1, 9)]
    results = infer_logits(echo_client, *files)
    for file, result in zip(files, results, strict=True):
        assert_echoes(result, decode_image(file))
    assert len({result.logits.tobytes() for result in results}) == 8


def test_the_gpu_decodes_jpegs_and_pillow_the_rest(echo_server, echo_client, device):
    def count_pillow_decodes():
        return echo_server.get_metric("framelane_decoded_frames_total", decoder="pillow")

    before = count_pillow_decodes()
    names = "jpeg 4:2:0", "jpeg trailing data", "jpeg progressive"
    infer_logits(echo_client, *(FILES[name] for name in names), encode_image(RGB, "PNG"))
    assert count_pillow_decodes() - before == (1 if device == "cuda" else 4)


def test_a_jpeg_with_a_damaged_scan_decodes_as_in_pillow(echo_client):
    file = encode_image(RGB, quality=95)
    early_eoi_file, gap_file = file[:5000] + b"\xff\xd9", file[:5000] + file[9000:]
    infer_logits(echo_client, *[encode_image(255 - RGB)] * 32)  # Leaves other pixels in the lanes.

    early, gap, invalid_marker = infer_logits(
        echo_client, early_eoi_file, gap_file, file[:5000] + b"\xff\x33" + file[5000:]
    )

    assert_echoes(early, decode_image(early_eoi_file))
    assert_echoes(gap, decode_image(gap_file))
    assert "JPEG file is truncated, damaged" in invalid_marker.error


def create_png_header(width, height):
    header = encode_png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + encode_png_chunk(b"IDAT", b"")


def repeat_last_scan(file):
    return file[:-2] + file[file.rindex(b"\xff\xda") : -2] * 100 + file[-2:]


def create_single_tile_tiff(side):
    tags = {256: 8, 257: 8, 258: 8, 259: 8, 262: 1, 322: side, 323: side, 324: 8, 325: 9}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4)


def create_jpeg_with_declared_size(width, height):
    return FILES["jpeg 4:2:0"].replace(
        struct.pack(">HH", 300, 400), struct.pack(">HH", height, width)
    )


@pytest.mark.parametrize(
    ("file", "reason"),
    [
        (b"", "the file is empty"),
        (b"<html>Not found</html>", "not an image: the file starts with b'<html>No'"),
        (FILES["jpeg 4:2:0"][:3000], "JPEG file is truncated"),
        (FILES["jpeg 4:2:0"][:100], "JPEG file is truncated"),
        (FILES["png alpha"][:3000], "PNG file is truncated"),
        (FILES["webp"][:300], "WEBP file is truncated"),
        (FILES["heif"][:-200], "HEIF file is truncated"),
        (FILES["jpeg grey"].replace(b"\xc0\x00\x0b\x08", b"\xc1\x00\x0b\x0c"), "12-bit"),
        (encode_image(RGB[..., 0].astype("f4"), "TIFF"), "float samples"),
        (encode_image(RGB, "PPM")[:-1], "PNM file is truncated"),
        (encode_image(RGB, "JPEG2000")[:-200], "JPEG 2000 file is truncated"),
        (encode_image(RGB, "PCX"), "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image"),
        (create_png_header(20000, 20000), "400000000 pixels; the limit is 200000000"),
        (create_jpeg_with_declared_size(16000, 16000), "256000000 pixels; the limit is 200000000"),
        (create_png_header(1, 100_000_000), "from 1 to 65535"),
        (repeat_last_scan(FILES["jpeg progressive"]), "more than 100 scans"),
        (create_run_length_bmp(4000), "run-length BMP has 16000000 pixels"),
        (create_single_tile_tiff(24000), "a tile is 24000x24000, 576000000 pixels; the limit is"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_names_its_cause_and_fails_alone(echo_client, file, reason):
    before, bad, after = infer_logits(echo_client, FILES["jpeg 4:4:4"], file, FILES["bmp"])
    assert reason in bad.error
    assert not bad.predictions
    assert_echoes(before, decode_image(FILES["jpeg 4:4:4"]))
    assert_echoes(after, RGB)


def test_regions_are_in_the_oriented_image_and_decode_it_once(echo_server, echo_client):
    file = encode_image(RGB, orientation=6, subsampling=0)
    regions = [Region(x, 3 * x, 60 + x, 50) for x in range(0, 100, 2)]  # More than a batch.
    before = echo_server.get_metric("framelane_decoded_frames_total")

    (result,) = infer_logits(echo_client, File(file, regions))

    assert echo_server.get_metric("framelane_decoded_frames_total") == before + 1
    for (x, y, width, height), prediction in zip(regions, result.predictions, strict=True):
        assert_echoes(prediction, decode_image(file)[y : y + height, x : x + width])


@pytest.mark.parametrize(
    ("regions", "reason"),
    [
        ([(0, 0, 401, 10)], "401x10 at (0, 0) is empty, or not inside the 400x300 image"),
        ([(5, 5, 0, 10)], "is empty"),
        ([(2**32 - 1, 0, 2, 2)], "not inside"),
        ([(0, 0, 1, 1)] * 1025, "1025 regions; the limit is 1024"),
        ([(0, 0, 2000, 1000)] * 1001, "2002000000 pixels in total; the limit is 2000000000"),
    ],
)
def test_bad_regions_fail_their_image(echo_client, regions, reason):
    (result,) = infer_logits(echo_client, File(FILES["jpeg 4:2:0"], [Region(*r) for r in regions]))
    assert reason in result.error
