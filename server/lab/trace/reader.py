"""Reads an event log a line at a time, and notes any damage to the file itself."""

from collections import Counter
from collections.abc import Iterator
from typing import TextIO

import msgspec

from tercet.scheduler.events import Event, Kind
from tercet.server.telemetry.event_log import FORMAT, VERSION, EventLogError

_MAX_LINE = 1 << 16
_KEPT = 20  # This many flaws and unknown event names are kept, and the rest only counted.
_KINDS = frozenset(Kind)
# How the files that are mistaken for a log begin. A byte that is not UTF-8 is read as U+FFFD.
_OTHER_FILES = {
    "\x1f\ufffd": "it is compressed, so pipe `zcat FILE` to this command, and give - as the file",
    '[{"id":': "it is a trace file, and a log comes from `tercet serve --event-log=FILE`",
}


class _Other(msgspec.Struct):
    """Any line but an event that this release knows."""

    format: str | None = None
    version: int | None = None
    lost: int | None = None
    end: bool = False
    events: int | None = None
    event: str | None = None


_decode_event = msgspec.json.Decoder(Event).decode
_decode_other = msgspec.json.Decoder(_Other).decode


class Reader:
    """Yields each event, and None where some are missing. Raises `EventLogError`."""

    def __init__(self, file: TextIO, name: str) -> None:
        self.line = 0
        self.events = 0
        self.lost = 0
        self.ended = False
        self.unknown: Counter[str] = Counter()
        # These are signs that the file has changed since it was written.
        self.flaws: list[str] = []
        self.flaw_count = 0
        self._file = file
        self._name = name
        self._has_header = False

    def __iter__(self) -> Iterator[Event | None]:
        while text := self._file.readline(_MAX_LINE):
            self.line += 1
            try:
                event = _decode_event(text)
            except (msgspec.DecodeError, RecursionError) as error:
                if self._read_other(text, error):
                    yield None
                continue
            if not self._has_header and not self.events:
                self._flaw("there is no header, so the beginning may be missing")
                yield None
            if self.ended:
                self._flaw("an event stands after the end line")
            self.events += 1
            yield event
        if not self._has_header and not self.events:
            if self.line:
                raise self._no_log()
            raise EventLogError(f"{self._name} is empty: an event log has at least a header")

    def _read_other(self, text: str, error: Exception) -> bool:
        """Return whether the line stands for lost events."""
        for start, reason in _OTHER_FILES.items():
            if self.line == 1 and text.startswith(start):
                raise self._refusal(f"not an event log: {reason}")
        if len(text) == _MAX_LINE and not text.endswith("\n"):
            raise self._refusal(f"not an event log: the line has over {_MAX_LINE} characters")
        if text.isspace():
            return False
        try:
            other = _decode_other(text)
        except (msgspec.DecodeError, RecursionError):
            other = _Other()
        if other.format == FORMAT:
            self._read_header(other)
        elif other.lost is not None:
            self.lost += other.lost
            return True
        elif other.end:
            self._read_end(other)
        elif other.event is not None and other.event not in _KINDS:
            known = other.event in self.unknown or len(self.unknown) < _KEPT
            self.unknown[other.event if known else "..."] += 1
        elif text.endswith("\n") or self.ended:  # A crash may leave half a line, and no more.
            self._flaw(f"not an event: {error}")
        if self.flaw_count >= _KEPT and not self._has_header and not self.events:
            raise self._no_log()
        return False

    def _read_header(self, header: _Other) -> None:
        if header.version != VERSION:
            raise self._refusal(
                f"the log has format version {header.version}, and this Tercet reads version "
                f"{VERSION}: use the release that wrote it, or a later one"
            )
        if self._has_header and self.events:
            raise self._refusal("another log begins here: check each as a file of its own")
        if self._has_header:
            self._flaw("the header is repeated")
        self._has_header = True

    def _read_end(self, end: _Other) -> None:
        if self.ended:
            self._flaw("the end line is repeated")
        elif end.events not in (self.events, self.events + self.unknown.total()):
            self._flaw(f"{end.events} events were written, and {self.events} are here")
        self.ended = True

    def _flaw(self, problem: str) -> None:
        self.flaw_count += 1
        if len(self.flaws) < _KEPT:
            self.flaws.append(f"{self._name}:{self.line}: {problem}")

    def _refusal(self, problem: str) -> EventLogError:
        return EventLogError(f"{self._name}:{self.line}: {problem}")

    def _no_log(self) -> EventLogError:
        first = f"\n{self.flaws[0]}" if self.flaws else ""
        return self._refusal(f"not an event log: no header or event up to here{first}")
