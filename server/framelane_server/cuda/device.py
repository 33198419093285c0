"""The CUDA device: thread binding, identity, events, and memory outside CuPy's pool."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

import cupy as cp
import numpy as np
from numpy.typing import DTypeLike, NDArray

from framelane_server.common.errors import InvalidInputError
from framelane_server.common.memory import DeviceMemory

runtime = cp.cuda.runtime
CudaError = (runtime.CUDARuntimeError, cp.cuda.driver.CUDADriverError)

_IPC_HANDLE_BYTES = 64
_LAZY_PEER_ACCESS = 1  # CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS.
_NO_NVTX_RANGE = contextlib.nullcontext()


class _IpcHandle(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * _IPC_HANDLE_BYTES),)


def bind_device(index: int) -> None:
    """Make GPU `index`'s context current: driver calls fail in a thread that has none."""
    runtime.setDevice(index)
    runtime.free(0)


def create_thread_pool(thread_count: int, name: str) -> ThreadPoolExecutor:
    """Create a pool whose threads are bound to the current GPU."""
    return ThreadPoolExecutor(thread_count, name, bind_device, (runtime.getDevice(),))


def call_driver(function: str, *arguments: object) -> None:
    """Call a driver function that CuPy does not wrap.

    `cuda.bindings` cannot replace this: in some releases `cuGraphGetEdges` returns freed memory.
    """
    if status := getattr(ctypes.CDLL("libcuda.so.1"), function)(*arguments):
        raise cp.cuda.driver.CUDADriverError(status)


def describe_device() -> str:
    properties = runtime.getDeviceProperties(runtime.getDevice())
    return (
        f"{properties['name'].decode()} (compute capability {properties['major']}."
        f"{properties['minor']}, {properties['multiProcessorCount']} multiprocessors)"
    )


def get_uuid() -> str:
    """Identify the current GPU, or MIG instance, regardless of CUDA_VISIBLE_DEVICES."""
    device, uuid = ctypes.c_int(), ctypes.create_string_buffer(16)
    call_driver("cuDeviceGet", ctypes.byref(device), runtime.getDevice())
    call_driver("cuDeviceGetUuid_v2", uuid, device)
    return uuid.raw.hex()


@functools.cache
def supports_memory_pools(device: int) -> bool:
    """Some vGPUs do not, and then reject `mallocAsync`, `freeAsync` and every memory pool call."""
    return bool(runtime.deviceGetAttribute(runtime.cudaDevAttrMemoryPoolsSupported, device))


def get_capability_major() -> int:
    return int(runtime.getDeviceProperties(runtime.getDevice())["major"])


def create_event(enable_timing: bool = False) -> Any:
    """Create a blocking-sync event: a thread that waits for it sleeps instead of spinning."""
    return cp.cuda.Event(block=True, disable_timing=not enable_timing)


def get_elapsed_seconds(start: Any, end: Any) -> float:
    return float(runtime.eventElapsedTime(start.ptr, end.ptr)) / 1000


def copy_memory_async(target: int, source: int, size: int, stream: Any) -> None:
    if size:
        runtime.memcpyAsync(target, source, size, runtime.memcpyDefault, stream.ptr)


def mark_nvtx_range(name: str, enabled: bool) -> contextlib.AbstractContextManager[object]:
    if not enabled:
        return _NO_NVTX_RANGE
    from cupyx.profiler import time_range  # Slow: it imports SciPy, if that is installed.

    return cast(contextlib.AbstractContextManager[object], time_range(name))


def release_free_memory() -> None:
    cp.get_default_memory_pool().free_all_blocks()
    cp.get_default_pinned_memory_pool().free_all_blocks()
    if supports_memory_pools(device := runtime.getDevice()):
        runtime.memPoolTrimTo(runtime.deviceGetDefaultMemPool(device), 0)


def allocate_pinned_array(shape: int | tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Allocate host memory that kernels and asynchronous copies access at the same address."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, cp.cuda.alloc_pinned_memory(max(1, size)))


def open_ipc(handle: bytes) -> DeviceMemory:
    """Map the memory that another process exported as `handle`. It must be on the current GPU."""
    if len(handle) != _IPC_HANDLE_BYTES:
        raise InvalidInputError(
            f"a CUDA IPC handle has {_IPC_HANDLE_BYTES} bytes, not {len(handle)}"
        )
    pointer, ipc_handle = ctypes.c_uint64(), _IpcHandle.from_buffer_copy(handle)
    try:  # CuPy 14.3's wrapper fails on a handle that has a byte above 127.
        call_driver("cuIpcOpenMemHandle_v2", ctypes.byref(pointer), ipc_handle, _LAZY_PEER_ACCESS)
    except CudaError as error:
        raise InvalidInputError(f"cannot open the CUDA IPC handle: {error}") from error
    address = pointer.value
    if (owner := runtime.pointerGetAttributes(address).device) != runtime.getDevice():
        runtime.ipcCloseMemHandle(address)  # Peer access lets it open on the wrong GPU.
        raise InvalidInputError(f"the memory is on GPU {owner}")
    # The size comes from the driver, because the caller's is untrusted.
    base, size = ctypes.c_uint64(), ctypes.c_size_t()
    call_driver("cuMemGetAddressRange_v2", ctypes.byref(base), ctypes.byref(size), pointer)
    return DeviceMemory(address, base.value + size.value - address)
