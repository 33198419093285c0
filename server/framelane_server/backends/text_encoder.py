"""Runs a zero-shot model's text tower. It runs on the CPU, since its results are cached."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framelane_server.backends import onnx_runtime
from framelane_server.backends.thread_lane import InferRequest
from framelane_server.common.errors import InvalidInputError, ModelError, quote_text
from framelane_server.common.tensors import format_tensor_specs
from framelane_server.graphs.inspection import get_signature
from framelane_server.model import ImageModelInfo, Model
from framelane_server.scheduling.text_embeddings import TextEmbeddingCache
from framelane_server.tasks.zero_shot import ZeroShotTask

_FIELDS_BY_INPUT = {"input_ids": "ids", "attention_mask": "attention_mask"}


class OnnxTextEncoder:
    """A `TextEncoder`."""

    def __init__(self, model: Model, size: int, gpu: int | None) -> None:
        """Raises `ModelError` unless the text tower returns embeddings of `size`."""
        import tokenizers

        name, self._gpu = f"the text tower of {model.info.name}", gpu
        if model.text_tower is None:
            raise ModelError(f"{name} is missing")
        graph, tokenizer_json = model.text_tower
        self._inputs, outputs = get_signature(graph.graph)
        shapes = {spec.name: spec.shape for spec in self._inputs}
        shape = shapes.get("input_ids", ())
        if not (
            len(shape) == 2
            and shape[0] < 0 < shape[1]
            and all(shapes[key] == shape and key in _FIELDS_BY_INPUT for key in shapes)
            and len(outputs) == 1
        ):
            raise ModelError(
                f"{name} must take input_ids and perhaps attention_mask, with a dynamic batch and "
                f"a fixed length, and have one output; it has "
                f"{format_tensor_specs(*self._inputs, *outputs)}"
            )
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(tokenizer_json)
        except Exception as error:  # The library raises no narrower type.
            raise ModelError(f"the tokenizer of {model.info.name} is invalid: {error}") from error
        if not self._tokenizer.padding:
            raise ModelError(
                f"the tokenizer of {model.info.name} has no padding token: call enable_padding "
                "with the pad_id that the model was trained with, and save it again"
            )
        self._length = shape[1]
        self._tokenizer.enable_padding(**self._tokenizer.padding | {"length": self._length})
        self._tokenizer.no_truncation()
        self._tokenizer.encode_special_tokens = True  # A caller's "<|endoftext|>" is only text.
        self._request = _create_infer_request(name, graph)
        try:
            actual_shape = self.embed_texts(["a", "b"]).shape
        except (InvalidInputError, ModelError) as error:
            raise ModelError(f"{name} cannot embed a text: {error}") from error
        if actual_shape != (2, size):
            raise ModelError(
                f"{name} returns {list(actual_shape)} for two texts, but the image embeddings "
                f"have the size {size}: export both towers with their projections"
            )

    def embed_texts(self, texts: Sequence[str]) -> NDArray[np.float32]:
        encodings = [self._tokenizer.encode(text) for text in texts]
        for text, encoding in zip(texts, encodings, strict=True):
            if len(encoding) > self._length:
                raise InvalidInputError(
                    f"the text {quote_text(text)} has {len(encoding)} tokens; "
                    f"the model's limit is {self._length}"
                )
        inputs = [
            np.array([getattr(each, _FIELDS_BY_INPUT[name]) for each in encodings], dtype)
            for name, dtype, _ in self._inputs
        ]
        embeddings = np.array(self._request.run(inputs)[0], np.float32)
        if not np.isfinite(embeddings).all():
            raise InvalidInputError("the model's output for a text is NaN or infinite")
        return embeddings

    def copy_to_device(self, matrix: NDArray[np.float32]) -> Any:
        if self._gpu is None:
            return matrix
        import cupy as cp

        with cp.cuda.Device(self._gpu):
            array = cp.asarray(matrix)
            cp.cuda.get_current_stream().synchronize()
        return array


def load_text_embeddings(model: Model, gpu: int | None) -> TextEmbeddingCache | None:
    """Loads a zero-shot model's text tower, and embeds its own labels. Blocks."""
    info = model.info
    if not (isinstance(info, ImageModelInfo) and isinstance(task := info.task, ZeroShotTask)):
        return None
    encoder = OnnxTextEncoder(model, task.size, gpu)
    try:
        return TextEmbeddingCache(encoder, task.config)
    except InvalidInputError as error:
        raise ModelError(f"{info.name}: in zero_shot.candidate_labels, {error}") from error


def _create_infer_request(name: str, graph: Any) -> InferRequest:
    if onnx_runtime.is_installed():
        return onnx_runtime.OnnxRuntimeNetwork(name, graph)
    from framelane_server.backends.cpu.network import OpenVinoNetwork  # Slow to import.

    return OpenVinoNetwork(name, graph).create_infer_request()
