"""`Preprocess.compute_placement` against Transformers 5.27 and torchvision 0.29."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from framelane_server.frames.preprocess import Preprocess

DETR = Preprocess(width=1333, height=1333, fit="pad", shortest_side=800, longest_side=1333)
SIDES = st.integers(1, 60_000)
SEEDED = settings(max_examples=300, deadline=None, derandomize=True, database=None)


def create_crop_settings(rounding, width=224, height=224):
    return Preprocess(
        width=width, height=height, fit="crop", shortest_side=256, crop_rounding=rounding
    )


@pytest.mark.parametrize(
    ("size", "long_side", "transformers_offset", "torchvision_offset"),
    [
        ((1, 1), 256, 16, 16),
        ((500, 333), 384, 80, 80),
        ((100, 37), 691, 233, 234),  # The long side, 691.9, is rounded down.
        ((1920, 1080), 455, 115, 116),
        ((500, 375), 341, 58, 58),  # torchvision rounds a half to even: 58.5 to 58,
        ((259, 256), 259, 17, 18),  # and 17.5 to 18.
        ((4000, 1), 1_024_000, 511_888, 511_888),
    ],
)
def test_crop(size, long_side, transformers_offset, torchvision_offset):
    for rounding, offset in (("down", transformers_offset), ("nearest", torchvision_offset)):
        assert create_crop_settings(rounding).compute_placement(*size) == (
            long_side,
            256,
            -offset,
            -16,
        )
        assert create_crop_settings(rounding).compute_placement(*size[::-1]) == (
            256,
            long_side,
            -16,
            -offset,
        )


@pytest.mark.parametrize(
    ("size", "resized"),
    [
        ((500, 500), (800, 800)),
        ((640, 480), (1066, 800)),
        ((1200, 800), (1200, 800)),
        ((640, 384), (1333, 800)),
        ((1920, 1080), (1333, 750)),
        ((613, 101), (1333, 220)),
        ((1332, 400), (1332, 400)),  # The short side would not change, so neither does.
    ],
)
def test_pad(size, resized):
    assert DETR.compute_placement(*size) == (*resized, 0, 0)
    assert DETR.compute_placement(*size[::-1]) == (*resized[::-1], 0, 0)


@pytest.mark.parametrize(
    ("size", "resized"),
    [
        ((1334, 400), (1333, 400)),  # Transformers keeps 1334, which is wider than the input.
        ((4623, 1), (1332, 1)),  # Transformers computes a height of 0.
    ],
)
def test_pad_differs_from_transformers_where_its_size_is_unusable(size, resized):
    assert DETR.compute_placement(*size) == (*resized, 0, 0)


@SEEDED
@given(SIDES, SIDES, st.sampled_from(["down", "nearest"]))
def test_a_crop_lies_within_the_resized_image(width, height, rounding):
    placement = create_crop_settings(rounding, 255, 200).compute_placement(width, height)
    assert 255 - placement.width <= placement.left <= 0
    assert 200 - placement.height <= placement.top <= 0


@SEEDED
@given(SIDES, SIDES, st.sampled_from([(1333, 1333), (1333, 800), (640, 640)]))
def test_a_padded_image_lies_within_the_input(width, height, canvas):
    placement = Preprocess(
        width=canvas[0], height=canvas[1], fit="pad", shortest_side=800, longest_side=1333
    ).compute_placement(width, height)
    assert 1 <= placement.width <= canvas[0]
    assert 1 <= placement.height <= canvas[1]
    assert (placement.left, placement.top) == (0, 0)
