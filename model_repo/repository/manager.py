"""The models that are served, and how they are loaded, replaced and unloaded.

A new version is ready before the old one leaves the front door, and both change in one turn of the
event loop. A load that fails or is cancelled changes nothing that was being served. The repository
owns each load, so one goes on when its caller leaves.
"""

import os
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path

import trio

from tercet.model_repo.config.folder import ModelFolder
from tercet.model_repo.config.options import DEFAULT_OPTIONS, LoadOptions
from tercet.model_repo.config.spec import build_spec
from tercet.model_repo.instances.loading import Loaded, plan_instances
from tercet.model_repo.instances.supervisor import Supervisor
from tercet.model_repo.ipc.problems import LoadError, Problem
from tercet.model_repo.repository.catalog import (
    Catalog,
    Scanner,
    Stamp,
    find_models,
    stamp_of_version,
    without,
)
from tercet.model_repo.repository.control import Control, Mode
from tercet.model_repo.repository.ensembles import Draft, Ensembles
from tercet.model_repo.repository.overrides import Override
from tercet.scheduler.call import Call
from tercet.scheduler.dynamic_batcher import DynamicBatcher
from tercet.scheduler.engine import Engine
from tercet.scheduler.model import Model
from tercet.scheduler.rate_limiter import ResourceError
from tercet.scheduler.spec import ModelSpec

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"

_FINALIZE = 30  # Seconds in which a retired model may finalize, before it is killed.
_MOST_QUEUED = 32  # Different loads of one model that wait for their turn.


class Redo(IntEnum):
    """What a load does again, although its files have not changed."""

    NOTHING = 0
    FAILED = 1
    ALL = 2


@dataclass(slots=True)
class _Load:
    """A load that has been asked for by name."""

    done: trio.Event = field(default_factory=trio.Event)
    failures: list[str] | None = None  # None if it was cut short.


@dataclass(frozen=True, slots=True)
class LoadState:
    name: str
    version: int | None
    problem: Problem | None = None
    remark: str = ""
    waiting: bool = False  # An ensemble whose steps are to come from workers.


@dataclass(frozen=True, slots=True)
class _Version:
    model: DynamicBatcher
    loaded: Loaded
    source: tuple[Override | None, Stamp]  # It needs no reload while this stays the same.


@dataclass(slots=True)
class Entry:
    """A model that has been asked for."""

    versions: dict[int, _Version] = field(default_factory=dict)
    problems: dict[int | None, Problem] = field(default_factory=dict)  # Of the last attempt.
    notes: list[Problem] = field(default_factory=list)
    override: Override | None = None
    stamp: Stamp | None = None  # As of the last attempt.
    by_name: bool = False  # It was asked for itself, and not only as the step of an ensemble.
    required: bool = False  # It was asked for at the start, so the server is not ready without it.
    loads: set[trio.CancelScope] = field(default_factory=set)
    lock: trio.Lock = field(default_factory=trio.Lock)
    unloaded: list[int] = field(default_factory=list)  # Versions that the index still lists.
    partial: bool = False  # Some versions are served, and others have never loaded.
    processes: set[Supervisor] = field(default_factory=set)  # Those that have not ended.
    queued: dict[tuple[Override | None, Redo], _Load] = field(default_factory=dict)
    written: set[Path] = field(default_factory=set)  # By the model, in its own folder.
    changed_by_load: set[Path] = field(default_factory=set)  # During the last, in poll mode.

    def sources(self, stamp: Stamp) -> Stamp:
        """Without what the model has written itself, such as a log."""
        for supervisor in self.processes:
            self.written |= supervisor.written()
        return without(stamp, self.written)


class Repository:
    def __init__(
        self,
        engine: Engine,
        nursery: trio.Nursery,
        *,
        options: LoadOptions,
        remote: bool,
        mode: Mode,
        allow_upload: bool,
    ) -> None:
        self.engine = engine
        self.roots: Sequence[Path] = ()
        self.entries: dict[str, Entry] = {}
        self.ensembles = Ensembles(engine)
        self.control = Control(self, mode, allow_upload=allow_upload)
        # In poll mode: waits until a model's files have come to rest.
        self.settle: Callable[[str, Catalog], Awaitable[None]] | None = None
        self.killed = False  # At the end, a model was killed while it was still finalizing.
        self._stopped = False
        self._nursery = nursery
        self._options = options
        self._remote = remote
        self._notes: list[Problem] = []
        self._supervisors: set[Supervisor] = set()
        self._load_limiter = trio.CapacityLimiter(max(4, os.cpu_count() or 1))
        self._scanner = Scanner(())
        self._readers = trio.CapacityLimiter(2)  # More threads would keep the GIL from the loop.
        self._waits: Counter[tuple[str, str]] = Counter()  # Loads that wait for other loads.

    @property
    def states(self) -> list[LoadState]:
        return [state for name in sorted(self.entries) for state in self.states_of(name)]

    @property
    def notes(self) -> list[Problem]:
        notes = [*self._notes, *(note for entry in self.entries.values() for note in entry.notes)]
        return list(dict.fromkeys(notes))

    def states_of(self, name: str) -> list[LoadState]:
        entry = self.entries[name]
        states = [LoadState(name, n, remark=v.loaded.remark) for n, v in entry.versions.items()]
        states += [LoadState(name, n, problem) for n, problem in entry.problems.items()]
        if (wanted := self.ensembles.entries.get(name)) is not None:
            states += [LoadState(name, model.spec.version) for model in wanted.models]
            steps = wanted.newest.specs[0].steps
            absent = [s.model for s in steps if not self.engine.versions(s.model)]
            for spec in wanted.newest.specs if wanted.problem else ():
                if self._remote and absent and all(map(self._may_come, absent)):
                    remark = f"for {', '.join(dict.fromkeys(absent))}"
                    states.append(LoadState(name, spec.version, remark=remark, waiting=True))
                else:
                    states.append(LoadState(name, spec.version, wanted.problem))
        return sorted(states, key=lambda state: state.version or 0)

    async def load(self, roots: Sequence[Path], names: Sequence[str] | None = None) -> None:
        """Load these, or all. A failure is recorded in `states`. A bad root raises `LoadError`."""
        self.roots, self._scanner = roots, Scanner(roots)
        catalog = find_models(roots)
        self._notes = [*self._options.notes, *catalog.notes]
        async with trio.open_nursery() as loads:
            for name in dict.fromkeys(catalog.paths if names is None else names):
                self.entries[name] = entry = Entry(by_name=True, required=True)
                if name in catalog.paths:
                    loads.start_soon(self.refresh, name, catalog)
                else:
                    entry.problems[None] = Problem("no repository holds such a model")
        self._relink()

    async def scan(self) -> Catalog:
        """What the roots hold now. Raises `LoadError`."""
        return await self._scanner.scan()

    async def refresh(self, name: str, catalog: Catalog, redo: Redo = Redo.NOTHING) -> None:
        """Bring a model, and an ensemble's steps, up to date with its files and its override.

        The outcome is in `states_of`.
        """
        async with self._loading(name) as entry:
            await self._refresh(name, entry, catalog, entry.override, redo)

    async def load_by_name(
        self, name: str, catalog: Catalog, override: Override | None, *, force: bool = False
    ) -> list[str] | None:
        """Return what failed, or None if an unload cut it short. Raises `LoadError`.

        To cancel this ends only the wait. Equal loads that have not begun are run as one.
        """
        entry = self.entries.setdefault(name, Entry())
        key = override, Redo.ALL if force else Redo.FAILED
        if self._stopped:
            return None
        if key not in entry.queued:
            if len(entry.queued) >= _MOST_QUEUED:
                raise LoadError(Problem(f"{_MOST_QUEUED} other loads of it are waiting"))
            entry.queued[key] = _Load()
            entry.loads.add(scope := trio.CancelScope())
            self._nursery.start_soon(self._run_load, name, catalog, key, entry.queued[key], scope)
        load = entry.queued[key]
        await load.done.wait()
        return load.failures

    def unload(self, name: str, *, dependents: bool = False, by: Sequence[Call] = ()) -> None:
        """Its requests finish, and so do those that may yet call it.

        `by` holds the requests on whose behalf a model asks for this.
        """
        if (entry := self.entries.get(name)) is None:
            return
        for scope in entry.loads:
            scope.cancel()
        entry.queued.clear()
        steps = self.ensembles.entries[name].step_names if name in self.ensembles.entries else []
        entry.unloaded = self.engine.versions(name) or entry.unloaded
        self._replace(name, entry, {}, by)
        entry.problems, entry.notes, entry.override, entry.stamp = {}, [], None, None
        entry.written.clear()
        entry.by_name = entry.required = entry.partial = False
        self._relink()
        for step in steps if dependents else ():
            needed = any(step in wanted.step_names for wanted in self.ensembles.entries.values())
            if step in self.entries and not needed and not self.entries[step].by_name:
                self.unload(step, dependents=True, by=by)

    @contextmanager
    def waiting(self, waiter: str, name: str) -> Iterator[None]:
        """Note that one model's load waits for another's. Raises `LoadError` for a cycle."""
        paths = [[name]]
        for path in paths:
            if path[-1] == waiter:
                raise LoadError(
                    Problem(f"loads wait for each other: {' -> '.join([waiter, *path])}")
                )
            paths += [[*path, after] for before, after in self._waits if before == path[-1]]
        self._waits += Counter([(waiter, name)])
        try:
            yield
        finally:
            self._waits -= Counter([(waiter, name)])

    def add_remote_model(self, spec: ModelSpec) -> DynamicBatcher:
        """Serve a model whose instances are elsewhere. Raises `LoadError`."""
        self._check_free(spec.name)
        model = self.engine.add_model(spec)
        self._relink()
        return model

    def add_remote_ensemble(self, spec: ModelSpec) -> None:
        """It is served whenever its steps are. Raises `LoadError`."""
        self._check_free(spec.name)
        known = self.ensembles.entries.get(spec.name)
        others = [s for s in known.newest.specs if s.version != spec.version] if known else []
        self.ensembles.want(spec.name, Draft([spec, *others], lambda problem: problem))
        self._relink()

    def remove_remote_model(self, model: Model) -> None:
        self.engine.retire(model)
        self._relink()

    def remove_remote_ensemble(self, name: str) -> None:
        for model in self.ensembles.forget(name):
            self.engine.retire(model)
        self._relink()

    def stop(self) -> None:
        self._stopped = True
        for entry in self.entries.values():
            for scope in entry.loads:
                scope.cancel()
        for supervisor in self._supervisors:
            supervisor.stop()

    @asynccontextmanager
    async def _loading(self, name: str) -> AsyncIterator[Entry]:
        """One load of a model at a time. An unload cancels them all."""
        entry = self.entries.setdefault(name, Entry())
        with trio.CancelScope() as scope:
            entry.loads.add(scope)
            try:
                async with entry.lock:
                    yield entry
            finally:
                entry.loads.remove(scope)

    async def _run_load(
        self,
        name: str,
        catalog: Catalog,
        key: tuple[Override | None, Redo],
        load: _Load,
        scope: trio.CancelScope,
    ) -> None:
        entry = self.entries[name]
        try:
            with scope:
                async with entry.lock:
                    if entry.queued.get(key) is load:
                        del entry.queued[key]
                    await self._refresh(name, entry, catalog, *key)
                    entry.by_name = True
                    if not entry.problems:
                        entry.override = key[0]
                    load.failures = self.control.log_failures(name, catalog)
        finally:
            entry.loads.remove(scope)
            load.done.set()

    def _may_come(self, name: str) -> bool:
        """Whether a worker could yet make this missing step available."""
        return name not in self.entries or name in self.ensembles.entries

    def _check_free(self, name: str) -> None:
        if name in self.entries and (self.states_of(name) or self.entries[name].loads):
            raise LoadError(Problem(f"model '{name}' is in the front end's own repository"))

    def _relink(self) -> None:
        self.ensembles.relink()
        for name, entry in self.entries.items():
            is_missing = entry.partial or not self.engine.versions(name)
            self.engine.set_failed(name, failed=entry.required and is_missing)

    async def _refresh(
        self, name: str, entry: Entry, catalog: Catalog, override: Override | None, redo: Redo
    ) -> None:
        catalog_of_model = override.catalog(name, catalog) if override else catalog
        stamp: Stamp = {}
        if self.control.mode is not Mode.NONE:
            stamp = await trio.to_thread.run_sync(
                catalog_of_model.stamp, name, limiter=self._readers
            )
        if not redo and entry.stamp is not None and _is_same(entry, stamp, entry.stamp):
            return
        try:
            if any(self.engine.model(name, n).spec.remote for n in self.engine.versions(name)):
                raise LoadError(Problem("workers serve a model of this name", "rename one of them"))
            config = override.config if override else None
            folder = await trio.to_thread.run_sync(
                catalog_of_model.read, name, config, self._options, limiter=self._readers
            )
            if folder.is_ensemble:
                await self._load_ensemble(name, entry, folder, catalog, redo)
            else:
                await self._load_versions(name, entry, folder, stamp, override, redo)
        except LoadError as error:
            entry.problems = {None: error.problem}
        entry.stamp, entry.unloaded = stamp, []
        self._relink()

    async def _load_ensemble(
        self, name: str, entry: Entry, folder: ModelFolder, catalog: Catalog, redo: Redo
    ) -> None:
        with folder.source.locating():
            specs = [build_spec(folder.config, n, folder=folder.path) for n in folder.versions]

        async def load_step(step: str) -> None:
            if self.settle is not None:
                await self.settle(step, catalog)
            with suppress(LoadError), self.waiting(name, step):  # A cycle is reported below.
                await self.refresh(step, catalog, redo)

        try:
            with self.ensembles.holding(name):  # A new step may not fit until the others have come.
                async with trio.open_nursery() as nursery:
                    for step in {step.model for step in specs[0].steps} & catalog.paths.keys():
                        nursery.start_soon(load_step, step)
        except BaseException:
            self._relink()
            raise
        wanted = self.ensembles.want(name, Draft(specs, folder.source.locate))
        if wanted.models:  # Before this load, the name may have been a plain model's.
            for version in entry.versions.values():
                self.engine.retire(version.model)
            entry.versions = {}
        entry.problems, entry.notes = {}, folder.notes

    async def _load_versions(
        self,
        name: str,
        entry: Entry,
        folder: ModelFolder,
        stamp: Stamp,
        override: Override | None,
        redo: Redo,
    ) -> None:
        versions: dict[int, _Version] = {}
        problems: dict[int | None, Problem] = {}

        async def load(number: int) -> None:
            source = (override, stamp_of_version(stamp, number))
            old = None if redo is Redo.ALL else entry.versions.get(number)
            if old and old.source[0] == override and _is_same(entry, old.source[1], source[1]):
                versions[number] = old
                return
            try:
                folder.check_files(number)
                model, loaded = await self._nursery.start(
                    self._keep, entry, folder, number, override
                )
            except LoadError as error:
                problems[number] = error.problem
            else:
                versions[number] = _Version(model, loaded, source)

        try:
            async with trio.open_nursery() as nursery:
                for number in folder.versions:
                    nursery.start_soon(load, number)
            await trio.lowlevel.checkpoint_if_cancelled()
            entry.problems = problems
            if not (problems and self.engine.versions(name)):  # Otherwise what is served stays.
                self._replace(name, entry, versions)
                entry.partial = bool(problems)
                notes = [note for version in versions.values() for note in version.loaded.notes]
                entry.notes = folder.notes + notes
        finally:
            for number, version in versions.items():
                if entry.versions.get(number) is not version:
                    self.engine.retire(version.model)

    def _replace(
        self, name: str, entry: Entry, versions: dict[int, _Version], by: Sequence[Call] = ()
    ) -> None:
        old: list[Model] = [version.model for version in entry.versions.values()]
        new: list[Model] = [version.model for version in versions.values()]
        for model in (*old, *self.ensembles.forget(name)):
            if model not in new:
                self.engine.retire(model, asked_by=by)
        for model in new:
            if model not in old:
                self.engine.install(model)
        entry.versions = versions

    async def _keep(
        self,
        entry: Entry,
        folder: ModelFolder,
        version: int,
        override: Override | None,  # Held so that its uploaded files are not removed.
        task_status: trio.TaskStatus[tuple[DynamicBatcher, Loaded]],
    ) -> None:
        """Own one version's processes, from its load until nothing needs it."""
        made: list[DynamicBatcher] = []

        def publish(spec: ModelSpec) -> DynamicBatcher:
            try:
                made.append(self.engine.create_model(spec))
            except ResourceError as error:
                problem = Problem(str(error), field=("instance_group",))
                raise LoadError(folder.source.locate(problem)) from None
            return made[0]

        loads = plan_instances(folder, version)
        supervisor = Supervisor(folder, loads, self._load_limiter, publish, self.control)
        problem = None
        entry.processes.add(supervisor)
        try:
            async with trio.open_nursery() as nursery:
                try:
                    loaded = await nursery.start(supervisor.run)
                except LoadError as error:
                    problem = error.problem
                else:
                    self._supervisors.add(supervisor)
                    task_status.started((made[0], loaded))
                    await supervisor.stop_after(made[0].closed)
                    if not self._stopped:  # Otherwise the exit timeout applies.
                        nursery.cancel_scope.relative_deadline = _FINALIZE
        finally:
            self._supervisors.discard(supervisor)
            entry.processes.remove(supervisor)
            entry.written |= supervisor.written()
            self.killed |= self._stopped and supervisor.killed
            for model in made:
                self.engine.retire(model)
        if problem is not None:
            raise LoadError(problem)


def _is_same(entry: Entry, one: Stamp, other: Stamp) -> bool:
    return one == other or entry.sources(one) == entry.sources(other)


@asynccontextmanager
async def open_repository(
    engine: Engine,
    *,
    options: LoadOptions = DEFAULT_OPTIONS,
    remote: bool = False,
    mode: Mode = Mode.NONE,
    allow_upload: bool = False,
) -> AsyncIterator[Repository]:
    """Leaving the block lets the models finalize. A cancel or an exception kills them.

    With `remote`, an ensemble may wait for steps that no folder holds.
    """
    async with trio.open_nursery() as nursery:
        repository = Repository(
            engine, nursery, options=options, remote=remote, mode=mode, allow_upload=allow_upload
        )
        yield repository
        engine.shut_down()
        repository.stop()
