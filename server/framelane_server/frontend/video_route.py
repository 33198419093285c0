"""Carries a front end's video streams to one device, and their results back."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any, Protocol

from framelane_server.common.errors import FramelaneError
from framelane_server.ipc.video_messages import VideoInput
from framelane_server.scheduling.jobs import JobResult


class VideoReceiver(Protocol):
    def add_detections(self, frame_id: int, outputs: dict[str, Any]) -> None: ...
    def add_result(self, frame_id: int, generation: int, result: JobResult) -> None: ...
    def add_decoded_bytes(self, packet_count: int, byte_count: int) -> None: ...
    def set_error(self, error: FramelaneError) -> None: ...


class VideoRoute:
    def __init__(self, send: Callable[[VideoInput], None]) -> None:
        self.streams: dict[int, VideoReceiver] = {}
        self._send, self._loop = send, asyncio.get_running_loop()
        self._input: VideoInput | None = None

    def get_input(self) -> VideoInput:
        """Returns the message that is sent at the end of this loop iteration."""
        if self._input is None:
            self._input = VideoInput([], [], [])
            self._loop.call_soon(self._send_input)
        return self._input

    def dispatch_output(
        self,
        detections: list[tuple[int, int, dict[str, Any]]],
        results: list[tuple[int, int, int, JobResult]],
        decoded_bytes: list[tuple[int, int, int]],
        failures: list[tuple[int, FramelaneError]],
    ) -> None:
        get_stream = self.streams.get
        for stream_id, frame_id, outputs in detections:
            if stream := get_stream(stream_id):
                stream.add_detections(frame_id, outputs)
        for stream_id, frame_id, generation, result in results:
            if stream := get_stream(stream_id):
                stream.add_result(frame_id, generation, result)
        for stream_id, packet_count, byte_count in decoded_bytes:
            if stream := get_stream(stream_id):
                stream.add_decoded_bytes(packet_count, byte_count)
        for stream_id, error in failures:
            if stream := get_stream(stream_id):
                stream.set_error(error)

    def fail_streams(self, error: FramelaneError) -> None:
        for stream in list(self.streams.values()):
            stream.set_error(error)

    def _send_input(self) -> None:
        message, self._input = self._input, None
        assert message is not None
        self._send(message)
