"""One HTTP/1.1 exchange on a connection of its own, so that a caller can stall or drop it."""

import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import cache
from urllib.parse import SplitResult

import h11
import trio

from tercet.server.tools.stress.client import MAX_RESPONSE, Broken, Malformed

_READ = 1 << 16
_tls = cache(ssl.create_default_context)


class Exchange:
    status: int
    headers: dict[bytes, bytes]

    def __init__(self, stream: trio.abc.Stream, url: SplitResult) -> None:
        self.before_read: Callable[[], Awaitable[None]] = trio.lowlevel.checkpoint
        self._stream = stream
        self._url = url
        self._http = h11.Connection(h11.CLIENT)

    async def send(
        self, path: str, body: bytes | None = None, *headers: tuple[str, str], cut: bool = False
    ) -> None:
        """A GET, or with a body a POST. `cut` leaves out the body's second half."""
        head = [("Host", self._url.netloc), *headers]
        if body is not None:
            head.append(("Content-Length", str(len(body))))
        method, target = "GET" if body is None else "POST", self._url.path.rstrip("/") + path
        data = self._http.send(h11.Request(method=method, target=target, headers=head))
        if body:
            data += body[: len(body) // 2] if cut else body
        try:
            await self._stream.send_all(data)
        except trio.BrokenResourceError as error:
            # Otherwise the server may have refused early, and said why.
            if isinstance(error.__cause__, ssl.SSLError):
                raise Broken(str(error.__cause__)) from None

    async def read_head(self) -> None:
        while not isinstance(event := await self._next(), h11.Response):
            pass
        self.status, self.headers = event.status_code, dict(event.headers)

    async def read_some(self) -> bytes:
        """The next piece of the body, which is empty only at its end."""
        event = await self._next()
        return bytes(event.data) if isinstance(event, h11.Data) else b""

    async def read_all(self) -> bytes:
        body = bytearray()
        while data := await self.read_some():
            body += data
            check_size(body)
        return bytes(body)

    async def _next(self) -> object:
        data = None
        try:
            while (event := self._http.next_event()) is h11.NEED_DATA:
                await self.before_read()
                with _translated():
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


@asynccontextmanager
async def open_exchange(url: SplitResult) -> AsyncIterator[Exchange]:
    host, stream = url.hostname or "", None
    try:
        with _translated():
            if url.scheme == "https":
                stream = await trio.open_ssl_over_tcp_stream(
                    host, url.port or 443, https_compatible=True, ssl_context=_tls()
                )
            opened = stream or await trio.open_tcp_stream(host, url.port or 80)
    except UnicodeError as error:
        raise Broken(f"not a host's name: {error}") from None
    try:
        yield Exchange(opened, url)
    finally:
        await trio.aclose_forcefully(opened)


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except (OSError, trio.BrokenResourceError) as error:
        cause: BaseException = error.__cause__ or error
        while isinstance(cause, BaseExceptionGroup):
            cause = cause.exceptions[0]
        raise Broken(getattr(cause, "strerror", None) or str(cause)) from None
