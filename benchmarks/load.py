"""A multiprocess load generator that verifies every response, and helpers for its users.

    with LoadGenerator(address, read_photos(directory), LoadConfig(process_count=4)) as load:
        time.sleep(5)
    print(load.statistics.format_outcomes())

Each image is first sent once to the idle server. Its result under load must be the same.
"""

import argparse
import asyncio
import contextlib
import itertools
import multiprocessing
import random
import sys
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import grpc
import numpy as np
import psutil
import pynvml
import uvloop

from benchmarks.apis import Unary

# Workers are forked from a process that has only imported their modules.
PROCESS_CONTEXT = multiprocessing.get_context("forkserver")
PROCESS_CONTEXT.set_forkserver_preload([__name__])

_MIN_DISTINCT_REQUESTS = 48
_MAX_REQUEST_BYTES_PER_PROCESS = 128 << 20
_MAX_PENDING_CALLS = 2048


@dataclass(frozen=True)
class LoadConfig:
    model: str = ""  # Or a comma-separated list of models that return the same results.
    process_count: int = 4
    connections_per_process: int = 8
    images_per_request: int = 16
    in_flight: int = 32  # Concurrent requests over all processes, in a closed loop.
    rate: float = 0  # Images per second, in an open loop. Overrides `in_flight`.
    cancelled_fraction: float = 0  # Of requests; each is cancelled within 20 ms.
    corrupt_fraction: float = 0  # Of files; each is truncated or loses its signature.
    timeout: float = 30
    api: Unary = field(default_factory=Unary)


@dataclass
class LoadStatistics:
    # Image counts by outcome: OK, WRONG, BAD FILE (correctly rejected) or a gRPC status name.
    outcomes: Counter = field(default_factory=Counter)
    # For each request: its `time.monotonic` end time, its latency and its count of OK images.
    requests: list = field(default_factory=list)

    def summarise_interval(self, start, end):
        """Return images per second, and the latencies of the successful and the failed requests."""
        end_times, latencies, ok_counts = np.array(self.requests).reshape(-1, 3).T
        selected = (start <= end_times) & (end_times < end)
        rate = ok_counts[selected].sum() / (end - start)
        return rate, latencies[selected & (ok_counts > 0)], latencies[selected & (ok_counts == 0)]

    def compute_steady_rate(self, start, end):
        """Return images per second, weighting each request by its overlap with the interval."""
        end_times, latencies, ok_counts = np.array(self.requests).reshape(-1, 3).T
        overlaps = np.minimum(end_times, end) - np.maximum(end_times - latencies, start)
        return (ok_counts * overlaps.clip(0) / latencies).sum() / (end - start)

    def format_outcomes(self):
        return ", ".join(f"{count} {outcome}" for outcome, count in self.outcomes.most_common())


def create_parser(description):
    """Return a parser with the options common to the benchmarks that start a server."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("photos", help="a directory of JPEG files")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--processes", type=int, default=4, help="load generator processes")
    return parser


def parse_arguments(parser):
    """Return the benchmark's options, and the server's arguments, which follow `--`."""
    separator_index = [*sys.argv, "--"].index("--")
    return parser.parse_args(sys.argv[1:separator_index]), sys.argv[separator_index + 1 :]


def read_photos(directory, max_count=256):
    """Return the contents of an evenly spaced sample of the JPEG files under `directory`."""
    paths = sorted(p for p in Path(directory).rglob("*") if p.suffix.lower() in (".jpg", ".jpeg"))
    return [path.read_bytes() for path in paths[:: max(1, len(paths) // max_count)][:max_count]]


def get_process_tree(pid):
    process = psutil.Process(pid)
    return [process, *process.children(recursive=True)]


def get_host_memory_mib(pid):
    """Return the proportional set size of a process tree, which counts each shared page once."""
    return sum(process.memory_full_info().pss for process in get_process_tree(pid)) / 2**20


def get_gpu_memory_mib():
    """Return the memory in use on all GPUs. In a container, NVML cannot report it by process."""
    pynvml.nvmlInit()
    handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    return sum(pynvml.nvmlDeviceGetMemoryInfo(handle).used for handle in handles) / 2**20


class LoadGenerator:
    """A context manager that sends requests while it is active, and collects statistics on exit.

    `expected` is the result of `fetch_expected_results`, for an `address` that cannot provide it.
    """

    def __init__(self, address, images, config, expected=None):
        self.statistics, context = LoadStatistics(), PROCESS_CONTEXT
        self._image_counts = context.Array("q", config.process_count, lock=False)
        self._stop_event, self._result_queue = context.Event(), context.Queue()
        self._start_barrier = context.Barrier(config.process_count + 1)
        expected = expected or config.api.fetch_expected_results(address, images, config.model)
        cases = list(zip(images, expected, strict=True))
        shared = self._start_barrier, self._stop_event, self._image_counts, self._result_queue
        self.processes = [
            context.Process(
                target=_run_worker, args=(address, cases, config, index, *shared), daemon=True
            )
            for index in range(config.process_count)
        ]

    @property
    def completed_image_count(self):
        """The number of images completed so far, with any outcome."""
        return sum(self._image_counts)

    def __enter__(self):
        for process in self.processes:
            process.start()
        self._start_barrier.wait(120)
        return self

    def __exit__(self, *_):
        self._stop_event.set()
        for _process in self.processes:
            worker_statistics = self._result_queue.get(timeout=120)
            self.statistics.outcomes += worker_statistics.outcomes
            self.statistics.requests += worker_statistics.requests
        for process in self.processes:
            process.join()


def _generate_requests(cases, config, rng):
    """Yield serialised requests, each with its images' expected results (None if corrupt)."""
    request_size = config.images_per_request
    request_count = max(_MIN_DISTINCT_REQUESTS, len(cases) // request_size)
    cases = rng.choices(cases, k=request_count * request_size)
    corrupt_indices = rng.sample(range(len(cases)), round(config.corrupt_fraction * len(cases)))
    for ordinal, index in enumerate(corrupt_indices):
        file = cases[index][0]
        cases[index] = file[: len(file) // 2] if ordinal % 2 else file[2:], None
    models, total_bytes = itertools.cycle(config.model.split(",")), 0
    for start in range(0, len(cases), request_size):
        images, expected = zip(*cases[start : start + request_size], strict=True)
        request = config.api.build_request(images, next(models))
        yield request, expected
        if (total_bytes := total_bytes + len(request)) > _MAX_REQUEST_BYTES_PER_PROCESS:
            return


def _run_worker(
    address, cases, config, worker_index, start_barrier, stop_event, image_counts, result_queue
):
    worker_statistics, rng = LoadStatistics(), random.Random(worker_index)
    requests = itertools.cycle(list(_generate_requests(cases, config, rng)))

    async def run_call(send_request):
        (request, expected), start_time = next(requests), time.monotonic()
        call = send_request(request, timeout=config.timeout)
        if rng.random() < config.cancelled_fraction:
            asyncio.get_running_loop().call_later(rng.uniform(0, 0.02), call.cancel)
        try:
            outcomes = config.api.check_response(await call, expected)
        except grpc.aio.AioRpcError as error:
            outcomes = [error.code().name] * len(expected)
        except asyncio.CancelledError:
            outcomes = ["CANCELLED"] * len(expected)
        end_time = time.monotonic()
        worker_statistics.outcomes.update(outcomes)
        worker_statistics.requests.append((end_time, end_time - start_time, outcomes.count("OK")))
        image_counts[worker_index] += len(expected)
        return outcomes[0]

    async def run_closed_loop(senders):
        while not stop_event.is_set():
            if await run_call(next(senders)) == "UNAVAILABLE":
                await asyncio.sleep(0.02)

    async def run_open_loop(senders):
        pending_calls, send_time = set(), time.monotonic()
        while not stop_event.is_set():
            send_time += config.images_per_request * config.process_count / config.rate
            await asyncio.sleep(max(0, send_time - time.monotonic()))
            if len(pending_calls) >= _MAX_PENDING_CALLS:
                worker_statistics.outcomes["NOT SENT"] += config.images_per_request
                continue
            pending_calls.add(task := asyncio.create_task(run_call(next(senders))))
            task.add_done_callback(pending_calls.discard)
        await asyncio.gather(*pending_calls)

    async def main():
        async with contextlib.AsyncExitStack() as stack:
            connections = [
                await stack.enter_async_context(config.api.open_connection(address))
                for _ in range(config.connections_per_process)
            ]
            senders = itertools.cycle(connections)
            start_barrier.wait()
            if config.rate:
                await run_open_loop(senders)
            else:
                loop_indices = range(worker_index, config.in_flight, config.process_count)
                await asyncio.gather(*(run_closed_loop(senders) for _ in loop_indices))

    uvloop.run(main())
    result_queue.put(worker_statistics)
