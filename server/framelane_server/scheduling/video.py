"""Runs one video stream on a device: decodes it in threads, and submits its frames in order."""

from __future__ import annotations

import functools
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from framelane_server.common.errors import FramelaneError, RequestAbortedError, sanitise_error
from framelane_server.common.request import InferenceRequest
from framelane_server.frames.device_frame import DeviceFrame
from framelane_server.frames.layout import FrameLayout
from framelane_server.frames.preprocess import Preprocess, pack_samples
from framelane_server.scheduling.composite import JobHost, allocate_job_id
from framelane_server.scheduling.ensemble import GatedFrameJob, SkippedDetections
from framelane_server.scheduling.jobs import FrameJob, JobResult
from framelane_server.telemetry import metrics
from framelane_server.video.device_decoders import DeviceDecoders
from framelane_server.video.packets import NO_FRAME, Packet, VideoSettings

_MAX_TURN_SECONDS = 0.05  # Other streams then get the thread.
# The front end learns of decoded packets in steps that are well within its limits for them.
_REPORT_PACKETS, _REPORT_BYTES = 64, 1 << 19
# With `drop_stale`, a burst of frames can run together. Once a running frame is stale, fewer run,
# and only the newest of the others waits.
_MAX_LIVE_JOBS, _MAX_STALE_JOBS, _STALE_SECONDS = 6, 2, 0.1


class SequenceListener(Protocol):
    """Receives the fields of `VideoOutput`, on the event loop."""

    def add_detections(self, entry: tuple[int, int, dict[str, Any]], /) -> None: ...
    def add_result(self, entry: tuple[int, int, int, JobResult], /) -> None: ...
    def add_decoded_bytes(self, entry: tuple[int, int, int], /) -> None: ...
    def remove_sequence(self, stream_id: int, error: FramelaneError | None, /) -> None: ...


class VideoSequence:
    """It decodes only as far ahead of the model as its own buffers allow."""

    def __init__(
        self,
        stream_id: int,
        settings: VideoSettings,
        host: JobHost,
        decoders: DeviceDecoders,
        listener: SequenceListener,
    ) -> None:
        self.id, self._drop_stale = stream_id, settings.drop_stale
        self._host, self._decoders, self._listener = host, decoders, listener
        self._decoder = decoders.create_decoder(
            settings, functools.partial(decoders.call_on_loop, self._add_frame)
        )
        self._last_input_time = time.monotonic()
        self._generation = -1
        self._samples: tuple[FrameLayout | None, bytes] = None, b""
        # Packets wait for a buffer, and then for a thread. None marks the end of the stream.
        self._waiting_packets: deque[Packet | None] = deque()
        self._admitted_packets: deque[Packet | None] = deque()
        self._has_thread = self._is_stopped = False
        self._error: FramelaneError | None = None
        self._decoded_count = self._decoded_bytes = 0  # Of packets not yet reported.
        self._admitted_count = 0  # Of frames between admission and their results.
        self._frames: dict[int, DeviceFrame | None] = {}  # Decoded, by frame id. None is an error.
        self._next_frame_id = 0
        # The frame id, generation, model key and start time of each job, oldest first.
        self._jobs: dict[int, tuple[int, int, str, float]] = {}
        self._gates: dict[int, Callable[[SkippedDetections], None]] = {}  # By frame id.

    @property
    def idle_seconds(self) -> float:
        is_busy = self._has_thread or self._jobs or self._is_stopped
        return 0.0 if is_busy else time.monotonic() - self._last_input_time

    def set_request(
        self, request: InferenceRequest, preprocess: Preprocess, is_gated: bool
    ) -> None:
        self._request, self._preprocess, self._is_gated = request, preprocess, is_gated
        self._generation += 1
        self._samples = None, b""

    def add_packets(self, packets: Sequence[Packet | None]) -> None:
        self._last_input_time = time.monotonic()
        self._waiting_packets += packets
        if self._frames:  # Some may have become stale.
            self._submit_frames()
        self._admit_packets()

    def resume_frame(self, frame_id: int, skipped: SkippedDetections) -> None:
        if resume := self._gates.pop(frame_id, None):
            resume(skipped)

    def stop(self, error: FramelaneError | None = None) -> None:
        """Frees the stream once nothing uses it. Without an `error`, its jobs are cancelled."""
        is_first = not self._is_stopped
        self._is_stopped, self._error = True, error
        if error is None:
            for job_id, (_, _, model_key, _) in list(self._jobs.items()):
                self._host.cancel_jobs(model_key, [job_id])
            for frame_id in list(self._gates):
                self.resume_frame(frame_id, {})
        if is_first:
            self._finish_if_idle()

    def _admit_packets(self) -> None:
        if self._is_stopped:
            return
        waiting, admitted = self._waiting_packets, self._admitted_packets
        max_count = self._decoder.buffers.max_frame_count
        # If nothing is running, the frames are waiting for a later packet.
        while waiting and (
            self._admitted_count < max_count or not (self._jobs or self._has_thread or admitted)
        ):
            admitted.append(packet := waiting.popleft())
            self._admitted_count += packet is not None and packet.frame_id != NO_FRAME
        if admitted and not self._has_thread:
            self._has_thread = True
            self._decoders.run_in_thread(
                self._decode_packets, self._decoder.decoder_name == "nvdec"
            )

    def _decode_packets(self) -> None:
        """Runs in a decoder thread."""
        decoder, packets, error = self._decoder, self._admitted_packets, None
        packet_count = byte_count = 0
        end_time = time.monotonic() + _MAX_TURN_SECONDS
        try:
            while packets and not self._is_stopped and time.monotonic() < end_time:
                if (packet := packets.popleft()) is None:
                    decoder.flush_frames()
                else:
                    decoder.decode_packet(packet)
                    packet_count, byte_count = packet_count + 1, byte_count + len(packet.data)
            decoder.wait_for_frames()
        except Exception as raised:
            error = sanitise_error(raised).with_traceback(None)
        self._decoders.call_on_loop(self._end_turn, packet_count, byte_count, error)

    def _end_turn(self, packet_count: int, byte_count: int, error: FramelaneError | None) -> None:
        self._has_thread = False
        if self._is_stopped:
            self._finish_if_idle()
        elif error:
            self.stop(error)
        else:
            self._decoded_count += packet_count
            self._decoded_bytes += byte_count
            if self._decoded_count >= _REPORT_PACKETS or self._decoded_bytes >= _REPORT_BYTES:
                self._listener.add_decoded_bytes(
                    (self.id, self._decoded_count, self._decoded_bytes)
                )
                self._decoded_count = self._decoded_bytes = 0
            self._admit_packets()

    def _add_frame(self, frame_id: int, frame: DeviceFrame | FramelaneError) -> None:
        if isinstance(frame, FramelaneError):
            self._frames[frame_id] = None
            self._send_result(frame_id, self._generation, frame)
        else:
            self._frames[frame_id] = frame
            metrics.DECODED_VIDEO_FRAMES.labels(self._decoder.decoder_name).inc()
        self._submit_frames()

    def _submit_frames(self) -> None:
        frames = self._frames
        while (frame_id := self._next_frame_id) in frames and not self._is_stopped:
            is_busy = False
            if self._drop_stale and frames[frame_id]:
                is_busy = self._is_model_busy()
                if frame_id + 1 not in frames if is_busy else len(self._jobs) >= _MAX_LIVE_JOBS:
                    return
            self._next_frame_id += 1
            if (frame := frames.pop(frame_id)) is None:
                continue
            if is_busy:
                frame.block.release_reference()
                error = RequestAbortedError("dropped: a newer frame came before this one ran")
                self._send_result(frame_id, self._generation, error)
            else:
                self._submit_frame(frame_id, frame)

    def _is_model_busy(self) -> bool:
        if len(self._jobs) < _MAX_STALE_JOBS:
            return False
        return time.monotonic() - next(iter(self._jobs.values()))[3] > _STALE_SECONDS

    def _submit_frame(self, frame_id: int, frame: DeviceFrame) -> None:
        layout, samples = self._samples
        if frame.layout != layout:
            assert frame.layout is not None
            samples = pack_samples(self._preprocess, frame.layout, ())
            self._samples = frame.layout, samples
        job_id, request = allocate_job_id(), self._request
        self._jobs[job_id] = frame_id, self._generation, request.model_key, time.monotonic()
        if self._is_gated:
            gate = functools.partial(self._pause_frame, frame_id)
            job: FrameJob = GatedFrameJob(job_id, samples=samples, frame=frame, gate=gate)
        else:
            job = FrameJob(job_id, samples=samples, frame=frame)
        self._host.submit_jobs(request, (job,), self._complete_jobs)

    def _pause_frame(
        self,
        frame_id: int,
        outputs: Mapping[str, Any],
        resume: Callable[[SkippedDetections], None],
    ) -> None:
        if self._is_stopped and self._error is None:
            resume({})
        else:
            self._gates[frame_id] = resume
            self._listener.add_detections((self.id, frame_id, dict(outputs)))

    def _complete_jobs(self, results: list[tuple[int, JobResult]]) -> None:
        for job_id, result in results:
            frame_id, generation, _, _ = self._jobs.pop(job_id)
            self._send_result(frame_id, generation, result)
        if self._is_stopped:
            self._finish_if_idle()
            return
        if self._frames:
            self._submit_frames()
        if self._waiting_packets:
            self._admit_packets()

    def _send_result(self, frame_id: int, generation: int, result: JobResult) -> None:
        self._admitted_count -= 1
        self._listener.add_result((self.id, frame_id, generation, result))

    def _finish_if_idle(self) -> None:
        if not (self._jobs or self._has_thread):
            self._has_thread = True  # For good, so that this runs once.
            self._decoders.run_in_thread(self._close_decoder)

    def _close_decoder(self) -> None:
        """Runs in a decoder thread, because freeing GPU memory blocks."""
        self._decoder.close()
        self._decoders.call_on_loop(lambda: self._listener.remove_sequence(self.id, self._error))
