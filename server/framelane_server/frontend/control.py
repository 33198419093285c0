"""A front end's view of the control plane: replicated state, and the calls that change it."""

from __future__ import annotations

import asyncio
import itertools
import socket
from collections.abc import Callable, Collection, Sequence
from typing import Protocol

from framelane_server.common.concurrency import log_exceptions
from framelane_server.common.config import MIB, Config
from framelane_server.common.errors import (
    FramelaneError,
    InvalidInputError,
    NotFoundError,
    PermissionDeniedError,
    UnavailableError,
    quote_text,
)
from framelane_server.frames.layout import MemoryRange
from framelane_server.frontend.router import Router
from framelane_server.ipc import control_messages as messages
from framelane_server.ipc.channel import Channel, Handlers
from framelane_server.ipc.connections import ReceiveConnections
from framelane_server.ipc.inference_messages import ReadMemory, WriteMemory, decode_model_info
from framelane_server.ipc.shared_memory import RegisteredMemory, create_unknown_memory_error
from framelane_server.model import ModelInfo
from framelane_server.telemetry.retention import retain_series
from framelane_server.telemetry.statistics import VersionStatistics

_MAX_INLINE_COPY_BYTES = MIB  # A larger copy runs in a thread.


class FrontendLifecycle(Protocol):
    async def start(self) -> None:
        """Returns once the servers are listening."""

    def receive_connections(self, distributor: socket.socket) -> None:
        """Serves the gRPC connections that the supervisor sends over `distributor`."""

    async def monitor_servers(self) -> None:
        """Raises if a server fails."""

    async def stop(self) -> None:
        """Returns once the accepted calls have finished."""


class ControlClient:
    """Handles the supervisor's messages, and holds the state that they replicate."""

    def __init__(
        self,
        spec: messages.FrontendWorkerSpec,
        worker_id: int,
        sockets: messages.WorkerSockets,
        create_lifecycle: Callable[[messages.FrontendWorkerSpec, ControlClient], FrontendLifecycle],
    ) -> None:
        self._sockets = sockets
        self._router = router = Router(spec.ring, spec.index)
        self.ring, self.active_routes = router.ring, router.active_routes
        self.frontend_index = spec.index
        self.submit_job, self.cancel_jobs = router.submit_job, router.cancel_jobs
        self.flush_jobs = router.flush_jobs
        self.count_other_frontends_jobs = router.count_other_frontends_jobs
        self.allocate_id = itertools.count(worker_id << messages.JOB_COUNTER_BITS).__next__
        self.status = messages.RepositoryStatus()
        self.is_draining = False
        self.models: dict[str, ModelInfo] = {}  # The newest version of each.
        self.versions: dict[str, dict[int, ModelInfo]] = {}  # Ascending.
        self.reloading_models: frozenset[str] = frozenset()  # Lost when a device restarted.
        self.memories: dict[str, RegisteredMemory] = {}
        self._decoded_infos: dict[bytes, ModelInfo] = {}  # So that each task is built once.
        self._reference_counts: dict[str | int, int] = {}  # By model key or memory key.
        self._released_event = asyncio.Event()
        self._listeners: list[Callable[[], None]] = []
        self.lifecycle = create_lifecycle(spec, self)
        handlers: Handlers = {
            messages.Start: self.lifecycle.start,
            ReceiveConnections: lambda: self.lifecycle.receive_connections(
                sockets.receive_socket()
            ),
            messages.Monitor: self.lifecycle.monitor_servers,
            messages.Stop: self.lifecycle.stop,
            messages.Ping: lambda: None,
            messages.Drain: self._start_draining,
            messages.AttachPeer: self._attach_device,
            messages.DeactivateDevice: self._deactivate_device,
            messages.DetachPeer: router.remove_device,
            messages.RetainSeries: retain_series,
            messages.SetModels: self._set_models,
            messages.SetStatus: self._set_status,
            messages.SetMemories: self._set_memories,
            messages.FindMemoriesInUse: self._find_retained_keys,
        }
        self.supervisor_channel = Channel(handlers, sockets.channel_socket)

    @property
    def is_serving(self) -> bool:
        return bool(self._router.active_routes)

    @property
    def is_loaded(self) -> bool:
        """False while no model is served and some are still loading."""
        return bool(self.models) or (self.status.started and not self.reloading_models)

    @property
    def is_ready(self) -> bool:
        return self.status.started and self.is_loaded and self.is_serving and not self.is_draining

    def add_change_listener(self, listener: Callable[[], None]) -> None:
        """`listener` runs when `is_ready`, `is_serving` or the models may have changed."""
        self._listeners.append(listener)

    def retain(self, item: ModelInfo | RegisteredMemory) -> None:
        """Keeps `item`, looked up in this loop iteration, loaded or mapped until `release`."""
        key = item.key
        self._reference_counts[key] = self._reference_counts.get(key, 0) + 1

    def release(self, item: ModelInfo | RegisteredMemory) -> None:
        key = item.key
        self._reference_counts[key] -= 1
        if not self._reference_counts[key]:
            del self._reference_counts[key]
            self._released_event.set()

    def get_memory(self, name: str) -> RegisteredMemory:
        if name not in self.memories:
            raise create_unknown_memory_error(name)
        if self.memories[name].is_lost:
            raise InvalidInputError(
                f"the memory {quote_text(name)} was lost when the device restarted; "
                "register it again"
            )
        return self.memories[name]

    async def read_memory(self, memory_range: MemoryRange) -> bytes:
        memory = self.get_memory(memory_range.name)
        start = memory.resolve_range(memory_range)
        if memory.device_worker_id is not None:
            channel = self._router.get_channel(memory.device_worker_id)
            reply = channel.call(ReadMemory(start, memory_range.nbytes))
            return await self._retain_until_done(memory, reply)
        data = bytearray(memory_range.nbytes)
        await self._run_copy(memory, memory.read_range, memory_range, memoryview(data))
        return bytes(data)

    async def write_memory(self, memory_range: MemoryRange, data: bytes | memoryview) -> None:
        """Writes `data` at the start of `memory_range`."""
        memory, view = self.get_memory(memory_range.name), memoryview(data).cast("B")
        start = memory.resolve_range(memory_range)
        if len(view) > memory_range.nbytes:
            raise InvalidInputError(
                f"{len(view)} bytes do not fit in the range of {memory_range.nbytes} bytes "
                f"in the memory {quote_text(memory.name)}"
            )
        if memory.device_worker_id is not None:
            channel = self._router.get_channel(memory.device_worker_id)
            await self._retain_until_done(memory, channel.call(WriteMemory(start, bytes(view))))
        else:
            await self._run_copy(memory, memory.write_range, memory_range, view)

    async def _run_copy(
        self,
        memory: RegisteredMemory,
        copy: Callable[[MemoryRange, memoryview], None],
        memory_range: MemoryRange,
        view: memoryview,
    ) -> None:
        if len(view) <= _MAX_INLINE_COPY_BYTES:
            copy(memory_range, view)
        else:
            future = asyncio.get_running_loop().run_in_executor(None, copy, memory_range, view)
            await self._retain_until_done(memory, future)

    async def _retain_until_done[T](self, memory: RegisteredMemory, future: asyncio.Future[T]) -> T:
        """Retains `memory` until `future` completes, even if the caller is cancelled."""
        self.retain(memory)
        future.add_done_callback(lambda _: self.release(memory))
        return await asyncio.shield(future)

    def _start_draining(self) -> None:
        self.is_draining = True
        self._notify_listeners()

    def _attach_device(self, worker_id: int, index: int) -> None:
        self._router.add_device(worker_id, index, self._sockets.receive_socket())
        self._notify_listeners()

    def _deactivate_device(self, worker_id: int) -> None:
        self._router.active_routes.pop(worker_id, None)
        self._notify_listeners()

    def _set_status(self, status: messages.RepositoryStatus) -> None:
        self.status = status
        self._notify_listeners()

    async def _set_models(self, infos: Sequence[bytes], reloading_models: frozenset[str]) -> None:
        """Returns once no call uses a model that is absent from `infos`."""
        cached = self._decoded_infos
        self._decoded_infos = {data: cached.get(data) or decode_model_info(data) for data in infos}
        models = self._decoded_infos.values()
        self.reloading_models = reloading_models
        self.versions = {model.name: {} for model in models}
        for model in sorted(models, key=lambda model: model.version):
            self.versions[model.name][model.version] = model
        self.models = {name: versions[max(versions)] for name, versions in self.versions.items()}
        self._notify_listeners()
        retained_keys = {key for key in self._reference_counts if isinstance(key, str)}
        await self._wait_until_released(retained_keys - {model.key for model in models})

    async def _set_memories(self, memories: Sequence[RegisteredMemory]) -> None:
        """Returns once no call uses memory that is absent from `memories`."""
        self.memories = {memory.name: memory for memory in memories}
        retained_keys = {key for key in self._reference_counts if isinstance(key, int)}
        await self._wait_until_released(retained_keys - {memory.key for memory in memories})

    def _find_retained_keys(self, keys: Collection[str | int]) -> list[str | int]:
        return [key for key in keys if key in self._reference_counts]

    async def _wait_until_released(self, keys: Collection[str | int]) -> None:
        while self._find_retained_keys(keys):
            self._released_event.clear()
            await self._released_event.wait()

    def _notify_listeners(self) -> None:
        for listener in self._listeners:
            with log_exceptions("A listener for model and readiness changes"):
                listener()


def check_models_loaded(client: ControlClient) -> None:
    if not client.is_loaded:
        raise _create_loading_error(client)


def _create_loading_error(client: ControlClient) -> UnavailableError:
    names = ", ".join(sorted({name for name, _ in client.status.loading} | client.reloading_models))
    return UnavailableError(f"the server is still loading {names or 'its models'}; retry")


class ControlService:
    """The API calls that query or change the whole server, each guarded by its flag."""

    def __init__(self, config: Config, client: ControlClient) -> None:
        self._config, self._client = config, client

    def find_model(self, name: str, version: int = 0) -> ModelInfo:
        """An empty `name` selects the only model, and `version` 0 the newest version."""
        client = self._client
        name = name or self._get_default_name()
        model = client.versions.get(name, {}).get(version) if version else client.models.get(name)
        if model is None:
            raise self._create_lookup_error(name, version)
        return model

    def get_load_errors(self) -> Sequence[messages.LoadError]:
        self._check_started()
        return self._client.status.load_errors

    def check_shared_memory_allowed(self) -> None:
        if not self._config.allow_shared_memory:
            raise PermissionDeniedError("the server was started without --allow-shared-memory")
        check_models_loaded(self._client)

    async def register_memory(
        self, name: str, source: str | bytes, offset: int, size: int, gpu: int | None = None
    ) -> None:
        """`source` is a key for `shm_open`, or a CUDA IPC handle."""
        self.check_shared_memory_allowed()
        message = messages.RegisterMemory(name, source, offset, size, gpu)
        await self._client.supervisor_channel.call(message)

    async def unregister_memory(self, name: str) -> None:
        self.check_shared_memory_allowed()
        await self._client.supervisor_channel.call(messages.UnregisterMemory(name))

    async def unregister_all_memory(self, on_gpu: bool) -> None:
        self.check_shared_memory_allowed()
        await self._client.supervisor_channel.call(messages.UnregisterAllMemory(on_gpu))

    async def list_memories(self) -> list[RegisteredMemory]:
        self.check_shared_memory_allowed()
        return list(self._client.memories.values())

    async def read_memory(self, memory_range: MemoryRange) -> bytes:
        self.check_shared_memory_allowed()
        size, limit_mib = memory_range.nbytes, self._config.max_request_mib
        if size > limit_mib * MIB:
            raise InvalidInputError(
                f"the input has {size} bytes; the limit is {limit_mib} MiB (--max-request-mib)"
            )
        return await self._client.read_memory(memory_range)

    async def write_memory(self, memory_range: MemoryRange, data: bytes | memoryview) -> None:
        self.check_shared_memory_allowed()
        await self._client.write_memory(memory_range, data)

    async def list_model_states(self) -> list[messages.ModelState]:
        return await self._client.supervisor_channel.call(messages.ListModelStates())

    async def load_model(self, name: str) -> None:
        self._check_model_control_allowed()
        await self._client.supervisor_channel.call(messages.LoadModel(name))

    async def unload_model(self, name: str) -> None:
        self._check_model_control_allowed()
        await self._client.supervisor_channel.call(messages.UnloadModel(name))

    async def get_statistics(self) -> dict[tuple[str, int], VersionStatistics]:
        return await self._client.supervisor_channel.call(messages.GetStatistics())

    def _check_model_control_allowed(self) -> None:
        if not self._config.allow_model_control:
            raise PermissionDeniedError("the server was started without --allow-model-control")
        self._check_started()

    def _check_started(self) -> None:
        if not (self._client.status.started and self._client.is_loaded):
            raise _create_loading_error(self._client)

    def _get_default_name(self) -> str:
        client = self._client
        if len(client.models) > 1:
            raise InvalidInputError(f"name one of the server's models: {', '.join(client.models)}")
        name = next(iter(client.models), "")
        # The model that happens to load first must not receive requests meant for the others.
        if not client.status.started or not client.reloading_models <= {name}:
            raise _create_loading_error(client)
        return name

    def _create_lookup_error(self, name: str, version: int) -> FramelaneError:
        client, status = self._client, self._client.status

        def is_requested(other_name: str, other_version: int | None) -> bool:
            return name in ("", other_name) and (not version or other_version in (version, None))

        if name in client.reloading_models or any(is_requested(*each) for each in status.loading):
            return UnavailableError(f"{name or 'the model'} is still loading; retry")
        for error in reversed(status.load_errors):
            if is_requested(error.name, error.version):
                prefix = "" if error.version is None else f"version {error.version} of "
                return NotFoundError(f"{prefix}{error.name} failed to load: {error.message}")
        if versions := client.versions.get(name):
            served_versions = ", ".join(map(str, versions))
            return NotFoundError(f"{name} has no version {version}, only {served_versions}")
        if not status.started:
            return _create_loading_error(client)
        names = ", ".join(client.models) or "none"
        return NotFoundError(f"no model is named {quote_text(name)}; there are: {names}")
