"""One process's metric values, in shared memory.

The supervisor reads them without involving the process, which may have hung or been killed.
Updates need no lock: CPython does not switch threads within `values[i] += x`.
"""

from __future__ import annotations

import bisect
import functools
import json
import logging
import mmap
import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence

from framelane_server.common.memory import create_memfd

log = logging.getLogger(__name__)

MetricKey = tuple[str, ...]  # A metric's name, then its label values.
MetricValues = dict[MetricKey, list[float]]

_STORE_BYTES = 64 << 20  # Only the pages in use are resident.
_WORD_BYTES = 8  # An aligned word is read and written atomically.
_HEADER_WORDS = 3  # A slot's generation, the word count of its key, and its value count.


class MetricStore:
    """Layout: the number of words in use, then slots, each with a header, a JSON key and values.

    One process writes. A slot's generation is odd while it has an entry, and changes when the
    entry is removed, so a reader needs no lock to detect that a slot was reused during its read.
    """

    def __init__(self, fd: int | None = None) -> None:
        if fd is None:
            fd = create_memfd("framelane-metrics")
            os.ftruncate(fd, _STORE_BYTES)
        self.fd = fd
        memory = memoryview(mmap.mmap(fd, _STORE_BYTES)).cast("Q")
        self._used_words, self._words = memory[:1], memory[1:]
        self._entries: dict[MetricKey, tuple[int, memoryview[float]]] = {}  # Offset and values.
        # Offsets, by the word count of the key and the value count.
        self._free_slots: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
        self._lock = threading.Lock()

    def get_values(self, key: MetricKey, value_count: int) -> memoryview[float]:
        """Returns a writable view of the values of `key`, which are zero for a new entry."""
        with self._lock:
            if key not in self._entries:
                text = json.dumps(key).encode()
                text += b" " * (-len(text) % _WORD_BYTES)
                offset = self._allocate_slot(len(text) // _WORD_BYTES, value_count)
                if offset is None:
                    log.warning("The metric store is full, so %s is omitted", key)
                    return memoryview(bytearray(_WORD_BYTES * value_count)).cast("d")
                key_bytes, values = self._get_slot(offset)
                key_bytes[:] = text
                values.cast("B")[:] = bytes(values.nbytes)
                self._words[offset] += 1  # Last, so that readers see complete entries.
                self._entries[key] = offset, values
            return self._entries[key][1]

    def retain(self, is_retained: Callable[[MetricKey], bool]) -> None:
        """Removes all other entries. A slot is reused only when no view of it remains."""
        with self._lock:
            for key in [key for key in self._entries if not is_retained(key)]:
                offset, values = self._entries.pop(key)
                self._words[offset] += 1
                free_slots = self._free_slots[self._words[offset + 1], len(values)]
                weakref.finalize(values, free_slots.append, offset)

    def read_values(self) -> MetricValues:
        entries, offset = {}, 0
        while offset < self._used_words[0]:
            generation = self._words[offset]
            key_bytes, values = self._get_slot(offset)
            text, numbers = bytes(key_bytes), list(values)
            if generation % 2 and generation == self._words[offset]:
                entries[tuple(json.loads(text))] = numbers
            offset += _HEADER_WORDS + len(text) // _WORD_BYTES + len(numbers)
        return entries

    def _allocate_slot(self, key_words: int, value_count: int) -> int | None:
        if free_slots := self._free_slots[key_words, value_count]:
            return free_slots.pop()
        offset = self._used_words[0]
        end = offset + _HEADER_WORDS + key_words + value_count
        if end > len(self._words):
            return None
        self._words[offset + 1], self._words[offset + 2] = key_words, value_count
        self._used_words[0] = end
        return offset

    def _get_slot(self, offset: int) -> tuple[memoryview, memoryview[float]]:
        key_start = offset + _HEADER_WORDS
        key_end = key_start + self._words[offset + 1]
        values = self._words[key_end : key_end + self._words[offset + 2]]
        return self._words[key_start:key_end].cast("B"), values.cast("B").cast("d")


_process_store: MetricStore | None = None
_process_store_lock = threading.Lock()


def get_process_store(fd: int | None = None) -> MetricStore:
    """Returns this process's store. A worker's first call passes the `fd` from the supervisor."""
    global _process_store
    with _process_store_lock:
        assert fd is None or _process_store is None
        _process_store = _process_store or MetricStore(fd)
        return _process_store


class ScalarSeries:
    def __init__(self, key: MetricKey) -> None:
        self._values = get_process_store().get_values(key, 1)

    @property
    def value(self) -> float:
        return self._values[0]

    def inc(self, amount: float = 1) -> None:
        self._values[0] += amount


class HistogramSeries:
    """The values are a count for each of `bounds`, a count for +Inf, and the sum."""

    def __init__(self, key: MetricKey, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self._values = get_process_store().get_values(key, len(bounds) + 2)

    def observe(self, value: float) -> None:
        bucket_index = bisect.bisect_left(self._bounds, value)
        self._values[bucket_index] += 1
        self._values[-1] += value


class Counter:
    """`labels(*values)` returns one series. A label value must never come from a client."""

    def __init__(self, name: str, text: str, *label_names: str) -> None:
        self.name, self.help, self.label_names = name, text, label_names
        self.labels = functools.cache(lambda *values: ScalarSeries((name, *values)))


class Gauge(Counter):
    """A value that is removed from the total when its process exits."""


class Histogram:
    """Like `Counter`, with a bucket for each upper bound in `bounds`."""

    def __init__(self, name: str, text: str, *label_names: str, bounds: Sequence[float]) -> None:
        self.name, self.help, self.label_names, self.bounds = name, text, label_names, bounds
        self.labels = functools.cache(lambda *values: HistogramSeries((name, *values), bounds))
