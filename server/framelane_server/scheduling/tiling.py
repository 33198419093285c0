"""Runs a model on overlapping tiles of each region, and merges or stitches their results."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from framelane_server.common.errors import FramelaneError, InvalidInputError
from framelane_server.common.memory import align_size
from framelane_server.frames.crops import set_regions
from framelane_server.frames.preprocess import MAX_AREA_RATIO, SAMPLE_DTYPE
from framelane_server.frames.tiles import TileGrid
from framelane_server.scheduling.composite import (
    CompositeScheduler,
    JobHost,
    ParentJob,
    allocate_job_id,
)
from framelane_server.scheduling.job_parts import create_raster_limit_error, join_results
from framelane_server.scheduling.jobs import JobResult
from framelane_server.scheduling.outputs import MAX_INLINE_RASTER_BYTES
from framelane_server.tasks.base import RASTER, ROW_COUNT, Task
from framelane_server.tasks.maps import SIZES
from framelane_server.tasks.tile_merging import merge_detections

MAX_TILES = 4096  # For each image, over all its regions or crops.
_MAX_INLINE_DETECTIONS = 1024  # With their padding. Merging more would block the event loop.


class _Tiling:
    """The state of one job. For each region, a detector has the results of its tiles and itself."""

    def __init__(self, grids: list[TileGrid]) -> None:
        self.grids = grids
        self.tile_results: list[list[dict[str, Any]]] = [[{}, {}] for _ in grids]
        self.remaining_count = 0  # Of a detector's child jobs.
        self.result: dict[str, Any] = {}


class TileScheduler(CompositeScheduler):
    """For a detector or a segmentation model. Its children are jobs of the same model."""

    def __init__(self, host: JobHost, task: Task[Any], ring: memoryview, max_pixels: int) -> None:
        super().__init__(host)
        self._task, self._ring, self._max_area = task, ring, MAX_AREA_RATIO * max_pixels

    def _prepare_job(self, parent: ParentJob) -> None:
        size, overlap = parent.request.tile_size or 0, parent.request.tile_overlap or 0
        regions = np.frombuffer(parent.job.samples, SAMPLE_DTYPE)["region"].tolist()
        grids = [TileGrid.from_region(region, size, overlap) for region in regions]
        hint = f"raise tile_size ({size}) or lower tile_overlap ({overlap})"
        if (count := sum(grid.tile_count for grid in grids)) > MAX_TILES:
            raise InvalidInputError(
                f"the image has {count} tiles; the limit is {MAX_TILES}: {hint}"
            )
        if (area := sum(grid.tile_count * grid.tile_area for grid in grids)) > self._max_area:
            raise InvalidInputError(
                f"the tiles cover {area} pixels in total; the limit is {self._max_area}, "
                f"{MAX_AREA_RATIO} times --max-pixels: lower tile_overlap ({overlap})"
            )
        map_bytes = sum(w * h for _, _, w, h in regions) * self._task.raster_pixel_bytes
        if map_bytes > (parent.job.raster_size or MAX_INLINE_RASTER_BYTES):
            raise create_raster_limit_error()
        parent.state = _Tiling(grids)

    def _start_jobs(self, parents: list[ParentJob]) -> None:
        for parent in parents:
            if self._task.raster_pixel_bytes:
                self._start_segmentation(parent)
            else:
                self._start_detection(parent)

    def _create_result(self, parent: ParentJob) -> JobResult:
        return dict(parent.state.result)

    def _create_tile_samples(self, parent: ParentJob, index: int) -> NDArray[np.void]:
        regions = parent.state.grids[index].compute_regions()
        samples = np.frombuffer(parent.job.samples, SAMPLE_DTYPE)[index : index + 1]
        samples = samples.repeat(len(regions))
        set_regions(samples, regions, self._task.preprocess)
        return samples

    def _submit_tiles(
        self, parent: ParentJob, samples: bytes, on_outputs: Callable[[dict[str, Any]], None]
    ) -> None:
        def receive_result(results: list[tuple[int, JobResult]]) -> None:
            ((job_id, result),) = results
            if isinstance(result, FramelaneError):
                self._fail_job(parent, result)
            elif parent.error is None:
                on_outputs(result)
            self._finish_child(parent, job_id)

        request = replace(parent.request, tile_size=0, top_k=self._task.max_top_k)
        if parent.error is None:
            self._submit_child(parent, allocate_job_id(), request, samples, receive_result)

    def _start_detection(self, parent: ParentJob) -> None:
        state, size = parent.state, SAMPLE_DTYPE.itemsize
        jobs = []
        for index, grid in enumerate(state.grids):
            jobs.append((index, 0, self._create_tile_samples(parent, index).tobytes()))
            # The whole region is a separate job, since it may be in another bucket.
            if grid.tile_count > 1:
                jobs.append((index, 1, parent.job.samples[index * size : (index + 1) * size]))
        state.remaining_count = len(jobs)
        for index, position, samples in jobs:
            store = functools.partial(self._store_detections, parent, index, position)
            self._submit_tiles(parent, samples, store)

    def _store_detections(
        self, parent: ParentJob, index: int, position: int, outputs: dict[str, Any]
    ) -> None:
        state = parent.state
        state.tile_results[index][position] = outputs
        state.remaining_count -= 1
        if not state.remaining_count:
            rows = [list(filter(None, results)) for results in state.tile_results]
            count = sum(len(result["CLASSES"]) // 4 for row in rows for result in row)
            merge = functools.partial(_merge_rows, rows, parent.request.top_k, state.result)
            is_slow = RASTER in outputs or count > _MAX_INLINE_DETECTIONS
            self._run_function(parent, merge, in_thread=is_slow)

    def _start_segmentation(self, parent: ParentJob) -> None:
        """Each tile is a job, whose centre is copied to the map as soon as it completes."""
        job, state, pixel_bytes = parent.job, parent.state, self._task.raster_pixel_bytes
        shapes = [(grid.rows.length, grid.columns.length) for grid in state.grids]
        rasters: list[int | memoryview] = []
        sizes = np.array(shapes, np.int32).tobytes()
        state.result = {SIZES: sizes, RASTER: rasters, ROW_COUNT: len(shapes)}
        offset = job.raster_offset
        for index, (grid, (height, width)) in enumerate(zip(state.grids, shapes, strict=True)):
            size = height * width * pixel_bytes
            memory = (
                self._ring[offset : offset + size] if job.raster_size else np.empty(size, "u1").data
            )
            rasters.append(size if job.raster_size else memory)
            offset += align_size(size)
            target = np.frombuffer(memory, f"u{pixel_bytes}").reshape(height, width)
            samples = self._create_tile_samples(parent, index)
            for sample, (source, area) in zip(samples, grid.iterate_centres(), strict=True):
                copy = functools.partial(_copy_tile, target[area], source)
                self._submit_tiles(parent, sample.tobytes(), copy)


def _merge_rows(
    rows: Sequence[Sequence[dict[str, Any]]], top_k: int, result: dict[str, Any]
) -> None:
    merged, free_bytes = [], MAX_INLINE_RASTER_BYTES
    for results in rows:
        merged.append(merge_detections(results, top_k, free_bytes))
        free_bytes -= sum(map(len, merged[-1].get(RASTER, ())))
    result |= join_results(merged)


def _copy_tile(target: NDArray[Any], source: tuple[slice, slice], outputs: dict[str, Any]) -> None:
    shape = tuple(memoryview(outputs[SIZES]).cast("i"))
    target[...] = np.frombuffer(outputs[RASTER][0], target.dtype).reshape(shape)[source]
