"""Start the servers that a config lists, as children of the proxy."""

import logging
import os
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from urllib.parse import urlsplit

import trio

from tercet.model_repo.instances.lifeline import kill_group_on_close
from tercet.model_repo.ipc.problems import LoadError, Problem
from tercet.server.llm.proxy.config import Config
from tercet.server.openai.api_key import KEY_VARIABLE

log = logging.getLogger("tercet")

_READY = b" tercet: ready"


def commands(config: Config) -> dict[str, list[str]]:
    """Return each server's command, by its URL. Raises `LoadError`."""
    if (engine := config.context.engine) != "tercet":
        raise LoadError(Problem(f"--start-servers cannot start {engine}", "start it yourself"))
    found: dict[str, list[str]] = {}
    for phase in (config.context, config.generation):
        flags = phase.server
        if (model := flags.pop("model", None)) is None:
            raise LoadError(Problem("to start the servers, the config must name their 'model'"))
        for url in phase.urls:
            parts = urlsplit(url)
            if parts.scheme != "http":
                raise LoadError(Problem(f"cannot start {url} with TLS", "start it with tercet llm"))
            given = flags | {"http_address": parts.hostname, "http_port": parts.port}
            words = [f"--{name.replace('_', '-')}={value}" for name, value in given.items()]
            command = [sys.executable, "-P", "-m", "tercet", "llm", *words, "--", model]
            if found.setdefault(url, command) != command:
                raise LoadError(Problem(f"{url} is in both phases, which set it up differently"))
    return found


async def run_servers(
    servers: dict[str, list[str]], keys: dict[str, str | None], task_status: trio.TaskStatus[None]
) -> None:
    """Run the servers until cancelled. Start when all are ready, or raise `LoadError`."""
    async with trio.open_nursery() as running:
        async with trio.open_nursery() as starting:
            for url, command in servers.items():
                starting.start_soon(running.start, _run, url, command, keys[url])
        task_status.started()


async def _run(
    url: str, command: list[str], key: str | None, task_status: trio.TaskStatus[None]
) -> None:
    is_ready, rest = False, b""
    async with _open_server(command, key) as process:
        assert process.stdout is not None
        async for data in process.stdout:
            *lines, rest = (rest + data).split(b"\n")
            for line in lines:
                if line.endswith(_READY) and not is_ready:
                    is_ready = True
                    task_status.started()
                else:
                    print(f"[{url}] {line.decode(errors='replace')}", file=sys.stderr)
        status = await process.wait()
    if not is_ready:
        raise LoadError(Problem(f"server {url} did not start (status {status}): see above"))
    log.error("server %s has exited, with status %d", url, status)


@asynccontextmanager
async def _open_server(command: list[str], key: str | None) -> AsyncIterator[trio.Process]:
    variables = {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    if key:  # Every user of the machine could read it on a command line.
        variables[KEY_VARIABLE] = key
    with ExitStack() as resources:
        their_end, our_end = os.pipe()
        resources.callback(os.close, their_end)
        resources.callback(os.close, our_end)
        run = partial(
            trio.run_process,
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | variables,
            check=False,
            pass_fds=[their_end],
            start_new_session=True,  # Ctrl-C is for the proxy, which must drain first.
        )
        async with trio.open_nursery() as nursery:
            process: trio.Process = await nursery.start(run)
            kill_group_on_close(their_end, process.pid)
            yield process
