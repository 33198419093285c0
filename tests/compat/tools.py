"""The third-party programs that `make test-compat` installs. Tests are skipped without them."""

import contextlib
import os
import shutil
import socket
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.harness import wait_until

OLD_PYTHON = "3.12"  # The same as in compat.mk.


def get_installed_path(path):
    if "COMPAT" not in os.environ:
        pytest.skip("run `make test-compat`")
    return Path(os.environ["COMPAT"], path)


def run_program(*command, extra_environment=None, timeout=120, **options):
    """Run `command` without this checkout on PYTHONPATH, and return its standard output."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(
        list(map(str, command)),
        env=environment | (extra_environment or {}),
        capture_output=True,
        text=True,
        timeout=timeout,
        **options,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def get_perf_analyzer_command():
    if "PERF_ANALYZER" in os.environ:
        return [os.environ["PERF_ANALYZER"]]
    glibc = get_installed_path("conda/x86_64-conda-linux-gnu/sysroot/lib64")
    libraries = f"{glibc}:{get_installed_path('conda/lib')}"
    program = get_installed_path("triton/perf_analyzer/bin/perf_analyzer")
    return [glibc / "ld-linux-x86-64.so.2", "--library-path", libraries, program]


def is_listening(port):
    with socket.socket() as connection:
        return connection.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def run_triton(repository, directory):
    """Run Triton on the CPU. Its back end and its log are written to `directory`."""
    home = get_installed_path(f"triton/lib/python{OLD_PYTHON}/site-packages/pytriton/tritonserver")
    backend = shutil.copytree(home / "backends/python", directory / "python")
    shutil.copy(home / f"python_backend_stubs/{OLD_PYTHON}/triton_python_backend_stub", backend)
    libraries = f"{home.parents[1]}/nvidia_pytriton.libs:{get_installed_path('conda/lib')}"
    with socket.socket() as first, socket.socket() as second:
        for listener in (first, second):
            listener.bind(("127.0.0.1", 0))
        grpc_port, http_port = (listener.getsockname()[1] for listener in (first, second))
    command = [
        *(home / "bin/tritonserver", "--model-repository", repository),
        *("--backend-directory", directory, "--disable-auto-complete-config"),
        *("--model-control-mode", "explicit", "--load-model", "*"),
        *("--grpc-address", "127.0.0.1", "--grpc-port", str(grpc_port)),
        *("--http-address", "127.0.0.1", "--http-port", str(http_port)),
        *("--allow-metrics", "false", "--exit-timeout-secs", "5"),
    ]
    # Its Python finds its packages through the first `python3` on PATH.
    path = f"{get_installed_path('triton/bin')}:{os.environ['PATH']}"
    environment = {"PATH": path, "LD_LIBRARY_PATH": libraries}
    log = directory / "log"
    with (
        log.open("w") as file,
        subprocess.Popen(command, stdout=file, stderr=file, env=environment) as process,
    ):
        try:
            # Triton logs that HTTP has started before it listens. It starts gRPC first.
            wait_until(lambda: is_listening(http_port) or process.poll() is not None, 120)
            assert process.poll() is None, log.read_text()
            yield SimpleNamespace(
                address=f"127.0.0.1:{grpc_port}", rest_address=f"127.0.0.1:{http_port}"
            )
        finally:
            process.terminate()
