"""Merges the detections of an image's tiles into one row."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framelane_server.tasks.base import RASTER, FloatArray
from framelane_server.tasks.box_grouping import Indices, group_boxes
from framelane_server.tasks.detection_masks import get_mask_rectangles
from framelane_server.tasks.flat_detections import FlatDetections, check_mask_bytes

MAX_CANDIDATES = 30_000  # Only the best of the tiles' detections are merged, which bounds the time.


def merge_detections(
    results: Sequence[Mapping[str, Any]], top_k: int, max_mask_bytes: int
) -> dict[str, Any]:
    """Each group keeps its best score, and gets the union of its boxes and masks.

    Each keypoint is the group's best. An oriented box is the best detection's, unchanged.
    """
    detections = FlatDetections(results)
    arrays = detections.arrays
    order = np.argsort(-arrays["SCORES"][:, 0], kind="stable")[:MAX_CANDIDATES]
    boxes, oriented_boxes = arrays["BOXES"][order], arrays.get("ORIENTED_BOXES")
    leaders = group_boxes(
        boxes, arrays["CLASSES"][order], None if oriented_boxes is None else oriented_boxes[order]
    )
    kept = np.flatnonzero(leaders == np.arange(len(leaders)))[:top_k]
    merged = {name: array[order[kept]] for name, array in arrays.items()}
    # The detections of each kept group are consecutive in `members`, from `starts`.
    ranks = np.flatnonzero(leaders <= kept.max(initial=-1))
    ranks = ranks[np.argsort(leaders[ranks], kind="stable")]
    members, starts = order[ranks], leaders[ranks].searchsorted(kept)
    if len(kept) and oriented_boxes is None:
        merged["BOXES"][:, :2] = np.minimum.reduceat(boxes[ranks, :2], starts)
        merged["BOXES"][:, 2:] = np.maximum.reduceat(boxes[ranks, 2:], starts)
        if "KEYPOINTS" in arrays:
            merged["KEYPOINTS"] = _select_keypoints(arrays["KEYPOINTS"][members], starts)
    result: dict[str, Any] = {name: array.tobytes() for name, array in merged.items()}
    if detections.has_masks:
        check_mask_bytes(merged["BOXES"], max_mask_bytes)
        groups = zip(np.split(members, starts[1:]), merged["BOXES"], strict=False)
        result[RASTER] = [b"".join([_merge_masks(detections, *group) for group in groups])]
    return result


def _select_keypoints(values: FloatArray, starts: Indices) -> FloatArray:
    points = values.reshape(len(values), -1, 3)
    scores, counts = points[..., 2], np.diff(starts, append=len(points))
    is_best = scores == np.repeat(np.maximum.reduceat(scores, starts), counts, axis=0)
    rows = np.where(is_best, np.arange(len(points))[:, None], len(points) - 1)
    return points[np.minimum.reduceat(rows, starts), np.arange(points.shape[1])]


def _merge_masks(detections: FlatDetections, members: NDArray[Any], box: FloatArray) -> bytes:
    if len(members) == 1:
        return detections.get_mask_bits(members[0])
    left, top, width, height = get_mask_rectangles(box).tolist()
    union = np.zeros((height, width), np.uint8)
    for index in members.tolist():
        x, y, mask = detections.decode_mask(index)
        union[y - top :, x - left :][: mask.shape[0], : mask.shape[1]] |= mask
    return np.packbits(union, axis=1).tobytes()
