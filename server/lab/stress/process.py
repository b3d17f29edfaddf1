"""Starts and stops the server of `--server-command`."""

import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

import trio

from tercet.server.client.answers import Broken, Malformed, Refused
from tercet.server.lab.stress.client import Client, StressError
from tercet.server.lab.stress.target import METADATA_TIMEOUT

_START_TIMEOUT = 600
_STOP_TIMEOUT = 2  # A faulty server may never finish its requests, so it is soon killed.
_GONE_TIMEOUT = 30
_POLL = 0.05
_TAIL = 1000
# This leads the server's process group, and ends the group if `tercet stress` is itself killed.
_GUARD = f"trap '' TERM; read _; kill -TERM 0; sleep {_STOP_TIMEOUT}; kill -KILL 0"


class ServerProcess:
    """Each method raises `StressError`."""

    def __init__(self, command: list[str], client: Client, model: str) -> None:
        self.on_progress: Callable[[], None] = lambda: None
        self._command = command
        self._client = client
        self._model = model
        self._running: ExitStack | None = None

    def restart(self) -> None:
        """Stop the server if it runs, start it, and wait until the model is ready."""
        end = time.monotonic() + (_GONE_TIMEOUT if self._running else 0)
        self.close()
        while trio.run(self._is_ready) is not None:
            if time.monotonic() > end:
                raise StressError("--server-command: another server already answers at --url")
            self._pause()
        running = self._running = ExitStack()
        log = running.enter_context(tempfile.TemporaryFile())  # noqa: SIM115 - The stack closes it.
        guard = subprocess.Popen(["/bin/sh", "-c", _GUARD], stdin=subprocess.PIPE, process_group=0)
        running.enter_context(guard)
        running.callback(_signal_group, guard.pid, signal.SIGKILL)
        try:
            server = subprocess.Popen(
                self._command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=guard.pid,
            )
        except OSError as error:
            raise StressError(f"--server-command: {self._command[0]}: {error.strerror}") from None
        running.callback(_stop, server, guard.pid)
        end = time.monotonic() + _START_TIMEOUT
        while not trio.run(self._is_ready):
            if server.poll() is not None or time.monotonic() > end:
                size = os.fstat(log.fileno()).st_size
                tail = os.pread(log.fileno(), _TAIL, max(0, size - _TAIL)).decode(errors="replace")
                problem = f"it exited with status {server.returncode}"
                if server.returncode is None:
                    problem = f"the model was not ready at --url after {_START_TIMEOUT} s"
                raise StressError(f"--server-command: {problem}: {tail.strip()}")
            self._pause()

    def close(self) -> None:
        running, self._running = self._running, None
        if running is not None:
            running.close()

    def _pause(self) -> None:
        self.on_progress()
        time.sleep(_POLL)

    async def _is_ready(self) -> bool | None:
        """Return None if no server answers at all."""
        answers = None
        with trio.move_on_after(METADATA_TIMEOUT), suppress(Broken, Malformed, Refused):
            await self._client.server_metadata()
            answers = False
            return await self._client.is_ready(self._model)
        return answers


def _stop(server: subprocess.Popen[bytes], group: int) -> None:
    _signal_group(group, signal.SIGTERM)
    try:
        server.wait(_STOP_TIMEOUT)
    except subprocess.TimeoutExpired:
        server.kill()
        server.wait()


def _signal_group(group: int, number: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(group, number)
