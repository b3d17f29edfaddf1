"""Starts a host process, and ties its life to the server's."""

import fcntl
import os
import signal
import subprocess
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

import trio

from tercet.model_repo.instances.environments import SERVERS_OWN, Interpreter
from tercet.model_repo.instances.process import HostProcess
from tercet.model_repo.ipc import framing
from tercet.model_repo.logging import logs
from tercet.model_repo.logging.output import open_child_output


@asynccontextmanager
async def open_host(title: str, python: Interpreter = SERVERS_OWN) -> AsyncIterator[HostProcess]:
    """Start a host. Leaving the block kills it, and all that it started. `title` is for `ps`."""
    async with AsyncExitStack() as resources:
        stdout, stderr = await resources.enter_async_context(open_child_output())
        pairs = [map(resources.enter_context, framing.socket_pair()) for _ in range(3)]
        ours, theirs = zip(*pairs, strict=True)  # Each has the work, signal and reply sockets.
        for sock in ours:
            sock.setblocking(False)
        pipe, our_end = os.pipe()
        resources.callback(os.close, pipe)
        resources.callback(os.close, our_end)
        fds = [sock.fileno() for sock in theirs]
        process = await trio.lowlevel.open_process(
            [python.executable, "-P", "-u", "-m", "tercet.model_repo.host", *map(str, fds), title],
            env=python.variables,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            pass_fds=(*fds, pipe),
            start_new_session=True,  # A terminal's Ctrl-C is for the server alone.
        )
        try:
            kill_group_on_close(pipe, process.pid)
            for sock in theirs:
                sock.close()
            host = HostProcess(process, *ours)
            host.set_log_settings(logs.for_hosts())
            logs.listeners.add(host.set_log_settings)
            resources.callback(logs.listeners.remove, host.set_log_settings)
            async with trio.open_nursery() as nursery:
                host.start_tasks(nursery)
                yield host
                nursery.cancel_scope.cancel()
        finally:
            process.kill()
            with trio.CancelScope(shield=True):
                await process.wait()


def kill_group_on_close(pipe: int, group: int) -> None:
    """Have the kernel kill the process group when our end of this pipe closes, however we die.

    PR_SET_PDEATHSIG would miss the model's own children, and would fire when the thread that
    spawned the host retires. A watching thread would wait for the model to give up the GIL.
    """
    fcntl.fcntl(pipe, fcntl.F_SETOWN, -group)
    fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)
