"""Zero-shot classification: an image's embedding, scored against those of candidate labels.

The network is the image tower. scheduling/zero_shot.py embeds the labels before a job is queued.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from msgspec import Meta
from msgspec.structs import astuple, replace
from numpy.typing import NDArray

from framelane import MAX_TOP_K
from framelane_proto.v1 import vision_pb2 as pb
from framelane_server.common.errors import InvalidInputError, ModelError
from framelane_server.common.request import MAX_TEXTS, InferenceRequest, copy_texts, group_rows
from framelane_server.common.tensors import TensorSpec, format_tensor_specs
from framelane_server.tasks import base, classification
from framelane_server.tasks.base import FloatArray, NamedArrays
from framelane_server.tasks.embedding import EmbeddingConfig, EmbeddingTask

_WARPS = 8
_Finite = Annotated[float, Meta(ge=-sys.float_info.max, le=sys.float_info.max)]


@dataclass(frozen=True, kw_only=True)
class ZeroShotConfig:
    activation: Literal["softmax", "sigmoid"]
    """CLIP's scores are a softmax over the labels, and SigLIP's a sigmoid for each."""
    logit_scale: Annotated[float, Meta(gt=0, le=1e6, title="above 0, and at most 1000000")]
    """The factor on the cosine similarity: the exponential of the checkpoint's `logit_scale`."""
    logit_bias: _Finite = 0.0
    """Added after that factor."""
    template: str = "This is a photo of {}."
    """The text that is embedded for a label, which replaces `{}`."""
    candidate_labels: Annotated[tuple[str, ...], Meta(title="a list of strings")] = ()
    """The labels of a request that has none. Without any, it gets the image's embedding."""


class ZeroShotOutputs(NamedTuple):
    embeddings: Any  # float32 (rows, size).
    classes: Any  # int32 (rows, top_k): indices of the labels, best first. Empty without labels.
    scores: Any  # float32 (rows, top_k).
    logits: Any  # The network's output, float32 (rows, size), or None.


@dataclass(frozen=True, eq=False)
class LabelEmbeddings:
    label_count: int
    matrix: Any  # float32 (labels, size), each of length 1: CuPy's array on a GPU, or NumPy's.


class LabelledRequest(InferenceRequest, frozen=True, kw_only=True):
    """A request whose labels have been embedded. It never leaves its process."""

    label_embeddings: LabelEmbeddings


def attach_embeddings(request: InferenceRequest, embeddings: LabelEmbeddings) -> LabelledRequest:
    return LabelledRequest(*astuple(request), label_embeddings=embeddings)


def _get_embeddings(request: InferenceRequest) -> LabelEmbeddings | None:
    return request.label_embeddings if isinstance(request, LabelledRequest) else None


class ZeroShotTask(base.Task[ZeroShotConfig]):
    name = "zero_shot"
    config_type = ZeroShotConfig
    protocol_names = ("CLASSES", "SCORES", "EMBEDDING")
    result_type = ZeroShotOutputs
    accepts_labels = False
    has_row_options = True

    @property
    def size(self) -> int:
        return self.signature.outputs[0].shape[1]

    @property
    def max_top_k(self) -> int:
        return MAX_TOP_K

    @functools.cached_property
    def _embedding_task(self) -> EmbeddingTask:
        return EmbeddingTask(EmbeddingConfig(normalise=True), self.signature, self.preprocess, ())

    def _count_classes(self) -> int:
        if len((output := self.signature.outputs[0]).shape) != 2:
            specs = format_tensor_specs(output)
            raise ModelError(f"an image tower must return (batch, size), not {specs}")
        if self.config.template.count("{}") != 1:
            raise self._create_error("template", "must contain {} once, for the label")
        try:
            _check_labels(copy_texts(self.config.candidate_labels, "candidate_labels"))
        except InvalidInputError as error:
            raise ModelError(f"in [zero_shot], {error}") from None
        return 0

    def get_labels(self, request: InferenceRequest) -> tuple[str, ...]:
        return request.candidate_labels or self.config.candidate_labels

    def resolve_options(self, top_k: int, min_score: float | None) -> tuple[int, float]:
        return classification.resolve_top_k(top_k, min_score), 0.0

    def resolve_request(self, request: InferenceRequest) -> InferenceRequest:
        _check_labels(request.candidate_labels)
        return replace(request, top_k=min(request.top_k, len(self.get_labels(request))))

    def _get_result_specs(self, top_k: int) -> Sequence[TensorSpec]:
        embedding = TensorSpec("EMBEDDING", "float32", (-1, self.size))
        return embedding, *classification.get_class_specs(top_k)

    def postprocess_cpu(
        self, outputs: Sequence[FloatArray], samples: NDArray[np.void], request: InferenceRequest
    ) -> NamedArrays:
        config, shape = self.config, (len(samples), request.top_k)
        classes, scores = np.zeros(shape, np.int32), np.zeros(shape, np.float32)
        embed = functools.partial(self._embedding_task.postprocess_cpu, outputs, samples)
        images = embed(InferenceRequest())["EMBEDDING"]
        for labels, rows in group_rows(request, len(samples), _get_embeddings):
            if labels:
                # A matrix product would start BLAS's threads, which spin beside the network's.
                similarities = np.einsum("is,ls->il", images[rows], labels.matrix)
                logits = config.logit_scale * similarities + config.logit_bias
                count = min(request.top_k, labels.label_count)
                best = classification.select_top_k(logits, count, config.activation)
                classes[rows, :count], scores[rows, :count] = best
        return embed(request) | {"CLASSES": classes, "SCORES": scores}

    def create_gpu_postprocessor(
        self, max_batch_size: int, allocate: base.Allocate
    ) -> base.GpuPostprocessor:
        from framelane_server.cuda.kernels import launch_kernel

        embed = self._embedding_task.create_gpu_postprocessor(max_batch_size, allocate)
        logits, config = allocate(4 * max_batch_size * MAX_TEXTS), self.config
        constants = np.float32(config.logit_scale), np.float32(config.logit_bias)

        def launch(
            stream: Any,
            inputs: Sequence[int],
            samples_address: int,
            row_count: int,
            request: InferenceRequest,
            outputs: Mapping[str, int],
        ) -> None:
            embed(stream, inputs, samples_address, row_count, request, outputs)
            if not (top_k := request.top_k):
                return
            # Rows without labels run too, so that the lane's warm-up compiles the kernels.
            for labels, rows in group_rows(request, row_count, _get_embeddings):
                matrix, count = (labels.matrix.data.ptr, labels.label_count) if labels else (0, 0)
                column_count, run_length = max(count, top_k), rows.stop - rows.start
                sizes = map(np.int32, (self.size, count, column_count))
                images = inputs[0] + 4 * rows.start * self.size
                arguments = images, matrix, *sizes, *constants, logits.ptr
                grid = -(-column_count // _WARPS), run_length
                launch_kernel(
                    stream, "score_labels.cu", "score_labels", grid, 32 * _WARPS, arguments
                )
                offset, shape = 4 * rows.start * top_k, (run_length, column_count)
                results = outputs["CLASSES"] + offset, outputs["SCORES"] + offset
                classification.launch_top_k(
                    stream, logits.ptr, shape, top_k, config.activation, *results
                )

        return launch

    def find_valid_rows(self, arrays: NamedArrays) -> NDArray[np.bool_]:
        return self._embedding_task.find_valid_rows(arrays)

    def filter_outputs(self, arrays: NamedArrays, request: InferenceRequest) -> NamedArrays:
        return arrays | {name: arrays[name][:, : request.top_k] for name in ("CLASSES", "SCORES")}

    def get_writer(self, request: InferenceRequest) -> base.PredictionWriter:
        """With labels, a prediction has the embedding only if the request sets `normalise`."""
        if not (labels := self.get_labels(request)):
            return self.write_prediction

        def write_prediction(row: Mapping[str, bytes], prediction: pb.Prediction) -> None:
            classes = memoryview(row["CLASSES"]).cast("i")
            scores = memoryview(row["SCORES"]).cast("f")
            # Callers' labels are unbounded in number, so they bypass the cache of encoded labels.
            for index, score in zip(classes, scores, strict=True):
                prediction.classes.add(index=index, label=labels[index], score=score)
            if request.normalise is not None:
                self.write_prediction(row, prediction)

        return write_prediction

    def write_prediction(self, row: Mapping[str, bytes], prediction: pb.Prediction) -> None:
        prediction.embedding = row["EMBEDDING"]

    def write_metadata(self, model: pb.Model) -> None:
        model.task, model.embedding_size = pb.TASK_ZERO_SHOT, self.size
        model.class_count = len(self.config.candidate_labels)


def _check_labels(labels: Sequence[str]) -> None:
    if not all(map(str.strip, labels)):
        raise InvalidInputError("an entry of candidate_labels is blank")
