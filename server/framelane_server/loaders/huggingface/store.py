"""Access to a checkpoint's files, whether local or on the hub."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Protocol

from framelane_server.common.errors import ModelError
from framelane_server.loaders.model_config import Table, read_text

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
_WEIGHTS_HINT = (
    ", and pickled weights are never read: serve a revision that has it, such as the hub's "
    "conversion in @refs/pr/N, or a copy from save_pretrained in one shard"
)


class MissingFileError(ModelError):
    """A checkpoint lacks a file, or the hub is unreachable."""


class CheckpointStore(Protocol):
    def has_local_file(self, filename: str) -> bool:
        """Returns whether the file is available without a download."""

    def fetch_file(self, filename: str) -> Path:
        """Returns the file's local path, or raises `MissingFileError`."""


class LocalCheckpointStore:
    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def has_local_file(self, filename: str) -> bool:
        return (self._directory / filename).is_file()

    def fetch_file(self, filename: str) -> Path:
        if not self.has_local_file(filename):
            raise create_missing_file_error(filename)
        return self._directory / filename


def create_missing_file_error(filename: str) -> MissingFileError:
    reason = _WEIGHTS_HINT if filename == WEIGHTS_FILE else ""
    return MissingFileError(f"{filename} is missing{reason}")


def read_json(store: CheckpointStore, filename: str) -> Table:
    """Reads a JSON object, and omits its null values."""
    try:
        values = json.loads(
            read_text(store.fetch_file(filename)),
            object_pairs_hook=lambda pairs: {k: v for k, v in pairs if v is not None},
        )
    except ValueError as error:
        raise ModelError(f"{filename} is not valid JSON: {error}") from error
    if not isinstance(values, dict):
        raise ModelError(f"{filename} does not contain a JSON object")
    return Table(values, f"{filename}: ")
