"""Queries and small edits on ONNX graphs, shared by the loaders and the rewrites."""

from __future__ import annotations

import contextlib
import hashlib
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import onnx
from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet
from numpy.typing import NDArray

from framelane_server.common.tensors import Signature, TensorSpec

BATCH_DIMENSION = "N"
STANDARD_DOMAINS = ("", "ai.onnx")
_HASH_THREAD_COUNT = 4


def get_opset_version(model: onnx.ModelProto) -> int:
    versions = (opset.version for opset in model.opset_import if opset.domain in STANDARD_DOMAINS)
    return max(versions, default=0)


def get_dimensions(value: onnx.ValueInfoProto) -> list[int | None]:
    """Returns a tensor's shape, with None for each dynamic dimension."""
    shape = value.type.tensor_type.shape
    return [dim.dim_value if dim.dim_value > 0 else None for dim in shape.dim]


def set_shape(value: onnx.ValueInfoProto, shape: Sequence[int | str]) -> None:
    """In `shape`, -1 is an unnamed dynamic dimension, and a string is a named one."""
    sizes = [None if size == -1 else size for size in shape]
    elem_type = value.type.tensor_type.elem_type
    value.type.CopyFrom(onnx.helper.make_tensor_type_proto(elem_type, sizes))


def get_tensor_spec(value: onnx.ValueInfoProto) -> TensorSpec:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
    return TensorSpec(value.name, dtype.name, tuple(size or -1 for size in get_dimensions(value)))


def get_signature(graph: onnx.GraphProto) -> Signature:
    return Signature(
        tuple(map(get_tensor_spec, graph.input)), tuple(map(get_tensor_spec, graph.output))
    )


def get_subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def iterate_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """Yields `graph`, then the bodies of its If, Loop and Scan nodes, recursively."""
    yield graph
    for node in graph.node:
        for body in get_subgraphs(node):
            yield from iterate_graphs(body)


def iterate_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """Yields every node, including those in subgraphs."""
    return (node for subgraph in iterate_graphs(graph) for node in subgraph.node)


def list_subgraph_inputs(node: onnx.NodeProto) -> list[str]:
    """Returns the inputs of all nodes in the subgraphs of `node`."""
    inner_nodes = (inner for body in get_subgraphs(node) for inner in iterate_nodes(body))
    return [name for inner in inner_nodes for name in inner.input]


def get_element_types(graph: onnx.GraphProto) -> dict[str, int]:
    """Returns the element types by tensor name. Run shape inference first."""
    values = (*graph.input, *graph.value_info, *graph.output)
    return {value.name: value.type.tensor_type.elem_type for value in values}


def find_consumers(graph: onnx.GraphProto) -> defaultdict[str, list[onnx.NodeProto]]:
    """Returns the nodes that read each tensor, including those in subgraphs."""
    consumers = defaultdict(list)
    for node in iterate_nodes(graph):
        for name in node.input:
            consumers[name].append(node)
    return consumers


def rename_node_inputs(graph: onnx.GraphProto, old_name: str, new_name: str) -> None:
    for node in iterate_nodes(graph):
        node.input[:] = [new_name if name == old_name else name for name in node.input]


def rename_tensor(graph: onnx.GraphProto, name: str, suffix: str) -> str:
    """Renames a tensor in every node, so that a new node can be inserted. Returns the name."""
    new_name = NameGenerator(graph).generate_name(f"{name}/{suffix}")
    rename_node_inputs(graph, name, new_name)
    for node in graph.node:
        node.output[:] = [new_name if output == name else output for output in node.output]
    return new_name


def find_constants(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    """Returns constant tensors by name. Exporters also use Constant and Identity nodes for them."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            constants[node.output[0]] = node.attribute[0].t
        elif node.op_type == "Identity" and node.input[0] in constants:
            constants[node.output[0]] = constants[node.input[0]]
    return constants


def bind_inputs(graph: onnx.GraphProto, values: Mapping[str, NDArray[Any]]) -> None:
    """Replaces the inputs named in `values` with constants."""
    graph.initializer.extend(map(onnx.numpy_helper.from_array, values.values(), values))
    for index in reversed(range(len(graph.input))):
        if graph.input[index].name in values:
            del graph.input[index]


def compute_weights_checksum(graph: onnx.GraphProto) -> str:
    """Returns a checksum that changes when the network is retrained."""
    weights = find_constants(graph).values()
    return str(sum(zlib.crc32(tensor.raw_data or tensor.SerializeToString()) for tensor in weights))


def remove_unused_nodes(graph: onnx.GraphProto) -> None:
    """Removes the nodes and weights that no output depends on."""
    used_names = {value.name for value in graph.output}
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if used_names.isdisjoint(node.output):
            del graph.node[index]
        else:
            used_names.update(filter(None, node.input), list_subgraph_inputs(node))
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in used_names:
            del graph.initializer[index]


class NameGenerator:
    """Generates tensor names that are unique in a graph."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._used = {name for node in iterate_nodes(graph) for name in (*node.input, *node.output)}
        self._used.update(value.name for value in graph.input)
        self._used.update(tensor.name for tensor in graph.initializer)

    def generate_name(self, name: str) -> str:
        while name in self._used:
            name += "_"
        self._used.add(name)
        return name


def compute_fingerprint(network: onnx.ModelProto | bytes) -> str:
    """Returns a cache key for a network's entire content. Hashes each weight in a thread.

    Serialising the model would copy the weights twice, and hold the GIL for a second for ViT-B/16.
    """
    if isinstance(network, bytes):
        return hashlib.sha256(network).hexdigest()
    model_digest, graph = _hash_without_field(network, "graph")
    graph_digest, weights = _hash_without_field(graph or onnx.GraphProto(), "initializer")
    with ThreadPoolExecutor(_HASH_THREAD_COUNT, "hash") as executor:
        digests = [model_digest, graph_digest, *executor.map(_hash_weight, weights or ())]
    return hashlib.sha256(b"".join(digests)).hexdigest()


def _hash_weight(tensor: onnx.TensorProto) -> bytes:
    digest, raw_data = _hash_without_field(tensor, "raw_data")
    return digest + hashlib.sha256(raw_data or b"").digest()


def _hash_without_field(message: Message, field_name: str) -> tuple[bytes, Any]:
    """Returns the other fields' digest and the field's value, or the message's digest and None."""
    fields = {field.name: value for field, value in message.ListFields()}
    excluded = fields.pop(field_name, None)
    # A copy would lose the fields of a newer ONNX version, which TensorRT may read.
    if excluded is not None and not len(UnknownFieldSet(message)):
        with contextlib.suppress(ValueError):  # Protobuf parses invalid UTF-8, but cannot set it.
            return hashlib.sha256(type(message)(**fields).SerializeToString()).digest(), excluded
    return hashlib.sha256(message.SerializeToString()).digest(), None
