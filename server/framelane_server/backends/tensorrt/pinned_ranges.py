"""Pins the ranges of callers' system memory that recur, so that the GPU copies them directly.

The CPU never accesses these mappings, so truncating a file cannot cause SIGBUS. But the GPU would
go on reading the removed pages, so each use first checks that every page is still mapped.
"""

from __future__ import annotations

import asyncio
import logging
import mmap
import os
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from framelane_server.common.config import MIB
from framelane_server.cuda.device import create_thread_pool, runtime
from framelane_server.scheduling.jobs import Job, SharedRange

log = logging.getLogger(__name__)

_MAX_PINNED_BYTES = 1024 * MIB
_MAX_RANGES = 4096
_EXPIRY_SECONDS = 5.0  # A range is unpinned once it has been unused for between one and two.
_PRESENT_FLAGS = bytes(range(0x80, 0x100))  # The last byte of a mapped page's pagemap entry.


@dataclass(slots=True)
class _Range:
    pin: Future[NDArray[np.uint8]] | None = None  # It yields the pinned pages.
    pinned_bytes: int = 0
    job_count: int = 0
    is_recent: bool = True
    is_unusable: bool = False


class PinnedRanges:
    """Only the event loop uses it. Pinning and unpinning block, so they run in a thread."""

    def __init__(self, ring_address: int) -> None:
        self._ring_address = ring_address
        self._ranges: dict[tuple[SharedRange, int], _Range] = {}
        self._ranges_by_job: dict[int, _Range] = {}
        self._pinned_bytes = 0
        self._thread = create_thread_pool(1, "pin")
        self._page_map = -1  # The thread opens it. Some sandboxes have none, and so pin nothing.

    def acquire_range(self, job: Job) -> bool:
        """Points `job.offset` at its `shared_range`, if that is pinned. A second use pins it."""
        assert job.shared_range is not None
        if (entry := self._ranges.get(key := (job.shared_range, job.size))) is None:
            if not self._ranges:
                asyncio.get_running_loop().call_later(_EXPIRY_SECONDS, self._expire_ranges)
            if len(self._ranges) < _MAX_RANGES:
                self._ranges[key] = _Range()
            return False
        entry.is_recent = True
        if entry.is_unusable:
            return False
        if entry.pin is None and self._pinned_bytes + job.size <= _MAX_PINNED_BYTES:
            entry.pin, entry.pinned_bytes = self._thread.submit(self._pin_range, *key), job.size
            self._pinned_bytes += job.size
        if entry.pin is None or not entry.pin.done():
            return False
        if error := entry.pin.exception() or self._check_pages(entry.pin.result()):
            log.debug("A range of %d bytes of registered memory is copied: %s", job.size, error)
            entry.is_unusable = True
            return False
        address = entry.pin.result().ctypes.data + job.shared_range.position % mmap.PAGESIZE
        job.offset = address - self._ring_address
        entry.job_count += 1
        self._ranges_by_job[job.id] = entry
        return True

    def release_range(self, job_id: int) -> None:
        """Does nothing unless `acquire_range` returned True for the job."""
        if entry := self._ranges_by_job.pop(job_id, None):
            entry.job_count -= 1

    def _pin_range(self, shared_range: SharedRange, size: int) -> NDArray[np.uint8]:
        if self._page_map < 0:
            self._page_map = os.open("/proc/self/pagemap", os.O_RDONLY)
        _, path, position = shared_range
        start, end = position - position % mmap.PAGESIZE, position + size
        with Path(path).open("r+b", buffering=0) as file:
            # Pinning a hole would allocate its pages, and charge them to the server.
            if file.seek(start, os.SEEK_HOLE) < end:
                raise ValueError("it has pages that were never written")
            flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
            mapping = mmap.mmap(file.fileno(), end - start, flags, offset=start)
        pages = np.frombuffer(mapping, np.uint8)
        runtime.hostRegister(pages.ctypes.data, pages.size, 0)
        return pages

    def _check_pages(self, pages: NDArray[np.uint8]) -> str | None:
        """Returns the reason why `pages` are stale, if they are."""
        first_page, page_count = pages.ctypes.data // mmap.PAGESIZE, -(-pages.size // mmap.PAGESIZE)
        flags = os.pread(self._page_map, 8 * page_count, 8 * first_page)[7::8]
        is_mapped = len(flags) == page_count and not flags.translate(None, _PRESENT_FLAGS)
        return None if is_mapped else "its file was truncated"

    def _expire_ranges(self) -> None:
        for key, entry in list(self._ranges.items()):
            if not (entry.is_recent or entry.job_count):
                del self._ranges[key]
            if entry.pin and not entry.job_count and (entry.is_unusable or not entry.is_recent):
                self._thread.submit(_unpin_range, entry.pin)
                self._pinned_bytes -= entry.pinned_bytes
                entry.pin = None
            entry.is_recent = False
        if self._ranges:
            asyncio.get_running_loop().call_later(_EXPIRY_SECONDS, self._expire_ranges)


def _unpin_range(pin: Future[NDArray[np.uint8]]) -> None:
    """The mapping closes with the last reference to `pin`."""
    if not pin.exception():
        runtime.hostUnregister(pin.result().ctypes.data)
