"""Load a repository in a worker: its instances run here, and its scheduling on the front ends."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import trio

from tercet.model_repo.config.folder import ModelFolder
from tercet.model_repo.config.options import LoadOptions
from tercet.model_repo.config.spec import build_spec
from tercet.model_repo.instances.loading import plan_instances
from tercet.model_repo.instances.supervisor import Supervisor
from tercet.model_repo.ipc.problems import LoadError, Problem
from tercet.model_repo.repository.catalog import Catalog as Folders
from tercet.model_repo.repository.catalog import find_models
from tercet.model_repo.repository.manager import LoadState
from tercet.scheduler.spec import ModelSpec
from tercet.server.workers.protocol.offers import offer_of
from tercet.server.workers.worker.catalog import Catalog, Offered
from tercet.server.workers.worker.startup_calls import StartupCalls


class Loader:
    def __init__(self, catalog: Catalog, nursery: trio.Nursery, options: LoadOptions) -> None:
        """The instances run in `nursery`, until `stop`."""
        self.states: list[LoadState] = []
        self.notes: list[Problem] = [*options.notes]
        self._catalog = catalog
        self._startup_calls = StartupCalls(catalog)
        self._nursery = nursery
        self._options = options
        self._supervisors: list[Supervisor] = []
        self._limiter = trio.CapacityLimiter(max(4, os.cpu_count() or 1))

    async def load(self, roots: Sequence[Path], names: Sequence[str]) -> None:
        """Load these, or all. A failure is recorded in `states`. A bad root raises `LoadError`."""
        folders = find_models(roots)
        self.notes += folders.notes
        async with trio.open_nursery() as loads:
            for name in dict.fromkeys(names or folders.paths):
                try:
                    folder = _read(folders, name, self._options)
                except LoadError as error:
                    self.states.append(LoadState(name, None, error.problem))
                    continue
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
                remark = self._load_ensemble(folder, version)
            else:
                remark = await self._load_instances(folder, version)
        except LoadError as error:
            self.states.append(LoadState(name, version, error.problem))
        else:
            self.states.append(LoadState(name, version, remark=remark))
        self._startup_calls.loading[name] -= 1
        self._catalog.news.unpark_all()

    def _load_ensemble(self, folder: ModelFolder, version: int) -> str:
        with folder.source.locating():
            self._publish(build_spec(folder.config, version, folder=folder.path))
        return "the front end runs it"

    async def _load_instances(self, folder: ModelFolder, version: int) -> str:
        folder.check_files(version)
        loads = plan_instances(folder, version)
        escort = partial(self._startup_calls.escort, folder.config.name)
        supervisor = Supervisor(folder, loads, self._limiter, self._publish, escort=escort)
        loaded = await self._nursery.start(supervisor.run)
        self._supervisors.append(supervisor)
        self.notes += loaded.notes
        return str(loaded.remark)

    def _publish(self, spec: ModelSpec) -> Offered:
        return self._catalog.add(spec, offer_of(spec))


def _read(folders: Folders, name: str, options: LoadOptions) -> ModelFolder:
    if name not in folders.paths:
        raise LoadError(Problem("no repository holds such a model"))
    return folders.read(name, options=options)
