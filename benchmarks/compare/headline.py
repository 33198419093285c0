"""The headline comparison with a peer and the ceilings: JPEG to top 5, driven by perf_analyzer."""

import base64
import csv
import functools
import json
import math
import operator
import os
import re
import shlex
import subprocess
import time
from collections import defaultdict
from statistics import mean, median
from typing import NamedTuple

import grpc

from benchmarks.apis import OpenInference, Unary, contains_prediction
from benchmarks.compare import ceilings
from benchmarks.compare.rows import MODEL, STAGES_COLUMN, ServerProfile
from benchmarks.compare.timing import get_cpu_seconds
from benchmarks.load import get_process_tree
from framelane.commands.bench import StepResult, plot_curves
from framelane.commands.common import Reporter
from framelane_proto.inference import inference_pb2, inference_pb2_grpc
from tests.support.harness import wait_until
from tests.support.inference_calls import pack_bytes_elements

FRAMELANE, PEER = "framelane", "peer"
LOADS = {"16 x 32": (16, 32), "1 x 256": (1, 256), "1 x 1": (1, 1)}  # Request size, concurrency.
_COUNTED_LOAD = "1 x 256"
HALF_PEAK = "Half of peak"
_CURVE_CONCURRENCY = "1:13:4"  # Start, end and step, with 16 images per request.
_WARMUP_FLAG = "--warmup-request-count"
_WARMUP_INFERENCE_COUNT = 1000
_WINDOW_COUNT = 3  # perf_analyzer's minimum.
_MIN_REFERENCE_AGREEMENT = 0.98


class AnalyzerRun(NamedTuple):
    steps: list
    cpu_us: float | None  # The server's CPU time per image.


class Target(NamedTuple):
    address: str
    pid: int | None


def run_headline(session):
    options = session.options
    assert options.perf_analyzer, "--perf-analyzer or PERF_ANALYZER must be set"
    files = {path.name: path.read_bytes() for path in sorted(options.data.glob("photos/*.JPEG"))}
    elements = (base64.b64encode(pack_bytes_elements(file)).decode() for file in files.values())
    input_data = {"data": [{"IMAGE": {"b64": element}} for element in elements]}
    (session.temporary_directory / "photos.json").write_text(json.dumps(input_data))

    preload_engine = functools.partial(ceilings.preload_engine, session, options.resnet50)
    server = session.get_server(f"{MODEL}={options.resnet50}", during_startup=preload_engine)
    for hardware in re.findall(r"INFO +(.*compute capability.*)", server.log):
        session.write_line(f"{hardware}.")
    targets = {FRAMELANE: Target(server.address, server.process.pid)}
    if options.peer:
        targets[PEER] = Target(options.peer, options.peer_pid)
    expected = Unary().fetch_expected_results(server.address, list(files.values()), MODEL)
    runs, ceiling_rates, agreements = defaultdict(list), defaultdict(list), {}

    def verify_targets(phase):
        for name, target in targets.items():
            with session.isolate_failures(f"Results of {name}, {phase}", options.row_limit):
                agreements[name, phase] = _measure_agreement(session, target, files, expected)
                with_idle, with_reference = agreements[name, phase]
                # A peer's scores may differ from framelane's if its classes match the reference.
                is_exempt = name == PEER and with_reference >= _MIN_REFERENCE_AGREEMENT
                session.failed |= with_idle < 1 and not is_exempt

    def measure_load(load, name, request_size, *flags, seconds=options.seconds):
        if not session.is_row_selected(load):
            return
        with session.isolate_failures(f"{load}, {name}", options.row_limit):
            profile = ServerProfile(server, [])
            measure = _count_inferences if load == _COUNTED_LOAD else _run_perf_analyzer
            run = measure(session, targets[name], request_size, flags, seconds)
            runs[load, name].append(run)
            profile.stop_profiling()
            for step in run.steps:
                cells = f"{step.images_per_s:,.0f}", f"{step.p50_ms:.2f}, {step.p99_ms:.2f}"
                cpu = f"{run.cpu_us:.0f}" if run.cpu_us else ""
                label = f"16 x {step.load}" if load == "Curve" else load
                session.write_row(label, name, *cells, cpu, profile.cells[1] * (name == FRAMELANE))

    def measure_ceilings():
        session.cached_ceilings.clear()
        rates = {"engine": ceilings.measure_engine_rate(session, options.resnet50, options.device)}
        rates |= ceilings.measure_decoder_rates(session, (*files.values(),), options.device)
        for name, rate in rates.items():
            ceiling_rates[name].append(rate)
            session.write_row(f"Ceiling: {name}", "", f"{rate:,.0f}")

    verify_targets("before")
    columns = "Images/s", "p50, p99 (ms)", "Server CPU (µs per image)", STAGES_COLUMN
    session.start_table("Each run", "Images per request x in flight", "Server", *columns)
    for _ in range(options.repeats):
        for load, (request_size, in_flight) in LOADS.items():
            flags = "--concurrency-range", in_flight, _WARMUP_FLAG, 2 * in_flight + 30
            for name in targets:
                measure_load(load, name, request_size, *flags)
        if peak_rate := _compute_median(runs["16 x 32", FRAMELANE], "images_per_s"):
            flags = "--request-rate-range", max(1, round(peak_rate / 2 / 16)), _WARMUP_FLAG, 256
            measure_load(HALF_PEAK, FRAMELANE, 16, *flags)
        with session.isolate_failures("Ceilings", options.row_limit):
            measure_ceilings()
    for name in targets:
        flags = "--concurrency-range", _CURVE_CONCURRENCY
        measure_load("Curve", name, 16, *flags, seconds=options.seconds / 3)
    verify_targets("after")
    _write_summary(session, runs, {name: median(rates) for name, rates in ceiling_rates.items()})
    session.start_table("Agreement", "Server", "Phase", "Idle framelane", "Reference top 1")
    for key, fractions in sorted(agreements.items()):
        session.write_row(*key, *(f"{fraction:.1%}" for fraction in fractions))
    curves = {name: _build_curve(runs, name) for name in targets}
    (options.output_directory / "curves.json").write_text(json.dumps(curves))


def plot_latency(session):
    """Plot curves.json. This is a separate section so that it can run on another machine."""
    directory = session.options.output_directory
    curves = json.loads((directory / "curves.json").read_text())
    curves = {name: [StepResult(*step) for step in steps] for name, steps in curves.items()}
    plot_curves(curves, str(directory / "latency.png"), Reporter("bench"))


def _measure_agreement(session, target, files, expected):
    """Return the fractions of results that match `expected`, and the reference's top class."""
    api, results, images = OpenInference(), [], list(files.values())
    with api.open_channel(target.address, grpc) as channel:
        for start in range(0, len(images), 16):
            request = api.build_request(images[start : start + 16], MODEL)
            response = channel.unary_unary(api.path)(request, timeout=20)
            results += zip(*api.parse_top_classes(response), strict=True)
    with (session.options.data / "photos/expected.tsv").open() as file:
        rows = csv.DictReader(file, delimiter="\t")
        reference = {row["file"]: row["top5_classes"] for row in rows}
    with_idle = mean(
        contains_prediction(zip(*result, strict=True), top_class)
        for (top_class,), result in zip(expected, results, strict=True)
    )
    with_reference = mean(
        reference[name].startswith(f"{classes[0]},")
        for name, (classes, _) in zip(files, results, strict=True)
    )
    session.log_progress(f"Agreement: {with_idle:.1%} idle, {with_reference:.1%} reference")
    return with_idle, with_reference


def _start_perf_analyzer(session, target, request_size, flags):
    command = [
        *shlex.split(session.options.perf_analyzer),
        *("-m", MODEL, "-i", "grpc", "-u", target.address, "--async", "--max-threads", 32),
        *("--input-data", session.temporary_directory / "photos.json", "-b", request_size, *flags),
    ]
    # By default six threads share one connection, and therefore one front end.
    environment = os.environ | {"TRITON_CLIENT_GRPC_CHANNEL_MAX_SHARE_COUNT": "1"}
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(map(str, command), env=environment, **output)


def _count_inferences(session, target, request_size, flags, seconds):
    """Measure within perf_analyzer's first window, by the server's own count.

    Between windows it processes a copy of every request, and at this rate may never report.
    """
    processes = get_process_tree(target.pid) if target.pid else []

    def read_counters():
        return _fetch_inference_count(target.address), time.monotonic(), get_cpu_seconds(processes)

    warm_count = _fetch_inference_count(target.address) + _WARMUP_INFERENCE_COUNT
    with _start_perf_analyzer(session, target, request_size, (*flags, "-p", 60_000)) as process:
        try:
            wait_until(lambda: _fetch_inference_count(target.address) > warm_count)
            before = read_counters()
            time.sleep(seconds)
            count, elapsed, cpu_seconds = map(operator.sub, read_counters(), before)
        finally:
            process.kill()
    step = StepResult(flags[1], count / elapsed, math.nan, math.nan, math.nan, None, 0, 1)
    return AnalyzerRun([step], 1e6 * cpu_seconds / count)


def _run_perf_analyzer(session, target, request_size, flags, seconds):
    report_path = session.temporary_directory / "report.csv"
    # `-s 999` stops it from repeating windows until they are stable. Whole runs are repeated
    # instead, alternating with the peer.
    flags = *flags, "-f", report_path, "-p", round(1000 * seconds / _WINDOW_COUNT), "-s", 999
    processes = get_process_tree(target.pid) if target.pid else []
    for _ in range(2):  # perf_analyzer sometimes crashes without writing a report.
        report_path.unlink(missing_ok=True)
        count_before = _fetch_inference_count(target.address)
        cpu_before = get_cpu_seconds(processes)
        with _start_perf_analyzer(session, target, request_size, flags) as process:
            try:
                output, _ = process.communicate()
            finally:
                process.kill()
        if report_path.exists():
            cpu_seconds = get_cpu_seconds(processes) - cpu_before
            image_count = _fetch_inference_count(target.address) - count_before
            cpu_us = 1e6 * cpu_seconds / image_count if cpu_seconds and image_count else None
            rows = csv.DictReader(report_path.read_text().splitlines())
            return AnalyzerRun(sorted(map(_parse_step, rows)), cpu_us)
    raise RuntimeError(output[-300:])


def _parse_step(row):
    latencies = (int(row[f"p{percentile} latency"]) / 1000 for percentile in (50, 90, 99))
    load = int(float(row.get("Concurrency") or row["Request Rate"]))
    return StepResult(load, float(row["Inferences/Second"]), *latencies, None, 0, 1)


def _fetch_inference_count(address):
    request = inference_pb2.ModelStatisticsRequest(name=MODEL)
    with Unary().open_channel(address, grpc) as channel:
        stub = inference_pb2_grpc.GRPCInferenceServiceStub(channel)
        response = stub.ModelStatistics(request, timeout=10)
    return sum(model.inference_count for model in response.model_stats)


def _compute_median(runs, field):
    values = [getattr(run if field == "cpu_us" else run.steps[0], field) for run in runs]
    return median(values) if values and all(values) else None


def _build_curve(runs, name):
    """Return the steps of the concurrency sweep, followed by the median run at peak load."""
    peaks = sorted((run.steps[0] for run in runs["16 x 32", name]), key=lambda s: s.images_per_s)
    median_peak = [peaks[len(peaks) // 2]] if peaks else []
    return [step for run in runs["Curve", name] for step in run.steps] + median_peak


def _write_summary(session, runs, ceiling_rates):
    def compute_medians(load, field):
        return [_compute_median(runs[load, name], field) for name in (FRAMELANE, PEER)]

    peak_rate, peer_peak_rate = compute_medians("16 x 32", "images_per_s")
    min_ceiling = min(ceiling_rates.values(), default=None)
    ceiling_list = ", ".join(f"{name} {rate:,.0f}" for name, rate in ceiling_rates.items())
    half_peak_p99 = _compute_median(runs[HALF_PEAK, FRAMELANE], "p99_ms")
    columns = "Metric", "Against", "framelane", "Baseline", "Ratio", "Target", "Met"
    session.start_table(f"Headline, as medians of {session.options.repeats}", *columns)
    for metric, baseline_name, actual, baseline, sign, target in (
        ("16 x 32, images/s", PEER, peak_rate, peer_peak_rate, "≥", 3.5),
        ("16 x 32, images/s", "no server", peak_rate, session.options.no_server, "≥", 1.3),
        ("16 x 32, images/s", f"lower ceiling: {ceiling_list}", peak_rate, min_ceiling, "≥", 0.87),
        ("1 x 256, images/s", PEER, *compute_medians("1 x 256", "images_per_s"), "≥", 2.7),
        ("1 x 1, median ms", PEER, *compute_medians("1 x 1", "p50_ms"), "≤", 0.6),
        ("Half of peak, p99 ms", "a fixed limit", half_peak_p99, 10, "≤", 1),
        (
            "16 x 32, server CPU µs per image",
            PEER,
            *compute_medians("16 x 32", "cpu_us"),
            "≤",
            0.25,
        ),
    ):
        values = (f"{n:,.{2 * (n < 100)}f}" if n else "not measured" for n in (actual, baseline))
        ratio = actual / baseline if actual and baseline else None
        met = ratio and ("yes" if (ratio >= target if sign == "≥" else ratio <= target) else "no")
        comparison = f"{ratio:.2f}" if ratio else "", f"{sign} {target}", met or ""
        session.write_row(metric, baseline_name, *values, *comparison)
