"""Reconciles one model's served versions with those on the disk."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection, Iterator
from pathlib import Path

from framelane_server.common.errors import (
    FramelaneError,
    ModelError,
    UnavailableError,
    sanitise_error,
)
from framelane_server.ipc.control_messages import LoadError, ModelState
from framelane_server.loaders.sources import MAX_VERSION, ModelSource
from framelane_server.loaders.triton_config import select_served_versions
from framelane_server.repository.lifecycle import LoadedVersion, ModelLifecycle
from framelane_server.repository.scan import ScannedVersion, format_public_error, list_versions
from framelane_server.telemetry import metrics

log = logging.getLogger(__name__)

FILE_STABILITY_SECONDS = 1.0  # Files that are unchanged for this long are assumed to be complete.
_TIMER_SLACK_SECONDS = 0.002  # uvloop may wake a millisecond early.


class ModelVersions:
    """`on_change` runs when `pending_versions`, `active_versions` or `load_errors` change.

    `wait_for_steps` returns once the models of an ensemble's steps are served, or raises.
    """

    def __init__(
        self,
        source: ModelSource,
        lifecycle: ModelLifecycle,
        cache_dir: Path,
        on_change: Callable[[], None],
        wait_for_steps: Callable[[ScannedVersion], Awaitable[None]],
    ) -> None:
        self.source, self._lifecycle, self._cache_dir = source, lifecycle, cache_dir
        self._on_change, self._wait_for_steps = on_change, wait_for_steps
        # These three skip the intermediate states of an update, such as a fallback's first failure.
        self.pending_versions: set[int] = set()  # Loading, or waiting for stable files.
        self.active_versions: set[int] = set()  # Possibly loaded on a device.
        self.load_errors: list[LoadError] = []
        self.is_unloaded = False  # By request, so rescans skip it.
        self.is_removed = False  # From its collection's directory.
        self.has_unstable_files = False  # Whether files were still changing at the last update.
        self._lock = asyncio.Lock()
        self._scanned: dict[int, ScannedVersion] = {}
        self._stable_times: dict[int, float] = {}  # When each unstable version becomes stable.
        self._model_error: FramelaneError | None = None  # Applies to every version.
        self._version_errors: dict[int, FramelaneError] = {}  # For the files in `_scanned`.
        self._attempted_step_keys: dict[int, tuple[str, ...] | None] = {}  # By version.
        self._loading: set[int] = set()
        self._has_crashed = False
        self._warnings: list[str] = []
        metrics.MODEL_LOADS.labels(source.name, "failed")

    @property
    def served_versions(self) -> dict[int, LoadedVersion]:
        return self._lifecycle.get_served_versions(self.source.name)

    @property
    def step_model_names(self) -> set[str]:
        """The models that its versions on the disk name as steps."""
        return {step.name for each in self._scanned.values() for step in each.step_models or ()}

    @property
    def is_enabled(self) -> bool:
        return not (self.is_unloaded or self.is_removed)

    @property
    def load_error(self) -> FramelaneError | None:
        """The model's error, or else that of the newest version that failed."""
        return self._model_error or self._version_errors.get(max(self._version_errors, default=-1))

    async def update_versions(
        self, *, is_explicit: bool = False, is_required: bool = False
    ) -> None:
        """Rescans the model's files, and serves the versions that its policy selects.

        `is_explicit` assumes that the files are complete, and retries failed versions.
        With `is_required`, the caller reports the errors of a model that cannot be served.
        """
        async with self._lock:
            if is_explicit:
                self._version_errors.clear()
            elif not (self.is_enabled or is_required):
                return
            try:
                await self._scan_versions(assume_stable=is_explicit)
                if self.has_unstable_files:
                    self._add_pending_versions(self._stable_times.keys() & self._scanned.keys())
                    delay_seconds = max(self._stable_times.values()) - time.monotonic()
                    await asyncio.sleep(delay_seconds + _TIMER_SLACK_SECONDS)
                    await self._scan_versions()
                await self._swap_versions(is_explicit)
                self._model_error = None
            except Exception as error:
                cause = error if isinstance(error, OSError) else sanitise_error(error)
                model_error = ModelError(f"{self.source.location}: {cause}")
                if is_new := str(model_error) != str(self._model_error):
                    self._warnings.append(f"Cannot read {self.source.name}: {model_error}")
                self._model_error = model_error
                if not isinstance(error, ModelError):  # Retry once: a file may have been renamed.
                    self.has_unstable_files = is_new
            if self.served_versions or self.has_unstable_files or not is_required:
                for warning in self._warnings:
                    log.warning("%s", warning)
            self._warnings.clear()
            self._refresh_status()

    async def unload_versions(self) -> None:
        async with self._lock:
            await self._lifecycle.set_served_versions(self.source.name, {})
            self._version_errors.clear()
            self._stable_times.clear()
            self._model_error, self.has_unstable_files = None, False
            self._refresh_status()

    def iterate_states(self) -> Iterator[ModelState]:
        name, served = self.source.name, self.served_versions
        unloading = self._lifecycle.get_unloading_versions(name)
        numbers = sorted({*self._scanned, *served, *unloading})
        for number in numbers:
            reason = self.format_error(self._model_error or self._version_errors.get(number))
            if number in served:
                yield ModelState(name, number, "READY", reason)
            elif number in self._loading:
                yield ModelState(name, number, "LOADING")
            elif number in unloading:
                yield ModelState(name, number, "UNLOADING")
            else:
                is_unstable = number in self._stable_times
                default_reason = "its files are still being written" if is_unstable else "unloaded"
                yield ModelState(name, number, "UNAVAILABLE", reason or default_reason)
        if not numbers:
            yield ModelState(name, None, "UNAVAILABLE", self.format_error(self._model_error))

    def format_error(self, error: FramelaneError | None) -> str:
        return format_public_error(error, self.source, self._cache_dir) if error else ""

    def _add_pending_versions(self, numbers: set[int]) -> None:
        self.pending_versions |= numbers
        self.active_versions |= numbers
        self._on_change()

    def _refresh_status(self) -> None:
        name, unstable = self.source.name, self._stable_times.keys() & self._scanned.keys()
        active = {*self.served_versions, *self._lifecycle.get_unloading_versions(name)}
        errors = [*sorted(self._version_errors.items()), (None, self._model_error)]
        load_errors = [LoadError(name, n, self.format_error(error)) for n, error in errors if error]
        status = unstable if self.has_unstable_files else set(), active, load_errors
        if status != (self.pending_versions, self.active_versions, self.load_errors):
            self.pending_versions, self.active_versions, self.load_errors = status
            self._on_change()

    async def _scan_versions(self, *, assume_stable: bool = False) -> None:
        scanned = await self._lifecycle.run_in_scan_thread(list_versions, self.source)
        now, is_first_scan = time.monotonic(), not self._scanned
        for number in {*scanned, *self._scanned}:
            version, previous = scanned.get(number), self._scanned.get(number)
            if version != previous:
                self._version_errors.pop(number, None)
                # Only the first scan trusts file timestamps, so that old files delay no start-up.
                age = max(0, version.snapshot.age_seconds) if version and is_first_scan else 0
                self._stable_times[number] = now + FILE_STABILITY_SECONDS - age
            elif version and self._has_new_steps(number, self._attempted_step_keys.get(number)):
                self._version_errors.pop(number, None)
            if version and version.snapshot.is_copy_in_progress:
                if not (previous and previous.snapshot.is_copy_in_progress):
                    log.info("Waiting for a copy to finish in %s", version.source.network_path)
                self._stable_times[number] = now + FILE_STABILITY_SECONDS
        self._scanned = scanned
        unexpired = {number: at for number, at in self._stable_times.items() if at > now}
        self._stable_times = {} if assume_stable else unexpired
        self.has_unstable_files = bool(self._stable_times)

    async def _swap_versions(self, is_explicit: bool) -> None:
        """Loads the versions that the policy selects, skipping any that fail, and swaps once."""
        loaded = self.served_versions
        try:
            while True:
                loadable = self._scanned.keys() - {*self._stable_times, *self._version_errors}
                # A served version is a candidate until its directory is certainly removed.
                retained = loaded.keys() & {*self._scanned, *self._stable_times}
                selected = await self._select_versions(loadable | retained)
                stale = [
                    self._scanned[n]
                    for n in loadable.intersection(selected)
                    if n not in loaded
                    or loaded[n].files != self._scanned[n].snapshot.files
                    or self._has_new_steps(n, loaded[n].source.step_keys)
                ]
                if not stale:
                    break
                await asyncio.gather(*(self._load_version(v, loaded, is_explicit) for v in stale))
            if selected and loaded.keys() - selected:
                skipped_unstable_versions = self.has_unstable_files
                await self._scan_versions()  # A partly written config must not narrow the policy.
                # Versions that have become stable since the selection still need an update.
                self.has_unstable_files |= skipped_unstable_versions
                has_new_version = loaded.keys() != self.served_versions.keys()
                if has_new_version or not self.has_unstable_files:
                    loaded = {number: loaded[number] for number in selected}
        finally:
            await self._lifecycle.set_served_versions(self.source.name, loaded)
            self._loading.clear()

    def _has_new_steps(self, number: int, step_keys: tuple[str, ...] | None) -> bool:
        """Whether an ensemble would now be bound to other models than `step_keys`."""
        return self._lifecycle.find_step_keys(self._scanned[number]) != step_keys

    async def _select_versions(self, numbers: Collection[int]) -> list[int]:
        if not any(version.source.has_version_directory for version in self._scanned.values()):
            return [1] if 1 in numbers else []
        if not numbers:
            return []
        path = Path(self.source.location)
        selected = await self._lifecycle.run_in_scan_thread(select_served_versions, path, numbers)
        if not selected and not self.has_unstable_files and not self._version_errors:
            raise ModelError(f"its version policy selects none of the versions {sorted(numbers)}")
        return [number for number in selected if number in numbers]

    async def _load_version(
        self, version: ScannedVersion, loaded: dict[int, LoadedVersion], is_explicit: bool
    ) -> None:
        """Adds `version` to `loaded`, or records its error, or marks its files as unstable."""
        source, number = version.source, version.source.version
        self._loading.add(number)
        self._add_pending_versions({number})
        try:
            if number > MAX_VERSION:
                raise ModelError(f"the version {number} is above the maximum, {MAX_VERSION}")
            if not is_explicit and self._is_config_missing(version):
                raise ModelError("it has no model.toml or config.pbtxt, unlike an earlier version")
            try:
                await self._wait_for_steps(version)
            finally:
                self._attempted_step_keys[number] = self._lifecycle.find_step_keys(version)
            if result := await self._lifecycle.load_version(version):
                metrics.MODEL_LOADS.labels(source.name, "ok").inc()
                loaded[number] = result
                return
        except Exception as error:
            self._record_error(source, sanitise_error(error))
        self._loading.discard(number)
        if number not in self._version_errors:
            self._stable_times[number] = time.monotonic() + FILE_STABILITY_SECONDS
            self.has_unstable_files = True

    def _is_config_missing(self, version: ScannedVersion) -> bool:
        """Detects a network copied before its config, which would be served as a tensor model."""
        earlier = [other for n, other in self._scanned.items() if n < version.source.version]
        others: list[ScannedVersion | LoadedVersion] = [*earlier, *self.served_versions.values()]
        expects_config = any(other.has_config for other in others)
        return expects_config and bool(version.snapshot.files) and not version.has_config

    def _record_error(self, source: ModelSource, error: FramelaneError) -> None:
        metrics.MODEL_LOADS.labels(source.name, "failed").inc()
        self._warnings.append(f"Cannot load version {source.version} of {source.name}: {error}")
        # A device process may crash for unrelated reasons, so only a second crash fails a version.
        is_crash = isinstance(error, UnavailableError)
        if self._has_crashed or not is_crash:
            self._version_errors[source.version] = ModelError(str(error))
        self._has_crashed = is_crash and not self._has_crashed
