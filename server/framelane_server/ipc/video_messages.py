"""The messages about video streams between a front end and a device."""

from __future__ import annotations

from typing import Any

from framelane_server.common.request import InferenceRequest
from framelane_server.ipc.codec import Message
from framelane_server.video.packets import Packet, VideoSettings


class OpenVideo(Message[None]):
    stream_id: int
    settings: VideoSettings


class SetVideoRequest(Message[None]):
    """Applies to the frames that are not yet submitted. Each one starts a new generation."""

    stream_id: int
    request: InferenceRequest
    is_gated: bool  # Whether an ensemble's child steps wait for `VideoInput.skipped`.


class VideoInput(Message[None]):
    """One loop iteration's input, for all streams. Each entry starts with its stream id."""

    packets: list[tuple[int, list[Packet]]]
    # A gated frame's id, and the detections that each child step must not run on.
    skipped: list[tuple[int, int, dict[str, list[int]]]]
    ended: list[int]


class CloseVideo(Message[None]):
    stream_id: int


class VideoOutput(Message[None]):
    """One loop iteration's output, for all streams. Each entry starts with its stream id."""

    detections: list[tuple[int, int, dict[str, Any]]]  # A gated frame's id and first outputs.
    results: list[tuple[int, int, int, Any]]  # A frame's id, generation and `JobResult`.
    decoded_bytes: list[tuple[int, int, int]]  # The packet count, and their bytes.
    failures: list[tuple[int, Any]]  # The error that ends a stream, after its results.
