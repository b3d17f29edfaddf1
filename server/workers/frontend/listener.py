"""The worker port. It accepts workers that hold the token, and lists the front end in etcd."""

import ipaddress
import logging
import socket
import ssl
from collections import deque

import trio

from tercet.model_repo.repository.manager import Repository
from tercet.server.net.addresses import Address
from tercet.server.net.connection import Connection
from tercet.server.net.etcd_url import Cluster
from tercet.server.net.port import Port, PortError
from tercet.server.net.tls import load_context
from tercet.server.settings.fields import Settings
from tercet.server.workers.frontend.registry import Registry
from tercet.server.workers.frontend.worker_connection import WorkerConnection
from tercet.server.workers.protocol import messages, sockets
from tercet.server.workers.protocol.frames import LinkError
from tercet.server.workers.protocol.handshake import Terms, greet_worker
from tercet.server.workers.protocol.multiplexer import Multiplexer
from tercet.server.workers.protocol.settings import WorkerError, read_token

log = logging.getLogger("tercet")


class WorkerListener:
    def __init__(self, settings: Settings) -> None:
        """Read the token and the TLS files. Raises `PortError` if either cannot be used."""
        try:
            self._token = read_token()
        except WorkerError as error:
            raise PortError(f"cannot open the worker port: {error}") from None
        self._settings = settings
        self._terms = Terms(settings.worker_timeout_secs, settings.worker_max_message_size)
        self._tls: ssl.SSLContext | None = None
        if settings.worker_tls_cert is not None and settings.worker_tls_key is not None:
            self._tls = load_context(settings.worker_tls_cert, settings.worker_tls_key, "tercet")
        self._logged_refusals: deque[tuple[str, str]] = deque(maxlen=64)

    async def run(self, repository: Repository, port: Port, task_status: trio.TaskStatus) -> None:
        """Own each worker's task. Cancelling this closes every link."""
        async with trio.open_nursery() as self._nursery:
            self._registry = Registry(repository, self._nursery)
            task_status.started()
            if self._settings.discovery is not None:
                # This import is late because httpx is slow to import.
                from tercet.server.workers.protocol.discovery import advertise

                cluster = Cluster.parse(self._settings.discovery)
                await advertise(cluster, *self._advertised_address(port))
            await trio.sleep_forever()

    async def serve(self, connection: Connection) -> None:
        try:
            peer = Address(*connection.socket.getpeername()[:2])
            sock = sockets.adopt(connection.socket, self._tls, None)
        except OSError:  # The peer has already gone.
            return
        ended = trio.Event()
        try:
            await greet_worker(sock, self._token, self._terms)
        except LinkError as error:
            sock.close()
            self._log_refusal(peer.host, str(error))
        except BaseException:
            sock.close()
            raise
        else:
            # A hang-up cancels this task at once. The link runs in another task, since it must
            # still read the worker's last messages, which say what requests it had started.
            self._nursery.start_soon(self._run_link, sock, peer, ended, name=f"worker {peer}")
            await ended.wait()

    async def refuse(self, connection: Connection, reason: str) -> None:
        self._log_refusal("a worker", reason)

    async def drain(self) -> None:
        pass  # The links must stay up until every port has answered its requests.

    async def _run_link(self, sock: socket.socket, peer: Address, ended: trio.Event) -> None:
        try:
            with sock:
                mux = Multiplexer[messages.FromWorker](sock, messages.FromWorker, self._terms)
                await WorkerConnection(self._registry, mux, str(peer)).run()
        except Exception:  # An error that one worker causes ends only that worker's link.
            log.exception("error on a connection")
        finally:
            ended.set()

    def _log_refusal(self, who: str, problem: str) -> None:
        if (who, problem) not in self._logged_refusals:  # A worker retries every few seconds.
            self._logged_refusals.append((who, problem))
            log.warning("turned away %s from the worker port: %s", who, problem)

    def _advertised_address(self, port: Port) -> tuple[str | None, int]:
        bound = Address.parse(port.address)
        if self._settings.worker_advertise is not None:
            return Address.parse(self._settings.worker_advertise, bound.port)
        return None if ipaddress.ip_address(bound.host).is_unspecified else bound.host, bound.port
