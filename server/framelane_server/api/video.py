"""`Vision.InferVideo`: sends a stream's packets to one device, and writes its results."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import Any, NamedTuple

from framelane_proto.v1 import vision_pb2 as pb
from framelane_server.api.streaming import MAX_GROUP_BYTES, MAX_UNSENT_BYTES
from framelane_server.api.tracking import ReusePlan, StreamTracker
from framelane_server.api.video_options import parse_video_settings
from framelane_server.api.vision import write_results
from framelane_server.common.config import MIB
from framelane_server.common.errors import (
    FramelaneError,
    InvalidInputError,
    OverloadedError,
    RequestAbortedError,
    UnavailableError,
    get_status_name,
    sanitise_error,
)
from framelane_server.common.request import InferenceRequest
from framelane_server.frontend.call import CallContext
from framelane_server.frontend.control import ControlClient
from framelane_server.frontend.service import InferenceService
from framelane_server.frontend.video_route import VideoRoute
from framelane_server.ipc.video_messages import CloseVideo, OpenVideo, SetVideoRequest
from framelane_server.model import ImageModelInfo
from framelane_server.scheduling.jobs import JobResult
from framelane_server.tasks.base import LOGITS, RASTER
from framelane_server.telemetry import metrics
from framelane_server.video.packets import NO_FRAME, Packet
from framelane_server.video.timeline import SelectedFrame, Timeline

type RequestFactory = Callable[
    [pb.VideoOptions, CallContext], tuple[ImageModelInfo, InferenceRequest]
]

# A stream stops reading at either limit, and HTTP/2 flow control then blocks its sender.
MAX_IN_FLIGHT_FRAMES = 96  # More than the timeline and a decoder can hold back together.
MAX_UNDECODED_BYTES = 4 * MIB
_MAX_UNDECODED_PACKETS = 1024
_PACKET_OVERHEAD_BYTES = MAX_UNDECODED_BYTES // _MAX_UNDECODED_PACKETS
_MAX_PACKETS_PER_ITERATION = 64


class VideoService:
    def __init__(
        self, service: InferenceService, control: ControlClient, create_request: RequestFactory
    ) -> None:
        self.admission, self.control, self.create_request = (
            service.admission,
            control,
            create_request,
        )
        self._streams: set[_VideoStream] = set()
        control.add_change_listener(self._update_models)

    async def InferVideo(
        self, messages: AsyncIterator[pb.VideoRequest], context: CallContext
    ) -> AsyncGenerator[pb.VideoResponse]:
        if (first := await anext(messages, None)) is None:
            return
        if not first.HasField("options"):
            raise InvalidInputError("the first message of a video has no options")
        stream, unread = _VideoStream(self, context, first.options), [first]
        del first
        try:
            await stream.open()
            self._streams.add(stream)
            async with contextlib.aclosing(stream.process_packets(unread, messages)) as responses:
                async for response in responses:
                    yield response
        finally:
            self._streams.discard(stream)
            stream.close()
            self.admission.add_unsent_bytes(context, -context.unsent_bytes)

    def _update_models(self) -> None:
        for stream in self._streams:
            stream.update_model()


class _FrameResult(NamedTuple):
    generation: int
    result: JobResult
    byte_count: int


class _VideoStream:
    def __init__(
        self, service: VideoService, context: CallContext, options: pb.VideoOptions
    ) -> None:
        self._service, self._context, self._control = service, context, service.control
        self._settings = parse_video_settings(options)
        self._timeline = Timeline(self._settings.codec, options)
        self._frames = self._timeline.selected_frames  # Until their results are written.
        model, _ = service.create_request(options, context)
        self._tracker = StreamTracker(model, options.first_track_id) if options.track else None
        # A copy, which does not keep the first message's packets in memory.
        self._options = pb.VideoOptions(
            model=model.name,
            version=options.version,
            priority=options.priority,
            outputs=options.outputs,
        )
        self._options.DiscardUnknownFields()
        self._route: VideoRoute | None = None
        self._model: ImageModelInfo | None = None  # The one that the stream retains.
        self._requests: dict[int, tuple[ImageModelInfo, InferenceRequest]] = {}  # By generation.
        self._send_times: dict[int, float] = {}  # This and the next two are by frame id.
        self._results: dict[int, _FrameResult] = {}
        self._plans: dict[int, ReusePlan] = {}
        self._gated_outputs: dict[int, dict[str, Any]] = {}
        self._next_tracked_id = self._undecoded_bytes = 0
        self._next_frame_index = options.first_frame_index
        self._reader_event, self._writer_event = asyncio.Event(), asyncio.Event()
        self._error: FramelaneError | None = None

    async def open(self) -> None:
        """Chooses the device with the fewest of this front end's streams that admits one more."""
        routes = list(self._control.active_routes.values())
        start = self._control.frontend_index % len(routes) if routes else 0
        routes = sorted(routes[start:] + routes[:start], key=lambda route: len(route.video.streams))
        for route in routes:
            self._route, self._channel = route.video, route.channel
            route.video.streams[self._context.id] = self
            try:
                await route.channel.call(OpenVideo(self._context.id, self._settings))
            except OverloadedError:
                if route is routes[-1]:
                    raise
                del route.video.streams[self._context.id]
            else:
                return self.update_model()
        raise UnavailableError("the device has failed, and is being restarted; retry")

    def update_model(self) -> None:
        """Follows the served versions. The old one stays loaded until the device has switched."""
        if self._route is None:
            return
        try:
            model, request = self._service.create_request(self._options, self._context)
            if self._model and model.key == self._model.key:
                return
            if self._tracker:
                self._tracker.set_model(model)
        except FramelaneError as error:
            self.set_error(error.with_traceback(None))
            return
        generation = max(self._requests, default=-1) + 1
        self._requests[generation] = model, request
        self._requests.pop(generation - MAX_IN_FLIGHT_FRAMES, None)
        self._control.retain(model)
        previous, self._model = self._model, model

        def release_previous(reply: asyncio.Future[None]) -> None:
            if previous:
                self._control.release(previous)
            if isinstance(error := reply.exception(), FramelaneError):
                self.set_error(error)

        is_gated = bool(self._tracker and self._tracker.reusing_steps)
        reply = self._channel.call(SetVideoRequest(self._context.id, request, is_gated))
        reply.add_done_callback(release_previous)

    def close(self) -> None:
        if self._route:
            del self._route.streams[self._context.id]
            self._channel.notify(CloseVideo(self._context.id))
        if self._model:
            self._control.release(self._model)
        self._route = self._model = None

    def set_error(self, error: FramelaneError) -> None:
        """Ends the stream after its finished results, and frees its decoder at once."""
        self._error = self._error or error
        self.close()
        self._writer_event.set()

    def add_decoded_bytes(self, packet_count: int, byte_count: int) -> None:
        self._undecoded_bytes -= byte_count + packet_count * _PACKET_OVERHEAD_BYTES
        self._reader_event.set()

    def add_detections(self, frame_id: int, outputs: dict[str, Any]) -> None:
        self._gated_outputs[frame_id] = outputs
        self._track_gated_frames()

    def add_result(self, frame_id: int, generation: int, result: JobResult) -> None:
        byte_count = 0
        if not isinstance(result, FramelaneError):
            byte_count = len(result.get(LOGITS, b"")) + sum(map(len, result.get(RASTER, ())))
            self._service.admission.add_unsent_bytes(self._context, byte_count)
        self._results[frame_id] = _FrameResult(generation, result, byte_count)
        if self._gated_outputs:
            self._track_gated_frames()
        if frame_id == self._frames[0].frame_id:
            self._writer_event.set()

    async def process_packets(
        self, unread: list[pb.VideoRequest], messages: AsyncIterator[pb.VideoRequest]
    ) -> AsyncGenerator[pb.VideoResponse]:
        reader = asyncio.create_task(self._read_packets(unread, messages))
        reader.add_done_callback(lambda _: self._writer_event.set())
        try:
            while True:
                if self._frames and self._frames[0].frame_id in self._results:
                    response, byte_count = await self._pop_response()
                    yield response
                    self._service.admission.add_unsent_bytes(self._context, -byte_count)
                    self._reader_event.set()
                elif self._error:
                    raise type(self._error)(str(self._error))
                elif reader.done() and not self._frames:
                    return
                else:
                    self._writer_event.clear()
                    await self._writer_event.wait()
        finally:
            reader.cancel()

    async def _read_packets(
        self, unread: list[pb.VideoRequest], messages: AsyncIterator[pb.VideoRequest]
    ) -> None:
        packet_count = 0
        try:
            while (message := unread.pop() if unread else await anext(messages, None)) is not None:
                for index in range(len(message.packets)):
                    while self._is_full():
                        self._reader_event.clear()
                        await self._reader_event.wait()
                    self._send_packets(self._timeline.add_packet(message.packets[index]))
                    if not (packet_count := (packet_count + 1) % _MAX_PACKETS_PER_ITERATION):
                        await asyncio.sleep(0)
                del message
            # Unread packets may precede the frames in flight, so the client must resend those.
            if details := getattr(messages, "interrupt_details", ""):
                raise UnavailableError(details)
            self._send_packets(self._timeline.flush_packets())
            if self._route:
                self._route.get_input().ended.append(self._context.id)
        except Exception as error:
            self.set_error(sanitise_error(error).with_traceback(None))

    def _is_full(self) -> bool:
        if (unsent_bytes := self._context.unsent_bytes) and self._service.admission.is_low_on_bytes:
            self._service.admission.reclaim_bytes()
            unsent_bytes = MAX_UNSENT_BYTES
        # Bytes behind an unfinished frame must not keep that frame's packets from being read.
        is_writing = bool(self._frames) and self._frames[0].frame_id in self._results
        return (
            len(self._frames) >= MAX_IN_FLIGHT_FRAMES
            or self._undecoded_bytes >= MAX_UNDECODED_BYTES
            or (is_writing and unsent_bytes >= MAX_UNSENT_BYTES)
        )

    def _send_packets(self, packets: list[Packet]) -> None:
        if packets and self._route:
            self._route.get_input().packets.append((self._context.id, packets))
            for packet in packets:
                self._undecoded_bytes += len(packet.data) + _PACKET_OVERHEAD_BYTES
                if packet.frame_id != NO_FRAME:
                    self._send_times[packet.frame_id] = time.monotonic()

    def _track_gated_frames(self) -> None:
        """Lets frames continue to their child steps, in order. It never waits for the client."""
        assert self._tracker
        assert self._route
        first_id = self._frames[0].frame_id
        frame_id = max(self._next_tracked_id, first_id)
        while frame_id in self._gated_outputs or frame_id in self._results:
            if (outputs := self._gated_outputs.pop(frame_id, None)) is not None:
                timestamp = self._frames[frame_id - first_id].pts * self._timeline.seconds_per_tick
                plan = self._plans[frame_id] = self._tracker.plan_reuse(outputs, timestamp)
                self._route.get_input().skipped.append((self._context.id, frame_id, plan.skipped))
            frame_id += 1
        self._next_tracked_id = frame_id

    async def _pop_response(self) -> tuple[pb.VideoResponse, int]:
        response, total_bytes = pb.VideoResponse(), 0
        while self._frames and (entry := self._results.get(self._frames[0].frame_id)):
            if total_bytes and total_bytes + entry.byte_count > MAX_GROUP_BYTES:
                break
            await self._write_frame(response.frames.add(), self._frames[0], entry)
            del self._results[self._frames.popleft().frame_id]
            total_bytes += entry.byte_count
        return response, total_bytes

    async def _write_frame(
        self, message: pb.VideoResult, frame: SelectedFrame, entry: _FrameResult
    ) -> None:
        model, request = self._requests[entry.generation]
        message.frame_index, message.pts = frame.frame_index, frame.pts
        message.version = model.version
        await write_results(lambda: message.result, model, request, (entry.result,))
        errors, outcome = [], "inferred"
        if isinstance(entry.result, FramelaneError):
            message.dropped = isinstance(entry.result, RequestAbortedError)
            errors.append(get_status_name(entry.result))
            outcome = "dropped" if message.dropped else "failed"
        if self._tracker and (plan := self._plans.pop(frame.frame_id, None)):
            self._tracker.apply_plan(plan, message.result)
        elif self._tracker:
            self._tracker.track_result(message.result, frame.pts * self._timeline.seconds_per_tick)
        seconds = time.monotonic() - self._send_times.pop(frame.frame_id)
        if self._model is model:  # The series of an unloaded version must not be created again.
            metrics.get_request_meter(model.name, model.version).record_response(seconds, 1, errors)
        metrics.VIDEO_FRAMES.labels(outcome).inc()
        if skipped_count := frame.frame_index - self._next_frame_index:
            metrics.VIDEO_FRAMES.labels("skipped").inc(skipped_count)
        self._next_frame_index = frame.frame_index + 1
