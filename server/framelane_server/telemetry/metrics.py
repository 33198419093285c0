"""Defines the server's metrics, and the meters that update them per request and per batch."""

from __future__ import annotations

import functools
import time
from collections.abc import Sequence

from framelane_server.telemetry import statistics
from framelane_server.telemetry.store import Counter, Gauge, Histogram, get_process_store

_REQUEST_BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)
_STAGE_BOUNDS = (0.0001, 0.00025, 0.0005, *_REQUEST_BOUNDS)


def _define_stage(stage: str, text: str) -> Histogram:
    return Histogram(f"framelane_{stage}_seconds", text, "model", bounds=_STAGE_BOUNDS)


REQUESTS = Counter("framelane_requests", "Finished calls.", "method", "status", "model")
STALLED_CALLS = Counter(
    "framelane_stalled_calls",
    "Calls ended because their client stalled while other calls were waiting.",
    "method",
    "reason",
)
FRAMES = Counter("framelane_frames", "Images, by final status.", "model", "status")
DECODED_FRAMES = Counter(
    "framelane_decoded_frames", "Image files, by the decoder that read them.", "decoder"
)
REQUEST_SECONDS = Histogram(
    "framelane_request_seconds",
    "Time from the admission of a request or streamed frame to its results.",
    "model",
    bounds=_REQUEST_BOUNDS,
)
QUEUE_SECONDS = _define_stage("queue", "The longest wait for a lane in each batch.")
DECODE_SECONDS = _define_stage("decode", "Time to copy and decode each batch.")
PREPROCESS_SECONDS = _define_stage("preprocess", "Time to resize and normalise each batch.")
INFERENCE_SECONDS = _define_stage("inference", "Time to run the network on each batch.")
PILLOW_SECONDS = Histogram(
    "framelane_pillow_seconds", "Time that Pillow took to decode each file.", bounds=_STAGE_BOUNDS
)
BATCH_SIZE = Histogram(
    "framelane_batch_size",
    "Images, regions or rows in each batch.",
    "model",
    bounds=(1, 2, 4, 8, 16, 32, 48, 64, 128),
)
QUEUED_FRAMES = Gauge("framelane_queued_frames", "Frames waiting for a lane.", "model")
BUSY_LANES = Gauge("framelane_busy_lanes", "Lanes running a batch.", "model")
LANES = Gauge("framelane_lanes", "Lanes, busy or idle.", "model")
STEP_ROWS = Counter(
    "framelane_step_rows",
    "Images or crops of each step of an ensemble, by final status.",
    "model",
    "step",
    "status",
)
STEP_SECONDS = Histogram(
    "framelane_step_seconds",
    "Time from the start of an ensemble's step on an image to its results, with queueing.",
    "model",
    "step",
    bounds=_REQUEST_BOUNDS,
)
STEP_TRUNCATIONS = Counter(
    "framelane_step_truncations",
    "Images that had more detections for a step than its max_crops.",
    "model",
    "step",
)
RESTARTS = Counter("framelane_restarts", "Processes that failed and were replaced.", "role")
MODEL_LOADS = Counter(
    "framelane_model_loads", "Attempts to load a version of a model.", "model", "status"
)
VIDEO_STREAMS = Gauge("framelane_video_streams", "Open video streams.")
VIDEO_FRAMES = Counter(
    "framelane_video_frames", "Video frames: inferred, skipped, dropped or failed.", "outcome"
)
DECODED_VIDEO_FRAMES = Counter(
    "framelane_decoded_video_frames", "Video frames decoded for a model, by decoder.", "decoder"
)
VIDEO_MEMORY = Gauge("framelane_video_memory_bytes", "Memory counted against --max-video-mib.")

FAMILIES = [value for value in list(globals().values()) if isinstance(value, Counter | Histogram)]

# Triton's reasons for a failed request.
_REASON_BY_STATUS = {
    "RESOURCE_EXHAUSTED": "REJECTED",
    "DEADLINE_EXCEEDED": "REJECTED",
    "CANCELLED": "CANCELED",
    "ABORTED": "CANCELED",
    "INTERNAL": "BACKEND",
    "UNAVAILABLE": "BACKEND",
}


@functools.cache
def _get_entry(value_count: int, *key: object) -> memoryview[float]:
    return get_process_store().get_values(tuple(map(str, key)), value_count)


class RequestMeter:
    """Records one model version's requests in a front end. Statuses are gRPC code names."""

    def __init__(self, name: str, version: int) -> None:
        self._name, self._version = name, version
        self._seconds = REQUEST_SECONDS.labels(name)
        self._successful_frames = FRAMES.labels(name, "OK")
        self._last_response = _get_entry(1, statistics.LAST_RESPONSE_KEY, name, version)

    def record_response(self, seconds: float, frame_count: int, errors: Sequence[str] = ()) -> None:
        """Records an admitted request or streamed frame. `errors` has a status per failed frame."""
        self._seconds.observe(seconds)
        self._successful_frames.inc(frame_count - len(errors))
        for status in errors:
            FRAMES.labels(self._name, status).inc()
        self._last_response[0] = time.time()
        self._record_outcome(errors[0] if errors else None, seconds)

    def record_rejection(self, status: str, frame_count: int = 1) -> None:
        """Records a request or streamed frame that was never admitted."""
        FRAMES.labels(self._name, status).inc(frame_count)
        self._record_outcome(status, 0.0)

    def _record_outcome(self, status: str | None, seconds: float) -> None:
        outcome = _REASON_BY_STATUS.get(status, "OTHER") if status else statistics.SUCCESS
        values = _get_entry(2, statistics.RESPONSES_KEY, self._name, self._version, outcome)
        values[0] += 1
        values[1] += seconds


get_request_meter = functools.cache(RequestMeter)


def clear_caches() -> None:
    """Drops the cached views of the store's entries, so that their next use looks them up again."""
    for cache in (get_request_meter, _get_entry, *(family.labels for family in FAMILIES)):
        cache.cache_clear()


class BatchMeter:
    """Records one scheduler's batches. Schedulers can share a name, so each adds only deltas."""

    def __init__(self, name: str, version: int, lane_count: int) -> None:
        self._name, self._version, self._lane_count = name, version, lane_count
        self._queued_count = self._busy_count = 0
        self._queued_frames = QUEUED_FRAMES.labels(name)
        self._version_queued_frames = _get_entry(1, statistics.QUEUED_FRAMES_KEY, name, version)
        self._busy_lanes = BUSY_LANES.labels(name)
        stages = QUEUE_SECONDS, DECODE_SECONDS, PREPROCESS_SECONDS, INFERENCE_SECONDS
        self._histograms = [family.labels(name) for family in (BATCH_SIZE, *stages)]
        LANES.labels(name).inc(lane_count)

    def set_load(self, frame_count: int, busy_count: int) -> None:
        self._queued_frames.inc(frame_count - self._queued_count)
        self._version_queued_frames[0] += frame_count - self._queued_count
        self._busy_lanes.inc(busy_count - self._busy_count)
        self._queued_count, self._busy_count = frame_count, busy_count

    def record_batch(
        self, size: int, max_wait: float, request_waits: Sequence[float], seconds: Sequence[float]
    ) -> None:
        """`request_waits` has the queue time of each request that ended in the batch.

        `seconds` are those of decoding, preprocessing and inference.
        """
        for histogram, value in zip(self._histograms, (size, max_wait, *seconds), strict=True):
            histogram.observe(value)
        stages, count = (seconds[0] + seconds[1], seconds[2]), len(request_waits)
        amounts = 1, *stages, count, sum(request_waits), *(count * stage for stage in stages)
        values = _get_entry(len(amounts), statistics.BATCHES_KEY, self._name, self._version, size)
        for index, amount in enumerate(amounts):
            values[index] += amount

    def close(self) -> None:
        self.set_load(0, 0)
        LANES.labels(self._name).inc(-self._lane_count)
