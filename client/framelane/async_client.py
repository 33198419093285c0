"""The asyncio client."""
# ruff: noqa: ASYNC109 - a timeout is sent to the server, which `asyncio.timeout` cannot do

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, aclosing, closing, contextmanager
from typing import Self, Unpack

import numpy as np
from numpy.typing import ArrayLike, NDArray

from framelane.base_client import BaseClient, Options, RoutingOptions, VideoOptions
from framelane.batching import IMAGES_PER_REQUEST, MATERIALIZED_TYPES
from framelane.frames import Image, RawFrame
from framelane.results import Models, Result, StreamResult, Tensors
from framelane.streaming import Frame
from framelane.video import VideoResult
from framelane.video_urls import Source
from framelane.waiting import (
    AsyncIteratorAdapter,
    LoopWaiter,
    PrefetchingWaiter,
    ThreadWaiter,
    Waiter,
)

_LOOP_WAITER = LoopWaiter()
_THREAD_WAITER = ThreadWaiter()


class AsyncClient(BaseClient):
    """Client's methods as coroutines and async generators, which also accept async iterables.

    It is not bound to an event loop. Cancelling a task cancels its calls.
    """

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await _THREAD_WAITER.run_function(self._close)

    async def infer(
        self,
        images: Iterable[Image] | AsyncIterable[Image],
        model: str | None = None,
        *,
        timeout: float | None = None,
        **options: Unpack[Options],
    ) -> list[Result]:
        """Return one result for each image, in order. See `Client.infer`."""
        if isinstance(images, (list, tuple)) and len(images) == 1:
            waiter = _LOOP_WAITER if _can_encode_inline(images) else _THREAD_WAITER
            return [await self._infer_image(waiter, images[0], model, timeout, options)]
        async with aclosing(self.map(images, model, timeout=timeout, **options)) as results:
            return [result async for result in results]

    async def map(
        self,
        images: Iterable[Image] | AsyncIterable[Image],
        model: str | None = None,
        *,
        timeout: float | None = None,
        **options: Unpack[Options],
    ) -> AsyncGenerator[Result]:
        """Like `infer`, but yield the results, so memory use is independent of the image count."""
        with (
            _open_iterable(images) as (source, waiter),
            closing(self._create_pipeline(source, model, timeout, options)) as pipeline,
        ):
            while results := await pipeline.get_next_results(waiter):
                for result in results:
                    yield result

    async def stream(
        self,
        frames: Iterable[Frame] | AsyncIterable[Frame],
        model: str | None = None,
        *,
        drop_stale: bool = False,
        track: bool = False,
        **options: Unpack[Options],
    ) -> AsyncGenerator[StreamResult]:
        """Send each frame when it is available, and yield the results. See `Client.stream`."""
        with (
            _open_iterable(frames) as (source, _),
            closing(PrefetchingWaiter(read_count=1)) as waiter,
            closing(self._create_stream(source, model, drop_stale, track, options)) as stream,
        ):
            groups = stream.iterate_result_groups()
            while results := await waiter.read_next_item(groups):
                for result in results:
                    yield result

    async def infer_video(
        self, source: Source, model: str | None = None, **options: Unpack[VideoOptions]
    ) -> AsyncGenerator[VideoResult]:
        """Yield a result for each frame of a video. See `Client.infer_video`."""
        with (
            closing(PrefetchingWaiter()) as waiter,
            closing(self._create_video_stream(source, model, options)) as stream,
        ):
            groups = stream.iterate_result_groups()
            while results := await waiter.read_next_item(groups):
                for result in results:
                    yield result

    async def infer_tensors(
        self,
        inputs: Mapping[str, ArrayLike],
        model: str | None = None,
        *,
        outputs: Sequence[str] = (),
        timeout: float | None = None,
        **options: Unpack[RoutingOptions],
    ) -> Tensors:
        return await self._infer_tensors(_LOOP_WAITER, inputs, model, outputs, timeout, options)

    async def embed_texts(
        self,
        texts: Iterable[str],
        model: str | None = None,
        *,
        normalise: bool | None = None,
        version: int | None = None,
        timeout: float | None = None,
    ) -> NDArray[np.float32]:
        """Return a row for each text, in the space of the model's image embeddings."""
        return await self._embed_texts(_LOOP_WAITER, texts, model, normalise, version, timeout)

    async def models(self, *, timeout: float | None = None) -> Models:
        return await self._list_models(_LOOP_WAITER, timeout)

    async def register_system_memory(self, name: str, key: str, size: int, offset: int = 0) -> None:
        await self._register_memory(
            _LOOP_WAITER, name=name, system_key=key, size=size, offset=offset
        )

    async def register_cuda_memory(
        self, name: str, handle: bytes, size: int, offset: int = 0
    ) -> None:
        await self._register_memory(
            _LOOP_WAITER, name=name, cuda_ipc_handle=handle, size=size, offset=offset
        )

    async def unregister_memory(self, name: str) -> None:
        await self._unregister_memory(_LOOP_WAITER, name)


def _can_encode_inline(images: Iterable[object]) -> bool:
    """Return whether encoding `images` on the event loop is faster than using a thread."""
    return all(isinstance(image, (bytes, np.ndarray, RawFrame)) for image in images)


@contextmanager
def _open_iterable[T](
    items: Iterable[T] | AsyncIterable[T],
) -> Iterator[tuple[Iterable[T], Waiter]]:
    """Yield a synchronous iterable over `items`, and the waiter that reads it."""
    if isinstance(items, MATERIALIZED_TYPES) and len(items) <= IMAGES_PER_REQUEST:
        yield items, _LOOP_WAITER if _can_encode_inline(items) else _THREAD_WAITER
        return
    with ExitStack() as stack:
        waiter = stack.enter_context(closing(PrefetchingWaiter()))
        if isinstance(items, AsyncIterable):
            items = stack.enter_context(closing(AsyncIteratorAdapter(items)))
        yield items, waiter
