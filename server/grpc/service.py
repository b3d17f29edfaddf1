"""Serves gRPC on a port, with one session for each connection."""

import ssl

import trio

from tercet.scheduler.engine import Engine
from tercet.server.extensions.headers import HeaderRules
from tercet.server.grpc.methods import router
from tercet.server.grpc.transport.limits import Limits
from tercet.server.grpc.transport.quota import Resources
from tercet.server.grpc.transport.rpc import Handler, Rpc
from tercet.server.grpc.transport.session import Session
from tercet.server.grpc.transport.status import RpcError, Status
from tercet.server.net.connection import Connection
from tercet.server.net.tls import secured
from tercet.server.state import ServerState


class GrpcService:
    def __init__(
        self,
        engine: Engine,
        state: ServerState,
        rules: HeaderRules,
        limits: Limits,
        tls: ssl.SSLContext | None,
    ) -> None:
        self._resources = Resources(limits, state.memory)
        self._tls = tls
        self._draining = trio.Event()
        self._router = router(engine, state, rules, self._draining)

    async def serve(self, connection: Connection) -> None:
        await self._run(connection, self._router, self._draining)

    async def refuse(self, connection: Connection, reason: str) -> None:
        # Clients show a call's status, and hide why a connection was closed.
        told = trio.Event()

        async def handler(rpc: Rpc) -> None:
            told.set()
            raise RpcError(Status.UNAVAILABLE, reason)

        await self._run(connection, handler, told)

    async def drain(self) -> None:
        self._draining.set()

    async def _run(self, connection: Connection, handler: Handler, draining: trio.Event) -> None:
        transport = secured(connection, self._tls)
        await Session(transport, handler, self._resources, connection).run(draining)
