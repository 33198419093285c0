"""Limits the fraction of a resource that one connection can hold."""

from __future__ import annotations

from collections import defaultdict

# A connection may hold this multiple of the free capacity: seven eighths, when it is alone.
MAX_HELD_TO_FREE_RATIO = 7


class ConnectionUsage:
    """The resources that one connection holds. Each REST call has its own, and so no quota."""

    __slots__ = ("byte_count", "open_counts", "unsent_bytes")

    def __init__(self) -> None:
        self.open_counts: defaultdict[str, int] = defaultdict(int)  # By slot pool.
        self.byte_count = 0  # Includes `unsent_bytes`.
        self.unsent_bytes = 0
