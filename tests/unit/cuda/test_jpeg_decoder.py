"""The baseline JPEG decoder returns exactly Pillow's pixels, or reports the file as failed."""

import itertools

import numpy as np
import pytest

from tests.support.gpu_jpeg import (
    assert_decodes_as_pillow,
    count_decoded,
    create_decode_function,
    create_noisy_image,
    filter_supported_files,
)
from tests.support.reference import (
    create_test_image,
    encode_image,
    generate_mutations,
    remove_huffman_tables,
)

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:::PIL")]


@pytest.fixture(scope="module")
def decode():
    return create_decode_function(is_progressive=False)


@pytest.mark.parametrize(
    ("directory", "min_count"), [("photos", 200), ("coco", 50), ("formats", 25)]
)
def test_real_files(decode, data, directory, min_count):
    files = filter_supported_files(
        path.read_bytes() for path in sorted((data / directory).iterdir())
    )
    assert len(files) >= min_count
    assert_decodes_as_pillow(decode, files)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"optimize": True},
        {"quality": 1},
        {"quality": 100},
        {"restart_marker_blocks": 1},
        {"restart_marker_blocks": 3, "optimize": True},
        {"restart_marker_rows": 1},
    ],
    ids=str,
)
def test_odd_sizes_and_flat_images_in_each_subsampling(decode, options):
    images = [create_noisy_image(*size) for size in ((333, 201), (17, 64), (1, 1))]
    images += create_test_image(2001, 1003), np.zeros((720, 1280, 3), np.uint8)
    images.append(np.random.default_rng(0).integers(0, 2, (96, 96, 3), np.uint8) * 255)
    files = [encode_image(rgb, subsampling=n, **options) for rgb in images for n in range(3)]
    assert_decodes_as_pillow(
        decode, files + [encode_image(rgb[..., 0], **options) for rgb in images]
    )


def test_every_small_size_in_one_batch(decode):
    images = [
        create_noisy_image(width, height) for width in range(1, 19) for height in range(1, 19)
    ]
    files = [encode_image(rgb, subsampling=n) for rgb in images for n in range(3)]
    assert_decodes_as_pillow(decode, files)


@pytest.mark.parametrize("table_ids", [(0x00, 0x01, 0x10, 0x11), (0x00,), (0x01, 0x10)], ids=str)
def test_omitted_huffman_tables_are_the_standard_ones(decode, table_ids):
    noise = np.random.default_rng(0).integers(0, 2, (96, 96, 3), np.uint8) * 255
    files = []
    for rgb, quality in itertools.product((create_noisy_image(333, 201), noise), (1, 75, 100)):
        files += [encode_image(rgb, subsampling=n, quality=quality) for n in range(3)]
        files.append(encode_image(rgb[..., 0], quality=quality))
    assert_decodes_as_pillow(decode, [remove_huffman_tables(file, table_ids) for file in files])


def test_a_file_without_its_custom_huffman_tables_is_rejected_or_decoded_as_by_pillow(decode):
    files = [
        remove_huffman_tables(
            encode_image(create_noisy_image(side, side), optimize=True), [table_id]
        )
        for side in range(1, 100)
        for table_id in (0x00, 0x01, 0x10, 0x11)
    ]
    assert count_decoded(decode, files) < len(files) / 2


def test_data_after_the_first_image_is_ignored(decode):
    small, large = (encode_image(create_noisy_image(side, side)) for side in (64, 900))
    with_fill_bytes = small[:-2] + b"\xff" * 5 + small[-2:]
    assert_decodes_as_pillow(
        decode, [small + large, large + small, small + b"a video", with_fill_bytes]
    )


def test_no_truncated_file_is_decoded(decode):
    file = encode_image(create_noisy_image(48, 32))
    files = filter_supported_files(file[:length] for length in range(len(file)))
    assert len(files) > 200
    assert not count_decoded(decode, files)
    assert not count_decoded(decode, [prefix + b"\xff\xd9" for prefix in files[:-2]])


@pytest.mark.parametrize("options", [{}, {"restart_marker_rows": 1}], ids=str)
def test_a_corrupt_scan_is_rejected_or_decoded_as_by_pillow(decode, options):
    rng, valid_file = (
        np.random.default_rng(0),
        encode_image(create_noisy_image(320, 240), **options),
    )
    files = []
    for offset in rng.integers(700, len(valid_file) - 400, 100):
        head, tail = valid_file[:offset], valid_file[offset:]
        edited_tails = tail[300:], tail[1:], bytes([tail[0] ^ 16]) + tail[1:]
        insertions = (
            b"\xff\xd3",
            b"\xff\x00" * 4,
            b"\x12\x34\x56",
            b"\xff\xff\x00",
            valid_file[2:600],
        )
        files += [head + edited_tail for edited_tail in edited_tails]
        files += [head + insertion + tail for insertion in insertions]
    assert 10 < count_decoded(decode, files) < 400


@pytest.mark.parametrize("subsampling", [0, 2])
def test_a_corrupt_header_is_rejected_or_decoded_as_by_pillow(decode, subsampling):
    valid_file = encode_image(
        create_noisy_image(40, 24), subsampling=subsampling, restart_marker_blocks=2
    )
    files = filter_supported_files(generate_mutations(valid_file, 2000, max_offset=650))
    assert 100 < count_decoded(decode, files) < len(files)
