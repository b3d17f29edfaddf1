"""What the connections of a port share, and one connection's part of it."""

from tercet.server.grpc.transport import limits
from tercet.server.grpc.transport.status import RpcError, Status
from tercet.server.net.memory import Memory, RequestBudget
from tercet.server.net.pacing import Pacer, TimeShare


class Resources:
    def __init__(self, bounds: limits.Limits, memory: Memory) -> None:
        self.limits = bounds
        self.memory = memory
        # Calls may stay open for ever, so their metadata must not be able to fill the account.
        self.metadata = RequestBudget(limits.MAX_ALL_METADATA, whole=memory.requests)
        self.pacer = Pacer()
        self.streams = 0  # This counts the open ModelStreamInfer calls.
        self.spare_tasks = 0
        self.idle_calls = 0
        self.idle_connections = 0  # This counts the connections that have an idle call.

    @property
    def stream_window(self) -> int:
        """Windows shrink as streams multiply, so that what is sent ahead fits the budget."""
        return min(limits.STREAM_WINDOW, self.memory.requests.limit // 4 // (self.streams or 1))


class Quota:
    def __init__(self, resources: Resources) -> None:
        self.resources = resources
        self.time = TimeShare(resources.pacer)
        self.has_left = False  # The connection is over, and its calls are being ended.
        self._idle_calls = 0

    def check_new_call(self) -> None:
        """Raise `RpcError` if this connection has used its part of the server's idle calls."""
        if self.resources.idle_calls >= limits.MAX_IDLE_CALLS:
            part = limits.IDLE_CALL_RESERVE // self.resources.idle_connections
            if self._idle_calls >= max(part, limits.LEAST_IDLE_CALLS):
                raise RpcError(
                    Status.UNAVAILABLE,
                    f"the server has {limits.MAX_IDLE_CALLS} open calls with no request in a "
                    f"model, and this connection has {self._idle_calls} of them: close some",
                )

    def count_idle(self, change: int) -> None:
        """`change` is 1 or -1."""
        before = self._idle_calls
        self._idle_calls = after = before + change
        self.resources.idle_calls += change
        if not (before and after):
            self.resources.idle_connections += change
