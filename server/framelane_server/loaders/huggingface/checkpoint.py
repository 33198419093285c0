"""Loads a Transformers or timm checkpoint, from a built, published or exported graph."""

from __future__ import annotations

import logging
import shutil
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Literal

import numpy as np
import onnx
import safetensors.numpy
from google.protobuf.message import DecodeError

from framelane_server.common.errors import ModelError
from framelane_server.frames.preprocess import Preprocess
from framelane_server.graphs.inspection import BATCH_DIMENSION, get_tensor_spec, set_shape
from framelane_server.graphs.reader import parse_onnx_file, read_graph, select_outputs
from framelane_server.loaders.huggingface import families, timm_config
from framelane_server.loaders.huggingface.export import (
    Library,
    OnnxExport,
    read_exported_labels,
)
from framelane_server.loaders.huggingface.resnet import (
    ResNetConfig,
    Weights,
    build_resnet,
    read_resnet_config,
)
from framelane_server.loaders.huggingface.store import (
    CONFIG_FILE,
    WEIGHTS_FILE,
    CheckpointStore,
    MissingFileError,
    read_json,
)
from framelane_server.loaders.huggingface.tokenizer import read_tokenizer
from framelane_server.loaders.model_config import Count, Names, Table
from framelane_server.loaders.network import Network, get_image_inputs, prepare_image_network
from framelane_server.model import ImageModelInfo, Model, TextTower
from framelane_server.tasks import TASKS

log = logging.getLogger(__name__)

_ProblemType = Literal["single_label_classification", "multi_label_classification", "regression"]
_ACTIVATIONS = {"multi_label_classification": "sigmoid", "regression": "none"}
_COMBINED_PROCESSOR_FILE = "processor_config.json"
# By convention these are in full precision, and the others have names such as model_fp16.onnx.
_PUBLISHED_GRAPH_FILES = ("model.onnx", "onnx/model.onnx")


@dataclass(frozen=True, slots=True, kw_only=True)
class CheckpointConfig:
    library: Library
    architecture: str
    family: families.Family
    preprocess: Preprocess
    class_count: int  # 0 for an embedding.
    labels: tuple[str, ...]  # Empty if the files have none.
    activation: str | None  # None is the task's default.
    resnet: ResNetConfig | None = None


def load_checkpoint(name: str, store: CheckpointStore, cache_dir: Path) -> Model:
    """Fetches the weights last, so that an unsupported model is rejected before the download."""
    checkpoint = read_checkpoint_config(store)
    shape = checkpoint.preprocess.shape
    if checkpoint.resnet:
        try:
            weights = _read_weights(store.fetch_file(WEIGHTS_FILE))
        except MissingFileError:
            if model := _load_published_model(name, store, checkpoint, can_download=True):
                return model
            raise
        graph = build_resnet(checkpoint.resnet, weights, shape, checkpoint.class_count)
        return _create_model(name, graph, checkpoint)

    has_text_tower = checkpoint.family.has_text_tower
    tokenizer = read_tokenizer(store, checkpoint.architecture) if has_text_tower else None
    export = OnnxExport(name, store, checkpoint.library, checkpoint.family, shape, cache_dir)
    cached = export.load_cached_graph()
    # A cached export implies that the hub had no usable ONNX file, so no request is sent.
    model = _load_published_model(name, store, checkpoint, can_download=cached is None)
    if model:
        return model
    graph = cached or export.run()
    if checkpoint.preprocess.buckets:  # The traced graph computes every size from its inputs.
        for value in graph.graph.input:
            set_shape(value, [BATCH_DIMENSION, *get_tensor_spec(value).shape[1:-2], -1, -1])
    model = _create_model(name, graph, checkpoint)
    if tokenizer:
        export = replace(export, sample_shape=())
        text_tower = TextTower(export.load_cached_graph() or export.run(), tokenizer)
        return replace(model, text_tower=text_tower)
    return model


def read_checkpoint_config(store: CheckpointStore) -> CheckpointConfig:
    config = read_json(store, CONFIG_FILE)
    problem_type = config.read_value("problem_type", _ProblemType, "single_label_classification")
    # Only timm's files have this key, including those that Transformers' wrapper saves.
    if "architecture" not in config:
        return _read_transformers_config(config, store, _ACTIVATIONS.get(problem_type))
    class_count = timm_config.read_timm_class_count(config)
    return CheckpointConfig(
        library="timm",
        architecture=config.read_value("architecture", str),
        family=families.CLASSIFIER if class_count else families.ENCODER,
        preprocess=timm_config.read_timm_transform(config),
        class_count=class_count,
        labels=timm_config.read_timm_labels(config) if class_count else (),
        activation=_ACTIVATIONS.get(problem_type),
    )


def _read_transformers_config(
    config: Table, store: CheckpointStore, activation: str | None
) -> CheckpointConfig:
    architecture = config.read_value("architectures", Names)[0]
    family = families.find_family(architecture)
    if family is None or (family is families.ENCODER and "text_config" in config):
        raise config.create_error(
            "architectures",
            f"is {architecture}, not {families.SUPPORTED_MODELS}: "
            "export it to ONNX, and describe it in a model.toml",
        )
    config.read_value("num_channels", Literal[3], 3)
    labels = _read_labels(config) if family.has_labels else ()
    preprocess = family.read_processor(_read_processor_config(store), config)
    is_resnet = architecture == "ResNetForImageClassification"
    return CheckpointConfig(
        library="transformers",
        architecture=architecture,
        family=family,
        preprocess=preprocess,
        class_count=len(labels),
        labels=labels,
        activation=activation,
        resnet=read_resnet_config(config) if is_resnet else None,
    )


def _read_processor_config(store: CheckpointStore) -> Table:
    """Transformers 5 saves the image processor of a model with a tokenizer in another file."""
    if store.has_local_file(_COMBINED_PROCESSOR_FILE):
        processors = read_json(store, _COMBINED_PROCESSOR_FILE)
        if "image_processor" in processors:
            return processors.read_table("image_processor")
    try:
        return read_json(store, "preprocessor_config.json")
    except MissingFileError as error:
        try:
            return read_json(store, _COMBINED_PROCESSOR_FILE).read_table("image_processor")
        except MissingFileError:
            raise error from None


def _read_labels(config: Table) -> tuple[str, ...]:
    if "id2label" not in config:  # Transformers omits its default from the file.
        return tuple(f"LABEL_{index}" for index in range(config.read_value("num_labels", Count, 2)))
    names = config.read_table("id2label")
    return tuple(names.read_value(str(index), str) for index in range(max(1, len(names))))


def _read_weights(path: Path) -> Weights:
    path.open("rb").close()  # safetensors reports a permission error as a missing file.
    try:
        weights = safetensors.numpy.load_file(path)
    except safetensors.SafetensorError as error:
        raise ModelError(f"{path.name} is corrupt or incomplete: {error}") from error
    return {name: array.astype(np.float32, copy=False) for name, array in weights.items()}


def _load_published_model(
    name: str, store: CheckpointStore, checkpoint: CheckpointConfig, can_download: bool
) -> Model | None:
    """Loads the checkpoint's own ONNX file, if it has one that can be served."""
    if not checkpoint.family.accepts_published_graph:
        return None
    # Padding affects such a graph's outputs, so they would depend on the batch's bucket.
    checkpoint = replace(checkpoint, preprocess=replace(checkpoint.preprocess, buckets=()))
    for filename in _PUBLISHED_GRAPH_FILES:
        if can_download or store.has_local_file(filename):
            try:
                if graph := _read_published_graph(store, filename):
                    _select_task_outputs(graph.graph, checkpoint)
                    return _create_model(name, graph, checkpoint)
            except ModelError as error:
                log.warning("%s: skipping %s, because %s", name, filename, error)
    return None


def _read_published_graph(store: CheckpointStore, filename: str) -> onnx.ModelProto | None:
    """Returns the graph with its weights, or None if the checkpoint has no such file."""
    try:
        path = store.fetch_file(filename)
        tensors = parse_onnx_file(path).graph.initializer
    except MissingFileError:
        return None
    except DecodeError:
        return read_graph(path)  # It raises a more specific error.
    entries = (entry for tensor in tensors for entry in tensor.external_data)
    locations = {PurePosixPath(entry.value) for entry in entries if entry.key == "location"}
    if not locations:
        return read_graph(path)
    # The hub's cache contains symbolic links, which ONNX rejects for external weights.
    with tempfile.TemporaryDirectory() as directory:
        for location in (PurePosixPath(path.name), *locations):
            if location.is_absolute() or ".." in location.parts:
                raise ModelError(f"{path.name} names weights outside its directory: {location}")
            copy = Path(directory, location)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(store.fetch_file(str(PurePosixPath(filename).parent / location)), copy)
        return read_graph(Path(directory, path.name))


def _select_task_outputs(graph: onnx.GraphProto, checkpoint: CheckpointConfig) -> None:
    names, expected = [value.name for value in graph.output], checkpoint.family.output_names
    if checkpoint.architecture in families.CLASS_TOKEN_ARCHITECTURES and expected[0] not in names:
        expected = (families.TOKENS_OUTPUT,)
    # A Transformers encoder's only output is rarely the pooled one.
    if len(names) > 1 or (
        checkpoint.library == "transformers" and not checkpoint.family.has_labels
    ):
        select_outputs(graph, expected, "it")


def _create_model(name: str, graph: onnx.ModelProto, checkpoint: CheckpointConfig) -> Model:
    family = checkpoint.family
    network, has_mask = Network.from_graph(graph, "the network"), family.padded_network is not None
    inputs = get_image_inputs(network)
    if inputs[0].dtype != "float32" or len(inputs) != 1 + has_mask:
        reason = f"must accept a float32 image{' and its mask' * has_mask}, not"
        raise network.create_error(reason, *inputs)
    signature, _ = prepare_image_network(network, checkpoint.preprocess)
    imported = families.ImportedNetwork(
        checkpoint.architecture, checkpoint.activation, graph, signature.outputs[0]
    )
    task_type = TASKS[family.task]
    config = task_type.config_type(**family.get_task_settings(imported))
    labels = checkpoint.labels or read_exported_labels(graph)
    task = task_type(config, signature, checkpoint.preprocess, labels)
    task = task.validate_graph(graph.graph, has_output_list=True)
    if task.class_count != checkpoint.class_count:
        raise ModelError(
            f"the network has {task.class_count} classes, "
            f"but {CONFIG_FILE} has {checkpoint.class_count}"
        )
    return Model(info=ImageModelInfo.from_task(name, task), network=graph)
