"""A detector's settings, and the columns of its outputs that hold each part of a candidate."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from framelane_server.common.errors import ModelError
from framelane_server.common.tensors import TensorSpec, format_tensor_specs
from framelane_server.frames.preprocess import Preprocess
from framelane_server.tasks import base
from framelane_server.tasks.base import FloatArray

Layout = Literal[
    "detr", "detr_sigmoid", "yolov5", "yolov8", "yolox", "end_to_end", "rtdetr", "generic"
]
IndexArray = NDArray[np.intp]
# detect.cu has the same orders.
BoxFormat = Literal["corners", "centre", "grid"]
Activation = Literal["none", "softmax", "sigmoid"]
_KeypointShape = Annotated[
    tuple[Annotated[int, Meta(ge=1, le=1024)], Literal[2, 3]],
    Meta(title="[count, 2] or [count, 3], with a count from 1 to 1024"),
]

MAX_DETECTIONS = 1000
OUTPUT_LIST_HINT = 'name them in model.toml, as in outputs = ["logits", "boxes"]'
_DEFAULT_MAX_OVERLAP = 0.45
_YOLOX_MIN_STRIDE = 8  # As in detect.cu.
_EXPECTED_SHAPES: dict[Layout, str] = {
    "detr": "(batch, queries, classes + 1) and (batch, queries, 4)",
    "detr_sigmoid": "(batch, queries, classes) and (batch, queries, 4)",
    "yolov5": "(batch, anchors, 5 + classes{extra})",
    "yolov8": "(batch, 4 + classes{extra}, anchors)",
    "yolox": "(batch, anchors, 5 + classes{extra})",
    "end_to_end": "(batch, boxes, 6{extra})",
    "rtdetr": "(batch, queries, 4 + classes)",
    "generic": "boxes of (batch, boxes, 4), or 5 if oriented; scores of (batch, boxes, classes), "
    "or (batch, boxes); classes of (batch, boxes); and keypoints of (batch, boxes, count, 2 or 3)",
}
_GENERIC_KEYS = "boxes", "scores", "classes", "keypoints"
_LAYOUTS_BY_KEY: dict[str, tuple[Layout, ...]] = {
    "box_format": ("yolov8", "end_to_end", "generic"),
    "box_units": ("end_to_end", "generic"),
    "masks": ("yolov5", "yolov8", "end_to_end"),
    "keypoint_shape": ("yolov5", "yolov8", "end_to_end", "generic"),
    "oriented": ("yolov8", "end_to_end", "generic"),
    **dict.fromkeys(_GENERIC_KEYS, ("generic",)),
}


@dataclass(frozen=True, kw_only=True)
class DetectionConfig:
    layout: Layout
    """The form of the network's outputs."""
    min_score: Annotated[float, Meta(ge=0, le=1)] = 0.25
    """Only higher scores are returned, unless a request sets its own."""
    max_overlap: Annotated[float, Meta(ge=0, le=1)] | None = None
    """For the `yolo` layouts and `"generic"`: a box is suppressed by a better one of its class
    whose intersection over union with it is higher. Default: `0.45`, or none for `"generic"`."""
    class_agnostic: bool = False
    """Boxes also suppress those of other classes."""
    max_detections: Annotated[int, Meta(ge=1, le=MAX_DETECTIONS)] = 300
    """The limit for each image or region."""
    masks: bool = False
    """Each candidate ends in mask coefficients, and a second output holds the prototypes."""
    keypoint_shape: _KeypointShape | None = None
    """Each candidate ends in this many keypoints, each an x, a y and perhaps a score."""
    oriented: bool = False
    """Each box is a centre and a size, and the candidate ends in its angle, in radians."""
    box_format: Literal["corners", "centre"] | None = None
    """Left, top, right and bottom, or a centre and a size. Required for `"generic"`. Default: the
    layout's."""
    box_units: Literal["pixels", "fractions"] | None = None
    """Of the network's input, for boxes and keypoints. Required for `"generic"`. Default: the
    layout's."""
    boxes: str | None = None
    """For `"generic"`, which needs it: the name of the output that holds the boxes."""
    scores: str | None = None
    """For `"generic"`, which needs it: the output with each box's score, or its class scores."""
    classes: str | None = None
    """For `"generic"`: the output with each box's class index. A negative one marks padding."""
    keypoints: str | None = None
    """For `"generic"`, with `keypoint_shape`: the output with each box's keypoints."""


class Columns(NamedTuple):
    """Adjacent values of each candidate, in the output with the index `output`."""

    output: int = 0
    start: int = 0
    size: int = 0  # 0 if the layout lacks these values.


_NO_COLUMNS = Columns()


class Candidates(NamedTuple):
    """One image's scored boxes, in the network's units."""

    classes: IndexArray
    scores: FloatArray
    boxes: FloatArray  # Corners or, for oriented boxes, a centre and a size.
    extras: FloatArray  # Mask coefficients, keypoints or an angle.

    def select_rows(self, indices: IndexArray | slice) -> Candidates:
        return Candidates._make(array[indices] for array in self)


@dataclass(frozen=True, kw_only=True)
class Head:
    """A layout, resolved for a network's output shapes."""

    row_count: int  # The number of anchors or queries.
    is_transposed: bool = False  # Whether rows are the last axis.
    boxes: Columns
    scores: Columns
    objectness: Columns = _NO_COLUMNS
    classes: Columns = _NO_COLUMNS
    extras: Columns = _NO_COLUMNS
    # A softmax's last class is "no object". A sigmoid makes each row and class a candidate.
    activation: Activation = "none"
    box_format: BoxFormat
    is_oriented: bool = False
    is_fractional: bool = False
    max_overlap: float = math.inf
    grid_cells: NDArray[np.float32] | None = None  # Each row's column, row and stride.

    @property
    def class_count(self) -> int | None:
        return None if self.classes.size else self.scores.size - (self.activation == "softmax")

    @property
    def candidate_count(self) -> int:
        return self.row_count * (self.scores.size if self.activation == "sigmoid" else 1)

    def read_columns(self, outputs: Sequence[FloatArray], columns: Columns) -> FloatArray:
        """Returns `(row_count, columns.size)` values from one image's `outputs`."""
        output = outputs[columns.output]
        rows = output.T if self.is_transposed else output.reshape(self.row_count, -1)
        return rows[:, columns.start : columns.start + columns.size]

    def compute_scores(self, outputs: Sequence[FloatArray]) -> FloatArray:
        """Returns each row's score for every class or, with `classes`, for its own."""
        scores = self.read_columns(outputs, self.scores)
        if self.activation == "softmax":
            return base.compute_softmax(scores)[:, :-1]
        if self.activation == "sigmoid":
            return base.compute_sigmoid(scores)
        return (
            scores * self.read_columns(outputs, self.objectness) if self.objectness.size else scores
        )

    def decode_candidates(self, outputs: Sequence[FloatArray]) -> Candidates:
        boxes, extras = (self.read_columns(outputs, each) for each in (self.boxes, self.extras))
        scores = self.compute_scores(outputs)
        if self.box_format != "corners" and not self.is_oriented:
            centres, sizes = boxes[:, :2], boxes[:, 2:]
            if self.grid_cells is not None:  # A cell offset and a size's logarithm, in strides.
                cells, strides = self.grid_cells[:, :2], self.grid_cells[:, 2:]
                centres, sizes = (centres + cells) * strides, np.exp(sizes) * strides
            boxes = np.hstack([centres - sizes / 2, centres + sizes / 2])
        if self.activation == "sigmoid":
            rows, classes = np.indices(scores.shape).reshape(2, -1)
            return Candidates(classes, scores.ravel(), boxes[rows], extras[rows])
        if self.classes.size:
            indices = self.read_columns(outputs, self.classes)[:, 0].clip(-1, 2**30)
            classes = np.floor(indices).astype(np.intp)
        else:
            classes = scores.argmax(axis=1)
        return Candidates(classes, scores.max(axis=1), boxes, extras)


def select_head_outputs(
    config: DetectionConfig, outputs: Sequence[TensorSpec]
) -> tuple[TensorSpec, ...] | None:
    """Returns the outputs that the layout reads, in order, or None if it reads exactly one."""
    _check_keys(config)
    specs = format_tensor_specs(*outputs)
    if config.layout == "generic":
        by_name = {spec.name: spec for spec in outputs}
        names = {key: name for key in _GENERIC_KEYS if (name := getattr(config, key))}
        for key, name in names.items():
            if name not in by_name or [*names.values()].count(name) > 1:
                raise _create_error(key, f"must name an output of its own in {specs}, not {name}")
        return tuple(by_name[name] for name in names.values())
    if config.masks:
        ordered = tuple(sorted(outputs, key=lambda spec: len(spec.shape)))
        if [len(spec.shape) for spec in ordered] != [3, 4]:
            expected = "the candidates and (batch, coefficients, height, width)"
            raise _create_error("masks", f"reads two outputs, {expected}, not {specs}")
        return ordered
    if not config.layout.startswith("detr"):
        return None
    if len(outputs) > 2:
        raise ModelError(f"the layout reads two of {specs}: {OUTPUT_LIST_HINT}")
    return tuple(outputs if are_logits_and_boxes(outputs) else outputs[::-1])


def are_logits_and_boxes(outputs: Sequence[TensorSpec]) -> bool:
    return len(outputs) == 2 and outputs[1].shape == (*outputs[0].shape[:2], 4)


def _check_keys(config: DetectionConfig) -> None:
    layout = config.layout
    for key, layouts in _LAYOUTS_BY_KEY.items():
        if getattr(config, key) and layout not in layouts:
            raise _create_error(key, f"applies to {', '.join(layouts)}, and layout is {layout}")
    if config.max_overlap is not None and not layout.startswith(("yolo", "generic")):
        raise _create_error("max_overlap", f"does not apply to {layout}, which suppresses nothing")
    if config.class_agnostic and _get_max_overlap(config) == math.inf:
        raise _create_error("class_agnostic", "applies only with max_overlap")
    forms = [key for key in ("masks", "keypoint_shape", "oriented") if getattr(config, key)]
    if len(forms) > 1:
        raise _create_error(forms[0], f"cannot be combined with {forms[1]}")
    if config.oriented and (config.box_format == "corners" or config.box_units == "fractions"):
        raise _create_error("oriented", "needs boxes that are a centre and a size, in pixels")
    if layout == "generic":
        required = ["boxes", "scores", "box_format", "box_units"]
        if config.keypoints or config.keypoint_shape:
            required += "keypoints", "keypoint_shape"
        for key in required:
            if not getattr(config, key):
                raise _create_error(key, "is missing, and the generic layout guesses nothing")


def _get_max_overlap(config: DetectionConfig) -> float:
    if config.max_overlap is not None:
        return config.max_overlap
    return _DEFAULT_MAX_OVERLAP if config.layout.startswith("yolo") else math.inf


def resolve_head(
    config: DetectionConfig, outputs: Sequence[TensorSpec], preprocess: Preprocess
) -> Head:
    """Raises `ModelError` if `outputs`, from `select_head_outputs`, do not fit the layout."""
    layout, specs = config.layout, format_tensor_specs(*outputs)
    extra_count = math.prod(config.keypoint_shape or [int(config.oriented)])
    extra_count = outputs[1].shape[1] if config.masks else extra_count
    find_columns = _find_generic_columns if layout == "generic" else _find_packed_columns
    if not (columns := find_columns(config, outputs, extra_count)):
        expected = _EXPECTED_SHAPES[layout].format(extra=f" + {extra_count}" * bool(extra_count))
        raise _create_error("layout", f"is {layout}, which reads {expected}, not {specs}")
    row_count = outputs[0].shape[2 if layout == "yolov8" else 1]
    grid_cells = _compute_grid_cells(row_count, preprocess) if layout == "yolox" else None
    if grid_cells is not None and len(grid_cells) != row_count:
        raise _create_error(
            "layout",
            f"is yolox, but {specs} does not have one row for each cell of grids with strides of "
            f"8, 16, 32 and so on over a {preprocess.width}x{preprocess.height} input",
        )
    has_corners = layout == "end_to_end" and not config.oriented
    box_format: BoxFormat = "grid" if layout == "yolox" else "corners" if has_corners else "centre"
    activations: dict[Layout, Activation] = {"detr": "softmax", "detr_sigmoid": "sigmoid"}
    return Head(
        row_count=row_count,
        is_transposed=layout == "yolov8",
        **columns,
        activation=activations.get(layout, "none"),
        box_format=config.box_format or box_format,
        is_oriented=config.oriented,
        is_fractional="detr" in layout or config.box_units == "fractions",
        max_overlap=_get_max_overlap(config),
        grid_cells=grid_cells,
    )


def _find_packed_columns(
    config: DetectionConfig, outputs: Sequence[TensorSpec], extra_count: int
) -> dict[str, Columns] | None:
    layout, shape = config.layout, outputs[0].shape
    if len(shape) != 3:
        return None
    if layout.startswith("detr"):
        if not are_logits_and_boxes(outputs) or shape[2] <= (layout == "detr"):
            return None
        return {"boxes": Columns(1, 0, 4), "scores": Columns(0, 0, shape[2])}
    end = shape[1 if layout == "yolov8" else 2] - extra_count
    columns = {"boxes": Columns(0, 0, 4), "extras": Columns(0, end, extra_count)}
    if layout == "end_to_end":
        columns |= {"scores": Columns(0, 4, 1), "classes": Columns(0, 5, 1)}
        return columns if end == 6 else None
    start = 5 if layout in ("yolov5", "yolox") else 4
    columns |= {"objectness": Columns(0, 4, start - 4), "scores": Columns(0, start, end - start)}
    return columns if end > start else None


def _find_generic_columns(
    config: DetectionConfig, outputs: Sequence[TensorSpec], extra_count: int
) -> dict[str, Columns] | None:
    boxes, scores, *others = (spec.shape[1:] for spec in outputs)
    row_count, score_count = boxes[0], math.prod(scores[1:])
    columns = {"boxes": Columns(0, 0, 4), "scores": Columns(1, 0, score_count)}
    is_valid = boxes == (row_count, 4 + config.oriented) and scores[0] == row_count
    if config.oriented:
        columns["extras"] = Columns(0, 4, 1)
    if config.classes:
        columns["classes"] = Columns(2, 0, 1)
        is_valid &= others[0] in ((row_count,), (row_count, 1)) and score_count == 1
    if config.keypoint_shape:
        columns["extras"] = Columns(len(outputs) - 1, 0, extra_count)
        is_valid &= others[-1] in ((row_count, *config.keypoint_shape), (row_count, extra_count))
    return columns if is_valid and len(scores) <= 2 else None


def _compute_grid_cells(anchor_count: int, preprocess: Preprocess) -> NDArray[np.float32]:
    cells, stride = np.empty((0, 3), np.float32), _YOLOX_MIN_STRIDE
    size = np.array([preprocess.height, preprocess.width])
    while len(cells) < anchor_count and stride < 2 * size.max():
        rows, columns = np.indices(-(-size // stride)).reshape(2, -1)
        level = np.column_stack([columns, rows, np.full_like(rows, stride)])
        cells, stride = np.vstack([cells, level], dtype=np.float32), stride * 2
    return cells


def _create_error(key: str, problem: str) -> ModelError:
    return ModelError(f"detection.{key} {problem}")
