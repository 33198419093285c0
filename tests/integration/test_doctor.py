"""`framelane doctor`."""

import re
import subprocess
import sys
from pathlib import Path

import pytest


def run_doctor(*flags):
    command = [sys.executable, "-m", "framelane", "doctor", *map(str, flags)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stderr == ""
    lines = re.findall(r"^(ok|FAILED) +(.+?): +(.*)", result.stdout, re.M)
    return result.returncode, {name: (status, text) for status, name, text in lines}


def test_every_check_passes_whatever_the_server_s_variables(device, monkeypatch):
    monkeypatch.setenv("FRAMELANE_TOKEN_FILE", "absent")
    exit_status, checks = run_doctor("--device", device)
    assert exit_status == 0, checks
    assert {"Limits", "Engine", "Concurrent calls", "Progressive JPEG"} < checks.keys()
    assert ("NVDEC" if device == "cuda" else "CPU") in checks["H.264 video"][1]


@pytest.mark.skipif(any(Path("/dev").glob("nvidia*")), reason="this machine has a GPU")
def test_each_failure_names_its_fix(tmp_path):
    (tmp_path / "file").touch()
    exit_status, checks = run_doctor("--device", "cuda", "--cache-dir", tmp_path / "file/cache")
    failures = {name: text for name, (status, text) in checks.items() if status == "FAILED"}
    assert (exit_status, list(failures)) == (1, ["Cache", "GPU 0"])
    assert "--cache-dir" in failures["Cache"]
    assert "--device cpu" in failures["GPU 0"]
