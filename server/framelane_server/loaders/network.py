"""Reads an ONNX graph or a prebuilt TensorRT plan, and brings it to the form that `Model` needs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, get_args

import msgspec
import onnx
from onnx import TensorProto, helper
from onnx.shape_inference import InferenceError

from framelane_server.common.errors import ModelError
from framelane_server.common.tensors import Signature, TensorSpec, format_tensor_specs
from framelane_server.frames.preprocess import InputType, Preprocess, Size
from framelane_server.graphs.inspection import (
    BATCH_DIMENSION,
    find_consumers,
    get_signature,
    rename_tensor,
    set_shape,
)
from framelane_server.graphs.reader import (
    check_output_names,
    infer_output_specs,
    read_graph,
    strip_weights,
)
from framelane_server.model import Model, ModelInfo

# Takes a plan and, optionally, the specs of its inputs: `Backend.read_plan_signature`.
PlanSignatureReader = Callable[..., Signature]

GRAPH_FILE = "model.onnx"
PLAN_FILE = "model.plan"
QUANTISED_FILE = "model.int8.onnx"
SOURCE_PROPERTY = "framelane.quantised_from"  # The weights checksum of the unquantised graph.
_PROBE_BATCH_SIZE = 7  # Shape inference needs a concrete size. Few other dimensions have this one.


class Network(NamedTuple):
    content: onnx.ModelProto | bytes
    signature: Signature
    filename: str  # For error messages.
    metadata: Mapping[str, Any] = {}  # What the exporter recorded.
    read_signature: PlanSignatureReader | None = None  # For a plan.

    @classmethod
    def from_graph(cls, graph: onnx.ModelProto, filename: str) -> Network:
        metadata = {entry.key: entry.value for entry in graph.metadata_props}
        return cls(graph, get_signature(graph.graph), filename, metadata)

    def create_error(self, reason: str, *specs: TensorSpec) -> ModelError:
        """Returns an error that starts with the file name, and ends with `specs`."""
        return ModelError(f"{self.filename} {reason} {format_tensor_specs(*specs)}")


def find_network(directory: Path) -> Path | None:
    # Triton stores a graph with external weights in a directory with the graph's name.
    paths = directory / GRAPH_FILE, directory / GRAPH_FILE / GRAPH_FILE, directory / PLAN_FILE
    return next((path for path in paths if path.is_file()), None)


def read_network(
    path: Path,
    read_signature: PlanSignatureReader,
    output_names: Sequence[str] = (),
    is_plan: bool = False,
) -> Network:
    """Reads a network with only `output_names`, if given. The file's suffix can imply `is_plan`."""
    if not path.is_file():
        raise ModelError(f"{path.name} is {'not a file' if path.exists() else 'missing'}")
    if not (is_plan or path.suffix.lower() in (".plan", ".engine")):
        return Network.from_graph(read_graph(path, output_names), path.name)
    metadata, plan = _split_metadata(path.read_bytes())
    signature = read_signature(plan)
    if output_names:
        by_name = {spec.name: spec for spec in signature.outputs}
        check_output_names(output_names, list(by_name), path.name)
        signature = signature._replace(outputs=tuple(by_name[name] for name in output_names))
    return Network(plan, signature, path.name, metadata, read_signature)


def _split_metadata(content: bytes) -> tuple[dict[str, Any], bytes]:
    """Separates the length-prefixed JSON object that Ultralytics writes before a plan."""
    end = 4 + int.from_bytes(content[:4], "little")
    if content[4:5] + content[end - 1 : end] == b"{}":
        with contextlib.suppress(RecursionError, ValueError):
            return msgspec.json.decode(content[4:end], type=dict[str, Any]), content[end:]
    return {}, content


def reject_plan() -> NoReturn:
    raise ModelError(
        "a TensorRT plan runs only on an NVIDIA GPU; on the CPU, serve the ONNX file that it was "
        "built from"
    )


def create_unbatched_model(name: str, network: Network) -> Model:
    """Returns a tensor model for a bare file, whose first dimension is not known to be a batch."""
    info = create_tensor_model_info(name, network, 0, {})
    return Model(info=info, network=network.content, precision="fp32")


def create_tensor_model_info(
    name: str, network: Network, max_batch_size: int, labels: Mapping[str, tuple[str, ...]]
) -> ModelInfo:
    inputs, outputs = network.signature
    batch_shapes = [(-1,), (1,)] if max_batch_size == 1 else [(-1,)]
    for spec in (*inputs, *outputs):
        if max_batch_size and spec.shape[:1] not in batch_shapes:
            raise ModelError(
                f"max_batch_size is {max_batch_size}, but {format_tensor_specs(spec)} in "
                f"{network.filename} does not start with a dynamic batch dimension"
            )
    return ModelInfo(
        name=name,
        inputs=inputs,
        outputs=outputs,
        max_batch_size=max_batch_size,
        output_labels=labels,
    )


def get_image_inputs(network: Network) -> list[TensorSpec]:
    """Validates and returns the image input, followed by its mask if there is one."""
    inputs = sorted(network.signature.inputs, key=lambda spec: -len(spec.shape))
    if [len(spec.shape) for spec in inputs] not in ([4], [4, 3]):
        reason = (
            "must accept an image of 4 dimensions and at most a mask of 3, with any other input in "
            "[constant_inputs], not"
        )
        raise network.create_error(reason, *network.signature.inputs)
    if inputs[0].dtype not in get_args(InputType):
        raise network.create_error("must accept a float32, float16 or uint8 image, not", inputs[0])
    return inputs


def prepare_image_network(
    network: Network,
    preprocess: Preprocess,
    accepts_integers: bool = False,
    accepts_fixed_batch: bool = False,
) -> tuple[Signature, int | None]:
    """Fixes every dimension except the batch. A graph is modified in place, to output float32.

    With buckets, the graph keeps its dynamic height and width.
    Returns the signature for `ImageModelInfo`, and the batch size if it is fixed. Without
    `accepts_fixed_batch`, a graph may fix it only at 1.
    """
    inputs = []
    sample_shapes = preprocess.get_input_shapes((preprocess.width, preprocess.height))
    for spec, shape in zip(get_image_inputs(network), sample_shapes, strict=False):
        if any(size not in (-1, fixed) for size, fixed in zip(spec.shape[1:], shape, strict=True)):
            raise network.create_error(f"preprocessing makes each sample {shape}, unlike", spec)
        inputs.append(spec._replace(shape=(-1, *shape)))
    model, outputs = network.content, network.signature.outputs
    batch_size = _get_fixed_batch_size(network, accepts_fixed_batch)
    if not isinstance(model, bytes):
        batch_size, outputs = _probe_batch_size(network, strip_weights(model), inputs, batch_size)
    elif network.read_signature and any(-1 in spec.shape[1:] for spec in outputs):
        by_name = {spec.name: spec for spec in network.read_signature(model, inputs).outputs}
        outputs = tuple(by_name[spec.name] for spec in outputs)
    outputs = tuple(spec._replace(shape=(-1, *spec.shape[1:])) for spec in outputs)
    for spec in outputs:
        is_numeric = accepts_integers or spec.dtype.startswith("float")
        if len(spec.shape) < 2 or min(spec.shape[1:]) < 0 or not is_numeric:
            reason = "must return floats of shape (batch, ...), with every other size fixed, not"
            raise network.create_error(reason, spec)
    graph_inputs = _check_buckets(network, preprocess, outputs, batch_size) or inputs
    if not isinstance(model, bytes):
        _declare_shapes(model.graph, graph_inputs, outputs, batch_size or BATCH_DIMENSION)
        _cast_outputs_to_float32(model.graph)
    outputs = tuple(spec._replace(dtype="float32") for spec in outputs)
    return Signature(tuple(inputs), outputs), batch_size


def _check_buckets(
    network: Network, preprocess: Preprocess, outputs: Sequence[TensorSpec], batch_size: int | None
) -> list[TensorSpec]:
    """Returns the inputs with a dynamic height and width, or none if there are no buckets."""
    if not preprocess.buckets:
        return []
    specs, model = get_image_inputs(network), network.content

    def resize_inputs(size: Size) -> list[TensorSpec]:
        pairs = zip(specs, preprocess.get_input_shapes(size), strict=True)
        return [spec._replace(shape=(-1, *shape)) for spec, shape in pairs]

    if isinstance(model, bytes) or len(specs) < 2 or min(s.shape[1:].count(-1) for s in specs) < 2:
        reason = (
            "must be an ONNX graph with an image and a mask of dynamic size for buckets, and has"
        )
        raise network.create_error(reason, *specs)
    inputs = resize_inputs(preprocess.input_sizes[0])
    _, actual = _probe_batch_size(network, strip_weights(model), inputs, batch_size)
    if [spec.shape[1:] for spec in actual] != [spec.shape[1:] for spec in outputs]:
        raise network.create_error("must return the same shapes in every bucket, unlike", *actual)
    return resize_inputs((-1, -1))


def _get_fixed_batch_size(network: Network, accepts_any: bool) -> int | None:
    inputs, outputs = network.signature
    specs = [spec for spec in (*inputs, *outputs) if spec.shape and spec.shape[0] > 0]
    sizes = {spec.shape[0] for spec in specs}
    if len(sizes) > 1:
        raise network.create_error("has no common batch size in", *specs)
    if sizes - {1} and not (accepts_any or isinstance(network.content, bytes)):
        raise ModelError(
            f"{network.filename} fixes the batch size at {min(sizes)} in "
            f"{format_tensor_specs(specs[0])}: export it with a dynamic first dimension, or with 1"
        )
    return min(sizes, default=None)


def _probe_batch_size(
    network: Network, model: onnx.ModelProto, inputs: Sequence[TensorSpec], batch_size: int | None
) -> tuple[int | None, tuple[TensorSpec, ...]]:
    """Runs shape inference on `model`. Returns the batch size if it is fixed, and the outputs.

    Tracing can leave a constant batch size of 1 inside a graph that declares a dynamic one.
    """
    for size in (batch_size,) if batch_size else (_PROBE_BATCH_SIZE, 1):
        _declare_shapes(model.graph, inputs, network.signature.outputs, size)
        try:
            return batch_size or (1 if size == 1 else None), infer_output_specs(model)
        except InferenceError as error:
            reason = f"fails shape inference for {format_tensor_specs(*inputs)}: {error}"
    raise ModelError(f"{network.filename} {reason}")


def _declare_shapes(
    graph: onnx.GraphProto,
    inputs: Sequence[TensorSpec],
    outputs: Sequence[TensorSpec],
    batch_size: int | str,
) -> None:
    del graph.value_info[:]  # It describes the previous shapes.
    for values, specs in ((graph.input, inputs), (graph.output, outputs)):
        by_name = {value.name: value for value in values}
        for spec in specs:
            set_shape(by_name[spec.name], [batch_size, *spec.shape[1:]][: len(spec.shape)])
    graph.input.sort(key=lambda value: value.name != inputs[0].name)


def _widen_byte_cast(graph: onnx.GraphProto, name: str) -> None:
    """TensorRT has uint8 only in inputs and outputs, and class maps often end in a cast to it."""
    producer = next((node for node in graph.node if name in node.output), None)
    if producer and producer.op_type == "Cast" and not find_consumers(graph)[name]:
        for attribute in producer.attribute:
            if attribute.name == "to" and attribute.i == TensorProto.UINT8:
                attribute.i = TensorProto.INT32


def _cast_outputs_to_float32(graph: onnx.GraphProto) -> None:
    for value in graph.output:
        if value.type.tensor_type.elem_type != TensorProto.FLOAT:
            source = rename_tensor(graph, value.name, "uncast")
            _widen_byte_cast(graph, source)
            node = helper.make_node("Cast", [source], [value.name], to=TensorProto.FLOAT)
            graph.node.append(node)
            value.type.tensor_type.elem_type = TensorProto.FLOAT
