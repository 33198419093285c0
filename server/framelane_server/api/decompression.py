"""Decompresses gRPC messages within a memory budget.

gRPC would decompress every message as it arrives, with no limit on their total size.
"""

from __future__ import annotations

import asyncio
import contextlib
import weakref
import zlib
from concurrent.futures import ThreadPoolExecutor

from framelane_server.common.concurrency import PrioritySemaphore
from framelane_server.common.config import MIB, Config
from framelane_server.common.errors import InvalidInputError, OverloadedError

_SMALL_MESSAGE_BYTES = 4 * MIB
_MAX_BUDGET_MIB = 256  # A larger budget would only lengthen the device's queue.
_CHUNK_BYTES = MIB
_THREAD_COUNT = 2
_GZIP_OR_DEFLATE = 32 + zlib.MAX_WBITS


class _Output(bytearray):
    """Unlike `bytearray`, supports weak references."""


class _Reservation:
    def __init__(self, budget: PrioritySemaphore, byte_count: int) -> None:
        self._budget, self._byte_count = budget, byte_count
        self._loop = asyncio.get_running_loop()

    def shrink_to(self, byte_count: int) -> None:
        self._budget.release(self._byte_count - byte_count)
        self._byte_count = byte_count

    def release_threadsafe(self) -> None:
        with contextlib.suppress(RuntimeError):  # The loop is closed.
            self._loop.call_soon_threadsafe(self.shrink_to, 0)


class _SizeClass:
    """Messages of up to `max_bytes`, with their own budget and threads."""

    def __init__(self, max_bytes: int, budget_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.budget = PrioritySemaphore(budget_bytes + max_bytes)
        self._threads = ThreadPoolExecutor(_THREAD_COUNT, "decompress")
        self._idle_threads = asyncio.Semaphore(_THREAD_COUNT)

    async def decompress(self, data: memoryview) -> memoryview | None:
        """Returns None if the output exceeds `max_bytes`, which is reserved meanwhile."""
        async with self._idle_threads:
            await self.budget.acquire(self.max_bytes, 0)
            output, reservation = _Output(), _Reservation(self.budget, self.max_bytes)
            # The output outlives this call: requests, streams and decoders retain views of it.
            weakref.finalize(output, reservation.release_threadsafe)
            await asyncio.get_running_loop().run_in_executor(
                self._threads, _inflate_into, output, data, self.max_bytes
            )
        if len(output) > self.max_bytes:
            return None
        reservation.shrink_to(len(output))
        return memoryview(output).toreadonly()


class Decompressor:
    """A message waits, still compressed, while decompressed ones fill the budget."""

    def __init__(self, config: Config) -> None:
        self._max_bytes = config.max_request_mib * MIB
        # Every message starts in the smallest class, so small ones never wait for large ones.
        sizes = sorted({min(_SMALL_MESSAGE_BYTES, self._max_bytes), self._max_bytes})
        budget_bytes = min(config.max_queued_mib, _MAX_BUDGET_MIB) * MIB
        self._size_classes = [_SizeClass(size, budget_bytes) for size in sizes]

    @property
    def is_blocked(self) -> bool:
        """Whether a message is waiting for the budget."""
        return any(size_class.budget.has_waiters for size_class in self._size_classes)

    async def decompress(self, data: memoryview) -> memoryview:
        for size_class in self._size_classes:
            try:
                message = await size_class.decompress(data)
            except zlib.error as error:
                error.__traceback__ = None  # Its frames retain the output and its reservation.
                raise InvalidInputError(f"the compressed message is invalid: {error}") from None
            if message is not None:
                return message
        # Clients recognise "larger than max", gRPC's wording, and do not retry.
        raise OverloadedError(
            f"the decompressed message is larger than max ({self._max_bytes} bytes, "
            "--max-request-mib)"
        )


def _inflate_into(output: bytearray, data: memoryview, max_bytes: int) -> None:
    """Stops once `output` exceeds `max_bytes`."""
    inflater = zlib.decompressobj(_GZIP_OR_DEFLATE)
    for offset in range(0, len(data), _CHUNK_BYTES):
        chunk: bytes | memoryview = data[offset : offset + _CHUNK_BYTES]
        while chunk:
            output += inflater.decompress(chunk, _CHUNK_BYTES)
            if len(output) > max_bytes:
                return
            if inflater.unused_data:
                raise zlib.error("data follows the end of the compressed stream")
            chunk = inflater.unconsumed_tail
    if data and not inflater.eof:
        raise zlib.error("the compressed stream is truncated")
