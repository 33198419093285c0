"""Numbers a stream's frames in presentation order, and selects the packets to decode."""

from __future__ import annotations

import heapq
import itertools
import math
from collections import deque
from fractions import Fraction
from typing import NamedTuple

from framelane_proto.v1 import vision_pb2 as pb
from framelane_server.common.config import MIB
from framelane_server.common.errors import InvalidInputError
from framelane_server.video.bitstream import PacketParser
from framelane_server.video.packets import NO_FRAME, Codec, Packet

MAX_PACKET_BYTES = 16 * MIB
_MAX_REORDERED_FRAMES = 16  # The limit of H.264 and HEVC.
_MAX_UNORDERED_PACKETS = 32
_MAX_UNORDERED_BYTES = 2 * MAX_PACKET_BYTES
_MAX_DEFERRED_PACKETS = 300
_MAX_DEFERRED_BYTES = 4 * MIB
_TIMESTAMP_TOLERANCE_SECONDS = 0.001  # Containers round timestamps to milliseconds.


class SelectedFrame(NamedTuple):
    frame_id: int
    frame_index: int
    pts: int


class _Entry:
    __slots__ = ("is_discarded", "is_ordered", "packet", "starts_sequence")

    def __init__(self, packet: Packet, starts_sequence: bool, is_discarded: bool) -> None:
        self.packet, self.starts_sequence, self.is_discarded = packet, starts_sequence, is_discarded
        self.is_ordered = False


class Timeline:
    """It needs only timestamps, so a frame has its index even if it is skipped or corrupt."""

    def __init__(self, codec: Codec, options: pb.VideoOptions) -> None:
        numerator, denominator = options.time_base_numerator, options.time_base_denominator
        if not (numerator and denominator):
            raise InvalidInputError(
                f"the time base must be positive, got {numerator}/{denominator}"
            )
        if not 0 <= options.max_fps <= 1e6:
            raise InvalidInputError(f"max_fps must be from 0 to 1000000, got {options.max_fps}")
        self.seconds_per_tick = float(Fraction(numerator, denominator))
        self.selected_frames: deque[SelectedFrame] = deque()  # The caller removes them.
        self._parser = PacketParser(codec, options.codec_data)
        self._max_fps, self._keyframes_only = options.max_fps, options.keyframes_only
        self._frame_indices = itertools.count(options.first_frame_index)
        self._frame_ids, self._positions = itertools.count(), itertools.count()
        self._interval_index: int | None = None  # Of the last frame that `max_fps` selected.
        self._keyframe_count = 0
        self._leading_end_pts: float = -math.inf  # Frames before this precede their keyframe.
        self._entries: deque[_Entry] = deque()  # In decoding order.
        self._unordered: list[tuple[int, int, _Entry]] = []  # A heap, by timestamp.
        self._entry_bytes = 0
        # Skipped packets, which are decoded only if a selected frame follows in their sequence.
        self._deferred: list[Packet] = []
        self._deferred_bytes = 0

    def add_packet(self, message: pb.VideoPacket) -> list[Packet]:
        """Returns the packets to decode now."""
        data, pts = message.data, message.pts
        if len(data) > MAX_PACKET_BYTES:
            raise InvalidInputError(
                f"a video packet has {len(data)} bytes; the limit is {MAX_PACKET_BYTES}"
            )
        packet, starts_sequence = self._parser.parse_packet(data, message.keyframe)
        packet.is_corrupt |= message.corrupt
        if packet.is_keyframe:
            self._order_frames(math.inf)
            self._keyframe_count += 1
            self._leading_end_pts = -math.inf if starts_sequence else pts
        elif pts < self._leading_end_pts:
            packet.is_leading = True
        else:
            self._leading_end_pts = -math.inf
        if self._keyframe_count <= packet.is_leading:  # Its references precede the stream.
            return []
        entry = _Entry(packet, starts_sequence, message.discard)
        self._entries.append(entry)
        self._entry_bytes += len(packet.data)
        heapq.heappush(self._unordered, (pts, next(self._positions), entry))
        if (
            not self._parser.can_reorder
            or len(self._entries) > _MAX_UNORDERED_PACKETS
            or self._entry_bytes > _MAX_UNORDERED_BYTES
        ):
            return self.flush_packets()
        self._order_frames(message.dts if message.HasField("dts") else -math.inf)
        return self._pop_packets()

    def flush_packets(self) -> list[Packet]:
        self._order_frames(math.inf)
        return self._pop_packets()

    def _order_frames(self, max_pts: float) -> None:
        heap = self._unordered
        while heap and (heap[0][0] <= max_pts or len(heap) > _MAX_REORDERED_FRAMES):
            pts, _, entry = heapq.heappop(heap)
            entry.is_ordered = True
            # A discarded frame fills its interval, so a resumed stream selects the same frames.
            is_selected = self._select_frame(pts, entry.packet.is_keyframe)
            if not entry.is_discarded:
                frame_index = next(self._frame_indices)
                if is_selected:
                    frame_id = entry.packet.frame_id = next(self._frame_ids)
                    self.selected_frames.append(SelectedFrame(frame_id, frame_index, pts))

    def _select_frame(self, pts: int, is_keyframe: bool) -> bool:
        if self._keyframes_only and not is_keyframe:
            return False
        if not self._max_fps:
            return True
        seconds = pts * self.seconds_per_tick + _TIMESTAMP_TOLERANCE_SECONDS
        previous_index, self._interval_index = (
            self._interval_index,
            math.floor(seconds * self._max_fps),
        )
        return self._interval_index != previous_index

    def _pop_packets(self) -> list[Packet]:
        packets: list[Packet] = []
        deferred = self._deferred
        while self._entries and self._entries[0].is_ordered:
            entry = self._entries.popleft()
            packet = entry.packet
            self._entry_bytes -= len(packet.data)
            is_selected = packet.frame_id != NO_FRAME
            if not (is_selected or (packet.is_reference and not self._keyframes_only)):
                continue
            if entry.starts_sequence:
                deferred.clear()
                self._deferred_bytes = 0
            deferred.append(packet)
            self._deferred_bytes += len(packet.data)
            if (
                is_selected
                or len(deferred) >= _MAX_DEFERRED_PACKETS
                or self._deferred_bytes >= _MAX_DEFERRED_BYTES
            ):
                packets += deferred
                deferred.clear()
                self._deferred_bytes = 0
        return packets
