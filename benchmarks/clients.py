"""Measures the throughput of each client interface from one process, verifying every result.

    framelane serve &
    python benchmarks/clients.py DIRECTORY [--server HOST:PORT] [--only map] [--profile]

The model must be a classifier. The CPU columns are microseconds per image, in the calling thread
and in the whole process. The thread is the bottleneck once its time reaches 1,000,000 / rate.
"""

import argparse
import asyncio
import cProfile
import itertools
import json
import pstats
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from framelane import DEFAULT_ADDRESS, DEFAULT_CONNECTIONS, AsyncClient, Client

CALLER_COUNT = 64


class ClientBenchmark:
    """Each `run_NAME` method is the row NAME. It runs for `seconds` and returns its image count."""

    def __init__(self, directory, address, model, seconds, connections=DEFAULT_CONNECTIONS):
        self._directory, self._address, self._connections = directory, address, connections
        self._model, self._seconds = model, seconds
        self._paths = sorted(
            str(path) for path in directory.iterdir() if path.suffix.lower() in (".jpg", ".jpeg")
        )
        self._files = [Path(path).read_bytes() for path in self._paths]
        self._client = Client(address, connections=connections)
        self._async_client = AsyncClient(address, connections=connections)
        asyncio.run(self._async_client.infer(self._paths, model))
        # Other batch sizes round differently, so any class that nearly ties may rank first.
        self._accepted_classes = [
            {c.index for c in result.classes if c.score > result.classes[0].score - 0.05}
            for result in self._client.infer(self._paths, model)
        ]

    def _cycle_until_deadline(self, items):
        deadline = time.monotonic() + self._seconds
        return itertools.takewhile(lambda _: time.monotonic() < deadline, itertools.cycle(items))

    def _check_result(self, index, result):
        assert result.error is None, result.error
        assert result.classes[0].index in self._accepted_classes[index % len(self._paths)], index
        return 1

    def _check_results(self, results):
        return sum(itertools.starmap(self._check_result, enumerate(results)))

    async def _check_async_results(self, results):
        count = 0
        async for result in results:
            count += self._check_result(count, result)
        return count

    def run_read_files(self):
        paths = self._cycle_until_deadline(self._paths)
        return sum(bool(Path(path).read_bytes()) for path in paths)

    def run_map(self):
        paths = self._cycle_until_deadline(self._paths)
        return self._check_results(self._client.map(paths, self._model))

    def run_map_bytes(self):
        files = self._cycle_until_deadline(self._files)
        return self._check_results(self._client.map(files, self._model))

    def run_async_map(self):
        results = self._async_client.map(self._cycle_until_deadline(self._paths), self._model)
        return asyncio.run(self._check_async_results(results))

    def run_infer_directory(self):
        batches = self._cycle_until_deadline([self._paths])
        return sum(self._check_results(self._client.infer(batch, self._model)) for batch in batches)

    def run_infer_one(self):
        files = self._cycle_until_deadline(self._files)
        return self._check_results(self._client.infer([file], self._model)[0] for file in files)

    def run_infer_one_64_threads(self):
        indices, deadline = itertools.count(), time.monotonic() + self._seconds

        def infer_files(_):
            count = 0
            while time.monotonic() < deadline:
                index = next(indices) % len(self._files)
                (result,) = self._client.infer([self._files[index]], self._model)
                count += self._check_result(index, result)
            return count

        with ThreadPoolExecutor(CALLER_COUNT) as executor:
            return sum(executor.map(infer_files, range(CALLER_COUNT)))

    def run_async_infer_one_64_tasks(self):
        indexed_files = enumerate(self._cycle_until_deadline(self._files))

        async def infer_files():
            count = 0
            for index, file in indexed_files:
                (result,) = await self._async_client.infer([file], self._model)
                count += self._check_result(index, result)
            return count

        async def run_tasks():
            return sum(await asyncio.gather(*(infer_files() for _ in range(CALLER_COUNT))))

        return asyncio.run(run_tasks())

    def run_stream(self):
        frames = self._cycle_until_deadline(self._files)
        return self._check_results(self._client.stream(frames, self._model))

    def run_async_stream(self):
        results = self._async_client.stream(self._cycle_until_deadline(self._files), self._model)
        return asyncio.run(self._check_async_results(results))

    def run_command(self, image_count, output_format="jsonl", arguments=()):
        """Run `framelane infer`, repeating the directory to reach about `image_count` images.

        Returns the actual count, and the elapsed seconds including start-up.
        """
        repeat_count = max(round(image_count / len(self._paths)), 1)
        command = [sys.executable, "-m", "framelane", "infer", *[self._directory] * repeat_count]
        command += ["--server", self._address, "--connections", str(self._connections)]
        command += ["--format", output_format, *arguments]
        command += ["--model", self._model] if self._model else []
        with tempfile.TemporaryDirectory() as directory:
            output_path = Path(directory, "results")
            start_time = time.monotonic()
            subprocess.run([*command, "--output", output_path], check=True)
            seconds = time.monotonic() - start_time
            records = read_records(output_path, output_format)
        accepted = dict(zip(self._paths, self._accepted_classes, strict=True))
        assert all(record["classes"][0]["index"] in accepted[record["file"]] for record in records)
        return len(records), seconds

    def run_command_parquet(self, image_count):
        return self.run_command(image_count, "parquet")


def read_records(path, output_format):
    if output_format == "parquet":
        import pyarrow.parquet

        return pyarrow.parquet.read_table(path).to_pylist()
    return list(map(json.loads, path.read_text().splitlines()))


def get_children_cpu_seconds():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def main():
    rows = [name.removeprefix("run_") for name in vars(ClientBenchmark) if name.startswith("run_")]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path, help="a directory of JPEG files")
    parser.add_argument("--server", default=DEFAULT_ADDRESS)
    parser.add_argument("--model")
    parser.add_argument("--connections", type=int, default=DEFAULT_CONNECTIONS)
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--only", nargs="+", choices=rows, default=rows, metavar="ROW")
    parser.add_argument("--profile", action="store_true", help="run each row again under cProfile")
    options = parser.parse_args()

    benchmark = ClientBenchmark(
        options.directory, options.server, options.model, options.seconds, options.connections
    )
    map_rate = 1000
    print(f"{'':26}{'images/s':>10}{'thread µs':>11}{'process µs':>12}")
    for name in options.only:
        run_row = getattr(benchmark, f"run_{name}")
        if name.startswith("command"):
            cpu_before = get_children_cpu_seconds()
            count, seconds = run_row(map_rate * options.seconds)
            cpu = get_children_cpu_seconds() - cpu_before
            print(f"{name:26}{count / seconds:10.0f}{'':11}{cpu / count * 1e6:12.0f}")
            continue
        clocks = time.monotonic, time.thread_time, time.process_time
        starts = [clock() for clock in clocks]
        count = run_row()
        wall, thread, cpu = ((c() - start) / count for c, start in zip(clocks, starts, strict=True))
        print(f"{name:26}{1 / wall:10.0f}{thread * 1e6:11.0f}{cpu * 1e6:12.0f}", flush=True)
        map_rate = 1 / wall if name == "map" else map_rate
        if options.profile:
            profile = cProfile.Profile()
            print("Profile of", profile.runcall(run_row), "images:")
            pstats.Stats(profile).strip_dirs().sort_stats("tottime").print_stats(14)


if __name__ == "__main__":
    main()
