"""Decodes a batch of progressive JPEGs on one stream, in four kernel launches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from framelane_server.cuda.jpeg_decoder import SCAN_THREADS, TILE_BLOCKS, JpegDecoder
from framelane_server.cuda.kernels import launch_kernel
from framelane_server.frames.jpeg import SCAN_DTYPE

_WARP_COUNT, _FILES_PER_BLOCK = 12, 4  # As in jpeg_progressive.cu.


class ProgressiveJpegDecoder(JpegDecoder):
    """The `Decoder` for files whose `JpegHeader.is_progressive` is set."""

    _IS_PROGRESSIVE = True

    def launch(
        self, scans: Sequence[bytes], files: Sequence[int], workspaces: Sequence[int]
    ) -> None:
        # The largest files take longest, so they start first, each in a different thread block.
        file_sizes = np.frombuffer(b"".join(scans), SCAN_DTYPE)["file_offsets"][:, 1]
        order = self._order = file_sizes.argsort()[::-1].tolist()
        super().launch(
            [scans[i] for i in order], [files[i] for i in order], [workspaces[i] for i in order]
        )

    def get_failed_indices(self) -> list[int]:
        return sorted(self._order[index] for index in super().get_failed_indices())

    def _launch_planes(self, file_count: int, grid: tuple[int], arguments: tuple[Any, ...]) -> None:
        stream, scans = self._stream, arguments[:2]
        scan_grid, thread_count = (-(-file_count // _FILES_PER_BLOCK),), 32 * _WARP_COUNT
        launch_kernel(stream, "jpeg_script.cu", "find_scans", (file_count,), SCAN_THREADS, scans)
        launch_kernel(
            stream, "jpeg_progressive.cu", "decode_scans", scan_grid, thread_count, arguments
        )
        launch_kernel(stream, "jpeg_pixels.cu", "transform_blocks", grid, TILE_BLOCKS, arguments)
