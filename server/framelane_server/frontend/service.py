"""The inference service that every API calls: it admits a request and collects its results."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Coroutine, Iterator, Mapping, Sequence
from typing import Any, cast

from msgspec.structs import replace

from framelane_server.common.config import MIB, Config
from framelane_server.common.errors import (
    FramelaneError,
    InvalidInputError,
    drop_traceback,
    get_status_name,
)
from framelane_server.common.request import DEFAULT_PRIORITY, InferenceRequest, copy_texts
from framelane_server.frames.layout import FrameSource, MemoryRange
from framelane_server.frontend import tensor_inputs
from framelane_server.frontend.admission import AdmissionController
from framelane_server.frontend.call import CallContext, RequestState
from framelane_server.frontend.control import ControlClient, ControlService, check_models_loaded
from framelane_server.frontend.stalls import StallTracker
from framelane_server.frontend.submitter import FrameInput, JobSubmitter, PreparedInput
from framelane_server.frontend.tensor_outputs import gather_outputs
from framelane_server.model import ImageModelInfo, ModelInfo
from framelane_server.scheduling.jobs import JobResult
from framelane_server.tasks.base import (
    LOGITS,
    NamedArrays,
    reject_embedding_options,
    reject_min_score,
)
from framelane_server.tasks.tile_options import (
    reject_tiled_logits,
    remove_default_tiling,
    resolve_tiling,
)
from framelane_server.tasks.zero_shot import ZeroShotTask
from framelane_server.telemetry.metrics import get_request_meter

_ENTRY_BYTES = 64  # Of a class or detection in a response, with its label.


class InferenceService:
    def __init__(self, config: Config, client: ControlClient) -> None:
        self.config, self.stalls = config, StallTracker()
        self.admission = AdmissionController(config, self.stalls)
        self.control = ControlService(config, client)
        self.get_model = self.control.find_model
        self.check_frame_count = self.admission.check_frame_count
        self._client = client
        self._submitter = JobSubmitter(config, client, self.admission)

    @property
    def is_ready(self) -> bool:
        return self._client.is_ready

    @property
    def is_serving(self) -> bool:
        """Whether a device is running. Unlike `is_ready`, it stays true while the server drains."""
        return self._client.is_serving

    @property
    def models(self) -> Mapping[str, Sequence[ModelInfo]]:
        """Each model's versions, in ascending order."""
        check_models_loaded(self._client)
        return {name: list(versions.values()) for name, versions in self._client.versions.items()}

    @contextlib.contextmanager
    def retain_model(self, model: ModelInfo) -> Iterator[None]:
        """Keeps `model` loaded, for a caller that awaits between finding and using it."""
        self._client.retain(model)
        try:
            yield
        finally:
            self._client.release(model)

    def create_request(
        self,
        context: CallContext,
        model: ModelInfo,
        *,
        top_k: int = 0,
        include_logits: bool = False,
        min_score: float | None = None,
        priority: int = 0,
        timeout: float = math.inf,
        candidate_labels: Sequence[str] = (),
        normalise: bool | None = None,
        tile_size: int | None = None,
        tile_overlap: float | None = None,
    ) -> InferenceRequest:
        """Validates a caller's options, and fills in their defaults."""
        context.model_name, context.id = model.name, context.id or self._client.allocate_id()
        if priority < 0:
            raise InvalidInputError(f"the priority is {priority}; the highest is 1")
        if isinstance(model, ImageModelInfo):
            options = model.task.resolve_options(top_k, min_score)
        else:
            reject_min_score(min_score)
            options = 0, 0.0
        deadline = min(context.deadline, time.monotonic() + timeout)
        priority = priority or DEFAULT_PRIORITY
        labels = copy_texts(candidate_labels, "candidate_labels") if candidate_labels else ()
        common = context.id, model.key, priority, deadline, ()
        request = InferenceRequest(
            *common, *options, include_logits, labels, normalise, tile_size, tile_overlap
        )
        if isinstance(model, ImageModelInfo):
            if model.tile_size or tile_size or tile_overlap is not None:
                request = resolve_tiling(model, request, top_k)
            return model.task.resolve_request(request)
        if tile_size:
            raise InvalidInputError(f"tile_size is for images, and {model.name} takes tensors")
        reject_embedding_options(request)
        return request

    def copy_request(
        self, context: CallContext, model: ModelInfo, request: InferenceRequest
    ) -> InferenceRequest:
        """Returns the options that `create_request` has validated for `model`, for a new call."""
        context.model_name, context.id = model.name, self._client.allocate_id()
        return replace(request, call_id=context.id, deadline=context.deadline)

    def infer_frames(
        self,
        context: CallContext,
        model: ImageModelInfo,
        request: InferenceRequest,
        frames: Sequence[FrameInput],
        memory_names: Sequence[str] = (),
    ) -> Coroutine[Any, Any, list[JobResult]]:
        """Returns one result for each of `frames`. A frame that is an error is its own result."""
        row_sizes = model.task.get_row_sizes(request)
        logit_bytes = row_sizes.get(LOGITS, 0)
        row_bytes = max(_ENTRY_BYTES * request.top_k + logit_bytes, sum(row_sizes.values()))
        if request.candidate_labels:
            row_bytes += sum(map(len, request.candidate_labels))
        return self._run_frames(context, model, request, frames, row_bytes, memory_names)

    async def embed_texts(
        self, context: CallContext, model: ModelInfo, texts: Sequence[str], normalise: bool | None
    ) -> list[bytes]:
        """Returns each text's float32 embedding."""
        if not (isinstance(model, ImageModelInfo) and isinstance(task := model.task, ZeroShotTask)):
            raise InvalidInputError(f"{model.name} embeds no texts: it is not a zero-shot model")
        texts, size = copy_texts(texts, "texts"), 4 * task.size
        request = self.create_request(context, model, normalise=normalise)
        if not texts:
            return []
        # A job with no samples is the scheduler's signal to embed the labels as they are.
        request, frames = replace(request, candidate_labels=texts), [PreparedInput(0, ())]
        (result,) = await self._run_frames(context, model, request, frames, size * len(texts), ())
        if isinstance(result, FramelaneError):
            raise type(result)(str(result))
        data = result["EMBEDDING"]
        return [data[start : start + size] for start in range(0, len(data), size)]

    async def infer_images(
        self,
        context: CallContext,
        model: ImageModelInfo,
        request: InferenceRequest,
        frames: Sequence[FrameInput],
        output_names: Sequence[str],
        memory_names: Sequence[str] = (),
    ) -> NamedArrays:
        """Returns tensors, by default the task's. One invalid frame fails the request."""
        columns = tensor_inputs.select_output_columns(model, output_names)
        if not frames:
            raise InvalidInputError("the request has no images")
        if any(column.source == LOGITS for column in columns):
            reject_tiled_logits(request)
            request = replace(request, include_logits=True)
        results = await self.infer_frames(context, model, request, frames, memory_names)
        rows, max_bytes = check_results(frames, results), self.config.max_queued_mib * MIB
        return gather_outputs(model.task, request, columns, rows, max_bytes)

    async def infer_tensors(
        self,
        context: CallContext,
        model: ModelInfo,
        request: InferenceRequest,
        inputs: Sequence[tensor_inputs.TensorInput],
        output_names: Sequence[str],
    ) -> NamedArrays:
        """Runs the network on its own inputs, and by default returns all its own outputs."""
        inputs, row_count = tensor_inputs.check_inputs(model, inputs)
        names = tuple(output_names or [spec.name for spec in model.outputs])
        memory_names = [each.data.name for each in inputs if isinstance(each.data, MemoryRange)]
        if memory_names:
            self.control.check_shared_memory_allowed()
        get_memory = self._client.get_memory
        if isinstance(model, ImageModelInfo):
            self.check_frame_count(row_count)
            request = remove_default_tiling(model, request)
            frames = tensor_inputs.prepare_image_inputs(model, inputs, row_count, get_memory)
            return await self.infer_images(context, model, request, frames, names, memory_names)
        output_bytes = row_count * tensor_inputs.estimate_row_bytes(model, names)
        frames = [tensor_inputs.prepare_tensor_input(inputs, row_count, get_memory)]
        request = replace(request, output_names=names)
        (result,) = await self._run_frames(
            context, model, request, frames, output_bytes, memory_names
        )
        if isinstance(result, FramelaneError):
            raise type(result)(str(result))  # Other jobs of its batch may share `result`.
        return cast(NamedArrays, result)

    async def _run_frames(
        self,
        context: CallContext,
        model: ModelInfo,
        request: InferenceRequest,
        frames: Sequence[FrameInput],
        row_bytes: int,
        memory_names: Sequence[str],
    ) -> list[JobResult]:
        """`row_bytes` is the size of the response for each frame or region."""
        if not frames:
            return []
        names = set(memory_names)
        row_count, byte_count = _measure_frames(frames, names)
        byte_count = max(byte_count, context.message_bytes) + row_count * row_bytes
        if names:
            self.control.check_shared_memory_allowed()
        try:
            reservation = self.admission.admit_request(
                context, model.name, request.priority, row_count, byte_count
            )
        except FramelaneError as error:
            meter = get_request_meter(model.name, model.version)
            meter.record_rejection(get_status_name(error), len(frames))
            raise
        count = len(frames)
        state = RequestState(
            self._client, model, request, count, reservation, self._complete_request
        )
        for name in names:
            with contextlib.suppress(FramelaneError):  # Only the frames that name it fail.
                state.get_memory(name)
        try:
            if submission := self._submitter.submit_frames(state, frames):
                await submission
            if len(state.results) < count:
                await state.create_waiter(count)
        except BaseException:
            state.cancel()
            raise
        if state.rejection:
            raise state.rejection
        return [state.results[index] for index in range(count)]

    def _complete_request(self, state: RequestState) -> None:
        self.admission.release(reservation := state.reservation)
        failures = []
        for result in state.results.values():
            if isinstance(result, FramelaneError):
                drop_traceback(result)
                failures.append(get_status_name(result))
        seconds = time.monotonic() - reservation.admission_time
        meter = get_request_meter(state.model.name, state.model.version)
        meter.record_response(seconds, state.frame_count, failures)


def check_results(frames: Sequence[FrameInput], results: list[JobResult]) -> list[dict[str, Any]]:
    """Returns `results`, or raises the first error among them."""
    for index, result in enumerate(results):
        if not isinstance(result, dict):
            noun = "row" if isinstance(frames[index], PreparedInput) else "image"
            raise type(result)(f"{noun} {index}: {result}")
    return results  # type: ignore[return-value]


def require_image_model(model: ModelInfo) -> ImageModelInfo:
    if not isinstance(model, ImageModelInfo):
        names = ", ".join(spec.name for spec in model.inputs)
        raise InvalidInputError(f"{model.name} takes no images, only its own tensors: {names}")
    return model


def _measure_frames(frames: Sequence[FrameInput], memory_names: set[str]) -> tuple[int, int]:
    """Returns the row count and the inline bytes. Adds registered memory to `memory_names`."""
    row_count, byte_count = len(frames), 0
    for frame in frames:
        if isinstance(frame, FrameSource):
            if frame.regions:
                row_count += len(frame.regions) - 1
            for buffer in frame.buffers:
                if isinstance(buffer, MemoryRange):
                    memory_names.add(buffer.name)
                else:
                    byte_count += buffer.nbytes
        elif isinstance(frame, PreparedInput):
            byte_count += sum(b.nbytes for _, b in frame.segments if isinstance(b, memoryview))
    return row_count, byte_count
