"""The result types. They wrap the server's messages, and convert fields lazily."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from framelane.arrays import decode_class_map, decode_mask, decode_tensor, decode_vector
from framelane.serialization import serialize_prediction, serialize_result
from framelane_proto.v1 import vision_pb2 as pb

type Task = Literal[
    "classification",
    "embedding",
    "detection",
    "tensors",
    "segmentation",
    "depth",
    "zero_shot",
    "ensemble",
    "unknown",
]

_TASK_BY_NUMBER: dict[int, Task] = {
    pb.TASK_CLASSIFICATION: "classification",
    pb.TASK_EMBEDDING: "embedding",
    pb.TASK_DETECTION: "detection",
    pb.TASK_TENSORS: "tensors",
    pb.TASK_SEGMENTATION: "segmentation",
    pb.TASK_DEPTH: "depth",
    pb.TASK_ZERO_SHOT: "zero_shot",
    pb.TASK_ENSEMBLE: "ensemble",
}
_EMPTY_DETECTION = pb.Detection()


@dataclass(frozen=True, slots=True)
class TensorSpec:
    """A network's input or output. A dynamic dimension in `shape` is -1."""

    name: str
    dtype: str
    shape: tuple[int, ...]


class Step(NamedTuple):
    """A step of an ensemble. `parent` is None if it runs on the whole image."""

    name: str
    model: str
    version: int
    parent: str | None


@dataclass(frozen=True, slots=True)
class Model:
    """The latest version of a model. `width` and `height` are those of the network's input."""

    name: str
    width: int
    height: int
    class_count: int
    task: Task
    versions: tuple[int, ...]
    embedding_size: int
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    steps: tuple[Step, ...] = ()

    @classmethod
    def from_message(cls, model: pb.Model) -> Self:
        task = _TASK_BY_NUMBER.get(model.task, "unknown")  # A newer server may have more tasks.
        inputs, outputs = (
            tuple(TensorSpec(t.name, t.dtype, tuple(t.shape)) for t in tensors)
            for tensors in (model.inputs, model.outputs)
        )
        return cls(
            name=model.name,
            width=model.width,
            height=model.height,
            class_count=model.class_count,
            task=task,
            versions=tuple(model.versions),
            embedding_size=model.embedding_size,
            inputs=inputs,
            outputs=outputs,
            steps=tuple(Step(s.name, s.model, s.version, s.parent or None) for s in model.steps),
        )


@dataclass(frozen=True, slots=True)
class LoadError:
    """Why a model failed to load. `version` is None if the error applies to all its versions."""

    name: str
    version: int | None
    message: str


class Models(list[Model]):
    """The models that are served, and the `load_errors` of those that failed to load."""

    load_errors: list[LoadError]

    @classmethod
    def from_message(cls, response: pb.ListModelsResponse) -> Self:
        models = cls(map(Model.from_message, response.models))
        models.load_errors = [
            LoadError(error.name, error.version or None, error.message)
            for error in response.load_errors
        ]
        return models


@dataclass(slots=True, unsafe_hash=True)  # frozen=True would triple the construction time.
class Class:
    index: int
    label: str
    score: float


class Box(NamedTuple):
    """Pixel coordinates in the full upright image, even for a detection in a region."""

    left: float
    top: float
    right: float
    bottom: float


class OrientedBox(NamedTuple):
    """A rotated rectangle. `angle` is in radians, clockwise in the image."""

    centre_x: float
    centre_y: float
    width: float
    height: float
    angle: float

    def get_corners(self) -> list[tuple[float, float]]:
        """Return the four (x, y) corners, clockwise from the top left before rotation."""
        cos, sin = math.cos(self.angle), math.sin(self.angle)
        half_width, half_height = self.width / 2, self.height / 2
        offsets = [
            (-half_width, -half_height),
            (half_width, -half_height),
            (half_width, half_height),
            (-half_width, half_height),
        ]
        return [
            (self.centre_x + x * cos - y * sin, self.centre_y + x * sin + y * cos)
            for x, y in offsets
        ]


@dataclass(init=False, unsafe_hash=True)
class Detection:
    """The four fields define equality. The properties are decoded on each access."""

    __slots__ = ("_message", "box", "index", "label", "score")

    index: int
    label: str
    score: float
    box: Box

    def __init__(
        self,
        index: int,
        label: str,
        score: float,
        box: Box,
        message: pb.Detection = _EMPTY_DETECTION,
    ) -> None:
        self.index = index
        self.label = label
        self.score = score
        self.box = box
        self._message = message

    @property
    def mask(self) -> NDArray[np.bool_] | None:
        """The object's pixels within its box, rounded outwards. See `mask_origin`."""
        return decode_mask(self._message.mask) if self._message.HasField("mask") else None

    @property
    def mask_origin(self) -> tuple[int, int] | None:
        """The (x, y) of `mask[0, 0]` in the image."""
        mask = self._message.mask
        return (mask.left, mask.top) if self._message.HasField("mask") else None

    @property
    def keypoints(self) -> NDArray[np.float32] | None:
        """A row of x, y and score for each keypoint."""
        values = self._message.keypoints
        return np.array(values[:], np.float32).reshape(-1, 3) if values else None

    @property
    def oriented_box(self) -> OrientedBox | None:
        if not self._message.HasField("oriented_box"):
            return None
        box = self._message.oriented_box
        return OrientedBox(box.centre_x, box.centre_y, box.width, box.height, box.angle)

    @property
    def track_id(self) -> int | None:
        """With `track=True`, once the track is confirmed."""
        return self._message.track_id if self._message.HasField("track_id") else None

    @property
    def steps(self) -> dict[str, Prediction]:
        """The prediction of each child step of an ensemble that ran on this detection."""
        return _wrap_steps(self._message.steps)


class Tensors(dict[str, NDArray[Any]]):
    """A network's outputs by name, read-only, and the `version` of the model that produced them."""

    version: int

    @classmethod
    def from_message(cls, response: pb.TensorResponse) -> Self:
        tensors = cls({tensor.name: decode_tensor(tensor) for tensor in response.outputs})
        tensors.version = response.version
        return tensors


class Prediction:
    """The model's output for one region."""

    __slots__ = ("_classes", "_message", "_segmentation")

    def __init__(self, message: pb.Prediction) -> None:
        self._message = message
        self._classes: list[Class] | None = None
        self._segmentation: NDArray[np.uint16] | None = None

    @property
    def classes(self) -> list[Class]:
        """Sorted by descending score."""
        if self._classes is None:
            self._classes = [Class(c.index, c.label, c.score) for c in self._message.classes]
        return self._classes

    @property
    def logits(self) -> NDArray[np.float32] | None:
        """The network's raw output, read-only, if the call set `logits=True`."""
        return decode_vector(self._message.logits)

    @property
    def embedding(self) -> NDArray[np.float32] | None:
        """An embedding model's vector, read-only."""
        return decode_vector(self._message.embedding)

    @property
    def detections(self) -> list[Detection]:
        """Sorted by descending score."""
        return [
            Detection(d.index, d.label, d.score, Box(d.left, d.top, d.right, d.bottom), d)
            for d in self._message.detections
        ]

    @property
    def segmentation(self) -> NDArray[np.uint16] | None:
        """The class index of each pixel, with shape (height, width)."""
        if self._segmentation is None and self._message.HasField("segmentation"):
            self._segmentation = decode_class_map(self._message.segmentation)
        return self._segmentation

    @property
    def depth(self) -> NDArray[np.floating] | None:
        """The model's depth value for each pixel, read-only, with shape (height, width)."""
        return decode_tensor(self._message.depth) if self._message.HasField("depth") else None

    @property
    def tensors(self) -> dict[str, NDArray[Any]]:
        """The network's outputs by name, read-only, for an image model with no task."""
        return {tensor.name: decode_tensor(tensor) for tensor in self._message.tensors}

    @property
    def steps(self) -> dict[str, Prediction]:
        """The prediction of each step of an ensemble that has no parent."""
        return _wrap_steps(self._message.steps)

    @property
    def crops_truncated(self) -> bool:
        """Whether a limit on the number of crops left some detections without a child step."""
        return self._message.crops_truncated

    def to_dict(self) -> dict[str, Any]:
        """Return the attributes that apply, as JSON-compatible values."""
        return serialize_prediction(self._message)

    def __repr__(self) -> str:
        if steps := self.steps:
            return f"Prediction(steps={steps})"
        if self._message.HasField("segmentation"):
            class_map = self._message.segmentation
            return f"Prediction(segmentation=<shape {class_map.height, class_map.width}>)"
        if self._message.HasField("depth"):
            return f"Prediction(depth=<shape {tuple(self._message.depth.shape)}>)"
        if tensors := self._message.tensors:
            shapes = ", ".join(f"{t.name!r}: <shape {tuple(t.shape)}>" for t in tensors)
            return f"Prediction(tensors={{{shapes}}})"
        if self.classes:
            return f"Prediction(classes={self.classes})"
        if (embedding := self.embedding) is not None:
            return f"Prediction(embedding={np.array2string(embedding, threshold=6)})"
        return f"Prediction(detections={self.detections})"


def _wrap_steps(steps: Mapping[str, pb.Prediction]) -> dict[str, Prediction]:
    return {name: Prediction(steps[name]) for name in sorted(steps)}  # A map has no order.


class Result:
    """The predictions for one image, or its error."""

    __slots__ = ("_predictions", "message", "version")

    def __init__(self, message: pb.Result, version: int | None = None) -> None:
        self.version = version  # The model version that produced this result.
        self.message = message  # The protocol's Result.
        self._predictions: list[Prediction] | None = None

    @property
    def error(self) -> str | None:
        return self.message.error.message if self.message.HasField("error") else None

    @property
    def predictions(self) -> list[Prediction]:
        """One for each region, or one for the whole image if `regions` is None. Empty on error."""
        if self._predictions is None:
            self._predictions = list(map(Prediction, self.message.predictions))
        return self._predictions

    @property
    def classes(self) -> list[Class]:
        """The first prediction's classes. Empty on error."""
        return self.predictions[0].classes if self.predictions else []

    @property
    def logits(self) -> NDArray[np.float32] | None:
        """The first prediction's logits. None on error."""
        return self.predictions[0].logits if self.predictions else None

    @property
    def embedding(self) -> NDArray[np.float32] | None:
        """The first prediction's embedding. None on error."""
        return self.predictions[0].embedding if self.predictions else None

    @property
    def detections(self) -> list[Detection]:
        """The detections of all regions, by descending score. Empty on error."""
        if len(self.predictions) == 1:
            return self.predictions[0].detections
        detections = chain.from_iterable(prediction.detections for prediction in self.predictions)
        return sorted(detections, key=attrgetter("score"), reverse=True)

    @property
    def segmentation(self) -> NDArray[np.uint16] | None:
        """The first prediction's class map. None on error."""
        return self.predictions[0].segmentation if self.predictions else None

    @property
    def depth(self) -> NDArray[np.floating] | None:
        """The first prediction's depth map. None on error."""
        return self.predictions[0].depth if self.predictions else None

    @property
    def tensors(self) -> dict[str, NDArray[Any]]:
        """The first prediction's tensors. Empty on error."""
        return self.predictions[0].tensors if self.predictions else {}

    @property
    def steps(self) -> dict[str, Prediction]:
        """The first prediction's ensemble steps. Empty on error."""
        return self.predictions[0].steps if self.predictions else {}

    @property
    def crops_truncated(self) -> bool:
        """Whether any prediction reached a limit on the number of crops."""
        return any(prediction.crops_truncated for prediction in self.predictions)

    def to_dict(self) -> dict[str, Any]:
        """Return `error`, or the attributes that apply, as JSON-compatible values."""
        return serialize_result(self.message)

    def __repr__(self) -> str:
        return f"Result({self._format_summary()})"

    def _format_summary(self) -> str:
        return f"predictions={self.predictions}" if self.error is None else f"error={self.error!r}"


class StreamResult(Result):
    """The result for one frame of a stream. A dropped frame also has an error."""

    __slots__ = ("dropped", "id")

    def __init__(
        self, message: pb.Result, frame_id: Any, version: int = 0, *, dropped: bool = False
    ) -> None:
        super().__init__(message, version or None)
        self.id = frame_id
        self.dropped = dropped

    def __repr__(self) -> str:
        return f"StreamResult(id={self.id!r}, dropped={self.dropped}, {self._format_summary()})"
