"""Converts the protocol's datatypes, tensor contents and parameters."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import Any, NamedTuple

import msgspec
import numpy as np

from framelane_proto.inference import inference_pb2 as pb
from framelane_server.common.errors import InvalidInputError, quote_text
from framelane_server.frames.layout import MemoryRange

InputTensor = pb.ModelInferRequest.InferInputTensor
Parameters = Mapping[str, pb.InferParameter]

_LENGTH = struct.Struct("<I")
_MAX_ENTRIES = 1000
_MAX_JSON_CHARACTERS = 1 << 20
_MAX_PRIORITY = 2**31 - 1
_IGNORED_RESERVED_KEY = "triton_enable_empty_final_response"  # Only decoupled models use it.


class Datatype(NamedTuple):
    dtype: str  # NumPy's name for it.
    field: str | None  # Of `InferTensorContents`.


class OutputOptions(NamedTuple):
    class_count: int = 0
    memory_range: MemoryRange | None = None


DATATYPES = {
    "BOOL": Datatype("bool", "bool_contents"),
    **{f"INT{bits}": Datatype(f"int{bits}", "int_contents") for bits in (8, 16, 32)},
    **{f"UINT{bits}": Datatype(f"uint{bits}", "uint_contents") for bits in (8, 16, 32)},
    "INT64": Datatype("int64", "int64_contents"),
    "UINT64": Datatype("uint64", "uint64_contents"),
    "FP16": Datatype("float16", None),
    "BF16": Datatype("bfloat16", None),
    "FP32": Datatype("float32", "fp32_contents"),
    "FP64": Datatype("float64", "fp64_contents"),
    "BYTES": Datatype("bytes", "bytes_contents"),
}
DATATYPE_BY_DTYPE = {datatype.dtype: name for name, datatype in DATATYPES.items()}
DEFAULT_OUTPUT_OPTIONS = OutputOptions()


def get_datatype(tensor: InputTensor) -> Datatype:
    if tensor.datatype not in DATATYPES:
        raise InvalidInputError(
            f"the datatype of {quote_text(tensor.name)} is {quote_text(tensor.datatype)}, "
            f"not one of {', '.join(DATATYPES)}"
        )
    return DATATYPES[tensor.datatype]


def get_typed_elements(tensor: InputTensor) -> Sequence[Any]:
    field = get_datatype(tensor).field
    if field is None:
        raise InvalidInputError(f"{tensor.datatype} can only be sent as binary data")
    contents: dict[str, Sequence[Any]] = {f.name: v for f, v in tensor.contents.ListFields()}
    if contents.keys() - {field}:
        name, actual_fields = quote_text(tensor.name), ", ".join(contents)
        raise InvalidInputError(f"the elements of {name} belong in {field}, not {actual_fields}")
    return contents.get(field, ())


def pack_typed_numbers(tensor: InputTensor) -> memoryview:
    """Returns the elements' bytes in their datatype, which may be narrower than their field."""
    numbers, dtype = np.asarray(get_typed_elements(tensor)), np.dtype(get_datatype(tensor).dtype)
    if dtype.kind in "iu" and numbers.size:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        if numbers.min() < low or numbers.max() > high:
            name = quote_text(tensor.name)
            raise InvalidInputError(f"the elements of {name} must be from {low} to {high}")
    return numbers.astype(dtype, copy=False).view(np.uint8).data


def pack_elements(elements: Iterable[bytes]) -> bytes:
    return b"".join(_LENGTH.pack(len(element)) + element for element in elements)


def split_elements(data: memoryview, count: int, name: str) -> list[memoryview]:
    """Splits the BYTES tensor `name`, in which a 4-byte length precedes each element."""
    elements: list[memoryview] = []
    end, size = 0, len(data)
    for _ in range(count):
        start = end + _LENGTH.size
        if start > size:
            break
        end = start + _LENGTH.unpack_from(data, end)[0]
        elements.append(data[start:end])
    if len(elements) != count or end != size:
        raise InvalidInputError(
            f"the {size} bytes of {name} are not {count} elements, "
            "each a 4-byte length and then that many bytes"
        )
    return elements


def check_entry_count(entries: Sized, name: str) -> None:
    if len(entries) > _MAX_ENTRIES:
        raise InvalidInputError(f"`{name}` has {len(entries)} entries; the limit is {_MAX_ENTRIES}")


def parse_request_options(parameters: Parameters) -> dict[str, Any]:
    """Returns keywords for `create_request`. As in Triton, unknown parameters are ignored."""
    check_entry_count(parameters, "parameters")
    options: dict[str, Any] = {}
    for key in parameters:
        if key == "priority":
            options[key] = min(_get_integer(parameters, key), _MAX_PRIORITY)
        elif key == "timeout":
            options[key] = _get_integer(parameters, key) / 1e6 or math.inf
        elif key == "top_k":
            options[key] = _get_integer(parameters, key)
        elif key == "min_score":
            options[key] = _get_value(parameters, key, (int, float), "a number")
        elif key == "tile_size":
            options[key] = _get_integer(parameters, key)
        elif key == "tile_overlap":
            options[key] = _get_value(parameters, key, (int, float), "a number")
        elif key == "normalise":
            options[key] = _get_value(parameters, key, (bool,), "a boolean")
        elif key == "candidate_labels":
            options[key] = _get_strings(parameters, key)
        elif key.startswith("triton_") and key != _IGNORED_RESERVED_KEY:
            raise InvalidInputError(f"the reserved parameter {quote_text(key)} is not supported")
    return options


def parse_memory_range(parameters: Parameters) -> MemoryRange | None:
    if not parameters or "shared_memory_region" not in parameters:
        return None
    name = _get_value(parameters, "shared_memory_region", (str,), "a string")
    has_offset = "shared_memory_offset" in parameters
    offset = _get_integer(parameters, "shared_memory_offset") if has_offset else 0
    return MemoryRange(name, offset, _get_integer(parameters, "shared_memory_byte_size"))


def parse_output_options(parameters: Parameters) -> OutputOptions:
    if not parameters:
        return DEFAULT_OUTPUT_OPTIONS
    count = _get_integer(parameters, "classification", 1) if "classification" in parameters else 0
    memory = parse_memory_range(parameters)
    if count and memory:
        raise InvalidInputError("an output cannot have both classification and shared memory")
    return OutputOptions(count, memory) if count or memory else DEFAULT_OUTPUT_OPTIONS


def _get_integer(parameters: Parameters, key: str, minimum: int = 0) -> int:
    number: int = _get_value(parameters, key, (int,), "an integer")
    if number < minimum:
        raise InvalidInputError(f"the parameter {key} is {number}; it must be at least {minimum}")
    return number


def _get_strings(parameters: Parameters, key: str) -> list[str]:
    """A parameter cannot be a list, so it is a string that holds a JSON array."""
    description = "a string that holds a JSON array of strings"
    text = _get_value(parameters, key, (str,), description)
    if len(text) > _MAX_JSON_CHARACTERS:
        raise InvalidInputError(
            f"the parameter {key} has {len(text)} characters; the limit is {_MAX_JSON_CHARACTERS}"
        )
    try:
        return msgspec.json.decode(text, type=list[str])
    except msgspec.DecodeError:
        raise InvalidInputError(f"the parameter {key} must be {description}") from None


def _get_value(parameters: Parameters, key: str, types: tuple[type, ...], type_name: str) -> Any:
    field = key in parameters and parameters[key].WhichOneof("parameter_choice")
    value = getattr(parameters[key], field) if field else None
    if type(value) not in types:
        raise InvalidInputError(f"the parameter {key} must be {type_name}")
    return value
