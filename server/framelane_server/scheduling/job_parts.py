"""Divides a `FrameJob` between batches, so that crops and tiles fill them, and joins the parts."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from framelane_server.common.errors import FramelaneError, InvalidInputError
from framelane_server.frames.preprocess import SAMPLE_DTYPE
from framelane_server.scheduling.jobs import FrameJob, JobResult, ResultsCallback
from framelane_server.scheduling.outputs import MAX_INLINE_RASTER_BYTES
from framelane_server.tasks.base import RASTER, ROW_COUNT

JobPart = tuple[FrameJob, ResultsCallback]


class _PartCollector:
    """It is itself the callback of the last part, which stays queued under the job's id."""

    def __init__(self, on_results: ResultsCallback) -> None:
        self._on_results = on_results
        self._results: list[dict[str, Any]] = [{}]
        self._error: FramelaneError | None = None
        self._pending_count, self._raster_bytes = 1, 0

    def __call__(self, results: list[tuple[int, JobResult]]) -> None:
        self._receive_part(-1, results)

    def add_part(self) -> ResultsCallback:
        """Returns the callback of a new part, which precedes the last."""
        self._pending_count += 1
        self._results.insert(-1, {})
        return functools.partial(self._receive_part, len(self._results) - 2)

    def _receive_part(self, index: int, results: list[tuple[int, JobResult]]) -> None:
        ((job_id, result),) = results
        if isinstance(result, FramelaneError):
            self._error = self._error or result
        elif not self._error:
            self._results[index] = result
            self._raster_bytes += sum(map(len, result.get(RASTER, ())))
            if self._raster_bytes > MAX_INLINE_RASTER_BYTES:
                self._error = create_raster_limit_error()
        self._pending_count -= 1
        if not self._pending_count:
            self._on_results([(job_id, self._error or join_results(self._results))])


def create_raster_limit_error() -> InvalidInputError:
    return InvalidInputError(
        f"the masks or maps of the image take more than the limit, {MAX_INLINE_RASTER_BYTES} bytes"
    )


def split_job(job: FrameJob, on_results: ResultsCallback, count: int) -> tuple[JobPart, JobPart]:
    """Returns the first `count` samples and the rest. `on_results` runs once both complete."""
    collector = on_results if isinstance(on_results, _PartCollector) else _PartCollector(on_results)
    size = count * SAMPLE_DTYPE.itemsize
    job.frame.block.add_reference()
    first = replace(job, samples=job.samples[:size], ends_request=False)
    return (first, collector.add_part()), (replace(job, samples=job.samples[size:]), collector)


def join_results(results: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Concatenates the rows of `results`. Rows of detections are padded to the longest."""
    counts = [result.get(ROW_COUNT, 1) for result in results]
    joined: dict[str, Any] = {ROW_COUNT: sum(counts)}
    for name in results[0].keys() - {ROW_COUNT}:
        parts = [result[name] for result in results]
        if name == RASTER:
            joined[name] = [row for part in parts for row in part]
            continue
        sizes = [len(part) // count for part, count in zip(parts, counts, strict=True)]
        if min(sizes) < (max_size := max(sizes)):
            filler = b"\xff" if name == "CLASSES" else b"\0"  # The class -1 ends a row.
            parts = [
                part[row * size : (row + 1) * size].ljust(max_size, filler)
                for part, size, count in zip(parts, sizes, counts, strict=True)
                for row in range(count)
            ]
        joined[name] = b"".join(parts)
    return joined
