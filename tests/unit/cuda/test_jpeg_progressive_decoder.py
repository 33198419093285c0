"""The progressive JPEG decoder returns exactly Pillow's pixels, or reports the file as failed."""

import itertools
import re
from unittest import mock

import numpy as np
import pytest

from tests.support.gpu_jpeg import (
    assert_decodes_as_pillow,
    count_decoded,
    create_decode_function,
    create_noisy_image,
    decode_with_pillow,
    filter_supported_files,
)
from tests.support.progressive_jpeg import Scan, encode_progressive_jpeg, generate_script
from tests.support.reference import create_test_image, encode_image, generate_mutations

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:::PIL")]

SAMPLINGS = None, (1, 1), (2, 1), (2, 2), (1, 2)
GREY_DC = Scan((0,), 0, 0, 0, 0)


@pytest.fixture(scope="module")
def decode():
    return create_decode_function(is_progressive=True)


def encode_progressive(pixels, **options):
    with mock.patch("PIL.ImageFile.MAXBLOCK", 1 << 22):  # Pillow's buffer is too small for noise.
        return encode_image(pixels, progressive=True, **options)


def generate_random_files(count, max_side):
    rng = np.random.default_rng(count)
    for sampling in itertools.islice(itertools.cycle(SAMPLINGS), count):
        script = generate_script(rng, 3 if sampling else 1)
        yield encode_progressive_jpeg(rng, *rng.integers(1, max_side, 2), sampling, script)


@pytest.mark.parametrize(("directory", "quality"), [("photos", 85), ("coco", 97)])
def test_photos(decode, data, directory, quality):
    paths = sorted((data / directory).glob("*.[jJ][pP]*"))[:48]
    images = [decode_with_pillow(path.read_bytes()) for path in paths]
    assert_decodes_as_pillow(decode, [encode_progressive(rgb, quality=quality) for rgb in images])


def test_real_files(decode, data):
    files = (path.read_bytes() for path in sorted((data / "formats").iterdir()))
    assert count_decoded(decode, filter_supported_files(files, is_progressive=True))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"quality": 1},
        {"quality": 100},
        {"restart_marker_blocks": 1},
        {"restart_marker_rows": 1},
    ],
    ids=str,
)
def test_odd_sizes_and_flat_images_in_each_subsampling(decode, options):
    images = [create_noisy_image(*size) for size in ((333, 201), (17, 64), (1, 1))]
    images += create_test_image(601, 403), np.zeros((240, 320, 3), np.uint8)
    images.append(np.random.default_rng(0).integers(0, 2, (64, 64, 3), np.uint8) * 255)
    files = [encode_progressive(rgb, subsampling=n, **options) for rgb in images for n in range(3)]
    files += [encode_progressive(rgb[..., 0], **options) for rgb in images]
    assert_decodes_as_pillow(decode, files)


def test_the_longest_run_of_empty_blocks(decode):
    assert_decodes_as_pillow(decode, [encode_progressive(np.zeros((1600, 1600), np.uint8))])


def test_every_small_size_in_one_batch(decode):
    images = [create_noisy_image(*size) for size in itertools.product(range(1, 19), repeat=2)]
    files = [encode_progressive(rgb, subsampling=n) for rgb in images for n in range(3)]
    assert_decodes_as_pillow(decode, files)


def test_random_scan_scripts(decode):
    assert_decodes_as_pillow(decode, list(generate_random_files(150, max_side=100)))


@pytest.mark.parametrize(
    "script",
    [
        [GREY_DC],
        [GREY_DC, Scan((0,), 1, 62, 0, 0)],
        [GREY_DC, Scan((0,), 1, 63, 0, 1)],
        [GREY_DC, Scan((0,), 1, 63, 0, 2), Scan((0,), 1, 63, 1, 0)],
        [GREY_DC, Scan((0,), 1, 9, 0, 0), Scan((0,), 9, 63, 0, 0)],
        [GREY_DC, GREY_DC, Scan((0,), 1, 63, 0, 0)],
        [GREY_DC, *(Scan((0,), index, index, 0, 0) for index in range(1, 64))],
        [GREY_DC, *[Scan((0,), 1, 63, 0, 0)] * 1000],
    ],
    ids=[
        "dc-only",
        "missing-coefficient",
        "missing-last-bit",
        "missing-middle-bit",
        "overlapping-bands",
        "repeated-dc",
        "64-scans",
        "1001-scans",
    ],
)
def test_an_incomplete_repetitive_or_long_script_falls_back_to_pillow(decode, script):
    file = encode_progressive_jpeg(np.random.default_rng(0), 16, 16, None, script)
    assert decode([file])[0] is None


def test_no_truncated_file_is_decoded(decode):
    file = encode_progressive(create_noisy_image(32, 24))
    files = filter_supported_files((file[:n] for n in range(len(file))), is_progressive=True)
    assert len(files) > 200
    assert not count_decoded(decode, files)
    assert not count_decoded(decode, [prefix + b"\xff\xd9" for prefix in files[:-2]])


def test_comments_fill_bytes_and_data_after_the_image_are_ignored(decode):
    file = encode_progressive(create_noisy_image(64, 64))
    offset = file.rindex(b"\xff\xc4")
    insertions = b"\xff" * 5, b"\xff\xfe\0\x06\xff\xda\xff\xd9"
    files = [file[:offset] + insertion + file[offset:] for insertion in insertions]
    assert_decodes_as_pillow(decode, [*files, file + file, file + b"a video"])


def test_a_mutated_file_is_rejected_or_decoded_as_by_pillow(decode):
    valid_files = [encode_progressive(create_noisy_image(40, 24)), *generate_random_files(9, 40)]
    mutations = (m for file in valid_files for m in generate_mutations(file, 200, len(file)))
    files = filter_supported_files(mutations, is_progressive=True)
    assert 50 < count_decoded(decode, files) < len(files)


def test_every_flipped_bit_of_a_scan_header_is_rejected_or_decoded_as_by_pillow(decode):
    file = encode_progressive(create_noisy_image(24, 16))
    mutations = (
        file[:offset] + bytes([file[offset] ^ 1 << bit]) + file[offset + 1 :]
        for match in re.finditer(b"\xff\xda", file)
        for offset in range(match.start(), match.end() + file[match.end() + 1])
        for bit in range(8)
    )
    assert count_decoded(decode, filter_supported_files(mutations, is_progressive=True))


@pytest.mark.parametrize("is_progressive", [False, True])
def test_a_damaged_file_never_shows_another_requests_pixels(is_progressive):
    """Whether a file fails, and its pixels if it does not, are independent of the stale memory."""
    decode = create_decode_function(is_progressive)
    file = encode_image(create_noisy_image(56, 40), progressive=is_progressive)
    files = [file[:n] + b"\xff\xd9" for n in range(0, len(file), 9)]
    files += [file[:n] + file[n + 20 :] for n in range(0, len(file), 9)]
    files = filter_supported_files(
        [*files, *generate_mutations(file, 300, len(file))], is_progressive
    )
    other_images = (
        np.zeros(1, np.uint8),
        np.full(1, 255, np.uint8),
        create_noisy_image(99, 99).ravel(),
    )
    runs = [decode(files, stale_bytes=pixels) for pixels in other_images]
    assert 10 < sum(image is not None for image in runs[0]) < len(files) - 100
    for damaged_file, *images in zip(files, *runs, strict=True):
        expected = None if images[0] is None else decode_with_pillow(damaged_file)
        assert all(np.array_equal(image, expected) for image in images)
