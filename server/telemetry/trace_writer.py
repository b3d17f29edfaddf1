"""Writes trace files in a thread, so that the server never waits for the disk.

A file is a whole JSON list after each write, and may be moved or removed at any time.
"""

import errno
import logging
import os
from pathlib import Path

import trio

from tercet.server.extensions.trace_settings import TraceSettings

log = logging.getLogger("tercet")

_BUFFER_BYTES = 16 << 20
_FOLDER_BYTES = 128 << 20  # Any client may turn tracing on, so the server's own folder has a limit.
_BLOCK = 4096  # A file takes at least this many bytes of a disk.
_GATHER = 0.05  # Writes are this many seconds apart,
_RETRY = 2  # or this many after a failure.
_FINAL_TIMEOUT = 5


class TraceWriter:
    def __init__(self, settings: TraceSettings) -> None:
        self._settings = settings
        self._appended: list[bytes] = []  # These go to the trace file itself.
        self._numbered: list[bytes] = []  # Each of these goes to a file of its own.
        self._buffered = 0
        self._used = 0  # This is never less than the size of the server's own folder.
        self._next_number = 0
        self._has_begun = False
        self._is_losing = False
        self._ending = False
        self._wake = trio.Event()
        self._scope = trio.CancelScope(shield=True)
        self._thread = trio.CapacityLimiter(1)  # Requests may have all of the shared ones.

    def write(self, records: bytes, *, numbered: bool) -> None:
        """`records` are JSON objects with commas between them."""
        if self._buffered >= _BUFFER_BYTES:
            self._report_loss("the disk is behind")
            return
        (self._numbered if numbered else self._appended).append(records)
        self._buffered += len(records)
        self._wake.set()

    def end(self) -> None:
        self._ending = True
        self._scope.relative_deadline = _FINAL_TIMEOUT
        self._wake.set()

    async def run(self) -> None:
        with self._scope:
            while self._buffered or not self._ending:
                await self._wake.wait()
                self._wake = trio.Event()
                pause = await self._flush() if self._buffered else 0
                if not self._ending:
                    await trio.sleep(pause)

    async def _flush(self) -> float:
        """Write what is buffered, and return how long to wait before the next write."""
        work = self._appended, self._numbered
        self._appended, self._numbered, self._buffered = [], [], 0
        try:
            await trio.to_thread.run_sync(
                self._save, *work, abandon_on_cancel=True, limiter=self._thread
            )
        except OSError as error:
            self._report_loss(error.strerror or str(error))
            return _RETRY
        self._is_losing = False
        return _GATHER

    def _report_loss(self, why: str) -> None:
        if not self._is_losing:
            log.error("traces for %s are being dropped: %s", self._settings.file, why)
        self._is_losing = True

    def _save(self, appended: list[bytes], numbered: list[bytes]) -> None:
        path = self._settings.file
        assert path is not None
        if self._settings.has_own_folder:
            size = sum(map(len, appended)) + sum(len(each) + _BLOCK for each in numbered)
            self._reserve(path.parent, size + len(appended))
        for records in numbered:
            Path(f"{path}.{self._next_number}").write_bytes(b"[%b]" % records)
            self._next_number += 1
        if appended:
            self._append(path, b",".join(appended))

    def _append(self, path: Path, records: bytes) -> None:
        """As in Triton, the first write replaces the file of an earlier run."""
        flags = os.O_WRONLY | os.O_CREAT | (0 if self._has_begun else os.O_TRUNC)
        with os.fdopen(os.open(path, flags, 0o666), "wb") as file:
            self._has_begun = True
            if size := file.seek(0, os.SEEK_END):
                file.seek(size - 1)  # The comma takes the place of the closing bracket.
            file.write((b",%b]" if size else b"[%b]") % records)

    def _reserve(self, folder: Path, size: int) -> None:
        folder.mkdir(0o700, exist_ok=True)  # Someone may have cleaned the temporary folder.
        if folder.lstat().st_uid != os.geteuid():
            raise OSError(errno.EPERM, "its folder now belongs to another user")
        if self._used + size > _FOLDER_BYTES:
            self._used = sum(entry.stat().st_size + _BLOCK for entry in os.scandir(folder))
        if self._used + size > _FOLDER_BYTES:
            advice = "remove its files, or name a file with --trace-config triton,file=PATH"
            raise OSError(errno.ENOSPC, f"its folder may hold {_FOLDER_BYTES >> 20} MiB; {advice}")
        self._used += size
