"""`grpc.health.v1.Health`. As in Triton, any service name stands for the whole server.

Its two messages are the same on the wire as protobuf's wrapper types. Using those registers no
descriptor that could clash with a user's `grpc_health`.
"""

import trio
from google.protobuf.wrappers_pb2 import Int32Value, StringValue

from tercet.server.grpc.transport.rpc import Rpc
from tercet.server.grpc.transport.status import RpcError, Status
from tercet.server.state import ServerState

_SERVING = Int32Value(value=1).SerializeToString()
_NOT_SERVING = Int32Value(value=2).SerializeToString()
_WATCH_PERIOD = 0.25


async def check(metadata: ServerState, rpc: Rpc) -> None:
    await rpc.receive_one(StringValue.FromString)
    await rpc.send(_status(metadata))


class Watchers:
    """One watcher at a time polls, and the others wait in line, so that any number cost as one."""

    def __init__(self, metadata: ServerState, draining: trio.Event) -> None:
        self._metadata = metadata
        self._draining = draining
        self._polling = trio.StrictFIFOLock()
        self._status = b""
        self._changes = 0

    async def watch(self, rpc: Rpc) -> None:
        await rpc.receive_one(StringValue.FromString)
        said = None
        while True:
            is_last, changes = self._draining.is_set(), self._poll()
            if self._status != said:
                await rpc.send(said := self._status)
                rpc.stream.flush()
            if is_last:
                raise RpcError(Status.UNAVAILABLE, "Server is stopping")
            async with self._polling:
                while self._poll() == changes and not self._draining.is_set():
                    with trio.move_on_after(_WATCH_PERIOD):
                        await self._draining.wait()

    def _poll(self) -> int:
        """How many times the status has changed."""
        if (status := _status(self._metadata)) != self._status:
            self._status, self._changes = status, self._changes + 1
        return self._changes


def _status(metadata: ServerState) -> bytes:
    return _SERVING if metadata.is_ready() else _NOT_SERVING
