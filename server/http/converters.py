"""Processes that parse large JSON bodies.

A JSON parser holds the GIL from start to end, so in a thread it would stop the event loop too. A
process can also be killed when its caller leaves, and takes its garbage with it.

Both ends are this module, so a job is a pickle. Its large buffers follow it, uncopied.
"""

import io
import pickle
import signal
import socket
import struct
import subprocess
import sys
from collections.abc import Callable
from typing import Any, Self, TypeVar

import trio

from tercet.scheduler.errors import Code, InferenceError
from tercet.scheduler.tensors import LARGE, STRIDE, Data, new_buffer

T = TypeVar("T")

_PROCESSES = 2
_RETIRES_AFTER = 16 << 20  # Python may not return the memory that a larger job took.
_SIZE = struct.Struct("<Q")


class Converters:
    """They start when they are first needed, and end with the `with` block or with the server."""

    def __init__(self) -> None:
        self._limiter = trio.CapacityLimiter(_PROCESSES)
        self._idle: list[_Converter] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        for converter in self._idle:
            converter.close()

    async def run(self, size: int, function: Callable[..., T], *args: object) -> T:
        """Raises the function's `InferenceError`, or one of its own."""
        async with self._limiter:
            converter, keep = None, False
            try:
                converter = self._take()
                await _send(converter.stream, (function, args))
                outcome: T | InferenceError = await _receive(converter.stream)
                keep = size < _RETIRES_AFTER
            except (OSError, EOFError):
                message = "no process could parse the request's JSON: send tensors as binary data"
                raise InferenceError(message, Code.UNAVAILABLE) from None
            finally:
                if converter is not None and keep:
                    self._idle.append(converter)
                elif converter is not None:
                    with trio.CancelScope(shield=True):
                        await trio.to_thread.run_sync(converter.close)
        if isinstance(outcome, InferenceError):
            raise outcome
        return outcome

    def _take(self) -> "_Converter":
        while self._idle:
            if (converter := self._idle.pop()).process.poll() is None:
                return converter
            converter.close()
        return _Converter()


class _Converter:
    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-m", __name__]
            self.process = subprocess.Popen(command, stdin=theirs.fileno(), start_new_session=True)
        self.stream = trio.socket.from_stdlib_socket(self._socket)

    def close(self) -> None:
        self._socket.close()
        self.process.kill()
        self.process.wait()


async def _send(stream: trio.socket.SocketType, value: object) -> None:
    buffers: list[Data] = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, item: object) -> int | None:
            if isinstance(item, memoryview) or (isinstance(item, bytes) and len(item) >= LARGE):
                buffers.append(item)
                return len(buffers)
            return None

    Pickler(head := io.BytesIO()).dump(value)
    parts: list[Data] = [_SIZE.pack(1 + len(buffers))]
    for buffer in (head.getvalue(), *buffers):
        parts += _SIZE.pack(len(buffer)), buffer
    buffers.clear()  # The class is a cycle, and would keep them.
    for part in parts:
        rest = memoryview(part)
        while rest:
            rest = rest[await stream.send(rest[:STRIDE]) :]


async def _receive(stream: trio.socket.SocketType) -> Any:
    async def read(size: int) -> memoryview:
        rest = whole = new_buffer(size)
        while rest:
            if not (count := await stream.recv_into(rest[:STRIDE])):
                raise EOFError
            rest = rest[count:]
        return whole.toreadonly()

    async def read_size() -> int:
        return int(_SIZE.unpack(await read(_SIZE.size))[0])

    buffers = [await read(await read_size()) for _ in range(await read_size())]

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> memoryview:
            return buffers[number]

    try:
        return Unpickler(io.BytesIO(buffers[0])).load()
    finally:
        buffers.clear()


async def _serve() -> None:
    with trio.socket.socket(fileno=0) as stream:
        while True:
            function, args = await _receive(stream)
            try:
                await _send(stream, function(*args))
            except InferenceError as error:
                await _send(stream, InferenceError(error.message, error.code))
            del args


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # It must outlast the server's drain.
    try:
        trio.run(_serve)
    except (OSError, EOFError):
        sys.exit()
