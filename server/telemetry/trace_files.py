"""Traces in Triton's JSON files. While tracing is off, the engine does not call this at all."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Protocol

import msgspec
import trio

from tercet.scheduler.call import Call
from tercet.scheduler.engine import Engine
from tercet.server.extensions.trace_settings import TraceSettings
from tercet.server.telemetry.trace_writer import TraceWriter

_MAX_HELD = 4 << 20  # A group of this many bytes is written, even if its file was to hold more.


class TraceExporter(Protocol):
    """Sends traces to files, or to OpenTelemetry."""

    def attach(self, engine: Engine) -> None:
        """From now on, be the engine's tracer whenever there is something to trace."""


@dataclass(slots=True)
class _Group:
    """The traces that were sampled under one set of settings, until they go to a file."""

    frequency: int
    counted: bool  # `trace_count` limits them.
    exhausted: bool = False  # The count has run out.
    replaced: bool = False  # The settings have changed.
    running: int = 0
    traces: int = 0
    text: bytearray = field(default_factory=bytearray)


@dataclass(slots=True)
class _Trace:
    """A client's request, with its steps and child calls."""

    group: _Group
    running: int = 0
    records: list[object] = field(default_factory=list)


class TraceFiles:
    _engine: Engine

    def __init__(self, settings: TraceSettings, writer: TraceWriter) -> None:
        self._settings = settings
        self._writer = writer
        self._groups: dict[str, _Group] = {}  # The key is a model, or "" for those with none.
        self._open: dict[Call, _Trace] = {}
        self._is_on = False

    def attach(self, engine: Engine) -> None:
        self._engine = engine
        self._settings.on_change = self._changed
        self._changed("")

    def admitted(self, call: Call) -> None:
        if call.parent is not None:
            trace = self._open.get(call.parent)
        else:
            trace = self._sample(call.model.spec.name)
        if trace is not None:
            trace.running += 1
            self._open[call] = trace

    def released(self, call: Call) -> None:
        if (trace := self._open.pop(call, None)) is None:
            return
        trace.records += _records(call)
        trace.running -= 1
        if not trace.running:
            self._collect(trace)
            self._switch()

    def close_groups(self, model: str = "") -> None:
        """Write what is held for one model, or for all."""
        for key in [model] if model else list(self._groups):
            if (group := self._groups.pop(key, None)) is not None:
                group.replaced = True
                self._write(group, numbered=group.frequency > 0)

    def _changed(self, model: str) -> None:
        self.close_groups(model)
        self._is_on = self._settings.is_on
        self._switch()

    def _switch(self) -> None:
        self._engine.set_tracer(self if self._is_on or self._open else None)

    def _sample(self, model: str) -> _Trace | None:
        settings = self._settings
        if not settings.samples(model, propagated=False):
            return None
        key, count = settings.owner(model), settings.get(model, "trace_count")
        if key not in self._groups:
            self._groups[key] = _Group(settings.get(model, "log_frequency"), counted=count >= 0)
        group = self._groups[key]
        group.running += 1
        if count == 0:
            self._is_on = settings.is_on
            for name, each in self._groups.items():  # Several groups may draw on one count.
                each.exhausted = settings.get(name, "trace_count") == 0
                if each.exhausted and not each.running:
                    self._write(each, numbered=True)
        return _Trace(group)

    def _collect(self, trace: _Trace) -> None:
        group = trace.group
        group.text += b"," + msgspec.json.encode(trace.records)[1:-1]
        group.traces += 1
        group.running -= 1
        if not (group.frequency or group.counted):
            self._write(group, numbered=False)
        elif (
            group.traces == group.frequency
            or len(group.text) >= _MAX_HELD
            or (group.exhausted and not group.running)
        ):
            self._write(group, numbered=True)
        elif group.replaced and not group.running:
            self._write(group, numbered=group.frequency > 0)

    def _write(self, group: _Group, *, numbered: bool) -> None:
        if group.traces:
            self._writer.write(bytes(group.text[1:]), numbered=numbered)
            group.traces, group.text = 0, bytearray()


def _records(call: Call) -> list[object]:
    """Describe a call at its release. As in Triton, times are on the monotonic clock."""
    spec, now, now_ns = call.model.spec, trio.current_time(), time.monotonic_ns()
    head: dict[str, object] = {
        "id": call.number,
        "model_name": spec.name,
        "model_version": spec.version,
    }
    if call.shown_id:
        head["request_id"] = call.shown_id
    if call.parent is not None:
        head["parent_id"] = call.parent.number
    head["wall_time"] = datetime.now(UTC) - timedelta(seconds=now - call.admitted_at)
    head["cause"] = call.cause
    moments = {"REQUEST_START": call.admitted_at, "QUEUE_START": call.admitted_at}
    if call.started_at is not None and not spec.steps:
        moments |= dict.fromkeys(("COMPUTE_START", "COMPUTE_INPUT_END"), call.started_at)
        moments |= dict.fromkeys(("COMPUTE_OUTPUT_START", "COMPUTE_END"), now)
    if call.parent is None:
        moments["INFER_RESPONSE_COMPLETE"] = call.cancelled_at or now
    moments["REQUEST_END"] = now
    stamps = ({"name": name, "ns": now_ns - int((now - at) * 1e9)} for name, at in moments.items())
    return [head, *({"id": call.number, "timestamps": [stamp]} for stamp in stamps)]


@asynccontextmanager
async def open_trace_files(settings: TraceSettings) -> AsyncIterator[TraceFiles]:
    """Close the engine first, so that every trace has ended."""
    writer = TraceWriter(settings)
    files = TraceFiles(settings, writer)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(writer.run, name="trace files")
        try:
            yield files
        finally:
            files.close_groups()
            writer.end()
