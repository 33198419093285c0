"""Writes each file's result as text. The table and CSV have their own modules."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from framelane.results import Prediction, Result

type OutputKind = Literal["segmentation", "depth", "tensors", "classes", "embedding", "detections"]

FRAME_COLUMNS = ("frame_index", "timestamp")


class ResultWriter:
    def write_result(self, path: str, result: Result) -> None:
        raise NotImplementedError

    def close(self) -> None:
        """Write any buffered results."""


class TextWriter(ResultWriter):
    """`has_frames` adds the columns for video frames, which are empty for an image."""

    def __init__(self, write_text: Callable[[str], object], *, has_frames: bool = False) -> None:
        self._write_text = write_text
        self._has_frames = has_frames


class JsonLinesWriter(TextWriter):
    def write_result(self, path: str, result: Result) -> None:
        self._write_text(json.dumps({"file": path, **result.to_dict()}) + "\n")


def get_output_kind(prediction: Prediction) -> OutputKind:
    """Return the name of the prediction's main attribute, which is the same for every image."""
    if prediction.segmentation is not None:
        return "segmentation"
    if prediction.classes:
        return "classes"
    if prediction.embedding is not None:
        return "embedding"
    if prediction.depth is not None:
        return "depth"
    return "tensors" if prediction.tensors else "detections"
