"""Runs a network on the verification images, so that its task can check the output values.

Shapes do not tell logits from probabilities, or pixel coordinates from grid offsets.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from framelane_server.backends.batch_checks import resolve_batch_size
from framelane_server.backends.preprocess import preprocess_image
from framelane_server.backends.reference import NoReferenceError, ReferenceRuntime
from framelane_server.backends.verification import CaseOutputs
from framelane_server.backends.verification_inputs import generate_synthetic_images
from framelane_server.common.errors import ModelError
from framelane_server.model import ImageModelInfo, Model
from framelane_server.tasks.base import find_producer, is_unit_range

_PROBE_GAIN = 32
_AFFINE_OPERATORS = ("Gemm", "MatMul", "Conv", "Add")


def resolve_outputs(model: Model, cache_dir: Path) -> Model:
    """Returns `model` with a task that fits its graph's output values, or raises `ModelError`.

    A graph with a fixed batch size is rewritten first.
    """
    model = resolve_batch_size(model, cache_dir)
    info, graph = model.info, model.network
    if not (isinstance(info, ImageModelInfo) and info.task.checks_values) or isinstance(
        graph, bytes
    ):
        return model
    reference = ReferenceRuntime(model, cache_dir)

    def check() -> bytes:
        try:
            outputs = reference.compute_image_outputs()
            conflict = _find_conflict(
                info, outputs, lambda: _is_bounded(info, graph, reference, outputs)
            )
        except NoReferenceError:  # Verification reports the reason.
            return b""
        return conflict.encode()

    if conflict := reference.cache_result(f"output check {info.task.cache_key}", check).decode():
        task = info.task.resolve_conflict(conflict, info.name)
        return replace(model, info=replace(info, task=task))
    return model


def check_plan_outputs(info: ImageModelInfo, outputs: CaseOutputs) -> None:
    """Raises `ModelError` if a TensorRT plan's `outputs` for some images contradict its task."""
    if info.task.checks_values and (conflict := _find_conflict(info, outputs, lambda: False)):
        raise ModelError(f"{info.name}: {conflict}")


def _find_conflict(
    info: ImageModelInfo, outputs: CaseOutputs, is_bounded: Callable[[], bool]
) -> str:
    arrays = [np.stack(rows).astype(np.float64) for rows in zip(*outputs, strict=True)]
    return info.task.find_conflict(arrays, is_bounded)


def _is_bounded(
    info: ImageModelInfo, graph: onnx.ModelProto, reference: ReferenceRuntime, outputs: CaseOutputs
) -> bool:
    """Recognises a sigmoid in any form: its values stay in 0 to 1 even for extreme inputs."""
    values = np.stack([each[0] for each in outputs])
    # The logits of an affine layer can be that small for every input if its own are normalised.
    is_affine = find_producer(graph.graph, info.outputs[0].name) in _AFFINE_OPERATORS
    if is_affine or not (is_unit_range(values) and (values > 0).any()):
        return False
    image, *masks = preprocess_image(info, generate_synthetic_images()[0])
    if image.dtype == np.uint8:
        extremes = [np.full_like(image, 0), np.full_like(image, 255)]
    else:
        extremes = [image * _PROBE_GAIN, image * -_PROBE_GAIN]
    probed = reference.compute_outputs([[extreme, *masks] for extreme in extremes])
    return all(is_unit_range(each[0]) for each in probed)
