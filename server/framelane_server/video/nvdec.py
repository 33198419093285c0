"""Decodes video on the GPU's NVDEC engines.

It calls the driver directly, because neither PyNvVideoCodec nor FFmpeg returns a picture's decode
status or can initialise the surfaces. Pictures are output in decoding order, without delay.
"""

from __future__ import annotations

import ctypes
from collections import deque
from collections.abc import Callable
from ctypes import byref, c_void_p
from typing import Any

from framelane_server.common.config import MIB
from framelane_server.common.memory import align_size
from framelane_server.cuda import nvcuvid
from framelane_server.frames.device_frame import DeviceFrame
from framelane_server.frames.layout import FrameLayout, PixelFormat
from framelane_server.video.base import (
    UNSPECIFIED_MATRIX,
    DecoderContext,
    UnsupportedFormatError,
    apply_colour,
    supports_matrix,
)
from framelane_server.video.gpu_memory import GpuFrameMemory

_PIPELINE_DEPTH = 2  # The pictures that the engine decodes while an earlier one is copied.
_PITCH_ALIGNMENT = 512
_FIXED_DECODER_BYTES = 12 * MIB  # Bitstream buffers and firmware state.


class NvdecDecoder:
    name = "nvdec"

    def __init__(
        self, context: DecoderContext, library: nvcuvid.Library, memory: GpuFrameMemory
    ) -> None:
        self._context, self._library, self._memory = context, library, memory
        self._codec_id = nvcuvid.CODEC_IDS[context.settings.codec]
        self._parser, self._decoder = c_void_p(), c_void_p()
        self._decoder_key: tuple[int, ...] = ()
        self._surface_count = 0
        self._has_clean_surfaces = False
        self._display_area, self._colour = (0, 0, 0, 0), (UNSPECIFIED_MATRIX, False)
        self._layout: FrameLayout | None = None
        # Each picture's surface index and position, and whether its frame is needed.
        self._pending: deque[tuple[int, int, bool]] = deque()
        self._surface_index: int | None = None  # That of the packet being parsed.
        self._callback_error: BaseException | None = None
        self._packet = nvcuvid.SourcePacket(nvcuvid.END_OF_PICTURE)
        self._map_parameters, self._status = nvcuvid.MapParameters(1), nvcuvid.DecodeStatus()
        self._address, self._pitch = ctypes.c_uint64(), ctypes.c_uint()
        self._map_outputs = byref(self._address), byref(self._pitch), byref(self._map_parameters)
        self._parser_parameters = nvcuvid.ParserParameters(
            codec=self._codec_id,
            max_surface_count=1,
            error_threshold=100,  # Always decode, so that the status reports any error.
            on_sequence=nvcuvid.SequenceCallback(self._guard_callback(self._configure_decoder)),
            on_decode=nvcuvid.DecodeCallback(self._guard_callback(self._decode_picture)),
        )

    def decode_packet(self, data: bytes, position: int, needs_frame: bool) -> None:
        library, packet = self._library, self._packet
        if not self._parser and library.create_parser(
            byref(self._parser), byref(self._parser_parameters)
        ):
            raise UnsupportedFormatError("the parser cannot be created")
        packet.size, packet.data, self._surface_index = len(data), data, None
        failed = library.parse_packet(self._parser, byref(packet))
        if error := self._callback_error:
            self._callback_error = None
            raise error
        if not self._decoder_key:
            raise UnsupportedFormatError("the parser found no sequence header")
        if failed or self._surface_index is None:
            self._memory.synchronise_stream()  # A failed GPU must not pass for a corrupt packet.
            self._context.on_picture(position, False, None)
            return
        self._pending.append((self._surface_index, position, needs_frame))
        while len(self._pending) > _PIPELINE_DEPTH:
            self._output_picture()

    def wait_for_pictures(self) -> None:
        while self._pending:
            self._output_picture()

    def reset_references(self) -> None:
        self.wait_for_pictures()
        if self._parser:
            self._library.destroy_parser(self._parser)
            self._parser = c_void_p()

    def close(self) -> None:
        self._pending.clear()
        self.reset_references()
        self._destroy_decoder()
        del self._parser_parameters  # Its callbacks reference this object.

    def _guard_callback(self, method: Callable[[Any], int]) -> Callable[[int, Any], int]:
        """ctypes would print an exception and return an undefined value."""

        def call_method(_user_data: int, argument: Any) -> int:
            try:
                return 0 if self._callback_error else method(argument)
            except Exception as error:
                self._callback_error = error
                return 0

        return call_method

    def _configure_decoder(self, pointer: Any) -> int:
        """Runs for a new sequence header, and returns the number of surfaces."""
        self.wait_for_pictures()
        video, settings = pointer.contents, self._context.settings
        left, top, right, bottom = self._display_area = tuple(video.display_area)
        width, height = align_size(video.coded_width, 2), align_size(video.coded_height, 2)
        self._context.check_size(right - left, bottom - top)
        matrix, full_range = video.matrix_coefficients, video.signal_flags & nvcuvid.FULL_RANGE
        if matrix in (0, UNSPECIFIED_MATRIX):
            matrix = settings.matrix_coefficients or UNSPECIFIED_MATRIX
            full_range = full_range or settings.full_range
        self._colour, self._layout = (matrix, bool(full_range)), None
        if not (
            video.is_progressive
            and video.chroma_format == nvcuvid.CHROMA_420
            and supports_matrix(matrix)
            and 0 <= left < right <= width
            and 0 <= top < bottom <= height
            and width * height <= 2 * self._context.max_pixels
        ):
            raise UnsupportedFormatError("it is not progressive 4:2:0 with a common colour matrix")
        count = min(video.min_surface_count + _PIPELINE_DEPTH, nvcuvid.MAX_SURFACE_COUNT)
        if (key := (width, height, video.extra_luma_bits, count)) != self._decoder_key:
            self._destroy_decoder()
            self._create_decoder(*key)
            self._decoder_key = key
        return self._surface_count

    def _create_decoder(self, width: int, height: int, extra_bits: int, surface_count: int) -> None:
        frame_bytes = align_size(width, _PITCH_ALIGNMENT) * height * 3 // 2
        surface_bytes = frame_bytes * (2 if extra_bits else 1) * 5 // 4  # With motion vectors.
        decoder_bytes = _FIXED_DECODER_BYTES + surface_count * surface_bytes + frame_bytes
        self._context.buffers.reserve_memory(frame_bytes, decoder_bytes)
        parameters = nvcuvid.DecoderParameters(
            width=width,
            height=height,
            surface_count=surface_count,
            codec=self._codec_id,
            chroma_format=nvcuvid.CHROMA_420,
            creation_flags=nvcuvid.PREFER_HARDWARE,
            extra_bits=extra_bits,
            target_width=width,
            target_height=height,
            output_surface_count=1,
        )
        if status := self._library.create_decoder(byref(self._decoder), byref(parameters)):
            self._decoder = c_void_p()
            raise UnsupportedFormatError(f"cuvidCreateDecoder returned {status}")
        self._surface_count, self._has_clean_surfaces = surface_count, False

    def _destroy_decoder(self) -> None:
        if self._decoder:
            self._library.destroy_decoder(self._decoder)
        self._decoder, self._decoder_key = c_void_p(), ()

    def _decode_picture(self, address: int) -> int:
        picture = nvcuvid.PictureParameters.from_address(address)
        index = picture.surface_index
        if not (self._decoder and 0 <= index < self._surface_count):
            return 0
        while self._pending and index in [pending[0] for pending in self._pending]:
            self._output_picture()
        if not self._has_clean_surfaces:
            self._overwrite_surfaces(picture)
        elif self._library.decode_picture(self._decoder, byref(picture)):
            return 0
        self._surface_index = index
        return 1

    def _overwrite_surfaces(self, picture: nvcuvid.PictureParameters) -> None:
        """Decodes the first picture into every surface.

        New surfaces can hold another stream's pixels, which a damaged picture would leave in place
        or copy. After this, they hold only this stream's, even if the status misses an error.
        """
        if not picture.is_intra or picture.is_field:
            raise UnsupportedFormatError("its first picture is not an intra frame")
        own_index = picture.surface_index
        indices = sorted(range(self._surface_count), key=lambda index: index == own_index)
        for index in indices:
            picture.surface_index = index
            if self._library.decode_picture(self._decoder, byref(picture)):
                raise UnsupportedFormatError("its first picture cannot be decoded")
        if not self._read_surface(own_index, False)[0]:
            raise UnsupportedFormatError("its first picture has an error")
        self._has_clean_surfaces = True

    def _output_picture(self) -> None:
        index, position, needs_frame = self._pending.popleft()
        self._context.on_picture(position, *self._read_surface(index, needs_frame))

    def _read_surface(self, index: int, needs_frame: bool) -> tuple[bool, DeviceFrame | None]:
        """Waits for a picture. Returns whether it is valid, and a copy if `needs_frame`."""
        library, decoder, memory = self._library, self._decoder, self._memory
        self._map_parameters.stream = memory.stream.ptr
        if library.map_picture(decoder, index, *self._map_outputs):
            memory.synchronise_stream()
            return False, None
        try:
            failed = library.get_status(decoder, index, byref(self._status))
            is_valid = not failed and self._status.status == nvcuvid.DECODE_SUCCESS
            if not (is_valid and needs_frame):
                memory.synchronise_stream()
                return is_valid, None
            layout = self._layout = self._layout or self._create_layout()
            byte_count = layout.pitches[0] * self._decoder_key[1] * 3 // 2
            block = self._context.buffers.copy_frame(
                ((self._address.value, byte_count),), byte_count
            )
            return True, DeviceFrame(layout, block.address, block)
        finally:
            library.unmap_picture(decoder, self._address)

    def _create_layout(self) -> FrameLayout:
        (left, top, right, bottom), pitch = self._display_area, self._pitch.value
        offsets = top * pitch + left, (self._decoder_key[1] + top // 2) * pitch + left // 2 * 2
        size, orientation = (right - left, bottom - top), self._context.settings.orientation
        layout = FrameLayout(PixelFormat.NV12, *size, offsets, (pitch, pitch), orientation)
        return apply_colour(layout, *self._colour)
