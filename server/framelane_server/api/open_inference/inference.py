"""Runs one `ModelInferRequest`, from gRPC or REST."""

from __future__ import annotations

import asyncio
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from framelane import MAX_TOP_K
from framelane_proto.inference import inference_pb2 as pb
from framelane_server.api.open_inference import codec
from framelane_server.api.open_inference.metadata import find_model
from framelane_server.api.parsing import MessageBytes, PayloadViews
from framelane_server.common.errors import InvalidInputError, quote_text
from framelane_server.common.request import InferenceRequest
from framelane_server.common.tensors import Shape
from framelane_server.frames.layout import Buffer, FrameSource, MemoryRange
from framelane_server.frontend.call import CallContext
from framelane_server.frontend.service import InferenceService
from framelane_server.frontend.tensor_inputs import TensorInput
from framelane_server.model import ImageModelInfo, ModelInfo
from framelane_server.tasks.base import LOGITS, NamedArrays

_MAX_CLASSES = 1 << 20  # In one output.
_MAX_INLINE_ELEMENTS = 4096  # Sorting a larger output on the event loop would delay other calls.
_DATATYPES = {np.dtype(each.dtype): key for key, each in codec.DATATYPES.items() if key != "BF16"}


class ParsedInferRequest(NamedTuple):
    request: pb.ModelInferRequest
    raw_inputs: Sequence[bytes | memoryview]  # Replaces the request's `raw_input_contents`.
    byte_count: int


def parse_infer_request(data: MessageBytes) -> ParsedInferRequest:
    """Parses a request without copying its large tensors out of `data`."""
    payloads = PayloadViews(data, pb.ModelInferRequest.DESCRIPTOR, nested=False)
    request = pb.ModelInferRequest.FromString(payloads.stripped_message)
    return ParsedInferRequest(request, payloads.get_views(request.raw_input_contents), len(data))


async def run_inference(
    service: InferenceService, parsed: ParsedInferRequest, context: CallContext
) -> pb.ModelInferResponse:
    message, raw_inputs, _ = parsed
    if request_id := message.id:
        context.request_id = request_id
    model = find_model(service, message.model_name, message.model_version)
    tensors, output_messages = message.inputs, message.outputs
    codec.check_entry_count(tensors, "inputs")
    codec.check_entry_count(output_messages, "outputs")
    requested = {each.name: codec.parse_output_options(each.parameters) for each in output_messages}
    options = codec.parse_request_options(message.parameters)
    names = list(requested)
    for name, output in requested.items():
        if output.memory_range:
            service.control.check_shared_memory_allowed()
        elif output.class_count and (pair := get_top_k_output_names(model)) and name == pair[0]:
            options.setdefault("top_k", min(output.class_count, MAX_TOP_K))
            names = list(dict.fromkeys([*names, pair[1]]))
    request = service.create_request(context, model, **options)

    buffers = _get_buffers(tensors, raw_inputs)
    if not (
        isinstance(model, ImageModelInfo)
        and len(tensors) == 1
        and _is_file_input(model, tensor := tensors[0])
    ):
        inputs = [_create_input(*pair) for pair in zip(tensors, buffers, strict=True)]
        outputs = await service.infer_tensors(context, model, request, inputs, names)
    elif isinstance(data := buffers[0], MemoryRange):
        with service.retain_model(model):
            # The reservation accounts for the copy while it is being made.
            admission, size = service.admission, data.nbytes
            reservation = admission.admit_request(context, model.name, request.priority, 0, size)
            try:
                data = memoryview(await service.control.read_memory(data))
                files = _split_files(service, tensor, data)
            finally:
                admission.release(reservation)
            outputs = await service.infer_images(context, model, request, files, names)
    else:
        files = _split_files(service, tensor, data)
        outputs = await service.infer_images(context, model, request, files, names)

    response = pb.ModelInferResponse(
        model_name=model.name, model_version=str(model.version), id=request_id
    )
    for name in requested or outputs:
        output, array = requested.get(name, codec.DEFAULT_OUTPUT_OPTIONS), outputs[name]
        if class_count := output.class_count:
            encode = functools.partial(
                _encode_classification, model, request, outputs, name, class_count
            )
            is_large = array.size > _MAX_INLINE_ELEMENTS
            shape, contents = await asyncio.to_thread(encode) if is_large else encode()
            datatype = "BYTES"
        else:
            datatype, shape, contents = _DATATYPES[array.dtype], array.shape, array.tobytes()
            if output.memory_range:
                await service.control.write_memory(output.memory_range, contents)
                contents = b""
        response.outputs.add(name=name, datatype=datatype, shape=shape)
        response.raw_output_contents.append(contents)
    return response


def get_top_k_output_names(model: ModelInfo) -> tuple[str, str] | None:
    """Returns the model's names for its scores and their classes, if it has them."""
    if not isinstance(model, ImageModelInfo) or "SCORES" not in model.task.protocol_names:
        return None
    return model.get_tensor_name("SCORES"), model.get_tensor_name("CLASSES")


def _encode_classification(
    model: ModelInfo, request: InferenceRequest, outputs: NamedArrays, name: str, count: int
) -> tuple[Shape, bytes]:
    """Encodes the `count` largest values of an output as Triton's `value:index[:label]`."""
    values = outputs[name]
    if values.dtype.kind not in "iuf":
        raise InvalidInputError(f"{name} is {values.dtype}, so it has no classification")
    is_batched = isinstance(model, ImageModelInfo) or model.max_batch_size > 0
    rows = values.reshape(len(values) if is_batched else 1, -1 if values.size else 0)
    shape = (len(rows), min(count, rows.shape[1]))[not is_batched :]
    if (total := math.prod(shape)) > _MAX_CLASSES:
        raise InvalidInputError(f"{name} would have {total} classes; the limit is {_MAX_CLASSES}")
    if (top_names := get_top_k_output_names(model)) and name == top_names[0]:
        top_values, indices = rows[:, :count], outputs[top_names[1]][:, :count]
    else:
        # Inversion reverses the order of any integer type, whereas negation can overflow.
        keys = -rows if rows.dtype.kind == "f" else ~rows
        indices = np.argsort(keys, axis=1, kind="stable")[:, :count]
        top_values = np.take_along_axis(rows, indices, axis=1)
    labels, entries = _get_labels(model, request, name), []
    for value, index in zip(top_values.ravel().tolist(), indices.ravel().tolist(), strict=True):
        text = f"{value:f}:{index}" if isinstance(value, float) else f"{value}:{index}"
        if 0 <= index < len(labels) and labels[index]:
            text += f":{labels[index]}"
        entries.append(text.encode())
    return shape, codec.pack_elements(entries)


def _get_labels(model: ModelInfo, request: InferenceRequest, output_name: str) -> Sequence[str]:
    if not isinstance(model, ImageModelInfo):
        return model.output_labels.get(output_name, ())
    names = [model.get_tensor_name("SCORES")]
    if LOGITS in model.task.protocol_names:
        names += [model.get_tensor_name(LOGITS), model.outputs[0].name]
    return model.task.get_labels(request) if output_name in names else ()


def _get_buffers(
    tensors: Sequence[codec.InputTensor], raw_inputs: Sequence[bytes | memoryview]
) -> list[Buffer | None]:
    """Returns each tensor's bytes, or None if it has typed contents."""
    buffers: list[Buffer | None] = []
    unused = iter(raw_inputs)
    for tensor in tensors:
        memory = codec.parse_memory_range(tensor.parameters)
        if (memory or raw_inputs) and tensor.HasField("contents") and tensor.contents.ListFields():
            source = "shared memory" if memory else "raw_input_contents"
            raise InvalidInputError(f"{quote_text(tensor.name)} has both contents and {source}")
        if memory or not raw_inputs:
            buffers.append(memory)
        elif (data := next(unused, None)) is not None:
            buffers.append(memoryview(data))
        else:
            raise InvalidInputError(f"{quote_text(tensor.name)} has no raw_input_contents entry")
    return buffers


def _is_file_input(model: ImageModelInfo, tensor: codec.InputTensor) -> bool:
    file_name, network_name = model.get_tensor_name("IMAGE"), model.inputs[0].name
    if (name := tensor.name) not in (file_name, network_name):
        raise InvalidInputError(
            f"the model has no input {quote_text(name)}; "
            f"it takes image files as {file_name}, or the network's own {network_name}"
        )
    return name == file_name and (name != network_name or len(tensor.shape) <= 2)


def _create_input(tensor: codec.InputTensor, data: Buffer | None) -> TensorInput:
    dtype = codec.get_datatype(tensor).dtype
    if data is None:
        data = memoryview(b"") if dtype == "bytes" else codec.pack_typed_numbers(tensor)
    return TensorInput(tensor.name, dtype, tuple(tensor.shape[:64]), data)


def _split_files(
    service: InferenceService, tensor: codec.InputTensor, data: memoryview | None
) -> list[FrameSource]:
    name, datatype, shape = tensor.name, tensor.datatype, tensor.shape
    if datatype != "BYTES" and datatype != "UINT8":
        raise InvalidInputError(f"{name} is BYTES or UINT8, not {quote_text(datatype)}")
    if len(shape) != 2 or (count := shape[0]) < 1 or (datatype == "BYTES" and shape[1] != 1):
        expected = "[N, 1]" if datatype == "BYTES" else "[N, length]"
        raise InvalidInputError(f"{name} has the shape {expected}, not {shape[:8]}")
    service.check_frame_count(count)
    if datatype == "UINT8":  # DALI's format: one file in each row, padded to the longest.
        data, length = codec.pack_typed_numbers(tensor) if data is None else data, shape[1]
        if len(data) != count * length:
            raise InvalidInputError(f"{name} takes {count * length} bytes, not {len(data)}")
        files = [data[row * length : (row + 1) * length] for row in range(count)]
    elif data is not None:
        files = codec.split_elements(data, count, name)
    elif len(elements := codec.get_typed_elements(tensor)) == count:
        files = [memoryview(element) for element in elements]
    else:
        raise InvalidInputError(f"{name} needs {count} elements, and has {len(elements)}")
    return [FrameSource((file,)) for file in files]
