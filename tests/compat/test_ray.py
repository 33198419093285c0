"""The guide's Ray Data job, on a local Ray."""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.compat.tools import get_installed_path, run_program
from tests.support.clients import encode_png, find_example
from tests.support.harness import Server
from tests.support.model_directories import write_embedding_model

ROOT = Path(__file__).parents[2]
START_RAY = """import ray
ray.init("local", num_cpus=2, object_store_memory=100 << 20, include_dashboard=False)
"""


def test_the_guide_s_job_embeds_every_valid_file(tmp_path):
    python = get_installed_path("ray/bin/python")
    images = np.random.default_rng(0).integers(0, 256, (20, 4, 4, 3), np.uint8)
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos/damaged.jpg").write_bytes(b"damaged")
    for index, image in enumerate(images):
        (tmp_path / f"photos/{index:02}.png").write_bytes(encode_png(image))
    # Without this file, Ray queries cloud metadata services, even with usage statistics disabled.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    code = find_example("docs/guides/process-files.md", "import ray")
    with (
        Server(write_embedding_model(tmp_path / "dinov2")) as server,
        tempfile.TemporaryDirectory() as ray_directory,  # Its sockets need a short path.
    ):
        environment = {
            "HOME": str(tmp_path),
            "PYTHONPATH": f"{ROOT / 'client'}:{ROOT / 'proto'}",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Selects loopback, on Linux too.
            "RAY_TMPDIR": ray_directory,
            "RAY_USAGE_STATS_ENABLED": "0",
        }
        code = START_RAY + code.replace("vision-framelane-headless:8001", server.address)
        run_program(python, "-c", code, extra_environment=environment, cwd=tmp_path)
    table = pq.read_table(tmp_path / "embeddings").sort_by("file")
    assert table.schema.field("embedding").type == pa.list_(pa.float32(), 48)
    names = [Path(path).name for path in table["file"].to_pylist()]
    assert names == [f"{index:02}.png" for index in range(20)]
    expected = images.reshape(20, -1).astype(float)
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    np.testing.assert_allclose(table["embedding"].to_pylist(), expected, atol=1e-6)
