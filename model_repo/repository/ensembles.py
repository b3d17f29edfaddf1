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
class Draft:
    specs: list[ModelSpec]  # One for each version. They have the same steps.
    locate: Callable[[Problem], Problem]


@dataclass(slots=True)
class Wanted:
    newest: Draft
    in_use: Draft | None = None  # The newest, or an older one while that does not work.
    models: list[Ensemble] = field(default_factory=list)
    problem: Problem | None = None  # Why the newest does not work.
    notes: list[Problem] = field(default_factory=list)

    @property
    def step_names(self) -> list[str]:
        return [step.model for step in (self.in_use or self.newest).specs[0].steps]


class Ensembles:
    def __init__(self, engine: Engine) -> None:
        self.entries: dict[str, Wanted] = {}
        self._engine = engine
        self._held: set[str] = set()

    def want(self, name: str, draft: Draft) -> Wanted:
        wanted = self.entries.setdefault(name, Wanted(draft))
        wanted.newest = draft
        self.relink()
        return wanted

    def forget(self, name: str) -> list[Ensemble]:
        """Return its versions, for the caller to retire."""
        return self.entries.pop(name).models if name in self.entries else []

    @contextmanager
    def holding(self, name: str) -> Iterator[None]:
        """During the block, an ensemble that is served keeps its steps, even if they reload."""
        self._held.add(name)
        try:
            yield
        finally:
            self._held.remove(name)

    def relink(self) -> None:
        """Repeat until nothing changes. It never yields, so no request sees a state in between."""
        while any([self._link(name, wanted) for name, wanted in self.entries.items()]):  # noqa: C419
            pass

    def _link(self, name: str, wanted: Wanted) -> bool:
        """Return whether anything changed."""
        if (before := wanted.models) and name in self._held:
            return False
        wanted.problem = self._build(name, wanted, wanted.newest)
        if wanted.problem and (wanted.in_use is None or self._build(name, wanted, wanted.in_use)):
            wanted.in_use, wanted.models = None, []
        for model in before:
            if model not in wanted.models:
                self._engine.retire(model)
        return wanted.models != before

    def _build(self, name: str, wanted: Wanted, draft: Draft) -> Problem | None:
        for index, step in enumerate(draft.specs[0].steps):
            if cycle := self._path(step.model, name, set()):
                message = f"circular dependency between ensembles: {' -> '.join([name, *cycle])}"
                where = ("ensemble_scheduling", "step", index, "model_name")
                return draft.locate(Problem(message, field=where))
        try:
            steps = self._engine.steps_of(draft.specs[0])
            built = wanted.models[0] if draft is wanted.in_use else None
            if built is not None and steps == built.models and not built.outgrown:
                return None
            wanted.models = [self._engine.add_ensemble(spec) for spec in draft.specs]
        except GraphError as error:
            return draft.locate(Problem(str(error), field=error.where))
        wanted.in_use, first = draft, wanted.models[0]
        config: Any = first.spec.config
        config.model_transaction_policy.decoupled = first.spec.decoupled
        return None

    def _path(self, start: str, end: str, seen: set[str]) -> list[str]:
        if start == end:
            return [end]
        if start in self.entries and start not in seen:
            seen.add(start)
            for step in self.entries[start].step_names:
                if rest := self._path(step, end, seen):
                    return [start, *rest]
        return []
