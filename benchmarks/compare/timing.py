"""Throughput and CPU time measurement."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil


def measure_rate(run_step, seconds):
    """Return items per second. `run_step` returns the number of items that it processed."""
    item_count, start_time = 0, time.monotonic()
    while not item_count or time.monotonic() < start_time + seconds:
        item_count += run_step()
    return item_count / (time.monotonic() - start_time)


def measure_threaded_rate(step_functions, seconds, initializer=None):
    """Return the combined rate of `step_functions`, each in its own thread, after a warm-up."""
    barrier = threading.Barrier(len(step_functions), timeout=20)

    def measure_thread(run_step):
        measure_rate(run_step, seconds / 4)
        barrier.wait()
        return time.monotonic(), measure_rate(run_step, seconds), time.monotonic()

    with ThreadPoolExecutor(len(step_functions), initializer=initializer) as pool:
        measurements = list(pool.map(measure_thread, step_functions))
    start_times, _, end_times = zip(*measurements, strict=True)
    item_count = sum(rate * (end - start) for start, rate, end in measurements)
    return item_count / (max(end_times) - min(start_times))


def get_cpu_seconds(processes):
    """Return the total CPU time of `processes`, including that of their exited children."""
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total
