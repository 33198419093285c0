"""Rewrites convolution weights for INT8: cross-layer equalisation, rounding and bias correction."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple, cast

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import numpy_helper

from framelane_server.graphs.inspection import (
    NameGenerator,
    find_constants,
    find_consumers,
    iterate_graphs,
    remove_unused_nodes,
)

FloatArray = NDArray[np.float32]
Constants = dict[str, onnx.TensorProto]

# Below 1, because a low-range channel has the least certain range, and the precision that its
# activations gain is lost by its consumers' weights.
_EQUALISATION_EXPONENT = 0.75
# To the largest range. A channel inactive in calibration may be used later.
_MIN_RANGE_RATIO = 0.02
_MAX_RANGE_EXCESS = 1.25  # The factor by which one half of the images may exceed the other's range.


class ChannelStatistics(NamedTuple):
    """Per-channel statistics of a convolution's input, over the calibration images."""

    maxima: FloatArray  # A row for each half of the images.
    mean: FloatArray


def equalise_channels(
    graph: onnx.GraphProto, inputs: Mapping[str, ChannelStatistics]
) -> dict[str, ChannelStatistics]:
    """Equalises the ranges of channels that pass from one convolution through a ReLU to others.

    They share one scale, so low-range channels would round to zero. The producer divides each by
    a factor and the consumers multiply by it, which preserves the graph's outputs. No two layers
    may share a weight. Returns the updated `inputs`.
    """
    constants, consumers = find_constants(graph), find_consumers(graph)
    producers = {output: node for node in graph.node for output in node.output}
    outputs = {value.name for subgraph in iterate_graphs(graph) for value in subgraph.output}

    def is_convolution(node: onnx.NodeProto) -> bool:
        is_top_level = producers.get(node.output[0]) == node
        return is_top_level and is_fp32_convolution(node, constants)

    def find_source(name: str) -> onnx.NodeProto | None:
        """Returns the convolution that produces `name`, if no tensor between has other uses."""
        op_types = set()
        while (node := producers.get(name)) and name not in outputs:
            if node.op_type not in ("Relu", "MaxPool"):
                return node if "Relu" in op_types and is_convolution(node) else None
            op_types.add(node.op_type)
            if len(consumers[name := node.input[0]]) > 1:
                break
        return None

    equalised = dict(inputs)
    for name, (maxima, mean) in inputs.items():
        source = find_source(name)
        if source and all(map(is_convolution, consumers[name])) and _has_stable_ranges(maxima):
            factors = _compute_factors(maxima.max(axis=0))
            weight = _read_weight(source, constants)
            _set_values(constants[source.input[1]], weight / factors.reshape(len(weight), -1, 1, 1))
            _set_bias(graph, constants, source, _read_bias(source, constants) / factors)
            for node in consumers[name]:
                weight = _read_weight(node, constants)
                weight = weight * factors.reshape(len(weight), 1, -1, 1)
                _set_values(constants[node.input[1]], weight)
            equalised[name] = ChannelStatistics(maxima / factors, mean / factors)
    remove_unused_nodes(graph)
    return equalised


def requantise_weights(
    quantised: onnx.GraphProto, original: onnx.GraphProto, inputs: Mapping[str, ChannelStatistics]
) -> None:
    """Rounds the weights again, at the same scales, so that rounding errors do not accumulate."""
    constants, fp32_constants = find_constants(quantised), find_constants(original)
    producers = {node.output[0]: node for node in quantised.node}
    layers = {n.name: n for n in original.node if is_fp32_convolution(n, fp32_constants)}
    for node in quantised.node:
        if (layer := layers.get(node.name)) and node.input[1] not in constants:
            int8_weight, scales = (constants[name] for name in producers[node.input[1]].input[:2])
            weight = _read_weight(layer, fp32_constants)
            scale = numpy_helper.to_array(scales).reshape(len(weight), -1, 1, 1)
            limit = np.abs(numpy_helper.to_array(int8_weight)).max()
            rounded = _round_kernels(weight / scale).clip(-limit, limit)
            _set_values(int8_weight, rounded.astype(np.int8))
            means = inputs[layer.input[0]].mean.reshape(len(weight), 1, -1, 1)
            mean_error = ((rounded * scale - weight) * means).sum(axis=(2, 3)).ravel()
            _set_bias(quantised, constants, node, _read_bias(node, constants) - mean_error)


def is_fp32_convolution(node: onnx.NodeProto, constants: Constants) -> bool:
    """Returns whether `node` is a convolution with a constant FP32 weight and bias."""
    return (
        node.op_type == "Conv"
        and all(name in constants for name in node.input[1:] if name)
        and constants[node.input[1]].data_type == onnx.TensorProto.FLOAT
    )


def _compute_factors(maxima: FloatArray) -> FloatArray:
    ratios = np.maximum(maxima / maxima.max(), _MIN_RANGE_RATIO)
    return cast(FloatArray, ratios**_EQUALISATION_EXPONENT)


def _has_stable_ranges(maxima: FloatArray) -> bool:
    """Returns whether the factors from either half of the images are valid for the other half.

    In a deep layer, a channel's range may be low only because no image contained its feature.
    It would then be clipped in production, and no calibration image would reveal that.
    """
    return bool(maxima.any(axis=1).all()) and all(
        (other / _compute_factors(half)).max() <= _MAX_RANGE_EXCESS * half.max()
        for half, other in (maxima, maxima[::-1])
    )


def _round_kernels(values: FloatArray) -> FloatArray:
    """Rounds by the largest remainder method, so that each kernel (the last axis) keeps its sum.

    Neighbouring pixels are correlated, so the rounding errors then cancel.
    """
    floors = np.floor(values)
    remainders = values - floors
    ranks = (-remainders).argsort().argsort()
    return cast(FloatArray, floors + (ranks < remainders.sum(axis=-1, keepdims=True).round()))


def _read_weight(node: onnx.NodeProto, constants: Constants) -> FloatArray:
    """Returns a convolution's weight as (groups, outputs per group, inputs per group, kernel)."""
    groups = next((attribute.i for attribute in node.attribute if attribute.name == "group"), 1)
    weight = numpy_helper.to_array(constants[node.input[1]])
    return weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)


def _set_values(tensor: onnx.TensorProto, values: NDArray[np.generic]) -> None:
    tensor.CopyFrom(numpy_helper.from_array(values.reshape(tensor.dims), tensor.name))


def _read_bias(node: onnx.NodeProto, constants: Constants) -> FloatArray:
    has_bias = any(node.input[2:])
    return numpy_helper.to_array(constants[node.input[2]]) if has_bias else np.zeros(1, "f4")


def _set_bias(
    graph: onnx.GraphProto, constants: Constants, node: onnx.NodeProto, bias: FloatArray
) -> None:
    """Creates a new bias tensor, because layers may share the existing one."""
    name = NameGenerator(graph).generate_name(f"{node.name}/bias")
    graph.initializer.append(numpy_helper.from_array(bias, name))
    constants[name] = graph.initializer[-1]
    node.input[2:] = [name]
