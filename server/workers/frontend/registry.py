"""The models that workers have registered with a front end, and which workers serve each."""

from copy import deepcopy
from dataclasses import replace

import trio

from tercet.model_repo.ipc.problems import LoadError, Problem
from tercet.model_repo.repository.manager import Repository
from tercet.scheduler.dynamic_batcher import DynamicBatcher
from tercet.scheduler.spec import ModelSpec
from tercet.server.workers.frontend.remote_instance import RemoteInstance
from tercet.server.workers.protocol.offers import differences

# After its last worker has gone, a model is unavailable for this many seconds, and then unknown.
FORGET_AFTER = 60


class Provider:
    """One worker's registration of a model."""

    entry: "Entry"
    is_stopping = False
    is_draining = False
    problem: str | None = None  # This is the worker's latest `Outage`.

    def __init__(self) -> None:
        self.instances: dict[int, RemoteInstance] = {}

    @property
    def outage(self) -> str | None:
        """Why this worker takes no more of the model's work, or None if it does."""
        if self.is_stopping:
            return "its last worker is stopping"
        return None if self.instances else self.problem


class Entry:
    """One version of a model. An ensemble has no `model`, since the front end runs it."""

    def __init__(self, spec: ModelSpec, model: DynamicBatcher | None) -> None:
        self.spec = spec
        self.model = model
        self.providers: dict[Provider, None] = {}
        self.expiry = trio.CancelScope()

    @property
    def is_served(self) -> bool:
        """Whether some worker takes new work for it."""
        return any(provider.outage is None for provider in self.providers)

    @property
    def is_abandoned(self) -> bool:
        """Whether every worker that had it has gone, or is stopping."""
        return all(provider.is_stopping for provider in self.providers)


class Registry:
    def __init__(self, repository: Repository, nursery: trio.Nursery) -> None:
        self.repository = repository
        self._nursery = nursery
        self._entries: dict[str, dict[int, Entry]] = {}

    def register(self, spec: ModelSpec) -> Provider:
        """Add a worker's model. Raises `LoadError` if it disagrees with a registered one."""
        for other in list(self._entries.get(spec.name, {}).values()):
            # The versions of an ensemble share their steps.
            must_agree = other.spec.version == spec.version or spec.steps or other.spec.steps
            if must_agree and (difference := differences(other.spec, spec)):
                if not other.is_abandoned:
                    message = f"model '{spec.name}' disagrees with the one that is registered"
                    raise LoadError(Problem(f"{message}: {difference}"))
                self._forget(other)
        if (entry := self._entries.get(spec.name, {}).get(spec.version)) is None:
            entry = self._add_model(spec)
            self._entries.setdefault(spec.name, {})[spec.version] = entry
        provider = Provider()
        provider.entry, entry.providers[provider] = entry, None
        entry.expiry.cancel()
        return provider

    def unregister(self, provider: Provider) -> None:
        entry = provider.entry
        del entry.providers[provider]
        self.refresh(entry)
        if not entry.providers:
            entry.expiry = trio.move_on_after(FORGET_AFTER)
            self._nursery.start_soon(self._forget_later, entry, entry.expiry)

    def refresh(self, entry: Entry) -> None:
        """Update a model's instance count and availability, after one of its providers changed."""
        if (model := entry.model) is not None:
            instances = max(1, sum(len(provider.instances) for provider in entry.providers))
            before, model.spec = model.spec, replace(model.spec, instances=instances)
            if instances > before.instances:
                self.repository.ensembles.relink()
            if not entry.is_served:  # New requests are refused instead of queued.
                reason = next((p.outage for p in entry.providers), None) or "it has no worker"
                model.refuse_new_requests(reason)
                model.report_outage(reason)
        # A request that names no version goes to the highest, which must be one that is served.
        versions = list(self._entries.get(entry.spec.name, {}).values())
        if not all(version.is_abandoned for version in versions):
            for version in versions:
                if version.is_abandoned:
                    self._forget(version)

    async def wait_for_callers(self, model: DynamicBatcher) -> None:
        """Wait until no request that has been admitted so far may still need the model."""
        engine, newest = self.repository.engine, model.runtime.admitted
        while True:
            served = [engine.model(n, v) for n in engine.names for v in engine.versions(n)]
            calls = [
                call
                for other in (*served, *model.runtime.retired)
                if other is model or other.may_call(model)
                for call in other.live
                if call.root.number <= newest
            ]
            if not calls:
                return
            for call in calls:
                await call.wait_until_released()

    def _add_model(self, spec: ModelSpec) -> Entry:
        if not spec.steps:
            return Entry(spec, self.repository.add_remote_model(spec))
        # Linking an ensemble fills in its config, and later offers are compared with the original.
        self.repository.add_remote_ensemble(replace(spec, config=deepcopy(spec.config)))
        return Entry(spec, None)

    async def _forget_later(self, entry: Entry, scope: trio.CancelScope) -> None:
        with scope:
            await trio.sleep_forever()
        if entry.expiry is scope and not entry.providers:
            self._forget(entry)

    def _forget(self, entry: Entry) -> None:
        name = entry.spec.name
        if (versions := self._entries.get(name, {})).get(entry.spec.version) is not entry:
            return
        del versions[entry.spec.version]
        if not versions:
            del self._entries[name]
        if entry.model is not None:
            self.repository.remove_remote_model(entry.model)
            return
        wanted = self.repository.ensembles.entries.get(name)
        if wanted is not None and wanted.newest.specs[0].remote:
            # The repository forgets all of an ensemble's versions at once.
            self.repository.remove_remote_ensemble(name)
            for other in versions.values():
                self._add_model(other.spec)
