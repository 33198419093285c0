"""Measures the latency of one small image while other requests saturate the same device.

    python -m benchmarks.sharing [MODEL] [--device cuda] [--seconds 3]

MODEL, by default a tiny classifier, is served under two names.
"""

import argparse
import contextlib
import tempfile
import time
from pathlib import Path

from benchmarks.load import LoadConfig, LoadGenerator
from tests.support.background_load import BackgroundLoad
from tests.support.harness import Server
from tests.support.model_directories import write_tiny_resnet
from tests.support.reference import create_test_image, encode_image

SMALL_FILES = [encode_image(create_test_image(320, 240))]
LARGE_FILES = [encode_image(create_test_image(4000, 3000))]
WARMUP_SECONDS = 0.5


def build_cases(in_flight):
    """Map each row to the probe's priority and the (files, config) of each competing load."""

    def build_load(model="a", files=SMALL_FILES, size=16, in_flight=in_flight):
        config = LoadConfig(model, process_count=2, images_per_request=size, in_flight=in_flight)
        return files, config

    return {
        "none": (2, []),
        "the other model": (2, [build_load("b")]),
        "both models": (2, [build_load(), build_load("b")]),
        "the same model": (2, [build_load()]),
        "the same, probe at priority 1": (1, [build_load()]),
        "the same, in two requests": (2, [build_load(size=8 * in_flight, in_flight=2)]),
        "12-megapixel images": (2, [build_load(files=LARGE_FILES, size=1)]),
    }


def compute_rate(load):
    """Return images per second over the whole run: a slow device completes too few in a part."""
    requests = load.statistics.requests
    start_time = min(end_time - latency for end_time, latency, _ in requests)
    return load.statistics.outcomes["OK"] / (max(requests)[0] - start_time)


def measure_case(address, priority, competing_loads, seconds):
    loads = [LoadGenerator(address, files, config) for files, config in competing_loads]
    with contextlib.ExitStack() as stack:
        for load in loads:
            stack.enter_context(load)
        time.sleep(WARMUP_SECONDS)
        with BackgroundLoad(address, SMALL_FILES, "a", threads=1, priority=priority) as probe:
            time.sleep(seconds)
    assert set(probe.counts) == {"correct"}, probe.counts
    assert all(set(load.statistics.outcomes) == {"OK"} for load in loads)
    rates = " + ".join(f"{compute_rate(load):.0f}" for load in loads)
    return f"{probe.get_latency_ms(50):10.1f}{probe.get_latency_ms(99):10.1f}{rates:>18}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", metavar="MODEL")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--in-flight", type=int, default=32, help="concurrent 16-image requests")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        model = options.model or write_tiny_resnet(Path(directory, "tiny"))
        with Server(f"a={model}", f"b={model}", device=options.device) as server:
            print(f"{'Competing load':30}{'p50 ms':>10}{'p99 ms':>10}{'Load, images/s':>18}")
            for name, case in build_cases(options.in_flight).items():
                cells = measure_case(server.address, *case, options.seconds)
                print(f"{name:30}{cells}", flush=True)


if __name__ == "__main__":
    main()
