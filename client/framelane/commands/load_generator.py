"""The worker processes that generate the load for one step of `framelane bench`. No retries."""

from __future__ import annotations

import functools
import itertools
import threading
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from typing import Any

import grpc

from framelane.commands.workers import start_workers
from framelane.connections import ConnectionPool, Rpc
from framelane_proto.v1 import vision_pb2 as pb

# In an open loop, requests accumulate if the server is slower than the rate.
_MAX_BYTES_IN_FLIGHT = 2**30
_MAX_REQUESTS_IN_FLIGHT = 8192


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkerConfig:
    address: str
    security: dict[str, Any] = field(repr=False)
    connection_count: int
    requests: list[bytes]
    images_per_request: int
    timeout: float
    warm_up_seconds: float
    measured_seconds: float
    concurrency: int = 0  # 0 selects an open loop, which the next two fields schedule.
    interval_seconds: float = 0
    offset_seconds: float = 0


@dataclass(slots=True)
class LoadStatistics:
    """One worker's measurements, excluding the warm-up."""

    image_count: int = 0  # Images that succeeded during the measurement.
    latencies: list[float] = field(default_factory=list)  # Of successful requests scheduled in it.
    errors: Counter[str] = field(default_factory=Counter)  # Failed images by error message.
    cpu_cores: float = 0  # The worker's CPU time divided by the elapsed time.


def split_load(
    config: WorkerConfig, load: int, process_count: int, *, is_rate: bool
) -> list[WorkerConfig]:
    """Divide `load`, which is a rate or a concurrency, among up to `process_count` workers."""
    if is_rate:
        interval = config.images_per_request / load
        return [
            replace(
                config, interval_seconds=interval * process_count, offset_seconds=interval * index
            )
            for index in range(process_count)
        ]
    return [
        replace(config, concurrency=len(range(index, load, process_count)))
        for index in range(min(process_count, load))
    ]


def run_workers(configs: Sequence[WorkerConfig]) -> list[LoadStatistics]:
    """Run one process for each config, with a common start time."""
    pipes = [pipe for _, pipe in start_workers(_run_worker, len(configs))]
    for pipe, config in zip(pipes, configs, strict=True):
        pipe.send(config)
    for pipe in pipes:
        pipe.recv()
    start_time = time.monotonic() + 0.02
    for pipe in pipes:
        pipe.send(start_time)
    return [pipe.recv() for pipe in pipes]


def _run_worker(pipe: Connection) -> None:
    """Receive a config, signal readiness, receive the start time and send the statistics."""
    try:
        generator = LoadGenerator(pipe.recv())
        pipe.send(None)
        pipe.send(generator.generate_load(pipe.recv()))
    except (EOFError, ConnectionError):
        pass  # The parent process has exited.


class LoadGenerator:
    def __init__(self, config: WorkerConfig) -> None:
        self._config = config
        self._connections = [
            ConnectionPool(config.address, 1, **config.security)
            for _ in range(config.connection_count)
        ]
        for connection in self._connections:  # Connect now. A failure recurs in the statistics.
            connection.start_call("ListModels", b"", config.timeout).exception()
        self._requests = itertools.cycle(config.requests)
        self._statistics = LoadStatistics()
        self._condition = threading.Condition()
        self._in_flight_count = 0
        self._measurement_start = self._measurement_end = 0.0

    def generate_load(self, start_time: float) -> LoadStatistics:
        config = self._config
        self._measurement_start = start_time + config.warm_up_seconds
        self._measurement_end = self._measurement_start + config.measured_seconds
        _sleep_until(start_time)
        start_cpu_time = time.process_time()
        for connection in itertools.islice(itertools.cycle(self._connections), config.concurrency):
            self._send_request(connection, time.monotonic())
        if not config.concurrency:
            self._run_open_loop(start_time + config.offset_seconds)
        _sleep_until(self._measurement_end)
        cpu_seconds = time.process_time() - start_cpu_time
        self._statistics.cpu_cores = cpu_seconds / (time.monotonic() - start_time)
        with self._condition:
            self._condition.wait_for(lambda: not self._in_flight_count)
        for connection in self._connections:
            connection.close()
        return self._statistics

    def _run_open_loop(self, first_send_time: float) -> None:
        """Send at a fixed rate. Latency counts from `scheduled_time`, so it includes any lag."""
        config = self._config
        mean_request_bytes = sum(map(len, config.requests)) / len(config.requests)
        max_in_flight = min(_MAX_REQUESTS_IN_FLIGHT, _MAX_BYTES_IN_FLIGHT / mean_request_bytes)
        for index, connection in enumerate(itertools.cycle(self._connections)):
            scheduled_time = first_send_time + index * config.interval_seconds
            if scheduled_time >= self._measurement_end:
                return
            lag_seconds = _sleep_until(scheduled_time) - scheduled_time
            if lag_seconds < config.timeout and self._in_flight_count < max_in_flight:
                self._send_request(connection, scheduled_time)
            elif scheduled_time >= self._measurement_start:
                with self._condition:
                    errors = self._statistics.errors
                    errors["not sent: too far behind schedule"] += config.images_per_request

    def _send_request(self, connection: ConnectionPool, scheduled_time: float) -> None:
        with self._condition:
            self._in_flight_count += 1
        while True:
            rpc = connection.start_call("Infer", next(self._requests), self._config.timeout)
            on_done = functools.partial(self._handle_completion, connection, scheduled_time, rpc)
            if rpc.add_callback(on_done):  # type: ignore[attr-defined]
                return None
            # The RPC is already done. With no server, recursion instead of a loop would overflow.
            self._record_result(connection, scheduled_time, rpc)
            if not self._should_send_again(scheduled_time := time.monotonic()):
                return self._decrement_in_flight_count()

    def _handle_completion(
        self, connection: ConnectionPool, scheduled_time: float, rpc: Rpc
    ) -> None:
        self._record_result(connection, scheduled_time, rpc)
        if self._should_send_again(now := time.monotonic()):
            self._send_request(connection, now)
        self._decrement_in_flight_count()

    def _should_send_again(self, now: float) -> bool:
        return bool(self._config.concurrency) and now < self._measurement_end

    def _decrement_in_flight_count(self) -> None:
        with self._condition:
            self._in_flight_count -= 1
            if not self._in_flight_count:
                self._condition.notify()

    def _record_result(self, connection: ConnectionPool, scheduled_time: float, rpc: Rpc) -> None:
        now, image_count = time.monotonic(), self._config.images_per_request
        if isinstance(error := rpc.exception(), grpc.RpcError):
            errors = [str(connection.convert_error(error))] * image_count
        else:
            results = pb.InferResponse.FromString(rpc.result()).results
            errors = [result.error.message for result in results if not result.predictions]
            errors += ["the server returned no result"] * (image_count - len(results))
        with self._condition:
            if self._measurement_start <= now < self._measurement_end:
                self._statistics.image_count += image_count - len(errors)
            if now >= self._measurement_start and errors:
                self._statistics.errors.update(errors)
            elif scheduled_time >= self._measurement_start:
                self._statistics.latencies.append(now - scheduled_time)


def _sleep_until(deadline: float) -> float:
    """Return the monotonic time after sleeping."""
    if (seconds := deadline - time.monotonic()) > 0:
        time.sleep(seconds)
    return time.monotonic()
