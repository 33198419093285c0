"""Reads the NAL unit headers of H.264 and HEVC packets, and converts the packets to Annex B."""

from __future__ import annotations

from framelane_server.common.errors import InvalidInputError
from framelane_server.video.packets import Codec, Packet

_START_CODE = b"\0\0\1"
_MAX_UNIT_COUNT = 2048  # In a packet. The highest HEVC level allows 600 slices.
_MAX_PARAMETER_BYTES = 1 << 16
_H264_IDR, _H264_SPS, _H264_PPS = 5, 7, 8
_HEVC_FIRST_IRAP, _HEVC_CRA, _HEVC_VPS, _HEVC_SPS, _HEVC_PPS = 16, 21, 32, 33, 34


class PacketParser:
    def __init__(self, codec: Codec, codec_data: bytes) -> None:
        self.can_reorder = codec in ("h264", "hevc")
        self._codec, self._is_hevc = codec, codec == "hevc"
        self._length_bytes = 0  # Of each unit's length prefix, or 0 for start codes.
        self._parameter_sets: dict[int, bytes] = {}  # The latest, by unit type.
        self._top_temporal_id = 0
        if len(codec_data) > _MAX_PARAMETER_BYTES:
            raise InvalidInputError(
                f"codec_data has {len(codec_data)} bytes; the limit is {_MAX_PARAMETER_BYTES}"
            )
        if self.can_reorder and codec_data:
            try:
                self._scan_units(self._split_codec_data(codec_data))
            except (IndexError, ValueError):
                raise InvalidInputError(f"codec_data is not valid for {codec}") from None

    def parse_packet(self, data: bytes, is_keyframe: bool) -> tuple[Packet, bool]:
        """Also returns whether neither this packet nor any later one needs an earlier one."""
        if not data:
            return Packet(b"", is_keyframe, is_corrupt=True), False
        if not self.can_reorder:
            is_keyframe |= self._codec == "mjpeg"
            return Packet(data, is_keyframe, self._codec != "mjpeg"), is_keyframe
        try:
            units = self._split_prefixed(data) if self._length_bytes else _split_annex_b(data)
            types, is_reference, is_idr = self._scan_units(units)
        except (IndexError, ValueError):
            return Packet(b"", is_keyframe, is_corrupt=True), False
        if self._length_bytes:
            data = _START_CODE.join([b"", *units])
        if is_keyframe and not types.issuperset(self._parameter_sets):
            data = b"".join([*(sets for _, sets in sorted(self._parameter_sets.items())), data])
        return Packet(data, is_keyframe, is_reference), is_keyframe and is_idr

    def _scan_units(self, units: list[bytes]) -> tuple[set[int], bool, bool]:
        """Keeps the parameter sets. Returns their types, `is_reference` and `is_idr`."""
        parameter_sets: dict[int, bytes] = {}
        is_reference = is_idr = False
        for unit in units:
            if self._is_hevc:
                kind = unit[0] >> 1 & 63
                is_parameter_set = _HEVC_VPS <= kind <= _HEVC_PPS
                if kind == _HEVC_SPS:
                    self._top_temporal_id = unit[2] >> 1 & 7
                elif kind < _HEVC_VPS:
                    # An even type is a reference only for higher temporal layers.
                    is_lower_layer = (unit[1] & 7) - 1 < self._top_temporal_id
                    is_reference |= bool(kind >= _HEVC_FIRST_IRAP or kind & 1 or is_lower_layer)
                    is_idr |= _HEVC_FIRST_IRAP <= kind < _HEVC_CRA
            else:
                kind = unit[0] & 31
                is_parameter_set = kind in (_H264_SPS, _H264_PPS)
                is_reference |= kind <= _H264_IDR and unit[0] >= 32
                is_idr |= kind == _H264_IDR
            if is_parameter_set:
                parameter_sets[kind] = parameter_sets.get(kind, b"") + _START_CODE + unit
                if len(parameter_sets[kind]) > _MAX_PARAMETER_BYTES:
                    raise ValueError
        self._parameter_sets |= parameter_sets
        return set(parameter_sets), is_reference, is_idr

    def _split_prefixed(self, data: bytes) -> list[bytes]:
        units: list[bytes] = []
        offset = 0
        for _ in range(_MAX_UNIT_COUNT):
            unit, offset = _read_unit(data, offset, self._length_bytes)
            if unit:
                units.append(unit)
            if offset == len(data):
                return units
        raise ValueError

    def _split_codec_data(self, data: bytes) -> list[bytes]:
        if data.startswith((_START_CODE, b"\0" + _START_CODE)):
            return _split_annex_b(data)
        self._length_bytes = (data[21 if self._is_hevc else 4] & 3) + 1
        units, offset = [], 23 if self._is_hevc else 5
        for array_index in range(data[22] if self._is_hevc else 2):
            if self._is_hevc:
                count, offset = int.from_bytes(data[offset + 1 : offset + 3]), offset + 3
            else:
                count, offset = data[offset] & (255 if array_index else 31), offset + 1
            for _ in range(count):
                unit, offset = _read_unit(data, offset, 2)
                units.append(unit)
        return units


def _read_unit(data: bytes, offset: int, length_bytes: int) -> tuple[bytes, int]:
    start = offset + length_bytes
    if (end := start + int.from_bytes(data[offset:start])) > len(data):
        raise ValueError
    return data[start:end], end


def _split_annex_b(data: bytes) -> list[bytes]:
    _, *units = data.split(_START_CODE, _MAX_UNIT_COUNT)
    if not 0 < len(units) < _MAX_UNIT_COUNT:
        raise ValueError
    return list(filter(None, units))
