"""The query parameters of an inference. Their types validate them, and describe them in OpenAPI."""

from __future__ import annotations

import difflib
import re
from typing import Annotated, Any, TypedDict

import msgspec
from msgspec import Meta
from multidict import MultiMapping

from framelane_server.common.errors import InvalidInputError, quote_text

_MAX_UINT32, _MAX_INT64 = 2**32 - 1, 2**63 - 1


def _describe_count(description: str, maximum: int = _MAX_UINT32) -> Meta:
    return Meta(ge=0, le=maximum, description=description)


class InferOptions(TypedDict, total=False):
    version: Annotated[int, _describe_count("0 selects the latest.", _MAX_INT64)]
    top_k: Annotated[int, _describe_count("The most classes or detections to return.")]
    min_score: Annotated[float, Meta(description="For a detector: only scores above this.")]
    logits: Annotated[bool, Meta(description="Also return the network's output.")]
    priority: Annotated[int, _describe_count("1 is the highest, and the default is 2.")]
    candidate_labels: Annotated[
        list[str], Meta(description="For a zero-shot model. Repeat it for each label.")
    ]
    normalise: Annotated[bool, Meta(description="Scale embeddings to unit length.")]
    tile_size: Annotated[int, _describe_count("The side of a tile; 0 for no tiling.")]
    tile_overlap: Annotated[float, Meta(description="The fraction by which tiles overlap.")]


_PARAMETER_NAMES = tuple(InferOptions.__annotations__)
_LIST_PARAMETER = "candidate_labels"


def parse_options(query: MultiMapping[str]) -> dict[str, Any]:
    """Returns those of `InferOptions` that are present."""
    values: dict[str, object] = {}
    for key, text in query.items():
        if key not in _PARAMETER_NAMES:
            nearest = difflib.get_close_matches(key[:100], _PARAMETER_NAMES, 1)
            hint = (
                f"did you mean {nearest[0]}?" if nearest else f"use {', '.join(_PARAMETER_NAMES)}"
            )
            raise InvalidInputError(f"unknown query parameter {quote_text(key)}; {hint}")
        if key in values and key != _LIST_PARAMETER:
            raise InvalidInputError(f"the query parameter {key} is repeated")
        if key not in values:
            values[key] = query.getall(key) if key == _LIST_PARAMETER else text
    try:
        return dict(msgspec.convert(values, InferOptions, strict=False))
    except msgspec.ValidationError as error:
        problem, key = re.split(r" - at `\$\.", str(error))
        key, problem = key.rstrip("`"), problem.partition(", got")[0]
        raise InvalidInputError(
            f"the query parameter {key} is {quote_text(query[key])}: {problem.lower()}"
        ) from None
