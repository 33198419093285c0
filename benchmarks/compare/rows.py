"""Measures one row of a `wide` section: its throughput, its ceilings and its time by stage."""

import contextlib
import itertools
import operator
import time
from collections import Counter
from dataclasses import dataclass, replace
from importlib.util import find_spec
from statistics import median

import numpy as np
import psutil
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.apis import Rest, Unary
from benchmarks.clients import ClientBenchmark
from benchmarks.compare import ceilings
from benchmarks.compare.timing import get_cpu_seconds
from benchmarks.load import LoadConfig, LoadGenerator, get_host_memory_mib
from framelane import File, Pixels

STAGES_COLUMN = "Mean batch size; ms in queue, decode, resize, network"
COLUMNS = (
    *("Row", "Images/s", "% of ceiling", "Ceilings, lowest first", "p50, p99 (ms)"),
    *("Cores: load, front ends, device", STAGES_COLUMN, "Notes"),
)
MODEL = "resnet50"
_STAGES = ("queue", "decode", "preprocess", "inference")
_WARMUP_FRACTION = 0.3  # Of a row's measured duration.
_MAX_IN_FLIGHT_ON_CPU = 8
# A row above this fraction of its ceiling skips the transfer ceiling, which could only raise it.
_NEAR_CEILING_FRACTION = 0.8


def get_default_server(session, *flags, **settings):
    """Return a ResNet-50 server. Its fixed flags only enable shared memory and REST."""
    interface_flags = ["--allow-shared-memory", *["--http-port", 0] * bool(find_spec("aiohttp"))]
    model = f"{MODEL}={session.options.resnet50}"
    return session.get_server(model, *interface_flags, *flags, **settings)


@dataclass(frozen=True)
class Traffic:
    input_kind: str = "coco"  # A key of `BenchmarkSession.inputs`.
    request_size: int = 16
    in_flight: int = 32
    api: Unary = Unary()  # noqa: RUF009 (it is frozen)
    connections_per_process: int = 8
    model: str = MODEL

    def create_load_config(self, session):
        in_flight = self.in_flight
        if session.options.device == "cpu":
            in_flight = min(in_flight, _MAX_IN_FLIGHT_ON_CPU)
        return LoadConfig(
            self.model,
            process_count=min(session.options.processes, in_flight),
            connections_per_process=self.connections_per_process,
            images_per_request=self.request_size,
            in_flight=in_flight,
            api=self.api,
        )


class ServerProfile:
    """CPU use and stage times of a server and its clients, from construction until stopped."""

    def __init__(self, server, client_processes):
        # Without front ends, the server is a single process.
        devices = server.get_children("device") or [psutil.Process(server.process.pid)]
        self._process_groups = client_processes, server.get_children("frontend"), devices
        self._server, self._initial_metrics = server, fetch_metrics(server)
        self._initial_cpu_seconds, self.start_time = self._read_cpu_seconds(), time.monotonic()

    def stop_profiling(self):
        """Set `end_time`, and `cells`: the cores used and the stage times."""
        self.end_time = time.monotonic()
        cpu_seconds = self._read_cpu_seconds() - self._initial_cpu_seconds
        deltas = fetch_metrics(self._server)
        deltas.subtract(self._initial_metrics)

        def compute_mean(name):
            return deltas[f"framelane_{name}_sum"] / max(1, deltas[f"framelane_{name}_count"])

        stages = ", ".join(f"{1000 * compute_mean(f'{stage}_seconds'):.1f}" for stage in _STAGES)
        if pillow_seconds := compute_mean("pillow_seconds"):
            stages += f"; Pillow {1000 * pillow_seconds:.1f}"
        self.cells = (
            ", ".join(f"{cores:.1f}" for cores in cpu_seconds / (self.end_time - self.start_time)),
            f"{compute_mean('batch_size'):.0f}; {stages}",
        )

    def _read_cpu_seconds(self):
        return np.array([get_cpu_seconds(group) for group in self._process_groups])


def fetch_metrics(server):
    """Return each metric's sum over its labels."""
    totals = Counter()
    for family in text_string_to_metric_families(server.get_http("/metrics")[1]):
        for sample in family.samples:
            totals[sample.name] += sample.value
    return totals


@dataclass
class TrafficResult:
    rate: float
    latency: str  # p50 and p99, in milliseconds.
    errors: list


def run_traffic(session, server, *traffics, before_stop=lambda: None):
    """Run `traffics` concurrently. Return a `TrafficResult` for each, and the profile's cells."""
    loads, seconds = [], session.options.seconds
    for traffic in traffics:
        images, first_model = session.inputs[traffic.input_kind], traffic.model.partition(",")[0]
        expected = traffic.api.fetch_expected_results(server.address, images, first_model)
        address = server.rest_address if isinstance(traffic.api, Rest) else server.address
        loads.append(LoadGenerator(address, images, traffic.create_load_config(session), expected))
    with contextlib.ExitStack() as stack:
        for load in loads:
            ceilings.pin_load_to_other_cores(session, stack.enter_context(load), server.cores)
        time.sleep(_WARMUP_FRACTION * seconds)
        client_processes = [psutil.Process(p.pid) for load in loads for p in load.processes]
        profile = ServerProfile(server, client_processes)
        time.sleep(seconds)
        profile.stop_profiling()
        before_stop()
    results = []
    for load in loads:
        edges = np.linspace(profile.start_time, profile.end_time, session.options.repeats + 1)
        rate = median(
            itertools.starmap(load.statistics.compute_steady_rate, itertools.pairwise(edges))
        )
        _, latencies, _ = load.statistics.summarise_interval(profile.start_time, time.monotonic())
        percentiles = np.percentile(latencies, (50, 99)) if len(latencies) else ()
        has_errors = set(load.statistics.outcomes) != {"OK"}
        session.failed |= has_errors
        errors = [f"**{load.statistics.format_outcomes()}**"] if has_errors else []
        latency = ", ".join(f"{1000 * percentile:.1f}" for percentile in percentiles)
        results.append(TrafficResult(rate, latency, errors))
    return results, profile.cells


def format_cells(rate, limits, latency="", profile_cells=("", ""), notes=()):
    """Return a row's cells after its name. `limits` maps each ceiling's name to its rate."""
    limit_list = ", ".join(f"{name} {limits[name]:,.0f}" for name in sorted(limits, key=limits.get))
    fraction = f"{rate / min_limit:.0%}" if (min_limit := min(limits.values())) else ""
    return f"{rate:,.0f}", fraction, limit_list, latency, *profile_cells, "; ".join(notes)


def measure_device_limits(session, server, input_kind, location=None):
    """Return the ceilings of the engine, and of the decoder or copy that feeds it `input_kind`."""
    images = session.inputs[input_kind]
    first_image, location = images[0], location or session.options.resnet50
    region_count = len(getattr(first_image, "regions", None) or ()) or 1
    engine_rate = ceilings.measure_engine_rate(session, location, server.device)
    limits = {"engine": engine_rate / region_count}
    if isinstance(first_image, (bytes, File)):
        files = tuple(image.source if isinstance(image, File) else image for image in images)
        limits |= ceilings.measure_decoder_rates(session, files, server.device)
    elif isinstance(first_image, (np.ndarray, Pixels)) and server.device == "cuda":
        bandwidth = ceilings.measure_copy_bandwidth(session)
        limits["copy to the GPU"] = bandwidth / first_image.data.nbytes
    return limits


def measure_transfer_limit(session, server, traffic, process_count=None, tls_identity=None):
    """Return the ceiling of the transport, with one receiver for each front end of `server`."""
    config = replace(traffic, model=MODEL).create_load_config(session)
    config = replace(config, process_count=process_count or config.process_count)
    receiver_count = len(server.get_children("frontend")) or 1
    rate = _measure_transfer_rate(
        session, traffic.input_kind, config, receiver_count, tuple(server.cores), tls_identity
    )
    return {"bare HTTP" if isinstance(traffic.api, Rest) else "bare gRPC": rate}


@ceilings.cache_measurement
def _measure_transfer_rate(session, input_kind, *args):
    return ceilings.measure_transfer_rate(session, session.inputs[input_kind], *args)


def measure_load_row(
    session,
    traffic,
    server=None,
    location=None,
    tls_identity=None,
    limits=None,
    report_memory=False,
):
    """Return the cells of a row that runs `traffic`. `limits` overrides the device's ceilings."""
    server, notes = server or get_default_server(session), []

    def add_memory_notes():
        if not report_memory:
            return
        notes.append(f"host {get_host_memory_mib(server.process.pid):,.0f} MiB")
        if used_bytes := fetch_metrics(server)["framelane_gpu_memory_used_bytes"]:
            notes.append(f"GPU total {used_bytes / 2**20:,.0f} MiB")
        notes.append(f"started in {server.startup_seconds:.1f} s")

    (result,), profile_cells = run_traffic(session, server, traffic, before_stop=add_memory_notes)
    limits = limits or measure_device_limits(session, server, traffic.input_kind, location)
    if result.rate < _NEAR_CEILING_FRACTION * min(limits.values()):
        limits |= measure_transfer_limit(session, server, traffic, tls_identity=tls_identity)
    return format_cells(result.rate, limits, result.latency, profile_cells, result.errors + notes)


def measure_client_row(session, row_name):
    """Return the cells of a row of benchmarks/clients.py. Its transfer ceiling has one sender."""
    server, options = get_default_server(session), session.options
    limits = measure_device_limits(session, server, "coco")
    limits |= measure_transfer_limit(session, server, Traffic(), process_count=1)
    benchmark = ClientBenchmark(options.data / "coco", server.address, MODEL, options.seconds)
    run_row, seconds = getattr(benchmark, f"run_{row_name}"), None
    image_count = round(min(limits.values()) * options.seconds)
    if row_name == "infer_one_64_threads":
        limits = {"`Client.map`": benchmark.run_map() / options.seconds}
    elif row_name == "command_parquet":
        limits = {"JSON Lines": operator.truediv(*benchmark.run_command(image_count))}
    profile, notes = ServerProfile(server, [psutil.Process()]), []
    if row_name.startswith("command"):
        image_count, seconds = run_row(image_count)
        notes.append(f"{image_count:,} files, including start-up")
    else:
        image_count = run_row()
    profile.stop_profiling()
    rate = image_count / (seconds or profile.end_time - profile.start_time)
    return format_cells(rate, limits, "", profile.cells, notes)
