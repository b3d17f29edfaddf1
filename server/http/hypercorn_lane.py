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

from tercet.server.http.bodies import IDLE_TIMEOUT, MAX_HEAD_SIZE, READ_TIMEOUT
from tercet.server.http.replies import error_body

_MALFORMED = {
    431: f"the request's head is larger than {MAX_HEAD_SIZE} bytes",
    501: "the only Transfer-Encoding supported is chunked",
    505: "this port speaks HTTP/1.1 only",
}


class _Refused(Exception):
    pass


class _Http11(H11Protocol):
    _head = b""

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
    async def _read_data(self) -> None:
        wrapper = self.protocol
        wrapper.protocol = _Http11(
            self.app,
            self.config,
            self.context,
            wrapper.task_group,
            ConnectionState({}),
            wrapper.ssl,
            wrapper.client,
            wrapper.server,
            self.protocol_send,
        )
        with suppress(_Refused):
            await super()._read_data()
        await self.idle_task.stop()  # It would keep a closed connection for the whole idle time.


class HypercornLane:
    def __init__(self, app: ASGIFramework) -> None:
        self._app = ASGIWrapper(app)
        self._context = WorkerContext(None)
        self._config = config = Config()
        config.errorlog = logging.getLogger("tercet.http")
        config.h11_max_incomplete_size = MAX_HEAD_SIZE
        config.h11_pass_raw_headers = True  # A forwarded header keeps its spelling.
        config.include_server_header = False
        config.keep_alive_max_requests = sys.maxsize
        config.keep_alive_timeout = IDLE_TIMEOUT
        config.ssl_handshake_timeout = READ_TIMEOUT
        # With a bound here, a body that is refused unread blocks its connection for good.
        # `Guard` empties the queue as it fills, and bounds the body itself.
        config.max_app_queue_size = math.inf  # type: ignore[assignment]

    async def serve(self, stream: trio.abc.Stream) -> None:
        any_stream: Any = stream  # Hypercorn takes any stream, though it says otherwise.
        await _Server(self._app, self._config, self._context, {}, any_stream).run()

    async def drain(self) -> None:
        await self._context.terminated.set()
