"""Instance masks from prototypes and coefficients: the reference for masks in detect.cu.

A pixel is in a mask if its centre is in the box, and the weighted sum of the prototypes is positive
there, by bilinear interpolation.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from framelane_server.frames.preprocess import Preprocess
from framelane_server.tasks.base import FloatArray


def get_mask_rectangles(boxes: FloatArray) -> NDArray[np.int64]:
    """Returns the left, top, width and height of each of `boxes`, rounded outwards."""
    origins = np.floor(boxes[..., :2])
    sizes = np.maximum(np.ceil(boxes[..., 2:]) - origins, 0)
    return np.concatenate([origins, sizes], axis=-1).astype(np.int64)


def count_mask_bytes(boxes: FloatArray) -> NDArray[np.int64]:
    rectangles = get_mask_rectangles(boxes)
    return np.asarray((rectangles[..., 2] + 7) // 8 * rectangles[..., 3])


class MaskRenderer(NamedTuple):
    """Renders the masks of one region. Boxes are in the pixels of the upright image."""

    prototypes: FloatArray  # (coefficients, height, width), over the network's whole input.
    scale: FloatArray  # With `offset`, maps a pixel's x and y index to a prototype cell's.
    offset: FloatArray

    @classmethod
    def from_sample(
        cls, prototypes: FloatArray, sample: np.void, preprocess: Preprocess
    ) -> MaskRenderer:
        origin, size = sample["region"].reshape(2, 2)
        resized, shift = sample["placement"].reshape(2, 2)
        cells = np.divide(prototypes.shape[:0:-1], (preprocess.width, preprocess.height))
        scale = resized / size * cells
        return cls(prototypes, scale, (0.5 - origin) * scale + shift * cells - 0.5)

    def render_mask(self, box: FloatArray, coefficients: FloatArray) -> NDArray[np.uint8]:
        """Returns the rows of `pb.Mask.bits`."""
        left, top, width, height = get_mask_rectangles(box)
        mask = np.zeros((height, width), bool)
        start, end = np.ceil(box - 0.5).astype(int).reshape(2, 2)
        if (start < end).all():
            xs, ys = (np.arange(start[i], end[i]) * self.scale[i] + self.offset[i] for i in (0, 1))
            window = np.s_[start[1] - top : end[1] - top, start[0] - left : end[0] - left]
            mask[window] = self._interpolate_logits(coefficients, xs, ys) > 0
        return np.packbits(mask, axis=1)

    def is_empty(self, box: FloatArray, coefficients: FloatArray) -> bool:
        """A bilinear function has its maximum on a cell or on an edge, so only those are tested."""
        start, end = np.ceil(box - 0.5).reshape(2, 2)
        if (start >= end).any():
            return True
        first, last = np.array([start, end - 1]) * self.scale + self.offset
        xs, ys = (
            np.arange(np.floor(low), np.ceil(high) + 1).clip(low, high)
            for low, high in zip(first, last, strict=True)
        )
        return not (self._interpolate_logits(coefficients, xs, ys) > 0).any()

    def _interpolate_logits(
        self, coefficients: FloatArray, xs: FloatArray, ys: FloatArray
    ) -> FloatArray:
        _, height, width = self.prototypes.shape
        xs, ys = xs.clip(0, width - 1), ys.clip(0, height - 1)
        left, top = int(xs[0]), int(ys[0])
        window = self.prototypes[:, top : int(ys[-1]) + 2, left : int(xs[-1]) + 2]
        logits = np.einsum("c,cyx->yx", coefficients, window)
        return _interpolate_rows(_interpolate_rows(logits.T, xs - left).T, ys - top)


def _interpolate_rows(values: FloatArray, positions: FloatArray) -> FloatArray:
    indices = positions.astype(np.intp)
    weights = (positions - indices).astype(np.float32)[:, None]
    following = np.minimum(indices + 1, len(values) - 1)
    return np.asarray(values[indices] * (1 - weights) + values[following] * weights)
