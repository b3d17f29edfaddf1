"""Runs the server inside a user's program, which keeps its own signals, collector and logging."""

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
from typing import NoReturn, TypeAlias

import trio

from tercet.model_repo.ipc.problems import LoadError
from tercet.model_repo.repository.embedding import embedding_repository
from tercet.model_repo.repository.manager import Repository
from tercet.scheduler.engine import Engine
from tercet.scheduler.exception_groups import unwrap_group
from tercet.server.client.base import Client
from tercet.server.client.local import LocalClient
from tercet.server.net.port import PortError
from tercet.server.serve.endpoints import Endpoint
from tercet.server.serve.lifecycle import ProcessHooks, repositories_of, serve
from tercet.server.settings.checks import flag_name
from tercet.server.settings.fields import Settings
from tercet.server.settings.parser import add_serve_flags, take_settings
from tercet.server.state import ServerState
from tercet.server.system.signals import NO_SIGNAL
from tercet.server.system.terminal import printable
from tercet.server.telemetry.event_log import EventLogError

log = logging.getLogger("tercet")

StrPath: TypeAlias = str | os.PathLike[str]
Flag: TypeAlias = bool | float | StrPath | Sequence[str] | None

_NO_PORTS = {"allow_http": False, "allow_grpc": False, "allow_metrics": False}


class Server(LocalClient):
    """A client of the models in this process, which also says where others can reach them."""

    def __init__(self, engine: Engine, state: ServerState, endpoints: list[Endpoint]) -> None:
        super().__init__(engine, state)
        self.addresses: Mapping[str, str] = {e.flag: e.scheme + e.port.address for e in endpoints}
        """The address of each open port, under "http", "grpc", "metrics" or "worker"."""


def open_engine(*repositories: StrPath, **settings: Flag) -> AbstractAsyncContextManager[Client]:
    """Load repositories as `open_server` does, but open no port."""
    return open_server(*repositories, **_NO_PORTS, **settings)


@asynccontextmanager
async def open_server(*repositories: StrPath, **settings: Flag) -> AsyncIterator[Server]:
    """Load and serve repositories. Each keyword is a flag of `tercet serve`, such as `http_port`.

    Leaving the block finishes the requests that the ports have accepted, and lets the models
    finalize. A cancel or an exception kills them instead. Raises `ValueError` for a wrong setting,
    `RuntimeError` if a model does not load, and `OSError` if a port or a file cannot be opened.
    """
    embedded = _Embedded(_parse(repositories, settings))
    try:
        async with trio.open_nursery() as nursery:
            server: Server = await nursery.start(embedded.run, name="tercet")
            try:
                yield server
            finally:
                server._closed = True
            embedded.stop()
        return
    except BaseExceptionGroup as group:
        if len(group.exceptions) > 1:
            raise
        [error] = group.exceptions  # The caller opened no nursery, so it expects no group.
    raise error


class _Embedded(ProcessHooks):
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
                await serve(settings, roots, hooks=self)
        except BaseException as error:
            raise as_built_in(error) from None

    def stop(self) -> None:
        self._stop.send_nowait(NO_SIGNAL)

    def set_up(self) -> AbstractContextManager[AsyncIterator[int]]:
        return nullcontext(self._stops)

    def loaded(self, repository: Repository) -> None:
        settings = self._settings
        if settings.exit_on_error:
            may_grow = settings.model_control_mode != "none" or settings.worker_port is not None
            check_loaded(repository, may_be_empty=may_grow)
        for load in repository.states:
            if load.problem:
                log.error("failed to load model %r: %s", load.name, printable(load.problem))
        for note in repository.notes:
            log.warning("%s", printable(note))

    def listening(self, engine: Engine, state: ServerState, endpoints: list[Endpoint]) -> None:
        self._task_status.started(Server(engine, state, endpoints))

    def stopping(self) -> None:
        pass  # The program may open another server, whose models can stop at breakpoints too.

    async def housekeeping(self) -> None:
        pass  # The program manages its own collector and heap.


class _NotLoaded(Exception):
    pass


def check_loaded(repository: Repository, *, may_be_empty: bool = False) -> None:
    """Raise an error if any model failed to load. `as_built_in` makes it a `RuntimeError`."""
    if failed := [state for state in repository.states if state.problem]:
        raise _NotLoaded("\n".join(f"model '{s.name}': {s.problem}" for s in failed))
    if not repository.states and not may_be_empty:
        raise _NotLoaded(f"no models in {', '.join(map(str, repository.roots))}")


def as_built_in(error: BaseException) -> BaseException:
    """Turn an error that the user can mend into a built-in one. Return any other as it is."""
    leaf = unwrap_group(error)
    if isinstance(leaf, LoadError | _NotLoaded):
        return RuntimeError(f"cannot load the repository: {leaf}")
    return OSError(str(leaf)) if isinstance(leaf, PortError | EventLogError) else error


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def _parse(repositories: Sequence[StrPath], settings: Mapping[str, Flag]) -> Settings:
    """Spell the keywords as flags for the command line's own parser, so the two cannot differ."""
    parser = _Parser(allow_abbrev=False, add_help=False)
    add_serve_flags(parser)
    words = [f"--model-repository={os.fspath(root)}" for root in repositories]
    for name, value in settings.items():
        if name.startswith("log_"):
            raise ValueError(f"{name}: logging is the program's own; configure the logger 'tercet'")
        if value is not None:
            values = value if isinstance(value, list | tuple) else [value]
            words += [f"{flag_name(name)}={item}" for item in values]
    return take_settings(parser, vars(parser.parse_args(words)))
