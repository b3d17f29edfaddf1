"""`grpc.health.v1.Health`. As in Triton, any service name stands for the whole server.

Its two messages are the same on the wire as protobuf's wrapper types. Using those registers no
descriptor that could clash with a user's `grpc_health`.
"""

import trio
from google.protobuf.wrappers_pb2 import Int32Value, StringValue

from tercet.server.grpc.rpc import Rpc
from tercet.server.grpc.status import RpcError, Status
from tercet.server.metadata import Metadata

_SERVING = Int32Value(value=1).SerializeToString()
_NOT_SERVING = Int32Value(value=2).SerializeToString()
_WATCH_PERIOD = 0.25


async def check(metadata: Metadata, rpc: Rpc) -> None:
    await rpc.receive_one(StringValue.FromString)
    await rpc.send(_status(metadata))


async def watch(metadata: Metadata, draining: trio.Event, rpc: Rpc) -> None:
    await rpc.receive_one(StringValue.FromString)
    said = None
    while True:
        is_last = draining.is_set()
        if (status := _status(metadata)) != said:
            await rpc.send(said := status)
            rpc.stream.flush()
        if is_last:
            raise RpcError(Status.UNAVAILABLE, "Server is stopping")
        with trio.move_on_after(_WATCH_PERIOD):
            await draining.wait()


def _status(metadata: Metadata) -> bytes:
    return _SERVING if metadata.is_ready() else _NOT_SERVING
