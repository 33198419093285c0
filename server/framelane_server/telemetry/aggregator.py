"""Sums the metrics of all processes in the supervisor, including processes that have exited."""

from __future__ import annotations

import operator
import os
import threading

from framelane_server.telemetry import metrics, retention, statistics
from framelane_server.telemetry.store import Gauge, MetricStore, MetricValues, get_process_store

_GAUGE_NAMES = {family.name for family in metrics.FAMILIES if isinstance(family, Gauge)}
_GAUGE_NAMES.add(statistics.QUEUED_FRAMES_KEY)


class MetricAggregator:
    """Thread-safe. No method waits for another process."""

    def __init__(self) -> None:
        self._stores = {get_process_store().fd: get_process_store()}
        self._exited_totals: MetricValues = {}
        self._lock = threading.Lock()
        for role in ("device", "frontend"):
            metrics.RESTARTS.labels(role)  # Prometheus detects an increase only after a sample.

    def add_process(self) -> int:
        """Creates a worker's store. Returns its file descriptor, for `get_process_store`."""
        store = MetricStore()
        with self._lock:
            self._stores[store.fd] = store
        return store.fd

    def remove_process(self, fd: int) -> None:
        """Keeps an exited worker's counters and histograms, drops its gauges and closes `fd`."""
        with self._lock:
            values = self._stores.pop(fd).read_values()
            counts = {key: values[key] for key in values if key[0] not in _GAUGE_NAMES}
            _accumulate_values(self._exited_totals, counts)
        os.close(fd)

    def retain(self, active: retention.ActiveModels) -> None:
        """Removes inactive models' series from this process and from exited workers' totals."""
        retention.retain_series(active)
        with self._lock:
            for key in list(self._exited_totals):
                if not retention.is_retained(active, key):
                    del self._exited_totals[key]

    def read_totals(self) -> MetricValues:
        with self._lock:
            totals = dict(self._exited_totals)
            for store in self._stores.values():
                _accumulate_values(totals, store.read_values())
        return totals

    def get_statistics(self) -> dict[tuple[str, int], statistics.VersionStatistics]:
        """Returns the statistics of each loaded version, by model name and version."""
        return statistics.compute_statistics(self.read_totals())


def _accumulate_values(totals: MetricValues, addends: MetricValues) -> None:
    for key, values in addends.items():
        combine = max if key[0] == statistics.LAST_RESPONSE_KEY else operator.add
        totals[key] = list(map(combine, totals[key], values)) if key in totals else values
