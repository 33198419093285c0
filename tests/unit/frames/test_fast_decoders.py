"""libpng and libwebp, which decode common files instead of Pillow, change no pixel and no error."""

import imagecodecs
import numpy as np
import pytest

from framelane_server.common.errors import InvalidInputError
from framelane_server.frames.file_decoder import FileDecoder
from tests.support.reference import encode_image, generate_mutations

pytestmark = pytest.mark.filterwarnings("ignore:::PIL")

NOISE = np.random.default_rng(0).integers(0, 256, (9, 13, 4), np.uint8) // 16 * 16
FILES = {
    "png grey": encode_image(NOISE[..., 0], "PNG"),
    "png rgb": encode_image(NOISE[..., :3], "PNG", orientation=6),
    "png rgba": encode_image(NOISE, "PNG"),
    "png stored": encode_image(NOISE[..., :3], "PNG", compress_level=0),
    "webp lossy": encode_image(NOISE[..., :3], "WEBP"),
    "webp lossless": encode_image(NOISE[..., :3], "WEBP", lossless=True),
    "webp extended": encode_image(NOISE[..., :3], "WEBP", orientation=6),
}


def decode_or_get_error(file):
    try:
        layout, pixels = FileDecoder(max_pixels=100_000).decode(memoryview(file))
    except InvalidInputError as error:
        return str(error)
    return layout, bytes(pixels)


@pytest.mark.parametrize("name", FILES)
def test_valid_and_damaged_files_give_the_result_of_pillow_alone(name, monkeypatch):
    file, rejected_files = FILES[name], []
    files = [file, *(file[:n] for n in range(len(file))), *generate_mutations(file, 300, len(file))]
    actual = list(map(decode_or_get_error, files))

    def reject_file(data, **options):
        rejected_files.append(bytes(data))
        raise imagecodecs.PngError if "png" in name else imagecodecs.WebpError("decode", 3)

    monkeypatch.setattr(imagecodecs, "png_decode", reject_file)
    monkeypatch.setattr(imagecodecs, "webp_decode", reject_file)
    for index, damaged_file in enumerate(files):
        assert actual[index] == decode_or_get_error(damaged_file), index
        assert rejected_files


@pytest.mark.parametrize("width", range(8176, 8186))
def test_a_wrong_png_checksum_is_detected_wherever_libpngs_read_buffer_ends(width):
    file = encode_image(np.zeros((1, width), np.uint8), "PNG", compress_level=0)
    assert "damaged" in decode_or_get_error(file[:999] + b"\1" + file[1000:])
