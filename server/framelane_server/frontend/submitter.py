"""Turns a request's frames into jobs: decodes what the device cannot, and copies to the ring."""

from __future__ import annotations

import asyncio
import functools
import itertools
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from framelane_server.common.concurrency import BackgroundTasks, PrioritySemaphore
from framelane_server.common.config import MIB, Config
from framelane_server.common.errors import (
    FramelaneError,
    GpuDecodeError,
    InvalidInputError,
    NotPinnedError,
    sanitise_error,
)
from framelane_server.common.hardware import count_usable_cores
from framelane_server.common.memory import ALIGNMENT, align_size
from framelane_server.frames.file_decoder import FileDecoder, PixelQuotaExceededError
from framelane_server.frames.jpeg import JpegHeader, parse_jpeg_header
from framelane_server.frames.layout import (
    FLOAT_FORMATS,
    Buffer,
    FrameLayout,
    FrameSource,
    MemoryRange,
    PixelFormat,
    Region,
    check_float_frame,
    check_image_size,
)
from framelane_server.frames.preprocess import Preprocess, pack_samples
from framelane_server.frontend.admission import MAX_IN_FLIGHT_FRAMES_PER_CALL, AdmissionController
from framelane_server.frontend.call import RequestState
from framelane_server.frontend.control import ControlClient
from framelane_server.frontend.rasters import estimate_raster_bytes
from framelane_server.ipc.shared_memory import RegisteredMemory
from framelane_server.model import ImageModelInfo
from framelane_server.scheduling.jobs import Job, JobResult, SharedRange, TensorRef
from framelane_server.tasks.base import RASTER
from framelane_server.telemetry import metrics

MAX_INLINE_COPY_BYTES = MIB  # A larger copy costs the event loop more than using a thread does.
# Any thread may decode a file of this many pixels. Larger ones share --max-pixels among them.
MAX_SMALL_IMAGE_PIXELS = 2_500_000
_MAX_INLINE_FILE_BYTES = 8 * MIB  # Parsing a larger file would block the event loop.
_MAX_FRAMES_PER_ITERATION = 16
_MIN_PINNED_BYTES = MIB // 4  # A smaller frame is cheaper to copy than to locate.


class PreparedInput(NamedTuple):
    """A job's input, before it has a range in the ring."""

    byte_count: int
    segments: Sequence[tuple[int, Buffer]]  # What to copy, with its offset in that range.
    samples: bytes = b""
    jpeg: JpegHeader | None = None
    device_worker_id: int | None = None  # Set if it reads GPU memory.
    tensors: tuple[TensorRef, ...] = ()
    row_count: int = 0
    shared_range: SharedRange | None = None  # Set if the device may read it without a copy.


class BufferLayout(NamedTuple):
    offsets: list[int]  # Each buffer's offset in the job's range, or its address on the GPU.
    on_gpu: list[bool]
    prepared_input: PreparedInput


FrameInput = FrameSource | PreparedInput | FramelaneError
# An offset and size, and the quota and amount acquired for it. A named tuple is slower to create.
type _RingRange = tuple[int, int, PrioritySemaphore, int]


class _ModelQuotas(NamedTuple):
    """A slow model holds these for long, so each model has its own."""

    ring_bytes: PrioritySemaphore  # Calls wait here by priority, so few wait for the ring itself.
    decoders: PrioritySemaphore  # Held until the pixels are in the ring, which bounds their memory.
    pixels: PrioritySemaphore  # Acquired before the front end's own.
    copiers: PrioritySemaphore  # Large frames are copied in parallel, and wait for no decoder.


def compute_buffer_layout(
    buffers: Iterable[Buffer], get_memory: Callable[[str], RegisteredMemory]
) -> BufferLayout:
    offsets, on_gpu, segments, devices, size = [], [], [], set(), 0
    for buffer in buffers:
        if isinstance(buffer, MemoryRange):
            memory = get_memory(buffer.name)
            address = memory.resolve_range(buffer)
            if memory.path is None:
                offsets.append(address)
                on_gpu.append(True)
                devices.add(memory.device_worker_id)
                continue
        offsets.append(align_size(size))
        on_gpu.append(False)
        segments.append((offsets[-1], buffer))
        size = offsets[-1] + buffer.nbytes
    if len(devices) > 1:
        raise InvalidInputError("the memories of one frame or request must be on one GPU")
    prepared = PreparedInput(size, segments, device_worker_id=next(iter(devices), None))
    return BufferLayout(offsets, on_gpu, prepared)


class JobSubmitter:
    """Its background tasks are never cancelled, so no thread writes to a freed ring range."""

    def __init__(
        self, config: Config, client: ControlClient, admission: AdmissionController
    ) -> None:
        self._admission = admission
        self._config, self._client, self._ring = config, client, client.ring
        self._is_on_gpu = config.gpu is not None
        self._max_inline_bytes = min(MAX_INLINE_COPY_BYTES, self._ring.partition_bytes)
        self._decoder = FileDecoder(config.max_pixels)
        thread_count = min(8, max(2, 2 * count_usable_cores() // max(1, config.frontends)))
        self._threads = ThreadPoolExecutor(thread_count, "decode")
        capacities = self._ring.partition_bytes, thread_count, config.max_pixels, thread_count
        self._quotas: dict[str, _ModelQuotas] = defaultdict(
            lambda: _ModelQuotas(*map(PrioritySemaphore, capacities))
        )
        self._overflow_bytes = PrioritySemaphore(self._ring.max_frame_bytes)
        self._pixels = PrioritySemaphore(config.max_pixels)
        # Each large file acquires at least this, so that one thread always remains for small ones.
        self._min_large_pixels = config.max_pixels // thread_count + 1
        self._iteration_frames = PrioritySemaphore(_MAX_FRAMES_PER_ITERATION)
        self._tasks = BackgroundTasks()
        self._decoded_counter = metrics.DECODED_FRAMES.labels("pillow")
        self._decode_seconds = metrics.PILLOW_SECONDS.labels()

    def submit_frames(
        self, state: RequestState, frames: Sequence[FrameInput]
    ) -> Awaitable[None] | None:
        """Advances `state.started_count` to the end. If that must wait, returns what to await."""
        if len(frames) > 1:
            return self._submit_groups(state, frames)
        # A single frame costs too little beside its call to justify a loop iteration.
        prepared = self._prepare_frame(state, frame := frames[0])
        if not self._try_start_frame(state, 0, frame, prepared):
            return self._start_next_frame(state, frame, prepared)
        state.started_count = 1
        if self._admission.request_count == 1:  # Else the loop iteration's jobs are sent together.
            self._client.flush_jobs()
        return None

    async def _submit_groups(self, state: RequestState, frames: Sequence[FrameInput]) -> None:
        while (start := state.started_count) < len(frames):
            group = frames[start : start + _MAX_FRAMES_PER_ITERATION]
            if (count := start + len(group) - MAX_IN_FLIGHT_FRAMES_PER_CALL) > len(state.results):
                await state.create_waiter(count)
            for frame, prepared in zip(group, await self._prepare_group(state, group), strict=True):
                if self._try_start_frame(state, state.started_count, frame, prepared):
                    state.started_count += 1
                else:
                    await self._start_next_frame(state, frame, prepared)
        self._client.flush_jobs()

    async def _prepare_group(
        self, state: RequestState, frames: Sequence[FrameInput]
    ) -> list[FrameInput]:
        # With few frames in each iteration, gRPC delivers new calls faster than they are served.
        # They then queue here, where admission counts them.
        await self._iteration_frames.acquire(len(frames), state.request.priority)
        try:
            await asyncio.sleep(0)
            return [self._prepare_frame(state, frame) for frame in frames]
        finally:
            self._iteration_frames.release(len(frames))

    def _prepare_frame(self, state: RequestState, frame: FrameInput) -> FrameInput:
        """Returns a file unchanged if it needs a thread."""
        try:
            if isinstance(frame, FrameSource):
                if frame.layout:
                    frame = _prepare_raw_frame(state, frame, frame.layout, self._is_on_gpu)
                else:
                    frame = self._prepare_file(state, frame)
            if isinstance(frame, PreparedInput) and frame.byte_count > self._max_inline_bytes:
                self._check_size(frame.byte_count)
        except Exception as error:
            return sanitise_error(error)
        return frame

    def _check_size(self, byte_count: int) -> None:
        if byte_count > self._ring.max_frame_bytes:
            raise InvalidInputError(
                f"the input takes {byte_count} bytes; the limit is {self._ring.max_frame_bytes}"
            )

    def _prepare_file(self, state: RequestState, source: FrameSource) -> FrameInput:
        buffer = source.buffers[0]
        if isinstance(buffer, MemoryRange):
            state.get_memory(buffer.name).resolve_range(buffer)
            self._check_size(buffer.nbytes)
        if buffer.nbytes > _MAX_INLINE_FILE_BYTES or not self._is_on_gpu:
            return source
        return self._prepare_gpu_jpeg(state, source, _read_file(state, buffer)) or source

    def _prepare_gpu_jpeg(
        self, state: RequestState, source: FrameSource, data: memoryview
    ) -> PreparedInput | None:
        if not self._is_on_gpu or (header := parse_jpeg_header(data)) is None:
            return None
        width, height, orientation, pitch = header[:4]
        pack = _pack_jpeg_samples.__wrapped__ if source.regions else _pack_jpeg_samples
        preprocess, max_pixels = _get_preprocess(state), self._config.max_pixels
        samples = pack(preprocess, width, height, orientation, pitch, source.regions, max_pixels)
        return PreparedInput(len(data), ((0, data),), samples, header)

    def _decode_file(
        self, state: RequestState, source: FrameSource, try_gpu: bool, pixel_quota: int
    ) -> PreparedInput:
        started, data = time.perf_counter(), _read_file(state, source.buffers[0])
        if try_gpu and (prepared := self._prepare_gpu_jpeg(state, source, data)):
            return prepared
        preprocess, pixel_quota = _get_preprocess(state), max(pixel_quota, MAX_SMALL_IMAGE_PIXELS)
        layout, pixels = self._decoder.decode(data, pixel_quota, preprocess)
        self._decoded_counter.inc()
        self._decode_seconds.observe(time.perf_counter() - started)
        samples = pack_samples(preprocess, layout, source.regions)
        return PreparedInput(len(pixels), ((0, memoryview(pixels)),), samples)

    def _try_start_frame(
        self, state: RequestState, index: int, frame: FrameInput, prepared: FrameInput
    ) -> bool:
        """Returns False, having done nothing, if the frame needs a thread or must wait."""
        if not isinstance(prepared, PreparedInput):
            if isinstance(prepared, FrameSource):
                return False
            state.set_result(index, prepared)
            return True
        if state.has_rasters:
            return False
        if prepared.shared_range:
            self._send_job(state, index, frame, prepared, None)
            return True
        if (size := prepared.byte_count) > self._max_inline_bytes:
            return False
        quota, weight = self._get_ring_quota(state, size)
        if not quota.try_acquire(weight):
            return False
        if (offset := self._ring.try_allocate(size) if size else 0) is None:
            quota.release(weight)
            return False
        self._send_job(state, index, frame, prepared, (offset, size, quota, weight))
        return True

    async def _start_next_frame(
        self, state: RequestState, frame: FrameInput, prepared: FrameInput
    ) -> None:
        await self._start_frame(state, state.started_count, frame, prepared)
        state.started_count += 1

    async def _start_frame(
        self, state: RequestState, index: int, frame: FrameInput, prepared: FrameInput
    ) -> None:
        assert not isinstance(prepared, FramelaneError)
        if isinstance(prepared, FrameSource):
            # A request waits here with one frame at a time, so decoders are shared round-robin.
            await self._quotas[state.model.name].decoders.acquire(1, state.request.priority)
            self._tasks.start(self._decode_and_submit(state, index, prepared, try_gpu=True))
        elif prepared.byte_count <= MAX_INLINE_COPY_BYTES:
            await self._submit_job(state, index, frame, prepared)
        else:
            copiers = self._quotas[state.model.name].copiers
            await copiers.acquire(1, state.request.priority)
            task = self._tasks.start(self._submit_job(state, index, frame, prepared))
            task.add_done_callback(lambda _: copiers.release(1))

    async def _decode_and_submit(
        self, state: RequestState, index: int, source: FrameSource, try_gpu: bool, quota: int = 0
    ) -> None:
        """Releases the decoder that its caller acquired. `quota` is in pixels."""
        try:
            state.check_active()
            prepared = await asyncio.get_running_loop().run_in_executor(
                self._threads, self._decode_file, state, source, try_gpu, quota
            )
            await self._submit_job(state, index, source, prepared)
        except PixelQuotaExceededError as error:
            self._tasks.start(self._retry_decode(state, index, source, error.required_pixels))
        except Exception as error:
            state.set_result(index, sanitise_error(error))
        finally:
            self._quotas[state.model.name].decoders.release(1)

    async def _retry_decode(
        self, state: RequestState, index: int, source: FrameSource, pixel_count: int = 0
    ) -> None:
        """Decodes on the CPU, after acquiring `pixel_count` pixels if it is not 0."""
        quotas, priority = self._quotas[state.model.name], state.request.priority
        weight = max(pixel_count, self._min_large_pixels)
        semaphores = (quotas.pixels, self._pixels) if pixel_count else ()
        for semaphore in semaphores:
            await semaphore.acquire(weight, priority)
        await quotas.decoders.acquire(1, priority)
        await self._decode_and_submit(state, index, source, try_gpu=False, quota=pixel_count)
        for semaphore in semaphores:
            semaphore.release(weight)

    async def _submit_job(
        self, state: RequestState, index: int, frame: FrameInput, prepared: PreparedInput
    ) -> None:
        """Sets the result of `index`, now or on completion.

        Do not cancel it above `MAX_INLINE_COPY_BYTES`: a thread writes to the ring.
        """
        size, raster_size, reserved_bytes = prepared.byte_count, 0, 0
        if isinstance(model := state.model, ImageModelInfo) and model.task.raster_spec:
            try:
                raster_size, reserved_bytes = self._reserve_rasters(state, model, prepared)
            except FramelaneError as error:
                state.set_result(index, error)
                return
            size = align_size(size) + raster_size if raster_size else size
        quota, weight = self._get_ring_quota(state, size)
        await quota.acquire(weight, state.request.priority)
        try:
            offset = await self._ring.allocate(size) if size else 0
        except BaseException:
            quota.release(weight)
            raise
        ring_range = offset, size, quota, weight
        if prepared.byte_count > MAX_INLINE_COPY_BYTES:
            try:
                state.check_active()
                await asyncio.to_thread(self._copy_to_ring, state, prepared, offset)
            except Exception as error:
                self._fail_job(state, index, ring_range, error)
                return
            prepared = prepared._replace(segments=())
        self._send_job(state, index, frame, prepared, ring_range, raster_size, reserved_bytes)

    def _get_ring_quota(self, state: RequestState, size: int) -> tuple[PrioritySemaphore, int]:
        """Returns the semaphore to acquire before allocating `size` bytes, and the amount."""
        weight = -(-size // ALIGNMENT) * ALIGNMENT
        if size > self._ring.partition_bytes:
            return self._overflow_bytes, weight
        if len(self._client.models) > 1:  # A slow model leaves half of the ring to the others.
            weight *= 2
        return self._quotas[state.model.name].ring_bytes, weight

    def _send_job(
        self,
        state: RequestState,
        index: int,
        frame: FrameInput,
        prepared: PreparedInput,
        ring_range: _RingRange | None,
        raster_size: int = 0,
        reserved_bytes: int = 0,
    ) -> None:
        """Copies the segments of `prepared` to `ring_range`, which is None for pinned memory."""
        size, _, samples, jpeg, worker_id, tensors, row_count, shared_range = prepared
        offset = ring_range[0] if ring_range else 0
        try:
            state.check_active()
            if ring_range:
                self._copy_to_ring(state, prepared, offset)
        except Exception as error:
            self._fail_job(state, index, ring_range, error)
            return
        state.job_ids.append(job_id := self._client.allocate_id())
        is_last = index == state.frame_count - 1
        job = Job(job_id, offset, size, is_last, samples, jpeg, tensors, row_count, raster_size)
        if not ring_range:
            job.shared_range = shared_range
        on_result = functools.partial(
            self._handle_result, state, index, frame, ring_range or prepared, reserved_bytes
        )
        self._client.submit_job(state.request, job, on_result, worker_id)

    def _fail_job(
        self, state: RequestState, index: int, ring_range: _RingRange | None, error: Exception
    ) -> None:
        if ring_range:
            offset, size, quota, weight = ring_range
            if size:
                self._ring.free(offset, size)
            quota.release(weight)
        state.set_result(index, sanitise_error(error))

    def _handle_result(
        self,
        state: RequestState,
        index: int,
        frame: FrameInput,
        location: _RingRange | PreparedInput,
        reserved_bytes: int,
        result: JobResult,
    ) -> None:
        """`location` is the ring range that the router has freed, or an input in pinned memory."""
        if not isinstance(location, PreparedInput):
            location[2].release(location[3])
        elif isinstance(result, NotPinnedError):
            self._tasks.start(self._start_frame(state, index, frame, location))
            return
        if isinstance(result, dict):
            if reserved_bytes:  # Masks can exceed their estimate.
                excess_bytes = max(0, sum(map(len, result[RASTER])) - reserved_bytes)
                result = self._extend_reservation(state, excess_bytes) or result
        elif isinstance(result, GpuDecodeError):
            assert isinstance(frame, FrameSource)
            self._tasks.start(self._retry_decode(state, index, frame))
            return
        state.set_result(index, result)

    def _reserve_rasters(
        self, state: RequestState, model: ImageModelInfo, prepared: PreparedInput
    ) -> tuple[int, int]:
        """Returns the job's `raster_size`, and the bytes that it added to the reservation."""
        state.check_active()
        raster_size, byte_count = estimate_raster_bytes(model.task, prepared.samples)
        if (size := align_size(prepared.byte_count) + raster_size) > self._ring.max_frame_bytes:
            raise InvalidInputError(
                f"the image and its maps take {size} bytes; "
                f"the limit is {self._ring.max_frame_bytes}"
            )
        if error := self._extend_reservation(state, byte_count):
            raise error
        return raster_size, byte_count

    def _extend_reservation(self, state: RequestState, byte_count: int) -> FramelaneError | None:
        """If admission refuses the bytes, the entire call fails, so that its client can retry."""
        try:
            if byte_count:
                self._admission.extend_reservation(state.reservation, byte_count)
        except FramelaneError as error:
            state.rejection = error
            return error
        return None

    def _copy_to_ring(self, state: RequestState, prepared: PreparedInput, offset: int) -> None:
        for start, buffer in prepared.segments:
            start += offset
            end = start + buffer.nbytes
            if not isinstance(buffer, memoryview):
                state.get_memory(buffer.name).read_range(buffer, self._ring.memory[start:end])
            elif end - start <= MAX_INLINE_COPY_BYTES:
                self._ring.memory[start:end] = buffer
            else:  # NumPy releases the GIL.
                np.copyto(np.asarray(self._ring.memory[start:end]), np.asarray(buffer))


def _get_preprocess(state: RequestState) -> Preprocess:
    assert isinstance(state.model, ImageModelInfo)
    return state.model.preprocess


@functools.lru_cache(maxsize=4096)
def _pack_jpeg_samples(
    preprocess: Preprocess,
    width: int,
    height: int,
    orientation: int,
    pitch: int,
    regions: tuple[Region, ...],
    max_pixels: int,
) -> bytes:
    check_image_size(width, height, max_pixels)
    layout = FrameLayout(PixelFormat.RGB, width, height, (0,), (pitch,), orientation)
    return pack_samples(preprocess, layout, regions)


def _prepare_raw_frame(
    state: RequestState, source: FrameSource, layout: FrameLayout, can_pin: bool
) -> PreparedInput:
    starts, on_gpu, prepared = compute_buffer_layout(source.buffers, state.get_memory)
    if any(on_gpu) and not all(on_gpu):
        raise InvalidInputError("a frame's planes must all be in GPU memory, or none of them")
    offsets = tuple(map(sum, zip(layout.offsets, itertools.cycle(starts))))
    if layout.format in FLOAT_FORMATS:
        check_float_frame(layout.white_level, offsets + layout.pitches)
    samples = pack_samples(_get_preprocess(state), layout._replace(offsets=offsets), source.regions)
    size, segments, _, _, worker_id, *_ = prepared
    shared_range = None
    if can_pin and size >= _MIN_PINNED_BYTES:
        shared_range = _find_shared_range(state, segments)
    return PreparedInput(size, segments, samples, None, worker_id, (), 0, shared_range)


def _find_shared_range(
    state: RequestState, segments: Sequence[tuple[int, Buffer]]
) -> SharedRange | None:
    """Returns where `segments` start, if one registered memory has them at the same offsets."""
    first = segments[0][1]
    if not isinstance(first, MemoryRange) or not all(
        isinstance(each, MemoryRange) and each[:2] == (first.name, first.offset + start)
        for start, each in segments
    ):
        return None
    memory = state.get_memory(first.name)
    assert memory.path is not None
    return SharedRange(memory.key, memory.path, memory.resolve_range(first))


def _read_file(state: RequestState, buffer: Buffer) -> memoryview:
    """Returns the file in private memory, where its caller cannot change it after validation."""
    if isinstance(buffer, memoryview):
        return buffer
    data = memoryview(bytearray(buffer.nbytes))
    state.get_memory(buffer.name).read_range(buffer, data)
    return data
