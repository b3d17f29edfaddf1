"""A listening port: it owns its connections, notices when their peers leave, and drains."""

import errno
import ipaddress
import logging
import select
import socket
from contextlib import suppress
from typing import NamedTuple, Protocol, Self

import trio

from tercet.model_repo.ipc.linux import TCP_NOTSENT_LOWAT
from tercet.server.net.batched_io import BatchedIO
from tercet.server.net.connection import Connection, SendTimer
from tercet.server.net.descriptors import Descriptors

log = logging.getLogger("tercet")

_BACKLOG = 4096
_SWEEP_PERIOD = 5
_PER_TURN = 16  # This many connections may begin or end before other tasks get their turn.
_MAX_REFUSALS = 256  # This many may be told at once that they are refused. Any more are closed.
# The kernel holds this many unsent bytes for a slow peer. By default it would hold megabytes.
_UNSENT_BYTES = 256 << 10
_OUT_OF_RESOURCES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


class PortError(Exception):
    pass


class Refusal(NamedTuple):
    reason: str
    admits_probe: bool = False


class Service(Protocol):
    """The protocol that a port speaks."""

    async def serve(self, connection: Connection) -> None: ...

    async def refuse(self, connection: Connection, reason: str) -> None:
        """Say, as well as the protocol can, why this connection is refused."""

    async def drain(self) -> None:
        """From now on, end each connection when its accepted requests are answered."""


class Port:
    def __init__(
        self,
        flag: str,
        address: str,
        number: int,
        descriptors: Descriptors,
        *,
        max_connections: int,
        send_timeout: float,
        timer: SendTimer = trio.move_on_after,
        reuse: bool = False,
    ) -> None:
        """Binds at once, so that a taken port is known before models load. Raises `PortError`."""
        self._flag = flag
        self._descriptors = descriptors
        self._wanted = f"{address}:{number}"
        self._max_connections = max_connections
        self._send_timeout = send_timeout
        self._timer = timer
        self._connections: dict[int, Connection] = {}
        self._refusals = 0
        self._accepting = trio.CancelScope()
        try:
            self._socket = _bind(address, number, reuse)
        except (OSError, UnicodeError) as error:
            raise self._error(error) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._socket.close()

    @property
    def address(self) -> str:
        host, number = self._socket.getsockname()[:2]
        return f"[{host}]:{number}" if ":" in host else f"{host}:{number}"

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self._socket.getsockname()[0]).is_loopback

    def listen(self) -> None:
        self._descriptors.measure()
        try:
            self._socket.listen(_BACKLOG)
        except OSError as error:
            raise self._error(error) from None

    def drain(self) -> None:
        """Stop accepting. `serve` returns when the requests that it has are answered."""
        self._accepting.cancel()

    async def serve(self, service: Service) -> None:
        with select.epoll() as self._hangups, select.epoll() as inputs:
            self._batched = BatchedIO(inputs)
            async with trio.open_nursery() as watcher:
                watcher.start_soon(self._batched.read)
                watcher.start_soon(self._batched.write)
                watcher.start_soon(self._watch_hangups)
                watcher.start_soon(self._close_expired)
                async with trio.open_nursery() as connections:
                    with self._accepting:
                        while True:
                            await trio.lowlevel.wait_readable(self._socket)
                            if not self._accept(connections, service, _PER_TURN):
                                await trio.sleep(0.1)
                    self._accept(connections, service, _BACKLOG)  # Their peers have connected.
                    self._socket.close()
                    await service.drain()
                    self._batched.flush()
                    for connection in self._connections.values():
                        if connection.idle_since is not None and not connection.has_input():
                            connection.abort()
                watcher.cancel_scope.cancel()

    def _accept(self, nursery: trio.Nursery, service: Service, most: int) -> bool:
        for _ in range(most):
            try:
                sock, _ = self._socket.accept()
            except BlockingIOError:
                break
            except OSError as error:
                if error.errno in _OUT_OF_RESOURCES:
                    if not self._descriptors.close_idle():
                        log.error("cannot accept a connection: %s", error)
                    return False
                continue  # Linux reports that peer's network error here.
            descriptors, refusal = self._descriptors, None
            is_short = descriptors.are_short
            if len(self._connections) - self._refusals >= self._max_connections:
                refusal = Refusal(f"the limit is {self._max_connections} (--max-connections)")
            elif is_short and not descriptors.close_idle():
                why = f"the limit on open files allows {descriptors.capacity} (ulimit -n)"
                refusal = Refusal(why, admits_probe=True)
            if refusal and (self._refusals >= _MAX_REFUSALS or descriptors.are_exhausted):
                sock.close()
                continue
            sock.setblocking(False)
            connection = Connection(sock, self._send_timeout, self._timer, self._batched)
            self._connections[sock.fileno()] = connection
            if refusal is None:
                descriptors.connections[connection] = None
            else:
                descriptors.refused.add(connection)
            self._refusals += refusal is not None
            nursery.start_soon(
                self._run_connection, connection, service, refusal, name="connection"
            )
            if is_short:  # The idle one gives up its descriptor in the next turn.
                break
        return True

    async def _run_connection(
        self, connection: Connection, service: Service, refusal: Refusal | None
    ) -> None:
        # The watch starts only now, so that the service can set `survives_eof` first.
        self._hangups.register(connection.socket, select.EPOLLRDHUP | select.EPOLLONESHOT)
        try:
            with connection.scope, suppress(trio.BrokenResourceError, trio.ClosedResourceError):
                if refusal is not None:
                    connection.scope.relative_deadline = 1
                    connection.admits_probe = refusal.admits_probe
                    await service.refuse(connection, f"too many connections: {refusal.reason}")
                else:
                    await service.serve(connection)
                await connection.linger()
        except Exception:  # Whatever one peer provokes ends only its own connection.
            log.exception("error on a connection")
        finally:
            self._refusals -= refusal is not None
            self._descriptors.connections.pop(connection, None)
            self._descriptors.refused.discard(connection)
            del self._connections[connection.socket.fileno()]
            self._hangups.unregister(connection.socket)
            self._batched.forget(connection.socket.fileno())
            connection.socket.close()

    async def _watch_hangups(self) -> None:
        """Watch every connection with one epoll, which sees a hang-up even behind unread bytes."""
        try:
            while True:
                await trio.lowlevel.wait_readable(self._hangups)
                for fd, events in self._hangups.poll(0, _PER_TURN):
                    if events & select.EPOLLERR:
                        self._connections[fd].abort()
                    else:
                        self._connections[fd].on_eof()
        finally:
            for connection in self._connections.values():
                connection.abort()

    async def _close_expired(self) -> None:
        while True:
            await trio.sleep(_SWEEP_PERIOD)
            now = trio.current_time()
            for connection in self._connections.values():
                if connection.has_expired(now):
                    connection.abort()

    def _error(self, error: Exception) -> PortError:
        return PortError(
            f"cannot listen on {self._wanted}: {getattr(error, 'strerror', error)}\n"
            f"hint: choose another with --{self._flag}-port or --{self._flag}-address"
        )


def _bind(address: str, number: int, reuse: bool) -> socket.socket:
    found = socket.getaddrinfo(address.strip("[]"), number, type=socket.SOCK_STREAM)
    family, _, _, _, where = min(found, key=lambda entry: entry[0])  # "localhost" gets IPv4.
    sock = socket.socket(family)
    try:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, reuse)
        # Accepted sockets inherit these.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 3)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.IPPROTO_TCP, TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
        sock.setblocking(False)
        sock.bind(where)
    except OSError:
        sock.close()
        raise
    return sock
