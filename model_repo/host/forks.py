"""The fork server: a process that imports what hosts have in common, and forks each of them.

Hosts then start in milliseconds, and share the memory of those modules. This process never sees a
model, and starts no thread.

A request is a host's title, with descriptors. The first is a status socket, which gets the host's
process id and later its exit status, or else an error number. The host keeps that socket open too,
so the server still sees the host end if this process has died.
"""

import ctypes
import gc
import importlib
import itertools
import os
import select
import signal
import socket
import sys
import sysconfig
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tercet.model_repo.ipc.forks import (
    MAX_DESCRIPTORS,
    MAX_TITLE,
    STATUS,
    TRIO_AND_ITS_NEEDS,
    Status,
)

_BACKENDS = ("python", "triton.backend", "native.backend")


def fork_hosts(requests: socket.socket) -> list[int]:
    """Fork a host for each request. This returns in each host, with its other descriptors."""
    for name in _BACKENDS:
        with suppress(Exception):  # A host that needs the module reports what is wrong.
            importlib.import_module(f"tercet.model_repo.backends.{name}")
    importlib.import_module("encodings.cp437")  # A snapshot's archive needs this.
    sysconfig.get_config_vars()
    gc.collect()
    gc.freeze()  # A host's collector would otherwise copy every page that it looks at.
    hosts: dict[int, socket.socket] = {}
    wakeups, wake = socket.socketpair()
    wake.setblocking(False)
    signal.set_wakeup_fd(wake.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda number, frame: None)
    poller = select.poll()
    for sock in (requests, wakeups):
        poller.register(sock, select.POLLIN)
    while True:
        if wakeups.fileno() in dict(poller.poll()):
            wakeups.recv(4096)
            _report_exits(hosts)
            continue
        title, descriptors, _, _ = socket.recv_fds(requests, MAX_TITLE, MAX_DESCRIPTORS)
        if not descriptors:
            raise EOFError
        status = socket.socket(fileno=descriptors.pop(0))
        try:
            if not (pid := os.fork()):
                break
            hosts[pid] = status
        except OSError as error:
            with status:
                _report(status, Status.FAILED, error.errno or 0)
        for descriptor in descriptors:
            os.close(descriptor)

    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for sock in (requests, wakeups, wake, *hosts.values()):
        sock.close()
    for descriptor in (status.fileno(), *descriptors):
        os.set_inheritable(descriptor, False)
    os.register_at_fork(after_in_child=status.close)
    os.setsid()
    _set_title(b"tercet host " + title)
    if random := sys.modules.get("numpy.random"):  # Python's own `random` sees to this itself.
        random.seed()
    for entry in [entry for entry, finder in sys.path_importer_cache.items() if finder is None]:
        del sys.path_importer_cache[entry]  # The folder may have been made since.
    _report(status, Status.STARTED, os.getpid())
    return descriptors


def forget_modules_in(folders: Sequence[Path]) -> None:
    """Let a model import its own module, though one of that name was imported before the fork."""
    own = {
        name
        for folder, name in itertools.product(folders, TRIO_AND_ITS_NEEDS)
        if any(map(os.path.isfile, (folder / f"{name}.py", folder / name / "__init__.py")))
    }
    for name in [name for name in sys.modules if name.partition(".")[0] in own]:
        del sys.modules[name]


def _report_exits(hosts: dict[int, socket.socket]) -> None:
    while hosts:
        pid, result = os.waitpid(-1, os.WNOHANG)
        if not pid:
            return
        if pid in hosts:
            with hosts.pop(pid) as status:
                _report(status, Status.EXITED, os.waitstatus_to_exitcode(result))


def _report(status: socket.socket, kind: Status, number: int) -> None:
    with suppress(OSError):  # The server no longer waits for this host.
        status.send(STATUS.pack(kind, number))


def _set_title(title: bytes) -> None:
    """Overwrite the command line that `ps` shows. Python has its own copy."""
    start, end = map(int, Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[45:47])
    if start:  # A sandbox may not say where it is.
        # Linux shows the text up to its first NUL, provided that the last byte is not one.
        size = end - start
        ctypes.memmove(start, title[: size - 2].ljust(size - 1, b"\0") + b" ", size)
