"""The families of checkpoint architectures that can be imported, and each one's conventions."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import onnx

from framelane_server.common.tensors import TensorSpec
from framelane_server.frames.preprocess import Preprocess
from framelane_server.loaders.huggingface import padded_processors, processors
from framelane_server.loaders.model_config import Table
from framelane_server.tasks.base import ends_in_activation
from framelane_server.tasks.detection import MAX_DETECTIONS

TOKENS_OUTPUT = "last_hidden_state"
CLASS_TOKEN_ARCHITECTURES = ("Dinov2Model", "Dinov2WithRegistersModel")
# The exporter stores in this metadata property the task settings that are among the weights.
SETTINGS_PROPERTY = "framelane.task"
_DETR_MIN_SCORE = 0.5  # The default of Transformers' post-processing and of its pipeline.

type _TaskSettings = dict[str, object]  # The keys of the task's table in `model.toml`.


class ImportedNetwork(NamedTuple):
    architecture: str
    activation: str | None  # None is the task's default.
    model: onnx.ModelProto
    first_output: TensorSpec


@dataclass(frozen=True, slots=True, kw_only=True)
class Family:
    task: str
    architecture_pattern: str
    auto_class: str  # The Transformers class that loads it.
    output_names: tuple[str, ...]
    get_task_settings: Callable[[ImportedNetwork], _TaskSettings]
    # Its arguments are preprocessor_config.json and config.json.
    read_processor: Callable[[Table, Table], Preprocess] = processors.read_image_processor
    has_labels: bool = True
    # The `PaddedNetwork` that is exported, as module:class. Its graph also takes a pixel mask.
    padded_network: str | None = None
    # Whether a repository's own ONNX file can have the inputs and outputs that the task needs.
    accepts_published_graph: bool = True

    @property
    def has_text_tower(self) -> bool:
        return self.task == "zero_shot"


def _get_classifier_settings(network: ImportedNetwork) -> _TaskSettings:
    if ends_in_activation(network.model.graph, network.first_output.name):
        return {}
    return {"activation": network.activation}


def _get_encoder_settings(network: ImportedNetwork) -> _TaskSettings:
    has_class_token = network.architecture in CLASS_TOKEN_ARCHITECTURES
    outputs_tokens = network.first_output.name == TOKENS_OUTPUT
    return {"pooling": "first" if has_class_token and outputs_tokens else "none"}


def _get_detr_settings(network: ImportedNetwork) -> _TaskSettings:
    limit = min(network.first_output.shape[1], MAX_DETECTIONS)
    return {"layout": "detr", "min_score": _DETR_MIN_SCORE, "max_detections": limit}


def _get_rt_detr_settings(network: ImportedNetwork) -> _TaskSettings:
    return _get_detr_settings(network) | {"layout": "detr_sigmoid"}


def _get_zero_shot_settings(network: ImportedNetwork) -> _TaskSettings:
    properties = {entry.key: entry.value for entry in network.model.metadata_props}
    activation = "softmax" if network.architecture == "CLIPModel" else "sigmoid"
    return {"activation": activation, **json.loads(properties[SETTINGS_PROPERTY])}


CLASSIFIER = Family(
    task="classification",
    architecture_pattern=r"\w+ForImageClassification(WithTeacher)?",
    auto_class="AutoModelForImageClassification",
    output_names=("logits",),
    get_task_settings=_get_classifier_settings,
)
ENCODER = Family(
    task="embedding",
    architecture_pattern=r"\w+Model",
    auto_class="AutoModel",
    output_names=("pooler_output",),
    get_task_settings=_get_encoder_settings,
    has_labels=False,
)
DETR = Family(
    task="detection",
    architecture_pattern="DetrForObjectDetection",
    auto_class="AutoModelForObjectDetection",
    output_names=("logits", "pred_boxes"),
    get_task_settings=_get_detr_settings,
    read_processor=padded_processors.read_detr_processor,
    padded_network="padded_detr:PaddedDetr",
)
YOLOS = replace(
    DETR,
    architecture_pattern="YolosForObjectDetection",
    read_processor=padded_processors.read_yolos_processor,
    padded_network="padded_yolos:PaddedYolos",
    accepts_published_graph=False,
)
RT_DETR = replace(
    DETR,
    architecture_pattern="(RTDetr|RTDetrV2|DFine)ForObjectDetection",
    get_task_settings=_get_rt_detr_settings,
    read_processor=padded_processors.read_rt_detr_processor,
    padded_network=None,
)
SEGFORMER = Family(
    task="segmentation",
    architecture_pattern="SegformerForSemanticSegmentation",
    auto_class="AutoModelForSemanticSegmentation",
    output_names=("logits",),
    get_task_settings=lambda _: {},
)
DEPTH_ANYTHING = Family(
    task="depth",
    architecture_pattern="DepthAnythingForDepthEstimation",
    auto_class="AutoModelForDepthEstimation",
    output_names=("predicted_depth",),
    get_task_settings=lambda _: {},
    read_processor=padded_processors.read_depth_processor,
    has_labels=False,
    padded_network="padded_depth_anything:PaddedDepthAnything",
    accepts_published_graph=False,
)
ZERO_SHOT = Family(
    task="zero_shot",
    architecture_pattern="(CLIP|Siglip)Model",
    auto_class="AutoModel",
    output_names=("image_embeds",),
    get_task_settings=_get_zero_shot_settings,
    has_labels=False,
    accepts_published_graph=False,
)
# The first match wins.
_FAMILIES = CLASSIFIER, DETR, YOLOS, RT_DETR, SEGFORMER, DEPTH_ANYTHING, ZERO_SHOT, ENCODER
SUPPORTED_MODELS = (
    "an image classifier, an image encoder, DETR, RT-DETR, D-FINE, YOLOS, SegFormer, "
    "Depth Anything, CLIP or SigLIP"
)


def find_family(architecture: str) -> Family | None:
    matches = (f for f in _FAMILIES if re.fullmatch(f.architecture_pattern, architecture))
    return next(matches, None)
