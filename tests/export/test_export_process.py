"""Failures and timeouts of the export's subprocesses. Shell scripts inject the faults."""

import contextlib
import subprocess
import sys

import psutil
import pytest

from framelane_server.common.errors import ModelError
from framelane_server.loaders.huggingface import export
from tests.support.harness import has_exited, wait_until
from tests.support.model_directories import write_published_vit
from tests.support.model_loading import load_model_from_path


def wait_for_exit(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        wait_until(lambda: has_exited(process))


@pytest.fixture
def model_directory(tmp_path, monkeypatch):
    """A model that needs an export, for a server in `tmp_path` that has no PyTorch."""
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    directory = write_published_vit(tmp_path / "net")
    (directory / "model.onnx").unlink()
    (directory / "model.safetensors").write_bytes(b"weights")
    return directory


@pytest.fixture(params=["setup", "exporter"])
def inject_script(request, tmp_path, monkeypatch):
    def inject(script):
        if request.param == "setup":
            monkeypatch.setenv("FRAMELANE_EXPORT_SETUP", script)
        else:
            python = tmp_path / "export" / "bin" / "python"
            python.parent.mkdir(parents=True)
            python.write_text(f"#!/bin/sh\n{script}\n")
            python.chmod(0o755)

    return inject


def test_a_hung_subprocess_is_logged_and_killed_with_its_descendants(
    model_directory, inject_script, monkeypatch, caplog
):
    for name in ("_SETUP_TIMEOUT_SECONDS", "_EXPORT_TIMEOUT_SECONDS"):
        monkeypatch.setattr(export, name, 1)
    monkeypatch.setattr(export, "_HEARTBEAT_SECONDS", 0.1)
    inject_script("sleep 1000 & echo $! > pid; wait")
    with caplog.at_level("INFO"), pytest.raises(ModelError, match=r"timed out after 1 s$"):
        load_model_from_path(model_directory)
    assert "is still running" in caplog.text
    wait_for_exit(int((model_directory.parent / "pid").read_text()))


def test_the_setup_command_s_descendants_exit_with_the_server(model_directory, monkeypatch):
    pid_file = model_directory.parent / "pid"
    monkeypatch.setenv("FRAMELANE_EXPORT_SETUP", "sleep 1000 & echo $! > new; mv new pid; wait")
    code = """if True:
        import sys
        from framelane_server.loaders.huggingface.export import run_exporter
        sys.modules["torch"] = None
        run_exporter("net", "timm", [])
    """
    with subprocess.Popen([sys.executable, "-c", code]) as parent:
        wait_until(pid_file.exists)
        parent.kill()
    wait_for_exit(int(pid_file.read_text()))


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("echo warning >&2; echo disk full >&2; exit 1", "disk full"),
        ("exit 3", "exit status 3"),
        ("kill -9 $$", "killed by signal 9"),
    ],
)
def test_a_failure_names_its_cause(model_directory, inject_script, script, reason):
    inject_script(script)
    with pytest.raises(ModelError, match=f"failed: (warning )?{reason}$"):
        load_model_from_path(model_directory)


def test_the_server_s_python_path_does_not_reach_the_export_environment(
    model_directory, inject_script, monkeypatch
):
    monkeypatch.setenv("PYTHONPATH", "/server/packages")
    inject_script('echo "${PYTHONPATH-unset}" >&2; exit 1')
    with pytest.raises(ModelError, match=r"failed: unset$"):
        load_model_from_path(model_directory)


def test_a_published_graph_does_not_run_the_setup_command(tmp_path, monkeypatch):
    monkeypatch.setenv("FRAMELANE_EXPORT_SETUP", "exit 1")
    assert load_model_from_path(write_published_vit(tmp_path / "net")).info.labels == (
        "red",
        "green",
        "blue",
    )
