"""Parses protobuf messages with bounded memory, and without copying their large fields."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError

from framelane_server.common.config import MIB, Config
from framelane_server.common.errors import InvalidInputError

MessageBytes = bytes | memoryview

_MAX_UNCHECKED_BYTES = 4 * MIB
_MIN_AVERAGE_FIELD_BYTES = 4096  # protobuf copies smaller fields faster than Python skips them.
_PLACEHOLDER_BYTES = 512
_MAX_FIELDS_PER_FRAME = 16  # A raw frame of three planes has about as many.
_VARINT, _FIXED64, _LENGTH_DELIMITED, _FIXED32 = 0, 1, 2, 5
_ITEM_BYTES_BY_TYPE = {
    FieldDescriptor.TYPE_BOOL: 1,
    FieldDescriptor.TYPE_INT32: 4,
    FieldDescriptor.TYPE_UINT32: 4,
    FieldDescriptor.TYPE_INT64: 8,
    FieldDescriptor.TYPE_UINT64: 8,
}


def parse_message(
    data: MessageBytes, descriptor: Any, deserialise: Callable[[Any], object], config: Config
) -> object:
    """Validates and deserialises `data`. protobuf accepts a memoryview, despite its type stubs."""
    try:
        if len(data) > _MAX_UNCHECKED_BYTES:
            _check_parsed_size(data, descriptor, config)
        return deserialise(data)
    except (DecodeError, IndexError):
        raise InvalidInputError(f"the message is not a valid {descriptor.full_name}") from None


def _check_parsed_size(data: MessageBytes, descriptor: Any, config: Config) -> None:
    """Two bytes can parse to an object of 100 bytes, and one byte to an integer of eight."""
    max_field_count = _MAX_FIELDS_PER_FRAME * config.max_queued_frames + 1024
    field_count = integer_bytes = 0
    messages = [(descriptor, 0, len(data))]
    while messages:
        descriptor, start, end = messages.pop()
        field_types = _get_field_types(descriptor)
        for tag, value_start, value_end in _iterate_fields(data, start, end):
            field_count += 1
            if field_count > max_field_count:
                raise InvalidInputError(
                    f"the message has more than {max_field_count} fields, "
                    "the limit that --max-queued-frames sets"
                )
            if tag & 7 == _LENGTH_DELIMITED and tag >> 3 in field_types:
                field_type, message_type = field_types[tag >> 3]
                if message_type:
                    messages.append((message_type, value_start, value_end))
                integer_bytes += (value_end - value_start) * _ITEM_BYTES_BY_TYPE.get(field_type, 0)
    if integer_bytes > config.max_request_mib * MIB:
        raise InvalidInputError(
            f"the message's repeated integer fields may take {integer_bytes} bytes; "
            f"the limit is {config.max_request_mib} MiB (--max-request-mib), so send them as bytes"
        )


class PayloadViews:
    """Views of a message's large `bytes` fields, which protobuf would copy twice.

    protobuf parses `stripped_message`, in which a placeholder replaces each such field. No other
    value is as long as a placeholder. If `nested` is false, submessages keep their fields.
    """

    def __init__(self, data: MessageBytes, descriptor: Any, nested: bool = True) -> None:
        self._strips_submessages = nested
        self._data, self.message_bytes = memoryview(data), len(data)
        self._views: list[memoryview] = []
        self._remaining_field_count = len(data) // _MIN_AVERAGE_FIELD_BYTES
        stripped = self._strip_payloads(descriptor, 0, len(data))
        if stripped is None:
            self._views.clear()
        self.stripped_message: Any = data if stripped is None else stripped

    def get_view(self, value: bytes) -> memoryview:
        """Returns the original bytes of `value`, a field of the parsed message."""
        if self._views and len(value) == _PLACEHOLDER_BYTES:
            return self._views[int.from_bytes(value[:4], "little")]
        return memoryview(value)

    def get_views(self, values: Sequence[bytes]) -> Sequence[MessageBytes]:
        """Resolves a repeated field. One that was not stripped may have millions of `values`."""
        return list(map(self.get_view, values)) if self._views else values

    def _strip_payloads(self, descriptor: Any, start: int, end: int) -> bytes | None:
        """Returns None if the fields average less than `_MIN_AVERAGE_FIELD_BYTES`."""
        data = self._data
        parts: list[MessageBytes] = []
        strippable_fields = _get_strippable_fields(descriptor, self._strips_submessages)
        offset = start
        while offset < end:
            self._remaining_field_count -= 1
            if self._remaining_field_count < 0:
                return None
            field_start = offset
            tag, value_start, offset = read_field(data, offset)
            if offset > end:
                raise DecodeError
            if offset - value_start >= _PLACEHOLDER_BYTES and tag in strippable_fields:
                if message_type := strippable_fields[tag]:
                    value = self._strip_payloads(message_type, value_start, offset)
                    if value is None:
                        return None
                else:
                    value = len(self._views).to_bytes(4, "little").ljust(_PLACEHOLDER_BYTES)
                    self._views.append(data[value_start:offset])
                parts += (
                    data[start:field_start],
                    encode_varint(tag),
                    encode_varint(len(value)),
                    value,
                )
                start = offset
        parts.append(data[start:end])
        return b"".join(parts)


def _iterate_fields(data: MessageBytes, offset: int, end: int) -> Iterator[tuple[int, int, int]]:
    while offset < end:
        tag, value_start, offset = read_field(data, offset)
        if offset > end:
            raise DecodeError
        yield tag, value_start, offset


def read_field(data: MessageBytes, offset: int) -> tuple[int, int, int]:
    """Returns the tag of the field at `offset`, and the start and end offsets of its value."""
    tag = data[offset]
    if tag < 0x80:
        offset += 1
    else:
        tag, offset = decode_varint(data, offset)
    if tag & 7 == _LENGTH_DELIMITED:
        if (length := data[offset]) < 0x80:
            return tag, offset + 1, offset + 1 + length
        length, offset = decode_varint(data, offset)
        return tag, offset, offset + length
    if tag & 7 == _VARINT:
        return tag, offset, decode_varint(data, offset)[1]
    if tag & 7 in (_FIXED32, _FIXED64):
        return tag, offset, offset + (4 if tag & 7 == _FIXED32 else 8)
    raise DecodeError


def encode_tag(field_number: int) -> bytes:
    """Returns the tag of a length-delimited field."""
    return encode_varint(field_number << 3 | _LENGTH_DELIMITED)


@functools.lru_cache(maxsize=256)
def encode_varint(value: int) -> bytes:
    if value < 0x80:
        return bytes([value])
    return bytes([value & 0x7F | 0x80]) + encode_varint(value >> 7)


def decode_varint(data: MessageBytes, offset: int) -> tuple[int, int]:
    """Returns the value and its end offset."""
    value = shift = 0
    while (byte := data[offset]) & 0x80:
        value, shift, offset = value | (byte & 0x7F) << shift, shift + 7, offset + 1
        if shift > 63:
            raise DecodeError
    return value | byte << shift, offset + 1


@functools.cache
def _get_field_types(descriptor: Any) -> dict[int, tuple[int, Any]]:
    return {field.number: (field.type, field.message_type) for field in descriptor.fields}


@functools.cache
def _get_strippable_fields(descriptor: Any, includes_messages: bool) -> dict[int, Any]:
    """Returns each field's message type, or None for a `bytes` field, by its tag."""
    return {
        field.number << 3 | _LENGTH_DELIMITED: field.message_type
        for field in descriptor.fields
        if field.type == FieldDescriptor.TYPE_BYTES or (field.message_type and includes_messages)
    }
