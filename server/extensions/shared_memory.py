"""System shared memory: regions that a client on this machine has registered.

A region is read and written as a file. If it were mapped, a client that shrank it would crash the
server with SIGBUS.
"""

import os
import stat
import weakref
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tercet.scheduler.conversions import check_cancelled
from tercet.scheduler.errors import Code, InferenceError
from tercet.scheduler.tensors import STRIDE, joined

_MAX_REGIONS = 4096
_MAX_NAME = 1024
_MAX_TRANSFER = 0x7FFF_F000


class _Region:
    """Its file stays open for as long as a request uses it, even once it is unregistered."""

    def __init__(self, name: str, key: str, offset: int, size: int) -> None:
        self.name, self.key, self.offset, self.size = name, key, offset, size
        file = key.removeprefix("/")
        try:
            if "/" in file:
                raise ValueError("a key is a name, with no slash after the first")
            self.fd = os.open(f"/dev/shm/{file}", os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
        except (OSError, ValueError) as error:
            why = getattr(error, "strerror", error)
            raise InferenceError(f"Unable to open shared memory region: '{key}': {why}") from None
        weakref.finalize(self, os.close, self.fd)
        found = os.fstat(self.fd)
        if not (stat.S_ISREG(found.st_mode) and 0 <= offset < offset + size <= found.st_size):
            raise InferenceError(
                f"failed to register shared memory region '{name}': invalid args: {size} bytes at "
                f"offset {offset} do not lie within the {found.st_size} of '{key}'"
            )


@dataclass(frozen=True, slots=True)
class Span:
    """Where one tensor is. Its methods block, and raise `InferenceError`."""

    region: _Region
    offset: int
    size: int

    def read(self) -> bytes:
        start = self.region.offset + self.offset
        data = joined(
            os.pread(self.region.fd, min(STRIDE, self.size - done), start + done)
            for done in range(0, self.size, STRIDE)
        )
        if len(data) < self.size:
            raise self._shrunk()
        return data

    def write(self, output: str, data: bytes | memoryview) -> None:
        if len(data) > self.size:
            raise InferenceError(
                f"shared memory size specified with the request for output '{output}' "
                f"({self.size} bytes) should be at least {len(data)} bytes to hold the results"
            )
        fd, start = self.region.fd, self.region.offset + self.offset
        if os.fstat(fd).st_size < start + len(data):
            raise self._shrunk()
        with suppress(OSError):
            written = 0
            for done in range(0, len(data), STRIDE):
                check_cancelled()
                written += os.pwrite(fd, memoryview(data)[done : done + STRIDE], start + done)
            if written == len(data):
                return
        raise InferenceError(f"/dev/shm has no room for output '{output}'", Code.UNAVAILABLE)

    def _shrunk(self) -> InferenceError:
        return InferenceError(f"shared memory region '{self.region.name}' has shrunk")


class Regions:
    """The regions that clients have registered. Each method raises `InferenceError`."""

    def __init__(self, *, allowed: bool = False, max_input: int = 0) -> None:
        self.allowed = allowed
        self.max_input = max_input  # One request's inputs may take this many bytes.
        self._regions: dict[str, _Region] = {}

    def register(self, name: str, key: str, offset: int, size: int) -> None:
        self._check_allowed()
        if name in self._regions:
            message = f"shared memory region '{name}' already in manager"
            raise InferenceError(message, Code.ALREADY_EXISTS)
        if not 0 < len(name) <= _MAX_NAME or len(self._regions) >= _MAX_REGIONS:
            raise InferenceError(
                f"there may be {_MAX_REGIONS} regions, with names of 1 to {_MAX_NAME} characters"
            )
        self._regions[name] = _Region(name, key, offset, size)

    def unregister(self, name: str) -> None:
        """Forget one region, or with no name all of them."""
        if name:
            self._regions.pop(name, None)
        else:
            self._regions.clear()

    def status(self, name: str) -> list[dict[str, Any]]:
        regions = [self._find(name, "system ")] if name else self._regions.values()
        return [
            {"name": r.name, "key": r.key, "offset": r.offset, "byte_size": r.size} for r in regions
        ]

    def span(self, name: str, offset: int, size: int) -> Span:
        self._check_allowed()
        region = self._find(name)
        if not 0 <= offset <= offset + size <= min(region.size, offset + _MAX_TRANSFER):
            raise InferenceError(
                f"Invalid offset + byte size for shared memory region: '{name}', which has "
                f"{region.size} bytes; got {size} at offset {offset}. A tensor is under 2 GiB"
            )
        return Span(region, offset, size)

    def _find(self, name: str, kind: str = "") -> _Region:
        if name not in self._regions:
            message = f"Unable to find {kind}shared memory region: '{name}'"
            raise InferenceError(message, Code.NOT_FOUND)
        return self._regions[name]

    def _check_allowed(self) -> None:
        if not self.allowed:
            raise InferenceError(
                "Client shared memory is disabled, since it lets a client read and write the "
                "server's /dev/shm: start the server with --allow-client-shm=true"
            )
