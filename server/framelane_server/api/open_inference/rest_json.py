"""Converts between REST bodies and the protocol's messages.

An inference body is JSON, JSON followed by binary data, or the raw bytes of one input.
"""

from __future__ import annotations

import binascii
import io
import json
import math
import re
from collections.abc import Mapping
from typing import Any, cast

import numpy as np
from google.protobuf import json_format
from google.protobuf.message import Message

from framelane_proto.inference import inference_pb2 as pb
from framelane_server.api.http.bodies import MAX_INLINE_JSON_BYTES
from framelane_server.api.open_inference.codec import (
    DATATYPE_BY_DTYPE,
    DATATYPES,
    InputTensor,
    check_entry_count,
    get_datatype,
    pack_elements,
    split_elements,
)
from framelane_server.api.open_inference.inference import ParsedInferRequest
from framelane_server.api.open_inference.metadata import get_tensor_specs
from framelane_server.common.config import MIB
from framelane_server.common.errors import InvalidInputError, quote_text
from framelane_server.model import ImageModelInfo, ModelInfo

JSON_LENGTH_HEADER = "Inference-Header-Content-Length"
# A value takes over 100 bytes during conversion. This allows 55 images of 224x224x3.
MAX_JSON_VALUES = 1 << 23
_MAX_JSON_MIB = 256

_FIELD_BY_TYPE = {
    bool: "bool_param",
    int: "int64_param",
    float: "double_param",
    str: "string_param",
}
_TYPES_BY_KIND: dict[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}, "f": {int, float}}
# UTF-8 or UTF-16, with an optional byte-order mark. No image file matches.
_JSON_START_PATTERN = re.compile(rb"(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s\0]{0,64}[{\[]")
# Each of these is sent as a JSON array, without the enclosing object.
_ARRAY_RESPONSES = (
    pb.RepositoryIndexResponse,
    pb.SystemSharedMemoryStatusResponse,
    pb.CudaSharedMemoryStatusResponse,
)


def parse_json(text: bytes | bytearray) -> dict[str, Any]:
    if len(text) > _MAX_JSON_MIB * MIB or (
        len(text) > MAX_JSON_VALUES and sum(map(text.count, (b",", b"[", b"{"))) > MAX_JSON_VALUES
    ):
        raise InvalidInputError(
            f"the JSON has more than {MAX_JSON_VALUES} values or {_MAX_JSON_MIB} MiB; "
            "send the tensors as binary data"
        )
    # The parser holds the GIL unless it calls Python code. The hooks let the event loop run.
    hooks: dict[str, Any] = {"parse_float": lambda n: float(n), "parse_int": lambda n: int(n)}
    try:
        fields = json.loads(text, **hooks if len(text) > MAX_INLINE_JSON_BYTES else {})
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"the request is not valid JSON: {error}") from None
    return cast(dict[str, Any], _require_type(fields, dict, "the request"))


def _require_type(value: object, expected: type[Any], name: str) -> Any:
    if type(value) is not expected:
        raise InvalidInputError(
            f"{name} must be a JSON {'object' if expected is dict else 'array'}"
        )
    return value


def convert_json_to_message[M: Message](fields: dict[str, Any], message: M) -> M:
    """Fields that the message lacks are ignored, as Triton ignores them."""
    names = (field.name for field in message.DESCRIPTOR.fields if field.name != "contents")
    fields = {name: fields[name] for name in names if fields.get(name) is not None}
    for name, value in fields.items():
        if isinstance(value, list | dict):
            check_entry_count(value, name)
    if "parameters" in fields:
        items = _require_type(fields["parameters"], dict, "`parameters`").items()
        fields["parameters"] = {key: _convert_parameter(key, value) for key, value in items}
    if isinstance(handle := fields.get("raw_handle"), dict):
        fields["raw_handle"] = handle.get("b64")
    try:
        return json_format.ParseDict(fields, message, ignore_unknown_fields=True)
    except json_format.ParseError as error:
        raise InvalidInputError(f"the request is not valid: {quote_text(str(error))}") from None


def convert_message_to_json(message: Message) -> Any:
    fields = _convert_to_dict(message)
    if not isinstance(message, _ARRAY_RESPONSES):
        return fields.get("config", fields)
    (entries,) = fields.values()
    if isinstance(entries, dict):
        return [entries[name] for name in sorted(entries)]
    return [{key: value for key, value in entry.items() if value} for entry in entries]


def _convert_parameter(key: str, value: object) -> dict[str, object]:
    if type(value) not in _FIELD_BY_TYPE:
        raise InvalidInputError(
            f"the parameter {quote_text(key)} must be a number, string or boolean"
        )
    is_unsigned = isinstance(value, int) and value >= 2**63
    return {"uint64_param" if is_unsigned else _FIELD_BY_TYPE[type(value)]: value}


def _convert_to_dict(message: Message) -> dict[str, Any]:
    """Replaces `json_format.MessageToDict`, which writes 64-bit integers as strings."""
    fields: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.message_type and field.message_type.GetOptions().map_entry:
            fields[field.name] = {key: _convert_value(field, each) for key, each in value.items()}
        elif field.is_repeated:
            fields[field.name] = [_convert_value(field, each) for each in value]
        elif not field.has_presence or message.HasField(field.name):
            fields[field.name] = _convert_value(field, value)
    return fields


def _convert_value(field: Any, value: Any) -> Any:
    if isinstance(value, Message):
        return _convert_to_dict(value)
    return field.enum_type.values_by_number[value].name if field.enum_type else value


def get_json_length(header: str | None, body: bytearray) -> int:
    """Returns the length of the body's JSON prefix. 0 means that the body is one raw input."""
    if header is None:
        return len(body) if _JSON_START_PATTERN.match(body) else 0
    if not re.fullmatch("[0-9]{1,18}", header) or int(header) > len(body):
        raise InvalidInputError(
            f"{JSON_LENGTH_HEADER} must be from 0 to {len(body)}, not {quote_text(header)}"
        )
    return int(header)


def decode_infer_request(body: bytearray, json_length: int) -> ParsedInferRequest:
    fields = parse_json(body if json_length == len(body) else body[:json_length])
    inputs = _require_type(fields.get("inputs"), list, "`inputs`")
    outputs = _require_type(fields.get("outputs") or [], list, "`outputs`")
    check_entry_count(inputs, "inputs")
    check_entry_count(outputs, "outputs")
    request_fields = {key: fields.get(key) for key in ("id", "parameters")}
    request = convert_json_to_message(request_fields, pb.ModelInferRequest())
    for output in outputs:
        _require_type(output, dict, "an output")
        parameters = convert_json_to_message(output, request.outputs.add()).parameters
        if parameters.get("classification") == pb.InferParameter(int64_param=0):
            del parameters["classification"]  # Triton rejects this only over gRPC.
    contents: list[bytes | memoryview] = []
    remaining = memoryview(body)[json_length:]
    for input_fields in inputs:
        data = _require_type(input_fields, dict, "an input").pop("data", None)
        tensor = convert_json_to_message(input_fields, request.inputs.add())
        size = tensor.parameters.get("binary_data_size")
        is_shared = "shared_memory_region" in tensor.parameters
        if (data is not None) + (size is not None) + is_shared != 1:
            raise InvalidInputError(
                f"{quote_text(tensor.name)} needs exactly one of "
                "data, binary_data_size and shared_memory_region"
            )
        if data is not None:
            contents.append(_decode_json_data(_require_type(data, list, "`data`"), tensor))
        elif size is not None:
            if not 0 <= size.int64_param <= len(remaining):
                raise InvalidInputError(
                    f"{quote_text(tensor.name)} has a binary_data_size of {size.int64_param}, "
                    f"and {len(remaining)} bytes remain"
                )
            contents.append(remaining[: size.int64_param])
            remaining = remaining[size.int64_param :]
    if remaining:
        raise InvalidInputError(f"{len(remaining)} bytes of the body belong to no input")
    return ParsedInferRequest(request, contents, len(body))


def decode_raw_request(
    body: bytearray, model: ModelInfo, binary_output: bool
) -> ParsedInferRequest:
    """Creates a request from a body that is an image file or the bytes of a tensor."""
    inputs, _ = get_tensor_specs(model)
    if len(inputs) != 1:
        raise InvalidInputError(f"the body must be JSON, as {model.name} has {len(inputs)} inputs")
    ((name, dtype, spec_shape),) = inputs
    if isinstance(model, ImageModelInfo):
        dtype, shape = "uint8", [1, len(body)]
    else:
        shape = [1, *spec_shape[1:]] if model.max_batch_size else list(spec_shape)
        if shape.count(-1) > 1:
            raise InvalidInputError(
                f"the body must be JSON, as {name} has several dynamic dimensions"
            )
        dynamic_size = len(body) // max(1, np.dtype(dtype).itemsize * -math.prod(shape))
        shape = [dynamic_size if size == -1 else size for size in shape]
    request = pb.ModelInferRequest()
    request.parameters["binary_data_output"].bool_param = binary_output
    request.inputs.add(name=name, datatype=DATATYPE_BY_DTYPE[dtype], shape=shape)
    return ParsedInferRequest(request, [memoryview(body)], len(body))


def encode_infer_response(
    request: pb.ModelInferRequest, response: pb.ModelInferResponse
) -> tuple[bytes, int]:
    """Returns the body, and the length of its JSON if binary data follows, or else 0."""
    requested = {output.name: output.parameters for output in request.outputs}
    # As in Triton, the request's setting does not apply to outputs that are requested by name.
    default_binary = pb.InferParameter()
    if not requested:
        default_binary = request.parameters.get("binary_data_output", default_binary)
    outputs, binary_parts, value_count = [], [], 0
    for tensor, data in zip(response.outputs, response.raw_output_contents, strict=True):
        parameters: Mapping[str, pb.InferParameter] = requested.get(tensor.name, {})
        output: dict[str, Any] = {"name": tensor.name, "datatype": tensor.datatype}
        output["shape"] = list(tensor.shape)
        outputs.append(output)
        if "shared_memory_region" in parameters:
            continue
        if parameters.get("binary_data", default_binary).bool_param:
            output["parameters"] = {"binary_data_size": len(data)}
            binary_parts.append(data)
            continue
        value_count += (element_count := math.prod(tensor.shape))
        if value_count > MAX_JSON_VALUES:
            raise InvalidInputError(
                f"the outputs have more than {MAX_JSON_VALUES} values; request binary data"
            )
        output["data"] = _encode_json_data(data, tensor.datatype, element_count)
    fields = {"id": response.id} if response.id else {}
    fields |= {"model_name": response.model_name, "model_version": response.model_version}
    header = _dump_json({**fields, "outputs": outputs}, value_count)
    return b"".join([header, *binary_parts]), len(header) if binary_parts else 0


def _dump_json(fields: dict[str, Any], value_count: int) -> bytes:
    if 16 * value_count <= MAX_INLINE_JSON_BYTES:
        return json.dumps(fields, separators=(",", ":")).encode()
    # `json.dump` runs in Python, so it periodically releases the GIL to the event loop.
    json.dump(fields, text := io.StringIO(), separators=(",", ":"))
    return text.getvalue().encode()


def _decode_json_data(data: list[Any], tensor: InputTensor) -> bytes | memoryview:
    details = f"the data of {quote_text(tensor.name)} is not an array of {tensor.datatype}"
    dtype, field = get_datatype(tensor)
    if field is None:
        raise InvalidInputError(f"{tensor.datatype} can only be sent as binary data")
    try:
        if dtype == "bytes":
            details += ", each an image file in Base64"
            return pack_elements(map(binascii.a2b_base64, np.array(data, object).flat))
        # With a string dtype, NumPy would pad every element to the longest string's length.
        elements = np.array(data, object).ravel().tolist()
        if set(map(type, elements)) <= _TYPES_BY_KIND[np.dtype(dtype).kind]:
            with np.errstate(over="ignore"):  # Such a float becomes infinite, as in Triton.
                return np.array(elements, dtype).tobytes()
    except (TypeError, ValueError, OverflowError, RuntimeError):
        pass
    raise InvalidInputError(details)


def _encode_json_data(data: bytes, datatype: str, element_count: int) -> list[Any]:
    if datatype == "BYTES":
        return [str(text, "utf-8") for text in split_elements(memoryview(data), element_count, "")]
    numbers: list[Any] = np.frombuffer(data, DATATYPES[datatype].dtype).tolist()
    return numbers
