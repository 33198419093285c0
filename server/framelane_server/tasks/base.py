"""The interface of a task, and the functions that several tasks share."""

from __future__ import annotations

import abc
import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from framelane_proto.v1 import vision_pb2 as pb
from framelane_server.common.errors import InvalidInputError, ModelError
from framelane_server.common.request import InferenceRequest
from framelane_server.common.tensors import Signature, TensorSpec, format_tensor_specs
from framelane_server.frames.preprocess import Preprocess
from framelane_server.tasks.result_rule import ResultRule

if TYPE_CHECKING:
    import onnx

NamedArrays = dict[str, NDArray[Any]]
FloatArray = NDArray[np.floating[Any]]
Allocate = Callable[[int], Any]  # Returns a CuPy pointer to that many bytes.
PredictionWriter = Callable[[Mapping[str, bytes], pb.Prediction], None]

LOGITS = "LOGITS"  # The output that holds all the network's outputs, concatenated.
RASTER = "RASTER"  # The output whose size differs by row: masks, or a map of the region.
ROW_COUNT = "ROW_COUNT"  # In the result of a job that has more than one row.
MAX_CACHED_LABELS = 32_768
TOLERANCE = 0.02  # For the rounding of FP16 and of quantised outputs.
# A score remains a score after these operators.
_LAYOUT_OPERATORS = (
    *("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"),
    *("Slice", "Gather", "Concat", "ReduceMean", "QuantizeLinear", "DequantizeLinear"),
)


class GpuPostprocessor(Protocol):
    def __call__(
        self,
        stream: Any,
        inputs: Sequence[int],
        samples_address: int,
        row_count: int,
        request: InferenceRequest,
        outputs: Mapping[str, int],
    ) -> None:
        """Launches the kernels. `inputs` and `outputs` hold the addresses of arrays."""


class GpuRasteriser(GpuPostprocessor, Protocol):
    """The post-processor of a task that has a raster."""

    def render_rasters(
        self,
        stream: Any,
        inputs: Sequence[int],
        samples_address: int,
        request: InferenceRequest,
        outputs: Mapping[str, int],
        targets_address: int,
        byte_counts: NDArray[np.int64],
    ) -> None:
        """Launches the kernels that write the first `byte_counts` bytes of each row's raster.

        `targets_address` holds a `RasterTarget` (common.cuh) for each row of the last batch.
        """


class Task[ConfigT](abc.ABC):
    """One model's task. Its outputs are named arrays, with a row for each image or region."""

    name: ClassVar[str]  # The `task` value in model.toml.
    config_type: ClassVar[type[Any]]  # A dataclass, whose fields are the keys of the task's table.
    protocol_names: tuple[str, ...]  # The outputs that `[tensor_names]` can rename.
    result_type: ClassVar[type[Any]]  # The in-process API's tuple: each output, then the logits.
    accepts_labels: ClassVar[bool] = True
    requires_labels: ClassVar[bool] = False
    label_count_hint = ""  # Follows the error for a label count other than `class_count`.
    invalid_row_message = "the model's output for this image is NaN or infinite"
    checks_values = False  # Whether `find_conflict` can find one.
    accepts_integer_outputs = False  # Whether the loader may cast such outputs to float32.
    # What the Open Inference Protocol pads an output with after `filter_outputs`, if not 0.
    padding_values: ClassVar[Mapping[str, int]] = {}
    # With a rule, FP16 and FP32 are verified by `compare_results`, and otherwise by a cosine.
    result_rule: ResultRule | None = None
    has_row_options = False  # Whether its post-processors call `group_rows`.
    # If it has a `RASTER`: the Open Inference Protocol's tensor for it, as in `protocol_names`.
    raster_spec: TensorSpec | None = None
    raster_pixel_bytes = 0  # For each pixel of the region, or 0 if the results determine the size.
    raster_holds_logits = False  # Whether the raster equals `LOGITS`, whatever the region's size.

    def __init__(
        self, config: ConfigT, signature: Signature, preprocess: Preprocess, labels: Sequence[str]
    ) -> None:
        """Raises `ModelError` if the task cannot read the outputs in `signature`.

        Without `labels`, each class is labelled with its index.
        """
        self.config, self.preprocess = config, preprocess
        self.signature = signature._replace(outputs=self._select_outputs(signature.outputs))
        self.class_count = self._count_classes()
        self.labels = tuple(labels or map(str, range(self.class_count or 0)))
        self.logit_count = sum(math.prod(spec.shape[1:]) for spec in self.signature.outputs)
        self._row_sizes: dict[tuple[int, bool], dict[str, int]] = {}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.config})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Task) and self.config == other.config

    @property
    def cache_key(self) -> str:
        return json.dumps([self.name, vars(self.config), len(self.labels)])

    def _select_outputs(self, outputs: Sequence[TensorSpec]) -> tuple[TensorSpec, ...]:
        """Returns the network's outputs in the order in which the task reads them."""
        if len(outputs) > 1:
            raise ModelError(
                f"the task reads one output, and the network has {format_tensor_specs(*outputs)}: "
                f'choose one in model.toml, as in outputs = ["{outputs[0].name}"]'
            )
        return (outputs[0],)

    @abc.abstractmethod
    def _count_classes(self) -> int | None:
        """Validates the output shapes. Returns None if they do not determine the class count."""

    def validate_graph(self, graph: onnx.GraphProto | None, has_output_list: bool) -> Self:
        """Returns the task, with any default that depends on `graph`, which a plan lacks.

        `has_output_list` is whether the model's files give the order of the outputs.
        """
        return self

    def find_conflict(self, outputs: Sequence[FloatArray], is_bounded: Callable[[], bool]) -> str:
        """Describes how the network's `outputs` for some images contradict the config, if they do.

        `is_bounded` tests whether the first output stays between 0 and 1 for every input.
        """
        return ""

    def resolve_conflict(self, conflict: str, model_name: str) -> Self:
        """Returns a task that reads the outputs correctly, or raises `ModelError`."""
        raise ModelError(f"{model_name}: {conflict}")

    def compare_results(
        self, actual: Sequence[FloatArray], expected: Sequence[FloatArray]
    ) -> float:
        """Returns the fraction of one image's results that agree, for `result_rule`.

        The arguments are two runtimes' network outputs, which are finite and have no batch axis.
        """
        raise NotImplementedError

    def split_verification_outputs(self, outputs: NamedArrays) -> NamedArrays:
        """Separates values of different scales, so that large ones hide no error in small ones."""
        return outputs

    def resolve_options(self, top_k: int, min_score: float | None) -> tuple[int, float]:
        """Validates a request's options. A `top_k` of 0 and a `min_score` of None are defaults."""
        reject_min_score(min_score)
        return 0, 0.0

    def resolve_request(self, request: InferenceRequest) -> InferenceRequest:
        """Validates the options that `resolve_options` does not, and fills in their defaults."""
        reject_embedding_options(request)
        return request

    def get_labels(self, request: InferenceRequest) -> tuple[str, ...]:
        """Returns the labels that the class indices in the results of `request` refer to."""
        return self.labels

    def get_output_specs(self, request: InferenceRequest) -> tuple[TensorSpec, ...]:
        """Returns the outputs of `request` other than `RASTER`. Each element has four bytes."""
        logits = (TensorSpec(LOGITS, "float32", (-1, self.logit_count)),) * request.include_logits
        return (*self._get_result_specs(request.top_k), *logits)

    def get_row_sizes(self, request: InferenceRequest) -> dict[str, int]:
        """Returns the bytes in one row of each output."""
        if (key := (request.top_k, request.include_logits)) not in self._row_sizes:
            specs = self.get_output_specs(request)
            self._row_sizes[key] = {name: 4 * math.prod(shape[1:]) for name, _, shape in specs}
        return self._row_sizes[key]

    @property
    def max_top_k(self) -> int:
        return self.resolve_options(0, None)[0]

    @abc.abstractmethod
    def _get_result_specs(self, top_k: int) -> Sequence[TensorSpec]:
        """Returns the outputs other than `LOGITS`."""

    @abc.abstractmethod
    def postprocess_cpu(
        self, outputs: Sequence[FloatArray], samples: NDArray[np.void], request: InferenceRequest
    ) -> NamedArrays:
        """Computes the outputs other than `LOGITS`, in new arrays. It is the kernel's reference.

        A row whose network outputs are not finite must be invalid for `find_valid_rows`.
        An array whose name starts with an underscore is only for `render_raster`.
        """

    @abc.abstractmethod
    def create_gpu_postprocessor(self, max_batch_size: int, allocate: Allocate) -> GpuPostprocessor:
        """Returns the equivalent of `postprocess_cpu` for one lane.

        With a `raster_spec`, it is a `GpuRasteriser`.
        """

    @property
    def knows_raster_sizes(self) -> bool:
        """Whether the samples determine the sizes of their rasters, before the network runs."""
        return bool(self.raster_pixel_bytes or self.raster_holds_logits)

    def measure_rasters(self, samples: NDArray[np.void], arrays: NamedArrays) -> NDArray[np.int64]:
        """Returns the bytes in each row's raster. `arrays` are from `filter_outputs`.

        Stricter options must give a prefix of the raster. If `knows_raster_sizes`, it must not
        read `arrays`.
        """
        sizes = samples["region"][:, 2:].prod(axis=1, dtype=np.int64)
        return np.asarray(sizes * self.raster_pixel_bytes)

    def render_raster(
        self, outputs: Sequence[FloatArray], sample: np.void, arrays: NamedArrays
    ) -> NDArray[Any]:
        """Returns one row's raster, from that row of `postprocess_cpu`'s input and output."""
        raise NotImplementedError

    def get_raster_shape(self, row: Mapping[str, bytes]) -> tuple[int, ...]:
        """Returns the shape of a row's raster, in the Open Inference Protocol."""
        return (-1,)

    def find_valid_rows(self, arrays: NamedArrays) -> NDArray[np.bool_]:
        """The rule must not depend on the options of the other requests in the batch."""
        # A score of minus infinity is valid: it is a masked class that a large `top_k` includes.
        return np.asarray((arrays["SCORES"] < np.inf).all(axis=1))

    def filter_outputs(self, arrays: NamedArrays, request: InferenceRequest) -> NamedArrays:
        """Applies one request's options to `arrays`, which were computed for a whole batch's.

        It may drop the entries at the end of the second axis that every row has as padding.
        """
        return arrays

    def create_result(self, arrays: Mapping[str, Any]) -> Any:
        """Returns the in-process API's tuple. The `RASTER` is a list with an array for each row."""
        outputs = (array for name, array in arrays.items() if name != LOGITS)
        return self.result_type(*outputs, arrays.get(LOGITS))

    def get_writer(self, request: InferenceRequest) -> PredictionWriter:
        """Returns `write_prediction`, or its equivalent for the labels of `request`."""
        return self.write_prediction

    @abc.abstractmethod
    def write_prediction(self, row: Mapping[str, bytes], prediction: pb.Prediction) -> None:
        """Writes one row of the outputs to the native API's message."""

    @abc.abstractmethod
    def write_metadata(self, model: pb.Model) -> None: ...

    def _create_error(self, key: str, problem: str) -> ModelError:
        return ModelError(f"{self.name}.{key} {problem}")


def split_rows(result: Mapping[str, Any]) -> Sequence[Mapping[str, bytes]]:
    """Divides a job's `result` into one row for each region."""
    if (row_count := result.get(ROW_COUNT, 1)) == 1 and RASTER not in result:
        return (result,)
    rows: list[dict[str, bytes]] = [{} for _ in range(row_count)]
    for name, data in result.items():
        if name != ROW_COUNT:
            size = len(data) // row_count
            for index, row in enumerate(rows):
                row[name] = (
                    data[index] if name == RASTER else data[index * size : (index + 1) * size]
                )
    return rows


def reject_min_score(min_score: float | None) -> None:
    if min_score is not None:
        raise InvalidInputError("min_score is for detectors, and the model is not one")


def reject_candidate_labels(request: InferenceRequest) -> None:
    if request.candidate_labels:
        raise InvalidInputError(
            "candidate_labels is for zero-shot models, and the model is not one"
        )


def reject_embedding_options(request: InferenceRequest) -> None:
    reject_candidate_labels(request)
    if request.normalise is not None:
        raise InvalidInputError("normalise is for embeddings, and the model returns none")


def find_producer(graph: onnx.GraphProto, tensor_name: str) -> str:
    """Returns the type of the last operator that computes a tensor's values."""
    for node in reversed(graph.node):
        if tensor_name in node.output:
            if node.op_type not in _LAYOUT_OPERATORS:
                return node.op_type
            tensor_name = node.input[0]
    return ""


def ends_in_activation(graph: onnx.GraphProto, tensor_name: str) -> bool:
    return find_producer(graph, tensor_name) in ("Softmax", "Sigmoid")


def is_unit_range(values: FloatArray) -> bool:
    """Whether no finite value is outside 0 to 1."""
    return bool((abs(values[np.isfinite(values)] - 0.5) <= 0.5 + TOLERANCE).all())


def are_distributions(rows: FloatArray) -> bool:
    totals = rows[np.isfinite(rows).all(axis=1)].sum(axis=1)
    is_normalised = totals.size and (abs(totals - 1) <= TOLERANCE).all()
    return bool(rows.shape[1] > 1 and is_normalised and is_unit_range(rows))


def compute_softmax(logits: FloatArray) -> FloatArray:
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return np.asarray(powers / powers.sum(axis=-1, keepdims=True))


def compute_sigmoid(logits: FloatArray) -> FloatArray:
    return np.asarray(1 / (1 + np.exp(-logits)))
