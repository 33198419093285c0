"""Computes the sample records of many crops or tiles at once."""

from __future__ import annotations

import itertools
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from framelane_server.frames.preprocess import (
    ROTATION_STEP,
    ROTATION_STEP_COUNT,
    SAMPLE_DTYPE,
    Preprocess,
)

Samples = NDArray[np.void]  # `SAMPLE_DTYPE` records.

_ROTATION_OFFSET = cast(Any, SAMPLE_DTYPE.fields)["rotation"][1]


def set_regions(samples: Samples, regions: NDArray[Any], preprocess: Preprocess) -> None:
    """Makes `samples` equal to those of `pack_samples`. `regions` has x, y, width and height."""
    widths, heights = regions[:, 2], regions[:, 3]
    placements = _compute_placements(regions[:, 2:], preprocess)
    samples["region"], samples["placement"] = regions, placements
    removed_rows, removed_columns = heights - placements[:, 1], widths - placements[:, 0]
    samples["vertical_first"] = removed_rows > np.maximum(0, 2 * removed_columns)


def _compute_placements(sizes: NDArray[Any], preprocess: Preprocess) -> NDArray[Any]:
    """The two fits of classifiers and embedders avoid a Python call for each crop."""
    if preprocess.fit == "stretch":
        return np.array([preprocess.compute_placement(1, 1)])
    if preprocess.fit == "crop" and not preprocess.resize_width:
        resized = sizes * float(preprocess.shortest_side) // sizes.min(axis=1, keepdims=True)
        halves = (resized - (preprocess.width, preprocess.height)) / 2
        offsets = np.floor(halves)
        if preprocess.crop_rounding == "nearest":
            offsets = np.where(halves > 0, np.rint(halves), np.ceil(halves))
        return np.concatenate([resized, -offsets], axis=1)
    placements = map(preprocess.compute_placement, *sizes.T.tolist())
    values = np.fromiter(itertools.chain.from_iterable(placements), np.int32, 4 * len(sizes))
    return values.reshape(-1, 4)


def get_image_sizes(samples: Samples | np.void) -> NDArray[np.int32]:
    """Returns the width and height of each sample's upright image."""
    stored_sizes = samples["size"]
    return np.where(samples["orientation"][..., None] >= 5, stored_sizes[..., ::-1], stored_sizes)


def has_rotation(records: bytes) -> bool:
    """Tests the first record. The crops of one job all have a rotation, or none has."""
    return records[_ROTATION_OFFSET : _ROTATION_OFFSET + 2] != b"\0\0"


def compute_box_regions(samples: Samples, boxes: NDArray[Any], padding: float) -> NDArray[np.int32]:
    """Pads each box, rounds it outwards and clips it to its sample's image, as clients do.

    `boxes` has left, top, right and bottom. An empty box keeps one pixel.
    """
    starts, ends = boxes[:, :2].astype(np.float64), boxes[:, 2:].astype(np.float64)
    margins, sizes = padding * (ends - starts), get_image_sizes(samples)
    # A rotated region is black beyond the image instead, so only its size needs a limit.
    is_rotated, extents = samples["rotation"][:, None] > 0, sizes.sum(axis=1, keepdims=True)
    lower, upper = np.where(is_rotated, -extents, 0), np.where(is_rotated, extents, sizes)
    starts = np.minimum(np.maximum(np.floor(starts - margins), lower), upper - 1)
    ends = np.minimum(np.maximum(np.ceil(ends + margins), starts + 1), upper)
    return np.concatenate([starts, ends - starts], axis=1).astype(np.int32)


def rotate_samples(samples: Samples, boxes: NDArray[Any], padding: float) -> NDArray[np.int32]:
    """Adds the angle of each oriented box to its sample's rotation, and returns its region.

    `boxes` has the centre's x and y, the width, the height and the angle.
    """
    x, y, _, _, angles = boxes.T.astype(np.float64)
    steps = np.rint(angles % (2 * np.pi) / ROTATION_STEP).astype(np.int64)
    samples["rotation"] = (samples["rotation"] + steps - 1) % ROTATION_STEP_COUNT + 1
    centres = (x + 1j * y) * np.exp(-1j * ROTATION_STEP * steps)
    # No side needs to exceed the image's diagonal, whatever a network has predicted.
    limits = np.hypot(*samples["size"].T)[:, None]
    sizes = np.rint(np.clip(boxes[:, 2:4].astype(np.float64) * (1 + 2 * padding), 1, limits))
    points = np.stack([centres.real, centres.imag], axis=1).clip(-2 * limits, 2 * limits)
    return np.concatenate([np.rint(points - sizes / 2), sizes], axis=1).astype(np.int32)
