"""The repository: it takes requests to load and unload models, and runs them in order.

The repository owns each load, so a load goes on when its caller leaves.
"""

from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import trio

from tercet.model_repo.config.folder import ModelFolder
from tercet.model_repo.config.options import DEFAULT_OPTIONS, LoadOptions
from tercet.model_repo.config.spec import ensemble_specs
from tercet.model_repo.instances.stamps import Stamp
from tercet.model_repo.ipc.problems import LoadError, Problem
from tercet.model_repo.ipc.scratch import remove_leftovers
from tercet.model_repo.repository.catalog import NO_SUCH_MODEL, Catalog, Scanner
from tercet.model_repo.repository.control import Control, Mode
from tercet.model_repo.repository.ensembles import Definition, Ensembles, find_path
from tercet.model_repo.repository.entry import Entry, QueuedLoad, Reload
from tercet.model_repo.repository.mirror import DownloadError
from tercet.model_repo.repository.overrides import Override
from tercet.model_repo.repository.urls import Root
from tercet.model_repo.repository.versions import Versions
from tercet.scheduler.call import Call
from tercet.scheduler.dynamic_batcher import DynamicBatcher
from tercet.scheduler.engine import Engine
from tercet.scheduler.model import Model
from tercet.scheduler.spec import ModelSpec

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"

_MAX_QUEUED = 32  # This many different loads of one model may wait.


@dataclass(frozen=True, slots=True)
class LoadState:
    """The outcome of a load, as the start-up table and the index show it."""

    name: str
    version: int | None
    problem: Problem | None = None
    remark: str = ""
    waiting: bool = False  # It is an ensemble whose steps are yet to come from workers.


class Repository:
    def __init__(
        self,
        engine: Engine,
        nursery: trio.Nursery,
        options: LoadOptions,
        remote: bool,
        mode: Mode,
        allow_upload: bool,
    ) -> None:
        self.engine = engine
        self.roots: Sequence[Root] = ()
        self.entries: dict[str, Entry] = {}
        self.ensembles = Ensembles(engine)
        self.control = Control(self, mode, allow_upload=allow_upload)
        # Poll mode sets this to a function that waits until a model's files have stopped changing.
        self.settle: Callable[[str, Catalog], Awaitable[None]] | None = None
        self._versions = Versions(self.control, self.ensembles, nursery)
        self._nursery = nursery
        self._options = options
        self._remote = remote
        self._notes: list[Problem] = []
        self._scanner = Scanner(())
        self._readers = trio.CapacityLimiter(2)  # More threads would keep the GIL from the loop.
        self._waits: Counter[tuple[str, str]] = Counter()  # In each pair, one load awaits another.

    @property
    def killed(self) -> bool:
        """Whether a model was killed at shutdown, while it was still finalizing."""
        return self._versions.killed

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
        if (ensemble := self.ensembles.entries.get(name)) is not None:
            states += [LoadState(name, model.spec.version) for model in ensemble.models]
            steps = ensemble.newest.specs[0].steps
            absent = [s.model for s in steps if not self.engine.versions(s.model)]
            for spec in ensemble.newest.specs if ensemble.problem else ():
                if self._remote and absent and all(map(self._may_come, absent)):
                    remark = f"for {', '.join(dict.fromkeys(absent))}"
                    states.append(LoadState(name, spec.version, remark=remark, waiting=True))
                else:
                    states.append(LoadState(name, spec.version, ensemble.problem))
        return sorted(states, key=lambda state: state.version or 0)

    async def load(self, roots: Sequence[Root], names: Sequence[str] | None = None) -> None:
        """Load these, or all. A failure is recorded in `states`. A bad root raises `LoadError`."""
        self.roots, self._scanner = roots, Scanner(roots)
        catalog = await self.scan()
        self._notes = [*self._options.notes, *catalog.notes]
        async with trio.open_nursery() as loads:
            for name in dict.fromkeys(catalog.paths if names is None else names):
                self.entries[name] = entry = Entry(by_name=True, required=True)
                if name in catalog.paths:
                    loads.start_soon(self.refresh, name, catalog)
                else:
                    entry.problems[None] = NO_SUCH_MODEL
        self._relink()

    async def scan(self) -> Catalog:
        """List what the roots hold now. A bad root raises `LoadError`."""
        return await self._scanner.scan()

    async def refresh(self, name: str, catalog: Catalog, reload: Reload = Reload.NOTHING) -> None:
        """Bring a model, and an ensemble's steps, up to date with its files and its override.

        `states_of` then has the outcome. An unload cancels the refresh.
        """
        entry = self.entries.setdefault(name, Entry())
        entry.loads.add(scope := trio.CancelScope())
        try:
            with scope:
                async with entry.lock:
                    await self._refresh(name, entry, catalog, entry.override, reload)
        finally:
            entry.loads.remove(scope)

    async def load_by_name(
        self, name: str, catalog: Catalog, override: Override | None, *, force: bool = False
    ) -> list[str] | None:
        """Load a model, and return what failed, or None if an unload cancelled the load.

        Cancelling this ends only the wait. Equal loads that have not begun are run as one.
        """
        entry = self.entries.setdefault(name, Entry())
        key = override, Reload.ALL if force else Reload.FAILED
        if self._versions.stopped:
            return None
        if key not in entry.queued:
            if len(entry.queued) >= _MAX_QUEUED:
                raise LoadError(Problem(f"{_MAX_QUEUED} other loads of it are waiting"))
            load = entry.queued[key] = QueuedLoad()
            entry.loads.add(load.scope)
            self._nursery.start_soon(self._run_load, name, catalog, key, load)
        load = entry.queued[key]
        await load.done.wait()
        return load.failures

    def unload(self, name: str, *, dependents: bool = False, by: Sequence[Call] = ()) -> None:
        """Unload a model once its requests, and the running requests that might call it, finish.

        If a model asks for the unload, `by` holds the requests that it is working for.
        """
        if (entry := self.entries.get(name)) is None:
            return
        for scope in entry.loads:
            scope.cancel()
        entry.queued.clear()
        steps = self.ensembles.steps_of(name)
        entry.unloaded = self.engine.versions(name) or entry.unloaded
        self._versions.replace(name, entry, {}, by)
        entry.problems, entry.notes, entry.override, entry.stamp = {}, [], None, None
        entry.written.clear()
        entry.by_name = entry.required = entry.partial = False
        self._relink()
        for step in steps if dependents else ():
            needed = any(step in self.ensembles.steps_of(other) for other in self.ensembles.entries)
            if step in self.entries and not needed and not self.entries[step].by_name:
                self.unload(step, dependents=True, by=by)

    @contextmanager
    def waiting(self, waiter: str, name: str) -> Iterator[None]:
        """Record that one model's load waits for another's. A cycle raises `LoadError`."""
        if cycle := find_path(name, waiter, lambda load: [b for a, b in self._waits if a == load]):
            raise LoadError(Problem(f"loads wait for each other: {' -> '.join([waiter, *cycle])}"))
        self._waits += Counter([(waiter, name)])
        try:
            yield
        finally:
            self._waits -= Counter([(waiter, name)])

    def add_remote_model(self, spec: ModelSpec) -> DynamicBatcher:
        """Serve a model whose instances are in workers. A name in use raises `LoadError`."""
        self._check_free(spec.name)
        model = self.engine.add_model(spec)
        self._relink()
        return model

    def add_remote_ensemble(self, spec: ModelSpec) -> None:
        """Serve a worker's ensemble whenever its steps are. A name in use raises `LoadError`."""
        self._check_free(spec.name)
        known = self.ensembles.entries.get(spec.name)
        others = [s for s in known.newest.specs if s.version != spec.version] if known else []
        self.ensembles.add(spec.name, Definition([spec, *others], lambda problem: problem))
        self._relink()

    def remove_remote_model(self, model: Model) -> None:
        self.engine.retire(model)
        self._relink()

    def remove_remote_ensemble(self, name: str) -> None:
        for model in self.ensembles.remove(name):
            self.engine.retire(model)
        self._relink()

    def stop(self) -> None:
        for entry in self.entries.values():
            for scope in entry.loads:
                scope.cancel()
        self._versions.stop()

    def close(self) -> None:
        self._scanner.close()

    async def _run_load(
        self, name: str, catalog: Catalog, key: tuple[Override | None, Reload], load: QueuedLoad
    ) -> None:
        entry = self.entries[name]
        try:
            with load.scope:
                async with entry.lock:
                    if entry.queued.get(key) is load:
                        del entry.queued[key]
                    await self._refresh(name, entry, catalog, *key)
                    entry.by_name = True
                    if not entry.problems:
                        entry.override = key[0]
                    load.failures = self.control.log_failures(name, catalog)
        finally:
            entry.loads.remove(load.scope)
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
        self, name: str, entry: Entry, catalog: Catalog, override: Override | None, reload: Reload
    ) -> None:
        catalog_of_model = override.catalog(name, catalog) if override else catalog
        stamp: Stamp = {}
        if self.control.mode is not Mode.NONE:
            stamp = await trio.to_thread.run_sync(
                catalog_of_model.stamp, name, [*entry.imported], limiter=self._readers
            )
        if not reload and entry.stamp is not None and entry.is_same(stamp, entry.stamp):
            return
        try:
            if any(self.engine.model(name, n).spec.remote for n in self.engine.versions(name)):
                raise LoadError(Problem("workers serve a model of this name", "rename one of them"))
            config = override.config if override else None
            folder = await catalog_of_model.fetch(name, config, self._options, self._readers)
            if folder.is_ensemble:
                await self._load_ensemble(name, entry, folder, catalog, reload)
            else:
                await self._versions.load(entry, folder, stamp, override, reload)
        except LoadError as error:
            entry.problems = {None: error.problem}
            if isinstance(error, DownloadError):
                stamp[Path()] = ()  # No files match this stamp, so a poll tries again.
        for version, problem in entry.problems.items():
            entry.problems[version] = catalog_of_model.at_source(name, problem)
        entry.stamp, entry.unloaded = stamp, []
        self._relink()

    async def _load_ensemble(
        self, name: str, entry: Entry, folder: ModelFolder, catalog: Catalog, reload: Reload
    ) -> None:
        specs = ensemble_specs(folder, folder.versions)

        async def load_step(step: str) -> None:
            if self.settle is not None:
                await self.settle(step, catalog)
            with suppress(LoadError), self.waiting(name, step):  # A cycle is reported below.
                await self.refresh(step, catalog, reload)

        try:
            with self.ensembles.frozen(name):  # A new step may not fit until the others have come.
                async with trio.open_nursery() as nursery:
                    for step in {step.model for step in specs[0].steps} & catalog.paths.keys():
                        nursery.start_soon(load_step, step)
        except BaseException:
            self._relink()
            raise
        ensemble = self.ensembles.add(name, Definition(specs, folder.source.locate))
        if ensemble.models:  # Before this load, the name may have been a plain model's.
            for version in entry.versions.values():
                self.engine.retire(version.model)
            entry.versions = {}
        entry.problems, entry.notes = {}, folder.notes


@asynccontextmanager
async def open_repository(
    engine: Engine,
    *,
    options: LoadOptions = DEFAULT_OPTIONS,
    remote: bool = False,
    mode: Mode = Mode.NONE,
    allow_upload: bool = False,
) -> AsyncIterator[Repository]:
    """Open an empty repository. Leaving the block lets the models finalize.

    A cancel or an error kills them. With `remote`, an ensemble may wait for steps from workers.
    """
    with ExitStack() as resources:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(partial(trio.to_thread.run_sync, remove_leftovers))
            repository = Repository(engine, nursery, options, remote, mode, allow_upload)
            resources.callback(repository.close)
            yield repository
            engine.shut_down()
            repository.stop()
