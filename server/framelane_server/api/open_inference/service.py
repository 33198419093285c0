"""The protocol's RPC handlers, which serve both gRPC and REST."""

from __future__ import annotations

import contextlib
import importlib.metadata
from collections.abc import AsyncGenerator, AsyncIterator
from operator import attrgetter
from typing import NoReturn

from framelane_proto.inference import inference_pb2 as pb
from framelane_server.api.open_inference import inference, metadata
from framelane_server.api.open_inference.templates import TemplateCache
from framelane_server.api.streaming import process_stream
from framelane_server.common.errors import (
    FramelaneError,
    InvalidInputError,
    NotFoundError,
    UnsupportedError,
    drop_traceback,
    quote_text,
    sanitise_error,
)
from framelane_server.frontend.call import CallContext
from framelane_server.frontend.service import InferenceService
from framelane_server.ipc.shared_memory import RegisteredMemory
from framelane_server.telemetry.statistics import VersionStatistics

_EXTENSIONS = (
    "binary_tensor_data",
    "classification",
    "cuda_shared_memory",
    "model_configuration",
    "model_repository",
    "parameters",
    "schedule_policy",
    "statistics",
    "system_shared_memory",
)
_get_byte_count = attrgetter("byte_count")


class OpenInferenceService:
    def __init__(self, service: InferenceService) -> None:
        self._service, self._control = service, service.control
        templates = TemplateCache(service)
        self.ModelInfer = templates.run_request
        self.parsers = {
            "ModelInfer": templates.parse_request,
            "ModelStreamInfer": inference.parse_infer_request,
        }

    async def ServerLive(self, _request: object, _context: CallContext) -> pb.ServerLiveResponse:
        return pb.ServerLiveResponse(live=True)

    async def ServerReady(self, _request: object, _context: CallContext) -> pb.ServerReadyResponse:
        return pb.ServerReadyResponse(ready=self._service.is_ready)

    async def ServerMetadata(
        self, _request: object, _context: CallContext
    ) -> pb.ServerMetadataResponse:
        version = importlib.metadata.version("framelane")
        return pb.ServerMetadataResponse(name="framelane", version=version, extensions=_EXTENSIONS)

    async def ModelReady(
        self, request: pb.ModelReadyRequest, _context: CallContext
    ) -> pb.ModelReadyResponse:
        try:
            metadata.find_model(self._service, request.name, request.version)
        except FramelaneError:
            return pb.ModelReadyResponse(ready=False)
        return pb.ModelReadyResponse(ready=self._service.is_serving)

    async def ModelMetadata(
        self, request: pb.ModelMetadataRequest, _context: CallContext
    ) -> pb.ModelMetadataResponse:
        versions = metadata.find_versions(self._service, request.name, request.version)
        return metadata.build_model_metadata(versions)

    async def ModelConfig(
        self, request: pb.ModelConfigRequest, _context: CallContext
    ) -> pb.ModelConfigResponse:
        model = metadata.find_model(self._service, request.name, request.version)
        config = metadata.build_model_config(model, self._service.config.max_queued_frames)
        return pb.ModelConfigResponse(config=config)

    async def ModelStatistics(
        self, request: pb.ModelStatisticsRequest, _context: CallContext
    ) -> pb.ModelStatisticsResponse:
        if request.name:
            try:
                models = metadata.find_versions(self._service, request.name, request.version)
            except NotFoundError as error:
                raise InvalidInputError(str(error)) from None  # Triton's status for this call.
        else:
            models = [info for _, infos in sorted(self._service.models.items()) for info in infos]
        totals, response = await self._control.get_statistics(), pb.ModelStatisticsResponse()
        for model in models:
            statistics = totals.get((model.name, model.version), VersionStatistics())
            response.model_stats.append(metadata.build_model_statistics(model, statistics))
        return response

    def ModelStreamInfer(
        self, requests: AsyncIterator[inference.ParsedInferRequest], context: CallContext
    ) -> AsyncGenerator[pb.ModelStreamInferResponse]:
        async def run_request(parsed: inference.ParsedInferRequest) -> pb.ModelStreamInferResponse:
            try:
                response = await inference.run_inference(self._service, parsed, context)
            except Exception as raised:
                error = sanitise_error(raised)
                drop_traceback(error)
                failed = pb.ModelInferResponse(id=parsed.request.id)
                return pb.ModelStreamInferResponse(error_message=str(error), infer_response=failed)
            response.parameters["triton_final_response"].bool_param = True
            return pb.ModelStreamInferResponse(infer_response=response)

        return process_stream(self._service, context, requests, run_request, _get_byte_count)

    async def RepositoryIndex(
        self, request: pb.RepositoryIndexRequest, _context: CallContext
    ) -> pb.RepositoryIndexResponse:
        _check_repository(request.repository_name)
        response = pb.RepositoryIndexResponse()
        for name, version, state, reason in await self._control.list_model_states():
            if state == "READY" or not request.ready:
                number = "" if version is None else str(version)
                response.models.add(name=name, version=number, state=state, reason=reason)
        return response

    async def RepositoryModelLoad(
        self, request: pb.RepositoryModelLoadRequest, _context: CallContext
    ) -> pb.RepositoryModelLoadResponse:
        _check_repository(request.repository_name)
        if request.parameters:
            raise UnsupportedError(
                f"the parameter {quote_text(min(request.parameters))} is not supported: "
                "a model's settings and files come only from the repository"
            )
        await self._control.load_model(request.model_name)
        return pb.RepositoryModelLoadResponse()

    async def RepositoryModelUnload(
        self, request: pb.RepositoryModelUnloadRequest, _context: CallContext
    ) -> pb.RepositoryModelUnloadResponse:
        _check_repository(request.repository_name)
        await self._control.unload_model(request.model_name)
        return pb.RepositoryModelUnloadResponse()

    async def SystemSharedMemoryRegister(
        self, request: pb.SystemSharedMemoryRegisterRequest, _context: CallContext
    ) -> pb.SystemSharedMemoryRegisterResponse:
        await self._control.register_memory(
            request.name, request.key, request.offset, request.byte_size
        )
        return pb.SystemSharedMemoryRegisterResponse()

    async def SystemSharedMemoryStatus(
        self, request: pb.SystemSharedMemoryStatusRequest, _context: CallContext
    ) -> pb.SystemSharedMemoryStatusResponse:
        response = pb.SystemSharedMemoryStatusResponse()
        for memory in await self._list_memories(request.name, on_gpu=False):
            region = response.regions[memory.name]
            region.name, region.key = memory.name, memory.shm_key or ""
            region.offset, region.byte_size = memory.offset, memory.size
        return response

    async def SystemSharedMemoryUnregister(
        self, request: pb.SystemSharedMemoryUnregisterRequest, _context: CallContext
    ) -> pb.SystemSharedMemoryUnregisterResponse:
        await self._unregister_memory(request.name, on_gpu=False)
        return pb.SystemSharedMemoryUnregisterResponse()

    async def CudaSharedMemoryRegister(
        self, request: pb.CudaSharedMemoryRegisterRequest, _context: CallContext
    ) -> pb.CudaSharedMemoryRegisterResponse:
        await self._control.register_memory(
            request.name, request.raw_handle, 0, request.byte_size, request.device_id
        )
        return pb.CudaSharedMemoryRegisterResponse()

    async def CudaSharedMemoryStatus(
        self, request: pb.CudaSharedMemoryStatusRequest, _context: CallContext
    ) -> pb.CudaSharedMemoryStatusResponse:
        response = pb.CudaSharedMemoryStatusResponse()
        for memory in await self._list_memories(request.name, on_gpu=True):
            region = response.regions[memory.name]
            region.name, region.byte_size = memory.name, memory.size
            region.device_id = memory.gpu or 0
        return response

    async def CudaSharedMemoryUnregister(
        self, request: pb.CudaSharedMemoryUnregisterRequest, _context: CallContext
    ) -> pb.CudaSharedMemoryUnregisterResponse:
        await self._unregister_memory(request.name, on_gpu=True)
        return pb.CudaSharedMemoryUnregisterResponse()

    async def TraceSetting(self, _request: object, _context: CallContext) -> NoReturn:
        raise UnsupportedError("tracing is set at start-up, with --otlp-endpoint")

    async def LogSettings(self, _request: object, _context: CallContext) -> NoReturn:
        raise UnsupportedError("logging is set at start-up, with --log-level and --log-format")

    async def _list_memories(self, name: str, on_gpu: bool) -> list[RegisteredMemory]:
        """Returns the CUDA or system region called `name`, or all of them if it is empty."""
        memories = [
            memory
            for memory in await self._control.list_memories()
            if (memory.gpu is not None) == on_gpu and name in ("", memory.name)
        ]
        if name and not memories:
            kind = "CUDA" if on_gpu else "system"
            raise NotFoundError(f"no {kind} memory is registered as {quote_text(name)}")
        return memories

    async def _unregister_memory(self, name: str, on_gpu: bool) -> None:
        if not name:
            await self._control.unregister_all_memory(on_gpu)
            return
        # Triton's clients unregister a region without checking that it exists.
        with contextlib.suppress(NotFoundError):
            await self._list_memories(name, on_gpu)
            await self._control.unregister_memory(name)


def _check_repository(name: str) -> None:
    if name:
        raise UnsupportedError(f"repository_name must be empty, got {quote_text(name)}")
