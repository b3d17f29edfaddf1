"""The calls that a worker's model makes while it loads or warms up, when no request is behind them.

Each waits for a front end, and for any model of this worker's that it needs to be offered there.
"""

import logging
import math
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from tercet.model_repo.instances.process import HostProcess
from tercet.model_repo.ipc import link
from tercet.server.workers.worker.catalog import Catalog
from tercet.server.workers.worker.child_call_router import ChildCallRouter
from tercet.server.workers.worker.front_end_connection import FrontEndConnection
from tercet.server.workers.worker.sessions import FrontEndSession

log = logging.getLogger("tercet")


class StartupCalls:
    def __init__(self, catalog: Catalog) -> None:
        self.loading: Counter[str] = Counter()  # This counts each model's unfinished versions.
        # An ensemble waits for its steps, and a loading model for the models that it calls.
        self.needs: dict[str, list[str]] = {}
        self._catalog = catalog

    @asynccontextmanager
    async def route_calls(self, name: str, host: HostProcess) -> AsyncIterator[None]:
        """Route a loading host's child calls, until the block ends."""
        # A host waits for its replies, which bounds this.
        send, receive = trio.open_memory_channel[link.ChildCallMessage](math.inf)
        host.on_child_call = send.send_nowait
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._route, name, receive, ChildCallRouter(host.reply))
            yield
            nursery.cancel_scope.cancel()

    async def _route(
        self,
        name: str,
        child_calls: trio.MemoryReceiveChannel[link.ChildCallMessage],
        router: ChildCallRouter,
    ) -> None:
        sessions: dict[FrontEndConnection, FrontEndSession] = {}
        try:
            async for child_call in child_calls:
                if isinstance(child_call, link.Read | link.Abandon):
                    router.forward(child_call)
                    continue
                connection = await self._wait_for_callee(name, child_call.model)
                if connection not in sessions:
                    sessions[connection] = connection.open_startup_session(name, router)
                router.begin(child_call, [], [sessions[connection]])
        finally:
            for connection, session in sessions.items():
                connection.close_startup_session(session)

    async def _wait_for_callee(self, caller: str, callee: str) -> FrontEndConnection:
        """Wait until a front end can run the callee, and return its connection."""
        catalog, needs = self._catalog, self.needs.setdefault(caller, [])
        catalog.open()
        if not catalog.connections:
            log.info("model '%s' is loading, and needs a front end to reach %r", caller, callee)
        needs.append(callee)
        try:
            while True:
                awaited = self._closure(callee)
                # A call in a cycle goes at once, and fails because its callee is not loaded.
                if caller in awaited or not any(self.loading[name] for name in awaited):
                    for connection in catalog.connections:
                        if connection.is_settled:
                            return connection
                await catalog.changed.park()
        finally:
            needs.remove(callee)

    def _closure(self, model: str) -> list[str]:
        """Return the model and all that it waits for, however indirectly."""
        found = [model]
        for name in found:
            found += [needed for needed in self.needs.get(name, ()) if needed not in found]
        return found
