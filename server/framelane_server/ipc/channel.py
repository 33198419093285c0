"""Remote procedure calls between two of the server's processes, over a socket pair."""

from __future__ import annotations

import asyncio
import functools
import itertools
import operator
import socket
import struct
import types
from collections.abc import Awaitable, Callable
from typing import Any, cast, get_args

from msgspec.msgpack import Decoder
from msgspec.structs import astuple

from framelane_server.common.concurrency import BackgroundTasks, report_failure
from framelane_server.common.errors import FramelaneError, UnavailableError, sanitise_error
from framelane_server.ipc.codec import Message, create_decoder, decode_value, encode_value

# A handler receives its message's fields as positional arguments, and may be a coroutine function.
type Handlers = dict[type[Message[Any]], Callable[..., object]]

_HEADER = struct.Struct("<QQB")  # The body's size, the call id (0 if no reply is expected), a kind.
_REQUEST, _RESULT, _ERROR = range(3)


class Channel(asyncio.Protocol):
    """Sends messages to the remote process, and dispatches received ones by type, in order."""

    def __init__(self, handlers: Handlers, connection: socket.socket) -> None:
        """Takes ownership of `connection`. Messages can be sent immediately."""
        self.closed_event = asyncio.Event()
        self._handlers = handlers
        self._loop = asyncio.get_running_loop()
        self._receive_buffer = bytearray()
        self._call_ids = itertools.count(1)
        self._pending_calls: dict[int, tuple[asyncio.Future[Any], type]] = {}
        self._tasks = BackgroundTasks()
        self._transport: asyncio.Transport | None = None
        self._backlog: list[bytearray] = []
        self._connect_task = self._tasks.start(
            self._loop.create_unix_connection(lambda: self, sock=connection)
        )

    async def close(self) -> None:
        """Discards unsent and unread messages. No handler is called after this returns."""
        transport, _ = await self._connect_task
        transport.abort()
        await self.closed_event.wait()

    async def wait_for_handlers(self) -> None:
        await self._tasks.join()

    def notify(self, message: Message[Any]) -> None:
        """Sends `message` without a reply. If its handler raises, the remote process exits."""
        self._send(0, _REQUEST, message)

    def call[ResultT](self, message: Message[ResultT]) -> asyncio.Future[ResultT]:
        """Sends `message` immediately. Cancelling the future only discards the reply."""
        reply, call_id = self._loop.create_future(), next(self._call_ids)
        self._send(call_id, _REQUEST, message)
        self._pending_calls[call_id] = reply, type(message)
        if self.closed_event.is_set():
            self._fail_pending_calls()
        return reply

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.write(b"".join(self._backlog))
        self._backlog.clear()

    def connection_lost(self, _error: Exception | None) -> None:
        self.closed_event.set()
        self._fail_pending_calls()

    def data_received(self, data: bytes) -> None:
        buffer = self._receive_buffer
        buffer += data
        while len(buffer) >= _HEADER.size:
            size, call_id, kind = _HEADER.unpack_from(buffer)
            end = _HEADER.size + size
            if len(buffer) < end:
                return
            body = buffer[_HEADER.size : end]
            del buffer[:end]
            try:
                if kind == _REQUEST:
                    self._dispatch(call_id, decode_value(body, self._request_decoder))
                else:
                    self._resolve_call(call_id, kind, body)
            except Exception as error:
                report_failure("Handling a message from another process", error)

    @functools.cached_property
    def _request_decoder(self) -> Decoder[Any]:
        """Created on first use, because the supervisor adds handlers after it starts workers."""
        return create_decoder(functools.reduce(operator.or_, self._handlers))

    def _send(self, call_id: int, kind: int, value: object) -> None:
        data = encode_value(value, _HEADER.size)
        _HEADER.pack_into(data, 0, len(data) - _HEADER.size, call_id, kind)
        if self._transport is None:
            self._backlog.append(data)
        elif not self._transport.is_closing():
            self._transport.write(data)

    def _dispatch(self, call_id: int, message: Message[Any]) -> None:
        try:
            result = self._handlers[type(message)](*astuple(message))
        except Exception as error:
            if not call_id:
                raise
            result = sanitise_error(error)
        if isinstance(result, types.CoroutineType):
            self._tasks.start(self._await_and_reply(call_id, result) if call_id else result)
        elif call_id:
            self._send_reply(call_id, result)

    async def _await_and_reply(self, call_id: int, pending_result: Awaitable[object]) -> None:
        try:
            result = await pending_result
        except Exception as error:
            result = sanitise_error(error)
        self._send_reply(call_id, result)

    def _send_reply(self, call_id: int, result: object) -> None:
        self._send(call_id, _ERROR if isinstance(result, FramelaneError) else _RESULT, result)

    def _resolve_call(self, call_id: int, kind: int, body: bytearray) -> None:
        reply, message_type = self._pending_calls.pop(call_id)
        if reply.cancelled():
            return
        if kind == _ERROR:
            reply.set_exception(decode_value(body))
        else:
            reply.set_result(decode_value(body, _get_result_decoder(message_type)))

    def _fail_pending_calls(self) -> None:
        for reply, _ in self._pending_calls.values():
            if not reply.cancelled():
                reply.set_exception(UnavailableError("a process of the server has stopped"))
        self._pending_calls.clear()


@functools.cache
def _get_result_decoder(message_type: type) -> Decoder[Any]:
    (result_type,) = get_args(types.get_original_bases(message_type)[0])
    return create_decoder(result_type)
