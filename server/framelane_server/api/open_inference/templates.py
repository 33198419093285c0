"""Serves repeated `ModelInfer` calls without parsing their options or building their responses.

A client's requests usually differ only in their id and image files. Once one has succeeded, its
other fields select a template, which has the validated options and the response's metadata.
"""

from __future__ import annotations

import contextlib
from typing import NamedTuple

from google.protobuf.message import DecodeError

from framelane_proto.inference import inference_pb2 as pb
from framelane_server.api.open_inference import codec
from framelane_server.api.open_inference.inference import (
    ParsedInferRequest,
    parse_infer_request,
    run_inference,
)
from framelane_server.api.open_inference.metadata import find_model
from framelane_server.api.parsing import MessageBytes, encode_tag, encode_varint, read_field
from framelane_server.common.errors import FramelaneError
from framelane_server.common.request import InferenceRequest
from framelane_server.frames.layout import FrameSource
from framelane_server.frontend.call import CallContext
from framelane_server.frontend.service import InferenceService, check_results
from framelane_server.frontend.tensor_outputs import join_rows
from framelane_server.model import ImageModelInfo
from framelane_server.tasks.base import LOGITS

_MAX_TEMPLATES = 1024
_MAX_KEY_BYTES = 1024  # Also of the id.
_ID_TAG = encode_tag(pb.ModelInferRequest.ID_FIELD_NUMBER)[0]  # The response's is the same.
_INPUT_TAG = encode_tag(pb.ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER)[0]
_OUTPUT_TAG = encode_tag(pb.ModelInferResponse.RAW_OUTPUT_CONTENTS_FIELD_NUMBER)


class _Template(NamedTuple):
    model: ImageModelInfo
    version: int  # 0 for the latest.
    request: InferenceRequest
    input_name: str
    image_count: int
    response_metadata: bytes
    # For each output: its field's tag and length, and its source, dtype and bytes in one row.
    outputs: list[tuple[bytes, str, str, int]]


# The message, its key, its serialised id field, its id and its one `raw_input_contents` entry.
type _SplitRequest = tuple[MessageBytes, bytes, bytes, str, memoryview]


class TemplateCache:
    def __init__(self, service: InferenceService) -> None:
        self._service = service
        self._templates: dict[bytes, _Template] = {}

    def parse_request(self, data: MessageBytes) -> _SplitRequest | tuple[bytes, ParsedInferRequest]:
        """Splits a request that has a template. Parses any other, and returns it with its key."""
        try:
            split = _split_request(data)
        except (DecodeError, IndexError, UnicodeDecodeError):
            split = None
        if split and split[1] in self._templates:
            return split
        return split[1] if split else b"", parse_infer_request(data)

    async def run_request(
        self, parsed: _SplitRequest | tuple[bytes, ParsedInferRequest], context: CallContext
    ) -> pb.ModelInferResponse | bytes:
        """Must start in the same loop iteration as `parse_request`."""
        if len(parsed) == 2:
            return await self._run_without_template(*parsed, context)
        data, key, id_field, request_id, contents = parsed
        model, version, options, input_name, count, metadata, outputs = self._templates[key]
        if request_id:
            context.request_id = request_id
        if self._service.get_model(model.name, version) is not model:
            del self._templates[key]
            return await self._run_without_template(key, parse_infer_request(data), context)
        request = self._service.copy_request(context, model, options)
        files = [FrameSource((file,)) for file in codec.split_elements(contents, count, input_name)]
        results = await self._service.infer_frames(context, model, request, files)
        rows, fields = check_results(files, results), [metadata, id_field]
        for header, source, dtype, row_bytes in outputs:
            fields += header, join_rows(model.task, rows, source, dtype, row_bytes)
        return b"".join(fields)

    async def _run_without_template(
        self, key: bytes, parsed: ParsedInferRequest, context: CallContext
    ) -> pb.ModelInferResponse:
        message, model = parsed.request, None
        if key and len(message.inputs) == 1 and message.inputs[0].datatype == "BYTES":
            with contextlib.suppress(FramelaneError):  # `run_inference` reports it.
                model = find_model(self._service, message.model_name, message.model_version)
        response = await run_inference(self._service, parsed, context)
        if isinstance(model, ImageModelInfo):
            self._add_template(key, model, message, response)
        return response

    def _add_template(
        self,
        key: bytes,
        model: ImageModelInfo,
        message: pb.ModelInferRequest,
        response: pb.ModelInferResponse,
    ) -> None:
        """Adds none if an output's shape can vary, or if a tensor has parameters."""
        (tensor,), options = message.inputs, codec.parse_request_options(message.parameters)
        has_parameters = tensor.parameters or any(each.parameters for each in message.outputs)
        if has_parameters or "timeout" in options or model.task.raster_spec:
            return
        request = self._service.create_request(CallContext(), model, **options)
        count, row_sizes, outputs = tensor.shape[0], model.task.get_row_sizes(request), []
        for output in response.outputs:
            (_, dtype, _), source, _ = model.output_columns[output.name]
            if source == LOGITS or source not in row_sizes:  # A step's row count varies.
                return
            header = _OUTPUT_TAG + encode_varint(count * row_sizes[source])
            outputs.append((header, source, dtype, row_sizes[source]))
        metadata = pb.ModelInferResponse(
            model_name=response.model_name,
            model_version=response.model_version,
            outputs=response.outputs,
        ).SerializeToString()
        if len(self._templates) >= _MAX_TEMPLATES:
            del self._templates[next(iter(self._templates))]
        version = model.version if message.model_version else 0
        self._templates[key] = _Template(
            model, version, request, tensor.name, count, metadata, outputs
        )


def _split_request(data: MessageBytes) -> _SplitRequest | None:
    """Returns None unless the only `raw_input_contents` entry is last, after few other bytes."""
    offset = id_start = id_end = 0
    request_id = ""
    while offset < _MAX_KEY_BYTES:
        tag, value_start, end = read_field(data, offset)
        if tag == _INPUT_TAG:
            if end != len(data):
                return None
            head = bytes(data[:offset])
            key, id_field = head[:id_start] + head[id_end:], head[id_start:id_end]
            return data, key, id_field, request_id, memoryview(data)[value_start:]
        if tag == _ID_TAG:
            if id_end or end > _MAX_KEY_BYTES:
                return None
            id_start, id_end, request_id = offset, end, str(data[value_start:end], "utf-8")
        offset = end
    return None
