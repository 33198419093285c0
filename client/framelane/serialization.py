"""Converts results to JSON-compatible dictionaries, for `Result.to_dict` and the HTTP API."""

from __future__ import annotations

import base64
from collections.abc import Mapping
from operator import itemgetter
from typing import Any

import numpy as np

from framelane.arrays import decode_mask, decode_runs
from framelane_proto.v1 import vision_pb2 as pb

type Record = dict[str, Any]


def serialize_result(result: pb.Result) -> Record:
    """Return `error`, or the keys that apply. Several regions also get `predictions`."""
    if result.HasField("error"):
        return {"error": result.error.message}
    if len(result.predictions) == 1:
        return serialize_prediction(result.predictions[0])
    predictions = list(map(serialize_prediction, result.predictions))
    record = {**(predictions[0] if predictions else {}), "predictions": predictions}
    if "detections" in record:
        detections = [d for prediction in predictions for d in prediction.get("detections", ())]
        record["detections"] = sorted(detections, key=itemgetter("score"), reverse=True)
    if any("crops_truncated" in prediction for prediction in predictions):
        record["crops_truncated"] = True
    return record


def serialize_prediction(prediction: pb.Prediction) -> Record:
    record: Record = {}
    for field, value in prediction.ListFields():  # Only the fields that are set.
        if serialize_field := _SERIALIZER_BY_FIELD_NAME.get(name := field.name):
            record[name] = serialize_field(value)
    if record.keys() <= _TASK_INDEPENDENT_KEYS:  # Only a detector's output can be empty.
        return {"detections": [], **record}
    return record


def round_float32(value: float) -> float:
    """Round to the seven significant digits of a float32."""
    return float(f"{value:.7g}")


def serialize_mask(mask: pb.Mask) -> Record:
    """`size` and `counts` are COCO's: column-major run lengths, starting with the background."""
    pixels = decode_mask(mask).ravel("F")
    run_starts = np.flatnonzero(np.diff(pixels, prepend=False))
    counts = np.diff(run_starts, prepend=0, append=pixels.size).tolist()
    return {"left": mask.left, "top": mask.top, "size": [mask.height, mask.width], "counts": counts}


def _serialize_detection(detection: pb.Detection) -> Record:
    edges = detection.left, detection.top, detection.right, detection.bottom
    record: Record = {
        "index": detection.index,
        "label": detection.label,
        "score": round_float32(detection.score),
        "box": list(map(round_float32, edges)),
    }
    if detection.HasField("mask"):
        record["mask"] = serialize_mask(detection.mask)
    if detection.keypoints:
        values = list(map(round_float32, detection.keypoints))
        record["keypoints"] = [values[start : start + 3] for start in range(0, len(values), 3)]
    if detection.HasField("oriented_box"):
        box = detection.oriented_box
        box_values = box.centre_x, box.centre_y, box.width, box.height, box.angle
        record["oriented_box"] = list(map(round_float32, box_values))
    if detection.HasField("track_id"):
        record["track_id"] = detection.track_id
    if detection.steps:
        record["steps"] = _serialize_steps(detection.steps)
    return record


def _serialize_steps(steps: Mapping[str, pb.Prediction]) -> Record:
    return {name: serialize_prediction(steps[name]) for name in sorted(steps)}


def _serialize_vector(data: bytes) -> list[float]:
    values: list[float] = np.frombuffer(data, "<f4").tolist()
    return values


def _serialize_class_map(class_map: pb.ClassMap) -> Record:
    run_classes, run_lengths = decode_runs(class_map)
    return {
        "size": [class_map.height, class_map.width],
        "run_classes": run_classes.tolist(),
        "run_lengths": run_lengths.tolist(),
    }


def _serialize_tensor(tensor: pb.Tensor) -> Record:
    data = base64.b64encode(tensor.data).decode()
    return {"dtype": tensor.dtype, "shape": list(tensor.shape), "base64": data}


_SERIALIZER_BY_FIELD_NAME: dict[str, Any] = {
    "classes": lambda classes: [
        {"index": c.index, "label": c.label, "score": round_float32(c.score)} for c in classes
    ],
    "logits": _serialize_vector,
    "embedding": _serialize_vector,
    "detections": lambda detections: list(map(_serialize_detection, detections)),
    "segmentation": _serialize_class_map,
    "depth": _serialize_tensor,
    "tensors": lambda tensors: {tensor.name: _serialize_tensor(tensor) for tensor in tensors},
    "steps": _serialize_steps,
    "crops_truncated": bool,
}
_TASK_INDEPENDENT_KEYS = frozenset({"logits", "steps", "crops_truncated"})
