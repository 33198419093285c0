"""A gRPC server on grpcio's private API, which only this module and grpc_queue.py use.

`grpc.aio` accepts one call at a time, so a backlog forms inside gRPC where it cannot be counted or
rejected. It also runs three tasks for each call, and copies each message twice under the GIL, which
suspends the memory monitor. No option changes that. `run_self_test` verifies the private API.
"""

from __future__ import annotations

import asyncio
import ctypes
import functools
import logging
import math
import os
import socket
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from typing import Any, NamedTuple

import grpc
import numpy as np
from grpc._cython import cygrpc  # type: ignore[attr-defined]

from framelane_server.api.grpc_queue import CompletionQueue, EventHandler, PollPolicy
from framelane_server.common.config import MIB
from framelane_server.common.errors import StartupError, sanitise_error

log = logging.getLogger(__name__)

type _CallHandler = Callable[[GrpcCall], Coroutine[Any, Any, None]]

_ACCEPT_RETRY_SECONDS = 1.0
# A call that ends sooner than this is never watched for cancellation, which saves an operation.
_WATCH_DELAY_SECONDS = 0.025
_MAX_TIMEOUT_SECONDS = 1e12  # gRPC gives a call without a deadline a later one than this.
_SELF_TEST_TIMEOUT_SECONDS = 20
_MIN_JOIN_BYTES = MIB // 4  # gRPC's two copies of a smaller message stay in the CPU cache.
_COPY_BYTES_PER_ITERATION = 4 * MIB
_SLICE_OVERHEAD_BYTES = 4096  # Python's cost for each slice equals that of copying this much.

# The bytes that each Cython type adds to `object`. The offsets below depend on them.
_STRUCT_SIZES = {"ReceiveMessageOperation": 112}
_BUFFER_POINTER_OFFSET = object.__basicsize__ + 96  # In `ReceiveMessageOperation`.
_VTABLE_POINTER_OFFSET, _UN_C_METHOD_INDEX = object.__basicsize__, 1
# The C++ API's way to serve sockets that another process has accepted.
_EXTERNAL_ADDRESS = "external:framelane"
_HANDLE_METHOD_INDEX = 2  # It follows the two entries of the virtual destructor.
_HandleMethod = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_int, ctypes.c_void_p)
# A `grpc_slice` (slice_type.h) is four words: reference count, length, address and padding.
# Without a reference count, its length is one byte, and its data follows inline.
_SLICE_WORD_COUNT, _LENGTH_WORD_INDEX, _INLINE_DATA_OFFSET = 4, 1, 9
_UnboundedWords = ctypes.c_uint64 * (1 << 40)  # ctypes would create a type for each exact length.

# `ctypes.memmove` would release and reacquire the GIL for every slice.
_memcpy = ctypes.PyDLL(None).memcpy
_memcpy.argtypes, _memcpy.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t), None

# All calls share these operations: none owns memory, and none has a result that is read.
_SEND_INITIAL_METADATA = cygrpc.SendInitialMetadataOperation(None, 0)
_SEND_OK_STATUS = cygrpc.SendStatusFromServerOperation((), grpc.StatusCode.OK.value[0], "", 0)
_RECEIVE_CLOSE = cygrpc.ReceiveCloseOnServerOperation(0)


class CompressedMessage(NamedTuple):
    """The result of a read, if the server's `grpc.per_message_decompression` option is 0."""

    data: memoryview


class GrpcServer:
    def __init__(
        self, options: Sequence[tuple[str, int]], get_poll_delay: PollPolicy | None = None
    ) -> None:
        self._loop, self._queue = asyncio.get_running_loop(), CompletionQueue(get_poll_delay)
        self._fd_handler = _FdHandlerPointer()
        self._server = cygrpc.Server([*options, (_EXTERNAL_ADDRESS, self._fd_handler)], False)
        self._server.register_completion_queue(self._queue.raw_queue)
        self._acceptors: list[_Acceptor] = [_Acceptor(self, None, _reject_unknown_method)]
        self._tasks: set[asyncio.Task[None]] = set()
        self._new_calls: dict[GrpcCall, float] = {}  # Their start times, oldest first.
        self._is_running = self._is_watch_scheduled = False
        self._stopped_event = asyncio.Event()

    def add_method(self, path: str, handler: _CallHandler, max_accepts_per_iteration: int) -> None:
        """Registers `handler`. Call this before `start`."""
        self._server.register_method(path)
        self._acceptors += [_Acceptor(self, path, handler)] * max_accepts_per_iteration

    def set_credentials(self, credentials: grpc.ServerCredentials | None) -> None:
        """Call this once, before `start`. None selects plain text."""
        raw_credentials = credentials and credentials._credentials  # type: ignore[attr-defined]
        if not self._server.add_http2_port(_EXTERNAL_ADDRESS.encode(), raw_credentials):
            raise StartupError("gRPC rejected the TLS credentials")

    def adopt_connection(self, fd: int) -> None:
        """Serves a connected, non-blocking socket, and takes ownership of `fd`."""
        if self._is_running:
            self._fd_handler.handle_connection(fd)
        else:
            os.close(fd)

    async def start(self) -> None:
        self._server.start(backup_queue=False)
        self._is_running = True
        for acceptor in self._acceptors:
            self._request_call(acceptor)
        self._acceptors.clear()
        self._queue.start()

    async def wait_until_stopped(self) -> None:
        await self._stopped_event.wait()

    async def stop(self, grace_seconds: float) -> None:
        if not self._is_running:
            return
        self._is_running = False
        self._server.shutdown(self._queue.raw_queue, lambda _: self._stopped_event.set())
        timer = self._loop.call_later(grace_seconds, self._server.cancel_all_calls)
        await self._stopped_event.wait()
        timer.cancel()
        for task in self._tasks:  # A call must not be used after its server is destroyed.
            task.cancel()
        self._new_calls.clear()
        self._server.destroy()
        self._queue.close()

    def _request_call(self, acceptor: _Acceptor) -> None:
        if not self._is_running:
            return
        queue = self._queue.raw_queue
        try:
            if acceptor.path:
                self._server.request_registered_call(queue, queue, acceptor.path, acceptor)
            else:
                self._server.request_call(queue, queue, acceptor)
        except Exception:
            log.exception("Cannot accept a call to %s", acceptor.path or "an unknown method")
            self._loop.call_later(_ACCEPT_RETRY_SECONDS, self._request_call, acceptor)

    async def _serve_call(self, handler: _CallHandler, event: Any) -> None:
        task = asyncio.current_task(self._loop)
        assert task
        try:
            call = GrpcCall(event, self._queue, task)
        except Exception as error:
            event.call.cancel(grpc.StatusCode.INTERNAL.value[0], str(sanitise_error(error)))
            return
        self._tasks.add(task)
        self._new_calls[call] = time.monotonic()
        if not self._is_watch_scheduled:
            self._schedule_watch()
        try:
            await handler(call)
        except asyncio.CancelledError:
            pass
        except Exception as error:
            call.send_status(grpc.StatusCode.INTERNAL, str(sanitise_error(error)))
        finally:
            self._tasks.remove(task)
            self._new_calls.pop(call, None)
            call.task = None

    def _schedule_watch(self) -> None:
        self._is_watch_scheduled = bool(self._new_calls)
        if self._is_watch_scheduled:
            self._loop.call_later(_WATCH_DELAY_SECONDS / 2, self._watch_old_calls)

    def _watch_old_calls(self) -> None:
        latest_start_time = time.monotonic() - _WATCH_DELAY_SECONDS
        for call, start_time in list(self._new_calls.items()):
            if start_time > latest_start_time:
                break
            del self._new_calls[call]
            call.watch_cancellation()
        self._schedule_watch()


class _FdHandlerPointer:
    """A channel argument in which gRPC stores its `TcpServerFdHandler` (tcp_server.h)."""

    def __init__(self) -> None:
        self._pointer = ctypes.c_void_p()

    def __int__(self) -> int:
        return ctypes.addressof(self._pointer)

    def handle_connection(self, fd: int) -> None:
        assert self._pointer.value
        vtable = ctypes.POINTER(ctypes.c_void_p).from_address(self._pointer.value)
        # gRPC only checks that the first descriptor, the listener's, is not negative.
        _HandleMethod(vtable[_HANDLE_METHOD_INDEX])(self._pointer, fd, fd, None)


class _Acceptor(NamedTuple):
    """The tag of each request for a call to `path`, or to any unknown method if that is None."""

    server: GrpcServer
    path: str | None
    handler: _CallHandler

    def __call__(self, event: Any) -> None:
        server, _, handler = self
        if event.success:  # Shutdown fails every pending request.
            asyncio.Task(server._serve_call(handler, event), loop=server._loop, eager_start=True)
        server._request_call(self)


async def _reject_unknown_method(call: GrpcCall) -> None:
    call.send_status(grpc.StatusCode.UNIMPLEMENTED, "Method not found!")


class GrpcCall:
    """One call. Its task is cancelled if the client cancels or the deadline passes."""

    __slots__ = (
        "_has_sent_metadata",
        "_is_watched",
        "_queue",
        "_raw_call",
        "_read",
        "deadline",
        "headers",
        "peer",
        "task",
    )

    def __init__(self, event: Any, queue: CompletionQueue, task: asyncio.Task[Any]) -> None:
        self._raw_call, self._queue = event.call, queue
        self.task: asyncio.Task[Any] | None = task  # None once the call has ended.
        self._is_watched = self._has_sent_metadata = False
        self._read: _Read | None = None  # Started by `try_read_message`.
        self.peer: str = event.call.peer().decode()
        self.headers: dict[str, str | bytes] = dict(event.invocation_metadata)
        timeout = event.call_details.deadline - time.time()
        self.deadline = math.inf if timeout > _MAX_TIMEOUT_SECONDS else time.monotonic() + timeout

    def watch_cancellation(self) -> None:
        """Starts watching now. The server does so for any call that lasts a few milliseconds."""
        if self.task and not self._is_watched:
            self._is_watched = True
            operation = cygrpc.ReceiveCloseOnServerOperation(0)
            self._raw_call.start_server_batch((operation,), self._on_closed)

    def try_read_message(self) -> bytes | None:
        """Returns the next message if it is small and has arrived. Else call `read_message`."""
        read = _Read()
        self._raw_call.start_server_batch(read, read)
        if self._queue.poll_event(read):
            read.is_complete, buffer = True, _get_buffer(read.operation)
            if buffer and buffer.length < _MIN_JOIN_BYTES and not buffer.compression:
                return _convert_message(read.operation)
        self._read = read
        return None

    async def read_message(self) -> bytes | memoryview | CompressedMessage | None:
        """Returns the next message, or None after the last."""
        if self._read is None and (message := self.try_read_message()) is not None:
            return message
        read, self._read = self._read, None
        assert read is not None
        try:
            if not read.is_complete:
                read.waiter = asyncio.get_running_loop().create_future()
                await read.waiter
            if (buffer := _get_buffer(read.operation)) is None:
                await self._check_cancelled()
                return None
            is_compressed = buffer.compression
            joined = await buffer.join_slices() if buffer.should_join_slices() else None
        except BaseException:
            read.discard_message()
            raise
        if joined is None:
            message = _convert_message(read.operation)
            return CompressedMessage(memoryview(message)) if is_compressed else message
        read.discard_message()
        return CompressedMessage(joined) if is_compressed else joined

    async def write_message(self, message: bytes) -> None:
        waiter: asyncio.Future[Any] = asyncio.get_running_loop().create_future()

        def on_sent(event: Any) -> None:
            _wake_waiter(waiter, event.success)  # The event references this function: a cycle.

        self._send_operations([cygrpc.SendMessageOperation(message, 0)], on_sent)
        event = self._queue.poll_event(on_sent)
        if not (event.success if event else await waiter):
            raise asyncio.CancelledError  # The client has cancelled or disconnected.

    def send_status(
        self,
        code: grpc.StatusCode = grpc.StatusCode.OK,
        details: str = "",
        message: bytes | None = None,
        on_sent: EventHandler = lambda _: None,
    ) -> None:
        """Ends the call. `on_sent` runs once the client has read `message` or has cancelled."""
        self.task = None
        operations = [_SEND_OK_STATUS]
        if code is not grpc.StatusCode.OK:
            operations = [cygrpc.SendStatusFromServerOperation((), code.value[0], details, 0)]
        if message is not None:
            operations.append(cygrpc.SendMessageOperation(message, 0))
        if not self._is_watched:  # gRPC cancels a call that is freed without this operation.
            operations.append(_RECEIVE_CLOSE)
        self._send_operations(operations, on_sent)

    def cancel(self, details: str) -> None:
        """Cancels the call with RESOURCE_EXHAUSTED, even after `send_status`.

        A status from `send_status` would wait behind the messages that the client has not read.
        """
        self._raw_call.cancel(grpc.StatusCode.RESOURCE_EXHAUSTED.value[0], details)

    def _send_operations(self, operations: list[object], on_sent: EventHandler) -> None:
        if not self._has_sent_metadata:
            self._has_sent_metadata = True
            operations.append(_SEND_INITIAL_METADATA)
        if error := self._raw_call.start_server_batch(operations, on_sent):
            raise RuntimeError(f"gRPC rejected a batch of operations with the error {error}")

    def _on_closed(self, event: Any) -> None:
        if self.task and event.batch_operations[0].cancelled():
            self.task.cancel()

    async def _check_cancelled(self) -> None:
        """A read has no message both at the end of the requests and after a cancellation."""
        self.watch_cancellation()
        self._queue.poll_event(None)
        await asyncio.sleep(0)


class _Read:
    """A read's tag, and its batch of operations. Convert or discard its message exactly once.

    gRPC iterates over a batch to start it, and again on completion, when it copies the message
    however large it is. This batch is empty the second time.
    """

    __slots__ = ("_operations", "is_complete", "is_discarded", "operation", "waiter")

    def __init__(self) -> None:
        self.operation = cygrpc.ReceiveMessageOperation(0)
        self._operations = iter((self.operation,))
        self.is_complete = self.is_discarded = False
        self.waiter: asyncio.Future[Any] | None = None

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator[object]:
        return self._operations

    def __call__(self, _event: object) -> None:
        self.is_complete = True
        if self.is_discarded:
            self.discard_message()
        elif self.waiter:
            _wake_waiter(self.waiter, None)

    def discard_message(self) -> None:
        """Frees the message once it arrives. gRPC would first copy it twice, unless it is empty."""
        self.is_discarded = True
        if self.is_complete and (buffer := _get_buffer(self.operation)):
            buffer.clear_slices()
            _convert_message(self.operation)


class _ByteBuffer(ctypes.Structure):
    """A `grpc_byte_buffer` (grpc_types.h), up to the `length` of its `grpc_slice_buffer`."""

    _fields_ = (
        ("reserved", ctypes.c_void_p),
        ("type", ctypes.c_int),
        ("padding", ctypes.c_int),
        ("compression", ctypes.c_int),
        ("base_slices", ctypes.c_void_p),
        ("slices", ctypes.POINTER(ctypes.c_uint64)),
        ("count", ctypes.c_size_t),
        ("capacity", ctypes.c_size_t),
        ("length", ctypes.c_size_t),
    )

    def should_join_slices(self) -> bool:
        """gRPC joins small slices faster, so they qualify only if it would block the loop."""
        min_bytes = max(_MIN_JOIN_BYTES, _SLICE_OVERHEAD_BYTES * self.count)
        return bool(self.length >= min(min_bytes, _COPY_BYTES_PER_ITERATION))

    async def join_slices(self) -> memoryview:
        """Copies the message once, yielding to the event loop every few megabytes."""
        # NumPy does not zero the memory, and uses huge pages where they are enabled.
        joined = np.empty(self.length, np.uint8)
        words, base_address = self.slices, ctypes.addressof(self.slices.contents)
        destination = joined.ctypes.data
        end_address, cost_bytes = destination + len(joined), 0
        for index in range(0, _SLICE_WORD_COUNT * self.count, _SLICE_WORD_COUNT):
            reference_count, length, source = words[index : index + 3]
            if not reference_count:
                length, source = length & 0xFF, base_address + 8 * index + _INLINE_DATA_OFFSET
            assert destination + length <= end_address
            _memcpy(destination, source, length)
            destination += length
            cost_bytes += length + _SLICE_OVERHEAD_BYTES
            if cost_bytes >= _COPY_BYTES_PER_ITERATION:
                cost_bytes = 0
                await asyncio.sleep(0)
        assert destination == end_address
        return joined.data.toreadonly()

    def clear_slices(self) -> None:
        """Sets every length to 0. Freeing a slice uses only its reference count."""
        if self.count:
            memory = _UnboundedWords.from_address(ctypes.addressof(self.slices.contents))
            words = np.frombuffer(memory, np.uint64, _SLICE_WORD_COUNT * self.count)
            words[_LENGTH_WORD_INDEX::_SLICE_WORD_COUNT] = 0
        self.length = 0


def _get_buffer(operation: object) -> _ByteBuffer | None:
    address = ctypes.c_void_p.from_address(id(operation) + _BUFFER_POINTER_OFFSET).value
    return _ByteBuffer.from_address(address) if address else None


def _convert_message(operation: Any) -> bytes:
    """Copies a completed read's message, and frees gRPC's buffer."""
    _get_un_c_method()(operation)
    message: bytes = operation.message()
    return message


@functools.cache
def _get_un_c_method() -> Callable[[object], None]:
    """Returns `ReceiveMessageOperation.un_c`, which Cython does not export to Python."""
    operation = cygrpc.ReceiveMessageOperation(0)
    vtable = ctypes.POINTER(ctypes.c_void_p).from_address(id(operation) + _VTABLE_POINTER_OFFSET)
    return ctypes.PYFUNCTYPE(None, ctypes.py_object)(vtable[_UN_C_METHOD_INDEX])


def _wake_waiter(waiter: asyncio.Future[object], result: object) -> None:
    if not waiter.cancelled():
        waiter.set_result(result)


async def run_self_test() -> None:
    """Raises `StartupError` unless the installed grpcio's private API behaves as expected."""
    try:
        # First, because a wrong offset would crash the process.
        sizes = {
            name: getattr(cygrpc, name).__basicsize__ - object.__basicsize__
            for name in _STRUCT_SIZES
        }
        if sizes != _STRUCT_SIZES:
            raise ValueError(f"expected struct sizes {_STRUCT_SIZES}, got {sizes}")
        await asyncio.wait_for(_make_test_calls(), _SELF_TEST_TIMEOUT_SECONDS)
    except Exception as error:
        cause = " ".join(repr(error).split())  # gRPC's errors span several lines.
        raise StartupError(
            f"grpcio {grpc.__version__} failed the self-test of its private API ({cause}); "
            "install the grpcio version that framelane[server] requires"
        ) from error


async def _make_test_calls() -> None:
    """Echoes a large message and cancels a compressed one, on a temporary Unix socket."""

    async def echo_message(call: GrpcCall) -> None:
        message = await call.read_message()
        if isinstance(message, bytes | memoryview):
            call.send_status(message=bytes(message))
        else:
            call.cancel(type(message).__name__)

    name, path = f"framelane-{os.urandom(16).hex()}", "/SelfTest/Echo"
    server = GrpcServer([("grpc.per_message_decompression", 0)])
    server.add_method(path, echo_message, 1)
    server.set_credentials(None)
    await server.start()
    try:
        options = [("grpc.enable_http_proxy", 0)]
        async with grpc.aio.insecure_channel(f"unix-abstract:{name}", options) as channel:
            with socket.create_server(f"\0{name}", family=socket.AF_UNIX) as listener:
                listener.setblocking(False)
                channel.get_state(try_to_connect=True)
                connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            server.adopt_connection(connection.detach())
            echo: Any = channel.unary_unary(path)
            if await echo(message := os.urandom(2 * _MIN_JOIN_BYTES)) != message:
                raise ValueError("a large message was corrupted")
            details = await echo(bytes(1024), compression=grpc.Compression.Gzip).details()
            if details != CompressedMessage.__name__:
                raise ValueError(f"cancelling a compressed call returned {details!r}")
    finally:
        await server.stop(1)  # Without a grace period, the closing channel logs an error.
