"""OpenTelemetry spans: one for each request, step and child call, from admission to release."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import SpanLimits, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

import tercet
from tercet.scheduler.call import Call
from tercet.scheduler.engine import Engine
from tercet.scheduler.statistics import Cause
from tercet.server.extensions.trace_settings import TraceSettings
from tercet.server.settings.trace_config import TraceConfig

_LAST_EXPORT = 5
_propagator = TraceContextTextMapPropagator()


class Spans:
    def __init__(self, tracer: trace.Tracer, settings: TraceSettings) -> None:
        self._tracer = tracer
        self._settings = settings
        self._open: dict[Call, trace.Span] = {}

    def attach(self, engine: Engine) -> None:
        engine.set_tracer(self)

    def admitted(self, call: Call) -> None:
        request, spec = call.request, call.model.spec
        given, request.trace = request.trace, None
        if call.parent is not None:
            if call.parent not in self._open:
                return
            context = trace.set_span_in_context(self._open[call.parent])
        else:
            context = _propagator.extract(given or {}, Context())
            if not self._settings.samples(spec.name, propagated=bool(context)):
                return
        kind = trace.SpanKind.SERVER if call.parent is None else trace.SpanKind.INTERNAL
        attributes = {"model_name": spec.name, "request_id": call.shown_id}
        numbers = {"model_version": spec.version, "tercet.request": call.number}
        span = self._open[call] = self._tracer.start_span(spec.name, context, kind, attributes)
        span.set_attributes(numbers)
        request.trace = {}
        _propagator.inject(request.trace, trace.set_span_in_context(span))

    def released(self, call: Call) -> None:
        if (span := self._open.pop(call, None)) is None:
            return
        now, wall = trio.current_time(), time.time_ns()

        def at(moment: float) -> int:
            return wall - int((now - moment) * 1e9)

        cause = {"tercet.cause": str(call.cause)}
        span.set_attributes(cause)
        if call.cause is not Cause.DONE:
            span.set_status(trace.StatusCode.ERROR, str(call.cause))
        if call.cancelled_at is not None:
            span.add_event("cancelled", cause, at(call.cancelled_at))
        if call.started_at is not None and not call.model.spec.steps:
            inside, start = trace.set_span_in_context(span), at(call.started_at)
            where = {"tercet.remote": call.model.spec.remote}
            self._tracer.start_span("compute", inside, attributes=where, start_time=start).end(wall)
        span.end(wall)


@asynccontextmanager
async def open_spans(config: TraceConfig, settings: TraceSettings) -> AsyncIterator[Spans]:
    """A thread exports them from a bounded queue, so a slow collector costs only spans."""
    resource = Resource.create({"service.name": "tercet", "service.version": tercet.__version__})
    resource = resource.merge(OTELResourceDetector().detect()).merge(Resource(config.resource))
    limits = SpanLimits(max_attribute_length=1024)
    provider = TracerProvider(resource=resource, shutdown_on_exit=False, span_limits=limits)
    processor = BatchSpanProcessor(
        OTLPSpanExporter(config.url),
        max_queue_size=config.batching.get("bsp_max_queue_size"),
        schedule_delay_millis=config.batching.get("bsp_schedule_delay"),
        max_export_batch_size=config.batching.get("bsp_max_export_batch_size"),
    )
    provider.add_span_processor(processor)
    try:
        yield Spans(provider.get_tracer("tercet"), settings)
    finally:
        with trio.move_on_after(_LAST_EXPORT, shield=True):
            await trio.to_thread.run_sync(provider.shutdown, abandon_on_cancel=True)
