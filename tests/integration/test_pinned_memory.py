"""A GPU reads a recurring range of a client's memory directly, and never reads stale pages."""

import mmap
import os
import uuid
from pathlib import Path

import numpy as np
import pytest

from framelane import MemoryRange, SharedPixels
from tests.support.harness import wait_until

WIDTH, HEIGHT, OFFSET = 640, 481, 4099  # Neither end of the frame is aligned.
FRAME_BYTES = 3 * WIDTH * HEIGHT


@pytest.mark.parametrize("change", ["truncate", "punch"])
def test_a_frame_has_the_file_s_current_pixels(echo_server, echo_client, device, change):
    path = Path("/dev/shm", f"framelane-test-{uuid.uuid4()}")
    frame = SharedPixels("rgb", WIDTH, HEIGHT, [MemoryRange(path.name, OFFSET, FRAME_BYTES)])

    def write_and_infer(value):
        os.pwrite(file.fileno(), bytes([value]) * FRAME_BYTES, OFFSET)
        for result in echo_client.infer([frame] * 3, logits=True):
            np.testing.assert_array_equal(result.logits, value)

    def is_mapped():
        (process,) = echo_server.get_children("device")
        return path.name in Path(f"/proc/{process.pid}/maps").read_text()

    with path.open("w+b", buffering=0) as file:
        file.truncate(OFFSET + FRAME_BYTES)
        try:
            echo_client.register_system_memory(path.name, path.name, OFFSET + FRAME_BYTES)
        finally:
            path.unlink()
        for value in range(1, 10):
            write_and_infer(value)
        if device == "cuda" and Path("/proc/self/pagemap").exists():
            wait_until(is_mapped)
        if change == "truncate":
            file.truncate(0)
            assert "truncated" in echo_client.infer([frame])[0].error
        else:
            with mmap.mmap(file.fileno(), 0) as mapping:
                mapping.madvise(mmap.MADV_REMOVE, 65536, 65536)
        for value in range(100, 104):
            write_and_infer(value)
        echo_client.unregister_memory(path.name)
    if change == "punch":
        wait_until(lambda: not is_mapped())
