"""The default output of `framelane infer`: an aligned table that summarises large outputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framelane.commands.formats import OutputKind, TextWriter, get_output_kind
from framelane.flags import printable
from framelane.results import Detection, Prediction, Result
from framelane.video import VideoResult

# A longer path misaligns only its own row, instead of widening every row.
_MAX_PATH_WIDTH = 60
_PREVIEW_VALUE_COUNT = 6
_HEADER_BY_KIND: dict[OutputKind, str] = {
    "classes": " SCORE  INDEX  LABEL",
    "segmentation": "  AREA  INDEX  LABEL",
    "embedding": " SIZE  EMBEDDING",
    "detections": " SCORE  INDEX    LEFT     TOP   RIGHT  BOTTOM  LABEL",
    "depth": "DEPTH",
    "tensors": "TENSORS",
}
_ENSEMBLE_HEADER = "STEPS"
_FRAME_HEADER = "  FRAME    SECONDS  "


class TableWriter(TextWriter):
    """The header depends on the task, so it is written with the first successful result."""

    def __init__(
        self, write_text: Callable[[str], object], paths: Iterable[str], *, has_frames: bool = False
    ) -> None:
        super().__init__(write_text, has_frames=has_frames)
        self._path_width = min(max(map(len, map(printable, ["FILE", *paths]))), _MAX_PATH_WIDTH)
        self._has_written_header = False

    def write_result(self, path: str, result: Result) -> None:
        if result.error is not None:
            return
        (prediction,) = result.predictions
        if steps := prediction.steps:
            header, rows = _ENSEMBLE_HEADER, list(_format_steps(steps))
            rows += ["some detections exceeded the limit on crops"] * prediction.crops_truncated
        else:
            kind = get_output_kind(prediction)
            header, rows = _HEADER_BY_KIND[kind], list(_format_rows(kind, prediction))
        if not self._has_written_header:
            self._has_written_header = True
            self._write_rows("FILE", _FRAME_HEADER, [header])
        frame = ""
        if isinstance(result, VideoResult):
            frame = f"{result.frame_index:7}  {result.timestamp:9.3f}  "
        self._write_rows(printable(path), frame, rows)

    def _write_rows(self, name: str, frame: str, rows: Iterable[str]) -> None:
        frame = frame.ljust(len(_FRAME_HEADER)) if self._has_frames else ""
        separator = "\n" + " " * (self._path_width + 2 + len(frame))
        self._write_text(f"{name:{self._path_width}}  {frame}{separator.join(rows)}\n")


def _format_steps(steps: Mapping[str, Prediction]) -> Iterator[str]:
    """Yield each step's rows, with its name in front of the first."""
    for step_name, prediction in steps.items():
        name = f"{printable(step_name)}: "
        for index, row in enumerate(_format_rows(get_output_kind(prediction), prediction)):
            yield (" " * len(name) if index else name) + row


def _format_rows(kind: OutputKind, prediction: Prediction) -> Iterator[str]:
    if kind in ("classes", "segmentation"):
        for entry in prediction.classes:
            yield f"{entry.score:6.4f}  {entry.index:5}  {printable(entry.label)}"
    elif (embedding := prediction.embedding) is not None:
        yield f"{len(embedding):5}  {_format_preview(embedding)}"
    elif (depth := prediction.depth) is not None:
        low, median, high = np.percentile(depth.astype(np.float32), (0, 50, 100))
        height, width = depth.shape
        yield f"{width}x{height}, from {low:.4g} to {high:.4g}, median {median:.4g}"
    elif kind == "tensors":
        for name, array in prediction.tensors.items():
            yield f"{printable(name)} {array.dtype}{list(array.shape)}  {_format_preview(array)}"
    elif detections := prediction.detections:
        for detection in detections:
            yield _format_detection(detection)
            yield from ("  " + row for row in _format_steps(detection.steps))
    else:
        yield "nothing detected"


def _format_detection(detection: Detection) -> str:
    details = []
    if detection.track_id is not None:
        details.append(f"track {detection.track_id}")
    if (mask := detection.mask) is not None:
        details.append(f"mask of {np.count_nonzero(mask)} pixels")
    if (keypoints := detection.keypoints) is not None:
        details.append(f"{len(keypoints)} keypoints")
    if box := detection.oriented_box:
        details.append(f"{box.width:.0f}x{box.height:.0f} at {math.degrees(box.angle):.0f} degrees")
    edges = "".join(f"{edge:6.0f}  " for edge in detection.box)
    row = f"{detection.score:6.4f}  {detection.index:5}  {edges}{printable(detection.label)}"
    return f"{row} ({', '.join(details)})" if details else row


def _format_preview(array: NDArray[Any]) -> str:
    preview = " ".join(f"{value:7.4f}" for value in array.flat[:_PREVIEW_VALUE_COUNT].tolist())
    return preview + " ..." * (array.size > _PREVIEW_VALUE_COUNT)
