"""The engine and its models, in a thread with a Trio run of its own.

pytest-trio starts a new run for each test and for each Hypothesis example, and nothing in a run can
outlive it. So models that are to be loaded once cannot live there.
"""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path

import trio

from tercet.model_repo.repository.manager import open_repository
from tercet.scheduler.engine import Engine, open_engine
from tercet.scheduler.events import Event
from tercet.scheduler.statistics import LiveRequest
from tercet.server.embedded import as_built_in, check_loaded
from tercet.server.lab.trace.invariants import Checker
from tercet.server.state import ServerState

_FINALIZE_TIMEOUT = 10  # Seconds in which models may finalize, before they are killed.
_POLL_INTERVAL = 0.002
_MAX_SHOWN = 10


class EngineThread:
    """Other threads may touch only `token`, through which they reach this one."""

    token: trio.lowlevel.TrioToken
    engine: Engine
    metadata: ServerState

    def __init__(self, roots: Sequence[Path]) -> None:
        self.problems: list[str] = []
        self._roots = roots
        self._checker = Checker()
        self._loaded = trio.Event()
        self._serving = trio.CancelScope()  # Cancelling it ends the run, and lets models finalize.
        self._this_load = trio.CancelScope()  # Cancelling it kills the models and reloads them.
        self._whole = trio.CancelScope()  # Its deadline bounds the finalizing.

    async def run(self, ready: Future[None]) -> None:
        with self._whole:
            while not self._serving.cancel_called:
                self._checker, self._this_load = Checker(), trio.CancelScope()
                with self._this_load:
                    await self._serve(ready)
            if not self._this_load.cancel_called:
                self.problems += map(str, self._checker.finish())

    def stop(self) -> None:
        self._serving.cancel()
        self._whole.relative_deadline = _FINALIZE_TIMEOUT if self._loaded.is_set() else 0

    async def loaded(self) -> Engine:
        await self._loaded.wait()
        return self.engine

    async def check(self, within: float) -> list[str]:
        """Wait for every request to be released, and return the problems since the last check."""
        engine = await self.loaded()
        with trio.move_on_after(within):
            while engine.statistics().live:  # noqa: ASYNC110 - It is read through snapshots.
                await trio.sleep(_POLL_INTERVAL)
        if stuck := engine.live_requests(_MAX_SHOWN):
            self.problems += [f"still alive after {within:g} s: {_describe(r)}" for r in stuck]
            # Stuck work would fail every later example too, and so mislead the shrinker.
            if engine is self.engine and self._loaded.is_set():
                self._loaded = trio.Event()
                engine.shut_down()
                self._this_load.cancel()
            await self.loaded()
        problems, self.problems = self.problems, []
        return problems

    async def _serve(self, ready: Future[None]) -> None:
        async with open_engine(record=self._record) as engine, open_repository(engine) as models:
            await models.load(self._roots)
            check_loaded(models)
            self.engine, self.metadata = engine, ServerState(engine, strict_readiness=True)
            self._loaded.set()
            if not ready.done():
                ready.set_result(None)
            self._serving = trio.CancelScope()
            with self._serving:
                await trio.sleep_forever()

    def _record(self, event: Event) -> None:
        self.problems += map(str, self._checker.feed(event))


def _describe(request: LiveRequest) -> str:
    cause = f", answered as {request.cause}" if request.cause else ""
    steps = "".join(f"; its step {_describe(step)}" for step in request.steps)
    return f"request {request.request} to '{request.model}' ({request.state}{cause}){steps}"


@contextmanager
def open_engine_thread(roots: Sequence[Path]) -> Iterator[EngineThread]:
    """Start the thread, and block until the models load. A failure raises `RuntimeError`."""
    engine_thread, running = EngineThread(roots), threading.Event()
    ready, ended = Future[None](), Future[None]()

    async def main() -> None:
        engine_thread.token = trio.lowlevel.current_trio_token()
        running.set()
        await engine_thread.run(ready)

    def run() -> None:
        try:
            trio.run(main)
        except BaseException as error:
            (ended if ready.done() else ready).set_exception(as_built_in(error))
        finally:
            running.set()

    thread = threading.Thread(target=run, name="tercet.testing", daemon=True)
    thread.start()
    running.wait()
    try:
        ready.result()
        yield engine_thread
    finally:
        with suppress(trio.RunFinishedError):
            engine_thread.token.run_sync_soon(engine_thread.stop)
        thread.join()
        if ended.done():
            ended.result()
