"""ByteTrack: associates each frame's detections with tracks, the confident detections first.

Each box edge has a constant-velocity Kalman filter. The four filters of a track have equal noise,
so they share one 2 × 2 covariance, and no step needs a matrix product.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

NO_TRACK = 0

_HIGH_SCORE = 0.6
_MIN_IOU = 0.1
_MIN_LOW_SCORE_IOU = 0.3
_OTHER_CLASS_FACTOR = 0.5  # A detector can alternate between similar classes for one object.
# A track is confirmed once consecutive detections have this much evidence.
_CONFIRMED = 1.0
_HIGH_SCORE_EVIDENCE, _LOW_SCORE_EVIDENCE = 0.5, 0.25
# A track ends once it has been missing for both this long and this many processed frames.
_MAX_LOST_SECONDS, _MAX_LOST_FRAMES = 1.0, 3
_MAX_TRACK_COUNT = 2048
_MAX_CANDIDATES_PER_DETECTION = 16
# Variances, relative to that of a measured edge. The noise is for each second.
_POSITION_NOISE, _VELOCITY_NOISE, _INITIAL_VELOCITY_VARIANCE = 3.0, 100.0, 3000.0

# The rows of the state, which has a column for each track. NumPy's cost here is for each call, not
# for each element, so the layout lets one call do the work of several.
_BOX, _VELOCITY, _MOTION = slice(0, 4), slice(4, 8), slice(0, 8)
_VARIANCES = slice(8, 11)  # Of the box, between the box and the velocity, and of the velocity.
_TIME, _CLASS, _FRAME, _EVIDENCE, _TRACK_PRIORITY = range(11, 16)
_ROW_COUNT = 16
_CONFIRMED_PRIORITY = 2  # It outweighs a detection's priority and overlap together.
# A detection's rows start with its box too.
_DETECTED_CLASS, _MIN_OVERLAP, _PRIORITY, _AREA = range(4, 8)
_OVERLAP_AND_PRIORITY = np.array([[_MIN_LOW_SCORE_IOU, _MIN_IOU], [0, 1]])  # Low score, then high.


class Tracker:
    def __init__(self, first_track_id: int = 1) -> None:
        self.track_ids: list[int] = []  # Of the live tracks. An unconfirmed one has `NO_TRACK`.
        self._state = np.zeros((_ROW_COUNT, 0))
        self._next_track_id = max(first_track_id, 1)
        self._frame_count = 0

    def assign_track_ids(
        self,
        boxes: NDArray[np.floating],
        scores: NDArray[np.floating],
        classes: NDArray[np.number],
        timestamp: float,
    ) -> list[int]:
        """`boxes` has a row of left, top, right and bottom for each detection of the next frame."""
        self._frame_count += 1
        is_high, detected = scores >= _HIGH_SCORE, np.empty((_AREA + 1, len(scores)))
        detected[_BOX], detected[_DETECTED_CLASS] = boxes.T, classes
        detected[_MIN_OVERLAP:_AREA] = _OVERLAP_AND_PRIORITY.take(is_high, 1)
        detected[_AREA] = _compute_areas(detected)
        track_ids, live_ids = [NO_TRACK] * len(scores), self.track_ids
        matches = self._match_detections(detected, timestamp) if live_ids and track_ids else {}
        for column, index in matches.items():
            track_ids[index] = live_ids[column] or self._add_evidence(column, is_high[index])
        if len(matches) < len(live_ids):
            self._remove_lost_tracks(set(range(len(live_ids))).difference(matches), timestamp)
        if len(matches) < len(track_ids):
            unmatched = sorted(set(range(len(track_ids))).difference(matches.values()))
            del unmatched[_MAX_TRACK_COUNT - len(self.track_ids) :]
            first_column = len(self.track_ids)
            self._start_tracks(detected[:, unmatched], timestamp)
            for column, index in enumerate(unmatched, first_column):
                if is_high[index] and self._frame_count == 1:  # No earlier frame could confirm it.
                    self._state[_EVIDENCE, column] = _CONFIRMED
                track_ids[index] = self._add_evidence(column, is_high[index])
        return track_ids

    def _match_detections(self, detected: NDArray[np.float64], timestamp: float) -> dict[int, int]:
        """Updates the tracks that have a detection, and returns its index by their column.

        Pairs are taken greedily: by confirmed track, then by confident detection, then by overlap.
        """
        predicted = self._state.copy()
        elapsed = predicted[_TIME] = abs(timestamp - predicted[_TIME])
        predicted[_BOX] += predicted[_VELOCITY] * elapsed
        sizes = np.minimum(predicted[2:4, :, None], detected[2:4, None])
        sizes -= np.maximum(predicted[:2, :, None], detected[:2, None])
        intersections = np.maximum(sizes[0], 0.0) * sizes[1]
        columns, indices = is_pair = (intersections > 0.0).nonzero()
        intersections, candidates = intersections[is_pair], detected.take(indices, 1)
        areas = _compute_areas(predicted)[columns] + candidates[_AREA]
        overlaps = intersections / (areas - intersections)
        is_other_class = predicted[_CLASS][columns] != candidates[_DETECTED_CLASS]
        np.multiply(overlaps, _OTHER_CLASS_FACTOR, out=overlaps, where=is_other_class)
        ranks = overlaps + candidates[_PRIORITY] + predicted[_TRACK_PRIORITY][columns]
        ranks *= overlaps > candidates[_MIN_OVERLAP]
        count = min(np.count_nonzero(ranks), _MAX_CANDIDATES_PER_DETECTION * detected.shape[1])
        order = ranks.argsort()[: -count - 1 : -1]
        matches: dict[int, int] = {}
        matched_indices: set[int] = set()
        for column, index in zip(columns[order].tolist(), indices[order].tolist(), strict=True):
            if column not in matches and index not in matched_indices:
                matches[column] = index
                matched_indices.add(index)
        columns = np.fromiter(matches, np.intp)
        tracks = predicted.take(columns, 1)
        _correct_predictions(tracks, detected.take(np.fromiter(matches.values(), np.intp), 1))
        tracks[_TIME], tracks[_FRAME] = timestamp, self._frame_count
        self._state[:, columns] = tracks
        return matches

    def _add_evidence(self, column: int, is_high: bool) -> int:
        self._state[_EVIDENCE, column] += _HIGH_SCORE_EVIDENCE if is_high else _LOW_SCORE_EVIDENCE
        if self._state[_EVIDENCE, column] >= _CONFIRMED:
            self._state[_TRACK_PRIORITY, column] = _CONFIRMED_PRIORITY
            self.track_ids[column] = self._next_track_id
            self._next_track_id += 1
        return self.track_ids[column]

    def _remove_lost_tracks(self, unmatched_columns: set[int], timestamp: float) -> None:
        get_value = self._state.item
        lost_columns = {
            column
            for column in unmatched_columns
            if self.track_ids[column] == NO_TRACK
            or (
                abs(timestamp - get_value(_TIME, column)) > _MAX_LOST_SECONDS
                and self._frame_count - get_value(_FRAME, column) >= _MAX_LOST_FRAMES
            )
        }
        if lost_columns:
            kept = [column for column in range(len(self.track_ids)) if column not in lost_columns]
            self._state = self._state.take(kept, 1)
            self.track_ids = [self.track_ids[column] for column in kept]

    def _start_tracks(self, detected: NDArray[np.float64], timestamp: float) -> None:
        tracks = np.zeros((_ROW_COUNT, detected.shape[1]))
        tracks[_BOX], tracks[_CLASS] = detected[_BOX], detected[_DETECTED_CLASS]
        tracks[_VARIANCES] = (1.0,), (0.0,), (_INITIAL_VELOCITY_VARIANCE,)
        tracks[_TIME], tracks[_FRAME] = timestamp, self._frame_count
        self._state = np.concatenate((self._state, tracks), axis=1)
        self.track_ids += [NO_TRACK] * detected.shape[1]


def _correct_predictions(tracks: NDArray[np.float64], detected: NDArray[np.float64]) -> None:
    """Applies the Kalman update in place. `tracks` has predicted boxes, and elapsed times."""
    elapsed, variances = tracks[_TIME], tracks[_VARIANCES]
    velocity_variance = variances[2]
    covariance = variances[1] + elapsed * velocity_variance
    variances[0] += elapsed * (variances[1] + covariance + _POSITION_NOISE)
    variances[1] = covariance
    # With a measurement variance of 1, the two gains are also the two updated variances.
    gains = variances[:2]
    gains /= variances[0] + 1.0
    velocity_variance += elapsed * _VELOCITY_NOISE - gains[1] * covariance
    tracks[_MOTION] += (gains[:, None] * (detected[_BOX] - tracks[_BOX])).reshape(8, -1)
    tracks[_CLASS] = detected[_DETECTED_CLASS]


def _compute_areas(rows: NDArray[np.float64]) -> NDArray[np.float64]:
    sizes = rows[2:4] - rows[:2]
    areas: NDArray[np.float64] = sizes[0] * sizes[1]
    return areas
