"""Loads a repository in a worker. Its instances run here, and the front ends schedule them."""

from collections.abc import Sequence

import trio

from tercet.model_repo.config.folder import ModelFolder
from tercet.model_repo.config.options import LoadOptions
from tercet.model_repo.config.spec import ensemble_specs
from tercet.model_repo.instances.supervisor import Supervisor
from tercet.model_repo.ipc.problems import LoadError, Problem
from tercet.model_repo.repository.catalog import Scanner
from tercet.model_repo.repository.manager import LoadState
from tercet.model_repo.repository.urls import Root
from tercet.scheduler.spec import ModelSpec
from tercet.server.workers.protocol.offers import offer_of
from tercet.server.workers.worker.catalog import Catalog, OfferedModel
from tercet.server.workers.worker.startup_calls import StartupCalls


class Loader:
    def __init__(self, catalog: Catalog, nursery: trio.Nursery, options: LoadOptions) -> None:
        """The instances run in `nursery` until `stop` is called."""
        self.states: list[LoadState] = []
        self.notes: list[Problem] = [*options.notes]
        self._catalog = catalog
        self._startup_calls = StartupCalls(catalog)
        self._nursery = nursery
        self._options = options
        self._supervisors: list[Supervisor] = []

    async def load(self, roots: Sequence[Root], names: Sequence[str]) -> None:
        """Load the named models, or all, into `states`. A bad root raises `LoadError`."""
        self._scanner = Scanner(roots)  # Its downloads last as long as it does.
        folders = await self._scanner.scan()
        self.notes += folders.notes
        found = {}
        for name in dict.fromkeys(names or folders.paths):
            try:
                found[name] = await folders.fetch(name, options=self._options)
            except LoadError as error:
                self.states.append(LoadState(name, None, error.problem))
        async with trio.open_nursery() as loads:
            for name, folder in found.items():
                self.notes += folder.notes
                self._startup_calls.loading[name] = len(folder.versions)
                self._startup_calls.needs[name] = [
                    step.model_name for step in folder.config.ensemble_scheduling.step
                ]
                for version in folder.versions:
                    loads.start_soon(self._load, name, folder, version)
        self.states.sort(key=lambda state: (state.name, state.version or 0))
        self.notes = list(dict.fromkeys(self.notes))

    @property
    def killed(self) -> bool:
        """Whether an instance had to be killed before it had finalized."""
        return any(supervisor.killed for supervisor in self._supervisors)

    def stop(self) -> None:
        for supervisor in self._supervisors:
            supervisor.stop()

    async def _load(self, name: str, folder: ModelFolder, version: int) -> None:
        try:
            if folder.is_ensemble:
                with folder.source.locating():
                    self._publish(*ensemble_specs(folder, [version]))
                remark = "the front end runs it"
            else:
                supervisor = Supervisor(
                    folder, version, self._publish, self._startup_calls.route_calls
                )
                loaded = await self._nursery.start(supervisor.run)
                self._supervisors.append(supervisor)
                self.notes += loaded.notes
                remark = loaded.remark
        except LoadError as error:
            self.states.append(LoadState(name, version, error.problem))
        else:
            self.states.append(LoadState(name, version, remark=remark))
        self._startup_calls.loading[name] -= 1
        self._catalog.changed.unpark_all()

    def _publish(self, spec: ModelSpec) -> OfferedModel:
        return self._catalog.add(spec, offer_of(spec))
