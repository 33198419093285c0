"""Measures each model's start-up time from the cache, and its memory when idle and under load.

    python -m benchmarks.start PHOTOS MODEL... [--device cuda] [-- ARGUMENTS OF framelane serve]

Each model is served alone, after one start that fills the cache. Fails if a result is incorrect.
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


def measure_model(model, files, options, serve_arguments):
    """Print the model's row, and return whether every result was correct."""
    read_gpu_mib = get_gpu_memory_mib if options.device != "cpu" else lambda: 0
    ready_seconds, baseline_gpu_mib = [], read_gpu_mib()
    config = LoadConfig(process_count=options.processes)
    for start_index in range(1 + options.starts):
        start_time = time.monotonic()
        with Server(model, *serve_arguments, device=options.device) as server:
            ready_seconds.append(time.monotonic() - start_time)
            if start_index < options.starts:
                continue
            if options.device != "cpu":
                server.wait_for_warmup()
            warmup_seconds = time.monotonic() - start_time
            idle_mib = get_host_memory_mib(server.process.pid)
            with LoadGenerator(server.address, files, config) as load:
                time.sleep(options.seconds)
                loaded_mib = get_host_memory_mib(server.process.pid)
                gpu_mib = read_gpu_mib() - baseline_gpu_mib
    durations = ready_seconds[0], median(ready_seconds[1:]), warmup_seconds
    cells = [f"{seconds:.1f} s" for seconds in durations]
    cells += [f"{mib:,.0f} MiB" for mib in (idle_mib, loaded_mib, gpu_mib)]
    print("", model, *cells, "", sep=" | ", flush=True)
    return set(load.statistics.outcomes) == {"OK"}


def main():
    parser = create_parser(__doc__)
    parser.add_argument("models", nargs="+", metavar="MODEL")
    parser.add_argument("--starts", type=int, default=3, help="cached starts to take the median of")
    parser.add_argument("--seconds", type=float, default=2, help="duration of the load")
    options, serve_arguments = parse_arguments(parser)
    files = read_photos(options.photos, 32)
    time_columns = "First start | From the cache | With every batch size"
    print(f"| Model | {time_columns} | Host, idle | Host, loaded | GPU, loaded |")
    print("|---" * 7 + "|")
    passed = [measure_model(model, files, options, serve_arguments) for model in options.models]
    return not all(passed)


if __name__ == "__main__":
    sys.exit(main())
