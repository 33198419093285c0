"""Validation of settings, and the modules that are imported at start-up."""

import importlib.util
import os
import subprocess
import sys

import pytest

from framelane_server.commands.serve import main

ROLE_MODULES = ", ".join(
    f"framelane_server.{name}"
    for name in ("commands.serve", "processes.device", "processes.frontend")
)


@pytest.mark.parametrize(
    ("variable", "text", "message"),
    [
        ("FRAMELANE_PORT", "65536", "FRAMELANE_PORT: '65536' is not a number from 0 to 65535"),
        ("FRAMELANE_DEVICE", "gpu", "FRAMELANE_DEVICE: 'gpu' is not auto, cpu, cuda or cuda:N["),
        # Kubernetes' value is ignored, so the next error is reported.
        ("FRAMELANE_PORT", "tcp://127.0.0.1:8001", "names no model"),
    ],
)
def test_an_invalid_setting_prints_one_error_line(monkeypatch, capsys, variable, text, message):
    monkeypatch.setenv(variable, text)
    with pytest.raises(SystemExit, match="2"):
        main(["m="])
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def list_imported_packages(code, tmp_path):
    """Returns the top-level packages that running `code` imports."""
    code += "\nimport sys; print(*{n.split('.')[0] for n, m in sys.modules.items() if m})"
    # With this file, OpenVINO's telemetry would not send anything even if it were imported.
    (tmp_path / "intel").mkdir()
    (tmp_path / "intel" / "openvino_telemetry").write_text("0")
    env = os.environ | {"HOME": str(tmp_path)}
    return subprocess.check_output([sys.executable, "-c", code], env=env, text=True).split()


def test_the_cpu_path_does_not_import_openvinos_telemetry(tmp_path):
    packages = list_imported_packages(
        f"import {ROLE_MODULES}, framelane_server.backends.cpu.backend", tmp_path
    )
    assert "openvino" in packages
    assert "openvino_telemetry" not in packages


def test_the_supervisor_starts_its_children_before_any_heavy_import(tmp_path):
    packages = list_imported_packages(
        "import framelane_server.commands.serve, framelane_server.processes.supervisor", tmp_path
    )
    assert not {"numpy", "grpc", "onnx", "PIL", "prometheus_client"} & set(packages)


def test_the_supervisor_does_not_import_image_or_model_libraries(tmp_path):
    packages = list_imported_packages(
        "import framelane_server.processes.device_pool, framelane_server.repository.repository",
        tmp_path,
    )
    assert "framelane_server" in packages
    assert not {"onnx", "PIL", "tomlkit"} & set(packages)


def test_the_gpu_path_does_not_import_openvino(tmp_path):
    module = "tensorrt.backend" if importlib.util.find_spec("cupy") else "factory"
    packages = list_imported_packages(
        f"import {ROLE_MODULES}, framelane_server.backends.{module}", tmp_path
    )
    assert "grpc" in packages
    assert not [name for name in packages if name.startswith("openvino")]
