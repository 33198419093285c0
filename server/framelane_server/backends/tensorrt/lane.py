"""The GPU's lanes: each copies a batch to the device, runs it and collects its outputs."""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Mapping, Sequence

import cupy as cp
import numpy as np
from numpy.typing import NDArray

from framelane_server.backends.tensorrt.buckets import BucketRunner
from framelane_server.backends.tensorrt.decode_lane import MAX_BATCH_BYTES, FrameLoader, RingMapping
from framelane_server.backends.tensorrt.engine import EngineProfile, EngineSet
from framelane_server.backends.tensorrt.outputs import (
    OutputBuffers,
    RasterRenderer,
    allocate_outputs,
)
from framelane_server.backends.tensorrt.runner import EngineRunner, InputBinding
from framelane_server.common.config import MIB
from framelane_server.common.request import InferenceRequest
from framelane_server.cuda.device import (
    allocate_pinned_array,
    copy_memory_async,
    create_event,
    get_elapsed_seconds,
    mark_nvtx_range,
    runtime,
)
from framelane_server.cuda.kernels import ResizeKernel
from framelane_server.cuda.streams import LaunchThread
from framelane_server.frames.device_frame import FrameBlock, FramePool
from framelane_server.frames.layout import FrameLayout, PixelFormat
from framelane_server.frames.preprocess import SAMPLE_DTYPE, pack_samples
from framelane_server.model import ImageModelInfo
from framelane_server.scheduling.device_load import DeviceLoad
from framelane_server.scheduling.jobs import (
    Batch,
    BatchResult,
    Job,
    StageSeconds,
    split_tensors,
)
from framelane_server.scheduling.outputs import RasterBatch, merge_batch, split_task_outputs
from framelane_server.tasks.base import LOGITS, NamedArrays


class ImageRunner:
    """Runs an image model from pixels on the GPU to its task's outputs."""

    def __init__(self, engines: EngineSet, profiles: Sequence[EngineProfile] = ()) -> None:
        assert isinstance(engines.info, ImageModelInfo)
        self.info = info = engines.info
        self.max_batch_size = engines.profiles[-1].max_batch_size
        self.runner = EngineRunner(engines, profiles)
        self.stream = self.runner.stream
        self.inputs_read, self.done = (create_event(enable_timing=True) for _ in range(2))
        self._nvtx, allocate = engines.build_settings.nvtx, engines.allocator.allocate_buffer
        sample_bytes = self.max_batch_size * SAMPLE_DTYPE.itemsize
        self._host_samples = allocate_pinned_array(sample_bytes, np.uint8)
        self._host_samples_address = self._host_samples.ctypes.data
        self._samples = allocate(sample_bytes)
        self._resize = ResizeKernel(info.preprocess, *engines.signature.inputs)
        self._buckets = None
        if info.preprocess.buckets:
            self._buckets = BucketRunner(engines, self.runner, self._resize)
        self._postprocess = info.task.create_gpu_postprocessor(self.max_batch_size, allocate)
        self._images, self._masks, *_ = *(buffer.ptr for buffer in self.runner.input_buffers), 0

        arrays = self.runner.get_outputs(self.runner.profile_contexts[-1])
        self._conversions = []  # A user's plan can output float16.
        self._output_addresses = []
        for name, *_ in info.outputs:
            array = arrays[name]
            if array.dtype != np.float32:
                array = cp.ndarray(array.shape, np.float32, allocate(4 * array.size))
                self._conversions.append((array, arrays[name]))
            self._output_addresses.append(array.data.ptr)
        self._row_sizes = [4 * math.prod(spec.shape[1:]) for spec in info.outputs]
        if info.task.raster_spec:
            inputs = self._output_addresses, self._samples.ptr
            self.rasters = RasterRenderer(
                self._postprocess, self.stream, *inputs, self.max_batch_size, allocate
            )
        # A frame of one pixel compiles and loads the pre- and post-processing kernels.
        layout = FrameLayout(PixelFormat.GREY, 1, 1, (self._samples.ptr,), (1,))
        sample = np.frombuffer(pack_samples(info.preprocess, layout, ()), SAMPLE_DTYPE)
        self.run(sample, InferenceRequest(top_k=1))

    def launch(
        self, samples: NDArray[np.void], request: InferenceRequest, outputs: Mapping[str, int]
    ) -> None:
        """Queues one batch, after the previous one has reached `inputs_read`.

        `outputs` holds addresses on the GPU or in pinned memory.
        """
        count, stream, samples_address = len(samples), self.stream, self._samples.ptr
        with mark_nvtx_range("preprocess", self._nvtx):
            self._host_samples[: samples.nbytes] = samples.view(np.uint8)
            copy_memory_async(samples_address, self._host_samples_address, samples.nbytes, stream)
            if not self._buckets:
                self._resize.launch(stream, samples_address, count, self._images, self._masks)
                self.inputs_read.record(stream)
        with mark_nvtx_range(self.info.name, self._nvtx):
            if self._buckets:
                self._buckets.launch(samples, samples_address, self.inputs_read)
            else:
                self.run_engine(count)
        with mark_nvtx_range("reduce", self._nvtx):
            for target, source in self._conversions:
                with stream:
                    cp.copyto(target, source)
            inputs = self._output_addresses
            self._postprocess(stream, inputs, samples_address, count, request, outputs)
            if request.include_logits:
                self._copy_logits(count, outputs[LOGITS])
        self.done.record(stream)

    def run(self, samples: NDArray[np.void], request: InferenceRequest) -> NamedArrays:
        """Runs one batch, and waits for it."""
        arrays = allocate_outputs(self.info.task, len(samples), request, allocate_pinned_array)
        self.launch(samples, request, {name: array.ctypes.data for name, array in arrays.items()})
        self.done.synchronize()
        return arrays

    def run_engine(self, batch_size: int) -> None:
        context = self.runner.find_context([(batch_size,)])
        assert context is not None
        self.runner.launch(context)

    def _copy_logits(self, row_count: int, target: int) -> None:
        pitch, kind = sum(self._row_sizes), runtime.memcpyDefault
        for source, size in zip(self._output_addresses, self._row_sizes, strict=True):
            runtime.memcpy2DAsync(
                target, pitch, source, size, size, row_count, kind, self.stream.ptr
            )
            target += size


class ImageLane:
    max_pixel_bytes = MAX_BATCH_BYTES

    def __init__(
        self,
        engines: EngineSet,
        profiles: Sequence[EngineProfile],
        ring: RingMapping,
        frame_pool: FramePool,
        device_load: DeviceLoad,
        thread: LaunchThread,
    ) -> None:
        """`profiles` must include `engines.largest_profiles`. `add_profile` adds the others."""
        self._runner = runner = ImageRunner(engines, profiles)
        self.max_batch_size = runner.max_batch_size
        self.frame_pool: FramePool | None = frame_pool
        self._profile_count = len(engines.profiles)
        self.batch_sizes = sorted({profile.max_batch_size for profile in engines.profiles})
        self.device_load, self._thread, self._ring_address = device_load, thread, ring.address
        self._loader = FrameLoader(ring, runner.stream, self.max_batch_size)
        self._oversize_blocks: list[FrameBlock] = []
        self._started, self._decoded = (create_event(enable_timing=True) for _ in range(2))
        self._outputs = OutputBuffers(runner.info.task, self.max_batch_size, include_logits=False)
        # Clear during a batch with rasters, whose second stage reads the engine's outputs.
        self._outputs_released = threading.Event()
        self._outputs_released.set()

    async def run_batch(self, batch: Batch, block: FrameBlock | None = None) -> BatchResult:
        runner, step = self._runner, self.max_batch_size
        task, jobs = runner.info.task, [job for _, job in batch]
        request = merge_batch(task, batch)
        rasters = RasterBatch(task, batch, self._ring_address) if task.raster_spec else None
        if rasters:
            self._outputs_released.clear()
        try:
            async with self._thread.drain_on_error(runner.stream):
                if self._can_launch_inline(jobs, request, block):
                    samples = self._launch(jobs, request, block)
                else:
                    samples = await self._thread.run_in_thread(self._launch, jobs, request, block)
                arrays = await self._collect_outputs(samples[:step], request, rasters)
                events = self._started, self._decoded, runner.inputs_read, runner.done
                seconds = itertools.starmap(get_elapsed_seconds, itertools.pairwise(events))
                stage_seconds = StageSeconds(*seconds)
                if len(samples) > step:
                    arrays = await self._run_remaining_regions(arrays, samples, request, rasters)
        finally:
            if rasters:
                self._outputs_released.set()
            if self._oversize_blocks:  # Freeing GPU memory blocks.
                await self._thread.run_in_thread(self._oversize_blocks.clear)
        failed_ids = self._loader.collect_failed_ids(jobs)
        return BatchResult(
            split_task_outputs(runner.info, batch, arrays, failed_ids, rasters), stage_seconds
        )

    def add_profile(self, profile: EngineProfile) -> None:
        """Blocks. A lane that lacks a graph launches from its thread, so never during a capture."""
        context = self._runner.runner.create_profile_context(profile)
        while self._outputs_released.wait():
            with self._thread.pause_thread():
                if self._outputs_released.is_set():  # The warm-up overwrites the outputs.
                    self._runner.runner.add_context(context)
                    return

    def _can_launch_inline(
        self, jobs: Sequence[Job], request: InferenceRequest, block: FrameBlock | None
    ) -> bool:
        """Whether the launch allocates nothing and waits for no copy, so that it cannot block."""
        contexts = self._runner.runner.profile_contexts
        return (
            sum([bool(context.graph) for context in contexts]) == self._profile_count
            and not request.include_logits
            and (block is not None or not any(job.size for job in jobs))
            and self._loader.can_launch_inline(jobs)
        )

    def _launch(
        self, jobs: Sequence[Job], request: InferenceRequest, block: FrameBlock | None
    ) -> NDArray[np.void]:
        """Queues the first `max_batch_size` samples, and returns all of them."""
        if request.include_logits and not self._outputs.includes_logits:
            task = self._runner.info.task
            self._outputs = OutputBuffers(task, self.max_batch_size, include_logits=True)
        if block is None and (byte_count := sum([job.pixel_bytes for job in jobs])):
            memory = cp.cuda.Memory(byte_count)
            block = FramePool(memory, memory.ptr, byte_count).try_reserve_block(byte_count)
            self._oversize_blocks += filter(None, [block])
        stream = self._runner.stream
        self._started.record(stream)
        addresses = self._loader.launch_load(jobs, block, self._runner.info.preprocess)
        self._decoded.record(stream)
        bases: list[int] = []
        for job, address in zip(jobs, addresses, strict=True):
            bases += [address] * job.sample_count
        samples = np.frombuffer(bytearray().join([job.samples for job in jobs]), SAMPLE_DTYPE)
        samples["base"] = bases
        self._runner.launch(samples[: self.max_batch_size], request, self._outputs.addresses)
        return samples

    async def _run_remaining_regions(
        self,
        arrays: NamedArrays,
        samples: NDArray[np.void],
        request: InferenceRequest,
        rasters: RasterBatch | None,
    ) -> NamedArrays:
        """One frame can have more regions than `max_batch_size`."""
        parts, launch = [], self._runner.launch
        for start in range(self.max_batch_size, len(samples), self.max_batch_size):
            parts.append({name: array.copy() for name, array in arrays.items()})
            part = samples[start : start + self.max_batch_size]
            await self._thread.run_in_thread(launch, part, request, self._outputs.addresses)
            arrays = await self._collect_outputs(part, request, rasters)
        return {name: np.vstack([part[name] for part in (*parts, arrays)]) for name in arrays}

    async def _collect_outputs(
        self, samples: NDArray[np.void], request: InferenceRequest, rasters: RasterBatch | None
    ) -> NamedArrays:
        """Waits for the batch, renders its `rasters`, and returns views of the lane's buffers."""
        await self._thread.wait_for_event(self._runner.done)
        arrays = self._outputs.get_arrays(len(samples), request)
        if rasters:
            render, outputs = self._runner.rasters.render_to_host, self._outputs.addresses
            targets = rasters.allocate_rows(samples, arrays)
            await self._thread.run_in_thread(render, request, outputs, *targets)
        return arrays


class TensorLane:
    max_pixel_bytes = 1024 * MIB
    frame_pool: FramePool | None = None

    def __init__(self, engines: EngineSet, ring_address: int, thread: LaunchThread) -> None:
        self.max_batch_size = engines.info.max_batch_size or 1
        self._ring_address, self._thread = ring_address, thread
        self._runner = EngineRunner(engines)
        self._started, self._inputs_read, self._done = (
            create_event(enable_timing=True) for _ in range(3)
        )

    async def run_batch(self, batch: Batch, block: FrameBlock | None = None) -> BatchResult:
        async with self._thread.drain_on_error(self._runner.stream):
            arrays = await self._thread.run_in_thread(self._launch, batch)
            await self._thread.wait_for_event(self._done)
        seconds = StageSeconds(inference=get_elapsed_seconds(self._started, self._done))
        return BatchResult(split_tensors(batch, arrays), seconds)

    def _bind_inputs(self, job: Job) -> list[InputBinding]:
        base = self._ring_address + job.offset
        return [
            InputBinding(shape, start if on_gpu else base + start, on_gpu)
            for shape, start, on_gpu in job.tensors
        ]

    def _launch(self, batch: Batch) -> NamedArrays:
        stream, arrays = self._runner.stream, {}
        self._started.record(stream)
        outputs = self._runner.run([self._bind_inputs(job) for _, job in batch], self._inputs_read)
        for name in {name for request, _ in batch for name in request.output_names}:
            output = outputs[name]
            arrays[name] = allocate_pinned_array(output.shape, output.dtype)
            copy_memory_async(arrays[name].ctypes.data, output.data.ptr, output.nbytes, stream)
        self._done.record(stream)
        return arrays
