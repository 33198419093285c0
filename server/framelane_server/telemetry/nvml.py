"""Reads the utilisation, memory and power of the server's GPUs from NVML."""

from __future__ import annotations

import contextlib
import ctypes
import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from uuid import UUID

from framelane_server.telemetry.store import get_process_store

log = logging.getLogger(__name__)

GPU_IN_USE_KEY = "gpu"  # Starts a key in the metric store. The GPU's UUID follows.
_TIMEOUT_SECONDS = 2

GpuReadings = dict[str, dict[str, float]]  # By quantity, then by UUID.


def register_gpu(ordinal: int) -> None:
    """Publishes the UUID of this process's GPU to the supervisor. CUDA must be initialised.

    Only CUDA can resolve `ordinal`: NVML orders GPUs differently, and ignores CUDA_VISIBLE_DEVICES.
    """
    driver, device = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    uuid = ctypes.create_string_buffer(16)
    if driver.cuDeviceGet(ctypes.byref(device), ordinal) or driver.cuDeviceGetUuid(uuid, device):
        log.warning("GPU %d has no UUID, so /metrics omits its utilisation and memory", ordinal)
        return
    get_process_store().get_values((GPU_IN_USE_KEY, f"GPU-{UUID(bytes=uuid.raw)}"), 1)


class NvmlReader:
    """Queries NVML in a dedicated thread, because NVML can hang when the GPU does."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, "nvml")
        self._query: Future[GpuReadings] | None = None
        self._lock = threading.Lock()
        self._is_initialised = self._has_warned = False

    def read_metrics(self, uuids: Sequence[str]) -> GpuReadings:
        """Returns the readings that NVML supports, or none after `_TIMEOUT_SECONDS`."""
        if not uuids:
            return {}
        with self._lock:
            if self._query is None or self._query.done():
                self._query = self._executor.submit(self._query_gpus, uuids)
            query = self._query
        with contextlib.suppress(TimeoutError):
            return query.result(_TIMEOUT_SECONDS)
        return {}

    def _query_gpus(self, uuids: Sequence[str]) -> GpuReadings:
        readings: GpuReadings = {}
        try:
            import pynvml as nvml

            if not self._is_initialised:
                nvml.nvmlInit()
                self._is_initialised = True
        except Exception as error:
            self._warn_once(error)
            return readings

        # Version 1 counts the driver's reserved memory as used, and nvidia-smi does not.
        memory_version = nvml.nvmlMemory_v2
        getters: dict[str, Callable[[object], float]] = {
            "utilisation": lambda gpu: nvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100,
            "decoder": lambda gpu: nvml.nvmlDeviceGetDecoderUtilization(gpu)[0] / 100,
            "memory_used": lambda gpu: nvml.nvmlDeviceGetMemoryInfo(gpu, memory_version).used,
            "memory_total": lambda gpu: nvml.nvmlDeviceGetMemoryInfo(gpu, memory_version).total,
            "power": lambda gpu: nvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
            "power_limit": lambda gpu: nvml.nvmlDeviceGetEnforcedPowerLimit(gpu) / 1000,
            "energy": lambda gpu: nvml.nvmlDeviceGetTotalEnergyConsumption(gpu) / 1000,
        }
        for uuid in uuids:
            for quantity, get_value in getters.items():
                try:
                    value = get_value(nvml.nvmlDeviceGetHandleByUUID(uuid))
                    readings.setdefault(quantity, {})[uuid] = value
                except nvml.NVMLError as error:
                    self._warn_once(error)
        return readings

    def _warn_once(self, error: Exception) -> None:
        if not self._has_warned:
            log.warning("Some GPU metrics are missing, because an NVML call failed: %s", error)
        self._has_warned = True
