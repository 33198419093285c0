"""Calibrates a model on images, and inserts INT8 Q/DQ nodes with ONNX Runtime's quantiser.

The form is the one that TensorRT requires: symmetric, with per-output-channel weight scales, Q/DQ
pairs on layer inputs and residual inputs, and FP32 biases. Cross-layer equalisation and bias
correction let more convolutions run in INT8.
"""

from __future__ import annotations

import copy
import logging
import os
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from tqdm import tqdm

from framelane_server.backends import onnx_runtime  # noqa: F401
from framelane_server.backends.preprocess import preprocess_image
from framelane_server.backends.verification import CaseOutputs, find_worst_output, verify_outputs
from framelane_server.backends.verification_inputs import iterate_images, list_visible_files
from framelane_server.common.errors import FramelaneError, ModelError
from framelane_server.frames.file_decoder import FileDecoder
from framelane_server.graphs.inspection import (
    NameGenerator,
    compute_weights_checksum,
    find_constants,
    get_opset_version,
    iterate_nodes,
    remove_unused_nodes,
)
from framelane_server.graphs.int8_weights import (
    ChannelStatistics,
    equalise_channels,
    is_fp32_convolution,
    requantise_weights,
)
from framelane_server.loaders.network import SOURCE_PROPERTY
from framelane_server.model import ImageModelInfo, Model

# isort: split
# These must follow `backends.onnx_runtime`, which disables ONNX Runtime's telemetry.
import onnxruntime
from onnxruntime import quantization

log = logging.getLogger(__name__)

Feed = dict[str, NDArray[Any]]

_MAX_CALIBRATION_IMAGES = 512
_PROBE_IMAGE_COUNT = 8
_MIN_CORRELATION = 0.995  # A layer that alone lowers the correlation below this stays in FP32.
_WEIGHTED_OPS = ["Conv", "ConvTranspose", "Gemm", "MatMul"]
_PER_CHANNEL_OPSET = 13


def _find_projection_shortcuts(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Returns the convolution on the shorter path to each Add of two convolutions."""
    convolutions = {node.output[0]: node for node in graph.node if node.op_type == "Conv"}
    depths: dict[str, int] = {}  # By tensor: the number of nodes on the longest path to it.
    shortcuts = []
    for node in graph.node:
        depth = 1 + max((depths.get(name, 0) for name in node.input), default=0)
        depths.update(dict.fromkeys(node.output, depth))
        if node.op_type == "Add" and all(name in convolutions for name in node.input):
            shortcuts.append(convolutions[min(node.input, key=depths.__getitem__)])
    return shortcuts


def quantise_model(model: Model, directory: Path, max_pixels: int) -> onnx.ModelProto:
    """Returns the model's graph in INT8, calibrated on the images under `directory`."""
    info, network = model.info, model.network
    if not isinstance(info, ImageModelInfo) or isinstance(network, bytes):
        raise ModelError(
            "INT8 is calibrated on images, so it needs an ONNX graph, and a model.toml with a "
            "task and its preprocessing"
        )
    if any(node.op_type == "DequantizeLinear" for node in iterate_nodes(network.graph)):
        raise ModelError(f"{info.name} is already quantised; with fp32 it runs as it is")
    paths = list_visible_files(directory)
    # Any prefix of this order is an unbiased sample, even with a subdirectory for each class.
    paths.sort(key=lambda path: zlib.crc32(os.fsencode(path.name)))

    def iterate_feeds() -> Iterator[Feed]:
        images = iterate_images(paths, FileDecoder(max_pixels), info.preprocess)
        for _, image in islice(images, _MAX_CALIBRATION_IMAGES):
            names = (spec.name for spec in info.inputs)
            yield dict(zip(names, preprocess_image(info, image), strict=True))

    probes = list(islice(iterate_feeds(), _PROBE_IMAGE_COUNT))
    if not probes:
        raise ModelError(f"--calibration-images: there is no readable image in {directory}")
    try:
        graph = _prepare_model(network)
        layers = _list_quantisable_layers(graph)
        if not layers:
            raise ModelError(f"{info.name} has no float32 convolution or matrix of weights")
        log.info("Calibrating %s on the images in %s", info.name, directory)
        reference = _run_model(graph, probes)
        inputs = equalise_channels(graph.graph, _measure_channels(graph, iterate_feeds()))
        ranges = _calibrate_ranges(graph, iterate_feeds())
        quantiser = _Quantiser(info, graph, ranges, inputs, probes, reference)
        log.info("Testing its %d layers in INT8", len(layers))
        with tqdm(desc="Testing layers", total=len(layers), disable=None, leave=False) as progress:
            sensitive = quantiser.find_sensitive_layers(layers, progress)
        if sensitive == layers:
            raise ModelError(f"every layer of {info.name} loses too much accuracy in INT8")
        log.info("Quantised %d of %d layers", len(layers) - len(sensitive), len(layers))
        if sensitive:
            log.info("Layers kept in FP32 for accuracy: %s", ", ".join(sensitive))
        quantised = quantiser.quantise_layers([layer for layer in layers if layer not in sensitive])
        quantiser.verify_graph(quantised)
        checksum = compute_weights_checksum(network.graph)
        quantised.metadata_props.add(key=SOURCE_PROPERTY, value=checksum)
        return quantised
    except FramelaneError:
        raise
    except Exception as error:  # ONNX Runtime's errors have no common base class.
        reason = " ".join(str(error).split())
        raise ModelError(f"ONNX Runtime cannot quantise {info.name}: {reason}") from error


def _prepare_model(network: onnx.ModelProto) -> onnx.ModelProto:
    """Returns a copy for the quantiser: typed, with named nodes and weights as initialisers."""
    if get_opset_version(network) < _PER_CHANNEL_OPSET:
        network = onnx.version_converter.convert_version(network, _PER_CHANNEL_OPSET)
    model = onnx.shape_inference.infer_shapes(network)
    graph = model.graph
    constants, names = find_constants(graph), NameGenerator(graph)
    for node in graph.node:
        node.name = node.output[0]
        if node.op_type in _WEIGHTED_OPS and node.input[1] in constants:
            # A copy for each layer, since another that shares it may stay in FP32.
            weight = graph.initializer.add()
            weight.CopyFrom(constants[node.input[1]])
            weight.name = node.input[1] = names.generate_name(f"{node.name}/weight")
    remove_unused_nodes(graph)
    return model


def _list_quantisable_layers(model: onnx.ModelProto) -> list[str]:
    """Returns the names of the nodes that can be quantised, in topological order."""
    constants = find_constants(model.graph)
    return [
        node.name
        for node in model.graph.node
        if node.op_type in _WEIGHTED_OPS
        and node.input[0] not in constants
        and (weight := constants.get(node.input[1]))
        and weight.data_type == onnx.TensorProto.FLOAT
        and (node.op_type != "MatMul" or len(weight.dims) == 2)
    ]


def _measure_channels(
    model: onnx.ModelProto, feeds: Iterator[Feed]
) -> dict[str, ChannelStatistics]:
    """Returns the statistics of each convolution's input, by tensor name."""
    constants, probe_model = find_constants(model.graph), copy.deepcopy(model)
    inputs = sorted({n.input[0] for n in model.graph.node if is_fp32_convolution(n, constants)})
    if not inputs:
        return {}
    names = NameGenerator(probe_model.graph)
    del probe_model.graph.output[:]
    for name, pool in product(inputs, ("GlobalMaxPool", "GlobalAveragePool")):
        output = probe_model.graph.output.add(name=names.generate_name(f"{name}/{pool}"))
        probe_model.graph.node.append(onnx.helper.make_node(pool, [name], [output.name]))
    progress = tqdm(feeds, "Measuring", unit=" images", disable=None, leave=False)
    outputs = _run_model(probe_model, progress)
    # A network's first dimension may count other things than images.
    rows = [np.concatenate(a).reshape(-1, a[0].shape[1]) for a in zip(*outputs, strict=True)]
    return {
        name: ChannelStatistics(
            np.stack([maxima[half::2].max(axis=0, initial=0) for half in (0, 1)]), means.mean(0)
        )
        for name, maxima, means in zip(inputs, rows[::2], rows[1::2], strict=True)
    }


def _calibrate_ranges(graph: onnx.ModelProto, feeds: Iterator[Feed]) -> Any:
    """Returns each tensor's min-max range over `feeds`."""
    with tempfile.TemporaryDirectory() as directory:
        onnx.save(graph, source := Path(directory, "model.onnx"))
        calibrator = quantization.create_calibrator(
            source,
            _WEIGHTED_OPS,
            augmented_model_path=str(Path(directory, "augmented.onnx")),
            extra_options={"symmetric": True},
        )
        progress = iter(tqdm(feeds, "Calibrating", unit=" images", disable=None, leave=False))
        calibrator.collect_data(SimpleNamespace(get_next=lambda: next(progress, None)))
        return calibrator.compute_data()


@dataclass(frozen=True, slots=True)
class _Quantiser:
    info: ImageModelInfo
    graph: onnx.ModelProto
    ranges: Any
    inputs: Mapping[str, ChannelStatistics]
    probes: Sequence[Feed]
    reference: CaseOutputs

    def quantise_layers(self, layers: list[str]) -> onnx.ModelProto:
        quantiser = quantization.QDQQuantizer(
            copy.deepcopy(self.graph),
            per_channel=True,
            # Without VNNI, x86 adds pairs of products in 16 bits, which 8-bit weights overflow.
            reduce_range=True,
            weight_qType=quantization.QuantType.QInt8,
            activation_qType=quantization.QuantType.QInt8,
            tensors_range=self.ranges,
            nodes_to_quantize=layers,
            nodes_to_exclude=[],
            op_types_to_quantize=_WEIGHTED_OPS,
            extra_options={
                "ActivationSymmetric": True,
                "QuantizeBias": False,
                "OpTypesToExcludeOutputQuantization": _WEIGHTED_OPS,
            },
        )
        # TensorRT fuses a convolution, Add and the next QuantizeLinear only if the residual input
        # is INT8. An identity shortcut already is: it shares the pair on the block's input.
        for shortcut in _find_projection_shortcuts(self.graph.graph):
            if shortcut.name in layers:
                quantiser.quantize_activation_tensor(shortcut.output[0])
        quantised: onnx.ModelProto = quantiser.quantize_model()
        quantization.onnx_model.ONNXModel(quantised).topological_sort()
        requantise_weights(quantised.graph, self.graph.graph, self.inputs)
        remove_unused_nodes(quantised.graph)
        return quantised

    def find_sensitive_layers(self, layers: list[str], progress: tqdm[Any]) -> list[str]:
        """Bisects `layers`, because most of the error usually comes from a few of them."""
        outputs = _run_model(self.quantise_layers(layers), self.probes)
        if find_worst_output(self.info, "int8", outputs, self.reference)[1] >= _MIN_CORRELATION:
            progress.update(len(layers))
            return []
        if middle := len(layers) // 2:
            halves = layers[:middle], layers[middle:]
            return [name for half in halves for name in self.find_sensitive_layers(half, progress)]
        progress.update()
        return layers

    def verify_graph(self, quantised: onnx.ModelProto) -> None:
        """Verifies on the calibration images, because the back end may use only synthetic ones."""
        outputs = {"calibration": _run_model(quantised, self.probes)}
        result = verify_outputs(self.info, "int8", outputs, self.reference, "the FP32 graph")
        if not result.passed:
            result.enforce_result(self.info.name, "int8")
        log.info("Calibrated %s, and verified it %s", self.info.name, result.summary)


def _run_model(model: onnx.ModelProto, feeds: Iterable[Feed]) -> CaseOutputs:
    options = onnxruntime.SessionOptions()
    # Unfused, Q/DQ nodes compute what ONNX defines, on any CPU instruction set.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    return [session.run(None, feed) for feed in feeds]
