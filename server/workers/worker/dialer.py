"""Keeps a link to each of a worker's front ends, and dials again whenever one ends."""

import logging
import os
import random
import socket
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import trio

from tercet.scheduler.exception_groups import unwrap_group
from tercet.server.net.addresses import Address
from tercet.server.net.etcd_url import Cluster, TlsFiles
from tercet.server.workers.protocol import messages, sockets
from tercet.server.workers.protocol.frames import LinkError
from tercet.server.workers.protocol.handshake import (
    HANDSHAKE_TIMEOUT,
    MismatchError,
    greet_front_end,
)
from tercet.server.workers.protocol.multiplexer import Multiplexer
from tercet.server.workers.protocol.settings import WorkerError, read_token
from tercet.server.workers.worker.catalog import Catalog
from tercet.server.workers.worker.front_end_connection import FrontEndConnection

log = logging.getLogger("tercet")

# Each attempt waits about twice as long as the one before, until a link has lasted.
_FIRST_BACKOFF = 0.1
_MAX_BACKOFF = 5
_LASTED = 2


class Dialer:
    def __init__(
        self,
        connect: Iterable[Address],
        discovery: Cluster | None,
        token: str | None,
        tls_ca: Path | None,
        exit_timeout: float,
    ) -> None:
        """Check the settings. Raises `WorkerError` if one is missing or cannot be used."""
        self._fixed = set(connect)
        self._discovery = discovery
        if not self._fixed and discovery is None:
            raise WorkerError("a worker needs a front end: give it `connect` or `discovery`")
        self._token = read_token(token)
        try:
            self._tls = None if tls_ca is None else TlsFiles(str(tls_ca)).load()
        except OSError as error:
            raise WorkerError(str(error)) from None
        self._exit_timeout = exit_timeout
        self._wanted = set(self._fixed)
        self._dialled: set[Address] = set()  # Each of these has a task that dials it.
        self._refusals: dict[Address, str] = {}
        self._was_accepted = False
        self._stopping = False
        self._scope = trio.CancelScope()
        self._connecting_scopes: dict[trio.CancelScope, None] = {}
        self._catalog: Catalog | None = None

    async def run(self, catalog: Catalog) -> None:
        """Serve until `stop`. Raises `WorkerError` if every front end refuses from the start."""
        self._catalog = catalog
        with self._scope:
            async with trio.open_nursery() as self._nursery:
                self._update(set())
                if self._discovery is not None:
                    # This import is late because httpx is slow to import.
                    from tercet.server.workers.protocol.discovery import follow

                    with self._connecting():
                        await follow(self._discovery, self._update)
        if self._scope.cancelled_caught and not self._stopping:
            raise WorkerError("\n".join(self._refusals.values()))

    def stop(self) -> None:
        """Unregister and drain. A second call, or the exit timeout, cancels what is left."""
        if self._stopping:
            self._scope.cancel()
            return
        log.info("stopping: finishing accepted requests; a second signal cancels them")
        self._stopping = True
        self._scope.deadline = trio.current_time() + self._exit_timeout
        for scope in self._connecting_scopes:
            scope.cancel()
        if self._catalog is not None:
            for connection in self._catalog.connections:
                connection.mux.send(0, messages.Draining())

    @contextmanager
    def _connecting(self) -> Iterator[None]:
        """Run a step in finding or dialling a front end, in a scope that `stop` cancels."""
        with trio.CancelScope() as scope:
            if self._stopping:
                scope.cancel()
            self._connecting_scopes[scope] = None
            try:
                yield
            finally:
                del self._connecting_scopes[scope]

    def _update(self, listed: set[Address]) -> None:
        self._wanted = self._fixed | listed
        for address in self._wanted - self._dialled:
            self._dialled.add(address)
            self._nursery.start_soon(self._keep_connected, address, name=f"front end {address}")

    async def _keep_connected(self, address: Address) -> None:
        backoff, reported = _FIRST_BACKOFF, ""
        while address in self._wanted and not self._stopping:
            began = trio.current_time()
            try:
                await self._serve(address)
                reported = ""
            except (LinkError, OSError) as error:
                # Trio's message says only that all attempts failed. The reason is in its cause.
                reason = unwrap_group(error.__cause__ or error, first=True)
                if (problem := f"cannot join {address}: {reason}") != reported:
                    log.warning("%s", reported := problem)
                if isinstance(error, MismatchError):
                    self._note_refusal(address, problem)
            if not reported and trio.current_time() - began > _LASTED:
                backoff = _FIRST_BACKOFF
            with self._connecting():
                # The jitter keeps a restarted front end's workers from all dialling at once.
                await trio.sleep(backoff * random.uniform(0.5, 1))
            backoff = min(2 * backoff, _MAX_BACKOFF)
        self._dialled.remove(address)
        self._refusals.pop(address, None)

    async def _serve(self, address: Address) -> None:
        assert self._catalog is not None
        with ExitStack() as stack:
            with self._connecting():
                sock = stack.enter_context(await self._dial(address))
                terms = await greet_front_end(sock, self._token)
            if self._stopping:
                return
            mux = Multiplexer[messages.ToWorker](sock, messages.ToWorker, terms)
            connection = FrontEndConnection(self._catalog, mux, address, self._note_answer)
            ending = await connection.run(f"{socket.gethostname()}/{os.getpid()}")
        if not self._stopping:
            log.warning("lost %s, and cancelled its work: %s", address, ending)

    async def _dial(self, address: Address) -> socket.socket:
        with trio.move_on_after(HANDSHAKE_TIMEOUT):
            stream = await trio.open_tcp_stream(*address)
            with stream.socket:
                return sockets.adopt(stream.socket, self._tls, address.host)
        raise LinkError(f"no answer within {HANDSHAKE_TIMEOUT} s")

    def _note_answer(self, connection: FrontEndConnection) -> None:
        assert self._catalog is not None
        self._was_accepted |= bool(connection.accepted)
        if self._catalog.is_complete and len(connection.refused) == len(self._catalog.models):
            reasons = "; ".join(connection.refused.values())
            self._note_refusal(connection.address, f"refused by {connection.address}: {reasons}")

    def _note_refusal(self, address: Address, problem: str) -> None:
        self._refusals[address] = problem
        if not self._was_accepted and self._wanted <= self._refusals.keys():
            self._scope.cancel()
