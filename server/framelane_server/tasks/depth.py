"""Depth estimation: a float for each pixel, in the network's own units."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from framelane_proto.v1 import vision_pb2 as pb
from framelane_server.common.errors import ModelError
from framelane_server.common.tensors import TensorSpec, format_tensor_specs
from framelane_server.tasks import base
from framelane_server.tasks.base import RASTER, FloatArray, NamedArrays
from framelane_server.tasks.maps import SIZES, MapKernels, MapTask
from framelane_server.tasks.result_rule import ResultRule

_RELATIVE_TOLERANCE = 0.01


@dataclass(frozen=True, kw_only=True)
class DepthConfig:
    interpolation: Literal["bilinear", "bicubic"] = "bicubic"
    """The filter that resizes the network's map to the image."""
    align_corners: bool = False
    """As in PyTorch's `interpolate`."""


class DepthMaps(NamedTuple):
    depth: Any  # A list with a float32 (height, width) array for each row.
    sizes: Any  # int32 (rows, 2): each height and width, or -1 if the network's map is invalid.
    logits: Any  # The network's output, float32 (rows, values), or None.


class DepthTask(MapTask[DepthConfig]):
    name = "depth"
    config_type = DepthConfig
    protocol_names = ("DEPTH", SIZES)
    result_type = DepthMaps
    accepts_labels = False
    raster_spec = TensorSpec("DEPTH", "float32", (-1, -1, -1))
    raster_pixel_bytes = 4
    result_rule = ResultRule("pixels", min_mean=0.99, min_each=0.95)

    @property
    def aligns_corners(self) -> bool:
        return self.config.align_corners

    def _count_classes(self) -> int:
        (output,) = self.signature.outputs
        match output.shape[1:]:
            case (height, width) | (1, height, width) | (height, width, 1):
                self._set_map_size(height, width)
                return 0
        raise ModelError(
            "a depth network must return (batch, height, width), perhaps with one channel, "
            f"not {format_tensor_specs(output)}"
        )

    def compare_results(
        self, actual: Sequence[FloatArray], expected: Sequence[FloatArray]
    ) -> float:
        """A pixel agrees within 1% of the largest magnitude in the expected map.

        Pixels that are 0 in both do not count, because a graph with buckets pads its map with them.
        """
        is_counted = (actual[0] != 0) | (expected[0] != 0)
        errors = abs(actual[0][is_counted] - expected[0][is_counted])
        tolerance = _RELATIVE_TOLERANCE * abs(expected[0]).max()
        return float(np.mean(errors <= tolerance)) if errors.size else 1.0

    def render_raster(
        self, outputs: Sequence[FloatArray], sample: np.void, arrays: NamedArrays
    ) -> NDArray[Any]:
        axes = rows, columns = self._locate_pixels(sample)
        values = outputs[0].reshape(self.map_height, self.map_width)[rows.window, columns.window]
        # The order with the smaller intermediate array, which can be huge for a narrow image.
        rows_first = len(rows.positions) * values.shape[1] < len(columns.positions) * len(values)
        for axis in (0, 1) if rows_first else (1, 0):
            taps, weights = axes[axis].compute_taps(self.config.interpolation == "bicubic")
            weights = weights[..., None] if axis == 0 else weights
            total = values.take(taps[0], axis) * weights[0]
            for indices, weight in zip(taps[1:], weights[1:], strict=True):
                total += values.take(indices, axis) * weight
            values = total
        return values

    def create_gpu_postprocessor(
        self, max_batch_size: int, allocate: base.Allocate
    ) -> base.GpuRasteriser:
        is_bicubic = np.int32(self.config.interpolation == "bicubic")
        return MapKernels(self, "check_depth", "render_depth", is_bicubic)

    def write_prediction(self, row: Mapping[str, bytes], prediction: pb.Prediction) -> None:
        depth = prediction.depth
        depth.dtype, depth.data = "float32", row[RASTER]
        depth.shape.extend(self.get_raster_shape(row))

    def write_metadata(self, model: pb.Model) -> None:
        model.task = pb.TASK_DEPTH
