"""The reference outputs of a graph: ONNX Runtime's on the CPU, or else `onnx.reference`'s."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import io
import itertools
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from framelane_server.backends import onnx_runtime, verification_inputs
from framelane_server.backends.preprocess import preprocess_image
from framelane_server.backends.verification_inputs import DecodedImage, generate_synthetic_images
from framelane_server.common.cache import FileCache
from framelane_server.common.errors import ModelError, StartupError
from framelane_server.common.tensors import Shape
from framelane_server.model import ImageModelInfo, Model

Arrays = Sequence[NDArray[Any]]

_REVISION = 2  # Increases when the verification inputs or rules change.
_EVALUATOR_NAME = "onnx.reference"
_MAX_EVALUATOR_CASES = 2  # `onnx.reference` takes seconds for one run of ResNet-50.


class NoReferenceError(ModelError):
    """No reference runtime can run the graph on the verification inputs."""


class ReferenceRuntime:
    """Computes one model's reference outputs, and caches them and the results derived from them."""

    def __init__(self, model: Model, cache_dir: Path) -> None:
        self._model = model
        self._cache = FileCache(cache_dir / "verification")
        self.name = "ONNX Runtime" if onnx_runtime.is_installed() else _EVALUATOR_NAME
        info = model.info
        settings = dataclasses.asdict(info.preprocess) if isinstance(info, ImageModelInfo) else None
        # The fields of `Preprocess` are model.toml keys, so their names are stable.
        self._key_prefix = json.dumps(
            [_REVISION, self.name, model.fingerprint, settings],
            sort_keys=True,
            default=lambda array: hashlib.sha256(array.tobytes()).hexdigest(),
        )

    def compute_outputs(self, cases: Iterable[Arrays]) -> list[Arrays]:
        """Returns the outputs for each set of inputs in `cases`, or for only the first few.

        Raises `NoReferenceError` if the graph cannot run on them.
        """
        run_graph = self._runner  # This can change `name`.
        limit = _MAX_EVALUATOR_CASES if self.name == _EVALUATOR_NAME else None
        try:
            return [run_graph(case) for case in itertools.islice(cases, limit)]
        except Exception as error:  # `onnx.reference` raises many types.
            raise NoReferenceError(
                f"{self.name} fails on the verification inputs: {error}"
            ) from None

    def compute_image_outputs(self, images: Sequence[DecodedImage] = ()) -> list[Arrays]:
        """Returns each image's outputs, unbatched. Those of the default images are cached."""
        info = self._model.info
        assert isinstance(info, ImageModelInfo)
        if images:
            outputs = self.compute_outputs(preprocess_image(info, image) for image in images)
            return [[output[0] for output in case] for case in outputs]

        def serialise_outputs() -> bytes:
            outputs = self.compute_image_outputs(generate_synthetic_images())
            np.savez(file := io.BytesIO(), *itertools.chain(*outputs))
            return file.getvalue()

        arrays = np.load(io.BytesIO(self.cache_result("outputs", serialise_outputs))).values()
        return list(itertools.batched(arrays, len(info.outputs)))

    def compute_tensor_outputs(
        self, shape_sets: Sequence[Sequence[Shape]]
    ) -> tuple[list[Arrays], list[Arrays]]:
        """Returns synthetic inputs in each of `shape_sets`, and their outputs."""
        cases: list[Arrays] = []
        for shapes in shape_sets:
            cases += verification_inputs.generate_synthetic_tensors(self._model.info, shapes)
        try:
            outputs = self.compute_outputs(cases)
        except NoReferenceError:
            cases = list(map(verification_inputs.replace_integers, cases))
            outputs = self.compute_outputs(cases)
        return cases[: len(outputs)], outputs

    def cache_result(self, key: str, compute: Callable[[], bytes], refresh: bool = False) -> bytes:
        """Returns what `compute` returned for this graph, preprocessing and `key`.

        With `refresh`, it calls `compute` again and replaces the cached result.
        """
        key = json.dumps([self._key_prefix, key])
        result = cached = self._cache.read_entry(key)
        if result is None or refresh:
            result = compute()
            if result != cached:
                with contextlib.suppress(StartupError):  # A read-only cache costs only time.
                    self._cache.write_entry(key, result)
        return result

    @functools.cached_property
    def _runner(self) -> Callable[[Arrays], Arrays]:
        name, graph = self._model.info.name, self._model.network
        assert isinstance(graph, onnx.ModelProto)
        reason = ""
        if onnx_runtime.is_installed():
            try:
                return onnx_runtime.OnnxRuntimeNetwork(name, graph).run
            except ModelError as error:
                reason = str(error)
        from onnx.reference import ReferenceEvaluator

        try:
            evaluator = ReferenceEvaluator(graph)
        except Exception as error:
            first_line = str(error).partition("\n")[0][:200]
            reason = reason or f"onnx.reference cannot run {name}: {first_line}"
            raise NoReferenceError(reason) from None
        self.name = _EVALUATOR_NAME

        def run_evaluator(inputs: Arrays) -> Arrays:
            feeds = dict(zip(evaluator.input_names, inputs, strict=True))
            # An integer division by zero is an error in ONNX Runtime, and 0 in NumPy.
            has_zeros = any(array.dtype.kind in "iu" and not array.all() for array in inputs)
            with np.errstate(all="ignore", divide="raise" if has_zeros else None):
                return [np.array(output) for output in evaluator.run(None, feeds)]

        return run_evaluator
