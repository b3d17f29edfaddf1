"""Run Hypercorn on one of our connections, held to HTTP/1.1.

Hypercorn has no public way to serve a stream that is already accepted, so this module extends two
of its internal classes, and `pyproject.toml` pins its minor version. Its HTTP/2 is kept out
because there a peer can make it buffer without bound.
"""

import logging
import math
import sys
from contextlib import suppress
from typing import Any

import h11
import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.config import Config
from hypercorn.events import RawData
from hypercorn.protocol.h11 import H11Protocol
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.trio.worker_context import WorkerContext
from hypercorn.typing import ASGIFramework, ConnectionState

from tercet.server.http.bodies import (
    HEAD_END,
    MAX_HEAD_LINES,
    MAX_HEAD_SIZE,
    READ_TIMEOUT,
)
from tercet.server.http.heads import PROBES
from tercet.server.http.replies import error_body
from tercet.server.net.connection import IDLE_TIMEOUT, Connection

_PER_TURN = 8
_MALFORMED = {
    431: f"the request's head is larger than {MAX_HEAD_SIZE} bytes or {MAX_HEAD_LINES} lines",
    501: "the only Transfer-Encoding supported is chunked",
    505: "this port speaks HTTP/1.1 only",
}


async def _take_turn(turns: trio.Semaphore) -> None:
    """Wait to start a request, or to start or end a connection.

    Each takes up to a millisecond, so hundreds in one turn of the loop would hold up a probe.
    """
    async with turns:
        await trio.lowlevel.checkpoint()


class _Refused(Exception):
    pass


class _Parser(h11.Connection):
    """It ignores empty lines before a request (RFC 9112, 2.2), and whatever follows the last."""

    def __init__(self) -> None:
        super().__init__(h11.SERVER, max_incomplete_event_size=MAX_HEAD_SIZE)

    def receive_data(self, data: bytes) -> None:
        if self.their_state is not h11.MUST_CLOSE or not data:
            super().receive_data(data)

    def next_event(self) -> Any:
        if self.their_state is h11.MUST_CLOSE:
            return h11.NEED_DATA
        if self.their_state is h11.IDLE:
            data, has_ended = self.trailing_data
            if data.startswith((b"\r", b"\n")):
                _Parser.__init__(self)  # Between requests it has no other state.
                if data := data.lstrip(b"\r\n"):
                    self.receive_data(data)
                if has_ended:
                    self.receive_data(b"")
            # h11 and Quart take some microseconds for each line.
            if len(data) > MAX_HEAD_LINES:
                end = HEAD_END.search(data)
                if data.count(b"\n", 0, end.end() if end else None) > MAX_HEAD_LINES:
                    raise h11.RemoteProtocolError("too many lines", error_status_hint=431)
        return super().next_event()


class _Http11(H11Protocol):
    _head = b""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.connection = _Parser()
        self._peer: Connection = self.connection_state["connection"]
        self._turns: trio.Semaphore = self.connection_state["turns"]

    async def handle(self, event: Any) -> None:
        # Hypercorn would take the end of the input for a disconnect.
        if isinstance(event, RawData) and not event.data:
            while self.stream is not None and self._peer.survives_eof:
                await self.can_read.clear()
                await self.can_read.wait()
            await _take_turn(self._turns)
        await super().handle(event)
        self._peer.is_unused = self.stream is None

    async def _maybe_recycle(self) -> None:
        self._peer.survives_eof = self._peer.is_unused = True
        await super()._maybe_recycle()

    async def _send_h11_event(self, event: Any) -> None:
        """A head goes out with its body, so a client that ignores a short body has it all."""
        try:
            data, self._head = self._head + (self.connection.send(event) or b""), b""
        except h11.LocalProtocolError:
            if self.connection.their_state is not h11.ERROR:
                raise
            return
        if isinstance(event, h11.Response) and b"content-length" in dict(event.headers):
            self._head = data
        else:
            await self.send(RawData(data=data))

    async def _check_protocol(self, event: h11.Request) -> None:
        """This is where Hypercorn would switch to HTTP/2."""
        if event.http_version not in (b"1.0", b"1.1"):
            await self._send_error_response(505)
            raise _Refused

    async def _create_stream(self, request: h11.Request) -> None:
        self._peer.is_unused = False
        if request.target not in PROBES:
            await _take_turn(self._turns)
        if request.method not in (b"GET", b"HEAD"):
            try:
                self._peer.cancel_on_eof()
            except trio.BrokenResourceError:
                raise _Refused from None
        # A server may ignore an offer to upgrade. Without it, no WebSocket is opened either.
        if any(name == b"upgrade" for name, _ in request.headers):
            request = h11.Request(
                method=request.method,
                target=request.target,
                headers=[field for field in request.headers if field[0] != b"upgrade"],
                http_version=request.http_version,
            )
        await super()._create_stream(request)

    async def _send_error_response(self, status_code: int) -> None:
        body = error_body(_MALFORMED.get(status_code, "the request is not valid HTTP/1.1"))
        headers = [
            ("content-type", "application/json"),
            ("content-length", str(len(body))),
            ("connection", "close"),
        ]
        status = 400 if status_code == 501 else status_code
        await self._send_h11_event(h11.Response(status_code=status, headers=headers))
        await self._send_h11_event(h11.Data(data=body))
        await self._send_h11_event(h11.EndOfMessage())


class _Server(TCPServer):
    first = b""  # These bytes were received before Hypercorn took over.

    async def _read_data(self) -> None:
        wrapper = self.protocol
        wrapper.protocol = _Http11(
            self.app,
            self.config,
            self.context,
            wrapper.task_group,
            ConnectionState(self.state),
            wrapper.ssl,
            wrapper.client,
            wrapper.server,
            self.protocol_send,
        )
        with suppress(_Refused):
            if self.first:
                await wrapper.handle(RawData(self.first))
            await super()._read_data()
        await self.idle_task.stop()  # It would keep a closed connection for the whole idle time.


class HypercornPath:
    def __init__(self, app: ASGIFramework) -> None:
        self._app = ASGIWrapper(app)
        self._context = WorkerContext(None)
        self._turns = trio.Semaphore(_PER_TURN)
        self._config = config = Config()
        config.errorlog = logging.getLogger("tercet.http")
        config.h11_pass_raw_headers = True  # A forwarded header keeps its spelling.
        config.include_server_header = False
        config.keep_alive_max_requests = sys.maxsize
        config.keep_alive_timeout = IDLE_TIMEOUT
        config.ssl_handshake_timeout = READ_TIMEOUT
        # With a bound here, a body that is refused unread blocks its connection for good.
        # `BodyMiddleware` empties the queue as it fills, and bounds the body itself.
        config.max_app_queue_size = math.inf  # type: ignore[assignment]

    async def serve(
        self, connection: Connection, stream: trio.abc.Stream, first: bytes = b""
    ) -> None:
        """`stream` is the connection, or TLS on it. `first` is what has been read from that."""
        await _take_turn(self._turns)
        any_stream: Any = stream  # Hypercorn takes any stream, though it says otherwise.
        state = {"connection": connection, "turns": self._turns}
        server = _Server(self._app, self._config, self._context, state, any_stream)
        server.first = first
        await server.run()

    async def drain(self) -> None:
        await self._context.terminated.set()
