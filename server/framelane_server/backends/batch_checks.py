"""Batches an image model whose graph has a fixed batch size, if its rewrite passes verification."""

from __future__ import annotations

import functools
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from framelane_server.backends import verification
from framelane_server.backends.preprocess import preprocess_image
from framelane_server.backends.reference import NoReferenceError, ReferenceRuntime
from framelane_server.backends.verification import CaseOutputs
from framelane_server.backends.verification_inputs import DecodedImage, generate_synthetic_images
from framelane_server.common.errors import ModelError
from framelane_server.graphs.dynamic_batch import make_batch_dynamic
from framelane_server.graphs.inspection import get_dimensions
from framelane_server.model import ImageModelInfo, Model

log = logging.getLogger(__name__)

_EXPORT_HINT = (
    "export it with a dynamic batch dimension: dynamic=True in Ultralytics, or dynamic_shapes or "
    "dynamic_axes in torch.onnx.export"
)


def resolve_batch_size(model: Model, cache_dir: Path) -> Model:
    """Returns `model` with a dynamic batch dimension, or else with `batch_sizes` of `(1,)`."""
    info, graph = model.info, model.network
    if isinstance(graph, bytes) or not isinstance(info, ImageModelInfo):
        return model
    fixed_size = get_dimensions(graph.graph.input[0])[0]
    if fixed_size is None or model.batch_sizes == (fixed_size,) == (1,):
        return model
    reference = ReferenceRuntime(model, cache_dir)
    if model.quantised_network is not None or info.preprocess.buckets:
        problem = "it is quantised, or has buckets"
    else:
        rewritten = replace(model, network=make_batch_dynamic(graph))
        runtimes = reference, ReferenceRuntime(rewritten, cache_dir)
        check = functools.partial(_find_difference, rewritten, fixed_size, *runtimes)
        key = f"dynamic batch {rewritten.fingerprint} {info.task.cache_key}"
        if not (problem := reference.cache_result(key, lambda: check().encode()).decode()):
            log.info("%s was exported for batches of %d, and accepts any", info.name, fixed_size)
            return rewritten
    message = f"{info.name} fixes its batch size at {fixed_size}, and {problem}"
    if fixed_size > 1:
        raise ModelError(f"{message}; {_EXPORT_HINT}")
    if model.batch_sizes:
        raise ModelError(f"{message}, so batch_sizes must be [1]; or {_EXPORT_HINT}")
    log.warning("%s, so it runs one image at a time; %s", message, _EXPORT_HINT)
    return replace(model, batch_sizes=(1,))


def _find_difference(
    model: Model, fixed_size: int, original: ReferenceRuntime, rewritten: ReferenceRuntime
) -> str:
    """Compares a batch of different images with what the original graph returns for each."""
    info = model.info
    assert isinstance(info, ImageModelInfo)

    def run_batch(runtime: ReferenceRuntime, images: Sequence[DecodedImage]) -> CaseOutputs:
        inputs = zip(*(preprocess_image(info, image) for image in images), strict=True)
        (outputs,) = runtime.compute_outputs([[np.concatenate(rows) for rows in inputs]])
        if [a.shape for a in outputs] != [(len(images), *s.shape[1:]) for s in info.outputs]:
            raise NoReferenceError("an output has another shape")
        return list(zip(*outputs, strict=True))

    images, count = generate_synthetic_images(), 4 if fixed_size == 3 else 3
    try:
        run_original = functools.partial(run_batch, original)
        expected = verification.run_in_batches(run_original, images[:count], fixed_size)[:count]
        actual = run_batch(rewritten, images[:count])
        with_others = run_batch(rewritten, [images[-1], images[1], *images[4 : count + 2]])
    except NoReferenceError as error:
        log.debug("%s: %s", info.name, error)
        return "its rewrite for other sizes does not run"
    pairs = zip(actual[1], with_others[1], strict=True)
    if not all(np.allclose(first, second, equal_nan=True) for first, second in pairs):
        return "the images of a batch would affect each other"
    engines, ignores_order = {"a batch": actual}, verification.has_selecting_operator(model)
    if not verification.verify_outputs(info, "fp32", engines, expected, "", ignores_order).passed:
        return "its rewrite for other sizes returns other values"
    return ""
