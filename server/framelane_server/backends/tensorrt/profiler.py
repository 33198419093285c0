"""Times TensorRT's layers, and dumps intermediate tensors."""

from __future__ import annotations

import dataclasses
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

import onnx
from numpy.typing import NDArray

from framelane_server.backends.base import LayerProfile
from framelane_server.backends.tensorrt.engine import EngineSet
from framelane_server.backends.tensorrt.engine_spec import EngineSpec
from framelane_server.backends.tensorrt.library import trt
from framelane_server.backends.tensorrt.loader import Arrays, EngineLoader, run_host_arrays
from framelane_server.backends.tensorrt.runner import EngineRunner
from framelane_server.common.errors import ModelError
from framelane_server.graphs.inspection import get_signature, remove_unused_nodes
from framelane_server.model import ImageModelInfo, Model, ModelInfo, ShapeRange

_RUN_COUNT = 11


class _LayerTimer(trt.IProfiler):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.seconds_by_layer: dict[str, list[float]] = defaultdict(list)

    def report_layer_time(self, name: str, milliseconds: float) -> None:
        self.seconds_by_layer[name].append(milliseconds / 1000)


def profile_layers(
    model: Model, engines: EngineSet, inputs: Arrays, tensor_name: str | None, cache_dir: Path
) -> LayerProfile:
    """Return each layer's median time for `inputs`, and the value of `tensor_name` if given."""
    dump = _dump_tensor(model, engines, inputs, tensor_name, cache_dir) if tensor_name else None
    runner = EngineRunner(engines)
    if not isinstance(model.info, ImageModelInfo):  # Pixel values do not affect the timings.
        run_host_arrays(runner, inputs)
    profile_context = runner.find_context([array.shape for array in inputs])
    if profile_context is None:
        max_batch_size = engines.profiles[-1].max_batch_size
        raise ModelError(f"the batch size must be at most {max_batch_size}, got {len(inputs[0])}")
    profile_context.context.profiler = timer = _LayerTimer()
    for _ in range(_RUN_COUNT):
        runner.enqueue_context(profile_context)
        runner.stream.synchronize()
    timings = [(name, statistics.median(times)) for name, times in timer.seconds_by_layer.items()]
    return LayerProfile(timings, dump)


def _dump_tensor(
    model: Model, engines: EngineSet, inputs: Arrays, tensor_name: str, cache_dir: Path
) -> NDArray[Any]:
    """Build and run an engine whose output is `tensor_name`: fusion removes most tensors."""
    if isinstance(model.network, bytes):
        raise ModelError("a plan does not keep its intermediate tensors: profile its ONNX file")
    graph = onnx.ModelProto()
    graph.CopyFrom(model.quantised_network or model.network)
    del graph.graph.output[:]
    graph.graph.output.add(name=tensor_name)
    remove_unused_nodes(graph.graph)
    graph = onnx.shape_inference.infer_shapes(graph)
    if not graph.graph.output[0].type.tensor_type.elem_type:
        raise ModelError(f"ONNX cannot infer the type of {tensor_name!r}: choose a tensor near it")
    outputs = get_signature(graph.graph).outputs
    info = ModelInfo(name=model.info.name, inputs=model.info.inputs, outputs=outputs)
    quantised = graph if model.quantised_network else None
    submodel = dataclasses.replace(model, info=info, network=graph, quantised_network=quantised)
    shapes = {s.name: ShapeRange(*[a.shape] * 3) for s, a in zip(info.inputs, inputs, strict=True)}
    spec = EngineSpec(engines.precision, (shapes,))
    runner = EngineRunner(EngineLoader(submodel, cache_dir).load_engines([spec]))
    return run_host_arrays(runner, inputs)[tensor_name]
