"""Frame buffers in GPU memory, and the CUDA stream of each decoder thread."""

from __future__ import annotations

import threading
from collections.abc import Sequence

import cupy as cp

from framelane_server.common.errors import DeviceLostError, OverloadedError
from framelane_server.cuda.device import CudaError, copy_memory_async


class GpuFrameMemory(threading.local):
    def __init__(self) -> None:
        # A decoder waits for its copy, which a priority keeps from queuing behind the engines.
        self.stream = cp.cuda.Stream(non_blocking=True, priority=-1)

    def allocate_buffer(self, byte_count: int) -> tuple[object, int]:
        try:
            memory = cp.cuda.Memory(byte_count)
        except CudaError as error:
            raise OverloadedError(f"the GPU has no memory for a video frame: {error}") from None
        return memory, memory.ptr

    def copy_ranges(self, target: int, sources: Sequence[tuple[int, int]]) -> None:
        """Also waits for the thread's earlier work, and raises if the GPU has failed."""
        stream = self.stream
        try:
            for address, byte_count in sources:
                copy_memory_async(target, address, byte_count, stream)
                target += byte_count
            stream.synchronize()
        except CudaError as error:
            raise DeviceLostError(f"the GPU has failed: {error}") from None

    def synchronise_stream(self) -> None:
        self.copy_ranges(0, ())
