"""Serialises the messages that the server's processes exchange, as MessagePack."""

from __future__ import annotations

import pickle
from typing import Any

import msgspec
from msgspec.msgpack import Decoder, Encoder, Ext

from framelane_server.common import errors

_ERROR_EXTENSION, _ARRAY_EXTENSION = 1, 2
_PICKLE_PREFIX = b"\xc1"  # The one byte that MessagePack never uses.


class Message[ResultT](msgspec.Struct, tag=True, array_like=True):
    """A message whose type selects its handler. `ResultT` is the type that the handler returns."""


def encode_value(value: object, offset: int = 0) -> bytearray:
    """Serialises `value` after `offset` zero bytes, which the caller can replace with a header."""
    buffer = bytearray(offset)
    try:
        _ENCODER.encode_into(value, buffer, offset)
    except (UnicodeEncodeError, OverflowError):
        # MessagePack cannot represent a file name that is not UTF-8, or a version directory's
        # number above 64 bits. Pickle is safe, because no other process can reach the sockets.
        buffer[offset:] = _PICKLE_PREFIX + pickle.dumps(value)
    return buffer


def create_decoder(value_type: Any) -> Decoder[Any]:
    """Errors and NumPy arrays are decoded wherever `value_type` has `Any`."""
    return Decoder(value_type, ext_hook=_decode_extension)


def decode_value(data: bytes | bytearray | memoryview, decoder: Decoder[Any] | None = None) -> Any:
    if data[:1] == _PICKLE_PREFIX:
        return pickle.loads(data[1:])
    return (decoder or _UNTYPED_DECODER).decode(data)


def _encode_extension(value: object) -> object:
    if isinstance(value, errors.FramelaneError):  # Its code names its nearest class in `errors`.
        base = next(base for base in type(value).__mro__ if base.__module__ == errors.__name__)
        return Ext(_ERROR_EXTENSION, encode_value((base.__name__, str(value))))
    import numpy as np

    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray):
        fields = value.dtype.str, value.shape, value.ravel().data
        return Ext(_ARRAY_EXTENSION, encode_value(fields))
    raise TypeError(f"cannot serialise a value of type {type(value).__name__}")


def _decode_extension(extension: int, data: memoryview) -> object:
    if extension == _ERROR_EXTENSION:
        code, message = decode_value(data)
        return getattr(errors, code)(message)
    import numpy as np

    dtype, shape, content = _ARRAY_DECODER.decode(data)
    return np.frombuffer(content, dtype).reshape(shape)


_ENCODER = Encoder(enc_hook=_encode_extension)
_UNTYPED_DECODER = create_decoder(Any)
_ARRAY_DECODER = Decoder(tuple[str, tuple[int, ...], bytearray])
