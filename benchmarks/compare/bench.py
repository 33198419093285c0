"""The state that the sections share: the report, the current server and the device worker."""

import contextlib
import functools
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path

from benchmarks.compare.inputs import generate_inputs
from benchmarks.load import PROCESS_CONTEXT
from tests.support.harness import Server

_LOADING_TIMEOUT_SECONDS = 280


class PinnedServer(Server):
    """A server that is restricted to `cores`."""

    def __init__(self, arguments, device, cores):
        self.device, self.cores = device, cores
        self.startup_seconds = 0.0
        wrapper = "taskset", "-c", ",".join(map(str, cores))
        super().__init__(*arguments, device=device, wrapper=wrapper)


class BenchmarkSession(contextlib.ExitStack):
    def __init__(self, options):
        super().__init__()
        self.options, self.failed = options, False
        self.temporary_directory = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.cores = sorted(os.sched_getaffinity(0))
        self.cached_ceilings = {}
        self._start_time, self._pending_heading = time.monotonic(), []
        self._server = self._server_settings = self._worker = None
        self.callback(self._kill_workers)
        self.callback(self._stop_server)
        options.output_directory.mkdir(parents=True, exist_ok=True)
        self._report = self.enter_context((options.output_directory / "results.md").open("a"))
        signal.signal(signal.SIGALRM, self._raise_timeout)
        libraries = ", ".join(f"{name} {version(name)}" for name in ("grpcio", "pillow", "numpy"))
        self.write_line(f"\n{len(self.cores)} cores, --device {options.device}, {libraries}.")

    def write_line(self, line):
        lines, self._pending_heading = [*self._pending_heading, line], []
        print(*lines, sep="\n", file=self._report, flush=True)
        print(*lines, sep="\n", flush=True)

    def start_table(self, title, *columns):
        """Set the heading, which is written with the table's first row."""
        separator = "|---" * len(columns) + "|"
        self._pending_heading = [f"\n## {title}\n", _format_row(columns), separator]

    def write_row(self, *cells):
        self.write_line(_format_row(cells))

    def log_progress(self, message):
        """Print `message` without adding it to the report."""
        print(f"[{time.monotonic() - self._start_time:5.1f} s] {message}", flush=True)

    def is_row_selected(self, name):
        return self.options.rows.search(name)

    @contextlib.contextmanager
    def isolate_failures(self, name, timeout=0):
        """Report and suppress an exception or a timeout in the block. A `timeout` of 0 is none."""
        self.log_progress(name)
        signal.setitimer(signal.ITIMER_REAL, timeout, 3)  # Repeats, because cleanup can hang too.
        try:
            try:
                yield
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
        except Exception as error:
            self.failed = True
            traceback.print_exception(error, limit=-5, chain=False)
            self.write_row(name, f"FAILED: {' '.join(repr(error).split())[-300:]}")
            self._kill_workers()
            if self._server:
                print(self._server.log[-1500:])
                if self._server.process.poll() is not None:
                    self._stop_server()

    def run_row(self, name, measure, *args, **kwargs):
        """If the row is selected, write the cells that `measure(session, ...)` returns."""
        if self.is_row_selected(name):
            with self.isolate_failures(name, self.options.row_limit):
                self.write_row(name, *measure(self, *args, **kwargs))

    @contextlib.contextmanager
    def extend_timeout(self):
        """Suspend the row's timeout for slow setup, such as building engines."""
        remaining, interval = signal.setitimer(signal.ITIMER_REAL, _LOADING_TIMEOUT_SECONDS)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, remaining, interval)

    def get_server(self, *arguments, device=None, cores=None, during_startup=lambda: None):
        """Return the running server if it has these settings, or else replace it with a new one."""
        device, cores = device or self.options.device, cores or self.cores
        if self._server_settings == (settings := (arguments, device, cores)):
            return self._server
        with self.extend_timeout():
            self._stop_server()
            start_time = time.monotonic()
            self._server = server = PinnedServer(*settings)
            during_startup()
            server.wait_for_log("Ready")
        server.startup_seconds = time.monotonic() - start_time
        self._server_settings = settings
        if device == "cuda":
            with self.extend_timeout():
                server.wait_for_warmup()
        self.log_progress(f"Server ready after {server.startup_seconds:.1f} s")
        return server

    def run_in_worker(self, function, *args):
        """Call `function` in the one worker that uses the device. A failed row restarts it."""
        self._worker = self._worker or ProcessPoolExecutor(1, PROCESS_CONTEXT)
        return self._worker.submit(function, *args).result()

    @functools.cached_property
    def inputs(self):
        with self.extend_timeout():
            return generate_inputs(self.options.data)

    def _raise_timeout(self, *_):
        raise TimeoutError(
            f"exceeded --row-limit ({self.options.row_limit} s), "
            f"or {_LOADING_TIMEOUT_SECONDS} s while loading"
        )

    def _stop_server(self):
        server, self._server, self._server_settings = self._server, None, None
        if server and "Traceback" in (log := server.close()):
            self.failed = True
            print(log[-3000:])

    def _kill_workers(self):
        for process in multiprocessing.active_children():
            process.kill()
        self._worker = None


def _format_row(cells):
    return f"| {' | '.join(cells)} |"
