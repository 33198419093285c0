"""Combines the options of a batch's jobs, and divides the batch's outputs among them."""

from __future__ import annotations

import itertools
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framelane_server.common.config import MIB
from framelane_server.common.errors import GpuDecodeError, InvalidInputError
from framelane_server.common.memory import align_size
from framelane_server.common.request import (
    BatchRequest,
    InferenceRequest,
    get_task_options,
    merge_requests,
)
from framelane_server.model import ImageModelInfo
from framelane_server.scheduling.jobs import Batch, JobResult
from framelane_server.tasks.base import LOGITS, RASTER, ROW_COUNT, NamedArrays, Task

MAX_INLINE_RASTER_BYTES = 64 * MIB  # For a job that has no ring range for its rasters.


def merge_batch(task: Task[Any], batch: Batch) -> InferenceRequest:
    """Returns the task options whose outputs contain those of each job."""
    request = merge_requests([request for request, _ in batch])
    if not task.has_row_options:
        return request
    return BatchRequest(
        top_k=request.top_k,
        min_score=request.min_score,
        include_logits=request.include_logits,
        parts=[(each, job.sample_count) for each, job in batch],
    )


class RasterBatch:
    """The host memory of one batch's rasters: each job's ring range, or else a new buffer."""

    def __init__(self, task: Task[Any], batch: Batch, ring_address: int) -> None:
        self._task, self._batch, self._ring_address = task, batch, ring_address
        self._job_indices = (i for i, (_, job) in enumerate(batch) for _ in range(job.sample_count))
        self._used_bytes = [0] * len(batch)
        # For each job: each row's bytes or, if they are in the ring, their count.
        self._rows: list[list[memoryview | int]] = [[] for _ in batch]

    def allocate_rows(
        self, samples: NDArray[np.void], arrays: NamedArrays
    ) -> tuple[list[int], list[int]]:
        """Returns the address and byte count of each of the batch's next rows, which may be 0.

        `arrays` holds the other outputs of those rows.
        """
        job_indices = list(itertools.islice(self._job_indices, len(samples)))
        sizes = self._measure_rows(job_indices, samples, arrays)
        jobs = [self._batch[index][1] for index in job_indices]
        offsets = []
        for row, index in enumerate(job_indices):
            offsets.append(self._used_bytes[index])
            self._used_bytes[index] += align_size(sizes[row])
            if self._is_over_limit(index):
                sizes[row] = 0
        inline_sizes = (size for size, job in zip(sizes, jobs, strict=True) if not job.raster_size)
        buffer = np.empty(sum(map(align_size, inline_sizes)), np.uint8)
        view, buffer_address, start, addresses = buffer.data, buffer.ctypes.data, 0, []
        for index, job, offset, size in zip(job_indices, jobs, offsets, sizes, strict=True):
            if job.raster_size:
                addresses.append(self._ring_address + job.raster_offset + offset)
                self._rows[index].append(size)
            else:
                addresses.append(buffer_address + start)
                self._rows[index].append(view[start : start + size])
                start += align_size(size)
        return addresses, sizes

    def add_to_results(self, results: list[JobResult]) -> None:
        for index, result in enumerate(results):
            if not isinstance(result, dict):
                continue
            if self._is_over_limit(index):
                results[index] = InvalidInputError(
                    f"the masks or maps of the image take {self._used_bytes[index]} bytes; "
                    f"the limit is {MAX_INLINE_RASTER_BYTES}"
                )
            else:
                result[RASTER] = self._rows[index]

    def _is_over_limit(self, job_index: int) -> bool:
        limit = self._batch[job_index][1].raster_size or MAX_INLINE_RASTER_BYTES
        return self._used_bytes[job_index] > limit

    def _measure_rows(
        self, job_indices: list[int], samples: NDArray[np.void], arrays: NamedArrays
    ) -> list[int]:
        task, end = self._task, 0
        sizes = np.zeros(len(samples), np.int64)
        requests = (self._batch[index][0] for index in job_indices)
        for _, group in itertools.groupby(requests, get_task_options):
            request, *others = group
            start, end = end, end + 1 + len(others)
            rows = {name: array[start:end] for name, array in arrays.items() if name != LOGITS}
            filtered = task.filter_outputs(rows, request)
            sizes[start:end] = task.measure_rasters(samples[start:end], filtered)
        return list((sizes * task.find_valid_rows(arrays)).tolist())


def split_task_outputs(
    info: ImageModelInfo,
    batch: Batch,
    arrays: NamedArrays,
    undecoded_ids: Collection[int] = (),
    rasters: RasterBatch | None = None,
) -> list[JobResult]:
    """Divides a batch's `arrays` among its jobs. The rows of `undecoded_ids` are meaningless."""
    task, end = info.task, 0
    validity = task.find_valid_rows(arrays).tolist()
    results: list[JobResult] = []
    # A call to NumPy costs more than all else for a job, so jobs with equal options share them.
    for _, group in itertools.groupby(batch, lambda item: get_task_options(item[0])):
        requests, jobs = zip(*group, strict=True)
        counts = [job.sample_count for job in jobs]
        first, row_count = end, sum(counts)
        rows = {name: array[first : first + row_count] for name, array in arrays.items()}
        logits = rows.pop(LOGITS, None)
        rows = task.filter_outputs(rows, requests[0])
        if requests[0].include_logits and logits is not None:
            rows[LOGITS] = logits
        columns = [(name, a.tobytes(), a.nbytes // row_count) for name, a in rows.items()]
        for job, count in zip(jobs, counts, strict=True):
            start, end = end, end + count
            if job.id in undecoded_ids:
                results.append(GpuDecodeError())
            elif False in validity[start:end]:
                results.append(InvalidInputError(task.invalid_row_message))
            else:
                low, high = start - first, end - first
                result: dict[str, Any] = {k: data[low * n : high * n] for k, data, n in columns}
                if count > 1:
                    result[ROW_COUNT] = count
                results.append(result)
    if rasters:
        rasters.add_to_results(results)
    return results
