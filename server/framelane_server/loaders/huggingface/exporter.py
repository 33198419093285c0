"""The export subprocess, the only process that imports PyTorch.

Its arguments are LIBRARY AUTO_CLASS DIRECTORY CHANNELS HEIGHT WIDTH, without the last three for a
text tower. It writes the ONNX graph to standard output. Standard error has a progress line for each
stage, and ends with any error.
"""

from __future__ import annotations

import io
import json
import os
import pkgutil
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import onnx

from framelane_server.common.errors import ModelError
from framelane_server.common.subprocesses import exit_with_parent
from framelane_server.graphs.inspection import BATCH_DIMENSION, set_shape
from framelane_server.loaders.huggingface.export import (
    LABELS_PROPERTY,
    PROGRESS_PREFIX,
)
from framelane_server.loaders.huggingface.families import (
    CLASSIFIER,
    ENCODER,
    SETTINGS_PROPERTY,
    Family,
    find_family,
)
from framelane_server.loaders.huggingface.store import CONFIG_FILE, WEIGHTS_FILE

_PACKAGE = "framelane_server.loaders.huggingface"
_OPSET = 17  # The first with LayerNormalization, which TensorRT keeps accurate in FP16.
_TRACE_BATCH_SIZE = 2  # A size of 1 would broadcast, and hide dependencies on the batch size.
_MAX_WEIGHT_BYTES = 2**31
_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TIMM_FUSED_ATTN": "0",
}


def _load_transformers(directory: Path, family: Family) -> Any:
    import torch
    import transformers

    network, report = getattr(transformers, family.auto_class).from_pretrained(
        directory,
        attn_implementation="eager",
        dtype=torch.float32,
        local_files_only=True,
        output_loading_info=True,
        trust_remote_code=False,
        use_safetensors=True,
    )
    if report["missing_keys"]:  # Transformers fills them with random numbers.
        raise ModelError(f"{WEIGHTS_FILE} lacks {min(report['missing_keys'])}")
    return network


def _load_timm(directory: Path) -> Any:
    import timm

    return timm.create_model(f"local-dir:{directory}", pretrained=True, exportable=True)


def _infer_timm_labels(network: Any) -> list[str] | None:
    """Returns the labels that timm infers from the class count. Its repositories omit them."""
    import timm.data

    subset = timm.data.infer_imagenet_subset(network)
    if subset is None:
        return None
    classes = timm.data.ImageNetInfo(subset)
    return [classes.index_to_description(index) for index in range(classes.num_classes())]


def _wrap_function(network: Any, function: Callable[[Any], Any], names: Sequence[str]) -> Any:
    """Returns a module that returns the outputs `names` of `function`, which runs `network`."""
    import torch

    class SelectedOutputs(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.network = network

        def forward(self, inputs: Any) -> Any:
            result = function(inputs)
            if isinstance(result, torch.Tensor):
                outputs = [result]
            elif missing := [name for name in names if name not in result]:
                raise ModelError(f"the model has no output {missing[0]}")
            else:
                outputs = [result[name] for name in names]
            # Convolutional models pool to (batch, size, 1, 1).
            return tuple(x.flatten(1) if x.shape[2:] == (1, 1) else x for x in outputs)

    return SelectedOutputs().eval()


def _trace_graph(
    module: Any, inputs: dict[str, Any], outputs: tuple[str, ...], has_dynamic_size: bool = False
) -> onnx.ModelProto:
    import torch

    shapes = [output.shape[1:] for output in module(*(tensor[:1] for tensor in inputs.values()))]
    dynamic_axes = {name: {0: BATCH_DIMENSION} for name in (*inputs, *outputs)}
    if has_dynamic_size:
        for name, tensor in inputs.items():
            dynamic_axes[name] |= {tensor.ndim - 2: "height", tensor.ndim - 1: "width"}
    file = io.BytesIO()
    torch.onnx.export(
        module,
        tuple(inputs.values()),
        file,
        dynamo=False,
        opset_version=_OPSET,
        input_names=list(inputs),
        output_names=list(outputs),
        dynamic_axes=dynamic_axes,
    )
    graph = onnx.load_model_from_string(file.getvalue())
    # Shape inference can lose a size in a computed reshape.
    for value, shape in zip(graph.graph.output, shapes, strict=True):
        set_shape(value, [BATCH_DIMENSION, *shape])
    return graph


def _trace_padded_network(network: Any, family: Family, sample_shape: list[int]) -> onnx.ModelProto:
    wrapper_type = pkgutil.resolve_name(f"{_PACKAGE}.{family.padded_network}")
    module = wrapper_type(network, sample_shape[1:]).eval()
    image, mask = (x.repeat_interleave(_TRACE_BATCH_SIZE, 0) for x in module.prepare_export())
    inputs = {"pixel_values": image, "pixel_mask": mask}
    return _trace_graph(module, inputs, family.output_names, has_dynamic_size=True)


def _trace_tower(network: Any, family: Family, sample_shape: list[int]) -> onnx.ModelProto:
    """Traces the image tower or, without `sample_shape`, the text tower. Both are projected."""
    import torch

    if not sample_shape:
        # CLIP's attention is causal and SigLIP attends to its padding, so neither needs a mask.
        length = network.config.text_config.max_position_embeddings
        inputs = {"input_ids": torch.ones(_TRACE_BATCH_SIZE, length, dtype=torch.int64)}
        module = _wrap_function(network, network.get_text_features, ["pooler_output"])
        return _trace_graph(module, inputs, ("text_embeds",))
    inputs = {"pixel_values": torch.zeros(_TRACE_BATCH_SIZE, *sample_shape)}
    module = _wrap_function(network, network.get_image_features, ["pooler_output"])
    graph = _trace_graph(module, inputs, family.output_names)
    settings = {
        "logit_scale": float(network.logit_scale.exp()),
        "logit_bias": float(getattr(network, "logit_bias", 0)),
    }
    graph.metadata_props.add(key=SETTINGS_PROPERTY, value=json.dumps(settings))
    return graph


def _report_progress(stage: str) -> None:
    print(PROGRESS_PREFIX + stage, file=sys.stderr, flush=True)


def _select_family(library: str, auto_class: str, directory: Path) -> Family:
    if library == "timm":
        return CLASSIFIER if auto_class == CLASSIFIER.auto_class else ENCODER
    family = find_family(json.loads((directory / CONFIG_FILE).read_bytes())["architectures"][0])
    assert family is not None
    return family


def export_graph(library: str, auto_class: str, path: str, *sizes: str) -> bytes:
    """Returns the serialised graph, for the process's arguments."""
    directory, sample_shape = Path(path), [*map(int, sizes)]
    family = _select_family(library, auto_class, directory)
    _report_progress("importing PyTorch")
    import torch

    torch.set_grad_enabled(False)
    _report_progress(f"loading the weights with {library}")
    network = _load_timm(directory) if library == "timm" else _load_transformers(directory, family)
    network.float().eval()
    if family.has_text_tower:  # Each graph has one tower.
        delattr(network, "text_model" if sample_shape else "vision_model")
    if (size := 4 * sum(weight.numel() for weight in network.parameters())) >= _MAX_WEIGHT_BYTES:
        raise ModelError(f"the weights must be under 2 GiB in FP32, not {size} bytes")
    _report_progress("tracing the graph")
    if family.padded_network:
        graph = _trace_padded_network(network, family, sample_shape)
    elif family.has_text_tower:
        graph = _trace_tower(network, family, sample_shape)
    else:
        inputs = {"pixel_values": torch.zeros(_TRACE_BATCH_SIZE, *sample_shape)}
        module = _wrap_function(network, network, family.output_names)
        graph = _trace_graph(module, inputs, family.output_names)
    if library == "timm" and family.has_labels and (labels := _infer_timm_labels(network)):
        graph.metadata_props.add(key=LABELS_PROPERTY, value=json.dumps(labels))
    return graph.SerializeToString()


def _reject_network_access(event: str, _: tuple[object, ...]) -> None:
    if event in ("socket.connect", "socket.getaddrinfo"):
        raise ModelError("the model needs files from the network")


def _main(library: str, auto_class: str, directory: str, *sample_shape: str) -> int:
    exit_with_parent()
    os.environ.update(_ENVIRONMENT)
    sys.addaudithook(_reject_network_access)
    with os.fdopen(os.dup(1), "wb") as result:
        os.dup2(2, 1)  # The libraries also write to standard output.
        try:
            result.write(export_graph(library, auto_class, directory, *sample_shape))
        except Exception as error:
            traceback.print_exc()
            prefix = "" if isinstance(error, ModelError) else f"{type(error).__name__}: "
            sys.stdout.flush()
            print(prefix + " ".join(str(error).split())[:400], file=sys.stderr, flush=True)
            return 1
    return 0


if __name__ == "__main__":
    os._exit(_main(*sys.argv[1:]))  # Skips exit handlers: the error must be the last line.
