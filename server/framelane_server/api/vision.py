"""`framelane.v1.Vision`, the native API."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Sequence
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError, Message

from framelane_proto.v1 import vision_pb2 as pb
from framelane_server.api.file_requests import (
    StreamFile,
    split_infer_request,
    split_stream_request,
)
from framelane_server.api.parsing import MessageBytes, PayloadViews
from framelane_server.api.streaming import process_stream
from framelane_server.api.tracking import StreamTracker
from framelane_server.common.errors import (
    FramelaneError,
    InvalidInputError,
    RequestAbortedError,
    drop_traceback,
    get_status_code,
    sanitise_error,
)
from framelane_server.common.request import InferenceRequest
from framelane_server.frames.layout import (
    FLOAT_FORMATS,
    Buffer,
    FrameLayout,
    FrameSource,
    MemoryRange,
    PixelFormat,
    Region,
    check_image_size,
    compute_plane_layout,
)
from framelane_server.frames.preprocess import check_region_area, check_region_count, create_regions
from framelane_server.frontend.call import CallContext
from framelane_server.frontend.service import InferenceService, require_image_model
from framelane_server.frontend.tensor_inputs import TensorInput
from framelane_server.loaders.sources import MAX_VERSION
from framelane_server.model import ImageModelInfo, ModelInfo
from framelane_server.tasks.base import LOGITS, RASTER, split_rows
from framelane_server.telemetry.metrics import get_request_meter

_MAX_ENTRIES_PER_ITERATION = 2000  # Writing them takes up to about two milliseconds.
_RASTER_BYTES_PER_ENTRY = 2048
_MIN_PAYLOAD_FRACTION = 0.9  # Below it, a streamed frame is copied out of its message.
_MAX_CACHED_OPTIONS = 1024
_MAX_PLANES = 3
_MAX_DIMENSIONS = 64


class _StreamFrame(NamedTuple):
    id: int
    image: FrameSource | FramelaneError

    def count_bytes(self) -> int:
        buffers = self.image.buffers if isinstance(self.image, FrameSource) else ()
        return sum(buffer.nbytes for buffer in buffers if isinstance(buffer, memoryview))


class _SharedOptions:
    """The fields of an `InferRequest` other than its images, shared by all calls that have them."""

    def __init__(self, data: bytes) -> None:
        self.message = pb.InferRequest.FromString(data)
        self.model_name, self.version = self.message.model, self.message.version
        self.model: weakref.ref[ModelInfo] | None = None  # The model that `request` is valid for.
        self.request = InferenceRequest()


type _ParsedInferRequest = (
    tuple[_SharedOptions, list[FrameSource]] | tuple[pb.InferRequest, PayloadViews]
)
type _ParsedStreamRequest = tuple[pb.StreamRequest, PayloadViews | list[StreamFile]]

_get_shared_options = functools.lru_cache(_MAX_CACHED_OPTIONS)(_SharedOptions)
_get_stream_options = functools.lru_cache(_MAX_CACHED_OPTIONS)(pb.StreamRequest.FromString)


class VisionService:
    def __init__(self, service: InferenceService) -> None:
        self._service, self._control = service, service.control
        self.parsers = {
            "Infer": _parse_infer_request,
            "InferStream": _parse_stream_request,
            "InferTensors": functools.partial(_parse_message, pb.TensorRequest),
        }

    async def Infer(self, parsed: _ParsedInferRequest, context: CallContext) -> pb.InferResponse:
        sources: Sequence[FrameSource | FramelaneError]
        if isinstance(parsed[0], _SharedOptions):
            options, sources = parsed
            model, request = self._copy_request(options, context)
            self._service.check_frame_count(len(sources))
        else:
            model, request = self.create_request(parsed[0], context)
            sources = self._parse_images(*parsed)
        results = await self._service.infer_frames(context, model, request, sources)
        response = pb.InferResponse(version=model.version)
        await write_results(response.results.add, model, request, results)
        return response

    async def InferStream(
        self, messages: AsyncIterator[_ParsedStreamRequest], context: CallContext
    ) -> AsyncGenerator[pb.StreamResponse]:
        if (first := await anext(messages, None)) is None:
            return
        # A copy of the first message's options, which does not keep its image in memory.
        resolved = self.create_request(first[0], context)
        model_name, version = resolved[0].name, first[0].version
        options = pb.InferRequest(
            model=model_name,
            version=version,
            priority=first[0].priority,
            outputs=first[0].outputs,
        )
        options.DiscardUnknownFields()
        drop_stale, group_responses = first[0].drop_stale, first[0].group_responses
        tracker = StreamTracker(resolved[0], first[0].first_track_id) if first[0].track else None
        first_frames = self._parse_stream_frames(*first)
        del first

        async def read_frames() -> AsyncIterator[_StreamFrame]:
            frames = first_frames
            while True:
                for frame in frames:
                    yield frame
                    del frame  # An idle stream would otherwise retain its last message.
                if (message := await anext(messages, None)) is None:
                    return
                frames = self._parse_stream_frames(*message)
                del message

        async def run_frame(frame: _StreamFrame) -> pb.StreamResponse:
            nonlocal resolved
            response = pb.StreamResponse(id=frame.id)
            try:
                # The model is looked up for each frame, so that the stream follows new versions.
                if self._service.get_model(model_name, version) is not resolved[0]:
                    resolved = self.create_request(options, context)
                model, request = resolved
                results = await self._service.infer_frames(context, model, request, [frame.image])
                response.version = model.version
                await write_results(lambda: response.result, model, request, results)
            except Exception as raised:
                drop_traceback(error := sanitise_error(raised))
                write_error(response.result, error)
            return response

        def drop_frame(frame: _StreamFrame) -> pb.StreamResponse:
            with contextlib.suppress(FramelaneError):  # An unloaded version has no series.
                model = self._service.get_model(model_name, version)
                get_request_meter(model.name, model.version).record_rejection("ABORTED")
            response = pb.StreamResponse(id=frame.id, dropped=True)
            error = RequestAbortedError("dropped: a newer frame came before this one ran")
            write_error(response.result, error)
            return response

        responses = process_stream(
            self._service,
            context,
            read_frames(),
            run_frame,
            _StreamFrame.count_bytes,
            drop_frame if drop_stale else None,
            (lambda group: pb.StreamResponse(responses=group)) if group_responses else None,
        )
        async with contextlib.aclosing(responses):
            async for response in responses:
                if tracker:
                    tracker.track_responses(response.responses or (response,))
                yield response

    async def InferTensors(
        self, parsed: tuple[pb.TensorRequest, PayloadViews], context: CallContext
    ) -> pb.TensorResponse:
        message, payloads = parsed
        model = self._service.get_model(message.model, message.version)
        request = self._service.create_request(context, model, priority=message.priority)
        # One more input than the model has is enough for validation to name the error.
        inputs = [
            TensorInput(
                t.name, t.dtype, tuple(t.shape[:_MAX_DIMENSIONS]), payloads.get_view(t.data)
            )
            for t in message.inputs[: len(model.inputs) + 1]
        ]
        arrays = await self._service.infer_tensors(context, model, request, inputs, message.outputs)
        response = pb.TensorResponse(version=model.version)
        for name, array in arrays.items():
            dtype, data = array.dtype.name, array.tobytes()
            response.outputs.add(name=name, dtype=dtype, shape=array.shape, data=data)
        return response

    async def EmbedTexts(
        self, message: pb.EmbedTextsRequest, context: CallContext
    ) -> pb.EmbedTextsResponse:
        model = self._service.get_model(message.model, message.version)
        normalise = message.normalise if message.HasField("normalise") else None
        embeddings = await self._service.embed_texts(context, model, message.texts, normalise)
        return pb.EmbedTextsResponse(embeddings=embeddings, version=model.version)

    async def ListModels(self, _: pb.ListModelsRequest, __: CallContext) -> pb.ListModelsResponse:
        response = pb.ListModelsResponse()
        for error in self._control.get_load_errors():
            # The message names a version that is out of range.
            version = error.version if (error.version or 0) <= MAX_VERSION else 0
            response.load_errors.add(name=error.name, version=version, message=error.message)
        response.models.extend(map(_describe_model, self._service.models.values()))
        return response

    async def RegisterMemory(
        self, message: pb.RegisterMemoryRequest, _: CallContext
    ) -> pb.RegisterMemoryResponse:
        source = message.cuda_ipc_handle or message.system_key
        await self._control.register_memory(message.name, source, message.offset, message.size)
        return pb.RegisterMemoryResponse()

    async def UnregisterMemory(
        self, message: pb.UnregisterMemoryRequest, _: CallContext
    ) -> pb.UnregisterMemoryResponse:
        await self._control.unregister_memory(message.name)
        return pb.UnregisterMemoryResponse()

    def create_request(
        self, message: pb.InferRequest | pb.StreamRequest | pb.VideoOptions, context: CallContext
    ) -> tuple[ImageModelInfo, InferenceRequest]:
        model = require_image_model(self._service.get_model(message.model, message.version))
        outputs = message.outputs
        return model, self._service.create_request(
            context,
            model,
            top_k=outputs.top_k,
            include_logits=outputs.logits,
            min_score=outputs.min_score if outputs.HasField("min_score") else None,
            priority=message.priority,
            candidate_labels=outputs.candidate_labels,
            normalise=outputs.normalise if outputs.HasField("normalise") else None,
            tile_size=outputs.tile_size if outputs.HasField("tile_size") else None,
            tile_overlap=outputs.tile_overlap if outputs.HasField("tile_overlap") else None,
        )

    def _copy_request(
        self, options: _SharedOptions, context: CallContext
    ) -> tuple[ImageModelInfo, InferenceRequest]:
        """Validates `options` once for each model that they resolve to."""
        model = self._service.get_model(options.model_name, options.version)
        if options.model is None or options.model() is not model:
            model, options.request = self.create_request(options.message, context)
            options.model = weakref.ref(model)
            return model, options.request
        request = self._service.copy_request(context, model, options.request)
        return model, request  # type: ignore[return-value]

    def _parse_images(
        self, message: pb.InferRequest, payloads: PayloadViews
    ) -> list[FrameSource | FramelaneError]:
        self._service.check_frame_count(len(message.images))
        sources, region_count = [], 0
        for image in message.images:
            sources.append(source := self._parse_image(image, payloads))
            if isinstance(source, FrameSource) and source.regions:
                self._service.check_frame_count(region_count := region_count + len(source.regions))
        return sources

    def _parse_stream_frames(
        self, message: pb.StreamRequest, payloads: PayloadViews | list[StreamFile]
    ) -> Iterator[_StreamFrame]:
        if isinstance(payloads, PayloadViews):
            for frame in message.frames or (message,):
                yield self._parse_stream_frame(frame, payloads)
            return
        for frame_id, file in payloads:
            if len(file) < _MIN_PAYLOAD_FRACTION * memoryview(file.obj).nbytes:
                file = memoryview(bytes(file))  # As in `_parse_stream_frame`.
            yield _StreamFrame(frame_id, FrameSource((file,)))

    def _parse_stream_frame(
        self, message: pb.StreamRequest | pb.StreamFrame, payloads: PayloadViews
    ) -> _StreamFrame:
        image = self._parse_image(message.image, payloads)
        frame, min_bytes = (
            _StreamFrame(message.id, image),
            _MIN_PAYLOAD_FRACTION * payloads.message_bytes,
        )
        if isinstance(image, FrameSource) and frame.count_bytes() < min_bytes:
            # A view retains all of its message, and a streamed frame is charged only for itself.
            copies = (
                memoryview(bytes(b)) if isinstance(b, memoryview) else b for b in image.buffers
            )
            return frame._replace(image=image._replace(buffers=tuple(copies)))
        return frame

    def _parse_image(self, image: pb.Image, payloads: PayloadViews) -> FrameSource | FramelaneError:
        try:
            regions = self._parse_regions(image.regions) if image.regions else ()
            if encoded := image.encoded:
                return FrameSource((payloads.get_view(encoded),), None, regions)
            if image.HasField("raw"):
                return FrameSource(*self._parse_raw_frame(image.raw, payloads), regions)
            if image.HasField("encoded_in_memory"):
                return FrameSource((self._parse_range(image.encoded_in_memory),), None, regions)
            raise InvalidInputError("the file is empty")
        except FramelaneError as error:
            drop_traceback(error)
            return error

    def _parse_regions(self, messages: Sequence[pb.Region]) -> tuple[Region, ...]:
        check_region_count(len(messages))
        regions = create_regions((r.x, r.y, r.width, r.height, r.clip) for r in messages)
        check_region_area(regions, self._service.config.max_pixels)
        return regions

    def _parse_raw_frame(
        self, raw: pb.RawFrame, payloads: PayloadViews
    ) -> tuple[tuple[Buffer, ...], FrameLayout]:
        if not min(PixelFormat) <= raw.format <= max(PixelFormat):
            raise InvalidInputError(f"the frame's pixel format, {raw.format}, is unset or unknown")
        if raw.matrix not in (pb.COLOUR_MATRIX_BT601, pb.COLOUR_MATRIX_BT709):
            raise InvalidInputError(f"the frame's colour matrix, {raw.matrix}, is unknown")
        if len(raw.planes) > _MAX_PLANES:
            raise InvalidInputError(f"a frame has at most 3 planes, not {len(raw.planes)}")
        pixel_format = PixelFormat(raw.format)
        check_image_size(raw.width, raw.height, self._service.config.max_pixels)
        buffers = tuple(
            self._parse_range(p.memory) if p.HasField("memory") else payloads.get_view(p.data)
            for p in raw.planes
        )
        sizes, pitches = [b.nbytes for b in buffers], [plane.pitch for plane in raw.planes]
        return buffers, FrameLayout(
            pixel_format,
            raw.width,
            raw.height,
            *compute_plane_layout(pixel_format, raw.width, raw.height, sizes, pitches),
            bt709=raw.matrix == pb.COLOUR_MATRIX_BT709,
            full_range=raw.full_range,
            white_level=raw.white_level if pixel_format in FLOAT_FORMATS else 255.0,
        )

    def _parse_range(self, memory: pb.MemoryRange) -> MemoryRange:
        self._control.check_shared_memory_allowed()
        return MemoryRange(memory.name, memory.offset, memory.size)


def _parse_infer_request(data: MessageBytes) -> _ParsedInferRequest:
    try:
        if split := split_infer_request(data):
            return _get_shared_options(split[0]), split[1]
    except (DecodeError, IndexError):
        pass  # protobuf decides: it accepts groups, for example.
    return _parse_message(pb.InferRequest, data)


def _parse_stream_request(data: MessageBytes) -> _ParsedStreamRequest:
    try:
        if split := split_stream_request(data):
            return _get_stream_options(split[0]), split[1]
    except (DecodeError, IndexError):
        pass
    return _parse_message(pb.StreamRequest, data)


def _parse_message[T: Message](message_type: type[T], data: MessageBytes) -> tuple[T, PayloadViews]:
    payloads = PayloadViews(data, message_type.DESCRIPTOR)
    return message_type.FromString(payloads.stripped_message), payloads


def write_error(message: pb.Result, error: FramelaneError) -> None:
    message.error.code = get_status_code(error).value[0]
    message.error.message = str(error)


async def write_results(
    add_message: Callable[[], pb.Result],
    model: ImageModelInfo,
    request: InferenceRequest,
    results: Sequence[Any],
) -> None:
    """Writes each of an image model's `results` to a message from `add_message`."""
    write_prediction, entry_count = model.task.get_writer(request), 0
    for result in results:
        message = add_message()
        if isinstance(result, FramelaneError):
            write_error(message, result)
            continue
        for row in split_rows(result):
            write_prediction(row, prediction := message.predictions.add())
            if request.include_logits:
                prediction.logits = row[LOGITS]
            if RASTER in row:
                entry_count += len(row[RASTER]) // _RASTER_BYTES_PER_ENTRY
            if (entry_count := entry_count + request.top_k + 1) > _MAX_ENTRIES_PER_ITERATION:
                entry_count = 0
                await asyncio.sleep(0)


def _describe_model(versions: Sequence[ModelInfo]) -> pb.Model:
    model = versions[-1]
    message = pb.Model(
        name=model.name,
        task=pb.TASK_TENSORS,
        versions=[each.version for each in versions],
        inputs=[pb.Tensor(name=n, dtype=dtype, shape=shape) for n, dtype, shape in model.inputs],
        outputs=[pb.Tensor(name=n, dtype=dtype, shape=shape) for n, dtype, shape in model.outputs],
    )
    if isinstance(model, ImageModelInfo):
        message.width, message.height = model.preprocess.width, model.preprocess.height
        message.class_count = len(model.labels)
        model.task.write_metadata(message)
    return message
