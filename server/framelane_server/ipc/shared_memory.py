"""A client's registered memory, as a front end accesses it."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from framelane_server.common.descriptors import raise_if_descriptor_shortage
from framelane_server.common.errors import InvalidInputError, NotFoundError, quote_text

if TYPE_CHECKING:
    from framelane_server.frames.layout import MemoryRange


class RegisteredMemory(NamedTuple):
    """System memory is read and written, never mapped, so truncating it cannot cause SIGBUS."""

    key: int  # Unique among all registrations.
    name: str
    offset: int
    size: int
    start: int  # An offset in the file, or an address on the GPU.
    # For system memory:
    shm_key: str | None = None
    path: str | None = None
    # For GPU memory:
    gpu: int | None = None
    device_worker_id: int | None = None  # The one process in which `start` is valid.
    is_lost: bool = False  # A restarted device could not map it again.

    def resolve_range(self, memory_range: MemoryRange) -> int:
        """Validates `memory_range`, and returns its file offset or GPU address."""
        offset, size = memory_range.offset, memory_range.nbytes
        if min(offset, size) < 0 or offset + size > self.size:
            raise InvalidInputError(
                f"{size} bytes at offset {offset} do not fit in the memory "
                f"{quote_text(self.name)}, whose size is {self.size}"
            )
        return self.start + offset

    def read_range(self, memory_range: MemoryRange, destination: memoryview) -> None:
        if self.path is None:
            raise InvalidInputError("an image file cannot be in GPU memory")
        position = self.resolve_range(memory_range)
        try:
            with Path(self.path).open("rb", buffering=0) as file:
                while destination:
                    byte_count = os.preadv(file.fileno(), [destination], position)
                    if not byte_count:
                        raise self._create_truncation_error()
                    destination, position = destination[byte_count:], position + byte_count
        except OSError as error:
            raise_if_descriptor_shortage(error)
            raise

    def write_range(self, memory_range: MemoryRange, data: memoryview) -> None:
        assert self.path is not None
        position = self.resolve_range(memory_range)
        try:
            with Path(self.path).open("r+b", buffering=0) as file:
                if os.fstat(file.fileno()).st_size < position + len(data):
                    raise self._create_truncation_error()
                while data:
                    byte_count = os.pwrite(file.fileno(), data, position)
                    data, position = data[byte_count:], position + byte_count
        except OSError as error:
            raise_if_descriptor_shortage(error)
            raise InvalidInputError(
                f"cannot write to the memory {quote_text(self.name)}: {error.strerror}"
            ) from error

    def _create_truncation_error(self) -> InvalidInputError:
        return InvalidInputError(f"the memory {quote_text(self.name)} has been truncated")


def create_unknown_memory_error(name: str) -> NotFoundError:
    return NotFoundError(f"no memory is registered as {quote_text(name)}")
