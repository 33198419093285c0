"""Maps the detections in rotated crops back to the pixels of the upright image."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from framelane_server.frames.crops import get_image_sizes
from framelane_server.frames.preprocess import ROTATION_STEP
from framelane_server.tasks.base import RASTER, FloatArray
from framelane_server.tasks.detection_masks import count_mask_bytes, get_mask_rectangles
from framelane_server.tasks.flat_detections import FlatDetections, check_mask_bytes

_CORNER_SIGNS = np.array([-1, -1, 1, 1]), np.array([-1, 1, -1, 1])


def rotate_detections(
    row: Mapping[str, Any], sample: np.void, max_mask_bytes: int
) -> dict[str, Any]:
    """Returns the result of one row of a job. Each box then encloses its rotated corners."""
    has_masks = RASTER in row
    detections = FlatDetections([{**row, RASTER: [row[RASTER]]} if has_masks else row])
    arrays, angle = dict(detections.arrays), int(sample["rotation"]) * ROTATION_STEP
    rotation = np.exp(1j * angle)  # Points are complex numbers.
    left, top, right, bottom = arrays["BOXES"].T[:, :, None]
    x, y, width, height = (left + right) / 2, (top + bottom) / 2, right - left, bottom - top
    extent_rotation = rotation
    if "ORIENTED_BOXES" in arrays:
        x, y, width, height, angles = arrays["ORIENTED_BOXES"].T[:, :, None]
        extent_rotation = rotation * np.exp(1j * angles)
        centres = (x + 1j * y) * rotation
        columns = centres.real, centres.imag, width, height, (angles + angle) % np.pi
        arrays["ORIENTED_BOXES"] = np.hstack(columns, dtype=np.float32)
    offsets = (_CORNER_SIGNS[0] * width + 1j * _CORNER_SIGNS[1] * height) / 2
    corners = (x + 1j * y) * rotation + offsets * extent_rotation
    points = np.stack([corners.real, corners.imag], axis=2).clip(0, get_image_sizes(sample))
    arrays["BOXES"] = boxes = np.hstack([points.min(axis=1), points.max(axis=1)], dtype=np.float32)
    if "KEYPOINTS" in arrays:
        arrays["KEYPOINTS"] = keypoints = arrays["KEYPOINTS"].reshape(-1, 3).copy()
        positions = (keypoints[:, 0] + 1j * keypoints[:, 1]) * rotation
        keypoints[:, 0], keypoints[:, 1] = positions.real, positions.imag
    result = {**row, **{name: array.tobytes() for name, array in arrays.items()}}
    if has_masks:
        check_mask_bytes(boxes, max_mask_bytes)
        masks = [_rotate_mask(detections, index, box, rotation) for index, box in enumerate(boxes)]
        result[RASTER] = [b"".join(masks)]
    return result


def _rotate_mask(
    detections: FlatDetections, index: int, box: FloatArray, rotation: complex
) -> bytes:
    x, y, mask = detections.decode_mask(index)
    left, top, width, height = get_mask_rectangles(box).tolist()
    if not (mask.size and width and height):
        return bytes(int(count_mask_bytes(box)))
    origin, cos, sin = complex(left, top) / rotation - complex(x, y), rotation.real, rotation.imag
    matrix = cos, sin, origin.real, -sin, cos, origin.imag
    rotated = Image.fromarray(mask).transform((width, height), Image.Transform.AFFINE, matrix)
    return np.packbits(np.asarray(rotated), axis=1).tobytes()
