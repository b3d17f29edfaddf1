"""`tercet serve` as a guest in a user's program, which keeps its signals, collector and logging."""

import argparse
import logging
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    ExitStack,
    asynccontextmanager,
    nullcontext,
)
from pathlib import Path
from typing import NoReturn, TypeAlias

import trio

from tercet.model_repo.ipc.problems import LoadError
from tercet.model_repo.repository.embedding import embedding_repository
from tercet.model_repo.repository.manager import Repository
from tercet.scheduler.engine import Engine
from tercet.server.client.base import Client
from tercet.server.client.local import LocalClient
from tercet.server.net.port import PortError
from tercet.server.serve.endpoints import Endpoint
from tercet.server.serve.lifecycle import Owner, repositories_of, serve
from tercet.server.settings import parser as flags
from tercet.server.settings.fields import Settings
from tercet.server.state import ServerState
from tercet.server.system.terminal import printable
from tercet.server.telemetry.event_log import EventLogError

log = logging.getLogger("tercet")

StrPath: TypeAlias = str | os.PathLike[str]
Flag: TypeAlias = bool | float | StrPath | Sequence[str] | None

_NO_PORTS = {"allow_http": False, "allow_grpc": False, "allow_metrics": False}


class Server(LocalClient):
    """A client of the models in this process, which also says where others can reach them."""

    def __init__(self, engine: Engine, metadata: ServerState, endpoints: list[Endpoint]) -> None:
        super().__init__(engine, metadata)
        self.addresses: Mapping[str, str] = {e.flag: e.scheme + e.port.address for e in endpoints}
        """For each open port, by the name that its flags have: "http", "grpc", "metrics"."""


def open_engine(*repositories: StrPath, **settings: Flag) -> AbstractAsyncContextManager[Client]:
    """`open_server`, with no port."""
    return open_server(*repositories, **_NO_PORTS, **settings)


@asynccontextmanager
async def open_server(*repositories: StrPath, **settings: Flag) -> AsyncIterator[Server]:
    """Load and serve repositories. Each keyword is a flag of `tercet serve`, such as `http_port`.

    Leaving the block finishes the requests that the ports have accepted, and lets the models
    finalize. A cancel or an exception kills them instead. Raises `ValueError` for a wrong setting,
    `RuntimeError` if a model does not load, and `OSError` if a port or a file cannot be opened.
    """
    guest = _Guest(_parse(repositories, settings))
    try:
        async with trio.open_nursery() as nursery:
            server: Server = await nursery.start(guest.run, name="tercet")
            try:
                yield server
            finally:
                server._closed = True
            guest.stop()
        return
    except BaseExceptionGroup as group:
        if len(group.exceptions) > 1:
            raise
        [error] = group.exceptions  # The caller opened no nursery, so it expects no group.
    raise error


class _Guest(Owner):
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._stop, self._stops = trio.open_memory_channel[int](1)

    async def run(self, task_status: trio.TaskStatus[Server]) -> None:
        self._task_status, settings = task_status, self._settings
        try:
            with ExitStack() as stack:
                roots = repositories_of(settings)
                if settings.with_embeddings:  # It may have to download.
                    download = embedding_repository()
                    roots.append(await trio.to_thread.run_sync(stack.enter_context, download))
                await serve(settings, roots, owner=self)
        except BaseException as error:
            raise as_built_in(error) from None

    def stop(self) -> None:
        self._stop.send_nowait(0)

    def claim(self) -> AbstractContextManager[AsyncIterator[int]]:
        return nullcontext(self._stops)

    def loaded(self, repository: Repository) -> None:
        settings = self._settings
        if settings.exit_on_error:
            may_grow = settings.model_control_mode != "none" or settings.worker_port is not None
            check_loaded(repository, may_be_empty=may_grow)
        for state in repository.states:
            if state.problem:
                log.error("failed to load model %r: %s", state.name, printable(state.problem))
        for note in repository.notes:
            log.warning("%s", printable(note))

    def listening(self, engine: Engine, metadata: ServerState, endpoints: list[Endpoint]) -> None:
        self._task_status.started(Server(engine, metadata, endpoints))

    async def tend(self) -> None:
        pass  # The collector and the heap are the program's.


class _NotLoaded(Exception):
    pass


def check_loaded(repository: Repository, *, may_be_empty: bool = False) -> None:
    """Raises what `as_built_in` turns into a `RuntimeError`."""
    if failed := [state for state in repository.states if state.problem]:
        raise _NotLoaded("\n".join(f"model '{s.name}': {s.problem}" for s in failed))
    if not repository.states and not may_be_empty:
        raise _NotLoaded(f"no models in {', '.join(map(str, repository.roots))}")


def as_built_in(error: BaseException) -> BaseException:
    """An error that a user can mend, as a built-in one and out of its groups. Any other stays."""
    leaf = error
    while isinstance(leaf, BaseExceptionGroup) and len(leaf.exceptions) == 1:
        leaf = leaf.exceptions[0]
    if isinstance(leaf, LoadError | _NotLoaded):
        return RuntimeError(f"cannot load the repository: {leaf}")
    return OSError(str(leaf)) if isinstance(leaf, PortError | EventLogError) else error


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def _parse(repositories: Sequence[StrPath], settings: Mapping[str, Flag]) -> Settings:
    """Spell the keywords as flags for the command line's own parser, so the two cannot differ."""
    parser = _Parser(argument_default=argparse.SUPPRESS, allow_abbrev=False, add_help=False)
    flags.add_serve_flags(parser)
    switches = {flag for a in parser._actions if a.nargs == 0 for flag in a.option_strings}
    words = [f"--model-repository={Path(root)}" for root in repositories]
    for name, value in settings.items():
        flag = f"--{name.replace('_', '-')}"
        if name.startswith("log_"):
            raise ValueError(f"{name}: logging is the program's own; configure the logger 'tercet'")
        if isinstance(value, bool) and flag in switches:
            words += [flag] * value
        elif value is not None:
            words += [
                f"{flag}={v}" for v in (value if isinstance(value, list | tuple) else [value])
            ]
    options = vars(parser.parse_args(words))
    flags.check_flags(parser, options)
    return Settings(**options)
