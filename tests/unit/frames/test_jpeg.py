"""Which JPEGs the GPU decodes, and that corrupt files raise only `InvalidInputError`."""

import io
import struct

import pillow_heif
import pytest
from PIL import Image

from framelane_server.common.errors import InvalidInputError
from framelane_server.frames.file_decoder import FileDecoder, PixelQuotaExceededError
from framelane_server.frames.jpeg import parse_jpeg_header
from tests.support.reference import (
    create_test_image,
    encode_image,
    generate_mutations,
    remove_huffman_tables,
)

pillow_heif.register_heif_opener()

RGB = create_test_image(120, 90)
BASELINE_JPEG = encode_image(RGB)
# A Make entry whose data offset is out of bounds, followed by orientation 6.
EXIF_WITH_MISSING_DATA = b"Exif\0\0II*\0" + struct.pack(
    "<IH HHII HHII I", 8, 2, 0x010F, 2, 20, 9999, 0x0112, 3, 1, 6, 0
)


def parse_header(file):
    return parse_jpeg_header(memoryview(file))


@pytest.mark.parametrize("orientation", [None, *range(1, 9)])
def test_a_supported_file_reports_its_size_and_orientation(orientation):
    file = encode_image(RGB, orientation=orientation)
    assert parse_header(file)[:3] == (120, 90, orientation or 1)


def test_a_progressive_file_is_supported_and_marked():
    header = parse_header(encode_image(RGB, orientation=6, progressive=True))
    assert header[:3] == (120, 90, 6)
    assert header.is_progressive
    assert not parse_header(BASELINE_JPEG).is_progressive


def test_a_motion_jpeg_frame_without_huffman_tables_is_supported():
    frame = remove_huffman_tables(BASELINE_JPEG)
    assert b"\xff\xc4" not in frame
    assert parse_header(frame)[:3] == (120, 90, 1)


def test_orientation_in_little_endian_exif():
    exif = EXIF_WITH_MISSING_DATA.replace(struct.pack("<I", 9999), struct.pack("<I", 8))
    assert parse_header(encode_image(RGB, exif=exif)).orientation == 6


@pytest.mark.parametrize(
    "file",
    [
        encode_image(RGB, progressive=True) + bytes(4 << 20),
        encode_image(Image.fromarray(RGB).convert("CMYK")),
        encode_image(RGB, keep_rgb=True),
        encode_image(RGB, xmp=b'<x tiff:Orientation="6"/>'),
        encode_image(create_test_image(16385, 90)),
        BASELINE_JPEG.replace(struct.pack(">HH", 90, 120), struct.pack(">HH", 9000, 12_000)),
        BASELINE_JPEG.replace(b"\xda\0\x0c\3\1\0\2\x11\3\x11", b"\xda\0\x0b\3\1\0\2\x11\3"),
        encode_image(RGB, exif=EXIF_WITH_MISSING_DATA),
        encode_image(RGB, "PNG"),
    ],
    ids=[
        "long-progressive",
        "cmyk",
        "rgb-coded",
        "xmp-orientation",
        "too-wide",
        "too-few-bytes",
        "short-scan-header",
        "corrupt-exif",
        "png",
    ],
)
def test_unsupported_files_fall_back_to_pillow(file):
    assert parse_header(file) is None


def test_no_file_with_a_truncated_header_is_supported():
    # The thumbnail has a scan of its own.
    thumbnail = b"\xff\xe5" + (len(BASELINE_JPEG) + 2).to_bytes(2) + BASELINE_JPEG
    file = BASELINE_JPEG[:2] + thumbnail + BASELINE_JPEG[2:]
    assert parse_header(file)
    assert not any(parse_header(file[:length]) for length in range(file.rindex(b"\xff\xda") + 15))


@pytest.mark.filterwarnings("ignore:::PIL")
@pytest.mark.parametrize("progressive", [False, True])
def test_a_corrupt_header_is_rejected_or_parsed_as_by_pillow(progressive):
    accepted_count, valid_file = 0, encode_image(RGB, orientation=6, progressive=progressive)
    for file in generate_mutations(valid_file, 10_000, max_offset=300 if progressive else 700):
        if header := parse_header(file):
            accepted_count += 1
            with Image.open(io.BytesIO(file), formats=["JPEG"]) as image:
                orientation = image.getexif().get(0x0112)
                assert header[:3] == (*image.size, orientation if orientation in range(1, 9) else 1)
    assert 500 < accepted_count < 9500


@pytest.mark.parametrize(
    "file_format", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "PPM", "JPEG2000"]
)
def test_a_corrupt_file_decodes_or_raises_invalid_input(file_format):
    decoder, rejected_count = FileDecoder(max_pixels=200_000_000), 0
    for file in generate_mutations(
        encode_image(create_test_image(24, 16), file_format, orientation=3), 200, max_offset=400
    ):
        try:
            layout, pixels = decoder.decode(memoryview(file))
        except InvalidInputError:
            rejected_count += 1
        else:
            assert len(pixels) == layout.pitches[0] * layout.height
    assert rejected_count


@pytest.mark.parametrize("frame_count", [1, 2])
def test_the_size_of_an_avif_comes_from_its_stream_and_not_its_header(frame_count, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)  # Restores what a decoder sets.
    extra_frames = [Image.fromarray(create_test_image(400, 300, 1))] * (frame_count - 1)
    file = encode_image(
        create_test_image(400, 300), "AVIF", save_all=True, append_images=extra_frames, speed=10
    )
    file = file.replace(struct.pack(">II", 400, 300), struct.pack(">II", 8, 8))
    file = file.replace(
        struct.pack(">II", 400 << 16, 300 << 16), struct.pack(">II", 8 << 16, 8 << 16)
    )
    decoder = FileDecoder(max_pixels=120_000)
    with pytest.raises(InvalidInputError, match="the AVIF file is truncated, damaged"):
        decoder.decode(memoryview(file))
    with pytest.raises(PixelQuotaExceededError):
        decoder.decode(memoryview(file), allowed_pixels=119_999)
    with pytest.raises(InvalidInputError, match="an AV1 stream in the file is 400x300"):
        FileDecoder(max_pixels=119_999).decode(memoryview(file))
