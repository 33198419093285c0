"""Each decoder's pixels, errors and memory, on files that the tests generate."""

import io
import re
import struct
import subprocess
import sys
import zlib

import cv2
import imagecodecs
import numpy as np
import pillow_heif
import pytest
from PIL import Image

from framelane_server.common.errors import InvalidInputError
from framelane_server.frames.file_decoder import FileDecoder
from framelane_server.frames.preprocess import Preprocess
from tests.support import reference
from tests.support.image_files import (
    encode_png_chunk,
    encode_pnm,
    encode_tiff,
    encode_tiff_with_thumbnail,
    insert_jpeg_segment,
    insert_png_chunk,
)
from tests.support.reference import create_test_image, encode_image

pillow_heif.register_heif_opener()
pytestmark = pytest.mark.filterwarnings("ignore:::PIL")

RGB = create_test_image(96, 64)
GREY, ALPHA = RGB[..., 0].copy(), create_test_image(96, 64, seed=1)[..., 0].copy()
RGBA, GREY_ALPHA = np.dstack([RGB, ALPHA]), np.dstack([GREY, ALPHA])
PNG, JPEG = encode_image(RGB, "PNG"), encode_image(RGB)
XMP = b'<x tiff:Orientation="6"/>'
LARGE_TEXT = zlib.compress(XMP + bytes(3 << 20))
DNG_VERSION = (50706, "B", 4, (1, 4, 0, 0))


@pytest.fixture(autouse=True)
def restore_pixel_limit(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)  # Restores what a decoder sets.


def decode_file(file, max_pixels=200_000_000, **settings):
    """Returns the RGB pixels, with the orientation applied."""
    preprocess = Preprocess(width=1, height=1, **settings)
    layout, data = FileDecoder(max_pixels).decode(memoryview(file), preprocess=preprocess)
    pixels = np.frombuffer(data, np.uint8).reshape(layout.height, layout.width, -1)
    return expand_grey(reference.apply_exif_orientation(pixels, layout.orientation))


def expand_grey(pixels):
    return np.broadcast_to(np.atleast_3d(pixels), (*pixels.shape[:2], 3))


def assert_decodes(file, expected, **settings):
    np.testing.assert_array_equal(decode_file(file, **settings), expand_grey(expected))


def scale_to_depth(pixels, bit_depth):
    """Scales 8-bit samples to `bit_depth`."""
    return ((pixels.astype("u2") * 257) >> (16 - bit_depth)).astype("u2")


def composite_over(rgba, background):
    canvas = Image.new("RGBA", rgba.shape[1::-1], background)
    return np.asarray(Image.alpha_composite(canvas, Image.fromarray(rgba)))[..., :3]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"optimize": True, "quality": 100, "subsampling": 0},
        {"restart_marker_blocks": 1},
        {"progressive": True},
        {"progressive": True, "restart_marker_rows": 1},
    ],
    ids=str,
)
def test_a_jpeg_may_lack_its_eoi_but_no_scan_data(options):
    file = encode_image(RGB, orientation=6, **options)
    for length in (-2, -1):
        assert_decodes(file[:length], reference.decode_image(file))
    marker_offsets = [match.start() for match in re.finditer(b"\xff[\xc4\xd0-\xd7\xda]", file)]
    for length in (*marker_offsets, *range(len(file) - 20, len(file) - 3), len(file) // 2):
        with pytest.raises(InvalidInputError, match="JPEG file is truncated"):
            decode_file(file[:length])


def damage_exif(file):
    return re.sub(b"(II\\*\0|MM\0\\*)", b"????", file, count=1)


def move_tiff_description_past_the_end(file):
    offset = file.index(struct.pack("<HH", 270, 2)) + 8
    return file[:offset] + struct.pack("<I", 1 << 30) + file[offset + 4 :]


ROTATED = reference.apply_exif_orientation(RGB, 6)
ORIENTED_JPEG = encode_image(RGB, orientation=6)
WEBP_WITH_XMP = encode_image(RGB, "WEBP", lossless=True, xmp=bytes(100))
AVIF, HEIF, GIF = (
    encode_image(RGB, format_name, orientation=1) for format_name in ("AVIF", "HEIF", "GIF")
)
AVIF_WITH_EXIF = encode_image(
    RGB, "AVIF", exif=b"II*\0" + struct.pack("<IHHHI4sI", 8, 1, 271, 2, 2, b"a", 0)
)
METADATA_CASES = {
    "png large profile": (insert_png_chunk(PNG, b"iCCP", b"p\0\0" + LARGE_TEXT), RGB),
    "png many profiles": (insert_png_chunk(PNG, b"iCCP", b"p\0\0" + LARGE_TEXT, 101), RGB),
    "png large text": (insert_png_chunk(PNG, b"zTXt", b"k\0\0" + LARGE_TEXT), RGB),
    "png large xmp": (
        insert_png_chunk(PNG, b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + LARGE_TEXT),
        ROTATED,
    ),
    "png damaged xmp": (insert_png_chunk(PNG, b"zTXt", b"XML:com.adobe.xmp\0\0junk"), RGB),
    **{
        f"png short {name}": (insert_png_chunk(PNG, name.encode(), b""), RGB)
        for name in ("pHYs", "gAMA", "sRGB", "tRNS", "acTL", "eXIf", "iCCP")
    },
    "png wrong checksum": (insert_png_chunk(PNG, b"tEXt", b"k\0old").replace(b"old", b"new"), RGB),
    "png no IEND": (PNG[:-12], RGB),
    "png truncated in trailing text": (PNG[:-12] + encode_png_chunk(b"tEXt", bytes(99))[:50], RGB),
    "png 16-bit no IEND": (imagecodecs.png_encode(scale_to_depth(RGB, 16))[:-14], RGB),
    **{
        f"jpeg short {body[:4]}": (
            insert_jpeg_segment(ORIENTED_JPEG, marker, body),
            reference.decode_image(ORIENTED_JPEG),
        )
        for marker, body in (
            (0xE0, b"JFIF\0"),
            (0xE2, b"ICC_PROFILE\0"),
            (0xE2, b"MPF\0II*\0"),
            (0xED, b"Photoshop 3.0\08BIM\4\4"),
            (0xEE, b"Adobe"),
        )
    },
    "jpeg damaged exif": (damage_exif(ORIENTED_JPEG), reference.decode_image(JPEG)),
    "webp truncated in xmp": (WEBP_WITH_XMP[:-50], RGB),
    "avif damaged exif": (damage_exif(AVIF_WITH_EXIF), reference.decode_image(AVIF_WITH_EXIF)),
    "heif damaged exif": (damage_exif(HEIF), reference.decode_image(HEIF)),
    "gif no trailer": (GIF[:-1], reference.decode_image(GIF)),
    "tiff damaged tag": (move_tiff_description_past_the_end(encode_tiff(RGB)), RGB),
}


@pytest.mark.parametrize("name", METADATA_CASES)
def test_damaged_metadata_does_not_fail_the_image(name):
    assert_decodes(*METADATA_CASES[name])


FILES = {
    **{
        format_name: encode_image(RGB, format_name)
        for format_name in (
            "JPEG",
            "PNG",
            "WEBP",
            "GIF",
            "BMP",
            "TIFF",
            "AVIF",
            "HEIF",
            "PPM",
            "JPEG2000",
        )
    },
    "JXL": imagecodecs.jpegxl_encode(RGB),
    "16-bit PNG": imagecodecs.png_encode(scale_to_depth(RGB, 16)),
    "16-bit TIFF": encode_tiff(scale_to_depth(RGB, 16)),
    "16-bit LZW TIFF": encode_tiff(scale_to_depth(RGB, 16), compression="lzw"),
    "text PPM": encode_pnm(3, RGB, 255),
}


@pytest.mark.parametrize("name", FILES)
def test_trailing_data_is_ignored_and_truncation_is_rejected(name):
    file = bytes(FILES[name])
    assert_decodes(file + b"\nappended by a phone" * 9, decode_file(file))
    for length in (20, len(file) * 9 // 10):
        with pytest.raises(InvalidInputError, match=r"file is truncated.*: (its|wrong checksum)"):
            decode_file(file[:length])


@pytest.mark.parametrize("name", ["JXL", "16-bit PNG", "16-bit LZW TIFF", "text PPM"])
def test_a_damaged_file_decodes_or_raises_invalid_input_error(name):
    rejected_count = 0
    for file in reference.generate_mutations(bytes(FILES[name]), 60, max_offset=250):
        try:
            assert decode_file(file, max_pixels=1_000_000).size
        except InvalidInputError:
            rejected_count += 1
    assert rejected_count


def encode_grey_bands(samples, extra_samples, **options):
    return encode_tiff(samples, photometric="minisblack", extrasamples=extra_samples, **options)


CMYK = np.dstack([255 - RGB, np.zeros_like(GREY)])
PALETTE = np.random.default_rng(0).integers(0, 65536, (3, 65536), np.uint16)
LAYOUT_CASES = {
    "tiff grey and alpha": (encode_grey_bands(scale_to_depth(GREY_ALPHA, 16), [2]), GREY),
    "tiff 3 grey bands": (encode_grey_bands(RGB, [0, 0]), GREY),
    "tiff 13 bands": (encode_grey_bands(np.dstack([RGB] * 4 + [GREY]), [0] * 12), GREY),
    "tiff planar": (
        encode_tiff(
            np.moveaxis(scale_to_depth(RGB, 16), 2, 0), photometric="rgb", planarconfig="separate"
        ),
        RGB,
    ),
    "tiff tiled big-endian": (
        encode_tiff(
            scale_to_depth(RGB, 16), tile=(48, 80), compression="zstd", byteorder=">", bigtiff=True
        ),
        RGB,
    ),
    "tiff rotated": (encode_tiff(scale_to_depth(RGB, 16), extratags=[(274, "H", 1, 6)]), ROTATED),
    "tiff cmyk": (encode_tiff(scale_to_depth(CMYK, 16), photometric="separated"), RGB),
    "tiff cmyk and alpha": (
        encode_tiff(np.dstack([CMYK, ALPHA]), photometric="separated", extrasamples=[2]),
        RGB,
    ),
    "tiff white is zero and alpha": (
        encode_tiff(GREY_ALPHA, photometric="miniswhite", extrasamples=[2]),
        255 - GREY,
    ),
    "tiff premultiplied grey": (encode_grey_bands(np.dstack([GREY, GREY | 255]), [1]), GREY),
    "tiff palette": (
        encode_tiff(scale_to_depth(GREY, 16), photometric="palette", colormap=PALETTE),
        PALETTE.T[scale_to_depth(GREY, 16)] >> 8,
    ),
    **{
        f"tiff {n}-bit": (encode_tiff(scale_to_depth(RGB, n), bitspersample=n), RGB)
        for n in (10, 12, 14)
    },
    "tiff 4-bit": (encode_tiff(RGB >> 4, bitspersample=4), (RGB >> 4) * 17),
    "tiff after a thumbnail": (encode_tiff_with_thumbnail(RGB, is_subifd=False), RGB),
    "tiff in a sub-IFD": (encode_tiff_with_thumbnail(RGB, compression="lzw"), RGB),
    "tiff MaxSampleValue": (
        encode_tiff(scale_to_depth(GREY, 12), extratags=[(281, "H", 1, 4095)]),
        GREY,
    ),
    **{
        f"png sBIT {name}": (
            insert_png_chunk(encode_image(samples, "PNG"), b"sBIT", b"\x0c"),
            expected,
        )
        for name, samples, expected in (
            ("unscaled", scale_to_depth(GREY, 12), GREY),
            ("scaled", scale_to_depth(GREY, 16), GREY),
            ("scaled and dark", GREY.astype("u2") << 4, GREY >> 4),
        )
    },
    "png 16-bit black": (encode_image(np.zeros((4, 4), "u2"), "PNG"), np.zeros((4, 4))),
    "pbm": (encode_image(GREY > 99, "PPM"), (GREY > 99) * 255),
    "pbm text": (b"P1 3 2\n010 # A comment 1\n1 1\n0", np.array([[255, 0, 255], [0, 0, 255]])),
    "pgm text": (encode_pnm(2, scale_to_depth(GREY, 10), 1023), GREY),
    "ppm text": (encode_pnm(3, np.tile(RGB, (3, 3, 1)), 255), np.tile(RGB, (3, 3, 1))),
    "pgm maxval 15": (encode_pnm(5, GREY >> 4, 15), (GREY >> 4) * 17),
    "ppm 12-bit": (encode_pnm(6, scale_to_depth(RGB, 12), 4095), RGB),
    "ppm crlf": (b"P6\r\n96 64\r\n255\r\n" + RGB.tobytes(), RGB),
    "pam": (encode_pnm(7, scale_to_depth(RGBA, 16), 65535), RGB),
    "jpeg 2000 codestream": (encode_image(GREY, "JPEG2000", no_jp2=True), GREY),
    "jpeg 2000 tiled": (
        encode_image(RGBA, "JPEG2000", tile_size=(32, 32), precinct_size=(32, 32)),
        RGB,
    ),
    "jpeg 2000 cmyk": (encode_image(Image.frombytes("CMYK", (96, 64), CMYK.data), "JPEG2000"), RGB),
    "jpeg 2000 12-bit": (
        imagecodecs.jpeg2k_encode(scale_to_depth(RGB, 12), 0, bitspersample=12),
        RGB,
    ),
    "jpeg xl 12-bit": (imagecodecs.jpegxl_encode(scale_to_depth(GREY, 12), bitspersample=12), GREY),
    "jpeg xl alpha": (imagecodecs.jpegxl_encode(RGBA, usecontainer=True), RGB),
    "jpeg xl animation": (imagecodecs.jpegxl_encode(np.stack([RGB, 255 - RGB])), RGB),
}


@pytest.mark.parametrize("name", LAYOUT_CASES)
def test_band_layouts_and_bit_depths(name):
    assert_decodes(*LAYOUT_CASES[name])


@pytest.mark.parametrize(("samples", "extra_samples"), [(RGB, [0, 0]), (GREY_ALPHA, [2])])
def test_extra_16_bit_bands_are_read_as_opencv_reads_them(samples, extra_samples):
    file = encode_grey_bands(scale_to_depth(samples, 16), extra_samples)
    assert_decodes(file, cv2.imdecode(np.frombuffer(file, np.uint8), cv2.IMREAD_COLOR_RGB))


def test_jpeg_xl_orientation():
    file = imagecodecs.jpegxl_encode_jpeg(ORIENTED_JPEG)
    assert imagecodecs.jpegxl_decode(file).shape == (96, 64, 3)
    # libjxl dithers after it rotates.
    reference.assert_images_close(decode_file(file), imagecodecs.jpegxl_decode(file), max_error=1)


ENCODERS_16_BIT = {
    "png": imagecodecs.png_encode,
    "tiff": lambda samples: encode_tiff(samples, photometric="rgb" if samples.ndim == 3 else None),
    "pam": lambda samples: encode_pnm(7, samples, 65535),
    "jpeg 2000": lambda samples: imagecodecs.jpeg2k_encode(samples, 0),
    "jpeg xl": lambda samples: imagecodecs.jpegxl_encode(samples, effort=1),
}


@pytest.mark.parametrize("name", ENCODERS_16_BIT)
@pytest.mark.parametrize("bit_depth", [8, 12])
def test_a_low_range_in_16_bits_needs_white_level(name, bit_depth):
    rgba = np.dstack([scale_to_depth(RGB, bit_depth), scale_to_depth(ALPHA, 16)])
    for samples, expected in (
        (scale_to_depth(GREY, bit_depth), GREY),
        (rgba, composite_over(RGBA, "red")),
    ):
        file = ENCODERS_16_BIT[name](samples)
        with pytest.raises(InvalidInputError, match="set white_level"):
            decode_file(file)
        assert_decodes(file, expected, white_level=2**bit_depth - 1, background=(255, 0, 0))


def test_white_level_clips_and_does_not_affect_8_bit_files():
    assert_decodes(
        encode_image(GREY.astype("u2") * 2, "PNG"),
        GREY.clip(max=128) * 2.0 - (GREY > 127),
        white_level=255,
    )
    assert_decodes(encode_pnm(6, RGB, 255), RGB, white_level=4095)


@pytest.mark.parametrize(("value", "background"), [(0, "white"), (255, "black")])
def test_a_constant_colour_is_composited_over_a_contrasting_one(value, background):
    rgba = np.dstack([np.full_like(RGB, value), ALPHA])
    palette = Image.fromarray(ALPHA)
    palette.putpalette([value] * 768)
    for file in (
        encode_image(rgba, "PNG"),
        encode_image(rgba[..., 2:], "PNG"),
        encode_image(palette, "PNG", transparency=bytes(range(256))),
        encode_image(rgba, "WEBP", lossless=True, exact=True),
        encode_image(rgba, "TIFF"),
        imagecodecs.png_encode(scale_to_depth(rgba, 16)),
    ):
        assert_decodes(file, composite_over(rgba, background))


def test_background_applies_to_a_colour_key():
    file = encode_image(GREY, "PNG", transparency=int(GREY[0, 0]))
    assert_decodes(file, GREY)
    assert_decodes(file, np.where(GREY[0, 0] == GREY, 9, GREY), background=(9,))


ERROR_CASES = [
    (encode_tiff_with_thumbnail(RGB, thumbnail_tags=[DNG_VERSION]), r"raw files \(DNG\)"),
    (encode_tiff_with_thumbnail(scale_to_depth(GREY, 14), photometric="cfa"), "raw files.*NEF"),
    (b"II*\0\x10\0\0\0CR\2\0", "raw files.*CR2"),
    (b"IIRO\x08\0\0\0", "raw files.*ORF"),
    (encode_tiff(GREY.view("i1")), "8-bit signed samples"),
    (encode_tiff(RGB.astype("i2"), photometric="rgb"), "16-bit signed samples"),
    (encode_tiff(GREY.astype("u4")), "32-bit samples"),
    (encode_tiff(RGB.astype("f2"), photometric="rgb"), "16-bit float samples"),
    (
        encode_tiff(scale_to_depth(RGB, 16), photometric="cielab"),
        "PhotometricInterpretation CIELAB",
    ),
    (encode_tiff(RGB, compression="png"), "Compression PNG"),
    (encode_image(GREY, "JPEG2000", signed=True), "signed samples"),
    (imagecodecs.jpegxl_encode(GREY.astype("f4") / 255), "float samples"),
    (encode_image(GREY.astype("f4"), "PPM"), "float samples"),
    (b"P5 1 1 70000 \0\0", "maxval 70000"),
    (b"P6 60000 60000 255 ", "3600000000 pixels; the limit"),
]


@pytest.mark.parametrize(("file", "reason"), ERROR_CASES, ids=[case[1] for case in ERROR_CASES])
def test_an_unsupported_file_names_its_cause(file, reason):
    with pytest.raises(InvalidInputError, match=reason):
        decode_file(file)


def encode_10_bit_heic(rgba):
    file = io.BytesIO()
    pillow_heif.from_bytes("RGBA;16", rgba.shape[1::-1], scale_to_depth(rgba, 16).tobytes()).save(
        file, quality=30, chroma=444, enc_params={"preset": "ultrafast"}
    )
    return file.getvalue()


MEASURE_MEMORY_SCRIPT = r"""
import re, sys
from pathlib import Path
from framelane_server.frames.file_decoder import FileDecoder, PixelQuotaExceededError

def read_status(name):
    return 1024 * int(re.search(name + r":\s*(\d+)", Path("/proc/self/status").read_text())[1])

decoder = FileDecoder(200_000_000)
for directory in sys.argv[1:]:
    decoder.decode(memoryview(Path(directory, "small").read_bytes()))
    data, reserved_pixels = memoryview(Path(directory, "large").read_bytes()), 0
    Path("/proc/self/clear_refs").write_text("5")
    initial_bytes = read_status("VmRSS")
    while True:
        try:
            decoder.decode(data, reserved_pixels)
            break
        except PixelQuotaExceededError as error:
            reserved_pixels = error.required_pixels
    print(read_status("VmHWM") - initial_bytes, reserved_pixels)
"""
MEMORY_INTENSIVE_ENCODERS = {
    "png": lambda rgba: encode_image(rgba, "PNG", compress_level=1),
    "png 16-bit": lambda rgba: imagecodecs.png_encode(scale_to_depth(rgba, 16), 1),
    "webp": lambda rgba: encode_image(rgba, "WEBP", lossless=True, method=0, quality=0),
    "avif": lambda rgba: encode_image(rgba, "AVIF", speed=10, subsampling="4:4:4"),
    "heic": encode_10_bit_heic,
    "jpeg 2000": lambda rgba: encode_image(rgba, "JPEG2000"),
    "jpeg xl": lambda rgba: imagecodecs.jpegxl_encode(rgba, effort=1),
}


def test_peak_memory_stays_within_the_reservation(tmp_path):
    for name, encode_rgba in MEMORY_INTENSIVE_ENCODERS.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "small").write_bytes(encode_rgba(RGBA))
        (tmp_path / name / "large").write_bytes(encode_rgba(np.full((1200, 1200, 4), 99, "u1")))
    # With a fixed threshold, glibc returns each large block, so no decoder reuses another's.
    command = "env", "MALLOC_MMAP_THRESHOLD_=65536", sys.executable, "-c", MEASURE_MEMORY_SCRIPT
    output = subprocess.check_output(
        [*command, *MEMORY_INTENSIVE_ENCODERS], cwd=tmp_path, text=True
    )
    for name, line in zip(MEMORY_INTENSIVE_ENCODERS, output.splitlines(), strict=True):
        peak_bytes, reserved_pixels = map(int, line.split())
        assert 3 * 1200**2 < peak_bytes <= 10 * reserved_pixels, name


def test_a_file_whose_reservation_exceeds_the_limit_is_rejected():
    assert_decodes(PNG, RGB, max_pixels=96 * 64)
    for file in encode_10_bit_heic(RGBA), encode_image(RGB, "JPEG2000", codeblock_size=(4, 4)):
        with pytest.raises(
            InvalidInputError, match=r"the memory of \d+ pixels; the limit is 12288"
        ):
            decode_file(file, max_pixels=2 * 96 * 64)
