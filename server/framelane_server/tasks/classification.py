"""Classification: the best classes in one output of `(N, classes)` or `(N, classes, 1, 1)`."""

from __future__ import annotations

import functools
import logging
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self, get_args

import numpy as np
from numpy.typing import NDArray

from framelane import DEFAULT_TOP_K, MAX_TOP_K
from framelane_proto.v1 import vision_pb2 as pb
from framelane_server.common.errors import InvalidInputError, ModelError
from framelane_server.common.request import InferenceRequest
from framelane_server.common.tensors import TensorSpec, format_tensor_specs
from framelane_server.tasks import base
from framelane_server.tasks.base import LOGITS, FloatArray, NamedArrays

if TYPE_CHECKING:
    import onnx

log = logging.getLogger(__name__)

Activation = Literal["softmax", "sigmoid", "none"]  # top_k.cu has the same order.

_ACTIVATION_CODES = {name: np.int32(code) for code, name in enumerate(get_args(Activation))}
_WARP_THREADS = 32
_SCORE = struct.Struct("<Bf")  # The wire format of `Class.score`: a tag, then the value.
_SCORE_TAG = pb.Class.SCORE_FIELD_NUMBER << 3 | 5


@dataclass(frozen=True, kw_only=True)
class ClassificationConfig:
    activation: Activation | None = None
    """Turns the output into scores. Required for a plan. Default: `"none"` if the graph already
    outputs scores, `"sigmoid"` for one class, and otherwise `"softmax"`."""


class Outputs(NamedTuple):
    classes: Any  # int32 (rows, top_k), best first. The lower index precedes an equal score.
    scores: Any  # float32 (rows, top_k).
    logits: Any  # float32 (rows, classes), or None.


class ClassificationTask(base.Task[ClassificationConfig]):
    name = "classification"
    config_type = ClassificationConfig
    protocol_names = ("CLASSES", "SCORES", LOGITS)
    result_type = Outputs

    @property
    def activation(self) -> Activation:
        return self.config.activation or ("sigmoid" if self.class_count == 1 else "softmax")

    @property
    def checks_values(self) -> bool:  # type: ignore[override]
        return self.activation != "none"

    @property
    def max_top_k(self) -> int:
        return min(MAX_TOP_K, len(self.labels))

    def _count_classes(self) -> int:
        (output,) = self.signature.outputs
        if set(output.shape[2:]) - {1}:
            raise ModelError(
                f"a classifier must return (batch, classes), not {format_tensor_specs(output)}"
            )
        if output.shape[1] == 1 and self.config.activation == "softmax":
            problem = 'must be "sigmoid" or "none": the softmax of one value is 1'
            raise self._create_error("activation", problem)
        return output.shape[1]

    def validate_graph(self, graph: onnx.GraphProto | None, has_output_list: bool) -> Self:
        if graph is None and self.config.activation is None:
            raise self._create_error(
                "activation",
                'is required for a plan: "none" if it already gives scores, '
                'and otherwise "softmax" or "sigmoid"',
            )
        if graph is None or not base.ends_in_activation(graph, self.signature.outputs[0].name):
            return self
        if self.config.activation not in (None, "none"):
            problem = 'must be "none": the graph ends in a softmax or a sigmoid'
            raise self._create_error("activation", problem)
        return self._remove_activation()

    def find_conflict(self, outputs: Sequence[FloatArray], is_bounded: Callable[[], bool]) -> str:
        name, logits = self.signature.outputs[0].name, outputs[0]
        if base.are_distributions(logits.reshape(len(logits), -1)):
            content = "probabilities that sum to 1"
        elif self.config.activation is None and is_bounded():
            content = "scores from 0 to 1"
        else:
            return ""
        return f'the output {name} holds {content}, which need activation = "none"'

    def resolve_conflict(self, conflict: str, model_name: str) -> Self:
        level = logging.WARNING if self.config.activation else logging.INFO
        log.log(level, "%s: %s; using that", model_name, conflict)
        return self._remove_activation()

    def _remove_activation(self) -> Self:
        config = ClassificationConfig(activation="none")
        return type(self)(config, self.signature, self.preprocess, self.labels)

    def resolve_options(self, top_k: int, min_score: float | None) -> tuple[int, float]:
        return min(resolve_top_k(top_k, min_score), len(self.labels)), 0.0

    def _get_result_specs(self, top_k: int) -> Sequence[TensorSpec]:
        return get_class_specs(top_k)

    def postprocess_cpu(
        self, outputs: Sequence[FloatArray], samples: NDArray[np.void], request: InferenceRequest
    ) -> NamedArrays:
        logits = outputs[0].reshape(len(samples), -1)
        classes, scores = select_top_k(logits, request.top_k, self.activation)
        return {"CLASSES": classes, "SCORES": scores}

    def create_gpu_postprocessor(
        self, max_batch_size: int, allocate: base.Allocate
    ) -> base.GpuPostprocessor:
        class_count, activation = len(self.labels), self.activation

        def launch(
            stream: Any,
            inputs: Sequence[int],
            samples_address: int,
            row_count: int,
            request: InferenceRequest,
            outputs: Mapping[str, int],
        ) -> None:
            shape, results = (row_count, class_count), (outputs["CLASSES"], outputs["SCORES"])
            launch_top_k(stream, inputs[0], shape, request.top_k, activation, *results)

        return launch

    def filter_outputs(self, arrays: NamedArrays, request: InferenceRequest) -> NamedArrays:
        return {name: array[:, : request.top_k] for name, array in arrays.items()}

    def write_prediction(self, row: Mapping[str, bytes], prediction: pb.Prediction) -> None:
        classes, scores = memoryview(row["CLASSES"]).cast("i"), memoryview(row["SCORES"]).cast("f")
        write_classes(self.labels, classes, scores, prediction)

    def write_metadata(self, model: pb.Model) -> None:
        model.task = pb.TASK_CLASSIFICATION


def resolve_top_k(top_k: int, min_score: float | None) -> int:
    base.reject_min_score(min_score)
    if not 0 <= top_k <= MAX_TOP_K:
        raise InvalidInputError(f"top_k is {top_k}; the limit is {MAX_TOP_K}")
    return top_k or DEFAULT_TOP_K


def get_class_specs(top_k: int) -> Sequence[TensorSpec]:
    return TensorSpec("CLASSES", "int32", (-1, top_k)), TensorSpec("SCORES", "float32", (-1, top_k))


def select_top_k(
    logits: FloatArray, top_k: int, activation: Activation
) -> tuple[NDArray[np.int32], FloatArray]:
    """Returns the best classes of each row and their scores, which are NaN in an invalid row."""
    # Logits still order two classes whose scores both round to 0 or 1.
    classes = np.argsort(-logits, axis=1, kind="stable")[:, :top_k]
    scores = base.compute_softmax(logits) if activation == "softmax" else logits
    scores = np.take_along_axis(scores, classes, 1)
    if activation == "sigmoid":
        scores = base.compute_sigmoid(scores)
    scores[~np.isfinite(logits.max(axis=1))] = np.nan  # Minus infinity masks a class.
    return classes.astype(np.int32), scores


def launch_top_k(
    stream: Any,
    logits_address: int,
    shape: tuple[int, int],
    top_k: int,
    activation: Activation,
    classes_address: int,
    scores_address: int,
) -> None:
    """The GPU's `select_top_k`, for logits of `shape`."""
    from framelane_server.cuda.kernels import launch_kernel

    constants = np.int32(shape[1]), np.int32(top_k), _ACTIVATION_CODES[activation]
    arguments = logits_address, *constants, classes_address, scores_address
    launch_kernel(stream, "top_k.cu", "top_k", shape[:1], _WARP_THREADS, arguments)


def write_classes(
    labels: Sequence[str],
    classes: Iterable[int],
    scores: Iterable[float],
    prediction: pb.Prediction,
) -> None:
    pack = _SCORE.pack
    # Protobuf parses these entries faster than it adds them.
    entries = [
        _encode_prefix(index, labels[index]) + pack(_SCORE_TAG, score)
        for index, score in zip(classes, scores, strict=True)
    ]
    prediction.MergeFromString(b"".join(entries))


@functools.lru_cache(base.MAX_CACHED_LABELS)
def _encode_prefix(index: int, label: str) -> bytes:
    """Returns a `Prediction.classes` entry up to its score, which is serialised last."""
    entry = pb.Class(index=index, label=label, score=1)
    return pb.Prediction(classes=[entry]).SerializeToString()[: -_SCORE.size]
