"""Brings an image lane's outputs to the host: its pinned buffers, and the rasters' second stage."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

import cupy as cp
import numpy as np
from numpy.typing import NDArray

from framelane_server.common.config import MIB
from framelane_server.common.memory import align_size
from framelane_server.common.request import InferenceRequest
from framelane_server.cuda.device import allocate_pinned_array, copy_memory_async, create_event
from framelane_server.tasks.base import (
    Allocate,
    GpuPostprocessor,
    GpuRasteriser,
    NamedArrays,
    Task,
)

_STAGING_BYTES = 32 * MIB
_TARGET_BYTES = 16  # `RasterTarget` in common.cuh.


def allocate_outputs(
    task: Task[Any], row_count: int, request: InferenceRequest, allocate: Callable[..., Any]
) -> NamedArrays:
    """`allocate` takes a shape and a dtype."""
    specs = task.get_output_specs(request)
    return {name: allocate((row_count, *shape[1:]), dtype) for name, dtype, shape in specs}


class OutputBuffers:
    """Pinned memory for one batch's outputs, which the task's kernels write directly."""

    def __init__(self, task: Task[Any], max_batch_size: int, include_logits: bool) -> None:
        """A detector's logits take 100 MB a lane, so they wait until a request includes them."""
        self._task, self.includes_logits = task, include_logits
        request = InferenceRequest(top_k=task.max_top_k, include_logits=include_logits)
        arrays = allocate_outputs(task, max_batch_size, request, allocate_pinned_array)
        self._buffers = {name: array.ravel() for name, array in arrays.items()}
        self.addresses = {name: array.ctypes.data for name, array in arrays.items()}

    def get_arrays(self, row_count: int, request: InferenceRequest) -> NamedArrays:
        """Returns views, which the next batch overwrites."""
        return {
            name: self._buffers[name][: row_count * math.prod(shape)].reshape(row_count, *shape)
            for name, _, (_, *shape) in self._task.get_output_specs(request)
        }


class RasterRenderer:
    """Renders the rasters of a runner's last batch."""

    def __init__(
        self,
        postprocessor: GpuPostprocessor,
        stream: Any,
        inputs: Sequence[int],
        samples_address: int,
        max_batch_size: int,
        allocate: Allocate,
    ) -> None:
        self._render = cast(GpuRasteriser, postprocessor).render_rasters
        self._stream, self._inputs, self._samples_address = stream, inputs, samples_address
        self._host_targets = allocate_pinned_array((max_batch_size, 2), np.int64)
        self._targets = allocate(max_batch_size * _TARGET_BYTES)
        self._staging = allocate(_STAGING_BYTES)
        self._targets_read, self._done = create_event(), create_event()

    def launch_kernels(
        self,
        request: InferenceRequest,
        outputs: Mapping[str, int],
        addresses: Sequence[int] | NDArray[np.int64],
        sizes: Sequence[int] | NDArray[np.int64],
    ) -> None:
        """Queues the rendering of each row's first `sizes` bytes to `addresses` on the GPU."""
        stream, table = self._stream, self._host_targets[: len(sizes)]
        self._targets_read.synchronize()
        table[:, 0], table[:, 1] = addresses, sizes
        copy_memory_async(self._targets.ptr, table.ctypes.data, table.nbytes, stream)
        self._targets_read.record(stream)
        arguments = self._inputs, self._samples_address, request, outputs, self._targets.ptr
        self._render(stream, *arguments, table[:, 1])

    def render_to_host(
        self,
        request: InferenceRequest,
        outputs: Mapping[str, int],
        addresses: Sequence[int],
        sizes: Sequence[int],
    ) -> None:
        """Blocks until each row's first `sizes` bytes are at `addresses`, which may be pageable."""
        for rows, byte_count in _split_rows(sizes):
            staging = self._staging if byte_count <= _STAGING_BYTES else cp.cuda.Memory(byte_count)
            sources, pass_sizes = np.zeros((2, len(sizes)), np.int64)
            copies: list[list[int]] = []  # Rows that are adjacent on the host share a copy.
            source = staging.ptr
            for row in rows:
                sources[row], pass_sizes[row] = source, sizes[row]
                if copies and addresses[row] - copies[-1][0] == source - copies[-1][1]:
                    copies[-1][2] = source - copies[-1][1] + sizes[row]
                else:
                    copies.append([addresses[row], source, sizes[row]])
                source += align_size(sizes[row])
            self.launch_kernels(request, outputs, sources, pass_sizes)
            self._wait_for_stream()  # A copy to pageable memory would spin meanwhile.
            for target, source, size in copies:
                copy_memory_async(target, source, size, self._stream)
            self._wait_for_stream()

    def _wait_for_stream(self) -> None:
        self._done.record(self._stream)
        self._done.synchronize()


def _split_rows(sizes: Sequence[int]) -> Iterator[tuple[list[int], int]]:
    """Yields groups of rows with their bytes: all that fit the staging buffer, or one row."""
    rows: list[int] = []
    byte_count = 0
    for row, size in enumerate(map(align_size, sizes)):
        if size and rows and byte_count + size > _STAGING_BYTES:
            yield rows, byte_count
            rows, byte_count = [], 0
        if size:
            rows.append(row)
            byte_count += size
    if rows:
        yield rows, byte_count
