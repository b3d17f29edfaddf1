"""Find the models of one or more repositories, and load them into an engine."""

import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import trio

from tercet.model_repo.config.folder import ModelFolder, looks_like_model, read_folder
from tercet.model_repo.config.spec import build_spec
from tercet.model_repo.loading import plan_instances
from tercet.model_repo.problems import LoadError, Problem
from tercet.model_repo.supervisor import Supervisor
from tercet.scheduler.engine import Engine
from tercet.scheduler.graph import GraphError

EXAMPLES = Path(__file__).resolve().with_name("examples")


@dataclass(frozen=True, slots=True)
class LoadState:
    name: str
    version: int | None
    problem: Problem | None = None


class Repository:
    def __init__(self, engine: Engine, nursery: trio.Nursery, *, verbose: bool) -> None:
        self.states: list[LoadState] = []
        self.notes: list[Problem] = []
        self._engine = engine
        self._nursery = nursery
        self._verbose = verbose
        self._supervisors: list[Supervisor] = []
        self._load_limiter = trio.CapacityLimiter(max(4, os.cpu_count() or 1))

    async def load(self, roots: Sequence[Path]) -> None:
        """A model that fails is recorded in `states`. A bad root raises `LoadError`."""
        folders = self._read(roots)
        async with trio.open_nursery() as loads:
            for folder in folders.values():
                self.notes += folder.notes
                if not folder.is_ensemble:
                    for version in folder.versions:
                        loads.start_soon(self._load_version, folder, version)
        ensembles = {name: folder for name, folder in folders.items() if folder.is_ensemble}
        while ensembles:
            self._load_ensemble(next(iter(ensembles)), ensembles, ())
        self.states.sort(key=lambda state: (state.name, state.version or 0))
        self.notes = list(dict.fromkeys(self.notes))

    def stop(self) -> None:
        for supervisor in self._supervisors:
            supervisor.stop()

    def _read(self, roots: Sequence[Path]) -> dict[str, ModelFolder]:
        paths: dict[str, list[Path]] = {}
        for root in dict.fromkeys(root.resolve() for root in roots):
            for path in _subfolders(root):
                try:
                    if looks_like_model(path):
                        paths.setdefault(path.name, []).append(path)
                        continue
                    reason = "it has no config.pbtxt and no version folder"
                except OSError as error:
                    reason = str(error.strerror)
                self.notes.append(Problem(f"skipped: {reason}", file=str(path)))
        folders = {}
        for name, (path, *others) in paths.items():
            try:
                if others:
                    message = f"model '{name}' is also in {others[0].parent}"
                    raise LoadError(Problem(message, "rename one of them", str(path)))
                folders[name] = read_folder(path)
            except LoadError as error:
                self._record(name, None, error.problem)
            except OSError as error:
                self._record(name, None, Problem(str(error.strerror), file=str(error.filename)))
        return folders

    async def _load_version(self, folder: ModelFolder, version: int) -> None:
        loads = plan_instances(folder, version, verbose=self._verbose)
        supervisor = Supervisor(self._engine, folder, loads, self._load_limiter)
        try:
            folder.check_files(version)
            notes = await self._nursery.start(supervisor.run)
        except LoadError as error:
            self._record(folder.path.name, version, error.problem)
        else:
            self._supervisors.append(supervisor)
            self.notes += notes
            self._record(folder.path.name, version)

    def _load_ensemble(
        self, name: str, waiting: dict[str, ModelFolder], callers: tuple[str, ...]
    ) -> None:
        folder = waiting.pop(name)
        chain = (*callers, name)
        cycle = None
        for index, step in enumerate(folder.config.ensemble_scheduling.step):
            if step.model_name in chain:
                names = " -> ".join([*chain[chain.index(step.model_name) :], step.model_name])
                field = ("ensemble_scheduling", "step", index, "model_name")
                cycle = Problem(f"circular dependency between ensembles: {names}", field=field)
            elif step.model_name in waiting:
                self._load_ensemble(step.model_name, waiting, chain)
        for version in folder.versions:
            problem = cycle or self._add_ensemble(folder, version)
            self._record(name, version, problem and folder.source.locate(problem))

    def _add_ensemble(self, folder: ModelFolder, version: int) -> Problem | None:
        try:
            model = self._engine.add_ensemble(build_spec(folder.config, version))
        except LoadError as error:
            return error.problem
        except GraphError as error:
            return Problem(str(error), field=error.where)
        folder.config.model_transaction_policy.decoupled = model.spec.decoupled
        for doubt in model.graph.doubts:
            self.notes.append(folder.source.locate(Problem(str(doubt), field=doubt.where)))
        return None

    def _record(self, name: str, version: int | None, problem: Problem | None = None) -> None:
        self.states.append(LoadState(name, version, problem))
        if problem is not None:
            self._engine.add_failure(name)


def _subfolders(root: Path) -> list[Path]:
    try:
        entries = sorted(root.iterdir())
    except OSError as error:
        message = f"cannot read the model repository: {error.strerror}"
        raise LoadError(Problem(message, file=str(root))) from None
    folders = [
        entry
        for entry in entries
        if entry.is_dir() and not entry.name.startswith((".", "__pycache__", "__MACOSX"))
    ]
    if any(folder.name.isdecimal() and any(folder.glob("model.*")) for folder in folders):
        hint = f"a repository holds one folder for each model: try {root.parent}"
        raise LoadError(Problem("this is a model's own folder", hint, str(root)))
    return folders


@asynccontextmanager
async def open_repository(engine: Engine, *, verbose: bool = False) -> AsyncIterator[Repository]:
    """Leaving the block lets the models finalize. A cancel or an exception kills them."""
    async with trio.open_nursery() as nursery:
        repository = Repository(engine, nursery, verbose=verbose)
        yield repository
        engine.shut_down()
        repository.stop()
