"""Validates a request's `tile_size` and `tile_overlap`, and fills in the model's defaults."""

from __future__ import annotations

from typing import Any, Protocol, runtime_checkable

from msgspec.structs import replace

from framelane_server.common.errors import InvalidInputError
from framelane_server.common.request import InferenceRequest
from framelane_server.frames.layout import MAX_FRAME_SIDE
from framelane_server.tasks.base import Task

DEFAULT_TILE_OVERLAP = 0.2
MAX_TILE_OVERLAP = 0.9
MAX_TILED_DETECTIONS = 10_000  # After merging. The model's `max_detections` applies to each tile.


class ImageModel(Protocol):
    """The part of `ImageModelInfo` that tasks use."""

    @property
    def key(self) -> str: ...
    @property
    def version(self) -> int: ...
    @property
    def task(self) -> Task[Any]: ...
    @property
    def tile_size(self) -> int: ...
    @property
    def tile_overlap(self) -> float | None: ...


@runtime_checkable
class _DelegatingTask(Protocol):
    def resolve_tiled_top_k(self, top_k: int) -> int: ...


def resolve_tiling(model: ImageModel, request: InferenceRequest, top_k: int) -> InferenceRequest:
    """`top_k` is the caller's, before `resolve_options`. The result's `tile_size` may be 0."""
    size = model.tile_size if request.tile_size is None else request.tile_size
    if not size:
        if request.tile_size is None and request.tile_overlap is not None:
            raise InvalidInputError("tile_overlap needs a tile_size")
        return replace(request, tile_size=0, tile_overlap=None)
    overlaps = request.tile_overlap, model.tile_overlap, DEFAULT_TILE_OVERLAP
    # The protocol's 32-bit 0.7 is below 0.7, which would make some overlaps a pixel smaller.
    overlap = round(next(value for value in overlaps if value is not None), 6)
    if size > MAX_FRAME_SIDE:
        raise InvalidInputError(f"tile_size is {size}; the limit is {MAX_FRAME_SIDE}")
    if not 0 <= overlap <= MAX_TILE_OVERLAP:
        raise InvalidInputError(
            f"tile_overlap is {overlap}; it must be from 0 to {MAX_TILE_OVERLAP}"
        )
    top_k = resolve_tiled_top_k(model.task, top_k)
    request = replace(request, top_k=top_k, tile_size=size, tile_overlap=overlap)
    if request.include_logits:
        reject_tiled_logits(request)
    return request


def reject_tiled_logits(request: InferenceRequest) -> None:
    if request.tile_size:
        raise InvalidInputError("a tiled image has no logits: set tile_size to 0 to get them")


def remove_default_tiling(model: ImageModel, request: InferenceRequest) -> InferenceRequest:
    """For preprocessed tensors, which cannot be tiled."""
    if not request.tile_size:
        return request
    if request.tile_size != model.tile_size:
        raise InvalidInputError("tile_size is for images, and the input is a preprocessed tensor")
    return replace(request, tile_size=0, top_k=min(request.top_k, model.task.max_top_k))


def resolve_tiled_top_k(task: Task[Any], top_k: int) -> int:
    """Returns the limit after merging. Raises `InvalidInputError` if `task` cannot be tiled."""
    if task.name == "detection":
        return min(top_k or MAX_TILED_DETECTIONS, MAX_TILED_DETECTIONS)
    if task.name == "segmentation":
        return 0
    if isinstance(task, _DelegatingTask):
        return task.resolve_tiled_top_k(top_k)
    raise InvalidInputError(
        f"tile_size is for detection and segmentation, and the task is {task.name}"
    )
