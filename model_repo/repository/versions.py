"""Start the versions of a model, swap them for those that are served, and stop the old ones.

A new version is ready before the old one stops admitting requests, and both change in one turn of
the event loop. A load that fails or is cancelled changes nothing that was being served. If only
the counts of instances have changed, each version is resized in place instead.
"""

from collections.abc import Sequence
from functools import partial

import trio

from tercet.model_repo.config.folder import ModelFolder
from tercet.model_repo.instances.child_calls import ModelControl, open_child_calls
from tercet.model_repo.instances.loading import Loaded
from tercet.model_repo.instances.stamps import Stamp, stamp_of_version, without_configs
from tercet.model_repo.instances.supervisor import FINALIZE_TIMEOUT, Supervisor
from tercet.model_repo.ipc.problems import LoadError, Problem
from tercet.model_repo.repository.ensembles import Ensembles
from tercet.model_repo.repository.entry import Entry, Reload, Version
from tercet.model_repo.repository.overrides import Override
from tercet.model_repo.repository.resizing import only_counts_differ, resized
from tercet.scheduler.call import Call
from tercet.scheduler.dynamic_batcher import DynamicBatcher
from tercet.scheduler.model import Model
from tercet.scheduler.rate_limiter import ResourceError
from tercet.scheduler.spec import ModelSpec


class Versions:
    def __init__(self, control: ModelControl, ensembles: Ensembles, nursery: trio.Nursery) -> None:
        self.stopped = False
        self.killed = False  # At shutdown, a model was killed while it was still finalizing.
        self._control = control
        self._engine = control.engine
        self._ensembles = ensembles
        self._nursery = nursery
        self._running: set[Supervisor] = set()

    async def load(
        self,
        entry: Entry,
        folder: ModelFolder,
        stamp: Stamp,
        override: Override | None,
        reload: Reload,
    ) -> None:
        """Start each version that has changed, and record any failure in `entry.problems`."""
        name = folder.config.name
        versions: dict[int, Version] = {}
        problems: dict[int | None, Problem] = {}

        async def load(number: int) -> None:
            own_stamp = stamp_of_version(stamp, number)
            old = None if reload is Reload.ALL else entry.versions.get(number)
            if old and old.override == override and entry.is_same(old.stamp, own_stamp):
                versions[number] = old
                return
            try:
                if old and _can_resize(entry, old, folder, own_stamp, override):
                    await old.supervisor.resize(folder, partial(_resize_model, old.model, folder))
                    started = old.model, old.supervisor, old.loaded
                else:
                    started = await self._nursery.start(self._run, entry, folder, number, override)
            except LoadError as error:
                problems[number] = error.problem
            else:
                versions[number] = Version(*started, override, own_stamp)

        try:
            async with trio.open_nursery() as nursery:
                for number in folder.versions:
                    nursery.start_soon(load, number)
            await trio.lowlevel.checkpoint_if_cancelled()
            entry.problems = problems
            if not (problems and self._engine.versions(name)):  # Otherwise what is served stays.
                self.replace(name, entry, versions)
                entry.partial = bool(problems)
                notes = [note for version in versions.values() for note in version.loaded.notes]
                entry.notes = folder.notes + notes
        finally:
            served = [version.model for version in entry.versions.values()]
            for version in versions.values():
                if version.model not in served:
                    self._engine.retire(version.model)

    def replace(
        self, name: str, entry: Entry, versions: dict[int, Version], by: Sequence[Call] = ()
    ) -> None:
        old: list[Model] = [version.model for version in entry.versions.values()]
        new: list[Model] = [version.model for version in versions.values()]
        for model in (*old, *self._ensembles.remove(name)):
            if model not in new:
                self._engine.retire(model, asked_by=by)
        for model in new:
            if model not in old:
                self._engine.install(model)
        entry.versions = versions

    def stop(self) -> None:
        self.stopped = True
        for supervisor in self._running:
            supervisor.stop()

    async def _run(
        self,
        entry: Entry,
        folder: ModelFolder,
        version: int,
        override: Override | None,  # The task holds it so that its uploaded files are not removed.
        task_status: trio.TaskStatus[tuple[DynamicBatcher, Supervisor, Loaded]],
    ) -> None:
        """Own one version's processes, from its load until nothing needs it."""
        created: list[DynamicBatcher] = []

        def publish(spec: ModelSpec) -> DynamicBatcher:
            try:
                created.append(self._engine.create_model(spec))
            except ResourceError as error:
                problem = Problem(str(error), field=("instance_group",))
                raise LoadError(folder.source.locate(problem)) from None
            return created[0]

        child_calls = partial(open_child_calls, self._control)
        supervisor = Supervisor(folder, version, publish, child_calls)
        problem = None
        entry.supervisors.add(supervisor)
        try:
            async with trio.open_nursery() as nursery:
                try:
                    loaded = await nursery.start(supervisor.run)
                except LoadError as error:
                    problem = error.problem
                else:
                    self._running.add(supervisor)
                    task_status.started((created[0], supervisor, loaded))
                    await supervisor.stop_after(created[0].closed)
                    if not self.stopped:  # Otherwise the exit timeout applies.
                        nursery.cancel_scope.relative_deadline = FINALIZE_TIMEOUT
        finally:
            self._running.discard(supervisor)
            entry.supervisors.remove(supervisor)
            entry.learn_from(supervisor)
            entry.past_bytes += supervisor.bytes_written()
            self.killed |= self.stopped and supervisor.killed
            for model in created:
                self._engine.retire(model)
        if problem is not None:
            raise LoadError(problem)


def _can_resize(
    entry: Entry, old: Version, folder: ModelFolder, stamp: Stamp, override: Override | None
) -> bool:
    is_uploaded = any(each and each.files for each in (old.override, override))
    return (
        not is_uploaded
        and only_counts_differ(old.supervisor.folder, folder)
        and entry.is_same(without_configs(old.stamp), without_configs(stamp))
    )


def _resize_model(model: DynamicBatcher, folder: ModelFolder) -> None:
    model.spec = resized(model.spec, folder)
