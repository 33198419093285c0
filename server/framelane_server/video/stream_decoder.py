"""Decodes one stream with NVDEC or FFmpeg, and decides which frames a corrupt packet affects."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable

from framelane_server.common.errors import InvalidInputError
from framelane_server.frames.device_frame import DeviceFrame
from framelane_server.video.base import DecoderContext, PictureDecoder, UnsupportedFormatError
from framelane_server.video.ffmpeg import FfmpegDecoder
from framelane_server.video.memory import FrameBuffers
from framelane_server.video.packets import NO_FRAME, Packet, VideoSettings

log = logging.getLogger(__name__)

type DecoderFactory = Callable[[DecoderContext], PictureDecoder]
type FrameCallback = Callable[[int, DeviceFrame | InvalidInputError], None]  # With the frame id.

_MAX_PICTURE_DELAY = 34  # In packets. A picture that takes longer was lost by its decoder.
_CORRUPT = "the frame's packet is corrupt"
_DEPENDENT = "the frame depends on a corrupt packet; decoding resumes at the next keyframe"


class _PictureGroup:
    """A keyframe, and the packets up to the next."""

    __slots__ = ("failed_position", "previous")

    def __init__(self, previous: _PictureGroup | None) -> None:
        self.failed_position: float = math.inf  # That of the first corrupt reference picture.
        self.previous = previous
        if previous:
            previous.previous = None

    def has_failed_reference(self, position: int, is_leading: bool) -> bool:
        if is_leading and (self.previous is None or self.previous.failed_position < position):
            return True
        return self.failed_position < position


class StreamDecoder:
    """One thread at a time uses it. Every packet with a frame id gets one call of `on_frame`."""

    def __init__(
        self,
        settings: VideoSettings,
        max_pixels: int,
        buffers: FrameBuffers,
        create_hardware_decoder: DecoderFactory | None,
        on_frame: FrameCallback,
    ) -> None:
        self._context = DecoderContext(settings, max_pixels, buffers, self._resolve_picture)
        self.buffers, self.decoder_name, self._on_frame = buffers, "", on_frame
        self._create_preferred = create_hardware_decoder or FfmpegDecoder
        self._decoder: PictureDecoder | None = None
        self._retries_hardware = False
        self._position, self._group = 0, _PictureGroup(None)
        # The frame id, group, `is_reference` and `is_leading` of undecoded packets, by position.
        self._pending: dict[int, tuple[int, _PictureGroup, bool, bool]] = {}

    def decode_packet(self, packet: Packet) -> None:
        position = self._position = self._position + 1
        if packet.is_keyframe:
            self._start_group()
        group = self._group
        self._pending[position] = packet.frame_id, group, packet.is_reference, packet.is_leading
        if group.has_failed_reference(position, packet.is_leading) or packet.is_corrupt:
            self._resolve_picture(position, False, None)
        else:
            self._submit_packet(packet, position)
        if self._context.settings.keyframes_only or group.failed_position <= position:
            self.flush_frames()
        elif position - _MAX_PICTURE_DELAY in self._pending:
            self._resolve_picture(position - _MAX_PICTURE_DELAY, False, None)

    def wait_for_frames(self) -> None:
        """Outputs the frames that depend on no further packet."""
        if self._decoder:
            self._decoder.wait_for_pictures()

    def flush_frames(self) -> None:
        """Outputs every remaining frame. Only a keyframe can be decoded next."""
        if self._decoder:
            self._decoder.reset_references()
        for position in list(self._pending):
            self._resolve_picture(position, False, None)

    def close(self) -> None:
        if self._decoder:
            self._decoder.close()
        self.buffers.close()
        del self._decoder, self._context, self._on_frame  # They are parts of reference cycles.

    def _start_group(self) -> None:
        self.wait_for_frames()  # This reveals any error in the previous group.
        if self._group.failed_position < math.inf:
            self.flush_frames()
            if self._retries_hardware:
                self._replace_decoder(self._create_preferred)
        self._retries_hardware = False
        self._group = _PictureGroup(self._group)

    def _submit_packet(self, packet: Packet, position: int) -> None:
        arguments = packet.data, position, packet.frame_id != NO_FRAME
        decoder = self._decoder or self._replace_decoder(self._create_preferred)
        try:
            decoder.decode_packet(*arguments)
        except UnsupportedFormatError as error:
            log.debug("NVDEC cannot decode a video, so FFmpeg does: %s", error)
            decoder.wait_for_pictures()
            self._retries_hardware = True  # If FFmpeg fails too, the cause was corruption.
            decoder = self._replace_decoder(FfmpegDecoder)
            if packet.is_keyframe:
                decoder.decode_packet(*arguments)
            else:
                self._resolve_picture(position, False, None)
                self._group.failed_position = min(self._group.failed_position, position)

    def _replace_decoder(self, create_decoder: DecoderFactory) -> PictureDecoder:
        if previous := self._decoder:
            self._decoder = None
            previous.close()
        self._decoder = create_decoder(self._context)
        self.decoder_name = self._decoder.name
        return self._decoder

    def _resolve_picture(self, position: int, is_valid: bool, frame: DeviceFrame | None) -> None:
        frame_id, group, is_reference, is_leading = self._pending.pop(
            position, (NO_FRAME, self._group, False, False)
        )
        is_dependent = group.has_failed_reference(position, is_leading)
        if is_reference and not (is_valid or is_leading):
            group.failed_position = min(group.failed_position, position)
        if frame and frame_id != NO_FRAME and not is_dependent:
            self._on_frame(frame_id, frame)
            return
        if frame:
            frame.block.release_reference()
        if frame_id != NO_FRAME:
            self._on_frame(frame_id, InvalidInputError(_DEPENDENT if is_dependent else _CORRUPT))
