"""Adds track ids to a stream's results, and reuses the results of ensemble steps for a track."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from framelane_proto.v1 import vision_pb2 as pb
from framelane_server.common.errors import InvalidInputError
from framelane_server.model import ImageModelInfo
from framelane_server.tasks.ensemble import EnsembleTask
from framelane_server.tasks.ensemble_config import StepConfig
from framelane_server.video.tracker import NO_TRACK, Tracker

_MAX_FIRST_TRACK_ID = 2**63
_NOMINAL_FRAME_SECONDS = 1 / 30  # `InferStream` has no timestamps.
_get_fields = operator.attrgetter("left", "top", "right", "bottom", "score", "index")


class _StepRun:
    """The latest run of one step on one track."""

    __slots__ = ("area", "class_index", "has_failed", "prediction", "timestamp")

    def __init__(self, timestamp: float, area: float, class_index: int) -> None:
        self.timestamp, self.area, self.class_index = timestamp, area, class_index
        self.prediction, self.has_failed = b"", False


class ReusePlan(NamedTuple):
    """What was decided for a frame between an ensemble's first step and its children."""

    track_ids: list[int]
    skipped: dict[str, list[int]]  # Detection indices, by step name.
    runs: list[tuple[int, str, _StepRun, bool]]  # Index, step name, run and is_reused.


class StreamTracker:
    """Receives each of a stream's frames once, in order, in `track_result` or `plan_reuse`."""

    def __init__(self, model: ImageModelInfo, first_track_id: int) -> None:
        if first_track_id >= _MAX_FIRST_TRACK_ID:
            raise InvalidInputError(f"first_track_id must be below 2^63, got {first_track_id}")
        self._tracker = Tracker(first_track_id)
        self._response_count = 0
        self.set_model(model)

    def set_model(self, model: ImageModelInfo) -> None:
        task: Any = model.task
        steps = task.steps if isinstance(task, EnsembleTask) else ()
        while isinstance(task, EnsembleTask):
            task = task.steps[0].task
        if task.name != "detection":
            raise InvalidInputError(
                f"track needs a detector, or an ensemble that starts with one, not {model.name}"
            )
        self._first_step_name = steps[0].name if steps else ""
        self.reusing_steps: list[StepConfig] = [
            step.config for step in steps if step.config.reuse_seconds and steps[0].task is task
        ]
        self._runs: dict[str, dict[int, _StepRun]] = {step.name: {} for step in self.reusing_steps}

    def track_responses(self, responses: Iterable[pb.StreamResponse]) -> None:
        for response in responses:
            self._response_count += 1
            self.track_result(response.result, self._response_count * _NOMINAL_FRAME_SECONDS)

    def track_result(self, result: pb.Result, timestamp: float) -> None:
        if not result.predictions:
            return
        detections = [each for prediction in result.predictions for each in prediction.detections]
        values = itertools.chain.from_iterable(map(_get_fields, detections))
        rows = np.fromiter(values, np.float64, 6 * len(detections)).reshape(-1, 6)
        track_ids = self._tracker.assign_track_ids(rows[:, :4], rows[:, 4], rows[:, 5], timestamp)
        _write_track_ids(detections, track_ids)
        if name := self._first_step_name:
            steps = [each.steps[name] for each in result.predictions if name in each.steps]
            _write_track_ids([each for step in steps for each in step.detections], track_ids)

    def plan_reuse(self, outputs: Mapping[str, Any], timestamp: float) -> ReusePlan:
        """Tracks the first step's `outputs`, and selects the detections that need no new result."""
        classes = np.frombuffer(outputs["CLASSES"], np.int32)
        count = np.count_nonzero(classes >= 0)
        classes, scores = classes[:count], np.frombuffer(outputs["SCORES"], np.float32)[:count]
        boxes = np.frombuffer(outputs["BOXES"], np.float32).reshape(-1, 4)[:count]
        plan = ReusePlan(self._tracker.assign_track_ids(boxes, scores, classes, timestamp), {}, [])
        areas = [(right - left) * (bottom - top) for left, top, right, bottom in boxes.tolist()]
        detections = list(enumerate(zip(plan.track_ids, areas, classes.tolist(), strict=True)))
        for step in self.reusing_steps:
            runs, skipped = self._runs[step.name], plan.skipped.setdefault(step.name, [])
            for index, (track_id, area, class_index) in detections:
                if track_id == NO_TRACK:
                    continue
                run = runs.get(track_id)
                if (
                    run
                    and not run.has_failed
                    and run.class_index == class_index
                    and abs(timestamp - run.timestamp) < step.reuse_seconds
                    and area <= run.area * (1 + step.reuse_growth)
                ):
                    skipped.append(index)
                    plan.runs.append((index, step.name, run, True))
                else:
                    run = runs[track_id] = _StepRun(timestamp, area, class_index)
                    plan.runs.append((index, step.name, run, False))
            if len(runs) > 2 * len(self._tracker.track_ids):
                live_ids = runs.keys() & self._tracker.track_ids
                self._runs[step.name] = {track_id: runs[track_id] for track_id in live_ids}
        return plan

    def apply_plan(self, plan: ReusePlan, result: pb.Result) -> None:
        """Completes a planned frame's `result`. Earlier frames' must have been completed."""
        if not result.predictions:
            for _, _, run, is_reused in plan.runs:
                run.has_failed |= not is_reused
            return
        prediction = result.predictions[0]
        copies = [list(prediction.detections)]
        if self._first_step_name in prediction.steps:
            copies.append(list(prediction.steps[self._first_step_name].detections))
        for detections in copies:
            _write_track_ids(detections, plan.track_ids)
        for index, name, run, is_reused in plan.runs:
            if not is_reused:
                steps = copies[0][index].steps
                run.has_failed = name not in steps  # For example, `max_crops` excluded it.
                run.prediction = b"" if run.has_failed else steps[name].SerializeToString()
            elif not run.has_failed:
                for detections in copies:
                    detections[index].steps[name].MergeFromString(run.prediction)


def _write_track_ids(detections: list[pb.Detection], track_ids: list[int]) -> None:
    for detection, track_id in zip(detections, track_ids, strict=False):
        if track_id != NO_TRACK:
            detection.track_id = track_id
