"""The CPU back end. It runs a model on OpenVINO or ONNX Runtime, whichever passes verification."""

from __future__ import annotations

import copy
import ctypes
import json
import logging
import time
from collections.abc import Sequence
from dataclasses import fields
from typing import Any, NoReturn

import numpy as np
import onnx
from numpy.typing import NDArray

from framelane_server.backends import onnx_runtime, verification, verification_inputs
from framelane_server.backends.base import LayerProfile
from framelane_server.backends.cpu.network import (
    OpenVinoNetwork,
    convert_to_unsigned_activations,
    describe_runtime,
)
from framelane_server.backends.onnx_runtime import OnnxRuntimeNetwork
from framelane_server.backends.preprocess import InputBuffers, preprocess_images
from framelane_server.backends.reference import ReferenceRuntime
from framelane_server.backends.thread_lane import CpuLane, InferRequest, create_tensor_lanes
from framelane_server.backends.verification import CaseOutputs, EnginePrecision, VerificationResult
from framelane_server.common.config import Config
from framelane_server.common.errors import InvalidInputError, ModelError
from framelane_server.common.memory import DeviceMemory
from framelane_server.common.tensors import Signature, TensorSpec
from framelane_server.graphs.inspection import compute_fingerprint
from framelane_server.ipc.ring import Ring
from framelane_server.loaders.network import reject_plan
from framelane_server.model import ImageModelInfo, Model
from framelane_server.scheduling.decoding import DecodeStage
from framelane_server.scheduling.jobs import Batch, BatchResult, FrameJob, Job, Lane, StageSeconds
from framelane_server.scheduling.outputs import RasterBatch, merge_batch, split_task_outputs
from framelane_server.tasks.base import LOGITS, NamedArrays

log = logging.getLogger(__name__)

_DEFAULT_LANE_COUNT = 2
_MAX_BATCH_SIZE = 8
# Larger inputs gain nothing from batching, and a batch of them takes seconds.
_MAX_BATCH_PIXELS = _MAX_BATCH_SIZE * 256 * 256
_PROFILED_RUN_COUNT = 10

LoadedNetwork = tuple[OpenVinoNetwork | OnnxRuntimeNetwork, int]  # With its maximum batch size.


class CpuImageLane(CpuLane):
    def __init__(
        self, info: ImageModelInfo, request: InferRequest, ring: memoryview, max_batch_size: int
    ) -> None:
        super().__init__(request, ring, max_batch_size)
        self._info, self._ring_address = info, np.asarray(ring).ctypes.data
        self._buffers = InputBuffers(info, max_batch_size)
        request.run(self._buffers.get_first_rows(1))

    def _execute_batch(self, batch: Batch) -> BatchResult:
        start_time, inference_seconds, parts = time.perf_counter(), 0.0, []
        task = self._info.task
        request = merge_batch(task, batch)
        rasters = RasterBatch(task, batch, self._ring_address) if task.raster_spec else None
        frames = ((self._get_pixels(job), job.samples) for _, job in batch)
        for inputs, samples in self._buffers.iterate_batches(frames):
            run_start = time.perf_counter()
            outputs = self._request.run(inputs)
            arrays = task.postprocess_cpu(outputs, samples, request)
            parts.append({name: array for name, array in arrays.items() if name[0] != "_"})
            if rasters:
                targets = rasters.allocate_rows(samples, parts[-1])
                self._render_rasters(outputs, samples, arrays, *targets)
            if request.include_logits:
                parts[-1][LOGITS] = np.hstack([a.reshape(len(samples), -1) for a in outputs])
            inference_seconds += time.perf_counter() - run_start
        arrays = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        preprocess_seconds = time.perf_counter() - start_time - inference_seconds
        seconds = StageSeconds(0.0, preprocess_seconds, inference_seconds)
        return BatchResult(split_task_outputs(self._info, batch, arrays, (), rasters), seconds)

    def _render_rasters(
        self,
        outputs: Sequence[NDArray[Any]],
        samples: NDArray[np.void],
        arrays: NamedArrays,
        addresses: Sequence[int],
        sizes: Sequence[int],
    ) -> None:
        for row, (address, size) in enumerate(zip(addresses, sizes, strict=True)):
            if size:
                row_arrays = {name: array[row] for name, array in arrays.items()}
                row_outputs = [output[row] for output in outputs]
                raster = self._info.task.render_raster(row_outputs, samples[row], row_arrays)
                raster = np.ascontiguousarray(raster)
                assert raster.nbytes >= size
                ctypes.memmove(address, raster.ctypes.data, size)

    def _get_pixels(self, job: Job) -> memoryview:
        if isinstance(job, FrameJob):
            _, address, block = job.frame
            return memoryview((ctypes.c_ubyte * (block.end - address)).from_address(address))
        return self._ring[job.offset : job.offset + job.size]


def prepare_cpu_graph(model: Model) -> onnx.ModelProto:
    if isinstance(model.network, bytes):
        reject_plan()
    if model.precision == "int8":
        return convert_to_unsigned_activations(verification.require_quantised_graph(model))
    return model.network


def load_verified_network(model: Model, config: Config) -> LoadedNetwork:
    """Tries OpenVINO first for an image model, and ONNX Runtime first for a tensor model.

    Raises a `ModelError` with each runtime's reason if neither can serve the model.
    """
    is_image_model = isinstance(model.info, ImageModelInfo)
    if model.precision == "int8" and not is_image_model:
        raise ModelError(f"{model.info.name} cannot run in INT8, which is only for image models")
    graph = prepare_cpu_graph(model)
    loaders = [_load_openvino]
    if onnx_runtime.is_installed() and model.precision != "int8":
        loaders.insert(int(is_image_model), _load_onnx_runtime)
    reasons = []
    for load_network in loaders:
        try:
            loaded = load_network(model, graph, config)
        except ModelError as error:
            reasons.append(str(error))
            continue
        if reasons:
            runtime = "ONNX Runtime" if is_image_model else "OpenVINO"
            log.warning("%s; using %s instead", reasons[0], runtime)
        return loaded
    raise ModelError("; ".join(reasons))


def _load_onnx_runtime(model: Model, graph: onnx.ModelProto, config: Config) -> LoadedNetwork:
    """ONNX Runtime is the reference, so it needs no verification."""
    network = OnnxRuntimeNetwork(model.info.name, graph)
    return network, _choose_max_batch_size(model, network)


def _load_openvino(model: Model, graph: onnx.ModelProto, config: Config) -> LoadedNetwork:
    info, network = model.info, OpenVinoNetwork(model.info.name, graph)
    request, reference = network.create_infer_request(), ReferenceRuntime(model, config.cache_dir)
    max_batch_size = _choose_max_batch_size(model, request)
    precision: EnginePrecision = "int8" if model.precision == "int8" else "fp32"
    images = []
    if config.verify_images and isinstance(info, ImageModelInfo):
        images = verification_inputs.read_verification_images(
            config.verify_images, config.max_pixels, info.preprocess
        )

    def run_batch(cases: Sequence[Any]) -> CaseOutputs:
        if not isinstance(info, ImageModelInfo):
            return [[output.copy() for output in request.run(case)] for case in cases]
        outputs = request.run(preprocess_images(info, cases))
        return list(zip(*(output.copy() for output in outputs), strict=True))

    def run_cases(cases: Sequence[Any]) -> dict[str, CaseOutputs]:
        return {
            f"OpenVINO batches of {size}": verification.run_in_batches(run_batch, cases, size)
            for size in sorted({1, min(max_batch_size, len(cases))})
        }

    def verify_network() -> VerificationResult:
        shapes = verification_inputs.get_optimal_shapes(model)
        return verification.verify_model(model, precision, reference, images, shapes, run_cases)

    quantised_digest = compute_fingerprint(graph) if precision == "int8" else None
    key = json.dumps([describe_runtime(), max_batch_size, quantised_digest])
    result = verification.cache_verification(model, reference, key, verify_network, bool(images))
    result.enforce_result(info.name, precision)
    return network, max_batch_size


def _choose_max_batch_size(model: Model, request: InferRequest) -> int:
    if not isinstance(info := model.info, ImageModelInfo):
        return 1
    size_limit = _MAX_BATCH_PIXELS // (info.preprocess.width * info.preprocess.height)
    max_batch_size = max(model.batch_sizes or [1, min(_MAX_BATCH_SIZE, size_limit)])
    if max_batch_size > 1 and _has_dependent_rows(info, request):
        log.warning("%s runs one image at a time: in a batch they affect each other", info.name)
        return 1
    return max_batch_size


def _has_dependent_rows(info: ImageModelInfo, request: InferRequest) -> bool:
    """Detects rows that affect each other, as with a per-tensor norm or dynamic quantisation."""
    shapes = [(2, *spec.shape[1:]) for spec in info.inputs]
    inputs = verification_inputs.generate_synthetic_tensors(info, shapes)[0]
    before = [output[0].copy() for output in request.run(inputs)]
    inputs[0][1] *= 8
    after = [output[0] for output in request.run(inputs)]
    pairs = zip(before, after, strict=True)
    return not all(np.allclose(first, second, equal_nan=True) for first, second in pairs)


class CpuBackend:
    def __init__(self, config: Config, ring: Ring) -> None:
        self._config = config
        self._ring = memoryview(ring.map_memory())

    def attach_event_loop(self) -> None:
        """The CPU needs nothing from the loop."""

    def check_device(self) -> None:
        """The CPU cannot be lost."""

    def create_lanes(self, model: Model) -> list[Lane]:
        info = model.info
        network, max_batch_size = load_verified_network(model, self._config)
        _warn_of_unused_settings(model)
        lane_count = model.lanes or self._config.lanes or _DEFAULT_LANE_COUNT
        requests = [network.create_infer_request() for _ in range(lane_count)]
        if not isinstance(info, ImageModelInfo):
            return create_tensor_lanes(model, requests, self._ring, self.read_memory)
        return [CpuImageLane(info, request, self._ring, max_batch_size) for request in requests]

    def create_decode_stage(self) -> DecodeStage:
        return DecodeStage(None, np.asarray(self._ring).ctypes.data)

    def close_lanes(self, lanes: list[Lane]) -> None:
        while lanes:
            lane = lanes.pop()
            assert isinstance(lane, CpuLane)
            lane.close()

    def read_plan_signature(self, plan: bytes, inputs: Sequence[TensorSpec] = ()) -> Signature:
        reject_plan()

    def profile_layers(
        self, model: Model, inputs: Sequence[NDArray[Any]], tensor: str | None
    ) -> LayerProfile:
        graph = prepare_cpu_graph(model)
        name, network_type = model.info.name, type(load_verified_network(model, self._config)[0])
        request = network_type(name, graph, enable_profiling=True).create_infer_request()
        for _ in range(_PROFILED_RUN_COUNT):
            request.run(inputs)
        if tensor is None:
            return LayerProfile(request.get_layer_timings(), None)
        # A separate network, because an extra output would prevent layer fusion.
        debug_graph = copy.deepcopy(graph)
        debug_graph.graph.output.add(name=tensor)
        outputs = network_type(name, debug_graph).create_infer_request().run(inputs)
        return LayerProfile(request.get_layer_timings(), outputs[-1].copy())

    def _reject_gpu_memory(self, *args: object, **kwargs: object) -> NoReturn:
        raise InvalidInputError("the server runs on the CPU, so it cannot read GPU memory")

    open_ipc = read_memory = write_memory = get_range_pinner = _reject_gpu_memory

    def close_ipc(self, memory: DeviceMemory) -> None:
        """Does nothing, because `open_ipc` never succeeds."""


def _warn_of_unused_settings(model: Model) -> None:
    names = [f.name for f in fields(model.build) if getattr(model.build, f.name) != f.default]
    if names:
        log.warning("%s: the CPU ignores TensorRT's %s", model.info.name, ", ".join(names))
    if model.precision == "fp16":
        log.warning("%s: the CPU does not support FP16; using FP32 instead", model.info.name)
