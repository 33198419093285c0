"""Recognises detector outputs whose values contradict the configured layout."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from framelane_server.tasks.base import FloatArray, are_distributions, is_unit_range

if TYPE_CHECKING:
    from framelane_server.tasks.detection import DetectionTask

_MIN_DISTINCT_BOXES = 50
_MAX_FRACTION = 2  # A box can extend beyond the image.
_FORM_HINT = "set detection.oriented, keypoint_shape or masks for those"
_FORMAT_HINT = "set detection.box_format"
_UNITS_HINT = "set detection.box_units"


def find_layout_conflict(
    task: DetectionTask, outputs: Sequence[FloatArray], is_bounded: Callable[[], bool]
) -> str:
    """Implements `Task.find_conflict`."""
    head, layout, images = task.head, task.config.layout, list(zip(*outputs, strict=True))
    boxes_name, scores_name = (
        task.signature.outputs[columns.output].name for columns in (head.boxes, head.scores)
    )
    parts = [
        np.vstack([head.read_columns(image, columns) for image in images])
        for columns in (head.boxes, head.objectness, head.scores, head.classes)
    ]
    if head.activation != "none":
        boxes, _, logits, _ = parts
        if are_distributions(logits) or is_bounded():
            return f"{scores_name} holds probabilities, not logits: export the raw head"
        if np.nanmax(abs(boxes), initial=0) > _MAX_FRACTION:
            return f"{boxes_name} holds pixels, not fractions of the image: export the raw head"
        return _find_corner_conflict(boxes_name, boxes)
    rows = np.hstack(parts)
    rows = rows[np.isfinite(rows).all(axis=1)]
    if not rows.any():  # A graph that applies its own threshold finds nothing in these images.
        return ""
    if head.classes.size:
        rows = rows[rows[:, 4] != 0]  # The others are padding.
        conflict = _find_class_conflict(scores_name, rows, len(task.labels))
    else:
        may_end_in_angle = layout == "yolov8" and not head.extras.size
        conflict = _find_score_conflict(scores_name, rows[:, 4:], may_end_in_angle)
    boxes = rows[:, :4]
    if conflict := conflict or _find_unit_conflict(task, boxes_name, boxes):
        return conflict
    if head.box_format == "corners" and (boxes[:, 2:] < boxes[:, :2]).any(1).sum() > len(boxes) / 2:
        return f"the boxes in {boxes_name} are not left, top, right and bottom: {_FORMAT_HINT}"
    return _find_corner_conflict(boxes_name, boxes) if head.box_format == "centre" else ""


def _find_score_conflict(name: str, scores: FloatArray, may_end_in_angle: bool) -> str:
    if not is_unit_range(scores):
        return (
            f"the scores in {name} range from {scores.min():.3g} to {scores.max():.3g}, not from 0 "
            f"to 1, so it holds logits, angles, keypoints or mask coefficients: {_FORM_HINT}"
        )
    # Nearly all anchors lie on the background, where the objectness or else every class is near 0.
    *others, last = np.median(scores, axis=0)
    if may_end_in_angle and others and last > 0.1 and max(others) < 0.01:
        return (
            f"the last score in {name} has a median of {last:.2f} over all anchors, so it is the "
            "angle of an oriented box: set detection.oriented"
        )
    return ""


def _find_corner_conflict(name: str, boxes: FloatArray) -> str:
    """Over many boxes, a size does not always exceed the centre's coordinate. A corner does."""
    boxes = np.unique(boxes, axis=0)
    if (
        len(boxes) >= _MIN_DISTINCT_BOXES
        and (boxes[:, 2:] > boxes[:, :2]).all(axis=1).mean() > 0.99
    ):
        return f"the boxes in {name} are corners, not a centre and a size: {_FORMAT_HINT}"
    return ""


def _find_class_conflict(name: str, rows: FloatArray, label_count: int) -> str:
    scores, classes = rows[:, 4], rows[:, 5]
    if not is_unit_range(scores[classes >= 0]) or (classes != classes.round()).any():
        return f"the rows of {name} do not each have a score from 0 to 1 and a class index"
    if (highest := classes.max(initial=0)) >= label_count:
        return f"{name} has the class index {highest:.0f}, and there are {label_count} labels"
    return ""


def _find_unit_conflict(task: DetectionTask, name: str, boxes: FloatArray) -> str:
    """Pixel coordinates span the input. Grid offsets and fractions stay near 0."""
    layout, side = task.config.layout, min(task.preprocess.width, task.preprocess.height)
    # A graph that selects boxes keeps only a few, which can lie anywhere.
    is_dense = layout.startswith("yolo")
    extent = abs(boxes[:, :2] if is_dense else boxes).max(initial=0)
    if task.head.is_fractional:
        if len(boxes) and np.median(abs(boxes).max(axis=1)) > _MAX_FRACTION:
            return f"{name} holds pixels, not fractions of the input: {_UNITS_HINT}"
    elif layout == "yolox":
        if extent > side / 2:
            return f'{name} has centres of up to {extent:.3g} pixels: use layout = "yolov5"'
    elif 0 < extent < (side / 8 if is_dense else min(_MAX_FRACTION, side / 8)):
        hint = 'use layout = "yolox" for grid offsets, or ' * (layout == "yolov5")
        hint += 'serve it with task = "tensors"' if is_dense else _UNITS_HINT
        return (
            f"the coordinates in {name} reach only {extent:.3g}, so they are not pixels of a "
            f"{task.preprocess.width}x{task.preprocess.height} input: {hint}"
        )
    return ""
