"""The model repository. It runs in the supervisor, and reads the disk only from threads."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Sequence
from pathlib import Path

from framelane_server.common.concurrency import BackgroundTasks, log_exceptions
from framelane_server.common.config import Config
from framelane_server.common.errors import ModelError, NotFoundError, StartupError, quote_text
from framelane_server.ipc.control_messages import ModelState, RepositoryStatus
from framelane_server.loaders.sources import ModelCollection, ModelSource
from framelane_server.repository.lifecycle import (
    DevicePoolProtocol,
    LoadFunction,
    ModelLifecycle,
)
from framelane_server.repository.scan import ScannedVersion, ScanResult, list_models
from framelane_server.repository.versions import FILE_STABILITY_SECONDS, ModelVersions

log = logging.getLogger(__name__)


class ModelRepository:
    """Updates each model in a separate task, so that a long build delays no other model."""

    def __init__(
        self,
        config: Config,
        arguments: Sequence[ModelSource | ModelCollection],
        pool: DevicePoolProtocol,
    ) -> None:
        self._config, self._arguments, self._pool = config, arguments, pool
        self._lifecycle = ModelLifecycle(pool, self._update_ensembles_of)
        self._models: dict[str, ModelVersions] = {}
        self._rescan_requested = asyncio.Event()
        self._lost_names: asyncio.Queue[str] = asyncio.Queue()
        # The models that have an update task, and whether another update has been requested.
        self._update_requests: dict[ModelVersions, bool] = {}
        self._tasks = BackgroundTasks()
        self._warnings: set[str] = set()
        self._is_started = False
        self._status_changed = asyncio.Event()

    async def start(self) -> None:
        """Publishes each model as soon as it has loaded. Returns when all have loaded or failed."""
        self._tasks.start(self._publish_status_changes())
        scan = await self._scan_models(reject_conflicts=True)
        models = list(self._models.values())
        await asyncio.gather(*map(self._load_at_startup, models))
        if models:
            await self._require_any_served(models)
        elif not (self._config.poll_seconds or self._config.allow_model_control):
            raise ModelError(f"no model could be loaded: {scan.errors[0]}")
        await self._lifecycle.publish_versions()  # Also publishes an empty repository.
        self._is_started = True
        await self._publish_status()
        for model in models:
            if model.has_unstable_files:
                self._schedule_update(model)
        self._tasks.start(self._poll_directories())

    def request_rescan(self) -> None:
        self._rescan_requested.set()

    async def load_model(self, name: str) -> None:
        """Loads a model's new and changed versions, and returns when they are served."""
        await self._scan_models()
        if (model := self._models.get(name)) is None or model.is_removed:
            raise NotFoundError(f"the repository has no model named {quote_text(name)}")
        model.is_unloaded = False
        # A cancelled call must not leave a version swap incomplete.
        await asyncio.shield(self._tasks.start(model.update_versions(is_explicit=True)))
        error, is_unstable = model.load_error, model.has_unstable_files
        await asyncio.shield(self._tasks.start(self._rebind_ensembles(name, {name})))
        if is_unstable:
            self._schedule_update(model)
        await self._publish_status()
        if error:
            raise ModelError(f"cannot load {name}: {model.format_error(error)}")
        if is_unstable:
            raise ModelError(f"the files of {name} are changing; it will load once they are stable")

    async def unload_model(self, name: str) -> None:
        """Unloads a model once its calls have finished. Only `load_model` loads it again."""
        if model := self._models.get(name):
            model.is_unloaded = True
            await asyncio.shield(self._tasks.start(self._unload_versions(model)))
            await self._publish_status()

    def list_model_states(self) -> list[ModelState]:
        return [
            state
            for _, model in sorted(self._models.items())
            if model.served_versions or not model.is_removed
            for state in model.iterate_states()
        ]

    async def restore_models(self, load: LoadFunction) -> None:
        """Calls a new device's `load` for every version that the other devices have loaded."""
        await self._lifecycle.restore_models(load, self._lost_names.put_nowait)

    async def reload_lost_models(self) -> None:
        """Reloads the models that a new device could not restore. Raises if none is served."""
        while True:
            self._tasks.start(self._reload_model(await self._lost_names.get()))
            models = [model for model in self._models.values() if model.is_enabled]
            if models and not any(model.served_versions for model in models):
                await asyncio.gather(*(model.update_versions() for model in models))
                await self._require_any_served(models)

    def close(self) -> None:
        self._tasks.cancel()
        self._lifecycle.close()

    async def _load_at_startup(self, model: ModelVersions) -> None:
        is_required = model.source in self._arguments or len(self._models) == 1
        await model.update_versions(is_required=is_required)
        if is_required:
            await self._require_any_served([model])

    async def _reload_model(self, name: str) -> None:
        if model := self._models.get(name):
            await model.update_versions()
            while model.has_unstable_files and model.is_enabled:
                await model.update_versions()
        await self._lifecycle.clear_reloading(name)

    async def _publish_status_changes(self) -> None:
        while True:
            await self._status_changed.wait()
            await self._publish_status()

    async def _publish_status(self) -> None:
        self._status_changed.clear()
        models = sorted(self._models.items())
        active = {(name, n) for name, model in models for n in (None, *model.active_versions)}
        retained = self._lifecycle.get_retained_versions()
        self._pool.retain_metrics(active | retained | {(name, None) for name, _ in retained})
        loading = frozenset((name, n) for name, model in models for n in model.pending_versions)
        load_errors = tuple(error for _, model in models for error in model.load_errors)
        await self._pool.publish_status(RepositoryStatus(self._is_started, loading, load_errors))

    async def _require_any_served(self, models: list[ModelVersions]) -> None:
        """Waits until one of `models` is served. Raises if all have failed."""
        while not any(model.served_versions for model in models):
            if not (unstable := [model for model in models if model.has_unstable_files]):
                error = models[0].load_error or ModelError("the model was unloaded")
                raise ModelError(f"no model could be loaded: {error}") if models[1:] else error
            await asyncio.gather(*(model.update_versions() for model in unstable))

    async def _poll_directories(self) -> None:
        interval_seconds = self._config.poll_seconds or None
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._rescan_requested.wait(), interval_seconds)
            self._rescan_requested.clear()
            with log_exceptions("A rescan of the model directories"):
                if missing := await self._rescan_models():
                    # A directory that is deleted and copied again is only briefly missing.
                    await asyncio.sleep(FILE_STABILITY_SECONDS)
                    for model in missing & await self._rescan_models():
                        model.is_removed = True
                        self._tasks.start(self._unload_versions(model))

    async def _rescan_models(self) -> set[ModelVersions]:
        """Schedules an update of every model on the disk, and returns the missing models."""
        scan, missing = await self._scan_models(), set()
        for name, model in self._models.items():
            parent_directory = Path(model.source.location).parent
            if name in scan.models:
                self._schedule_update(model)
            elif not model.is_removed and parent_directory not in scan.unreadable_directories:
                missing.add(model)
        return missing

    async def _scan_models(self, *, reject_conflicts: bool = False) -> ScanResult:
        """Registers the models on the disk, and logs each new scan error once."""
        scan = await self._lifecycle.run_in_scan_thread(list_models, self._arguments)
        if reject_conflicts and scan.name_conflicts:
            raise StartupError(scan.name_conflicts[0])
        warnings = {*scan.name_conflicts, *scan.errors}
        for warning in warnings - self._warnings:
            log.warning("%s", warning)
        self._warnings = warnings
        for name, source in scan.models.items():
            if name not in self._models:
                self._models[name] = ModelVersions(
                    source,
                    self._lifecycle,
                    self._config.cache_dir,
                    self._status_changed.set,
                    self._wait_for_steps,
                )
            self._models[name].source, self._models[name].is_removed = source, False
        return scan

    async def _wait_for_steps(self, version: ScannedVersion) -> None:
        """Waits for the step models that are loading. Raises if one cannot be served."""
        for name, number in version.step_models or ():
            # This also prevents a deadlock: the scan of every waiting ensemble is complete.
            if path := self._find_dependency_path(name, version.source.name, set()):
                names = " -> ".join([version.source.name, *path])
                raise ModelError(f"the ensembles form a cycle: {names}")
            if (model := self._models.get(name)) is None or model.is_removed:
                names = ", ".join(sorted(self._models))
                raise ModelError(f"a step names the unknown model {name!r}; there are: {names}")
            if not _is_served(model, number):
                await model.update_versions()
                while model.has_unstable_files and model.is_enabled:
                    await model.update_versions()
            if not _is_served(model, number):
                subject = name if number is None else f"version {number} of {name}"
                reason = model.load_error and f": {model.format_error(model.load_error)}"
                raise ModelError(f"a step needs {subject}, which is not served{reason or ''}")

    def _find_dependency_path(self, start: str, end: str, visited: set[str]) -> list[str]:
        """Returns a chain of models in which each is a step of the previous one, if any."""
        if start == end:
            return [end]
        if start not in visited and start in self._models:
            visited.add(start)
            for name in sorted(self._models[start].step_model_names):
                if path := self._find_dependency_path(name, end, visited):
                    return [start, *path]
        return []

    def _list_ensembles_of(self, name: str) -> list[ModelVersions]:
        return [model for model in self._models.values() if name in model.step_model_names]

    def _update_ensembles_of(self, name: str) -> None:
        for model in self._list_ensembles_of(name):
            self._schedule_update(model)
        self._status_changed.set()

    async def _rebind_ensembles(self, name: str, path: set[str]) -> None:
        """Returns once the ensembles that contain the model `name` use its served versions."""
        for model in self._list_ensembles_of(name):
            if model.source.name not in path:
                await model.update_versions()
                await self._rebind_ensembles(model.source.name, {*path, model.source.name})

    def _schedule_update(self, model: ModelVersions) -> None:
        if model not in self._update_requests:
            self._tasks.start(self._update_until_stable(model))
        self._update_requests[model] = True

    async def _update_until_stable(self, model: ModelVersions) -> None:
        try:
            while self._update_requests[model] or (model.has_unstable_files and model.is_enabled):
                self._update_requests[model] = False
                await model.update_versions()
        finally:
            del self._update_requests[model]

    async def _unload_versions(self, model: ModelVersions) -> None:
        await model.unload_versions()
        name = model.source.name
        # A model that was unloaded by request must remain unloaded if its directory reappears.
        if model.is_removed and not model.is_unloaded and self._models.get(name) is model:
            del self._models[name]
            self._status_changed.set()


def _is_served(model: ModelVersions, version: int | None) -> bool:
    return bool(model.served_versions) if version is None else version in model.served_versions
