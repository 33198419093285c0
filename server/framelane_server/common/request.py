"""The validated options of one inference request."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter

import msgspec

from framelane_server.common.errors import InvalidInputError

DEFAULT_PRIORITY = 2  # 1 is the highest.
MAX_TEXTS = 1024  # In one request.
MAX_TEXT_CHARACTERS = 1024


class InferenceRequest(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A front end creates it once, and all the request's jobs share it."""

    call_id: int = 0  # The fairness key: one for each call or stream, unique among front ends.
    model_key: str = ""  # `ModelInfo.key`.
    priority: int = DEFAULT_PRIORITY
    deadline: float = math.inf  # By `time.monotonic`, which all processes share.
    output_names: tuple[str, ...] = ()  # For a tensor model.
    top_k: int = 0
    min_score: float = 0.0
    include_logits: bool = False
    candidate_labels: tuple[str, ...] = ()
    # For each of these, None selects the model's setting.
    normalise: bool | None = None
    tile_size: int | None = None
    tile_overlap: float | None = None


class BatchRequest(InferenceRequest, frozen=True, kw_only=True):
    """Merged options, for a task whose other options differ by row. It is never serialised."""

    parts: Sequence[tuple[InferenceRequest, int]]  # Each job's request and row count.


get_task_options = attrgetter("top_k", "min_score", "include_logits")


def merge_requests(requests: Iterable[InferenceRequest]) -> InferenceRequest:
    """Returns the task options whose outputs contain those of each of `requests`."""
    top_ks, min_scores, logit_flags = zip(*set(map(get_task_options, requests)), strict=True)
    return InferenceRequest(
        top_k=max(top_ks), min_score=min(min_scores), include_logits=any(logit_flags)
    )


def copy_texts(texts: Sequence[str], name: str) -> tuple[str, ...]:
    """Validates the count and lengths of a caller's `texts`, whose field is `name`."""
    if len(texts) > MAX_TEXTS:
        raise InvalidInputError(f"{name} has {len(texts)} entries; the limit is {MAX_TEXTS}")
    copied = tuple(texts)
    if (length := max(map(len, copied), default=0)) > MAX_TEXT_CHARACTERS:
        raise InvalidInputError(
            f"an entry of {name} has {length} characters; the limit is {MAX_TEXT_CHARACTERS}"
        )
    return copied


def group_rows[T](
    request: InferenceRequest, row_count: int, get_option: Callable[[InferenceRequest], T]
) -> Iterator[tuple[T, slice]]:
    """Yields each run of rows that have the same option, after that option.

    A job that has more rows than a lane is alone in its batch, so every pass has the same runs.
    """
    parts = request.parts if isinstance(request, BatchRequest) else [(request, row_count)]
    end = 0
    for option, group in itertools.groupby(parts, lambda part: get_option(part[0])):
        start, end = end, min(row_count, end + sum(count for _, count in group))
        yield option, slice(start, end)
