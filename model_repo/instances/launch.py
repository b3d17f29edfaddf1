"""Start a host process, and connect it to the server."""

import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing

import trio

from tercet.model_repo.instances.environments import SERVERS_OWN, Interpreter
from tercet.model_repo.instances.forks import open_fork_server
from tercet.model_repo.instances.process import HostProcess
from tercet.model_repo.ipc import framing
from tercet.model_repo.ipc.rings import Rings, new_memory
from tercet.model_repo.logging import logs


@asynccontextmanager
async def open_host(title: str, python: Interpreter = SERVERS_OWN) -> AsyncIterator[HostProcess]:
    """Start a host. Leaving the block kills it, and all that it started. `title` is for `ps`."""
    async with AsyncExitStack() as resources:
        forks = await resources.enter_async_context(open_fork_server(python))
        pairs = [map(resources.enter_context, framing.socket_pair()) for _ in range(4)]
        ours, theirs = zip(*pairs, strict=True)  # Each has work, signal, reply and ring sockets.
        for sock in ours:
            sock.setblocking(False)
        memory = new_memory()
        try:
            rings = resources.enter_context(closing(Rings(memory, ours[3], is_host=False)))
            descriptors = [
                memory,
                *(sock.fileno() for sock in theirs),
            ]  # The host's `main` gets these.
            process = await resources.enter_async_context(forks.fork(title, descriptors))
        finally:
            os.close(memory)
        for sock in theirs:
            sock.close()
        host = HostProcess(process, rings, *ours[:3])
        host.set_log_settings(logs.for_hosts())
        logs.listeners.add(host.set_log_settings)
        resources.callback(logs.listeners.remove, host.set_log_settings)
        async with trio.open_nursery() as nursery:
            host.start_tasks(nursery)
            yield host
            nursery.cancel_scope.cancel()
