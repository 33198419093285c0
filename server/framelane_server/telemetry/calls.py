"""Records each finished call, of any API, as a counter increment, a log line and a span."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from framelane_server.common.errors import StartupError
from framelane_server.telemetry import metrics

if TYPE_CHECKING:
    from framelane_server.telemetry.tracing import Headers, Tracer

log = logging.getLogger(__name__)

_tracer: Tracer | None = None


def start_tracing(endpoint: str | None) -> None:
    global _tracer
    if not endpoint:
        return
    try:
        from framelane_server.telemetry.tracing import Tracer
    except ModuleNotFoundError as error:
        raise StartupError(
            "--otlp-endpoint needs the `tracing` extra: pip install '.[tracing]' in a clone"
        ) from error
    _tracer = Tracer(endpoint)


def stop_tracing() -> None:
    """Exports the buffered spans. Blocks for up to two seconds."""
    if _tracer:
        _tracer.flush_spans()


def record_call(
    method: str, status: str, model: str, start: float, get_headers: Callable[[], Headers | None]
) -> None:
    """`model` is a served model's name, or empty. `start` is a `time.perf_counter` value."""
    metrics.REQUESTS.labels(method, status, model).inc()
    if not (_tracer or log.isEnabledFor(logging.DEBUG)):
        return
    seconds, trace_id = time.perf_counter() - start, ""
    if _tracer:
        trace_id = _tracer.record_span(method, status, model, seconds, get_headers() or ())
    fields = {
        "method": method,
        "model": model,
        "status": status,
        "seconds": round(seconds, 6),
        "trace_id": trace_id,
    }
    subject = f"{method} {model}".rstrip()
    log.debug("%s: %s in %.1f ms", subject, status, 1000 * seconds, extra={"fields": fields})
