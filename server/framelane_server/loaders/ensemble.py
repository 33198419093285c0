"""Loads an ensemble: a model directory whose model.toml names other models as its steps."""

from __future__ import annotations

import functools
import graphlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple, NoReturn

from msgspec import Meta

from framelane_server.common.errors import InvalidInputError, ModelError
from framelane_server.common.tensors import Shape, TensorSpec
from framelane_server.loaders.model_config import (
    SETTINGS_FILE,
    Table,
    VersionPolicy,
    find_nearest_name,
    format_value,
    read_model_toml,
)
from framelane_server.loaders.sources import ModelSource
from framelane_server.model import ImageModelInfo, ModelInfo, OutputColumn
from framelane_server.tasks.base import LOGITS
from framelane_server.tasks.ensemble import CROPS_TRUNCATED, PARENT, EnsembleTask, Step
from framelane_server.tasks.ensemble_config import CHILD_KEYS, StepConfig

MAX_STEPS = 64

_StepTables = Annotated[
    list[dict[str, Any]],
    Meta(min_length=1, max_length=MAX_STEPS, title=f"from 1 to {MAX_STEPS} [[steps]] tables"),
]


class ModelReference(NamedTuple):
    name: str
    version: int | None  # None for the latest.


@dataclass(frozen=True, kw_only=True)
class EnsembleInfo(ImageModelInfo):
    """Its preprocessing, labels and tile defaults are those of its first step."""

    task: EnsembleTask

    def count_rows(self, shapes: Sequence[Shape]) -> NoReturn:
        raise InvalidInputError(f"{self.name} is an ensemble, which takes images and no tensors")

    @functools.cached_property
    def output_columns(self) -> dict[str, OutputColumn]:
        """Each name is also the column's source: `STEP.OUTPUT`, or `CROPS_TRUNCATED`."""
        specs = []
        for step in self.task.steps:
            assert isinstance(step.model, ImageModelInfo)
            if step.config.parent:
                specs.append(TensorSpec(f"{step.name}.{PARENT}", "int32", (-1, 2)))
            ranked_outputs = "CLASSES", "SCORES", "BOXES", "KEYPOINTS", "ORIENTED_BOXES"
            for name, (spec, source, _) in step.model.output_columns.items():
                shape = spec.shape
                if step.default_request.top_k and source in ranked_outputs:  # `top_k` varies.
                    shape = -1, -1, *shape[2:]
                if source != LOGITS:
                    specs.append(TensorSpec(f"{step.name}.{name}", spec.dtype, shape))
        specs.append(TensorSpec(CROPS_TRUNCATED, "bool", (-1, 1)))
        return {spec.name: OutputColumn(spec, spec.name) for spec in specs}


def list_step_models(source: ModelSource) -> tuple[ModelReference, ...] | None:
    """Returns None unless `source` is an ensemble, and nothing for one that is invalid. Blocks."""
    try:
        if (table := _read_ensemble_toml(source)) is None:
            return None
    except (ModelError, OSError):  # The loader for networks reports these.
        return None
    try:
        return tuple(ModelReference(step.model, step.version) for step in _read_steps(table))
    except ModelError:
        return ()


def load_ensemble(source: ModelSource, models: Mapping[str, ModelInfo]) -> EnsembleInfo:
    """`models` has the loaded models by key. Raises a `ModelError`, as `load_model` does."""
    try:
        configs, keys = _read_steps(_read_ensemble_toml(source) or Table({}, "")), source.step_keys
        if not keys or len(keys) != len(configs):
            raise ModelError(f"{SETTINGS_FILE} changed during the load")
        steps = [
            _bind_step(config, models.get(key)) for config, key in zip(configs, keys, strict=True)
        ]
        for step in steps:
            _check_parent(step, steps)
            _check_decoding(step, steps[0])
    except (ModelError, OSError) as error:
        raise ModelError(f"{source.location}: {' '.join(str(error).split())}") from error
    return create_ensemble_info(source.name, source.version, source.generation, steps)


def create_ensemble_info(
    name: str, version: int, generation: int, steps: Sequence[Step]
) -> EnsembleInfo:
    task, first = EnsembleTask(steps), steps[0]
    overlap = first.config.tile_overlap
    return EnsembleInfo(
        name=name,
        version=version,
        generation=generation,
        inputs=(TensorSpec("IMAGE", "bytes", (-1, 1)),),
        outputs=(),
        preprocess=task.preprocess,
        task=task,
        labels=task.labels,
        tile_size=first.default_request.tile_size or 0,
        tile_overlap=first.model.tile_overlap if overlap is None else overlap,
    )


def _read_ensemble_toml(source: ModelSource) -> Table | None:
    for directory in (source.network_path, Path(source.location)):
        if (path := directory / SETTINGS_FILE).is_file():
            table = read_model_toml(path)
            return table if table.get("task") == EnsembleTask.name else None
    return None


def _read_steps(table: Table) -> list[StepConfig]:
    """Returns the steps in their order in the file, except that each follows its parent."""
    table.check_keys(["format", "task", "versions", "steps"], "a setting of an ensemble")
    table.read_value("versions", VersionPolicy, 1)
    steps: dict[str, StepConfig] = {}
    for index, values in enumerate(table.read_value("steps", _StepTables)):
        step_table = Table(values, f"{table.prefix}steps[{index}].")
        step = step_table.read_dataclass(StepConfig)
        if step.parent is None:
            step_table.reject_keys(CHILD_KEYS, f"needs a parent, and the step {step.name} has none")
        elif step.reuse_seconds and step.parent != next(iter(steps), None):
            step_table.reject_keys(["reuse_seconds"], "needs the first step as the parent")
        if steps.setdefault(step.name, step) is not step:
            raise step_table.create_value_error("name", "unique")
    parents = {name: [] if step.parent is None else [step.parent] for name, step in steps.items()}
    for name, step in steps.items():
        if step.parent is not None and step.parent not in steps:
            raise ModelError(
                f"the step {name} has the unknown parent {format_value(step.parent)}; "
                f"the steps are: {', '.join(steps)}"
            )
    try:
        ordered = [steps[name] for name in graphlib.TopologicalSorter(parents).static_order()]
    except graphlib.CycleError as error:
        raise ModelError(f"the steps form a cycle: {' -> '.join(error.args[1])}") from None
    if (first := next(iter(steps.values()))).parent is not None:
        raise ModelError(f"the first step, {first.name}, cannot have a parent")
    return ordered


def _bind_step(config: StepConfig, model: ModelInfo | None) -> Step:
    if model is None or model.name != config.model:
        raise ModelError(f"the step {config.name} needs {config.model}, which is not loaded")
    if not isinstance(model, ImageModelInfo):
        raise ModelError(f"the step {config.name} names {model.name}, which takes no images")
    try:
        return Step(config, model)
    except InvalidInputError as error:
        raise ModelError(f"the step {config.name}, with {model.name}: {error}") from None


def _check_parent(step: Step, steps: Sequence[Step]) -> None:
    parent = next((each for each in steps if each.name == step.config.parent), None)
    if parent is None:
        return
    if parent.task.name != "detection":
        raise ModelError(
            f"the parent of the step {step.name} must be a detector, and the task of "
            f"{parent.name} ({parent.config.model}) is {parent.task.name}"
        )
    for label in step.config.parent_labels or ():
        if label not in parent.task.labels:
            raise ModelError(
                f"the step {step.name} has {format_value(label)} in parent_labels, which is not a "
                f"label of {parent.config.model}; the nearest is "
                + format_value(find_nearest_name(label, parent.task.labels))
            )


def _check_decoding(step: Step, first: Step) -> None:
    for key in ("white_level", "background"):
        if getattr(step.task.preprocess, key) != getattr(first.task.preprocess, key):
            raise ModelError(
                f"the steps share one decoded image, so {first.config.model} and "
                f"{step.config.model} must have the same preprocess.{key}"
            )
