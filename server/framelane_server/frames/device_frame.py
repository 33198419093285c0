"""Decoded frames in a device's memory, and the pool that all its models share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from framelane_server.common.memory import Allocator
from framelane_server.frames.layout import FrameLayout


class FramePool(Allocator):
    """Allocates addresses in one range of GPU or host memory. Only the event loop uses it."""

    def __init__(self, memory: object, address: int, byte_count: int) -> None:
        """`memory` owns the range, and lives as long as the pool."""
        super().__init__(address, byte_count)
        self._memory = memory

    async def reserve_block(self, byte_count: int) -> FrameBlock:
        return FrameBlock(self, await self.allocate(byte_count), byte_count)

    def try_reserve_block(self, byte_count: int) -> FrameBlock | None:
        address = self.try_allocate(byte_count)
        return None if address is None else FrameBlock(self, address, byte_count)


class BlockOwner(Protocol):
    """A `FramePool`, or a video stream's buffers."""

    def free(self, address: int, byte_count: int, /) -> None: ...


class FrameBlock:
    """The pool memory of one batch. It returns to the pool with its last reference."""

    __slots__ = ("_pool", "_reference_count", "address", "end")

    def __init__(self, pool: BlockOwner, address: int, byte_count: int) -> None:
        self._pool, self.address, self.end = pool, address, address + byte_count
        self._reference_count = 1

    def add_reference(self) -> None:
        self._reference_count += 1

    def release_reference(self) -> None:
        self._reference_count -= 1
        if not self._reference_count:
            self._pool.free(self.address, self.end - self.address)


class DeviceFrame(NamedTuple):
    """It outlives the batch that decoded it while `block` has a reference."""

    layout: FrameLayout | None  # None if only a job's sample records describe it.
    address: int
    block: FrameBlock


class Decoder[InputT](Protocol):
    """Decodes on one CUDA stream."""

    def launch_decode(
        self, inputs: Sequence[tuple[InputT, int]], block: FrameBlock, address: int
    ) -> list[list[DeviceFrame]]:
        """Returns the frames of each input, which is a header and the address of its bytes.

        The frames fill `block` from `address` on. Share one only after the stream has completed
        and `get_failed_indices` has not listed its input.
        """

    def get_failed_indices(self) -> list[int]:
        """Returns the inputs that failed. Their frames can hold another request's pixels."""
