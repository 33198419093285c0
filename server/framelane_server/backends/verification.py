"""Compares a back end's outputs with the reference's before a model is served."""

from __future__ import annotations

import itertools
import json
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray

from framelane_server.backends.reference import NoReferenceError, ReferenceRuntime
from framelane_server.backends.verification_inputs import DecodedImage, generate_synthetic_images
from framelane_server.common.errors import ModelError
from framelane_server.common.tensors import Shape
from framelane_server.graphs.inspection import iterate_nodes
from framelane_server.model import ImageModelInfo, Model, ModelInfo
from framelane_server.tasks.base import Task
from framelane_server.tasks.result_rule import ResultRule

log = logging.getLogger(__name__)

MIN_COSINE = 0.999  # For the worst input.
MIN_CORRELATION = 0.95  # For INT8, on average over the inputs.
# A cosine ignores scale, so an output's norm over all inputs has a relative tolerance too.
_NORM_TOLERANCE, _INT8_NORM_TOLERANCE = 0.05, 0.25
_MIN_NORM = 1e-6  # Smaller outputs are only rounding errors, whose direction is meaningless.
# A rounding error can change which elements these select, or their order.
_SELECTING_OPERATORS = ("TopK", "NonMaxSuppression", "ArgMax", "ArgMin")

EnginePrecision = Literal["fp32", "fp16", "int8"]
# For each image, or each set of input tensors: the network's outputs, in order.
CaseOutputs = Sequence[Sequence[NDArray[Any]]]
_Pair = tuple[NDArray[Any], NDArray[Any]]  # The actual and the expected output for one input.


class VerificationResult(NamedTuple):
    passed: bool
    message: str = ""  # The reason for a failure, or for skipping verification.
    summary: str = ""  # The measurements, if it passed.

    def enforce_result(self, name: str, precision: EnginePrecision) -> None:
        """Logs the result for the model `name`, or raises `ModelError` if it failed."""
        if not self.passed:
            raise ModelError(f"{name} fails verification in {precision.upper()}: {self.message}")
        if self.summary:
            log.info("Verified %s %s", name, self.summary)
        log.info("%s runs in %s", name, precision.upper())
        if self.message:
            log.warning("%s is served unverified: %s", name, self.message)


def require_quantised_graph(model: Model) -> onnx.ModelProto:
    if model.quantised_network is None:
        raise ModelError(
            f"{model.info.name} has precision INT8 but has not been calibrated: run framelane "
            "build on it, with --calibration-images and --output"
        )
    return model.quantised_network


def split_logits(info: ImageModelInfo, rows: NDArray[np.float32]) -> CaseOutputs:
    """Splits `rows`, each the concatenated outputs of one image, into the separate outputs."""
    shapes = [spec.shape[1:] for spec in info.outputs]
    ends = np.cumsum([math.prod(shape) for shape in shapes])[:-1]
    return [
        [part.reshape(shape) for part, shape in zip(np.split(row, ends), shapes, strict=True)]
        for row in rows
    ]


def run_in_batches[Case](
    run_batch: Callable[[Sequence[Case]], CaseOutputs], cases: Sequence[Case], batch_size: int
) -> CaseOutputs:
    """Runs full batches, which cycle through `cases` at least once."""
    starts = range(0, len(cases), batch_size)
    batches = ([cases[(start + row) % len(cases)] for row in range(batch_size)] for start in starts)
    return [outputs for batch in batches for outputs in run_batch(batch)]


def cache_verification(
    model: Model,
    reference: ReferenceRuntime,
    key: str,
    verify: Callable[[], VerificationResult],
    refresh: bool,
) -> VerificationResult:
    """Returns the cached result of `verify`. `key` identifies the runtime and its settings."""
    task = model.info.task.cache_key if isinstance(model.info, ImageModelInfo) else None
    key = json.dumps(["verification", task, model.precision, key])
    cached = reference.cache_result(key, lambda: json.dumps(verify()).encode(), refresh)
    return VerificationResult(*json.loads(cached))


def verify_model(
    model: Model,
    precision: EnginePrecision,
    reference: ReferenceRuntime,
    images: Sequence[DecodedImage],
    shape_sets: Sequence[Sequence[Shape]],
    run_cases: Callable[[Sequence[Any]], Mapping[str, CaseOutputs]],
) -> VerificationResult:
    """Compares a runtime's outputs with the reference's.

    The cases are `images`, or synthetic ones, for an image model, and otherwise synthetic tensors
    in each of `shape_sets`. `run_cases` returns each engine's outputs for the cases.
    """
    info = model.info
    cases: Sequence[Any]
    try:
        if isinstance(info, ImageModelInfo):
            cases = images or generate_synthetic_images()
            expected = reference.compute_image_outputs(images)
        else:
            cases, expected = reference.compute_tensor_outputs(shape_sets)
    except NoReferenceError as error:
        # With "auto", the graph then runs in FP32. An explicit precision is served unverified.
        is_optional = precision == "fp16" and model.precision == "auto"
        return VerificationResult(not is_optional, f"there is no reference, because {error}")
    ignores_order = precision == "fp32" and has_selecting_operator(model)
    actual = run_cases(cases[: len(expected)])
    return verify_outputs(info, precision, actual, expected, reference.name, ignores_order)


def has_selecting_operator(model: Model) -> bool:
    nodes = () if isinstance(model.network, bytes) else iterate_nodes(model.network.graph)
    return any(node.op_type in _SELECTING_OPERATORS for node in nodes)


def verify_outputs(
    info: ModelInfo,
    precision: EnginePrecision,
    engines: Mapping[str, CaseOutputs],
    reference: CaseOutputs,
    reference_name: str,
    ignores_order: bool = False,
) -> VerificationResult:
    """Compares the outputs of `engines`, which cycle through the cases of `reference`.

    The keys of `engines` are descriptions for error messages, such as "batches of 8".
    """
    if isinstance(info, ImageModelInfo) and info.task.result_rule and precision != "int8":
        return _verify_results(info.task, info.task.result_rule, engines, reference, reference_name)
    metric, threshold, tolerance = "lowest cosine", MIN_COSINE, _NORM_TOLERANCE
    if precision == "int8":
        metric, threshold, tolerance = "mean correlation", MIN_CORRELATION, _INT8_NORM_TOLERANCE
    min_score = 1.0
    for engine, outputs in engines.items():
        prefix = f"in {engine}, its output"
        name, score = find_worst_output(info, precision, outputs, reference, ignores_order)
        if math.isnan(score):
            return VerificationResult(False, f"{prefix} {name} is not finite")
        if score < threshold:
            error = f"has a {metric} of {score:.5f} with {reference_name}, below {threshold}"
            return VerificationResult(False, f"{prefix} {name} {error}")
        for name, pairs in _pair_outputs(info, outputs, reference).items():
            actual, expected = map(_compute_norm, zip(*pairs, strict=True))
            if abs(actual - expected) > tolerance * expected + _MIN_NORM:
                error = f"has a norm of {actual:.4g}, and of {expected:.4g} with {reference_name}"
                return VerificationResult(False, f"{prefix} {name} {error}")
        min_score = min(min_score, score)
    inputs = f"{len(reference)} {'images' if isinstance(info, ImageModelInfo) else 'inputs'}"
    summary = f"on {inputs}: the {metric} with {reference_name} is {min_score:.5f}"
    return VerificationResult(True, summary=summary)


def _verify_results(
    task: Task[Any],
    rule: ResultRule,
    engines: Mapping[str, CaseOutputs],
    reference: CaseOutputs,
    reference_name: str,
) -> VerificationResult:
    """Compares the task's results, which values that a caller never sees cannot affect."""
    min_mean, specs = 1.0, task.signature.outputs
    for engine, outputs in engines.items():
        fractions = []
        for case in zip(outputs, itertools.cycle(reference)):
            actual, expected = (
                [a.reshape(spec.shape[1:]) for spec, a in zip(specs, arrays, strict=True)]
                for arrays in case
            )
            for spec, values, expected_values in zip(specs, actual, expected, strict=True):
                if (np.isfinite(values) != np.isfinite(expected_values)).any():
                    message = f"in {engine}, its output {spec.name} is not finite"
                    return VerificationResult(False, message)
            with np.errstate(all="ignore"):
                finite = ([*map(np.nan_to_num, arrays)] for arrays in (actual, expected))
                fractions.append(task.compare_results(*finite))
        for scope, fraction, threshold in (
            ("", float(np.mean(fractions)), rule.min_mean),
            (" of one image", min(fractions), rule.min_each),
        ):
            if not fraction >= threshold:
                error = f"{fraction:.1%} of the {rule.noun}{scope} agree with {reference_name}"
                return VerificationResult(False, f"in {engine}, {error}, below {threshold:.0%}")
        min_mean = min(min_mean, float(np.mean(fractions)))
    agreement = f"{min_mean:.1%} of the {rule.noun} agree with {reference_name}"
    return VerificationResult(True, summary=f"on {len(reference)} images: {agreement}")


def find_worst_output(
    info: ModelInfo,
    precision: EnginePrecision,
    outputs: CaseOutputs,
    reference: CaseOutputs,
    ignores_order: bool = False,
) -> tuple[str, float]:
    """Returns the name and the score of the output that agrees least with `reference`.

    With `ignores_order`, an output also agrees if it does after sorting.
    """
    results = []
    for name, pairs in _pair_outputs(info, outputs, reference).items():
        is_scalar = all(actual.size == expected.size == 1 for actual, expected in pairs)
        centred = precision == "int8" and pairs[0][1].size > 2
        if is_scalar:  # The cosine of one value is only its sign, so all cases form one vector.
            actual, expected = (np.concatenate(a, axis=None) for a in zip(*pairs, strict=True))
            pairs = [(actual, expected)]
        scores = [_measure_agreement(*pair, precision, centred) for pair in pairs]
        if ignores_order and not is_scalar:
            sorted_pairs = ((_sort_rows(a), _sort_rows(b)) for a, b in pairs)
            sorted_scores = [_measure_agreement(*pair, precision, False) for pair in sorted_pairs]
            scores = np.maximum(scores, sorted_scores).tolist()
        results.append((name, float(np.mean(scores) if precision == "int8" else np.min(scores))))
    return results[np.argmin([score for _, score in results])]  # The first NaN, if there is one.


def _sort_rows(output: NDArray[Any]) -> NDArray[np.float64]:
    """Sorts along the longest axis, which holds the selected elements."""
    values = np.atleast_1d(output).astype(np.float64)
    return np.sort(values, int(np.argmax(values.shape)))


def _pair_outputs(
    info: ModelInfo, outputs: CaseOutputs, reference: CaseOutputs
) -> dict[str, list[_Pair]]:
    """Groups the outputs by name. A task splits them, so that large values mask no small errors."""
    names = [spec.name for spec in info.outputs]
    pairs: dict[str, list[_Pair]] = {}
    for case in zip(outputs, itertools.cycle(reference)):
        actual, expected = (dict(zip(names, arrays, strict=True)) for arrays in case)
        if isinstance(info, ImageModelInfo):
            actual, expected = map(info.task.split_verification_outputs, (actual, expected))
        for name in expected:
            pairs.setdefault(name, []).append((actual[name], expected[name]))
    return pairs


def _compute_norm(arrays: Sequence[NDArray[Any]]) -> float:
    return math.hypot(*(np.linalg.norm(a[np.isfinite(a)].astype(np.float64)) for a in arrays))


def _measure_agreement(
    actual: NDArray[Any], expected: NDArray[Any], precision: EnginePrecision, centred: bool
) -> float:
    """Returns a cosine for floats, and for other types 1 if they are equal."""
    if actual.shape != expected.shape:
        return 0.0
    if expected.dtype.kind != "f":
        # Two FP32 runtimes can round a few of many values to different integers.
        equal_fraction = float(np.mean(actual == expected)) if expected.size else 1.0
        return equal_fraction if precision == "fp32" else float(equal_fraction == 1)
    # Infinity or NaN can be correct, as in a masked logit, if both runtimes return it.
    matches = (np.isinf(expected) & (actual == expected)) | (np.isnan(actual) & np.isnan(expected))
    actual, expected = actual[~matches], expected[~matches]
    if np.all(abs(actual) < _MIN_NORM) and np.all(abs(expected) < _MIN_NORM):
        return 1.0
    if centred:
        # Logits often share a large offset, with which even a constant output has a high cosine.
        with np.errstate(all="ignore"):
            actual, expected = actual - actual.mean(), expected - expected.mean()
    return compute_min_cosine(actual.reshape(1, -1), expected.reshape(1, -1))


def compute_min_cosine(actual: NDArray[Any], expected: NDArray[Any]) -> float:
    """Returns the lowest cosine between corresponding rows, or NaN if any value is not finite."""
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    if not (np.isfinite(actual).all() and np.isfinite(expected).all()):
        return math.nan
    norms = np.linalg.norm(actual, axis=1) * np.linalg.norm(expected, axis=1)
    cosines = (actual * expected).sum(axis=1) / np.maximum(norms, np.finfo(float).tiny)
    return float(np.where((actual == expected).all(axis=1), 1, cosines).min())
