"""The event log's lines, and a writer that never makes the server wait for the disk.

A log says what it lacks. Events that found the buffer full are counted in a `lost` line at their
place, and the end line comes only after everything else, so a log without one was cut.
"""

import errno
import logging
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from io import FileIO
from itertools import count
from pathlib import Path

import msgspec
import trio

from tercet.scheduler.events import Event, Kind

log = logging.getLogger("tercet")

FORMAT = "tercet-events"
VERSION = 1

_BUFFER_BYTES = 16 << 20
_WRITE_BYTES = 1 << 20
_GATHER = 0.02  # Writes are this many seconds apart, which is about what a crash loses.
_RETRY = 1  # A failed write is tried again after this many seconds.
_FINAL_TIMEOUT = 5  # At the end, a disk that takes nothing gets this many seconds.

_encode = msgspec.json.Encoder().encode


class EventLogError(Exception):
    """The log cannot be opened or read. The message names the file."""


def header_line() -> bytes:
    return _encode({"format": FORMAT, "version": VERSION}) + b"\n"


def event_line(event: Event) -> bytes:
    return _encode(event) + b"\n"


def end_line(events: int) -> bytes:
    """`events` is how many event lines stand before it."""
    return _encode({"end": True, "events": events}) + b"\n"


class _Writer:
    def __init__(self, path: Path, file: FileIO) -> None:
        self._path = path
        self._file = file
        self._buffer = bytearray(header_line())
        self._events = 0
        self._lost = 0  # This many events were lost since the last `lost` line.
        self._failing = False
        self._ending = False
        self._wake = trio.Event()
        self._scope = trio.CancelScope(shield=True)
        self._thread = trio.CapacityLimiter(1)  # Requests may have all of the shared ones.

    def record(self, event: Event) -> None:
        if self._lost or len(self._buffer) >= _BUFFER_BYTES:
            self._lost += 1
            if self._lost == 1:
                log.warning("event log %s: the disk is behind, so events are lost", self._path)
            return
        if not self._buffer:
            self._wake.set()
        if event.event is Kind.ADMITTED:
            event = msgspec.structs.replace(event, wall_time=datetime.now(UTC))
        self._buffer += event_line(event)
        self._events += 1

    def end(self) -> None:
        self._note_loss()
        self._buffer += end_line(self._events)
        self._ending = True
        self._scope.relative_deadline = _FINAL_TIMEOUT
        self._wake.set()

    async def run(self) -> None:
        with self._scope:
            while self._buffer or not self._ending:
                if not self._buffer:
                    self._wake = trio.Event()
                    await self._wake.wait()
                if not await self._write():
                    if self._ending:
                        break
                    await self._pause(_RETRY)
                elif len(self._buffer) < _WRITE_BYTES:
                    self._note_loss()
                    await self._pause(_GATHER)
        if self._buffer:
            lines = self._buffer.count(b"\n")
            log.error("event log %s is cut: its last %d lines were not written", self._path, lines)

    async def _write(self) -> bool:
        """What the disk refuses stays in the buffer, so the log goes on if space is freed."""
        try:
            written = await trio.to_thread.run_sync(
                self._file.write,
                self._buffer[:_WRITE_BYTES],
                abandon_on_cancel=True,
                limiter=self._thread,
            )
        except OSError as error:
            if not self._failing:
                log.error("event log %s cannot be written: %s", self._path, error.strerror)
            self._failing = True
            return False
        self._failing = False
        del self._buffer[:written]
        if self._ending:
            self._scope.relative_deadline = _FINAL_TIMEOUT
        return True

    async def _pause(self, seconds: float) -> None:
        if not self._ending:
            await trio.sleep(seconds)

    def _note_loss(self) -> None:
        if self._lost:
            self._buffer += _encode({"lost": self._lost}) + b"\n"
            self._lost = 0


def _open(path: Path) -> FileIO:
    """Open the log. An earlier one is renamed, so that a restart keeps the log of a crash."""
    try:
        if path.is_file() and path.stat().st_size:
            earlier = path.resolve()
            with earlier.open("rb") as file:
                if FORMAT.encode() not in file.readline(256):
                    raise EventLogError(f"{path} exists and is not an event log: name another file")
            names = (earlier.with_name(f"{earlier.name}.{number}") for number in count(1))
            kept = earlier.rename(next(name for name in names if not name.exists()))
            log.info("the earlier event log is now %s", kept)
        # Waiting for a pipe's reader would hold the event loop.
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK, 0o666)
    except OSError as error:
        why = "nothing is reading it" if error.errno == errno.ENXIO else error.strerror
        raise EventLogError(f"cannot write the event log {path}: {why}") from None
    os.set_blocking(descriptor, True)
    return FileIO(descriptor, "w")


@asynccontextmanager
async def open_event_log(path: Path) -> AsyncIterator[Callable[[Event], None]]:
    """Yield an engine's `record`. Close the engine first. Raises `EventLogError`."""
    with _open(path) as file:
        writer = _Writer(path, file)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(writer.run, name="event log")
            try:
                yield writer.record
            finally:
                writer.end()
