"""A detector's job results as flat arrays, for the code that merges or transforms them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framelane_server.common.errors import InvalidInputError
from framelane_server.tasks.base import LOGITS, RASTER, ROW_COUNT
from framelane_server.tasks.detection_masks import count_mask_bytes, get_mask_rectangles


class FlatDetections:
    """`arrays` has a row for each detection of `results`, in order, without their padding."""

    def __init__(self, results: Sequence[Mapping[str, Any]]) -> None:
        names = results[0].keys() - {RASTER, ROW_COUNT, LOGITS, "CLASSES"}
        classes = np.frombuffer(b"".join([result["CLASSES"] for result in results]), np.int32)
        slots = np.flatnonzero(classes >= 0)
        self.arrays: dict[str, NDArray[Any]] = {"CLASSES": classes[slots]}
        for name in names:
            values = np.frombuffer(b"".join([result[name] for result in results]), np.float32)
            # Without a slot, only the width of the boxes matters.
            self.arrays[name] = values.reshape(len(classes), -1 if len(classes) else 4)[slots]
        self.has_masks = RASTER in results[0]
        if self.has_masks:
            self._bits = b"".join([row for result in results for row in result[RASTER]])
            self._mask_ends = [0, *count_mask_bytes(self.arrays["BOXES"]).cumsum().tolist()]

    def get_mask_bits(self, index: int) -> bytes:
        return self._bits[self._mask_ends[index] : self._mask_ends[index + 1]]

    def decode_mask(self, index: int) -> tuple[int, int, NDArray[np.uint8]]:
        """Returns the mask's left, its top, and its pixels as 0 or 1."""
        left, top, width, height = get_mask_rectangles(self.arrays["BOXES"][index]).tolist()
        bits = np.frombuffer(self.get_mask_bits(index), np.uint8).reshape(height, (width + 7) // 8)
        return left, top, np.unpackbits(bits, axis=1, count=width)


def check_mask_bytes(boxes: NDArray[Any], max_bytes: int) -> None:
    if (byte_count := count_mask_bytes(boxes).sum()) > max_bytes:
        raise InvalidInputError(f"the masks take {byte_count} bytes; the limit is {max_bytes}")
