"""Transfers and converts the bodies of requests and responses, without blocking the event loop."""

from __future__ import annotations

import asyncio
import zlib
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import cast

from aiohttp import web
from aiohttp.http import HttpProcessingError

from framelane_server.api.http.connections import Connection
from framelane_server.common.config import MIB
from framelane_server.common.errors import (
    FramelaneError,
    InvalidInputError,
    get_status_name,
    quote_text,
)

_CHUNK_BYTES = 256 * 1024  # Decompressed or written between two iterations of the event loop.
_GZIP_WINDOW_BITS = 16 + zlib.MAX_WBITS
MAX_INLINE_JSON_BYTES = 256 * 1024  # Larger JSON is converted in a thread.
_HTTP_STATUS_BY_NAME = {
    "INVALID_ARGUMENT": 400,
    "ALREADY_EXISTS": 400,
    "FAILED_PRECONDITION": 400,
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    "RESOURCE_EXHAUSTED": 429,
    "UNIMPLEMENTED": 501,
    "UNAVAILABLE": 503,
    "DEADLINE_EXCEEDED": 504,
}

_json_thread = ThreadPoolExecutor(1)  # Large JSON takes many times its size in memory.


class BodyTooLargeError(InvalidInputError):
    pass


class _Decompressor:
    """Decodes one or more concatenated gzip or deflate streams."""

    def __init__(self, encoding: str) -> None:
        if encoding not in ("gzip", "deflate"):
            raise InvalidInputError(
                f"Content-Encoding must be gzip or deflate, not {quote_text(encoding)}"
            )
        self._encoding = encoding
        self._stream: zlib._Decompress | None = None

    @property
    def is_complete(self) -> bool:
        return self._stream is None

    def decompress(self, data: bytes) -> Iterator[bytes]:
        """Yields at most `_CHUNK_BYTES` at a time."""
        output = b""
        while data or (self._stream and len(output) == _CHUNK_BYTES):
            stream = self._stream or zlib.decompressobj(self._get_window_bits(data[0]))
            output = stream.decompress(data, _CHUNK_BYTES)
            data = stream.unused_data if stream.eof else stream.unconsumed_tail
            self._stream = None if stream.eof else stream
            yield output

    def _get_window_bits(self, first_byte: int) -> int:
        if self._encoding == "gzip":
            return _GZIP_WINDOW_BITS
        has_zlib_header = first_byte & 0xF == zlib.DEFLATED  # Some clients omit it.
        return zlib.MAX_WBITS if has_zlib_header else -zlib.MAX_WBITS


async def read_body(request: web.Request, max_bytes: int, limit_flag: str = "") -> bytearray:
    """Returns the decompressed body. `max_bytes` also limits its compressed size."""
    connection, body = cast(Connection, request.protocol), bytearray()
    encoding = request.headers.get("Content-Encoding", "").lower()
    decompressor = None if encoding in ("", "identity") else _Decompressor(encoding)

    def check_size(byte_count: int) -> None:
        if byte_count > max_bytes:
            source = f" ({limit_flag})" if limit_flag else ""
            raise BodyTooLargeError(
                f"the body is larger than the limit, {max_bytes // MIB} MiB{source}"
            )

    def append_data(data: bytes) -> None:
        check_size(max(len(body) + len(data), request.content.total_bytes))
        connection.limiter.reserve_body_bytes(connection, len(data))
        body.extend(data)

    check_size(request.content_length or 0)
    try:
        async with connection.receive_body():
            while chunk := await request.content.readany():
                connection.record_progress(len(chunk))
                if decompressor is None:
                    append_data(chunk)
                    continue
                for output in decompressor.decompress(chunk):
                    append_data(output)
                    connection.record_progress(len(output))
                    await asyncio.sleep(0)
        if decompressor is None or decompressor.is_complete:
            return body
    except (web.RequestPayloadError, HttpProcessingError, ConnectionError, zlib.error):
        pass
    raise InvalidInputError("the body is truncated, or does not match its Content-Encoding")


def retain_bytes(request: web.Request, byte_count: int) -> AbstractContextManager[None]:
    """Counts memory that admission does not, while the request awaits something else."""
    return cast(Connection, request.protocol).limiter.retain_bytes(byte_count)


async def convert_json[T](
    request: web.Request,
    retained_bytes: int,
    json_bytes: int,
    convert: Callable[..., T],
    *arguments: object,
) -> T:
    if json_bytes <= MAX_INLINE_JSON_BYTES:
        return convert(*arguments)
    with retain_bytes(request, retained_bytes):
        return await asyncio.wrap_future(_json_thread.submit(convert, *arguments))


def get_http_status(error: FramelaneError) -> int:
    is_too_large = isinstance(error, BodyTooLargeError)
    return 413 if is_too_large else _HTTP_STATUS_BY_NAME.get(get_status_name(error), 500)


def create_error_response(error: FramelaneError) -> web.Response:
    status = get_http_status(error)
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else None
    return web.json_response({"error": str(error)}, status=status, headers=headers)


def create_response(request: web.Request, body: bytes, content_type: str) -> web.Response:
    """Writes a large body in chunks, since only a completed write shows that the client reads."""
    if len(body) <= _CHUNK_BYTES:
        response = web.Response(body=body, content_type=content_type)
    else:
        response = web.Response(
            body=_iterate_chunks(cast(Connection, request.protocol), memoryview(body)),
            content_type=content_type,
            headers={"Content-Length": str(len(body))},
        )
    response.enable_compression()
    return response


async def _iterate_chunks(connection: Connection, body: memoryview) -> AsyncIterator[bytes]:
    for offset in range(0, len(body), _CHUNK_BYTES):
        yield bytes(body[offset : offset + _CHUNK_BYTES])
        connection.record_progress(_CHUNK_BYTES)
