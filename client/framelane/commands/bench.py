"""`framelane bench`: measures a running server at several load levels, with the user's images."""

from __future__ import annotations

import itertools
import json
import os
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from framelane.commands.common import (
    Reporter,
    UsageError,
    build_request_options,
    create_client,
)
from framelane.commands.file_search import FileSearch
from framelane.commands.options import (
    MAX_SECONDS,
    add_connection_options,
    add_request_options,
)
from framelane.flags import Parser, create_float_parser, create_integer_parser

if TYPE_CHECKING:
    from framelane.commands.load_generator import LoadStatistics

# Each worker process keeps all its requests in memory.
_MAX_TOTAL_IMAGE_BYTES = 128 * 2**20
# The GIL limits a process to little more than one core, and adds latency well before that.
_SATURATED_CPU_CORES = 0.8
_PERCENTILES = (50, 90, 99, 100)
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


class StepResult(NamedTuple):
    """One output row. The names of the fields after `load` are the column names."""

    load: int  # Requests in flight, or images per second.
    images_per_s: float
    p50_ms: float | None
    p90_ms: float | None
    p99_ms: float | None
    max_ms: float | None
    errors: int
    processes: int


def create_parser() -> Parser:
    parser = Parser(
        prog="framelane bench", description="Measure a running server's throughput and latency."
    )
    add_request_options(parser)
    group = parser.add_argument_group("load")
    mode = group.add_mutually_exclusive_group()
    mode.add_argument(
        "--concurrency",
        type=_create_list_parser(65_536),
        default=[1, 4, 16, 64, 256],
        metavar="N,...",
        help="closed loop: number of requests in flight at each step (default: 1,4,16,64,256)",
    )
    mode.add_argument(
        "--rate",
        type=_create_list_parser(1_000_000),
        metavar="N,...",
        help="open loop: images per second at each step, evenly spaced; latency is measured from "
        "the scheduled send time (default: closed loop)",
    )
    group.add_argument(
        "--batch",
        type=create_integer_parser(1, 4096),
        default=1,
        metavar="N",
        help="images per request (default: 1)",
    )
    for flag, minimum, default, description in (
        ("--seconds", 0.1, 3, "measured duration of each step"),
        ("--warm-up-seconds", 0, 1, "unmeasured warm-up before each step"),
        ("--timeout", 0.001, 30, "timeout for each request"),
    ):
        group.add_argument(
            flag,
            type=create_float_parser(minimum, MAX_SECONDS),
            default=default,
            metavar="SECONDS",
            help=f"{description} (default: {default})",
        )
    group.add_argument(
        "--processes",
        type=create_integer_parser(1, 256),
        metavar="N",
        help="number of load generator processes "
        "(default: 1, doubled while they are CPU-bound, up to half the cores)",
    )
    add_option = parser.add_argument_group("output").add_argument
    add_option(
        "--format",
        choices=("table", "jsonl", "csv"),
        default="table",
        help="output format: an aligned table, JSON Lines or CSV (default: table)",
    )
    add_option(
        "--plot",
        metavar="FILE",
        help="plot latency against throughput to a .png, .svg or .pdf file; "
        "requires the plot extra (default: none)",
    )
    add_connection_options(parser, 16)
    return parser


def _create_list_parser(maximum: int) -> Callable[[str], list[int]]:
    parse_integer = create_integer_parser(1, maximum)
    return lambda text: [parse_integer(item.strip()) for item in text.split(",")]


def run_command(options: Namespace, reporter: Reporter) -> None:
    from framelane.commands.load_generator import WorkerConfig, run_workers, split_load

    if options.plot:
        _validate_plot_path(Path(options.plot))
    client, security = create_client(options, retry_seconds=0)
    with client:
        paths = [path for path, _ in FileSearch(options.files, reporter)]
        requests = _serialize_requests(paths, options, reporter)
        if not requests:
            return
        # Report a missing server or model once, instead of once per request.
        client.infer(
            paths[:1], options.model, timeout=options.timeout, **build_request_options(options)
        )
    config = WorkerConfig(
        address=options.server,
        security=security,
        connection_count=options.connections,
        requests=requests,
        images_per_request=options.batch,
        timeout=options.timeout,
        warm_up_seconds=options.warm_up_seconds,
        measured_seconds=options.seconds,
    )
    columns = ("rate" if options.rate else "concurrency", *StepResult._fields[1:])
    if options.format != "jsonl":
        _print_row(options.format, columns, columns)
    steps: list[StepResult] = []
    process_count = options.processes or 1
    max_process_count = options.processes or max((os.cpu_count() or 1) // 2, 1)
    for load in options.rate or options.concurrency:
        while True:
            configs = split_load(config, load, process_count, is_rate=bool(options.rate))
            statistics = run_workers(configs)
            is_saturated = max(worker.cpu_cores for worker in statistics) > _SATURATED_CPU_CORES
            can_add_processes = len(configs) == process_count < max_process_count
            if not (is_saturated and can_add_processes):
                break
            process_count = min(2 * process_count, max_process_count)
        steps.append(_summarise_step(load, statistics, options.seconds))
        _print_row(options.format, columns, steps[-1])
        if is_saturated:
            reporter.log_message(
                "the load generator was CPU-bound and may have been the bottleneck; see --processes"
            )
        errors = sum((worker.errors for worker in statistics), Counter[str]())
        for reason, image_count in errors.most_common(3):
            reporter.log_error(f"{image_count} images failed: {reason}")
        if not errors and steps[-1].p50_ms is None:
            reporter.log_error(
                f"no request was sent and completed in {options.seconds} s; increase --seconds"
            )
    if options.plot:
        plot_curves({"": steps}, options.plot, reporter)


def _serialize_requests(
    paths: Sequence[str], options: Namespace, reporter: Reporter
) -> list[bytes]:
    """Return InferRequests of `options.batch` images each. The last one wraps around."""
    from framelane.base_client import build_request_fields
    from framelane.encoding import encode_image_field
    from framelane_proto.v1 import vision_pb2 as pb

    images: list[bytes] = []
    total_bytes = 0
    for path in paths:
        if total_bytes > _MAX_TOTAL_IMAGE_BYTES:
            reporter.log_message(f"using the first {len(images)} of {len(paths)} images")
            break
        parts = encode_image_field(path, pb.InferRequest.IMAGES_FIELD_NUMBER)
        if isinstance(parts, pb.Result):
            reporter.log_error(parts.error.message)
        else:
            images.append(b"".join(parts))
            total_bytes += len(images[-1])
    header = pb.InferRequest(
        **build_request_fields(options.model, **build_request_options(options))
    )
    image_cycle = itertools.cycle(images)
    return [
        b"".join([header.SerializeToString(), *itertools.islice(image_cycle, options.batch)])
        for _ in range(0, len(images), options.batch)
    ]


def _summarise_step(load: int, statistics: Sequence[LoadStatistics], seconds: float) -> StepResult:
    import numpy as np

    latencies_ms = 1000 * np.concatenate([worker.latencies for worker in statistics])
    p50, p90, p99, maximum = (
        np.percentile(latencies_ms, _PERCENTILES, method="higher").round(2).tolist()
        if len(latencies_ms)
        else [None] * len(_PERCENTILES)
    )
    throughput = round(sum(worker.image_count for worker in statistics) / seconds, 1)
    error_count = sum(worker.errors.total() for worker in statistics)
    return StepResult(load, throughput, p50, p90, p99, maximum, error_count, len(statistics))


def _print_row(output_format: str, columns: Sequence[str], row: Sequence[Any]) -> None:
    if output_format == "jsonl":
        line = json.dumps(dict(zip(columns, row, strict=True)))
    elif output_format == "csv":
        line = ",".join("" if cell is None else str(cell) for cell in row)
    else:
        cells = (
            "-" if cell is None else f"{cell:.2f}" if isinstance(cell, float) else str(cell)
            for cell in row
        )
        line = "  ".join(map(str.rjust, cells, (max(len(name), 8) for name in columns))).upper()
    print(line, flush=True)


def _validate_plot_path(path: Path) -> None:
    """Raise UsageError before the slow measurements if the plot could not be written."""
    if not find_spec("matplotlib"):
        raise UsageError("--plot requires matplotlib: in a clone, pip install '.[plot]'")
    if path.suffix.lower() not in _PLOT_SUFFIXES:
        raise UsageError(f"--plot must end in one of {', '.join(_PLOT_SUFFIXES)}, got {path}")
    if not path.parent.is_dir():
        raise UsageError(f"--plot: {path.parent} is not a directory")


def plot_curves(curves: Mapping[str, Sequence[StepResult]], path: str, reporter: Reporter) -> None:
    """Plot latency against throughput, with one colour for each named curve."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    for colour_index, (curve_name, all_steps) in enumerate(curves.items()):
        steps = sorted(step for step in all_steps if step.p50_ms is not None)
        throughputs = [step.images_per_s for step in steps]
        for percentile, line_style in (("p99", ":"), ("p90", "--"), ("p50", "-")):
            latencies = [getattr(step, f"{percentile}_ms") for step in steps]
            label = f"{curve_name} {percentile}".strip()
            axes.plot(throughputs, latencies, f"C{colour_index}o{line_style}", label=label)
        for step in steps:
            point = step.images_per_s, step.p99_ms or 0
            axes.annotate(str(step.load), point, (-4, 6), textcoords="offset points", ha="right")
    axes.set(xlabel="Throughput (images/s)", ylabel="Request latency (ms)", xlim=0)
    axes.set_yscale("log" if axes.texts else "linear")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.3, which="both")
    axes.legend()
    try:
        figure.savefig(path, dpi=150)
    except OSError as error:
        reporter.log_error(f"cannot write {path}: {error.strerror}")
