"""OpenTelemetry spans, sent over OTLP. The packages are an extra, imported only once tracing is on."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import version
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

if TYPE_CHECKING:
    from opentelemetry import trace

TRACEPARENT_KEY = "traceparent"
_TRACEPARENT = re.compile("00-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")
# For one batch. Short, so that a collector which does not answer barely delays a shutdown.
_EXPORT_SECONDS = 3

Fields = Mapping[str, str | int | float]

# Not OpenTelemetry's global tracer, with which FastAPI would trace every health check.
_tracer: "trace.Tracer | None" = None


def collector_url(text: str) -> str:
    """Checks the value of --otlp-traces-endpoint, and that the packages for it are installed."""
    url = urlsplit(text)
    if url.scheme not in ("http", "https", "grpc") or not url.hostname or not url.port or url.path.strip("/"):
        raise ValueError(f"{text!r} is not the URL of a collector's gRPC port, such as http://127.0.0.1:4317")
    try:
        version("opentelemetry-exporter-otlp-proto-grpc")
    except ImportError:
        raise ValueError("tracing needs an extra: run `pip install '.[tracing]'` in the clone") from None
    return text


@contextmanager
def exporting_spans(service: str, endpoint: str) -> Iterator[None]:
    """Turns tracing on for this process. A thread exports spans, and drops them if the collector is down."""
    from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    global _tracer
    name = os.environ.get("OTEL_SERVICE_NAME") or f"paceline-{service}"
    provider = TracerProvider(resource=Resource.create({"service.name": name}), shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint, timeout=_EXPORT_SECONDS)))
    _tracer = provider.get_tracer("paceline", version("paceline"))
    try:
        yield
    finally:
        _tracer = None
        provider.shutdown()


class Span:
    """Starts on construction. With tracing off it only forwards its parent, so the trace is not broken."""

    def __init__(self, name: str, parent: str) -> None:
        # In W3C's form, for the next service. As that standard asks, a malformed parent is ignored.
        self.traceparent = parent if _TRACEPARENT.fullmatch(parent) else ""
        self._span = None
        if _tracer:
            from opentelemetry import trace
            from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

            propagator, carrier = TraceContextTextMapPropagator(), {TRACEPARENT_KEY: self.traceparent}
            self._span = _tracer.start_span(name, propagator.extract(carrier), trace.SpanKind.SERVER)
            propagator.inject(carrier, trace.set_span_in_context(self._span))
            self.traceparent = carrier[TRACEPARENT_KEY]

    @property
    def trace_id(self) -> str:
        return self.traceparent[3:35]

    def end(self, fields: Fields, failed: bool) -> None:
        if self._span:
            from opentelemetry.trace import StatusCode

            self._span.set_attributes({f"paceline.{name}": value for name, value in fields.items()})
            if failed:
                self._span.set_status(StatusCode.ERROR)
            self._span.end()
