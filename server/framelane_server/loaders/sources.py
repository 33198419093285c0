"""Parses the command line's `[NAME=]MODEL`. Has no slow imports, so any process can use it."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from framelane_server.common.errors import ModelError

HUB_SCHEME = "hf://"
NETWORK_SUFFIXES = (".onnx", ".plan", ".engine")
SETTINGS_FILES = ("model.toml", "config.pbtxt", "config.json")
MAX_VERSION = 2**63 - 1  # Triton's limit. A timestamp in nanoseconds fits.

_NETWORK_FILES = ("model.onnx", "model.plan")
_VERSION_PATTERN = re.compile(r"0|[1-9][0-9]*")
# Names appear in URLs, metric labels and file names.
_NAME_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")
_INVALID_NAME_CHARACTERS = re.compile(r"[^A-Za-z0-9._-]+")
_HUB_LOCATION_PATTERN = re.compile(HUB_SCHEME + r"([\w.-]+/[\w.-]+)(?:@(\S+))?", re.ASCII)


@dataclass(frozen=True, slots=True)
class ModelSource:
    """A model's location, and the name that it is served under."""

    name: str
    location: str  # `hf://owner/name[@revision]`, a network file, or a model directory.
    version: int = 1
    has_version_directory: bool = False
    generation: int = 0
    step_keys: tuple[str, ...] | None = None  # For an ensemble: the `key` of each step's model.

    @property
    def network_path(self) -> Path:
        """The network file of a local model, or the directory that contains it."""
        return Path(self.location, str(self.version) if self.has_version_directory else "")

    @property
    def key(self) -> str:
        """The `ModelInfo.key` of the loaded model."""
        return f"{self.name}/{self.version}/{self.generation}"


@dataclass(frozen=True, slots=True)
class ModelCollection:
    """A directory of models, each served under its own name."""

    directory: Path


def parse_model_argument(text: str, allow_empty: bool = False) -> ModelSource | ModelCollection:
    """Parses `[NAME=]MODEL`. With `allow_empty`, a directory with no model is a collection."""
    name, location = _split_argument(text)
    try:
        if not _is_collection(location, allow_empty and name is None):
            return parse_source(text)
    except OSError as error:
        raise ModelError(f"{location}: {error}") from error
    if name is not None:
        raise ModelError(f"{location} is a directory of models, which cannot share the name {name}")
    return ModelCollection(Path(location))


def parse_source(text: str) -> ModelSource:
    """Parses `[NAME=]MODEL`, and selects the highest version up to `MAX_VERSION`."""
    source = create_model_source(*_split_argument(text))
    try:
        versions = list_source_versions(source)
    except OSError as error:
        raise ModelError(f"{source.location}: {error}") from error
    return max(versions, key=lambda entry: (entry.version <= MAX_VERSION, entry.version))


def create_model_source(name: str | None, location: str) -> ModelSource:
    """Validates `name`, which defaults to that of the directory, file or repository."""
    if location.startswith(HUB_SCHEME):
        base_name = split_hub_location(location)[0].partition("/")[2]
    else:
        path = Path(os.path.abspath(location))  # noqa: PTH100 (`resolve` would follow links)
        base_name = path.stem if path.suffix in NETWORK_SUFFIXES else path.name
    if name is None:
        name = _INVALID_NAME_CHARACTERS.sub("-", base_name).strip("._-") or base_name
    if not _NAME_PATTERN.fullmatch(name):
        raise ModelError(
            f"{name!r} cannot be a model's name: write NAME={location}, where NAME is up to 128 "
            "ASCII letters, digits, '.', '_' and '-', and starts with a letter or digit"
        )
    return ModelSource(name, location)


def split_hub_location(location: str) -> tuple[str, str | None]:
    """Returns the repository and revision of an `hf://` location."""
    if match := _HUB_LOCATION_PATTERN.fullmatch(location):
        return match[1], match[2]
    raise ModelError(f"{location}: expected hf://owner/name or hf://owner/name@revision")


def list_source_versions(source: ModelSource) -> list[ModelSource]:
    """Lists a model's versions in ascending order. An unversioned model is version 1."""
    numbers = [] if source.location.startswith(HUB_SCHEME) else _list_versions(source.location)
    versions = [replace(source, version=number, has_version_directory=True) for number in numbers]
    return versions or [replace(source, version=1, has_version_directory=False)]


def list_model_paths(directory: Path) -> list[Path]:
    """Lists the subdirectories and network files of `directory`, if any of them is a model.

    A subdirectory with no model is included, so that it fails to load instead of being skipped.
    """
    paths = [
        path
        for path in sorted(directory.iterdir())
        if not path.name.startswith(".") and path.name != "lost+found"
    ]
    subdirectories = [path for path in paths if path.is_dir()]
    files = [path for path in paths if path.suffix in NETWORK_SUFFIXES and path.is_file()]
    return subdirectories + files if files or any(map(_is_model, subdirectories)) else []


def _is_collection(location: str, allow_empty: bool) -> bool:
    directory = Path(location)
    if location.startswith(HUB_SCHEME) or not directory.is_dir() or _has_model_file(directory):
        return False
    paths = list_model_paths(directory)
    if _list_versions(directory):
        return any(_is_model(path) for path in paths if not _VERSION_PATTERN.fullmatch(path.name))
    return bool(paths) or allow_empty


def _is_model(directory: Path) -> bool:
    try:
        return _has_model_file(directory) or any(
            _has_model_file(directory / str(version)) for version in _list_versions(directory)
        )
    except PermissionError:
        return False


def _list_versions(location: str | Path) -> list[int]:
    directory = Path(location)
    if not directory.is_dir() or _has_model_file(directory, ("config.json",)):
        return []
    paths = (path for path in directory.iterdir() if _VERSION_PATTERN.fullmatch(path.name))
    return sorted(int(path.name) for path in paths if path.is_dir())


def _has_model_file(directory: Path, config_files: tuple[str, ...] = SETTINGS_FILES) -> bool:
    return any((directory / name).exists() for name in config_files + _NETWORK_FILES)


def _split_argument(text: str) -> tuple[str | None, str]:
    name, separator, location = text.partition("=")
    is_named = bool(separator) and "/" not in name and not os.path.lexists(text)
    if not is_named:
        location = text
    if not location:
        raise ModelError(f"{text!r} names no model: expected [NAME=]MODEL")
    # Shells do not expand the tilde in NAME=~/model.
    location = os.path.expanduser(location)  # noqa: PTH111 (pathlib raises on ~unknown)
    return name if is_named else None, location
