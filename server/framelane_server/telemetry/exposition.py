"""Renders the body of `/metrics` in the Prometheus text format."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from operator import attrgetter
from types import SimpleNamespace

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.utils import floatToGoString

from framelane_server.telemetry import metrics, statistics
from framelane_server.telemetry.aggregator import MetricAggregator
from framelane_server.telemetry.nvml import GPU_IN_USE_KEY, GpuReadings, NvmlReader
from framelane_server.telemetry.store import Gauge, Histogram, MetricValues

_GPU_GAUGES = {
    "utilisation": ("framelane_gpu_busy_ratio", "Fraction of the time in which any kernel ran."),
    "decoder": ("framelane_gpu_decoder_busy_ratio", "Utilisation of the GPU's video decoders."),
    "memory_used": ("framelane_gpu_memory_used_bytes", "GPU memory that any process uses."),
    "memory_total": ("framelane_gpu_memory_total_bytes", "Total GPU memory."),
    "power": ("framelane_gpu_power_watts", "GPU power draw."),
}
# Name after `nv_inference_`, type, help text, and attribute of `VersionStatistics`.
_TRITON_COUNTS = (
    ("request_success", "counter", "Requests that succeeded.", "success.event_count"),
    ("count", "counter", "Images, regions or rows that were run.", "inference_count"),
    ("exec_count", "counter", "Batches that were run.", "execution_count"),
    ("pending_request_count", "gauge", "Frames queued.", "queued_frame_count"),
)
_TRITON_DURATIONS = ("request", "queue", "compute_input", "compute_infer", "compute_output")
_TRITON_GPU_METRICS = {
    "utilisation": ("nv_gpu_utilization", "gauge", "GPU utilisation, from 0 to 1."),
    "memory_used": ("nv_gpu_memory_used_bytes", "gauge", "GPU memory in use."),
    "memory_total": ("nv_gpu_memory_total_bytes", "gauge", "Total GPU memory."),
    "power": ("nv_gpu_power_usage", "gauge", "GPU power draw, in watts."),
    "power_limit": ("nv_gpu_power_limit", "gauge", "The GPU's power limit, in watts."),
    "energy": ("nv_energy_consumption", "counter", "Joules since the GPU's driver was loaded."),
}


class PrometheusExporter:
    def __init__(self, aggregator: MetricAggregator, include_triton_metrics: bool) -> None:
        self._aggregator = aggregator
        self._include_triton_metrics = include_triton_metrics
        self._nvml = NvmlReader()

    def render_metrics(self, is_ready: bool) -> bytes:
        totals = self._aggregator.read_totals()
        readings = self._nvml.read_metrics([key[1] for key in totals if key[0] == GPU_IN_USE_KEY])
        families = _collect_families(totals, readings, is_ready)
        body = generate_latest(SimpleNamespace(collect=lambda: families))
        if self._include_triton_metrics:
            body += "".join(_format_triton_metrics(totals, readings)).encode()
        return body


def _collect_families(
    totals: MetricValues, readings: GpuReadings, is_ready: bool
) -> Iterator[Metric]:
    yield GaugeMetricFamily("framelane_ready", "1 if /readyz returns 200.", is_ready)
    series_by_name = defaultdict(list)
    for (name, *labels), values in sorted(totals.items()):
        series_by_name[name].append((labels, values))
    for family in metrics.FAMILIES:
        if isinstance(family, Histogram):
            histogram = HistogramMetricFamily(family.name, family.help, labels=family.label_names)
            bounds = [*map(floatToGoString, family.bounds), "+Inf"]
            for labels, (*counts, total) in series_by_name[family.name]:
                buckets = list(zip(bounds, itertools.accumulate(counts), strict=True))
                histogram.add_metric(labels, buckets, total)
            yield histogram
        else:
            family_type = GaugeMetricFamily if isinstance(family, Gauge) else CounterMetricFamily
            scalar = family_type(family.name, family.help, labels=family.label_names)
            for labels, (value,) in series_by_name[family.name]:
                scalar.add_metric(labels, value)
            yield scalar
    for quantity, (name, help_text) in _GPU_GAUGES.items():
        gauge = GaugeMetricFamily(name, help_text, labels=["gpu_uuid"])
        for uuid, value in readings.get(quantity, {}).items():
            gauge.add_metric([uuid], value)
        yield gauge


def _format_triton_metrics(totals: MetricValues, readings: GpuReadings) -> Iterator[str]:
    """Yields Triton's metrics, under its exact names.

    prometheus_client cannot write them: it appends `_total` to a counter's name, and formats large
    values with an exponent, which perf_analyzer does not parse.
    """
    versions = [  # A model name contains no character that needs escaping.
        (f'model="{name}",version="{version}"', stats)
        for (name, version), stats in sorted(statistics.compute_statistics(totals).items())
    ]
    for name, kind, help_text, attribute in _TRITON_COUNTS:
        samples = [(labels, attrgetter(attribute)(stats)) for labels, stats in versions]
        yield _format_family(f"nv_inference_{name}", kind, help_text, samples)
    samples = [
        (f'{labels},reason="{reason}"', count)
        for labels, stats in versions
        for reason, count in stats.failures.items()
    ]
    yield _format_family("nv_inference_request_failure", "counter", "Failed requests.", samples)
    for name in _TRITON_DURATIONS:
        attribute = "success" if name == "request" else name
        samples = [(labels, getattr(stats, attribute).ns // 1000) for labels, stats in versions]
        help_text = f"Microseconds of {name} time, summed over requests."
        yield _format_family(f"nv_inference_{name}_duration_us", "counter", help_text, samples)
    for quantity, value_by_uuid in readings.items():
        if quantity in _TRITON_GPU_METRICS:
            samples = [(f'gpu_uuid="{uuid}"', value) for uuid, value in value_by_uuid.items()]
            yield _format_family(*_TRITON_GPU_METRICS[quantity], samples)


def _format_family(name: str, kind: str, text: str, samples: Iterable[tuple[str, float]]) -> str:
    lines = "".join(f"{name}{{{labels}}} {value}\n" for labels, value in samples)
    return f"# HELP {name} {text}\n# TYPE {name} {kind}\n{lines}"
