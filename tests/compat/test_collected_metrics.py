"""perf_analyzer's --collect-metrics reads framelane's GPU metrics."""

import csv

from tests.compat.repository import create_sums_graph
from tests.compat.tools import get_perf_analyzer_command, run_program
from tests.support import fake_nvml
from tests.support.harness import Server
from tests.support.model_directories import write_tensor_model


def test_perf_analyzer_reports_the_gpu(tmp_path):
    program, report, model = get_perf_analyzer_command(), tmp_path / "report.csv", tmp_path / "sums"
    write_tensor_model(model, create_sums_graph(1), "max_batch_size = 4")
    with Server(model, "--triton-metrics", env=fake_nvml.create_environment(tmp_path)) as server:
        run_program(
            *program,
            *("-i", "grpc", "-u", server.address, "-m", "sums", "--request-count", 200),
            *("--verbose-csv", "-f", report, "--collect-metrics"),
            *("--metrics-url", f"{server.http_address}/metrics", "--metrics-interval", 20),
        )
    (row,) = csv.DictReader(report.read_text().splitlines())
    assert row["Avg GPU Utilization"] == f"{fake_nvml.UUID}:0.87;"
    assert row["Max GPU Memory Usage"] == f"{fake_nvml.UUID}:{fake_nvml.MEMORY_USED};"
    assert row["Total GPU Memory"] == f"{fake_nvml.UUID}:{fake_nvml.MEMORY_TOTAL};"
