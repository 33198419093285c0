"""The logic that Client and AsyncClient share. They differ only in their `Waiter`."""
# ruff: noqa: ASYNC109 - a timeout is sent to the server, which `asyncio.timeout` cannot do

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypedDict

import numpy as np
from google.protobuf.message import Message
from numpy.typing import ArrayLike, NDArray

from framelane import DEFAULT_ADDRESS, DEFAULT_CONNECTIONS, DEFAULT_RETRY_SECONDS
from framelane.batching import iterate_batches
from framelane.coalescing import RequestCoalescer
from framelane.connections import ConnectionPool
from framelane.encoding import encode_image_field, reject_single_image
from framelane.frames import Image
from framelane.pipelining import RequestPipeline
from framelane.results import Models, Result, Tensors
from framelane.retry import RetryingCall, RetryPolicy
from framelane.security import TLS
from framelane.streaming import Frame, Stream
from framelane.video import VideoStream
from framelane.video_urls import Source
from framelane.waiting import Waiter
from framelane_proto.v1 import vision_pb2 as pb


class RoutingOptions(TypedDict, total=False):
    version: int | None  # The latest by default.
    priority: int | None  # 1 is the highest, and 2 the default.


class Options(RoutingOptions, total=False):
    top_k: int | None  # By default, 5 classes or the detector's limit.
    min_score: float | None  # For a detector. The default is the model's.
    logits: bool  # Also return the network's raw output.
    candidate_labels: Sequence[str] | None  # For a zero-shot model. The default is the model's.
    tile_size: int | None  # In pixels; 0 disables tiling. The default is the model's.
    tile_overlap: float | None  # A fraction of `tile_size`. The default is the model's, or 0.2.
    normalise: bool | None  # Scale embeddings to unit length. The default is the model's.


class VideoOptions(Options, total=False):
    max_fps: float | None  # Only the first frame in each 1 / max_fps seconds gets a result.
    keyframes_only: bool
    timeout: float | None  # For the whole video, in seconds.
    track: bool  # Give each detection a `track_id`.
    drop_stale: bool | None  # Drop frames while the model is busy. The default for a camera.
    reconnect_seconds: float | None  # How long to reconnect to a camera. No limit by default.


def _build_routing_fields(
    model: str | None, *, version: int | None = None, priority: int | None = None
) -> dict[str, Any]:
    if not isinstance(model, str | None):
        raise TypeError(
            f"model must be a str, got {type(model).__name__}: pass the images in one list"
        )
    return {"model": model, "version": version, "priority": priority}


def build_request_fields(
    model: str | None,
    *,
    top_k: int | None = None,
    min_score: float | None = None,
    logits: bool = False,
    candidate_labels: Sequence[str] | None = None,
    tile_size: int | None = None,
    tile_overlap: float | None = None,
    normalise: bool | None = None,
    version: int | None = None,
    priority: int | None = None,
) -> dict[str, Any]:
    """Return the fields that InferRequest and StreamRequest share."""
    if top_k is not None and top_k < 1:
        raise ValueError(f"top_k must be at least 1, got {top_k}")
    if tile_size is not None and tile_size < 0:
        raise ValueError(f"tile_size must be at least 0, got {tile_size}")
    if candidate_labels is not None:
        _reject_single_text(candidate_labels, "candidate_labels")
        if not (candidate_labels := list(candidate_labels)):
            raise ValueError("candidate_labels is empty: pass None for the model's labels")
    outputs = pb.Outputs(
        top_k=top_k or 0,
        logits=logits,
        min_score=min_score,
        candidate_labels=candidate_labels,
        tile_size=tile_size,
        tile_overlap=tile_overlap,
        normalise=normalise,
    )
    return _build_routing_fields(model, version=version, priority=priority) | {"outputs": outputs}


def _serialize_header(model: str | None, options: Options) -> bytes:
    """Return an InferRequest without images."""
    try:
        return _serialize_fields_cached(model, **options)
    except TypeError:  # An option is unhashable, or invalid.
        pass
    return _serialize_fields(model, **options)


def _serialize_fields(model: str | None, **options: Any) -> bytes:
    return pb.InferRequest(**build_request_fields(model, **options)).SerializeToString()


_serialize_fields_cached: Callable[..., bytes] = functools.lru_cache(64, typed=True)(
    _serialize_fields
)


def _reject_single_text(texts: object, parameter_name: str) -> None:
    if isinstance(texts, str):
        raise TypeError(f"{parameter_name} must be a list of str, got one str: pass [text]")


class BaseClient:
    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        connections: int = DEFAULT_CONNECTIONS,
        retry_seconds: float = DEFAULT_RETRY_SECONDS,
        tls: TLS | bool = False,
        token: str | None = None,
        plain_text_token: bool = False,
    ) -> None:
        """Open `connections`, on first use, to each IP address that `address` resolves to.

        A call that fails with a retryable status is retried until it has made no progress for
        `retry_seconds`. `token` is sent to a remote host only with `tls` or `plain_text_token`.
        """
        self.address = address
        self._retry_seconds = retry_seconds
        self._connections = ConnectionPool(address, connections, tls, token, plain_text_token)
        self._coalescer = RequestCoalescer(self._connections)

    def _close(self) -> None:
        self._coalescer.close()
        self._connections.close()

    async def _infer_image(
        self,
        waiter: Waiter,
        image: Image,
        model: str | None,
        timeout: float | None,
        options: Options,
    ) -> Result:
        header = _serialize_header(model, options)
        retry_policy = RetryPolicy(self._retry_seconds, timeout)
        parts = await waiter.run_function(
            lambda: encode_image_field(image, pb.InferRequest.IMAGES_FIELD_NUMBER)
        )
        if isinstance(parts, pb.Result):
            return Result(parts)
        try:
            return await self._coalescer.infer_image(waiter, header, parts, retry_policy)
        finally:
            parts.clear()  # A traceback would otherwise retain views of the caller's buffer.

    def _create_pipeline(
        self, images: Iterable[Image], model: str | None, timeout: float | None, options: Options
    ) -> RequestPipeline:
        reject_single_image(images)
        header = _serialize_header(model, options)
        retry_policy = RetryPolicy(self._retry_seconds, timeout)
        return RequestPipeline(self._connections, iterate_batches(images, header), retry_policy)

    def _create_stream(
        self,
        frames: Iterable[Frame],
        model: str | None,
        drop_stale: bool,
        track: bool,
        options: Options,
    ) -> Stream:
        reject_single_image(frames)
        fields = build_request_fields(model, **options)
        header = pb.StreamRequest(
            **fields, drop_stale=drop_stale, track=track, group_responses=True
        )
        return Stream(self._connections, frames, header, RetryPolicy(self._retry_seconds))

    def _create_video_stream(
        self, source: Source, model: str | None, options: VideoOptions
    ) -> VideoStream:
        from framelane.video_source import VideoSource  # It needs the `video` extra.

        fields: dict[str, Any] = dict(options)
        video = VideoSource(source, fields.pop("reconnect_seconds", None))
        retry_policy = RetryPolicy(self._retry_seconds, fields.pop("timeout", None))
        drop_stale, max_fps = fields.pop("drop_stale", None), fields.pop("max_fps", None)
        if max_fps is not None and not max_fps > 0:
            raise ValueError(f"max_fps must be positive, got {max_fps}")
        header = pb.VideoOptions(
            max_fps=max_fps,
            keyframes_only=fields.pop("keyframes_only", False),
            track=fields.pop("track", False),
            **build_request_fields(model, **fields),
        )
        return VideoStream(self._connections, video, header, drop_stale, retry_policy)

    async def _infer_tensors(
        self,
        waiter: Waiter,
        inputs: Mapping[str, ArrayLike],
        model: str | None,
        outputs: Sequence[str],
        timeout: float | None,
        options: RoutingOptions,
    ) -> Tensors:
        output_names = [outputs] if isinstance(outputs, str) else outputs
        request = pb.TensorRequest(**_build_routing_fields(model, **options), outputs=output_names)
        for name, value in inputs.items():
            array = np.asarray(value)
            if array.dtype.kind not in "biuf":
                raise ValueError(
                    f"input {name!r} must have a numeric or boolean dtype, got {array.dtype}"
                )
            data = array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()
            request.inputs.add(name=name, dtype=array.dtype.name, shape=array.shape, data=data)
        response = await self._call_method(waiter, "InferTensors", request, timeout)
        return Tensors.from_message(pb.TensorResponse.FromString(response))

    async def _embed_texts(
        self,
        waiter: Waiter,
        texts: Iterable[str],
        model: str | None,
        normalise: bool | None,
        version: int | None,
        timeout: float | None,
    ) -> NDArray[np.float32]:
        _reject_single_text(texts, "texts")
        request = pb.EmbedTextsRequest(
            model=model or "", version=version or 0, texts=texts, normalise=normalise
        )
        response = await self._call_method(waiter, "EmbedTexts", request, timeout)
        rows = pb.EmbedTextsResponse.FromString(response).embeddings
        values = np.frombuffer(bytearray().join(rows), "<f4")
        return values.reshape(len(rows), -1 if rows else 0)

    async def _list_models(self, waiter: Waiter, timeout: float | None) -> Models:
        response = await self._call_method(waiter, "ListModels", pb.ListModelsRequest(), timeout)
        return Models.from_message(pb.ListModelsResponse.FromString(response))

    async def _register_memory(self, waiter: Waiter, **fields: Any) -> None:
        await self._call_method(
            waiter, "RegisterMemory", pb.RegisterMemoryRequest(**fields), retry=False
        )

    async def _unregister_memory(self, waiter: Waiter, name: str) -> None:
        await self._call_method(
            waiter, "UnregisterMemory", pb.UnregisterMemoryRequest(name=name), retry=False
        )

    async def _call_method(
        self,
        waiter: Waiter,
        method: str,
        request: Message,
        timeout: float | None = None,
        *,
        retry: bool = True,
    ) -> bytes:
        """Make a unary call. Pass `retry=False` if `method` is not idempotent."""
        retry_policy = RetryPolicy(self._retry_seconds if retry else 0, timeout)
        call = RetryingCall(self._connections, method, request.SerializeToString, retry_policy)
        return await call.wait_for_response(waiter)
