"""Converts a frame's `regions` to integer rectangles, for the client and the in-process API."""

from __future__ import annotations

import math
from collections.abc import Iterable
from operator import index
from typing import Any

from framelane.results import Box, Detection

type Rectangle = tuple[int, int, int, int, bool]  # x, y, width, height and clip.

_MAX_COORDINATE = 2**32 - 1  # The protocol's fields are uint32.


def resolve_regions(regions: Iterable[Any]) -> list[Rectangle]:
    """Round each Box or Detection outwards, and clip it at the left and top edges.

    It is marked for the server to clip at the other two, since only it knows a file's size. Any
    other region is (x, y, width, height), and is not clipped. Raises ValueError.
    """
    if isinstance(regions, (Box, Detection)) or not isinstance(regions, Iterable):
        raise ValueError(f"regions must be a list of regions, got {regions!r}")
    return [_resolve_region(region) for region in regions]


def _resolve_region(region: Any) -> Rectangle:
    if isinstance(region, Detection):
        region = region.box
    try:
        if isinstance(region, Box):
            x, width = _clip_interval(region.left, region.right)
            y, height = _clip_interval(region.top, region.bottom)
        else:
            x, y, width, height = map(index, region)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(_describe_invalid_region(region)) from None
    # The OR is negative if any value is, and exceeds 32 bits if any value does.
    if not 0 <= x | y | width | height <= _MAX_COORDINATE:
        raise ValueError(_describe_invalid_region(region))
    return x, y, width, height, isinstance(region, Box)


def _clip_interval(start: float, end: float) -> tuple[int, int]:
    """Return the offset and length of the pixels from `start` to `end` that are not negative."""
    first, last = max(math.floor(start), 0), min(math.ceil(end), _MAX_COORDINATE)
    if start > end or first > last:
        raise ValueError
    # A detector clips a box in its letterbox padding to zero length, at the image's edge. Such a
    # box keeps one pixel, so that it does not fail the frame's other regions.
    return first, max(last - first, 1)


def _describe_invalid_region(region: object) -> str:
    if isinstance(region, Box):
        return (
            "a Box must be finite, have left <= right and top <= bottom, and intersect the image, "
            f"got {region!r}"
        )
    return (
        "a region must be a Box, a Detection or four non-negative 32-bit integers "
        f"(x, y, width, height), got {region!r}"
    )
