"""Exports a process's spans over OTLP. It needs the tracing extra, so import it lazily."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Thread

from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import Span, Tracer
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from baton.core.kv_transfer import TransferReport

TRACE_PROPAGATOR = TraceContextTextMapPropagator()
FLUSH_S = 2.0  # a collector that is down must not hold up an exit


@contextmanager
def exporting(url: str | None, is_grpc: bool, service: str, instance: str) -> Iterator[Tracer]:
    """Yields a tracer, and flushes its spans on exit. OTEL_* variables override these names."""
    names = {"service.name": service, "service.instance.id": instance}
    resource = Resource.create(names).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(_exporter(url, is_grpc)))
    try:
        yield provider.get_tracer("baton")
    finally:
        flushing = Thread(target=provider.shutdown, daemon=True)
        flushing.start()
        flushing.join(FLUSH_S)


def set_transfer_attributes(span: Span, transfer: TransferReport) -> None:
    """Records a hand-off's transport, size and exposed time on the span."""
    span.set_attributes(
        {
            "baton.transport": transfer.transport,
            "baton.sent_tokens": transfer.sent_tokens,
            "baton.sent_bytes": transfer.sent_bytes,
            "baton.transfer_exposed_ms": transfer.exposed_ms,
        }
    )


def _exporter(url: str | None, is_grpc: bool) -> SpanExporter:
    if is_grpc:
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc

        return grpc.OTLPSpanExporter(url)
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as http

    return http.OTLPSpanExporter(url)
