"""An ensemble's task: it derives each step's options, and nests the steps' outputs in a result."""

from __future__ import annotations

import functools
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import msgspec
from msgspec.structs import replace

from framelane_proto.v1 import vision_pb2 as pb
from framelane_server.common.errors import InvalidInputError
from framelane_server.common.request import InferenceRequest
from framelane_server.common.tensors import Signature, TensorSpec
from framelane_server.frames.preprocess import SAMPLE_DTYPE
from framelane_server.tasks import base
from framelane_server.tasks.ensemble_config import StepConfig
from framelane_server.tasks.tile_options import ImageModel, resolve_tiled_top_k, resolve_tiling

PARENT_INDEX = struct.Struct("<2i")  # A row of the parent step, and a detection in that row.
PARENT, CROPS_TRUNCATED = "PARENT", "CROPS_TRUNCATED"  # Tensors of the Open Inference Protocol.
_ENTRY_BYTES = 64  # Of a class or detection in a response, with its label.


class StepOutputs(msgspec.Struct, array_like=True, gc=False):
    outputs: dict[str, Any]  # The result of the step's job.
    parents: bytes = b""  # For a child step: a `PARENT_INDEX` for each row.


class EnsembleRow(msgspec.Struct, array_like=True, gc=False):
    """The result for one image or region. Its serialised form is the row's `RASTER`."""

    steps: dict[str, StepOutputs]  # Without the child steps that had no crop.
    crops_truncated: bool = False


encode_row = msgspec.msgpack.Encoder().encode
decode_row = msgspec.msgpack.Decoder(EnsembleRow).decode


class Step:
    """A step, bound to one load of its model."""

    def __init__(self, config: StepConfig, model: ImageModel) -> None:
        """Raises `InvalidInputError` if an option in `config` does not apply to `model`."""
        self.config, self.name, self.model, self.task = config, config.name, model, model.task
        inner = self.task if isinstance(self.task, EnsembleTask) else None
        self.task_names: set[str] = inner.task_names if inner else {self.task.name}
        top_k, min_score = self.task.resolve_options(config.top_k or 0, config.min_score)
        request = InferenceRequest(
            model_key=model.key,
            top_k=top_k,
            min_score=min_score,
            candidate_labels=config.candidate_labels or (),
            tile_size=config.tile_size,
            tile_overlap=config.tile_overlap,
        )
        if config.candidate_labels:
            self.task.resolve_request(request)
        self.default_request = resolve_tiling(model, request, config.top_k or 0)
        self._accepts_labels = "zero_shot" in self.task_names
        self._accepts_normalise = not self.task_names.isdisjoint(("zero_shot", "embedding"))

    def __repr__(self) -> str:
        return f"Step({self.config}, {self.model.key})"

    def create_request(self, request: InferenceRequest, is_first: bool) -> InferenceRequest:
        """Returns the step's options within the ensemble's `request`."""
        default = self.default_request
        labels = request.candidate_labels if self._accepts_labels else ()
        step_request = replace(
            request if is_first else default,
            call_id=request.call_id,
            model_key=default.model_key,
            priority=request.priority,
            deadline=request.deadline,
            candidate_labels=labels or default.candidate_labels,
            normalise=request.normalise if self._accepts_normalise else None,
        )
        return self.task.resolve_request(step_request)

    @property
    def max_row_count(self) -> int:
        return self.config.max_crops if self.config.parent else 1


class _StepWriter(NamedTuple):
    name: str
    parent_name: str | None
    is_ensemble: bool
    write: base.PredictionWriter


class EnsembleTask(base.Task[tuple[Step, ...]]):
    """A request's `top_k`, `min_score`, logits and tiling apply to the first step."""

    name = "ensemble"
    protocol_names = ()

    def __init__(self, steps: Sequence[Step]) -> None:
        """Each of `steps` must follow its parent."""
        self.steps, self._first = tuple(steps), steps[0]
        first_task = self._first.task
        signature = Signature((), first_task.signature.outputs)
        super().__init__(self.steps, signature, first_task.preprocess, first_task.labels)
        self.task_names = {name for step in steps for name in step.task_names}
        if any(step.task.raster_spec for step in steps):  # Admission then charges a row's size.
            self.raster_spec = TensorSpec(base.RASTER, "uint8", (-1, -1))

    def _select_outputs(self, outputs: Sequence[TensorSpec]) -> tuple[TensorSpec, ...]:
        return tuple(outputs)

    def _count_classes(self) -> None:
        return None

    def resolve_options(self, top_k: int, min_score: float | None) -> tuple[int, float]:
        config = self._first.config
        min_score = config.min_score if min_score is None else min_score
        return self._first.task.resolve_options(top_k or config.top_k or 0, min_score)

    def resolve_tiled_top_k(self, top_k: int) -> int:
        return resolve_tiled_top_k(self._first.task, top_k or self._first.config.top_k or 0)

    def resolve_request(self, request: InferenceRequest) -> InferenceRequest:
        if "zero_shot" not in self.task_names:
            base.reject_candidate_labels(request)
            if "embedding" not in self.task_names:
                base.reject_embedding_options(request)
        self.create_step_requests(request)
        return request

    def create_step_requests(self, request: InferenceRequest) -> tuple[InferenceRequest, ...]:
        """The front end and the device both derive them."""
        requests = []
        for step in self.steps:
            try:
                requests.append(step.create_request(request, step is self._first))
            except InvalidInputError as error:
                raise InvalidInputError(f"step {step.name}: {error}") from None
        return tuple(requests)

    def get_row_sizes(self, request: InferenceRequest) -> dict[str, int]:
        """Returns each step's bytes for one image that has the maximum number of crops."""
        sizes = {}
        for step, each in zip(self.steps, self.create_step_requests(request), strict=True):
            output_bytes = sum(step.task.get_row_sizes(each).values())
            row_bytes = SAMPLE_DTYPE.itemsize + max(output_bytes, _ENTRY_BYTES * each.top_k)
            sizes[f"step {step.name}"] = step.max_row_count * row_bytes
        return sizes

    def get_writer(self, request: InferenceRequest) -> base.PredictionWriter:
        writers = [
            _StepWriter(
                step.name,
                step.config.parent,
                step.task.name == self.name,
                step.task.get_writer(each),
            )
            for step, each in zip(self.steps, self.create_step_requests(request), strict=True)
        ]
        return functools.partial(_write_row, writers)

    def write_prediction(self, row: Mapping[str, bytes], prediction: pb.Prediction) -> None:
        self.get_writer(InferenceRequest())(row, prediction)

    def write_metadata(self, model: pb.Model) -> None:
        self._first.task.write_metadata(model)
        model.task = pb.TASK_ENSEMBLE
        del model.steps[:]  # Those of an inner ensemble.
        for step in self.steps:
            name, version, parent = step.config.model, step.model.version, step.config.parent
            model.steps.add(name=step.name, model=name, version=version, parent=parent)

    def _reject_network_call(self, *_: object, **__: object) -> NoReturn:
        raise NotImplementedError("an ensemble has no network")

    _get_result_specs = postprocess_cpu = create_gpu_postprocessor = _reject_network_call


def _write_row(
    writers: Sequence[_StepWriter], data: Mapping[str, bytes], prediction: pb.Prediction
) -> None:
    row, first_name = decode_row(data[base.RASTER]), writers[0].name
    messages: dict[str, list[pb.Prediction]] = {}  # For each row of each step.
    for name, parent_name, is_ensemble, write in writers:
        if (step := row.steps.get(name)) is None:
            continue
        if parent_name is None:
            messages[name] = [prediction.steps[name]]
        else:
            parents = messages[parent_name]
            messages[name] = [
                parents[row_index].detections[index].steps[name]
                for row_index, index in PARENT_INDEX.iter_unpack(step.parents)
            ]
        for outputs, message in zip(base.split_rows(step.outputs), messages[name], strict=True):
            write(outputs, message)
            if base.LOGITS in outputs:
                message.logits = outputs[base.LOGITS]
            if is_ensemble and message.crops_truncated:
                row.crops_truncated = True
    (first,) = messages[first_name]
    if first.steps:  # Those of an inner ensemble stay under the first step.
        first = pb.Prediction.FromString(first.SerializeToString())
        first.ClearField("steps")
    prediction.MergeFrom(first)
    prediction.crops_truncated = row.crops_truncated
