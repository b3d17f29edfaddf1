"""Start Tercet or a peer on loopback, and measure it from outside."""

import http.client
import os
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil

from tests.support.ports import free_ports

TERCET = shlex.join([sys.executable, "-m", "tercet", "serve"])


class Running(NamedTuple):
    pid: int
    http_port: int
    grpc_port: int
    seconds_to_ready: float


def pss_mib(pid):
    """The proportional set size of a process and all its descendants."""
    root = psutil.Process(pid)
    return sum(p.memory_full_info().pss for p in [root, *root.children(recursive=True)]) / 2**20


def running(command, repository, *flags, stop_timeout=5, tls=None):
    """`command` is any that takes Triton's flags. It gets `stop_timeout` seconds to stop.

    `tls` is the client's context, if the flags turn TLS on.
    """
    ports = free_ports(3)
    arguments = [*shlex.split(command), f"--model-repository={repository}", *flags]
    for name, port in zip(("http", "grpc", "metrics"), ports, strict=True):
        arguments += [f"--{name}-address=127.0.0.1", f"--{name}-port={port}"]
    return started(arguments, ports, stop_timeout=stop_timeout, tls=tls)


@contextmanager
def started(arguments, ports, probe="/v2/health/ready", *, stop_timeout=5, cwd=None, tls=None):
    with tempfile.TemporaryDirectory() as folder, Path(folder, "output").open("w+") as output:
        start = time.monotonic()
        env = {"TERCET_TEST_JOURNAL": os.devnull} | os.environ
        process = subprocess.Popen(arguments, stdout=output, stderr=output, env=env, cwd=cwd)
        try:
            while not _is_ready(ports[0], probe, tls):
                if process.poll() is not None or time.monotonic() > start + 120:
                    output.seek(0)
                    sys.exit(f"{arguments[0]} did not start:\n{output.read()}")
                time.sleep(0.02)
            yield Running(process.pid, ports[0], ports[1], time.monotonic() - start)
        finally:
            _stop(process, stop_timeout)


def _stop(process, stop_timeout):
    with suppress(psutil.NoSuchProcess):
        children = psutil.Process(process.pid).children(recursive=True)
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(stop_timeout)
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.kill()
    process.kill()
    process.wait()


def _is_ready(port, path, tls):
    kind = partial(http.client.HTTPSConnection, context=tls) if tls else http.client.HTTPConnection
    connection = kind("127.0.0.1", port, timeout=5)
    try:
        connection.request("GET", path)
        return connection.getresponse().status == 200
    except OSError:
        return False
    finally:
        connection.close()
