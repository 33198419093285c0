"""Dispatches calls to service methods, after checking their credentials and the server's limits."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncIterator, Awaitable, Callable

from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from framelane_server.api.grpc_server import GrpcCall, GrpcServer
from framelane_server.api.interceptor import INFERENCE_METHODS, RequestInterceptor
from framelane_server.api.parsing import MessageBytes, parse_message
from framelane_server.api.receiver import MessageReceiver
from framelane_server.common.concurrency import PrioritySemaphore
from framelane_server.common.errors import (
    DeadlineExceededError,
    FramelaneError,
    InvalidInputError,
    UnavailableError,
    drop_traceback,
    get_status_code,
    get_status_name,
    sanitise_error,
)
from framelane_server.frontend.call import CallContext

# Calls are accepted much faster than they are read. A burst then waits behind the interceptor,
# which counts it and rejects the excess, and not inside gRPC, which can only cancel it.
_INFERENCE_ACCEPTS_PER_ITERATION = 512
_OTHER_ACCEPTS_PER_ITERATION = 16
_READS_PER_ITERATION = 64
_MAX_DETAILS_LENGTH = 1000  # A client drops a status of more than a few kilobytes.


def add_service(
    server: GrpcServer,
    descriptor: ServiceDescriptor,
    service: object,
    interceptor: RequestInterceptor,
    receiver: MessageReceiver,
) -> None:
    """Registers the methods of `service` that `descriptor` names.

    Each accepts a request, or an iterator of requests, and a `CallContext`. It returns a response,
    which may be serialised, or yields several. The optional `service.parsers` maps method names to
    deserialisers.
    """
    for method in descriptor.methods:
        if hasattr(service, method.name):
            handler = _MethodHandler(method, service, interceptor, receiver)
            is_inference = method.name in INFERENCE_METHODS
            server.add_method(
                f"/{descriptor.full_name}/{method.name}",
                handler.handle_stream if method.server_streaming else handler.handle_unary,
                _INFERENCE_ACCEPTS_PER_ITERATION if is_inference else _OTHER_ACCEPTS_PER_ITERATION,
            )


class _MethodHandler:
    def __init__(
        self,
        method: MethodDescriptor,
        service: object,
        interceptor: RequestInterceptor,
        receiver: MessageReceiver,
    ) -> None:
        self._name, self._invoke = method.name, getattr(service, method.name)
        self._is_client_streaming, self._input_type = method.client_streaming, method.input_type
        custom_parser = getattr(service, "parsers", {}).get(method.name)
        self._deserialise = custom_parser or GetMessageClass(method.input_type).FromString
        self._interceptor, self._receiver = interceptor, receiver
        self._pending_writes = interceptor.stalls.writes
        self._read_permits = PrioritySemaphore(_READS_PER_ITERATION)
        self._read_count = 0  # The permits in use in this loop iteration.
        self._loop = asyncio.get_running_loop()

    async def handle_unary(self, call: GrpcCall) -> None:
        """Avoids `intercept_call`, whose generator costs as much as all of admission."""
        interceptor, context = self._interceptor, self._create_context(call)
        start_time, status = time.perf_counter(), "CANCELLED"
        try:
            interceptor.start_call(context, call.headers)
            response = await self._invoke(await self._read_unary(call, context), context)
            # gRPC can detect this late, and would send OK with an error for each expired image.
            if time.monotonic() > context.deadline:
                raise DeadlineExceededError("the deadline passed")
            data = response if type(response) is bytes else response.SerializeToString()
            status = "OK"
        except Exception as raised:
            status = get_status_name(error := sanitise_error(raised))
            _send_error(call, error)
            del error
        else:
            on_sent = interceptor.track_unsent_response(context, len(data))
            self._pending_writes[context] = time.monotonic(), len(data), call.cancel
            call.send_status(message=data, on_sent=on_sent)
        finally:
            interceptor.finish_call(context, call.headers, status, start_time)

    async def handle_stream(self, call: GrpcCall) -> None:
        context = self._create_context(call)
        try:
            with self._interceptor.intercept_call(context, call.headers):
                call.watch_cancellation()
                requests = _RequestIterator(functools.partial(self._read_request, call, context))
                argument = (
                    requests if self._is_client_streaming else await self._read_unary(call, context)
                )
                async with contextlib.aclosing(self._invoke(argument, context)) as responses:
                    async for response in responses:
                        await self._write_response(call, context, response)
                if requests.interrupt_details:
                    raise UnavailableError(requests.interrupt_details)
        except FramelaneError as error:
            _send_error(call, error)
        else:
            call.send_status()

    def _create_context(self, call: GrpcCall) -> CallContext:
        usage = self._interceptor.get_usage(call.peer)
        return CallContext(self._name, call.deadline, call.peer, usage, self._is_client_streaming)

    async def _read_request(self, call: GrpcCall, context: CallContext) -> object:
        data: MessageBytes | None = self._receiver.try_read_message(call, context)
        if data is None and (data := await self._receiver.wait_for_message(call, context)) is None:
            return None
        if not context.is_streaming:
            context.message_bytes = len(data)
        return parse_message(data, self._input_type, self._deserialise, self._receiver.config)

    async def _read_unary(self, call: GrpcCall, context: CallContext) -> object:
        if not context.is_authenticated:  # Such a probe must not make the server buffer a message.
            return self._deserialise(b"")
        if not self._read_permits.try_acquire(1):
            await self._read_permits.acquire(1, 0)
        if not self._read_count:
            self._loop.call_soon(self._release_read_permits)
        self._read_count += 1
        request = await self._read_request(call, context)
        if request is None:
            raise InvalidInputError("the call has no request")
        return request

    def _release_read_permits(self) -> None:
        read_count, self._read_count = self._read_count, 0
        self._read_permits.release(read_count)

    async def _write_response(self, call: GrpcCall, context: CallContext, message: Message) -> None:
        data = message.SerializeToString()
        self._pending_writes[context] = time.monotonic(), len(data), call.cancel
        try:
            await call.write_message(data)
        finally:
            self._pending_writes.pop(context, None)


class _RequestIterator(AsyncIterator[object]):
    """Ends normally on `UnavailableError`, so that the requests already read get responses."""

    def __init__(self, read_request: Callable[[], Awaitable[object]]) -> None:
        self._read_request = read_request
        self.interrupt_details = ""

    async def __anext__(self) -> object:
        try:
            if (request := await self._read_request()) is not None:
                return request
        except UnavailableError as error:
            self.interrupt_details = str(error)
            drop_traceback(error)
        raise StopAsyncIteration


def _send_error(call: GrpcCall, error: FramelaneError) -> None:
    call.send_status(get_status_code(error), str(error)[:_MAX_DETAILS_LENGTH])
    drop_traceback(error)
