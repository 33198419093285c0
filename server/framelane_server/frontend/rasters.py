"""Rasters in a front end: their size before a job runs, and their copy from the ring."""

from __future__ import annotations

from typing import Any

import numpy as np

from framelane_server.common.memory import align_size
from framelane_server.frames.preprocess import SAMPLE_DTYPE
from framelane_server.scheduling.jobs import Job, JobResult
from framelane_server.tasks.base import RASTER, Task


def estimate_raster_bytes(task: Task[Any], samples: bytes) -> tuple[int, int]:
    """Returns a job's `raster_size`, and the bytes to reserve for its rasters at admission.

    The size of masks is unknown, so they count as eight masks of each entire region.
    """
    records = np.frombuffer(samples, SAMPLE_DTYPE)
    if not task.knows_raster_sizes:
        return 0, sum([width * height for _, _, width, height in records["region"].tolist()])
    byte_count = sum(map(align_size, task.measure_rasters(records, {}).tolist()))
    return byte_count, byte_count


def read_rasters(ring: memoryview, job: Job, result: JobResult) -> None:
    """Replaces the sizes in the result of a job that has a `raster_size` with the bytes."""
    if isinstance(result, dict):
        start, rows = job.raster_offset, []
        for size in result[RASTER]:
            rows.append(bytes(ring[start : start + size]))
            start += align_size(size)
        result[RASTER] = rows
