"""Decodes a batch of baseline JPEGs on one stream, in three kernel launches."""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import Any

import cupy as cp
import numpy as np
from PIL import Image

from framelane_server.common.memory import align_size
from framelane_server.cuda.device import allocate_pinned_array, copy_memory_async
from framelane_server.cuda.kernels import launch_kernel
from framelane_server.frames.device_frame import DeviceFrame, FrameBlock
from framelane_server.frames.jpeg import SCAN_DTYPE, JpegHeader, parse_jpeg_header

SCAN_THREADS = 1024  # As in jpeg.cuh.
TILE_BLOCKS = 256  # As in jpeg_pixels.cu.


class JpegDecoder:
    """The `Decoder` for baseline files that have a `JpegHeader`."""

    _IS_PROGRESSIVE = False

    def __init__(self, max_file_count: int, stream: Any) -> None:
        self._stream = stream
        self._scan_bytes = allocate_pinned_array(max_file_count * SCAN_DTYPE.itemsize, np.uint8)
        self._host_scans_address = self._scan_bytes.ctypes.data
        self._device_scans = cp.cuda.Memory(self._scan_bytes.nbytes)
        self._scans = self._batch_scans = self._scan_bytes.view(SCAN_DTYPE)
        self._warm_up()

    def launch_decode(
        self, inputs: Sequence[tuple[JpegHeader, int]], block: FrameBlock, address: int
    ) -> list[list[DeviceFrame]]:
        scans, file_addresses, workspace_addresses, frames = [], [], [], []
        for header, file_address in inputs:
            scans.append(header.scan)
            file_addresses.append(file_address)
            workspace_addresses.append(address)
            frames.append([DeviceFrame(header.layout, address, block)])
            address += header.workspace_bytes
        self.launch(scans, file_addresses, workspace_addresses)
        return frames

    def launch(
        self, scans: Sequence[bytes], files: Sequence[int], workspaces: Sequence[int]
    ) -> None:
        """`files` and `workspaces` are GPU addresses. A file can be overwritten, and each workspace
        then starts with the pixels.
        """
        records = b"".join(scans)
        self._scan_bytes.data[: len(records)] = records
        batch = self._batch_scans = self._scans[: len(scans)]
        batch["file"], batch["workspace"] = files, workspaces
        block_counts = batch["mcu_blocks"] * batch["crop"][:, 2] * batch["crop"][:, 3]
        tile_ends = ((block_counts + (TILE_BLOCKS - 1)) // TILE_BLOCKS).cumsum()
        batch["first_tile"][1:] = tile_ends[:-1]
        grid = (int(tile_ends[-1]),)
        arguments = self._host_scans_address, self._device_scans.ptr, np.int32(len(scans))
        self._launch_planes(len(scans), grid, arguments)
        launch_kernel(self._stream, "jpeg_pixels.cu", "make_rgb", grid, TILE_BLOCKS, arguments[1:])

    def get_failed_indices(self) -> list[int]:
        flags = self._batch_scans["is_valid"].tolist()
        return [index for index, is_complete in enumerate(flags) if not is_complete]

    def _launch_planes(self, file_count: int, grid: tuple[int], arguments: tuple[Any, ...]) -> None:
        """Queues the kernels that decode the files to planes of samples. `grid` has the tiles."""
        stream, scans = self._stream, arguments[:2]
        launch_kernel(stream, "jpeg_scan.cu", "find_blocks", (file_count,), SCAN_THREADS, scans)
        launch_kernel(stream, "jpeg_pixels.cu", "decode_blocks", grid, TILE_BLOCKS, arguments)

    def _warm_up(self) -> None:
        """Compiles and loads the kernels."""
        Image.new("RGB", (8, 8)).save(
            file := io.BytesIO(), "JPEG", progressive=self._IS_PROGRESSIVE
        )
        header = parse_jpeg_header(file.getbuffer())
        assert header is not None
        source = np.frombuffer(file.getbuffer(), np.uint8)
        encoded = cp.cuda.Memory(align_size(source.size))
        workspace = cp.cuda.Memory(header.workspace_bytes)
        copy_memory_async(encoded.ptr, source.ctypes.data, source.size, self._stream)
        self.launch([header.scan], [encoded.ptr], [workspace.ptr])
        self._stream.synchronize()
