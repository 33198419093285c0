"""A GPU has one frame pool, however many models it serves."""

import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from framelane import Client
from tests.support.harness import Server


@pytest.mark.gpu
def test_ten_copies_of_a_model_share_one_frame_pool(echo):
    """With one lane's worth of memory, batches of large frames must wait for each other."""
    names, files = [f"copy{index}" for index in range(10)], []
    for index in range(10):
        Image.new("RGB", (3000, 2000), (20 * index,) * 3).save(file := io.BytesIO(), "JPEG")
        files.append(file.getvalue())
    arguments = [f"{name}={echo}" for name in names]
    with (
        Server(*arguments, "--lanes", 1, "--frontends", 2, device="cuda") as server,
        Client(server.address) as client,
        ThreadPoolExecutor(10) as threads,
    ):
        batches = threads.map(lambda n, f: client.infer([f] * 16, n, logits=True), names, files)
        for index, results in enumerate(batches):
            np.testing.assert_array_equal([result.logits for result in results], 20 * index)
        assert server.log.count("The frame pool has") == 1
        assert "The frame pool has 256 MiB" in server.log
