"""Make `breakpoint()` and `pdb.set_trace()` in a model open a debugger in the server's terminal."""

import dis
import fcntl
import io
import os
import pdb
import select
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

from tercet.model_repo.host.backend import log

_HOSTS_OWN = ("tercet.", "trio.")
_SUSPENDED = ("YIELD_VALUE", "RESUME", "SEND")
_RETRY = 0.2  # Waiters poll, so that a debugger which has only made a step keeps the terminal.


class _Terminal(io.TextIOBase):
    """The server's terminal. `stopping` becomes readable when the server begins to stop."""

    def __init__(self, descriptor: int, stopping: int, server: int) -> None:
        self._descriptor = descriptor
        self._stopping = stopping
        self._server = server
        self._lock = threading.Lock()

    @property
    def is_released(self) -> bool:
        return bool(select.select([self._stopping], [], [], 0)[0])

    @property
    def is_ours(self) -> bool:
        """Whether the server is in the foreground. If it is not, a shell reads the terminal."""
        fields = Path(f"/proc/{self._server}/stat").read_bytes().rpartition(b")")[2].split()
        return fields[5] in (fields[2], b"-1")

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep the terminal from other threads and other hosts."""
        while not self._try_to_hold():
            time.sleep(_RETRY)
        try:
            yield
        finally:
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN)
            self._lock.release()

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        line = b""
        while not line.endswith(b"\n"):
            select.select([self._descriptor, self._stopping], [], [])
            if self.is_released:
                self.write("\n")
                return "continue\n"
            if not (byte := os.read(self._descriptor, 1)):
                break
            line += byte
        return line.decode(errors="replace")

    def write(self, text: str, /) -> int:
        data = text.encode(errors="backslashreplace")
        while data:
            data = data[os.write(self._descriptor, data) :]
        return len(text)

    def _try_to_hold(self) -> bool:
        if not self._lock.acquire(blocking=False):
            return False
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._lock.release()
            return False
        return True


class _Debugger(pdb.Pdb):
    """This debugger stays within the call of the model in which it was opened."""

    def __init__(self, terminal: _Terminal, name: str, frame: FrameType) -> None:
        streams: dict[str, Any] = {"stdin": terminal, "stdout": terminal}
        super().__init__(skip=[f"{prefix}*" for prefix in _HOSTS_OWN], nosigint=True, **streams)
        self.prompt = f"(Pdb {name}) "
        self._terminal = terminal
        while frame.f_back and not _is_hosts_own(frame.f_back):
            frame = frame.f_back
        self._call = frame

    def interaction(self, frame: FrameType | None, *more: Any) -> None:
        inside = frame
        while inside not in (None, self._call):
            inside = inside and inside.f_back
        if inside and not self._terminal.is_released:
            with self._terminal.held():
                super().interaction(frame, *more)
        elif inside or not _is_suspended(self._call):
            self.set_continue()

    def get_stack(self, *where: Any) -> tuple[list[tuple[FrameType, int]], int]:
        stack, index = super().get_stack(*where)
        start = next((n for n, (frame, _) in enumerate(stack) if frame is self._call), 0)
        return stack[start:], index - start


def install(server: int, descriptors: list[int], name: str) -> None:
    """`descriptors` are those of `instances/terminal.py`, and `server` is a process id."""
    terminal = _Terminal(descriptors[0], descriptors[1], server) if descriptors else None

    def set_trace(*, header: str | None = None, **_: object) -> None:
        frame = sys._getframe(1)
        if terminal is None or not terminal.is_ours:
            _warn(frame.f_code.co_filename, frame.f_lineno)
        elif not terminal.is_released:
            debugger = _Debugger(terminal, name, frame)
            if header is not None:
                debugger.message(header)
            debugger.set_trace(frame)

    pdb.set_trace = set_trace  # `breakpoint` calls this, unless PYTHONBREAKPOINT names another.


@cache
def _warn(file: str, line: int) -> None:
    log.warning("%s:%d: passing a breakpoint, since the server has no terminal to read", file, line)


def _is_hosts_own(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(_HOSTS_OWN)


def _is_suspended(frame: FrameType) -> bool:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] in _SUSPENDED
