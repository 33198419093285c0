"""Loads, publishes and unloads model versions on the device pool."""

from __future__ import annotations

import asyncio
import dataclasses
import itertools
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from operator import attrgetter
from typing import NamedTuple, Protocol

from framelane_server.common.errors import ModelError
from framelane_server.ipc.control_messages import RepositoryStatus
from framelane_server.loaders.ensemble import ModelReference
from framelane_server.loaders.sources import ModelSource
from framelane_server.model import ModelInfo
from framelane_server.repository.scan import FileStat, ScannedVersion, create_snapshot
from framelane_server.telemetry.retention import ActiveModels

log = logging.getLogger(__name__)


class DevicePoolProtocol(Protocol):
    """The server's device processes and front ends."""

    async def load_model(self, source: ModelSource) -> ModelInfo:
        """Loads on every device, once all are restored. Several loads may run concurrently.

        Raises `UnavailableError` if a device process exits during the load.
        """

    async def publish_models(self, models: Sequence[ModelInfo], reloading: Collection[str]) -> None:
        """Returns once no front end has a call on any other model. Never runs concurrently.

        `reloading` names the models that a restarted device could not restore.
        """

    async def publish_status(self, status: RepositoryStatus) -> None:
        """Returns once every front end has received `status`."""

    def retain_metrics(self, active: ActiveModels) -> None:
        """Removes the series of all other models and versions from every process."""

    async def unload_model(self, key: str) -> None:
        """Unloads a model from every device that has loaded it."""


LoadFunction = Callable[[ModelSource], Awaitable[ModelInfo]]


class LoadedVersion(NamedTuple):
    source: ModelSource
    files: frozenset[FileStat]
    has_config: bool
    info: ModelInfo


class ModelLifecycle:
    """A loaded ensemble is bound to one load of each step's model, and keeps that loaded."""

    def __init__(self, pool: DevicePoolProtocol, on_swap: Callable[[str], None]) -> None:
        """`on_swap` receives the name of a model whose served or loaded versions have changed."""
        self._pool, self._on_swap = pool, on_swap
        self._generations = itertools.count(1)
        self._loaded: dict[str, LoadedVersion] = {}  # By key, whether served or not.
        self._served_keys: set[str] = set()
        self._unloading: dict[str, ModelSource] = {}
        self._step_counts = Counter[str]()  # By key: the ensemble steps that are bound to it.
        self._retained_keys: set[str] = set()  # Loaded only for those steps.
        self._reloading: set[str] = set()  # Names that were not restored, until their next load.
        self._publish_lock = asyncio.Lock()
        self._published: tuple[set[str], set[str]] | None = None  # Served keys, reloading names.
        # Dedicated threads, so that a hung disk blocks none that requests need.
        self._executor = ThreadPoolExecutor(4, "scan")

    async def run_in_scan_thread[*Arguments, Result](
        self, function: Callable[[*Arguments], Result], *arguments: *Arguments
    ) -> Result:
        return await asyncio.wrap_future(self._executor.submit(function, *arguments))

    def get_served_versions(self, name: str) -> dict[int, LoadedVersion]:
        return {
            loaded.source.version: loaded
            for key, loaded in self._loaded.items()
            if loaded.source.name == name and key in self._served_keys
        }

    def get_unloading_versions(self, name: str) -> set[int]:
        return {source.version for source in self._unloading.values() if source.name == name}

    def get_retained_versions(self) -> set[tuple[str, int]]:
        sources = (self._loaded[key].source for key in self._retained_keys)
        return {(source.name, source.version) for source in sources}

    def find_step_keys(self, version: ScannedVersion) -> tuple[str, ...] | None:
        """Returns the served key of each step's model, or "" if there is none."""
        if version.step_models is None:
            return None
        return tuple(map(self._find_served_key, version.step_models))

    def _find_served_key(self, reference: ModelReference) -> str:
        served = self.get_served_versions(reference.name)
        number = max(served, default=0) if reference.version is None else reference.version
        return served[number].source.key if number in served else ""

    async def publish_versions(self) -> None:
        """Publishes the served versions. Changes during one publication are merged in the next."""
        async with self._publish_lock:
            state = set(self._served_keys), set(self._reloading)
            if state != self._published:
                self._published = None  # In case this call is cancelled.
                served = (self._loaded[key].info for key in self._served_keys)
                models = sorted(served, key=attrgetter("name", "version"))
                await self._pool.publish_models(models, set(self._reloading))
                self._published = state

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)

    async def load_version(self, version: ScannedVersion) -> LoadedVersion | None:
        """Loads a version on every device. Returns None if its files changed during the load."""
        generation, step_keys = next(self._generations), self.find_step_keys(version)
        source = dataclasses.replace(version.source, generation=generation, step_keys=step_keys)
        files = version.snapshot.files
        self._step_counts.update(step_keys or ())
        try:
            info = await self._pool.load_model(source)
        except Exception:
            await self._unload_from_devices(source)
            if await self._is_unchanged(source, files):
                raise
            return None
        loaded = self._loaded[source.key] = LoadedVersion(source, files, version.has_config, info)
        if await self._is_unchanged(source, files):
            return loaded
        log.info("The files of %s changed while it loaded, so it will load again", source.name)
        await self._unload_sources([source])
        return None

    async def set_served_versions(self, name: str, versions: dict[int, LoadedVersion]) -> None:
        """Serves only `versions` of a model, and unloads the others once their calls finish."""
        loaded_keys = {key for key, loaded in self._loaded.items() if loaded.source.name == name}
        loaded_keys -= self._retained_keys
        keys = {loaded.source.key for loaded in versions.values()} & loaded_keys
        if keys - self._served_keys or loaded_keys - keys:
            self._served_keys |= keys
            await self._unload_sources([self._loaded[key].source for key in loaded_keys - keys])
            numbers = ", ".join(map(str, sorted(versions)))
            log.info("Serving %s of %s", f"version {numbers}" if numbers else "no version", name)
            self._on_swap(name)

    async def restore_models(self, load: LoadFunction, on_lost: Callable[[str], None]) -> None:
        """Loads every version on a new device. Unloads from all devices any that has changed."""

        async def restore_version(loaded: LoadedVersion) -> None:
            source = loaded.source
            if lost_keys.isdisjoint(source.step_keys or ()) and await self._try_restore(
                loaded, load
            ):
                return
            lost_keys.add(source.key)
            if source.key in self._loaded:
                log.warning("The files of %s have changed, so it must be reloaded", source.name)
                await asyncio.shield(mark_lost(source))  # The new device process may exit too.

        async def mark_lost(source: ModelSource) -> None:
            self._reloading.add(source.name)
            await self._unload_sources([source])
            on_lost(source.name)

        restored_keys, lost_keys = set[str](), set[str]()
        while missing := {key: self._loaded[key] for key in self._loaded.keys() - restored_keys}:
            # An ensemble is restored after its steps' models.
            ready = [v for v in missing.values() if not missing.keys() & (v.source.step_keys or ())]
            restored_keys.update(loaded.source.key for loaded in ready)
            await asyncio.gather(*map(restore_version, ready))

    async def clear_reloading(self, name: str) -> None:
        """Stops returning UNAVAILABLE for a lost model, once it has reloaded or failed."""
        if name in self._reloading:
            self._reloading.remove(name)
            await self.publish_versions()

    async def _try_restore(self, loaded: LoadedVersion, load: LoadFunction) -> bool:
        source = loaded.source
        if not await self._is_unchanged(source, loaded.files) or source.key not in self._loaded:
            return False
        try:
            info = await load(source)
        except ModelError:
            if await self._is_unchanged(source, loaded.files):
                raise
            return False
        # A hub model has no files to compare, and its branch may point to a new commit.
        return repr(info) == repr(loaded.info) and await self._is_unchanged(source, loaded.files)

    async def _is_unchanged(self, source: ModelSource, files: frozenset[FileStat]) -> bool:
        try:
            return (await self.run_in_scan_thread(create_snapshot, source)).files == files
        except OSError:
            return False

    async def _unload_sources(self, sources: list[ModelSource]) -> None:
        self._served_keys -= {source.key for source in sources}
        self._retained_keys |= {source.key for source in sources if self._step_counts[source.key]}
        unused = [source for source in sources if not self._step_counts[source.key]]
        for source in unused:
            self._loaded.pop(source.key, None)
            self._retained_keys.discard(source.key)
            self._unloading[source.key] = source
        await self.publish_versions()
        for source in unused:
            await self._unload_from_devices(source)
            self._unloading.pop(source.key, None)

    async def _unload_from_devices(self, source: ModelSource) -> None:
        """Also unloads the models that were retained only for the steps of `source`."""
        await self._pool.unload_model(source.key)
        self._step_counts -= Counter(source.step_keys or ())
        if unused_keys := self._retained_keys - self._step_counts.keys():
            sources = [self._loaded[key].source for key in unused_keys]
            await self._unload_sources(sources)
            for unloaded in sources:
                self._on_swap(unloaded.name)
