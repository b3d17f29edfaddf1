"""Processes that parse large JSON bodies, and tokenize long prompts.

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
from typing import Any, NamedTuple, Self, TypeVar

import trio

from tercet.scheduler.errors import Code, InferenceError
from tercet.scheduler.tensors import LARGE, STRIDE, Data, new_buffer
from tercet.server.http.replies import shortened
from tercet.server.net.memory import Claim
from tercet.server.net.offload import Limiters

T = TypeVar("T")

_MAX_IDLE = 2
_RETIRES_AFTER = 16 << 20  # Python may not return the memory that a larger job took.
_SIZE = struct.Struct("<Q")


class _Failure(NamedTuple):
    """An error in a form that can be unpickled, whatever its constructor takes."""

    kind: type[InferenceError]
    attributes: dict[str, Any]

    def error(self) -> InferenceError:
        error = self.kind.__new__(self.kind, self.attributes["message"])
        vars(error).update(self.attributes)
        return error


class JsonParserPool:
    """Its processes start when they are needed, and end with the `with` block or the server."""

    def __init__(self) -> None:
        self._limiters = Limiters()
        self._idle: list[_Parser] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        for parser in self._idle:
            parser.close()

    async def run(
        self, size: int, claim: Claim | None, function: Callable[..., T], *args: object
    ) -> T:
        """Call the function in a process. Raises its `InferenceError`, or one of the pool's own.

        `claim` grows to the size of the result, if that is larger, before the result is read.
        """
        async with self._limiters.for_size(size):
            parser, keep = None, False
            try:
                parser = self._take()
                await _send(parser.stream, (function, args))
                outcome: T | _Failure = await _receive(parser.stream, claim)
                keep = size < _RETIRES_AFTER and len(self._idle) < _MAX_IDLE
            except (OSError, EOFError):
                message = "no process could parse the request: send less, or tensors as binary data"
                raise InferenceError(message, Code.UNAVAILABLE) from None
            finally:
                if parser is not None and keep:
                    self._idle.append(parser)
                elif parser is not None:
                    with trio.CancelScope(shield=True):
                        await trio.to_thread.run_sync(parser.close)
        if isinstance(outcome, _Failure):
            raise outcome.error()
        return outcome

    def _take(self) -> "_Parser":
        while self._idle:
            if (parser := self._idle.pop()).process.poll() is None:
                return parser
            parser.close()
        return _Parser()


class _Parser:
    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-c", f"from {__name__} import main; main()"]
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
            if isinstance(item, str) and len(item) >= LARGE:  # In a pickle it is copied thrice.
                buffers.append(item.encode(errors="surrogatepass"))
                return -len(buffers)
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


async def _receive(stream: trio.socket.SocketType, claim: Claim | None = None) -> Any:
    total = 0

    async def read(size: int) -> memoryview:
        nonlocal total
        total += size
        if claim is not None and total > claim.size:
            claim.resize(total)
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
        def persistent_load(self, number: int) -> memoryview | str:
            buffer = buffers[abs(number)]
            return buffer if number > 0 else str(buffer, "utf-8", "surrogatepass")

    try:
        return Unpickler(io.BytesIO(buffers[0])).load()
    finally:
        buffers.clear()


async def _serve() -> None:
    with trio.socket.socket(fileno=0) as stream:
        while True:
            function, args = await _receive(stream)
            await _send(stream, _outcome(function, args))
            del args


def _outcome(function: Callable[..., T], args: tuple[object, ...]) -> T | _Failure:
    try:
        return function(*args)
    except InferenceError as error:
        return _Failure(type(error), vars(error) | {"message": shortened(error.message)})


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # It must outlast the server's drain.
    try:
        trio.run(_serve)
    except (OSError, EOFError):
        sys.exit()
