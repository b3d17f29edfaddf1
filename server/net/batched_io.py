"""Writes many connections' replies in one go, and reads their next requests in another.

A system call costs more than its own time, because the Python code after it runs with the
processor's caches and branch predictions cold. So a busy port makes its calls back to back, and
its connections' tasks run in between with none. That also spares each a trip through Trio's epoll.
"""

import select
from typing import TYPE_CHECKING

import outcome
import trio
from trio.lowlevel import Abort, Task, current_task, reschedule, wait_task_rescheduled

if TYPE_CHECKING:
    from tercet.server.net.connection import Connection

CHUNK = 1 << 16


class BatchedIO:
    def __init__(self, epoll: select.epoll) -> None:
        self._epoll = epoll
        self._waiting: dict[int, tuple[Task, Connection]] = {}
        # A connection stays in the epoll until it has input that no exchange waits for.
        self._watched: set[int] = set()
        self.unsent: dict[int, bytes] = {}
        self._writer = trio.lowlevel.ParkingLot()

    async def exchange(self, peer: "Connection", reply: bytes) -> tuple[bytes, bytes]:
        """Send the reply in the loop's next turn, and then wait for input.

        Returns what could not be sent and what was received, of which one at least is empty. An
        error or the end of the input is left for the caller's own next call on the socket to find.
        """
        fd = peer.socket.fileno()
        if not self.unsent:
            self._writer.unpark()
        self.unsent[fd] = reply
        self._waiting[fd] = current_task(), peer

        def abort(_: object) -> Abort:
            del self._waiting[fd]
            self.unsent.pop(fd, None)
            return Abort.SUCCEEDED

        result: tuple[bytes, bytes] = await wait_task_rescheduled(abort)
        return result

    def flush(self) -> None:
        unsent, self.unsent, now = self.unsent, {}, trio.current_time()
        for fd, reply in unsent.items():
            task, peer = self._waiting[fd]
            try:
                sent = peer.socket.send(reply)
            except OSError:
                sent = 0
            if sent == len(reply) and (fd in self._watched or self._watch(fd)):
                peer.idle_since, peer.is_unused = now, True
            else:
                del self._waiting[fd]
                reschedule(task, outcome.Value((reply[sent:], b"")))

    async def write(self) -> None:
        while True:
            self.flush()
            await self._writer.park()

    async def read(self) -> None:
        while True:
            await trio.lowlevel.wait_readable(self._epoll)
            self._receive_all()

    def _receive_all(self) -> None:
        received = []
        for fd, _ in self._epoll.poll(0):
            if fd in self._waiting and fd not in self.unsent:
                task, peer = self._waiting.pop(fd)
                peer.idle_since, peer.is_unused = None, False
                try:
                    received.append((task, peer.socket.recv(CHUNK)))
                except OSError:
                    received.append((task, b""))
            else:
                self.forget(fd)
        for task, data in received:
            reschedule(task, outcome.Value((b"", data)))

    def forget(self, fd: int) -> None:
        """Stop watching a socket. The port calls this before it closes one."""
        if fd in self._watched:
            self._watched.remove(fd)
            self._epoll.unregister(fd)

    def _watch(self, fd: int) -> bool:
        try:
            self._epoll.register(fd, select.EPOLLIN)
        except OSError:  # The kernel has no room for another watch.
            return False
        self._watched.add(fd)
        return True
