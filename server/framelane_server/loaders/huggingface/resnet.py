"""Builds Transformers' ResNet classifier as an ONNX graph, with batch norm folded in."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper

from framelane_server.common.errors import ModelError
from framelane_server.graphs.inspection import BATCH_DIMENSION
from framelane_server.loaders.model_config import Count, Counts, Table

Weights = Mapping[str, NDArray[np.float32]]

_BATCH_NORM_EPSILON = 1e-5  # PyTorch's default; checkpoints do not record it.
_BOTTLENECK_REDUCTION = 4


@dataclass(frozen=True, kw_only=True)
class ResNetConfig:
    """The keys of `config.json` that define the layers, with Transformers' defaults."""

    hidden_act: Literal["relu"] = "relu"
    layer_type: Literal["basic", "bottleneck"] = "bottleneck"
    embedding_size: Count = 64
    hidden_sizes: Counts = (256, 512, 1024, 2048)
    depths: Counts = (3, 4, 6, 3)
    downsample_in_first_stage: bool = False
    downsample_in_bottleneck: bool = False


def read_resnet_config(table: Table) -> ResNetConfig:
    config = table.read_dataclass(ResNetConfig, other_keys=table)
    if len(config.depths) != len(config.hidden_sizes):
        raise table.create_error("depths", "and hidden_sizes must have the same length")
    return config


class _FeatureMap(NamedTuple):
    name: str
    channels: int


def build_resnet(
    config: ResNetConfig, weights: Weights, sample_shape: Sequence[int], class_count: int
) -> onnx.ModelProto:
    """Builds the network from `pixel_values` to `logits`."""
    image, logits = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [BATCH_DIMENSION, *shape])
        for name, shape in (("pixel_values", sample_shape), ("logits", [class_count]))
    )
    model = helper.make_model(
        helper.make_graph([], "resnet", [image], [logits]),
        opset_imports=[helper.make_opsetid("", 17)],
        ir_version=8,
    )
    builder = _ResNetBuilder(model.graph, config, weights)
    x = builder.add_stem(_FeatureMap(image.name, sample_shape[0]))
    for stage, (channels, depth) in enumerate(zip(config.hidden_sizes, config.depths, strict=True)):
        for layer in range(depth):
            downsample = layer == 0 and (stage > 0 or config.downsample_in_first_stage)
            path = f"resnet.encoder.stages.{stage}.layers.{layer}"
            x = builder.add_block(path, x, channels, stride=2 if downsample else 1)
    builder.add_classifier(x, logits.name, class_count)
    builder.reject_unused_layers()
    return model


def _describe_window(size: int, stride: int) -> dict[str, list[int]]:
    return {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [size // 2] * 4}


class _ResNetBuilder:
    """Appends layers to a graph. A `path` is a module's name in the checkpoint."""

    def __init__(self, graph: onnx.GraphProto, config: ResNetConfig, weights: Weights) -> None:
        self._graph = graph
        self._config = config
        self._unused_weights = dict(weights)

    def add_stem(self, x: _FeatureMap) -> _FeatureMap:
        x = self._add_conv("resnet.embedder.embedder", x, self._config.embedding_size, 7, 2)
        pooled = self._add_node(
            "MaxPool", [self._add_relu(x).name], "stem", **_describe_window(3, 2)
        )
        return _FeatureMap(pooled, x.channels)

    def add_block(self, path: str, x: _FeatureMap, channels: int, stride: int) -> _FeatureMap:
        reduced = channels // _BOTTLENECK_REDUCTION
        # The channels, kernel size and stride of each convolution.
        if self._config.layer_type == "basic":
            convolutions = [(channels, 3, stride), (channels, 3, 1)]
        elif self._config.downsample_in_bottleneck:
            convolutions = [(reduced, 1, stride), (reduced, 3, 1), (channels, 1, 1)]
        else:
            convolutions = [(reduced, 1, 1), (reduced, 3, stride), (channels, 1, 1)]

        branch = self._add_conv(f"{path}.layer.0", x, *convolutions[0])
        for index, convolution in enumerate(convolutions[1:], start=1):
            branch = self._add_conv(f"{path}.layer.{index}", self._add_relu(branch), *convolution)
        if x.channels != channels or stride != 1:
            x = self._add_conv(f"{path}.shortcut", x, channels, 1, stride)
        self._add_node("Add", [branch.name, x.name], path)
        return self._add_relu(_FeatureMap(path, channels))

    def add_classifier(self, x: _FeatureMap, output: str, class_count: int) -> None:
        pooled = self._add_node("GlobalAveragePool", [x.name], "pooled")
        weight = self._pop_weight("classifier.1.weight", class_count, x.channels)
        bias = self._pop_weight("classifier.1.bias", class_count)
        flat = self._add_node("Flatten", [pooled], "features")
        inputs = [flat, *self._add_weights("classifier", weight, bias)]
        self._add_node("Gemm", inputs, output, transB=1)

    def reject_unused_layers(self) -> None:
        for name in sorted(self._unused_weights):
            if name.endswith(".convolution.weight"):
                raise ModelError(f"model.safetensors has {name}, which config.json omits")

    def _add_conv(
        self, path: str, x: _FeatureMap, channels: int, kernel: int, stride: int
    ) -> _FeatureMap:
        weight = self._pop_weight(
            f"{path}.convolution.weight", channels, x.channels, kernel, kernel
        )
        gamma, beta, mean, variance = (
            self._pop_weight(f"{path}.normalization.{part}", channels)
            for part in ("weight", "bias", "running_mean", "running_var")
        )
        gain = gamma / np.sqrt(variance + _BATCH_NORM_EPSILON)
        inputs = self._add_weights(path, weight * gain[:, None, None, None], beta - mean * gain)
        self._add_node("Conv", [x.name, *inputs], path, **_describe_window(kernel, stride))
        return _FeatureMap(path, channels)

    def _add_relu(self, x: _FeatureMap) -> _FeatureMap:
        return _FeatureMap(self._add_node("Relu", [x.name], f"{x.name}.relu"), x.channels)

    def _add_node(self, op_type: str, inputs: list[str], output: str, **attributes: Any) -> str:
        self._graph.node.append(helper.make_node(op_type, inputs, [output], output, **attributes))
        return output

    def _add_weights(self, path: str, weight: NDArray[Any], bias: NDArray[Any]) -> list[str]:
        names = [f"{path}.weight", f"{path}.bias"]
        for name, array in zip(names, (weight, bias), strict=True):
            # Constructed in place: appending a complete tensor would copy it twice more.
            self._graph.initializer.add(
                name=name, data_type=TensorProto.FLOAT, dims=array.shape, raw_data=array.tobytes()
            )
        return names

    def _pop_weight(self, name: str, *shape: int) -> NDArray[np.float32]:
        if name not in self._unused_weights:
            raise ModelError(f"model.safetensors lacks {name}, which config.json requires")
        weight = self._unused_weights.pop(name)
        if weight.shape != shape:
            reason = f"has shape {weight.shape}, but config.json requires {shape}"
            raise ModelError(f"model.safetensors: {name} {reason}")
        return weight
