"""Detection: scored boxes in the pixels of the upright image, with masks, keypoints or angles.

Candidates that score above `min_score` are selected best first, the earlier first among equals,
up to `top_k`. Their boxes and keypoints are then clipped to the region that was sent.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from framelane_proto.v1 import vision_pb2 as pb
from framelane_server.common.errors import InvalidInputError, ModelError
from framelane_server.common.request import InferenceRequest
from framelane_server.common.tensors import Signature, TensorSpec, format_tensor_specs
from framelane_server.frames.preprocess import Preprocess
from framelane_server.tasks import base
from framelane_server.tasks import detection_layouts as layouts
from framelane_server.tasks.base import FloatArray, NamedArrays
from framelane_server.tasks.detection_checks import find_layout_conflict
from framelane_server.tasks.detection_layouts import MAX_DETECTIONS as MAX_DETECTIONS
from framelane_server.tasks.detection_layouts import Candidates, IndexArray
from framelane_server.tasks.detection_layouts import DetectionConfig as DetectionConfig
from framelane_server.tasks.detection_masks import MaskRenderer, count_mask_bytes
from framelane_server.tasks.detection_matching import measure_match_fraction
from framelane_server.tasks.detection_messages import write_detections
from framelane_server.tasks.detection_overlap import suppress_overlaps
from framelane_server.tasks.result_rule import ResultRule

if TYPE_CHECKING:
    import onnx

_COEFFICIENTS = "_COEFFICIENTS"


class Detections(NamedTuple):
    classes: Any  # int32 (rows, top_k), best first, and -1 after a row's last detection.
    scores: Any  # float32 (rows, top_k).
    boxes: Any  # float32 (rows, top_k, 4): left, top, right and bottom.
    logits: Any  # The network's outputs, concatenated: float32 (rows, values), or None.


class MaskDetections(NamedTuple):
    classes: Any
    scores: Any
    boxes: Any
    masks: Any  # For each row, uint8 (bytes,): the `pb.Mask.bits` of its detections, concatenated.
    logits: Any


class KeypointDetections(NamedTuple):
    classes: Any
    scores: Any
    boxes: Any
    keypoints: Any  # float32 (rows, top_k, keypoints, 3): x, y and score.
    logits: Any


class OrientedDetections(NamedTuple):
    classes: Any
    scores: Any
    boxes: Any
    oriented_boxes: Any  # float32 (rows, top_k, 5): centre x, centre y, width, height and radians.
    logits: Any


class DetectionTask(base.Task[DetectionConfig]):
    name = "detection"
    config_type = DetectionConfig
    protocol_names: tuple[str, ...] = (
        "CLASSES",
        "SCORES",
        "BOXES",
        "KEYPOINTS",
        "ORIENTED_BOXES",
        "MASKS",
    )
    result_type = Detections
    requires_labels = checks_values = accepts_integer_outputs = True
    padding_values: ClassVar[Mapping[str, int]] = {"CLASSES": -1}
    result_rule = ResultRule("detections", min_mean=0.8, min_each=0.3)
    label_count_hint = (
        " if its layout is right; an export with oriented boxes, masks or keypoints has further "
        "values, and needs detection.oriented, detection.masks or detection.keypoint_shape"
    )

    def __init__(
        self,
        config: DetectionConfig,
        signature: Signature,
        preprocess: Preprocess,
        labels: Sequence[str],
    ) -> None:
        super().__init__(config, signature, preprocess, labels)
        self._keypoint_count = config.keypoint_shape[0] if config.keypoint_shape else 0
        self.protocol_names = tuple(spec.name for spec in self._get_result_specs(1))
        if config.masks:
            self.raster_spec = TensorSpec("MASKS", "uint8", (-1, -1))
            self.protocol_names += ("MASKS",)
        if self.class_count is None:
            self.invalid_row_message += ", or has a class index beyond its labels"

    @functools.cached_property
    def head(self) -> layouts.Head:
        return layouts.resolve_head(self.config, self.signature.outputs, self.preprocess)

    @property
    def is_relative_to_image(self) -> bool:
        """Whether boxes are fractions of the resized image, and not of the input around it."""
        return self.config.layout.startswith("detr") and len(self.signature.inputs) > 1

    def _select_outputs(self, outputs: Sequence[TensorSpec]) -> tuple[TensorSpec, ...]:
        return layouts.select_head_outputs(self.config, outputs) or super()._select_outputs(outputs)

    def _count_classes(self) -> int | None:
        return self.head.class_count

    def validate_graph(self, graph: onnx.GraphProto | None, has_output_list: bool) -> Self:
        from framelane_server.graphs.inspection import iterate_nodes

        layout, outputs = self.config.layout, self.signature.outputs
        is_detr = layout.startswith("detr")
        if is_detr and layouts.are_logits_and_boxes(outputs[::-1]) and not has_output_list:
            specs = format_tensor_specs(*outputs)
            raise ModelError(f"either of {specs} could be the boxes: {layouts.OUTPUT_LIST_HINT}")
        if graph is None or not layout.startswith(("detr", "yolo")):
            return self
        # An end-to-end row has the shape of a YOLOv5 row with one class.
        selects_boxes = outputs[0].shape[2] == 6 + self.head.extras.size and any(
            node.op_type in ("TopK", "NonMaxSuppression") for node in iterate_nodes(graph)
        )
        if base.ends_in_activation(graph, outputs[0].name) if is_detr else selects_boxes:
            raise self._create_error(
                "layout",
                f"is {layout}, which reads a raw head, and the graph goes on to process "
                f"{outputs[0].name}: export it without that, or use "
                f'layout = "{"generic" if is_detr else "end_to_end"}"',
            )
        return self

    def find_conflict(self, outputs: Sequence[FloatArray], is_bounded: Callable[[], bool]) -> str:
        conflict = find_layout_conflict(self, outputs, is_bounded)
        return conflict and f'detection.layout is "{self.config.layout}", but {conflict}'

    def compare_results(
        self, actual: Sequence[FloatArray], expected: Sequence[FloatArray]
    ) -> float:
        """Detections match in class, score and IoU, and in their keypoints or masks."""
        return measure_match_fraction(self, actual, expected)

    def split_verification_outputs(self, outputs: NamedArrays) -> NamedArrays:
        if self.config.layout.startswith(("detr", "generic")):
            return outputs
        (name, rows), *others = outputs.items()
        rows = rows.swapaxes(-1, -2) if self.head.is_transposed else rows
        end = self.head.extras.start
        parts = {"boxes": rows[..., :4], "scores": rows[..., 4:end], "extras": rows[..., end:]}
        if self.head.classes.size:
            parts |= {"scores": rows[..., 4], "classes": rows[..., 5]}
        return {f"{name} ({part})": a for part, a in parts.items() if a.size} | dict(others)

    def resolve_options(self, top_k: int, min_score: float | None) -> tuple[int, float]:
        if min_score is None:
            min_score = self.config.min_score
        elif not 0 <= min_score <= 1:
            raise InvalidInputError(f"min_score is {min_score}; it must be from 0 to 1")
        return min(top_k or MAX_DETECTIONS, self.config.max_detections), float(min_score)

    def _get_result_specs(self, top_k: int) -> Sequence[TensorSpec]:
        specs = [
            TensorSpec("CLASSES", "int32", (-1, top_k)),
            TensorSpec("SCORES", "float32", (-1, top_k)),
            TensorSpec("BOXES", "float32", (-1, top_k, 4)),
        ]
        if self._keypoint_count:
            specs.append(TensorSpec("KEYPOINTS", "float32", (-1, top_k, self._keypoint_count, 3)))
        if self.config.oriented:
            specs.append(TensorSpec("ORIENTED_BOXES", "float32", (-1, top_k, 5)))
        return specs

    def postprocess_cpu(
        self, outputs: Sequence[FloatArray], samples: NDArray[np.void], request: InferenceRequest
    ) -> NamedArrays:
        specs = [*self._get_result_specs(request.top_k)]
        if self.config.masks:
            shape = -1, request.top_k, self.head.extras.size
            specs.append(TensorSpec(_COEFFICIENTS, "float32", shape))
        arrays = {name: np.zeros((len(samples), *shape[1:]), dtype) for name, dtype, shape in specs}
        arrays["CLASSES"] -= 1
        for row, sample in enumerate(samples):
            if (found := self._detect_objects([o[row] for o in outputs], sample, request)) is None:
                arrays["SCORES"][row] = np.nan
            else:
                for name, values in found.items():
                    arrays[name][row, : len(values)] = values
        return arrays

    def _detect_objects(
        self, outputs: Sequence[FloatArray], sample: np.void, request: InferenceRequest
    ) -> NamedArrays | None:
        """Returns one row of each output, without padding, or None if `outputs` are invalid."""
        # A threshold would drop a NaN, and leave an image with no objects.
        if not all(np.isfinite(array).all() for array in outputs):
            return None
        candidates, config = self.head.decode_candidates(outputs), self.config
        if not np.isfinite(candidates.boxes).all() or candidates.classes.max() >= len(self.labels):
            return None
        # Empty masks are dropped after the model's limit, so that `top_k` only cuts the result.
        limit = config.max_detections if config.masks else request.top_k
        indices = self.select_candidates(candidates, request.min_score, limit)
        classes, scores, boxes, extras = candidates.select_rows(indices)
        mapping = self._get_mapping(sample)
        found: NamedArrays = {"CLASSES": classes, "SCORES": scores}
        if config.oriented:
            mapped = mapping.map_oriented_boxes(
                boxes, extras[:, 0], self.preprocess.fit == "stretch"
            )
            found["ORIENTED_BOXES"], corners = mapped
        else:
            corners = mapping.map_points(boxes.reshape(-1, 2, 2))
        found["BOXES"] = mapping.clip_points(corners).reshape(-1, 4).astype(np.float32)
        if config.keypoint_shape:
            values = extras.reshape(-1, *config.keypoint_shape)
            found["KEYPOINTS"] = keypoints = np.ones((*values.shape[:2], 3))
            keypoints[..., : values.shape[2]] = values
            keypoints[..., :2] = mapping.clip_points(mapping.map_points(values[..., :2]))
        if config.masks:
            renderer = MaskRenderer.from_sample(outputs[1], sample, self.preprocess)
            emptiness = enumerate(map(renderer.is_empty, found["BOXES"], extras))
            kept = [*itertools.islice((i for i, empty in emptiness if not empty), request.top_k)]
            found = {name: a[kept] for name, a in (found | {_COEFFICIENTS: extras}).items()}
        return found

    def select_candidates(
        self, candidates: Candidates, min_score: float, max_count: int | None = None
    ) -> IndexArray:
        """Returns the indices of the detections among `candidates`, best first."""
        classes, scores, boxes, extras = candidates
        max_count = max_count or self.config.max_detections
        indices = np.flatnonzero((scores > np.float32(min_score)) & (classes >= 0))
        indices = indices[np.argsort(-scores[indices], kind="stable")]
        if self.head.max_overlap < math.inf:
            boxes = np.hstack([boxes, extras]) if self.config.oriented else boxes
            groups = classes[indices] * (not self.config.class_agnostic)
            kept = suppress_overlaps(boxes[indices], groups, self.head.max_overlap, max_count)
            indices = indices[kept]
        return indices[:max_count]

    def _get_mapping(self, sample: np.void) -> _ImageMapping:
        origin, size = sample["region"].reshape(2, 2)
        resized, shift = sample["placement"].reshape(2, 2)
        unit = np.ones(2)
        if self.is_relative_to_image:
            unit, shift = resized, 0 * shift
        elif self.head.is_fractional:
            unit = np.array([self.preprocess.width, self.preprocess.height])
        return _ImageMapping(
            unit * (size / resized), origin - shift * (size / resized), origin, size
        )

    def measure_rasters(self, samples: NDArray[np.void], arrays: NamedArrays) -> NDArray[np.int64]:
        return np.asarray(count_mask_bytes(arrays["BOXES"]).sum(axis=1))

    def render_raster(
        self, outputs: Sequence[FloatArray], sample: np.void, arrays: NamedArrays
    ) -> NDArray[np.uint8]:
        renderer = MaskRenderer.from_sample(outputs[1], sample, self.preprocess)
        kept = arrays["CLASSES"] >= 0
        masks = map(renderer.render_mask, arrays["BOXES"][kept], arrays[_COEFFICIENTS][kept])
        return np.concatenate([np.empty(0, np.uint8), *masks], axis=None)

    def create_gpu_postprocessor(
        self, max_batch_size: int, allocate: base.Allocate
    ) -> base.GpuRasteriser:
        from framelane_server.tasks.detection_gpu import DetectionKernels

        return DetectionKernels(self, max_batch_size, allocate)

    def filter_outputs(self, arrays: NamedArrays, request: InferenceRequest) -> NamedArrays:
        # Detections are selected best first, so stricter options give a prefix.
        kept = arrays["SCORES"][:, : request.top_k] > np.float32(request.min_score)
        kept = kept[:, : max(1, np.count_nonzero(kept.any(axis=0)))]
        filtered = {name: array[:, : kept.shape[1]].copy() for name, array in arrays.items()}
        dropped = ~kept
        for name, array in filtered.items():
            array[dropped] = self.padding_values.get(name, 0)
        return filtered

    def create_result(self, arrays: Mapping[str, Any]) -> Any:
        types = {
            base.RASTER: MaskDetections,
            "KEYPOINTS": KeypointDetections,
            "ORIENTED_BOXES": OrientedDetections,
        }
        for name in types.keys() & arrays:
            common = arrays["CLASSES"], arrays["SCORES"], arrays["BOXES"]
            return types[name](*common, arrays[name], arrays.get(base.LOGITS))
        return super().create_result(arrays)

    def write_prediction(self, row: Mapping[str, bytes], prediction: pb.Prediction) -> None:
        write_detections(row, self.labels, self._keypoint_count, prediction)

    def write_metadata(self, model: pb.Model) -> None:
        model.task = pb.TASK_DETECTION


class _ImageMapping(NamedTuple):
    """From the network's units to the pixels of the upright image. Each field is an x and a y."""

    scale: FloatArray
    offset: FloatArray
    region_origin: NDArray[np.int32]
    region_size: NDArray[np.int32]

    def map_points(self, points: FloatArray) -> FloatArray:
        return points * self.scale + self.offset

    def clip_points(self, points: FloatArray) -> FloatArray:
        return points.clip(self.region_origin, self.region_origin + self.region_size)

    def map_oriented_boxes(
        self, boxes: FloatArray, angles: FloatArray, is_stretched: bool
    ) -> tuple[FloatArray, FloatArray]:
        """Returns the boxes, and the corners that enclose them."""
        gains = self.scale
        if is_stretched:  # A sheared box keeps the length of its sides, and the angle of its width.
            directions = np.stack([np.cos(angles), np.sin(angles)])
            along, across = directions * gains[:, None], directions[::-1] * gains[:, None]
            gains = np.column_stack([np.hypot(*along), np.hypot(*across)])
            angles = np.arctan2(along[1], along[0])
        centres, sizes = self.map_points(boxes[:, :2]), boxes[:, 2:] * gains
        unit = np.column_stack([np.cos(angles), np.sin(angles)])
        radii = (abs(sizes[:, :1] * unit) + abs(sizes[:, 1:] * unit[:, ::-1])) / 2
        corners = np.stack([centres - radii, centres + radii], axis=1)
        return np.column_stack([centres, sizes, angles]), corners
