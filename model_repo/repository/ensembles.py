"""Keep each ensemble built on the models that are served now, as those come and go."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from tercet.model_repo.ipc.problems import Problem
from tercet.scheduler.engine import Engine
from tercet.scheduler.ensemble import Ensemble
from tercet.scheduler.graph import GraphError
from tercet.scheduler.spec import ModelSpec


@dataclass(frozen=True, slots=True)
class Definition:
    specs: list[ModelSpec]  # There is one for each version, and all have the same steps.
    locate: Callable[[Problem], Problem]


@dataclass(slots=True)
class EnsembleEntry:
    newest: Definition
    in_use: Definition | None = None  # An older one serves while the newest does not work.
    models: list[Ensemble] = field(default_factory=list)
    problem: Problem | None = None  # This says why the newest does not work.


class Ensembles:
    def __init__(self, engine: Engine) -> None:
        self.entries: dict[str, EnsembleEntry] = {}
        self._engine = engine
        self._frozen: set[str] = set()

    def add(self, name: str, definition: Definition) -> EnsembleEntry:
        entry = self.entries.setdefault(name, EnsembleEntry(definition))
        entry.newest = definition
        self.relink()
        return entry

    def remove(self, name: str) -> list[Ensemble]:
        """Forget an ensemble, and return its versions for the caller to retire."""
        return self.entries.pop(name).models if name in self.entries else []

    def steps_of(self, name: str) -> list[str]:
        """Return the models that an ensemble's steps call, or nothing for any other name."""
        entry = self.entries.get(name)
        return [s.model for s in (entry.in_use or entry.newest).specs[0].steps] if entry else []

    @contextmanager
    def frozen(self, name: str) -> Iterator[None]:
        """During the block, an ensemble that is served keeps its steps, even if they reload."""
        self._frozen.add(name)
        try:
            yield
        finally:
            self._frozen.remove(name)

    def relink(self) -> None:
        """Rebuild ensembles until none changes. No request sees a state in between."""
        while any([self._link(name, entry) for name, entry in self.entries.items()]):  # noqa: C419
            pass

    def _link(self, name: str, entry: EnsembleEntry) -> bool:
        """Rebuild one ensemble if it needs that, and return whether it changed."""
        if (before := entry.models) and name in self._frozen:
            return False
        entry.problem = self._build(name, entry, entry.newest)
        if entry.problem and (entry.in_use is None or self._build(name, entry, entry.in_use)):
            entry.in_use, entry.models = None, []
        for model in before:
            if model not in entry.models:
                self._engine.retire(model)
        return entry.models != before

    def _build(self, name: str, entry: EnsembleEntry, definition: Definition) -> Problem | None:
        for index, step in enumerate(definition.specs[0].steps):
            if cycle := find_path(step.model, name, self.steps_of):
                message = f"circular dependency between ensembles: {' -> '.join([name, *cycle])}"
                where = ("ensemble_scheduling", "step", index, "model_name")
                return definition.locate(Problem(message, field=where))
        try:
            steps = self._engine.steps_of(definition.specs[0])
            built = entry.models[0] if definition is entry.in_use else None
            if built is not None and steps == built.models and not built.outgrown:
                return None
            entry.models = [self._engine.add_ensemble(spec) for spec in definition.specs]
        except GraphError as error:
            return definition.locate(Problem(str(error), field=error.where))
        entry.in_use, first = definition, entry.models[0]
        config: Any = first.spec.config
        config.model_transaction_policy.decoupled = first.spec.decoupled
        return None


def find_path(start: str, end: str, following: Callable[[str], list[str]]) -> list[str]:
    """Return a shortest chain of models that leads from `start` to `end`, if there is one."""
    paths = {start: [start]}
    for name in (queue := [start]):
        for after in following(name):
            if after not in paths:
                paths[after] = [*paths[name], after]
                queue.append(after)
    return paths.get(end, [])
