"""Decodes the protocol's vectors, tensors, masks and class maps to NumPy arrays."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from framelane_proto.v1 import vision_pb2 as pb


def decode_vector(data: bytes) -> NDArray[np.float32] | None:
    return np.frombuffer(data, "<f4") if data else None


def decode_tensor(tensor: pb.Tensor) -> NDArray[Any]:
    return np.frombuffer(tensor.data, tensor.dtype).reshape(tensor.shape)


def decode_mask(mask: pb.Mask) -> NDArray[np.bool_]:
    rows = np.frombuffer(mask.bits, np.uint8).reshape(mask.height, (mask.width + 7) // 8)
    return np.unpackbits(rows, axis=1, count=mask.width).view(np.bool_)


def decode_runs(class_map: pb.ClassMap) -> tuple[NDArray[np.uint16], NDArray[np.uint32]]:
    """Return the class index and the pixel count of each run."""
    return np.frombuffer(class_map.run_classes, "<u2"), np.frombuffer(class_map.run_lengths, "<u4")


def decode_class_map(class_map: pb.ClassMap) -> NDArray[np.uint16]:
    return np.repeat(*decode_runs(class_map)).reshape(class_map.height, class_map.width)
