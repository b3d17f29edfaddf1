"""Keep the instances of one version of a model running: each is a task that owns a process."""

import logging
from collections.abc import Callable, Sized
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import msgspec
import trio

from tercet.model_repo.config.folder import ModelFolder
from tercet.model_repo.instances.child_calls import ChildCallServer
from tercet.model_repo.instances.cores import usable_cores, with_share
from tercet.model_repo.instances.environments import Interpreter, open_environment
from tercet.model_repo.instances.forks import open_fork_server
from tercet.model_repo.instances.launch import open_host
from tercet.model_repo.instances.loading import Loaded, load_host, plan_instances
from tercet.model_repo.instances.process import HostGone, HostProcess
from tercet.model_repo.instances.snapshot import Snapshot, open_snapshot
from tercet.model_repo.instances.stamps import Stamp, files_open_for_writing, stamp_files
from tercet.model_repo.ipc import link
from tercet.model_repo.ipc.problems import LoadError, Problem
from tercet.scheduler.exception_groups import unwrap_group
from tercet.scheduler.instance import Reports
from tercet.scheduler.instance_state import InstanceState
from tercet.scheduler.spec import ModelSpec
from tercet.scheduler.statistics import Counters

log = logging.getLogger("tercet")

# Each restart waits twice as long as the one before, until an instance stays up for `_STABLE` s.
_FIRST_BACKOFF = 0.1
_MAX_BACKOFF = 5
_STABLE = 10
# At shutdown, abandoned work has this long before it is interrupted, and again before it is killed.
_STOP_GRACE = 1
# Processes start a few at a time, but one that is slow to load holds up others only this long.
_START_SLOT_TIMEOUT = 2
_PROGRESS_INTERVAL = 10  # A load that goes on is logged this often.

_start_slots = trio.lowlevel.RunVar[trio.CapacityLimiter]("start slots")


class InstanceReports(Reports, Protocol):
    """An `InstanceState`, or what stands for one in a worker."""

    @property
    def batches(self) -> Sized: ...


class InstanceOwner(Protocol):
    """A `DynamicBatcher`, or what stands for one in a worker."""

    counters: Counters

    def attach(
        self, instance: HostProcess, index: int, /
    ) -> AbstractContextManager[InstanceReports]: ...

    def report_outage(self, reason: str) -> None: ...


class Supervisor:
    def __init__(
        self,
        folder: ModelFolder,
        version: int,
        publish: Callable[[ModelSpec], InstanceOwner],
        open_child_calls: Callable[[str, HostProcess], AbstractAsyncContextManager[object]],
    ) -> None:
        """Plan the version's instances. A missing file raises `LoadError`.

        `publish` is called once all the instances have loaded. `open_child_calls` is given the
        model's name and each new host, and is entered for the life of that host.
        """
        folder.check_files(version)
        self.killed = False  # An instance was killed while it was still finalizing.
        self._title = f"model '{folder.config.name}' version {version}"
        self._snapshot: Snapshot | None = None
        self._hosts: set[HostProcess] = set()
        self._written: set[Path] = set()
        self._imported: Stamp = {}
        self._rebuilding = trio.Lock()
        self._open_child_calls = open_child_calls
        self._publish = publish
        self._cores = usable_cores()
        self._folder = folder
        self._loads = plan_instances(folder, version)
        self._model: InstanceOwner | None = None
        self._loaded: list[Loaded] = []
        self._first_problem: Problem | None = None
        self._all_loaded = trio.Event()
        self._attached = trio.Event()  # This is also set if the first load fails.
        self._stopping = trio.Event()
        self._restarts: set[trio.CancelScope] = set()  # These instances are not yet serving.

    async def run(self, task_status: trio.TaskStatus[Loaded]) -> None:
        """Run the instances. The task has started once all are ready, or raises `LoadError`."""
        log.info("loading %s", self._title)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._log_progress, self._title, self._attached)
            try:
                await self._run(task_status)
            except LoadError as error:
                self._first_problem = error.problem
            self._attached.set()
        if self._first_problem:
            raise LoadError(self._first_problem)

    def written(self) -> set[Path]:
        """Return what the model has written in its own folder, which is no change to the model."""
        for host in self._hosts:  # This finds what compiled code holds open, too.
            self._written |= files_open_for_writing(host.pid, self._folder.path)
        if self._snapshot is not None:
            self._written |= self._snapshot.written()
        return self._written

    def imported(self) -> Stamp:
        """Return the modules that only running the model has shown, as they were when seen."""
        if self._snapshot is not None:
            new = self._snapshot.imported() - self._imported.keys()
            self._imported |= stamp_files(self._folder.path, new)
        return self._imported

    def stop(self) -> None:
        """Let each instance finalize and exit. Cancelling `run` kills them instead."""
        self._stopping.set()
        for scope in self._restarts:
            scope.cancel()

    async def stop_after(self, event: trio.Event) -> None:
        """Call `stop` when the event is set. Return once anything has called `stop`."""

        async def watch() -> None:
            await event.wait()
            self.stop()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(watch)
            await self._stopping.wait()
            nursery.cancel_scope.cancel()

    async def _run(self, task_status: trio.TaskStatus[Loaded]) -> None:
        async with (
            open_environment(self._folder) as self._python,
            open_snapshot(self._folder, self._loads[0].version) as self._snapshot,
        ):
            try:
                async with trio.open_nursery() as self._nursery:
                    for load in self._loads:
                        self._nursery.start_soon(self._run_instance, load, name=load.instance_name)
                    await self._attached.wait()
                    if self._first_problem is None:
                        task_status.started(self._loaded[0])
                    else:
                        self._nursery.cancel_scope.cancel()
            finally:
                self.written()
                self.imported()
                self._snapshot = None

    async def _log_progress(self, what: str, done: trio.Event) -> None:
        began = trio.current_time()
        while True:
            with trio.move_on_after(_PROGRESS_INTERVAL):
                await done.wait()
                return
            log.info("still loading %s after %d s", what, trio.current_time() - began)

    async def _load(self, host: HostProcess, load: link.Load) -> Loaded:
        """Load a host, and on a restart give it the files of the first load."""
        snapshot = self._snapshot
        assert snapshot is not None
        load = msgspec.structs.replace(load, **snapshot.addresses)
        if self._model is None:
            loaded = await load_host(host, self._folder, load)
            await trio.to_thread.run_sync(snapshot.note_loaded)
            return loaded
        async with self._rebuilding:
            path = await trio.to_thread.run_sync(snapshot.folder, set(self.written()))
        if path != self._folder.path:
            log.warning(
                "the files of %s have changed since its load, so instance '%s' restarts from "
                "those of the load, in %s",
                *(self._title, load.instance_name, path),
            )
        done = trio.Event()
        self._nursery.start_soon(self._log_progress, f"instance '{load.instance_name}'", done)
        try:
            load = msgspec.structs.replace(load, folder=str(path))
            loaded = await load_host(host, replace(self._folder, path=path), load)
        finally:
            done.set()
        async with self._rebuilding:
            now = await trio.to_thread.run_sync(snapshot.folder, set(self.written()))
        if path == self._folder.path != now:
            raise LoadError(Problem("its files changed while it was restarting"))
        return loaded

    async def _run_instance(self, load: link.Load) -> None:
        python = with_share(self._python, self._cores, len(self._loads))
        async with open_fork_server(python):  # It is kept for a restart.
            await self._keep_running(load, python)

    async def _keep_running(self, load: link.Load, python: Interpreter) -> None:
        backoff = 0.0
        while not self._stopping.is_set():
            with trio.CancelScope() as restart:
                self._restarts.add(restart)
                await trio.sleep(backoff)
                try:
                    stable = await self._run_process(load, python, restart)
                except* OSError as errors:  # The system may refuse another process.
                    stable, error = False, unwrap_group(errors, first=True)
                    self._failed(load, Problem(f"cannot start a process: {error}"))
                backoff = 0 if stable else min(_MAX_BACKOFF, max(_FIRST_BACKOFF, 2 * backoff))
            self._restarts.discard(restart)
            if self._model is None:
                return

    async def _run_process(
        self, load: link.Load, python: Interpreter, restart: trio.CancelScope
    ) -> bool:
        """Run one process to its end. Return whether the next may start with no backoff."""
        async with AsyncExitStack() as stack:
            slot = trio.CancelScope()
            if self._model is None:  # A restart does not queue behind other models.
                await self._nursery.start(self._hold_start_slot, slot)
            stack.callback(slot.cancel)
            host = await stack.enter_async_context(open_host(load.instance_name, python))
            self._hosts.add(host)
            stack.callback(self._hosts.remove, host)
            opening = self._open_child_calls(self._folder.config.name, host)
            child_calls = await stack.enter_async_context(opening)
            try:
                loaded = await self._load(host, load)
                slot.cancel()
                self.written()  # What it holds open cannot be seen after a crash.
                model = await self._wait_for_others(loaded) if self._model is None else self._model
            except LoadError as error:
                self._failed(load, error.problem)
                return False
            self._restarts.remove(restart)
            started_at = trio.current_time()
            with model.attach(host, load.instance_index) as state:
                if isinstance(child_calls, ChildCallServer) and isinstance(state, InstanceState):
                    child_calls.instance_state = state
                    host.wait_for_space = state.wait_for_space
                host.report_early(state)
                self._attached.set()
                reason = await self._serve(host, state)
        if not self._stopping.is_set():
            model.counters.restarts += 1
            if host.terminated:
                reason = "it was stuck in cancelled work"
            log.warning("replacing instance '%s': %s", load.instance_name, reason)
        return host.terminated or trio.current_time() - started_at > _STABLE

    async def _hold_start_slot(self, slot: trio.CancelScope, task_status: trio.TaskStatus) -> None:
        """Hold one of the slots that all supervisors share, until the process has loaded."""
        _start_slots.set(_start_slots.get(trio.CapacityLimiter(max(4, self._cores))))
        async with _start_slots.get():
            task_status.started()
            with slot:
                await trio.sleep(_START_SLOT_TIMEOUT)

    async def _wait_for_others(self, loaded: Loaded) -> InstanceOwner:
        self._loaded.append(loaded)
        if len(self._loaded) == len(self._loads):
            self._model = self._publish(loaded.spec)
            self._all_loaded.set()
        await self._all_loaded.wait()
        assert self._model is not None
        return self._model

    async def _serve(self, host: HostProcess, state: InstanceReports) -> str:
        reason = ""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._stop_when_asked, host, state)
            try:
                await host.report_to(state)
            except HostGone as error:
                reason = str(error)
            except trio.Cancelled:
                if self._stopping.is_set():
                    self.killed = True
                    log.error("killing %s, whose finalize has not returned", self._title)
                raise
            nursery.cancel_scope.cancel()
        return reason

    async def _stop_when_asked(self, host: HostProcess, state: InstanceReports) -> None:
        await self._stopping.wait()
        host.commands.send(link.Stop())
        for force in (host.interrupt, host.terminate):
            await trio.sleep(_STOP_GRACE)
            if state.batches:
                force()

    def _failed(self, load: link.Load, problem: Problem) -> None:
        if self._model is None:
            self._first_problem = self._first_problem or problem
            self._attached.set()
        else:
            log.error("instance '%s' could not come back: %s", load.instance_name, problem)
            self._model.report_outage(problem.message)
