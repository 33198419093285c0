"""perf_analyzer in each mode. If PERF_ANALYZER is its path, `make test-compat` is not needed."""

import base64
import csv
import io
import json

import pytest
from PIL import Image

from tests.compat.repository import write_small_models
from tests.compat.tools import get_perf_analyzer_command, run_program
from tests.support.harness import Server
from tests.support.inference_calls import pack_bytes_elements

REQUEST_COUNT = 60


@pytest.fixture(scope="module")
def perf_server(tmp_path_factory, device):
    get_perf_analyzer_command()  # Skips before starting a server, if it is not installed.
    root = write_small_models(tmp_path_factory.mktemp("repository"))
    flags = "--frontends", 2, "--lanes", 2, "--http-port", 0, "--allow-shared-memory"
    with Server(root, *flags, device=device) as server:
        yield server


@pytest.mark.parametrize("model", ["colours", "sums"])
@pytest.mark.parametrize(
    "mode",
    [
        "-i grpc",
        "-i grpc --async --streaming",
        "-i grpc --async --shared-memory system",
        "-i grpc --async --shared-memory cuda",
        "-i http --async",
        "-i http --shared-memory system",
        "-i http --shared-memory cuda",
    ],
)
def test_perf_analyzer(perf_server, device, tmp_path, model, mode):
    if "cuda" in mode and device != "cuda":
        pytest.skip("CUDA shared memory needs a GPU")
    options = [
        *mode.split(),
        "-u",
        perf_server.address if "grpc" in mode else perf_server.rest_address,
    ]
    if model == "colours":
        Image.new("RGB", (64, 48), "green").save(file := io.BytesIO(), "JPEG")
        element = base64.b64encode(pack_bytes_elements(file.getvalue())).decode()
        (tmp_path / "data.json").write_text(json.dumps({"data": [{"IMAGE": {"b64": element}}]}))
        options += ["--input-data", tmp_path / "data.json"]
    frame_count = perf_server.get_metric("framelane_frames_total", model=model)
    output = run_program(
        *get_perf_analyzer_command(),
        *("-m", model, "-b", 2, "--concurrency-range", 4, "--request-count", REQUEST_COUNT),
        *("-f", tmp_path / "report.csv", *options),
    )
    (row,) = csv.DictReader((tmp_path / "report.csv").read_text().splitlines())
    assert float(row["Inferences/Second"]) > 0
    assert int(row["Server Compute Infer"]) > 0, output  # From ModelStatistics.
    assert f"Request count: {REQUEST_COUNT}" in output
    assert (
        perf_server.get_metric("framelane_frames_total", model=model) >= frame_count + REQUEST_COUNT
    )
    assert perf_server.get_metric("framelane_frames_total", model=model) == perf_server.get_metric(
        "framelane_frames_total", model=model, status="OK"
    )
