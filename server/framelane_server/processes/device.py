"""The device role: hosts the models, and runs the front ends' jobs."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import logging
import socket
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from framelane_server.backends.base import Backend
from framelane_server.backends.factory import open_backend
from framelane_server.backends.output_checks import resolve_outputs
from framelane_server.backends.text_encoder import load_text_embeddings
from framelane_server.common.config import Config
from framelane_server.common.errors import (
    DeviceLostError,
    FramelaneError,
    NotPinnedError,
    UnavailableError,
    sanitise_error,
)
from framelane_server.common.memory import DeviceMemory, loading_model_keys, trim_freed_memory
from framelane_server.common.request import InferenceRequest
from framelane_server.ipc import control_messages as control
from framelane_server.ipc import inference_messages as inference
from framelane_server.ipc.channel import Channel, Handlers
from framelane_server.loaders.ensemble import load_ensemble
from framelane_server.loaders.loader import load_model
from framelane_server.loaders.slow_loads import SlowLoadDeferred, defer_slow_steps
from framelane_server.loaders.sources import ModelSource
from framelane_server.model import ImageModelInfo, ModelInfo
from framelane_server.processes.video_host import VideoConnection, VideoHost
from framelane_server.scheduling.decoding import DecodeStage, PredecodingScheduler
from framelane_server.scheduling.dynamic_batching import DynamicBatchScheduler
from framelane_server.scheduling.ensemble import EnsembleScheduler
from framelane_server.scheduling.jobs import Job, JobResult, Lane, RangePinner, ResultsCallback
from framelane_server.scheduling.text_embeddings import TextEmbeddingCache
from framelane_server.scheduling.tiling import TileScheduler
from framelane_server.scheduling.zero_shot import ZeroShotScheduler
from framelane_server.telemetry.retention import retain_series

log = logging.getLogger(__name__)

_MAX_CONCURRENT_LOADS = 4  # In each of two thread pools. A load holds a few copies of its weights.
# The watchdog counts ticks, so time in which the process was suspended does not count for a batch.
_WATCHDOG_TICKS = 10

# With the queue delay in seconds, and a zero-shot model's text embeddings.
_BuiltModel = tuple[ModelInfo, list[Lane], float, TextEmbeddingCache | None]


class _HostedModel(NamedTuple):
    info: ModelInfo
    lanes: list[Lane]
    scheduler: DynamicBatchScheduler
    task: asyncio.Task[None]
    tile_scheduler: TileScheduler | None  # For an image model.


class ModelHost:
    """Loads and unloads models. Each job completes once, unless `monitor_batches` raises."""

    def __init__(self, config: Config, backend: Backend, ring: memoryview | None = None) -> None:
        """Tiling needs `ring`, to which it writes stitched maps."""
        self._config, self._backend, self._ring = config, backend, ring
        self._load_executor = ThreadPoolExecutor(_MAX_CONCURRENT_LOADS, "load")
        self._slow_load_executor = ThreadPoolExecutor(_MAX_CONCURRENT_LOADS, "slow-load")
        self._load_tasks: dict[str, asyncio.Task[ModelInfo]] = {}
        self._models: dict[str, _HostedModel] = {}
        self._ensembles: dict[str, tuple[ModelInfo, EnsembleScheduler]] = {}  # Inner ones first.
        self._decode_stage: DecodeStage | None = None
        self._failure: asyncio.Future[BaseException] = asyncio.get_running_loop().create_future()

    @property
    def queued_job_count(self) -> int:
        return sum(len(model.scheduler.queued_jobs) for model in self._models.values())

    def get_model_info(self, key: str) -> ModelInfo | None:
        hosted = self._models.get(key) or self._ensembles.get(key)
        return hosted[0] if hosted else None

    def get_decode_stage(self) -> DecodeStage:
        """Starts the stage on first use, which follows the load of an image model."""
        if self._decode_stage is None:
            self._decode_stage = self._backend.create_decode_stage()
            self._decode_task = asyncio.create_task(self._run_scheduler(self._decode_stage))
        return self._decode_stage

    async def load_model(self, source: ModelSource) -> ModelInfo:
        """Builds and warms up a model, unless `source.key` is already loaded."""
        if source.key not in self._load_tasks:
            start = self._start_model if source.step_keys is None else self._start_ensemble
            self._load_tasks[source.key] = asyncio.create_task(start(source))
        return await asyncio.shield(self._load_tasks[source.key])

    async def unload_model(self, key: str) -> None:
        """Completes the model's remaining jobs, and then frees it."""
        if (load_task := self._load_tasks.pop(key, None)) is None:
            return
        await asyncio.wait([load_task])
        if ensemble := self._ensembles.get(key):
            await ensemble[1].drain_jobs()
            del self._ensembles[key]
        elif model := self._models.get(key):
            if model.tile_scheduler:
                await model.tile_scheduler.drain_jobs()
            await model.scheduler.drain_jobs()
            await model.task
            del self._models[key]
            # Not on a load thread: they may all be waiting for builds or for this memory.
            await asyncio.to_thread(self._close_lanes, model.lanes)

    async def close(self) -> None:
        for key in list(self._ensembles)[::-1]:  # Their remaining jobs need their steps' models.
            await self.unload_model(key)
        await asyncio.gather(*map(self.unload_model, list(self._load_tasks)))
        self._load_executor.shutdown()
        self._slow_load_executor.shutdown()

    def submit_jobs(
        self, request: InferenceRequest, jobs: Sequence[Job], on_results: ResultsCallback
    ) -> None:
        model = self._models.get(request.model_key)
        if model and not model.task.done():
            scheduler = (request.tile_size and model.tile_scheduler) or model.scheduler
            scheduler.submit_jobs(request, jobs, on_results)
        elif ensemble := self._ensembles.get(request.model_key):
            ensemble[1].submit_jobs(request, jobs, on_results)
        else:
            error = UnavailableError("the model is not loaded")
            on_results([(job.id, error) for job in jobs])

    def cancel_jobs(self, key: str, job_ids: Sequence[int]) -> None:
        if model := self._models.get(key):
            model.scheduler.cancel_jobs(job_ids)
            if model.tile_scheduler:
                model.tile_scheduler.cancel_jobs(job_ids)
        elif ensemble := self._ensembles.get(key):
            ensemble[1].cancel_jobs(job_ids)

    async def monitor_batches(self) -> None:
        """Raises when the device is lost, or a batch exceeds the watchdog timeout."""
        timeout = self._config.watchdog_seconds
        while not self._failure.done():
            await asyncio.wait([self._failure], timeout=timeout / _WATCHDOG_TICKS or None)
            schedulers = [(model.info.name, model.scheduler) for model in self._models.values()]
            for name, scheduler in (*schedulers, ("the decoder", self._decode_stage)):
                if scheduler and scheduler.advance_watchdog() > _WATCHDOG_TICKS:
                    message = f"a batch of {name} has run for more than {timeout:g} s"
                    self._set_failure(DeviceLostError(f"{message} (--watchdog-seconds)"))
        raise self._failure.result()

    async def _start_model(self, source: ModelSource) -> ModelInfo:
        loop = asyncio.get_running_loop()
        loading_model_keys.add(source.key)
        result = await loop.run_in_executor(self._load_executor, self._try_cached_build, source)
        if result is None:
            result = await loop.run_in_executor(self._slow_load_executor, self._try_build, source)
        loading_model_keys.discard(source.key)
        if isinstance(result, DeviceLostError):
            self._set_failure(result)
        if isinstance(result, FramelaneError):
            raise result
        info, lanes, delay_seconds, texts = result
        settings = info, lanes, delay_seconds, self.get_decode_stage
        scheduler = (
            ZeroShotScheduler(*settings, texts) if texts else PredecodingScheduler(*settings)
        )
        task = loop.create_task(self._run_scheduler(scheduler))
        tile_scheduler = None
        if isinstance(info, ImageModelInfo) and self._ring is not None:
            tile_scheduler = TileScheduler(self, info.task, self._ring, self._config.max_pixels)
        self._models[source.key] = _HostedModel(info, lanes, scheduler, task, tile_scheduler)
        return info

    async def _start_ensemble(self, source: ModelSource) -> ModelInfo:
        infos = {key: hosted[0] for key, hosted in (self._models | self._ensembles).items()}
        info = await asyncio.to_thread(load_ensemble, source, infos)
        self._ensembles[source.key] = info, EnsembleScheduler(self, info.name, info.task)
        steps = ", ".join(f"{step.name} ({step.config.model})" for step in info.task.steps)
        log.info("Bound %s to its steps: %s", _format_source(source), steps)
        return info

    def _try_cached_build(self, source: ModelSource) -> _BuiltModel | FramelaneError | None:
        """Returns None if the model needs a download, an export or an engine build."""
        log.info("Loading %s", _format_source(source))
        with contextlib.suppress(SlowLoadDeferred), defer_slow_steps():
            return self._try_build(source)
        return None

    def _try_build(self, source: ModelSource) -> _BuiltModel | FramelaneError:
        """Returns a copy of any error, whose traceback references the graph and partial lanes."""
        with trim_freed_memory():
            try:
                return self._build_model(source)
            except Exception as error:
                return copy.copy(sanitise_error(error))

    def _build_model(self, source: ModelSource) -> _BuiltModel:
        start_time = time.monotonic()
        model = load_model(source, self._config.cache_dir, self._backend.read_plan_signature)
        model = resolve_outputs(model, self._config.cache_dir)
        texts = load_text_embeddings(model, self._config.gpu)
        lanes = self._backend.create_lanes(model)
        log.info(
            "Loaded %s in %.1f s: %d lanes, batches of up to %d",
            _format_source(source),
            time.monotonic() - start_time,
            len(lanes),
            lanes[0].max_batch_size,
        )
        return model.info, lanes, model.queue_delay_seconds, texts

    def _close_lanes(self, lanes: list[Lane]) -> None:
        with trim_freed_memory():
            self._backend.close_lanes(lanes)

    async def _run_scheduler(self, scheduler: DynamicBatchScheduler | DecodeStage) -> None:
        try:
            await scheduler.run()
        except Exception as error:
            self._set_failure(error)
            await asyncio.Future()  # Its lanes may still be in use, so they must never be freed.

    def _set_failure(self, error: Exception) -> None:
        if not self._failure.done():
            self._failure.set_result(error)


def _format_source(source: ModelSource) -> str:
    return source.name + (f" version {source.version}" if source.has_version_directory else "")


class DeviceRole:
    """Handles the supervisor's messages. `backend` and `host` exist once `Start` has returned."""

    def __init__(self, spec: control.DeviceWorkerSpec, sockets: control.WorkerSockets) -> None:
        self._spec, self._sockets = spec, sockets
        self._frontends: dict[int, _FrontendConnection] = {}
        self._has_started = False
        self._ping_executor = ThreadPoolExecutor(1, "check")  # A load cannot delay it.
        handlers: Handlers = {
            control.Start: self._open_device,
            control.Monitor: lambda: self.host.monitor_batches(),
            control.Ping: self._check_device,
            control.AttachPeer: self._attach_frontend,
            control.DetachPeer: self._detach_frontend,
            control.RetainSeries: retain_series,
            control.LoadVersion: self._load_model,
            control.UnloadVersion: lambda key: self.host.unload_model(key),
            control.OpenIpcHandle: lambda handle: asyncio.to_thread(self.backend.open_ipc, handle),
            control.CloseIpcHandle: self._close_ipc_handle,
        }
        self.supervisor_channel = Channel(handlers, sockets.channel_socket)

    async def _open_device(self) -> None:
        config = self._spec.config
        self.backend = await asyncio.to_thread(open_backend, config, self._spec.ring)
        self.backend.attach_event_loop()
        self.host = ModelHost(config, self.backend, memoryview(self._spec.ring.map_memory()))
        self._video_host = VideoHost(config, self.host, self.host.get_model_info)
        self._has_started = True

    async def _check_device(self) -> None:
        if self._has_started:
            await asyncio.wrap_future(self._ping_executor.submit(self.backend.check_device))

    async def _load_model(self, source: ModelSource) -> bytes:
        return inference.encode_model_info(await self.host.load_model(source))

    async def _close_ipc_handle(self, address: int, size: int) -> None:
        await asyncio.to_thread(self.backend.close_ipc, DeviceMemory(address, size))

    def _attach_frontend(self, worker_id: int, _index: int) -> None:
        connection = self._sockets.receive_socket()
        self._frontends[worker_id] = _FrontendConnection(
            self.host, self._video_host, self.backend, connection
        )

    async def _detach_frontend(self, worker_id: int) -> None:
        if worker_id in self._frontends:
            await self._frontends[worker_id].close()
            del self._frontends[worker_id]


class _FrontendConnection:
    """Handles one front end's messages, and tracks its jobs on this device."""

    def __init__(
        self, host: ModelHost, video_host: VideoHost, backend: Backend, connection: socket.socket
    ) -> None:
        self._host, self._backend = host, backend
        self._model_keys: dict[int, str] = {}  # By the id of each pending job.
        self._pinner: RangePinner | None = None  # Set by the first job that needs it.
        self._results_event = asyncio.Event()
        self._video = VideoConnection(video_host, lambda message: self._channel.notify(message))
        handlers: Handlers = {
            **self._video.handlers,
            inference.SubmitJobs: self._submit_jobs,
            inference.CancelJobs: host.cancel_jobs,
            inference.ReadMemory: self._read_memory,
            inference.WriteMemory: self._write_memory,
        }
        self._channel = Channel(handlers, connection)

    async def close(self) -> None:
        """Cancels the front end's queued jobs, and waits for its running ones."""
        await self._channel.close()
        for job_id, model_key in list(self._model_keys.items()):
            self._host.cancel_jobs(model_key, [job_id])
        while self._model_keys:
            self._results_event.clear()
            await self._results_event.wait()
        await self._video.close()
        await self._channel.wait_for_handlers()

    def _submit_jobs(self, jobs_by_request: list[tuple[InferenceRequest, list[Job]]]) -> None:
        for request, jobs in jobs_by_request:
            has_shared_range = False
            for job in jobs:
                self._model_keys[job.id] = request.model_key
                has_shared_range |= job.shared_range is not None
            if has_shared_range:
                jobs = self._acquire_ranges(jobs)
            if jobs:
                self._host.submit_jobs(request, jobs, self._send_results)

    def _acquire_ranges(self, jobs: list[Job]) -> list[Job]:
        """Returns the jobs whose bytes the device can read, and fails the others."""
        self._pinner = pinner = self._backend.get_range_pinner()
        failed_ids = {job.id for job in jobs if job.shared_range and not pinner.acquire_range(job)}
        if failed_ids:
            self._send_results([(job_id, NotPinnedError()) for job_id in failed_ids])
        return [job for job in jobs if job.id not in failed_ids]

    def _send_results(self, results: list[tuple[int, JobResult]]) -> None:
        for job_id, _ in results:
            del self._model_keys[job_id]
            if self._pinner:
                self._pinner.release_range(job_id)
        self._results_event.set()
        self._channel.notify(inference.CompleteJobs(results))

    async def _read_memory(self, address: int, size: int) -> bytes:
        return await asyncio.to_thread(self._backend.read_memory, DeviceMemory(address, size))

    async def _write_memory(self, address: int, data: bytes) -> None:
        await asyncio.to_thread(self._backend.write_memory, address, data)
