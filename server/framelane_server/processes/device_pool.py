"""Applies the model repository's changes to every device and front end."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Collection, Sequence

from framelane_server.common.errors import InternalError, UnavailableError
from framelane_server.ipc import control_messages as messages
from framelane_server.ipc.inference_messages import decode_model_info, encode_model_info
from framelane_server.loaders.sources import ModelSource
from framelane_server.model import ModelInfo
from framelane_server.processes.manager import ProcessManager, WorkerHandle
from framelane_server.telemetry.aggregator import MetricAggregator
from framelane_server.telemetry.retention import ActiveModels


class DevicePool:
    """Implements `DevicePoolProtocol`."""

    def __init__(
        self, manager: ProcessManager, device_count: int, aggregator: MetricAggregator
    ) -> None:
        self._manager, self._device_count, self._aggregator = manager, device_count, aggregator
        self._active_models: ActiveModels = frozenset()
        self.has_models = False  # Also true if the operator has chosen to serve none.

    async def load_model(self, source: ModelSource) -> ModelInfo:
        infos: dict[WorkerHandle, ModelInfo] = {}
        devices = self._manager.active_devices

        async def load_or_reap(device: WorkerHandle) -> None:
            try:
                infos[device] = await self.load_on_device(device, source)
            except UnavailableError:
                await device.reaped_event.wait()  # If this stops the server, the manager logs why.
                raise

        # The repository does not restore this model on a device that restarts meanwhile.
        while True:
            await self._manager.wait_until(lambda: len(devices) == self._device_count)
            if not (loads := [load_or_reap(device) for device in devices if device not in infos]):
                return infos[devices[0]]
            for error in await asyncio.gather(*loads, return_exceptions=True):
                if error:
                    raise error

    async def load_on_device(self, device: WorkerHandle, source: ModelSource) -> ModelInfo:
        return decode_model_info(await device.channel.call(messages.LoadVersion(source)))

    async def publish_models(
        self, models: Sequence[ModelInfo], reloading_models: Collection[str] = ()
    ) -> None:
        self.has_models = bool(models or not reloading_models)
        infos = list(map(encode_model_info, models))
        await self._manager.broadcast_state(messages.SetModels(infos, frozenset(reloading_models)))

    async def publish_status(self, status: messages.RepositoryStatus) -> None:
        await self._manager.broadcast_state(messages.SetStatus(status))

    def retain_metrics(self, active: ActiveModels) -> None:
        previous, self._active_models = self._active_models, active
        if previous <= active:
            return
        self._aggregator.retain(active)
        for worker in self._manager.subprocess_workers:  # The others share this process's store.
            worker.channel.notify(messages.RetainSeries(frozenset(active)))

    async def unload_model(self, key: str) -> None:
        for device in list(self._manager.started_devices):
            # A device that has exited holds no memory, and a device logs its own internal errors.
            with contextlib.suppress(UnavailableError, InternalError):
                await device.channel.call(messages.UnloadVersion(key))
