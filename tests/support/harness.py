"""Runs the real server as a subprocess."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

import grpc
import psutil
from prometheus_client.parser import text_string_to_metric_families

from framelane_proto.v1 import vision_pb2_grpc

_PYTHON_PATHS = str(Path(__file__).with_name("injected")), os.environ.get("PYTHONPATH")
# Enables fault injection: see injected/sitecustomize.py.
FAULTS_ENV = {"PYTHONPATH": os.pathsep.join(filter(None, _PYTHON_PATHS))}


def wait_until(condition, timeout=60):
    """Poll `condition` until its value is true, and return that value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout} s"
        time.sleep(0.02)
    return value


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Server:
    """Runs `framelane serve ARGUMENTS` on free ports. `__enter__` waits until it is ready."""

    def __init__(self, *arguments, device="cpu", env=None, wrapper=()):
        self._directory = tempfile.TemporaryDirectory()
        self._log_path = Path(self._directory.name, "log")
        self._channels = []
        command = [*wrapper, sys.executable, "-m", "framelane", "serve", "--device", device]
        command += map(str, arguments)
        for flag in ("--port", "--metrics-port"):
            if flag not in arguments:
                command += [flag, "0"]
        with self._log_path.open("w") as log:
            self.process = subprocess.Popen(
                command, stdout=log, stderr=log, env=os.environ | (env or {})
            )

    def __enter__(self):
        try:
            self.wait_for_log("Ready")
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_):
        log = self.close()
        assert "Traceback" not in log, log

    def close(self):
        """Stop the server and return its log."""
        for channel in self._channels:
            channel.close()
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGTERM)
        try:
            self.process.wait(40)
        finally:
            self.process.kill()
        log = self.log
        self._directory.cleanup()
        return log

    def wait_for_startup_error(self):
        """Wait for exit status 1, and return the only log line that is not at the INFO level."""
        assert self.process.wait(60) == 1
        lines = [line for line in self.log.splitlines() if " INFO " not in line]
        assert len(lines) == 1, self.log
        return lines[0]

    @property
    def log(self):
        return self._log_path.read_text()

    def wait_for_warmup(self):
        """Wait until the GPU lanes of each image model have loaded every batch size."""
        wait_until(lambda: self.log.count("every batch size") == self.log.count("Loaded "))

    def wait_for_log(self, pattern):
        """Return the first match of `pattern`. Fails if the server exits without logging it."""

        def search_log():
            exited = self.process.poll() is not None
            match = re.search(pattern, self.log)
            assert match or not exited, self.log
            return match

        return wait_until(search_log, 280)

    @property
    def address(self):
        return self.wait_for_log(r"Listening on (\S+)")[1]

    @property
    def http_address(self):
        return self.wait_for_log(r"and (\S+) \(HTTP\)")[1]

    @property
    def rest_address(self):
        return self.wait_for_log(r"with (\S+) \(REST\)")[1]

    def get_children(self, kind=""):
        """Return the child processes, devices first. `kind` selects "device" or "frontend"."""
        children = []
        for child in psutil.Process(self.process.pid).children():
            with contextlib.suppress(psutil.NoSuchProcess):
                children += [(arg, child) for arg in child.cmdline()[4:5] if arg.startswith(kind)]
        return [child for _, child in sorted(children, key=lambda pair: pair[0])]

    def open_channel(self):
        """Return a channel with a dedicated connection."""
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.max_receive_message_length", -1)]
        self._channels.append(grpc.insecure_channel(self.address, options))
        return self._channels[-1]

    def create_vision_stub(self):
        return vision_pb2_grpc.VisionStub(self.open_channel())

    def get_http(self, path):
        """Send an HTTP GET to the metrics port, and return the status and the body."""
        try:
            with urllib.request.urlopen(f"http://{self.http_address}{path}") as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            with error:
                return error.code, error.read().decode()

    def get_metric(self, name, **labels):
        """Return the sum of the samples of `name` that have `labels`."""
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.get_http("/metrics")[1])
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )


@contextlib.contextmanager
def create_server_factory():
    """Yield a function that starts a server without waiting. Every server is killed on exit."""
    with contextlib.ExitStack() as stack:

        def start_server(*arguments, **settings):
            server = Server(*arguments, **settings)
            stack.push(server)
            stack.callback(server.process.kill)
            return server

        yield start_server
