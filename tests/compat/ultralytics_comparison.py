"""Compares a server's results with those that ultralytics_predictions.py saved."""

from dataclasses import dataclass, field

import numpy as np

SCORE_TOLERANCE, PIXEL_TOLERANCE = 0.01, 1


@dataclass
class Comparison:
    matched_count: int = 0
    # Of either side, apart from those within `SCORE_TOLERANCE` of the threshold.
    unmatched_count: int = 0
    labels: set = field(default_factory=set)
    mask_ious: list = field(default_factory=list)
    keypoint_errors: list = field(default_factory=list)  # The largest in x, y and score.


def read_predictions(path):
    """Returns a dictionary of arrays for each photo."""
    predictions = {}
    with np.load(path) as arrays:
        for key, array in arrays.items():
            index, name = key.split("/")
            predictions.setdefault(int(index), {})[name] = array
    return list(predictions.values())


def compare_detections(results, predictions, min_score=0.25):
    comparison = Comparison()
    for result, expected in zip(results, predictions, strict=True):
        assert result.error is None
        rows = expected["obb" if "obb" in expected else "boxes"]
        unmatched = set(range(len(rows)))
        for detection in result.detections:
            index = next((i for i in sorted(unmatched) if _is_match(detection, rows[i])), None)
            if index is None:
                comparison.unmatched_count += detection.score > min_score + SCORE_TOLERANCE
                continue
            unmatched.remove(index)
            assert detection.label == expected["labels"][detection.index]
            comparison.matched_count += 1
            comparison.labels.add(detection.label)
            if "masks" in expected:
                comparison.mask_ious.append(_compute_mask_iou(detection, expected["masks"][index]))
            if "keypoints" in expected:
                errors = abs(detection.keypoints - expected["keypoints"][index])
                comparison.keypoint_errors.append(errors.max(axis=0))
        threshold = min_score + SCORE_TOLERANCE
        comparison.unmatched_count += sum(int(rows[i, -2] > threshold) for i in unmatched)
    return comparison


def _is_match(detection, row):
    *geometry, score, index = row
    actual = np.array(detection.oriented_box or detection.box)
    errors = abs(actual - geometry)
    if detection.oriented_box:  # The distance by which the angle moves a corner.
        errors[4] = abs(np.sin(errors[4])) * np.hypot(*actual[2:4]) / 2
    is_same_score = abs(detection.score - score) <= SCORE_TOLERANCE
    return detection.index == index and is_same_score and errors.max() <= PIXEL_TOLERANCE


def _compute_mask_iou(detection, expected):
    (left, top), mask = detection.mask_origin, detection.mask
    intersection = (expected[top : top + mask.shape[0], left : left + mask.shape[1]] & mask).sum()
    return intersection / (mask.sum() + expected.sum() - intersection)
