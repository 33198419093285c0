"""Tracks the server's memory over many frames, with 5% cancelled requests and 1% corrupt files.

    python -m benchmarks.soak PHOTOS [--frames 2000000] [-- ARGUMENTS OF framelane serve]

Fails if a result is incorrect, or if host or GPU memory grows by 2% after the warm-up.
"""

import sys
import time
from statistics import median

from benchmarks.load import (
    LoadConfig,
    LoadGenerator,
    create_parser,
    get_gpu_memory_mib,
    get_host_memory_mib,
    parse_arguments,
    read_photos,
)
from tests.support.harness import Server

SAMPLE_COUNT = 25
WARMUP_SAMPLES = 5
WINDOW_SAMPLES = 5  # Compared by median at each end, because requests in flight add noise.


def report_growth(samples, warmup_count, window_count):
    """Print each series of MiB in `samples`, and return whether one grew by 2% or more."""
    failed = False
    for name, mib in samples.items():
        initial, final = (
            median(mib[warmup_count:][:window_count]),
            median(mib[-window_count:]),
        )
        growth = final / initial - 1
        print(f"{name}: {initial:.0f} MiB after warm-up, {final:.0f} at the end: {growth:+.2%}")
        print(" ", *map(round, mib))
        failed |= growth >= 0.02
    return failed


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--frames", type=int, default=2_000_000)
    parser.add_argument("--in-flight", type=int, default=32, help="concurrent 16-image requests")
    options, serve_arguments = parse_arguments(parser)
    config = LoadConfig(
        process_count=options.processes,
        in_flight=options.in_flight,
        cancelled_fraction=0.05,
        corrupt_fraction=0.01,
    )
    with Server(*serve_arguments, device=options.device) as server:
        gauges = {"Host": lambda: get_host_memory_mib(server.process.pid)}
        if options.device != "cpu":
            gauges["GPU"] = get_gpu_memory_mib
        samples = {name: [] for name in gauges}
        with LoadGenerator(server.address, read_photos(options.photos), config) as load:
            start_time = time.monotonic()
            for sample_number in range(1, SAMPLE_COUNT + 1):
                while load.completed_image_count < options.frames * sample_number / SAMPLE_COUNT:
                    time.sleep(0.05)
                for name, read_gauge in gauges.items():
                    samples[name].append(read_gauge())
            print(f"{load.completed_image_count} frames in {time.monotonic() - start_time:.0f} s")
    print(load.statistics.format_outcomes())
    failed = not set(load.statistics.outcomes) <= {"OK", "BAD FILE", "CANCELLED"}
    return report_growth(samples, WARMUP_SAMPLES, WINDOW_SAMPLES) or failed


if __name__ == "__main__":
    sys.exit(int(main()))
