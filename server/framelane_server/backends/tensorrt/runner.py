"""Runs a model's engines for one lane, whose execution contexts share a stream and buffers."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import cupy as cp
import numpy as np

from framelane_server.backends.tensorrt.allocator import OutputAllocator
from framelane_server.backends.tensorrt.engine import EngineProfile, EngineSet, get_profile_order
from framelane_server.backends.tensorrt.library import (
    TRT_LOGGER,
    TRT_VERSION,
    can_capture,
    has_confirmed_kernel_race,
    may_have_kernel_race,
    trt,
)
from framelane_server.common.config import MIB
from framelane_server.common.errors import InvalidInputError, ModelError
from framelane_server.common.tensors import Shape, TensorSpec
from framelane_server.cuda.device import copy_memory_async, describe_device, get_capability_major
from framelane_server.cuda.streams import CudaGraph, capture_graph

log = logging.getLogger(__name__)

_TENSOR_ALIGNMENT = 256  # TensorRT's requirement for a tensor's address.


class KernelRaceError(ModelError):
    """The engine would run with no protection from the race in `may_have_kernel_race`."""


class InputBinding(NamedTuple):
    shape: Shape
    address: int
    on_gpu: bool


class ProfileContext:
    """A profile's execution context and, if it could be captured, its CUDA graph."""

    def __init__(self, profile: EngineProfile, streams: object) -> None:
        self.profile = profile
        self.context = profile.engine.create_context()
        self._streams = streams  # Released after `context`, whose destructor may use them.
        self.graph: CudaGraph | None = None
        self.inputs_read: Any = None  # Retained, because `context` records it on every run.
        self.output_shapes: dict[str, Shape] = {}  # Of static outputs. The allocator has the rest.
        # Retained: if only some engines have an output, adding a profile can make the runner
        # replace that output's buffer with a larger one.
        self.output_buffers: list[Any] = []


class EngineRunner:
    """Runs one batch at a time on its stream, so all its contexts use the same buffers."""

    def __init__(self, engines: EngineSet, profiles: Sequence[EngineProfile] = ()) -> None:
        """Create and warm up a context for each of `profiles`, by default for all in `engines`."""
        self._engines = engines
        self._has_buckets = engines.profiles[0].bucket is not None
        self.stream = cp.cuda.Stream(non_blocking=True)
        allocate = engines.allocator.allocate_buffer
        self.input_buffers = []
        for spec in engines.signature.inputs:
            max_shapes = (profile.shape_ranges[spec.name].most for profile in engines.profiles)
            buffer = allocate(max(_count_bytes(spec, shape) for shape in max_shapes))
            buffer.memset_async(0, buffer.mem.size, self.stream)  # For space-to-depth's padding.
            self.input_buffers.append(buffer)
        self._outputs = OutputAllocator(engines.allocator)
        self._activations = allocate(max(engine.activation_bytes for engine in engines.engines))
        aux_stream_count = max(engine.aux_stream_count for engine in engines.engines)
        self._aux_streams = [cp.cuda.Stream(non_blocking=True) for _ in range(aux_stream_count)]
        try:
            # Every output buffer must have its final size before a graph captures its address.
            profiles = profiles or engines.profiles
            self.profile_contexts = list(map(self.create_profile_context, profiles))
            for profile_context in self.profile_contexts:
                self._warm_up(profile_context)
        except InvalidInputError as error:
            raise ModelError(str(error)) from None

    def create_profile_context(self, profile: EngineProfile) -> ProfileContext:
        """Create a context for `add_context`. This is slow, but safe while a batch is running."""
        profile_context = ProfileContext(profile, (self.stream, self._aux_streams))
        context, settings = profile_context.context, self._engines.build_settings
        self._check_call(
            context.set_optimization_profile_async(profile.profile_index, self.stream.ptr)
        )
        context.temporary_allocator = self._engines.allocator
        if settings.persistent_cache_mib:
            context.persistent_cache_limit = settings.persistent_cache_mib * MIB
        if not settings.nvtx:
            context.nvtx_verbosity = trt.ProfilingVerbosity.NONE
        context.debug_sync = settings.debug_sync
        self._bind_inputs(context, [limits.most for limits in profile.shape_ranges.values()])
        for spec in profile.engine.signature.outputs:
            shape = tuple(context.get_tensor_shape(spec.name))
            self._outputs.reserve_buffer(spec.name, 0 if -1 in shape else _count_bytes(spec, shape))
            # With any dynamic profile, a new shape could move a buffer that a graph writes to.
            if self._engines.is_static and -1 not in shape:
                profile_context.output_shapes[spec.name] = shape
            else:
                self._check_call(context.set_output_allocator(spec.name, self._outputs))
        return profile_context

    def add_context(self, profile_context: ProfileContext) -> None:
        """Add a smaller profile. No other thread may launch on the stream meanwhile."""
        self._warm_up(profile_context)
        self.profile_contexts = sorted(
            [*self.profile_contexts, profile_context], key=lambda c: get_profile_order(c.profile)
        )

    def find_context(self, shapes: Sequence[Shape]) -> ProfileContext | None:
        """With padding, only the batch size counts, and for buckets the mask's shape."""
        size = (shapes[1][2], shapes[1][1]) if self._has_buckets and shapes[1:] else None
        for profile_context in self.profile_contexts:
            profile = profile_context.profile
            if (
                profile.contains_batch(shapes[0][0], size)
                if self._engines.pads_batches
                else profile.contains_shapes(shapes)
            ):
                return profile_context
        return None

    def launch(self, profile_context: ProfileContext) -> None:
        """Enqueue a run on the bound inputs. Rows that the caller did not fill are stale."""
        if profile_context.graph:
            profile_context.graph.launch(self.stream)
        else:
            self.enqueue_context(profile_context)

    def run(self, requests: Sequence[Sequence[InputBinding]], inputs_read: Any) -> dict[str, Any]:
        """Enqueue `requests` as one batch, and return views of the runner's output buffers."""
        shapes = [tensor.shape for tensor in requests[0]]
        if len(requests) > 1:
            row_count = sum(request[0].shape[0] for request in requests)
            shapes = [(row_count, *shape[1:]) for shape in shapes]
        profile_context = self.find_context(shapes)
        if profile_context is None:
            raise InvalidInputError(self._describe_shape_mismatch(shapes))
        is_padded = self._engines.pads_batches
        if profile_context.graph or is_padded:
            self._copy_inputs(requests)
            inputs_read.record(self.stream)
        else:
            addresses = None
            if len(requests) == 1 and all(map(_can_bind_in_place, requests[0])):
                addresses = [tensor.address for tensor in requests[0]]
            else:
                self._copy_inputs(requests)
            self._bind_inputs(profile_context.context, shapes, addresses)
            profile_context.inputs_read = inputs_read
            self._check_call(profile_context.context.set_input_consumed_event(inputs_read.ptr))
        self.launch(profile_context)
        arrays = self.get_outputs(profile_context)
        return {name: a[: shapes[0][0]] for name, a in arrays.items()} if is_padded else arrays

    def get_outputs(self, profile_context: ProfileContext) -> dict[str, Any]:
        arrays = {}
        for name, dtype, _ in self._engines.outputs:
            shape = profile_context.output_shapes.get(name, self._outputs.shapes.get(name))
            arrays[name] = cp.ndarray(shape, dtype, self._outputs.buffers[name])
        return arrays

    def enqueue_context(self, profile_context: ProfileContext) -> None:
        """Enqueue a run of the execution context, bypassing its graph."""
        self._check_call(self._execute_context(profile_context.context))
        if self._engines.build_settings.debug_sync:
            self.stream.synchronize()

    def _execute_context(self, context: Any) -> bool:
        if self._aux_streams:  # The setting lasts for one execution.
            context.set_aux_streams([stream.ptr for stream in self._aux_streams])
        return bool(context.execute_async_v3(self.stream.ptr))

    def _copy_inputs(self, requests: Sequence[Sequence[InputBinding]]) -> None:
        for index, spec in enumerate(self._engines.signature.inputs):
            target = self.input_buffers[index].ptr
            for request in requests:
                size = _count_bytes(spec, request[index].shape)
                copy_memory_async(target, request[index].address, size, self.stream)
                target += size

    def _bind_inputs(
        self, context: Any, shapes: Sequence[Shape], addresses: Sequence[int] | None = None
    ) -> None:
        inputs = self._engines.signature.inputs
        addresses = addresses or [buffer.ptr for buffer in self.input_buffers]
        for spec, shape, address in zip(inputs, shapes, addresses, strict=True):
            self._check_call(not shape or context.set_input_shape(spec.name, shape))
            self._check_call(context.set_tensor_address(spec.name, address))
        try:
            unspecified_inputs = context.infer_shapes()
        except RuntimeError:
            raise InvalidInputError(
                f"the model cannot run on the input shapes {[list(shape) for shape in shapes]}: "
                f"{TRT_LOGGER.pop_last_error()}"
            ) from None
        self._check_call(not unspecified_inputs)
        context.update_device_memory_size_for_shapes()
        context.set_device_memory(self._activations.ptr, self._activations.mem.size)

    def _warm_up(self, profile_context: ProfileContext) -> None:
        context, profile = profile_context.context, profile_context.profile
        settings = self._engines.build_settings
        self._bind_inputs(context, [limits.usual for limits in profile.shape_ranges.values()])
        for name in profile_context.output_shapes:
            profile_context.output_buffers.append(buffer := self._outputs.buffers[name])
            self._check_call(context.set_tensor_address(name, buffer.ptr))
        # TensorRT completes its initialisation in the first run, which cannot be captured.
        self.enqueue_context(profile_context)
        self.stream.synchronize()
        if (
            len(profile_context.output_shapes) == len(profile.engine.signature.outputs)
            and not (settings.debug_sync or settings.nvtx)
            and can_capture(context, self.stream.ptr)
        ):
            profile_context.graph = self._capture_context(context)
            self.launch(profile_context)
            self.stream.synchronize()
        if not (profile_context.graph or profile.engine.has_unshared_outputs):
            self._check_kernel_race()

    def _capture_context(self, context: Any) -> CudaGraph | None:
        serialise = may_have_kernel_race(get_capability_major())
        graph = capture_graph(self.stream, lambda: self._execute_context(context), serialise)
        if not graph:
            reason = TRT_LOGGER.pop_last_error()
            log.info("%s runs without a CUDA graph: %s", self._engines.info.name, reason)
        return graph

    def _check_kernel_race(self) -> None:
        """Reject an unprotected engine. One from ONNX can be rebuilt, but a user's plan cannot."""
        engines, capability_major = self._engines, get_capability_major()
        message = (
            f"{engines.info.name} runs without a CUDA graph, and {TRT_VERSION} can then return "
            f"wrong results on the {describe_device()}"
        )
        if not engines.is_user_plan and may_have_kernel_race(capability_major):
            raise KernelRaceError(f"{message}: load it again, or use standard TensorRT")
        if engines.is_user_plan and has_confirmed_kernel_race(capability_major):
            raise KernelRaceError(
                f"{message}: serve its ONNX file, or build the plan for one input shape with "
                "BuilderFlag.REQUIRE_USER_ALLOCATION and set neither debug_sync nor nvtx"
            )

    def _check_call(self, succeeded: bool) -> None:
        if not succeeded:
            raise self._engines.allocator.create_error("TensorRT cannot run the model")

    def _describe_shape_mismatch(self, shapes: Sequence[Shape]) -> str:
        ranges = " or ".join(
            ", ".join(
                f"{name} from {list(limits.least)} to {list(limits.most)}"
                for name, limits in profile.shape_ranges.items()
            )
            for profile in self._engines.profiles
        )
        return f"the engine is built for {ranges}; got {', '.join(str(list(s)) for s in shapes)}"


def _can_bind_in_place(tensor: InputBinding) -> bool:
    return tensor.on_gpu and tensor.address != 0 and tensor.address % _TENSOR_ALIGNMENT == 0


def _count_bytes(spec: TensorSpec, shape: Shape) -> int:
    return math.prod(shape) * np.dtype(spec.dtype).itemsize
