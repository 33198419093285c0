"""Embedding: one output, pooled to a vector."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from framelane_proto.v1 import vision_pb2 as pb
from framelane_server.common.request import InferenceRequest, group_rows
from framelane_server.common.tensors import TensorSpec, format_tensor_specs
from framelane_server.tasks import base
from framelane_server.tasks.base import FloatArray, NamedArrays

_RANK_BY_POOLING = {"none": 2, "first": 3, "mean": 3, "spatial_mean": 4}
_BLOCK_THREADS = 256  # As in embed.cu.


@dataclass(frozen=True, kw_only=True)
class EmbeddingConfig:
    pooling: Literal["none", "first", "mean", "spatial_mean"] = "none"
    """`"none"` reads `(N, size)`. `"first"` and `"mean"` pool the tokens of `(N, tokens, size)`.
    `"spatial_mean"` averages `(N, size, H, W)` over `H` and `W`."""
    normalise: bool = False
    """Scales the embedding to length 1, unless a request sets its own `normalise`."""


class Embeddings(NamedTuple):
    embeddings: Any  # float32 (rows, size).
    logits: Any  # The network's output, float32 (rows, values), or None.


class EmbeddingTask(base.Task[EmbeddingConfig]):
    name = "embedding"
    config_type = EmbeddingConfig
    protocol_names = ("EMBEDDING",)
    result_type = Embeddings
    accepts_labels = False
    has_row_options = True

    @property
    def size(self) -> int:
        return self.signature.outputs[0].shape[1 if self.config.pooling == "spatial_mean" else -1]

    def _count_classes(self) -> int:
        (output,) = self.signature.outputs
        if _RANK_BY_POOLING[self.config.pooling] != len(output.shape):
            valid = [f'"{name}"' for name, n in _RANK_BY_POOLING.items() if n == len(output.shape)]
            problem = f"must be {' or '.join(valid)} for" if valid else "has no value that fits"
            raise self._create_error("pooling", f"{problem} {format_tensor_specs(output)}")
        return 0

    def resolve_request(self, request: InferenceRequest) -> InferenceRequest:
        base.reject_candidate_labels(request)
        return request

    def _is_normalised(self, request: InferenceRequest) -> bool:
        return self.config.normalise if request.normalise is None else request.normalise

    def _get_result_specs(self, top_k: int) -> Sequence[TensorSpec]:
        return [TensorSpec("EMBEDDING", "float32", (-1, self.size))]

    def postprocess_cpu(
        self, outputs: Sequence[FloatArray], samples: NDArray[np.void], request: InferenceRequest
    ) -> NamedArrays:
        pooling = self.config.pooling
        # The squares of large float32 values would overflow.
        values = (outputs[0][:, 0] if pooling == "first" else outputs[0]).astype(np.float64)
        if pooling in ("mean", "spatial_mean"):
            values = values.mean(axis=1 if pooling == "mean" else (2, 3))
        for is_normalised, rows in group_rows(request, len(values), self._is_normalised):
            if is_normalised:
                norms = np.linalg.norm(values[rows], axis=1, keepdims=True)
                values[rows] /= np.maximum(norms, 1e-12)
        return {"EMBEDDING": values.astype(np.float32)}

    def create_gpu_postprocessor(
        self, max_batch_size: int, allocate: base.Allocate
    ) -> base.GpuPostprocessor:
        from framelane_server.cuda.kernels import launch_kernel

        size, row_length = self.size, math.prod(self.signature.outputs[0].shape[1:])
        workspace, term_count = allocate(max_batch_size * size * 4), row_length // size
        # The number of terms in each mean, their stride, and the stride between the means.
        strides = {"mean": (term_count, size, 1), "spatial_mean": (term_count, 1, term_count)}
        pooling = strides.get(self.config.pooling, (1, 0, 1))
        constants = [*map(np.int32, (row_length, size, *pooling))]

        def launch(
            stream: Any,
            inputs: Sequence[int],
            samples_address: int,
            row_count: int,
            request: InferenceRequest,
            outputs: Mapping[str, int],
        ) -> None:
            for is_normalised, rows in group_rows(request, row_count, self._is_normalised):
                source = inputs[0] + 4 * rows.start * row_length
                target = outputs["EMBEDDING"] + 4 * rows.start * size
                arguments = source, *constants, np.int32(is_normalised), workspace.ptr, target
                grid = (rows.stop - rows.start,)
                launch_kernel(stream, "embed.cu", "embed", grid, _BLOCK_THREADS, arguments)

        return launch

    def find_valid_rows(self, arrays: NamedArrays) -> NDArray[np.bool_]:
        return np.asarray(np.isfinite(arrays["EMBEDDING"]).all(axis=1))

    def write_prediction(self, row: Mapping[str, bytes], prediction: pb.Prediction) -> None:
        prediction.embedding = row["EMBEDDING"]

    def write_metadata(self, model: pb.Model) -> None:
        model.task, model.embedding_size = pb.TASK_EMBEDDING, self.size
