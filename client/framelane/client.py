"""The blocking client."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any, Self, Unpack

import numpy as np
from numpy.typing import ArrayLike, NDArray

from framelane.base_client import BaseClient, Options, RoutingOptions, VideoOptions
from framelane.frames import Image
from framelane.pipelining import RequestPipeline
from framelane.results import Models, Result, StreamResult, Tensors
from framelane.streaming import Frame, Stream
from framelane.video import VideoResult, VideoStream
from framelane.video_urls import Source
from framelane.waiting import Waiter, run_blocking

_WAITER = Waiter()


class Client(BaseClient):
    """A thread-safe client. A failed call raises FramelaneError."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connections and cancel their calls."""
        self._close()

    def infer(
        self,
        images: Iterable[Image],
        model: str | None = None,
        *,
        timeout: float | None = None,
        **options: Unpack[Options],
    ) -> list[Result]:
        """Return one result for each image, in order. An invalid image sets its result's `error`.

        `model` may be omitted if the server has only one. `timeout` is the total, in seconds.
        The options are `top_k`, `min_score`, `logits`, `candidate_labels`, `tile_size`,
        `tile_overlap`, `normalise`, `version` and `priority`.
        """
        if isinstance(images, (list, tuple)) and len(images) == 1:
            return [run_blocking(self._infer_image(_WAITER, images[0], model, timeout, options))]
        return list(self.map(images, model, timeout=timeout, **options))

    def map(
        self,
        images: Iterable[Image],
        model: str | None = None,
        *,
        timeout: float | None = None,
        **options: Unpack[Options],
    ) -> Generator[Result]:
        """Like `infer`, but yield the results, so memory use is independent of the image count."""
        return _iterate_results(self._create_pipeline(images, model, timeout, options))

    def stream(
        self,
        frames: Iterable[Frame],
        model: str | None = None,
        *,
        drop_stale: bool = False,
        track: bool = False,
        **options: Unpack[Options],
    ) -> Generator[StreamResult]:
        """Send each image or `(id, image)` pair when it is available, and yield results in order.

        Another thread iterates `frames`, and copies each frame before it requests the next. With
        `drop_stale`, a newer frame replaces one that is queued for a busy server. With `track`,
        detections get a `track_id`. Closing the generator, as leaving a `for` loop over it does,
        cancels the call.
        """
        return _iterate_stream(self._create_stream(frames, model, drop_stale, track, options))

    def infer_video(
        self, source: Source, model: str | None = None, **options: Unpack[VideoOptions]
    ) -> Generator[VideoResult]:
        """Yield a result for each frame of a video file, binary file object or camera URL.

        The server decodes it. The options are those of `infer`, and `max_fps`, `keyframes_only`,
        `track`, `drop_stale`, `reconnect_seconds` and `timeout`. Closing the generator cancels it.
        """
        return _iterate_stream(self._create_video_stream(source, model, options))

    def infer_tensors(
        self,
        inputs: Mapping[str, ArrayLike],
        model: str | None = None,
        *,
        outputs: Sequence[str] = (),
        timeout: float | None = None,
        **options: Unpack[RoutingOptions],
    ) -> Tensors:
        """Run the network without preprocessing. Empty `outputs` selects all outputs."""
        return run_blocking(self._infer_tensors(_WAITER, inputs, model, outputs, timeout, options))

    def embed_texts(
        self,
        texts: Iterable[str],
        model: str | None = None,
        *,
        normalise: bool | None = None,
        version: int | None = None,
        timeout: float | None = None,
    ) -> NDArray[np.float32]:
        """Return a row for each text, in the space of the model's image embeddings."""
        return run_blocking(self._embed_texts(_WAITER, texts, model, normalise, version, timeout))

    def models(self, *, timeout: float | None = None) -> Models:
        """List the served models. The list's `load_errors` has those that failed to load."""
        return run_blocking(self._list_models(_WAITER, timeout))

    def register_system_memory(self, name: str, key: str, size: int, offset: int = 0) -> None:
        """Register part of a POSIX shared-memory object as `name`. `key` is its shm_open name."""
        run_blocking(
            self._register_memory(_WAITER, name=name, system_key=key, size=size, offset=offset)
        )

    def register_cuda_memory(self, name: str, handle: bytes, size: int, offset: int = 0) -> None:
        """Register memory on the server's GPU as `name`. `handle` is its `cudaIpcMemHandle_t`."""
        run_blocking(
            self._register_memory(
                _WAITER, name=name, cuda_ipc_handle=handle, size=size, offset=offset
            )
        )

    def unregister_memory(self, name: str) -> None:
        """Unregister `name`. Fails with FAILED_PRECONDITION while a frame is using the memory."""
        run_blocking(self._unregister_memory(_WAITER, name))


def _iterate_stream(stream: Stream | VideoStream) -> Generator[Any]:
    with closing(stream):
        for results in stream.iterate_result_groups():
            yield from results


def _iterate_results(pipeline: RequestPipeline) -> Generator[Result]:
    with closing(pipeline):
        while results := run_blocking(pipeline.get_next_results(_WAITER)):
            yield from results
