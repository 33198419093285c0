"""Matches one runtime's detections with another's, for verification.

A detection may match any candidate, selected or not, because a rounding error can reorder the
candidates, move one across the threshold, or change which of two survives suppression.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from framelane_server.tasks.base import FloatArray
from framelane_server.tasks.detection_layouts import Candidates
from framelane_server.tasks.detection_overlap import compute_iou, compute_rotated_iou

if TYPE_CHECKING:
    from framelane_server.tasks.detection import DetectionTask

# The best candidates count even below the threshold, or images without objects would test nothing.
_MIN_COMPARED = 10
_MAX_SCORE_ERROR, _MAX_RELATIVE_SCORE_ERROR, _NEGLIGIBLE_SCORE = 0.05, 0.3, 1e-5
_MIN_IOU, _MIN_IOU_BELOW_THRESHOLD = 0.9, 0.7
_NEGLIGIBLE_PIXELS = 1  # Of the input. The IoU of a tiny box is meaningless.
_MAX_KEYPOINT_ERROR = 0.05  # In the score, and as a fraction of the box's diagonal.
_MIN_MASK_AGREEMENT = 0.95  # The fraction of the prototype cells in the box.


def measure_match_fraction(
    task: DetectionTask, actual: Sequence[FloatArray], expected: Sequence[FloatArray]
) -> float:
    """Returns the fraction of both sides' detections in one image that the other side has too."""
    first, second = _ImageCandidates(task, actual), _ImageCandidates(task, expected)
    matches = [
        source.has_match(index, target)
        for source, target in ((first, second), (second, first))
        for index in source.list_compared_indices()
    ]
    return float(np.mean(matches)) if matches else 1.0


class _ImageCandidates:
    def __init__(self, task: DetectionTask, outputs: Sequence[FloatArray]) -> None:
        self._task, self._outputs = task, outputs
        size = task.preprocess.width, task.preprocess.height
        self._unit = np.array(size if task.head.is_fractional else (1, 1))
        classes, scores, boxes, extras = task.head.decode_candidates(outputs)
        self._class_scores = task.head.compute_scores(outputs)
        self._all = Candidates(classes, scores, boxes * np.tile(self._unit, 2), extras)

    def list_compared_indices(self) -> list[int]:
        task = self._task
        indices = task.select_candidates(self._all, task.config.min_score)
        if len(indices) < _MIN_COMPARED:
            indices = task.select_candidates(self._all, 0, _MIN_COMPARED)
        return list(indices.tolist())

    def has_match(self, index: int, other: _ImageCandidates) -> bool:
        config = self._task.config
        label, score, box, extras = (array[index] for array in self._all)
        tolerance = min(_MAX_SCORE_ERROR, _MAX_RELATIVE_SCORE_ERROR * score + _NEGLIGIBLE_SCORE)
        # A graph that keeps only its best candidates may have cut this one off, in a near tie.
        is_tied_with_last = abs(other._all.scores.min() - score) <= tolerance
        if self._task.head.classes.size and score <= config.min_score and is_tied_with_last:
            return True
        is_similar = other._has_class(label, tolerance) & (
            abs(other._all.scores - score) <= tolerance
        )
        _, _, boxes, other_extras = other._all.select_rows(np.flatnonzero(is_similar))
        if config.oriented:
            box, boxes = np.append(box, extras), np.hstack([boxes, other_extras])
        overlaps = (compute_rotated_iou if config.oriented else compute_iou)(box, boxes)
        is_close = (abs(boxes - box)[:, :4] <= _NEGLIGIBLE_PIXELS).all(axis=1)
        is_close &= (abs(boxes - box)[:, 4:] <= _MAX_KEYPOINT_ERROR).all(axis=1)
        min_iou = _MIN_IOU if score > config.min_score else _MIN_IOU_BELOW_THRESHOLD
        matches = other_extras[(overlaps >= min_iou) | is_close]
        if config.keypoint_shape:
            return any(self._has_same_keypoints(box, extras, each) for each in matches)
        if config.masks:
            mask = self._compute_mask(box, extras)
            masks = (other._compute_mask(box, each) for each in matches)
            return any((mask == each).sum() >= _MIN_MASK_AGREEMENT * mask.size for each in masks)
        return len(matches) > 0

    def _has_class(self, label: int, tolerance: float) -> NDArray[np.bool_]:
        """Whether `label` is each candidate's best class, or within `tolerance` of it."""
        if self._class_scores.size == len(self._all.scores):
            return np.asarray(self._all.classes == label)
        return self._all.scores - self._class_scores[:, label] <= tolerance

    def _has_same_keypoints(self, box: FloatArray, first: FloatArray, second: FloatArray) -> bool:
        errors = abs(first - second).reshape(self._task.config.keypoint_shape)
        limit = max(_NEGLIGIBLE_PIXELS, _MAX_KEYPOINT_ERROR * np.hypot(*(box[2:] - box[:2])))
        is_near = (errors[:, :2] * self._unit <= limit).all()
        return bool(is_near and (errors[:, 2:] <= _MAX_KEYPOINT_ERROR).all())

    def _compute_mask(self, box: FloatArray, coefficients: FloatArray) -> FloatArray:
        prototypes, preprocess = self._outputs[1], self._task.preprocess
        cells = np.divide(prototypes.shape[:0:-1], (preprocess.width, preprocess.height))
        left, top, right, bottom = (box * np.tile(cells, 2)).clip(0, 2**30).astype(int)
        window = prototypes[:, top : bottom + 1, left : right + 1]
        return np.asarray(np.einsum("c,cyx->yx", coefficients, window) > 0)
