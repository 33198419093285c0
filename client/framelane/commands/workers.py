"""Starts the worker processes of `framelane infer` and `framelane bench`."""

from __future__ import annotations

import multiprocessing
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess


def start_workers(
    run_worker: Callable[[Connection], None], process_count: int
) -> list[tuple[BaseProcess, Connection]]:
    """Return each process and its pipe, which the worker sees closed when this process exits."""
    context = multiprocessing.get_context("spawn")
    workers: list[tuple[BaseProcess, Connection]] = []
    # The workers inherit SIG_IGN, so Ctrl-C interrupts only this process, whose exit ends them.
    previous_handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        for _ in range(process_count):
            parent_pipe, child_pipe = context.Pipe()
            with child_pipe:
                process = context.Process(target=run_worker, args=(child_pipe,), daemon=True)
                process.start()
            workers.append((process, parent_pipe))
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    return workers
