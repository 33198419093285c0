"""Removes the series of unloaded versions, and of models that have left the repository."""

from __future__ import annotations

from collections.abc import Set

from framelane_server.telemetry import metrics, statistics
from framelane_server.telemetry.store import MetricKey, get_process_store

# (name, None) for each model in the repository, and (name, version) for each loaded version.
ActiveModels = Set[tuple[str, int | None]]

_MODEL_LABEL_INDICES = {
    family.name: 1 + family.label_names.index("model")
    for family in metrics.FAMILIES
    if "model" in family.label_names
}


def is_retained(active: ActiveModels, key: MetricKey) -> bool:
    if key[0] in statistics.ENTRY_NAMES:
        return (key[1], int(key[2])) in active
    if index := _MODEL_LABEL_INDICES.get(key[0]):
        return not key[index] or (key[index], None) in active
    return True


def retain_series(active: ActiveModels) -> None:
    """Removes the series of all models and versions not in `active` from this process."""
    get_process_store().retain(lambda key: is_retained(active, key))
    metrics.clear_caches()
