"""Carries the data of large tensors between the server and one host, through shared memory.

Each direction has a ring buffer. The sender copies data in, and writes on the work socket how much
it has put there. The receiver copies that out, and writes the count back on a socket of the rings'
own. So no tensor is ever a view of memory that the other side can change.

The memory is a file with no name, which only these two processes hold. The kernel frees it when
both have ended, and it does not count against the size of /dev/shm.
"""

import fcntl
import mmap
import os
import socket
import struct
from collections import deque

from tercet.model_repo.ipc import linux
from tercet.scheduler.tensors import STRIDE, Data

COUNT = struct.Struct("<I")
RING_SIZE = STRIDE


def new_memory() -> int:
    """Return a descriptor of memory for two rings. It takes no pages until it is used."""
    descriptor = linux.memfd_create("tercet tensors", sealable=True)
    os.ftruncate(descriptor, 2 * RING_SIZE)
    # If a host could shrink the file, the server would die of SIGBUS.
    fcntl.fcntl(descriptor, linux.F_ADD_SEALS, linux.F_SEAL_SHRINK)
    return descriptor


class Rings:
    def __init__(self, memory: int, freed: socket.socket, *, is_host: bool) -> None:
        """The caller may close `memory` afterwards. `freed` carries the counts."""
        self.socket = freed
        self._map = mmap.mmap(memory, 2 * RING_SIZE)
        self._out, self._in = (0, RING_SIZE) if is_host else (RING_SIZE, 0)
        self._put = self._taken = 0  # Each is a position in its ring.
        self._free = RING_SIZE

    def close(self) -> None:
        self._map.close()

    def put(self, pending: deque[Data]) -> bytes:
        """Move what fits from `pending` into the ring, and return the counts to send for it.

        Raises `ConnectionError` if the other side has gone.
        """
        counts = b""
        if self._free < sum(map(len, pending)):
            self._read_freed()
        while pending:
            data = memoryview(pending[0])
            if not (size := min(len(data), self._free, RING_SIZE - self._put)):
                break
            start = self._out + self._put
            self._map[start : start + size] = data[:size]
            self._put, self._free = (self._put + size) % RING_SIZE, self._free - size
            counts += COUNT.pack(size)
            pending.popleft()
            if size < len(data):
                pending.appendleft(data[size:])
        return counts

    def take(self, target: memoryview, size: int) -> None:
        """Copy the next piece to the start of `target`. A wrong size raises `ValueError`."""
        if not 0 < size <= min(len(target), RING_SIZE - self._taken):
            raise ValueError(f"a ring cannot hold a piece of {size} bytes there")
        start = self._in + self._taken
        with memoryview(self._map) as whole:
            target[:size] = whole[start : start + size]
        self._taken = (self._taken + size) % RING_SIZE
        try:
            self.socket.send(COUNT.pack(size), socket.MSG_DONTWAIT)
        except BlockingIOError:
            raise ValueError("the sender has put more in the ring than was free") from None
        except ConnectionError:
            pass  # The work socket still has what the sender wrote before it ended.

    def _read_freed(self) -> None:
        try:
            counts = self.socket.recv(1024 * COUNT.size, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return
        if not counts or len(counts) % COUNT.size:
            raise ConnectionResetError
        self._free += sum(size for [size] in COUNT.iter_unpack(counts))
