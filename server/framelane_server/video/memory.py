"""The memory of a device's video streams: their shared limit, and each one's frame buffers."""

from __future__ import annotations

import ctypes
import mmap
import threading
from collections.abc import Sequence
from typing import Protocol

from framelane_server.common.config import MIB
from framelane_server.common.errors import OverloadedError
from framelane_server.frames.device_frame import FrameBlock
from framelane_server.telemetry import metrics

RESERVED_FRAME_COUNT = 6  # Every stream has this many buffers within the limit.
# A stream that is faster than real time has more frames in flight, so that batches fill.
_MAX_FRAME_COUNT = 48
_MAX_STREAM_FRAME_BYTES = 160 * MIB


class FrameMemory(Protocol):
    """Host or GPU memory. Decoder threads call these methods, which block."""

    def allocate_buffer(self, byte_count: int) -> tuple[object, int]:
        """Returns an object that owns the memory, and its address."""

    def copy_ranges(self, target: int, sources: Sequence[tuple[int, int]]) -> None:
        """Concatenates ranges, each an address and a size, at `target`."""


class HostFrameMemory:
    def allocate_buffer(self, byte_count: int) -> tuple[object, int]:
        # Unlike the heap, a mapping always returns to the system.
        mapping = mmap.mmap(-1, byte_count, mmap.MAP_PRIVATE)
        buffer = (ctypes.c_ubyte * 1).from_buffer(mapping)
        return buffer, ctypes.addressof(buffer)

    def copy_ranges(self, target: int, sources: Sequence[tuple[int, int]]) -> None:
        for address, byte_count in sources:
            ctypes.memmove(target, address, byte_count)
            target += byte_count


class MemoryBudget:
    """Counts the bytes of all decoders and frame buffers on a device. It is thread-safe."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes, self.used_bytes = max_bytes, 0
        self._lock = threading.Lock()

    def add_bytes(self, byte_count: int) -> None:
        with self._lock:
            if byte_count > 0 and self.used_bytes + byte_count > self.max_bytes:
                raise OverloadedError(
                    f"the video needs {-(-byte_count // MIB)} MiB more for decoding, and streams "
                    f"use {self.used_bytes // MIB} of {self.max_bytes // MIB} MiB (--max-video-mib)"
                )
            self.used_bytes += byte_count
            metrics.VIDEO_MEMORY.labels().inc(byte_count)


class FrameBuffers:
    """One stream's buffers. No other stream uses them, so a stalled one holds only its own.

    The thread that is decoding the stream acquires them, and the event loop releases them.
    """

    def __init__(self, memory: FrameMemory, budget: MemoryBudget) -> None:
        self._memory, self._budget = memory, budget
        self._buffers: dict[int, tuple[object, int]] = {}  # The owner and size, by address.
        self._free_addresses: list[int] = []
        self._frame_bytes = self._decoder_bytes = self._charged_bytes = 0

    @property
    def max_frame_count(self) -> int:
        """The number of frames that the stream should have in flight."""
        if not self._frame_bytes or 2 * self._budget.used_bytes > self._budget.max_bytes:
            return min(max(RESERVED_FRAME_COUNT, len(self._buffers)), _MAX_FRAME_COUNT)
        count = _MAX_STREAM_FRAME_BYTES // self._frame_bytes
        return min(max(RESERVED_FRAME_COUNT, count), _MAX_FRAME_COUNT)

    def reserve_memory(self, frame_bytes: int, decoder_bytes: int) -> None:
        """Charges a new picture format to the budget, instead of the previous one."""
        self._frame_bytes, self._decoder_bytes = frame_bytes, decoder_bytes
        self._update_charge()

    def copy_frame(self, sources: Sequence[tuple[int, int]], byte_count: int) -> FrameBlock:
        """Returns a buffer that holds `sources`, whose sizes add up to `byte_count`."""
        address = self._acquire_buffer(byte_count)
        self._memory.copy_ranges(address, sources)
        return FrameBlock(self, address, byte_count)

    def free(self, address: int, _byte_count: int, /) -> None:
        self._free_addresses.append(address)

    def close(self) -> None:
        """Frees every buffer. No frame may be in use."""
        self._buffers.clear()
        self.reserve_memory(0, 0)

    def _acquire_buffer(self, byte_count: int) -> int:
        while self._free_addresses:
            if self._buffers[address := self._free_addresses.pop()][1] == byte_count:
                return address
            del self._buffers[address]
        self._update_charge(byte_count)
        owner, address = self._memory.allocate_buffer(byte_count)
        self._buffers[address] = owner, byte_count
        return address

    def _update_charge(self, extra_bytes: int = 0) -> None:
        buffer_bytes = extra_bytes + sum([size for _, size in self._buffers.values()])
        total = self._decoder_bytes + max(buffer_bytes, RESERVED_FRAME_COUNT * self._frame_bytes)
        self._budget.add_bytes(total - self._charged_bytes)
        self._charged_bytes = total
