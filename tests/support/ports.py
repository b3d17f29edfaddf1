"""Ports for a program that must be told its own before it starts.

They lie below those that the kernel deals out, so no other server or client is given one meanwhile.
Each pytest worker has its own thousand.
"""

import os
import socket
from contextlib import suppress
from itertools import cycle, islice

_FIRST = 10_000 + 1000 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 20)
_turns = islice(cycle(range(_FIRST, _FIRST + 1000)), os.getpid() % 1000, None)


def free_port():
    for port in islice(_turns, 1000):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError(f"no port from {_FIRST} on is free")


def free_ports(count):
    return [free_port() for _ in range(count)]
