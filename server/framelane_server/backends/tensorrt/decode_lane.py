"""Copies jobs' bytes to the GPU and decodes them, for a model's lane or for the decode stage."""

from __future__ import annotations

import asyncio
import functools
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import cupy as cp

from framelane_server.common.config import MIB
from framelane_server.common.errors import GpuDecodeError, OverloadedError
from framelane_server.common.memory import align_size
from framelane_server.cuda.device import CudaError, copy_memory_async, create_event
from framelane_server.cuda.jpeg_decoder import JpegDecoder
from framelane_server.cuda.jpeg_progressive_decoder import ProgressiveJpegDecoder
from framelane_server.cuda.streams import EventPoller, LaunchThread
from framelane_server.frames.device_frame import Decoder, DeviceFrame, FrameBlock, FramePool
from framelane_server.frames.jpeg import JpegHeader
from framelane_server.frames.jpeg_crop import crop_jpeg_header
from framelane_server.frames.preprocess import Preprocess
from framelane_server.scheduling.decoding import DecodeLanes
from framelane_server.scheduling.jobs import (
    Batch,
    BatchResult,
    FrameJob,
    Job,
    JobResult,
    StageSeconds,
)
from framelane_server.telemetry import metrics

MAX_BATCH_BYTES = 256 * MIB  # Of the frame pool.
_MAX_BATCH_SIZE = 64
_DEFAULT_LANE_COUNT = 3
# A progressive file occupies few threads for milliseconds, so many batches run at once. Together
# they leave a part of the frame pool to other files.
_PROGRESSIVE_LANE_COUNT, _PROGRESSIVE_BATCH_BYTES = 6, 160 * MIB


class RingMapping(NamedTuple):
    address: int
    pinned_bytes: int  # A copy from beyond them blocks.


class FrameLoader:
    """Puts one batch of frames at a time in a block of GPU memory."""

    def __init__(
        self, ring: RingMapping, stream: Any, max_batch_size: int, *, progressive: bool = False
    ) -> None:
        """With `progressive`, a batch may consist of progressive JPEGs."""
        self._ring, self._stream = ring, stream
        self._baseline_decoder = JpegDecoder(max_batch_size, stream)
        self._progressive_decoder = (
            ProgressiveJpegDecoder(max_batch_size, stream) if progressive else None
        )
        self._decoded_counter = metrics.DECODED_FRAMES.labels("gpu")

    def can_launch_inline(self, jobs: Sequence[Job]) -> bool:
        return all(job.offset < self._ring.pinned_bytes or job.shared_range for job in jobs)

    def launch_load(
        self, jobs: Sequence[Job], block: FrameBlock | None, preprocess: Preprocess | None = None
    ) -> list[int]:
        """Returns the address that each job's sample offsets are relative to.

        With `preprocess`, a JPEG is decoded only where the resize of its job's samples reads it.
        """
        *addresses, end = self._copy_inputs(jobs, block.address if block else 0)
        files = [
            (crop_jpeg_header(job.jpeg, job.samples, preprocess) if preprocess else job.jpeg, at)
            for job, at in zip(jobs, addresses, strict=True)
            if job.jpeg
        ]
        decoder = self._select_decoder(jobs)
        frames = iter(decoder.launch_decode(files, block, end) if files and block else ())
        for index, job in enumerate(jobs):
            if job.jpeg:
                addresses[index] = next(frames)[0].address
            elif not job.size:  # The offsets of a caller's GPU memory are addresses.
                addresses[index] = job.frame.address if isinstance(job, FrameJob) else 0
        return addresses

    def collect_failed_ids(self, jobs: Sequence[Job]) -> set[int]:
        """Returns the ids of the `jobs` that did not decode. The stream must have completed."""
        if not (jpeg_ids := [job.id for job in jobs if job.jpeg]):
            return set()
        failed_ids = {jpeg_ids[index] for index in self._select_decoder(jobs).get_failed_indices()}
        self._decoded_counter.inc(len(jpeg_ids) - len(failed_ids))
        return failed_ids

    def _select_decoder(self, jobs: Sequence[Job]) -> Decoder[JpegHeader]:
        if not jobs[0].is_progressive:
            return self._baseline_decoder
        assert self._progressive_decoder is not None
        return self._progressive_decoder

    def _copy_inputs(self, jobs: Sequence[Job], target: int) -> list[int]:
        """Copies the jobs' bytes to the GPU. Returns where each starts, and where the last ends."""
        addresses, stream, (ring_address, pinned_bytes) = [], self._stream, self._ring
        # Jobs that are adjacent in the ring, as a request's often are, share a copy.
        start = end = 0
        for job in jobs:
            if job.size and (job.offset != end or end == pinned_bytes or job.shared_range):
                copy_memory_async(target, ring_address + start, end - start, stream)
                target += end - start
                start = end = job.offset
            addresses.append(target + end - start)
            if job.shared_range:  # Its mapping ends with its last byte.
                copy_memory_async(target, ring_address + start, job.size, stream)
                target += align_size(job.size)
            else:
                end += align_size(job.size)
        copy_memory_async(target, ring_address + start, end - start, stream)
        return [*addresses, target + end - start]


class DecodeLane:
    """A lane of the decode stage."""

    def __init__(
        self,
        ring: RingMapping,
        frame_pool: FramePool,
        poller: EventPoller,
        max_pixel_bytes: int,
        max_batch_size: int = _MAX_BATCH_SIZE,
        *,
        progressive: bool = False,
    ) -> None:
        self.frame_pool: FramePool | None = frame_pool
        self.max_pixel_bytes, self.max_batch_size = max_pixel_bytes, max_batch_size
        self._stream, self._done = cp.cuda.Stream(non_blocking=True), create_event()
        self._loader = FrameLoader(ring, self._stream, max_batch_size, progressive=progressive)
        self._thread = LaunchThread(poller)

    async def run_batch(self, batch: Batch, block: FrameBlock | None = None) -> BatchResult:
        assert block is not None
        jobs = [job for _, job in batch]
        async with self._thread.drain_on_error(self._stream):
            if self._loader.can_launch_inline(jobs):
                addresses = self._launch(jobs, block)
            else:
                addresses = await self._thread.run_in_thread(self._launch, jobs, block)
            await self._thread.wait_for_event(self._done)
        failed_ids, results = self._loader.collect_failed_ids(jobs), list[object]()
        for job, address in zip(jobs, addresses, strict=True):
            if job.id in failed_ids:
                results.append(GpuDecodeError())
            else:
                block.add_reference()
                results.append(DeviceFrame(None, address, block))
        return BatchResult(cast(list[JobResult], results), StageSeconds())

    def _launch(self, jobs: Sequence[Job], block: FrameBlock) -> list[int]:
        addresses = self._loader.launch_load(jobs, block)
        self._done.record(self._stream)
        return addresses


class OversizePool(FramePool):
    """Allocates GPU memory for one block at a time. Allocating and freeing block, in `thread`."""

    def __init__(self, thread: LaunchThread) -> None:
        super().__init__(None, 0, 0)
        self._thread, self._lock = thread, asyncio.Lock()
        self._allocations: list[Any] = []

    def try_reserve_block(self, byte_count: int) -> None:
        return None

    async def reserve_block(self, byte_count: int) -> FrameBlock:
        await self._lock.acquire()
        try:
            self._allocations.append(await self._thread.run_in_thread(cp.cuda.Memory, byte_count))
        except CudaError as error:
            self._lock.release()
            message = f"cannot allocate {byte_count // MIB} MiB on the GPU for the image: {error}"
            raise OverloadedError(message) from None
        return FrameBlock(self, self._allocations[0].ptr, byte_count)

    def free(self, offset: int, size: int) -> None:
        freed = self._thread.run_in_thread(self._allocations.clear)
        freed.add_done_callback(lambda _: self._lock.release())


def create_decode_lanes(ring: RingMapping, pool: FramePool, poller: EventPoller) -> DecodeLanes:
    create_lane = functools.partial(DecodeLane, ring, pool, poller)
    oversize_pool = OversizePool(LaunchThread(poller))
    return DecodeLanes(
        [create_lane(MAX_BATCH_BYTES) for _ in range(_DEFAULT_LANE_COUNT)],
        [
            create_lane(_PROGRESSIVE_BATCH_BYTES, progressive=True)
            for _ in range(_PROGRESSIVE_LANE_COUNT)
        ],
        [DecodeLane(ring, oversize_pool, poller, sys.maxsize, 1, progressive=True)],
    )
