"""A process that copies pipes to their destinations, and always reads, so that no writer waits.

What a destination does not take is held, up to a limit. Past that, whole lines are dropped and
counted. The process ends when every writer has gone and all that it holds has been written.
"""

import os
import select
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

MAX_HELD = 16 << 20
_CHUNK = 1 << 20


class Backlog:
    """The output that waits for one destination."""

    def __init__(self, notice: Callable[[int], bytes], limit: int = MAX_HELD) -> None:
        self._notice = notice
        self._limit = limit
        self._chunks: deque[bytearray] = deque()
        self._size = 0
        self._dropped = 0  # This counts the lines since the last notice.
        self._skipping = False  # The rest of a dropped line is still to come.
        self._line_is_open = False

    def put(self, data: bytes) -> None:
        if self._skipping:
            _, newline, data = data.partition(b"\n")
            self._skipping = not newline
        if not data:
            return
        if not self._dropped and self._size + len(data) <= self._limit:
            self._keep(data)
            return
        if self._line_is_open and not self._dropped and (end := data.find(b"\n") + 1):
            self._keep(data[:end])
            data = data[end:]
        self._skipping = bool(data) and not data.endswith(b"\n")
        self._dropped += data.count(b"\n") + self._skipping

    def take(self) -> bytearray | None:
        if self._dropped and self._size <= self._limit // 2:
            self._keep(b"\n" * self._line_is_open + self._notice(self._dropped))
            self._dropped = 0
        if not self._chunks:
            return None
        self._size -= len(self._chunks[0])
        return self._chunks.popleft()

    def _keep(self, data: bytes) -> None:
        if not self._chunks or len(self._chunks[-1]) >= self._limit // 256:
            self._chunks.append(bytearray())
        self._chunks[-1] += data
        self._size += len(data)
        self._line_is_open = not data.endswith(b"\n")


class _Relay:
    def __init__(self, source: int, destination: int, backlog: Backlog) -> None:
        self._source = source
        self._destination = destination
        self._backlog = backlog
        self._changed = threading.Condition()
        self._ended = False

    def read(self) -> None:
        with suppress(OSError):  # A pseudo-terminal ends with an error.
            while data := os.read(self._source, _CHUNK):
                with self._changed:
                    self._backlog.put(data)
                    self._changed.notify()
        with self._changed:
            self._ended = True
            self._changed.notify()

    def write(self) -> None:
        while data := self._next():
            with suppress(OSError):  # The reader has gone, which must not harm the writers.
                while data:
                    try:
                        del data[: os.write(self._destination, data)]
                    except BlockingIOError:
                        poller = select.poll()
                        poller.register(self._destination, select.POLLOUT)
                        poller.poll()

    def _next(self) -> bytearray | None:
        with self._changed:
            while (data := self._backlog.take()) is None and not self._ended:
                self._changed.wait()
        return data


def main(log_format: str, *descriptors: str) -> None:
    """Relay each stream. `descriptors` has a source and then its destination, for each."""

    def notice(lines: int) -> bytes:
        # This is imported late, since few relays ever need the memory that it takes.
        from tercet.model_repo.logging.logs import format_warning

        message = f"{lines} lines were dropped here, because the output was not being read"
        return f"{format_warning(message, log_format)}\n".encode()

    if os.fork():  # As nobody's child, it can outlive the writers and needs no reaping.
        os._exit(0)
    for source, destination in zip(descriptors[::2], descriptors[1::2], strict=True):
        relay = _Relay(int(source), int(destination), Backlog(notice))
        threading.Thread(target=relay.read).start()
        threading.Thread(target=relay.write).start()


if __name__ == "__main__":
    main(*sys.argv[1:])
