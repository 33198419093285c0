"""Launches the kernels of detect.cu for one lane."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, get_args

import numpy as np
from numpy.typing import NDArray

from framelane_server.common.request import InferenceRequest
from framelane_server.cuda.kernels import launch_kernel
from framelane_server.tasks.base import Allocate
from framelane_server.tasks.detection_layouts import Activation, BoxFormat, Columns

if TYPE_CHECKING:
    from framelane_server.tasks.detection import DetectionTask

# As in detect.cu.
_BLOCK_THREADS, _SELECT_THREADS, _WRITE_THREADS = 256, 512, 1024
CANDIDATE_BYTES, STATUS_BYTES = 32, 8
_EMPTY_MASK_BLOCKS, _MAX_MASK_BLOCKS = 32, 1024  # For each sample.
_COLUMN_NAMES = "boxes", "scores", "objectness", "classes", "extras"
_COLUMNS_FIELDS = "output", "start", "size", "sample_stride", "row_stride", "column_stride"
_INTEGER_FIELDS = (
    *("row_count", "candidate_count", "label_count", "max_detections", "activation"),
    *("box_format", "is_fractional", "is_oriented", "is_class_agnostic", "keypoint_size"),
    *("is_relative_to_image", "input_width", "input_height", "mask_width", "mask_height"),
    "is_stretched",
)
HEAD_DTYPE = np.dtype(
    [
        ("outputs", "u8", 4),
        *((name, "i4", len(_COLUMNS_FIELDS)) for name in _COLUMN_NAMES),
        *((name, "i4") for name in _INTEGER_FIELDS),
        ("max_overlap", "f4"),
    ],
    align=True,
)
_OUTPUT_NAMES = "CLASSES", "SCORES", "BOXES", "KEYPOINTS", "ORIENTED_BOXES"


class DetectionKernels:
    """A `GpuRasteriser`."""

    def __init__(self, task: DetectionTask, max_batch_size: int, allocate: Allocate) -> None:
        self._config, self._candidate_count = task.config, task.head.candidate_count
        self._suppresses_rotated = task.config.oriented and task.head.max_overlap < math.inf
        self._head = _pack_head(task)
        self._inputs: Sequence[int] = ()
        self._candidates = allocate(max_batch_size * self._candidate_count * CANDIDATE_BYTES)
        self._selected = allocate(max_batch_size * task.config.max_detections * CANDIDATE_BYTES)
        self._statuses = allocate(max_batch_size * STATUS_BYTES)

    def __call__(
        self,
        stream: Any,
        inputs: Sequence[int],
        samples_address: int,
        row_count: int,
        request: InferenceRequest,
        outputs: Mapping[str, int],
    ) -> None:
        if inputs != self._inputs:
            self._head["outputs"][0, : len(inputs)] = self._inputs = list(inputs)
        shared = self._head, samples_address, self._statuses.ptr
        candidates, selected = self._candidates.ptr, self._selected.ptr

        def launch(name: str, block_count: int, thread_count: int, *arguments: Any) -> None:
            grid = block_count, row_count
            launch_kernel(stream, "detect.cu", name, grid, thread_count, shared + arguments)

        self._statuses.memset_async(0, row_count * STATUS_BYTES, stream)
        blocks = -(-self._candidate_count // _BLOCK_THREADS)
        launch("find_boxes", blocks, _BLOCK_THREADS, candidates, np.float32(request.min_score))
        if self._suppresses_rotated:
            launch("suppress_rotated_boxes", blocks, _BLOCK_THREADS, candidates)
        top_k = np.int32(request.top_k)
        limit = np.int32(self._config.max_detections) if self._config.masks else top_k
        launch("select_boxes", 1, _SELECT_THREADS, candidates, selected, limit)
        if self._config.masks:
            launch("drop_empty_masks", _EMPTY_MASK_BLOCKS, _BLOCK_THREADS, selected)
        addresses = (outputs.get(name, 0) for name in _OUTPUT_NAMES)
        launch("write_detections", 1, _WRITE_THREADS, selected, top_k, *addresses)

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
        block_count = min(int(byte_counts.max()) // _BLOCK_THREADS + 1, _MAX_MASK_BLOCKS)
        arguments = self._head, samples_address, self._statuses.ptr, self._selected.ptr
        grid = block_count, len(byte_counts)
        launch_kernel(
            stream, "detect.cu", "render_masks", grid, _BLOCK_THREADS, (*arguments, targets_address)
        )


def _pack_head(task: DetectionTask) -> NDArray[np.void]:
    """Returns an array of one `struct Head`, which CuPy passes to a kernel by value."""
    head, config, outputs = task.head, task.config, task.signature.outputs

    def describe_columns(columns: Columns) -> tuple[int, ...]:
        size = math.prod(outputs[columns.output].shape[1:])
        strides = (1, head.row_count) if head.is_transposed else (size // head.row_count, 1)
        return *columns, size, *strides

    mask_height, mask_width = outputs[1].shape[2:] if config.masks else (0, 0)
    values = {
        **{name: describe_columns(getattr(head, name)) for name in _COLUMN_NAMES},
        "row_count": head.row_count,
        "candidate_count": head.candidate_count,
        "label_count": len(task.labels),
        "max_detections": config.max_detections,
        "activation": get_args(Activation).index(head.activation),
        "box_format": get_args(BoxFormat).index(head.box_format),
        "is_fractional": head.is_fractional,
        "is_oriented": config.oriented,
        "is_class_agnostic": config.class_agnostic,
        "keypoint_size": config.keypoint_shape[1] if config.keypoint_shape else 0,
        "is_relative_to_image": task.is_relative_to_image,
        "input_width": task.preprocess.width,
        "input_height": task.preprocess.height,
        "mask_width": mask_width,
        "mask_height": mask_height,
        "is_stretched": task.preprocess.fit == "stretch",
        "max_overlap": head.max_overlap,
    }
    record = np.zeros(1, HEAD_DTYPE)
    for name, value in values.items():
        record[name] = value
    return record
