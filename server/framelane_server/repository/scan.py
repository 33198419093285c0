"""Finds models, their versions and their files on the disk. Every function blocks."""

from __future__ import annotations

import functools
import itertools
import os
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from framelane_server.common.errors import FramelaneError, ModelError
from framelane_server.loaders.ensemble import ModelReference, list_step_models
from framelane_server.loaders.sources import (
    HUB_SCHEME,
    NETWORK_SUFFIXES,
    SETTINGS_FILES,
    ModelCollection,
    ModelSource,
    create_model_source,
    list_model_paths,
    list_source_versions,
)

_MODEL_SUFFIXES = (*NETWORK_SUFFIXES, ".safetensors", ".safetensors.index.json")
_CONFIG_NAMES = (*SETTINGS_FILES, "preprocessor_config.json")
# Temporary file names of rsync, the AWS CLI, gsutil, rclone, azcopy and browsers.
_PARTIAL_FILE = re.compile(
    r"\..+\.\w{6}|.+\.[0-9A-Fa-f]{8}|\.azDownload-.+|.+\.(gstmp|partial|part|crdownload|tmp)"
)
_PARTIAL_FILE_TIMEOUT_SECONDS = 60
_QUOTED_STRING = re.compile(r"""(?=["']([^"'\n\0]{1,200})["'])""")
# The "location" key of an ONNX tensor's external data, followed by the length of its value.
_LOCATION_KEY = re.compile(rb"\x0a\x08location\x12([\x01-\x7f])")
_CHUNK_BYTES = 1 << 20
# A path without its last component. What follows "owner" or "hf:" is not a local path.
_PARENT_PATH = re.compile(r"""(?<![\w:/.-])(?:~|\.\.?)?/(?:[^/\s'"]+/)*(?=[^/\s'"])""")


class FileStat(NamedTuple):
    path: str  # Resolved, because a swap of Kubernetes' ..data symlink may change nothing else.
    size: int
    modified_ns: int
    changed_ns: int  # The ctime, which a copy cannot preserve.


class FileSnapshot(NamedTuple):
    files: frozenset[FileStat] = frozenset()  # Every file that the loader reads.
    is_copy_in_progress: bool = False

    @property
    def age_seconds(self) -> float:
        return time.time() - max((file.changed_ns for file in self.files), default=0) / 1e9


class ScannedVersion(NamedTuple):
    source: ModelSource
    snapshot: FileSnapshot
    has_config: bool
    step_models: tuple[ModelReference, ...] | None = None  # None unless it is an ensemble.


class ScanResult(NamedTuple):
    models: dict[str, ModelSource]
    unreadable_directories: list[Path]  # Their models must stay loaded.
    name_conflicts: list[str]
    errors: list[str]


def list_models(arguments: Sequence[ModelSource | ModelCollection]) -> ScanResult:
    scan = ScanResult({}, [], [], [])
    sources = [argument for argument in arguments if isinstance(argument, ModelSource)]
    for argument in arguments:
        if isinstance(argument, ModelCollection):
            sources += _scan_collection(argument.directory, scan)
    for source in sources:
        if scan.models.setdefault(source.name, source) is not source:
            count = sum(other.name == source.name for other in sources)
            scan.name_conflicts.append(
                f"{count} models are named {source.name}; rename them with NAME=MODEL"
            )
    return scan


def _scan_collection(directory: Path, scan: ScanResult) -> list[ModelSource]:
    try:
        # An unmounted volume appears as an empty directory.
        paths, reason = list_model_paths(directory), "it contains no model"
        # A network file with the name of a sibling directory is assumed to be its build input.
        paths = [path for path in paths if path.is_dir() or path.with_suffix("") not in paths]
    except OSError as error:
        paths, reason = [], str(error.strerror)
    if not paths:
        scan.unreadable_directories.append(directory)
        scan.errors.append(f"{directory}: {reason}; any models loaded from it stay loaded")
    sources = []
    for path in paths:
        try:
            sources.append(create_model_source(None, str(path)))
        except ModelError as error:
            scan.errors.append(str(error))
    return sources


def list_versions(model: ModelSource) -> dict[int, ScannedVersion]:
    return {
        source.version: ScannedVersion(
            source, create_snapshot(source), _has_config_file(source), list_step_models(source)
        )
        for source in list_source_versions(model)
    }


def _has_config_file(source: ModelSource) -> bool:
    directories = _list_directories(source)
    return any((directory / name).exists() for directory in directories for name in SETTINGS_FILES)


def create_snapshot(source: ModelSource) -> FileSnapshot:
    """Stats the files that the loader reads. Others, such as a log file, may change freely."""
    if source.location.startswith(HUB_SCHEME):
        return FileSnapshot()
    directories = _list_directories(source)
    children = [path for directory in directories for path in _list_children(directory)]
    paths = set(filter(_is_model_file, children)) if directories else {source.network_path}
    for directory, name in itertools.product(directories, ("model.toml", "config.pbtxt")):
        strings = _read_quoted_strings(directory / name)
        paths.update(base / string for string in strings for base in directories)
    exports = _list_children(source.network_path / "onnx")
    paths.update(path for path in exports if path.suffix == ".onnx")
    paths.update(_list_children(source.network_path / "model.onnx"))  # Triton allows a directory.
    for path in list(paths):
        if path.suffix == ".onnx" and (file := _stat_file(path)):
            paths.update(path.parent / name for name in _find_external_data(file))
    partial_files = (_stat_file(path) for path in children if _PARTIAL_FILE.fullmatch(path.name))
    cutoff_ns = time.time_ns() - _PARTIAL_FILE_TIMEOUT_SECONDS * 10**9
    is_copying = any(file and file.changed_ns > cutoff_ns for file in partial_files)
    return FileSnapshot(frozenset(filter(None, map(_stat_file, paths))), is_copying)


def _is_model_file(path: Path) -> bool:
    name = path.name
    return not name.startswith(".") and (name in _CONFIG_NAMES or name.endswith(_MODEL_SUFFIXES))


def _list_directories(source: ModelSource) -> list[Path]:
    return [path for path in {source.network_path, Path(source.location)} if path.is_dir()]


def _list_children(path: Path) -> list[Path]:
    return list(path.iterdir()) if path.is_dir() else []


def _stat_file(path: Path) -> FileStat | None:
    if not os.path.isfile(path):  # noqa: PTH113 (pathlib raises for a name that is too long)
        return None
    stat = path.stat()
    return FileStat(str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


def _read_quoted_strings(path: Path) -> list[str]:
    """Returns every string in a configuration file, since any may name a file, such as labels."""
    return _QUOTED_STRING.findall(path.read_text("utf-8", "replace")) if path.is_file() else []


@functools.lru_cache(4096)
def _find_external_data(graph_file: FileStat) -> frozenset[str]:
    """Searches the raw bytes: parsing would need ONNX, and as much memory as the model."""
    names, tail = set(), b""
    with Path(graph_file.path).open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            data = tail + chunk
            for match in _LOCATION_KEY.finditer(data):
                names.add(os.fsdecode(data[match.end() : match.end() + match[1][0]]))
            tail = data[-256:]
    return frozenset(names)


def format_public_error(error: FramelaneError, model: ModelSource, cache_dir: Path) -> str:
    """Returns the error's message, with each path reduced to its last component."""
    text = str(error).removeprefix(f"{model.location}: ")
    location = Path(model.location)
    # These may contain spaces, or be relative. Longer paths come first: they contain the shorter.
    paths = {location, location.absolute(), cache_dir, cache_dir.absolute()}
    for path in sorted(paths, key=lambda path: -len(str(path))):
        if len(path.parts) > 1:
            text = text.replace(str(path), path.name)
    # A file name that is not UTF-8 has surrogates, which protobuf rejects.
    return _PARENT_PATH.sub("", text).encode(errors="backslashreplace").decode()[:1000]
