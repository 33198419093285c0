"""Reads the sizes of the AV1 streams in an AVIF file, which can differ from its header's.

libavif decodes each stream at its own size, and only then scales it to the declared size.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

_MAX_ELEMENTS = 20_000  # Boxes, extents and OBUs in total. A grid of 256 tiles has about 2,000.
_SEQUENCE_HEADER = 1
_LIBAVIF_MAX_PIXELS = 16_384**2


class Av1Stream(NamedTuple):
    size: tuple[int, int]
    max_pixels: int  # In a full sequence, each frame may declare another size.
    frame_bytes: float  # Of a decoded frame of `size`.


class _BitReader:
    def __init__(self, data: memoryview) -> None:
        self._data, self._offset = data, 0

    def read_bits(self, count: int) -> int:
        start, self._offset = self._offset // 8, self._offset + count
        end = -(-self._offset // 8)
        if end > len(self._data):
            raise ValueError("a header is truncated")
        return int.from_bytes(self._data[start:end]) >> (-self._offset % 8) & (1 << count) - 1


def read_streams(data: memoryview) -> list[Av1Stream]:
    """Returns the streams of each image item and each track's first sample. Raises ValueError."""
    return list(_AvifParser(data).iterate_streams())


class _AvifParser:
    def __init__(self, data: memoryview) -> None:
        self._data = data
        self._element_counter = itertools.count()

    def iterate_streams(self) -> Iterator[Av1Stream]:
        for meta in self._find_boxes(self._data, b"meta"):
            for item in self._iterate_items(meta[4:]):
                yield from self._parse_obus(item)
        for table in self._find_boxes(self._data, b"moov", b"trak", b"mdia", b"minf", b"stbl"):
            if any(bytes(box[12:16]) == b"av01" for box in self._find_boxes(table, b"stsd")):
                yield from self._parse_obus(self._read_first_sample(table))

    def _count_element(self) -> None:
        if next(self._element_counter) > _MAX_ELEMENTS:
            raise ValueError(f"the file has more than {_MAX_ELEMENTS} boxes, extents and OBUs")

    def _find_boxes(self, data: memoryview, name: bytes, *inner: bytes) -> Iterator[memoryview]:
        """Yields the content of each box `name`, or of its descendants on the path `inner`."""
        while len(data) >= 8:
            self._count_element()
            start, size = 8, int.from_bytes(data[:4]) or len(data)
            if size == 1:
                start, size = 16, int.from_bytes(data[8:16])
            if size < start:
                return
            if bytes(data[4:8]) == name:
                content = data[start:size]
                yield from self._find_boxes(content, *inner) if inner else [content]
            data = data[size:]

    def _iterate_items(self, meta: memoryview) -> Iterator[memoryview]:
        av1_item_ids = set()
        for entries in self._find_boxes(meta, b"iinf"):
            for entry in self._find_boxes(entries[8 if entries[0] else 6 :], b"infe"):
                end = 8 if entry[0] == 3 else 6
                if bytes(entry[end + 2 : end + 6]) == b"av01":
                    av1_item_ids.add(int.from_bytes(entry[4:end]))
        inline = next(self._find_boxes(meta, b"idat"), meta[:0])
        for locations in self._find_boxes(meta, b"iloc"):
            read = _BitReader(locations).read_bits
            version = read(32) >> 24
            offset_bits, length_bits, base_bits, index_bits = (8 * read(4) for _ in range(4))
            id_bits = 32 if version == 2 else 16
            for _ in range(read(id_bits)):
                self._count_element()
                item_id = read(id_bits)
                source = inline if version and read(16) & 15 else self._data
                read(16)
                base, extents = read(base_bits), []
                for _ in range(read(16)):
                    self._count_element()
                    read(index_bits if version else 0)
                    start = base + read(offset_bits)
                    extents.append(source[start : start + read(length_bits)])
                if sum(map(len, extents)) > len(self._data):
                    raise ValueError("an item is larger than the file")
                if item_id in av1_item_ids:
                    yield extents[0] if len(extents) == 1 else memoryview(b"".join(extents))

    def _read_first_sample(self, table: memoryview) -> memoryview:
        starts = [int.from_bytes(box[8:12]) for box in self._find_boxes(table, b"stco")]
        starts += [int.from_bytes(box[8:16]) for box in self._find_boxes(table, b"co64")]
        sizes = list(self._find_boxes(table, b"stsz"))
        if len(starts) != 1 or len(sizes) != 1:
            raise ValueError("a track has no single table of samples")
        size = int.from_bytes(sizes[0][4:8]) or int.from_bytes(sizes[0][12:16])
        return self._data[starts[0] : starts[0] + size]

    def _parse_obus(self, obus: memoryview) -> Iterator[Av1Stream]:
        while obus:
            self._count_element()
            read = _BitReader(obus).read_bits
            flags, start, size = read(8), 1, 0
            if flags & 4:
                read(8)
                start += 1
            for shift in range(0, 56, 7) if flags & 2 else ():
                has_more, start = read(1), start + 1
                size |= read(7) << shift
                if not has_more:
                    break
            end = start + size if flags & 2 else len(obus)
            if flags >> 3 & 15 == _SEQUENCE_HEADER:
                yield _parse_sequence_header(_BitReader(obus[start:end]))
            obus = obus[end:]


def _parse_sequence_header(reader: _BitReader) -> Av1Stream:
    """Parses section 5.5.1 of the AV1 specification, as far as the colour configuration."""
    read = reader.read_bits
    profile, is_reduced = read(3), read(2) & 1
    if is_reduced:
        read(5)
    else:
        delay_bits = 0
        if read(1):  # Timing.
            read(64)
            if read(1):
                read(next((zeros for zeros in range(32) if read(1)), 0))
            if read(1):  # A decoder model.
                delay_bits = read(5) + 1
                read(42)
        display_delays = read(1)
        for _ in range(read(5) + 1):  # Operating points.
            if read(17) & 31 > 7:
                read(1)
            if delay_bits and read(1):
                read(2 * delay_bits + 1)
            if display_delays and read(1):
                read(4)
    width_bits, height_bits = read(4) + 1, read(4) + 1
    width, height = read(width_bits) + 1, read(height_bits) + 1
    addressable_pixels = min(1 << width_bits + height_bits, _LIBAVIF_MAX_PIXELS)
    max_pixels = width * height if is_reduced else addressable_pixels
    if not is_reduced and read(1):  # Frame IDs.
        read(7)
    read(3)
    if not is_reduced:
        has_order_hint = read(5) & 1
        read(2 * has_order_hint)
        if (read(1) or read(1)) and not read(1):  # Screen content tools, and integer vectors.
            read(1)
        read(3 * has_order_hint)
    read(3)
    high_bit_depth = read(1)
    read(profile == 2 and high_bit_depth)
    is_monochrome = profile != 1 and read(1)
    samples_per_pixel = 1 if is_monochrome else 1.5 if profile == 0 else 3
    frame_bytes = width * height * samples_per_pixel * (1 + high_bit_depth)
    return Av1Stream((width, height), max_pixels, frame_bytes)
