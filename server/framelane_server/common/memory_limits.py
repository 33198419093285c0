"""Derives the default limits from the available memory: see docs/reference/limits.md."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Collection
from typing import NamedTuple

from framelane_server.common.config import MIB, Config

log = logging.getLogger(__name__)


class _Tier(NamedTuple):
    message_mib: int
    max_pixels: int


_TIERS = (
    _Tier(1024, 200_000_000),
    _Tier(512, 200_000_000),
    _Tier(256, 110_000_000),
    _Tier(128, 60_000_000),
    _Tier(64, 51_000_000),
    _Tier(32, 25_000_000),
    _Tier(16, 13_000_000),
)
# The default number of front ends is reduced until each can accept a 50-megapixel photo.
_MIN_PREFERRED_TIER_INDEX = 4
# More front ends than this are added by default only if they lower no limit.
_BASE_FRONTEND_COUNT = 8
_MIN_PENDING_CALLS = 1024
_FRONTEND_BASE_MIB = 600
_REST_BASE_MIB = 1400  # One large JSON body being translated, and incomplete headers.
_CALL_OVERHEAD_KIB = 16
_AUTOMATIC_WINDOW_KIB = 4096
_MEMORY_TO_RING_RATIO = 32
_MIN_RING_MIB = 64
_GPU_DEVICE_MIB, _CPU_DEVICE_MIB = 5376, 2048


def derive_limits(config: Config, explicit_names: Collection[str], memory_mib: int) -> Config:
    """Lowers the fields of `config` that are not in `explicit_names` until the worst case fits."""

    def set_defaults(base: Config, **values: int) -> Config:
        defaults = {name: value for name, value in values.items() if name not in explicit_names}
        return dataclasses.replace(base, **defaults)  # type: ignore[arg-type]

    def apply_tier(base: Config, tier: _Tier) -> Config:
        base = set_defaults(base, max_request_mib=tier.message_mib, max_pixels=tier.max_pixels)
        # A request that exceeds --max-queued-mib is never admitted.
        queued_mib = min(max(tier.message_mib, base.max_request_mib), _TIERS[0].message_mib)
        return set_defaults(base, max_queued_mib=queued_mib)

    def get_memory_mib(candidate: Config) -> int:
        """Returns the memory that the server may use, with the front ends of `candidate`."""
        frontends_mib = max(1, candidate.frontends) * config.frontend_memory_mib
        return min(memory_mib, frontends_mib + devices_mib) if frontends_mib else memory_mib

    def get_spare_mib(candidate: Config) -> int:
        return get_memory_mib(candidate) - estimate_worst_case_mib(candidate)

    def fit_limits(frontend_count: int) -> tuple[int, Config]:
        """Returns the index of the first tier that fits, or of the last, and its limits."""
        base = dataclasses.replace(config, frontends=frontend_count)
        max_ring_mib = (
            base.ring_mib * max(frontend_count, _BASE_FRONTEND_COUNT) // _BASE_FRONTEND_COUNT
        )
        ring_mib = (get_memory_mib(base) - devices_mib) // _MEMORY_TO_RING_RATIO
        base = set_defaults(base, ring_mib=min(max_ring_mib, max(_MIN_RING_MIB, ring_mib)))
        candidates = list(enumerate(apply_tier(base, tier) for tier in _TIERS))
        return next((each for each in candidates if get_spare_mib(each[1]) >= 0), candidates[-1])

    max_pending_calls, frontend_count = config.max_pending_calls, config.frontends
    config = set_defaults(
        config,
        device_memory_mib=_CPU_DEVICE_MIB if config.gpu is None else _GPU_DEVICE_MIB,
        max_pending_calls=_MIN_PENDING_CALLS,
    )
    devices_mib = len(config.gpus) * config.device_memory_mib
    if "frontends" not in explicit_names:
        if config.frontend_memory_mib:
            max_count = max(1, (memory_mib - devices_mib) // config.frontend_memory_mib)
            frontend_count = min(frontend_count, max_count)
        else:
            max_tier_index = min(fit_limits(_BASE_FRONTEND_COUNT)[0], _MIN_PREFERRED_TIER_INDEX)
            while frontend_count > 1 and fit_limits(frontend_count)[0] > max_tier_index:
                frontend_count -= 1
    config = fit_limits(frontend_count)[1]
    spare_kib = 1024 * (max(0, get_spare_mib(config)) // max(1, config.frontends))
    pending_calls = _MIN_PENDING_CALLS + spare_kib // _get_call_kib(config)
    return set_defaults(config, max_pending_calls=min(pending_calls, max_pending_calls))


def estimate_worst_case_mib(config: Config) -> int:
    """Returns the memory of all processes together, with every limit reached at once."""
    frontend_mib = (
        _FRONTEND_BASE_MIB
        + 4 * config.max_queued_mib
        + 3 * config.max_request_mib
        + 20 * config.max_pixels // MIB
        + config.max_pending_calls * _get_call_kib(config) // 1024
    )
    if config.http_port is not None:
        frontend_mib += _REST_BASE_MIB + max(config.max_queued_mib, config.max_request_mib * 9 // 8)
    devices_mib = len(config.gpus) * config.device_memory_mib
    return max(1, config.frontends) * frontend_mib + config.ring_mib + devices_mib


def log_limits(config: Config, memory_mib: int) -> None:
    worst_case_mib = estimate_worst_case_mib(config)
    names = ("frontends", "max_request_mib", "max_queued_mib", "max_pixels", "max_pending_calls")
    flags = " ".join(
        f"--{name.replace('_', '-')} {getattr(config, name)}"
        for name in (*names, "ring_mib", "device_memory_mib")
    )
    log.info(
        "Limits for %d MiB of memory, with a worst case of %d MiB: %s",
        memory_mib,
        worst_case_mib,
        flags,
    )
    if worst_case_mib > memory_mib:
        log.warning(
            "The worst case exceeds the memory by %d MiB: add memory, or lower those limits",
            worst_case_mib - memory_mib,
        )


def _get_call_kib(config: Config) -> int:
    return (config.receive_window_kib or _AUTOMATIC_WINDOW_KIB) + _CALL_OVERHEAD_KIB
