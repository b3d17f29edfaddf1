"""Serves `grpc.health.v1.Health`. As in Triton, any service name stands for the whole server.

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


async def check(state: ServerState, rpc: Rpc) -> None:
    await rpc.receive_one(StringValue.FromString)
    await rpc.send(_status(state))


class Watchers:
    """One watcher at a time polls, and the others queue, so that any number cost as one."""

    def __init__(self, state: ServerState, draining: trio.Event) -> None:
        self._state = state
        self._draining = draining
        self._polling = trio.StrictFIFOLock()
        self._status = b""
        self._changes = 0

    async def watch(self, rpc: Rpc) -> None:
        await rpc.receive_one(StringValue.FromString)
        sent = None
        while True:
            is_last, changes = self._draining.is_set(), self._poll()
            if self._status != sent:
                await rpc.send(sent := self._status)
                rpc.stream.flush()
            if is_last:
                raise RpcError(Status.UNAVAILABLE, "Server is stopping")
            async with self._polling:
                while self._poll() == changes and not self._draining.is_set():
                    with trio.move_on_after(_WATCH_PERIOD):
                        await self._draining.wait()

    def _poll(self) -> int:
        """Read the status, and return how many times it has changed."""
        if (status := _status(self._state)) != self._status:
            self._status, self._changes = status, self._changes + 1
        return self._changes


def _status(state: ServerState) -> bytes:
    return _SERVING if state.is_ready() else _NOT_SERVING
