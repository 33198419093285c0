"""The Parquet columns of each task, and the conversion of a prediction to a row."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from framelane.arrays import decode_runs, decode_tensor, decode_vector
from framelane.results import Box, OrientedBox
from framelane.serialization import serialize_mask
from framelane_proto.v1 import vision_pb2 as pb

type Row = dict[str, Any]

_FLOAT, _INTEGER = pa.float32(), pa.int32()
_FLOATS, _INTEGERS = pa.list_(_FLOAT), pa.list_(_INTEGER)
_CLASS_FIELDS = {"index": _INTEGER, "label": pa.string(), "score": _FLOAT}
_DETECTION_FIELDS = _CLASS_FIELDS | {
    "box": pa.struct(dict.fromkeys(Box._fields, _FLOAT)),
    "mask": pa.struct({"left": _INTEGER, "top": _INTEGER, "size": _INTEGERS, "counts": _INTEGERS}),
    "keypoints": pa.list_(pa.struct(dict.fromkeys(("x", "y", "score"), _FLOAT))),
    "oriented_box": pa.struct(dict.fromkeys(OrientedBox._fields, _FLOAT)),
    "track_id": pa.uint64(),
}
_TYPE_BY_COLUMN = {
    "classes": pa.list_(pa.struct(_CLASS_FIELDS)),
    "embedding": _FLOATS,
    "detections": pa.list_(pa.struct(_DETECTION_FIELDS)),
    "segmentation": pa.struct(
        {
            "size": _INTEGERS,
            "run_classes": pa.list_(pa.uint16()),
            "run_lengths": pa.list_(pa.uint32()),
        }
    ),
    "depth": pa.struct({"shape": _INTEGERS, "values": _FLOATS}),
}
# A child step may first appear in any result, so the steps are a flat list of one fixed type.
_RAW_TENSOR = {"name": pa.string(), "dtype": pa.string(), "shape": _INTEGERS, "data": pa.binary()}
_STEP_FIELDS = {
    "name": pa.string(),
    "parent_step": _INTEGER,
    "parent_detection": _INTEGER,
    **_TYPE_BY_COLUMN,
    "tensors": pa.list_(pa.struct(_RAW_TENSOR)),
}


def get_column_types(prediction: pb.Prediction) -> dict[str, pa.DataType]:
    """Return the columns of the model that made `prediction`. They do not depend on the image."""
    row = _convert_outputs(prediction)
    types = {name: _TYPE_BY_COLUMN[name] for name in row}
    if "classes" in row:
        types = {"label": pa.string(), "score": _FLOAT} | types
    if "embedding" in row:
        types["embedding"] = pa.list_(_FLOAT, len(row["embedding"]))
    if prediction.tensors:
        types["tensors"] = pa.struct(
            {
                tensor.name: pa.struct(
                    {
                        "shape": _INTEGERS,
                        "values": pa.list_(pa.from_numpy_dtype(np.dtype(tensor.dtype))),
                    }
                )
                for tensor in prediction.tensors
            }
        )
    if prediction.steps:
        types |= {"steps": pa.list_(pa.struct(_STEP_FIELDS)), "crops_truncated": pa.bool_()}
    return types


def create_row(prediction: pb.Prediction) -> Row:
    row = _convert_outputs(prediction)
    if "classes" in row:
        _, row["label"], row["score"] = row["classes"][0]
    if prediction.tensors:
        row["tensors"] = {t.name: _flatten_array(decode_tensor(t)) for t in prediction.tensors}
    if prediction.steps:
        row["steps"], row["crops_truncated"] = [], prediction.crops_truncated
        _append_steps(row["steps"], prediction.steps, None, None)
    return row


def _convert_outputs(prediction: pb.Prediction) -> Row:
    """Return the columns of _TYPE_BY_COLUMN that apply. A struct is a tuple of its fields."""
    row: Row = {}
    if classes := prediction.classes:
        row["classes"] = [(entry.index, entry.label, entry.score) for entry in classes]
    if (embedding := decode_vector(prediction.embedding)) is not None:
        row["embedding"] = embedding
    if prediction.HasField("segmentation"):
        class_map = prediction.segmentation
        row["segmentation"] = ([class_map.height, class_map.width], *decode_runs(class_map))
    if prediction.HasField("depth"):
        row["depth"] = _flatten_array(decode_tensor(prediction.depth).astype(np.float32))
    if not (row or prediction.tensors):
        row["detections"] = list(map(_convert_detection, prediction.detections))
    return row


def _convert_detection(detection: pb.Detection) -> tuple[Any, ...]:
    keypoints = oriented_box = None
    if values := detection.keypoints[:]:
        keypoints = list(itertools.batched(values, 3))
    if detection.HasField("oriented_box"):
        box = detection.oriented_box
        oriented_box = box.centre_x, box.centre_y, box.width, box.height, box.angle
    return (
        detection.index,
        detection.label,
        detection.score,
        (detection.left, detection.top, detection.right, detection.bottom),
        serialize_mask(detection.mask) if detection.HasField("mask") else None,
        keypoints,
        oriented_box,
        detection.track_id if detection.HasField("track_id") else None,
    )


def _append_steps(
    rows: list[Row],
    steps: Mapping[str, pb.Prediction],
    parent_step: int | None,
    parent_detection: int | None,
) -> None:
    """`parent_step` is an index in `rows`, and `parent_detection` one in that row's detections."""
    for name in sorted(steps):
        prediction, step_index = steps[name], len(rows)
        tensors = [(t.name, t.dtype, t.shape[:], t.data) for t in prediction.tensors]
        rows.append(
            {"name": name, "parent_step": parent_step, "parent_detection": parent_detection}
            | _convert_outputs(prediction)
            | {"tensors": tensors or None}
        )
        for detection_index, detection in enumerate(prediction.detections):
            _append_steps(rows, detection.steps, step_index, detection_index)


def _flatten_array(array: NDArray[Any]) -> tuple[list[int], NDArray[Any]]:
    return list(array.shape), array.ravel()
