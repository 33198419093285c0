"""The overlap of boxes, and non-maximum suppression. detect.cu has the same arithmetic."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from framelane_server.tasks.base import FloatArray

_EPSILON = 1e-7


def compute_iou(box: FloatArray, others: FloatArray) -> FloatArray:
    """Returns the intersection over union of `box` with each of `others`. Boxes are corners."""
    left, top, right, bottom = others.T
    width = np.minimum(right, box[2]) - np.maximum(left, box[0])
    height = np.minimum(bottom, box[3]) - np.maximum(top, box[1])
    intersection = np.maximum(width, 0) * np.maximum(height, 0)
    total_area = (right - left) * (bottom - top) + (box[2] - box[0]) * (box[3] - box[1])
    with np.errstate(all="ignore"):
        return np.asarray(intersection / (total_area - intersection))


def compute_rotated_iou(box: FloatArray, others: FloatArray) -> FloatArray:
    """Returns ProbIoU: 1 minus the Hellinger distance between the boxes as Gaussians.

    A box is a centre, a size and an angle. See Llerena et al., "Gaussian Bounding Boxes and
    Probabilistic Intersection-over-Union for Object Detection", 2021.
    """
    covariances = np.array(_compute_covariance(box))[:, None] + _compute_covariance(others.T)
    xx, yy, xy = covariances
    dx, dy = (others[:, :2] - box[:2]).T
    determinant = np.maximum(xx * yy - xy * xy, 0)
    separation = (yy * dx * dx + xx * dy * dy - 2 * xy * dx * dy) / (4 * (determinant + _EPSILON))
    # The square root of a box's determinant is its area over 12.
    areas = abs(box[2] * box[3] * others[:, 2] * others[:, 3])
    distance = separation + np.log(determinant / (areas / 36 + _EPSILON) + _EPSILON) / 2
    return np.asarray(1 - np.sqrt(1 - np.exp(-np.maximum(distance, _EPSILON)) + _EPSILON))


def _compute_covariance(boxes: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Returns xx, yy and xy for a uniform distribution over each box, along the first axis."""
    along, across = boxes[2] * boxes[2] / 12, boxes[3] * boxes[3] / 12
    cos, sin = np.cos(boxes[4]), np.sin(boxes[4])
    return (
        along * cos * cos + across * sin * sin,
        along * sin * sin + across * cos * cos,
        (along - across) * cos * sin,
    )


def suppress_overlaps(
    boxes: FloatArray, classes: NDArray[np.integer], max_overlap: float, max_count: int
) -> list[int]:
    """Returns the first `max_count` of the sorted `boxes` that no box of their class suppresses.

    With four columns, only a box that is kept suppresses others. With five, the boxes are oriented
    and every better box does, as in the Fast NMS that Ultralytics applies to them.
    """
    is_oriented, threshold = boxes.shape[1] == 5, np.float32(max_overlap)
    remaining = np.ones(len(boxes), bool)
    kept: list[int] = []
    while len(kept) < max_count and remaining.any():
        best = int(remaining.argmax())
        remaining[best] = False
        if is_oriented:
            better = boxes[:best][classes[:best] == classes[best]]
            if (compute_rotated_iou(boxes[best], better) > threshold).any():
                continue
        else:
            others = np.flatnonzero(remaining & (classes == classes[best]))
            remaining[others[compute_iou(boxes[best], boxes[others]) > threshold]] = False
        kept.append(best)
    return kept
