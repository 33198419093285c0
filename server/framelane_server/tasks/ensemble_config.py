"""The keys of an ensemble's `[[steps]]` in model.toml."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

MAX_CROPS = 10_000

_Name = Annotated[
    str,
    Meta(pattern=r"^[A-Za-z0-9_-]{1,64}\Z", title="up to 64 ASCII letters, digits, '_' and '-'"),
]
_Strings = Annotated[tuple[str, ...], Meta(min_length=1, title="a list of strings")]
_Count = Annotated[int, Meta(ge=1, le=2**31 - 1, title="a positive integer")]


@dataclass(frozen=True, kw_only=True)
class StepConfig:
    name: _Name
    """The step's name in results and metrics."""
    model: str
    """The name of an image model on the same server."""
    version: Annotated[int, Meta(ge=0, le=2**63 - 1)] | None = None
    """The model's version. Default: the latest that is served."""
    parent: str | None = None
    """A step whose model is a detector. This step runs on each of its detections. Default: the
    step runs on the whole image."""
    parent_labels: _Strings | None = None
    """Only detections with these labels are cropped. Default: all."""
    min_size: Annotated[float, Meta(ge=0, le=65535)] = 0
    """Only boxes that are at least this many pixels wide and high are cropped."""
    max_crops: Annotated[int, Meta(ge=1, le=MAX_CROPS)] = 100
    """The limit for each image or region. The detections with the highest scores are cropped."""
    padding: Annotated[float, Meta(ge=0, le=4)] = 0
    """The fraction of the box's width and height that is added on each side."""
    reuse_seconds: Annotated[float, Meta(ge=0, le=1e9)] = 0
    """In tracked video, a track keeps this step's result for this long. The parent must be the
    first step. 0 runs the step on every frame."""
    reuse_growth: Annotated[float, Meta(ge=0, le=1e9)] = 0.2
    """With `reuse_seconds`, the step runs sooner if the box's area grows by this fraction."""
    top_k: _Count | None = None
    """As in a request. Default: the model's."""
    min_score: Annotated[float, Meta(ge=0, le=1)] | None = None
    """As in a request. Default: the model's."""
    candidate_labels: _Strings | None = None
    """As in a request. Default: the model's."""
    tile_size: Annotated[int, Meta(ge=0, le=65535)] | None = None
    """As in a request. Default: the model's."""
    tile_overlap: Annotated[float, Meta(ge=0, le=0.9)] | None = None
    """As in a request. Default: the model's."""


# These need a `parent`.
CHILD_KEYS = "parent_labels", "min_size", "max_crops", "padding", "reuse_seconds", "reuse_growth"
