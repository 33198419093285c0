"""Injects four kinds of fault into a server under load, and verifies every response.

    python -m benchmarks.faults PHOTOS [--device cuda] [-- ARGUMENTS OF framelane serve]

Fails if a result is incorrect, a call hangs (DEADLINE_EXCEEDED), or an error is not UNAVAILABLE.
The times for the stopped device include the watchdog timeout, which is set to 3 s.
"""

import signal
import sys
import time

import numpy as np

from benchmarks.load import LoadConfig, LoadGenerator, create_parser, parse_arguments, read_photos
from tests.support.harness import FAULTS_ENV, Server, wait_until

STABILISATION_SECONDS = 2
FAULTS = [
    ("Kill a front end", "frontend", signal.SIGKILL),
    ("Kill the device", "device", signal.SIGKILL),
    ("Stop the device", "device", signal.SIGSTOP),
    ("Illegal access", "device", signal.SIGUSR1),
]


def inject_fault(server, process_kind, signal_number):
    """Return the times of the fault, of the process's restart, and of the end of stabilisation."""
    start_count, fault_time = server.log.count(" is serving"), time.monotonic()
    server.get_children(process_kind)[0].send_signal(signal_number)
    wait_until(lambda: server.log.count(" is serving") > start_count, 90)
    restart_time = time.monotonic()
    time.sleep(STABILISATION_SECONDS)
    return fault_time, restart_time, time.monotonic()


def print_report(load_statistics, timelines):
    requests = load_statistics.requests
    success_times = np.sort([end_time for end_time, _, ok_count in requests if ok_count])
    print("| Fault | Longest outage | Restarted after | Images/s afterwards |")
    print("|---|---|---|---|")
    for (name, *_), (fault_time, restart_time, end_time) in zip(FAULTS, timelines, strict=True):
        selected = success_times[(fault_time < success_times) & (success_times < end_time)]
        outage = np.diff([fault_time, *selected, end_time]).max()
        rate, _, _ = load_statistics.summarise_interval((restart_time + end_time) / 2, end_time)
        print(f"| {name} | {outage:.1f} s | {restart_time - fault_time:.1f} s | {rate:.0f} |")
    max_latency = max(latency for _, latency, _ in requests)
    print(f"Images: {load_statistics.format_outcomes()}. Maximum latency: {max_latency:.1f} s.")


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--images", type=int, default=16, help="images per request")
    options, serve_arguments = parse_arguments(parser)
    config = LoadConfig(
        process_count=options.processes, images_per_request=options.images, timeout=20
    )
    serve_arguments = "--watchdog-seconds", 3, *serve_arguments
    start_time = time.monotonic()
    with Server(*serve_arguments, device=options.device, env=FAULTS_ENV) as server:
        print(f"Ready in {time.monotonic() - start_time:.1f} s")
        try:
            with LoadGenerator(server.address, read_photos(options.photos, 64), config) as load:
                time.sleep(STABILISATION_SECONDS)
                timelines = [inject_fault(server, *fault) for _, *fault in FAULTS]
        finally:
            print(server.log, file=sys.stderr)
    print_report(load.statistics, timelines)
    return load.statistics.outcomes.keys() != {"OK", "UNAVAILABLE"}


if __name__ == "__main__":
    sys.exit(main())
