"""Named tensors: validates a caller's inputs, and assembles an image model's outputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from framelane_server.common.errors import InvalidInputError, quote_text
from framelane_server.common.tensors import Shape, TensorSpec
from framelane_server.frames.layout import Buffer, MemoryRange
from framelane_server.frames.preprocess import pack_tensor_sample
from framelane_server.frontend.submitter import BufferLayout, PreparedInput, compute_buffer_layout
from framelane_server.ipc.shared_memory import RegisteredMemory
from framelane_server.model import ImageModelInfo, ModelInfo, OutputColumn
from framelane_server.scheduling.jobs import TensorRef
from framelane_server.tasks.base import LOGITS

GetMemory = Callable[[str], RegisteredMemory]


class TensorInput(NamedTuple):
    name: str
    dtype: str  # NumPy's name for it.
    shape: Shape
    data: Buffer


def select_output_columns(model: ImageModelInfo, names: Sequence[str]) -> list[OutputColumn]:
    """Without `names`, selects the outputs that the model renames, or else those of its task."""
    columns = model.output_columns
    if not names:
        renamed = [c for name, c in columns.items() if name in model.tensor_names.values()]
        return renamed or [column for column in columns.values() if column.source != LOGITS]
    _check_names("output", names, list(columns))
    return [columns[name] for name in names]


def estimate_row_bytes(model: ModelInfo, output_names: Sequence[str]) -> int:
    """Validates a tensor model's `output_names`, and sums their static dimensions' sizes."""
    _check_names("output", output_names, [spec.name for spec in model.outputs])
    return sum(
        np.dtype(spec.dtype).itemsize * abs(math.prod(spec.shape))
        for spec in model.outputs
        if spec.name in output_names
    )


def check_inputs(model: ModelInfo, inputs: Sequence[TensorInput]) -> tuple[list[TensorInput], int]:
    """Returns `inputs` in the model's order, and their batch size."""
    _check_names("input", [tensor.name for tensor in inputs], [s.name for s in model.inputs])
    by_name = {tensor.name: tensor for tensor in inputs}
    for spec in model.inputs[: 1 if isinstance(model, ImageModelInfo) else None]:
        if spec.name not in by_name:  # An image model's mask is optional.
            raise InvalidInputError(f"the input {spec.name} is missing")
    ordered = [_check_input(s, by_name[s.name]) for s in model.inputs if s.name in by_name]
    return ordered, model.count_rows([tensor.shape for tensor in ordered])


def prepare_tensor_input(
    inputs: Sequence[TensorInput], row_count: int, get_memory: GetMemory
) -> PreparedInput:
    offsets, on_gpu, prepared = _lay_out_tensors(inputs, [t.data for t in inputs], get_memory)
    tensors = map(TensorRef, [tensor.shape for tensor in inputs], offsets, on_gpu)
    return prepared._replace(tensors=tuple(tensors), row_count=row_count)


def prepare_image_inputs(
    model: ImageModelInfo, inputs: Sequence[TensorInput], row_count: int, get_memory: GetMemory
) -> list[PreparedInput]:
    """Makes each row a frame, so that batches can divide the rows."""
    frames = []
    for row in range(row_count):
        buffers = [_slice_row(tensor.data, row, row_count) for tensor in inputs]
        offsets, on_gpu, prepared = _lay_out_tensors(inputs, buffers, get_memory)
        if any(on_gpu) and not all(on_gpu):
            raise InvalidInputError("an image and its mask must both be in GPU memory, or neither")
        sample = pack_tensor_sample(model.preprocess, offsets[0], next(iter(offsets[1:]), None))
        frames.append(prepared._replace(samples=sample))
    return frames


def _check_names(kind: str, names: Sequence[str], valid_names: Sequence[str]) -> None:
    for index, name in enumerate(names):
        if name not in valid_names:
            raise InvalidInputError(
                f"the model has no {kind} {quote_text(name)}; it has: {', '.join(valid_names)}"
            )
        if name in names[:index]:
            raise InvalidInputError(f"the {kind} {name} is given twice")


def _check_input(spec: TensorSpec, tensor: TensorInput) -> TensorInput:
    spec.validate_input(tensor.dtype, tensor.shape)
    expected_bytes = math.prod(tensor.shape) * np.dtype(spec.dtype).itemsize
    if tensor.data.nbytes != expected_bytes:
        raise InvalidInputError(
            f"the input {spec.name}, {spec.dtype} {list(tensor.shape)}, "
            f"takes {expected_bytes} bytes, not {tensor.data.nbytes}"
        )
    return tensor


def _lay_out_tensors(
    inputs: Sequence[TensorInput], buffers: Sequence[Buffer], get_memory: GetMemory
) -> BufferLayout:
    layout = compute_buffer_layout(buffers, get_memory)
    for tensor, offset in zip(inputs, layout.offsets, strict=True):
        if offset % (size := np.dtype(tensor.dtype).itemsize):
            raise InvalidInputError(
                f"the input {tensor.name} must start at a multiple of {size} bytes in GPU memory"
            )
    return layout


def _slice_row(data: Buffer, row: int, row_count: int) -> Buffer:
    size = data.nbytes // row_count
    if isinstance(data, MemoryRange):
        return MemoryRange(data.name, data.offset + row * size, size)
    return data[row * size : (row + 1) * size]
