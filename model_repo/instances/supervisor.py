"""Keep the instances of one version of a model running: each is a task that owns a process."""

import logging
import math
from collections.abc import Callable, Sized
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

import msgspec
import trio

from tercet.model_repo.config.folder import ModelFolder
from tercet.model_repo.instances.child_calls import ChildCallServer
from tercet.model_repo.instances.cores import usable_cores, with_share
from tercet.model_repo.instances.environments import open_environment
from tercet.model_repo.instances.forks import open_fork_server
from tercet.model_repo.instances.launch import open_host
from tercet.model_repo.instances.loading import Loaded, load_host, plan_instances
from tercet.model_repo.instances.process import HostGone, HostProcess
from tercet.model_repo.instances.snapshot import Snapshot, open_snapshot
from tercet.model_repo.instances.stamps import Stamp, stamp_files
from tercet.model_repo.instances.writers import bytes_written, files_open_for_writing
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
FINALIZE_TIMEOUT = 30  # An instance that is still finalizing after this long is killed.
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


@dataclass(slots=True, eq=False)
class _Instance:
    """An instance, through all the processes that run it."""

    load: link.Load
    first_load: trio.MemorySendChannel[Loaded | Problem]  # This is told how that load ended.
    admitted: trio.Event = field(default_factory=trio.Event)  # Those started with it have loaded.
    attached: trio.Event = field(default_factory=trio.Event)
    leaving: trio.Event = field(default_factory=trio.Event)
    starting: trio.CancelScope | None = None  # This is set while it is not serving.

    def leave(self) -> None:
        self.leaving.set()
        if self.starting is not None:
            self.starting.cancel()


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
        self.folder = folder
        self.killed = False  # An instance was killed while it was still finalizing.
        self._title = f"model '{folder.config.name}' version {version}"
        self._snapshot: Snapshot | None = None
        self._hosts: set[HostProcess] = set()
        self._written: set[Path] = set()
        self._bytes: dict[int, int] = {}  # The key is a process id.
        self._imported: Stamp = {}
        self._rebuilding = trio.Lock()
        self._open_child_calls = open_child_calls
        self._publish = publish
        self._cores = usable_cores()
        self._version = version
        self._model: InstanceOwner | None = None
        self._instances: set[_Instance] = set()
        self._stopping = trio.Event()

    async def run(self, task_status: trio.TaskStatus[Loaded]) -> None:
        """Run the instances. The task has started once all are ready, or raises `LoadError`."""
        log.info("loading %s", self._title)
        problem, loaded = None, trio.Event()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._log_progress, self._title, loaded)
            try:
                problem = await self._run(loaded, task_status)
            except LoadError as error:
                problem = error.problem
            loaded.set()
        if problem:
            raise LoadError(problem)

    async def resize(self, folder: ModelFolder, commit: Callable[[], None]) -> None:
        """Add and drain instances to suit the folder's counts, and leave the others running.

        `commit` is called once the new ones have loaded. Until then a `LoadError` or a cancel
        changes nothing.
        """
        assert self._snapshot is not None
        await trio.to_thread.run_sync(self._snapshot.note_config)
        await trio.lowlevel.checkpoint_if_cancelled()  # An unload may have ended `run` meanwhile.
        loads = {load.instance_name: load for load in plan_instances(folder, self._version)}
        kept = {i.load.instance_name: i for i in self._instances if not i.leaving.is_set()}
        log.info("%s goes from %d instances to %d", self._title, len(kept), len(loads))
        added, _ = await self._add([load for name, load in loads.items() if name not in kept])
        commit()
        self.folder = folder
        for name, instance in kept.items():
            if name in loads:
                instance.load = loads[name]
            else:
                instance.leave()
        await self._admit(added)

    def bytes_written(self) -> int:
        """Count what its hosts have written, as `writers.bytes_written` does."""
        self._bytes |= {host.pid: n for host in self._hosts if (n := bytes_written(host.pid))}
        return sum(self._bytes.values())

    def written(self) -> set[Path]:
        """Return what the model has written in its own folder, which is no change to the model."""
        for host in self._hosts:  # This finds what compiled code holds open, too.
            self._written |= files_open_for_writing(host.pid, self.folder.path)
        if self._snapshot is not None:
            self._written |= self._snapshot.written()
        return self._written

    def imported(self) -> Stamp:
        """Return the modules that only running the model has shown, as they were when seen."""
        if self._snapshot is not None:
            new = self._snapshot.imported() - self._imported.keys()
            self._imported |= stamp_files(self.folder.path, new)
        return self._imported

    def stop(self) -> None:
        """Let each instance finalize and exit. Cancelling `run` kills them instead."""
        self._stopping.set()
        for instance in self._instances:
            instance.leave()

    async def stop_after(self, event: trio.Event) -> None:
        """Call `stop` when the event is set. Return once anything has called `stop`."""
        await _wait_for_either(event, self._stopping)
        self.stop()

    async def _run(self, done: trio.Event, task_status: trio.TaskStatus[Loaded]) -> Problem | None:
        loads = plan_instances(self.folder, self._version)
        async with (
            open_environment(self.folder) as self._python,
            open_snapshot(self.folder, self._version) as self._snapshot,
            open_fork_server(with_share(self._python, self._cores, len(loads))),  # For restarts.
        ):
            try:
                async with trio.open_nursery() as self._nursery:
                    try:
                        instances, [loaded, *_] = await self._add(loads)
                        self._model = self._publish(loaded.spec)
                    except LoadError as error:
                        self._nursery.cancel_scope.cancel()
                        return error.problem
                    await self._admit(instances)
                    done.set()
                    task_status.started(loaded)
            finally:
                self.written()
                self.imported()
                self._snapshot = None
        return None

    async def _add(self, loads: list[link.Load]) -> tuple[list[_Instance], list[Loaded]]:
        """Start instances, which wait for `_admit`. If one cannot load, all of them end."""
        send, outcomes = trio.open_memory_channel[Loaded | Problem](math.inf)
        instances, loaded = [_Instance(load, send) for load in loads], []
        self._instances.update(instances)
        for instance in instances:
            self._nursery.start_soon(self._run_instance, instance, name=instance.load.instance_name)
        try:
            for _ in instances:
                if isinstance(outcome := await outcomes.receive(), Problem):
                    raise LoadError(outcome)
                loaded.append(outcome)
        except BaseException:
            for instance in instances:
                instance.leave()
            raise
        return instances, loaded

    async def _admit(self, instances: list[_Instance]) -> None:
        for instance in instances:
            instance.admitted.set()
        with trio.CancelScope(shield=True):  # This takes one turn of the loop.
            for instance in instances:
                await instance.attached.wait()

    async def _log_progress(self, what: str, done: trio.Event) -> None:
        began = trio.current_time()
        while True:
            with trio.move_on_after(_PROGRESS_INTERVAL):
                await done.wait()
                return
            log.info("still loading %s after %d s", what, trio.current_time() - began)

    async def _load(self, host: HostProcess, load: link.Load) -> Loaded:
        """Load a host, and if it comes later give it the files of the first load."""
        snapshot = self._snapshot
        assert snapshot is not None
        load = msgspec.structs.replace(load, **snapshot.addresses)
        if self._model is None:
            loaded = await load_host(host, self.folder, load)
            await trio.to_thread.run_sync(snapshot.note_loaded)
            return loaded
        async with self._rebuilding:
            path = await trio.to_thread.run_sync(snapshot.folder, set(self.written()))
        if path != self.folder.path:
            log.warning(
                "the files of %s have changed since its load, so instance '%s' restarts from "
                "those of the load, in %s",
                *(self._title, load.instance_name, path),
            )
        done = trio.Event()
        self._nursery.start_soon(self._log_progress, f"instance '{load.instance_name}'", done)
        try:
            load = msgspec.structs.replace(load, folder=str(path))
            loaded = await load_host(host, replace(self.folder, path=path), load)
        finally:
            done.set()
        async with self._rebuilding:
            now = await trio.to_thread.run_sync(snapshot.folder, set(self.written()))
        if path == self.folder.path != now:
            raise LoadError(Problem("its files changed while it was restarting"))
        return loaded

    async def _run_instance(self, instance: _Instance) -> None:
        backoff = 0.0
        try:
            while not instance.leaving.is_set():
                with trio.CancelScope() as instance.starting:
                    await trio.sleep(backoff)
                    try:
                        stable = await self._run_process(instance)
                    except* OSError as errors:  # The system may refuse another process.
                        stable, error = False, unwrap_group(errors, first=True)
                        self._failed(instance, Problem(f"cannot start a process: {error}"))
                    backoff = 0 if stable else min(_MAX_BACKOFF, max(_FIRST_BACKOFF, 2 * backoff))
        finally:
            self._instances.remove(instance)
            instance.attached.set()

    async def _run_process(self, instance: _Instance) -> bool:
        """Run one process to its end. Return whether the next may start with no backoff."""
        load = instance.load
        count = sum(not other.leaving.is_set() for other in self._instances)
        python = with_share(self._python, self._cores, max(1, count))
        async with AsyncExitStack() as stack:
            slot = trio.CancelScope()
            if not instance.admitted.is_set():  # A restart does not queue behind other models.
                await self._nursery.start(self._hold_start_slot, slot)
            stack.callback(slot.cancel)
            host = await stack.enter_async_context(open_host(load.instance_name, python))
            self._hosts.add(host)
            stack.callback(self._hosts.remove, host)
            opening = self._open_child_calls(self.folder.config.name, host)
            child_calls = await stack.enter_async_context(opening)
            try:
                loaded = await self._load(host, load)
                slot.cancel()
                self.written()  # What it holds open cannot be seen after a crash.
            except LoadError as error:
                self._failed(instance, error.problem)
                return False
            if not instance.admitted.is_set():
                instance.first_load.send_nowait(loaded)
                await instance.admitted.wait()
            instance.starting, model, started_at = None, self._model, trio.current_time()
            assert model is not None
            with model.attach(host, instance.load.instance_index) as state:
                if isinstance(child_calls, ChildCallServer) and isinstance(state, InstanceState):
                    child_calls.instance_state = state
                    host.wait_for_space = state.wait_for_space
                host.report_early(state)
                instance.attached.set()
                reason = await self._serve(instance, host, state)
        if not instance.leaving.is_set():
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

    async def _serve(self, instance: _Instance, host: HostProcess, state: InstanceReports) -> str:
        reason = ""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._stop_when_asked, instance, host, state)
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

    async def _stop_when_asked(
        self, instance: _Instance, host: HostProcess, state: InstanceReports
    ) -> None:
        await instance.leaving.wait()
        if isinstance(state, InstanceState) and not self._stopping.is_set():
            await _wait_for_either(state.drain(), self._stopping)
        self.bytes_written()  # They cannot be counted once it has ended.
        host.commands.send(link.Stop())
        for force in (host.interrupt, host.terminate):
            await trio.sleep(_STOP_GRACE)
            if state.batches:
                force()
        with trio.move_on_after(FINALIZE_TIMEOUT):
            await self._stopping.wait()  # The whole version's stop has a timeout of its own.
            return
        log.error(
            "killing instance '%s', whose finalize has not returned", instance.load.instance_name
        )
        host.terminate()

    def _failed(self, instance: _Instance, problem: Problem) -> None:
        if self._model is None or not instance.admitted.is_set():
            instance.first_load.send_nowait(problem)
            instance.leaving.set()
        else:
            log.error("instance '%s' could not come back: %s", instance.load.instance_name, problem)
            self._model.report_outage(problem.message)


async def _wait_for_either(*events: trio.Event) -> None:
    async def wait(event: trio.Event) -> None:
        await event.wait()
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        for event in events:
            nursery.start_soon(wait, event)
