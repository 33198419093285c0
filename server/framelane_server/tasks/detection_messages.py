"""Writes detections to the native API's message.

Protobuf parses entries faster than it adds them, so they are written in its wire format.
"""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Mapping, Sequence

from framelane_proto.v1 import vision_pb2 as pb
from framelane_server.tasks.base import MAX_CACHED_LABELS, RASTER

_FIVE_FLOATS = struct.Struct("<" + 5 * "Bf")  # Each follows its tag.
_SCORE_TAG, _LEFT_TAG, _TOP_TAG, _RIGHT_TAG, _BOTTOM_TAG = (n << 3 | 5 for n in range(3, 8))


def write_detections(
    row: Mapping[str, bytes], labels: Sequence[str], keypoint_count: int, prediction: pb.Prediction
) -> None:
    """`row` has one region's outputs, and `prediction` has no detections yet."""
    classes, scores = memoryview(row["CLASSES"]).cast("i"), memoryview(row["SCORES"]).cast("f")
    edges = [iter(memoryview(row["BOXES"]).cast("f"))] * 4
    keypoints, size, start = row.get("KEYPOINTS", b""), 12 * keypoint_count, 0
    entries: list[bytes] = []
    for index, score, left, top, right, bottom in zip(classes, scores, *edges, strict=True):
        if index < 0:
            break
        prefix, keypoints_prefix = _encode_prefixes(index, labels[index], keypoint_count)
        box = _LEFT_TAG, left, _TOP_TAG, top, _RIGHT_TAG, right, _BOTTOM_TAG, bottom
        entries += prefix, _FIVE_FLOATS.pack(_SCORE_TAG, score, *box)
        if size:
            entries += keypoints_prefix, keypoints[start : start + size]
            start += size
    prediction.MergeFromString(b"".join(entries))
    if "ORIENTED_BOXES" in row:
        rows = struct.iter_unpack("<5f", row["ORIENTED_BOXES"])
        for detection, values in zip(prediction.detections, rows, strict=False):
            target = detection.oriented_box
            target.centre_x, target.centre_y, target.width, target.height, target.angle = values
    if RASTER in row:
        _write_masks(row, prediction)


def _write_masks(row: Mapping[str, bytes], prediction: pb.Prediction) -> None:
    bits, end = row[RASTER], 0
    boxes = struct.iter_unpack("<4f", row["BOXES"])
    for detection, (left, top, right, bottom) in zip(prediction.detections, boxes, strict=False):
        left, top = int(left), int(top)  # As in `get_mask_rectangles`.
        width, height = max(math.ceil(right) - left, 0), max(math.ceil(bottom) - top, 0)
        start, end = end, end + (width + 7) // 8 * height
        mask = detection.mask
        mask.left, mask.top, mask.width, mask.height = left, top, width, height
        mask.bits = bytes(bits[start:end])


@functools.lru_cache(MAX_CACHED_LABELS)
def _encode_prefixes(index: int, label: str, keypoint_count: int) -> tuple[bytes, bytes]:
    """Returns the parts of a `Prediction.detections` entry before its score and its keypoints."""
    keypoints = [1.0] * (3 * keypoint_count)
    field = pb.Detection(keypoints=keypoints).SerializeToString()
    entry = pb.Detection(index=index, label=label, score=1, left=1, top=1, right=1, bottom=1)
    entry.keypoints.extend(keypoints)
    message = pb.Prediction(detections=[entry]).SerializeToString()
    return message[: -_FIVE_FLOATS.size - len(field)], field[: -4 * len(keypoints)]
