"""The server's side of a fork server, and of the processes that it forks.

Hosts share a fork server only if a fresh process would start alike for each of them. It has their
Python, variables and working folder, so whatever a library reads as it is imported is right.
"""

import array
import os
import socket
import subprocess
import sysconfig
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress

import trio

from tercet.model_repo.instances.environments import Interpreter
from tercet.model_repo.instances.lifeline import Lifeline
from tercet.model_repo.instances.terminal import debugger_descriptors
from tercet.model_repo.ipc.forks import MAX_TITLE, STATUS, Status
from tercet.model_repo.logging.output import open_child_output

_TITLE = "fork-server".ljust(MAX_TITLE)  # Each host writes its own title over this one.


class ForkedProcess:
    """This is like a `trio.Process`, but another process is its parent."""

    def __init__(self, pid: int, status: trio.socket.SocketType, lifeline: Lifeline) -> None:
        self.pid = pid
        self.kill = lifeline.cut
        self._status = status
        self._lock = trio.Lock()
        self._returncode: int | None = None

    async def wait(self) -> int | None:
        """Return its exit status, or None if the fork server died before it could report that."""
        async with self._lock:
            while report := await self._status.recv(STATUS.size):
                _, self._returncode = STATUS.unpack(report)
                self._status.shutdown(socket.SHUT_RD)
        return self._returncode


class ForkServer:
    """Its process starts when it is first needed, and again if it has died."""

    def __init__(self, python: Interpreter) -> None:
        self.users = 0
        self._python = python
        self._lock = trio.Lock()
        self._resources = AsyncExitStack()
        self._requests: trio.socket.SocketType | None = None

    @asynccontextmanager
    async def fork(self, title: str, descriptors: Sequence[int]) -> AsyncIterator[ForkedProcess]:
        """Start a process, or raise `OSError`. Leaving the block kills its process group."""
        with ExitStack() as resources:
            resources.callback((lifeline := Lifeline()).cut)
            passed = [lifeline.theirs, *descriptors]
            try:
                pid, status = await self._request(title, passed, resources)
            except ConnectionError:  # The fork server has died, so this starts another.
                pid, status = await self._request(title, passed, resources)
            with suppress(ProcessLookupError):  # It has ended already, as `wait` will say.
                lifeline.tie(pid)
            process = ForkedProcess(pid, status, lifeline)
            try:
                yield process
            finally:
                process.kill()
                with trio.CancelScope(shield=True):
                    await process.wait()

    async def aclose(self) -> None:
        self._requests = None
        with trio.CancelScope(shield=True):
            await self._resources.aclose()

    async def _request(
        self, title: str, descriptors: list[int], resources: ExitStack
    ) -> tuple[int, trio.socket.SocketType]:
        async with self._lock:
            status, theirs = trio.socket.socketpair(type=socket.SOCK_SEQPACKET)
            resources.enter_context(status)
            try:
                with theirs:
                    self._requests = self._requests or await self._start()
                    rights = array.array("i", [theirs.fileno(), *descriptors])
                    await self._requests.sendmsg(
                        [title.encode()[:MAX_TITLE]],
                        [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)],
                    )
                if not (report := await status.recv(STATUS.size)):
                    raise ConnectionResetError(f"{self._python.executable} ended as it started")
            except ConnectionError:
                await self.aclose()
                raise
        kind, number = STATUS.unpack(report)
        if kind == Status.STARTED:
            return number, status
        raise OSError(os.strerror(number) if kind == Status.FAILED else "it ended at once")

    async def _start(self) -> trio.socket.SocketType:
        async with AsyncExitStack() as resources:
            stdout, stderr = await resources.enter_async_context(open_child_output())
            ours, theirs = trio.socket.socketpair(type=socket.SOCK_SEQPACKET)
            resources.enter_context(ours)
            with theirs:
                resources.callback((lifeline := Lifeline()).cut)
                passed = [theirs.fileno(), lifeline.theirs, *debugger_descriptors()]
                program = [self._python.executable, "-P", "-u", "-m", "tercet.model_repo.host"]
                process = await trio.lowlevel.open_process(
                    [*program, *map(str, passed), _TITLE],
                    env=self._python.variables,
                    stdin=subprocess.DEVNULL,
                    stdout=stdout,
                    stderr=stderr,
                    pass_fds=passed,
                    start_new_session=True,  # A terminal's Ctrl-C is for the server alone.
                )
            resources.push_async_callback(process.wait)
            resources.callback(process.kill)
            lifeline.tie(process.pid)
            self._resources = resources.pop_all()
        return ours


_servers: trio.lowlevel.RunVar[dict[object, ForkServer]] = trio.lowlevel.RunVar("fork servers")


@asynccontextmanager
async def open_fork_server(python: Interpreter) -> AsyncIterator[ForkServer]:
    """Share a fork server, which ends when its last user leaves."""
    variables = dict(os.environ if python.variables is None else python.variables)
    key = (python.executable, frozenset(variables.items()), *_surroundings())
    _servers.set(table := _servers.get({}))
    server = table.setdefault(key, ForkServer(Interpreter(python.executable, variables)))
    server.users += 1
    try:
        yield server
    finally:
        server.users -= 1
        if not server.users:
            del table[key]
            await server.aclose()


def _surroundings() -> list[object]:
    """Identify the working folder, and the last time that a package was installed or removed."""
    found: list[object] = []
    with suppress(OSError):
        found.append(os.readlink("/proc/self/cwd"))  # noqa: PTH115
        found.append(os.stat(sysconfig.get_path("purelib")).st_mtime_ns)  # noqa: PTH116
    return found
