"""Dynamic batching: queues one model's jobs, and runs them in batches on its lanes."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
import time
import traceback
from collections import defaultdict
from collections.abc import Sequence, Sized

from framelane_server.common.errors import (
    DeadlineExceededError,
    DeviceLostError,
    InternalError,
    InvalidInputError,
    OverloadedError,
    RequestAbortedError,
)
from framelane_server.common.request import InferenceRequest
from framelane_server.frames.device_frame import FrameBlock, FramePool
from framelane_server.model import ImageModelInfo, ModelInfo
from framelane_server.scheduling.device_load import SATURATING_BATCH_COUNT
from framelane_server.scheduling.job_queue import JobQueue, QueueEntry, ScheduledBatch
from framelane_server.scheduling.jobs import (
    FrameJob,
    Job,
    JobResult,
    Lane,
    PaddingLane,
    ResultsCallback,
)
from framelane_server.telemetry.metrics import BatchMeter

log = logging.getLogger(__name__)

_SATURATING_LANE_COUNT = 3
# On a busy GPU, a batch below this fraction of the largest size is trimmed to half of it.
_MIN_PADDED_FRACTION = 0.85


class DynamicBatchScheduler:
    """The `Scheduler` that owns lanes. The front ends' admission limits bound its queue."""

    def __init__(
        self,
        info: ModelInfo,
        lanes: Sequence[Lane],
        delay_seconds: float = 0.0,
        *,
        is_metered: bool = True,
    ) -> None:
        """A batch that is not full waits up to `delay_seconds` for more jobs."""
        self._name, self._delay_seconds = info.name, delay_seconds
        can_batch = isinstance(info, ImageModelInfo) or info.max_batch_size > 0
        self._max_batch_size = lanes[0].max_batch_size if can_batch else 1
        self._max_bytes = lanes[0].max_pixel_bytes
        preprocess = info.preprocess if isinstance(info, ImageModelInfo) else None
        self._queue = JobQueue(self._max_batch_size, self._max_bytes, preprocess)
        self.queued_jobs: Sized = self._queue.queued_jobs
        self._pool = lanes[0].frame_pool
        self._device_load, self._trimmed_size = None, self._max_batch_size
        if isinstance(lanes[0], PaddingLane):
            self._device_load = lanes[0].device_load
            self._trimmed_size = min(n for n in lanes[0].batch_sizes if 2 * n >= self._trimmed_size)
        # The one batch that waits for pool memory. It holds no lane meanwhile.
        self._blocked: tuple[ScheduledBatch, asyncio.Task[FrameBlock | None]] | None = None
        # A stack, so that a lightly loaded server stays on the lane that is warm in the caches.
        self._idle_lanes = list(lanes)
        # By lane id: the watchdog ticks that its batch has lasted, and the number of times that it
        # runs the network, which is above 1 for a frame with many regions.
        self._busy_lanes: dict[int, tuple[int, int]] = {}
        # With enough lanes, one is reserved for small jobs, so that they can overtake large ones.
        self._free_large_slots = len(lanes) - (len(lanes) > _SATURATING_LANE_COUNT)
        self._running_sample_count = 0
        self._changed, self._stopped = asyncio.Event(), asyncio.Event()
        self._is_draining = False
        self._logged_error_types: set[type[Exception]] = set()
        self._meter = BatchMeter(info.name, info.version, len(lanes)) if is_metered else None

    def submit_jobs(
        self, request: InferenceRequest, jobs: Sequence[Job], on_results: ResultsCallback
    ) -> None:
        self._queue.add_jobs(request, jobs, on_results, time.monotonic())
        self._changed.set()

    def cancel_jobs(self, job_ids: Sequence[int]) -> None:
        if entries := list(filter(None, map(self._queue.cancel_job, job_ids))):
            self._changed.set()
            _complete_jobs(entries, [RequestAbortedError("the call was cancelled")] * len(entries))

    async def drain_jobs(self) -> None:
        self._is_draining = True
        self._changed.set()
        await self._stopped.wait()

    def advance_watchdog(self) -> float:
        """Returns the most calls that a running batch has lasted, for each run of its network."""
        self._busy_lanes = {key: (ticks + 1, n) for key, (ticks, n) in self._busy_lanes.items()}
        return max((ticks / n for ticks, n in self._busy_lanes.values()), default=0)

    async def run(self) -> None:
        """Runs until it is drained, or raises when the device is lost."""
        try:
            async with asyncio.TaskGroup() as tasks:
                while self.queued_jobs or self._blocked or not self._is_draining:
                    await self._wait_for_change()
                    if self._blocked and self._blocked[1].done() and self._idle_lanes:
                        (batch, reservation), self._blocked = self._blocked, None
                        if block := reservation.result():
                            self._start_batch(tasks, batch, block)
                    await self._schedule_batches(tasks)
                    self._record_load()
        except* DeviceLostError as errors:
            raise errors.exceptions[0] from None
        finally:
            self._idle_lanes.clear()
            if self._device_load:
                self._device_load.remove_waiter(self._changed)
            if self._meter:
                self._meter.close()
        self._stopped.set()  # Never after a failure, since the lanes may then still be in use.

    async def _wait_for_change(self) -> None:
        await self._changed.wait()
        self._changed.clear()

    async def _schedule_batches(self, tasks: asyncio.TaskGroup) -> None:
        """A batch is formed only for an idle lane, so it has every job that has arrived."""
        queue, load = self._queue, self._device_load
        while self.queued_jobs and self._idle_lanes and not self._should_wait():
            if self._delay_seconds:
                await self._wait_for_full_batch()
            elif load and queue.can_wait and not load.try_start_partial_batch(self._changed):
                return
            if not self._schedule_batch(tasks):
                break
        if load:
            load.remove_waiter(self._changed)

    def _should_wait(self) -> bool:
        """A batch that is not full would wait on a busy device anyway, and be padded there."""
        is_busy = self._running_sample_count >= SATURATING_BATCH_COUNT * self._max_batch_size
        return is_busy and not self._queue.has_full_batch

    async def _wait_for_full_batch(self) -> None:
        seconds = self._queue.oldest_arrival_time + self._delay_seconds - time.monotonic()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.queued_jobs and not self._queue.has_full_batch:
                    self._record_load()
                    await self._wait_for_change()
        if self._blocked and self._blocked[1].done():  # The loop above consumed that change.
            self._changed.set()

    def _schedule_batch(self, tasks: asyncio.TaskGroup) -> bool:
        """Pops a batch and reserves its memory. Returns whether there was one."""
        allow_large, is_blocked = self._free_large_slots > 0, self._blocked is not None
        max_size, queued_count = self._max_batch_size, self._queue.sample_count
        is_busy = self._device_load is not None and self._device_load.batch_count >= 1
        if is_busy and queued_count < _MIN_PADDED_FRACTION * max_size:
            max_size = self._trimmed_size
        batch = self._queue.pop_batch(time.monotonic(), allow_large, is_blocked, max_size)
        if expired := batch.expired_entries:
            error = DeadlineExceededError("the deadline passed while the request was queued")
            _complete_jobs(expired, [error] * len(expired))
        if not batch.entries:
            return False
        if self._pool is None or not 0 < batch.byte_count <= self._max_bytes:
            self._start_batch(tasks, batch, None)
        elif block := self._pool.try_reserve_block(batch.byte_count):
            self._start_batch(tasks, batch, block)
        else:
            reservation = tasks.create_task(_reserve_block(self._pool, batch))
            reservation.add_done_callback(lambda _: self._changed.set())
            self._blocked = batch, reservation
        return True

    def _start_batch(
        self, tasks: asyncio.TaskGroup, batch: ScheduledBatch, block: FrameBlock | None
    ) -> None:
        self._update_counts(batch, 1)
        lane = self._idle_lanes.pop()
        self._busy_lanes[id(lane)] = 0, 1
        tasks.create_task(self._run_batch(lane, batch, block))

    async def _run_batch(self, lane: Lane, batch: ScheduledBatch, block: FrameBlock | None) -> None:
        # No caller can cancel this task, so memory is freed only after the lane has finished.
        if failure := await self._run_jobs(lane, batch.entries, batch.time, block):
            log.error("A batch of %d for %s failed: %s", batch.sample_count, self._name, failure)
        if block:
            block.release_reference()
        del self._busy_lanes[id(lane)]
        self._update_counts(batch, -1)
        self._idle_lanes.append(lane)
        self._changed.set()

    async def _run_jobs(
        self, lane: Lane, entries: list[QueueEntry], start_time: float, block: FrameBlock | None
    ) -> str | None:
        """Bisects a batch that fails, until the failing jobs are alone. Returns what to log."""
        sample_count = sum([entry[3] for entry in entries])
        self._busy_lanes[id(lane)] = 0, math.ceil(sample_count / lane.max_batch_size) or 1
        try:
            results, stage_seconds = await lane.run_batch([entry[:2] for entry in entries], block)
        except DeviceLostError:
            raise
        except Exception as error:
            is_input_error = isinstance(error, InvalidInputError)
            if len(entries) == 1:
                result = InvalidInputError(str(error)) if is_input_error else InternalError()
                _complete_jobs(entries, [result])
                return None if is_input_error else traceback.format_exc()
            # Both halves may succeed and hide the error. It can recur in every batch.
            if not is_input_error and type(error) not in self._logged_error_types:
                self._logged_error_types.add(type(error))
                message = "A batch of %d for %s failed, and is retried in halves: %s"
                log.warning(message, sample_count, self._name, repr(error))
        else:
            if self._meter:
                max_wait = start_time - min([entry[-1] for entry in entries])
                waits = [start_time - entry[-1] for entry in entries if entry[1].ends_request]
                self._meter.record_batch(sample_count, max_wait, waits, stage_seconds)
            _complete_jobs(entries, results)
            return None
        middle = len(entries) // 2
        failure = await self._run_jobs(lane, entries[:middle], start_time, block)
        return await self._run_jobs(lane, entries[middle:], start_time, block) or failure

    def _update_counts(self, batch: ScheduledBatch, sign: int) -> None:
        if batch.is_large:
            self._free_large_slots -= sign
        else:
            self._running_sample_count += sign * batch.sample_count
            if self._device_load:
                self._device_load.add_batches(sign * batch.sample_count / self._max_batch_size)

    def _record_load(self) -> None:
        if self._meter:
            self._meter.set_load(len(self.queued_jobs), len(self._busy_lanes))


async def _reserve_block(pool: FramePool, batch: ScheduledBatch) -> FrameBlock | None:
    """Fails the batch's jobs if the device has no memory for them."""
    try:
        return await pool.reserve_block(batch.byte_count)
    except OverloadedError as error:
        _complete_jobs(batch.entries, [error] * len(batch.entries))
        return None


def _complete_jobs(entries: Sequence[QueueEntry], results: Sequence[JobResult]) -> None:
    """Calls each submitter once, with all its results."""
    by_callback: dict[ResultsCallback, list[tuple[int, JobResult]]] = defaultdict(list)
    for (_, job, callback, _, _, _), result in zip(entries, results, strict=True):
        by_callback[callback].append((job.id, result))
        if type(job) is FrameJob:
            job.frame.block.release_reference()
    for callback, completed in by_callback.items():
        callback(completed)
