"""Configures an Ultralytics export, ONNX or TensorRT, from the metadata in its file."""

from __future__ import annotations

import ast
import contextlib
from typing import Annotated, Any

from msgspec import Meta

from framelane_server.common.errors import ModelError
from framelane_server.frames.preprocess import Preprocess
from framelane_server.graphs.embedded_nms import remove_embedded_nms
from framelane_server.graphs.inspection import iterate_nodes
from framelane_server.graphs.reader import select_outputs
from framelane_server.loaders.config_tables import Side
from framelane_server.loaders.model_config import Table
from framelane_server.loaders.network import Network, get_image_inputs, prepare_image_network
from framelane_server.model import ImageModelInfo, Model
from framelane_server.tasks import TASKS
from framelane_server.tasks.detection import MAX_DETECTIONS

_TASK_NAMES = {
    "classify": "classification",
    **dict.fromkeys(("detect", "segment", "pose", "obb"), "detection"),
    "semantic": "segmentation",
    "depth": "depth",
}
_LITERAL_KEYS = "names", "imgsz", "kpt_shape", "args", "end2end"
_MAX_LITERAL_LENGTH = 1 << 22
# The defaults of `predict`, as of version 8.4.279.
_DETECTION_DEFAULTS: dict[str, Any] = {"min_score": 0.25, "max_detections": MAX_DETECTIONS}
_MAX_OVERLAP, _PAD_VALUE = 0.5, 114.0
_Size = Annotated[tuple[Side, Side], Meta(title="a height and a width")]
_Names = Annotated[dict[str, str], Meta(min_length=1, title="a label for each class index")]


def is_ultralytics_export(network: Network) -> bool:
    return network.metadata.get("author") == "Ultralytics" and "task" in network.metadata


def load_ultralytics_export(name: str, network: Network) -> Model:
    try:
        return _load_export(name, network)
    except ModelError as error:
        raise ModelError(
            f"this Ultralytics export cannot be served from its metadata: {error}. Export it "
            "again, or put it in a directory with a model.toml: see docs/guides/serve-your-model.md"
        ) from error


def _load_export(name: str, network: Network) -> Model:
    metadata = _parse_metadata(network)
    kind = metadata.read_value("task", str)
    if kind not in _TASK_NAMES:
        raise metadata.create_value_error("task", f"one of {', '.join(_TASK_NAMES)}")
    task_type, labels = TASKS[_TASK_NAMES[kind]], _read_labels(metadata)
    is_rtdetr = kind == "detect" and _is_rtdetr(metadata, network)
    preprocess = _create_preprocess(kind, is_rtdetr, metadata, network)

    nms_settings: dict[str, Any] = {}
    if _has_nms(metadata) and not isinstance(network.content, bytes):
        network, nms_settings = _remove_nms(network)
    # `embed` appends feature maps to the outputs.
    network = _select_first_outputs(network, 2 if kind == "segment" else 1)
    signature, fixed_size = prepare_image_network(
        network, preprocess, task_type.accepts_integer_outputs, accepts_fixed_batch=True
    )
    shape = signature.outputs[0].shape
    settings: dict[str, Any]
    if kind == "classify":
        settings = {"activation": "none"}
    elif kind == "semantic":
        values = "foreground_logit" if shape[1] == 1 else "scores"
        settings = {"values": "class_indices" if len(shape) == 3 else values}
        if len(labels) == 1:  # A binary model names only its foreground.
            labels = ["background", *labels]
    elif kind == "depth":
        settings, labels = {"interpolation": "bilinear", "align_corners": True}, []
    elif is_rtdetr:
        settings = _DETECTION_DEFAULTS | _get_rtdetr_settings(network, shape, len(labels))
    else:
        layout = nms_settings or _get_yolo_layout(metadata, shape)
        settings = _DETECTION_DEFAULTS | layout | _get_form_settings(kind, metadata)
    config = Table(settings, f"{task_type.name}.").read_dataclass(task_type.config_type)
    task = task_type(config, signature, preprocess, labels)
    if "head" in metadata and task_type.name == "detection" and not is_rtdetr:
        task.checks_values = False  # The metadata states what those checks can only estimate.
    if task.class_count not in (None, len(labels)):
        reason = f"has {len(labels)} labels, and {task.class_count} classes in"
        raise network.create_error(reason, signature.outputs[0])
    is_plan = isinstance(network.content, bytes)
    return Model(
        info=ImageModelInfo.from_task(name, task),
        network=network.content,
        precision="fp32" if is_plan or _is_quantised(network) else "auto",
        batch_sizes=(fixed_size,) if is_plan and fixed_size else None,
    )


def _parse_metadata(network: Network) -> Table:
    """An ONNX file holds each value's `repr`, and an engine holds JSON."""
    metadata = Table(network.metadata, "its ")
    for key in _LITERAL_KEYS:
        if isinstance(text := metadata.get(key), str) and len(text) <= _MAX_LITERAL_LENGTH:
            # Reading the key then reports a value that is still a string.
            with contextlib.suppress(
                MemoryError, RecursionError, SyntaxError, TypeError, ValueError
            ):
                metadata[key] = ast.literal_eval(text)
    if isinstance(names := metadata.get("names"), dict | list):
        pairs = names.items() if isinstance(names, dict) else enumerate(names)
        metadata["names"] = {str(index): str(label) for index, label in pairs}
    return metadata


def _read_labels(metadata: Table) -> list[str]:
    names = metadata.read_value("names", _Names)
    if names.keys() != set(map(str, range(len(names)))):
        raise metadata.create_error("names", f"must have the indices 0 to {len(names) - 1}")
    return [names[str(index)] for index in range(len(names))]


def _is_rtdetr(metadata: Table, network: Network) -> bool:
    """Older versions do not name the head. Only RT-DETR's decoder samples its feature maps."""
    if "head" in metadata:
        return bool(metadata["head"] == "RTDETRDecoder")
    if isinstance(network.content, bytes):
        return "rtdetr" in metadata.read_value("description", str, "").lower().replace("-", "")
    return _count_nodes(network, "GridSample") > 0


def _get_rtdetr_settings(
    network: Network, shape: tuple[int, ...], class_count: int
) -> dict[str, Any]:
    """Older versions return every class's score. With two classes, that has the same shape."""
    has_only_query_selection = _count_nodes(network, "TopK") == 1
    if shape[-1] != 6 or (class_count == 2 and has_only_query_selection):
        return {"layout": "rtdetr"}
    return {"layout": "end_to_end", "box_format": "centre", "box_units": "fractions"}


def _has_nms(metadata: Table) -> bool:
    return metadata.read_table("args", {}).get("nms") is True


def _get_yolo_layout(metadata: Table, shape: tuple[int, ...]) -> dict[str, Any]:
    """Exports that predate the `end2end` key are end-to-end if their rows have six values."""
    if _has_nms(metadata) or metadata.read_value("end2end", bool, shape[-1] == 6):
        return {"layout": "end_to_end"}
    return {"layout": "yolov8", "max_overlap": _MAX_OVERLAP}


def _get_form_settings(kind: str, metadata: Table) -> dict[str, Any]:
    if kind == "pose":
        return {"keypoint_shape": metadata.read_value("kpt_shape", list[int])}
    return {"masks": kind == "segment", "oriented": kind == "obb"}


def _is_quantised(network: Network) -> bool:
    return _count_nodes(network, "DequantizeLinear") > 0


def _count_nodes(network: Network, op_type: str) -> int:
    nodes = () if isinstance(network.content, bytes) else iterate_nodes(network.content.graph)
    return sum(node.op_type == op_type for node in nodes)


def _create_preprocess(kind: str, is_rtdetr: bool, metadata: Table, network: Network) -> Preprocess:
    height, width = metadata.read_value("imgsz", _Size)
    image, *others = get_image_inputs(network)
    if others or image.shape[1] not in (1, 3) or image.dtype == "uint8":
        reason = "must accept one float image of 1 or 3 channels, not"
        raise network.create_error(reason, image, *others)
    settings: dict[str, Any] = {"fit": "stretch", "resizer": "opencv"}
    if kind == "classify":
        crop = {"fit": "crop", "shortest_side": width, "crop_rounding": "nearest"}
        settings = crop if width == height else {"fit": "stretch"}
    elif kind != "depth" and not is_rtdetr:
        settings |= {"fit": "letterbox", "pad_value": _PAD_VALUE}
    settings |= {"channels": "grey" if image.shape[1] == 1 else "rgb", "dtype": image.dtype}
    return Preprocess(width=width, height=height, std=(255.0,), **settings)


def _remove_nms(network: Network) -> tuple[Network, dict[str, Any]]:
    """Also returns the detection settings that replace it."""
    assert not isinstance(network.content, bytes)
    row_count = network.signature.outputs[0].shape[1:2]
    if not (nms := remove_embedded_nms(network.content.graph)):
        raise ModelError("its non-maximum suppression has an unknown form, so omit nms=True")
    settings = {
        "layout": "yolov8",
        "min_score": nms.min_score,
        "max_overlap": nms.max_overlap,
        "class_agnostic": nms.is_class_agnostic,
        "box_format": "corners" if nms.has_corners else "centre",
        "max_detections": min([MAX_DETECTIONS, *(count for count in row_count if count > 0)]),
    }
    return Network.from_graph(network.content, network.filename), settings


def _select_first_outputs(network: Network, count: int) -> Network:
    outputs = network.signature.outputs[:count]
    if not isinstance(network.content, bytes):
        select_outputs(network.content.graph, [spec.name for spec in outputs], network.filename)
    return network._replace(signature=network.signature._replace(outputs=outputs))
