"""Configures, runs and exits each of the server's processes."""

from __future__ import annotations

import asyncio
import logging
import os
import resource
import sys
import threading
import time
from collections.abc import Coroutine
from typing import Any, NoReturn

import uvloop

from framelane_server.common.concurrency import enable_exit_on_failure
from framelane_server.common.config import Config
from framelane_server.common.errors import FramelaneError
from framelane_server.common.memory import configure_malloc
from framelane_server.telemetry import logs

log = logging.getLogger(__name__)


def configure_process(config: Config) -> None:
    logs.configure_logging(config.log_level, config.log_format)
    configure_malloc()
    if config.gpu is not None:
        # Importing NumPy would start a thread for each core in each process, and none is needed.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # gRPC would log each failed TLS handshake, in a different format from the server's.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    # Each connection and each registered memory uses a descriptor; the default limit is 1,024.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    # A launch thread would otherwise wait for the GIL for longer than a batch runs.
    sys.setswitchinterval(0.0005)


async def exit_if_loop_hangs(timeout_seconds: float) -> None:
    """The supervisor's watchdog: no process monitors it, and its HTTP probes run in threads."""
    loop = asyncio.get_running_loop()

    def monitor_loop() -> None:
        while True:
            heartbeat = threading.Event()
            loop.call_soon_threadsafe(heartbeat.set)
            # Counting intervals excludes any time in which the whole process was suspended.
            if not any(heartbeat.wait(timeout_seconds / 10) for _ in range(10)):
                log.error("The server has hung for %g s (--watchdog-seconds)", timeout_seconds)
                os._exit(1)
            time.sleep(1)

    if timeout_seconds:
        threading.Thread(target=monitor_loop, name="watchdog", daemon=True).start()
    await asyncio.Future()


def run(main: Coroutine[Any, Any, None]) -> NoReturn:
    """Runs `main` and exits the process, without waiting for threads that are building engines."""

    async def run_and_exit() -> None:
        status = 1
        try:
            await main
            status = 0
        except FramelaneError as error:
            log.error("%s", error)
        except Exception:
            log.exception("The server failed")
        logging.shutdown()
        os._exit(status)

    enable_exit_on_failure()
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        runner.run(run_and_exit())
    raise AssertionError("unreachable")
