"""Standard output and error that never make their writer wait.

A pipe, a socket or a terminal stops its writers when nobody reads it, so each is replaced with one
that `output_relay` reads. That works for C libraries too, and what a process wrote just before it
crashed is still delivered. A file needs no relay.
"""

import atexit
import fcntl
import os
import select
import signal
import stat
import subprocess
import sys
import termios
import tty
from collections.abc import AsyncIterator, Iterable
from contextlib import ExitStack, asynccontextmanager, suppress

import trio

from tercet.model_repo.logging import logs

_STANDARD = (1, 2)
_DRAIN_TIMEOUT = 1  # A relay's last writes are awaited this long. Then it goes on alone.
_PIPE_SIZE = 1 << 20

_Identity = tuple[int, int]
_relayed: set[_Identity] = set()  # A relay already reads these outputs of this process.


class _Relay:
    """A relay process. `inputs` maps each destination to the descriptor to write to instead."""

    def __init__(self, destinations: list[int]) -> None:
        ends: dict[_Identity, int] = {}  # Streams that share a destination keep their order.
        passed: list[int] = []
        with ExitStack() as theirs:
            for destination in destinations:
                if _identity(destination) not in ends:
                    source, ends[_identity(destination)] = _open_like(destination)
                    passed += source, os.dup(destination)
            self.finished, alive = os.pipe()  # It is readable once the relay has ended.
            for descriptor in (*passed, alive):
                theirs.callback(os.close, descriptor)
            # It inherits the mask, since a service manager signals every process at a stop.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
            theirs.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            program = [sys.executable, "-P", "-m", "tercet.model_repo.logging.output_relay"]
            subprocess.run(
                [*program, logs.current.log_format, *map(str, passed)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=(*passed, alive),
                start_new_session=True,
                check=True,
            )
        self.inputs = {destination: ends[_identity(destination)] for destination in destinations}

    def close_inputs(self) -> None:
        for end in set(self.inputs.values()):
            os.close(end)


def relay_own_output() -> None:
    """Relay a command's output, and so its children's. Call this once the log is configured."""
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:  # No pipe may take a closed one's place.
        os.set_inheritable(spare, True)
    os.close(spare)
    if not (destinations := _blocking({*_STANDARD, *logs.file_descriptors()})):
        return
    relay = _Relay(destinations)
    originals = {destination: os.dup(destination) for destination in destinations}
    _redirect(relay.inputs)
    relay.close_inputs()
    _relayed.update(map(_identity, destinations))

    @atexit.register
    def finish() -> None:
        _redirect(originals)
        poller = select.poll()
        poller.register(relay.finished)
        poller.poll(1000 * _DRAIN_TIMEOUT)


@asynccontextmanager
async def open_child_output() -> AsyncIterator[tuple[int | None, int | None]]:
    """Give a child its `stdout` and `stderr`, relayed if this process's own are not already."""
    if not (destinations := _blocking(_STANDARD)):
        yield None, None
        return
    relay = await trio.to_thread.run_sync(_Relay, destinations)
    try:
        yield relay.inputs.get(1), relay.inputs.get(2)
    finally:
        relay.close_inputs()
        with trio.move_on_after(_DRAIN_TIMEOUT, shield=True):
            await trio.lowlevel.wait_readable(relay.finished)
        os.close(relay.finished)


def _blocking(descriptors: Iterable[int]) -> list[int]:
    found = []
    for descriptor in descriptors:
        with suppress(OSError):  # It is closed.
            mode = os.fstat(descriptor).st_mode
            can_block = stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) or os.isatty(descriptor)
            if can_block and _identity(descriptor) not in _relayed:
                found.append(descriptor)
    return found


def _identity(descriptor: int) -> _Identity:
    status = os.fstat(descriptor)
    return status.st_dev, status.st_ino


def _open_like(destination: int) -> tuple[int, int]:
    """Open a pipe, or a pseudo-terminal if the destination is one, since programs look for it."""
    if os.isatty(destination):
        source, end = os.openpty()
        tty.setraw(end)
        termios.tcsetwinsize(end, termios.tcgetwinsize(destination))
    else:
        source, end = os.pipe()
        with suppress(PermissionError):  # The user's pipes have used up their allowance.
            fcntl.fcntl(end, fcntl.F_SETPIPE_SZ, _PIPE_SIZE)
    return source, end


def _redirect(targets: dict[int, int]) -> None:
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    for descriptor, target in targets.items():
        os.dup2(target, descriptor, inheritable=descriptor in _STANDARD)
