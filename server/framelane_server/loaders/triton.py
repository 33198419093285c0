"""Loads a model from an unmodified Triton repository: a graph or a plan, with `config.pbtxt`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import Message
from onnx import helper, numpy_helper

from framelane_proto.inference.model_config_pb2 import (
    DataType,
    ModelConfig,
    ModelInput,
    ModelOutput,
)
from framelane_server.common.errors import ModelError
from framelane_server.common.tensors import Shape, Signature, TensorSpec, format_tensor_specs
from framelane_server.graphs.inspection import NameGenerator, rename_tensor, set_shape
from framelane_server.loaders.model_config import (
    MAX_BATCH_SIZE,
    MAX_LANES,
    MAX_QUEUE_DELAY_MS,
    Table,
    read_labels,
)
from framelane_server.loaders.network import (
    GRAPH_FILE,
    PLAN_FILE,
    Network,
    PlanSignatureReader,
    create_tensor_model_info,
    find_network,
    read_network,
)
from framelane_server.loaders.triton_config import TRITON_CONFIG_FILE, read_triton_config
from framelane_server.model import Model, Precision

_FILES_BY_BACKEND = {
    **dict.fromkeys(("onnxruntime", "onnxruntime_onnx"), GRAPH_FILE),
    **dict.fromkeys(("tensorrt", "tensorrt_plan"), PLAN_FILE),
}
_BACKEND_NAMES = {"ensemble": "an ensemble", "dali": "a DALI model", "python": "a Python model"}
_UNSUPPORTED_BACKENDS_BY_FILE = {
    "model.py": "python",
    "model.dali": "dali",
    "dali.py": "dali",
    "model.pt": "pytorch",
    "model.savedmodel": "tensorflow",
    "model.graphdef": "tensorflow",
    "model.xml": "openvino",
}
_UNSUPPORTED_FIELDS = {
    *("sequence_batching", "batch_input", "batch_output", "cc_model_filenames", "runtime"),
    *("model_operations", "model_repository_agents", "decoupled", "secondary_devices", "passive"),
    *("allow_ragged_batch", "optional", "is_shape_tensor", "is_non_linear_format_io"),
}
_DEFAULT_MAX_BATCH_SIZE = 4  # Triton's, for a graph whose tensors the file does not list.


def load_triton_model(
    name: str, config_path: Path, directory: Path, read_signature: PlanSignatureReader
) -> Model:
    """Loads the network in `directory`. Label files are relative to `config_path`."""
    config = read_triton_config(config_path)
    is_ensemble = config.HasField("ensemble_scheduling")
    backend = "ensemble" if is_ensemble else config.backend or config.platform
    if backend and backend not in _FILES_BY_BACKEND:
        raise _create_backend_error(backend)
    _reject_unsupported_fields(config)

    filename = _FILES_BY_BACKEND.get(backend)
    path = _find_network_file(config, filename, directory)
    output_names = [output.name for output in config.output]
    network = read_network(path, read_signature, output_names, filename == PLAN_FILE)
    network = _apply_tensor_configs(network, config)
    is_plan = isinstance(network.content, bytes)
    max_batch_size = config.max_batch_size
    if not (max_batch_size or is_plan or (config.input and config.output)):
        inputs, outputs = network.signature
        can_batch = all(spec.shape[:1] == (-1,) for spec in (*inputs, *outputs))
        max_batch_size = _DEFAULT_MAX_BATCH_SIZE if can_batch else 0
    lanes = sum(group.count or 1 for group in config.instance_group)
    delay_us = config.dynamic_batching.max_queue_delay_microseconds
    for key, value, limit in (
        ("max_batch_size", max_batch_size, MAX_BATCH_SIZE),
        ("the count of instances", lanes, MAX_LANES),
        ("max_queue_delay_microseconds", delay_us, 1000 * MAX_QUEUE_DELAY_MS),
    ):
        if not 0 <= value <= limit:
            raise _create_error(key, f"must be from 0 to {limit}, not {value}")
    labels = {
        output.name: read_labels(_resolve_path("label_filename", file, config_path.parent))
        for output in config.output
        if (file := output.label_filename)
    }
    info = create_tensor_model_info(name, network, max_batch_size, labels)
    return Model(
        info=replace(info, triton_config=config.SerializeToString(deterministic=True)),
        network=network.content,
        precision="fp32" if is_plan else _read_precision(config),
        lanes=lanes or None,
        queue_delay_seconds=delay_us / 1e6,
    )


def reject_unsupported_backends(directory: Path) -> None:
    """Infers the back end from file names, as Triton does when none is configured."""
    for filename, backend in _UNSUPPORTED_BACKENDS_BY_FILE.items():
        if (directory / filename).exists():
            raise _create_backend_error(backend)


def _create_error(key: str, reason: str) -> ModelError:
    return ModelError(f"{TRITON_CONFIG_FILE}: {key} {reason}")


def _create_backend_error(backend: str) -> ModelError:
    description = _BACKEND_NAMES.get(backend, f"a model for the {backend[:100]} back end")
    return ModelError(
        f"this is {description}, and framelane runs only Triton's ONNX and TensorRT models "
        "(see docs/guides/move-from-triton.md)"
    )


def _reject_unsupported_fields(config: ModelConfig) -> None:
    sections: list[tuple[str, Message]] = [
        ("", config),
        ("model_transaction_policy.", config.model_transaction_policy),
        *(("instance_group.", group) for group in config.instance_group),
        *((f"input {tensor.name}: ", tensor) for tensor in config.input),
        *((f"output {tensor.name}: ", tensor) for tensor in config.output),
    ]
    for prefix, section in sections:
        for field, _ in section.ListFields():
            if field.name in _UNSUPPORTED_FIELDS:
                raise _create_error(prefix + field.name, "is not supported")


def _find_network_file(config: ModelConfig, backend_filename: str | None, directory: Path) -> Path:
    if filename := config.default_model_filename or backend_filename:
        if (directory / filename).is_dir():  # Triton's layout for a graph with external weights.
            filename += f"/{GRAPH_FILE}"
        if config.default_model_filename:
            return _resolve_path("default_model_filename", filename, directory)
        return directory / filename
    if path := find_network(directory):
        return path
    reject_unsupported_backends(directory)
    return directory / GRAPH_FILE


def _resolve_path(key: str, filename: str, directory: Path) -> Path:
    return Table({key: filename}, f"{TRITON_CONFIG_FILE}: ").read_path(key, directory)


def _read_precision(config: ModelConfig) -> Precision:
    for accelerator in config.optimization.execution_accelerators.gpu_execution_accelerator:
        mode = accelerator.parameters.get("precision_mode", "FP32").upper()
        if mode == "FP16":
            return "auto"
        if mode != "FP32":
            raise _create_error("precision_mode", f"is {mode}: quantise with framelane build")
    return "fp32"


def _apply_tensor_configs(network: Network, config: ModelConfig) -> Network:
    """Returns the network with its configured signature. A graph is modified in place."""
    batch = (-1,) if config.max_batch_size else ()

    def apply_configs(
        key: str, tensors: Sequence[ModelInput | ModelOutput], specs: tuple[TensorSpec, ...]
    ) -> tuple[TensorSpec, ...]:
        by_name, names = {spec.name: spec for spec in specs}, [tensor.name for tensor in tensors]
        if names and sorted(names) != sorted(by_name):
            reason = f"lists {', '.join(names)}, but {network.filename} has {', '.join(by_name)}"
            raise _create_error(key, reason)
        configured = (_apply_config(network, item, by_name[item.name], batch) for item in tensors)
        return tuple(configured) or specs

    inputs = apply_configs("input", config.input, network.signature.inputs)
    outputs = apply_configs("output", config.output, network.signature.outputs)
    if not isinstance(network.content, bytes):
        input_names = [spec.name for spec in inputs]
        network.content.graph.input.sort(key=lambda value: input_names.index(value.name))
    return network._replace(signature=Signature(inputs, outputs))


def _apply_config(
    network: Network, tensor: ModelInput | ModelOutput, spec: TensorSpec, batch: Shape
) -> TensorSpec:
    """Checks `tensor` against the network's `spec`, and returns the spec that clients see."""
    is_input, model = isinstance(tensor, ModelInput), network.content
    key = f"{'input' if is_input else 'output'} {tensor.name}:"
    mismatch = f"but {network.filename} has {format_tensor_specs(spec)}"
    if code := tensor.data_type:
        data_type = DataType.Name(code) if code in DataType.values() else code
        if data_type != f"TYPE_{spec.dtype.replace('float', 'fp').upper()}":
            raise _create_error(key, f"data_type is {data_type}, {mismatch}")
    if not tensor.dims:
        return spec

    # `dims` cannot be empty, so Triton declares a scalar with sizes of 1. That implies an empty
    # `reshape`, which is the field's default value.
    dims, reshape = tuple(tensor.dims), tuple(tensor.reshape.shape)
    is_scalar = len(spec.shape) == len(batch) and set(dims) == {1}
    is_reshaped = tensor.HasField("reshape") or (is_scalar and not isinstance(model, bytes))
    inner_shape = batch + (reshape if is_reshaped else dims)
    if len(inner_shape) != len(spec.shape) or not all(map(_is_compatible, inner_shape, spec.shape)):
        field = "reshape" if is_reshaped else "dims"
        raise _create_error(key, f"{field} implies {list(inner_shape)}, {mismatch}")
    inner_shape = tuple(map(max, inner_shape, spec.shape))
    shape = inner_shape[: len(batch)] + dims if is_reshaped else inner_shape
    if shape != inner_shape:
        if isinstance(model, bytes):
            raise _create_error(key, "reshape is not supported for a plan")
        _check_reshape(key, dims, reshape)
        # In a Reshape node's target, 0 copies the input's dimension.
        target = (0,) * len(batch) + (reshape if is_input else dims)
        _add_reshape(model.graph, tensor.name, target, is_input)
    if shape != spec.shape and not isinstance(model, bytes):
        values = model.graph.input if is_input else model.graph.output
        set_shape(next(value for value in values if value.name == tensor.name), shape)
        del model.graph.value_info[:]
    return spec._replace(shape=shape)


def _is_compatible(configured: int, actual: int) -> bool:
    return configured == -1 or (configured > 0 and actual in (-1, configured))


def _check_reshape(key: str, dims: Shape, reshape: Shape) -> None:
    if max(dims.count(-1), reshape.count(-1)) > 1:
        raise _create_error(key, "reshape is not supported with more than one dynamic dimension")
    if math.prod(dims) != math.prod(reshape) or not all(_is_compatible(size, -1) for size in dims):
        raise _create_error(key, f"reshape {list(reshape)} does not match dims {list(dims)}")


def _add_reshape(graph: onnx.GraphProto, name: str, target: Shape, is_input: bool) -> None:
    inner_name = rename_tensor(graph, name, "inner")
    shape_name = NameGenerator(graph).generate_name(f"{name}/shape")
    graph.initializer.append(numpy_helper.from_array(np.array(target, np.int64), shape_name))
    if is_input:
        graph.node.insert(0, helper.make_node("Reshape", [name, shape_name], [inner_name]))
    else:
        graph.node.append(helper.make_node("Reshape", [inner_name, shape_name], [name]))
