"""The decode stage: turns jobs into frames on the device, apart from any model's lanes."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

from msgspec.structs import astuple, replace

from framelane_server.common.errors import FramelaneError, RequestAbortedError
from framelane_server.common.request import InferenceRequest
from framelane_server.frames.device_frame import DeviceFrame, FramePool
from framelane_server.model import ModelInfo
from framelane_server.scheduling.dynamic_batching import DynamicBatchScheduler
from framelane_server.scheduling.jobs import FrameJob, Job, JobResult, Lane, ResultsCallback

# It receives job ids too. Each frame has one reference to its block, for the receiver to release.
FramesCallback = Callable[[list[tuple[int, DeviceFrame | FramelaneError]]], None]

_ADDRESS_SPACE_BYTES = 1 << 63


class DecodeLanes(NamedTuple):
    """Lanes whose job results are frames. No group waits for another's slower batches."""

    default: Sequence[Lane]
    progressive: Sequence[Lane]
    oversize: Sequence[Lane]  # For a job beyond the `max_pixel_bytes` of its usual group.


class DecodeStage:
    """All the models of a device share it. A job's sample records describe its frame."""

    def __init__(self, lanes: DecodeLanes | None, ring_address: int) -> None:
        """Without `lanes`, the device reads frames in the ring, until their jobs complete."""
        self._lanes, self._ring_address = lanes, ring_address
        info = ModelInfo(name="the decoder", inputs=(), outputs=(), max_batch_size=1)
        self._schedulers = [
            DynamicBatchScheduler(info, group, is_metered=False) for group in lanes or ()
        ]

    def submit_jobs(
        self, request: InferenceRequest, jobs: Sequence[Job], on_frames: FramesCallback
    ) -> None:
        """`on_frames` can run before this returns. It gets `GpuDecodeError` for a corrupt JPEG."""
        groups: list[list[Job]] = [[] for _ in self._schedulers]
        borrowed_frames: list[tuple[int, DeviceFrame | FramelaneError]] = []
        for job in jobs:
            if self._lanes and job.size:
                index = int(job.is_progressive)
                if job.pixel_bytes > self._lanes[index][0].max_pixel_bytes:
                    index = -1
                groups[index].append(replace(job, row_count=1))
            elif job.size:
                borrowed_frames.append(
                    (job.id, _borrow_frame(self._ring_address + job.offset, job.size))
                )
            else:  # The offsets of a caller's GPU memory are addresses.
                borrowed_frames.append((job.id, _borrow_frame(0, _ADDRESS_SPACE_BYTES)))
        for scheduler, group in zip(self._schedulers, groups, strict=True):
            if group:
                scheduler.submit_jobs(request, group, cast(ResultsCallback, on_frames))
        if borrowed_frames:
            on_frames(borrowed_frames)

    def cancel_jobs(self, job_ids: Sequence[int]) -> None:
        for scheduler in self._schedulers:
            scheduler.cancel_jobs(job_ids)

    def advance_watchdog(self) -> float:
        return max((scheduler.advance_watchdog() for scheduler in self._schedulers), default=0)

    async def run(self) -> None:
        """Runs until it is cancelled, or raises when the device is lost."""
        await asyncio.gather(*(scheduler.run() for scheduler in self._schedulers))


def _borrow_frame(address: int, byte_count: int) -> DeviceFrame:
    block = FramePool(None, address, byte_count).try_reserve_block(byte_count)
    assert block is not None
    return DeviceFrame(None, address, block)


def create_frame_job(job: Job, frame: DeviceFrame) -> FrameJob:
    """Returns `job`, with its decoded `frame` instead of its bytes."""
    frame_job = FrameJob(*astuple(job), frame=frame)
    frame_job.offset, frame_job.size, frame_job.jpeg = job.raster_offset, 0, None
    frame_job.shared_range = None
    return frame_job


class PredecodingScheduler(DynamicBatchScheduler):
    """Sends progressive JPEGs through the decode stage first, since they would delay a batch."""

    def __init__(
        self,
        info: ModelInfo,
        lanes: Sequence[Lane],
        delay_seconds: float,
        get_decode_stage: Callable[[], DecodeStage],
    ) -> None:
        super().__init__(info, lanes, delay_seconds)
        self._get_decode_stage = get_decode_stage
        self._decoding: dict[int, tuple[InferenceRequest, Job, ResultsCallback]] = {}
        self._cancelled_ids: set[int] = set()  # Of jobs in `_decoding`.
        self._frames_event = asyncio.Event()

    def submit_jobs(
        self, request: InferenceRequest, jobs: Sequence[Job], on_results: ResultsCallback
    ) -> None:
        if slow_jobs := [job for job in jobs if job.is_progressive]:
            self._decoding |= {job.id: (request, job, on_results) for job in slow_jobs}
            self._get_decode_stage().submit_jobs(request, slow_jobs, self._submit_frames)
            jobs = [job for job in jobs if not job.is_progressive]
        if jobs:
            super().submit_jobs(request, jobs, on_results)

    def cancel_jobs(self, job_ids: Sequence[int]) -> None:
        super().cancel_jobs(job_ids)
        if decoding_ids := [job_id for job_id in job_ids if job_id in self._decoding]:
            self._cancelled_ids.update(decoding_ids)
            self._get_decode_stage().cancel_jobs(decoding_ids)

    async def drain_jobs(self) -> None:
        while self._decoding:
            self._frames_event.clear()
            await self._frames_event.wait()
        await super().drain_jobs()

    def _submit_frames(self, frames: list[tuple[int, DeviceFrame | FramelaneError]]) -> None:
        for job_id, frame in frames:
            request, job, on_results = self._decoding.pop(job_id)
            result: JobResult
            if isinstance(frame, FramelaneError):
                result = frame
            elif job_id in self._cancelled_ids:
                frame.block.release_reference()
                result = RequestAbortedError("the call was cancelled")
            else:
                super().submit_jobs(request, [create_frame_job(job, frame)], on_results)
                continue
            self._cancelled_ids.discard(job_id)
            on_results([(job_id, result)])
        self._frames_event.set()
