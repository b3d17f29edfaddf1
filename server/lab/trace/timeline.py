"""Write a history in the Trace Event format, which Perfetto opens.

Slices on one track must nest. So each model is a "process", and each of its live requests has a
"thread" to itself, which a later request reuses. Under a request's slice stand its states.
"""

import heapq
from dataclasses import dataclass, field
from typing import BinaryIO

import msgspec

from tercet.scheduler.events import Event, Kind

_STATES = {
    Kind.QUEUED: "queued",
    Kind.REQUEUED: "requeued",
    Kind.SUBMITTED: "submitted",
    Kind.STARTED: "running",
    Kind.HELD: "held",
    Kind.ANSWERED: "stopping",
}
_LATEST = 1e9  # Seconds. Perfetto counts nanoseconds in 64 bits.


@dataclass(slots=True)
class _Model:
    pid: int
    tracks: int = 0
    free: list[int] = field(default_factory=list)


@dataclass(slots=True)
class _Track:
    model: _Model
    tid: int
    state: str | None = None


class Timeline:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._models: dict[str, _Model] = {}
        self._tracks: dict[int, _Track] = {}
        self._micros = 0
        self._separator = b""
        file.write(b'{"traceEvents":[\n')

    def feed(self, event: Event) -> None:
        self._micros = max(self._micros, round(min(max(event.time, 0), _LATEST) * 1e6))
        kind = event.event
        if (track := self._tracks.get(event.request)) is None:
            if kind is Kind.ADMITTED:
                self._admit(event)
        elif kind is Kind.RELEASED:
            self._close_track(self._tracks.pop(event.request))
        elif kind in _STATES and track.state != _STATES[Kind.ANSWERED]:
            if track.state is not None:
                self._write(track, "E")
            track.state = _STATES[kind]
            self._write(track, "B", name=track.state, args=details(event))
        else:
            self._write(track, "i", name=kind, s="t", args=details(event))
            if kind is Kind.ADOPTED:
                self._draw_arrow(event, track, "adopted")

    def skip_gap(self) -> None:
        while self._tracks:
            self._close_track(self._tracks.popitem()[1])

    def finish(self) -> None:
        """A request that was never released stays open, which Perfetto shows as such."""
        self._file.write(b"\n]}\n")

    def _admit(self, event: Event) -> None:
        if (model := self._models.get(event.model)) is None:
            model = self._models[event.model] = _Model(len(self._models) + 1)
            self._write(_Track(model, 0), "M", name="process_name", args={"name": event.model})
        if model.free:
            track = _Track(model, heapq.heappop(model.free))
        else:
            model.tracks += 1
            track = _Track(model, model.pid * 1_000_000 + model.tracks)
            self._write(track, "M", name="thread_name", args={"name": "requests"})
        name = f"{event.model} #{event.request}"
        self._write(track, "B", name=name, args={"request": event.request} | details(event))
        self._draw_arrow(event, track, "step")
        self._tracks[event.request] = track

    def _draw_arrow(self, event: Event, track: _Track, name: str) -> None:
        """Draw an arrow from the request's parent."""
        if event.parent is not None and (parent := self._tracks.get(event.parent)):
            self._write(parent, "s", name=name, id=event.request)
            self._write(track, "f", name=name, id=event.request, bp="e")

    def _close_track(self, track: _Track) -> None:
        if track.state is not None:
            self._write(track, "E")
        self._write(track, "E")
        heapq.heappush(track.model.free, track.tid)

    def _write(self, track: _Track, phase: str, **fields: object) -> None:
        fields.update(ph=phase, cat="tercet", ts=self._micros, pid=track.model.pid, tid=track.tid)
        self._file.write(self._separator + msgspec.json.encode(fields))
        self._separator = b",\n"


def details(event: Event) -> dict[str, object]:
    """Return the fields that only some events have."""
    fields: dict[str, object] = msgspec.to_builtins(event)
    for name in ("time", "event", "request", "parent", "model"):
        del fields[name]
    return fields
