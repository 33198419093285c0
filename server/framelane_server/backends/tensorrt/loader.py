"""Loads a model's engines in its configured precision, and verifies them before they serve."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import cupy as cp
import numpy as np
from numpy.typing import NDArray

from framelane_server.backends.output_checks import check_plan_outputs
from framelane_server.backends.reference import ReferenceRuntime
from framelane_server.backends.tensorrt.allocator import GpuAllocationError, GpuAllocator
from framelane_server.backends.tensorrt.buckets import run_on_each_bucket
from framelane_server.backends.tensorrt.build_process import build_engines
from framelane_server.backends.tensorrt.engine import Engine, EngineCache, EngineSet
from framelane_server.backends.tensorrt.engine_spec import (
    EngineSpec,
    can_pad_batches,
    choose_engine_specs,
)
from framelane_server.backends.tensorrt.lane import ImageRunner
from framelane_server.backends.tensorrt.library import check_settings
from framelane_server.backends.tensorrt.runner import EngineRunner, InputBinding
from framelane_server.backends.verification import (
    CaseOutputs,
    EnginePrecision,
    VerificationResult,
    cache_verification,
    require_quantised_graph,
    run_in_batches,
    split_logits,
    verify_model,
)
from framelane_server.backends.verification_inputs import DecodedImage, generate_synthetic_images
from framelane_server.common.config import MIB
from framelane_server.common.errors import InvalidInputError, ModelError
from framelane_server.common.request import InferenceRequest
from framelane_server.common.tensors import Shape
from framelane_server.cuda.device import (
    create_event,
    create_thread_pool,
    describe_device,
    release_free_memory,
    runtime,
)
from framelane_server.frames.preprocess import SAMPLE_DTYPE, pack_samples
from framelane_server.loaders.slow_loads import begin_slow_step
from framelane_server.model import BuildSettings, ImageModelInfo, Model
from framelane_server.tasks.base import LOGITS

log = logging.getLogger(__name__)

Arrays = Sequence[NDArray[Any]]

_LOAD_THREAD_COUNT = 8
_MAX_L2_CACHE_ATTRIBUTE = 108  # cudaDevAttrMaxPersistingL2CacheSize.
_L2_CACHE_LIMIT = 6  # cudaLimitPersistingL2CacheSize.


def load_verified_engines(
    model: Model, cache_dir: Path, images: Sequence[DecodedImage] = ()
) -> EngineSet:
    """Load `model` on the current GPU. With `images`, ignore any cached verification result."""
    _prepare_device(model.build)
    loader = EngineLoader(model, cache_dir)
    try:
        if isinstance(model.network, bytes):
            return loader.load_plan()
        if model.precision != "auto":
            return loader.load_and_verify_engines(model.precision, images)
        try:
            return loader.load_and_verify_engines("fp16", images)
        except GpuAllocationError:
            raise  # FP32 needs even more memory.
        except ModelError as error:
            log.warning("%s; using FP32 instead", error)
        return loader.load_and_verify_engines("fp32", images)
    finally:
        release_free_memory()


def _prepare_device(settings: BuildSettings) -> None:
    """Check `settings` against the GPU's limits, and reserve the L2 cache that they request.

    Precision needs no check: every GPU that passes `check_gpu` has FP16 and INT8 tensor cores.
    """
    check_settings(settings)
    _, total_bytes = runtime.memGetInfo()
    max_cache_bytes = runtime.deviceGetAttribute(_MAX_L2_CACHE_ATTRIBUTE, runtime.getDevice())
    for name, limit in (("workspace_mib", total_bytes), ("persistent_cache_mib", max_cache_bytes)):
        if (mib := getattr(settings, name) or 0) * MIB > limit:
            raise ModelError(f"{name} is {mib}, and the {describe_device()} allows {limit // MIB}")
    cache_bytes = (settings.persistent_cache_mib or 0) * MIB
    if cache_bytes and cache_bytes > runtime.deviceGetLimit(_L2_CACHE_LIMIT):
        runtime.deviceSetLimit(_L2_CACHE_LIMIT, cache_bytes)  # TensorRT can persist no more.


class EngineLoader:
    def __init__(self, model: Model, cache_dir: Path) -> None:
        self._model = model
        self._cache = EngineCache(model, cache_dir)
        self._reference = ReferenceRuntime(model, cache_dir)
        self._has_built = False

    def load_engines(self, specs: Sequence[EngineSpec]) -> EngineSet:
        """Load the engines of `specs` from the cache, after building any that are missing."""
        allocator = GpuAllocator(self._model.build.memory_budget_mib)
        engines = self._load_cached_engines(specs, allocator)
        if engines is None:
            begin_slow_step()
            build_engines(self._model, specs, self._cache)
            self._has_built = True
            engines = self._load_cached_engines(specs, allocator)
        if engines is None:
            raise ModelError("the engines were built, but cannot be loaded from the cache")
        return EngineSet(self._model, specs[0].precision, engines)

    def load_plan(self) -> EngineSet:
        """Load a user's plan. It has no reference, but its outputs must be valid for its task."""
        info = self._model.info
        engines = self.load_engines([EngineSpec("fp32", (), can_pad_batches(self._model))])
        if isinstance(info, ImageModelInfo):

            def check_outputs() -> bytes:
                _, outputs = run_verification_cases(engines, generate_synthetic_images()).popitem()
                check_plan_outputs(info, outputs)
                return b"passed"

            self._reference.cache_result(f"plan check {info.task.cache_key}", check_outputs)
        log.warning("%s is a TensorRT plan, which is served unverified", info.name)
        return engines

    def load_and_verify_engines(
        self, precision: EnginePrecision, images: Sequence[DecodedImage]
    ) -> EngineSet:
        model = self._model
        if precision == "int8":
            require_quantised_graph(model)
        specs = choose_engine_specs(model, precision)
        load_once = functools.cache(lambda: self.load_engines(specs))

        def verify_engines() -> VerificationResult:
            run_cases = functools.partial(run_verification_cases, load_once())
            shapes = get_verification_shapes(load_once())
            return verify_model(model, precision, self._reference, images, shapes, run_cases)

        key = self._cache.create_key("verification", *specs)
        result = cache_verification(model, self._reference, key, verify_engines, bool(images))
        if result.passed and not load_once.cache_info().currsize:
            self._has_built = False
            load_once()
            if self._has_built:  # The cached result is for engines that no longer exist.
                result = cache_verification(model, self._reference, key, verify_engines, True)
        result.enforce_result(model.info.name, precision)
        return load_once()

    def _load_cached_engines(
        self, specs: Sequence[EngineSpec], allocator: GpuAllocator
    ) -> list[Engine] | None:
        load_engine = functools.partial(self._cache.load_engine, self._model, allocator=allocator)
        with create_thread_pool(_LOAD_THREAD_COUNT, "load") as pool:
            engines = list(filter(None, pool.map(load_engine, specs)))
        return engines if len(engines) == len(specs) else None


def get_verification_shapes(engines: EngineSet) -> list[list[Shape]]:
    """Return the input shapes that a tensor model is verified in: one set for each profile."""
    shape_sets = [[limits.usual for limits in p.shape_ranges.values()] for p in engines.profiles]
    return [[(1, *shape[1:]) for shape in shape_sets[0]]] if engines.pads_batches else shape_sets


def run_verification_cases(engines: EngineSet, cases: Sequence[Any]) -> dict[str, CaseOutputs]:
    """Return each engine's outputs for `cases`, which are images or sets of tensors."""
    run_batch: Callable[[Sequence[Any]], CaseOutputs]
    if isinstance(engines.info, ImageModelInfo):
        runner = ImageRunner(engines)
        run_batch = functools.partial(_run_images, runner)
        if engines.info.preprocess.buckets:
            return run_on_each_bucket(runner.runner, engines.info.preprocess, run_batch, cases)
    else:
        run_batch = functools.partial(_run_tensors, EngineRunner(engines), engines)
    if not engines.pads_batches:
        return {"its engine": run_in_batches(run_batch, cases, 1)}
    batch_sizes = (profile.max_batch_size for profile in engines.profiles)
    return {f"batches of {size}": run_in_batches(run_batch, cases, size) for size in batch_sizes}


def run_host_arrays(runner: EngineRunner, *requests: Arrays) -> dict[str, NDArray[Any]]:
    """Run `requests`, which are in host memory, as one batch and wait for its outputs."""
    contiguous = [[np.asarray(array, order="C") for array in request] for request in requests]
    inputs = [[InputBinding(a.shape, a.ctypes.data, False) for a in row] for row in contiguous]
    inputs_read = create_event()
    try:
        outputs = runner.run(inputs, inputs_read)
    except InvalidInputError as error:
        raise ModelError(str(error)) from None
    runner.stream.synchronize()
    return {name: array.get(runner.stream) for name, array in outputs.items()}


def _run_images(runner: ImageRunner, images: Sequence[DecodedImage]) -> CaseOutputs:
    info = runner.info
    with runner.stream:
        distinct = {id(pixels): pixels for _, pixels in images}
        frames = {key: cp.asarray(np.frombuffer(each, np.uint8)) for key, each in distinct.items()}
    records = bytearray().join(pack_samples(info.preprocess, layout, ()) for layout, _ in images)
    samples = np.frombuffer(records, SAMPLE_DTYPE)
    samples["base"] = [frames[id(pixels)].data.ptr for _, pixels in images]
    outputs = runner.run(samples, InferenceRequest(top_k=1, include_logits=True))
    return split_logits(info, outputs[LOGITS].copy())


def _run_tensors(
    runner: EngineRunner, engines: EngineSet, requests: Sequence[Arrays]
) -> CaseOutputs:
    arrays = run_host_arrays(runner, *requests)
    outputs = [arrays[spec.name] for spec in engines.info.outputs]
    if len(requests) == 1:
        return [outputs]
    return [[output[row : row + 1] for output in outputs] for row in range(len(requests))]
