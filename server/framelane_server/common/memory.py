"""Low-level memory utilities: anonymous files, alignment and glibc malloc tuning."""

from __future__ import annotations

import asyncio
import bisect
import contextlib
import ctypes
import os
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from framelane_server.common.config import MIB

ALIGNMENT = 256

_MFD_CLOEXEC = 1
_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = 1, -1, -3, -8
_FASTBIN_BYTES, _TRIM_BYTES = 128, 128 * MIB

# The keys of the models that this process is loading. A front end may share the process.
loading_model_keys: set[str] = set()
_active_trims: set[object] = set()
_libc = ctypes.CDLL(None, use_errno=True)


class DeviceMemory(NamedTuple):
    address: int
    size: int


def create_memfd(label: str) -> int:
    """Replaces `os.memfd_create`, which conda's Pythons lack because they target an old glibc."""
    fd: int = _libc.memfd_create(label.encode(), _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def align_size(size: int, alignment: int = ALIGNMENT) -> int:
    return -(-size // alignment) * alignment


def configure_malloc() -> None:
    """By default glibc returns each request's buffers to the kernel, and faults them in again."""
    _libc.mallopt(_M_MMAP_THRESHOLD, 32 * MIB)
    _libc.mallopt(_M_TRIM_THRESHOLD, _TRIM_BYTES)


def use_single_malloc_arena() -> None:
    """Each of gRPC's threads would otherwise keep a heap as large as its peak usage."""
    _libc.mallopt(_M_ARENA_MAX, 1)


def release_free_memory() -> None:
    _libc.malloc_trim(0)


@contextlib.contextmanager
def trim_freed_memory() -> Iterator[None]:
    """Returns memory freed in the body to the kernel: loading a model frees gigabytes. Blocks.

    `malloc_trim` skips the top of each thread's heap, which only a low trim threshold releases,
    and only if no fastbin chunk lies above it.
    """
    token = object()
    _active_trims.add(token)
    _libc.mallopt(_M_TRIM_THRESHOLD, MIB)
    _libc.mallopt(_M_MXFAST, 0)
    try:
        yield
    finally:
        release_free_memory()
        _active_trims.remove(token)
        if not _active_trims:
            _libc.mallopt(_M_TRIM_THRESHOLD, _TRIM_BYTES)
            _libc.mallopt(_M_MXFAST, _FASTBIN_BYTES)


class Allocator:
    """A first-fit allocator. Waiters are served in FIFO order, so a large one is not starved."""

    def __init__(self, start: int, size: int) -> None:
        self._free_ranges = [(start, start + size)]  # Sorted, and never adjacent.
        self._waiters: deque[tuple[int, asyncio.Future[int]]] = deque()

    def try_allocate(self, size: int) -> int | None:
        """Returns None where `allocate` would wait."""
        return None if self._waiters else self._claim_range(size)

    async def allocate(self, size: int) -> int:
        if not self._waiters and (offset := self._claim_range(size)) is not None:
            return offset
        waiter: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._waiters.append((size, waiter))
        try:
            return await waiter
        except asyncio.CancelledError:
            if waiter.cancelled():
                self._wake_waiters()
            else:
                self.free(waiter.result(), size)
            raise

    def free(self, offset: int, size: int) -> None:
        ranges, start, end = self._free_ranges, offset, offset + size
        first = last = bisect.bisect(ranges, (start,))
        if last < len(ranges) and ranges[last][0] == end:
            end = ranges[last][1]
            last += 1
        if first and ranges[first - 1][1] == start:
            first -= 1
            start = ranges[first][0]
        ranges[first:last] = [(start, end)]
        if self._waiters:
            self._wake_waiters()

    def _claim_range(self, size: int) -> int | None:
        for index, (start, end) in enumerate(self._free_ranges):
            if end - start >= size:
                if end - start > size:
                    self._free_ranges[index] = start + size, end
                else:
                    del self._free_ranges[index]
                return start
        return None

    def _wake_waiters(self) -> None:
        while self._waiters:
            size, waiter = self._waiters[0]
            if not waiter.cancelled():
                if (offset := self._claim_range(size)) is None:
                    return
                waiter.set_result(offset)
            self._waiters.popleft()
