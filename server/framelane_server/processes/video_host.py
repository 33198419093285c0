"""A device's video streams: their limits, and the handlers of a front end's messages about them."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

from framelane_server.common.config import Config
from framelane_server.common.errors import FramelaneError, OverloadedError, UnavailableError
from framelane_server.common.request import InferenceRequest
from framelane_server.ipc import video_messages as messages
from framelane_server.ipc.channel import Handlers
from framelane_server.model import ImageModelInfo, ModelInfo
from framelane_server.scheduling.composite import JobHost
from framelane_server.scheduling.jobs import JobResult
from framelane_server.scheduling.video import VideoSequence
from framelane_server.telemetry import metrics
from framelane_server.video.device_decoders import DeviceDecoders
from framelane_server.video.packets import Packet, VideoSettings

_MIN_EVICTED_IDLE_SECONDS = 10.0
_EVICTION_MEMORY_FRACTION = 0.9


class VideoHost:
    """Admits the streams of all front ends."""

    def __init__(
        self, config: Config, host: JobHost, get_model_info: Callable[[str], ModelInfo | None]
    ) -> None:
        self._config, self.job_host, self.get_model_info = config, host, get_model_info
        self.sequences: set[VideoSequence] = set()
        self._decoders: asyncio.Future[DeviceDecoders] | None = None

    async def get_decoders(self) -> DeviceDecoders:
        if self._decoders is None:
            loop = asyncio.get_running_loop()
            self._decoders = loop.run_in_executor(None, DeviceDecoders, self._config, loop)
        return await self._decoders

    def admit_stream(self, decoders: DeviceDecoders) -> None:
        """At a limit, a stream whose client has stalled makes way for the new one."""
        max_count, budget = self._config.max_video_streams, decoders.budget
        is_full = len(self.sequences) >= max_count
        if is_full or budget.used_bytes > _EVICTION_MEMORY_FRACTION * budget.max_bytes:
            idlest = max(self.sequences, key=lambda sequence: sequence.idle_seconds, default=None)
            if idlest and (seconds := idlest.idle_seconds) >= _MIN_EVICTED_IDLE_SECONDS:
                self.sequences.remove(idlest)
                message = f"the video stalled for {seconds:.0f} s while another needed its decoder"
                idlest.stop(UnavailableError(message))
            elif is_full:
                raise OverloadedError(
                    f"{max_count} video streams are open, the limit (--max-video-streams)"
                )


class VideoConnection:
    """One front end's streams. It sends each loop iteration's output in one message."""

    def __init__(self, host: VideoHost, send: Callable[[messages.VideoOutput], None]) -> None:
        self._host, self._send = host, send
        self._loop = asyncio.get_running_loop()
        self._opening_ids: set[int] = set()
        self._sequences: dict[int, VideoSequence] = {}
        self._output: messages.VideoOutput | None = None
        self._removed_event = asyncio.Event()
        self.handlers: Handlers = {
            messages.OpenVideo: self._open_stream,
            messages.SetVideoRequest: self._set_request,
            messages.VideoInput: self._add_input,
            messages.CloseVideo: self._close_stream,
        }

    async def close(self) -> None:
        for stream_id in (*self._opening_ids, *self._sequences):
            self._close_stream(stream_id)
        while self._sequences:
            self._removed_event.clear()
            await self._removed_event.wait()

    def add_detections(self, entry: tuple[int, int, dict[str, Any]]) -> None:
        self._get_output().detections.append(entry)

    def add_result(self, entry: tuple[int, int, int, JobResult]) -> None:
        self._get_output().results.append(entry)

    def add_decoded_bytes(self, entry: tuple[int, int, int]) -> None:
        self._get_output().decoded_bytes.append(entry)

    def remove_sequence(self, stream_id: int, error: FramelaneError | None) -> None:
        self._host.sequences.discard(self._sequences.pop(stream_id))
        metrics.VIDEO_STREAMS.labels().inc(-1)
        self._removed_event.set()
        if error:
            self._get_output().failures.append((stream_id, error))

    def _open_stream(self, stream_id: int, settings: VideoSettings) -> object:
        async def create_sequence() -> None:
            decoders = await self._host.get_decoders()
            if stream_id in self._opening_ids:
                self._opening_ids.remove(stream_id)
                self._host.admit_stream(decoders)
                sequence = VideoSequence(stream_id, settings, self._host.job_host, decoders, self)
                self._sequences[stream_id] = sequence
                self._host.sequences.add(sequence)
                metrics.VIDEO_STREAMS.labels().inc()

        self._opening_ids.add(stream_id)  # Before any `CloseVideo` is handled.
        return create_sequence()

    def _set_request(self, stream_id: int, request: InferenceRequest, is_gated: bool) -> None:
        if not isinstance(info := self._host.get_model_info(request.model_key), ImageModelInfo):
            raise UnavailableError("the model is not loaded")
        if sequence := self._sequences.get(stream_id):
            sequence.set_request(request, info.preprocess, is_gated)

    def _add_input(
        self,
        packets: list[tuple[int, list[Packet]]],
        skipped: list[tuple[int, int, dict[str, list[int]]]],
        ended: list[int],
    ) -> None:
        get_sequence = self._sequences.get
        for stream_id, stream_packets in packets:
            if sequence := get_sequence(stream_id):
                sequence.add_packets(stream_packets)
        for stream_id, frame_id, indices in skipped:
            if sequence := get_sequence(stream_id):
                sequence.resume_frame(frame_id, indices)
        for stream_id in ended:
            if sequence := get_sequence(stream_id):
                sequence.add_packets([None])

    def _close_stream(self, stream_id: int) -> None:
        self._opening_ids.discard(stream_id)
        if sequence := self._sequences.get(stream_id):
            self._host.sequences.discard(sequence)  # Its client may open the next one at once.
            sequence.stop()

    def _get_output(self) -> messages.VideoOutput:
        if self._output is None:
            self._output = messages.VideoOutput([], [], [], [])
            self._loop.call_soon(self._send_output)
        return self._output

    def _send_output(self) -> None:
        output, self._output = self._output, None
        assert output is not None
        self._send(output)
