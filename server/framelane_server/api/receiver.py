"""Reads gRPC messages within the memory limits."""

from __future__ import annotations

import asyncio
import functools
import logging
import mmap
import os
import time
from typing import Any

from framelane_server.api.decompression import Decompressor
from framelane_server.api.grpc_server import CompressedMessage, GrpcCall
from framelane_server.api.interceptor import PROBE_METHODS
from framelane_server.api.parsing import MessageBytes
from framelane_server.common.config import MIB, Config
from framelane_server.common.errors import (
    FramelaneError,
    OverloadedError,
    UnavailableError,
)
from framelane_server.common.memory import loading_model_keys, release_free_memory
from framelane_server.frontend.admission import AdmissionController
from framelane_server.frontend.call import CallContext
from framelane_server.frontend.stalls import StallTracker

log = logging.getLogger(__name__)

_MEMORY_CHECK_INTERVAL_SECONDS = 0.05
_MEMORY_CHECK_RETRY_SECONDS = 1.0
_LOW_MEMORY_DETAILS = "too many large messages are in transit; retry later"
_STOPPING_DETAILS = "the server is stopping; send the remaining frames to another server"


class MessageReceiver:
    """Reads gRPC messages, and interrupts pending reads when memory is low.

    gRPC reports a message's size only after receiving all of it, and its memory quota has no
    Python binding. So the process's memory use is polled while messages are read.
    """

    def __init__(
        self, config: Config, admission: AdmissionController, stalls: StallTracker
    ) -> None:
        self.config, self._admission, self._stalls = config, admission, stalls
        self._decompressor = Decompressor(config)
        # Enough for the admitted requests, the files being decoded and one more message.
        message_mib = 3 * config.max_queued_mib + config.max_request_mib + 256
        self._max_growth_bytes = message_mib * MIB + 10 * config.max_pixels
        self._pending_reads: dict[asyncio.Task[Any], bool] = {}  # True for a stream.
        self._interrupt_errors: dict[asyncio.Task[Any], FramelaneError] = {}
        self._is_check_scheduled = self._is_stopping = False
        self._over_limit_count = 0  # Of consecutive memory checks.
        self.reset_memory_baseline()

    def reset_memory_baseline(self) -> None:
        """Call this when the models change, since they may be in this process."""
        self._max_private_bytes = _get_private_bytes() + self._max_growth_bytes

    def try_read_message(self, call: GrpcCall, context: CallContext) -> bytes | None:
        """Returns the next message if that needs no wait. Else call `wait_for_message` at once."""
        if context.is_streaming:
            if self._is_stopping:
                raise UnavailableError(_STOPPING_DETAILS)
        elif self._over_limit_count and context.method not in PROBE_METHODS:
            raise OverloadedError(_LOW_MEMORY_DETAILS)
        if not self._is_check_scheduled:
            self._schedule_check(_MEMORY_CHECK_INTERVAL_SECONDS)
        return call.try_read_message()

    async def wait_for_message(self, call: GrpcCall, context: CallContext) -> MessageBytes | None:
        """Returns the next message, decompressed, or None after the last."""
        task = asyncio.current_task()
        assert task
        self._pending_reads[task] = context.is_streaming
        end_read = functools.partial(self._end_idle_read, task)
        self._stalls.reads[context] = time.monotonic(), 0, end_read
        try:
            try:
                message = await call.read_message()
            finally:
                self._stalls.reads.pop(context, None)
            if isinstance(message, CompressedMessage):
                return await self._decompressor.decompress(message.data)
            return message
        except asyncio.CancelledError:
            if task in self._interrupt_errors and not task.uncancel():
                raise self._interrupt_errors[task] from None
            raise
        finally:
            self._pending_reads.pop(task, None)
            self._interrupt_errors.pop(task, None)

    def stop_streams(self) -> None:
        self._is_stopping = True
        for task, is_streaming in list(self._pending_reads.items()):
            if is_streaming:
                self._interrupt_read(task, UnavailableError(_STOPPING_DETAILS))

    def _end_idle_read(self, task: asyncio.Task[Any], details: str) -> None:
        if task in self._pending_reads:  # UNAVAILABLE lets a stream send its remaining responses.
            error_type = UnavailableError if self._pending_reads[task] else OverloadedError
            self._interrupt_read(task, error_type(details))

    def _interrupt_read(self, task: asyncio.Task[Any], error: FramelaneError) -> None:
        del self._pending_reads[task]
        self._interrupt_errors[task] = error
        task.cancel()

    def _schedule_check(self, delay_seconds: float) -> None:
        self._is_check_scheduled = True
        asyncio.get_running_loop().call_later(delay_seconds, self._check_memory)

    def _check_memory(self) -> None:
        delay_seconds = _MEMORY_CHECK_INTERVAL_SECONDS
        try:
            self._enforce_memory_limit()
        except Exception:
            log.exception("Cannot check the front end's memory use")
            self._over_limit_count, delay_seconds = 0, _MEMORY_CHECK_RETRY_SECONDS
        self._is_check_scheduled = False
        if self._pending_reads or self._over_limit_count:
            self._schedule_check(delay_seconds)

    def _enforce_memory_limit(self) -> None:
        if loading_model_keys:  # No request causes that growth.
            self.reset_memory_baseline()
        if is_over_limit := _get_private_bytes() > self._max_private_bytes:
            release_free_memory()
            is_over_limit = _get_private_bytes() > self._max_private_bytes
        self._over_limit_count = self._over_limit_count + 1 if is_over_limit else 0
        if self._over_limit_count > 4 and not (self._pending_reads or self._admission.byte_count):
            self.reset_memory_baseline()  # No request holds the memory, so rejections cannot help.
        for task, is_streaming in list(self._pending_reads.items()) if is_over_limit else ():
            # A stream with a pending read is probably idle, so unary calls are interrupted first.
            if self._over_limit_count > 1 or not is_streaming:
                self._interrupt_read(task, OverloadedError(_LOW_MEMORY_DETAILS))
        if is_over_limit or self._decompressor.is_blocked:
            self._stalls.reclaim_memory()


@functools.cache
def _open_statm() -> int:
    """The descriptor stays open, because connections can exhaust the process's descriptors."""
    return os.open("/proc/self/statm", os.O_RDONLY)


def _get_private_bytes() -> int:
    _, resident_pages, shared_pages, *_ = map(int, os.pread(_open_statm(), 256, 0).split())
    return (resident_pages - shared_pages) * mmap.PAGESIZE
