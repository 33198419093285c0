"""How closely an engine's results must agree with the reference's."""

from __future__ import annotations

from typing import NamedTuple


class ResultRule(NamedTuple):
    """Thresholds for the fractions that `Task.compare_results` returns."""

    noun: str  # What is counted, in the plural.
    min_mean: float  # Over the verification images.
    min_each: float  # For every image, in every row of a batch.
