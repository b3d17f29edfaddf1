"""Lend the server's terminal to the debuggers of its hosts, until the server stops."""

import fcntl
import os
from functools import cache


def debugger_descriptors() -> list[int]:
    """Return the arguments of `host.debugger.install`, or nothing if there is no terminal."""
    return list(_shared()[:2])


def release_debuggers() -> None:
    """Let every model that is at a breakpoint run on, and stop at no other."""
    for descriptor in _shared()[2:]:
        os.write(descriptor, b"x")


@cache
def _shared() -> tuple[int, ...]:
    is_usable = os.isatty(0) and fcntl.fcntl(0, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDWR
    return (os.dup(0), *os.pipe()) if is_usable else ()
