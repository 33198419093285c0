"""The grid of overlapping tiles that covers a region. It is the same as SAHI's."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class TileAxis(NamedTuple):
    """Tiles are `stride` apart, except that the last ends at the region's edge."""

    length: int
    tile_length: int
    stride: int

    @classmethod
    def from_options(cls, length: int, tile_size: int, tile_overlap: float) -> TileAxis:
        return cls(length, min(tile_size, length), tile_size - int(tile_overlap * tile_size))

    @property
    def tile_count(self) -> int:
        return 1 - (self.tile_length - self.length) // self.stride

    def compute_starts(self) -> NDArray[np.int64]:
        return np.minimum(np.arange(self.tile_count) * self.stride, self.length - self.tile_length)

    def list_centres(self) -> list[tuple[slice, slice]]:
        """Returns each tile's pixels up to the middle of its overlaps: in it, and in the region."""
        starts = self.compute_starts()
        seams = [0, *((starts[:-1] + self.tile_length + starts[1:]) // 2).tolist(), self.length]
        return [
            (slice(low - start, high - start), slice(low, high))
            for start, (low, high) in zip(starts.tolist(), itertools.pairwise(seams), strict=True)
        ]


class TileGrid(NamedTuple):
    left: int
    top: int
    columns: TileAxis
    rows: TileAxis

    @classmethod
    def from_region(cls, region: list[int], tile_size: int, tile_overlap: float) -> TileGrid:
        left, top, *lengths = region
        return cls(left, top, *(TileAxis.from_options(n, tile_size, tile_overlap) for n in lengths))

    @property
    def tile_count(self) -> int:
        return self.columns.tile_count * self.rows.tile_count

    @property
    def tile_area(self) -> int:
        return self.columns.tile_length * self.rows.tile_length

    def compute_regions(self) -> NDArray[np.int32]:
        """Returns the x, y, width and height of each tile, row by row."""
        regions = np.empty((self.rows.tile_count, self.columns.tile_count, 4), np.int32)
        regions[..., 0] = self.left + self.columns.compute_starts()
        regions[..., 1] = self.top + self.rows.compute_starts()[:, None]
        regions[..., 2:] = self.columns.tile_length, self.rows.tile_length
        return regions.reshape(-1, 4)

    def iterate_centres(self) -> Iterator[tuple[tuple[slice, slice], tuple[slice, slice]]]:
        """Yields the rows and columns that each tile gives to a map: in it, and in the region."""
        for rows, columns in itertools.product(
            self.rows.list_centres(), self.columns.list_centres()
        ):
            yield (rows[0], columns[0]), (rows[1], columns[1])
