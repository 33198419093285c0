"""Loads and writes a model directory: `model.toml`, a network, and the files that it names."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from framelane_server.common.errors import ModelError
from framelane_server.common.tensors import format_tensor_specs
from framelane_server.graphs.inspection import bind_inputs, compute_weights_checksum, get_signature
from framelane_server.graphs.reader import read_graph, select_outputs
from framelane_server.loaders.config_tables import (
    list_unused_keys,
    read_build_settings,
    read_constant_inputs,
    read_preprocess,
)
from framelane_server.loaders.model_config import (
    FORMAT_VERSION,
    MAX_BATCH_SIZE,
    SETTINGS_FILE,
    ModelToml,
    Table,
    format_value,
    read_labels,
    read_model_toml,
)
from framelane_server.loaders.network import (
    GRAPH_FILE,
    PLAN_FILE,
    QUANTISED_FILE,
    SOURCE_PROPERTY,
    Network,
    PlanSignatureReader,
    create_tensor_model_info,
    find_network,
    get_image_inputs,
    prepare_image_network,
    read_network,
)
from framelane_server.loaders.text_tower import read_text_tower, write_text_tower
from framelane_server.model import BuildSettings, ImageModelInfo, Model, ModelInfo
from framelane_server.tasks import TASKS

_TASKS_BY_KEY = {
    **{name: [name] for name in TASKS},
    **{key: [*TASKS] for key in ("preprocess", "tensor_names")},
    **{key: ["tensors"] for key in ("max_batch_size", "output_labels")},
    **{key: ["detection", "segmentation"] for key in ("tile_size", "tile_overlap")},
    "labels": [name for name, task_type in TASKS.items() if task_type.accepts_labels],
}
_TEMPLATE = """
# The network is served as a tensor model. Its inputs are {inputs},
# and its outputs are {outputs}.
#
# To send it images, replace the settings above with those below and fill in each blank from the
# code that trained it. A wrong value causes wrong results and no error, so nothing is guessed.
# docs/reference/model-toml.md describes every key.
#
# format = {format}
# task =              # "classification", "detection", "segmentation", "tensors" and so on
# labels =            # "labels.txt", with a line for each class. An embedding has none.
#
# [preprocess]
# fit =               # "stretch", "letterbox", or "crop" with shortest_side = 256 or the like
# interpolation =     # "bilinear", "bicubic" or "nearest"
# resizer =           # "pillow", as in torchvision, or "opencv"
# channels =          # "rgb", "bgr" or "grey"
# mean =              # The network gets (pixel - mean) / std, with pixels from 0 to 255, so
# std =               # multiply torchvision's by 255. For 0 to 1, mean = 0 and std = 255.
"""


def load_model_directory(
    name: str, config_path: Path, directory: Path, read_signature: PlanSignatureReader
) -> Model:
    """Loads the network in `directory`. Other files are relative to `config_path`."""
    table = read_model_toml(config_path)
    config = _read_top_level(table)
    path = find_network(directory) or directory / GRAPH_FILE
    network = read_network(path, read_signature, config.outputs)
    if constants := table.read_table("constant_inputs", {}):
        if isinstance(network.content, bytes):
            raise table.create_error(
                "constant_inputs", "cannot change a plan that is already built"
            )
        bind_inputs(
            network.content.graph, read_constant_inputs(constants, network.signature.inputs)
        )
        network = Network.from_graph(network.content, network.filename)
    build_table, is_plan = table.read_table("build", {}), isinstance(network.content, bytes)
    if is_plan:
        table.reject_keys(["precision"], "cannot change a plan that is already built")
    batch_sizes = tuple(sorted(set(config.batch_sizes)))

    if config.task == "tensors" and "preprocess" not in table:
        table.reject_keys(["tensor_names"], "applies to an image model, which has [preprocess]")
        if batch_sizes and batch_sizes[-1] != config.max_batch_size:
            reason = f"must end at max_batch_size, {config.max_batch_size}"
            raise table.create_error("batch_sizes", reason)
        files = table.read_table("output_labels", {})
        files.check_keys([spec.name for spec in network.signature.outputs], "an output")
        labels = {key: read_labels(files.read_path(key, config_path.parent)) for key in files}
        info = create_tensor_model_info(name, network, config.max_batch_size, labels)
    else:
        reason = "applies when task is tensors: an image model has batch_sizes"
        build_table.reject_keys(["profiles"], reason)
        table.reject_keys(["max_batch_size", "output_labels"], "does not apply with [preprocess]")
        info, fixed_size = _load_image_info(name, config.task, table, config_path.parent, network)
        tiling: dict[str, Any] = {
            "tile_size": config.tile_size,
            "tile_overlap": config.tile_overlap,
        }
        info = dataclasses.replace(info, **tiling)
        if fixed_size and is_plan:  # `resolve_batch_size` rewrites a graph.
            if batch_sizes not in ((), (fixed_size,)):
                expected = f"[{fixed_size}], the fixed batch size of {network.filename}"
                raise table.create_value_error("batch_sizes", expected)
            batch_sizes = (fixed_size,)
    is_int8 = config.precision == "int8"
    return Model(
        info=info,
        network=network.content,
        precision=config.precision or ("fp32" if is_plan or config.task == "tensors" else "auto"),
        quantised_network=_read_quantised_graph(directory, info, network) if is_int8 else None,
        batch_sizes=batch_sizes or None,
        lanes=config.lanes,
        queue_delay_seconds=config.queue_delay_ms / 1000,
        build=read_build_settings(build_table, info.inputs, is_plan),
        text_tower=read_text_tower(directory) if config.task == "zero_shot" else None,
    )


def _read_top_level(table: Table) -> ModelToml:
    if table.get("task") == "ensemble":
        raise ModelError(
            "an ensemble has no network: only framelane serve runs it, with its steps' models"
        )
    if "steps" in table:
        raise table.create_error("steps", 'needs task = "ensemble"')
    config = table.read_dataclass(
        ModelToml, other_keys=[*_TASKS_BY_KEY, "build", "constant_inputs"]
    )
    if config.task not in TASKS:
        raise table.create_value_error("task", " or ".join(map(format_value, [*TASKS, "ensemble"])))
    for key, tasks in _TASKS_BY_KEY.items():
        if config.task not in tasks:
            reason = f"applies when task is {' or '.join(tasks)}, and task is {config.task}"
            table.reject_keys([key], reason)
    if len(set(config.outputs)) < len(config.outputs):
        raise table.create_value_error("outputs", "free of duplicates")
    if max(config.batch_sizes, default=0) > MAX_BATCH_SIZE:
        raise table.create_value_error("batch_sizes", f"at most {MAX_BATCH_SIZE}")
    return config


def _load_image_info(
    name: str, task_name: str, table: Table, directory: Path, network: Network
) -> tuple[ModelInfo, int | None]:
    """Prepares `network` for the task. Also returns its batch size, if that is fixed."""
    task_type, image = TASKS[task_name], get_image_inputs(network)[0]
    preprocess = read_preprocess(table.read_table("preprocess"), image, directory)
    signature, fixed_batch_size = prepare_image_network(
        network, preprocess, task_type.accepts_integer_outputs, accepts_fixed_batch=True
    )
    config = table.read_table(task_name, {}).read_dataclass(task_type.config_type)
    labels = read_labels(table.read_path("labels", directory)) if "labels" in table else ()
    graph = None if isinstance(network.content, bytes) else network.content.graph
    task = task_type(config, signature, preprocess, labels).validate_graph(
        graph, "outputs" in table
    )
    if task.requires_labels and "labels" not in table:
        raise table.create_error("labels", "is missing: their count confirms the output layout")
    if "labels" in table and task.class_count not in (None, len(labels)):
        raise ModelError(
            f"{table['labels']} has {len(labels)} labels, but {network.filename} has "
            f"{task.class_count} classes{task.label_count_hint}"
        )
    if graph:
        select_outputs(graph, [spec.name for spec in task.signature.outputs], network.filename)

    names = table.read_table("tensor_names", {})
    names.check_keys(["IMAGE", *task.protocol_names], f"a tensor of {task_name}")
    output_names = [names.get(key, key) for key in task.protocol_names]
    for key, value in names.items():
        if not names.read_value(key, str) or (key != "IMAGE" and output_names.count(value) > 1):
            raise names.create_value_error(key, "a name that no other output has")
    return ImageModelInfo.from_task(name, task, tensor_names=dict(names)), fixed_batch_size


def _read_quantised_graph(
    directory: Path, info: ModelInfo, network: Network
) -> onnx.ModelProto | None:
    """Returns None until `framelane build` has written the file. The back ends report that."""
    path = directory / QUANTISED_FILE
    if not path.is_file():
        return None
    graph = read_graph(path, [spec.name for spec in info.outputs])
    if isinstance(info, ImageModelInfo):
        prepare_image_network(Network.from_graph(graph, path.name), info.preprocess, True)
    assert not isinstance(network.content, bytes)
    actual, expected = get_signature(graph.graph), get_signature(network.content.graph)
    hint = "delete it, and quantise again with framelane build"
    # A quantiser may infer output dimensions that are dynamic in the original.
    if actual.inputs != expected.inputs or (
        isinstance(info, ImageModelInfo) and actual != expected
    ):
        raise ModelError(
            f"{path.name} has {format_tensor_specs(*actual.inputs, *actual.outputs)}, but "
            f"{GRAPH_FILE} has {format_tensor_specs(*expected.inputs, *expected.outputs)}: {hint}"
        )
    # Verification cannot detect this: further training may change less than INT8 does.
    checksums = {entry.value for entry in graph.metadata_props if entry.key == SOURCE_PROPERTY}
    if checksums - {compute_weights_checksum(network.content.graph)}:
        raise ModelError(f"{path.name} was made from other weights than {GRAPH_FILE}'s: {hint}")
    return graph


def write_model_directory(model: Model, directory: Path) -> None:
    """Writes `model` so that it loads back unchanged. `directory` must exist and be empty."""
    info, network = model.info, model.network
    if isinstance(network, bytes):
        (directory / PLAN_FILE).write_bytes(network)
    else:
        (directory / GRAPH_FILE).write_bytes(network.SerializeToString())
    if model.quantised_network is not None:
        (directory / QUANTISED_FILE).write_bytes(model.quantised_network.SerializeToString())
    if model.text_tower:
        write_text_tower(model.text_tower, directory)

    settings = {
        "format": FORMAT_VERSION,
        "task": "tensors",
        "outputs": [spec.name for spec in info.outputs],
        "precision": None if isinstance(network, bytes) else model.precision,
        "batch_sizes": model.batch_sizes,
        "lanes": model.lanes,
        "queue_delay_ms": 1000 * model.queue_delay_seconds or None,
        "max_batch_size": info.max_batch_size or None,
        # Output names are arbitrary text, so the file names use their indices.
        "output_labels": {
            output: _write_labels(directory / f"labels-{index}.txt", labels)
            for index, (output, labels) in enumerate(info.output_labels.items(), start=1)
        },
        **(_write_image_files(info, directory) if isinstance(info, ImageModelInfo) else {}),
        "build": _format_build_settings(model.build),
    }
    import tomlkit  # Serving does not need it.

    text = tomlkit.dumps(_drop_empty_values(settings)) + _format_template(info)
    (directory / SETTINGS_FILE).write_text(text, encoding="utf-8")


def _write_image_files(info: ImageModelInfo, directory: Path) -> dict[str, Any]:
    """Writes the labels and the mean image, and returns the image model's settings."""
    labels = list(info.labels)
    if labels and not labels[-1].strip():  # A blank last line would not count as a class.
        labels[-1] = str(len(labels) - 1)
    preprocess = dataclasses.asdict(info.preprocess)
    preprocess |= dict.fromkeys(list_unused_keys(info.preprocess))
    if info.preprocess.mean_image is not None:
        np.save(directory / "mean.npy", info.preprocess.mean_image)
        preprocess |= {"mean": None, "mean_image": "mean.npy"}
    return {
        "task": info.task.name,
        "labels": _write_labels(directory / "labels.txt", labels) if labels else None,
        "tile_size": info.tile_size or None,
        "tile_overlap": info.tile_overlap,
        info.task.name: _drop_empty_values(vars(info.task.config)),
        "preprocess": _drop_empty_values(preprocess),
        "tensor_names": dict(info.tensor_names),
    }


def _write_labels(path: Path, labels: Sequence[str]) -> str:
    lines = (label.replace("\r", " ").replace("\n", " ") + "\n" for label in labels)
    path.write_text("".join(lines), encoding="utf-8", errors="replace")
    return path.name


def _drop_empty_values(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value not in (None, {}, [])}


def _format_build_settings(build: BuildSettings) -> dict[str, Any]:
    settings = {
        field.name: value
        for field in dataclasses.fields(build)
        if (value := getattr(build, field.name)) is not field.default
    }
    settings["profiles"] = [
        {name: shapes._asdict() for name, shapes in profile.items()} for profile in build.profiles
    ]
    return _drop_empty_values(settings)


def _format_template(info: ModelInfo) -> str:
    """Returns commented-out image settings, if a tensor model's input may be an image."""
    images = [spec for spec in info.inputs if len(spec.shape) == 4]
    if isinstance(info, ImageModelInfo) or len(images) != 1:
        return ""
    # Escaped, so that a tensor's name cannot end the comment.
    inputs, outputs = (
        ascii(format_tensor_specs(*specs))[1:-1] for specs in (info.inputs, info.outputs)
    )
    text = _TEMPLATE.format(inputs=inputs, outputs=outputs, format=FORMAT_VERSION)
    return text + ("# width =\n# height =\n" if -1 in images[0].shape[1:] else "")
