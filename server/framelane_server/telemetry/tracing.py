"""OpenTelemetry spans. Imported only when --otlp-endpoint is set."""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Iterable

from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode, format_trace_id
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from framelane_server.common.errors import StartupError
from framelane_server.telemetry.logs import get_request_id

Headers = Iterable[tuple[str, str | bytes]]

_FLUSH_TIMEOUT_SECONDS = 2
# The statuses that OpenTelemetry's conventions count as a server's errors.
_ERRORS = {"UNKNOWN", "DEADLINE_EXCEEDED", "UNIMPLEMENTED", "INTERNAL", "UNAVAILABLE", "DATA_LOSS"}


class Tracer:
    def __init__(self, endpoint: str) -> None:
        if not re.fullmatch(r"https?://[^/@\s]+/?", endpoint):
            raise StartupError(
                "--otlp-endpoint must be the gRPC port of a collector: "
                "http://HOST:4317, or https://HOST:4317 for TLS"
            )
        # The operator's OTEL_SERVICE_NAME overrides the default name.
        defaults = Resource.create({"service.name": "framelane"})
        resource = defaults.merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint)))
        self._tracer = self._provider.get_tracer("framelane")
        self._propagator = TraceContextTextMapPropagator()

    def record_span(
        self, method: str, status: str, model: str, seconds: float, headers: Headers
    ) -> str:
        """Adds a span that ends now to the trace that `headers` names. Returns the trace's id."""
        end_ns = time.time_ns()
        attributes = {
            "rpc.method": method,
            "framelane.status": status,
            "framelane.model": model,
            "framelane.request_id": get_request_id(),
        }
        span = self._tracer.start_span(
            method,
            context=self._propagator.extract({key.lower(): value for key, value in headers}),
            kind=SpanKind.SERVER,
            attributes={key: value for key, value in attributes.items() if value},
            start_time=end_ns - int(seconds * 1e9),
        )
        if status in _ERRORS:
            span.set_status(StatusCode.ERROR, status)
        span.end(end_ns)
        return format_trace_id(span.get_span_context().trace_id)

    def flush_spans(self) -> None:
        # The SDK ignores its own timeout, and retries an unreachable collector for far longer.
        flush_thread = threading.Thread(target=self._provider.force_flush, daemon=True)
        flush_thread.start()
        flush_thread.join(_FLUSH_TIMEOUT_SECONDS)
