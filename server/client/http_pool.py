"""An HTTP/1.1 connection pool. Each exchange has a connection that its caller can stall or drop.

This is h11 and not httpx, where a cancelled read closes the connection. Here a stream's reader may
time out and read on, and `tercet stress` may stop halfway through a body.
"""

import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from functools import cache
from typing import Self
from urllib.parse import SplitResult

import h11
import trio

from tercet.scheduler.exception_groups import unwrap_group
from tercet.server.client.answers import MAX_RESPONSE, Broken, Malformed

_READ = 1 << 16
_MAX_IDLE = 64
_tls = cache(ssl.create_default_context)


_Stream = trio.SocketStream | trio.SSLStream[trio.SocketStream]


class Exchange:
    status: int
    headers: dict[bytes, bytes]

    def __init__(self, stream: _Stream, url: SplitResult, headers: Mapping[str, str]) -> None:
        self.before_read: Callable[[], Awaitable[None]] = trio.lowlevel.checkpoint
        self._stream = stream
        self._url = url
        self._headers = headers
        self._http = h11.Connection(h11.CLIENT)

    async def send(
        self, path: str, body: bytes | None = None, *headers: tuple[str, str], cut: bool = False
    ) -> None:
        """Send a GET, or with a body a POST. `cut` leaves out the body's second half."""
        head = [*self._headers.items(), *headers]
        if body is not None:
            head.append(("Content-Length", str(len(body))))
        method, target = "GET" if body is None else "POST", self._url.path.rstrip("/") + path
        data = self._http.send(h11.Request(method=method, target=target, headers=head))
        if body:
            data += self._http.send(h11.Data(body[: len(body) // 2] if cut else body))
        try:
            await self._stream.send_all(data)
            if not cut:
                self._http.send(h11.EndOfMessage())
        except trio.BrokenResourceError as error:
            # Any other failure is ignored, since the server may have refused early and said why.
            if isinstance(error.__cause__, ssl.SSLError):
                raise Broken(str(error.__cause__)) from None

    async def read_head(self) -> None:
        """Read the status and headers, unless they have been read. An error is raised again."""
        while self._http.their_state in (h11.SEND_RESPONSE, h11.ERROR):
            if isinstance(event := await self._next(), h11.Response):
                self.status, self.headers = event.status_code, dict(event.headers)

    async def read_some(self) -> bytes:
        """Return the next piece of the body, which is empty only at its end."""
        if self._http.their_state in (h11.DONE, h11.MUST_CLOSE):
            return b""
        event = await self._next()
        return bytes(event.data) if isinstance(event, h11.Data) else b""

    async def read_all(self) -> bytes:
        body = bytearray()
        while data := await self.read_some():
            body += data
            check_size(body)
        return bytes(body)

    @property
    def is_reusable(self) -> bool:
        """Whether the exchange has ended. A readable idle socket is one that the server closed."""
        http, stream = self._http, self._stream
        tcp = stream.transport_stream if isinstance(stream, trio.SSLStream) else stream
        return http.our_state is http.their_state is h11.DONE and not tcp.socket.is_readable()

    def start_next(self) -> None:
        self._http.start_next_cycle()

    async def close(self) -> None:
        # Closing never waits. The shield lets a cancelled caller go on to close the next one.
        with trio.CancelScope(shield=True):
            await trio.aclose_forcefully(self._stream)

    async def _next(self) -> object:
        data = None
        try:
            while (event := self._http.next_event()) is h11.NEED_DATA:
                await self.before_read()
                with _translate_errors():
                    data = await self._stream.receive_some(_READ)
                self._http.receive_data(bytes(data))
        except h11.RemoteProtocolError as error:
            if data == b"":
                raise Broken("the server closed the connection before it had answered") from None
            raise Malformed(f"not HTTP/1.1: {error}") from None
        return event


def check_size(response: bytearray) -> None:
    if len(response) > MAX_RESPONSE:
        raise Malformed(f"a response has not ended after {MAX_RESPONSE >> 20} MiB")


class Pool:
    """Connections to one server. One is used again only if its exchange ran to the end."""

    def __init__(
        self, url: SplitResult, headers: Mapping[str, str], tls: ssl.SSLContext | None = None
    ) -> None:
        """Raises `ValueError` for a header that cannot be sent."""
        self._url = url
        self._headers = _with_host(headers, url.netloc)
        self._tls = tls
        self._idle: list[Exchange] = []
        self._closed = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._closed = True
        while self._idle:
            await self._idle.pop().close()

    @asynccontextmanager
    async def exchange(self) -> AsyncIterator[Exchange]:
        if self._closed:
            raise trio.ClosedResourceError("the client has been closed")
        exchange = await self._take()
        try:
            yield exchange
        finally:
            if exchange.is_reusable and not self._closed and len(self._idle) < _MAX_IDLE:
                self._idle.append(exchange)
            else:
                await exchange.close()

    async def _take(self) -> Exchange:
        while self._idle:
            if (exchange := self._idle.pop()).is_reusable:
                exchange.start_next()
                return exchange
            await exchange.close()
        url, host = self._url, self._url.hostname or ""
        stream: _Stream
        try:
            with _translate_errors():
                if url.scheme == "https":
                    tls = self._tls or _tls()
                    stream = await trio.open_ssl_over_tcp_stream(
                        host, url.port or 443, https_compatible=True, ssl_context=tls
                    )
                else:
                    stream = await trio.open_tcp_stream(host, url.port or 80)
        except UnicodeError as error:
            raise Broken(f"not a host's name: {error}") from None
        return Exchange(stream, url, self._headers)


@asynccontextmanager
async def open_exchange(url: SplitResult) -> AsyncIterator[Exchange]:
    """Open an exchange on a connection of its own, which is closed afterwards."""
    async with Pool(url, {}) as pool, pool.exchange() as exchange:
        yield exchange


def _with_host(headers: Mapping[str, str], host: str) -> dict[str, str]:
    """Check the headers, and add Host unless the user gave one, as an ingress may need."""
    for name in headers:
        if name.lower() in ("content-length", "transfer-encoding"):
            raise ValueError(f"cannot send these headers: {name} is set by the client")
    has_host = "host" in map(str.lower, headers)
    complete = dict(headers) if has_host else {"Host": host, **headers}
    try:
        h11.Request(method="GET", target="/", headers=list(complete.items()))
    except (h11.LocalProtocolError, UnicodeError) as error:
        raise ValueError(f"cannot send these headers: {error}") from None
    return complete


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except (OSError, trio.BrokenResourceError) as error:
        cause = unwrap_group(error.__cause__ or error, first=True)
        raise Broken(getattr(cause, "strerror", None) or str(cause)) from None
