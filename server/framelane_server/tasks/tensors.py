"""Images in, and the network's own tensors out: the task of any model that no other task fits."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framelane_proto.v1 import vision_pb2 as pb
from framelane_server.common.request import InferenceRequest
from framelane_server.common.tensors import TensorSpec
from framelane_server.tasks import base
from framelane_server.tasks.base import LOGITS, RASTER, FloatArray, NamedArrays

_ROWS = "ROWS"  # An output with no columns, whose length is the row count.
_THREADS, _MAX_BLOCKS = 256, 256


@dataclass(frozen=True, kw_only=True)
class TensorsConfig:
    pass


class TensorsTask(base.Task[TensorsConfig]):
    """The tensors can take megabytes, so they travel as a raster, in the layout of `LOGITS`."""

    name = "tensors"
    config_type = TensorsConfig
    protocol_names = ()
    result_type = dict
    accepts_labels = False
    accepts_integer_outputs = True
    raster_spec = TensorSpec(RASTER, "float32", (-1, -1))
    raster_holds_logits = True

    def _select_outputs(self, outputs: Sequence[TensorSpec]) -> tuple[TensorSpec, ...]:
        return tuple(outputs)

    def _count_classes(self) -> int:
        return 0

    def _iterate_outputs(self) -> Iterator[tuple[TensorSpec, int, int]]:
        """Yields each output, and its start and stop in a row, in elements."""
        stop = 0
        for spec in self.signature.outputs:
            start, stop = stop, stop + math.prod(spec.shape[1:])
            yield spec, start, stop

    def _get_result_specs(self, top_k: int) -> Sequence[TensorSpec]:
        return [TensorSpec(_ROWS, "int32", (-1, 0))]

    def postprocess_cpu(
        self, outputs: Sequence[FloatArray], samples: NDArray[np.void], request: InferenceRequest
    ) -> NamedArrays:
        return {_ROWS: np.empty((len(samples), 0), np.int32)}

    def find_valid_rows(self, arrays: NamedArrays) -> NDArray[np.bool_]:
        return np.ones(len(arrays[_ROWS]), bool)

    def measure_rasters(self, samples: NDArray[np.void], arrays: NamedArrays) -> NDArray[np.int64]:
        return np.full(len(samples), 4 * self.logit_count, np.int64)

    def render_raster(
        self, outputs: Sequence[FloatArray], sample: np.void, arrays: NamedArrays
    ) -> NDArray[Any]:
        return np.concatenate([output.ravel() for output in outputs])

    def create_gpu_postprocessor(
        self, max_batch_size: int, allocate: base.Allocate
    ) -> base.GpuRasteriser:
        return _CopyKernels([(start, stop - start) for _, start, stop in self._iterate_outputs()])

    def create_result(self, arrays: Mapping[str, Any]) -> Any:
        logits = arrays[LOGITS]
        return {
            name: logits[:, start:stop].reshape(len(logits), *shape[1:])
            for (name, _, shape), start, stop in self._iterate_outputs()
        }

    def write_prediction(self, row: Mapping[str, bytes], prediction: pb.Prediction) -> None:
        for (name, dtype, shape), start, stop in self._iterate_outputs():
            data = row[RASTER][4 * start : 4 * stop]
            prediction.tensors.add(name=name, dtype=dtype, shape=shape[1:], data=data)

    def write_metadata(self, model: pb.Model) -> None:
        model.task = pb.TASK_TENSORS


class _CopyKernels:
    def __init__(self, ranges: Sequence[tuple[int, int]]) -> None:
        """`ranges` has each output's start and length in a row."""
        self._ranges = ranges

    def __call__(self, *arguments: Any, **keywords: Any) -> None:
        """The only output is the raster."""

    def render_rasters(
        self,
        stream: Any,
        inputs: Sequence[int],
        samples_address: int,
        request: InferenceRequest,
        outputs: Mapping[str, int],
        targets_address: int,
        byte_counts: NDArray[np.int64],
    ) -> None:
        from framelane_server.cuda.kernels import launch_kernel

        for source, (start, length) in zip(inputs, self._ranges, strict=True):
            grid = min(_MAX_BLOCKS, 1 + length // _THREADS), len(byte_counts)
            arguments = source, np.int64(start), np.int64(length), targets_address
            launch_kernel(stream, "copy_rows.cu", "copy_rows", grid, _THREADS, arguments)
