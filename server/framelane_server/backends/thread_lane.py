"""Lanes that run on CPU threads, so that one prepares a batch while another runs its batch."""

from __future__ import annotations

import abc
import asyncio
import math
import re
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from framelane_server.backends import verification_inputs
from framelane_server.common.config import MIB
from framelane_server.common.errors import InvalidInputError, ModelError
from framelane_server.common.memory import DeviceMemory
from framelane_server.common.tensors import TensorSpec
from framelane_server.frames.device_frame import FrameBlock, FramePool
from framelane_server.model import Model, ModelInfo
from framelane_server.scheduling.jobs import (
    Batch,
    BatchResult,
    Job,
    Lane,
    StageSeconds,
    TensorRef,
    split_tensors,
)

# The source locations and error codes in the messages of ONNX Runtime, and of OpenVINO.
_SOURCE_LOCATION = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |\S+\.(?:cc|h):\d+"
    r"|Exception from \S+|Check '.*?' failed at \S+"
)


class InferRequest(Protocol):
    """Runs a network, for one thread at a time."""

    def run(self, inputs: Sequence[NDArray[Any]]) -> Sequence[NDArray[Any]]:
        """Raises `ModelError` on failure. The next run may overwrite the outputs."""

    def get_layer_timings(self) -> list[tuple[str, float]]:
        """Returns each layer's mean duration over the runs so far, with `enable_profiling`."""


def format_runtime_error(error: Exception) -> str:
    """Returns a runtime's error message on one line, without source locations."""
    return " ".join(_SOURCE_LOCATION.sub("", str(error)).split())[:500]


def convert_run_error(error: Exception) -> Exception:
    """Returns the exception that `InferRequest.run` raises for a runtime's `error`."""
    if re.search("Failed to allocate|bad_alloc", str(error)):
        return MemoryError(format_runtime_error(error))
    return ModelError(f"the network cannot run on this input: {format_runtime_error(error)}")


class CpuLane(abc.ABC):
    max_pixel_bytes = 64 * MIB
    frame_pool: FramePool | None = None  # It reads frames in place.

    def __init__(self, request: InferRequest, ring: memoryview, max_batch_size: int) -> None:
        self.max_batch_size = max_batch_size
        self._request = request
        self._ring = ring
        self._thread = ThreadPoolExecutor(1, "lane")

    async def run_batch(self, batch: Batch, block: FrameBlock | None = None) -> BatchResult:
        # An input can hold NaN. Its job then fails alone, with no warning from NumPy.
        execute = np.errstate(all="ignore")(self._execute_batch)
        return await asyncio.get_running_loop().run_in_executor(self._thread, execute, batch)

    def close(self) -> None:
        self._thread.shutdown()

    @abc.abstractmethod
    def _execute_batch(self, batch: Batch) -> BatchResult: ...


class CpuTensorLane(CpuLane):
    def __init__(
        self,
        info: ModelInfo,
        request: InferRequest,
        ring: memoryview,
        probe_inputs: Sequence[NDArray[Any]],
        read_gpu_memory: Callable[[DeviceMemory], bytes],
    ) -> None:
        """`probe_inputs` warm up the network. `read_gpu_memory` copies a client's GPU tensors."""
        super().__init__(request, ring, info.max_batch_size or 1)
        self._info, self._read_gpu_memory = info, read_gpu_memory
        self._probe_inputs = probe_inputs
        self._accepts_probe = self._run_probe()  # Its shapes and values are only a guess.

    def _execute_batch(self, batch: Batch) -> BatchResult:
        start_time, inputs = time.perf_counter(), []
        for index, spec in enumerate(self._info.inputs):
            parts = [self._read_tensor(spec, job, job.tensors[index]) for _, job in batch]
            inputs.append(np.concatenate(parts) if len(parts) > 1 else parts[0])
        run_start = time.perf_counter()
        try:
            arrays = self._request.run(inputs)
        except ModelError as error:
            # The input caused the failure, unless the network now fails on one that it accepted.
            if self._accepts_probe and not self._run_probe():
                raise
            raise InvalidInputError(str(error)) from None
        names = (spec.name for spec in self._info.outputs)
        results = split_tensors(batch, dict(zip(names, arrays, strict=True)))
        seconds = StageSeconds(run_start - start_time, 0.0, time.perf_counter() - run_start)
        return BatchResult(results, seconds)

    def _run_probe(self) -> bool:
        try:
            self._request.run(self._probe_inputs)
        except (ModelError, MemoryError):
            return False
        return True

    def _read_tensor(self, spec: TensorSpec, job: Job, tensor: TensorRef) -> NDArray[Any]:
        if tensor.on_gpu:
            size = math.prod(tensor.shape) * np.dtype(spec.dtype).itemsize
            data = self._read_gpu_memory(DeviceMemory(tensor.start, size))
            return np.ndarray(tensor.shape, spec.dtype, data)
        return np.ndarray(tensor.shape, spec.dtype, self._ring, job.offset + tensor.start)


def create_tensor_lanes(
    model: Model,
    requests: Iterable[InferRequest],
    ring: memoryview,
    read_gpu_memory: Callable[[DeviceMemory], bytes],
) -> list[Lane]:
    """Returns one lane for each of `requests`."""
    shapes = verification_inputs.get_optimal_shapes(model)[0]
    cases = verification_inputs.generate_synthetic_tensors(model.info, shapes)
    inputs = verification_inputs.replace_integers(cases[0])
    return [CpuTensorLane(model.info, r, ring, inputs, read_gpu_memory) for r in requests]
