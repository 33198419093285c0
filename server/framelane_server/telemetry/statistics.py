"""Per-version statistics, as Triton defines them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from framelane_server.telemetry.store import MetricValues

# Entry names in the metric store. In each key, the model's name and version follow.
RESPONSES_KEY = "responses"  # By outcome: request count, seconds.
# By batch size: the batch count, the batches' input and inference seconds, the count of requests
# that they completed, and those requests' queue, input and inference seconds.
BATCHES_KEY = "batches"
QUEUED_FRAMES_KEY = "queued_frames"
LAST_RESPONSE_KEY = "last_response"  # Seconds since the epoch.
ENTRY_NAMES = frozenset({RESPONSES_KEY, BATCHES_KEY, QUEUED_FRAMES_KEY, LAST_RESPONSE_KEY})

SUCCESS = "OK"
FAILURE_REASONS = ("REJECTED", "CANCELED", "BACKEND", "OTHER")


class Duration(NamedTuple):
    event_count: int = 0
    ns: int = 0

    def add_events(self, count: float, seconds: float) -> Duration:
        return Duration(self.event_count + int(count), self.ns + int(seconds * 1e9))


class BatchStatistics(NamedTuple):
    compute_input: Duration
    compute_infer: Duration


@dataclass(slots=True)
class VersionStatistics:
    """Each duration counts requests, with the times of the batch that ran the last frame."""

    last_inference_ms: int = 0  # Since the epoch.
    inference_count: int = 0  # Images, regions or rows.
    execution_count: int = 0  # Batches.
    success: Duration = field(default_factory=Duration)
    fail: Duration = field(default_factory=Duration)
    queue: Duration = field(default_factory=Duration)
    compute_input: Duration = field(default_factory=Duration)
    compute_infer: Duration = field(default_factory=Duration)
    # Always 0 ns, because `compute_infer` includes post-processing and the output copy.
    compute_output: Duration = field(default_factory=Duration)
    batches: dict[int, BatchStatistics] = field(default_factory=dict)  # By batch size.
    failures: dict[str, int] = field(default_factory=lambda: dict.fromkeys(FAILURE_REASONS, 0))
    queued_frame_count: int = 0

    def add_responses(self, outcome: str, request_count: float, seconds: float) -> None:
        if outcome == SUCCESS:
            self.success = self.success.add_events(request_count, seconds)
        else:
            self.fail = self.fail.add_events(request_count, seconds)
            self.failures[outcome] += int(request_count)

    def add_batches(self, size: int, values: Sequence[float]) -> None:
        batches, batch_input, batch_infer, requests, queue, compute_input, compute_infer = values
        self.inference_count += size * int(batches)
        self.execution_count += int(batches)
        self.batches[size] = BatchStatistics(
            Duration().add_events(batches, batch_input), Duration().add_events(batches, batch_infer)
        )
        self.queue = self.queue.add_events(requests, queue)
        self.compute_input = self.compute_input.add_events(requests, compute_input)
        self.compute_infer = self.compute_infer.add_events(requests, compute_infer)
        self.compute_output = self.compute_output.add_events(requests, 0)


def compute_statistics(totals: MetricValues) -> dict[tuple[str, int], VersionStatistics]:
    """Returns the statistics by model name and version."""
    by_version: dict[tuple[str, int], VersionStatistics] = defaultdict(VersionStatistics)
    for (entry_name, *labels), values in totals.items():
        if entry_name not in ENTRY_NAMES:
            continue
        statistics = by_version[labels[0], int(labels[1])]
        if entry_name == RESPONSES_KEY:
            statistics.add_responses(labels[2], *values)
        elif entry_name == BATCHES_KEY:
            statistics.add_batches(int(labels[2]), values)
        elif entry_name == QUEUED_FRAMES_KEY:
            statistics.queued_frame_count = int(values[0])
        else:
            statistics.last_inference_ms = int(values[0] * 1000)
    return dict(by_version)
