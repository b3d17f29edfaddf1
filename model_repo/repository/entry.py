"""What the repository remembers about one model."""

from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path

import trio

from tercet.model_repo.instances.loading import Loaded
from tercet.model_repo.instances.stamps import Stamp, without
from tercet.model_repo.instances.supervisor import Supervisor
from tercet.model_repo.ipc.problems import Problem
from tercet.model_repo.repository.outputs import Outputs
from tercet.model_repo.repository.overrides import Override
from tercet.scheduler.dynamic_batcher import DynamicBatcher


class Reload(IntEnum):
    """Which versions a load starts afresh, besides those whose files have changed."""

    NOTHING = 0
    FAILED = 1
    ALL = 2


@dataclass(slots=True)
class QueuedLoad:
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)
    done: trio.Event = field(default_factory=trio.Event)
    failures: list[str] | None = None  # This stays None if the load is cancelled.


@dataclass(frozen=True, slots=True)
class Version:
    """A version that is served. It needs no reload while its override and stamp stay the same."""

    model: DynamicBatcher
    supervisor: Supervisor
    loaded: Loaded
    override: Override | None
    stamp: Stamp


@dataclass(slots=True)
class Entry:
    """A model that has been requested. `problems` and `stamp` are those of its last load."""

    versions: dict[int, Version] = field(default_factory=dict)
    problems: dict[int | None, Problem] = field(default_factory=dict)
    notes: list[Problem] = field(default_factory=list)
    override: Override | None = None
    stamp: Stamp | None = None
    by_name: bool = False  # It was requested itself, and not only as the step of an ensemble.
    required: bool = False  # It was requested at the start, so the server is not ready without it.
    loads: set[trio.CancelScope] = field(default_factory=set)
    lock: trio.Lock = field(default_factory=trio.Lock)  # One load of a model runs at a time.
    unloaded: list[int] = field(default_factory=list)  # The index still lists these versions.
    partial: bool = False  # Some versions are served, and others have never loaded.
    supervisors: set[Supervisor] = field(default_factory=set)  # These have not ended yet.
    queued: dict[tuple[Override | None, Reload], QueuedLoad] = field(default_factory=dict)
    written: set[Path] = field(default_factory=set)  # The model wrote these in its own folder.
    changed_by_load: set[Path] = field(default_factory=set)  # Only poll mode fills this.
    imported: Stamp = field(default_factory=dict)  # See `Supervisor.imported`.
    outputs: Outputs = field(default_factory=Outputs)  # Only poll mode looks for these.
    past_bytes: int = 0  # The hosts of earlier loads wrote this many.

    def bytes_written(self) -> int:
        return self.past_bytes + sum(each.bytes_written() for each in self.supervisors)

    def find_outputs(self, now: Stamp, bytes_before: int) -> None:
        """Take note of new files that the model has made, though no host has reported them."""
        if self.stamp and self.versions:
            now = without(now, self.written)
            for path in self.outputs.look(self.stamp, now, bytes_before, self.bytes_written()):
                for stamp in (self.stamp, *(version.stamp for version in self.versions.values())):
                    stamp.pop(path, None)

    def learn_from(self, supervisor: Supervisor) -> None:
        self.written |= supervisor.written()
        self.imported = supervisor.imported() | self.imported

    def sources(self, stamp: Stamp) -> Stamp:
        """Return the stamp without the files that the model has written itself, such as a log.

        A module that came to light after a load is left out too, until it changes.
        """
        for supervisor in self.supervisors:
            self.learn_from(supervisor)
        unchanged = {path for path, marks in self.imported.items() if stamp.get(path) == marks}
        stamp = without(stamp, self.written | unchanged)
        known = self.outputs.known
        return {path: marks for path, marks in stamp.items() if marks != known.get(path)}

    def is_same(self, one: Stamp, other: Stamp) -> bool:
        return one == other or self.sources(one) == self.sources(other)
