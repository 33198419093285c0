import subprocess
import sys
import time
from pathlib import Path

import pytest

from benchmarks.apis import OpenInference, Stream, Unary
from benchmarks.load import LoadConfig, LoadGenerator
from tests.support.reference import create_test_image, encode_image


@pytest.mark.parametrize("api", [Unary(), Stream(), OpenInference()], ids=repr)
def test_the_load_generator_detects_incorrect_results(server, api):
    files = [encode_image(create_test_image(64, 48))] * 2
    correct, ((index, score),) = api.fetch_expected_results(server.address, files, "tiny")
    config = LoadConfig(
        "tiny",
        process_count=1,
        connections_per_process=1,
        images_per_request=1,
        in_flight=2,
        api=api,
    )
    with LoadGenerator(server.address, files, config, [correct, [(index, score + 0.1)]]) as load:
        while load.completed_image_count < 48:
            time.sleep(0.01)
    assert set(load.statistics.outcomes) == {"OK", "WRONG"}


def test_the_comparison_reports_a_failed_row_and_continues(tiny, data, tmp_path):
    command = [sys.executable, "-m", "benchmarks.compare", tmp_path, "--data", data]
    command += ["--device", "cpu", "--seconds", "0.1", "--row-limit", "120", "--processes", "1"]
    command += ["--sections", "models", "--rows", "ViT|DETR", "--vit", "absent", "--detr", tiny]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    *_, failed_row, measured_row = (tmp_path / "results.md").read_text().splitlines()
    assert result.returncode == 1, result.stderr
    assert failed_row.startswith("| ViT-B/16 | FAILED")
    assert measured_row.startswith("| DETR |")
    assert "engine" in measured_row
    assert "**" not in measured_row
