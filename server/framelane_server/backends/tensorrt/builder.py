"""Builds TensorRT plans from a model's ONNX graph."""

from __future__ import annotations

import copy
import json
from collections.abc import Callable
from typing import Any

import onnx

from framelane_server.backends.tensorrt.allocator import GpuAllocator
from framelane_server.backends.tensorrt.engine import UNSHARED_NETWORK_NAME
from framelane_server.backends.tensorrt.engine_spec import (
    ProfileShapes,
    generate_default_profiles,
    get_bucket_inputs,
    get_buckets,
    is_static_profile,
)
from framelane_server.backends.tensorrt.library import (
    AVOIDS_TRANSPOSED_CONVOLUTIONS,
    INT8_ERROR_HINT,
    TRT_LOGGER,
    TRT_VERSION,
    check_settings,
    configure_builder,
    may_have_kernel_race,
    trt,
    use_timing_cache,
)
from framelane_server.backends.verification import EnginePrecision
from framelane_server.common.cache import FileCache
from framelane_server.common.config import MIB
from framelane_server.common.errors import ModelError
from framelane_server.cuda.device import describe_device, get_capability_major
from framelane_server.frames.preprocess import Size
from framelane_server.graphs.depth_to_space import replace_transposed_convolutions
from framelane_server.graphs.fp16 import convert_to_fp16
from framelane_server.graphs.inspection import (
    BATCH_DIMENSION,
    get_subgraphs,
    iterate_nodes,
    set_shape,
)
from framelane_server.graphs.space_to_depth import apply_space_to_depth
from framelane_server.model import BuildSettings, ImageModelInfo, Model


class _ProgressMonitor(trt.IProgressMonitor):  # type: ignore[misc]
    """Reports the completed fraction of the outermost phase, at each step of any nested phase."""

    def __init__(self, on_progress: Callable[[float], None]) -> None:
        super().__init__()
        self._on_progress = on_progress
        # By phase: the fraction at which it starts, and the fraction that each of its steps adds.
        self._phases: dict[str | None, tuple[float, float]] = {}
        self._fraction = 0.0

    def phase_start(self, name: str, parent: str | None, step_count: int) -> None:
        if parent not in self._phases:
            self._fraction = 0.0
        _, width = self._phases.get(parent, (0.0, 1.0))
        self._phases[name] = self._fraction, width / max(1, step_count)

    def step_complete(self, name: str, step: int) -> bool:
        if phase := self._phases.get(name):
            start, step_width = phase
            self._fraction = min(1.0, start + (step + 1) * step_width)
            self._on_progress(self._fraction)
        return True

    def phase_finish(self, name: str) -> None:
        self._phases.pop(name, None)


class EngineBuilder:
    """Builds the plans of one model in one precision and one `bucket`, if any. Thread-safe.

    Without `target_current_gpu`, TensorRT for RTX targets every supported GPU, and needs none.
    """

    def __init__(
        self,
        model: Model,
        precision: EnginePrecision,
        cache: FileCache,
        target_current_gpu: bool = True,
        bucket: Size | None = None,
    ) -> None:
        check_settings(model.build)
        self._model = model
        self._error_hint = INT8_ERROR_HINT if precision == "int8" else ""
        self._timing_cache = None if model.build.timing_cache is False else cache
        self._target_gpu = describe_device() if target_current_gpu else None
        graph = _rewrite_graph(model, precision, bucket)
        self._serialised_graph = graph.SerializeToString()
        has_control_flow = any(map(get_subgraphs, graph.graph.node))
        self._allows_capture = not (has_control_flow or model.build.debug_sync or model.build.nvtx)
        # A CUDA graph serialises the kernels. Without one, these tensors must not share memory.
        self._unshared_tensors: set[str] | None = None
        if target_current_gpu and may_have_kernel_race(get_capability_major()):
            self._unshared_tensors = {n.output[0] for n in graph.graph.node if n.op_type == "Conv"}

    def build_plan(
        self,
        profiles: tuple[ProfileShapes, ...],
        allocator: GpuAllocator,
        on_progress: Callable[[float], None],
        capturable: bool = True,
    ) -> bytes:
        """Build a plan for `profiles`, or for defaults. Clear `capturable` if a capture failed."""
        if not profiles:
            for default_profiles in generate_default_profiles(self._model.info):
                try:
                    return self.build_plan(default_profiles, allocator, on_progress, capturable)
                except ModelError as error:
                    last_error = error
            raise type(last_error)(
                f"{last_error}; its dynamic dimensions had default ranges: set build.profiles"
            )
        name, hint = self._model.info.name, self._error_hint
        builder = trt.Builder(TRT_LOGGER)
        builder.gpu_allocator = allocator
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, TRT_LOGGER)
        if not parser.parse(self._serialised_graph):
            raise ModelError(f"TensorRT cannot read {name}: {parser.get_error(0)}{hint}")
        is_static = all(map(is_static_profile, profiles))
        capturable = capturable and is_static and self._allows_capture
        # With no convolution, the engine is the same either way.
        if self._unshared_tensors is not None and not (capturable and self._unshared_tensors):
            _mark_outputs(network, self._unshared_tensors)
            network.name = UNSHARED_NETWORK_NAME
        config = builder.create_builder_config()
        config.progress_monitor = _ProgressMonitor(on_progress)
        configure_builder(config, self._target_gpu is not None, is_static)
        _apply_settings(self._model.build, config)
        for profile in profiles:
            config.add_optimization_profile(_create_profile(builder, network, profile))
        timing_key = json.dumps(["timings", TRT_VERSION, self._target_gpu])
        with use_timing_cache(config, self._timing_cache, timing_key):
            plan = builder.build_serialized_network(network, config)
        if plan is None:
            cause = allocator.create_error(
                f"TensorRT cannot build {name}", allocations_optional=True
            )
            raise type(cause)(f"{cause}{hint}")
        allocator.rejection_reason = ""  # Any rejection only made the builder skip a tactic.
        return bytes(plan)


def _mark_outputs(network: Any, tensor_names: set[str]) -> None:
    for layer in map(network.get_layer, range(network.num_layers)):
        tensor = layer.get_output(0) if layer.num_outputs else None
        if tensor is not None and tensor.name in tensor_names and not tensor.is_network_output:
            network.mark_output(tensor)


def _rewrite_graph(
    model: Model, precision: EnginePrecision, bucket: Size | None
) -> onnx.ModelProto:
    graph, info = model.quantised_network if precision == "int8" else model.network, model.info
    assert isinstance(graph, onnx.ModelProto)
    _check_loops(graph.graph)
    if bucket:
        graph = copy.deepcopy(graph)
        for value, spec in zip(graph.graph.input, get_bucket_inputs(info, bucket), strict=True):
            set_shape(value, [BATCH_DIMENSION, *spec.shape[1:]])
    if AVOIDS_TRANSPOSED_CONVOLUTIONS:
        graph = replace_transposed_convolutions(graph)
    if precision != "fp16":
        return graph
    if isinstance(info, ImageModelInfo) and info.preprocess.layout == "planar":
        rewritten, block_size = apply_space_to_depth(graph) or (graph, 1)
        # All buckets share one resize kernel, and so one layout.
        if not any(side % block_size for size in get_buckets(info) for side in size):
            graph = rewritten
    return convert_to_fp16(graph, fp16_image_input=isinstance(info, ImageModelInfo))


def _check_loops(graph: onnx.GraphProto) -> None:
    """Reject a Loop with scan outputs and a variable condition: TensorRT leaves rows unset."""
    for loop in (node for node in iterate_nodes(graph) if node.op_type == "Loop"):
        (body,) = get_subgraphs(loop)
        variables = {name for n in body.node if n.op_type != "Constant" for name in n.output}
        is_condition_invariant = all(
            node.op_type == "Constant"
            or (node.op_type in ("Identity", "Cast") and node.input[0] not in variables)
            for node in body.node
            if body.output[0].name in node.output
        )
        if len(loop.output) > len(loop.input) - 2 and not is_condition_invariant:
            raise ModelError(
                f"the Loop that makes {loop.output[-1]} can end early, and TensorRT would fill "
                "the rest of its output with stale memory: use --device cpu"
            )


def _apply_settings(settings: BuildSettings, config: Any) -> None:
    config.clear_flag(trt.BuilderFlag.TF32)  # TF32 has only FP16's ten bits of mantissa.
    if settings.workspace_mib is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, settings.workspace_mib * MIB)
    if settings.optimisation_level is not None:
        config.builder_optimization_level = settings.optimisation_level
    if settings.timing_iterations is not None:
        config.avg_timing_iterations = settings.timing_iterations
    if settings.aux_streams is not None:
        config.max_aux_streams = settings.aux_streams
    if settings.debug_sync:
        config.set_flag(trt.BuilderFlag.DEBUG)
    if settings.nvtx:
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED


def _create_profile(builder: Any, network: Any, shape_ranges: ProfileShapes) -> Any:
    profile = builder.create_optimization_profile()
    for tensor in map(network.get_input, range(network.num_inputs)):
        if tensor.is_shape_tensor:
            raise ModelError(
                f"the input {tensor.name} is a shape tensor, which framelane cannot pass to "
                "TensorRT: make it a constant, or use --device cpu"
            )
        # A graph rewrite may have changed the static dimensions.
        shapes = [
            [size if fixed < 0 else fixed for size, fixed in zip(shape, tensor.shape, strict=True)]
            for shape in shape_ranges[tensor.name]
        ]
        if shapes[0]:
            profile.set_shape(tensor.name, *shapes)
    return profile
