"""TensorRT engines: one loaded plan, the cache of plans, and the set that a model's lanes share."""

from __future__ import annotations

import dataclasses
import json
import math
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from framelane_server.backends.tensorrt.allocator import GpuAllocationError, GpuAllocator
from framelane_server.backends.tensorrt.engine_spec import (
    EngineSpec,
    ProfileShapes,
    can_pad_batches,
    choose_batch_sizes,
    create_static_profile,
    get_buckets,
    is_static_profile,
)
from framelane_server.backends.tensorrt.library import (
    TRT_LOGGER,
    TRT_VERSION,
    ContextFactory,
    get_plan_errors,
    trt,
)
from framelane_server.backends.verification import EnginePrecision
from framelane_server.common.cache import FileCache
from framelane_server.common.errors import ModelError
from framelane_server.common.tensors import Shape, Signature, TensorSpec
from framelane_server.cuda.device import describe_device
from framelane_server.frames.preprocess import Size, contains_size
from framelane_server.graphs.inspection import compute_fingerprint
from framelane_server.model import ImageModelInfo, Model, ShapeRange

# The builder gives this name to a network whose convolutions' outputs do not share memory.
UNSHARED_NETWORK_NAME = "framelane: unshared convolution outputs"
_BUILD_REVISION = 8  # Increment when the builder or a graph rewrite changes its output.

_deserialise_lock = threading.Lock()


class Engine:
    def __init__(
        self,
        plan: bytes | memoryview,
        runtime_cache: bytes,
        allocator: GpuAllocator,
        specialise: bool = False,
    ) -> None:
        self.allocator = allocator
        self._runtime = runtime = trt.Runtime(TRT_LOGGER)
        runtime.gpu_allocator = allocator
        with _deserialise_lock:
            self._engine = engine = runtime.deserialize_cuda_engine(plan)
        if engine is None:
            error = allocator.create_error("TensorRT cannot load the plan")
            if isinstance(error, GpuAllocationError):
                raise error
            reason = ", ".join([str(error), *get_plan_errors(runtime, plan)])
            raise ModelError(
                f"{reason}. A plan runs only with the version and GPU type that built it, and here "
                f"they are {TRT_VERSION} and {describe_device()}: rebuild it or serve its ONNX file"
            )
        specs = [self._read_spec(engine.get_tensor_name(i)) for i in range(engine.num_io_tensors)]
        inputs = [s for s in specs if engine.get_tensor_mode(s.name) == trt.TensorIOMode.INPUT]
        self.signature = Signature(tuple(inputs), tuple(s for s in specs if s not in inputs))
        self.profile_shapes = list(map(self._read_profile, range(engine.num_optimization_profiles)))
        self.activation_bytes = int(engine.device_memory_size_v2)
        self.aux_stream_count = int(engine.num_aux_streams)
        self.has_unshared_outputs: bool = engine.name == UNSHARED_NETWORK_NAME
        self.context_factory = ContextFactory(engine, runtime_cache, specialise)

    def create_context(self) -> Any:
        context = self.context_factory.create_context()
        if context is None:
            raise self.allocator.create_error("TensorRT cannot create a context")
        return context

    def _read_spec(self, name: str) -> TensorSpec:
        engine = self._engine
        if engine.get_tensor_location(name) != trt.TensorLocation.DEVICE:
            raise ModelError(f"the plan's tensor {name} is a shape tensor, which is not supported")
        if engine.get_tensor_format(name) != trt.TensorFormat.LINEAR:
            raise ModelError(f"the plan's tensor {name} is not in the linear format")
        try:
            dtype = np.dtype(trt.nptype(engine.get_tensor_dtype(name)))
        except TypeError as error:
            raise ModelError(f"the plan's tensor {name} has a type that NumPy lacks") from error
        return TensorSpec(name, dtype.name, tuple(engine.get_tensor_shape(name)))

    def _read_profile(self, index: int) -> ProfileShapes:
        return {
            name: ShapeRange(*map(tuple, self._engine.get_tensor_profile_shape(name, index)))
            if -1 in shape
            else ShapeRange(shape, shape, shape)
            for name, _, shape in self.signature.inputs
        }


def read_plan_signature(plan: bytes, inputs: Sequence[TensorSpec] = ()) -> Signature:
    """With `inputs`, whose first dimension is ignored, the outputs have the shapes they imply."""
    engine = Engine(plan, b"", GpuAllocator(None))
    if not inputs:
        return engine.signature
    context = engine.create_context()
    for name, _, shape in inputs:
        batch_size = engine.profile_shapes[0][name].least[0]
        if not context.set_input_shape(name, (batch_size, *shape[1:])):
            raise ModelError(f"the plan's first profile does not contain {name} of {shape[1:]}")
    outputs = (
        spec._replace(shape=(*spec.shape[:1], *tuple(context.get_tensor_shape(spec.name))[1:]))
        for spec in engine.signature.outputs
    )
    return engine.signature._replace(outputs=tuple(outputs))


class EngineCache:
    """One model's cached plans and compiled kernels, for the current GPU."""

    def __init__(self, model: Model, cache_dir: Path) -> None:
        self.file_cache = FileCache(cache_dir / "engines")
        info, quantised = model.info, model.quantised_network
        settings = dataclasses.replace(model.build, profiles=(), persistent_cache_mib=None)
        self._key_fields = {
            "revision": _BUILD_REVISION,
            "network": model.fingerprint,
            "quantised_network": compute_fingerprint(quantised) if quantised else None,
            "image_layout": info.preprocess.layout if isinstance(info, ImageModelInfo) else None,
            "inputs": [(spec.name, spec.dtype, spec.shape) for spec in info.inputs],
            "max_batch_size": info.max_batch_size,
            "settings": dataclasses.asdict(settings),
            "tensorrt": TRT_VERSION,
            "gpu": describe_device(),
        }

    def create_key(self, artifact: str, *specs: EngineSpec) -> str:
        """Return JSON of all that `artifact` depends on, for the engines of `specs`."""
        engines = [(spec.precision, spec.profiles, spec.specialise) for spec in specs]
        return json.dumps({**self._key_fields, "engines": engines, "artifact": artifact})

    def load_engine(self, model: Model, spec: EngineSpec, allocator: GpuAllocator) -> Engine | None:
        """Return the cached engine, or None if an entry is missing or TensorRT rejects it."""
        runtime_cache = self.file_cache.read_entry(self.create_key("kernels", spec))
        if runtime_cache is None:
            return None
        if isinstance(model.network, bytes):
            return Engine(model.network, runtime_cache, allocator, spec.specialise)
        plan = self.file_cache.map_entry(self.create_key("plan", spec))
        try:
            return Engine(plan, runtime_cache, allocator, spec.specialise) if plan else None
        except GpuAllocationError:
            raise
        except ModelError:
            return None  # If the entry is not the cause, the rebuild reports the cause.

    def store_artifact(self, spec: EngineSpec, artifact: str, content: bytes) -> None:
        self.file_cache.write_entry(self.create_key(artifact, spec), content)


class EngineProfile(NamedTuple):
    """One optimisation profile of an engine. Each lane has an execution context for it."""

    engine: Engine
    profile_index: int
    shape_ranges: ProfileShapes
    bucket: Size | None = None

    def contains_batch(self, row_count: int, size: Size | None) -> bool:
        """Return whether padding can make such a batch this profile's. `size` is for buckets."""
        return row_count <= self.max_batch_size and (
            size is None or self.bucket is None or contains_size(self.bucket, size)
        )

    def contains_shapes(self, shapes: Sequence[Shape]) -> bool:
        return all(
            min_size <= size <= max_size
            for shape, limits in zip(shapes, self.shape_ranges.values(), strict=True)
            for size, min_size, max_size in zip(shape, limits.least, limits.most, strict=True)
        )

    @property
    def max_batch_size(self) -> int:
        return next(iter(self.shape_ranges.values())).most[0]


def get_profile_order(profile: EngineProfile) -> tuple[int, int]:
    """Return a sort key, by which the first profile that contains a batch pads it least."""
    return profile.max_batch_size, math.prod(profile.bucket or ())


def _read_bucket(profile: EngineProfile) -> Size:
    """A model with buckets has a mask, whose shape no graph rewrite changes."""
    _, mask = profile.shape_ranges.values()
    return mask.most[2], mask.most[1]


class EngineSet:
    """The engines and profiles that a model's lanes share. All `engines` have one allocator."""

    def __init__(self, model: Model, precision: EnginePrecision, engines: Sequence[Engine]) -> None:
        self.info, self.build_settings, self.precision = model.info, model.build, precision
        self.is_user_plan = isinstance(model.network, bytes)
        self.engines = engines
        self.allocator = engines[0].allocator
        inputs = {spec.name: spec for spec in engines[0].signature.inputs}
        outputs = engines[0].signature.outputs
        self.signature = Signature(tuple(inputs[s.name] for s in model.info.inputs), outputs)
        # An engine can have more outputs than the model returns. They still need memory.
        output_names = {spec.name for spec in model.info.outputs}
        self.outputs = [spec for spec in outputs if spec.name in output_names]
        self.profiles = [
            EngineProfile(engine, index, {s.name: shapes[s.name] for s in self.signature.inputs})
            for engine in engines
            for index, shapes in enumerate(engine.profile_shapes)
        ]
        self.is_static = all(is_static_profile(profile.shape_ranges) for profile in self.profiles)
        self.pads_batches = can_pad_batches(model)
        if self.pads_batches:
            if not self.is_static:
                self.profiles, self.is_static = self._create_static_profiles(model), True
            if get_buckets(model.info):
                self.profiles = [p._replace(bucket=_read_bucket(p)) for p in self.profiles]
            self.profiles.sort(key=get_profile_order)
        if not isinstance(model.info, ImageModelInfo):
            self._check_dtypes()

    @property
    def largest_profiles(self) -> list[EngineProfile]:
        """The profiles that no other contains. By padding, they can run every batch."""
        return [
            profile
            for index, profile in enumerate(self.profiles)
            if not any(
                other.contains_batch(profile.max_batch_size, profile.bucket)
                for other in self.profiles[index + 1 :]
            )
        ]

    def _create_static_profiles(self, model: Model) -> list[EngineProfile]:
        """Narrow dynamic profiles to one shape for each batch size, so each can be captured."""
        static_profiles = []
        max_size = max(profile.max_batch_size for profile in self.profiles)
        for batch_size in sorted({min(size, max_size) for size in choose_batch_sizes(model)}):
            shape_ranges = create_static_profile(model.info.inputs, batch_size)
            shapes = [limits.most for limits in shape_ranges.values()]
            if profile := next((p for p in self.profiles if p.contains_shapes(shapes)), None):
                static_profiles.append(profile._replace(shape_ranges=shape_ranges))
        if not static_profiles:
            shapes = [spec.shape for spec in model.info.inputs]
            raise ModelError(f"no profile of the plan contains the input shapes {shapes}")
        return static_profiles

    def _check_dtypes(self) -> None:
        actual = {spec.name: spec.dtype for specs in self.signature for spec in specs}
        for name, dtype, _ in (*self.info.inputs, *self.info.outputs):
            if actual[name] != dtype:
                raise ModelError(f"TensorRT has no {dtype} for {name}: cast it to {actual[name]}")
