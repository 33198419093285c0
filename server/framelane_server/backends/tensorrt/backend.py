"""The `Backend` for a GPU: it pins the ring, owns the frame pool and creates lanes."""

from __future__ import annotations

import contextlib
import gc
import itertools
import logging
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from typing import Any

import cupy as cp
import numpy as np
from numpy.typing import NDArray

from framelane_server.backends.base import LayerProfile
from framelane_server.backends.onnx_runtime import OnnxRuntimeNetwork
from framelane_server.backends.tensorrt.allocator import GpuAllocationError
from framelane_server.backends.tensorrt.decode_lane import RingMapping, create_decode_lanes
from framelane_server.backends.tensorrt.engine import EngineSet, read_plan_signature
from framelane_server.backends.tensorrt.lane import ImageLane, TensorLane
from framelane_server.backends.tensorrt.library import TRT_VERSION
from framelane_server.backends.tensorrt.loader import load_verified_engines
from framelane_server.backends.tensorrt.pinned_ranges import PinnedRanges
from framelane_server.backends.thread_lane import create_tensor_lanes
from framelane_server.backends.verification_inputs import read_verification_images
from framelane_server.common.config import MIB, Config
from framelane_server.common.errors import DeviceLostError, ModelError, StartupError
from framelane_server.common.memory import DeviceMemory, trim_freed_memory
from framelane_server.common.tensors import Signature, TensorSpec
from framelane_server.cuda.device import (
    CudaError,
    bind_device,
    copy_memory_async,
    create_thread_pool,
    describe_device,
    open_ipc,
    release_free_memory,
    runtime,
)
from framelane_server.cuda.streams import EventPoller, LaunchThread
from framelane_server.frames.device_frame import FramePool
from framelane_server.ipc.ring import Ring
from framelane_server.model import BuildSettings, ImageModelInfo, Model
from framelane_server.scheduling.decoding import DecodeLanes, DecodeStage
from framelane_server.scheduling.device_load import DeviceLoad
from framelane_server.scheduling.jobs import Lane
from framelane_server.telemetry.nvml import register_gpu

log = logging.getLogger(__name__)


_IMAGE_LANE_COUNT = 5
_TENSOR_LANE_COUNT = 3  # They have nothing to decode.


class BackgroundWarmup:
    """Adds the smaller batch sizes to lanes that already serve, by padding to their largest.

    TensorRT creates one context at a time, and takes up to 0.1 s for each of ViT-B/16's 35.
    """

    def __init__(self, thread: Executor, engines: EngineSet, lanes: Sequence[ImageLane]) -> None:
        """`thread` should outlive models: with a new one for each, reloads grow the process."""
        profiles = [p for p in engines.profiles if p not in engines.largest_profiles]
        self._steps = deque(itertools.product(lanes, profiles))
        self._is_stopping = False
        self._future = thread.submit(self._add_profiles, engines.info.name)

    def stop(self) -> None:
        """Returns once it no longer references the lanes."""
        self._is_stopping = True
        if not self._future.cancel():
            self._future.result()
        self._steps.clear()

    def _add_profiles(self, name: str) -> None:
        start_time = time.monotonic()
        with trim_freed_memory():
            try:
                while self._steps:
                    if self._is_stopping:
                        return
                    ImageLane.add_profile(*self._steps.popleft())
            except Exception as error:
                log.warning("Some lanes of %s will pad small batches: %s", name, str(error))
                return
        seconds = time.monotonic() - start_time
        log.info("Each lane of %s has every batch size, after %.1f s", name, seconds)


class CudaBackend:
    def __init__(self, config: Config, ring: Ring) -> None:
        assert config.gpu is not None
        self._device, self._config = config.gpu, config
        self._warmups: dict[int, BackgroundWarmup] = {}  # By the id of each model's list of lanes.
        try:
            bind_device(self._device)
        except CudaError as error:
            raise StartupError(
                f"cannot create a CUDA context on GPU {self._device}: {error}; "
                "check nvidia-smi for other processes that use it"
            ) from error
        register_gpu(self._device)
        self._stream = cp.cuda.Stream(non_blocking=True)
        self._ring = np.frombuffer(ring.map_memory(), np.uint8)
        self._ring_mapping = RingMapping(self._ring.ctypes.data, ring.pinned_bytes)
        log.info("%s, %d MiB, %s", describe_device(), runtime.memGetInfo()[1] // MIB, TRT_VERSION)
        # Engines load while this thread pins the ring.
        self._setup_thread = create_thread_pool(1, "setup")
        self._ring_pinned = self._setup_thread.submit(self._pin_ring)
        self._frame_pool: FramePool | None = None
        self._decode_lanes: DecodeLanes | None = None
        self._device_load = DeviceLoad()
        self._pinned_ranges = PinnedRanges(self._ring_mapping.address)
        self._pool_lock = threading.Lock()

    def _pin_ring(self) -> None:
        """Makes the ring the staging buffer. It stays pinned until the process exits."""
        try:
            runtime.hostRegister(*self._ring_mapping, 0)
        except CudaError as error:
            raise StartupError(f"cannot pin the ring: {error}; try a smaller --ring-mib") from error

    def _get_frame_pool(self) -> FramePool:
        """Returns the pool that all image models share. The first creates it and its lanes."""
        with self._pool_lock:
            if self._frame_pool is None:
                size = (self._config.lanes or _IMAGE_LANE_COUNT) * ImageLane.max_pixel_bytes
                memory = cp.cuda.Memory(size)
                pool = FramePool(memory, memory.ptr, size)
                self._decode_lanes = create_decode_lanes(self._ring_mapping, pool, self._poller)
                self._frame_pool = pool
                log.info("The frame pool has %d MiB of GPU memory", size // MIB)
            return self._frame_pool

    def attach_event_loop(self) -> None:
        bind_device(self._device)
        self._poller = EventPoller()

    def check_device(self) -> None:
        try:
            runtime.setDevice(self._device)
            runtime.streamSynchronize(self._stream.ptr)
        except CudaError as error:
            raise DeviceLostError(f"the GPU has failed: {error}") from error

    def create_lanes(self, model: Model) -> list[Lane]:
        is_image_model = isinstance(model.info, ImageModelInfo)
        default_count = _IMAGE_LANE_COUNT if is_image_model else _TENSOR_LANE_COUNT
        count = model.lanes or self._config.lanes or default_count
        with self._convert_cuda_errors(model):
            try:
                engines = self._load_engines(model)
            except ModelError as error:
                if isinstance(error, GpuAllocationError) or not _can_run_on_cpu(model):
                    raise
                return self._create_cpu_lanes(model, count, error)
            self._ring_pinned.result()
            ring, threads = self._ring_mapping, map(LaunchThread, [self._poller] * count)
            lanes: list[Lane]
            if is_image_model:
                # An idle server uses the last lane, so that one starts with every batch size.
                profile_sets = [*[engines.largest_profiles] * (count - 1), engines.profiles]
                pool = self._get_frame_pool()
                *padding_lanes, last_lane = (
                    ImageLane(engines, profiles, ring, pool, self._device_load, thread)
                    for profiles, thread in zip(profile_sets, threads, strict=True)
                )
                lanes = [*padding_lanes, last_lane]
                warmup = BackgroundWarmup(self._setup_thread, engines, padding_lanes[::-1])
                self._warmups[id(lanes)] = warmup
            else:
                lanes = [TensorLane(engines, ring.address, thread) for thread in threads]
        name, used_mib = model.info.name, engines.allocator.used_bytes // MIB
        log.info("%s has %d MiB of GPU memory for its engines and contexts", name, used_mib)
        return lanes

    def create_decode_stage(self) -> DecodeStage:
        assert self._decode_lanes is not None
        return DecodeStage(self._decode_lanes, self._ring_mapping.address)

    def get_range_pinner(self) -> PinnedRanges:
        return self._pinned_ranges

    def _create_cpu_lanes(self, model: Model, count: int, gpu_error: ModelError) -> list[Lane]:
        assert not isinstance(model.network, bytes)
        try:
            network = OnnxRuntimeNetwork(model.info.name, model.network)
        except ModelError as error:
            raise ModelError(f"{gpu_error}; {error}") from error
        log.warning("%s; using ONNX Runtime on the CPU instead", gpu_error)
        return create_tensor_lanes(model, [network] * count, self._ring.data, self.read_memory)

    def close_lanes(self, lanes: list[Lane]) -> None:
        bind_device(self._device)
        if warmup := self._warmups.pop(id(lanes), None):
            warmup.stop()
        lanes.clear()
        gc.collect()
        release_free_memory()

    def read_plan_signature(self, plan: bytes, inputs: Sequence[TensorSpec] = ()) -> Signature:
        bind_device(self._device)
        return read_plan_signature(plan, inputs)

    def profile_layers(
        self, model: Model, inputs: Sequence[NDArray[Any]], tensor: str | None
    ) -> LayerProfile:
        from framelane_server.backends.tensorrt.profiler import profile_layers

        with self._convert_cuda_errors(model):
            engines = self._load_engines(model)
            return profile_layers(model, engines, inputs, tensor, self._config.cache_dir)

    def read_memory(self, memory: DeviceMemory) -> bytes:
        data = np.empty(memory.size, np.uint8)
        self._copy_memory(data.ctypes.data, memory.address, memory.size)
        return data.tobytes()

    def write_memory(self, address: int, data: bytes) -> None:
        self._copy_memory(address, np.frombuffer(data, np.uint8).ctypes.data, len(data))

    def open_ipc(self, handle: bytes) -> DeviceMemory:
        bind_device(self._device)
        return open_ipc(handle)

    def close_ipc(self, memory: DeviceMemory) -> None:
        bind_device(self._device)
        runtime.ipcCloseMemHandle(memory.address)

    def _copy_memory(self, target: int, source: int, size: int) -> None:
        runtime.setDevice(self._device)
        copy_memory_async(target, source, size, self._stream)
        self._stream.synchronize()

    def _load_engines(self, model: Model) -> EngineSet:
        directory, images = self._config.verify_images, []
        if directory and isinstance(model.info, ImageModelInfo):
            images = read_verification_images(
                directory, self._config.max_pixels, model.info.preprocess
            )
        return load_verified_engines(model, self._config.cache_dir, images)

    @contextlib.contextmanager
    def _convert_cuda_errors(self, model: Model) -> Iterator[None]:
        try:
            bind_device(self._device)
            yield
        except (*CudaError, cp.cuda.memory.OutOfMemoryError) as error:
            self.check_device()
            raise ModelError(
                f"cannot load {model.info.name} on the GPU: {error}; "
                "if it is out of memory, try fewer --lanes"
            ) from error


def _can_run_on_cpu(model: Model) -> bool:
    """Whether it is a tensor graph that configures nothing for TensorRT.

    Triton's ONNX Runtime back end also runs on the CPU what the GPU has no kernel for.
    """
    return (
        not isinstance(model.info, ImageModelInfo)
        and not isinstance(model.network, bytes)
        and model.precision in ("auto", "fp32")
        and model.build == BuildSettings()
    )
