"""Ports for a program that must be told its own before it starts.

They lie below those that the kernel deals out, so no other server or client is given one meanwhile.
Each test process claims its own thousand, so that several test runs can share a machine.
"""

import atexit
import os
import socket
from contextlib import suppress
from functools import cache
from itertools import cycle, islice


@cache
def _own_ports():
    claim = socket.socket(socket.AF_UNIX)
    atexit.register(claim.close)
    for first in range(10_000, 32_000, 1000):
        with suppress(OSError):
            claim.bind(f"\0tercet-test-ports-{first}")  # The kernel frees the name when we end.
            return islice(cycle(range(first, first + 1000)), os.getpid() % 1000, None)
    raise OSError("other test processes have claimed every range of ports")


def free_port():
    for port in islice(_own_ports(), 1000):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("none of this process's ports is free")


def free_ports(count):
    return [free_port() for _ in range(count)]
