"""Assembles the results of an image model's jobs as named tensors."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framelane_server.common.errors import InvalidInputError
from framelane_server.common.request import InferenceRequest
from framelane_server.model import ImageModelInfo, OutputColumn
from framelane_server.tasks.base import LOGITS, RASTER, NamedArrays, Task, split_rows
from framelane_server.tasks.ensemble import CROPS_TRUNCATED, PARENT, EnsembleTask, decode_row


def gather_outputs(
    task: Task[Any],
    request: InferenceRequest,
    columns: Sequence[OutputColumn],
    results: Sequence[Mapping[str, Any]],
    max_bytes: int,
) -> NamedArrays:
    """Stacks `results`, each of one row. No padded tensor may exceed `max_bytes`."""
    if isinstance(task, EnsembleTask):
        return _gather_step_outputs(task, request, columns, results, max_bytes)
    tensors: NamedArrays = {}
    row_sizes = task.get_row_sizes(request)
    for (name, dtype, (_, *shape)), source, start in columns:
        if source == RASTER and task.raster_holds_logits:
            count = math.prod(shape)
            rasters = [np.frombuffer(r[RASTER][0], dtype, count, 4 * start) for r in results]
            tensors[name] = np.stack(rasters).reshape(len(results), *shape)
            continue
        if source == RASTER:
            rasters = [
                np.frombuffer(row[RASTER], dtype).reshape(task.get_raster_shape(row))
                for result in results
                for row in split_rows(result)
            ]
            tensors[name] = _stack_padded(name, rasters, max_bytes)
            continue
        if source not in row_sizes:
            raise InvalidInputError(f"the output {name} does not apply to the request's options")
        size = row_sizes[source]
        rows = np.frombuffer(join_rows(task, results, source, dtype, size), dtype)
        if source == LOGITS:
            rows = rows.reshape(len(results), -1)[:, start : start + math.prod(shape)].copy()
        else:
            shape[0] = size // 4 // math.prod(shape[1:])  # The request may have another `top_k`.
        tensors[name] = rows.reshape(len(results), *shape)
    return tensors


def join_rows(
    task: Task[Any], results: Sequence[Mapping[str, Any]], source: str, dtype: str, row_bytes: int
) -> bytes:
    """Joins the output `source` of each of `results`, padded to `row_bytes`."""
    parts = [result[source] for result in results]
    if len(data := b"".join(parts)) < row_bytes * len(parts):
        padding = np.array(task.padding_values.get(source, 0), dtype).tobytes()
        return b"".join([part + padding * ((row_bytes - len(part)) // 4) for part in parts])
    return data


def _gather_step_outputs(
    task: EnsembleTask,
    request: InferenceRequest,
    columns: Sequence[OutputColumn],
    results: Sequence[Mapping[str, Any]],
    max_bytes: int,
) -> NamedArrays:
    """A step's tensors have a row for each of its crops, in all the images."""
    images = [decode_row(row[RASTER]) for result in results for row in split_rows(result)]
    tensors = {
        spec.name: np.zeros([max(0, n) for n in spec.shape], spec.dtype) for spec, *_ in columns
    }
    found: NamedArrays = {CROPS_TRUNCATED: np.array([[each.crops_truncated] for each in images])}
    first_rows: dict[str, list[int]] = {}  # By step: the index of each image's first row.
    for step, step_request in zip(task.steps, task.create_step_requests(request), strict=True):
        rows: list[Mapping[str, Any]] = []
        parents, first_rows[step.name] = [], []
        for index, image in enumerate(images):
            first_rows[step.name].append(len(rows))
            if outputs := image.steps.get(step.name):
                rows += split_rows(outputs.outputs)
                if step.config.parent:
                    offsets = np.array([first_rows[step.config.parent][index], 0], np.int32)
                    parents.append(
                        np.frombuffer(outputs.parents, np.int32).reshape(-1, 2) + offsets
                    )
        if not rows:
            continue
        if parents:
            found[f"{step.name}.{PARENT}"] = np.concatenate(parents)
        assert isinstance(step.model, ImageModelInfo)
        step_columns = step.model.output_columns.items()
        selected = [column for name, column in step_columns if f"{step.name}.{name}" in tensors]
        # Each is a result of one row, whose raster is a list.
        rows = [{**row, RASTER: [row[RASTER]]} if RASTER in row else row for row in rows]
        arrays = gather_outputs(step.task, step_request, selected, rows, max_bytes)
        found |= {f"{step.name}.{name}": array for name, array in arrays.items()}
    return {name: found.get(name, empty) for name, empty in tensors.items()}


def _stack_padded(name: str, arrays: Sequence[NDArray[Any]], max_bytes: int) -> NDArray[Any]:
    """Pads each of `arrays` with zeros, at the end of each axis, to the largest."""
    if len(arrays) == 1:
        return arrays[0][None]
    shape = len(arrays), *map(max, zip(*(array.shape for array in arrays), strict=True))
    if (byte_count := math.prod(shape) * arrays[0].itemsize) > max_bytes:
        raise InvalidInputError(
            f"{name} takes {byte_count} bytes once its rows are padded to the shape {list(shape)}; "
            f"the limit is {max_bytes}: send images of different shapes in separate requests"
        )
    stacked = np.zeros(shape, arrays[0].dtype)
    for target, array in zip(stacked, arrays, strict=True):
        target[tuple(map(slice, array.shape))] = array
    return stacked
