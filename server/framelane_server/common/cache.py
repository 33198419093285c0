"""On-disk cache of engines and exported models, keyed by all that their content depends on."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import logging
import mmap
import os
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from framelane_server.common.errors import StartupError

log = logging.getLogger(__name__)

_DIGEST_BYTES = hashlib.sha256().digest_size
_BLOCK_BYTES = 2 << 20  # Large, because each block reacquires the GIL twice.


class FileCache:
    """Each file starts with the SHA-256 of the rest, since TensorRT trusts the plans it loads."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def read_entry(self, key: str) -> bytes | None:
        content = self.map_entry(key)
        return None if content is None else bytes(content)

    def map_entry(self, key: str) -> memoryview | None:
        """Maps an entry, so that all its readers share the kernel's page cache.

        The mapping stays valid, because entries are replaced or deleted, never modified in place.
        """
        path, hasher = self._get_path(key), hashlib.sha256()
        try:
            with path.open("rb", buffering=0) as file:
                expected, block = file.read(_DIGEST_BYTES), memoryview(bytearray(_BLOCK_BYTES))
                # Through the mapping, an unreadable sector would kill the process with SIGBUS.
                while byte_count := file.readinto(block):
                    hasher.update(block[:byte_count])
                if hasher.digest() == expected:
                    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
                    return memoryview(mapping)[_DIGEST_BYTES:]
        except OSError:
            return None
        log.warning("%s is corrupt, and will be rebuilt", path)
        return None

    def write_entry(self, key: str, content: bytes) -> None:
        """Replaces an entry atomically, so that no process reads a partial file."""
        with self._prepare_write(), TemporaryDirectory(dir=self._directory, prefix=".") as staging:
            partial_path = Path(staging, "entry")
            with partial_path.open("wb") as file:
                file.writelines([hashlib.sha256(content).digest(), content])
            partial_path.replace(self._get_path(key))

    @contextlib.contextmanager
    def lock_entry(self, key: str) -> Iterator[None]:
        """Locks an entry across processes. The kernel releases the lock if its owner exits."""
        with self._prepare_write():
            file = self._get_path(key).with_suffix(".lock").open("w")
        with file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    @contextlib.contextmanager
    def _prepare_write(self) -> Iterator[None]:
        """Creates the directory, and converts an `OSError` in the body to `StartupError`."""
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
            yield
        except OSError as error:
            raise StartupError(
                f"cannot write to the cache {self._directory}: "
                f"{os.strerror(error.errno or 0).lower()}; choose another with --cache-dir"
            ) from error

    def _get_path(self, key: str) -> Path:
        return self._directory / hashlib.sha256(key.encode()).hexdigest()[:32]
