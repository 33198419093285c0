"""Spreads a long list of files over several client processes, since one is limited by its GIL."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

import framelane
from framelane.commands.common import CommandError
from framelane.commands.workers import start_workers

if TYPE_CHECKING:
    from framelane.base_client import Options

# A chunk's results travel as one message. Its size doubles until it reaches either limit.
_INITIAL_CHUNK_FILES = 32
_MAX_CHUNK_FILES = 256
_MAX_CHUNK_RESULT_BYTES = 16 * 2**20


@dataclass(frozen=True, slots=True)
class _Job:
    client_arguments: dict[str, Any] = field(repr=False)
    model: str | None
    options: Options
    deadline: float | None


class ClientPool:
    """The processes start at once, so that their imports overlap with those of this process."""

    def __init__(self, process_count: int) -> None:
        self._workers = start_workers(_run_worker, process_count)

    def close(self) -> None:
        for process, pipe in self._workers:
            process.kill()
            pipe.close()

    def map_files(
        self,
        client_arguments: dict[str, Any],
        paths: Iterable[str],
        model: str | None,
        timeout: float | None,
        options: Options,
    ) -> Iterator[framelane.Result]:
        """Yield the results in order, like `Client.map`."""
        from framelane_proto.v1 import vision_pb2 as pb

        deadline = None if timeout is None else time.monotonic() + timeout
        job = _Job(client_arguments, model, options, deadline)
        remaining_paths, chunk_size = iter(paths), _INITIAL_CHUNK_FILES
        busy_pipes: deque[Connection] = deque()

        def send_chunk(pipe: Connection) -> None:
            if chunk := list(itertools.islice(remaining_paths, chunk_size)):
                with contextlib.suppress(ConnectionError):  # `recv` reports a worker's exit.
                    pipe.send((job, chunk))
                busy_pipes.append(pipe)

        for _, pipe in self._workers:
            send_chunk(pipe)
        while busy_pipes:
            pipe = busy_pipes.popleft()
            try:
                results, error = pipe.recv()
            except (EOFError, ConnectionError):
                raise CommandError("a client process exited unexpectedly") from None
            if error is None:
                result_bytes = sum(len(data) for data, _ in results)
                size_limit = _MAX_CHUNK_RESULT_BYTES * len(results) // max(result_bytes, 1)
                chunk_size = max(min(2 * chunk_size, size_limit, _MAX_CHUNK_FILES), 1)
                send_chunk(pipe)
            for data, version in results:
                yield framelane.Result(pb.Result.FromString(data), version)
            if error is not None:
                raise error


def _run_worker(pipe: Connection) -> None:
    """For each chunk, send the results and the exception that ended them, if any."""
    client_class, client = framelane.Client, None  # Imports gRPC before the first chunk arrives.
    with contextlib.suppress(EOFError, ConnectionError):  # The parent process has exited.
        while True:
            job, paths = pipe.recv()
            client = client or client_class(**job.client_arguments)
            timeout = None if job.deadline is None else job.deadline - time.monotonic()
            results, error = [], None
            try:
                for result in client.map(paths, job.model, timeout=timeout, **job.options):
                    results.append((result.message.SerializeToString(), result.version))
            except framelane.FramelaneError as raised:
                error = raised
            pipe.send((results, error))
