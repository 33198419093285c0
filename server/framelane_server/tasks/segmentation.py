"""Semantic segmentation: a class for each pixel. Scores are resized before the best is chosen."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from framelane_proto.v1 import vision_pb2 as pb
from framelane_server.common.errors import ModelError
from framelane_server.common.tensors import Signature, TensorSpec, format_tensor_specs
from framelane_server.frames.preprocess import Preprocess
from framelane_server.tasks import base
from framelane_server.tasks.base import RASTER, FloatArray, NamedArrays
from framelane_server.tasks.classification import write_classes
from framelane_server.tasks.maps import SIZES, MapAxis, MapKernels, MapTask
from framelane_server.tasks.result_rule import ResultRule

# maps.cu has the same order.
Values = Literal["scores", "class_indices", "foreground_logit", "foreground_probability"]

MAX_CLASSES = 65_535
_TIE_TOLERANCE = 1e-3  # A GPU multiplies FP32 with 10-bit mantissas (TF32), which reorders ties.
_UNDECIDED = MAX_CLASSES
_MIN_CELL_PIXELS = 64  # Image pixels for each of the map, above which a loop over cells is faster.
_MAX_CHUNK_VALUES = 1 << 20  # Limits the CPU's temporary arrays.


@dataclass(frozen=True, kw_only=True)
class SegmentationConfig:
    values: Values = "scores"
    """What the output holds. `"scores"` has a channel of logits or probabilities for each class.
    The others have one channel or none. `"class_indices"` needs `labels`. The `"foreground"` ones
    give class 1 where its probability is above 0.5, and otherwise class 0."""
    layout: Literal["planar", "interleaved"] = "planar"
    """For `"scores"`: `(N, classes, H, W)` or `(N, H, W, classes)`."""
    align_corners: bool = False
    """As in PyTorch's `interpolate`, which resizes the scores bilinearly."""


class ClassMaps(NamedTuple):
    segmentation: Any  # A list with a (height, width) array for each row: uint8, or else uint16.
    sizes: Any  # int32 (rows, 2): each height and width, or -1 if the network's map is invalid.
    logits: Any  # The network's output, float32 (rows, values), or None.


class SegmentationTask(MapTask[SegmentationConfig]):
    name = "segmentation"
    config_type = SegmentationConfig
    protocol_names = ("SEGMENTATION", SIZES)
    result_type = ClassMaps
    accepts_integer_outputs = True
    result_rule = ResultRule("pixels", min_mean=0.99, min_each=0.95)

    def __init__(
        self,
        config: SegmentationConfig,
        signature: Signature,
        preprocess: Preprocess,
        labels: Sequence[str],
    ) -> None:
        super().__init__(config, signature, preprocess, labels)
        if self.config.values == "class_indices":
            self.invalid_row_message += ", or is not the index of a label"
            if not self.labels:
                raise self._create_error("values", 'is "class_indices", which needs labels')
        if len(self.labels) > MAX_CLASSES:
            raise ModelError(f"it has {len(self.labels)} classes; the limit is {MAX_CLASSES}")
        self._dtype = np.dtype(np.uint8 if len(self.labels) <= 256 else np.uint16)
        self.raster_spec = TensorSpec("SEGMENTATION", self._dtype.name, (-1, -1, -1))
        self.raster_pixel_bytes = self._dtype.itemsize

    @property
    def aligns_corners(self) -> bool:
        return self.config.align_corners

    def _count_classes(self) -> int | None:
        (output,), values = self.signature.outputs, self.config.values
        match output.shape[1:]:
            case (height, width) | (1, height, width) | (height, width, 1):
                if values == "scores":
                    others = " or ".join(f'"{name}"' for name in get_args(Values)[1:])
                    problem = f"must be {others}, for the one channel of"
                    raise self._create_error("values", f"{problem} {format_tensor_specs(output)}")
                self._set_map_size(height, width)
                return None if values == "class_indices" else 2
            case (count, height, width) if values == "scores":
                if self.config.layout == "interleaved":
                    height, width, count = count, height, width
                self._set_map_size(height, width, ": check segmentation.layout")
                return count
        expected = "classes, height, width" if values == "scores" else "height, width"
        problem = f'is "{values}", which reads (batch, {expected}), not'
        raise self._create_error("values", f"{problem} {format_tensor_specs(output)}")

    @property
    def _threshold(self) -> float:
        return 0.5 if self.config.values == "foreground_probability" else 0.0

    def _get_channels(self, output: FloatArray) -> FloatArray:
        """Returns a view of one image's output as (channels, height, width)."""
        if self.config.layout == "interleaved":
            return output.reshape(self.map_height, self.map_width, -1).transpose(2, 0, 1)
        return output.reshape(-1, self.map_height, self.map_width)

    def _select_classes(self, channels: FloatArray) -> NDArray[Any]:
        if self.config.values == "scores":
            return np.asarray(channels.argmax(axis=0))
        is_index = self.config.values == "class_indices"
        return np.asarray(channels[0] if is_index else channels[0] > self._threshold)

    def compare_results(
        self, actual: Sequence[FloatArray], expected: Sequence[FloatArray]
    ) -> float:
        """A pixel of the network's map agrees if it has the same class, or one tied with it."""
        channels = self._get_channels(expected[0])
        classes = self._select_classes(self._get_channels(actual[0]))
        if self.config.values != "scores":
            return float(np.mean(classes == self._select_classes(channels)))
        best, selected = channels.max(axis=0), np.take_along_axis(channels, classes[None], 0)[0]
        return float(np.mean(best - selected <= _TIE_TOLERANCE * abs(best)))

    def _find_valid_maps(self, maps: FloatArray) -> NDArray[np.bool_]:
        if self.config.values != "class_indices":
            return super()._find_valid_maps(maps)
        is_index = (maps >= 0) & (maps < len(self.labels)) & (maps == np.floor(maps))
        return np.asarray(is_index.reshape(len(maps), -1).all(axis=1))

    def render_raster(
        self, outputs: Sequence[FloatArray], sample: np.void, arrays: NamedArrays
    ) -> NDArray[Any]:
        rows, columns = self._locate_pixels(sample)
        channels = self._get_channels(outputs[0])[:, rows.window, columns.window]
        map_classes = self._select_classes(channels).astype(np.uint16)
        if self.config.values == "class_indices":
            y, x = (axis.clip_indices(np.floor(axis.positions + 0.5)) for axis in (rows, columns))
            return map_classes.astype(self._dtype)[y[:, None], x]
        return self._interpolate_classes(channels, map_classes, rows, columns).astype(self._dtype)

    def _interpolate_classes(
        self, channels: FloatArray, map_classes: NDArray[Any], rows: MapAxis, columns: MapAxis
    ) -> NDArray[Any]:
        """A class that is best at all four taps is best between them, so most need no scores."""
        padded = np.pad(map_classes, (0, 1), "edge")
        is_uniform = map_classes == padded[1:, 1:]
        is_uniform &= (map_classes == padded[1:, :-1]) & (map_classes == padded[:-1, 1:])
        y, x = (axis.clip_indices(np.floor(axis.positions)) for axis in (rows, columns))
        classes = np.where(is_uniform, map_classes, _UNDECIDED)[y[:, None], x]
        if classes.size > _MIN_CELL_PIXELS * map_classes.size:
            self._resolve_cells(classes, channels, np.argwhere(~is_uniform), rows, columns)
        else:
            self._resolve_pixels(classes, channels, rows, columns)
        return np.asarray(classes)

    def _resolve_pixels(
        self, classes: NDArray[Any], channels: FloatArray, rows: MapAxis, columns: MapAxis
    ) -> None:
        """Interpolates every channel at each undecided pixel."""
        (y_taps, y_weights), (x_taps, x_weights) = (a.compute_taps(False) for a in (rows, columns))
        undecided = np.flatnonzero(classes == _UNDECIDED)
        pixels = np.ascontiguousarray(channels.transpose(1, 2, 0))
        step = 1 + _MAX_CHUNK_VALUES // len(channels)
        for start in range(0, len(undecided), step):
            y, x = np.divmod(undecided[start : start + step], classes.shape[1])
            scores = np.zeros((len(y), len(channels)), np.float32)
            for row, column in np.ndindex(2, 2):
                weights = y_weights[row, y] * x_weights[column, x]
                scores += pixels[y_taps[row, y], x_taps[column, x]] * weights[:, None]
            classes[y, x] = self._select_classes(scores.T)

    def _resolve_cells(
        self,
        classes: NDArray[Any],
        channels: FloatArray,
        cells: NDArray[np.intp],
        rows: MapAxis,
        columns: MapAxis,
    ) -> None:
        """Interpolates only the channels that can be best between each cell's four taps."""
        y_ranges, x_ranges = rows.split_cells(), columns.split_cells()
        for y, x in cells.tolist():
            (y_range, v), (x_range, u) = y_ranges[y], x_ranges[x]
            corners = channels[:, y : y + 2, x : x + 2]  # The last cell of an axis has one tap.
            can_win = corners.max(axis=(1, 2)) >= corners.min(axis=(1, 2)).max()
            corners = corners[candidates := np.flatnonzero(can_win)]
            edges = corners[..., :1] * (1 - u) + corners[..., -1:] * u
            scores = edges[:, :1] * (1 - v[:, None]) + edges[:, -1:] * v[:, None]
            best = self._select_classes(scores)
            classes[y_range, x_range] = candidates[best] if len(channels) > 1 else best

    def create_gpu_postprocessor(
        self, max_batch_size: int, allocate: base.Allocate
    ) -> base.GpuRasteriser:
        pixel_count, class_count = self.map_height * self.map_width, len(self.labels)
        is_interleaved = self.config.layout == "interleaved"
        settings = get_args(Values).index(self.config.values), class_count, is_interleaved
        map_classes = allocate(2 * max_batch_size * pixel_count)
        return MapKernels(
            self, "find_classes", "render_classes", *map(np.int32, settings), map_classes
        )

    def write_prediction(self, row: Mapping[str, bytes], prediction: pb.Prediction) -> None:
        """`classes` lists those in the map, each with its fraction of the pixels as its score."""
        pixels, message = np.frombuffer(row[RASTER], self._dtype), prediction.segmentation
        is_boundary = np.ones(len(pixels) + 1, bool)
        np.not_equal(pixels[1:], pixels[:-1], out=is_boundary[1:-1])
        boundaries = np.flatnonzero(is_boundary)
        run_classes, run_lengths = pixels[boundaries[:-1]], boundaries[1:] - boundaries[:-1]
        message.height, message.width = self.get_raster_shape(row)
        message.run_classes = run_classes.astype("<u2").tobytes()
        message.run_lengths = run_lengths.astype("<u4").tobytes()
        counts = np.bincount(run_classes, run_lengths)
        present = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        fractions = counts[present] / len(pixels)
        write_classes(self.labels, present.tolist(), fractions.tolist(), prediction)

    def write_metadata(self, model: pb.Model) -> None:
        model.task = pb.TASK_SEGMENTATION
