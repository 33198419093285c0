"""Allocates one model's GPU memory, within its `memory_budget_mib`."""

from __future__ import annotations

import re
import threading
import weakref
from typing import Any

import cupy as cp

from framelane_server.backends.tensorrt.library import TRT_LOGGER, trt
from framelane_server.common.config import MIB
from framelane_server.common.errors import ModelError
from framelane_server.cuda.device import CudaError, runtime, supports_memory_pools

_OUT_OF_MEMORY = re.compile(r"out ?of ?memory|insufficient (device )?memory", re.IGNORECASE)


class GpuAllocationError(ModelError):
    """The model's budget or the GPU's memory is exhausted."""


class GpuAllocator(trt.IGpuAsyncAllocator):  # type: ignore[misc]
    """Allocates for TensorRT's builder, weights and temporary storage, and for lane buffers.

    TensorRT calls it from any thread, and interprets the address 0 as a failed allocation.
    """

    def __init__(self, budget_mib: int | None) -> None:
        super().__init__()
        self.used_bytes = 0
        self.rejection_reason = ""
        self._budget_mib = budget_mib
        self._size_by_address: dict[int, int] = {}
        self._lock = threading.RLock()  # The garbage collector can deallocate while it is held.

    def allocate_async(self, size: int, _alignment: int, _flags: int, stream: int) -> int:
        if not size:
            return 0
        with self._lock:
            if self._budget_mib and self.used_bytes + size > self._budget_mib * MIB:
                self.rejection_reason = (
                    f"cannot allocate {size / MIB:.1f} MiB: {self.used_bytes / MIB:.1f} MiB "
                    f"are in use, and memory_budget_mib is {self._budget_mib}"
                )
                return 0
            try:
                address = _allocate_memory(size, stream)
            except CudaError as error:
                self.rejection_reason = f"cannot allocate {size / MIB:.1f} MiB on the GPU ({error})"
                return 0
            if address:
                self._size_by_address[address] = size
                self.used_bytes += size
        return address

    def deallocate_async(self, address: int, stream: int) -> bool:
        with self._lock:
            self.used_bytes -= self._size_by_address.pop(address, 0)
        try:
            if stream and address and supports_memory_pools(runtime.getDevice()):
                runtime.freeAsync(address, stream)
            else:
                runtime.free(address)
        except CudaError:
            return False
        return True

    def allocate(self, size: int, alignment: int, flags: int) -> int:
        return self.allocate_async(size, alignment, flags, 0)

    def deallocate(self, address: int) -> bool:
        return self.deallocate_async(address, 0)

    def reallocate(self, _address: int, _alignment: int, _size: int) -> int:
        return 0  # TensorRT then falls back to `allocate`.

    def allocate_buffer(self, size: int) -> Any:
        """Return a CuPy pointer to `size` bytes, which are freed when it is collected."""
        size = max(1, size)
        if not (address := self.allocate(size, 0, 0)):
            raise self.create_error("the model does not fit in GPU memory")
        memory = cp.cuda.UnownedMemory(address, size, _BufferOwner(self, address))
        return cp.cuda.MemoryPointer(memory, 0)

    def create_error(self, summary: str, *, allocations_optional: bool = False) -> ModelError:
        """Return the error for a TensorRT call that has just failed.

        With `allocations_optional`, a rejected allocation is the cause only if TensorRT says so:
        the builder skips the tactics whose memory it cannot allocate, and continues.
        """
        rejection, self.rejection_reason = self.rejection_reason, ""
        reason = TRT_LOGGER.pop_last_error()
        if not rejection:
            return ModelError(f"{summary}: {reason}")
        if allocations_optional and not _OUT_OF_MEMORY.search(reason):
            return ModelError(f"{summary}: {reason} (an allocation was also rejected: {rejection})")
        return GpuAllocationError(f"{summary}: {rejection}")


def _allocate_memory(size: int, stream: int) -> int:
    """Return an address, or 0 during a capture without memory pools, which fails the capture.

    A graph records only stream-ordered allocations. It would reuse any other after it is freed.
    """
    if stream and supports_memory_pools(runtime.getDevice()):
        return int(runtime.mallocAsync(size, stream))
    return 0 if stream and runtime.streamIsCapturing(stream) else int(runtime.malloc(size))


class _BufferOwner:
    def __init__(self, allocator: GpuAllocator, address: int) -> None:
        weakref.finalize(self, allocator.deallocate, address).atexit = False


class OutputAllocator(trt.IOutputAllocator):  # type: ignore[misc]
    """A lane's output buffers. TensorRT calls it for outputs with dynamic shapes."""

    def __init__(self, allocator: GpuAllocator) -> None:
        super().__init__()
        self._allocator = allocator
        self.buffers: dict[str, Any] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}

    def reserve_buffer(self, name: str, size: int) -> int:
        if name not in self.buffers or self.buffers[name].mem.size < size:
            self.buffers[name] = self._allocator.allocate_buffer(size)
        return int(self.buffers[name].ptr)

    def reallocate_output_async(self, name: str, _address: int, size: int, *_unused: int) -> int:
        try:
            return self.reserve_buffer(name, size)
        except GpuAllocationError as error:
            self._allocator.rejection_reason = str(error)
            return 0

    def notify_shape(self, name: str, shape: Any) -> None:
        self.shapes[name] = tuple(shape)
