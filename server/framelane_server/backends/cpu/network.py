"""Runs an ONNX graph on OpenVINO. No other module imports that library."""

from __future__ import annotations

import copy
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import numpy_helper

from framelane_server.backends.thread_lane import convert_run_error, format_runtime_error
from framelane_server.common.errors import InvalidInputError, ModelError
from framelane_server.common.hardware import count_usable_cores
from framelane_server.graphs.inspection import NameGenerator, find_constants, find_consumers

# Importing OpenVINO sends a usage event unless this module fails to import.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
import openvino  # noqa: E402

# Its first call fills a table under a lock and releases the GIL, so concurrent ones deadlock.
openvino.Type.f32.to_dtype()

_MAX_EXACT_INTEGER = 1 << 24  # OpenVINO computes some integer operators in float32.
_KEEP_SIGN = {"AveragePool", "Flatten", "GlobalAveragePool", "MaxPool", "ReduceMean", "Reshape"}


def describe_runtime() -> str:
    """Returns the OpenVINO version and the CPU model, on which a network's outputs depend."""
    return f"{openvino.get_version()} {openvino.Core().get_property('CPU', 'FULL_DEVICE_NAME')}"


class OpenVinoNetwork:
    """A compiled graph. It does not retain `graph`, and is freed with its last infer request."""

    def __init__(self, name: str, graph: onnx.ModelProto, enable_profiling: bool = False) -> None:
        settings = {
            # By default OpenVINO would lower the precision wherever that is faster on this CPU.
            "INFERENCE_PRECISION_HINT": "f32",
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
            "INFERENCE_NUM_THREADS": count_usable_cores(),
            "ENABLE_CPU_PINNING": False,
            "PERF_COUNT": enable_profiling,
        }
        core = openvino.Core()
        try:
            network = core.read_model(graph.SerializeToString())
            self._compiled = core.compile_model(network, "CPU", settings)
        except RuntimeError as error:
            raise ModelError(
                f"OpenVINO cannot run {name}: {format_runtime_error(error)}"
            ) from error

    def create_infer_request(self) -> OpenVinoInferRequest:
        return OpenVinoInferRequest(self._compiled.create_infer_request())


class OpenVinoInferRequest:
    """The `InferRequest` of OpenVINO."""

    def __init__(self, request: Any) -> None:
        self._request = request

    def run(self, inputs: Sequence[NDArray[Any]]) -> tuple[NDArray[Any], ...]:
        """The outputs are this request's own buffers, which the next run overwrites."""
        for array in inputs:
            if array.dtype.kind in "iu" and array.itemsize > 2:
                _check_integer_range(array)
        try:
            outputs = self._request.infer(list(inputs), share_inputs=True, share_outputs=True)
        except RuntimeError as error:
            raise convert_run_error(error) from None
        return tuple(outputs.to_tuple())

    def get_layer_timings(self) -> list[tuple[str, float]]:
        return [
            (f"{layer.node_name} ({layer.node_type})", layer.real_time.total_seconds())
            for layer in self._request.profiling_info
            if layer.status == openvino.ProfilingInfo.Status.EXECUTED
        ]


def _check_integer_range(array: NDArray[Any]) -> None:
    if max(-int(array.min(initial=0)), int(array.max(initial=0))) > _MAX_EXACT_INTEGER:
        raise InvalidInputError(
            f"an input has integers beyond ±{_MAX_EXACT_INTEGER}, which OpenVINO would round; "
            "ONNX Runtime does not, and the server uses it on Python 3.12 to 3.14"
        )


def convert_to_unsigned_activations(signed: onnx.ModelProto) -> onnx.ModelProto:
    """Returns a copy whose Q/DQ pairs after a ReLU are uint8: the same range, in 255 steps.

    TensorRT requires signed pairs, but x86 instructions need unsigned activations. OpenVINO would
    shift signed ones by 128, which slows every convolution that pads.
    """
    model = copy.deepcopy(signed)
    graph = model.graph
    constants, consumers = find_constants(graph), find_consumers(graph)
    names, outputs = NameGenerator(graph), {value.name for value in graph.output}
    non_negative: set[str] = set()
    for node in graph.node:
        follows_relu = not non_negative.isdisjoint(node.input[:1])
        if node.op_type == "Relu" or (node.op_type in _KEEP_SIGN and follows_relu):
            non_negative.add(node.output[0])
        elif node.op_type == "QuantizeLinear" and follows_relu and node.output[0] not in outputs:
            readers, parameters = consumers[node.output[0]], node.input[1:]
            if len(parameters) != 2 or not all(name in constants for name in parameters):
                continue
            if any(n.op_type != "DequantizeLinear" or n.input[1:] != parameters for n in readers):
                continue
            scale, zero = (numpy_helper.to_array(constants[name]) for name in parameters)
            if zero.dtype == np.int8 and not zero.any():
                values = np.asarray(scale * (127 / 255), scale.dtype), zero.astype(np.uint8)
                new_names = [names.generate_name(f"{name}/unsigned") for name in parameters]
                graph.initializer.extend(map(numpy_helper.from_array, values, new_names))
                for member in (node, *readers):
                    member.input[1:] = new_names
    del graph.value_info[:]  # It has the old types.
    return model
