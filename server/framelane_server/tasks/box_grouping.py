"""Groups the boxes that different tiles found for one object, as SAHI's greedy merging does."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from framelane_server.tasks.base import FloatArray

Indices = NDArray[np.intp]

MIN_OVERLAP = 0.5  # Intersection over the smaller box. The pair search needs at least 0.5.
_MAX_PAIRS_PER_ROUND = 1 << 22
_CLASS_STRIDE = 1 << 20  # Above any coordinate, so that one sort key holds a class and a position.
_SAMPLE_OFFSETS = (np.indices((8, 8)).reshape(2, -1) - 3.5) / 8  # A grid over a unit square.


def group_boxes(
    boxes: FloatArray, classes: NDArray[Any], oriented_boxes: FloatArray | None = None
) -> Indices:
    """Returns the index of each box's leader. `boxes` are corners, by descending score.

    In order, each box that is in no group leads a new one, which every later ungrouped box of its
    class joins if they overlap by `MIN_OVERLAP`.
    """
    leaders = list(range(len(boxes)))
    remaining = np.arange(len(boxes))
    boxes = boxes.astype(np.float64) if oriented_boxes is None else _enclose_boxes(oriented_boxes)
    while len(remaining):
        # Each round resolves the best of the remaining boxes, which bounds its memory.
        best = remaining[: max(1, _MAX_PAIRS_PER_ROUND // len(remaining))]
        pairs = [_find_contained_centres(boxes, classes, best, remaining)]
        if len(others := remaining[len(best) :]):
            pairs.append(_find_contained_centres(boxes, classes, others, best))
        pair_array = np.concatenate(pairs, axis=1)
        first, second = pair_array.min(axis=0), pair_array.max(axis=0)
        if oriented_boxes is None:
            is_match = _match_boxes(boxes[first], boxes[second])
        else:
            is_match = _match_oriented_boxes(oriented_boxes, first, second)
        first, second = first[is_match], second[is_match]
        order = first.argsort()
        for leader, member in zip(first[order].tolist(), second[order].tolist(), strict=True):
            if leaders[leader] == leader and leaders[member] == member:
                leaders[member] = leader
        remaining = others[np.array(leaders)[others] == others] if len(others) else others
    return np.array(leaders, np.intp)


def _enclose_boxes(oriented_boxes: FloatArray) -> FloatArray:
    """A detector's own enclosing boxes are clipped to their tiles, which moves their centres."""
    centres, sizes, angles = np.split(oriented_boxes.astype(np.float64), [2, 4], axis=1)
    radii = (abs(sizes * np.cos(angles)) + abs(sizes[:, ::-1] * np.sin(angles))) / 2
    return np.hstack([centres - radii, centres + radii])


def _find_contained_centres(
    boxes: FloatArray, classes: NDArray[Any], outer: Indices, inner: Indices
) -> Indices:
    """Returns two rows: each box of `outer`, and another of its class whose centre is in it.

    If two boxes overlap by half of the smaller, the larger contains the centre of the smaller.
    """
    centres = (boxes[inner, :2] + boxes[inner, 2:]) / 2
    keys = classes[inner] * float(_CLASS_STRIDE) + centres[:, 0]
    order = keys.argsort()
    keys, centre_ys, inner = keys[order], centres[order, 1], inner[order]
    offsets = classes[outer] * float(_CLASS_STRIDE)
    starts = keys.searchsorted(offsets + boxes[outer, 0], "left")
    counts = np.maximum(keys.searchsorted(offsets + boxes[outer, 2], "right") - starts, 0)
    positions = np.arange(counts.sum()) + np.repeat(starts - counts.cumsum() + counts, counts)
    ys, tops, bottoms = centre_ys[positions], boxes[outer, 1], boxes[outer, 3]
    found = np.flatnonzero((ys >= np.repeat(tops, counts)) & (ys <= np.repeat(bottoms, counts)))
    pairs = np.array([np.repeat(outer, counts)[found], inner[positions[found]]])
    return pairs[:, pairs[0] != pairs[1]]


def _match_boxes(first: FloatArray, second: FloatArray) -> NDArray[np.bool_]:
    sizes = np.minimum(first[:, 2:], second[:, 2:]) - np.maximum(first[:, :2], second[:, :2])
    intersections = np.maximum(sizes, 0).prod(axis=1)
    areas = [(boxes[:, 2:] - boxes[:, :2]).prod(axis=1) for boxes in (first, second)]
    return np.asarray((intersections > 0) & (intersections >= MIN_OVERLAP * np.minimum(*areas)))


def _match_oriented_boxes(boxes: FloatArray, first: Indices, second: Indices) -> NDArray[np.bool_]:
    """Estimates the overlap from a grid of points in the smaller box of each pair."""
    areas = boxes[:, 2] * boxes[:, 3]
    is_smaller = areas[first] < areas[second]
    x, y, width, height, angle = boxes[np.where(is_smaller, first, second)].T
    outer_x, outer_y, outer_width, outer_height, outer_angle = boxes[
        np.where(is_smaller, second, first)
    ].T
    # Points are complex numbers, relative to the centre and axes of the larger box.
    centres = (x - outer_x + 1j * (y - outer_y)) * np.exp(-1j * outer_angle)
    rotations, counts = np.exp(1j * (angle - outer_angle)), np.zeros(len(first), int)
    for along, across in _SAMPLE_OFFSETS.T:
        points = centres + (along * width + 1j * across * height) * rotations
        counts += (2 * abs(points.real) <= outer_width) & (2 * abs(points.imag) <= outer_height)
    return np.asarray(counts >= MIN_OVERLAP * _SAMPLE_OFFSETS.shape[1])
