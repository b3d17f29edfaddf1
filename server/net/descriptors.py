"""Keep the connections of all ports from taking the descriptors that the server itself needs."""

import logging
import resource
from pathlib import Path

from tercet.server.net.connection import Connection

log = logging.getLogger("tercet")

_LEAST_RESERVE = 64
_FOR_REFUSALS = 16  # This much of the reserve is for connections that are being refused.


class Descriptors:
    def __init__(self, max_connections: int) -> None:
        self.connections: dict[Connection, None] = {}  # The oldest comes first.
        self.refused: set[Connection] = set()
        self.capacity = 0
        self._max_connections = max_connections

    def measure(self) -> None:
        """Find how many connections fit. The first port to listen does so, once models load."""
        if self.capacity:
            return
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        reserve = max(_LEAST_RESERVE, limit // 16)
        self.capacity = max(1, limit - len(list(Path("/proc/self/fd").iterdir())) - reserve)
        if self.capacity < self._max_connections:
            log.warning(
                "the limit of %d open files leaves room for %d connections on all ports, and "
                "--max-connections is %d: past that, idle ones are closed. Raise `ulimit -n`",
                limit,
                self.capacity,
                self._max_connections,
            )

    @property
    def are_short(self) -> bool:
        return len(self.connections) >= self.capacity

    @property
    def are_exhausted(self) -> bool:
        """Whether no descriptor is left even for telling a connection that it is refused."""
        return len(self.connections) + len(self.refused) >= self.capacity + _FOR_REFUSALS

    def close_idle(self) -> bool:
        """Close the oldest connection that has no request, if there is one."""
        for connection in self.connections:
            if connection.is_unused and not connection.has_input():
                connection.is_unused = False
                connection.abort()
                return True
        return False
