"""Measures the server's peak throughput, then its goodput when offered three times that rate.

    python -m benchmarks.overload PHOTOS [--images 16] [-- ARGUMENTS OF framelane serve]

Fails if a result is incorrect, or if the goodput is less than 90% of the peak.
"""

import sys
import time
from dataclasses import replace

import numpy as np
import psutil

from benchmarks.load import (
    LoadConfig,
    LoadGenerator,
    create_parser,
    get_host_memory_mib,
    parse_arguments,
    read_photos,
)
from tests.support.harness import Server

WARMUP_FRACTION = 0.4  # Of each phase; excluded from its rate.


def run_phase(name, server, files, config, seconds):
    """Print the phase's report, and return its images per second and its outcome counts."""
    with LoadGenerator(server.address, files, config) as load:
        for process in load.processes:  # They represent clients on other machines.
            psutil.Process(process.pid).nice(10)
        start = time.monotonic()
        time.sleep(seconds)
        # Read memory only at the end, because scanning a process's pages stalls it.
        end, memory_mib = time.monotonic(), get_host_memory_mib(server.process.pid)
    warmup_end = start + WARMUP_FRACTION * seconds
    rate, success_latencies, failure_latencies = load.statistics.summarise_interval(warmup_end, end)
    max_latency = load.statistics.summarise_interval(start, float("inf"))[1].max()
    print(f"{name}: {rate:.0f} images/s completed, {memory_mib:.0f} MiB at the end")
    print(f"  completed in {format_latencies(success_latencies)}, {max_latency:.3f} s (maximum)")
    if len(failure_latencies):
        print(f"  rejected in {format_latencies(failure_latencies)}")
    print(f"  {load.statistics.format_outcomes()}", flush=True)
    return rate, load.statistics.outcomes


def format_latencies(latencies):
    return "{:.3f} s (median), {:.3f} s (p99)".format(*np.percentile(latencies, [50, 99]))


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--images", type=int, default=16, help="images per request")
    parser.add_argument("--in-flight", type=int, default=64, help="concurrency of the peak phase")
    parser.add_argument("--factor", type=float, default=3, help="offered rate / peak rate")
    parser.add_argument("--seconds", type=float, default=10, help="duration of the overload")
    options, serve_arguments = parse_arguments(parser)
    files = read_photos(options.photos)
    config = LoadConfig(
        process_count=options.processes,
        images_per_request=options.images,
        in_flight=options.in_flight,
    )
    with Server(*serve_arguments, device=options.device) as server:
        peak_rate, peak_outcomes = run_phase("Peak", server, files, config, options.seconds / 2)
        config = replace(config, rate=options.factor * peak_rate)
        name = f"Offered {config.rate:.0f}/s"
        rate, outcomes = run_phase(name, server, files, config, options.seconds)
    print(f"{rate / peak_rate:.0%} of the peak")
    unexpected_outcomes = set(peak_outcomes + outcomes) - {"OK", "RESOURCE_EXHAUSTED"}
    return rate < 0.9 * peak_rate or bool(unexpected_outcomes)


if __name__ == "__main__":
    sys.exit(int(main()))
