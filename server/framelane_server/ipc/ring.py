"""The shared memory through which frames reach the device processes.

Each front end allocates from its own partition, so no lock is shared between processes. The
partitions come first, and are pinned. Next, each front end has an overflow area for frames larger
than its partition, whose pages are resident only while they hold a frame. Last is a table of the
number of jobs that each front end has in flight on each device.
"""

from __future__ import annotations

import ctypes
import mmap
import os
from dataclasses import dataclass

from framelane_server.common.config import MAX_DEVICES
from framelane_server.common.memory import ALIGNMENT, Allocator, align_size, create_memfd


@dataclass(frozen=True, slots=True)
class Ring:
    """A memfd, which cannot be opened by name, and is freed when its last process exits."""

    fd: int
    partition_count: int
    partition_bytes: int
    overflow_bytes: int

    @classmethod
    def create(cls, partition_count: int, total_bytes: int, max_frame_bytes: int) -> Ring:
        partition_bytes = align_size(total_bytes // partition_count, mmap.PAGESIZE)
        overflow_bytes = align_size(max_frame_bytes, mmap.PAGESIZE)
        ring = cls(create_memfd("framelane-ring"), partition_count, partition_bytes, overflow_bytes)
        table_offset = ring.get_overflow_offset(partition_count)
        os.ftruncate(ring.fd, table_offset + 4 * partition_count * MAX_DEVICES)
        return ring

    @property
    def pinned_bytes(self) -> int:
        return self.partition_count * self.partition_bytes

    def map_memory(self) -> mmap.mmap:
        return mmap.mmap(self.fd, 0)

    def map_job_counts(self) -> list[memoryview]:
        """Returns job counts by device, then by front end. A front end writes only its own."""
        count = self.partition_count
        table = memoryview(mmap.mmap(self.fd, 0, offset=self.get_overflow_offset(count))).cast("I")
        return [table[index * count : (index + 1) * count] for index in range(MAX_DEVICES)]

    def get_overflow_offset(self, partition_index: int) -> int:
        return self.pinned_bytes + partition_index * self.overflow_bytes

    def clear_partition(self, index: int) -> None:
        """Releases what an exited front end held. No device may still be reading its frames."""
        with self.map_memory() as memory:
            memory.madvise(mmap.MADV_REMOVE, self.get_overflow_offset(index), self.overflow_bytes)
        for job_counts in self.map_job_counts():
            job_counts[index] = 0


class RingWriter:
    """Allocates from one front end's partition and overflow area."""

    def __init__(self, ring: Ring, partition_index: int) -> None:
        self.memory = memoryview(ring.map_memory())
        self.max_frame_bytes = max(ring.partition_bytes, ring.overflow_bytes)
        self.partition_bytes = ring.partition_bytes
        self._partition = Allocator(partition_index * ring.partition_bytes, ring.partition_bytes)
        self._overflow = Allocator(ring.get_overflow_offset(partition_index), ring.overflow_bytes)

    def try_allocate(self, size: int) -> int | None:
        """Returns None where `allocate` would wait. `size` must fit in the partition."""
        return self._partition.try_allocate(-(-size // ALIGNMENT) * ALIGNMENT)

    async def allocate(self, size: int) -> int:
        if size <= self.partition_bytes:
            return await self._partition.allocate(align_size(size))
        return await self._overflow.allocate(align_size(size, mmap.PAGESIZE))

    def free(self, offset: int, size: int) -> None:
        if size <= self.partition_bytes:
            self._partition.free(offset, -(-size // ALIGNMENT) * ALIGNMENT)
        else:
            self.release_pages(offset, size)
            self._overflow.free(offset, align_size(size, mmap.PAGESIZE))

    def release_pages(self, offset: int, size: int) -> None:
        """Returns an overflow frame's pages to the kernel. `mmap.madvise` would hold the GIL."""
        start = ctypes.byref(ctypes.c_char.from_buffer(self.memory, offset))
        libc = ctypes.CDLL(None, use_errno=True)
        if libc.madvise(start, ctypes.c_size_t(align_size(size, mmap.PAGESIZE)), mmap.MADV_REMOVE):
            raise OSError(ctypes.get_errno(), f"cannot release {size} ring bytes at {offset}")
